"""Centres and a kernel's learned parameters as one vector, and the natural size of a step in it."""

import numpy as np
import scipy.linalg

from .._data import Solution
from .._linalg.dense import matmul, row_dots
from .._native.types import Array
from .._runtime.arrays import clean
from ..kernels import Kernel

#: A learned length scale stays within this factor of its start, as a logarithm. Unbounded, that
#: of a dot-product kernel would shrink for ever, since that lowers the penalty.
_REACH = 10.0
#: Data whose radius is under this many length scales are narrower than the kernel.
_NARROW = 1.3
#: The size of a nudge off a cusp, in lengths.
_NUDGE = 0.05
#: In the guess at the inverse Hessian: what keeps a unit without weight from flying off, as a
#: share of the median squared weight, and a parameter's step beside all the centres' together.
_LIGHT, _SCALE_STEP = 0.3, 8.0
#: A matrix steps this many times as far as a scale's logarithm, in units of its singular values.
_STRIDE = 2.0
#: A matrix ignores the directions in which it is this much weaker than in its strongest.
_RANK = 1e-7


def coordinates(
    start: Solution, points: Array, origin: Kernel, learn: str | None = None, move: bool = True
) -> "Coordinates":
    """The kind that suits the kernel."""
    _, matrix = origin._unmapped()
    mapped = move and learn != "scales" and matrix is not None and matrix.shape[1] <= len(matrix)
    return (MappedCoordinates if mapped else Coordinates)(start, points, origin, learn, move)


class Coordinates:
    """The centres, and then how far the parameters named by `learn` are from `origin`'s.

    Those are the logarithms of the "scales", or the entries of the "matrix". `points` are typical
    of where the function matters.
    """

    def __init__(
        self, start: Solution, points: Array, origin: Kernel, learn: str | None, move: bool
    ) -> None:
        self._move, self._origin = move, origin
        self._inner, matrix = self._origin._unmapped()
        self._mean: Array = np.asarray(points.mean(axis=0, dtype=np.float64))
        self._spread: Array = np.asarray(points.std(axis=0, dtype=np.float64))
        self._base, self._last = self._origin.parameters, (b"", self._origin)
        self._lengths: tuple[Kernel | None, Array] = None, np.empty(0)
        self._learned = self._origin._is_scale & (learn == "scales")
        # A unit of the vector, in the parameter's own.
        self._unit, self._reach = np.ones(self._learned.sum()), _REACH
        if matrix is not None:
            self._widths = np.nan_to_num(self._inner._lengths(matrix.shape[1]), posinf=1.0)
            self._inverse = 1 / np.where(self._spread > 0, self._spread, np.inf)
            if learn == "matrix":
                self._learned[-matrix.size :], self._reach = True, np.inf
                seen = self._standardised(start.kernel)
                size = np.sqrt(row_dots(seen, seen).sum() / min(seen.shape)) or 1.0
                self._unit = _STRIDE * size * np.outer(self._inverse, self._widths).ravel()
        self.count = len(self._unit)
        self.wrt = ("centers", "parameters") if self.count else ("centers",)
        moved = (start.kernel.parameters - self._base)[self._learned]
        tail = np.divide(moved, self._unit, out=np.zeros(self.count), where=self._unit > 0)
        head = self._placed(start)
        self.shape, self._size = head.shape, head.size
        self.start = np.concatenate([head.ravel(), tail])
        #: The profile, if E's second derivatives in these coordinates are known.
        self.radial = self._origin._radial if move else None

    def _standardised(self, kernel: Kernel) -> Array:
        """A kernel's matrix, from features of unit spread to units of the inner length scales."""
        _, matrix = kernel._unmapped()
        assert matrix is not None
        return np.asarray(self._spread[:, None] * matrix / self._widths)

    def _placed(self, start: Solution) -> Array:
        return np.asarray(start.centers)

    def units(self, x: Array) -> Array:
        """The centres' part of a vector, with a row for each."""
        return x[: self._size].reshape(self.shape)

    def centers(self, x: Array) -> Array:
        return self.units(x)

    def kernel(self, x: Array) -> Kernel:
        if (key := x[self._size :].tobytes()) != self._last[0]:
            parameters = self._base.copy()
            parameters[self._learned] += self._unit * x[self._size :].clip(
                -self._reach, self._reach
            )
            self._last = key, self._origin.with_parameters(parameters)
        return self._last[1]

    def gradient(self, x: Array, solution: Solution) -> Array:
        assert solution.sums is not None
        d_centers = solution.sums.d_centers.ravel()
        d_centers = d_centers if self._move else np.zeros(self._size)
        if not self.count:
            return np.asarray(d_centers)
        free = abs(x[self._size :]) < self._reach
        tail = solution.sums.d_parameters[self._learned] * self._unit * free
        return np.concatenate([d_centers, tail])

    def scales(self, x: Array) -> Array:
        """For each coordinate of a centre, its length scale."""
        return self.kernel(x)._lengths(self.shape[1])

    def _radius(self, x: Array, scales: Array) -> float:
        return float(np.sqrt(np.sum((self._spread / scales) ** 2)))

    def lengths(self, x: Array) -> Array:
        """The `scales`, or less if the data are narrower than the kernel."""
        if (kernel := self.kernel(x)) is not self._lengths[0]:
            scales = self.scales(x)
            share = min(1.0, self._radius(x, scales) / _NARROW or 1.0)
            self._lengths = kernel, np.where(scales < np.inf, scales * share, 1.0)
        return self._lengths[1]

    def seen(self, x: Array, X: Array) -> tuple[Array, Array]:
        """Some rows and the centres, as a radial kernel's profile sees them."""
        scales = self.scales(x)
        return (clean(X) - self._mean) / scales, (self.units(x) - self._mean) / scales

    def inputs(self, X: Array) -> Array | None:
        """If a matrix is learned: what its coordinates multiply, to give the rows as `seen`."""
        return None

    def diagonal(self, x: Array, per_unit: Array, per_scale: float) -> Array:
        """Factors that turn a gradient into a step, given them for lengths of 1."""
        centers = np.outer(per_unit, self.lengths(x) ** 2)
        return np.concatenate([centers.ravel(), np.full(self.count, per_scale)])

    def metric(self, x: Array, weights: Array) -> Array:
        """A diagonal guess at the inverse Hessian, up to a factor.

        E bends more in the centre of a heavier unit, though less than in proportion to its squared
        weight, since heavy units mostly cancel each other. A parameter moves every unit.
        """
        squares = row_dots(weights, weights)
        typical = float(np.sort(squares)[len(squares) // 2]) or float(squares.max()) or 1.0
        per_scale = _SCALE_STEP * min(self.count, self.shape[1]) ** 0.5 / len(squares)
        return self.diagonal(x, (squares / typical + _LIGHT) ** -0.5, per_scale)

    def shaken(self, x: Array, size: float, rng: np.random.Generator) -> Array:
        """With each centre moved at random by about `size` lengths."""
        moves = rng.standard_normal(self.shape) * self.lengths(x) / np.sqrt(self.shape[1])
        return np.concatenate(
            [x[: self._size] + size * self._move * moves.ravel(), x[self._size :]]
        )

    def off_cusps(self, rng: np.random.Generator) -> Array:
        """The start's centres, nudged if a cusp would make them cling to the points under them."""
        return self.centers(self.shaken(self.start, _NUDGE * self._origin._has_cusp, rng))

    def sizes(self, vector: Array, factors: Array) -> Array:
        """The norm of each unit's part, times `factors`; last, the largest of the parameters'."""
        units = self.units(vector) * factors
        return np.append(np.sqrt(row_dots(units, units)), abs(vector[self._size :]).max(initial=0))


class MappedCoordinates(Coordinates):
    """For a `Transformed` kernel: the centres as they are after its d x r matrix.

    They then have r coordinates each, in which a unit is round. Of the points of the input space
    that have those, a centre is the one nearest to the data's mean.
    """

    def __init__(
        self, start: Solution, points: Array, origin: Kernel, learn: str | None, move: bool
    ) -> None:
        self._back: tuple[Kernel | None, Array] = None, np.empty(0)
        super().__init__(start, points, origin, learn, move)
        self.radial = self._inner._radial

    def _forth(self, kernel: Kernel, X: Array) -> Array:
        return matmul((clean(X) - self._mean) * self._inverse, self._standardised(kernel))

    def _placed(self, start: Solution) -> Array:
        return self._forth(start.kernel, start.centers)

    def _preimage(self, x: Array) -> Array:
        """The r x d matrix that takes coordinates to an offset from the mean."""
        if (kernel := self.kernel(x)) is not self._back[0]:
            inverse = scipy.linalg.pinv(self._standardised(kernel), rtol=_RANK, check_finite=False)
            self._back = kernel, inverse * self._spread
        return self._back[1]

    def centers(self, x: Array) -> Array:
        return np.asarray(matmul(self.units(x), self._preimage(x)) + self._mean)

    def gradient(self, x: Array, solution: Solution) -> Array:
        assert solution.sums is not None
        head = matmul(solution.sums.d_centers, self._preimage(x).T)
        if not self.count:
            return head.ravel()
        # The sums hold the centres still in the input space, where they would move in this one.
        carried = matmul((solution.centers - self._mean).T, head) / self._widths
        tail = (solution.sums.d_parameters[self._learned] - carried.ravel()) * self._unit
        return np.concatenate([head.ravel(), tail])

    def scales(self, x: Array) -> Array:
        return np.ones(self.shape[1])

    def _radius(self, x: Array, scales: Array) -> float:
        return float(np.sqrt(np.sum(self._standardised(self.kernel(x)) ** 2)))

    def seen(self, x: Array, X: Array) -> tuple[Array, Array]:
        return self._forth(self.kernel(x), X), self.units(x)

    def inputs(self, X: Array) -> Array | None:
        if not self.count:
            return None
        return clean((X - self._mean) * (self._unit[:: self.shape[1]] / self._widths[0]))
