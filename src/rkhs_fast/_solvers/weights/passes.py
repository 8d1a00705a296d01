"""Repeated passes over K(X, centers), which is either computed each time or kept in memory."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..._data import Problem, Rows
from ..._data.objective import add_penalty, objective
from ..._native.types import Array, Points
from ..._runtime import memory
from ..._runtime.arrays import FLOAT32, is_dense
from ...kernels import Kernel
from ...kernels._columns import Columns, LossSums, StoredColumns, TiledColumns
from ...losses import Loss

Sum = TypeVar("Sum")

#: K is kept for at most this many rows for each centre, so that memory stays O(n^2). A K that is no
#: larger than X may be kept too.
_MAX_KEPT_ROWS_PER_CENTER = 16
#: Passes in float32 pay from this many entries of K on.
_MIN_FLOAT32_ENTRIES = 1e7
#: The square of an entry's error in float32 must be below this share of the least curvature that
#: reg gives.
_MAX_FLOAT32_ERROR = 0.01


class Passes:
    def __init__(self, problem: Problem, centers: Points, keep: bool = False) -> None:
        self.problem, self.centers = problem, centers
        self._columns, self._kept = problem.kernel._columns(centers), None
        if keep:
            rows = problem.rows.in_memory("keeping K")
            self._kept = replace(rows, X=self._columns.gram(rows.X))
            self._columns = StoredColumns(self._columns.symmetric_gram())

    @staticmethod
    def can_keep(problem: Problem, n: int) -> bool:
        rows, (m, d) = problem.rows, problem.rows.shape
        if not isinstance(rows, Rows) or rows.mapped:
            return False
        small = m <= _MAX_KEPT_ROWS_PER_CENTER * n or (n <= d and is_dense(rows.X))
        return small and memory.spare(8 * (m + n) * n)

    @staticmethod
    def suit_float32(problem: Problem, centers: Points, least_eigenvalue: float) -> bool:
        """Whether `float32_product` helps, given the least eigenvalue of the centres' K."""
        n, kernel = centers.shape[0], problem.kernel
        if problem.rows.shape[0] * n < _MIN_FLOAT32_ENTRIES:
            return False
        curvature = problem.reg * least_eigenvalue * kernel._diagonal(centers).min()
        return kernel._float32_error(centers) < math.sqrt(_MAX_FLOAT32_ERROR * curvature)

    def float32_product(self, theta: Array) -> Array:
        """Half of E's Hessian times theta, with the rows' part in float32."""
        problem = self.problem
        image = problem.rows.sum(_float32_product, problem.kernel, self.centers, theta)
        image[:-1] += problem.reg * self._columns.symmetric_product(theta[:-1])
        image[-1] = problem.trend.constant_part(image[-1])
        return image

    def sum(self, function: Callable[..., Sum], *args: Any) -> Sum:
        """Add up `function(rows, columns, *args)`, as `Source.sum` does."""
        if self._kept is not None:
            return function(self._kept, self._columns, *args)
        return self.problem.rows.sum(_computed, self.problem.kernel, self.centers, function, *args)

    def objective(self, theta: Array, wrt: Collection[str], *, zero_y: bool = False) -> LossSums:
        """E and the gradients named in `wrt`.

        With `zero_y`, y counts as zero. For the square loss, the gradient in theta is then E's
        Hessian times theta.
        """
        W, b, problem = theta[:-1], theta[-1], self.problem
        if set(wrt) != {"weights"}:
            return objective(problem, self.centers, W, b, wrt)
        sums = self.sum(_loss_sums, W, b, problem.loss, zero_y)
        return add_penalty(sums, self._columns, W, problem.reg, wrt)


def _computed(
    rows: Rows, kernel: Kernel, centers: Points, function: Callable[..., Sum], *args: Any
) -> Sum:
    return function(rows, kernel._columns(centers), *args)


def _float32_product(rows: Rows, kernel: Kernel, centers: Points, theta: Array) -> Array:
    with np.errstate(all="ignore"):  # conjugate gradients drop what is not finite
        columns = kernel._columns(centers, FLOAT32)
        assert isinstance(columns, TiledColumns)
        return columns.normal_product(rows.X, rows.targets, theta)


def _loss_sums(
    rows: Rows, columns: Columns, W: Array, intercept: Array, loss: Loss, zero_y: bool
) -> LossSums:
    targets = rows.targets._replace(y=None) if zero_y else rows.targets
    return columns.loss_sums(rows.X, targets, W, intercept, loss._pointwise(), ["weights"])
