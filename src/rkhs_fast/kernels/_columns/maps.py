"""The maps that a kernel may apply to its inputs before its parts see them, with their gradients.

A map gives a point the same bits whatever other rows come with it. So a row that equals a centre
still equals it after the map, which a kernel with a cusp needs.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..._linalg import dense
from ..._native import tiles
from ..._native.types import Array, Points
from ..._runtime.arrays import clean, is_dense, taken
from ..._runtime.deferred import cached_property, sparse

#: The origin is a median of at most twice this many centres, so one far centre does not move it.
_ORIGIN_SAMPLE_SIZE = 8


class Map(ABC):
    """A function that is applied to each row. Its gradients need dense rows."""

    n_parameters = 0

    @abstractmethod
    def __call__(self, X: Points) -> Points:
        """The images of the rows."""

    @abstractmethod
    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        """Add the gradient in the rows to `d_rows`, given the gradient G in their images."""

    def d_parameters(self, X: Array, images: Array, G: Array) -> Array:
        """The gradient in the map's own parameters, given the gradient G in the images of X.

        Only the sum of the results for the rows and for the centres has a meaning.
        """
        return np.zeros(0)


class Selection(Map):
    """Some of the columns, in a given order."""

    def __init__(self, features: tuple[int, ...]) -> None:
        self.features = np.array(features)

    def __call__(self, X: Points) -> Points:
        return taken(X, self.features)

    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        np.add.at(d_rows.T, self.features, G.T)


class Shift(Map):
    """x - origin, in float64. Sparse rows stay sparse in the features whose origin is 0."""

    def __init__(self, origin: Array) -> None:
        self.origin = origin

    def __call__(self, X: Points) -> Points:
        if is_dense(X):
            return clean(X) - self.origin
        return X - self._sparse_origin[np.zeros(X.shape[0], np.intp)]

    @cached_property
    def _sparse_origin(self) -> Points:
        return sparse.csr_array(self.origin[None])

    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        d_rows += G


class Projection(Map):
    """(x - origin) @ matrix. An origin near the points keeps the digits of their differences."""

    def __init__(self, matrix: Array, origin: Array | None) -> None:
        self.matrix, self.origin, self.n_parameters = matrix, origin, matrix.size
        # The product is computed as the Gram block of a linear kernel, because BLAS would round a
        # row differently depending on its position among the others.
        self._packed = tiles.Centers(("polynomial", 0, 1), (1.0,), clean(matrix.T))
        if origin is not None:
            self._packed.measure_rows_from(origin)

    def __call__(self, X: Points) -> Points:
        if not is_dense(X) and self.origin is None:
            return X @ self.matrix
        images = np.empty((X.shape[0], self.matrix.shape[1]))
        rows = clean(X if is_dense(X) else X.toarray())
        self._packed.gram([rows], images, 0, images.shape[1])
        return images

    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        dense.matmul(G, self.matrix.T, add_to=d_rows)

    def d_parameters(self, X: Array, images: Array, G: Array) -> Array:
        centred = clean(X) if self.origin is None else clean(X) - self.origin
        return dense.matmul(centred.T, G).ravel()


class Circle(Map):
    """Each feature as a point on a circle: (cos(a) - 1, sin(a)) at the angle a = 2 pi x / period.

    All the cosines come before the sines. Subtracting 1 maps zero to zero, so sparse rows stay
    sparse.
    """

    def __init__(self, period: Array, origin: Array | None) -> None:
        self.period, self.origin, self.n_parameters = period, origin, period.size

    def __call__(self, X: Points) -> Points:
        if is_dense(X):
            return np.hstack(_on_circle(clean(X), self.period))
        from_period = self.period[X.indices] if self.period.ndim else self.period
        halves = [
            type(X)((values, X.indices, X.indptr), X.shape)
            for values in _on_circle(clean(X.data), from_period)
        ]
        return sparse.hstack(halves, format="csr")

    def _d_rows(self, images: Array, G: Array) -> Array:
        d = images.shape[1] // 2
        by_angle = G[:, d:] * (images[:, :d] + 1) - G[:, :d] * images[:, d:]
        return np.asarray(by_angle * (math.tau / self.period))

    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        d_rows += self._d_rows(images, G)

    def d_parameters(self, X: Array, images: Array, G: Array) -> Array:
        # Moving rows and centres together changes nothing, so any origin gives the same sum.
        each = -dense.column_dots(clean(X) - self.origin, self._d_rows(images, G))
        return each if self.period.ndim else each.sum(keepdims=True)


class Globe(Map):
    """A longitude and a latitude in degrees, as a point on the unit sphere.

    A latitude beyond a pole is taken for the pole. The gradient needs the longitude even there, and
    rounding leaves a trace of it in the image.
    """

    def __call__(self, X: Points) -> Points:
        east, north = np.radians(clean(X if is_dense(X) else X.toarray()).T)
        north = north.clip(-math.pi / 2, math.pi / 2)
        return np.column_stack(
            [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        )

    def pull(self, images: Array, G: Array, d_rows: Array) -> None:
        (x, y, z), (by_x, by_y, by_z) = images.T, G.T
        ring = np.hypot(x, y)
        d_rows[:, 0] += np.radians(x * by_y - y * by_x)
        d_rows[:, 1] += np.radians(ring * by_z - z * (x * by_x + y * by_y) / ring)


def _on_circle(x: Array, period: Array) -> tuple[Any, Any]:
    half = np.fmod(x, period) / period * math.pi  # fmod is exact, however large x is
    sine = np.sin(half)
    return -2 * sine * sine, 2 * sine * np.cos(half)


def origin_of(Z: Points) -> Array | None:
    """A point amid the centres: the median of a few of them. It is None if they are sparse."""
    if not is_dense(Z):
        return None
    few = clean(Z[:: max(1, len(Z) // _ORIGIN_SAMPLE_SIZE)])
    return np.sort(few, axis=0)[len(few) // 2] if len(few) else np.zeros(Z.shape[1])
