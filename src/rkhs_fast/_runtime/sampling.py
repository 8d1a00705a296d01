"""Every way in which rows are picked from more rows than a step needs."""

from collections.abc import Callable, Sequence

import numpy as np

from .._native.types import Array

#: Ascending indices of rows, and their priorities.
Ranked = tuple[Array, Array]


def evenly_spaced(m: int, count: int) -> slice:
    """At most `count` of m rows, from all over them. It suits a look that needs no weights."""
    return slice(None, None, max(1, -(-m // count)))


def random_keys(weights: Array, rng: "np.random.Generator") -> Array:
    """The rows of the smallest keys are a weighted sample without replacement.

    This is the method of Efraimidis and Spirakis (2006). The weights must be positive.
    """
    return np.asarray(np.log(rng.exponential(size=len(weights))) - np.log(weights))


def systematic_sample(weights: Array, quantum: Array) -> Array:
    """New weights with about the same sum in each column, and with none between 0 and `quantum`.

    The lighter rows are dropped, except that one in every `quantum` of their weight gets all of it.
    """
    light = weights < quantum
    drawn = np.floor(np.cumsum(weights * light / quantum, axis=0) + 0.5)
    return np.where(light, quantum * np.diff(drawn, axis=0, prepend=0), weights)


def priority_sample(
    m: int, priorities: Callable[[int, int], Ranked] | None, count: int, rng: "np.random.Generator"
) -> tuple[Array, float | None]:
    """Ascending indices of up to `count` of m rows, and the floor to which their p are raised.

    `priorities` takes a count and a seed. Without it the weights are equal, and have no floor.

    Priority sampling (Duffield, Lund and Thorup, 2007)
    keeps the rows with the highest p / uniform, and raises each p to the best
    priority left out. Sums over the sample are then unbiased, and no heavy row is ever missed.
    """
    if priorities is None:
        return np.arange(m) if count >= m else np.sort(rng.choice(m, count, replace=False)), None
    indices, drawn = priorities(count + 1, int(rng.integers(1 << 63)))
    if len(indices) <= count:
        return indices, 0.0
    return np.delete(indices, drawn.argmin()), float(drawn.min())


def highest(count: int, parts: Sequence[Ranked]) -> Ranked:
    """The `count` rows of highest priority, in their order."""
    indices, priorities = (np.concatenate(side) for side in zip(*parts, strict=True))
    if len(indices) <= count:
        return indices, priorities
    top = np.sort(np.argpartition(-priorities, count)[:count])
    return indices[top], priorities[top]
