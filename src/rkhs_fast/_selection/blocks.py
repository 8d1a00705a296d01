"""Cutting a sample into blocks of neighbours, by recursive bisection along a principal direction.

A row is predicted mostly from its neighbours. So the blocks' likelihoods and left-out errors stand
for those of all the rows, at their full density, in time that is linear in the number of rows.
"""

import numpy as np

from .._native.bisection import bisect
from .._native.types import Array
from .._runtime.arrays import clean
from ..kernels import Kernel
from ..kernels._images import images_of
from .records import Records, with_every_class


def some_blocks(sample: Records, kernel: Kernel, size: int, total: int) -> list[Array]:
    """The row indices of blocks from all over the sample, with about `total` rows in all.

    A block has at most `size` neighbours under the kernel. Rows of rare classes are then added, so
    that every class is present.
    """
    if len(sample.p) <= size:
        return [np.arange(len(sample.p))]
    blocks = neighbours(images_of(kernel, sample.X, sample.p), size)
    count = min(len(blocks), -(-total * len(blocks) // len(sample.p)))
    chosen = [blocks[index * len(blocks) // count] for index in range(count)]
    if sample.labels:
        rows = np.concatenate(chosen)
        rare = np.setdiff1d(with_every_class(rows, sample.y), rows)
        chosen = [
            np.append(*pair) for pair in zip(chosen, np.array_split(rare, count), strict=True)
        ]
    return chosen


def patches(records: Records, kernel: Kernel, size: int, total: int) -> Records:
    """The records of `some_blocks` of the points: a sample that keeps the data's real density."""
    points = records.merged()
    chosen = np.zeros(len(points.p), bool)
    chosen[np.concatenate(some_blocks(points, kernel, size, total))] = True
    return records.take(np.flatnonzero(chosen[records.point]))


def neighbours(images: Array, size: int) -> list[Array]:
    """Split the rows of `images` into equal blocks of at most `size` neighbours, as indices."""
    order, sizes = bisect(clean(images), -(-len(images) // size))
    return np.split(order, sizes.cumsum()[:-1])
