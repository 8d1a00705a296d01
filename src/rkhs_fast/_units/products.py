"""The normal equations of a step in the weights, as a sum over rows."""

from typing import NamedTuple

import numpy as np

from .._gram import Kernel
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._problem import Rows
from .._runtime import threads
from .._runtime.arrays import FLOAT64
from .._types import Array, Points
from ..losses import Loss, Square
from .thinning import Thinning


class Anchor(NamedTuple):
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

    def units(self, X: Points) -> Array:
        """g(X)"""
        if not self.function.n_units:
            return np.zeros((X.shape[0], self.function.weights.shape[1]))
        columns, W = self.function._prepared(FLOAT64)
        return columns.product(X, W)


class Products(NamedTuple):
    """With a_i = (L^-1 K(centers, x_i), 1) and h = V''/2 at the anchor."""

    squares: Array  # the lower triangles of sum_i p_i h_i a_i a_i', one or one per output
    targets: Array  # sum_i p_i a_i (h_i g(x_i) - pull V'/2)


def feature_products(
    rows: Rows, kernel: Kernel, centers: Points, L: Triangle | None, anchor: Anchor
) -> Products:
    columns, n, k = kernel._columns(centers), centers.shape[0], rows.y.shape[1]
    count = 1 if anchor.shared else k
    equal = anchor.loss == Square() and rows.weight is None and anchor.thin is None

    def term(task: slice) -> Products:
        total = Products(np.zeros((count, n + 1, n + 1)), np.zeros((n + 1, k)))
        space = np.empty((min(height, task.stop - task.start), n + 8 - n % 8))
        for start in range(task.start, task.stop, height):
            part = rows[start : min(start + height, task.stop)]
            h, t = _expansion(part, anchor)
            used = np.flatnonzero(h.any(axis=1) | t.any(axis=1))
            A = space[: len(used), : n + 1]
            A[:, n] = 1
            columns.gram(part.X if len(used) == len(h) else part.X[used], A[:, :n])
            if L is not None:
                L.solve_rows(A[:, :n])
            dense.matmul(A.T, t[used], add_to=total.targets)
            if anchor.single and L is None:
                _add_in_single(A, np.ones(len(A)) if equal else h[used, 0], total.squares[0])
            else:
                _add_squares(A, None if equal else h[used], total.squares)
        if equal:
            total.squares[:] *= rows.unit
        return total

    m = rows.shape[0]
    if n * n * count > 1200**2:
        height = 2048  # and the threads share the work on each block
        return term(slice(0, m))
    height = int(np.clip(2**17 // (n + 1), 384, 4096))
    tasks = threads.split(m, n * (n / 2 + columns.cost), least=2 * n + 256)
    return threads.add_up(term, tasks or [slice(0, 0)], parallel=columns.parallel)


def _expansion(rows: Rows, anchor: Anchor) -> tuple[Array, Array]:
    """The rows' weights in `squares`, and in `targets`."""
    g, p = anchor.units(rows.X), rows.p[:, None] / 2
    _, slopes, h = anchor.loss._pointwise().evaluate(g + anchor.function.intercept, rows.y)
    if anchor.shared:
        h = h.mean(axis=1, keepdims=True)
    h = p * h if anchor.thin is None else anchor.thin(p * h, rows.p)
    return h, h * g - anchor.pull * p * slopes


def _add_squares(A: Array, h: Array | None, total: Array) -> None:
    """Add A' diag(h) A for each column of h. A is lost."""

    def add(output: int) -> None:
        assert h is not None
        used = slice(None) if len(total) == 1 else np.flatnonzero(h[:, output])
        scaled = A[used]
        scaled *= np.sqrt(h[used, output : output + 1])
        dense.add_squares(scaled, total[output])

    if h is None:
        dense.add_squares(A, total[0])
    else:
        threads.run(add, range(len(total)))


def _add_in_single(A: Array, h: Array, total: Array) -> None:
    """Add A' diag(h) A at twice the speed, and to about eight digits. A is lost.

    The columns' means, which would cost digits, are taken out and put back in float64.
    """
    if not (mass := h.sum()):
        return
    mean = dense.matmul(A.T, h[:, None] / mass)
    rest, squares = np.empty(A.shape, np.float32), np.zeros(total.shape, np.float32)
    roots = np.sqrt(h / mass).astype(np.float32)[:, None]

    def convert(rows: slice) -> None:
        A[rows] -= mean.T
        rest[rows] = A[rows]
        rest[rows] *= roots[rows]

    def add(rows: slice) -> None:
        lower = rows, slice(rows.stop)
        total[lower] += mass * (squares[lower] + mean[rows] * mean[: rows.stop].T)

    threads.run(convert, threads.slices(len(A), 32))
    dense.add_squares(rest, squares)
    squares.flat[:: len(squares) + 1] *= 1 + 2.4e-7  # so that rounding leaves it definite
    threads.run(add, threads.slices(len(total), 64))


def centred(squares: Array, intercept: bool) -> tuple[Array, Array]:
    """The features' full matrix once the intercept is eliminated, and their mean as a row."""
    matrix = dense.mirror(squares[:-1, :-1].copy())
    mean = squares[-1:, :-1] * (intercept / squares[-1, -1])
    return dense.matmul(mean.T, squares[-1:, :-1], add_to=matrix, factor=-1.0), mean
