"""Certificates and `max_excess`, on kin40k with ``from_gamma(0.2)``."""

from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import numpy as np

import rkhs_fast as rf
from rkhs_fast._solvers.exact import system

from ..inputs import real, size
from ..measure import timed
from .base import Figure, Row, about, at_least, at_most, speedup

KERNEL = rf.Gaussian.from_gamma(0.2)


@dataclass
class _Guarantee(Row):
    n_units: int
    reg: float

    def setup(self):
        self.data, self.n = real("kin40k"), size(self.n_units, 6)

    def units(self, move, **options):
        X, y = self.data.X, self.data.y
        return rf.fit_units(X, y, KERNEL, reg=self.reg, move_centers=move, **options)

    @cached_property
    def exact(self):
        return timed(lambda: rf.fit_exact(self.data.X, self.data.y, KERNEL, reg=self.reg))

    def excess(self, model):
        return model.info.objective - self.exact.result.info.objective


class Certify(_Guarantee):
    """A model with fixed centres and one with free centres, which share one exact fit."""

    unit = "certified / true excess"

    def setup(self):
        super().setup()
        self.models = {
            "fixed centres": self.units(False, n_units=self.n),
            "free centres": self.units(True, n_units=self.n),
        }

    def certified(self, model):
        return rf.certify(model, self.data.X, self.data.y).excess

    def ours(self):
        return {name: self.certified(model) for name, model in self.models.items()}

    def score(self, bounds):
        return max(bounds[name] / self.excess(model) for name, model in self.models.items())

    def figures(self):
        for name, model in self.models.items():
            (seconds, bound), true = timed(partial(self.certified, model)), self.excess(model)
            label, details = f"{name}: {self.unit}", f"true excess {true:.4g}"
            yield Figure(f"{name}: the bound holds", bound / true, at_least(1), check=True)
            yield Figure(label, bound / true, at_most(1.05), details=details)
            yield speedup(f"fit_exact, {name}", seconds, self.exact.seconds)
            peer = f"fit_exact in float64 alone, {name}"
            yield speedup(peer, seconds, self.in_float64, at_least(6), at_least(10))

    @cached_property
    def in_float64(self):
        """The seconds of the exact fit without steps in float32, as version 0.1 takes it."""
        X, y = self.data.X, self.data.y
        with mock.patch.object(system, "_MIN_FLOAT32_ROWS", np.inf):
            return timed(lambda: rf.fit_exact(X, y, KERNEL, reg=self.reg)).seconds


@dataclass
class MaxExcess(_Guarantee):
    """Asks for the true excess of a plain fit with `n_units`."""

    move: bool
    unit = "units"

    def setup(self):
        super().setup()
        self.wanted = self.plain_excess(self.n)

    def plain_excess(self, n):
        return self.excess(self.units(self.move, n_units=n))

    def ours(self):
        return self.units(self.move, max_excess=self.wanted)

    def score(self, model):
        return model.n_units

    def needed(self):
        """The fewest units, in steps of 3%, with which a plain fit reaches the same excess."""
        n = self.n
        while (fewer := int(0.97 * n)) and self.plain_excess(fewer) <= self.wanted:
            n = fewer
        return n

    def figures(self):
        timing, needed = timed(self.ours), self.needed()
        reached = self.excess(timing.result) / self.wanted
        yield Figure("true excess / max_excess", reached, at_most(1), check=True)
        ratio, details = timing.result.n_units / needed, f"{about(timing)}; {needed} needed"
        yield Figure("units / units needed", ratio, at_most(1.5), details=details)


ROWS = {
    "certify-1e-4": Certify(512, 1e-4),
    "certify-1e-6": Certify(512, 1e-6),
    "max-excess-fixed": MaxExcess(512, 1e-4, move=False),
    "max-excess-free": MaxExcess(128, 1e-4, move=True),
}
