"""A nested kernel laid flat: its arithmetic in postfix order, and the maps of its inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._native.types import Points
from .base import Columns
from .maps import Map

#: How many results each operation takes. A "map" passes its operand on, and only marks the place
#: of the map's parameters among the kernel's.
OPERANDS = {"leaf": 0, "constant": 0, "map": 1, "amplify": 1, "add": 2, "multiply": 2}


class Step(NamedTuple):
    operation: str
    amplitude: float = 1.0
    view: int = 0  # that a leaf sees, or that a map makes
    leaf: Any = None  # its Columns


class Views:
    """The points as the parts of a kernel see them. View 0 is the input itself."""

    def __init__(self, Z: Points) -> None:
        self.centers = [Z]
        #: For each later view, the earlier one that it comes from, and how.
        self.maps: dict[int, tuple[int, Map]] = {}

    def add(self, source: int, function: Map) -> int:
        self.maps[view := len(self.centers)] = source, function
        self.centers.append(function(self.centers[source]))
        return view

    def of(self, X: Points) -> list[Points]:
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
    """Of one entry, in multiply-adds."""
    return len(steps) + sum(leaf.cost for leaf in leaves(steps))
