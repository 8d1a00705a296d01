"""Coordinates in which the rows that a kernel takes to be alike are near each other."""

from .._linalg.dense import matmul
from .._linalg.statistics import quantiles, winsorised
from .._native.types import Array, Points
from .._runtime.arrays import clean, is_dense
from .._runtime.sampling import evenly_spaced
from ._algebra import Kernel
from ._scaling import local_lengths

#: About this many rows show which entries are extreme.
_EXAMINED_ROWS = 256
#: Rows without usable coordinates are placed by their kernel values against this many rows.
_ANCHORS = 16


def images_of(kernel: Kernel, X: Points, p: Array, *, clip: bool = True) -> Array:
    """The rows, in coordinates whose Euclidean distance is about the kernel's distance.

    With `clip`, extreme entries are pulled in. They then set no direction, but they may tie.
    """
    if not (kernel._differentiable and is_dense(X)):
        return kernel._columns(X[evenly_spaced(len(p), _ANCHORS)]).gram(X)
    some, (inner, matrix) = evenly_spaced(len(p), _EXAMINED_ROWS), kernel._unmapped()
    images = clean(X) - quantiles(clean(X[some]), p[some], 0.5)
    if clip:
        typical = winsorised(X[some], p[some])
        images = images.clip(typical.min(0), typical.max(0))
    images = images if matrix is None else matmul(images, matrix)
    return clean(images / local_lengths(inner, images.shape[1]))
