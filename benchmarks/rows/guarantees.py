"""Certificates and `max_excess`, on kin40k with ``from_gamma(0.2)``."""

from dataclasses import dataclass
from functools import cached_property

import rkhs_fast as rf

from ..inputs import real, size
from ..measure import race, timed
from .base import Figure, Row, about, at_least, at_most, speedup

KERNEL = rf.Gaussian.from_gamma(0.2)


@dataclass
class _Guarantee(Row):
    n_units: int
    reg: float
    move: bool

    def setup(self):
        self.data, self.n = real("kin40k"), size(self.n_units, 6)

    def units(self, **options):
        X, y = self.data.X, self.data.y
        return rf.fit_units(X, y, KERNEL, reg=self.reg, move_centers=self.move, **options)

    def exact(self):
        return rf.fit_exact(self.data.X, self.data.y, KERNEL, reg=self.reg)

    @cached_property
    def optimum(self):
        return self.exact().info.objective

    def excess(self, model):
        return model.info.objective - self.optimum


class Certify(_Guarantee):
    unit = "certified / true excess"

    def setup(self):
        super().setup()
        self.model = self.units(n_units=self.n)

    def ours(self):
        return rf.certify(self.model, self.data.X, self.data.y)

    def score(self, certificate):
        return certificate.excess / self.excess(self.model)

    def figures(self):
        ours, exact = race(self.ours, self.exact)
        self.optimum = exact.result.info.objective
        ratio, details = self.score(ours.result), f"true excess {self.excess(self.model):.4g}"
        yield Figure("the bound holds", ratio, at_least(1), check=True)
        yield Figure(self.unit, ratio, at_most(1.2), details=details)
        yield speedup("fit_exact", ours, exact, at_least(3))


class MaxExcess(_Guarantee):
    """Asks for the true excess of a plain fit with `n_units`."""

    unit = "units"

    def setup(self):
        super().setup()
        self.wanted = self.excess(self.units(n_units=self.n))

    def ours(self):
        return self.units(max_excess=self.wanted)

    def score(self, model):
        return model.n_units

    def needed(self):
        """The fewest units, in steps of 3%, with which a plain fit reaches the same excess."""
        n = self.n
        while (fewer := int(0.97 * n)) and self.excess(self.units(n_units=fewer)) <= self.wanted:
            n = fewer
        return n

    def figures(self):
        timing, needed = timed(self.ours), self.needed()
        reached = self.excess(timing.result) / self.wanted
        yield Figure("true excess / max_excess", reached, at_most(1), check=True)
        ratio, details = timing.result.n_units / needed, f"{about(timing)}; {needed} needed"
        yield Figure("units / units needed", ratio, at_most(1.5), details=details)


ROWS = {
    "certify-fixed-1e-4": Certify(512, 1e-4, move=False),
    "certify-fixed-1e-6": Certify(512, 1e-6, move=False),
    "certify-free-1e-4": Certify(512, 1e-4, move=True),
    "certify-free-1e-6": Certify(512, 1e-6, move=True),
    "max-excess-fixed": MaxExcess(512, 1e-4, move=False),
    "max-excess-free": MaxExcess(128, 1e-4, move=True),
}
