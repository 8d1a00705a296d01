"""A whole fit of n units: choose the centres, solve for the weights, and move the centres.

The centres move in two phases: a sweep of minibatch steps, and then a descent on all the rows.
Reviews interrupt the descent to choose reg again and to relocate the least useful units.
"""

import math
from itertools import chain

import numpy as np

from .._data import Problem, Settings, Solution
from .._data.objective import start_if_better, with_objective
from .._native.types import Array, Points
from .._runtime.arrays import FLOAT64, stack
from .._solvers.weights.hessian import require_matrices
from .._solvers.weights.solve import solve_weights
from .loop import MAX_STEPS, Loop, TrueLoss
from .mover import Mover
from .plan import UnitPlan, provisional_reg
from .selection import select_centers
from .sweep import sweep, sweep_pays

#: Kinks are rounded over each of these shares of a typical residual in turn.
_SMOOTHING_WIDTHS = (0.1, 0.02)
#: A descent is first reviewed after this many steps, and again whenever its steps have doubled.
_STEPS_BEFORE_REVIEW = 10


def solve_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None = None
) -> Solution:
    """Fit as the plan says, from the centres of `start` and any more that the plan asks for."""
    if not plan.descends:
        return initial_solution(problem, plan, settings, start)
    first = initial_solution(problem, plan, settings.inner(problem), start)
    return minimise(problem, plan, settings, first, first)


def minimise(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution, solved: Solution
) -> Solution:
    """Descend from `start`, and return the best solution on the way, or `solved` if that is better.

    The weights of `solved` must minimise the true loss to full accuracy, as the result's do.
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
        for width in _SMOOTHING_WIDTHS if problem.loss._kinked else _SMOOTHING_WIDTHS[:1]:
            mover = Mover(problem, plan, settings, current, width)
            if plan.explore and width == _SMOOTHING_WIDTHS[0]:
                current = _explored(loop, mover, current)
            else:
                current = mover.refit(current.kernel, current.centers, current)
            _descend(loop, mover, current)
            if loop.reason:
                break
            current = loop.last
    return max(gains := mover.descent.gains, key=gains.__getitem__)


def _explored(loop: Loop, mover: Mover, start: Solution) -> Solution:
    """The point at which the descent is to start, after a sweep if one is worth its cost."""
    plan, max_reg = mover.plan, math.inf
    if not (plan.move and sweep_pays(mover.problem, len(start.weights))):
        start = mover.refit(start.kernel, start.centers, start)
    else:
        if plan.learn and plan.validation:
            # Until the kernel has found the signal, the best reg is so large that it leaves no
            # signal to follow.
            max_reg = provisional_reg(mover.problem, mover.inner_settings)
        if start.reg > max_reg or mover.problem.loss._unsmoothed is not mover.problem.loss:
            start = mover.solve(start.kernel, start.centers, start.but(reg=min(start.reg, max_reg)))
        loop.run(sweep(mover, start, max_reg=max_reg))
        if loop.reason:
            return loop.last
        if (swept := loop.last).reg == max_reg or not mover.problem.loss._quadratic:
            swept = mover.refit(swept.kernel, swept.centers, swept)
        if swept.reg != start.reg:
            start = mover.solve(start.kernel, start.centers, start.but(reg=swept.reg))
        if swept.objective < start.objective:
            return swept
    return mover.solve(start.kernel, mover.space(start).off_cusps(mover.inner_settings.rng), start)


def _descend(loop: Loop, mover: Mover, start: Solution) -> None:
    """Run the descent, and restart it whenever a review changes reg or relocates some units."""
    stepper, first = mover.descend(start), loop.steps
    loop.restart_at(start)
    while True:
        progressing = loop.run(
            stepper, mover.gain, n_steps=max(loop.steps - first, _STEPS_BEFORE_REVIEW)
        )
        if loop.reason:
            return
        if changed := mover.review(loop.last, loop.min_gain(mover.gain)):
            stepper = chain([changed], mover.descend(changed))
            loop.restart_at(changed)
        elif not progressing:
            return


def initial_solution(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """The best weights for the centres of `start` and as many new ones as the plan still needs."""
    require_matrices(min(plan.n_units, problem.rows.shape[0]))
    centers, indices = _centers(problem, plan, settings, start)
    if plan.validation is not None:
        problem = problem.but(reg=plan.validation.choose_reg(problem, centers, None))
    known = start if start is not None and start.weights.any() else None
    solution = solve_weights(problem, centers, settings, start_if_better(problem, known))
    if known is not None:
        solution = _no_worse(problem, solution, with_objective(problem, known))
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
    """`solution`, with the weights of `start` if those give a lower E.

    More centres cannot raise the minimum of E, but a solver's tolerance could raise the result.
    """
    fall = solution.objective - start.objective
    if fall <= 1e-12 * solution.objective or not problem.allows(start):
        return solution
    weights = np.zeros_like(solution.weights)
    weights[: len(start.weights)] = start.weights
    gap = solution.gap and max(solution.gap - fall, 0.0)
    return solution.but(
        weights=weights, intercept=start.intercept, objective=start.objective, gap=gap
    )
