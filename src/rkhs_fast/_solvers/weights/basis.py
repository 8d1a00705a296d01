"""Orthonormal features for the span of some centres, which are their Nystrom features."""

from typing import NamedTuple

import numpy as np

from ..._linalg.cholesky import Triangle
from ..._linalg.dense import dot, row_dots
from ..._native.types import Array, Points
from ..._runtime.arrays import distinct_rows
from ...kernels import Kernel
from ..pivoted_cholesky import DEPENDENT_SHARE, PivotedCholesky

#: If the centres' Gram matrix has an eigenvalue below this, some may add nothing but rounding.
NEARLY_SINGULAR = 1e-11
#: Among this few centres, pivoting finds the repeated ones as quickly as sorting does.
_FEW_CENTERS = 128
#: A squared pivot below this many times its jitter shows that the centre is dependent.
_DEPENDENT_PIVOT_RATIO = 3
#: If more than this share of the centres are dependent, pivoting must choose which to keep.
_MAX_DEPENDENT_SHARE = 0.02
#: Two inverse iterations give an eigenvalue's order of magnitude, which is all that is needed.
_INVERSE_ITERATIONS = 2


class Basis(NamedTuple):
    """The independent centres, and L with K(kept, kept) = L L'.

    The features L^-1 K(kept, x) are orthonormal in the RKHS.
    """

    #: The indices of the independent centres.
    kept: Array
    L: Triangle
    #: The number of centres, kept or not.
    n: int
    #: The `least_eigenvalue` of K(kept, kept), or 0 if pivoting had to choose the kept centres.
    least: float
    #: For each kept centre, the sum of squares of its row of K(centers, centers).
    crowds: Array

    @classmethod
    def of(cls, kernel: Kernel, centers: Points, *, jittered: bool = False) -> "Basis":
        """A `jittered` basis adds a little to K's diagonal, which usually avoids pivoting."""
        n = centers.shape[0]
        kept = distinct_rows(centers)[0] if n > _FEW_CENTERS else np.arange(n)
        crowds = np.zeros(n)
        for _ in range(2):
            K = kernel._columns(centers[kept] if len(kept) < n else centers).symmetric_gram()
            jitter = DEPENDENT_SHARE * K.diagonal()
            L = Triangle.of(K)  # a view of K
            crowds[kept] = row_dots(K, K)
            K.flat[:: len(K) + 1] += jittered * jitter
            least = least_eigenvalue(K)  # also factors K in place, which fills L
            dependent = L.diagonal() ** 2 < _DEPENDENT_PIVOT_RATIO * jitter
            if least > NEARLY_SINGULAR or (jittered and least and not dependent.any()):
                return cls(kept, L, n, least, crowds[kept])
            del K, L
            if not (jittered and least and dependent.mean() < _MAX_DEPENDENT_SHARE):
                break
            kept = kept[~dependent]
        factor = PivotedCholesky(kernel, centers[kept], len(kept)).grow(None)
        return cls(kept[factor.pivots], factor.triangle(), n, 0.0, crowds[kept[factor.pivots]])

    @property
    def ill_conditioned(self) -> bool:
        """Whether the centres are too nearly dependent for a Hessian in the plain columns of K."""
        return not self.least > NEARLY_SINGULAR or len(self.kept) < self.n

    def to_features(self, gradient: Array) -> Array:
        """Convert a gradient in the n weights to a gradient in the features' coefficients."""
        return self.L.solve_rows(np.array(gradient[self.kept].T, order="C")).T

    def to_weights(self, coefficients: Array) -> Array:
        """Convert the features' coefficients to n weights. Dependent centres get zero."""
        weights = np.zeros((self.n, coefficients.shape[1]))
        rows = np.array(coefficients.T, order="C")
        weights[self.kept] = self.L.solve_rows(rows, transposed=True).T
        return weights


def sound_factor(A: Array, min_eigenvalue: float) -> Triangle | None:
    """A's Cholesky factor, made in place, or None unless its `least_eigenvalue` is high enough."""
    return Triangle.of(A) if least_eigenvalue(A) > min_eigenvalue else None


def least_eigenvalue(A: Array) -> float:
    """Overwrite A by its Cholesky factor, and estimate its least eigenvalue at a unit diagonal.

    The result is 0 if the factorisation fails. The estimate comes from two inverse iterations, and
    may be a few times too high.
    """
    L, root = Triangle.of(A), np.sqrt(np.abs(A.diagonal()))[:, None]
    if not L.factor():
        return 0.0
    # This vector is like noise, so no eigenvector is orthogonal to it.
    v = np.sin(np.arange(1.0, L.n + 1) ** 2)[:, None]
    for _ in range(_INVERSE_ITERATIONS):
        v = root * L.solve(root * v / np.sqrt(dot(v, v)))
    return float(max(dot(v, v), 1e-300) ** -0.5)
