"""Fits of n units that are judged on rows which their steps do not see.

Where the centres have enough freedom to fit the noise, E on the training rows rewards narrow
kernels, and leave-one-out error, which does not see that the centres moved, rewards a small reg.
"""

import functools
from dataclasses import replace

import numpy as np

from .._centers.beginning import begin, middling_reg
from .._centers.loop import Judge, Loop
from .._centers.plan import Plan
from .._centers.solve import move
from .._native.types import Array, Points
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import best_constant, data_term, sampled_height, valued
from .._problem.targets import moments
from .._runtime.clock import Clock
from .._weights.solve import solve_weights
from .._weights.spectrum import Spectrum
from .chance import freedom, may_be_noise
from .judge import z_score
from .reg import default_regs, least, walk

#: One row in this many is held out, and there must be at least two of those.
_PARTS = 5
LEAST_ROWS = 2 * _PARTS
#: Held-out errors that differ by less than this share count as equal, however many rows there are.
_LEAST_SLACK = 0.002
#: Where each reg costs a solve: the places on the grid between trials, and the solves' tolerance.
_STRIDE, _ROUGH = 3, 1e-3
#: A held-out error that has risen by this factor from its least shows overfitting.
_RISEN = 1.01


class HeldOut(Judge):
    """Splits up to `count` of a problem's rows, and scores by the loss on the smaller part."""

    #: A held-out error is uneven, and often falls again after a long pause.
    patience = 40

    def __init__(self, problem: Problem, settings: Settings, count: int) -> None:
        rows = problem.rows.sample(count, settings.rng).rows
        order = settings.rng.permutation(m := rows.shape[0])
        parts = [rows[np.sort(part)] for part in np.split(order, [m - max(m // _PARTS, 1)])]
        kept, self._held = (Rows.normalised(part.X, part.y, part.weight) for part in parts)
        self._problem, self._settings = problem, settings
        self.kept = problem.but(rows=kept, moments=moments(kept))

    @property
    def n_rows(self) -> int:
        """Those that are held out."""
        return self._held.shape[0]

    def score(self, solution: Solution) -> float:
        return data_term(self._problem.but(rows=self._held), solution)

    def _losses(self, solution: Solution) -> Array:
        f = solution.function().predict(self._held.X)
        return np.asarray(self._problem.loss._pointwise().evaluate(f, self._held.y)[0])

    def lead(self, solution: Solution, other: Solution | None = None) -> float:
        """By how many standard errors it beats another, or else the best constant."""
        other = other or best_constant(self.kept, solution)
        return z_score(self._losses(other) - self._losses(solution), self._held.p)

    def compares(self, first: Solution, second: Solution) -> bool:
        return True

    def shown(self, solution: Solution, score: float) -> Solution:
        bare = solution.but(center_indices=None, multipliers=None, gap=None, sums=None)
        return valued(self._problem.at(solution), bare)

    def choose_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        """For a problem on the kept rows."""
        if not problem.loss._quadratic:
            return self._walked_reg(problem, centers, near)
        spectrum = Spectrum(problem, centers)
        regs = default_regs(spectrum.scale)
        # Tuning one number to some rows lowers their error by about 1 / their count, by chance.
        slack = max(1 / self.n_rows, _LEAST_SLACK)
        return least(regs, spectrum.error_on(self._held, regs), slack)

    def _walked_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        regs = default_regs(sampled_height(problem, self._settings))
        first = middling_reg(problem, self._settings) if near is None else near.reg
        start = int(np.abs(np.log(regs) - np.log(max(first, regs[0]))).argmin())

        @functools.cache
        def error(step: int) -> float:
            nonlocal near
            if not 0 <= start + step < len(regs):
                return np.inf
            trial = problem.but(reg=float(regs[start + step]))
            near = solve_weights(trial, centers, self._settings.inner(trial, _ROUGH), near)
            return self.score(near)

        return float(regs[start + walk(lambda new, old: error(new) < 0.999 * error(old), _STRIDE)])


class TrialFit:
    """A fit on a judge's kept rows, which can be run for some steps and then taken further."""

    def __init__(
        self,
        judge: HeldOut,
        problem: Problem,
        plan: Plan,
        settings: Settings,
        start: Solution | None,
    ) -> None:
        self.problem, self.plan = problem, plan
        self._kept = judge.kept.but(kernel=problem.kernel)
        chooser = judge.choose_reg if problem.reg_is_open else None
        self._plan = replace(plan, choose_reg=chooser, explore=True)
        kept, opening = self._kept, self._plan
        if chooser and plan.descends and not problem.loss._quadratic:  # the descent will choose
            kept, opening = kept.but(reg=middling_reg(kept, settings)), plan
        first = begin(kept, opening, settings.inner(problem, _ROUGH**2), start)
        self.loop = Loop(first, judge, settings.monitor)
        self.solver, self._settings = first.solver, settings
        self._may_be_noise: bool | None = None  # costs whole fits, so it is kept until the next run

    @property
    def has_risen(self) -> bool:
        return self.loop.last_score > _RISEN * self.loop.best_score

    def is_safe(self, settings: Settings) -> bool:
        """Whether it can go on without rows that are held out.

        With a given reg, E is minimised as asked unless those rows have shown overfitting.
        """
        problem, plan = self.problem, self.plan
        if self.has_risen or freedom(problem, plan) >= 1:
            return False
        if problem.reg_is_open and self._may_be_noise is None:
            self._may_be_noise = may_be_noise(problem, plan, settings, self.loop.best)
        return not self._may_be_noise

    def run(self, clock: Clock, steps: int) -> None:
        """Until it has taken this many steps in all, or has ended."""
        loop = self.loop
        if not loop.steps or (loop.reason in ("max_iter", "time") and loop.steps < steps):
            loop.resume(steps)
            self._may_be_noise = None
            settings = self._settings.but(clock=clock)
            self.solver = move(loop, self._kept, self._plan, settings, loop.last)
            self._plan = replace(self._plan, explore=False)
