"""The calls that `cliffs.py` sweeps, each beside scikit-learn's way to do the same.

A contest takes a `Case`. It returns our call, theirs, and a function that turns the two results
into arrays that should agree.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import euclidean_distances, pairwise_kernels
from sklearn.svm import SVC

import rkhs_fast as rf

from .inputs import size, synthetic
from .rivals import nystroem_ridge

REG = 1e-4


def _pairwise(metric, **parameters):
    return partial(pairwise_kernels, metric=metric, **parameters)


def _inverse_multiquadric(X, Z, gamma):
    return 1 / np.sqrt(1 + gamma * euclidean_distances(X, Z, squared=True))


#: From gamma, our kernel and scikit-learn's function for it.
KERNELS = {
    "gaussian": lambda g: (rf.Gaussian.from_gamma(g), _pairwise("rbf", gamma=g)),
    "exponential": lambda g: (rf.Exponential(g**-0.5), Matern(g**-0.5, nu=0.5)),
    "matern-1.5": lambda g: (rf.Matern(g**-0.5, nu=1.5), Matern(g**-0.5, nu=1.5)),
    "matern-2.5": lambda g: (rf.Matern(g**-0.5, nu=2.5), Matern(g**-0.5, nu=2.5)),
    "multiquadric": lambda g: (
        rf.InverseMultiquadric(g**-0.5),
        partial(_inverse_multiquadric, gamma=g),
    ),
    "laplacian": lambda g: (rf.LaplacianL1(1 / g), _pairwise("laplacian", gamma=g)),
    "polynomial": lambda g: (rf.Polynomial(g**-0.5), _pairwise("poly", gamma=g)),
    "linear": lambda g: (rf.Linear(), _pairwise("linear")),
}


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    d: int = 8
    outputs: int | None = None
    kernel: str = "gaussian"
    #: gamma times d. A typical Gaussian entry is exp(-2 narrowness).
    narrowness: float = 1.0
    dtype: str = "float64"
    #: Added to our points. scikit-learn loses digits far from the origin, so its stay centred.
    offset: float = 0.0
    #: Added to every other point, for both sides: no centring brings both clusters near.
    gap: float = 0.0
    #: The share of features that are not 0, if the points are sparse.
    density: float | None = None

    @cached_property
    def _arrays(self):
        m, n = size(self.m, min(self.m, 40)), size(self.n, min(self.n, 10))
        X, y, Z, W = synthetic(m, n, self.d, (self.outputs,) if self.outputs else ())
        for points in (X, Z):
            points[::2] += self.gap
        X, y, Z, W = (array.astype(self.dtype) for array in (X, y, Z, W))
        if self.density:
            rng, scale = np.random.default_rng(1), self.density**-0.5
            X, Z = (
                sparse.csr_array(a * scale * (rng.random(a.shape) < self.density)) for a in (X, Z)
            )
        return X, y, Z, W

    @property
    def gamma(self):
        return self.narrowness / self.d

    def ours(self):
        """The kernel, X, y, Z and W."""
        X, y, Z, W = self._arrays
        if self.offset:
            X, Z = X + self.offset, Z + self.offset
        return KERNELS[self.kernel](self.gamma)[0], X, y, Z, W

    def theirs(self):
        return KERNELS[self.kernel](self.gamma)[1], *self._arrays


def gram(case):
    (kernel, X, _, Z, _), (function, A, _, B, _) = case.ours(), case.theirs()
    return (lambda: rf.gram(kernel, X, Z)), (lambda: function(A, B)), _as_they_are


def symmetric(case):
    (kernel, X, *_), (function, A, *_) = case.ours(), case.theirs()
    return (lambda: rf.gram(kernel, X)), (lambda: function(A, None)), _as_they_are


def predict(case):
    (kernel, X, _, Z, W), (function, A, _, B, _) = case.ours(), case.theirs()
    model = rf.KernelModel(kernel, Z, W)
    return (lambda: model.predict(X)), (lambda: function(A, B) @ W), _as_they_are


def exact(case):
    (kernel, X, y, *_), (function, A, *_) = case.ours(), case.theirs()
    ridge = KernelRidge(REG * len(y), kernel="precomputed")
    return (
        lambda: rf.fit_exact(X, y, kernel, reg=REG),
        lambda: ridge.fit(function(A, A), y),
        lambda model, _: (model.predict(X), ridge.predict(function(A, A))),
    )


def fixed(case):
    (kernel, X, y, Z, _), (_, A, _, B, _) = case.ours(), case.theirs()
    return (
        lambda: rf.fit_units(X, y, kernel, reg=REG, centers=Z, move_centers=False),
        lambda: nystroem_ridge(A, y, B, REG, gamma=case.gamma),
        lambda model, their_predict: (model.predict(X), their_predict(A)),
    )


def hinge(case):
    (kernel, X, y, *_), (_, A, *_) = case.ours(), case.theirs()
    signs = np.where(y > np.median(y), 1.0, -1.0)
    machine = SVC(gamma=case.gamma, C=1.0, cache_size=4000)
    return (
        lambda: rf.fit_exact(X, signs, kernel, reg=0.5 / len(y), loss="hinge", intercept=True),
        lambda: machine.fit(A, signs),
        lambda model, _: (model.predict(X), machine.decision_function(A)),
    )


def _as_they_are(ours, theirs):
    return ours, theirs
