"""A whole fit of n units: choose the centres, solve for the weights, and move the centres."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._linalg.ridge import best_reg
from .._native.types import Array, Points
from .._problem import Problem, Settings, Solution
from .._problem.sums import kernel_height, objective, promising
from .._runtime.arrays import FLOAT64, stack
from .._tuning.holdout import could_overfit, minimise_guarded
from .._weights.hessian import require_matrices
from .._weights.solve import solve_weights
from .._weights.spectrum import Spectrum
from .moving import Optimizer
from .search import search
from .selection import select

#: Leave-one-out errors that differ by less than this share are within each other's noise.
_EQUALLY_WELL = 0.005


@dataclass(frozen=True)
class Plan:
    """What the caller asked of an n-unit fit."""

    n_units: int
    selection: str = "auto"
    move: bool = False
    learn_scale: bool = False
    choose_reg: bool = False
    search: str | None = None
    #: Whether the start is far enough from a minimum for a stochastic sweep to pay.
    explore: bool = True

    def but(self, **changes: Any) -> "Plan":
        return replace(self, **changes)


def solve_units(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None = None
) -> Solution:
    """The start's centres are kept, and more are added if the plan has more units."""
    require_matrices(min(plan.n_units, problem.rows.shape[0]))
    if not (plan.move or plan.learn_scale):
        return _begin(problem, plan, settings, start)

    def begin(part: Problem, known: Solution | None) -> Solution:
        # Once a guarded fit has settled reg, the problem carries it.
        choose = plan.choose_reg and not part.reg
        return _begin(part, plan.but(choose_reg=choose), settings.inner(part), known)

    if not plan.move:
        start = begin(problem, start)
    chooser = _firm_reg if plan.choose_reg else None
    optimizer = Optimizer(problem, settings, plan.move, plan.learn_scale, chooser)
    if (plan.learn_scale or plan.choose_reg) and could_overfit(problem, plan.n_units):
        solution = minimise_guarded(optimizer, begin, start)
        optimizer = optimizer.but(learn_scale=False)
    else:
        solution = optimizer.minimise(begin(problem, start), explore=plan.explore)
        if plan.choose_reg and not settings.monitor.stopped:
            reason = solution.stop_reason
            solution = begin(problem.but(kernel=solution.kernel), solution).but(stop_reason=reason)
    if start is not None and not plan.move:
        return solution.but(center_indices=start.center_indices)
    if plan.search is None or settings.monitor.stopped:
        return solution
    optimizer = optimizer.but(problem=problem.at(solution), choose_reg=None)
    return search(optimizer, plan.search, solution)


def _firm_reg(problem: Problem, centers: Array) -> float:
    """Among regs that predict about equally well, the largest gives the easiest descent."""
    return best_reg(Spectrum(problem, centers), slack=_EQUALLY_WELL)


def _begin(problem: Problem, plan: Plan, settings: Settings, start: Solution | None) -> Solution:
    """The best weights for the start's centres and as many new ones as the plan lacks."""
    centers, indices = _centers(problem, plan, settings, start)
    if plan.choose_reg:
        problem = problem.but(reg=best_reg(Spectrum(problem, centers)))
    known = start if start is not None and start.weights.any() else None
    solution = solve_weights(problem, centers, settings, promising(problem, known))
    if known is not None:
        solution = _no_worse(problem, solution, known)
    return solution.but(center_indices=indices)


def _centers(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None
) -> tuple[Points, Array | None]:
    if start is not None and len(start.weights) >= plan.n_units:
        return start.centers, start.center_indices
    if plan.choose_reg:  # a middling value will do for choosing centres
        height = kernel_height(problem.kernel, settings.sample(problem.rows, 256).X)
        problem = problem.but(reg=0.01 * height / problem.rows.shape[0])
    count = plan.n_units - (0 if start is None else len(start.weights))
    found = select(problem, plan.selection, count, settings, start, rough=plan.move)
    if start is None:
        return problem.kernel._own(found.X, FLOAT64), found.indices
    centers = problem.kernel._own(stack(start.centers, found.X), FLOAT64)
    known = start.center_indices
    return centers, None if known is None else np.concatenate([known, found.indices])


def _no_worse(problem: Problem, solution: Solution, start: Solution) -> Solution:
    """More centres cannot raise the least E, but a solver's tolerance could."""
    value = objective(problem, start.centers, start.weights, start.intercept).value
    if value >= solution.objective * (1 - 1e-12):
        return solution
    if problem.max_norm is not None and start.function().rkhs_norm() > problem.max_norm:
        return solution
    weights = np.zeros_like(solution.weights)
    weights[: len(start.weights)] = start.weights
    if solution.gap is not None:
        solution = solution.but(gap=max(solution.gap + value - solution.objective, 0.0))
    return solution.but(weights=weights, intercept=start.intercept, objective=value)
