"""The normal equations of a step in the weights of fixed centres, as a sum over the rows.

Every solver, greedy selection and the variational posterior take them from `normal_equations`. For
a problem so small that Python's own time would dominate, `SmallRidge` has the native core form and
factor them in one call.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Rows, Solution, Source, Trend
from ..._data.objective import add_penalty, diagonal_mean
from ..._linalg import dense
from ..._linalg.cholesky import Triangle
from ..._model import KernelModel
from ..._native import blas, pointwise
from ..._native.types import Array, Points
from ..._runtime import memory
from ..._runtime.arrays import FLOAT64, clean
from ..._runtime.sampling import systematic_sample
from ...kernels import Kernel
from ...kernels._columns import Columns, Products
from ...losses import Loss, Square

#: Up to this many multiply-adds, one thread solves a problem before Python could share it out.
_SMALL = 4e7
#: The least cost of a kernel entry, in the same units.
_ENTRY = 16
#: An unpivoted factor is trusted while its squared pivots keep this share of their entries.
_LEAST_PIVOT = 1e-10
_SQUARE = pointwise.Square()


class Thinning(NamedTuple):
    """Rows that weigh little in a Hessian are sampled, and each one drawn stands for several.

    A row that weighs no more than the penalty cannot be much of the Hessian in any direction.
    """

    #: The most that a drawn row may weigh.
    heaviest: float
    #: And the most as a share of all the rows' weight.
    share: float

    @classmethod
    def of(cls, problem: Problem, centers: Points) -> "Thinning":
        return cls(2 * problem.reg / diagonal_mean(problem.kernel, centers), 1 / centers.shape[0])

    def __call__(self, h: Array, p: Array) -> Array:
        """New weights for a block of rows, given h, a column for each Hessian, and their p."""
        total = h.sum(axis=0) / (p.sum() or 1.0)
        quantum = np.maximum(np.minimum(self.heaviest, self.share * total), 1e-300)
        return systematic_sample(h, quantum)


class Expansion(NamedTuple):
    """The function g + b about which a loss is expanded to second order.

    The normal equations are those of the new function f + b that minimises `pull` times the
    expansion of E, plus 1 - `pull` times the same quadratic form of f - g. So 1 is Newton's step,
    and 0 carries g over to other centres.
    """

    loss: Loss
    function: KernelModel
    pull: float
    #: Whether all outputs use one matrix, with their mean curvature.
    shared: bool = True
    #: Samples the light rows, for a Hessian that only preconditions.
    thin: Thinning | None = None
    #: Whether plain columns may be multiplied in float32, for a Hessian that only preconditions.
    single: bool = False

    @classmethod
    def about(cls, solution: Solution) -> "Expansion":
        """That of the square loss, whose normal equations give its minimiser in one step."""
        return cls(Square(), solution.function(), pull=1.0)

    def units(self, X: Points) -> Array:
        """g(X)"""
        if not self.function.n_units:
            return np.zeros((X.shape[0], self.function.weights.shape[1]))
        columns, W = self.function._prepared(FLOAT64)
        return columns.product(X, W)


def normal_equations(
    source: Source, kernel: Kernel, centers: Points, expansion: Expansion, L: Triangle | None = None
) -> Products:
    """Their part that comes from the rows, in the centres' plain columns or in their features.

    The features are L^-1 K(centers, x). The constant's column comes last, whether or not it is used.
    """
    return source.sum(_of_rows, kernel, centers, expansion, L)


def _of_rows(
    rows: Rows, kernel: Kernel, centers: Points, expansion: Expansion, L: Triangle | None
) -> Products:
    return row_equations(rows, kernel._columns(centers), expansion, L)


def row_equations(
    rows: Rows, columns: Columns, expansion: Expansion, L: Triangle | None = None
) -> Products:
    """With h = p V''/2 at the expansion, and t = h g - pull p V'/2."""
    equal = expansion.loss._quadratic and rows.weight is None and expansion.thin is None

    def weigh(part: slice) -> tuple[Array | None, Array]:
        h, t = _row_weights(rows[part], expansion)
        return None if equal else h, t

    shape = 1 if expansion.shared else rows.y.shape[1], rows.y.shape[1]
    sums = columns.squares(rows.X, weigh, shape, L, single=expansion.single)
    if equal:
        sums.squares[:] *= rows.unit
    return sums


def _row_weights(rows: Rows, expansion: Expansion) -> tuple[Array, Array]:
    """The rows' weights in `squares`, and in `targets`."""
    g, p = expansion.units(rows.X), rows.p[:, None] / 2
    _, slopes, h = expansion.loss._pointwise().evaluate(g + expansion.function.intercept, rows.y)
    if expansion.shared:
        h = h.mean(axis=1, keepdims=True)
    h = p * h if expansion.thin is None else expansion.thin(p * h, rows.p)
    return h, h * g - expansion.pull * p * slopes


def without_trend(squares: Array, trend: Trend) -> tuple[Array, Array]:
    """The features' full matrix once the intercept is eliminated, and their mean as a row."""
    matrix = dense.mirror(squares[:-1, :-1].copy())
    mean = trend.constant_part(squares[-1:, :-1] * (1 / squares[-1, -1]))
    return dense.matmul(mean.T, squares[-1:, :-1], add_to=matrix, factor=-1.0), mean


class SmallRidge:
    """Rows that are ready for one solve after another, each to the share `tol` of E."""

    def __init__(self, rows: Rows, offset: Array, trend: Trend, tol: float) -> None:
        self._X, self._targets = rows.X, rows.targets.cut(slice(None))
        self._y, self._offset, self._trend = clean(rows.y - offset), offset, trend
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
        return cls(rows, problem.offset, problem.trend, tol) if fits else None

    def solve(
        self, kernel: Kernel, centers: Points, reg: float, whitened: bool, wrt: Collection[str]
    ) -> Solution | None:
        """The solution, if its true gradient confirms it. `whitened` skips the plain columns."""
        columns, wrt, (m, k) = kernel._columns(centers), {"weights", *wrt}, self._y.shape
        n, whole = columns.n, columns.whole
        for whiten in (True,) if whitened else (False, True):
            A, K = np.empty((m, n + self._trend.size + k)), np.empty((n, n))
            columns.block(self._X, whole, A[:, :n])
            columns.lower_block(whole, K)
            ridge = blas.Ridge(A, K, self._y, self._roots, self._unit, reg, whiten, _LEAST_PIVOT)
            if not ridge.sound:
                continue
            W = ridge.solution[:n]
            b = self._offset + self._trend.intercept(ridge.solution[n:])
            sums = columns.block_sums(self._X, whole, self._targets, W, b, _SQUARE, wrt)
            sums = add_penalty(sums, columns, W, reg, wrt)
            if ridge.excess(sums.d_weights, sums.d_intercept) <= self._tol * sums.value:
                name = "features" if whiten else "cholesky"
                return Solution(
                    kernel, centers, W, b, sums.value, reg, name, whitened=whiten, sums=sums
                )
        return None
