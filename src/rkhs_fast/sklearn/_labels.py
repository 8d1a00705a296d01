"""The classes of y, which may be a Dask array."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from .._native.types import Array
from .._runtime.arrays import is_lazy


class Labels(NamedTuple):
    classes: Array
    #: Each row's place among them, as lazy as y was.
    places: Any
    #: The weight of each class.
    totals: Array

    def each_row(self, table: Array) -> Any:
        """From an entry for each class to one for each row."""
        if not is_lazy(self.places):
            return table[self.places]
        chunks = (*self.places.chunks, *((size,) for size in table.shape[1:]))
        axes = list(range(1, table.ndim))
        return self.places.map_blocks(
            table.__getitem__, chunks=chunks, new_axis=axes, meta=table[:0]
        )


def labels_of(y: Any, weight: Any) -> Labels:
    if not is_lazy(y):
        return Labels(*_tally(y, weight))
    from dask.base import compute  # Dask is optional
    from dask.delayed import delayed

    if y.ndim != 1:
        raise ValueError(f"y must be a vector of labels, got shape {y.shape}")
    parts = y.to_delayed()
    weights = [None] * len(parts) if weight is None else weight.to_delayed()
    found = compute(*(delayed(_summary)(*pair) for pair in zip(parts, weights, strict=True)))
    seen, totals = map(np.concatenate, zip(*found, strict=True))
    classes, places = np.unique(seen, return_inverse=True)
    lazy = y.map_blocks(classes.searchsorted, meta=np.empty(0, np.intp))
    return Labels(classes, lazy, np.bincount(places, totals))


def _tally(y: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    check_classification_targets(y)
    classes, places = np.unique(y, return_inverse=True)
    return classes, places, np.bincount(places, weight).astype(np.float64)


def _summary(y: Array, weight: Array | None) -> tuple[Array, Array]:
    return _tally(y, weight)[::2] if len(y) else (y, np.empty(0))
