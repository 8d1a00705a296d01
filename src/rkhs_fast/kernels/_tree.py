"""Traversals of the tree that a nested kernel forms with its parts.

None of them recurses, so a kernel may nest to any depth.
"""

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
    """Every kernel in `root` in post-order (each after its parts), paired with a context.

    Contexts are passed down the tree. The root's is `start`, and a part's is
    ``enter(parent, name of the part, parent's context)``.
    """
    order, waiting = [], [(root, start)]
    while waiting:
        kernel, context = waiting.pop()
        order.append((kernel, context))
        for name in kernel._parts:
            waiting.append((getattr(kernel, name), enter(kernel, name, context) if enter else None))
    return order[::-1]


def fold(order: list[tuple[Any, Any]], visit: Callable[[Any, Any, list[Result]], Result]) -> Result:
    """Combine results up the tree, given the `order` from `walk`, and return the root's result.

    Each kernel's result is ``visit(kernel, context, the results of its parts)``.
    """
    stack: list[Result] = []
    for kernel, context in order:
        stack.append(visit(kernel, context, pop(stack, len(kernel._parts))))
    return stack[0]


def paths(root: Any, start: str, separator: str) -> list[tuple[Any, str]]:
    """A `walk` whose contexts are the field names that lead to each kernel, such as "k1__k2__"."""
    return walk(root, start, lambda _, name, path: f"{path}{name}{separator}")


def formula(root: Any, Z: Points, dtype: np.dtype[Any]) -> tuple[list[Step], Views]:
    """The kernel as a list of steps in postfix order, and the centres as each part sees them."""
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
