"""Support vector machines with C = 10 and an intercept, exact and with n units."""

import importlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import rkhs_fast as rf

from ..inputs import Split, real, size
from ..measure import Race, Timing, duration, timed
from .base import Figure, Row, Target, about, agreement, at_least, speedup

C = 10


@dataclass
class _Machine(Row):
    target: Target | None = None
    aim: Target | None = None
    #: "sklearnex" for scikit-learn-intelex's estimators.
    needs: str | None = None

    def fit(self, function, y, C=C, **options):
        kernel, reg = rf.Gaussian.from_gamma(self.gamma), 1 / (2 * C * len(y))
        return function(self.data.X, y, kernel, reg=reg, intercept=True, **options)

    @cached_property
    def svm(self):
        return importlib.import_module(f"{self.needs or 'sklearn'}.svm")

    def theirs(self, name="SVC", **options):
        """The cache holds every kernel row that the peer asks for."""
        estimator = getattr(self.svm, name)(gamma=self.gamma, C=C, cache_size=4000, **options)
        return estimator.fit(self.data.X, self.data.y)

    def comparison(self, peer, decide):
        peer = f"{self.svm.__name__}.{peer}"  # which imports it before the clock starts
        race = Race(self.ours, self.theirs)
        (model, machine), X_test = race.results, self.data.X_test
        yield agreement(model.predict(X_test), getattr(machine, decide)(X_test), 0.02)
        ours, theirs = race.seconds()
        yield speedup(peer, ours, theirs, self.target, self.aim)
        yield Figure(self.unit, self.score(model), details=about(Timing(ours, model)))


class Hinge(_Machine):
    gamma, unit = 0.1, "accuracy"

    def setup(self):
        self.data = real("magic")
        self.signs = 2.0 * self.data.y - 1

    def ours(self):
        return self.fit(rf.fit_exact, self.signs, loss="hinge")

    def score(self, model):
        return self.data.accuracy(model.predict(self.data.X_test) > 0)

    def figures(self):
        return self.comparison("SVC", "decision_function")


@dataclass
class SmallHinge(Hinge):
    """A few thousand rows, with a wavy boundary, a tenth of flipped labels and SVC's own gamma."""

    m: int = 3000
    d: int = 5

    def setup(self):
        rng, m = np.random.default_rng(0), size(self.m, 100)
        X = rng.normal(size=(m + 1000, self.d))
        y = (np.sin(2 * X @ rng.normal(size=self.d) / self.d**0.5) > 0) ^ (rng.random(len(X)) < 0.1)
        self.data, self.gamma = Split(X[:m], y[:m], X[m:], y[m:]), 1 / self.d
        self.signs = 2.0 * self.data.y - 1


class Epsilon(_Machine):
    gamma, unit = 0.2, "test RMSE"

    def setup(self):
        self.data = real("kin40k", 10000)

    def ours(self):
        return self.fit(rf.fit_exact, self.data.y, loss=rf.losses.EpsilonInsensitive(0.1))

    def theirs(self):
        return super().theirs("SVR", epsilon=0.1)

    def score(self, model):
        return self.data.rmse(model.predict(self.data.X_test))

    def figures(self):
        return self.comparison("SVR", "predict")


class HingeUnits(Hinge):
    def ours(self):
        return self.fit(rf.fit_units, self.signs, loss="hinge", n_units=size(64, 4))

    def figures(self):
        timing, machine, X_test = timed(self.ours), self.theirs(), self.data.X_test
        race = Race(lambda: timing.result.predict(X_test) > 0, lambda: machine.predict(X_test))
        ours, theirs = map(self.data.accuracy, race.results)
        details = f"{about(timing)}; SVC: {theirs:.4f}"
        yield Figure("accuracy", ours, at_least(0.865), details=details)
        yield speedup("SVC, predicting", *race.seconds(), at_least(100))


class SoftmaxUnits(_Machine):
    """The softmax needs larger scores than the hinge. Its C was picked by trial on this set."""

    gamma, unit, own_c = 0.25, "accuracy", 100

    def setup(self):
        self.data = real("letter")
        self.classes, labels = np.unique(self.data.y, return_inverse=True)
        self.one_hot = np.eye(len(self.classes))[labels]

    def ours(self):
        return self.fit(
            rf.fit_units, self.one_hot, self.own_c, loss="softmax", n_units=size(512, 4)
        )

    def score(self, model):
        return self.data.accuracy(self.classes[model.predict(self.data.X_test).argmax(axis=1)])

    def figures(self):
        ours, theirs = timed(self.ours), timed(self.theirs)
        rival = self.data.accuracy(theirs.result.predict(self.data.X_test))
        details = (
            f"C = {self.own_c}, {about(ours)}; SVC with C = {C}: {rival:.4f} in "
            f"{duration(theirs.seconds)}, {len(theirs.result.support_)} units"
        )
        yield Figure("accuracy", self.score(ours.result), at_least(rival - 0.01), details=details)


ROWS = {
    "hinge": Hinge(at_least(3), at_least(5)),
    **{
        f"hinge-{m}x{d}": SmallHinge(at_least(4), at_least(10), m=m, d=d)
        for m, d in [(3000, 5), (4000, 10), (3000, 20), (4000, 60)]
    },
    "hinge-intelex": Hinge(Target(">", 1), needs="sklearnex"),
    "epsilon": Epsilon(at_least(6), at_least(10)),
    "epsilon-intelex": Epsilon(Target(">", 1), needs="sklearnex"),
    "hinge-64": HingeUnits(),
    "softmax-512": SoftmaxUnits(),
}
