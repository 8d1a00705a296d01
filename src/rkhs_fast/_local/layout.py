"""Cutting the points into overlapping cells.

The points are bisected in the kernel's metric, and the median of each leaf is a cell's anchor. A
point then joins the cells that it blends. No cell grows past a fixed multiple of the usual size,
however uneven the points are, so the work stays linear in their number.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._linalg import dense
from .._linalg.statistics import quantiles, winsorised
from .._model import KernelModel
from .._model.anchors import Anchors
from .._model.cells import Cells
from .._native.bisection import bisect
from .._native.cells import BLENDED
from .._native.types import Array, Points
from .._runtime.arrays import clean, distinct_rows, frozen, is_dense, narrowed, widened
from .._runtime.sampling import evenly_spaced, random_keys
from ..kernels import Kernel, Linear
from ..kernels._scaling import linear_on_sphere, local_lengths

#: An image has at most this many coordinates.
_MAX_AXES = 16
#: The principal axes are found from this many points.
_AXIS_POINTS = 512
#: An anchor is the median of about this many points of its leaf.
_POINTS_PER_ANCHOR = 32
#: Each anchor moves at random by this share of its leaf's spread, so that a grid makes no ties.
_JITTER = 0.01
#: A cell holds at most this many times the usual number of points.
_MAX_SIZE_RATIO = 2
#: A principal component with less than this share of the first one's variance is rounding.
_MIN_VARIANCE_SHARE = 1e-12


class Layout(NamedTuple):
    """Cells whose held-out points are their last members."""

    anchors: Anchors
    cells: Cells
    #: The held-out members of cell c are those from `held_starts[c]` to `held_starts[c + 1]`.
    held_starts: Array
    #: The point that each held-out member is, and the cell's share in the blend at that point.
    held_points: Array
    held_shares: Array


def embedding_of(kernel: Kernel, X: Points) -> KernelModel:
    """A map of the points to their principal coordinates in the kernel's metric.

    It is linear for numbers, or in the points on the sphere for places. Other data has only the
    kernel, and gets its principal components.
    """
    some = X[evenly_spaced(X.shape[0], _AXIS_POINTS)]
    if some.dtype.kind not in "fiub":
        K = kernel._columns(some).symmetric_gram()
        return KernelModel(kernel, some, _principal_axes(K - K.mean(axis=0)))
    if is_dense(some) and (linear := linear_on_sphere(kernel, some.shape[1])) is not None:
        some = some[evenly_spaced(len(some), 8 * some.shape[1])]
        K = linear._columns(some).symmetric_gram()
        K -= K.mean(axis=0)
        values, vectors = np.linalg.eigh(K - K.mean(axis=1, keepdims=True))
        kept = values >= min(_MIN_VARIANCE_SHARE * values[-1], values[-1])
        return KernelModel(linear, some, vectors[:, kept] / np.sqrt(values[kept].clip(1e-300)))
    (n, d), (inner, matrix) = some.shape, kernel._unmapped()
    used, some = (np.arange(d), clean(some)) if is_dense(some) else narrowed(some)
    metric: Any
    if matrix is None:
        metric = sparse.diags_array(1 / local_lengths(inner, d)[used])
    else:
        metric = matrix[used] / local_lengths(inner, matrix.shape[1])
    origin, p = np.zeros(len(used)), np.full(n, 1 / n)
    if is_dense(some):
        origin, some = quantiles(some, p, 0.5), winsorised(some, p)
    axes: Any = (metric @ _principal_axes(some @ metric)).T
    intercept = -np.einsum("rd,d", axes, origin)
    axes = axes if is_dense(X) else widened(axes, used, d)
    return KernelModel(Linear(), axes, np.eye(axes.shape[0]), intercept)


def _principal_axes(A: Points) -> Array:
    """Unit columns along which the rows of A vary most, whatever the order of A's columns."""
    A = A / (abs(A).max() or 1.0)
    mean = np.asarray(A.mean(axis=0))
    inner = dense.matmul(A, A.T) if is_dense(A) else (A @ A.T).toarray()
    inner -= inner.mean(axis=0)
    inner -= inner.mean(axis=1, keepdims=True)
    values, vectors = dense.eigh(inner)
    count = np.clip((values > 1e-12 * values[-1]).sum(), 1, min(_MAX_AXES, A.shape[1]))
    vectors = vectors[:, : -count - 1 : -1]
    vectors = vectors * np.where(np.sin(np.arange(1.0, len(vectors) + 1) ** 2) @ vectors < 0, -1, 1)
    axes = A.T @ vectors - np.outer(mean, vectors.sum(axis=0))
    return np.asarray(axes / np.maximum(np.hypot.reduce(axes, axis=0, initial=0), 1e-300))


class Partitioner:
    """Lays out cells of any size on one set of points. A mask `held` marks those held out."""

    def __init__(self, kernel: Kernel, X: Points, rng: np.random.Generator) -> None:
        self._kernel, self.X, self._rng = kernel, X, rng
        self._embedding = embedding_of(kernel, X)
        self.images = np.nan_to_num(self._embedding._values(X)).clip(-1e100, 1e100)
        self._box = frozen(np.stack([self.images.min(axis=0), self.images.max(axis=0)]))

    def spread_points(self, count: int, held: Array) -> Array:
        """The indices of up to `count` points that are not held out, for a coarse model's centres.

        Half are drawn evenly. The rest are drawn by their squared distance from those, as in
        k-means++, so that a region of few points gets centres too.
        """
        kept = self._rng.permutation(np.flatnonzero(~held))
        if len(kept) <= count:
            return kept
        first, rest = np.split(kept, [(count + 1) // 2])
        near = self.images[first]
        anchors = Anchors(self._embedding, self._box, near[bisect(near, len(near))[0]])
        keys = random_keys(anchors.blend(self.images).squares[rest, 0] + 1e-300, self._rng)
        return self._rng.permutation(np.append(first, rest[np.argsort(keys)[: count // 2]]))

    def layout(self, size: int, held: Array) -> Layout:
        """Cells with an anchor for about every `size` points."""
        anchors = Anchors(self._embedding, self._box, frozen(self._anchors(size)))
        blend, m, count = anchors.blend(self.images), len(self.images), len(anchors.points)
        entries, shares = np.flatnonzero(blend.shares), blend.shares.ravel()
        cells = blend.cells.ravel()
        entries = _within_cap(entries, cells, shares, _MAX_SIZE_RATIO * BLENDED * size)
        # One sort orders the members by cell, then with the held-out ones last, then by point.
        keys = (2 * cells[entries].astype(np.int64) + held[entries // BLENDED]) * (BLENDED * m)
        halves, entries = np.divmod(np.sort(keys + entries), BLENDED * m)
        sizes = np.bincount(halves, minlength=2 * count).reshape(count, 2)
        starts, held_starts = (np.append(0, n.cumsum()) for n in (sizes.sum(axis=1), sizes[:, 1]))
        found = Cells(self._kernel, self.X, frozen(starts), frozen(entries // BLENDED, np.int32))
        last = entries[halves % 2 == 1]
        return Layout(anchors, found, held_starts, last // BLENDED, shares[last])

    def _anchors(self, size: int) -> Array:
        m, each = len(self.images), min(size, _POINTS_PER_ANCHOR)
        # With no more cells than a point blends, every one of them would hold all the points.
        if (count := round(m / size)) <= BLENDED:
            return self.images[:1]
        some = self.images[np.sort(self._rng.permutation(m)[: min(count * each, m // each * each)])]
        order = bisect(some, len(some) // each)[0]
        leaves = np.sort(some[order.reshape(-1, each)], axis=1)
        medians = (leaves[:, (each - 1) // 2] + leaves[:, each // 2]) / 2
        spreads = leaves[:, 3 * each // 4] - leaves[:, each // 4]
        jitter = _JITTER * spreads * self._rng.standard_normal(medians.shape)
        return np.asarray((medians + jitter)[distinct_rows(medians)[0]])


def _within_cap(entries: Array, cells: Array, shares: Array, cap: int) -> Array:
    """The entries that stay if each cell keeps at most `cap`, those of the largest shares."""
    full = (np.bincount(cells[entries]) > cap)[cells[entries]]
    crowd = entries[full]
    crowd = crowd[np.lexsort([-shares[crowd], cells[crowd]])]
    ranks = np.arange(len(crowd)) - cells[crowd].searchsorted(cells[crowd])
    return np.concatenate([entries[~full], crowd[ranks < cap]])
