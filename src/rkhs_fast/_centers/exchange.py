"""Replacing some of a solution's centres by rows of X."""

import numpy as np

from .._linalg.dense import row_dots
from .._native.types import Array
from .._problem import Problem, Settings, Solution
from .._weights.hessian import Hessian
from .._weights.products import Expansion
from .._weights.solve import solve_weights
from .selection import select_centers

#: One unit in this many is relocated at a time, so that the rest still hold the function.
_RELOCATED = 20


def usefulness(problem: Problem, solution: Solution) -> Array:
    """How much E would rise without each unit once the others adapt, to second order."""
    n, anchor = len(solution.weights), Expansion(problem.loss, solution.function(), pull=1.0)
    penalised = problem.but(reg=solution.effective_reg or solution.reg)
    hessian = Hessian(penalised, problem.rows, solution.centers, anchor, whiten=False)
    freedom = hessian.solve(np.eye(n + 1)).diagonal()[:n]
    squares = row_dots(solution.weights, solution.weights)
    return np.asarray(np.divide(squares, freedom, out=np.zeros(n), where=freedom > 0))


def exchange(
    problem: Problem, solution: Solution, units: Array, method: str, settings: Settings
) -> Array:
    """The centres, with these `units` chosen anew by `method`."""
    rest = np.delete(solution.centers, units, axis=0)
    without = solve_weights(problem, rest, settings, solution) if len(rest) else None
    found = select_centers(problem, method, len(units), settings, without, rough=True).X
    centers = np.array(solution.centers)
    centers[units[: len(found)]] = found
    return centers


def relocated(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """With the least useful units chosen anew, which may be no better."""
    worth = usefulness(problem, solution)
    collapsed = np.argsort(worth)[: 1 + len(worth) // _RELOCATED]
    centers = exchange(problem, solution, collapsed, "greedy", settings)
    return solve_weights(problem, centers, settings, solution)
