"""Loops over a kernel's parts. None recurses, so a kernel may nest to any depth."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._native.types import Points
from .._runtime.arrays import is_dense
from ._columns import Columns, CombinedColumns, NestedColumns
from ._columns.formula import Step, Views, pop

Result = TypeVar("Result")


def walk(
    root: Any, start: Any = None, enter: Callable[[Any, str, Any], Any] | None = None
) -> list[tuple[Any, Any]]:
    """Every kernel in `root`, each after its parts, and each with a context.

    The root's context is `start`. A part's is ``enter(whole, name of the part, whole's context)``.
    """
    order, waiting = [], [(root, start)]
    while waiting:
        order.append(item := waiting.pop())
        kernel, context = item
        for name in kernel._parts:
            waiting.append((getattr(kernel, name), enter(kernel, name, context) if enter else None))
    return order[::-1]


def fold(order: list[tuple[Any, Any]], visit: Callable[[Any, Any, list[Result]], Result]) -> Result:
    """The root's result, where each is ``visit(kernel, context, its parts' results)``."""
    stack: list[Result] = []
    for kernel, context in order:
        stack.append(visit(kernel, context, pop(stack, len(kernel._parts))))
    return stack[0]


def paths(root: Any, start: str, separator: str) -> list[tuple[Any, str]]:
    """A walk whose contexts are the names that lead to each kernel, each with its separator."""
    return walk(root, start, lambda _, name, path: f"{path}{name}{separator}")


def formula(root: Any, Z: Points, dtype: np.dtype[Any]) -> tuple[list[Step], Views]:
    """The kernel laid flat, with its centres as each part sees them."""
    views = Views(Z)

    def inside(kernel: Any, view: int) -> int:
        function = kernel._map(views.centers[view])
        return view if function is None else views.add(view, function)

    order = walk(root, inside(root, 0), lambda whole, name, v: inside(getattr(whole, name), v))
    return [step for k, v in order for step in k._steps(v, views.centers[v], dtype)], views


def nested_columns(root: Any, Z: Points, dtype: np.dtype[Any]) -> Columns:
    """The columns of any kernel that is more than one profile of its plain inputs."""
    tiled = root._differentiable and is_dense(Z)
    return (NestedColumns if tiled else CombinedColumns)(*formula(root, Z, dtype), dtype)
