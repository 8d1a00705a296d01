"""Warm starts for the exact solvers."""

import numpy as np

from .._native.types import Array, Points
from .._problem import Solution
from .._runtime.arrays import distinct_rows, stack


def weights_on(X: Points, start: Solution | None, k: int) -> Array | None:
    """The weights of those of the start's centres that are rows of X; None if none is."""
    if start is None:
        return None
    m = X.shape[0]
    _, group = distinct_rows(stack(X, start.centers))
    # Equal rows are paired off in order, which restores an earlier fit's weights exactly.
    keys = [_numbered(part, len(group)) for part in (group[:m], group[m:])]
    _, rows, units = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    weights = np.zeros((m, k))
    weights[rows] = start.weights[units]
    return weights if weights.any() else None


def _numbered(group: Array, size: int) -> Array:
    """A key for each entry, from its value and the number of equal entries before it."""
    order = np.argsort(group, kind="stable")
    before = np.empty_like(group)
    before[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return np.asarray(group.astype(np.int64) * size + before)
