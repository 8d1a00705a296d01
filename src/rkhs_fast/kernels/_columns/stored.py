"""Columns for points that are given by their kernel values."""

from collections.abc import Callable, Container

import numpy as np

from ..._linalg import dense
from ..._native import pointwise, tiles
from ..._native.tiles import PERIOD
from ..._native.types import Array, Points
from ..._runtime import threads
from ..._runtime.arrays import FLOAT64
from ..._runtime.deferred import blas
from ..._runtime.loss_function import LossFunction
from .base import Columns, LossSums, Targets, stored_rows

#: Fetching an entry from memory takes about as long as computing one of this `cost`.
FETCHING = 6
#: Above this `cost`, storing an entry pays even if it is fetched only once or twice.
WORTH_KEEPING = 100


class StoredColumns(Columns):
    """A point x is the row K(x, Z), and so Z itself is K(Z, Z). Only weights have gradients."""

    def __init__(self, gram: Array) -> None:
        super().__init__(gram, FLOAT64, FETCHING)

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
        (y, weight, unit), m = targets, X.shape[0]
        bends = np.full(m, 2 * unit) if weight is None else 2 * unit * weight
        errors = np.full(m, intercept[0]) if y is None else intercept[0] - y[:, 0]
        f, back = np.empty(m), np.zeros(len(W))
        tiles.round_trip(self._stored(X, span), W.ravel(), bends, bends * errors, f, back)
        errors += f
        slopes = bends * errors
        value = dense.dot(slopes, errors) / 2
        return LossSums(value, slopes.sum(keepdims=True), back[:, None], None, None)

    def _add_over_rows(
        self, X: Points, term: Callable[[slice], LossSums], work: float, wrt: Container[str]
    ) -> LossSums:
        tasks = threads.split(X.shape[0], self.n * work, multiple=stored_rows(self.n))
        return threads.add_up(term, tasks)

    def fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        height = len(out)

        def add(part: slice) -> None:
            for i in range(part.start, part.stop):
                blas.gemm(X[i::height].T, factors[i::height, None], out[i, :, None], 1.0, 1.0)

        threads.run(add, threads.slices(min(X.shape[0], height), PERIOD))
        parts = threads.split(X.shape[0], self.n * (self.cost + T.shape[1]), least=PERIOD)
        return threads.add_up(lambda rows: dense.matmul(X[rows].T, T[rows]), parts)
