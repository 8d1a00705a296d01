"""The training rows, their weighted moments, and samples of them.

`Source` is the interface that solvers see. `Rows` implements it for data in memory or in a memory
map, and `DaskRows` in dask_rows.py implements it for Dask arrays.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .._native.types import Array, Points
from .._runtime import arrays, threads
from .._runtime.sampling import Ranked, highest, priority_sample
from ..kernels._columns import Targets

Arguments = ParamSpec("Arguments")
Sum = TypeVar("Sum")

#: This many rows are converted to float64 at a time, so that a memory map is never copied whole.
_BLOCK_ROWS = 1 << 16
#: Weights within this many powers of ten of 1 are safe to sum and to divide by.
_SAFE_DECADES = 100


@dataclass(frozen=True)
class Scatter:
    """The total weight, mean, sum of squared deviations and range of y over some rows.

    Adding two merges them without cancellation, by the update of Chan, Golub and LeVeque (1979).
    """

    mass: float
    mean: Array
    squares: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, p: Array, y: Array) -> "Scatter":
        mass = float(p.sum())
        counted = y if p.all() else y[p > 0]
        ends = counted.min(axis=0, initial=np.inf), counted.max(axis=0, initial=-np.inf)
        p = p / (mass or 1.0)
        approximate_mean = np.einsum("i,ij", p, y)
        y = y - approximate_mean
        shift, squares = np.einsum("i,ij", p, y), np.einsum("i,ij,ij->j", p, y, y)
        with np.errstate(over="ignore", invalid="ignore"):  # a robust fit clips such a y first
            return cls(
                mass, approximate_mean + shift, mass * np.maximum(squares - shift**2, 0), *ends
            )

    def __add__(self, other: "Scatter") -> "Scatter":
        light, heavy = sorted([self, other], key=lambda part: part.mass)
        if not light.mass:
            return heavy
        mass, gap = light.mass + heavy.mass, light.mean - heavy.mean
        share = light.mass / mass
        squares = light.squares + heavy.squares + heavy.mass * share * gap**2
        ends = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Scatter(mass, heavy.mean + share * gap, squares, *ends)

    def reweighted(self, factor: float) -> "Scatter":
        return Scatter(factor * self.mass, self.mean, factor * self.squares, self.low, self.high)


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
        """The sum of `function(rows, *args, **kwargs)` over blocks of the rows.

        The function must be defined at module level. Its results are added as by `threads.add`.
        """

    def sample(self, count: int, rng: np.random.Generator) -> "RowSample":
        """Up to `count` rows of positive weight, reweighted to stand for all."""

    def scatter(self) -> Scatter:
        """The `Scatter` of y, weighted by p."""

    def clipped(self, low: Array, high: Array) -> "Source":
        """The same rows, with each column of y clipped."""

    def picked(self, outputs: Array) -> "Source":
        """The same rows, with only these columns of y."""

    def less(self, function: Callable[[Points], Array]) -> "Source":
        """The same rows, with a function of X subtracted from y."""

    def in_memory(self, purpose: str) -> "Rows":
        """All the rows, or an error which says that `purpose` needs them."""


class Moments(NamedTuple):
    """The weighted mean and variance, and the range, of each column of y."""

    mean: Array
    variance: Array
    low: Array
    high: Array

    def within(self, distance: float) -> bool:
        """Whether one constant for each output is within this distance of every y."""
        return bool((self.high - self.low <= 2 * distance).all())


def moments(source: Source) -> Moments:
    scatter = source.scatter()
    return Moments(scatter.mean, scatter.squares, scatter.low, scatter.high)


class RowSample(NamedTuple):
    rows: "Rows"
    indices: Array


@dataclass(frozen=True)
class Rows:
    """Rows in memory or in a memory map, as the caller gave them.

    The weights are p = unit * weight, where None stands for a `weight` of 1 in every row.
    """

    X: Points
    y: Array
    weight: Array | None
    unit: float
    #: Where these rows begin among the caller's, if they are one chunk of them.
    first: int = 0

    @classmethod
    def normalised(cls, X: Points, y: Array, weight: Array | None) -> "Rows":
        total = len(y) if weight is None else weight.sum(dtype=np.float64)
        return cls(X, y, weight, 1 / float(total))

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.X.shape[1]

    @property
    def mapped(self) -> bool:
        """Whether X is in a memory map, so that nothing should be stored for each row."""
        return is_mapped(self.X)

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

    def blocks(self, size: int = _BLOCK_ROWS) -> list[slice]:
        return threads.slices(len(self.y), size) or [slice(0, 0)]

    def sum(
        self,
        function: Callable[Concatenate["Rows", Arguments], Sum],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Sum:
        return function(self, *args, **kwargs)

    def sample(self, count: int, rng: np.random.Generator) -> RowSample:
        priorities = None if self.weight is None else self.priorities
        indices, floor = priority_sample(len(self.y), priorities, count, rng)
        return RowSample(self[indices].standing_for_all(floor), indices)

    def batches(self, count: int, rng: np.random.Generator) -> Iterator["Rows"]:
        """One sample after another. With equal weights, each pass over the rows repeats none."""
        while True:
            if count >= len(self.y):
                yield self
            elif self.weight is not None:
                yield self.sample(count, rng).rows
            else:
                order = rng.permutation(len(self.y))
                for start in range(0, len(order) - count + 1, count):
                    chosen = order[start : start + count]
                    yield Rows(self.X.take(chosen, 0), self.y.take(chosen, 0), None, 1 / count)

    def standing_for_all(self, floor: float | None) -> "Rows":
        """Reweight a sample to stand for all the rows, given the floor from `priority_sample`."""
        return Rows.normalised(self.X, self.y, None if floor is None else np.maximum(self.p, floor))

    def priorities(self, count: int, seed: int, skip: int = 0) -> Ranked:
        """The indices and priorities p / uniform of the `count` rows of highest priority.

        Each row of positive weight takes the next random number from the seed's stream, after the
        first `skip` numbers. So the draw does not depend on how the rows are cut into chunks.
        """
        rng = np.random.Generator(np.random.PCG64(seed).advance(skip))
        best = np.empty(0, np.intp), np.empty(0)
        for block in self.blocks():
            p = self[block].p
            positive = np.flatnonzero(p)
            drawn = p[positive] / (1 - rng.random(len(positive)))
            best = highest(count, [best, (self.first + block.start + positive, drawn)])
        return best

    def scatter(self) -> Scatter:
        def term(block: slice) -> Scatter:
            part = self[block]
            return Scatter.of(part.p, part.y)

        return threads.add_up(term, self.blocks())

    def clipped(self, low: Array, high: Array) -> "Rows":
        return replace(self, y=np.clip(self.y, low, high))

    def picked(self, outputs: Array) -> "Rows":
        return replace(self, y=self.y.take(outputs, axis=1))

    def less(self, function: Callable[[Points], Array]) -> "Rows":
        return replace(self, y=self.y - function(self.X))

    def in_memory(self, purpose: str) -> "Rows":
        return self

    def positive(self) -> RowSample:
        """The rows of positive weight."""
        if self.weight is None or self.weight.all():
            return RowSample(self[:], np.arange(len(self.y)))
        indices = np.flatnonzero(self.weight)
        return RowSample(self[indices], indices)


def fixed_sample(source: Source, count: int) -> Rows:
    """A sample that is the same in every call, and does not use the caller's generator."""
    return source.sample(count, np.random.default_rng(0)).rows


def is_mapped(array: Any) -> bool:
    """Whether this is a memory map, or any view of one."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def owned(array: Array, dtype: DTypeLike | None = None) -> Array:
    """A read-only copy, which the caller cannot change. A memory map is never copied."""
    return array if is_mapped(array) else arrays.frozen(array, dtype)


def not_in_memory(purpose: str) -> TypeError:
    return TypeError(
        f"{purpose} needs all the rows in memory, but X is a Dask collection. Pass X.compute() "
        "and y.compute() if they fit. Otherwise use what reads a chunk at a time: fit_units with "
        'n_units, reg_path with centers, certify with effort="none", or UnitObjective on all of '
        "X or on a slice of it."
    )


def as_sample_weight(sample_weight: Any, m: int) -> Array:
    weight = arrays.as_real(sample_weight, "sample_weight")
    if weight.shape != (m,):
        raise ValueError(f"sample_weight must have shape ({m},), got {weight.shape}")
    if m and weight.min() < 0:
        at = int(np.argmax(weight < 0))
        raise ValueError(
            f"sample_weight must not be negative, but sample_weight[{at}] is {weight[at]}"
        )
    return weight


def weight_divisor(largest: float) -> float:
    """What to divide the weights by: 1, or the largest if their sum or its inverse may overflow."""
    if largest == 0:
        raise ValueError("sample_weight is zero for every row; some weight must be positive")
    return largest if abs(math.log10(largest)) > _SAFE_DECADES else 1.0
