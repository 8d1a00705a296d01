"""n-unit models with the square loss: fixed centres, free centres and learned scales."""

from dataclasses import dataclass

import numpy as np

import rkhs_fast as rf

from ..inputs import real, size
from ..measure import Race, timed
from ..rivals import nystroem_ridge, sgpr, uniform_centers, warm_up_sgpr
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


class Fixed(_Units):
    gamma = 0.2

    def setup(self):
        super().setup()
        self.centers = uniform_centers(self.data.X, self.n)

    def ours(self):
        kernel = rf.Gaussian.from_gamma(self.gamma)
        return self.fit(kernel, centers=self.centers, move_centers=False)

    def theirs(self):
        return nystroem_ridge(self.data.X, self.data.y, self.centers, self.reg, gamma=self.gamma)

    def figures(self):
        race = Race(self.ours, self.theirs)
        (model, predict), X_test = race.results, self.data.X_test
        yield agreement(model.predict(X_test), predict(X_test), 1e-5)
        yield speedup("Nystroem + Ridge", *race.seconds(), self.target, at_least(7))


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


ROWS = {
    "fixed-kin40k": Fixed("kin40k", 2048, at_least(5), 1e-6),
    "fixed-nycflights": Fixed("nycflights", 1024, at_least(4), 1e-6),
    "free-128": Free("kin40k", 128, at_most(0.28), 1e-6),
    "free-512": Free("kin40k", 512, at_most(0.16), 1e-7),
    "free-until": FreeUntil("kin40k", 512, at_most(0.187), 1e-7),
    "free-until-sgpr": FreeUntilSgpr("kin40k", 512, at_most(0.187), 1e-7),
    "scales-kin40k": GaussianScales("kin40k", 128, at_most(0.24)),
    "scales-pol": GaussianScales("pol", 128, at_most(0.165)),
    "matern-kin40k": MaternScales("kin40k", 512, Target("<", 0.225)),
    "matern-pol": MaternScales("pol", 512, Target("<", 0.113)),
}
