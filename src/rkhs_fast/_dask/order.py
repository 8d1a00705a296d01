"""Decides from their task graphs whether several Dask arrays have their rows in the same order.

An array made from a dataframe has lost its index, so its values cannot settle the question. Two
kinds of task leave the order open:

- A shuffle on disk or between workers gives rows in the order in which they happen to arrive.
- Any shuffle, join or grouping gives an order that depends on how its input was partitioned. The
  fewer columns of a Parquet table are read, the fewer partitions Dask makes of it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dask.array import core
from dask.core import istask
from dask.task_spec import Task

#: Dask gives these names to the tasks whose order of rows depends on arrival.
_ORDERED_BY_ARRIVAL = re.compile(r"(zpartd|shuffle-transfer|hash-join-transfer)-[0-9a-f]+$")
#: Dask gives these names to the tasks whose order of rows depends on the input's partitions.
_ORDERED_BY_PARTITIONS = re.compile(r"(blockwisemerge|broadcastjoin|simpleshuffle|taskshuffle)-")
_READS_PARQUET = re.compile(r"read_?parquet")


class Order(NamedTuple):
    """What decides the order of an array's rows."""

    shuffles: frozenset[str]  # the names of the shuffles that order rows by arrival
    depends_on_cuts: bool  # whether the order depends on how the input is partitioned
    cuts: frozenset[int]  # the numbers of partitions in which Parquet tables are read


def check_paired(columns: Mapping[str, Any]) -> None:
    """Refuse any array whose row i may not belong to row i of X."""
    orders = {name: order_of(array) for name, array in columns.items()}
    X = orders.pop("X")
    for name, other in orders.items():
        by_cuts = X.depends_on_cuts or other.depends_on_cuts
        if X.shuffles != other.shuffles or (by_cuts and X.cuts != other.cuts):
            raise ValueError(
                f"the rows of X and {name} may be in different orders, because a shuffle, merge, "
                "set_index, sort_values or groupby is not run once for both. Pass columns of one "
                'dataframe, as in table[["a", "b"]] and table["y"], without .values, '
                "to_dask_array or compute; or persist the dataframe first."
            )


def order_of(array: Any) -> Order:
    layers = array.dask.layers.values() if isinstance(array, core.Array) else ()
    # A dataframe's layers are always materialised. The other layers may be costly to expand.
    steps = dict(step for layer in layers if layer.is_materialized() for step in _steps(layer))
    names = Counter(map(_name, steps))
    groups = any("-tree-" in _name(k) and "groupby" in repr(task) for k, task in steps.items())
    return Order(
        frozenset(filter(_ORDERED_BY_ARRIVAL.match, names)),
        groups or any(map(_ORDERED_BY_PARTITIONS.match, names)),
        frozenset(count for name, count in names.items() if _READS_PARQUET.match(name)),
    )


def _steps(graph: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """A graph's keys and tasks, including fused ones. Persisted chunks are not tasks."""
    for key, task in graph.items():
        if istask(task):
            yield key, task
        if isinstance(task, Task) and task.has_subgraph():
            yield from _steps(task.args[0])


def _name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)
