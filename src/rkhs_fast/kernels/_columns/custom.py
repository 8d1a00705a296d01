"""Kernels that a Python function computes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._native.types import Array, Points
from ..._runtime.arrays import as_real, is_dense
from .base import Columns

#: A guess at what one entry costs in multiply-adds. It keeps the blocks to a few megabytes.
_COST = 500
#: The asymmetry that rounding explains, relative to the largest entry, in float32 and float64.
_ROUNDING_32, _ROUNDING_64 = 1e-4, 1e-7


class CustomColumns(Columns):
    """The function may not be thread-safe, so only the calling thread runs it."""

    parallel = False

    def __init__(
        self, function: Callable[[Any, Any], Any], Z: Points, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(Z, dtype, _COST)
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


def _protected(X: Points) -> Points:
    """What the function may be given without being able to change our data."""
    if not is_dense(X):
        return X.copy()
    view = X.view()
    view.flags.writeable = False
    return view


def _check_symmetric(K: Array, mirrored: Array, row: int | None, column: int, size: Array) -> None:
    rounding = _ROUNDING_32 if K.dtype.char == "f" else _ROUNDING_64
    tolerance = rounding * float(np.abs(size).max(initial=0))
    wrong = np.argwhere(np.abs(K.astype(np.float64) - mirrored) > tolerance)
    if len(wrong):
        i, j = wrong[0]
        where = "two rows" if row is None else f"rows {row + i} and {column + j}"
        raise ValueError(
            f"the custom kernel is not symmetric: for {where} it gives {K[i, j]:.9g} one way "
            f"and {mirrored[i, j]:.9g} the other"
        )
