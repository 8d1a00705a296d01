"""The `Columns` that store each block of K before they use it.

They cover what the native tiles cannot: sparse centres (`SparseColumns`), a Python function
(`CustomColumns`), a nested kernel with either of those (`CombinedColumns`), and a K that is already
in memory (`StoredColumns`).
"""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from ..._linalg import dense
from ..._native import pointwise, tiles
from ..._native import sparse as native
from ..._native.tiles import ALIGN, PERIOD
from ..._native.types import Array, Points, Profile
from ..._runtime import threads
from ..._runtime.arrays import FLOAT64, as_real, clean, is_dense, narrowed
from ..._runtime.deferred import blas, sparse
from ..._runtime.loss_function import LossFunction
from .base import Columns, LossSums, Targets, stored_rows
from .formula import OPERANDS, Step, Views, combine, cost, leaves, pop

#: An entry of K at sparse centres costs this many multiply-adds, apart from the shared features.
_SPARSE_ENTRY_COST = 80
#: The scalar update for each feature that two sparse rows share costs this many multiply-adds.
_SHARED_FEATURE_COST = 30
#: An entry of a custom kernel is guessed to cost this many multiply-adds. The guess keeps the
#: blocks to a few megabytes.
_CUSTOM_ENTRY_COST = 500

#: Rounding in float32 explains an asymmetry of up to this share of the largest entry.
_MAX_ASYMMETRY_FLOAT32 = 1e-4
#: Rounding in float64 explains an asymmetry of up to this share of the largest entry.
_MAX_ASYMMETRY_FLOAT64 = 1e-7

#: A formula is evaluated in pieces of this many entries, so that a few stay in the second-level
#: cache.
_PIECE_ENTRIES = 1 << 16
#: A piece has at most this many columns, which leaves it enough rows to repay a call of each leaf.
_MAX_PIECE_COLUMNS = 16 * ALIGN

#: Fetching an entry from memory takes about as long as computing one of this `cost`.
FETCH_COST = 6
#: Above this `cost`, storing an entry pays even if it is fetched only once or twice.
MIN_COST_TO_STORE = 100


class SparseColumns(Columns):
    """The columns of one profile at sparse centres. `scale` is one number or one per feature."""

    def __init__(self, profile: Profile, scale: Array, Z: Points, dtype: np.dtype[Any]) -> None:
        # Two rows share about density^2 d features.
        shared = (Z.nnz / max(Z.shape[0], 1)) ** 2 / Z.shape[1]
        super().__init__(Z, dtype, _SPARSE_ENTRY_COST + _SHARED_FEATURE_COST * shared)
        self._profile = profile
        self._indexed = native.Centers(profile[0], scale, Z, *narrowed(Z))

    def block(self, X: Points, span: slice, out: Array) -> None:
        for rows in threads.slices(X.shape[0], stored_rows(out.shape[1])):
            part = sparse.csr_array(clean(X[rows])) if is_dense(X) else X[rows]
            t = self._indexed.arguments(part, span.start, span.stop)
            tiles.apply_profile(self._profile, t)
            out[rows] = t


class CustomColumns(Columns):
    """The columns of the user's function.

    The function may not be thread-safe, so only the calling thread runs it.
    """

    parallel = False

    def __init__(
        self, function: Callable[[Any, Any], Any], Z: Points, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(Z, dtype, _CUSTOM_ENTRY_COST)
        self._function = function

    def _call(self, A: Points, B: Points) -> Array:
        shape = (A.shape[0], B.shape[0])
        if 0 in shape:
            return np.empty(shape)
        K = self._function(_protected(A), _protected(B))
        K = as_real(K.toarray() if hasattr(K, "toarray") else K, "the custom kernel's block")
        if K.shape != shape:
            raise ValueError(
                f"the custom kernel must return one value per pair of rows, shape {shape}, "
                f"but it returned shape {K.shape}"
            )
        return K

    def block(self, X: Points, span: slice, out: Array) -> None:
        out[:] = self._call(X, self.Z[span])

    def lower_block(self, rows: slice, out: Array) -> None:
        """Both triangles are computed: using one alone would hide an asymmetric function."""
        X, before = self.Z[rows], self.Z[: rows.start]
        lower = self._call(X, self.Z[: rows.stop])
        _check_symmetric(lower[:, rows], lower[:, rows].T, rows.start, rows.start, lower)
        _check_symmetric(lower[:, : rows.start], self._call(before, X).T, rows.start, 0, lower)
        out[:] = lower

    def probe(self, X: Points, span: slice) -> None:
        B = self.Z[span]
        _check_symmetric(self._call(X, B), self._call(B, X).T, None, 0, self._call(X, X))


class CombinedColumns(Columns):
    """The columns of a formula whose leaves' blocks are stored, and then combined with NumPy."""

    def __init__(self, steps: list[Step], views: Views, dtype: np.dtype[Any]) -> None:
        super().__init__(views.centers[0], dtype, cost(steps))
        self._steps, self._views = steps, views
        self.parallel = all(leaf.parallel for leaf in leaves(steps))

    def _combine(self, out: Array, fill: Callable[[Step, Array], None]) -> None:
        """Evaluate the formula into `out`, where `fill(step, K)` writes a leaf's block into K."""
        stack: list[Any] = []
        for step in self._steps:
            if step.operation == "leaf":
                stack.append(np.empty(out.shape, self.dtype))
                fill(step, stack[-1])
            else:
                operands = pop(stack, OPERANDS[step.operation])
                with np.errstate(over="ignore", invalid="ignore"):  # the tiles do not warn either
                    stack.append(combine(step.operation, step.amplitude, operands))
        out[:] = stack[0]

    def _piece(self, views: list[Points], span: slice, out: Array) -> None:
        self._combine(out, lambda step, K: step.leaf.block(views[step.view], span, K))

    def block(self, X: Points, span: slice, out: Array) -> None:
        m, n = out.shape
        for rows in threads.slices(m, _PIECE_ENTRIES // max(1, min(n, _MAX_PIECE_COLUMNS))):
            views = self._views.of(X[rows])
            for part in threads.slices(n, _MAX_PIECE_COLUMNS):
                columns = slice(span.start + part.start, span.start + part.stop)
                self._piece(views, columns, out[rows, part])

    def lower_block(self, rows: slice, out: Array) -> None:
        if self.parallel:
            super().lower_block(rows, out)
        else:  # a custom leaf checks its symmetry here
            self._combine(out, lambda step, K: step.leaf.lower_block(rows, K))

    def probe(self, X: Points, span: slice) -> None:
        if not self.parallel:
            views = self._views.of(X)
            for step in self._steps:
                if step.operation == "leaf":
                    step.leaf.probe(views[step.view], span)


class StoredColumns(Columns):
    """The columns of a kernel matrix that is already in memory.

    A point x is represented by its row K(x, Z), and so Z itself by K(Z, Z). Only the weights have
    gradients.
    """

    def __init__(self, gram: Array) -> None:
        super().__init__(gram, FLOAT64, FETCH_COST)

    def block(self, X: Points, span: slice, out: Array) -> None:
        out[:] = self._stored(X, span)

    def _stored(self, X: Points, span: slice) -> Array:
        return np.asarray(X[:, span])

    def symmetric_product(self, W: Array) -> Array:
        return dense.matmul(self.Z, W)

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
        """With one output of the square loss, K is read only once."""
        if W.shape[1] > 1 or not isinstance(loss, pointwise.Square):
            return super().block_sums(X, span, targets, W, intercept, loss, wrt)
        y, weight, unit = targets
        m = X.shape[0]
        curvatures = np.full(m, 2 * unit) if weight is None else 2 * unit * weight
        errors = np.full(m, intercept[0]) if y is None else intercept[0] - y[:, 0]
        f, back = np.empty(m), np.zeros(len(W))
        tiles.round_trip(self._stored(X, span), W.ravel(), curvatures, curvatures * errors, f, back)
        errors += f
        slopes = curvatures * errors
        value = dense.dot(slopes, errors) / 2
        return LossSums(value, slopes.sum(keepdims=True), back[:, None], None, None)

    def _add_over_rows(
        self, X: Points, term: Callable[[slice], LossSums], work: float, wrt: Container[str]
    ) -> LossSums:
        tasks = threads.split(X.shape[0], self.n * work, multiple=stored_rows(self.n))
        return threads.add_up(term, tasks)

    def fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        period = len(out)

        def add(part: slice) -> None:
            for i in range(part.start, part.stop):
                blas.gemm(X[i::period].T, factors[i::period, None], out[i, :, None], 1.0, 1.0)

        threads.run(add, threads.slices(min(X.shape[0], period), PERIOD))
        parts = threads.split(X.shape[0], self.n * (self.cost + T.shape[1]), least=PERIOD)
        return threads.add_up(lambda rows: dense.matmul(X[rows].T, T[rows]), parts)


def _protected(X: Points) -> Points:
    """X in a form through which the user's function cannot change our data."""
    if not is_dense(X):
        return X.copy()
    view = X.view()
    view.flags.writeable = False
    return view


def _check_symmetric(K: Array, mirrored: Array, row: int | None, column: int, size: Array) -> None:
    """Refuse a block K that differs from `mirrored` by more than rounding in the entries of `size`.

    `row` and `column` locate the block for the message. `row` is None if it is not known.
    """
    rounding = _MAX_ASYMMETRY_FLOAT32 if K.dtype.char == "f" else _MAX_ASYMMETRY_FLOAT64
    tolerance = rounding * float(np.abs(size).max(initial=0))
    wrong = np.argwhere(np.abs(K.astype(np.float64) - mirrored) > tolerance)
    if len(wrong):
        i, j = wrong[0]
        where = "two rows" if row is None else f"rows {row + i} and {column + j}"
        raise ValueError(
            f"the custom kernel is not symmetric: for {where} it gives {K[i, j]:.9g} one way "
            f"and {mirrored[i, j]:.9g} the other"
        )
