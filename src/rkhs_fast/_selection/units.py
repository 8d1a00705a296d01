"""An n-unit fit whose reg, widths or form of kernel are left to it."""

from dataclasses import replace
from functools import partial

import numpy as np

from .._centers.beginning import begin, middling_reg
from .._centers.loop import MAX_STEPS
from .._centers.plan import Plan
from .._centers.search import search
from .._centers.solve import solve_units
from .._centers.sweep import pays
from .._problem import Problem, Rows, Settings, Solution
from .._weights.solve import solve_weights
from .chance import count_coordinates, freedom, may_be_noise
from .held_out import LEAST_ROWS, HeldOut, TrialFit
from .reg import left_out_reg
from .sample import draw, without_copies
from .shapes import from_data, shapes, well_started

#: Leave-one-out error does not see what the centres have fitted. At a `freedom` of 1, the largest
#: reg within this share of the least error is taken. It falls quickly with more rows.
_EQUALLY_WELL = 0.005
#: While no trial has found a signal, another starts at each of these shares of the usual widths. A
#: kernel that is too wide cannot see a product of several features, and learns the noise instead.
_NARROWER = (1 / 2, 1 / 3, 1, 1 / 2)
#: A gain of this many standard errors is not chance, though it is the best of many steps. A further
#: start needs the second number, being also the best of many starts.
_SURE, _SURER = 3.0, 5.0
#: Trials take up to this many rows, or the second number for each coordinate.
_TRIAL_ROWS, _TRIAL_ROWS_PER_COORDINATE = 1 << 16, 10
#: In a race every form takes this many steps. It goes on if its error is within the first factor of
#: the best, and the second of every richer form's, since the richer gain most from more steps.
_HEAT, _CONTENDING, _OUTDONE = 12, 1.25, 1.05
#: The share of the time left for the trials' first round, and then for their second.
_HEAT_SHARE, _TRIAL_SHARE = 0.5, 0.7


def tuned_units(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None
) -> Solution:
    """`solve_units` and any search, with an open reg chosen, and learned widths guarded.

    A copy of a row would give it away when it is left out, so each record is there once until the
    last solve.
    """
    rows, tuned = problem.rows, plan.learn or problem.reg_is_open
    if not (tuned and isinstance(rows, Rows) and rows.shape[0] <= _TRIAL_ROWS):
        return _tuned(problem, plan, settings, start)
    sample = draw(rows, rows.shape[0], np.random.default_rng(0), problem.kernel)
    once, kept = without_copies(problem, sample, weighted=True)
    if once is problem:
        return _tuned(problem, plan, settings, start)
    plan = replace(plan, n_units=min(plan.n_units, len(kept) + len(start.weights if start else ())))
    found = _tuned(once, plan, settings, start and start.but(center_indices=None))
    indices = None if found.center_indices is None else kept[found.center_indices]
    final = solve_weights(whole := problem.at(found), found.centers, settings.inner(whole), found)
    return final.but(center_indices=indices, stop_reason=found.stop_reason, solver=found.solver)


def _tuned(problem: Problem, plan: Plan, settings: Settings, start: Solution | None) -> Solution:
    forms = [(well_started(*form, settings, start), form[1]) for form in shapes(problem, plan)]
    (problem, plan), m = forms[0], problem.rows.shape[0]
    walked = problem.reg_is_open and not problem.loss._quadratic
    guarded = (plan.learn or problem.reg_is_open) and freedom(problem, plan) >= 1
    if m >= LEAST_ROWS and (len(forms) > 1 or walked or guarded):
        solution, plan = _judged(forms, settings, start), replace(plan, learn=None)
    else:
        problem = problem.but(reg=middling_reg(problem, settings)) if walked else problem
        solution = _unguarded(problem, plan, settings, _under(problem, start))
        finished = solution.stop_reason == "tolerance" and not _cut_short(settings)
        if finished and m >= LEAST_ROWS and may_be_noise(problem, plan, settings, solution):
            solution, plan = _judged(forms, settings, start), replace(plan, learn=None)
    if plan.search is None or settings.monitor.stopped:
        return solution
    return search(problem.at(solution), plan, settings, solution)


def _under(problem: Problem, start: Solution | None) -> Solution | None:
    return start and start.but(kernel=problem.kernel)


def _cut_short(settings: Settings) -> bool:
    return settings.monitor.stopped or settings.clock.cut_short


def _unguarded(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None
) -> Solution:
    if not problem.reg_is_open:
        return solve_units(problem, plan, settings, start)
    slack = _EQUALLY_WELL * min(freedom(problem, plan), 1) ** 4
    solution = solve_units(
        problem, replace(plan, choose_reg=partial(left_out_reg, slack=slack)), settings, start
    )
    if not plan.descends or _cut_short(settings):
        return solution
    closing = replace(plan, choose_reg=left_out_reg)
    final = begin(problem.at(solution), closing, settings.inner(problem), solution)
    return final.but(stop_reason=solution.stop_reason, solver=solution.solver)


def _judged(
    forms: list[tuple[Problem, Plan]], settings: Settings, start: Solution | None
) -> Solution:
    """Trials on most of the rows settle the kernel and reg. All the rows then finish the fit."""
    (problem, plan), cap = forms[-1], settings.cap(MAX_STEPS)
    if not plan.move:  # so that the centres are chosen among all the rows, and keep their indices
        usual = problem.but(reg=middling_reg(problem, settings)) if problem.reg_is_open else problem
        start = begin(usual, plan, settings.inner(problem), _under(problem, start))
    count = max(_TRIAL_ROWS, _TRIAL_ROWS_PER_COORDINATE * count_coordinates(problem, plan))
    judge = HeldOut(problem, settings, count)
    trial = _best_trial(judge, forms, settings, start)
    for share in _NARROWER if plan.learn and judge.lead(trial.loop.best) < _SURE else ():
        if settings.monitor.stopped or settings.clock.is_up():
            break
        fresh = [
            (each.but(kernel=from_data(each, its, settings, share)), its) for each, its in forms
        ]
        if judge.lead((again := _best_trial(judge, fresh, settings, start)).loop.best) > _SURER:
            trial = again
            break
    (problem, plan), loop = (trial.problem, trial.plan), trial.loop
    best = loop.best.but(center_indices=start.center_indices if start and not plan.move else None)
    if settings.monitor.stopped or settings.clock.is_up():
        return best

    overfits, left = trial.has_risen, cap - loop.steps
    if left and problem.loss._quadratic and trial.is_safe(settings):
        free = problem.but(kernel=best.kernel)
        return _unguarded(
            free, replace(plan, explore=False), replace(settings, max_iter=left), best
        )
    steps = min(left, loop.best_at // 4) if overfits else left
    final = Plan(plan.n_units, move=plan.move and steps > 0, gain=plan.gain, explore=False)
    closing = replace(settings, max_iter=steps) if final.move else settings.inner(problem)
    solution = solve_units(problem.at(best), final, closing if plan.descends else settings, best)
    if not plan.descends or (left and not overfits):
        return solution
    return solution.but(stop_reason="validation" if left else "max_iter")


def _best_trial(
    judge: HeldOut, forms: list[tuple[Problem, Plan]], settings: Settings, start: Solution | None
) -> TrialFit:
    """The forms get the same random numbers, so each fares as it would have alone."""
    cap, seed = settings.cap(MAX_STEPS), int(settings.rng.integers(1 << 62))
    # Without a sweep the first steps say little of the last, and whole trials are cheap.
    raced = len(forms) > 1 and pays(judge.kept, forms[0][1].n_units)
    clock = settings.clock.part(_HEAT_SHARE if raced else _TRIAL_SHARE)
    trials: list[TrialFit] = []
    for problem, plan in forms:
        if trials and (settings.monitor.stopped or clock.is_up()):
            break
        own = settings.reseeded(seed).but(clock=clock.part(1 / (len(forms) - len(trials))))
        trials.append(TrialFit(judge, problem, plan, own, _under(problem, start)))
        if plan.descends and not settings.monitor.stopped:
            trials[-1].run(own.clock, min(_HEAT, cap) if raced else cap)
    scores = [trial.loop.best_score for trial in trials]
    trials = [
        trial
        for at, trial in enumerate(trials)
        if scores[at] <= min(_CONTENDING * min(scores), _OUTDONE * min(scores[at:]))
    ]
    # A rise within a heat is often a passing one, so only the whole trial can confirm it.
    if raced and (len(trials) > 1 or not trials[0].is_safe(settings)):
        clock = settings.clock.part(_TRIAL_SHARE)
        for done, trial in enumerate(trials):
            if not settings.monitor.stopped:
                trial.run(clock.part(1 / (len(trials) - done)), cap)
    best = trials[0]
    for richer in trials[1:]:
        best = richer if judge.lead(richer.loop.best, best.loop.best) > 1 else best
    return best
