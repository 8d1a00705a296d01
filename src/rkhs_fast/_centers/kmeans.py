"""Weighted k-means, with its means moved to the nearest rows. scipy's takes no weights."""

import numpy as np
from scipy import sparse

from .._linalg import dense
from .._native.types import Array
from .._runtime import threads
from ..kernels import InverseMultiquadric

_STEPS = 10
_CLOSENESS = InverseMultiquadric()


def medoids(X: Array, p: Array, seeds: Array, fixed: Array) -> Array:
    """For each cluster grown from the rows `seeds`, its row nearest to the mean.

    The `fixed` points have clusters too, but stay where they are.
    """
    origin = np.median(X, axis=0)
    X, count = X - origin, len(seeds)
    means = np.vstack([X[seeds], fixed - origin])
    for _ in range(_STEPS):
        cluster = _nearest(X, means)
        members = sparse.csr_array((p, (cluster, np.arange(len(X)))), (len(means), len(X)))[:count]
        mass = np.asarray(members.sum(axis=1)).reshape(-1, 1)
        np.divide(members @ X, mass, out=means[:count], where=mass > 0)
    gaps = X - means[cluster]
    squares, least = dense.row_dots(gaps, gaps), np.full(len(means), np.inf)
    np.minimum.at(least, cluster, squares)
    # Both rows of a pair are equally near, and rounding must not be what picks one.
    near = np.flatnonzero(squares <= 1.001 * least[cluster])
    clusters, first = np.unique(cluster[near], return_index=True)
    return np.asarray(near[first[clusters < count]])


def _nearest(X: Array, means: Array) -> Array:
    """By a kernel that falls with distance, never to zero, and whose tiles do not cancel."""
    nearest, columns = np.empty(len(X), np.intp), _CLOSENESS._columns(means)

    def assign(rows: slice) -> None:
        nearest[rows] = columns.gram(X[rows]).argmax(axis=1)

    threads.run(assign, threads.slices(len(X), max(32, 2**16 // len(means))))
    return nearest
