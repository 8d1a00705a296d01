"""Weighted k-means, with its means moved to the nearest rows. scipy's takes no weights."""

import numpy as np
from scipy import sparse

from .._linalg import dense
from .._native.types import Array
from .._runtime import threads
from ..kernels import InverseMultiquadric

#: The means are snapped to rows afterwards, which undoes what further steps would add.
_STEPS = 10
_CLOSENESS = InverseMultiquadric()
#: Rows within this factor of the least squared distance are tied, so that rounding picks no medoid.
_TIED = 1.001
#: A task's entries, which stay in cache until they are searched, and its fewest rows.
_BLOCK, _FEWEST_ROWS = 2**16, 32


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
    near = np.flatnonzero(squares <= _TIED * least[cluster])
    clusters, first = np.unique(cluster[near], return_index=True)
    return np.asarray(near[first[clusters < count]])


def _nearest(X: Array, means: Array) -> Array:
    """By a kernel that falls with distance, never to zero, and whose tiles do not cancel."""
    nearest, columns = np.empty(len(X), np.intp), _CLOSENESS._columns(means)

    def assign(rows: slice) -> None:
        nearest[rows] = columns.gram(X[rows]).argmax(axis=1)

    threads.run(assign, threads.slices(len(X), max(_FEWEST_ROWS, _BLOCK // len(means))))
    return nearest
