"""What all kernels made of other kernels share: each answer is a fold over the parts."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, threads
from ._base import DIAGONAL_ROWS, Kernel, as_kernel
from ._columns.formula import Step, combine
from ._tree import fold, walk


class Nested(Kernel):
    """A subclass is a dataclass without `eq` and `repr`, whose generated forms would recurse."""

    _operation: ClassVar[str]

    def __post_init__(self) -> None:
        for name in self._parts:
            as_kernel(getattr(self, name), name)

    @property
    def _factor(self) -> float:
        """The amplitude that the operation takes."""
        return 1.0

    @abstractmethod
    def _written(self, parts: list[tuple[str, int]], brief: bool) -> str:
        """The formula, from each part's formula and precedence."""

    @abstractmethod
    def _joint_steepness(self, slopes: list[float], heights: list[float]) -> float:
        """`_steepness`, from that of each part and its height."""

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        """`_lengths`, from those of each part."""
        return np.asarray(np.min(parts, axis=0))

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        """`_log_transform`, from that of each part."""
        raise self._no_transform()

    def _width(self, d: int) -> int:
        """The features that its parts see."""
        return d

    def _checked(self, X: Points, name: str) -> Points:
        """Refuse an X that it cannot map, and return one like that which its parts see."""
        return X

    def _leaves(self) -> Iterator[Kernel]:
        return (kernel for kernel, _ in walk(self) if not kernel._parts)

    def _fold(self, leaf: Callable[[Any], Any], whole: Callable[[Any, list[Any]], Any]) -> Any:
        return fold(walk(self), lambda k, _, parts: whole(k, parts) if parts else leaf(k))

    def _widths(self, d: int) -> list[tuple[Any, int]]:
        return walk(self, d, lambda whole, _, width: whole._width(width))

    @property
    def _thread_safe(self) -> bool:
        return all(leaf._thread_safe for leaf in self._leaves())

    @property
    def _trusted(self) -> bool:
        return all(leaf._trusted for leaf in self._leaves())

    @property
    def _differentiable(self) -> bool:
        return all(leaf._differentiable for leaf in self._leaves())

    @property
    def _has_cusp(self) -> bool:
        return any(leaf._has_cusp for leaf in self._leaves())

    def _combined(self, parts: list[Any]) -> Any:
        return combine(self._operation, self._factor, parts)

    @property
    def _diagonal_bound(self) -> float:
        return float(self._fold(lambda leaf: leaf._diagonal_bound, Nested._combined))

    @property
    def _steepness(self) -> float:
        def whole(kernel: Nested, parts: list[tuple[float, float]]) -> tuple[float, float]:
            slopes, heights = map(list, zip(*parts, strict=True))
            return kernel._joint_steepness(slopes, heights), kernel._combined(heights)

        return float(self._fold(lambda leaf: (leaf._steepness, leaf._diagonal_bound), whole)[0])

    def _lengths(self, d: int) -> Array:
        def visit(kernel: Any, d: int, parts: list[Array]) -> Array:
            return np.asarray(kernel._joint_lengths(d, parts) if parts else kernel._lengths(d))

        return fold(self._widths(d), visit)

    def _dimension(self, d: int) -> float:
        def visit(kernel: Any, d: int, parts: list[float]) -> Any:
            size = combine(kernel._operation, 1, parts) if parts else kernel._dimension(d)
            return size if size < 2**63 else math.inf  # a larger integer may not fit a float

        return fold(self._widths(d), visit)

    def _log_transform(self, frequencies: Array) -> Array:
        return np.asarray(
            self._fold(
                lambda leaf: leaf._log_transform(frequencies),
                lambda kernel, parts: kernel._joint_log_transform(parts),
            )
        )

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name, numeric=self._trusted)
        # Numbers are checked by now. Of other data, each part must look at the columns it sees.
        start = np.empty((0, X.shape[1])) if X.dtype.kind in "fiub" else X

        def enter(whole: Nested, _: str, seen: tuple[Points, str]) -> tuple[Points, str]:
            inner = whole._checked(*seen)
            return seen if inner is seen[0] else (inner, f"the mapped {name}")

        for kernel, seen in walk(self, (start, name), enter):
            if not kernel._parts:
                kernel._check_part(*seen)
        return X

    def _diagonal(self, X: Points) -> Array:
        def enter(whole: Nested, _: str, points: Points) -> Points:
            function = whole._map(points)
            return points if function is None else function(points)

        def visit(kernel: Any, points: Points, parts: list[Array]) -> Any:
            return kernel._combined(parts) if parts else kernel._diagonal(points)

        diagonal = np.empty(X.shape[0])
        with np.errstate(over="ignore"):
            for rows in threads.slices(X.shape[0], DIAGONAL_ROWS):
                diagonal[rows] = fold(walk(self, X[rows], enter), visit)
        if not np.isfinite(diagonal).all():
            raise ValueError(f"{self} overflows on these points; use smaller amplitudes")
        return diagonal

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        return [Step(self._operation, self._factor, view)]

    def _flat(self) -> list[Any]:
        """Each kernel after its parts: a leaf as it is, another as its class and own fields."""
        return [(type(k), k._own_fields()) if k._parts else k for k, _ in walk(self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel._rebuilt, (self._flat(),)

    def _key(self) -> tuple[Any, ...]:
        return tuple(
            (type(k), *map(_comparable, k._own_fields().values())) if k._parts else k
            for k, _ in walk(self)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Nested) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def _formula(self, brief: bool) -> str:
        text, _ = self._fold(
            lambda leaf: (repr(leaf), leaf._precedence),
            lambda kernel, parts: (kernel._written(parts, brief), kernel._precedence),
        )
        return str(text)

    def __repr__(self) -> str:
        return self._formula(brief=False)

    def __str__(self) -> str:
        return self._formula(brief=True)


def _comparable(value: Any) -> Any:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def bracketed(part: tuple[str, int], precedence: int) -> str:
    """A part's formula, as an operand that must bind at least this tightly."""
    return part[0] if part[1] >= precedence else f"({part[0]})"
