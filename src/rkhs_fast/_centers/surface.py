"""E with the weights eliminated, as a function of the coordinates: variable projection."""

from collections.abc import Callable, Collection

from .._native.lbfgs import Point
from .._native.types import Array
from .._problem import Solution
from ..kernels import Kernel
from .coordinates import Coordinates

#: The best weights for a kernel and centres, from a nearby solution, with the gradients named.
Eliminator = Callable[[Kernel, Array, Solution, Collection[str]], Solution]


class ReducedObjective:
    """It counts the work that is done on it, in multiply-adds. An evaluation costs `price`."""

    def __init__(self, solve: Eliminator, space: Coordinates, price: float = 1.0) -> None:
        self._solve, self.space, self.price, self.work = solve, space, price, 0.0

    def spend(self, work: float) -> None:
        self.work += work

    def at(self, x: Array, near: Point[Solution]) -> Point[Solution]:
        return self.evaluate(x, near.detail)

    def evaluate(self, x: Array, near: Solution) -> Point[Solution]:
        space = self.space
        self.spend(self.price)
        solution = self._solve(space.kernel(x), space.centers(x), near, space.wrt)
        return Point(x, solution.objective, space.gradient(x, solution), solution)
