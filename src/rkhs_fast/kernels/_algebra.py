"""Sums, products and multiples of kernels, and the constant kernel."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points, Profile
from .._runtime import arrays
from .._runtime.scalars import as_number
from ._base import Kernel
from ._columns.formula import Step
from ._nested import Nested, bracketed


@dataclass(frozen=True)
class Constant(Kernel):
    """``value`` for every pair of points. As a term of a sum, it is a penalised intercept."""

    value: float = 1.0
    _differentiable = True
    _steepness = 0.0

    def __post_init__(self) -> None:
        self._set("value", as_number(self.value, "value", above=0))

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def _diagonal_bound(self) -> float:
        return self.value

    def _lengths(self, d: int) -> Array:
        return np.full(d, math.inf)

    def _dimension(self, d: int) -> float:
        return 1

    def _points(self, X: Any, name: str) -> Points:
        return arrays.as_points(X, name)

    def _check_part(self, X: Points, name: str) -> None:
        """It reads no entry, so beside a CustomKernel it takes data of any kind."""

    def _diagonal(self, X: Points) -> Array:
        return np.full(X.shape[0], self.value)

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        return [Step("constant", self.value)]


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Nested):
    """``k1 + k2``

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.Linear() + 2 * rf.Gaussian().on([0])
    Linear(length_scale=1.0) + 2.0 * Gaussian(length_scale=1.0).on([0])
    """

    k1: Kernel
    k2: Kernel
    _parts, _operation, _precedence = ("k1", "k2"), "add", 0

    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{parts[0][0]} + {bracketed(parts[1], self._precedence + 1)}"

    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        return math.hypot(*slopes)

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        return np.asarray(np.logaddexp(parts[0], parts[1]))


@dataclass(frozen=True, eq=False, repr=False)
class Product(Nested):
    """``k1 * k2``, entry by entry."""

    k1: Kernel
    k2: Kernel
    _parts, _operation, _precedence = ("k1", "k2"), "multiply", 1

    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        first, second = (bracketed(part, self._precedence + i) for i, part in enumerate(parts))
        return f"{first} * {second}"

    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        # The product rule. Where the heights are finite they are constant, so no cross term stays.
        pairs = zip(slopes, reversed(heights), strict=True)
        return math.hypot(*(slope and slope * math.sqrt(height) for slope, height in pairs))


@dataclass(frozen=True, eq=False, repr=False)
class Amplified(Nested):
    """``amplitude * kernel``, for a positive number."""

    kernel: Kernel
    amplitude: float
    _parts, _operation, _precedence = ("kernel",), "amplify", 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("amplitude", as_number(self.amplitude, "amplitude", above=0))

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("amplitude",)

    @property
    def _factor(self) -> float:
        return self.amplitude

    @property
    def _radial(self) -> Profile | None:
        return None if self.kernel._parts else self.kernel._radial

    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{self.amplitude!r} * {bracketed(parts[0], self._precedence + 1)}"

    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        return math.sqrt(self.amplitude) * slopes[0]

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        return parts[0] + math.log(self.amplitude)
