"""`Anchors`, which decide the cells that a point belongs to and the share that each has in it.

Distances are measured between *images*: a few coordinates that follow the kernel's own metric. A
point blends its three nearest cells. With squared distances s_1 <= ... <= s_4 to the four nearest
anchors, cell i has a share in proportion to (s_4 - s_i)^2. That falls to 0, with its slope, just as
the cell leaves the nearest three, so the blend is continuous (a partition of unity, as in Shepard's
method).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._native.cells import BLENDED, GROUP, AnchorIndex
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean
from .._runtime.deferred import cached_property
from .model import KernelModel

#: The lanes that only pad a group lie here, so far away that they are never among the nearest.
PADDING = 1e150
#: Finding a point's anchors costs about this many multiply-adds.
_SEARCH_COST = 5000


class Blend(NamedTuple):
    """Each row's nearest anchors in order, their squared distances, and their shares.

    `nearest` and `squares` have one more column than `shares`, for the anchor that has no share.
    """

    nearest: Array
    squares: Array
    shares: Array

    @property
    def cells(self) -> Array:
        return self.nearest[:, :BLENDED]


@dataclass(frozen=True, eq=False)
class Anchors:
    """One point for each cell, among the images. Neighbours should follow each other."""

    #: Its outputs are the coordinates of an image.
    embedding: KernelModel
    #: Images are clipped to the box whose corners are these two rows. A far query so uses the
    #: nearest cells at the edge of the data, and no distance can overflow.
    box: Array
    points: Array

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    def images(self, X: Points) -> Array:
        images = self.embedding._values(X)
        return np.asarray(np.fmin(np.fmax(images, self.box[0]), self.box[1]))  # these drop a NaN

    def blend(self, images: Array) -> Blend:
        q, index = len(images), self._index
        found = Blend(
            np.empty((q, BLENDED + 1), np.int32), np.empty((q, BLENDED + 1)), np.empty((q, BLENDED))
        )
        if q * _SEARCH_COST < threads.MIN_TASK:
            index.blend(images, *found)
        else:
            tasks = threads.split(q, _SEARCH_COST + self.points.size / GROUP)
            threads.run(lambda rows: index.blend(images[rows], *(a[rows] for a in found)), tasks)
        return found

    def slopes(self, X: Array, images: Array, blend: Blend) -> Array:
        """The gradient of each share in the features, of shape (q, BLENDED, d)."""
        if len(self.points) <= BLENDED:  # the shares are then constant
            return np.zeros((*blend.shares.shape, self.embedding.centers.shape[1]))
        anchors, leads = self.points[blend.nearest], blend.squares[:, -1:] - blend.squares[:, :-1]
        size = np.maximum(np.hypot.reduce(leads, axis=1, keepdims=True), 1e-150)
        terms = (4 * leads / size / size)[..., None] * (anchors[:, :-1] - anchors[:, -1:])
        terms -= blend.shares[..., None] * terms.sum(axis=1, keepdims=True)
        terms *= ((self.box[0] < images) & (images < self.box[1]))[:, None]
        return np.asarray(np.einsum("qcr,qrd->qcd", terms, self.embedding.predict_gradient(X)))

    @cached_property
    def _index(self) -> AnchorIndex:
        count = len(self.points)
        starts = np.arange(0, count, GROUP)
        corners = (pick.reduceat(self.points, starts) for pick in (np.minimum, np.maximum))
        low, high = map(_in_groups, corners)
        return AnchorIndex(_in_groups(self.points), low, high, count)


def _in_groups(points: Array) -> Array:
    """The points as [group][coordinate][lane]."""
    padded = np.pad(points, ((0, -len(points) % GROUP), (0, 0)), constant_values=PADDING)
    return clean(padded.reshape(-1, GROUP, points.shape[1]).transpose(0, 2, 1))
