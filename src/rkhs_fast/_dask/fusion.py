"""Making each chunk inside the task that uses it, so that its rows never travel or wait.

Dask fuses chains of tasks, but not the diamond in which y is computed from X, nor two chains
that meet. It would then run the parts on different workers, and move the rows between them.
"""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

from dask.core import get_dependencies, reverse_dict
from dask.task_spec import Alias, Task, TaskRef

Graph = dict[Any, Any]

#: A chunk that takes more steps than this gathers many others, which are better made in parallel.
_MOST_STEPS = 64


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
