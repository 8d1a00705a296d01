"""Orthonormal features for the span of some centres."""

from typing import NamedTuple

import numpy as np

from .._linalg.cholesky import Triangle
from .._linalg.dense import dot
from .._native.types import Array, Points
from ..kernels import Kernel
from .lowrank import LowRank

#: Below this eigenvalue of their Gram matrix, some centres may add nothing but rounding.
NEARLY_SINGULAR = 1e-11
#: Two inverse iterations give an eigenvalue's order, which is all that is asked of it.
_INVERSE_STEPS = 2


class Basis(NamedTuple):
    """The independent centres, and L with K(kept, kept) = L L'.

    The features L^-1 K(kept, x) are orthonormal in the RKHS.
    """

    kept: Array
    L: Triangle

    @classmethod
    def of(cls, kernel: Kernel, centers: Points) -> "Basis":
        L = sound_factor(kernel._columns(centers).symmetric_gram(), NEARLY_SINGULAR)
        if L is not None:
            return cls(np.arange(L.n), L)
        factor = LowRank(kernel, centers, centers.shape[0]).grow(None)
        return cls(factor.pivots, factor.triangle())

    def to_features(self, gradient: Array) -> Array:
        """A gradient in the n weights, as one in the features' coefficients."""
        return self.L.solve_rows(np.array(gradient[self.kept].T, order="C")).T

    def to_weights(self, coefficients: Array, n: int) -> Array:
        weights = np.zeros((n, coefficients.shape[1]))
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
