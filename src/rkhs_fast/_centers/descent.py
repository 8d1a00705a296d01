"""E with the weights eliminated, as a function of the coordinates: variable projection.

Moving the centres downhill, by whichever stepper gains the most for its work.
"""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from .._data import Solution
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from ..kernels import Kernel
from .coordinates import Coordinates

#: The best weights for a kernel and centres, from a nearby solution, with the gradients named.
Eliminator = Callable[[Kernel, Array, Solution, Collection[str]], Solution]


#: The first step moves no centre further than this many lengths.
_FIRST_STEP = 0.2
#: The steps in a stepper's turn, over which its progress is measured.
_TURN = 10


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


#: Yields ever lower points, and ends only when no step finds another.
Stepper = Callable[[ReducedObjective, Point[Solution]], Iterator[Point[Solution]]]


def quasi_newton(surface: ReducedObjective, first: Point[Solution]) -> Iterator[Point[Solution]]:
    """L-BFGS, from a diagonal guess at the inverse Hessian."""
    space = surface.space
    step = space.metric(first.x, first.detail.weights) * first.gradient
    size = float(space.sizes(step, 1 / space.lengths(first.x)).max())

    def precondition(gradient: Array, at: Point[Solution]) -> Array:
        return space.metric(at.x, at.detail.weights) * (gradient / size) * _FIRST_STEP

    return lbfgs(surface.at, precondition, first) if size > 0 else iter(())


class Descent:
    """Each turn goes to the stepper whose last turn lowered E by the largest share for its work.

    Progress slows as a descent goes on, so an idle stepper's record is beaten only for a while.
    """

    def __init__(self, steppers: dict[str, Stepper]) -> None:
        self._steppers, self._rates = steppers, dict.fromkeys(steppers, math.inf)
        #: The shares of E that each stepper has gained, added up.
        self.gains = dict.fromkeys(steppers, 0.0)

    def admit(self, name: str, stepper: Stepper) -> None:
        if name not in self._steppers:
            self._steppers[name], self._rates[name], self.gains[name] = stepper, math.inf, 0.0

    def steps(self, surface: ReducedObjective, start: Solution) -> Iterator[Solution]:
        point, rates = surface.evaluate(surface.space.start, start), self._rates
        running, stuck = None, set[str]()
        while able := [name for name in rates if name not in stuck]:
            name = max(able, key=rates.__getitem__)
            # A retrial counts as one step. If it fails, the fit is not taken to have levelled off.
            retried = running not in (None, name) and name == next(iter(rates))
            if name != running:
                running, steps = name, self._steppers[name](surface, point)
            first, last, work, taken = point, point, surface.work, 0
            for taken, point in enumerate(islice(steps, _TURN), 1):  # noqa: B007
                self.gains[name] += (last.value - point.value) / (abs(last.value) or 1.0)
                last = point
                if not retried:
                    yield point.detail
            if retried and taken:
                yield point.detail
            gain = (first.value - point.value) / (abs(first.value) or 1.0)
            rates[name] = gain / (surface.work - work or 1.0)
            if taken < _TURN:
                stuck.add(name)
