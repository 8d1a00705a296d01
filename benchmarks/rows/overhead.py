"""The cost of a tiny call, which a calling library pays in its own loops."""

from functools import partial
from timeit import timeit

import sklearn
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import rkhs_fast as rf

from ..inputs import size, synthetic
from ..measure import Race
from .base import Row, agreement, at_least, speedup

GAMMA = 0.125


class _Overhead(Row):
    calls = size(1000, 10)

    def seconds(self):
        race = Race(
            *(partial(timeit, call, number=self.calls) for call in (self.ours, self.theirs))
        )
        return [seconds / self.calls for seconds in race.seconds()]

    def figures(self):
        yield agreement(self.ours(), self.theirs(), 1e-12)
        yield speedup(self.peer, *self.seconds(), self.target)
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            yield speedup(f"{self.peer}, its checks off", *self.seconds())


class PredictOne(_Overhead):
    peer, target = "KernelRidge.predict", at_least(20)

    def setup(self):
        X, y, self.query, _ = synthetic(128, 1, 8)
        self.ridge = KernelRidge(kernel="rbf", gamma=GAMMA).fit(X, y)
        self.model = rf.KernelModel(rf.Gaussian.from_gamma(GAMMA), X, self.ridge.dual_coef_)

    def ours(self):
        return self.model.predict(self.query)

    def theirs(self):
        return self.ridge.predict(self.query)


class TinyGram(_Overhead):
    peer, target = "rbf_kernel", at_least(10)

    def setup(self):
        self.X, _, self.Z, _ = synthetic(20, 20, 8)
        self.kernel = rf.Gaussian.from_gamma(GAMMA)

    def ours(self):
        return rf.gram(self.kernel, self.X, self.Z)

    def theirs(self):
        return rbf_kernel(self.X, self.Z, gamma=GAMMA)


ROWS = {"predict-one": PredictOne(), "gram-20": TinyGram()}
