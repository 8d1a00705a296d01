"""The first centres of a fit, and their best weights."""

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem, Settings, Solution
from .._problem.sums import promising, sampled_diagonal_mean, valued
from .._runtime.arrays import FLOAT64, stack
from .._weights.hessian import require_matrices
from .._weights.solve import solve_weights
from .plan import UnitPlan
from .selection import select_centers

#: A ratio of noise to signal that will do until reg can be chosen.
_MIDDLING_NOISE = 0.01


def initial_solution(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """With the start's centres, and as many new ones as the plan lacks."""
    require_matrices(min(plan.n_units, problem.rows.shape[0]))
    centers, indices = _centers(problem, plan, settings, start)
    if plan.choose_reg is not None:
        problem = problem.but(reg=plan.choose_reg(problem, centers, None))
    known = start if start is not None and start.weights.any() else None
    solution = solve_weights(problem, centers, settings, promising(problem, known))
    if known is not None:
        solution = _no_worse(problem, solution, valued(problem, known))
    return solution.but(center_indices=indices)


def provisional_reg(problem: Problem, settings: Settings) -> float:
    """Small enough to leave a signal in the fit, and large enough to keep its weights tame."""
    return _MIDDLING_NOISE * sampled_diagonal_mean(problem, settings) / problem.rows.shape[0]


def _centers(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> tuple[Points, Array | None]:
    if start is not None and len(start.weights) >= plan.n_units:
        return start.centers, start.center_indices
    if problem.reg_is_open:
        problem = problem.but(reg=provisional_reg(problem, settings))
    count = plan.n_units - (0 if start is None else len(start.weights))
    found = select_centers(problem, plan.selection, count, settings, start, rough=plan.move)
    if start is None:
        return problem.kernel._own(found.X, FLOAT64), found.indices
    centers = problem.kernel._own(stack(start.centers, found.X), FLOAT64)
    known = start.center_indices
    return centers, None if known is None else np.concatenate([known, found.indices])


def _no_worse(problem: Problem, solution: Solution, start: Solution) -> Solution:
    """More centres cannot raise the least E, but a solver's tolerance could."""
    fall = solution.objective - start.objective
    if fall <= 1e-12 * solution.objective or not problem.allows(start):
        return solution
    weights = np.zeros_like(solution.weights)
    weights[: len(start.weights)] = start.weights
    gap = solution.gap and max(solution.gap - fall, 0.0)
    return solution.but(
        weights=weights, intercept=start.intercept, objective=start.objective, gap=gap
    )
