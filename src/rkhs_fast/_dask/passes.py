"""Runs a map-reduce pass over chunks of rows, with one task for each chunk.

A tree of further tasks merges the results in a fixed order.

Each chunk is computed inside the task that uses it, so that its rows never move between workers or
wait in memory. Dask's own fusion does not achieve that: it fuses chains of tasks, but not the
diamond in which y is computed from X, nor two chains that meet. So `detach` fuses them here.
"""

import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import dask
import numpy as np
from dask.array import core
from dask.array.blockwise import blockwise
from dask.base import get_scheduler
from dask.core import get_dependencies, reverse_dict
from dask.delayed import Delayed
from dask.task_spec import Alias, DataNode, Task, TaskRef

from .._native.types import Array
from .._runtime import config
from .order import order_of
from .worker import Limits

Result = TypeVar("Result")

Graph = dict[Any, Any]

#: One task merges this many results, so each level of the tree holds up to this many at a time.
FAN_IN = 4
#: Up to this many bytes, a pass's arguments are sent to a cluster with every task. Larger ones are
#: sent once to each worker, but tasks then tend to wait for the first worker that has them.
MAX_INLINE_BYTES = 1 << 20
#: A graph whose pickle is at least this share of its array's bytes is taken to hold the data.
_MIN_EMBEDDED_SHARE = 0.25
#: A chunk that takes more steps than this gathers many others, which are better made in parallel.
_MAX_FUSED_STEPS = 64


class Chunks:
    """Dask arrays that are split into chunks at the same rows. The first array is X.

    Samples are taken by index, so the rows must keep their order from pass to pass. A shuffle would
    not keep it, so shuffled rows are computed once and stored, on the cluster or on disk.
    """

    def __init__(self, columns: Sequence[core.Array], *, thread_safe: bool) -> None:
        self._thread_safe = thread_safe
        self.heights: tuple[int, ...] = columns[0].chunks[0]
        shuffled = bool(order_of(columns[0]).shuffles)
        on_cluster = _has_client()
        # Data that is embedded in the graph is persisted, or every pass would send it again.
        if not on_cluster:
            bundles = _bundled(columns)
        elif shuffled or _holds_its_data(columns[0]):
            bundles = _bundled(columns).persist()
        else:
            others = [a.persist() if _holds_its_data(a) else a for a in columns[1:]]
            bundles = _bundled([columns[0], *others])
        self._bundles = bundles  # a cluster keeps persisted chunks for as long as this lives
        delayed = bundles.to_delayed().ravel()
        self._graph = dict(delayed[0].dask)
        self._makers = detach(self._graph, [chunk.key for chunk in delayed])
        if shuffled and not on_cluster:
            self._keep_on_disk()

    def _keep_on_disk(self) -> None:
        parent = dask.config.get("temporary_directory", None)
        folder = tempfile.mkdtemp(prefix="rkhs_fast-", dir=parent)
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        paths = {i: Path(folder, str(i)) for i in range(len(self.heights))}
        try:
            self.reduce(_write, all, paths)
        except BaseException:
            remove()
            raise
        self._graph, self._makers = {}, [Task(None, _read, path) for path in paths.values()]

    def reduce(
        self,
        function: Callable[[tuple[Array, ...], Any], Result],
        merge: Callable[[Sequence[Result]], Result],
        details: Mapping[int, Any],
    ) -> Result:
        """Merge `function(chunk, details[i])` over the chunks i in `details`, in that order.

        A task may run twice, so neither function may change its arguments. If several chunks raise
        TypeError or ValueError, the error of the first such chunk is raised.
        """
        token, graph = uuid.uuid4().hex, dict(self._graph)
        limits = Limits.for_chunks(len(details), self._thread_safe)
        shared: Any = cloudpickle.dumps(function) if _has_client() else function
        if isinstance(shared, bytes) and len(shared) > MAX_INLINE_BYTES:
            key = f"rkhs_arguments-{token}"
            graph[key], shared = DataNode(key, shared), TaskRef(key)
        level = [
            Task((f"rkhs_chunk-{token}", i), _run, shared, limits, self._makers[i], detail)
            for i, detail in details.items()
        ]
        while len(level) > 1:
            graph.update((task.key, task) for task in level)
            groups = [level[start : start + FAN_IN] for start in range(0, len(level), FAN_IN)]
            name = f"rkhs_merge-{token}", len(level)
            level = [
                Task((*name, i), _merge, merge, *(TaskRef(task.key) for task in group))
                for i, group in enumerate(groups)
            ]
        root = level[0]
        graph[root.key] = root
        result: Result = Delayed(root.key, graph, layer=token).compute(**pool_size())
        if isinstance(result, Exception):
            raise result
        return result


def _run(function: Any, limits: Limits, chunk: tuple[Array, ...], detail: Any) -> Any:
    function = pickle.loads(function) if isinstance(function, bytes) else function
    try:
        with limits.applied():
            return function(chunk, detail)
    except (TypeError, ValueError) as error:
        return error


def _merge(merge: Callable[[Sequence[Any]], Any], *results: Any) -> Any:
    errors = [result for result in results if isinstance(result, Exception)]
    return errors[0] if errors else merge(results)


def pool_size() -> dict[str, Any]:
    """The options of `compute` that limit Dask's threads.

    An executor gets none, because it has its own size. Dask wraps an executor in a `partial`.
    """
    if isinstance(get_scheduler(), partial):
        return {}
    return {"num_workers": min(config.n_threads(), dask.config.get("num_workers", None) or np.inf)}


def _write(chunk: tuple[Array, ...], path: Path) -> bool:
    with path.open("wb") as file:
        pickle.dump(chunk, file, protocol=5)
    return True


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files
        shutil.rmtree(folder, ignore_errors=True)


def _bundled(columns: Sequence[core.Array]) -> core.Array:
    """An array whose blocks are tuples, with one chunk of each of the arrays.

    Dask fuses the steps that make a tuple, where it can.
    """
    indexed = [item for a in columns for item in (a, "ij"[: a.ndim])]
    name, meta = f"rkhs_rows-{uuid.uuid4().hex}", np.empty((0, 0), object)
    bundles: core.Array = blockwise(
        _bundle, "ij", *indexed, name=name, align_arrays=False, meta=meta
    )
    return bundles


def _bundle(*chunks: Array) -> tuple[Array, ...]:
    return chunks


def _has_client() -> bool:
    """Whether the scheduler in force is a method of a distributed.Client."""
    return hasattr(getattr(get_scheduler(), "__self__", None), "scatter")


def _holds_its_data(array: core.Array) -> bool:
    buffers: list[pickle.PickleBuffer] = []
    size = len(cloudpickle.dumps(array.dask, protocol=5, buffer_callback=buffers.append))
    return bool(
        size + sum(memoryview(b).nbytes for b in buffers) >= _MIN_EMBEDDED_SHARE * array.nbytes
    )


def detach(graph: Graph, keys: Sequence[Any]) -> list[Any]:
    """For each key, remove the steps that serve only that key from the graph, and fuse them.

    The result has one task for each key, or a reference to it if there was nothing to remove.
    """
    last_keys = [_without_aliases(graph, key) for key in keys]
    steps = _own_steps(graph, [key for key in last_keys if isinstance(graph.get(key), Task)])
    makers: list[Any] = []
    for key in last_keys:
        own = steps.get(key, [])
        tasks = [graph.pop(step) for step in (own if len(own) <= _MAX_FUSED_STEPS else [key])]
        makers.append(Task.fuse(*tasks) if tasks else TaskRef(key))
    return makers


def _without_aliases(graph: Graph, key: Any) -> Any:
    while isinstance(graph.get(key), Alias):
        key = graph.pop(key).target
    return key


def _own_steps(graph: Graph, last_keys: Sequence[Any]) -> dict[Any, list[Any]]:
    """For each last step, list that step and the earlier ones whose results go nowhere else."""
    # Chunks that a cluster holds are not in the graph, or else stand for themselves.
    needs = {key: (get_dependencies(graph, key) & graph.keys()) - {key} for key in graph}
    users, order = reverse_dict(needs), list(TopologicalSorter(needs).static_order())
    # A shuffle's barrier is a subclass of Task. The steps after it must run where Dask places them,
    # so they are pinned.
    pinned: set[Any] = set()
    for key in order:
        if needs[key] and (
            type(graph[key]) not in (Task, Alias) or not pinned.isdisjoint(needs[key])
        ):
            pinned.add(key)
    owner, steps = {key: key for key in last_keys}, {key: [key] for key in last_keys}
    for key in reversed(order):
        owners = {owner.get(user) for user in users[key]}
        movable = type(graph[key]) in (Task, Alias) and key not in pinned
        if movable and len(owners) == 1 and None not in owners:
            owner[key] = owners.pop()
            steps[owner[key]].append(key)
    return steps
