"""The normal equations of a step in the weights of fixed centres, as a sum over the rows.

Every solver, greedy selection and the variational posterior take them from `normal_equations`. An
`Expansion` says which step they are for. If a problem is so small that Python's own time would
dominate, `SmallRidge` has the native core form and factor the equations in one call.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Rows, Solution, Source, Trend
from ..._data.objective import add_penalty, diagonal_mean
from ..._data.trend import NO_TREND, inverse_root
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
_MAX_SMALL_WORK = 1e8
#: An entry of K costs at least this many multiply-adds.
_MIN_ENTRY_COST = 16
#: An unpivoted factor is trusted while each squared pivot keeps this share of its diagonal entry.
_MIN_SQUARED_PIVOT = 1e-10
#: The monomials of a trend are held for this many rows at a time.
_MONOMIAL_ROWS = 2048
_SQUARE = pointwise.Square()


class Thinning(NamedTuple):
    """Subsamples the rows that weigh little in a Hessian. Each row drawn stands for several.

    This is safe because a row that weighs no more than the penalty cannot be much of the Hessian in
    any direction.
    """

    #: A drawn row stands for at most this much weight.
    max_weight: float
    #: A drawn row also stands for at most this share of all the rows' weight.
    max_share: float

    @classmethod
    def of(cls, problem: Problem, centers: Points) -> "Thinning":
        return cls(2 * problem.reg / diagonal_mean(problem.kernel, centers), 1 / centers.shape[0])

    def __call__(self, h: Array, p: Array) -> Array:
        """New weights for a block of rows, from their p and their weights h in each Hessian."""
        total = h.sum(axis=0) / (p.sum() or 1.0)
        quantum = np.maximum(np.minimum(self.max_weight, self.max_share * total), 1e-300)
        return systematic_sample(h, quantum)


class Expansion(NamedTuple):
    """The function g + b about which a loss is expanded to second order.

    The normal equations are those of the new function f + b that minimises `pull` times the
    expansion of E, plus 1 - `pull` times the same quadratic form of f - g. So 1 is Newton's step,
    and 0 carries g over to other centres.
    """

    loss: Loss
    function: KernelModel
    #: The share of Newton's step that the equations take.
    pull: float
    #: Whether all outputs use one matrix, with their mean curvature.
    shared: bool = True
    #: Samples the light rows, for a Hessian that only preconditions.
    thin: Thinning | None = None
    #: Whether plain columns may be multiplied in float32, for a Hessian that only preconditions.
    single: bool = False

    @classmethod
    def about(cls, solution: Solution) -> "Expansion":
        """The square loss's expansion, whose normal equations give its minimiser in one step."""
        return cls(Square(), solution.function(), pull=1.0)

    def units(self, X: Points) -> Array:
        """g(X), the function's values without its intercept."""
        if not self.function.n_units:
            return np.zeros((X.shape[0], self.function.weights.shape[1]))
        columns, W = self.function._prepared(FLOAT64)
        return columns.product(X, W)


def normal_equations(
    source: Source,
    kernel: Kernel,
    centers: Points,
    expansion: Expansion,
    L: Triangle | None = None,
    trend: Trend = NO_TREND,
) -> Products:
    """The part of the normal equations that comes from the rows, without the penalty.

    They are in the plain columns of K, or, given L, in the features L^-1 K(centers, x). The
    constant's column comes next, whether or not it is used, and then any monomials of `trend`.
    """
    return source.sum(_of_rows, kernel, centers, expansion, L, trend)


def _of_rows(
    rows: Rows,
    kernel: Kernel,
    centers: Points,
    expansion: Expansion,
    L: Triangle | None,
    trend: Trend,
) -> Products:
    return row_equations(rows, kernel._columns(centers), expansion, L, trend)


def row_equations(
    rows: Rows,
    columns: Columns,
    expansion: Expansion,
    L: Triangle | None = None,
    trend: Trend = NO_TREND,
) -> Products:
    """`normal_equations` for rows in memory, and for centres that are prepared as `columns`."""
    equal = expansion.loss._quadratic and rows.weight is None and expansion.thin is None
    k, more = rows.y.shape[1], max(trend.size - 1, 0)

    def weigh(part: slice) -> tuple[Array | None, Array]:
        h, t = _row_weights(rows[part], expansion)
        if more:  # the monomials' products with the features come as those of further targets
            t = np.hstack([t, h * trend.basis(rows.X[part])[:, 1:]])
        return None if equal else h, t

    shape = 1 if expansion.shared else k, k + more
    sums = columns.squares(rows.X, weigh, shape, L, single=expansion.single)
    if equal:
        sums.squares[:] *= rows.unit
    if not more:
        return sums
    last = sum(
        dense.matmul(trend.basis(rows.X[part])[:, 1:].T, weigh(part)[1])
        for part in rows.blocks(_MONOMIAL_ROWS)
    )
    targets, squares = (
        np.vstack([sums.targets, last]),
        np.pad(sums.squares, ((0, 0), (0, more), (0, more))),
    )
    squares[0, -more:] = targets[:, k:].T
    return Products(squares, targets[:, :k].copy())


def _row_weights(rows: Rows, expansion: Expansion) -> tuple[Array, Array]:
    """Each row's factor h = p V''/2 in the matrix, and t = h g - pull p V'/2 in the targets."""
    g, p = expansion.units(rows.X), rows.p[:, None] / 2
    _, slopes, h = expansion.loss._pointwise().evaluate(g + expansion.function.intercept, rows.y)
    if expansion.shared:
        h = h.mean(axis=1, keepdims=True)
    h = p * h if expansion.thin is None else expansion.thin(p * h, rows.p)
    return h, h * g - expansion.pull * p * slopes


def without_trend(squares: Array, trend: Trend) -> tuple[Array, Array]:
    """The features' full matrix once the trend is eliminated, and the trend that fits each best.

    The second result has a row for the constant and for each monomial.
    """
    n = len(squares) - max(trend.size, 1)
    matrix, below = dense.mirror(squares[:n, :n].copy()), squares[n:, :n]
    if trend.monomials is None:
        mean = trend.constant_part(below * (1 / squares[-1, -1]))
    else:
        root = inverse_root(dense.mirror(squares[n:, n:].copy()))
        mean = dense.matmul(root.T, dense.matmul(root, below))
    return dense.matmul(mean.T, below, add_to=matrix, factor=-1.0), mean


class SmallRidge:
    """A small square-loss problem, prepared for one solve after another.

    Each solve finds E to the relative accuracy `tol`.
    """

    def __init__(self, rows: Rows, offset: Array, trend: Trend, tol: float) -> None:
        self._X, self._targets = rows.X, rows.targets.cut(slice(None))
        self._y, self._offset, self._trend = clean(rows.y - offset), offset, trend
        self._roots = None if rows.weight is None else np.sqrt(rows.p)
        self._unit = rows.unit if rows.weight is None else 1.0
        self._tol = tol

    @classmethod
    def of(cls, problem: Problem, centers: Points, tol: float) -> "SmallRidge | None":
        """None unless the problem is small, with as many centres as these and of the same kind."""
        rows, n = problem.rows, centers.shape[0]
        if (
            not isinstance(rows, Rows)
            or (m := len(rows.y)) * n * (n / 2 + _MIN_ENTRY_COST) > _MAX_SMALL_WORK
        ):
            return None
        if m * n * problem.kernel._columns(centers[:1]).cost > _MAX_SMALL_WORK:
            return None
        fits = memory.fits(8 * (m + 2 * n) * (n + 1 + problem.k))
        return cls(rows, problem.offset, problem.trend, tol) if fits else None

    def solve(
        self, kernel: Kernel, centers: Points, reg: float, whitened: bool, wrt: Collection[str]
    ) -> Solution | None:
        """The solution, or None unless its true gradient confirms it.

        The plain columns of K are tried before the orthonormal features, unless `whitened`.
        """
        columns, wrt, (m, k) = kernel._columns(centers), {"weights", *wrt}, self._y.shape
        n, whole = columns.n, columns.whole
        for whiten in (True,) if whitened else (False, True):
            A, K = np.empty((m, n + self._trend.size + k)), np.empty((n, n))
            columns.block(self._X, whole, A[:, :n])
            columns.lower_block(whole, K)
            ridge = blas.Ridge(
                A, K, self._y, self._roots, self._unit, reg, whiten, _MIN_SQUARED_PIVOT
            )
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
