"""The interface of `Columns`, and the threaded loops that all its implementations share.

A method whose name starts with ``block`` does one task on one thread. The other methods split a
whole computation into such tasks. By default a task stores a block of K and multiplies it with
BLAS, so a subclass needs to supply only `block`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from ..._linalg import dense
from ..._linalg.cholesky import Triangle
from ..._linalg.dense import add_weighted, add_weighted_float32
from ..._native import pointwise
from ..._native.tiles import ALIGN, PERIOD
from ..._native.types import Array, Points
from ..._runtime import config, threads
from ..._runtime.arrays import clean, is_dense
from ..._runtime.blas_limit import serial_blas
from ..._runtime.deferred import blas
from ..._runtime.loss_function import LossFunction

#: One thread stores this many kernel entries at a time.
_BLOCK_ENTRIES = 1 << 18
#: One thread converts this many entries of X at a time.
_CONVERTED_ENTRIES = 1 << 20
#: Tasks have a multiple of this many rows. The native blocks of rows divide it, or are twice it.
_ROW_MULTIPLE = 48
#: Packing a row costs about as much as this many of its kernel entries. No block has fewer rows.
_ROW_COST = 16
#: A stored square with this side stays in the second-level cache while it is multiplied.
_CACHED_SIDE = 512
#: With fewer rows than this, a Gram matrix is split into tasks along the centres instead.
_MIN_ROWS_TO_SPLIT_GRAM = 16 * _ROW_MULTIPLE
#: With fewer rows than this, a product is split into tasks along the centres instead.
_MIN_ROWS_TO_SPLIT_PRODUCT = 4 * _ROW_MULTIPLE
#: Each task of a pass with gradients sets up and returns n x d sums. This many rows repay that.
_SET_UP_ROWS = 256
#: With dense centres, such a task needs this many more rows for each feature.
_SET_UP_ROWS_PER_FEATURE = 8
#: It also holds the interpreter for a while, which this many multiply-adds repay.
_SET_UP_WORK = 3e7

#: Below this order, using each entry of a symmetric K both ways does not repay the extra sums.
_SYMMETRIC_MIN_ORDER = 2048
#: A task of `symmetric_product` takes this many columns in one call.
_SYMMETRIC_COLUMNS = 1024
#: Such a task does at most this many multiply-adds.
_SYMMETRIC_MAX_WORK = 4e9
#: Such a task has at most this many rows.
_SYMMETRIC_MAX_ROWS = 12 * ALIGN
#: There are at least this many tasks, because those of a triangle are of unequal sizes.
_SYMMETRIC_MIN_TASKS = 16
#: Outside the diagonal blocks, symmetry is checked for this many rows of each task.
_SYMMETRY_CHECK_ROWS = 32

#: If K'K has more entries than this, it is too large for each thread to have its own copy.
_MAX_PER_THREAD_SQUARES = 1200**2
#: When the threads share K'K, BLAS reaches its full rate on blocks of this many rows.
_SQUARES_SHARED_ROWS = 2048
#: When each thread has its own K'K, BLAS reaches its full rate on blocks between these sizes.
_SQUARES_MIN_ROWS = 384
_SQUARES_MAX_ROWS = 4096

#: The loss V(f, t) = t f, with which `loss_sums` computes a `pairing`.
_PAIRING_LOSS = pointwise.Pairing()


class Targets(NamedTuple):
    """The targets y as a matrix, and the rows' weights p = unit * weight.

    A y of None stands for zeros, and a weight of None for ones.
    """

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
    """The result of `Columns.squares`, where row i has the features a_i = (L^-1 K(Z, x_i), 1)."""

    squares: Array  # the lower triangles of sum_i h_i a_i a_i', one for each column of h
    targets: Array  # sum_i a_i t_i'


class Columns(ABC):
    """The functions K(., z) for the n rows z of a matrix Z.

    In the methods, `span` is a range of the rows of Z that starts at a multiple of ALIGN. The
    weights W are a contiguous matrix of `dtype`. `wrt` names the gradients that are wanted, among
    "weights", "rows", "centers" and "parameters".
    """

    #: Whether `block` may be called from the library's worker threads.
    parallel = True

    def __init__(self, Z: Points, dtype: np.dtype[Any], cost: float) -> None:
        self.Z, self.dtype = Z, dtype
        self.n: int = Z.shape[0]
        self.cost = cost  # the multiply-adds that one kernel entry takes
        self.whole = slice(0, self.n)

    @abstractmethod
    def block(self, X: Points, span: slice, out: Array) -> None:
        """out = K(X, Z[span])"""

    def block_product(self, X: Points, span: slice, W: Array, out: Array) -> None:
        """out = K(X, Z[span]) W"""
        out[:] = 0
        with serial_blas():
            for rows in threads.slices(X.shape[0], _CACHED_SIDE):
                for part in threads.slices(len(W), _CACHED_SIDE):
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
        """`contract` for K(X, Z[span]). Only `TiledColumns` implement it."""
        raise NotImplementedError("these columns have no gradients")

    def probe(self, X: Points, span: slice) -> None:  # noqa: B027  (most have nothing to check)
        """Refuse a K that is asymmetric between these few rows and Z[span]."""

    def _stored(self, X: Points, span: slice) -> Array:
        """K(X, Z[span]) as an array."""
        K = np.empty((X.shape[0], span.stop - span.start), self.dtype)
        self.block(X, span, K)
        return K

    def _split_rows(self, X: Points, work: float, least: int = 1) -> list[slice]:
        """Split X into tasks of at least `least` rows, where a kernel entry costs `work`."""
        most = max(_ROW_MULTIPLE, _CONVERTED_ENTRIES // self.cost)
        return threads.split(
            X.shape[0], self.n * work, multiple=_ROW_MULTIPLE, least=least, most=most
        )

    def _is_small(self, X: Points, work: float) -> bool:
        """Whether a pass over X, where a kernel entry costs `work`, is too small to split."""
        return bool(X.shape[0] * (self.n + _ROW_COST) * work < 2 * threads.MIN_TASK)

    def gram(self, X: Points, out: Array | None = None) -> Array:
        """K(X, Z). If `out` is given, each of its rows must be contiguous."""
        m = X.shape[0]
        K = np.empty((m, self.n), self.dtype) if out is None else out
        if self._is_small(X, self.cost):
            self.block(X, self.whole, K)
        elif m >= min(self.n, _MIN_ROWS_TO_SPLIT_GRAM):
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
        """out = these rows of K(Z, Z), up to the end of their square block on the diagonal."""
        self.block(self.Z[rows], slice(0, rows.stop), out)

    def _triangle_tasks(self, work: float) -> list[slice]:
        """Ranges of rows that cover the lower triangle, with the longest rows first."""
        return threads.split(self.n, self.n * work / 2, multiple=ALIGN)[::-1]

    def product(self, X: Points, W: Array, out: Array | None = None) -> Array:
        """K(X, Z) W. If `out` is given, it must be contiguous."""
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
        elif m >= min(self.n, _MIN_ROWS_TO_SPLIT_PRODUCT):
            threads.run(by_rows, self._split_rows(X, work), parallel=self.parallel)
        else:
            tasks = threads.split(self.n, m * work, multiple=ALIGN)
            f[:] = threads.add_up(by_centers, tasks, parallel=self.parallel)
        return f

    def symmetric_product(self, W: Array) -> Array:
        """K(Z, Z) W in float64. Each entry below the diagonal blocks serves its mirror too."""
        if self.n < _SYMMETRIC_MIN_ORDER:
            return self.product(self.Z, W)

        def both_ways(rows: slice) -> Array:
            X, term = self.Z[rows], np.zeros_like(W)
            self.block_product(X, rows, W[rows], term[rows])
            for span in threads.slices(rows.start, _SYMMETRIC_COLUMNS):
                ahead, back = self.block_both_ways(X, span, W[span], W[rows])
                term[rows] += ahead
                term[span] = back
            return term

        size = min(
            _SYMMETRIC_MAX_WORK / (self.n * self.cost),
            _SYMMETRIC_MAX_ROWS,
            self.n / _SYMMETRIC_MIN_TASKS,
        )
        tasks = threads.slices(self.n, ALIGN * max(1, int(size // ALIGN)))[::-1]
        return threads.add_up(both_ways, tasks, parallel=self.parallel)

    def block_both_ways(self, X: Points, span: slice, W: Array, T: Array) -> tuple[Array, Array]:
        """K W and K' T, for K = K(X, Z[span])."""
        self.probe(X[:_SYMMETRY_CHECK_ROWS], span)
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
        """Add up `term` over tasks of rows, but stack the gradients in the rows.

        `work` is the cost of a kernel entry on the forward pass. The backward pass doubles it.
        """
        if self._is_small(X, 2 * work):
            return term(slice(0, X.shape[0]))
        least = _SET_UP_ROWS + int(_SET_UP_WORK / (2 * work * max(self.n, 1)))
        if is_dense(self.Z):
            least += _SET_UP_ROWS_PER_FEATURE * X.shape[1]
        tasks = self._split_rows(X, 2 * work, least=least)
        if "rows" not in wrt or len(tasks) == 1:
            return threads.add_up(term, tasks, parallel=self.parallel)
        d_rows = np.empty(X.shape)

        def without_rows(rows: slice) -> LossSums:
            d_rows[rows] = (sums := term(rows)).d_rows
            return sums._replace(d_rows=None)

        return threads.add_up(without_rows, tasks, parallel=self.parallel)._replace(d_rows=d_rows)

    def pairing(self, X: Points, T: Array, W: Array, wrt: Container[str]) -> LossSums:
        """The sum of T * (K(X, Z) W), and its gradients."""
        return self.loss_sums(X, Targets(T, None, 1.0), W, np.zeros(W.shape[1]), _PAIRING_LOSS, wrt)

    def fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        """`block_fold` on all the threads, for an `out` of any number of rows.

        With random signs among the factors, `out` is a sketch of the rows of K.
        """
        m, period = X.shape[0], len(out)

        def term(part: slice) -> Array:
            rows = (np.arange(0, m, period)[:, None] + np.arange(part.start, part.stop)).ravel()
            rows = rows[rows < m]
            return self.block_fold(X[rows], factors[rows], T[rows], out[part])

        return threads.add_up(term, threads.slices(min(m, period), PERIOD), parallel=self.parallel)

    def squares(
        self,
        X: Points,
        weigh: Callable[[slice], tuple[Array | None, Array]],
        widths: tuple[int, int],
        L: Triangle | None = None,
        *,
        single: bool = False,
    ) -> Products:
        """The sums K' diag(h) K and K' t of the normal equations, as `Products` defines them.

        `weigh(rows)` returns the matrices h and t for a range of rows, and `widths` gives their
        numbers of columns. An h of None stands for ones. `single` allows float32 for K' diag(h) K,
        which may then have only eight digits. It is for one column of h and no L.
        """
        m, n = X.shape[0], self.n
        count, k = widths

        def term(task: slice) -> Products:
            total = Products(np.zeros((count, n + 1, n + 1)), np.zeros((n + 1, k)))
            space = np.empty((min(block_rows, task.stop - task.start), n + 8 - n % 8))
            for start in range(task.start, task.stop, block_rows):
                rows = slice(start, min(start + block_rows, task.stop))
                h, t = weigh(rows)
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
                    add_weighted_float32(
                        A, np.ones(len(A)) if h is None else h[:, 0], total.squares[0]
                    )
                else:
                    add_weighted(A, h, total.squares)
            return total

        if n * n * count > _MAX_PER_THREAD_SQUARES:
            block_rows = _SQUARES_SHARED_ROWS
            return term(slice(0, m))
        block_rows = int(
            np.clip(_BLOCK_ENTRIES // (2 * n + 2), _SQUARES_MIN_ROWS, _SQUARES_MAX_ROWS)
        )
        tasks = threads.split(m, n * (n / 2 + self.cost), least=2 * n + _SET_UP_ROWS)
        return threads.add_up(term, tasks or [slice(0, 0)], parallel=self.parallel)


def stored_rows(n: int) -> int:
    """How many rows of K one thread stores at a time, for n centres."""
    return max(_ROW_COST, _BLOCK_ENTRIES // max(n, 1))


def squares_scratch(n: int) -> int:
    """About how many entries of scratch `Columns.squares` needs for n centres."""
    copies = 1 if n * n > _MAX_PER_THREAD_SQUARES else config.n_threads()
    return min(_SQUARES_SHARED_ROWS, 8 * n) * (n + 8) * copies
