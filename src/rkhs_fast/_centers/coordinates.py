"""Centres and length scales as one vector, and the natural size of a step in it."""

import numpy as np

from .._linalg.dense import row_dots
from .._native.types import Array
from .._problem import Solution
from ..kernels import Kernel

#: A learned length scale stays within this factor of the caller's, as a logarithm. Unbounded, that
#: of a dot-product kernel would shrink for ever, since that lowers the penalty.
_REACH = 10.0


#: Data whose radius is under this many length scales are narrower than the kernel.
_NARROW = 1.3
#: The size of a nudge off a cusp, in lengths.
_NUDGE = 0.05
#: In the guess at the inverse Hessian: what keeps a unit without weight from flying off, as a
#: share of the median squared weight, and a length scale's step beside all the centres' together.
_LIGHT, _SCALE_STEP = 0.3, 8.0


class Coordinates:
    """The centres, then the logarithms of the length scales over `origin`'s, if that is given.

    `points` are typical of where the function matters.
    """

    def __init__(
        self, start: Solution, points: Array, origin: Kernel | None = None, *, move: bool = True
    ) -> None:
        self._move, self._origin = move, origin or start.kernel
        self._shape, self._size = start.centers.shape, start.centers.size
        self._learned = self._origin._is_scale & (origin is not None)
        self._count = int(self._learned.sum())
        self._spread = points.std(axis=0, dtype=np.float64)
        self.wrt = ("centers", "parameters") if self._count else ("centers",)
        logs = (start.kernel.parameters - self._origin.parameters)[self._learned]
        self.start = np.concatenate([start.centers.ravel(), logs])

    def kernel(self, x: Array) -> Kernel:
        if not self._count:
            return self._origin
        parameters = self._origin.parameters.copy()
        parameters[self._learned] += x[self._size :].clip(-_REACH, _REACH)
        return self._origin.with_parameters(parameters)

    def centers(self, x: Array) -> Array:
        return x[: self._size].reshape(self._shape)

    def gradient(self, x: Array, solution: Solution) -> Array:
        assert solution.sums is not None
        parts = [solution.sums.d_centers.ravel() * self._move]
        if self._count:
            per_scale = solution.sums.d_parameters[self._learned]
            parts.append(per_scale * (abs(x[self._size :]) < _REACH))
        return np.concatenate(parts)

    def lengths(self, x: Array) -> Array:
        """For each feature, its length scale; less if the data are narrower than the kernel."""
        scales = self.kernel(x)._lengths(self._shape[1])
        radius = float(np.sqrt(np.sum((self._spread / scales) ** 2)))
        return np.where(scales < np.inf, scales * min(1.0, radius / _NARROW or 1.0), 1.0)

    def diagonal(self, x: Array, per_unit: Array, per_scale: float) -> Array:
        """Factors that turn a gradient into a step, given them for lengths of 1."""
        centers = np.outer(per_unit, self.lengths(x) ** 2)
        return np.concatenate([centers.ravel(), np.full(self._count, per_scale)])

    def metric(self, x: Array, weights: Array) -> Array:
        """A diagonal guess at the inverse Hessian, up to a factor.

        E bends more in the centre of a heavier unit, though less than in proportion to its squared
        weight, since heavy units mostly cancel each other. A length scale moves every unit.
        """
        squares = row_dots(weights, weights)
        typical = float(np.median(squares)) or float(squares.max()) or 1.0
        per_scale = _SCALE_STEP * self._count**0.5 / len(squares)
        return self.diagonal(x, (squares / typical + _LIGHT) ** -0.5, per_scale)

    def random_moves(self, x: Array, rng: np.random.Generator) -> Array:
        """A move of about one length for each centre."""
        n, d = self._shape
        return np.asarray(rng.standard_normal((n, d)) * self.lengths(x) * self._move / np.sqrt(d))

    def off_cusps(self, rng: np.random.Generator) -> Array:
        """The start's centres, nudged if a cusp would make them cling to the points under them."""
        nudge = _NUDGE * self._origin._has_cusp * self.random_moves(self.start, rng)
        return np.asarray(self.centers(self.start) + nudge)

    def sizes(self, vector: Array, factors: Array) -> Array:
        """The norm of each unit's part, times `factors`; last, the largest of the scales' part."""
        units = self.centers(vector) * factors
        return np.append(np.sqrt(row_dots(units, units)), abs(vector[self._size :]).max(initial=0))
