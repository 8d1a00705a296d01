"""What all columns share: the threaded loops, and products built from stored blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from ..._linalg import dense
from ..._linalg.cholesky import Triangle
from ..._linalg.dense import add_in_single, add_weighted
from ..._native import pointwise
from ..._native.tiles import ALIGN, PERIOD
from ..._native.types import Array, Points
from ..._runtime import config, threads
from ..._runtime.arrays import clean, is_dense
from ..._runtime.blas_limit import serial_blas
from ..._runtime.deferred import blas
from ..._runtime.loss_function import LossFunction

_BLOCK = 1 << 18  # kernel entries stored at a time by one thread
_CONVERTED = 1 << 20  # entries of X converted at a time by one thread
_ROWS = 48  # the native code's blocks of rows divide this, or are twice it
#: Sums of squares with more entries than this are too large for each thread to have its own.
_SHARED_SQUARES = 1200**2
#: Each task of a pass with gradients sets up and returns n x d sums, which this many rows pay for.
_SET_UP_ROWS, _SET_UP_ROWS_PER_FEATURE = 256, 8
_PROBES = 32  # rows for which symmetry is checked beyond the diagonal blocks
_LINEAR = pointwise.Pairing()
#: The side of a stored square that stays in the second-level cache while it is multiplied.
_SIDE = 512
#: Packing a row costs about as much as this many of its kernel entries. No block has fewer rows.
_ROW_COST = 16
#: With fewer rows than this, tasks are cut along the centres: for a Gram matrix, and for a product.
_FEW_FOR_GRAM, _FEW_FOR_PRODUCT = 16 * _ROWS, 4 * _ROWS
#: Below this order, using each entry of a symmetric K both ways does not repay its extra sums.
_BOTH_WAYS = 2048
#: Its tasks: the columns of one call, and their most multiply-adds and rows. There are at least the
#: last number of them, because a triangle's tasks are unequal.
_BOTH_COLUMNS, _BOTH_WORK, _BOTH_ROWS, _BOTH_TASKS = 1024, 4e9, 12 * ALIGN, 16
#: Rows of a block of K'K, for BLAS's full rate: if threads share it, and else fewest and most.
_SHARED_HEIGHT, _LEAST_HEIGHT, _MOST_HEIGHT = 2048, 384, 4096


class Targets(NamedTuple):
    """y as a matrix, and the rows' weights p = unit * weight. None is y = 0, or weight = 1."""

    y: Array | None
    weight: Array | None
    unit: float

    def cut(self, rows: slice) -> "Targets":
        y, weight = (None if a is None else clean(a[rows]) for a in (self.y, self.weight))
        return Targets(y, weight, self.unit)


class LossSums(NamedTuple):
    """sum_i p_i V(f(x_i) + b, y_i) and its gradients; those not asked for are None."""

    value: float
    d_intercept: Array
    d_weights: Any
    d_centers: Any
    d_parameters: Any
    d_rows: Any = None


class Products(NamedTuple):
    """With a_i = (L^-1 K(Z, x_i), 1)."""

    squares: Array  # the lower triangles of sum_i h_i a_i a_i', one for each column of h
    targets: Array  # sum_i a_i t_i'


class Columns(ABC):
    """The functions K(., z) for the n rows z of a matrix Z.

    A subclass computes blocks, serially. `span` is a range of Z that starts at a multiple of
    ALIGN. Weights are contiguous matrices of `dtype`.
    """

    #: Whether `block` may be called from our threads.
    parallel = True

    def __init__(self, Z: Points, dtype: np.dtype[Any], cost: float) -> None:
        self.Z, self.dtype = Z, dtype
        self.n: int = Z.shape[0]
        self.cost = cost  # of one entry, in multiply-adds
        self.whole = slice(0, self.n)

    @abstractmethod
    def block(self, X: Points, span: slice, out: Array) -> None:
        """out = K(X, Z[span])"""

    def block_product(self, X: Points, span: slice, W: Array, out: Array) -> None:
        """out = K(X, Z[span]) W"""
        out[:] = 0
        with serial_blas():
            for rows in threads.slices(X.shape[0], _SIDE):
                for part in threads.slices(len(W), _SIDE):
                    columns = slice(span.start + part.start, span.start + part.stop)
                    blas.gemm(self._stored(X[rows], columns), W[part], out[rows], 1.0, 1.0)

    def block_sums(
        self,
        X: Points,
        span: slice,
        targets: Targets,
        W: Array,
        intercept: Array,
        loss: pointwise.Pointwise | LossFunction,
        wrt: Container[str],
    ) -> LossSums:
        """The loss over these rows, with its gradients in the weights and intercept."""
        value, d_intercept, d_weights = 0.0, np.zeros_like(intercept), np.zeros_like(W)
        for rows in threads.slices(X.shape[0], stored_rows(len(W))):
            K = self._stored(X[rows], span)
            y, weight, unit = targets.cut(rows)
            p = np.full(len(K), unit) if weight is None else unit * weight
            f = np.tile(intercept, (len(K), 1))
            blas.gemm(K, W, f, 1.0, 1.0)
            values, slopes, _ = loss.evaluate(f, np.zeros_like(f) if y is None else y)
            slopes *= p[:, None]
            blas.gemm(K.T, slopes, d_weights, 1.0, 1.0)
            value += dense.dot(p, values)
            d_intercept += slopes.sum(axis=0)
        return LossSums(value, d_intercept, d_weights, None, None)

    def block_fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        """Add row i of K(X, Z), times its factor, to row i % len(out) of `out`. Returns K' T."""
        back = np.zeros((self.n, T.shape[1]))
        for rows in threads.slices(X.shape[0], len(out)):
            K = self._stored(X[rows], self.whole)
            with serial_blas():
                blas.gemm(K.T, T[rows], back, 1.0, 1.0)
            out[: len(K)] += factors[rows, None] * K
        return back

    def block_contract(self, X: Points, span: slice, G: Array, wrt: Container[str]) -> LossSums:
        """`contract` for K(X, Z[span]). Only the tiles have it."""
        raise NotImplementedError("these columns have no gradients")

    def probe(self, X: Points, span: slice) -> None:  # noqa: B027  (most have nothing to check)
        """Refuse a K that is asymmetric between these few rows and Z[span]."""

    def _stored(self, X: Points, span: slice) -> Array:
        K = np.empty((X.shape[0], span.stop - span.start), self.dtype)
        self.block(X, span, K)
        return K

    def _split_rows(self, X: Points, work: float, least: int = 1) -> list[slice]:
        """Tasks over rows that cost `work` for each kernel entry."""
        most = max(_ROWS, _CONVERTED // self.cost)
        return threads.split(X.shape[0], self.n * work, multiple=_ROWS, least=least, most=most)

    def _is_small(self, X: Points, work: float) -> bool:
        return bool(X.shape[0] * (self.n + _ROW_COST) * work < 2 * threads.MIN_TASK)

    def gram(self, X: Points, out: Array | None = None) -> Array:
        """K(X, Z), in an `out` whose rows are contiguous."""
        m = X.shape[0]
        K = np.empty((m, self.n), self.dtype) if out is None else out
        if self._is_small(X, self.cost):
            self.block(X, self.whole, K)
        elif m >= min(self.n, _FEW_FOR_GRAM):
            tasks = self._split_rows(X, self.cost)
            threads.run(lambda t: self.block(X[t], self.whole, K[t]), tasks, parallel=self.parallel)
        else:
            tasks = threads.split(self.n, m * self.cost, multiple=ALIGN)
            threads.run(lambda t: self.block(X, t, K[:, t]), tasks, parallel=self.parallel)
        return K

    def symmetric_gram(self, out: Array | None = None) -> Array:
        """K(Z, Z), computed on one triangle."""
        K = np.empty((self.n, self.n), self.dtype) if out is None else out

        def fill(rows: slice) -> None:
            self.lower_block(rows, K[rows, : rows.stop])

        threads.run(fill, self._triangle_tasks(self.cost), parallel=self.parallel)
        return dense.mirror(K)

    def lower_block(self, rows: slice, out: Array) -> None:
        """The rows of K(Z, Z), as far as the end of their square block on the diagonal."""
        self.block(self.Z[rows], slice(0, rows.stop), out)

    def _triangle_tasks(self, work: float) -> list[slice]:
        return threads.split(self.n, self.n * work / 2, multiple=ALIGN)[::-1]

    def product(self, X: Points, W: Array, out: Array | None = None) -> Array:
        """K(X, Z) W, in a contiguous `out`."""
        m, work = X.shape[0], self.cost + W.shape[1]
        f = np.empty((m, W.shape[1]), self.dtype) if out is None else out

        def by_rows(rows: slice) -> None:
            self.block_product(X[rows], self.whole, W, f[rows])

        def by_centers(span: slice) -> Array:
            term = np.empty_like(f)
            self.block_product(X, span, W[span], term)
            return term

        if self._is_small(X, work):
            self.block_product(X, self.whole, W, f)
        elif m >= min(self.n, _FEW_FOR_PRODUCT):
            threads.run(by_rows, self._split_rows(X, work), parallel=self.parallel)
        else:
            tasks = threads.split(self.n, m * work, multiple=ALIGN)
            f[:] = threads.add_up(by_centers, tasks, parallel=self.parallel)
        return f

    def symmetric_product(self, W: Array) -> Array:
        """K(Z, Z) W in float64. Each entry below the diagonal blocks is used both ways."""
        if self.n < _BOTH_WAYS:
            return self.product(self.Z, W)

        def both_ways(rows: slice) -> Array:
            X, term = self.Z[rows], np.zeros_like(W)
            self.block_product(X, rows, W[rows], term[rows])
            for span in threads.slices(rows.start, _BOTH_COLUMNS):
                ahead, back = self.block_both_ways(X, span, W[span], W[rows])
                term[rows] += ahead
                term[span] = back
            return term

        size = min(_BOTH_WORK / (self.n * self.cost), _BOTH_ROWS, self.n / _BOTH_TASKS)
        tasks = threads.slices(self.n, ALIGN * max(1, int(size // ALIGN)))[::-1]
        return threads.add_up(both_ways, tasks, parallel=self.parallel)

    def block_both_ways(self, X: Points, span: slice, W: Array, T: Array) -> tuple[Array, Array]:
        """K W and K' T, for K = K(X, Z[span])."""
        self.probe(X[:_PROBES], span)
        K = self._stored(X, span)
        with serial_blas():
            return dense.matmul(K, W), dense.matmul(K.T, T)

    def loss_sums(
        self,
        X: Points,
        targets: Targets,
        W: Array,
        intercept: Array,
        loss: pointwise.Pointwise | LossFunction,
        wrt: Container[str],
    ) -> LossSums:
        """The loss of f = K(X, Z) W + intercept, and its gradients, in one pass over X."""

        def term(rows: slice) -> LossSums:
            return self.block_sums(X[rows], self.whole, targets.cut(rows), W, intercept, loss, wrt)

        return self._add_over_rows(X, term, self.cost + W.shape[1], wrt)

    def contract(self, X: Points, G: Array, wrt: Container[str]) -> LossSums:
        """The sum of G * K(X, Z), and its gradients in "rows", "centers" and "parameters"."""

        def term(rows: slice) -> LossSums:
            return self.block_contract(X[rows], self.whole, G[rows], wrt)

        return self._add_over_rows(X, term, self.cost, wrt)

    def _add_over_rows(
        self, X: Points, term: Callable[[slice], LossSums], work: float, wrt: Container[str]
    ) -> LossSums:
        """Add the terms, and stack their gradients in the rows. A pass back doubles the `work`."""
        if self._is_small(X, 2 * work):
            return term(slice(0, X.shape[0]))
        least = _SET_UP_ROWS + _SET_UP_ROWS_PER_FEATURE * X.shape[1] * is_dense(self.Z)
        tasks = self._split_rows(X, 2 * work, least=least)
        if "rows" not in wrt or len(tasks) == 1:
            return threads.add_up(term, tasks, parallel=self.parallel)
        d_rows = np.empty(X.shape)

        def without_rows(rows: slice) -> LossSums:
            d_rows[rows] = (sums := term(rows)).d_rows
            return sums._replace(d_rows=None)

        return threads.add_up(without_rows, tasks, parallel=self.parallel)._replace(d_rows=d_rows)

    def pairing(self, X: Points, T: Array, W: Array, wrt: Container[str]) -> LossSums:
        """The sum of T * (K(X, Z) W), and its gradients in "weights", "rows", "centers" and
        "parameters".
        """
        return self.loss_sums(X, Targets(T, None, 1.0), W, np.zeros(W.shape[1]), _LINEAR, wrt)

    def fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        """`block_fold` for any number of rows in `out`."""
        m, height = X.shape[0], len(out)

        def term(part: slice) -> Array:
            rows = (np.arange(0, m, height)[:, None] + np.arange(part.start, part.stop)).ravel()
            rows = rows[rows < m]
            return self.block_fold(X[rows], factors[rows], T[rows], out[part])

        return threads.add_up(term, threads.slices(min(m, height), PERIOD), parallel=self.parallel)

    def squares(
        self,
        X: Points,
        weigh: Callable[[slice], tuple[Array | None, Array]],
        widths: tuple[int, int],
        L: Triangle | None = None,
        *,
        single: bool = False,
    ) -> Products:
        """K'K and K't. `weigh` gives h and t, of these widths, for some rows; h = None is 1.

        With `single`, one h and no L, the squares may have only eight digits.
        """
        m, n, (count, k) = X.shape[0], self.n, widths

        def term(task: slice) -> Products:
            total = Products(np.zeros((count, n + 1, n + 1)), np.zeros((n + 1, k)))
            space = np.empty((min(height, task.stop - task.start), n + 8 - n % 8))
            for start in range(task.start, task.stop, height):
                h, t = weigh(rows := slice(start, min(start + height, task.stop)))
                part = X[rows]
                if h is not None and not (used := h.any(axis=1) | t.any(axis=1)).all():
                    part, h, t = part[np.flatnonzero(used)], h[used], t[used]
                A = space[: len(t), : n + 1]
                A[:, n] = 1
                self.gram(part, A[:, :n])
                if L is not None:
                    L.solve_rows(A[:, :n])
                dense.matmul(A.T, t, add_to=total.targets)
                if single and L is None:
                    add_in_single(A, np.ones(len(A)) if h is None else h[:, 0], total.squares[0])
                else:
                    add_weighted(A, h, total.squares)
            return total

        if n * n * count > _SHARED_SQUARES:
            height = _SHARED_HEIGHT
            return term(slice(0, m))
        height = int(np.clip(_BLOCK // (2 * n + 2), _LEAST_HEIGHT, _MOST_HEIGHT))
        tasks = threads.split(m, n * (n / 2 + self.cost), least=2 * n + _SET_UP_ROWS)
        return threads.add_up(term, tasks or [slice(0, 0)], parallel=self.parallel)


def stored_rows(n: int) -> int:
    """The rows of a block that one thread stores, for n centres."""
    return max(_ROW_COST, _BLOCK // max(n, 1))


def squares_scratch(n: int) -> int:
    """About the entries that `squares` takes beside its result, for n centres."""
    copies = 1 if n * n > _SHARED_SQUARES else config.n_threads()
    return min(_SHARED_HEIGHT, 8 * n) * (n + 8) * copies
