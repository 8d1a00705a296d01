"""Scattered interpolation beside SciPy's, and what Bayesian optimisation asks of a process."""

from dataclasses import dataclass

import numpy as np
from scipy import interpolate
from scipy.stats import qmc

import rkhs_fast as rf
from rkhs_fast.interpolate import RBFInterpolator

from ..inputs import size
from ..measure import Race, resident
from .base import Figure, Row, agreement, at_least, at_most, speedup

#: The ranges of the borehole function's eight inputs (Harper and Gupta, 1983).
BOREHOLE_LOW = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
BOREHOLE_HIGH = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])


def borehole(X):
    well, reach, upper, top, lower, bottom, length, conductivity = X.T
    log = np.log(reach / well)
    resistance = 1 + 2 * length * upper / (log * well**2 * conductivity) + upper / lower
    return 2 * np.pi * upper * (top - bottom) / (log * resistance)


@dataclass
class ThinPlate(Row):
    m: int
    neighbors: int | None = None

    def setup(self):
        rng = np.random.default_rng(0)
        self.X, self.Q = rng.random((size(self.m, 200), 2)), rng.random((size(40_000, 200), 2))
        self.y = np.sin(6 * self.X[:, 0]) * np.cos(4 * self.X[:, 1])

    def fitted(self, kind=RBFInterpolator):
        return kind(self.X, self.y, self.neighbors)

    def ours(self):
        return self.fitted()(self.Q)

    def figures(self):
        kinds = RBFInterpolator, interpolate.RBFInterpolator
        if self.neighbors is None:
            (_, ours), (_, theirs) = (
                resident(lambda kind=kind: self.fitted(kind)) for kind in kinds
            )
            details = f"{ours.extra / 1e6:.0f} against {theirs.extra / 1e6:.0f} MB"
            yield Figure(
                "a fit's memory / SciPy",
                ours.extra / max(theirs.extra, 1),
                at_most(0.6),
                details=details,
            )
        race = Race(self.ours, lambda: self.fitted(kinds[1])(self.Q))
        yield agreement(*race.results, 1e-6)
        yield speedup("SciPy", *race.seconds(), at_least(4 if self.neighbors else 3), at_least(8))
        if self.neighbors is None:
            race = Race(
                *(lambda fitted=fitted: fitted(self.Q) for fitted in map(self.fitted, kinds))
            )
            yield speedup("SciPy, to evaluate", *race.seconds(), at_least(8), at_least(15))


class OneQuery(Row):
    calls = 200

    def setup(self):
        X = np.random.default_rng(0).random((101, 4))
        self.gp, self.x = rf.fit_gp(X[1:], np.sin(5 * X[1:]).sum(axis=1)), X[:1]

    def ours(self):
        return self.gp.std_gradient(self.x)

    def figures(self):
        for method in self.gp.predict_gradient, self.gp.std_gradient:
            (seconds,) = Race(
                lambda method=method: [method(self.x) for _ in range(self.calls)]
            ).seconds()
            yield Figure(
                f"microseconds for {method.__name__}", 1e6 * seconds / self.calls, at_most(150)
            )


class Borehole(Row):
    """Latin hypercubes of 20 points, with exact gradients by a complex step."""

    def setup(self):
        ends = BOREHOLE_LOW, BOREHOLE_HIGH
        self.designs = [
            qmc.scale(qmc.LatinHypercube(8, seed=seed).random(20), *ends)
            for seed in range(size(5, 1))
        ]
        self.Q = np.random.default_rng(0).uniform(*ends, (2000, 8))

    def ours(self):
        return [
            rf.fit_gp(
                X,
                borehole(X),
                gradients=np.column_stack([borehole(X + step).imag for step in 1e-20j * np.eye(8)])
                / 1e-20,
            )
            for X in self.designs
        ]

    def figures(self):
        def error(processes):
            return np.mean(
                [np.sqrt(np.mean((gp.predict(self.Q) - borehole(self.Q)) ** 2)) for gp in processes]
            )

        details = f"from values alone, {error(rf.fit_gp(X, borehole(X)) for X in self.designs):.2f}"
        yield Figure("test RMSE with gradients", error(self.ours()), at_most(0.65), details=details)


ROWS = {
    "spline-5000": ThinPlate(5000),
    "spline-neighbors": ThinPlate(100_000, 30),
    "process-one-query": OneQuery(),
    "process-borehole": Borehole(),
}
