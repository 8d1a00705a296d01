"""The centres and a kernel's learned parameters as one vector, which an optimizer can move.

The classes here convert that vector to and from a model, and give the natural size of a step in
each entry. The learned parameters are length scales (with one for each feature, this is automatic
relevance determination, ARD) or the matrix of a linear map of the features.
"""

import numpy as np
import scipy.linalg

from .._data import Solution
from .._linalg.dense import matmul, row_dots
from .._native.types import Array
from .._runtime.arrays import clean
from ..kernels import Kernel

#: The logarithm of a learned length scale stays within this distance of its start. Without a bound,
#: the scale of a dot-product kernel would shrink for ever, since that lowers the penalty.
_MAX_LOG_SCALE_CHANGE = 10.0
#: Data whose radius is under this many length scales are narrower than the kernel.
_NARROW_RADIUS = 1.3
#: A centre is nudged off a cusp by this many `Coordinates.lengths`.
_CUSP_NUDGE = 0.05
#: The guess at the inverse Hessian adds this share of the median squared weight to each unit's
#: squared weight, which keeps a unit without weight from flying off.
_SQUARED_WEIGHT_FLOOR = 0.3
#: In that guess, this is the step of a kernel parameter relative to that of all centres together.
_PARAMETER_STEP = 8.0
#: A matrix steps this many times as far as a scale's logarithm, in units of its singular values.
_MATRIX_STEP = 2.0
#: A matrix's pseudo-inverse ignores singular values below this share of the largest.
_RANK_TOLERANCE = 1e-7


def coordinates(
    start: Solution, points: Array, origin: Kernel, learn: str | None = None, move: bool = True
) -> "Coordinates":
    """The kind of coordinates that suits the kernel `origin`."""
    _, matrix = origin._unmapped()
    mapped = move and learn != "scales" and matrix is not None and matrix.shape[1] <= len(matrix)
    return (MappedCoordinates if mapped else Coordinates)(start, points, origin, learn, move)


class Coordinates:
    """A vector x that holds the centres, and then the change in the learned parameters.

    The change is measured from the kernel `origin`. `learn` names the parameters: "scales" for the
    logarithms of the length scales, or "matrix" for the entries of the linear map. `points` are
    typical of the region where the function matters. Unless `move` is true, the centres stay fixed.
    """

    def __init__(
        self, start: Solution, points: Array, origin: Kernel, learn: str | None, move: bool
    ) -> None:
        self._move, self._origin = move, origin
        self._inner, matrix = self._origin._unmapped()
        self._mean: Array = np.asarray(points.mean(axis=0, dtype=np.float64))
        self._spread: Array = np.asarray(points.std(axis=0, dtype=np.float64))
        self._base = self._origin.parameters
        self._cached_kernel = b"", self._origin
        self._lengths: tuple[Kernel | None, Array] = None, np.empty(0)
        self._learned = self._origin._is_scale & (learn == "scales")
        # A step of 1 in the vector changes each learned parameter by this much.
        self._unit = np.ones(self._learned.sum())
        self._max_change = _MAX_LOG_SCALE_CHANGE
        if matrix is not None:
            self._widths = np.nan_to_num(self._inner._lengths(matrix.shape[1]), posinf=1.0)
            self._inverse = 1 / np.where(self._spread > 0, self._spread, np.inf)
            if learn == "matrix":
                self._learned[-matrix.size :] = True
                self._max_change = np.inf
                standardised = self._standardised(start.kernel)
                size = (
                    np.sqrt(row_dots(standardised, standardised).sum() / min(standardised.shape))
                    or 1.0
                )
                self._unit = _MATRIX_STEP * size * np.outer(self._inverse, self._widths).ravel()
        #: The number of learned parameters.
        self.count = len(self._unit)
        self.wrt = ("centers", "parameters") if self.count else ("centers",)
        moved = (start.kernel.parameters - self._base)[self._learned]
        tail = np.divide(moved, self._unit, out=np.zeros(self.count), where=self._unit > 0)
        head = self._center_coordinates(start)
        self.shape, self._size = head.shape, head.size
        self.start = np.concatenate([head.ravel(), tail])
        #: The kernel's radial profile, if E's second derivatives in these coordinates are known.
        self.radial = self._origin._radial if move else None

    def _standardised(self, kernel: Kernel) -> Array:
        """A kernel's matrix, from features of unit spread to units of the inner length scales."""
        _, matrix = kernel._unmapped()
        assert matrix is not None
        return np.asarray(self._spread[:, None] * matrix / self._widths)

    def _center_coordinates(self, start: Solution) -> Array:
        return np.asarray(start.centers)

    def units(self, x: Array) -> Array:
        """The centres' part of a vector, with a row for each."""
        return x[: self._size].reshape(self.shape)

    def centers(self, x: Array) -> Array:
        return self.units(x)

    def kernel(self, x: Array) -> Kernel:
        if (key := x[self._size :].tobytes()) != self._cached_kernel[0]:
            parameters = self._base.copy()
            parameters[self._learned] += self._unit * x[self._size :].clip(
                -self._max_change, self._max_change
            )
            self._cached_kernel = key, self._origin.with_parameters(parameters)
        return self._cached_kernel[1]

    def gradient(self, x: Array, solution: Solution) -> Array:
        assert solution.sums is not None
        d_centers = solution.sums.d_centers.ravel()
        d_centers = d_centers if self._move else np.zeros(self._size)
        if not self.count:
            return np.asarray(d_centers)
        free = abs(x[self._size :]) < self._max_change
        tail = solution.sums.d_parameters[self._learned] * self._unit * free
        return np.concatenate([d_centers, tail])

    def scales(self, x: Array) -> Array:
        """For each coordinate of a centre, its length scale."""
        return self.kernel(x)._lengths(self.shape[1])

    def _radius(self, x: Array, scales: Array) -> float:
        return float(np.sqrt(np.sum((self._spread / scales) ** 2)))

    def lengths(self, x: Array) -> Array:
        """The natural step of a centre: its `scales`, or less if the data are narrower."""
        if (kernel := self.kernel(x)) is not self._lengths[0]:
            scales = self.scales(x)
            share = min(1.0, self._radius(x, scales) / _NARROW_RADIUS or 1.0)
            self._lengths = kernel, np.where(scales < np.inf, scales * share, 1.0)
        return self._lengths[1]

    def scaled(self, x: Array, X: Array) -> tuple[Array, Array]:
        """The rows X and the centres, in the coordinates in which the kernel is radial."""
        scales = self.scales(x)
        return (clean(X) - self._mean) / scales, (self.units(x) - self._mean) / scales

    def inputs(self, X: Array) -> Array | None:
        """The values that a learned matrix's coordinates multiply to give the `scaled` rows.

        The result is None if no matrix is learned.
        """
        return None

    def diagonal(self, x: Array, per_unit: Array, per_scale: float) -> Array:
        """The factors that turn a gradient into a step.

        `per_unit` holds each centre's factor for `lengths` of 1, and `per_scale` is the factor of
        every learned parameter.
        """
        centers = np.outer(per_unit, self.lengths(x) ** 2)
        return np.concatenate([centers.ravel(), np.full(self.count, per_scale)])

    def metric(self, x: Array, weights: Array) -> Array:
        """A diagonal guess at the inverse Hessian, up to a factor.

        E has more curvature in the centre of a heavier unit, though less than in proportion to its
        squared weight, since heavy units mostly cancel each other. A parameter moves every unit.
        """
        squares = row_dots(weights, weights)
        typical = float(np.sort(squares)[len(squares) // 2]) or float(squares.max()) or 1.0
        per_scale = _PARAMETER_STEP * min(self.count, self.shape[1]) ** 0.5 / len(squares)
        return self.diagonal(x, (squares / typical + _SQUARED_WEIGHT_FLOOR) ** -0.5, per_scale)

    def perturbed(self, x: Array, size: float, rng: np.random.Generator) -> Array:
        """x with each centre moved at random by about `size` times its `lengths`."""
        moves = rng.standard_normal(self.shape) * self.lengths(x) / np.sqrt(self.shape[1])
        return np.concatenate(
            [x[: self._size] + size * self._move * moves.ravel(), x[self._size :]]
        )

    def off_cusps(self, rng: np.random.Generator) -> Array:
        """The initial centres, nudged if a cusp would hold them to the rows under them."""
        return self.centers(self.perturbed(self.start, _CUSP_NUDGE * self._origin._has_cusp, rng))

    def sizes(self, vector: Array, factors: Array) -> Array:
        """The norms of the units' parts times `factors`, and then the largest parameter's size."""
        units = self.units(vector) * factors
        return np.append(np.sqrt(row_dots(units, units)), abs(vector[self._size :]).max(initial=0))


class MappedCoordinates(Coordinates):
    """Coordinates for a `Transformed` kernel, whose centres are held after its d x r matrix.

    A centre then has r coordinates, in which its unit is round. Many points of the input space map
    to the same coordinates, and the one nearest to the data's mean is taken as the centre.
    """

    def __init__(
        self, start: Solution, points: Array, origin: Kernel, learn: str | None, move: bool
    ) -> None:
        self._cached_preimage: tuple[Kernel | None, Array] = None, np.empty(0)
        super().__init__(start, points, origin, learn, move)
        self.radial = self._inner._radial

    def _mapped(self, kernel: Kernel, X: Array) -> Array:
        return matmul((clean(X) - self._mean) * self._inverse, self._standardised(kernel))

    def _center_coordinates(self, start: Solution) -> Array:
        return self._mapped(start.kernel, start.centers)

    def _preimage(self, x: Array) -> Array:
        """The r x d matrix that takes coordinates to an offset from the mean."""
        if (kernel := self.kernel(x)) is not self._cached_preimage[0]:
            inverse = scipy.linalg.pinv(
                self._standardised(kernel), rtol=_RANK_TOLERANCE, check_finite=False
            )
            self._cached_preimage = kernel, inverse * self._spread
        return self._cached_preimage[1]

    def centers(self, x: Array) -> Array:
        return np.asarray(matmul(self.units(x), self._preimage(x)) + self._mean)

    def gradient(self, x: Array, solution: Solution) -> Array:
        assert solution.sums is not None
        head = matmul(solution.sums.d_centers, self._preimage(x).T)
        if not self.count:
            return head.ravel()
        # The sums differentiate in the matrix with the centres fixed in the input space. Here the
        # mapped centres are fixed instead, so the part that comes from their motion is removed.
        carried = matmul((solution.centers - self._mean).T, head) / self._widths
        tail = (solution.sums.d_parameters[self._learned] - carried.ravel()) * self._unit
        return np.concatenate([head.ravel(), tail])

    def scales(self, x: Array) -> Array:
        return np.ones(self.shape[1])

    def _radius(self, x: Array, scales: Array) -> float:
        return float(np.sqrt(np.sum(self._standardised(self.kernel(x)) ** 2)))

    def scaled(self, x: Array, X: Array) -> tuple[Array, Array]:
        return self._mapped(self.kernel(x), X), self.units(x)

    def inputs(self, X: Array) -> Array | None:
        if not self.count:
            return None
        return clean((X - self._mean) * (self._unit[:: self.shape[1]] / self._widths[0]))
