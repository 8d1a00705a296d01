"""The one loop of every descent, search and growth.

A stepper is any iterator of solutions. The loop shows each to a judge, keeps the best, reports it,
and applies the one rule for stopping.

What the caller asked of an n-unit fit.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from .._data import Monitor, Problem, Solution
from .._data.objective import valued
from .._runtime.clock import TimeUp

#: The share of E that a window of steps must gain by default, and the default cap on steps.
GAIN, MAX_STEPS = 1e-3, 2000
#: Single steps of L-BFGS gain too unevenly to be judged alone.
_WINDOW = 10
#: Past this many steps the share grows in proportion, so that a slow crawl ends too.
_YOUTH = 50


class Criterion:
    """Scores a solution by its own objective. Lower is better."""

    #: The steps without a better score that end a run, unless half the best one's age is more.
    patience = math.inf

    def score(self, solution: Solution) -> float:
        return solution.objective

    def compares(self, first: Solution, second: Solution) -> bool:
        """Whether two scores measure the same thing. If not, the later solution stands."""
        return first.reg == second.reg

    def shown(self, solution: Solution, score: float) -> Solution:
        """The solution as the caller is to see it."""
        return solution


class TrueLoss(Criterion):
    """Scores by a problem's E, for steps that lower a smoothed one."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def score(self, solution: Solution) -> float:
        if not self.problem.loss._kinked:
            return solution.objective
        return valued(self.problem.at(solution), solution).objective

    def shown(self, solution: Solution, score: float) -> Solution:
        return solution if score == solution.objective else solution.but(objective=score)


class Loop:
    """It may be given several steppers in turn, and is over once it has a `reason`."""

    def __init__(
        self,
        start: Solution,
        judge: Criterion | None = None,
        monitor: Monitor | None = None,
        *,
        max_steps: float = MAX_STEPS,
        goal: float = -math.inf,
    ) -> None:
        self._judge, self._monitor = judge or Criterion(), monitor
        self._max_steps, self._goal = max_steps, goal
        self.last, self.last_score = start, self._judge.score(start)
        self.best, self.best_score = self._judge.shown(start, self.last_score), self.last_score
        self.steps = self.best_at = 0
        self.reason: str | None = "tolerance" if self.last_score <= goal else None
        self._values: list[float] = []

    def run(
        self, stepper: Iterator[Solution], gain: float | None = None, most: int | None = None
    ) -> bool:
        """Take up to `most` steps. False means that there is no use in more of this stepper's.

        With `gain`, that is so once a window of steps lowers its objective by less than that share.
        """
        until = self.steps + (most or math.inf)
        for found in islice(stepper, 0 if self.reason else most):
            self._take(found)
            if self.reason or (gain is not None and self._has_levelled(gain)):
                return False
        return self.steps == until

    @contextmanager
    def while_time_lasts(self) -> Iterator[None]:
        """Work that runs out of time ends the loop, which keeps the best that it has seen."""
        try:
            yield
        except TimeUp:
            self.reason = "time"

    @property
    def interrupted(self) -> bool:
        return self.reason in ("callback", "time")

    def set_out(self, start: Solution) -> None:
        """Measure progress afresh, from a point that the next stepper starts at."""
        self._values.clear()
        self._consider(start)

    def least_gain(self, gain: float) -> float:
        return gain * max(1, self.steps / _YOUTH)

    def _has_levelled(self, gain: float) -> bool:
        values = self._values
        bar = self.least_gain(gain) * abs(values[-1])  # a rounded kink can make E negative
        return len(values) > _WINDOW and values[-1 - _WINDOW] - values[-1] <= bar

    def _consider(self, found: Solution) -> None:
        judge = self._judge
        self.last, self.last_score = found, judge.score(found)
        self._values.append(found.objective)
        if self.last_score < self.best_score or not judge.compares(self.best, found):
            self.best = judge.shown(found, self.last_score)
            self.best_score, self.best_at = self.last_score, self.steps

    def _take(self, found: Solution) -> None:
        self.steps += 1
        self._consider(found)
        if self._monitor is not None and self._monitor.record(self.best):
            self.reason = self._monitor.reason
        elif self.last_score <= self._goal:
            self.reason = "tolerance"
        elif self.steps >= self._max_steps:
            self.reason = "max_iter"
        elif self.steps - self.best_at >= max(self._judge.patience, self.best_at // 2):
            self.reason = "validation"
