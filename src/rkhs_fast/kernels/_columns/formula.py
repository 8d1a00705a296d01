"""A nested kernel in a flat form that can be evaluated with a stack.

A *formula* is a list of `Step` in postfix order. Its leaves are kernels without parts. A leaf may
see the points through maps, and each mapped version of the points is called a *view*.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._native.types import Points
from .base import Columns
from .maps import Map

#: How many operands each operation takes. A "map" passes its operand on, and only marks the place
#: of the map's parameters among the kernel's.
OPERANDS = {"leaf": 0, "constant": 0, "map": 1, "amplify": 1, "add": 2, "multiply": 2}


class Step(NamedTuple):
    """One operation of a formula. `operation` is a key of OPERANDS."""

    operation: str
    amplitude: float = 1.0
    view: int = 0  # the view that a leaf sees, or that a map makes
    leaf: Any = None  # a leaf's Columns


class Views:
    """The points as the parts of a kernel see them. View 0 is the input itself."""

    def __init__(self, Z: Points) -> None:
        self.centers = [Z]
        #: For each view but the first, the view that it comes from and the map that makes it.
        self.maps: dict[int, tuple[int, Map]] = {}

    def add(self, source: int, function: Map) -> int:
        """Add the view that `function` makes of the view `source`, and return its index."""
        view = len(self.centers)
        self.maps[view] = source, function
        self.centers.append(function(self.centers[source]))
        return view

    def of(self, X: Points) -> list[Points]:
        """Every view of the rows X."""
        views = [X]
        for source, function in self.maps.values():
            views.append(function(views[source]))
        return views


def combine(operation: str, amplitude: float, operands: Sequence[Any]) -> Any:
    """The result of any operation but "leaf", on numbers or arrays."""
    match operation:
        case "constant":
            return amplitude
        case "amplify":
            return amplitude * operands[0]
        case "add":
            return operands[0] + operands[1]
        case "multiply":
            return operands[0] * operands[1]
    return operands[0]


def pop(stack: list[Any], count: int) -> list[Any]:
    """Remove the last `count` entries, and return them in order."""
    return [stack.pop() for _ in range(count)][::-1]


def leaves(steps: list[Step]) -> list[Columns]:
    return [step.leaf for step in steps if step.operation == "leaf"]


def cost(steps: list[Step]) -> float:
    """The multiply-adds that one entry of the formula takes."""
    return len(steps) + sum(leaf.cost for leaf in leaves(steps))
