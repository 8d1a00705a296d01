"""A bounded sample of the training rows, from which defaults are chosen."""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import group_means
from .._linalg.spreads import deviations
from .._native.types import Array, Points
from .._problem import Problem, Rows, Source
from .._problem.arguments import as_problem
from .._problem.problem import OPEN
from .._runtime.arrays import clean, distinct_rows, is_dense, narrowed
from ..kernels import Kernel

#: Repeats are looked for among this many times the rows that are kept, within these entries of X.
_SCANNED, _SCANNED_ENTRIES = 16, 1 << 25
#: With this many rows for each distinct point, the features are discrete. Repeats are then
#: separate observations, and new rows will repeat the same points too.
_DISCRETE = 8
#: A weight is raised to this, so that it can be divided by.
_LIGHTEST = 1e-300


class Groups(NamedTuple):
    """Rows with weights p that sum to 1.

    Those of one `point` have the same features, and are one row to the square loss. Those of one
    `group`, which holds whole points, are left out together.
    """

    X: Points
    y: Array
    p: Array
    point: Array
    group: Array
    #: The share of the data that was sampled.
    share: float

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    @property
    def is_grouped(self) -> bool:
        """Whether some group has several points."""
        return bool(self.group.max() < self.point.max())

    @property
    def mass(self) -> Array:
        """Each row's weight among all the data. reg over this is the row's noise."""
        return np.asarray(self.share * self.p)

    def merged(self) -> "Groups":
        """One row for each point, which leaves the square loss's minimiser as it is."""
        _, first = np.unique(self.point, return_index=True)
        p, y = group_means(self.point, self.p, self.y)
        return Groups(self.X[first], y, p, np.arange(len(first)), self.group[first], self.share)

    def square_problem(self, kernel: Kernel, intercept: bool) -> Problem:
        """With an open reg."""
        return as_problem(
            self.X, self.y, kernel, reg=OPEN, sample_weight=self.p, intercept=intercept
        )

    def take(self, rows: Array) -> "Groups":
        """Some of the rows, with the same `mass`."""
        point, group = (_numbered(labels[rows]) for labels in (self.point, self.group))
        total = float(self.p[rows].sum())
        p = self.p[rows] / total
        return Groups(self.X[rows], self.y[rows], p, point, group, self.share * total)

    def thinned(self, count: int, rng: np.random.Generator) -> "Groups":
        """Up to `count` of the rows, drawn by weight."""
        if len(self.p) <= count:
            return self
        drawn, kept = Rows.normalised(self.y, self.y, self.p).sample(count, rng)
        share = self.share * len(kept) / len(self.p)
        return self.take(kept)._replace(p=np.maximum(drawn.p, _LIGHTEST), share=share)


def draw(
    source: Source, count: int, rng: np.random.Generator, groups: Array | None = None
) -> Groups:
    """About `count` rows. A row of weight 2 and a row that is there twice give the same sample.

    `groups` holds a whole number for each row.
    """
    m, scanned = source.shape[0], count
    if isinstance(source, Rows):
        width = source.shape[1] if is_dense(source.X) else max(1, source.X.nnz // m)
        scanned = max(count, min(_SCANNED * count, _SCANNED_ENTRIES // width))
        m = m if source.weight is None else int(np.count_nonzero(source.weight))
    whole = isinstance(source, Rows) and m <= scanned
    rows, indices = source.in_memory("").positive() if whole else source.sample(scanned, rng)
    firsts, point = distinct_rows(rows.X)
    if rows.shape[0] >= _DISCRETE * len(firsts):
        point = np.arange(rows.shape[0])
    group = point if groups is None else groups[indices]
    if groups is not None:
        point = distinct_rows(np.column_stack([point, group]))[1]
    first, copy_of = distinct_rows(np.column_stack([point, clean(rows.y)]))
    p = np.maximum(np.bincount(copy_of, rows.p), _LIGHTEST)
    point, group = _numbered(point[first]), _numbered(group[first])
    # Indices stand in for X, so that only the rows that are kept are copied.
    sample = Groups(first, clean(rows.y[first]), p / p.sum(), point, group, rows.shape[0] / m)
    sample = sample.thinned(count, rng)
    X = rows.X[sample.X]
    return sample._replace(X=X.astype(np.float64) if X.dtype.kind == "f" else X)


def _numbered(labels: Array) -> Array:
    return np.asarray(np.unique(labels, return_inverse=True)[1])


def spreads(sample: Groups) -> Array:
    """The weighted standard deviation of each feature."""
    X, p = sample.X, sample.p
    if not isinstance(X, np.ndarray):
        X = X.astype(np.float64).tocsc()
        mean, column = X.T @ p, np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))
        stored = np.bincount(column, p[X.indices] * (X.data - mean[column]) ** 2, X.shape[1])
        zeros = 1 - np.bincount(column, p[X.indices], X.shape[1])
        return np.asarray(np.sqrt(stored + (np.diff(X.indptr) < len(p)) * abs(zeros) * mean**2))
    return deviations(X, p)


def radius(sample: Groups) -> float:
    """The root mean square distance of the rows from their mean, or 1 if they are all alike."""
    if not isinstance(sample.X, np.ndarray):
        sample = sample._replace(X=narrowed(sample.X)[1])
    return float(np.hypot.reduce(spreads(sample))) or 1.0
