"""Cutting a sample into blocks of neighbours.

A row is predicted mostly from its neighbours. So the blocks' likelihoods and left-out errors stand
for those of all the rows, at their full density, in time that is linear in their number.
"""

import numpy as np

from .._linalg.dense import matmul
from .._linalg.statistics import quantiles, winsorised
from .._native.types import Array, Points
from .._runtime.arrays import clean, is_dense
from .._runtime.sampling import evenly_spaced
from ..kernels import Kernel
from .records import Records, with_every_class

#: Steps of the power method. A cut needs only a direction of wide spread, not the widest.
_POWERS = 6
#: Positions along that direction are rounded to this share of its extent, so that ties stay ties
#: whatever the features' units.
_RESOLUTION = 2.0**-20
#: About this many rows show which entries are extreme, and in which direction to cut.
_EXAMINED = 256
#: Rows without coordinates are placed by the kernel's values at this many of them.
_ANCHORS = 16


def images_of(kernel: Kernel, X: Points, p: Array) -> Array:
    """The rows, in coordinates where distance is about the kernel's."""
    if not (kernel._differentiable and is_dense(X)):
        return kernel._columns(X[evenly_spaced(len(p), _ANCHORS)]).gram(X)
    some, (inner, matrix) = evenly_spaced(len(p), _EXAMINED), kernel._unmapped()
    tame = winsorised(X[some], p[some])
    images = (clean(X) - quantiles(clean(X[some]), p[some], 0.5)).clip(tame.min(0), tame.max(0))
    images = images if matrix is None else matmul(images, matrix)
    return clean(images / inner._lengths(images.shape[1]))


def neighbours(images: Array, size: int) -> list[Array]:
    """The rows of each block: equally many, and at most `size`. Distances are those of `images`."""

    def cut(rows: Array, count: int) -> list[Array]:
        if count == 1:
            return [rows]
        ordered = rows[np.argsort(_positions(images[rows]), kind="stable")]
        first = len(rows) * (count // 2) // count
        return cut(ordered[:first], count // 2) + cut(ordered[first:], count - count // 2)

    return cut(np.arange(len(images)), -(-len(images) // size))


def _positions(images: Array) -> Array:
    some = images[evenly_spaced(len(images), _EXAMINED)]
    some = some - (middle := some.mean(axis=0))
    direction = np.sqrt(1.0 + np.arange(images.shape[1]))
    for _ in range(_POWERS):
        direction = np.einsum("i,ij", np.einsum("ij,j", some, direction), some)
        direction /= np.abs(direction).max() or 1.0
    along = np.einsum("ij,j", images - middle, direction)
    return np.asarray(np.round(along / (np.abs(along).max() or 1.0) / _RESOLUTION))


def some_blocks(sample: Records, kernel: Kernel, size: int, most: int) -> list[Array]:
    """The rows of blocks from all over the sample, about `most` in all, and of every class."""
    if len(sample.p) <= size:
        return [np.arange(len(sample.p))]
    blocks = neighbours(images_of(kernel, sample.X, sample.p), size)
    count = min(len(blocks), -(-most * len(blocks) // len(sample.p)))
    chosen = [blocks[index * len(blocks) // count] for index in range(count)]
    if sample.labels:
        rows = np.concatenate(chosen)
        rare = np.setdiff1d(with_every_class(rows, sample.y), rows)
        chosen = [
            np.append(*pair) for pair in zip(chosen, np.array_split(rare, count), strict=True)
        ]
    return chosen
