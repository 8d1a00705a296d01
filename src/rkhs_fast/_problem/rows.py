"""Training rows, wherever they are held."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from .._columns import Targets
from .._runtime import arrays, threads
from .._types import Array, Points

Arguments = ParamSpec("Arguments")
Sum = TypeVar("Sum")

_BLOCK = 1 << 16


class Source(Protocol):
    """Rows with weights p that sum to 1. An n-unit solver needs nothing else of its data."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and features."""

    def sum(
        self,
        function: Callable[Concatenate["Rows", Arguments], Sum],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Sum:
        """Add up, as `threads.add` does, a module-level function over blocks of the rows."""

    def sample(self, count: int, rng: np.random.Generator) -> "Sample":
        """Up to `count` rows of positive weight, reweighted to stand for all."""

    def in_memory(self, purpose: str) -> "Rows":
        """All the rows, or an error which says that `purpose` needs them."""


class Sample(NamedTuple):
    rows: "Rows"
    indices: Array


@dataclass(frozen=True)
class Rows:
    """Rows in memory or in a memory map, as the caller gave them. p = unit * weight."""

    X: Points
    y: Array
    weight: Array | None
    unit: float

    @classmethod
    def normalised(cls, X: Points, y: Array, weight: Array | None) -> "Rows":
        total = len(y) if weight is None else weight.sum(dtype=np.float64)
        return cls(X, y, weight, 1 / float(total))

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.X.shape[1]

    @property
    def targets(self) -> Targets:
        return Targets(self.y, self.weight, self.unit)

    @property
    def p(self) -> Array:
        if self.weight is None:
            return np.full(len(self.y), self.unit)
        return np.multiply(self.weight, self.unit, dtype=np.float64)

    def __getitem__(self, index: Any) -> "Rows":
        """Some of the rows, with y in float64 and p unchanged."""
        weight = None if self.weight is None else self.weight[index]
        return Rows(self.X[index], arrays.clean(self.y[index]), weight, self.unit)

    def blocks(self, size: int = _BLOCK) -> list[slice]:
        return threads.slices(len(self.y), size) or [slice(0, 0)]

    def sum(
        self,
        function: Callable[Concatenate["Rows", Arguments], Sum],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Sum:
        return function(self, *args, **kwargs)

    def sample(self, count: int, rng: np.random.Generator) -> Sample:
        m = len(self.y)
        if self.weight is None:
            indices = np.arange(m) if count >= m else np.sort(rng.choice(m, count, replace=False))
            return Sample(Rows.normalised(self.X[indices], self[indices].y, None), indices)
        indices, priorities = self.priorities(count + 1, rng)
        return by_priority(self[indices], indices, priorities, count)

    def priorities(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """The `count` rows with the highest positive p / uniform, and those values."""
        indices, priorities = np.empty(0, np.intp), np.empty(0)
        for block in self.blocks():
            p = self[block].p
            drawn = p / (1 - rng.random(len(p)))
            indices = np.concatenate([indices, block.start + np.flatnonzero(p)])
            priorities = np.concatenate([priorities, drawn[p > 0]])
            if len(indices) > count:
                top = np.sort(np.argpartition(-priorities, count)[:count])
                indices, priorities = indices[top], priorities[top]
        return indices, priorities

    def in_memory(self, purpose: str) -> "Rows":
        return self

    def positive(self) -> Sample:
        """The rows that count."""
        if self.weight is None or self.weight.all():
            return Sample(self[:], np.arange(len(self.y)))
        indices = np.flatnonzero(self.weight)
        return Sample(self[indices], indices)


def by_priority(rows: Rows, indices: Array, priorities: Array, count: int) -> Sample:
    """Priority sampling: keep the top `count`, and raise each p to the best priority left out.

    Sums over the sample are then unbiased, and no heavy row is ever missed.
    """
    order = np.argsort(-priorities, kind="stable")
    threshold = priorities[order[count]] if len(order) > count else 0.0
    kept = np.sort(order[:count])
    rows = rows[kept]
    return Sample(Rows.normalised(rows.X, rows.y, np.maximum(rows.p, threshold)), indices[kept])


def as_sample_weight(sample_weight: Any, m: int, first: int = 0) -> Array:
    """Non-negative weights for the m rows from `first` on."""
    weight = arrays.as_real(sample_weight, "sample_weight")
    if weight.shape != (m,):
        raise ValueError(f"sample_weight must have shape ({m},), got {weight.shape}")
    if m and weight.min() < 0:
        at = int(np.argmax(weight < 0))
        raise ValueError(
            f"sample_weight must not be negative, but sample_weight[{first + at}] is {weight[at]}"
        )
    return weight


def as_rows(X: Points, y: Any, sample_weight: Any) -> tuple[Rows, tuple[int, ...]]:
    """The rows of a validated X, and y's shape beyond its first axis."""
    m = X.shape[0]
    if m == 0:
        raise ValueError("X has no rows")
    y = arrays.as_columns(y, "y", m, "X")
    weight = None if sample_weight is None else as_sample_weight(sample_weight, m)
    if weight is not None:
        if (largest := float(weight.max())) == 0:
            raise ValueError("sample_weight is zero for every row; some weight must be positive")
        if abs(math.log10(largest)) > 100:  # the sum or its inverse could overflow
            weight = weight / largest
    return Rows.normalised(X, arrays.as_matrix(y), weight), y.shape[1:]
