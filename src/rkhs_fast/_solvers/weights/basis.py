"""Orthonormal features for the span of some centres."""

from typing import NamedTuple

import numpy as np

from ..._linalg.cholesky import Triangle
from ..._linalg.dense import dot, row_dots
from ..._native.types import Array, Points
from ..._runtime.arrays import distinct_rows
from ...kernels import Kernel
from ..pivoted_cholesky import DEPENDENT, PivotedCholesky

#: Below this eigenvalue of their Gram matrix, some centres may add nothing but rounding.
NEARLY_SINGULAR = 1e-11
#: Among this few centres, pivoting finds the repeated ones as quickly as sorting does.
_FEW = 128
#: A pivot within this factor of what was added to it shows a dependent centre. With more than this
#: share of those, pivoting must choose which to keep.
_AT_FLOOR, _TOLERATED = 3, 0.02
#: Two inverse iterations give an eigenvalue's order, which is all that is asked of it.
_INVERSE_STEPS = 2


class Basis(NamedTuple):
    """The independent centres, and L with K(kept, kept) = L L'.

    The features L^-1 K(kept, x) are orthonormal in the RKHS.
    """

    kept: Array
    L: Triangle
    #: The number of all the centres.
    n: int
    #: The `least_eigenvalue` of K(kept, kept), or 0 if pivoting had to choose them.
    least: float
    #: For each kept centre, the sum of squares of its row of K(centers, centers).
    crowds: Array

    @classmethod
    def of(cls, kernel: Kernel, centers: Points, *, rough: bool = False) -> "Basis":
        """A `rough` one adds a little to K's diagonal, which spares it the pivoting."""
        n = centers.shape[0]
        kept = distinct_rows(centers)[0] if n > _FEW else np.arange(n)
        crowds = np.zeros(n)
        for _ in range(2):
            K = kernel._columns(centers[kept] if len(kept) < n else centers).symmetric_gram()
            floor, L = DEPENDENT * K.diagonal(), Triangle.of(K)
            crowds[kept] = row_dots(K, K)
            K.flat[:: len(K) + 1] += rough * floor
            least, dependent = least_eigenvalue(K), L.diagonal() ** 2 < _AT_FLOOR * floor
            if least > NEARLY_SINGULAR or (rough and least and not dependent.any()):
                return cls(kept, L, n, least, crowds[kept])
            del K, L
            if not (rough and least and dependent.mean() < _TOLERATED):
                break
            kept = kept[~dependent]
        factor = PivotedCholesky(kernel, centers[kept], len(kept)).grow(None)
        return cls(kept[factor.pivots], factor.triangle(), n, 0.0, crowds[kept[factor.pivots]])

    @property
    def delicate(self) -> bool:
        """Whether the centres are too nearly dependent for a Hessian in their plain columns."""
        return not self.least > NEARLY_SINGULAR or len(self.kept) < self.n

    def to_features(self, gradient: Array) -> Array:
        """A gradient in the n weights, as one in the features' coefficients."""
        return self.L.solve_rows(np.array(gradient[self.kept].T, order="C")).T

    def to_weights(self, coefficients: Array) -> Array:
        weights = np.zeros((self.n, coefficients.shape[1]))
        rows = np.array(coefficients.T, order="C")
        weights[self.kept] = self.L.solve_rows(rows, transposed=True).T
        return weights


def sound_factor(A: Array, least: float) -> Triangle | None:
    """A's Cholesky factor, in place, if its `least_eigenvalue` is over `least`."""
    return Triangle.of(A) if least_eigenvalue(A) > least else None


def least_eigenvalue(A: Array) -> float:
    """That of A scaled to a unit diagonal, or 0 if A cannot be overwritten by its Cholesky factor.

    It is estimated by two inverse iterations, and may come out a few times too high.
    """
    L, root = Triangle.of(A), np.sqrt(np.abs(A.diagonal()))[:, None]
    if not L.factor():
        return 0.0
    v = np.sin(np.arange(1.0, L.n + 1) ** 2)[:, None]  # no eigenvector is orthogonal to noise
    for _ in range(_INVERSE_STEPS):
        v = root * L.solve(root * v / np.sqrt(dot(v, v)))
    return float(max(dot(v, v), 1e-300) ** -0.5)
