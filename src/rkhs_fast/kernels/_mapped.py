"""Kernels of some of the features, or of linear combinations of them."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays
from .._runtime.deferred import linalg
from ._base import Kernel
from ._columns.maps import Map, Projection, Selection, origin_of
from ._fields import as_features
from ._nested import Nested, bracketed

#: In a message, a matrix with more entries than this is shown by its shape.
_SHOWN = 16


@dataclass(frozen=True, eq=False, repr=False)
class Restricted(Nested):
    """``kernel.on(features)``: the kernel of those columns alone, in that order."""

    kernel: Kernel
    features: Any
    _parts, _operation = ("kernel",), "map"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("features", as_features(self.features))

    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{bracketed(parts[0], self._precedence)}.on({list(self.features)})"

    def _width(self, d: int) -> int:
        return len(self.features)

    def _checked(self, X: Points, name: str) -> Points:
        if (last := max(self.features)) >= X.shape[1]:
            raise ValueError(
                f"features holds the column {last}, but {name} has {X.shape[1]} features"
            )
        return arrays.taken(X, self.features)

    def _map(self, Z: Points) -> Map:
        return Selection(self.features)

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        lengths = np.full(d, math.inf)
        np.minimum.at(lengths, list(self.features), parts[0])
        return lengths

    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        return math.sqrt(max(Counter(self.features).values())) * slopes[0]


@dataclass(frozen=True, eq=False, repr=False)
class Transformed(Nested):
    """``kernel(x @ matrix, z @ matrix)``, for a matrix with one row per feature.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> kernel = rf.Transformed(rf.Gaussian(), [[1.0], [-1.0]])
    >>> kernel([[0.0, 0.0]], [[5.0, 5.0], [1.0, 0.0]]).round(4)
    array([[1.    , 0.6065]])
    """

    kernel: Kernel
    matrix: Any
    _parts, _operation = ("kernel",), "map"

    def __post_init__(self) -> None:
        super().__post_init__()
        matrix = arrays.as_real(self.matrix, "matrix")
        if matrix.ndim != 2 or matrix.size == 0:
            raise ValueError(
                f"matrix must have one row per feature and some columns, got shape {matrix.shape}"
            )
        # Adding 0 makes a copy without -0.0, so that equal matrices have equal bytes.
        self._set("matrix", arrays.clean(matrix) + 0.0)
        self.matrix.flags.writeable = False

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("matrix",)

    def _encoded(self, name: str) -> Array:
        return np.asarray(self.matrix.ravel())

    def _decoded(self, name: str, entries: Array) -> Array:
        return entries.reshape(self.matrix.shape)

    def _unmapped(self) -> tuple[Kernel, Array]:
        return self.kernel, self.matrix

    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        (d, r), short = self.matrix.shape, brief and self.matrix.size > _SHOWN
        return f"Transformed({parts[0][0]}, {f'<{d} x {r}>' if short else self.matrix.tolist()})"

    def _width(self, d: int) -> int:
        return int(self.matrix.shape[1])

    def _checked(self, X: Points, name: str) -> Points:
        if X.shape[1] != len(self.matrix):
            raise ValueError(
                f"matrix has {len(self.matrix)} rows, but {name} has {X.shape[1]} features; it "
                "needs one row per feature"
            )
        arrays.as_real(X, name)
        return np.empty((0, self.matrix.shape[1]))

    def _map(self, Z: Points) -> Map:
        stationary = math.isfinite(self.kernel._diagonal_bound)
        return Projection(self.matrix, origin_of(Z) if stationary else None)

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(1 / np.hypot.reduce(self.matrix / parts[0], axis=1, initial=0))

    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        stretch = float(linalg.svdvals(self.matrix)[0])
        return stretch and stretch * slopes[0]
