"""A whole fit of n units: choose the centres, solve for the weights, and move the centres."""

import math
from itertools import chain

import numpy as np

from .._data import Problem, Settings, Solution
from .._data.objective import promising, valued
from .._native.types import Array, Points
from .._runtime.arrays import FLOAT64, stack
from .._solvers.weights.hessian import require_matrices
from .._solvers.weights.solve import solve_weights
from .loop import MAX_STEPS, Loop, TrueLoss
from .mover import Mover
from .plan import UnitPlan, provisional_reg
from .selection import select_centers
from .sweep import sweep, sweep_pays

#: The widths, as shares of a typical residual, over which kinks are rounded in turn.
_WIDTHS = (0.1, 0.02)
#: The steps before a descent's first review. Each later one waits until it is twice as old.
_FIRST_REVIEW = 10


def solve_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None = None
) -> Solution:
    """The start's centres are kept, and more are added if the plan has more units."""
    if not plan.descends:
        return initial_solution(problem, plan, settings, start)
    first = initial_solution(problem, plan, settings.inner(problem), start)
    return minimise(problem, plan, settings, first, first)


def minimise(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution, solved: Solution
) -> Solution:
    """The best solution on the way down from `start`; or `solved`, if that is better.

    `solved` has the weights of the true loss to full accuracy, as the result does.
    """
    loop = Loop(solved, TrueLoss(problem), settings.monitor, max_steps=settings.cap(MAX_STEPS))
    stepper = move(loop, problem, plan, settings, start)
    best = loop.best
    if best is not solved and not loop.interrupted:
        best = solve_weights(problem.at(best), best.centers, settings.inner(problem), best)
        best = solved if best.reg == solved.reg and solved.objective < best.objective else best
    solver = solved.solver if best is solved else stepper
    indices = best.center_indices if plan.move else solved.center_indices
    return best.but(solver=solver, stop_reason=loop.reason or "tolerance", center_indices=indices)


def move(
    loop: Loop, problem: Problem, plan: UnitPlan, settings: Settings, current: Solution
) -> str:
    """Take the loop through a sweep of noisy steps, and then a descent on all the rows.

    Returns the name of the stepper that gained the most in the descent.
    """
    with loop.while_time_lasts():
        for width in _WIDTHS if problem.loss._kinked else _WIDTHS[:1]:
            mover = Mover(problem, plan, settings, current, width)
            if plan.explore and width == _WIDTHS[0]:
                current = _explored(loop, mover, current)
            else:
                current = mover.refit(current.kernel, current.centers, current)
            _descend(loop, mover, current)
            if loop.reason:
                break
            current = loop.last
    return max(gains := mover.descent.gains, key=gains.__getitem__)


def _explored(loop: Loop, mover: Mover, start: Solution) -> Solution:
    """Where the descent is to start."""
    plan, most = mover.plan, math.inf
    if not (plan.move and sweep_pays(mover.problem, len(start.weights))):
        start = mover.refit(start.kernel, start.centers, start)
    else:
        if plan.learn and plan.validation:
            # Until the kernel has found the signal, the best reg leaves none of it to follow.
            most = provisional_reg(mover.problem, mover.quiet)
        if start.reg > most or mover.problem.loss._unsmoothed is not mover.problem.loss:
            start = mover.solve(start.kernel, start.centers, start.but(reg=min(start.reg, most)))
        loop.run(sweep(mover, start, most_reg=most))
        if loop.reason:
            return loop.last
        if (swept := loop.last).reg == most or not mover.problem.loss._quadratic:
            swept = mover.refit(swept.kernel, swept.centers, swept)
        if swept.reg != start.reg:
            start = mover.solve(start.kernel, start.centers, start.but(reg=swept.reg))
        if swept.objective < start.objective:
            return swept
    return mover.solve(start.kernel, mover.space(start).off_cusps(mover.quiet.rng), start)


def _descend(loop: Loop, mover: Mover, start: Solution) -> None:
    """It begins again whenever a review changes reg, or finds better places for some units."""
    stepper, first = mover.descend(start), loop.steps
    loop.set_out(start)
    while True:
        going = loop.run(stepper, mover.gain, most=max(loop.steps - first, _FIRST_REVIEW))
        if loop.reason:
            return
        if changed := mover.review(loop.last, loop.least_gain(mover.gain)):
            stepper = chain([changed], mover.descend(changed))
            loop.set_out(changed)
        elif not going:
            return


def initial_solution(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """With the start's centres, and as many new ones as the plan lacks."""
    require_matrices(min(plan.n_units, problem.rows.shape[0]))
    centers, indices = _centers(problem, plan, settings, start)
    if plan.validation is not None:
        problem = problem.but(reg=plan.validation.choose_reg(problem, centers, None))
    known = start if start is not None and start.weights.any() else None
    solution = solve_weights(problem, centers, settings, promising(problem, known))
    if known is not None:
        solution = _no_worse(problem, solution, valued(problem, known))
    return solution.but(center_indices=indices)


def _centers(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> tuple[Points, Array | None]:
    if start is not None and len(start.weights) >= plan.n_units:
        return start.centers, start.center_indices
    if problem.reg_is_open:
        problem = problem.but(reg=provisional_reg(problem, settings))
    count = plan.n_units - (0 if start is None else len(start.weights))
    found = select_centers(problem, plan.selection, count, settings, start, will_move=plan.move)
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
