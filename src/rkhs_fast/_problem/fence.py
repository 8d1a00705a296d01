"""Bringing far outliers in y nearer, which a robust loss cannot tell from leaving them.

Beyond the fitted function such a loss is linear, so the distance to a target adds only a constant
to E. Left in, that constant would swamp the digits and the tolerances of everything else.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot, quantiles
from .._model import KernelModel
from .._native.types import Array
from ..losses import Loss
from .problem import Problem, Solution
from .rows import Rows
from .targets import moments

#: The bulk of y ends where the distance from the median grows by this factor in one step. The
#: fence stands as many times further out.
_JUMP = 10.0
#: The bulk ends within this many median distances, however its tail goes on.
_LONGEST_TAIL = 1e3
#: A fence that the fit reaches moves out by this factor.
_WIDENING = 1e3
_SAMPLE = 1024


class Clipping(NamedTuple):
    """For each output, y is clipped to within `reach` of `middle`."""

    middle: Array
    reach: Array

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.middle - self.reach, self.middle + self.reach

    def widened(self) -> "Clipping":
        return Clipping(self.middle, _WIDENING * self.reach)

    def clips(self, problem: Problem) -> bool:
        low, high = self.ends
        return bool((problem.moments.low < low).any() or (problem.moments.high > high).any())

    def around(self, problem: Problem) -> Problem:
        rows = problem.rows.clipped(*self.ends)
        return problem.but(rows=rows, moments=moments(rows))

    def surplus(self, problem: Problem, solution: Solution) -> float:
        """What clipping takes out of the solution's E."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[0]

    def holds_back(self, problem: Problem, solution: Solution) -> bool:
        """Whether the function comes so near a clipped target that V's slope there is changed."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[1] > 0


def clipping_for(problem: Problem) -> Clipping | None:
    """None if the loss is not robust, or no target lies so far out."""
    if not problem.loss._robust:
        return None
    rows = problem.rows.sample(_SAMPLE, np.random.default_rng(0)).rows
    middle = quantiles(rows.y, rows.p, 0.5)
    edges = np.array([_edge(abs(column), rows.p) for column in (rows.y - middle).T])
    # Without an intercept, the function may stay near zero wherever y is.
    fence = Clipping(middle, _JUMP * (edges + abs(middle) * (not problem.intercept)))
    return fence if fence.clips(problem) else None


def _edge(distances: Array, p: Array) -> float:
    """The largest distance within the bulk."""
    if not distances.any():
        return np.inf
    median = float(quantiles(distances[:, None], p * (distances > 0), 0.5)[0])
    tail = np.sort(distances[distances >= median])
    last = np.argmax(np.append(tail[1:] / _JUMP > tail[:-1], True))
    return min(float(tail[last]), _LONGEST_TAIL * median)


def _surplus(rows: Rows, fence: Clipping, loss: Loss, function: KernelModel) -> tuple[float, int]:
    value, changed, evaluate = 0.0, 0, loss._pointwise().evaluate
    for part in (rows[block] for block in rows.blocks()):
        part = part[np.flatnonzero((part.y != part.y.clip(*fence.ends)).any(axis=1) & (part.p > 0))]
        f, near = function.predict(part.X), part.y.clip(*fence.ends)
        true = evaluate(f, part.y)
        value += dot(part.p, true[0] - evaluate(f, near)[0])
        # A function that the fence holds back rests on it only to within the solver's tolerance.
        inner = np.where(near == part.y, near, (near + fence.middle) / 2)
        changed += int((true[1] != evaluate(f, inner)[1]).sum())
    return value, changed
