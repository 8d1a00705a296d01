"""The features in standard units, and the way back to the caller's.

A search sees only these, so its choice cannot depend on any unit, origin or order of the columns.
"""

import numpy as np

from .._linalg.dense import quantiles
from .._linalg.spreads import robust_deviations
from .._native.types import Array
from .._runtime.arrays import clean, is_dense, narrowed
from ..kernels import Kernel, Transformed
from ..kernels._starts import IGNORED
from ..kernels._tree import fold, walk
from .sample import Records, canonical_order, dense_numbers, radius, rounded


class Standardiser:
    """Dense features get a median of 0 and, but for extreme rows, a deviation of 1.

    Constant ones are dropped. Many sparse features are usually alike, and too many to have a scale
    each, so they only get a common radius of 1.
    """

    def __init__(self, sample: Records) -> None:
        self._used: Array | None = None
        if (X := dense_numbers(sample.X)) is None:
            self._spread: Array = np.array(radius(sample))
            self.sample = sample._replace(X=sample.X / float(self._spread))
            return
        if not is_dense(sample.X) and X.shape[1] < sample.X.shape[1]:
            self._used = narrowed(sample.X)[0]
        self._spread, self._middle = robust_deviations(X, sample.p), quantiles(X, sample.p, 0.5)
        columns = canonical_order(X, sample.y, sample.p)[1]
        self._columns = columns[self._spread[columns] > 0]
        with np.errstate(over="ignore"):
            X = rounded((X - self._middle)[:, self._columns] / self._spread[self._columns])
        self.sample = sample._replace(X=clean(X) if X.size else np.zeros((len(X), 1)))

    def restored(self, kernel: Kernel) -> Kernel:
        """The same function of the caller's features."""
        if not self._spread.ndim:
            return kernel._rescaled(kernel._scale * self._spread)
        columns, (inner, matrix) = self._columns, kernel._unmapped()
        if matrix is not None:
            rows = np.zeros((len(self._spread), matrix.shape[1]))
            rows[columns] = matrix / self._spread[columns, None]
            kernel = Transformed(inner, rows)
        else:
            kernel = fold(walk(kernel), self._rescaled)
        return kernel if self._used is None else kernel.on(self._used)

    def _rescaled(self, kernel: Kernel, _: None, parts: list[Kernel]) -> Kernel:
        if parts:
            return type(kernel)(*parts, **kernel._own_fields())
        lengths = np.clip(np.abs(self._middle), 1.0, 1e300 / IGNORED) * IGNORED
        if len(self._columns):
            lengths[self._columns] = kernel._scale * self._spread[self._columns]
        return kernel._rescaled(lengths)
