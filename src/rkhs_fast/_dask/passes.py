"""A pass over chunks of rows: one task for each, and a tree that merges the results in order.

Making each chunk inside the task that uses it, so that its rows never travel or wait.

Dask fuses chains of tasks, but not the diamond in which y is computed from X, nor two chains
that meet. It would then run the parts on different workers, and move the rows between them.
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

#: Results merged by one task. Each level of the tree holds up to this many.
FAN_IN = 4
#: A pass's arguments go to a cluster with every task, up to this many bytes. Beyond it they go
#: once for each worker, but tasks then tend to wait for the first worker that has them.
INLINE = 1 << 20
#: A graph whose pickle is this share of its array's bytes is taken to hold the data.
_HELD_SHARE = 0.25

Graph = dict[Any, Any]

#: A chunk that takes more steps than this gathers many others, which are better made in parallel.
_MOST_STEPS = 64


class Chunks:
    """Dask arrays that are cut at the same rows. The first is X.

    Samples are taken by index, so rows that a shuffle orders afresh each time are made only once.
    """

    def __init__(self, columns: Sequence[core.Array], *, thread_safe: bool) -> None:
        self._thread_safe = thread_safe
        self.heights: tuple[int, ...] = columns[0].chunks[0]
        shuffled, on_cluster = bool(order_of(columns[0]).shuffles), _has_client()
        # Numbers that are part of the graph would be sent to a cluster again in every pass.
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

        A task may run twice, so neither function may change its arguments. If some chunks raise
        TypeError or ValueError, the first of them decides the error.
        """
        token, graph = uuid.uuid4().hex, dict(self._graph)
        limits = Limits.for_chunks(len(details), self._thread_safe)
        shared: Any = cloudpickle.dumps(function) if _has_client() else function
        if isinstance(shared, bytes) and len(shared) > INLINE:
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
        result: Result = Delayed(root.key, graph, layer=token).compute(**_pool_size())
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
    refusals = [result for result in results if isinstance(result, Exception)]
    return refusals[0] if refusals else merge(results)


def _pool_size() -> dict[str, Any]:
    """Nothing for an executor, which has its own size, and which Dask wraps in a `partial`."""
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
    """An array whose blocks are tuples. Dask fuses the steps that make one, where it can."""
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
    return bool(size + sum(memoryview(b).nbytes for b in buffers) >= _HELD_SHARE * array.nbytes)


def detach(graph: Graph, keys: Sequence[Any]) -> list[Any]:
    """Take out of the graph, as one task for each key, the steps that serve that key alone."""
    lasts = [_without_aliases(graph, key) for key in keys]
    steps = _own_steps(graph, [key for key in lasts if isinstance(graph.get(key), Task)])
    makers: list[Any] = []
    for key in lasts:
        own = steps.get(key, [])
        tasks = [graph.pop(step) for step in (own if len(own) <= _MOST_STEPS else [key])]
        makers.append(Task.fuse(*tasks) if tasks else TaskRef(key))
    return makers


def _without_aliases(graph: Graph, key: Any) -> Any:
    while isinstance(graph.get(key), Alias):
        key = graph.pop(key).target
    return key


def _own_steps(graph: Graph, lasts: Sequence[Any]) -> dict[Any, list[Any]]:
    """For each last step, itself and the earlier ones whose results go nowhere else."""
    # Chunks that a cluster holds are not in the graph, or else stand for themselves.
    needs = {key: (get_dependencies(graph, key) & graph.keys()) - {key} for key in graph}
    users, order = reverse_dict(needs), list(TopologicalSorter(needs).static_order())
    # A shuffle's barrier is a subclass of Task. What follows it must run where Dask says.
    pinned: set[Any] = set()
    for key in order:
        if needs[key] and (
            type(graph[key]) not in (Task, Alias) or not pinned.isdisjoint(needs[key])
        ):
            pinned.add(key)
    owner, steps = {key: key for key in lasts}, {key: [key] for key in lasts}
    for key in reversed(order):
        owners = {owner.get(user) for user in users[key]}
        movable = type(graph[key]) in (Task, Alias) and key not in pinned
        if movable and len(owners) == 1 and None not in owners:
            owner[key] = owners.pop()
            steps[owner[key]].append(key)
    return steps
