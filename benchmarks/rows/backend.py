"""What a calling library sees: the cost of a tiny call, and the scikit-learn estimators."""

from dataclasses import dataclass

import numpy as np
import sklearn
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsOneClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.svm import SVC, SVR

import rkhs_fast as rf

from ..inputs import CLASSIFICATION, REGRESSION, Split, path_of, real, size, synthetic
from ..measure import duration, race, timed
from .base import Figure, Row, agreement, at_least, at_most, speedup

GAMMA = 0.125


class _Overhead(Row):
    def figures(self):
        ours, theirs = race(self.ours, self.theirs)
        yield agreement(ours.result, theirs.result, 1e-12)
        yield speedup(self.peer, ours, theirs, self.target)
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            yield speedup(f"{self.peer}, its checks off", *race(self.ours, self.theirs))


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


@dataclass
class _Defaults(Row):
    """Estimators with no arguments, on standardised data."""

    dataset: str

    def setup(self):
        self.data = real(self.dataset, 10000 if self.dataset == "nycflights" else None)

    def figures(self):
        ours, theirs = timed(self.ours), timed(self.theirs)
        target = self.as_good_as(self.score(theirs.result))
        details = f"{duration(ours.seconds)} against {duration(theirs.seconds)} for {self.peer}"
        yield Figure(self.unit, self.score(ours.result), target, details=details)


class DefaultRegressor(_Defaults):
    peer, unit, as_good_as = "SVR", "test RMSE", staticmethod(at_most)

    def ours(self):
        return KernelRegressor().fit(self.data.X, self.data.y)

    def theirs(self):
        machine = SVR(cache_size=4000)
        machine = MultiOutputRegressor(machine) if self.data.y.ndim == 2 else machine
        return machine.fit(self.data.X, self.data.y)

    def score(self, estimator):
        return self.data.rmse(estimator.predict(self.data.X_test))


class DefaultClassifier(_Defaults):
    peer, unit, as_good_as = "SVC", "accuracy", staticmethod(at_least)

    def ours(self):
        return KernelClassifier().fit(self.data.X, self.data.y)

    def theirs(self):
        return SVC(cache_size=4000).fit(self.data.X, self.data.y)

    def score(self, estimator):
        return self.data.accuracy(estimator.predict(self.data.X_test))


ROWS = {
    "predict-one": PredictOne(),
    "gram-20": TinyGram(),
    **{f"defaults-{name}": DefaultRegressor(name) for name in REGRESSION},
    **{f"defaults-{name}": DefaultClassifier(name) for name in CLASSIFICATION},
}
