from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from .types import Array

_Detail = TypeVar("_Detail")

class Point(Generic[_Detail]):
    x: Array
    value: float
    gradient: Array
    detail: _Detail
    def __init__(self, x: Array, value: float, gradient: Array, detail: _Detail) -> None: ...

def lbfgs(
    evaluate: Callable[[Array, Point[_Detail]], Point[_Detail]],
    precondition: Callable[[Array, Point[_Detail]], Array],
    point: Point[_Detail],
    *,
    noise: float = ...,
    before: Point[_Detail] | None = ...,
) -> Iterator[Point[_Detail]]: ...
