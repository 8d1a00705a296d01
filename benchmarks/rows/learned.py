"""n-unit models that learn a matrix, choose their form or have a time limit; and small fits.

Times are measured against T, that of the exact fit of kin40k by conjugate gradients.
"""

from dataclasses import dataclass

import numpy as np

import rkhs_fast as rf

from ..inputs import real, size
from ..measure import Race, duration, timed
from .base import Figure, Row, Target, about, at_least, at_most


def exact_seconds():
    X, y, *_ = real("kin40k")
    kernel = rf.Gaussian.from_gamma(0.2)
    return timed(lambda: rf.fit_exact(X, y, kernel, reg=1e-6, solver="cg", tol=1e-6)).seconds


def fit(X, y, n_units, learn_scale, **options):
    kernel = rf.Gaussian(np.full(X.shape[1], np.sqrt(X.shape[1])))
    options = {"reg": "auto", "intercept": True, "learn_scale": learn_scale, **options}
    return rf.fit_units(X, y, kernel, n_units=size(n_units, 4), **options)


@dataclass
class Matrix(Row):
    dataset: str
    n_units: int
    target: Target
    aim: Target
    #: The most time, in units of T.
    most: float | None = None
    unit = "test RMSE"

    def setup(self):
        self.data = real(self.dataset)

    def ours(self):
        return fit(self.data.X, self.data.y, self.n_units, "matrix")

    def score(self, model):
        return self.data.rmse(model.predict(self.data.X_test))

    def figures(self):
        timing = timed(self.ours)
        yield Figure(self.unit, self.score(timing.result), self.target, self.aim, about(timing))
        if self.most:
            exact = exact_seconds()
            details = f"T = {duration(exact)}"
            yield Figure("time / T", timing.seconds / exact, at_most(self.most), details=details)


class Softmax(Matrix):
    unit, long = "accuracy", True

    def ours(self):
        Y = np.eye(self.data.y.max() + 1)[self.data.y]
        return fit(self.data.X, Y, self.n_units, "auto", loss="softmax")

    def score(self, model):
        return self.data.accuracy(model.predict(self.data.X_test).argmax(axis=1))


class Hurried(Matrix):
    """The target holds at half of T, and the aim at a fifth."""

    long = True

    def ours(self, limit=None):
        return fit(self.data.X, self.data.y, self.n_units, "matrix", max_time=limit)

    def figures(self):
        exact = exact_seconds()
        for parts, goals in ((2, (self.target, None)), (5, (None, self.aim))):
            timing = timed(lambda parts=parts: self.ours(exact / parts))
            label = f"{self.unit} with max_time = T / {parts}"
            yield Figure(label, self.score(timing.result), *goals, details=about(timing))
            yield Figure("time / max_time", timing.seconds * parts / exact, at_most(1.1))


@dataclass
class Until(Row):
    """Free units with a fixed kernel, on kin40k, until E is that at which version 0.1 ends."""

    rows: int | None
    n_units: int
    gamma: float
    reg: float
    intercept: bool
    goal: float

    def setup(self):
        self.data = real("kin40k", self.rows)

    def ours(self):
        return rf.fit_units(
            self.data.X,
            self.data.y,
            rf.Gaussian.from_gamma(self.gamma),
            reg=self.reg,
            n_units=size(self.n_units, 4),
            intercept=self.intercept,
            callback=lambda state: state.objective <= self.goal,
        )

    def figures(self):
        race = Race(self.ours)
        yield Figure("E", race.results[0].info.objective, at_most(self.goal))
        yield Figure("seconds", race.seconds()[0])


ROWS = {
    "matrix-128": Matrix("kin40k", 128, at_most(0.09), at_most(0.08)),
    "matrix-256": Matrix("kin40k", 256, at_most(0.067), at_most(0.055), 3),
    "matrix-hurried": Hurried("kin40k", 256, at_most(0.105), at_most(0.105)),
    "matrix-pol": Matrix("pol", 32, at_most(0.098), at_most(0.085), 0.5),
    "auto-letter": Softmax("letter", 256, at_least(0.96), at_least(0.975), 5),
    "until-12": Until(600, 12, 1 / 8, 1e-6, True, 0.19265),
    "until-24": Until(3000, 24, 1 / 8, 1e-6, True, 0.13142),
    "until-512": Until(None, 512, 0.1, 1e-7, False, 0.0171043),
}
