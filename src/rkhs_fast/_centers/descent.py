"""Descent on E as a function of the centres, by variable projection (Golub and Pereyra, 1973).

The weights are eliminated: each evaluation solves for them. Several optimizers, called steppers,
take turns, and each turn goes to the one that gains the most for its work.
"""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from .._data import Solution
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from ..kernels import Kernel
from .coordinates import Coordinates

#: The first step moves no centre further than this many `Coordinates.lengths`.
_MAX_FIRST_STEP = 0.2
#: A stepper's turn has this many steps, over which its progress is measured.
_STEPS_PER_TURN = 10

#: Solves for the best weights of a kernel and centres. It starts from a nearby solution, and also
#: computes the gradients that its last argument names.
Eliminator = Callable[[Kernel, Array, Solution, Collection[str]], Solution]


class ReducedObjective:
    """E at the best weights, as a function of the coordinates.

    It counts the work that is spent on it, in multiply-adds. One evaluation adds `cost`.
    """

    def __init__(self, solve: Eliminator, space: Coordinates, cost: float = 1.0) -> None:
        self._solve, self.space, self.cost, self.work = solve, space, cost, 0.0

    def spend(self, work: float) -> None:
        self.work += work

    def at(self, x: Array, near: Point[Solution]) -> Point[Solution]:
        return self.evaluate(x, near.detail)

    def evaluate(self, x: Array, near: Solution) -> Point[Solution]:
        space = self.space
        self.spend(self.cost)
        solution = self._solve(space.kernel(x), space.centers(x), near, space.wrt)
        return Point(x, solution.objective, space.gradient(x, solution), solution)


#: A stepper yields ever lower points, and ends only when it finds no lower one.
Stepper = Callable[[ReducedObjective, Point[Solution]], Iterator[Point[Solution]]]


def quasi_newton(reduced: ReducedObjective, first: Point[Solution]) -> Iterator[Point[Solution]]:
    """L-BFGS, from a diagonal guess at the inverse Hessian."""
    space = reduced.space
    step = space.metric(first.x, first.detail.weights) * first.gradient
    size = float(space.sizes(step, 1 / space.lengths(first.x)).max())

    def precondition(gradient: Array, at: Point[Solution]) -> Array:
        return space.metric(at.x, at.detail.weights) * (gradient / size) * _MAX_FIRST_STEP

    return lbfgs(reduced.at, precondition, first) if size > 0 else iter(())


class Descent:
    """Gives each turn to the stepper whose last turn lowered E by the largest share for its work.

    Progress slows as a descent goes on, so the running stepper's rate eventually falls below an
    idle stepper's old rate, and the idle one is tried again.
    """

    def __init__(self, steppers: dict[str, Stepper]) -> None:
        self._steppers, self._rates = steppers, dict.fromkeys(steppers, math.inf)
        #: For each stepper, the sum of the relative falls in E that its steps have made.
        self.gains = dict.fromkeys(steppers, 0.0)

    def add_stepper(self, name: str, stepper: Stepper) -> None:
        if name not in self._steppers:
            self._steppers[name] = stepper
            self._rates[name] = math.inf
            self.gains[name] = 0.0

    def steps(self, reduced: ReducedObjective, start: Solution) -> Iterator[Solution]:
        point, rates = reduced.evaluate(reduced.space.start, start), self._rates
        running, stuck = None, set[str]()
        while available := [name for name in rates if name not in stuck]:
            name = max(available, key=rates.__getitem__)
            # A turn that retries the first stepper is yielded as a single step, so that the caller
            # does not take a poor turn for convergence.
            retried = running not in (None, name) and name == next(iter(rates))
            if name != running:
                running, steps = name, self._steppers[name](reduced, point)
            first = last = point
            work, taken = reduced.work, 0
            for taken, point in enumerate(islice(steps, _STEPS_PER_TURN), 1):  # noqa: B007
                self.gains[name] += (last.value - point.value) / (abs(last.value) or 1.0)
                last = point
                if not retried:
                    yield point.detail
            if retried and taken:
                yield point.detail
            gain = (first.value - point.value) / (abs(first.value) or 1.0)
            rates[name] = gain / (reduced.work - work or 1.0)
            if taken < _STEPS_PER_TURN:
                stuck.add(name)
