"""n-unit models with the square loss: fixed centres, free centres and learned scales."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import rkhs_fast as rf

from ..inputs import CLASSIFICATION, real, size
from ..measure import Race, timed
from ..rivals import falkon, nystroem_ridge, sgpr, uniform_centers, warm_up_sgpr
from .base import Figure, Row, Target, about, agreement, at_least, at_most, speedup


@dataclass
class _Units(Row):
    dataset: str
    n_units: int
    target: Target
    reg: float | str = "auto"
    unit = "test RMSE"

    def setup(self):
        self.data, self.n = real(self.dataset), size(self.n_units, 4)

    def fit(self, kernel, **options):
        return rf.fit_units(self.data.X, self.data.y, kernel, reg=self.reg, **options)

    def score(self, model):
        return self.data.rmse(model.predict(self.data.X_test))

    def figures(self):
        timing = timed(self.ours)
        yield Figure("test RMSE", self.score(timing.result), self.target, details=about(timing))


@dataclass
class Fixed(_Units):
    gamma: float = 0.2
    aim: Target | None = None

    def setup(self):
        super().setup()
        self.centers = uniform_centers(self.data.X, self.n)

    def ours(self, tol=None):
        kernel = rf.Gaussian.from_gamma(self.gamma)
        return self.fit(kernel, centers=self.centers, move_centers=False, tol=tol)

    def theirs(self):
        return nystroem_ridge(self.data.X, self.data.y, self.centers, self.reg, gamma=self.gamma)

    def figures(self):
        race = Race(self.ours, self.theirs)
        (model, predict), X_test = race.results, self.data.X_test
        yield agreement(model.predict(X_test), predict(X_test), 1e-5)
        yield speedup("Nystroem + Ridge", *race.seconds(), self.target, self.aim)


class FixedUneven(Fixed):
    """The first 29000 training rows."""

    def setup(self):
        self.data = real(self.dataset, 29000)
        self.centers = uniform_centers(self.data.X, size(self.n_units, 4))


class Falkon(Fixed):
    """Two classes are fitted as -1 and +1, and more as one output each."""

    long = True

    def setup(self):
        super().setup()
        if self.dataset in CLASSIFICATION:
            count = 1 + max(self.data.y.max(), self.data.y_test.max())
            codes = np.eye(count) if count > 2 else np.array([-1.0, 1.0])
            self.data = self.data._replace(y=codes[self.data.y], y_test=codes[self.data.y_test])

    def theirs(self):
        kernel = rf.Gaussian.from_gamma(self.gamma)
        return falkon(self.data.X, self.data.y, self.centers, self.reg, kernel)

    def figures(self):
        race = Race(partial(self.ours, 1e-3), self.ours, self.theirs)
        *models, predict = race.results
        error = max(map(self.score, models)) / self.data.rmse(predict(self.data.X_test))
        yield Figure("test RMSE / Falkon's", error, at_most(1.003), check=True)
        loose, default, theirs = race.seconds()
        yield speedup("Falkon, tol=1e-3", loose, theirs, self.target, at_least(3))
        yield speedup("Falkon, default tol", default, theirs, at_least(1))


class Free(_Units):
    def ours(self, callback=None):
        return self.fit(rf.Gaussian.from_gamma(0.1), n_units=self.n, callback=callback)


class FreeUntil(Free):
    """The fit ends at the target's test error. Its time includes measuring that at every step."""

    def ours(self):
        return super().ours(lambda state: self.target.met_by(self.score(state.model)))


class FreeUntilSgpr(FreeUntil):
    needs, long = "gpytorch", True

    def theirs(self):
        X = self.data.X
        return sgpr(X, self.data.y, uniform_centers(X, self.n))

    def figures(self):
        warm_up_sgpr()
        race = Race(self.ours, self.theirs)
        model, predict = race.results
        error, details = self.score(model), f"SGPR: {self.data.rmse(predict(self.data.X_test)):.5g}"
        yield Figure("test RMSE", error, self.target, details=details)
        if self.target.met_by(error):
            yield speedup("GPyTorch's SGPR", *race.seconds(), at_least(20))
        else:
            yield Figure("speed / GPyTorch's SGPR", 0, at_least(20), details="error not reached")


class GaussianScales(_Units):
    family = rf.Gaussian

    def ours(self):
        d = self.data.X.shape[1]
        return self.fit(self.family(np.full(d, np.sqrt(d))), n_units=self.n, learn_scale=True)


class MaternScales(GaussianScales):
    """The targets are SGPR's in Wang et al. 2019, with the same kernel and number of centres."""

    family = rf.Matern


_GAMMAS = {
    "kin40k": (0.02, 0.2, 0.5),
    "pol": (0.01, 0.1, 0.5),
    "magic": (0.005, 0.05, 0.5),
    "letter": (0.02, 0.2, 0.5),
    "nycflights": (0.01, 0.1, 0.5),
}

ROWS = {
    "fixed-kin40k": Fixed("kin40k", 2048, at_least(7), 1e-6, aim=at_least(10)),
    "fixed-wide": Fixed("kin40k", 2048, at_least(4), 1e-6, 0.02, at_least(7)),
    "fixed-uneven": FixedUneven("nycflights", 2048, at_least(4), 1e-6, 0.1, at_least(7)),
    "fixed-nycflights": Fixed("nycflights", 1024, at_least(4), 1e-6, aim=at_least(7)),
    **{
        f"falkon-{dataset}-{width}": Falkon(dataset, 2048, at_least(1.3), 1e-6, gamma)
        for dataset, gammas in _GAMMAS.items()
        for width, gamma in zip(("wide", "tuned", "narrow"), gammas, strict=True)
    },
    "free-128": Free("kin40k", 128, at_most(0.28), 1e-6),
    "free-512": Free("kin40k", 512, at_most(0.16), 1e-7),
    "free-until": FreeUntil("kin40k", 512, at_most(0.187), 1e-7),
    "free-until-sgpr": FreeUntilSgpr("kin40k", 512, at_most(0.187), 1e-7),
    "scales-kin40k": GaussianScales("kin40k", 128, at_most(0.24)),
    "scales-pol": GaussianScales("pol", 128, at_most(0.165)),
    "matern-kin40k": MaternScales("kin40k", 512, Target("<", 0.225)),
    "matern-pol": MaternScales("pol", 512, Target("<", 0.113)),
}
