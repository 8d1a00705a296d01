"""Converts the caller's collections to Dask arrays whose chunks hold the same, whole rows.

The "height" of a chunk is its number of rows.

With Dask's `array.query-planning`, `dask.array.Array` is another class, which holds an expression
and lacks much that a pass needs. This package works only on `dask.array.core.Array`, which holds a
graph, so it converts arrays on the way in and on the way out.
"""

import math
import uuid
from itertools import accumulate, pairwise
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.array import core
from dask.base import collections_to_expr, compute
from dask.core import flatten
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from .._native.types import Array
from .._runtime import arrays
from .order import order_of


def as_arrays(columns: dict[str, Any]) -> dict[str, Any]:
    """Convert X, and y and sample_weight if present, to arrays with whole rows in each chunk.

    The chunks' heights may still be unknown. An argument that is in memory stays a NumPy array.
    """
    # The test is on the type, because a delayed value pretends to have every attribute.
    frames = {name: a for name, a in columns.items() if hasattr(type(a), "to_dask_array")}
    found = {
        name: _in_whole_rows(a, name) if arrays.is_lazy(a) else arrays.as_array(a, name)
        for name, a in (columns | _from_frames(frames)).items()
    }
    if found["X"].ndim != 2:
        raise ValueError(
            f"X must be 2-D with one point per row, got shape {found['X'].shape}. Use X[:, None] "
            "for a single feature, or X.to_frame() if X is a series."
        )
    return found


def with_known_heights(columns: dict[str, Any]) -> dict[str, Any]:
    """Count the rows of all the chunks whose height is unknown, in one pass."""
    unknown = {name: a for name, a in columns.items() if a.ndim and math.isnan(a.shape[0])}
    counts = [
        a.map_blocks(_row_count, chunks=(1,) * a.ndim, meta=np.empty((0,) * a.ndim, np.intp))
        for a in unknown.values()
    ]
    known = dict(columns)
    for (name, a), heights in zip(unknown.items(), compute(*counts), strict=True):
        chunks = (tuple(heights.ravel().tolist()), *a.chunks[1:])
        known[name] = core.Array(a.dask, a.name, chunks, meta=a._meta)
    return known


def cut_like(value: core.Array | Array, X: core.Array) -> core.Array:
    """The vector or matrix as a Dask array whose chunks have the same heights as X's."""
    chunks = (X.chunks[0], *((size,) for size in value.shape[1:]))
    if isinstance(value, core.Array):
        cut: core.Array = value.rechunk(chunks, method="tasks")
        return cut
    # dask.array.from_array would copy it.
    name, column = f"rows-{uuid.uuid4().hex}", (0,) * (value.ndim - 1)
    spans = pairwise(accumulate(X.chunks[0], initial=0))
    graph = {(name, i, *column): value[start:stop] for i, (start, stop) in enumerate(spans)}
    return core.Array(graph, name, chunks, meta=value)


def for_caller(array: core.Array) -> Any:
    """Convert a result to the array class that the caller's Dask uses, since the two do not mix.

    An array with chunks of unknown height stays a graph, as Dask could not compute an expression.
    """
    if da.Array is core.Array or math.isnan(array.shape[0]):
        return array
    from dask.array._array_expr._io import FromGraph

    operands = dict(array.dask), array._meta, array.chunks, list(flatten(array.__dask_keys__()))
    # Without a token, Dask would pickle the graph to make one.
    expression: Any = FromGraph(*operands, "rkhs_rows", _determ_token=array.name)
    return cast(Any, da.Array)(expression)


def _from_frames(frames: dict[str, Any]) -> dict[str, core.Array]:
    """Convert Dask frames to arrays.

    If any frame is shuffled, all get one query plan, so that they share the shuffle. Otherwise each
    gets its own, since reading all their columns at once takes more memory.
    """
    apart = {name: _planned({name: frame})[name] for name, frame in frames.items()}
    return _planned(frames) if any(order_of(a).shuffles for a in apart.values()) else apart


def _planned(frames: dict[str, Any]) -> dict[str, core.Array]:
    """Arrays with one chunk for each partition, so that X, y and predictions line up with a frame.

    `to_dask_array` would not do: it merges the partitions of a Parquet table, and the fewer columns
    it reads, the more it merges.
    """
    plan = collections_to_expr(list(frames.values())).simplify().lower_completely()
    whole, found = plan.__dask_graph__(), {}
    for (name, frame), parts in zip(frames.items(), plan.__dask_keys__(), strict=True):
        label, meta = f"rows-{uuid.uuid4().hex}", np.asarray(frame._meta)
        graph, _ = cull(whole, parts)
        for index, part in enumerate(parts):
            key = (label, index, 0)[: meta.ndim + 1]
            graph[key] = Task(key, np.asarray, TaskRef(part))
        chunks = ((math.nan,) * len(parts), *((size,) for size in meta.shape[1:]))
        found[name] = core.Array(graph, label, chunks, meta=meta)
    return found


def _in_whole_rows(array: Any, name: str) -> core.Array:
    if isinstance(array, da.Array) and da.Array is not core.Array:
        array = _as_graph(array, name)
    if not isinstance(array, core.Array):
        raise TypeError(
            f"{name} must be a Dask array or dataframe, got {type(array).__name__}. Use "
            "dask.array.from_delayed for a delayed value, or the data attribute of an xarray."
        )
    if any(map(math.isnan, array.shape[1:])):
        raise ValueError(
            f"{name} has an unknown number of columns; call {name}.compute_chunk_sizes() first"
        )
    in_columns = array.ndim == 2 and array.numblocks[1] > 1
    whole: core.Array = array.rechunk({1: -1}, method="tasks") if in_columns else array
    return whole


def _as_graph(array: Any, name: str) -> core.Array:
    if not hasattr(array, "chunks"):
        raise TypeError(
            f"{name} is an array made from a dataframe, which has no chunks under Dask's "
            "array.query-planning. Pass the dataframe itself, without .values."
        )
    array = array.optimize()
    return core.Array(array.dask, array.name, array.chunks, meta=array._meta)


def _row_count(chunk: Array) -> Array:
    return np.full((1,) * chunk.ndim, chunk.shape[0])
