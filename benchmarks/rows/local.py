"""Local models, with their tuning and no settings, beside exact models, LightGBM and GPBoost."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.metrics import log_loss

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

from .. import datasets
from ..gp_rivals import vecchia
from ..inputs import CLASSIFICATION, Split, real, require, size
from ..measure import Race, duration, resident, timed
from ..rivals import boosted_trees
from .base import Figure, Row, at_least, at_most, slowdown

#: Small runs have too few rows for the default to be local.
METHOD = size("auto", "local")


class _Regression(Row):
    unit = "test RMSE"

    def ours(self):
        return KernelRegressor(method=METHOD).fit(self.data.X, self.data.y)

    def score(self, fitted):
        return self.data.rmse(fitted.predict(self.data.X_test))


@dataclass
class BesideTrees(_Regression):
    dataset: str
    rmse: float

    def setup(self):
        self.data = real(self.dataset)

    def figures(self):
        require("lightgbm")
        race = Race(self.ours, partial(boosted_trees, self.data.X, self.data.y))
        ours, trees = race.results
        details = f"LightGBM has {self.score(trees):.3f}; cells of size {ours.model_.cell_size}"
        yield Figure(self.unit, self.score(ours), at_most(self.rmse), details=details)
        yield slowdown("LightGBM", *race.seconds(), 2)
        batch = Race(*(partial(each.predict, self.data.X_test) for each in race.results))
        yield slowdown("LightGBM, to predict the test rows", *batch.seconds(), 1)
        rows = self.data.X_test[:200, None]
        (seconds,) = Race(lambda: [ours.predict(row) for row in rows]).seconds()
        yield Figure("microseconds to predict one row", 1e6 * seconds / len(rows), at_most(100))


@dataclass
class BesideExact(Row):
    dataset: str

    def __post_init__(self):
        self.labels = self.dataset in CLASSIFICATION
        self.unit = "log loss" if self.labels else "test RMSE"

    def setup(self):
        self.data = real(self.dataset)

    def ours(self, method="local"):
        kind = KernelClassifier if self.labels else KernelRegressor
        return kind(method=method).fit(self.data.X, self.data.y)

    def score(self, fitted):
        _, _, X, y = self.data
        if self.labels:
            known = np.isin(y, fitted.classes_)  # a small run may miss a class
            return log_loss(y[known], fitted.predict_proba(X[known]), labels=fitted.classes_)
        return self.data.rmse(fitted.predict(X))

    def figures(self):
        race = Race(self.ours, partial(self.ours, "exact"))
        measures = {self.unit: self.score}
        if self.labels:
            measures["error rate"] = lambda fitted: 1 - fitted.score(*self.data[2:])
        for name, measure in measures.items():
            ours, exact = map(measure, race.results)
            details = f"{ours:.4f} against {exact:.4f}"
            yield Figure(f"{name} / exact", ours / exact, at_most(1.03), details=details)
        yield slowdown("exact", *race.seconds(), 1 / 3)


class Elevations(_Regression):
    def setup(self):
        self.data = Split(*datasets.elevations(size(100_000, 300)))

    def ours(self):
        return rf.fit_gp(self.data.X, self.data.y, method=METHOD)

    def figures(self):
        (seconds, gp), (X, y, X_test, y_test) = timed(self.ours), self.data
        yield Figure("test RMSE in metres", self.score(gp), at_most(3.35))
        band = 1.96 * np.sqrt(gp.std(X_test) ** 2 + gp.noise)
        covered = float(np.mean(np.abs(gp.predict(X_test) - y_test) < band))
        yield from (
            Figure("share in the 95% band", covered, t) for t in (at_least(0.93), at_most(0.97))
        )
        require("gpboost")
        theirs, predict = timed(partial(vecchia, X, y))
        yield Figure("GPBoost's test RMSE", self.data.rmse(predict(X_test)))
        yield slowdown("GPBoost", seconds, theirs, 0.2)


@dataclass
class Wavy(_Regression):
    """Noisy rows of a wavy function. The test targets are the function itself."""

    m: int

    def setup(self):
        rng, m = np.random.default_rng(0), self.m // size(1, 1000)
        X = rng.random((m + 5000, 6))
        f = np.sin(14 * X[:, 0] * X[:, 1]) * np.cos(9 * X[:, 2] + 5 * X[:, 3] ** 2) + X[:, 4]
        self.data = Split(X[:m], f[:m] + 0.1 * rng.normal(size=m), X[m:], f[m:])

    def figures(self):
        (seconds, fitted), memory = resident(self.ours)
        yield Figure(self.unit, self.score(fitted), at_most(0.021), details=duration(seconds))
        yield Figure("peak memory in GB", memory.peak / 1e9, at_most(1.5))
        (tenth := Wavy(self.m // 10)).setup()
        yield slowdown("a tenth of the rows", seconds, timed(tenth.ours).seconds, 12)


ROWS = {
    "local-kin40k": BesideTrees("kin40k", 0.042),
    "local-nycflights": BesideTrees("nycflights", 0.65),
    **{f"local-{name}": BesideExact(name) for name in ("pol", "magic", "letter")},
    "local-elevations": Elevations(),
    "local-million": Wavy(1_000_000),
}
