"""Built-in kernels on dense centres: the vector tiles."""

from collections.abc import Container
from typing import Any

import numpy as np

from ..._native import pointwise, tiles
from ..._native.types import Array, Points, Profile
from ..._runtime.arrays import clean
from .base import Columns, LossSums, Targets


class DenseColumns(Columns):
    """`anchors` are the points from which the origin is taken, if not Z."""

    def __init__(
        self,
        profile: Profile,
        scale: Array,
        Z: Array,
        dtype: np.dtype[Any],
        anchors: Array | None = None,
    ) -> None:
        Z = clean(Z, dtype)
        super().__init__(Z, dtype, Z.shape[1] * (3 if profile[0] == "laplacian_l1" else 1) + 16)
        self._shared, scale = scale.ndim == 0, np.full(Z.shape[1], scale)
        self._packed = tiles.Centers(profile, scale, Z, Z if anchors is None else anchors)

    def _rows(self, X: Points) -> Array:
        return clean(X if isinstance(X, np.ndarray) else X.toarray(), self.dtype)

    def block(self, X: Points, span: slice, out: Array) -> None:
        self._packed.gram(self._rows(X), out, span.start, span.stop)

    def block_product(self, X: Points, span: slice, W: Array, out: Array) -> None:
        self._packed.product(self._rows(X), W, out, span.start, span.stop)

    def block_both_ways(self, X: Points, span: slice, W: Array, T: Array) -> tuple[Array, Array]:
        return self._packed.both_ways(self._rows(X), W, T, span.start, span.stop)

    def block_sums(
        self,
        X: Points,
        span: slice,
        targets: Targets,
        W: Array,
        intercept: Array,
        loss: pointwise.Pointwise,
        wrt: Container[str],
    ) -> LossSums:
        rows = self._rows(X)
        sums = LossSums(
            *self._packed.fused(rows, *targets, W, intercept, loss, wrt, span.start, span.stop)
        )
        if self._shared and "parameters" in wrt:
            return sums._replace(d_parameters=sums.d_parameters.sum(keepdims=True))
        return sums
