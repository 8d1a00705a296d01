"""Ways to sample rows, for the steps that do not need all of them."""

from collections.abc import Callable, Sequence

import numpy as np

from .._native.types import Array

#: A pair of arrays: the ascending indices of some rows, and their priorities.
Ranked = tuple[Array, Array]


def evenly_spaced(m: int, count: int) -> slice:
    """At most `count` of m rows, evenly spaced. This suits a check that can ignore the weights."""
    return slice(None, None, max(1, -(-m // count)))


def random_keys(weights: Array, rng: "np.random.Generator") -> Array:
    """A random key for each row. The smallest keys give a weighted sample without replacement.

    This is the method of Efraimidis and Spirakis (2006). The weights must be positive.
    """
    return np.asarray(np.log(rng.exponential(size=len(weights))) - np.log(weights))


def systematic_sample(weights: Array, quantum: Array) -> Array:
    """Thin out the rows that weigh less than `quantum`, by systematic sampling in each column.

    For every `quantum` of the light rows' cumulative weight, one of them gets the weight `quantum`,
    and the others get 0. So each column keeps about the same sum.
    """
    light = weights < quantum
    drawn = np.floor(np.cumsum(weights * light / quantum, axis=0) + 0.5)
    return np.where(light, quantum * np.diff(drawn, axis=0, prepend=0), weights)


def priority_sample(
    m: int, priorities: Callable[[int, int], Ranked] | None, count: int, rng: "np.random.Generator"
) -> tuple[Array, float | None]:
    """Priority sampling (Duffield, Lund and Thorup, 2007) of up to `count` of m rows.

    A row's priority is its weight p divided by a uniform random number. The sample keeps the rows
    of highest priority, and raises each p to a floor, which is the highest priority left out. Sums
    over the sample are then unbiased, and no heavy row is ever missed.

    The result is the ascending indices and the floor. `priorities(count, seed)` gives the `count`
    rows of highest priority. If it is None, the weights are equal and the floor is None.
    """
    if priorities is None:
        return np.arange(m) if count >= m else np.sort(rng.choice(m, count, replace=False)), None
    indices, drawn = priorities(count + 1, int(rng.integers(1 << 63)))
    if len(indices) <= count:
        return indices, 0.0
    return np.delete(indices, drawn.argmin()), float(drawn.min())


def highest(count: int, parts: Sequence[Ranked]) -> Ranked:
    """The `count` rows of highest priority among all the parts, in their original order."""
    indices, priorities = (np.concatenate(side) for side in zip(*parts, strict=True))
    if len(indices) <= count:
        return indices, priorities
    top = np.sort(np.argpartition(-priorities, count)[:count])
    return indices[top], priorities[top]
