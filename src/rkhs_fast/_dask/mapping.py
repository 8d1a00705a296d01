"""Applies a function such as `predict` lazily to each chunk of rows of a Dask X."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from dask.array import core
from dask.array.blockwise import blockwise

from .._native.types import Array
from .inputs import as_arrays, for_caller
from .order import order_of
from .worker import Limits, places_counted_from


def map_rows(function: Callable[[Array], Array], X: Any, *, thread_safe: bool) -> Any:
    """A lazy array of `function` of each chunk, with one row for each row of X.

    The function is first called on an empty matrix, so that bad arguments raise straight away.
    """
    points = as_arrays({"X": X})["X"]
    if order_of(points).shuffles:
        raise ValueError(
            "X comes from a shuffle, as in merge, set_index, sort_values or groupby, so its rows "
            "change order each time it is computed, and the results could not be matched to them. "
            "Persist the dataframe first, or make this call inside its map_partitions."
        )
    empty = function(np.empty((0, points.shape[1]), points.dtype))
    heights = points.chunks[0]
    firsts = [None if math.isnan(first) else first for first in accumulate(heights, initial=0)]
    axes = "ikl"[: empty.ndim]
    result: core.Array = blockwise(
        _OnChunk(function, Limits.for_chunks(len(heights), thread_safe), firsts),
        axes,
        points,
        "ij",
        core.from_array(np.arange(len(heights)), chunks=1),
        "i",
        name=f"rkhs_map-{uuid.uuid4().hex}",
        align_arrays=False,
        concatenate=True,
        adjust_chunks={"i": heights},
        new_axes=dict(zip(axes[1:], empty.shape[1:], strict=True)),
        meta=empty,
    )
    return for_caller(result)


@dataclass(frozen=True)
class _OnChunk:
    function: Callable[[Array], Array]
    limits: Limits
    firsts: list[int | None]  # the index of each chunk's first row, where that is known

    def __call__(self, X: Array, position: Array) -> Array:
        index = position.item()
        with self.limits.applied(), places_counted_from(self.firsts[index], index):
            return self.function(X)
