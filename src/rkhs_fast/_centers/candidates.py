"""Distinct rows of X, from which centres are chosen."""

from typing import NamedTuple

import numpy as np

from .._native.types import Array, Points
from .._problem import Source
from .._runtime.arrays import distinct_rows, stack

#: No sample is enlarged beyond this many rows in search of distinct ones.
_MAX_ROWS = 1 << 21
#: Spare rows to choose among: three for each centre, but enough to show the data's shape and not so
#: many that choosing costs more than fitting.
_SPARE_EACH, _FEWEST_SPARE, _MOST_SPARE = 3, 8192, 16384
#: A sample with too few distinct rows grows by this factor, so that few passes are wasted.
_GROWTH = 8


class Candidates(NamedTuple):
    X: Points
    p: Array  # summed over the repeats of a row
    indices: Array  # in the source

    def take(self, index: Array) -> "Candidates":
        return Candidates(self.X[index], self.p[index], self.indices[index])

    def drawn(self, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` of them, drawn in proportion to p without replacement."""
        return np.argsort(np.log(rng.exponential(size=len(self.p))) - np.log(self.p))[:count]

    def without(self, taken: Points | None) -> "Candidates":
        if taken is None or not taken.shape[0]:
            return self
        _, group = distinct_rows(stack(self.X, taken))
        return self.take(np.flatnonzero(~np.isin(group[: len(self.p)], group[len(self.p) :])))


def draw_candidates(
    source: Source, count: int, taken: Points | None, rng: np.random.Generator
) -> Candidates:
    """A few times `count` rows that are not among `taken`; fewer only if X has no more."""
    size = count + max(_FEWEST_SPARE, min(_SPARE_EACH * count, _MOST_SPARE))
    while True:
        rows, indices = source.sample(size, rng)
        first, group = distinct_rows(rows.X)
        found = Candidates(rows.X[first], np.bincount(group, rows.p), indices[first]).without(taken)
        if len(found.p) >= count or len(indices) < size or size >= _MAX_ROWS:
            return found
        size = min(_GROWTH * size, _MAX_ROWS)
