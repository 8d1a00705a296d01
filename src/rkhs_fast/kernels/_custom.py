"""A kernel that the user's own function computes, and whose results are therefore checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, threads
from .._runtime.arrays import FLOAT64
from ._algebra import Kernel
from ._columns import Columns, CustomColumns

#: K(x, x) is read from square blocks of this many rows. Larger blocks waste more entries off the
#: diagonal, and smaller ones need more calls.
_DIAGONAL_BLOCK_ROWS = 32


@dataclass(frozen=True)
class CustomKernel(Kernel):
    """A kernel computed by ``function(A, B)``, which returns one value per pair of rows.

    A and B are read-only blocks of rows of X, in X's own dtype, so they can hold strings,
    objects, or indices into a list or a precomputed matrix. The function must be symmetric and
    positive semidefinite. It is only ever called from the thread that called the library. With
    Dask data it runs in Dask's threads instead, one at a time in each process.

    Parameters
    ----------
    function : callable
        Takes A of shape (m, d) and B of shape (n, d), and returns an array of shape (m, n).

    Examples
    --------
    >>> table = np.array([[2.0, 1.0], [1.0, 3.0]])
    >>> kernel = CustomKernel(lambda A, B: table[A, B.T])
    >>> kernel([[1], [0]])
    array([[3., 1.],
           [1., 2.]])
    """

    function: Callable[[Any, Any], Any]
    _thread_safe = _trusted = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, got {self.function!r}")

    @classmethod
    def _stored(cls) -> None:
        return None

    def _points(self, X: Any, name: str) -> Points:
        return arrays.as_points(X, name, numeric=False)

    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        return CustomColumns(self.function, Z, dtype)

    def _diagonal(self, X: Points) -> Array:
        diagonal = np.empty(X.shape[0])
        for rows in threads.slices(X.shape[0], _DIAGONAL_BLOCK_ROWS):
            diagonal[rows] = self._columns(X[rows]).symmetric_gram().diagonal()
        return diagonal
