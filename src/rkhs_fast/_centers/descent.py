"""Moving the centres downhill with the weights eliminated: variable projection."""

from collections.abc import Callable, Collection, Iterator

from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from .._problem import Solution
from ..kernels import Kernel
from .coordinates import Coordinates

#: The best weights for a kernel and centres, from a nearby solution, with the gradients named.
Eliminator = Callable[[Kernel, Array, Solution, Collection[str]], Solution]

#: The first step moves no centre further than this many lengths.
_FIRST_STEP = 0.2


def descend(solve: Eliminator, start: Solution, space: Coordinates) -> Iterator[Solution]:
    """Solutions with ever lower objectives. It ends only when no step finds another."""

    def evaluate(x: Array, near: Solution) -> Point[Solution]:
        solution = solve(space.kernel(x), space.centers(x), near, space.wrt)
        return Point(x, solution.objective, space.gradient(x, solution), solution)

    first = evaluate(space.start, start)
    step = space.metric(first.x, first.detail.weights) * first.gradient
    size = float(space.sizes(step, 1 / space.lengths(first.x)).max())
    if not size > 0:
        return

    def precondition(gradient: Array, at: Point[Solution]) -> Array:
        return space.metric(at.x, at.detail.weights) * (gradient / size) * _FIRST_STEP

    for point in lbfgs(lambda x, near: evaluate(x, near.detail), precondition, first):
        yield point.detail
