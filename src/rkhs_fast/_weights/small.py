"""The square loss on so few rows and centres that a solve must not pass through many layers."""

from collections.abc import Collection

import numpy as np

from .._native import blas, pointwise
from .._native.types import Array, Points
from .._problem import Problem, Rows, Solution
from .._problem.sums import add_penalty
from .._runtime import memory
from .._runtime.arrays import clean
from ..kernels import Kernel

#: Up to this many multiply-adds, one thread solves a problem before Python could share it out.
_SMALL = 4e7
#: The least cost of a kernel entry, in the same units.
_ENTRY = 16
#: An unpivoted factor is trusted while its squared pivots keep this share of their entries.
_LEAST_PIVOT = 1e-10
_SQUARE = pointwise.Square()


class SmallRidge:
    """Rows that are ready for one solve after another, each to the share `tol` of E."""

    def __init__(self, rows: Rows, offset: Array, intercept: bool, tol: float) -> None:
        self._X, self._targets = rows.X, rows.targets.cut(slice(None))
        self._y, self._offset, self._intercept = clean(rows.y - offset), offset, intercept
        self._roots = None if rows.weight is None else np.sqrt(rows.p)
        self._unit = rows.unit if rows.weight is None else 1.0
        self._tol = tol

    @classmethod
    def of(cls, problem: Problem, centers: Points, tol: float) -> "SmallRidge | None":
        """None unless the problem is small with centres like these."""
        rows, n = problem.rows, centers.shape[0]
        if not isinstance(rows, Rows) or (m := len(rows.y)) * n * (n / 2 + _ENTRY) > _SMALL:
            return None
        if m * n * problem.kernel._columns(centers[:1]).cost > _SMALL:
            return None
        fits = memory.fits(8 * (m + 2 * n) * (n + 1 + problem.k))
        return cls(rows, problem.offset, problem.intercept, tol) if fits else None

    def solve(
        self, kernel: Kernel, centers: Points, reg: float, whitened: bool, wrt: Collection[str]
    ) -> Solution | None:
        """The solution, if its true gradient confirms it. `whitened` skips the plain columns."""
        columns, wrt, (m, k) = kernel._columns(centers), {"weights", *wrt}, self._y.shape
        n, whole = columns.n, columns.whole
        for whiten in (True,) if whitened else (False, True):
            A, K = np.empty((m, n + self._intercept + k)), np.empty((n, n))
            columns.block(self._X, whole, A[:, :n])
            columns.lower_block(whole, K)
            ridge = blas.Ridge(A, K, self._y, self._roots, self._unit, reg, whiten, _LEAST_PIVOT)
            if not ridge.sound:
                continue
            W = ridge.solution[:n]
            b = self._offset + ridge.solution[n] if self._intercept else self._offset
            sums = columns.block_sums(self._X, whole, self._targets, W, b, _SQUARE, wrt)
            sums = add_penalty(sums, columns, W, reg, wrt)
            if ridge.excess(sums.d_weights, sums.d_intercept) <= self._tol * sums.value:
                name = "features" if whiten else "cholesky"
                return Solution(
                    kernel, centers, W, b, sums.value, reg, name, whitened=whiten, sums=sums
                )
        return None
