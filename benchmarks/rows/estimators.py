"""The accuracy of the scikit-learn estimators."""

from dataclasses import dataclass

import numpy as np
from sklearn.multioutput import MultiOutputRegressor
from sklearn.svm import SVC, SVR

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

from ..inputs import CLASSIFICATION, REGRESSION, Split, path_of, real, size
from ..measure import duration, timed
from .base import Figure, Row, at_least, at_most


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


class Kernlab(Row):
    """R's kernlab on letter, as B. Lantz's "Machine Learning with R" reports it."""

    unit, published = "accuracy", 0.83925

    def setup(self):
        with np.load(path_of("letter")) as file:
            X, y = file["X"].astype(float), file["y"]
        train, test = slice(size(16000, 60)), slice(16000, size(None, 16100))
        X = (X - X[train].mean(axis=0)) / X[train].std(axis=0, ddof=1)
        self.data = Split(X[train], y[train], X[test], y[test])

    def ours(self):
        X, y = self.data.X, self.data.y
        machine = KernelClassifier(rf.Linear(), reg=1 / (2 * len(y)), loss="hinge", n_units=None)
        return machine.fit(X, y)

    def score(self, estimator):
        return self.data.accuracy(estimator.predict(self.data.X_test))

    def figures(self):
        seconds, estimator = timed(self.ours)
        accuracy = self.score(estimator)
        details = f"{accuracy:.5f} against {self.published}, in {duration(seconds)}"
        distance = abs(accuracy - self.published)
        yield Figure(
            "distance from the published accuracy", distance, at_most(0.002), None, details
        )


ROWS = {
    "kernlab-letter": Kernlab(),
    **{f"defaults-{name}": DefaultRegressor(name) for name in REGRESSION},
    **{f"defaults-{name}": DefaultClassifier(name) for name in CLASSIFICATION},
}
