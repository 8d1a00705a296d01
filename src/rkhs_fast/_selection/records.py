"""Preparing the rows from which a model is chosen: a bounded sample, in standard units.

`draw_records` draws the sample, with each record in it once. A *record* is a row together with its
copies and near copies, whose weights it takes over. A *point* holds the records that have the same
features. Those records are replicates, whose scatter is evidence of the noise. The rows are put in
an order that only their values decide, so the caller's order changes nothing.

`Standardiser` puts the features in standard units, and maps a kernel back to the caller's units. A
search sees only standard units, so its choice cannot depend on the units, origins or order of the
columns.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse, spatial
from scipy.sparse import csgraph

from .._data import Problem, Rows, Source
from .._data.rows import moments
from .._linalg.dense import dot
from .._linalg.statistics import deviations, group_means, quantiles, robust_deviations
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean, distinct_rows, is_dense, narrowed, taken
from .._runtime.sampling import evenly_spaced
from ..kernels import Kernel, Transformed
from ..kernels._scaling import IGNORED_SCALE
from ..kernels._tree import fold, walk

#: By default, copies are looked for among this many times the rows that are kept.
_SCAN_FACTOR = 16
#: Copies are looked for in at most this many entries of X.
_MAX_SCANNED_ENTRIES = 1 << 25
#: Rows are near copies if they are within this share of the usual spacing, in both X and y.
_NEAR_COPY_DISTANCE = 0.01
#: Looking for a row's near copies costs about this many multiply-adds.
_QUERY_COST = 1e4
#: Every class keeps this many rows in any part of the sample, if it has them.
_MIN_CLASS_ROWS = 8
#: A sparse X that uses at most this many features is treated as a dense one.
_MAX_DENSIFIED_FEATURES = 256
#: Weights, and values in standard units, are rounded to this many bits. The later bits depend on
#: the caller's units, and would lead a search along another path.
_KEPT_BITS = 30


class Records(NamedTuple):
    """A sample with weights p that sum to 1. A row is a record, or after `merged` a point."""

    X: Points
    y: Array
    p: Array
    #: The number of separate observations that each row stands for.
    counts: Array
    #: The weighted variance of each output among those observations.
    scatter: Array
    #: The number of the point that each row belongs to.
    point: Array
    #: Rows of one group are left out together. Without the caller's groups, each point is one.
    group: Array
    #: Where each row is in the source.
    indices: Array
    #: The share of the data that was sampled.
    share: float
    #: Whether y holds the signs or probabilities of classes, so that its columns have one scale.
    labels: bool
    #: Whether the caller gave groups.
    grouped: bool
    #: `members[0]` lists the source's rows that were read, and `members[1]` gives the first row of
    #: the record that each belongs to.
    members: Array

    @classmethod
    def of(cls, rows: Rows, index: Array) -> "Records":
        """A sample in which every row is a record and a point of its own."""
        m, y = len(index), clean(rows.y)
        columns = rows.X, y, np.full(m, 1 / m), np.ones(m), 0 * y, np.arange(m), np.arange(m), index
        return cls(*columns, 1.0, False, False, np.stack([index, index]))

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    @property
    def n_independent(self) -> int:
        """The effective number of observations.

        With groups, it is the geometric mean of the numbers of observations and of groups.
        """
        n = self.counts.sum()
        return round(math.sqrt(n * self.n_groups) if self.grouped else n)

    @property
    def has_one_class_each(self) -> bool:
        return self.labels and (self.y.shape[1] == 1 or bool(((self.y > 0).sum(axis=1) == 1).all()))

    @property
    def mass(self) -> Array:
        """Each row's weight among all the data. reg over this is the row's noise."""
        return np.asarray(self.share * self.p)

    def records_of(self, rows: Array) -> Array:
        """The record of each of these rows of the source. The sample must not be thinned."""
        order, first = np.argsort(self.indices), self.members[1, self.members[0].searchsorted(rows)]
        return np.asarray(order[self.indices.searchsorted(first, sorter=order)])

    def merged(self) -> "Records":
        """One row for each point, which leaves the square loss's minimiser as it is."""
        if self.point.max() + 1 == len(self.p):
            return self.take(np.argsort(self.point))
        p, y = group_means(self.point, self.p, self.y)
        _, scatter = group_means(self.point, self.p, (self.y - y[self.point]) ** 2)
        first = self.take(np.unique(self.point, return_index=True)[1])
        count = np.bincount(self.point, self.counts)
        return first._replace(y=y, p=p, counts=count, scatter=scatter, share=self.share)

    def take(self, rows: Array) -> "Records":
        """Some of the rows, each of which keeps its `mass`."""
        X, y, p, count, scatter, point, group, index = (column[rows] for column in self[:8])
        total, labels = float(p.sum()), (_numbered(point), _numbered(group))
        columns = X, y, p / total, count, scatter, *labels, index
        return Records(*columns, self.share * total, self.labels, self.grouped, self.members)

    def joined(self, record: Array) -> "Records":
        """Join rows with the same number in `record` into the first, which takes their weight."""
        first, (rows, firsts) = np.unique(record, return_index=True)[1], self.members
        if len(first) == len(record):
            return self
        moved = rows.copy()
        moved[rows.searchsorted(self.indices)] = self.indices[first[record]]
        members, p = np.stack([rows, moved[rows.searchsorted(firsts)]]), np.bincount(record, self.p)
        return self.take(first)._replace(p=p, share=self.share, members=members)

    def thinned(self, count: int, rng: np.random.Generator) -> "Records":
        """About `count` of the rows, drawn by weight."""
        if len(self.p) <= count:
            return self
        drawn, kept = Rows.normalised(self.y, self.y, self.p).sample(count, rng)
        p = np.full(len(self.p), drawn.p.min())
        p[kept] = drawn.p
        kept = with_every_class(kept, self.y) if self.labels else kept
        share = self.share * len(kept) / len(self.p)
        return self.take(kept)._replace(p=p[kept] / p[kept].sum(), share=share)


def draw_records(
    source: Source,
    count: int,
    rng: np.random.Generator,
    kernel: Kernel | None = None,
    *,
    labels: bool = False,
    groups: Array | None = None,
    scan: int = _SCAN_FACTOR,
) -> Records:
    """Draw about `count` records. `groups` holds a whole number for each row of the source.

    Copies are looked for among `scan` times as many rows. Rows that a given `kernel` can tell apart
    are not near copies.
    """
    rows, index, share = _scanned(source, count, scan, rng, labels)
    X, y = rows.X.astype(np.float64) if rows.X.dtype.kind == "f" else rows.X, clean(rows.y)
    # Number the points, and then the records. Rows in different groups never share a point.
    point = distinct_rows(X)[1]
    group = point if groups is None else groups[index]
    point = point if groups is None else distinct_rows(np.column_stack([point, group]))[1]
    first, record = distinct_rows(np.column_stack([point, y]))
    p = _rounded_weights(np.bincount(record, rows.p))
    numbers, y, point = dense_numbers(X), y[first], point[first]
    numbers = None if numbers is None else numbers[first]
    observed = _observations(numbers, y, point, np.bincount(record))
    order = np.arange(len(p)) if numbers is None else canonical_order(numbers, y, p / p.sum())[0]
    point, group = (distinct_rows(each[order, None])[1] for each in (point, group[first]))
    # Indices stand in for X, so that only the rows that are kept are copied.
    columns = first[order], y[order], p[order], observed[order], np.zeros(y.shape), point, group
    members = np.stack([index, index[first[record]]])
    sample = Records(*columns, index[first[order]], share, labels, groups is not None, members)
    sample = sample._replace(p=sample.p / sample.p.sum()).thinned(count, rng)
    sample = sample._replace(X=X[sample.X])
    if numbers is None or groups is not None:
        return sample
    return sample.joined(clusters(sample, _NEAR_COPY_DISTANCE, kernel, with_y=True))


def without_copies(problem: Problem, sample: Records, *, weighted: bool) -> tuple[Problem, Array]:
    """The problem with each observation only once, and the indices of the rows that it keeps.

    The sample must hold all the rows. If `weighted`, a record keeps the weight of its copies.
    """
    (every, firsts), rows = sample.members, problem.rows.in_memory("")
    record = sample.records_of(every)
    if (kept := (every == firsts) | (sample.counts[record] > 1)).all():
        return problem, every
    weight = sample.p[record[kept]] / sample.counts[record[kept]] if weighted else None
    rows = Rows.normalised(rows.X[every[kept]], clean(rows.y[every[kept]]), weight)
    return problem.but(rows=rows, moments=moments(rows)), every[kept]


def has_labels(problem: Problem) -> bool:
    """Whether y holds classes. Any loss may be fitted to their signs."""
    mean, variance, low, high = problem.moments
    signs = (low == -1).all() and (high == 1).all() and (abs(variance + mean**2 - 1) < 1e-9).all()
    return problem.loss._targets in ("signs", "probabilities") or bool(signs)


def _scanned(
    source: Source, count: int, scan: int, rng: np.random.Generator, labels: bool
) -> tuple[Rows, Array, float]:
    """The rows to scan for copies, their indices, and their share of the rows that have weight."""
    if not isinstance(source, Rows):
        rows, index = source.sample(count, rng)
        return rows, index, len(index) / source.shape[0]
    m, d = source.shape
    width = d if is_dense(source.X) else max(1, source.X.nnz // m)
    count = max(count, min(scan * count, _MAX_SCANNED_ENTRIES // width))
    if (m := m if source.weight is None else int(np.count_nonzero(source.weight))) <= count:
        return *source.positive(), 1.0
    rows, index = source.sample(count, rng)
    if labels and not source.mapped and source.weight is None:
        index = with_every_class(index, source.y)
        rows = source[index].standing_for_all(None)
    return rows, index, len(index) / m


def with_every_class(rows: Array, y: Array) -> Array:
    """These rows, and enough others for every class to be present."""
    members = class_members(y)
    rare = np.flatnonzero(members[rows].sum(axis=0) < _MIN_CLASS_ROWS)
    others = [np.flatnonzero(members[:, label]) for label in rare]
    spaced = [each[:: len(each) // _MIN_CLASS_ROWS or 1] for each in others]
    return np.unique(np.concatenate([rows, *spaced]))


def class_members(y: Array) -> Array:
    """For labels, whether each row is in each class."""
    return y > 0 if y.shape[1] > 1 else np.hstack([y > 0, y <= 0])


def dense_numbers(X: Points) -> Array | None:
    """X as a dense matrix of floats, if it is a matrix of numbers that can be stored so."""
    if is_dense(X):
        return clean(X) if X.dtype.kind in "fiub" else None
    return (
        clean(narrowed(X)[1].toarray())
        if len(np.unique(X.indices)) <= _MAX_DENSIFIED_FEATURES
        else None
    )


def _observations(X: Array | None, y: Array, point: Array, copies: Array) -> Array:
    """How many separate observations each record stands for: one, or one for each of its copies.

    Discrete values can be equal by coincidence. Equal rows count as separate observations at a
    point where independent columns would be expected to make some rows equal. They count as
    separate everywhere if y is discrete and over a quarter of the repeated points have differing
    targets.
    """
    if copies.max() == 1:
        return np.ones(len(copies))
    shares = copies / copies.sum()

    def coincidence(values: Array) -> float:
        """The probability that two rows drawn at random have equal values."""
        totals = np.bincount(distinct_rows(values.reshape(len(values), -1))[1], shares)
        return dot(totals, totals)

    repeating = 0.0 if X is None else 1 / coincidence(point)
    for column in () if X is None else X.T:
        if (repeating := repeating * coincidence(column)) * copies.sum() < 1:
            break
    rows, p_equal_y = np.bincount(point, copies), coincidence(y)
    # y is discrete if its values are equal more often than the copies alone explain.
    discrete = p_equal_y > 2 * dot(shares, shares)
    if discrete and (np.bincount(point)[rows > 1] > 1).mean() > 1 / 4:
        return copies.astype(np.float64)
    return np.where((p_equal_y * min(repeating, 1) * rows > 1)[point], copies, 1.0)


def clusters(
    sample: Records, share: float, kernel: Kernel | None = None, *, with_y: bool = False
) -> Array:
    """Number the rows, so that those within this share of the usual spacing have the same number.

    Each round joins every cluster to its nearest one, if that is near enough. With `with_y`, the
    rows must be near in y too.
    """
    X = dense_numbers(sample.X)
    assert X is not None
    (m, d), values = X.shape, np.column_stack([X, sample.y]) if with_y else X
    some = evenly_spaced(m, 256)
    spreads = robust_deviations(values[some], sample.p[some])
    spreads = np.where(spreads > 0, spreads, deviations(values, sample.p))
    if kernel is not None and d == sample.X.shape[1]:
        spreads[:d] = np.minimum(spreads[:d], kernel._lengths(d))
    reach = share * m ** (-1 / max(int((spreads[:d] > 0).sum()), 1))
    found: Array = np.arange(m)
    with np.errstate(over="ignore"):
        values = rounded((values - values[m // 2]) / np.where(spreads > 0, spreads, 1))
    while True:
        m, nearest = len(values), _nearest_two(values, reach)
        if not len(near := np.flatnonzero(nearest[:, 1] < m)):
            return found
        # Among equal rows, a row need not be one of its own two nearest.
        pairs = np.repeat(near, 2), nearest[near].ravel()
        links = sparse.coo_array((np.ones(2 * len(near)), pairs), (m, m))
        joined = csgraph.connected_components(links, directed=False)[1]
        found, values = joined[found], values[np.unique(joined, return_index=True)[1]]


def _nearest_two(values: Array, reach: float) -> Array:
    """Each row's two nearest rows within this distance. The number of rows stands for none."""
    tree = spatial.KDTree(values, balanced_tree=False, compact_nodes=False)
    found = np.empty((len(values), 2), np.intp)

    def query(part: slice) -> None:
        rows = tree.indices[part]  # in this order, consecutive queries visit the same nodes
        found[rows] = tree.query(values[rows], 2, distance_upper_bound=reach)[1]

    threads.run(query, threads.split(len(values), _QUERY_COST))
    return found


def canonical_order(X: Array, y: Array, p: Array) -> tuple[Array, Array]:
    """An order of the rows and one of the columns, which depend on no given order or unit."""
    d, both = X.shape[1], np.column_stack([X, y])
    with np.errstate(all="ignore"):
        both -= both[0].copy()  # which makes a constant column exactly 0
        both = np.nan_to_num((both - np.einsum("i,ij", p, both)) / deviations(both, p))
    X, targets = both[:, :d], np.einsum("ij,j", both[:, d:], _hash_coefficients(y.shape[1]))
    columns = np.argsort(rounded(np.einsum("i,ij", p * np.sin(X.sum(axis=1) + targets), X)))
    factors = np.zeros(d)
    varying = columns[X.any(axis=0)[columns]]
    factors[varying] = _hash_coefficients(len(varying) + 1)[1:]
    return np.argsort(np.einsum("ij,j", X, factors) + targets), columns


def _hash_coefficients(count: int) -> Array:
    """Fixed, irregular coefficients, so that different rows seldom have the same weighted sum."""
    return np.asarray(np.sin(np.arange(1.0, count + 1) ** 2))


def rounded(values: Array) -> Array:
    """Round values in standard units, and clip them so that their squares cannot overflow."""
    return np.asarray(
        np.ldexp(np.round(np.ldexp(values.clip(-1e12, 1e12), _KEPT_BITS)), -_KEPT_BITS)
    )


def _rounded_weights(p: Array) -> Array:
    """Round weights relative to the largest, and raise any that is too small to divide by."""
    fractions, exponents = np.frexp(np.maximum(p / p.max(), 1e-250))
    return np.asarray(np.ldexp(rounded(fractions), exponents))


def _numbered(labels: Array) -> Array:
    return np.asarray(np.unique(labels, return_inverse=True)[1])


def radius(sample: Records) -> float:
    """The root mean square distance of the rows from their mean, or 1 if they are all alike."""
    X, p = sample.X, sample.p
    if is_dense(X):
        return float(np.hypot.reduce(deviations(X, p))) or 1.0
    X = narrowed(X)[1].astype(np.float64).tocsc()
    mean, column = X.T @ p, np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))
    stored = np.bincount(column, p[X.indices] * (X.data - mean[column]) ** 2, X.shape[1])
    zeros = 1 - np.bincount(column, p[X.indices], X.shape[1])
    variances = stored + (np.diff(X.indptr) < len(p)) * abs(zeros) * mean**2
    return float(np.sqrt(variances.sum())) or 1.0


class Standardiser:
    """Holds a sample with its features in standard units, and maps kernels back from those units.

    Dense features get a median of 0 and, apart from extreme rows, a deviation of 1. Constant
    features are dropped. Many sparse features are usually alike, and too many to have a scale each,
    so they only get a common radius of 1.
    """

    def __init__(self, sample: Records) -> None:
        self._used: Array | None = None
        if (X := dense_numbers(sample.X)) is None:
            self._spread: Array = np.array(radius(sample))
        else:
            if X.shape[1] < sample.X.shape[1]:
                self._used = narrowed(sample.X)[0]
            self._spread, self._median = robust_deviations(X, sample.p), quantiles(X, sample.p, 0.5)
            columns = canonical_order(X, sample.y, sample.p)[1]
            self._columns = columns[self._spread[columns] > 0]
        self.sample = self.applied(sample)

    def _numbers(self, X: Points) -> Array:
        X = X if self._used is None else taken(X, self._used)
        return clean(X if is_dense(X) else X.toarray())

    def applied(self, sample: Records) -> Records:
        """These or other records of the same data, in standard units."""
        if not self._spread.ndim:
            return sample._replace(X=sample.X / float(self._spread))
        with np.errstate(over="ignore"):
            X = (self._numbers(sample.X) - self._median)[:, self._columns]
            X = rounded(X / self._spread[self._columns])
        return sample._replace(X=clean(X) if X.size else np.zeros((len(X), 1)))

    def restored(self, kernel: Kernel) -> Kernel:
        """A kernel on standard units, as the same function of the caller's features."""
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
        lengths = np.clip(np.abs(self._median), 1.0, 1e300 / IGNORED_SCALE) * IGNORED_SCALE
        if len(self._columns):
            lengths[self._columns] = kernel._scale * self._spread[self._columns]
        return kernel._rescaled(lengths)
