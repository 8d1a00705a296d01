"""The features in standard units, and the way back to the caller's.

The search sees only these, so its choice cannot depend on any unit or origin. They are rounded,
since the last digits of a change of units would otherwise lead it along another path.
"""

import dataclasses
from typing import Any, cast

import numpy as np

from .._linalg.dense import quantiles
from .._linalg.spreads import deviations, tamed
from .._native.types import Array
from .._runtime.arrays import clean, is_dense, taken
from ..kernels import Kernel, Transformed
from .groups import Groups, radius

#: Values are rounded to this share of their spread, and none is further out than the second.
_GRID, _FURTHEST = 2.0**-30, 2.0**40
#: A sparse X that uses at most this many features is searched as a dense one.
_NARROW = 256
#: The scale of a constant feature, over its size. No value that it may take later then matters.
_IGNORED = 1e30


def rounded(values: Array) -> Array:
    return np.asarray(np.round(values.clip(-_FURTHEST, _FURTHEST) / _GRID) * _GRID)


class Standard:
    """Dense features get a median of 0 and, but for extreme rows, a deviation of 1.

    Constant ones are dropped. Many sparse features are usually alike, and too many to have a scale
    each, so they only get a common radius of 1.
    """

    def __init__(self, sample: Groups) -> None:
        X, p = sample.X, sample.p
        self._used: Array | None = None
        if not is_dense(X) and len(used := np.unique(X.indices)) <= _NARROW:
            used = used if len(used) else np.zeros(1, np.intp)
            self._used, X = used if len(used) < X.shape[1] else None, taken(X, used).toarray()
        if not is_dense(X):
            self._spread: Array = np.array(radius(sample))
            self.sample = sample._replace(X=X / float(self._spread))
            return
        X = clean(X)
        self._spread = deviations(tamed(X, p), p)
        self._ignored = np.clip(np.abs(X[0]), 1.0, 1e300 / _IGNORED) * _IGNORED
        varies = self._spread > 0
        with np.errstate(over="ignore"):
            X = (X - quantiles(X, p, 0.5))[:, varies] / self._spread[varies]
        self.sample = sample._replace(
            X=clean(rounded(X)) if varies.any() else np.zeros((len(p), 1))
        )

    def restored(self, kernel: Kernel) -> Kernel:
        """The same function of the caller's features."""
        kernel = self._rescaled(kernel)
        return kernel if self._used is None else kernel.on(self._used)

    def _rescaled(self, kernel: Kernel) -> Kernel:
        spread, (inner, matrix) = self._spread, kernel._unmapped()
        if not spread.ndim:
            return kernel._rescaled(kernel._scale * spread)
        if matrix is not None:
            rows = np.zeros((len(spread), matrix.shape[1]))
            rows[spread > 0] = matrix / spread[spread > 0, None]
            return Transformed(inner, rows)
        if kernel._parts:
            parts = {name: self._rescaled(getattr(kernel, name)) for name in kernel._parts}
            return cast(Kernel, dataclasses.replace(cast(Any, kernel), **parts))
        lengths = self._ignored.copy()
        lengths[spread > 0] = kernel._scale * spread[spread > 0]
        return kernel._rescaled(lengths)
