"""An n-unit fit whose reg, widths or form of kernel are left to it.

Whether an n-unit fit has the freedom to fit noise, and whether it may have done so.
"""

from dataclasses import replace

import numpy as np

from .._centers.global_search import global_search
from .._centers.loop import MAX_STEPS, Loop
from .._centers.plan import LEAST_ROWS, HeldOut, LeaveOneOut, UnitPlan, provisional_reg
from .._centers.solve import initial_solution, move, solve_units
from .._data import Problem, Rows, Settings, Solution
from .._data.objective import best_constant, data_term
from .._linalg.dense import dot
from .._solvers.weights.solve import solve_weights, solve_work
from .records import draw_records, without_copies
from .unit_kernel import first_kernel, with_tuned_lengths

#: Leave-one-out error does not see what the centres have fitted. At a `noise_capacity` of 1, the largest
#: reg within this share of the least error is taken. It falls quickly with more rows.
_EQUALLY_WELL = 0.005
#: A gain of this many standard errors is not chance, though it is the best of many steps.
_SURE = 3.0
#: A held-out error that has risen by this factor from its least shows overfitting.
_RISEN = 1.01
#: Trials take up to this many rows, or the second number for each coordinate.
_TRIAL_ROWS, _TRIAL_ROWS_PER_COORDINATE = 1 << 16, 10
#: The share of the time left that a trial may take.
_TRIAL_SHARE = 0.7

#: Centres can fit the noise if there are at most this many rows for each of their coordinates.
_ROWS_PER_COORDINATE = 5
#: An entry of a matrix moves every unit, and counts as this many.
_ENTRY = 3
#: Coordinates that chase noise gain up to this many times their share of the rows.
_NOISE_GAIN = 3.0
#: What they gain on those rows they lose on others. Less than this share is not worth a second fit.
_HARMLESS = 0.02
#: The rows that show how much of a loss lies in the worst of them.
_TAIL_ROWS = 1 << 16
#: Choosing fixed centres and their reg costs about this many solves.
_SOLVES = 10


def tuned_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """`solve_units` and any search, with an open reg chosen, and learned widths guarded.

    A copy of a row would give it away when it is left out, so each record is there once until the
    last solve.
    """
    rows, tuned = problem.rows, plan.learn or problem.reg_is_open
    if not (tuned and isinstance(rows, Rows) and rows.shape[0] <= _TRIAL_ROWS):
        return _tuned(problem, plan, settings, start)
    sample = draw_records(rows, rows.shape[0], np.random.default_rng(0), problem.kernel)
    once, kept = without_copies(problem, sample, weighted=True)
    if once is problem:
        return _tuned(problem, plan, settings, start)
    plan = replace(plan, n_units=min(plan.n_units, len(kept) + len(start.weights if start else ())))
    found = _tuned(once, plan, settings, start and start.but(center_indices=None))
    indices = None if found.center_indices is None else kept[found.center_indices]
    final = solve_weights(whole := problem.at(found), found.centers, settings.inner(whole), found)
    return final.but(center_indices=indices, stop_reason=found.stop_reason, solver=found.solver)


def _tuned(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    problem, plan = first_kernel(problem, plan, settings, start)
    start, enough = start and start.but(kernel=problem.kernel), problem.rows.shape[0] >= LEAST_ROWS
    walked = problem.reg_is_open and not problem.loss._quadratic
    guarded = walked or ((plan.learn or problem.reg_is_open) and noise_capacity(problem, plan) >= 1)
    if not (guarded and enough):
        posed = problem.but(reg=provisional_reg(problem, settings)) if walked else problem
        solution = _unguarded(posed, plan, settings, start)
        finished = solution.stop_reason == "tolerance" and not _cut_short(settings)
        guarded = enough and finished and may_be_noise(problem, plan, settings, solution)
    if guarded and enough:
        solution, plan = _judged(problem, plan, settings, start), replace(plan, learn=None)
    if plan.search is None or settings.monitor.stopped:
        return solution
    return global_search(problem.at(solution), plan, settings, solution)


def _cut_short(settings: Settings) -> bool:
    return settings.monitor.stopped or settings.clock.cut_short


def _unguarded(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    if not problem.reg_is_open:
        return solve_units(problem, plan, settings, start)
    slack = _EQUALLY_WELL * min(noise_capacity(problem, plan), 1) ** 4
    solution = solve_units(problem, replace(plan, validation=LeaveOneOut(slack)), settings, start)
    if not plan.descends or _cut_short(settings):
        return solution
    closing = replace(plan, validation=LeaveOneOut())
    final = initial_solution(problem.at(solution), closing, settings.inner(problem), solution)
    return final.but(stop_reason=solution.stop_reason, solver=solution.solver)


def _judged(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """A trial on most of the rows settles the kernel and reg. All the rows then finish the fit."""
    if not plan.move:  # so that the centres are chosen among all the rows, and keep their indices
        usual = (
            problem.but(reg=provisional_reg(problem, settings)) if problem.reg_is_open else problem
        )
        start = initial_solution(usual, plan, settings.inner(problem), start)
    count = max(_TRIAL_ROWS, _TRIAL_ROWS_PER_COORDINATE * count_coordinates(problem, plan))
    judge = HeldOut(problem, settings, count)
    loop = _trial(judge, problem, plan, settings, start)
    lead = judge.lead(loop.best, best_constant(judge.kept, loop.best))
    if plan.learn and lead < _SURE and not (settings.monitor.stopped or settings.clock.is_up()):
        # A kernel that is too wide cannot see a product of features, but the likelihood can.
        tuned = with_tuned_lengths(problem, plan, settings)
        again = _trial(judge, tuned, plan, settings, start and start.but(kernel=tuned.kernel))
        problem, loop = (tuned, again) if judge.lead(again.best, loop.best) > 1 else (problem, loop)
    best = loop.best.but(center_indices=start.center_indices if start and not plan.move else None)
    if settings.monitor.stopped or settings.clock.is_up():
        return best
    overfits, left = (
        loop.last_score > _RISEN * loop.best_score,
        settings.cap(MAX_STEPS) - loop.steps,
    )
    safe = left and problem.loss._quadratic and not overfits and noise_capacity(problem, plan) < 1
    if safe and not (problem.reg_is_open and may_be_noise(problem, plan, settings, loop.best)):
        free, rest = problem.but(kernel=best.kernel), replace(settings, max_iter=left)
        return _unguarded(free, replace(plan, explore=False), rest, best)
    steps = min(left, loop.best_at // 4) if overfits else left
    final = UnitPlan(plan.n_units, move=plan.move and steps > 0, gain=plan.gain, explore=False)
    closing = replace(settings, max_iter=steps) if final.move else settings.inner(problem)
    solution = solve_units(problem.at(best), final, closing if plan.descends else settings, best)
    if not plan.descends or (left and not overfits):
        return solution
    return solution.but(stop_reason="validation" if left else "max_iter")


def _trial(
    judge: HeldOut, problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Loop:
    """A fit to the judge's kept rows, which the held-out ones guide and end."""
    kept, seed = judge.kept.but(kernel=problem.kernel), int(settings.rng.integers(1 << 62))
    settings = settings.reseeded(seed).hurried(_TRIAL_SHARE)
    plan = replace(plan, validation=judge if problem.reg_is_open else None, explore=True)
    opening, posed = plan, kept
    if plan.validation and plan.descends and not problem.loss._quadratic:  # the descent will choose
        opening, posed = (
            replace(plan, validation=None),
            kept.but(reg=provisional_reg(kept, settings)),
        )
    first = initial_solution(posed, opening, settings.inner(problem, 1e-6), start)
    loop = Loop(first, judge, settings.monitor, max_steps=settings.cap(MAX_STEPS))
    if plan.descends and not settings.monitor.stopped:
        move(loop, kept, plan, settings, first)
    return loop


def count_coordinates(problem: Problem, plan: UnitPlan) -> int:
    """Those that are optimised, beside the weights."""
    d, (_, matrix) = problem.rows.shape[1], problem.kernel._unmapped()
    width = d if matrix is None else min(matrix.shape)
    return plan.n_units * width * plan.descends + _ENTRY * d * width * (plan.learn == "matrix")


def noise_capacity(problem: Problem, plan: UnitPlan) -> float:
    """Their number, as a share of that which could fit all the noise."""
    return _ROWS_PER_COORDINATE * count_coordinates(problem, plan) / problem.rows.shape[0]


def may_be_noise(problem: Problem, plan: UnitPlan, settings: Settings, solution: Solution) -> bool:
    """Whether it has gained no more than its coordinates could from noise alone.

    A learned kernel is held against a constant. A fit that chooses its own reg is also held against
    fixed centres, since those may have left nothing but noise.
    """
    share = _NOISE_GAIN * count_coordinates(problem, plan) / problem.rows.shape[0]
    if plan.learn and solution.objective > (1 - share) * best_constant(problem, solution).objective:
        return True
    if not (problem.reg_is_open and problem.loss._quadratic) or share < _HARMLESS:
        return False
    kernels = [problem.kernel, solution.kernel] if plan.learn else [problem.kernel]
    work = solve_work(problem.at(solution), solution.centers, plan.n_units)
    if not settings.clock.allows(_SOLVES * len(kernels) * work):
        return False
    error, inner = data_term(problem, solution), settings.reseeded(0).inner(problem)
    return any(
        error > _left_by_chance(problem.but(kernel=kernel), plan.n_units, share, inner)
        for kernel in kernels
    )


def _left_by_chance(problem: Problem, n: int, share: float, settings: Settings) -> float:
    """The error of n fixed centres, less this share of it and their n worst rows.

    Where noise has a heavy tail, a unit gains most by giving itself to one row.
    """
    fixed = initial_solution(problem, UnitPlan(n, validation=LeaveOneOut()), settings, None)
    rows = settings.sample(problem.rows, _TAIL_ROWS)
    losses = problem.loss._pointwise().evaluate(fixed.function().predict(rows.X), rows.y)[0]
    worst = np.sort(rows.p * losses)[::-1][: n * len(losses) // problem.rows.shape[0]]
    tail = float(worst.sum()) / (dot(rows.p, losses) or 1.0)
    return (1 - share - tail) * data_term(problem, fixed)
