"""An n-unit fit that chooses its own reg or learns its kernel, guarded against overfitting.

`tuned_units` is the entry point. Centres that move and a kernel that is learned can fit the noise,
which the leave-one-out error of the weights does not see. If a fit has enough coordinates for that,
or may have done it, a trial with held-out rows settles the kernel and reg and when to stop (early
stopping). Otherwise the fit uses all the rows from the start.
"""

from dataclasses import replace

import numpy as np

from .._centers.global_search import global_search
from .._centers.loop import MAX_STEPS, Loop
from .._centers.plan import MIN_ROWS_TO_HOLD_OUT, HeldOut, LeaveOneOut, UnitPlan, provisional_reg
from .._centers.solve import initial_solution, move, solve_units
from .._data import Problem, Rows, Settings, Solution
from .._data.objective import best_constant, data_term
from .._linalg.dense import dot
from .._solvers.weights.solve import solve_weights, solve_work
from .records import draw_records, without_copies
from .unit_kernel import initial_kernel, with_tuned_lengths

#: The leave-one-out error does not see what moving centres have fitted. So at a `noise_capacity` of
#: 1, the largest reg within this share of the least error is taken. The share falls quickly with
#: more rows.
_LOO_SLACK = 0.005
#: A lead of this many standard errors is significant, even as the best of many steps.
_SIGNIFICANT_LEAD = 3.0
#: A held-out error that has risen by this factor from its minimum shows overfitting.
_OVERFITTING_RISE = 1.01
#: A trial takes up to this many rows, unless its coordinates need more. Copies of rows are removed
#: only from a problem of at most this many.
_MAX_TRIAL_ROWS = 1 << 16
#: A trial may always take this many rows for each coordinate.
_TRIAL_ROWS_PER_COORDINATE = 10
#: A trial may take this share of the time left.
_TRIAL_SHARE = 0.7

#: Centres can fit the noise if there are at most this many rows for each of their coordinates.
_ROWS_PER_COORDINATE = 5
#: An entry of a matrix moves every unit, so it counts as this many coordinates.
_COORDINATES_PER_ENTRY = 3
#: By fitting noise, c coordinates lower the error on m rows by a share of up to this times c / m.
_NOISE_GAIN = 3.0
#: What they gain on those rows they lose on new ones. A smaller share is not worth a second fit.
_HARMLESS_SHARE = 0.02
#: This many rows show how much of a loss lies in the worst of them.
_TAIL_ROWS = 1 << 16
#: Choosing fixed centres and their reg, to check a fit against, costs about this many solves.
_SOLVES_PER_CHECK = 10


def tuned_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """Run `solve_units` and any global search, choosing an open reg and guarding a learned kernel.

    A copy of a left-out row would give its target away, so each record is present only once until
    the last solve.
    """
    rows, tuned = problem.rows, plan.learn or problem.reg_is_open
    if not (tuned and isinstance(rows, Rows) and rows.shape[0] <= _MAX_TRIAL_ROWS):
        return _tuned(problem, plan, settings, start)
    sample = draw_records(rows, rows.shape[0], np.random.default_rng(0), problem.kernel)
    once, kept = without_copies(problem, sample, weighted=True)
    if once is problem:
        return _tuned(problem, plan, settings, start)
    plan = replace(plan, n_units=min(plan.n_units, len(kept) + len(start.weights if start else ())))
    found = _tuned(once, plan, settings, start and start.but(center_indices=None))
    indices = None if found.center_indices is None else kept[found.center_indices]
    whole = problem.at(found)
    final = solve_weights(whole, found.centers, settings.inner(whole), found)
    return final.but(center_indices=indices, stop_reason=found.stop_reason, solver=found.solver)


def _tuned(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    problem, plan = initial_kernel(problem, plan, settings, start)
    start = start and start.but(kernel=problem.kernel)
    enough_rows = problem.rows.shape[0] >= MIN_ROWS_TO_HOLD_OUT
    reg_needs_held_out = problem.reg_is_open and not problem.loss._quadratic
    hold_out = reg_needs_held_out or (
        (plan.learn or problem.reg_is_open) and noise_capacity(problem, plan) >= 1
    )
    if not (hold_out and enough_rows):
        posed = (
            problem.but(reg=provisional_reg(problem, settings)) if reg_needs_held_out else problem
        )
        solution = _on_all_rows(posed, plan, settings, start)
        finished = solution.stop_reason == "tolerance" and not _cut_short(settings)
        hold_out = enough_rows and finished and may_be_noise(problem, plan, settings, solution)
    if hold_out and enough_rows:
        solution, plan = (
            _with_held_out_rows(problem, plan, settings, start),
            replace(plan, learn=None),
        )
    if plan.search is None or settings.monitor.stopped:
        return solution
    return global_search(problem.at(solution), plan, settings, solution)


def _cut_short(settings: Settings) -> bool:
    return settings.monitor.stopped or settings.clock.cut_short


def _on_all_rows(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """A fit with no held-out rows. An open reg is chosen by the leave-one-out error."""
    if not problem.reg_is_open:
        return solve_units(problem, plan, settings, start)
    slack = _LOO_SLACK * min(noise_capacity(problem, plan), 1) ** 4
    solution = solve_units(problem, replace(plan, validation=LeaveOneOut(slack)), settings, start)
    if not plan.descends or _cut_short(settings):
        return solution
    final_plan = replace(plan, validation=LeaveOneOut())
    final = initial_solution(problem.at(solution), final_plan, settings.inner(problem), solution)
    return final.but(stop_reason=solution.stop_reason, solver=solution.solver)


def _with_held_out_rows(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """A trial on most of the rows settles the kernel and reg. All the rows then finish the fit."""
    if not plan.move:  # so that the centres are chosen among all the rows, and keep their indices
        usual = (
            problem.but(reg=provisional_reg(problem, settings)) if problem.reg_is_open else problem
        )
        start = initial_solution(usual, plan, settings.inner(problem), start)
    count = max(_MAX_TRIAL_ROWS, _TRIAL_ROWS_PER_COORDINATE * count_coordinates(problem, plan))
    judge = HeldOut(problem, settings, count)
    loop = _trial(judge, problem, plan, settings, start)
    lead = judge.lead(loop.best, best_constant(judge.kept, loop.best))
    if (
        plan.learn
        and lead < _SIGNIFICANT_LEAD
        and not (settings.monitor.stopped or settings.clock.is_up())
    ):
        # A kernel that is too wide cannot see a product of features, but the likelihood can.
        tuned = with_tuned_lengths(problem, plan, settings)
        again = _trial(judge, tuned, plan, settings, start and start.but(kernel=tuned.kernel))
        problem, loop = (tuned, again) if judge.lead(again.best, loop.best) > 1 else (problem, loop)
    best = loop.best.but(center_indices=start.center_indices if start and not plan.move else None)
    if settings.monitor.stopped or settings.clock.is_up():
        return best
    overfits = loop.last_score > _OVERFITTING_RISE * loop.best_score
    steps_left = settings.cap(MAX_STEPS) - loop.steps
    safe = (
        steps_left
        and problem.loss._quadratic
        and not overfits
        and noise_capacity(problem, plan) < 1
    )
    if safe and not (problem.reg_is_open and may_be_noise(problem, plan, settings, loop.best)):
        free, rest = problem.but(kernel=best.kernel), replace(settings, max_iter=steps_left)
        return _on_all_rows(free, replace(plan, explore=False), rest, best)
    steps = min(steps_left, loop.best_at // 4) if overfits else steps_left
    final = UnitPlan(plan.n_units, move=plan.move and steps > 0, gain=plan.gain, explore=False)
    final_settings = replace(settings, max_iter=steps) if final.move else settings.inner(problem)
    solution = solve_units(
        problem.at(best), final, final_settings if plan.descends else settings, best
    )
    if not plan.descends or (steps_left and not overfits):
        return solution
    return solution.but(stop_reason="validation" if steps_left else "max_iter")


def _trial(
    judge: HeldOut, problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Loop:
    """A fit to the judge's kept rows. The error on its held-out rows guides the fit and ends it."""
    kept, seed = judge.kept.but(kernel=problem.kernel), int(settings.rng.integers(1 << 62))
    settings = settings.reseeded(seed).with_time_share(_TRIAL_SHARE)
    plan = replace(plan, validation=judge if problem.reg_is_open else None, explore=True)
    initial_plan, posed = plan, kept
    if plan.validation and plan.descends and not problem.loss._quadratic:
        # The descent will choose reg, so a provisional one serves for the initial solution.
        initial_plan = replace(plan, validation=None)
        posed = kept.but(reg=provisional_reg(kept, settings))
    first = initial_solution(posed, initial_plan, settings.inner(problem, 1e-6), start)
    loop = Loop(first, judge, settings.monitor, max_steps=settings.cap(MAX_STEPS))
    if plan.descends and not settings.monitor.stopped:
        move(loop, kept, plan, settings, first)
    return loop


def count_coordinates(problem: Problem, plan: UnitPlan) -> int:
    """The effective number of coordinates that are optimised, apart from the weights."""
    d, (_, matrix) = problem.rows.shape[1], problem.kernel._unmapped()
    width = d if matrix is None else min(matrix.shape)
    return plan.n_units * width * plan.descends + _COORDINATES_PER_ENTRY * d * width * (
        plan.learn == "matrix"
    )


def noise_capacity(problem: Problem, plan: UnitPlan) -> float:
    """The number of coordinates, as a share of the number that could fit all the noise."""
    return _ROWS_PER_COORDINATE * count_coordinates(problem, plan) / problem.rows.shape[0]


def may_be_noise(problem: Problem, plan: UnitPlan, settings: Settings, solution: Solution) -> bool:
    """Whether the solution has gained no more than its coordinates could gain from noise alone.

    A learned kernel is compared with a constant. A fit that chooses its own reg is also compared
    with fixed centres, since those may have left nothing but noise.
    """
    share = _NOISE_GAIN * count_coordinates(problem, plan) / problem.rows.shape[0]
    if plan.learn and solution.objective > (1 - share) * best_constant(problem, solution).objective:
        return True
    if not (problem.reg_is_open and problem.loss._quadratic) or share < _HARMLESS_SHARE:
        return False
    kernels = [problem.kernel, solution.kernel] if plan.learn else [problem.kernel]
    work = solve_work(problem.at(solution), solution.centers, plan.n_units)
    if not settings.clock.allows(_SOLVES_PER_CHECK * len(kernels) * work):
        return False
    error, inner = data_term(problem, solution), settings.reseeded(0).inner(problem)
    return any(
        error > _error_after_overfitting(problem.but(kernel=kernel), plan.n_units, share, inner)
        for kernel in kernels
    )


def _error_after_overfitting(problem: Problem, n: int, share: float, settings: Settings) -> float:
    """The error that n fixed centres could reach by fitting noise alone.

    It is their error, less this `share` of it and less the part in their n worst rows. Where the
    noise has a heavy tail, a unit gains most by fitting a single row.
    """
    fixed = initial_solution(problem, UnitPlan(n, validation=LeaveOneOut()), settings, None)
    rows = settings.sample(problem.rows, _TAIL_ROWS)
    losses = problem.loss._pointwise().evaluate(fixed.function().predict(rows.X), rows.y)[0]
    worst = np.sort(rows.p * losses)[::-1][: n * len(losses) // problem.rows.shape[0]]
    tail = float(worst.sum()) / (dot(rows.p, losses) or 1.0)
    return (1 - share - tail) * data_term(problem, fixed)
