"""Which rows a sample holds, whether they are in one array or in many chunks.

Priority sampling keeps the rows with the highest p / uniform, and raises each p to the best
priority left out. Sums over the sample are then unbiased, and no heavy row is ever missed.
"""

from collections.abc import Callable, Sequence

import numpy as np

from .._native.types import Array

#: Ascending indices of rows, and their priorities.
Ranked = tuple[Array, Array]


def draw(
    m: int, priorities: Callable[[int, int], Ranked] | None, count: int, rng: np.random.Generator
) -> tuple[Array, float | None]:
    """Ascending indices of up to `count` of m rows, and the floor to which their p are raised.

    `priorities` takes a count and a seed. Without it the weights are equal, and have no floor.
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
