"""Choosing reg and the length scale of an n-unit fit.

Where the centres have enough freedom to fit the noise, E on the training rows rewards narrow
kernels, and leave-one-out error, which does not see that the centres moved, rewards a small reg.
A fifth of the rows is then held out to judge both.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from .._centers.beginning import begin
from .._centers.loop import MAX_STEPS, Judge, Loop
from .._centers.plan import Plan
from .._centers.search import search
from .._centers.solve import move, solve_units
from .._native.types import Points
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import data_term, valued
from .._problem.targets import moments
from .._weights.spectrum import Spectrum
from .reg import best_reg, default_regs, least

#: Leave-one-out errors that differ by less than this share are within each other's noise. Among
#: them, the largest reg gives the easiest descent.
_EQUALLY_WELL = 0.005
#: The same for held-out errors, however many rows are held out.
_LEAST_SLACK = 0.002
#: Centres can fit the noise if there are at most this many rows for each of their coordinates.
_ROWS_PER_COORDINATE = 5
#: One row in this many is held out, and there must be at least two of those.
_PARTS = 5
#: A held-out error that has risen by this factor from its least shows overfitting.
_RISEN = 1.01


def tuned_units(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None
) -> Solution:
    """`solve_units` and any search, with an open reg chosen, and learned scales guarded."""
    m, d = problem.rows.shape
    open_reg, choose = problem.reg_is_open, partial(_left_out_reg, slack=0.0)
    closing = replace(plan, choose_reg=choose if open_reg else None)
    if not plan.descends:
        return solve_units(problem, closing, settings, start)
    if (
        plan.learn_scale or open_reg
    ) and 2 * _PARTS <= m <= _ROWS_PER_COORDINATE * plan.n_units * d:
        solution = _guarded(problem, closing, settings, start)
        plan = replace(plan, learn_scale=False)
    elif open_reg:
        firm = replace(plan, choose_reg=partial(_left_out_reg, slack=_EQUALLY_WELL))
        solution = solve_units(problem, firm, settings, start)
        if not settings.monitor.stopped:
            final = begin(problem.at(solution), closing, settings.inner(problem), solution)
            solution = final.but(stop_reason=solution.stop_reason, solver=solution.solver)
    else:
        solution = solve_units(problem, plan, settings, start)
    if plan.search is None or settings.monitor.stopped:
        return solution
    return search(problem.at(solution), plan, settings, solution)


def _left_out_reg(problem: Problem, centers: Points, slack: float) -> float:
    return best_reg(Spectrum(problem, centers), slack)


class _HeldOut(Judge):
    """Scores by the loss on rows that the steps do not see."""

    patience = 15

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        rows = problem.rows.sample(problem.rows.shape[0], rng).rows
        order = rng.permutation(m := rows.shape[0])
        parts = [rows[np.sort(part)] for part in np.split(order, [m - m // _PARTS])]
        kept, self._held = (Rows.normalised(part.X, part.y, part.weight) for part in parts)
        self._problem, self.kept = problem, problem.but(rows=kept, moments=moments(kept))

    def score(self, solution: Solution) -> float:
        return data_term(self._problem.but(rows=self._held), solution)

    def compares(self, first: Solution, second: Solution) -> bool:
        return True

    def shown(self, solution: Solution, score: float) -> Solution:
        bare = solution.but(center_indices=None, multipliers=None, gap=None, sums=None)
        return valued(self._problem.at(solution), bare)

    def choose_reg(self, problem: Problem, centers: Points) -> float:
        spectrum = Spectrum(problem, centers)
        regs = default_regs(spectrum.scale)
        # Tuning one number to some rows lowers their error by about 1 / their count, by chance.
        slack = max(1 / self._held.shape[0], _LEAST_SLACK)
        return least(regs, spectrum.error_on(self._held, regs), slack)


def _guarded(problem: Problem, plan: Plan, settings: Settings, start: Solution | None) -> Solution:
    if not plan.move:  # so that the centres are chosen among all the rows, and keep their indices
        start = begin(problem, plan, settings.inner(problem), start)
    judge, cap = _HeldOut(problem, settings.rng), settings.cap(MAX_STEPS)
    first = begin(judge.kept, plan, settings.inner(problem), start)
    loop = Loop(first, judge, settings.monitor, max_steps=cap)
    trial = replace(plan, choose_reg=plan.choose_reg and judge.choose_reg, explore=True)
    move(loop, judge.kept, trial, settings, first)
    best = loop.best.but(center_indices=start.center_indices if start and not plan.move else None)
    if loop.reason == "callback":
        return best

    # The scale and reg are settled. All the rows now place the centres, if more steps do no harm.
    overfits, left = loop.last_score > _RISEN * loop.best_score, cap - loop.steps
    steps = min(left, loop.best_at // 4) if overfits else left
    final = Plan(plan.n_units, move=plan.move and steps > 0, gain=plan.gain, explore=False)
    closing = replace(settings, max_iter=steps) if final.move else settings.inner(problem)
    solution = solve_units(problem.at(best), final, closing, best)
    if left and not overfits:
        return solution
    return solution.but(stop_reason="validation" if left else "max_iter")
