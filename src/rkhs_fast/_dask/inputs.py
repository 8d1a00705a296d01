"""From a caller's collections to Dask arrays whose chunks hold the same, whole rows."""

import math
import uuid
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.base import compute
from dask.task_spec import Task, TaskRef

from .._runtime import arrays
from .._types import Array

#: The steps of a dataframe's plan whose rows come out in whatever order they arrive.
_UNORDERED = {"DiskShuffle", "P2PShuffle", "HashJoinP2P"}


def as_dask_points(X: Any) -> da.Array:
    """A matrix with one column of chunks, whose heights may be unknown."""
    points = _as_dask(X, "X")
    if points.ndim != 2:
        raise ValueError(
            f"X must be 2-D with one point per row, got shape {points.shape}. Use X[:, None] for "
            "a single feature, or X.to_frame() if X is a series."
        )
    return points


def as_dask_columns(value: Any, name: str) -> da.Array | Array:
    """y or sample_weight, which stays in memory if that is where it is."""
    if not arrays.is_lazy(value):
        return arrays.as_array(value, name)
    return _as_dask(value, name)


def _from_frame(frame: Any, name: str) -> da.Array:
    """One chunk for each partition, so that X, y and predictions all line up with the frame.

    to_dask_array joins the partitions of a Parquet table, the more so the fewer columns it reads.
    """
    if any(type(step).__name__ in _UNORDERED for step in frame.optimize(fuse=False).expr.walk()):
        raise ValueError(
            f"{name} comes from a shuffle or a merge, whose rows change order each time it is "
            "computed. Persist the dataframe, or write it to Parquet and read it back, first."
        )
    parts, meta = frame.simplify().to_delayed(optimize_graph=False), np.asarray(frame._meta)
    label, graph = f"rows-{uuid.uuid4().hex}", dict(parts[0].dask)
    for index, part in enumerate(parts):
        key = (label, index, 0)[: meta.ndim + 1]
        graph[key] = Task(key, np.asarray, TaskRef(part.key))
    chunks = ((math.nan,) * len(parts), *((size,) for size in meta.shape[1:]))
    return da.Array(graph, label, chunks, meta=meta)


def _as_dask(value: Any, name: str) -> da.Array:
    # Ask the type, because a delayed value has every attribute.
    array = _from_frame(value, name) if hasattr(type(value), "to_dask_array") else value
    if not isinstance(array, da.Array):
        raise TypeError(
            f"{name} must be a Dask array or dataframe, got {type(value).__name__}. Use "
            "dask.array.from_delayed for a delayed value, or the data attribute of an xarray."
        )
    if any(map(math.isnan, array.shape[1:])):
        raise ValueError(
            f"{name} has an unknown number of columns; call {name}.compute_chunk_sizes() first"
        )
    if array.ndim == 2 and array.numblocks[1] > 1:
        array = array.rechunk({1: -1}, method="tasks")
    return array


def with_known_heights(columns: dict[str, Any]) -> dict[str, Any]:
    """Count the rows of all the chunks whose height is unknown, in one pass."""
    unknown = {name: a for name, a in columns.items() if a.ndim and math.isnan(a.shape[0])}
    counts = [
        a.map_blocks(_height, chunks=(1,) * a.ndim, meta=np.empty((0,) * a.ndim, np.intp))
        for a in unknown.values()
    ]
    known = dict(columns)
    for (name, a), heights in zip(unknown.items(), compute(*counts), strict=True):
        chunks = (tuple(heights.ravel().tolist()), *a.chunks[1:])
        known[name] = da.Array(a.dask, a.name, chunks, meta=a._meta)
    return known


def _height(chunk: Array) -> Array:
    return np.full((1,) * chunk.ndim, chunk.shape[0])


def cut_like(value: da.Array | Array, X: da.Array) -> da.Array:
    """A vector or matrix, in chunks of the same heights as X's."""
    chunks = (X.chunks[0], *((size,) for size in value.shape[1:]))
    if isinstance(value, da.Array):
        cut: da.Array = value.rechunk(chunks, method="tasks")
        return cut
    # dask.array.from_array would copy it.
    name, column = f"rows-{uuid.uuid4().hex}", (0,) * (value.ndim - 1)
    spans = pairwise(accumulate(X.chunks[0], initial=0))
    graph = {(name, i, *column): value[start:stop] for i, (start, stop) in enumerate(spans)}
    return da.Array(graph, name, chunks, meta=value)
