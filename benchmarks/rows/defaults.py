"""How long the defaults take on small and middling data, beside CatBoost, LightGBM and GPBoost."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np

import rkhs_fast as rf

from .. import datasets
from ..gp_rivals import vecchia
from ..inputs import Split, real, require, size
from ..measure import Race, duration
from .base import Figure, Row, at_most
from .tables import catboost, error, lightgbm, ours


@dataclass
class BesideTrees(Row):
    dataset: str
    rows: int
    needs, long = "catboost", True

    def setup(self):
        self.data = real(self.dataset, self.rows, raw=True)
        if self.dataset in datasets.CLASSIFICATION:
            self.data = self.data._replace(
                y=self.data.y.astype(str), y_test=self.data.y_test.astype(str)
            )

    def ours(self):
        return ours(self.data.X, self.data.y)

    def figures(self):
        import pandas as pd

        require("lightgbm")
        X, y, *test = self.data
        race = Race(
            self.ours,
            partial(catboost, pd.DataFrame(X), y),
            partial(lightgbm, X, y, n_estimators=400),
        )
        mine, cat, light = race.seconds(rounds=1)
        errors = "errors {:.4g} and {:.4g}".format(
            *(error(each, *test) for each in race.results[:2])
        )
        details = f"{duration(mine)} against {duration(cat)}; {errors}"
        yield Figure("time / CatBoost", mine / cat, at_most(1), details=details)
        yield Figure("time / LightGBM", mine / light, aim=at_most(1), details=duration(light))


class SmallProcess(Row):
    """2000 elevations. The times are CPU seconds."""

    needs = "gpboost"

    def setup(self):
        self.data = Split(*datasets.elevations(size(2000, 100)))

    def ours(self):
        return rf.fit_gp(self.data.X, self.data.y)

    def figures(self):
        def measured(fit):
            start, fitted = time.process_time(), fit()
            return time.process_time() - start, fitted

        fits = self.ours, partial(vecchia, *self.data[:2])
        (mine, gp), (theirs, predict) = (
            min((measured(fit) for _ in range(2)), key=lambda each: each[0]) for fit in fits
        )
        errors = [self.data.rmse(each(self.data.X_test)) for each in (gp.predict, predict)]
        yield Figure("test RMSE / GPBoost", errors[0] / errors[1], at_most(1.02), check=True)
        details = f"{duration(mine)} against {duration(theirs)}"
        yield Figure("CPU time / GPBoost", mine / theirs, at_most(1), at_most(1 / 3), details)


class SmoothProcess(SmallProcess):
    """2000 noisy points of a smooth surface."""

    def setup(self):
        rng, m = np.random.default_rng(0), size(2000, 100)
        X = rng.random((m + 2000, 2))
        f = np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]) + np.sin(25 * X[:, 0] * X[:, 1]) / 3
        self.data = Split(X[:m], f[:m] + 0.1 * rng.normal(size=m), X[m:], f[m:])


_ROWS_OF = {
    "airfoil": [1000],
    "wine": [1000],
    "gas": [1600],
    "skillcraft": [2100],
    **dict.fromkeys(["pol", "kin40k", "nycflights", "magic"], (1000, 3000, 8000)),
    "letter": (1000, 8000),
}
ROWS = {
    **{f"trees-{name}-{m}": BesideTrees(name, m) for name in _ROWS_OF for m in _ROWS_OF[name]},
    "process-elevations": SmallProcess(),
    "process-smooth": SmoothProcess(),
}
