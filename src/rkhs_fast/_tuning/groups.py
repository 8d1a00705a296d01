"""A bounded sample of the training rows, from which defaults are chosen."""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import group_means
from .._native.types import Array, Points
from .._problem import Rows
from .._runtime.arrays import as_matrix, clean, distinct_rows, narrowed

#: Repeats are looked for among at most this many rows, and this many entries of X.
_SCANNED_ROWS, _SCANNED_ENTRIES = 1 << 17, 1 << 25
#: With this many rows for each distinct point, the features are discrete. Repeats are then
#: separate observations, and new rows will repeat the same points too.
_DISCRETE = 8


class Groups(NamedTuple):
    """Rows with weights p that sum to 1. Those of one group are left out together."""

    X: Points
    y: Array
    p: Array
    group: Array
    #: The share of the data that was sampled.
    share: float

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    def merged(self) -> "Groups":
        """One row for each group, which leaves the square loss's minimiser as it is."""
        _, first = np.unique(self.group, return_index=True)
        p, y = group_means(self.group, self.p, self.y)
        return Groups(self.X[first], y, p, np.arange(len(first)), self.share)


def draw(X: Points, y: Array, weight: Array | None, count: int, rng: np.random.Generator) -> Groups:
    """About `count` rows. A row of weight 2 and a row that is there twice give the same sample."""
    rows = Rows.normalised(X, as_matrix(y), weight)
    if weight is not None and not weight.all():
        rows = rows[np.flatnonzero(weight)]
    m, d = rows.shape
    width = d if isinstance(X, np.ndarray) else max(1, X.nnz // X.shape[0])
    if m > (scanned := max(count, min(_SCANNED_ROWS, _SCANNED_ENTRIES // width))):
        rows = rows.sample(scanned, rng).rows
    share = rows.shape[0] / m
    points, group = distinct_rows(rows.X)
    if rows.shape[0] >= _DISCRETE * len(points):
        group = np.arange(rows.shape[0])
    first, copy_of = distinct_rows(np.column_stack([group, clean(rows.y)]))
    p, kept = np.bincount(copy_of, rows.p), np.arange(len(first))
    if len(first) > count:
        drawn, kept = Rows.normalised(first[:, None], first[:, None], p).sample(count, rng)
        p = drawn.p
    chosen = first[kept]
    X = rows.X[chosen]
    return Groups(
        X.astype(np.float64) if X.dtype.kind == "f" else X,
        clean(rows.y[chosen]),
        np.maximum(p / p.sum(), 1e-300),
        np.unique(group[chosen], return_inverse=True)[1],
        share * len(chosen) / len(first),
    )


def spreads(sample: Groups) -> Array:
    """The weighted standard deviation of each feature."""
    X, p = sample.X, sample.p
    if not isinstance(X, np.ndarray):
        X = X.astype(np.float64).tocsc()
        mean, column = X.T @ p, np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))
        stored = np.bincount(column, p[X.indices] * (X.data - mean[column]) ** 2, X.shape[1])
        zeros = 1 - np.bincount(column, p[X.indices], X.shape[1])
        return np.asarray(np.sqrt(stored + (np.diff(X.indptr) < len(p)) * abs(zeros) * mean**2))
    X = clean(X) - clean(X[0])  # which makes a constant column exactly 0
    X -= np.einsum("i,ij", p, X)
    unit = np.maximum(np.abs(X).max(axis=0), 1e-300)
    return np.asarray(unit * np.sqrt(np.einsum("i,ij->j", p, (X / unit) ** 2)))


def radius(sample: Groups) -> float:
    """The root mean square distance of the rows from their mean, or 1 if they are all alike."""
    if not isinstance(sample.X, np.ndarray):
        sample = sample._replace(X=narrowed(sample.X)[1])
    return float(np.hypot.reduce(spreads(sample))) or 1.0
