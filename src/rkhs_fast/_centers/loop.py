"""The loop that runs every descent, global search and growth of an n-unit model.

A stepper is any iterator of solutions. The loop scores each solution by a `Criterion`, keeps the
best, reports it to the monitor, and decides when to stop.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from .._data import Monitor, Problem, Solution
from .._data.objective import with_objective
from .._runtime.clock import TimeUp

#: By default, a window of steps must lower E by this share of it for a descent to go on.
GAIN = 1e-3
#: A loop takes at most this many steps by default.
MAX_STEPS = 2000
#: Progress is measured over this many steps, since single steps of L-BFGS gain too unevenly.
_WINDOW = 10
#: Past this many steps, the required gain grows in proportion to their number, so that a slow crawl
#: ends too.
_STEPS_AT_BASE_GAIN = 50


class Criterion:
    """Scores a solution by its own objective. Lower is better."""

    #: A run ends after this many steps without a better score, or after half as many as it took to
    #: reach the best score if that is more.
    patience = math.inf

    def score(self, solution: Solution) -> float:
        return solution.objective

    def comparable(self, first: Solution, second: Solution) -> bool:
        """Whether the solutions' scores measure the same thing. If not, the later one is kept."""
        return first.reg == second.reg

    def reported(self, solution: Solution, score: float) -> Solution:
        """The solution as the caller is to see it."""
        return solution


class TrueLoss(Criterion):
    """Scores by the problem's true E, for steps that lower a smoothed version of it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def score(self, solution: Solution) -> float:
        if not self.problem.loss._kinked:
            return solution.objective
        return with_objective(self.problem.at(solution), solution).objective

    def reported(self, solution: Solution, score: float) -> Solution:
        return solution if score == solution.objective else solution.but(objective=score)


class Loop:
    """Takes solutions from one stepper or several in turn, and keeps the best.

    The loop is over once it has a `reason`, which is the fit's stop reason. A score that is down to
    `goal` ends it.
    """

    def __init__(
        self,
        start: Solution,
        criterion: Criterion | None = None,
        monitor: Monitor | None = None,
        *,
        max_steps: float = MAX_STEPS,
        goal: float = -math.inf,
    ) -> None:
        self._criterion, self._monitor = criterion or Criterion(), monitor
        self._max_steps, self._goal = max_steps, goal
        self.last, self.last_score = start, self._criterion.score(start)
        self.best, self.best_score = (
            self._criterion.reported(start, self.last_score),
            self.last_score,
        )
        self.steps = self.best_at = 0
        self.reason: str | None = "tolerance" if self.last_score <= goal else None
        self._values: list[float] = []

    def run(
        self, stepper: Iterator[Solution], gain: float | None = None, n_steps: int | None = None
    ) -> bool:
        """Take up to `n_steps` steps, and return whether the stepper is worth running further.

        It is not if it is exhausted or the loop is over. With `gain`, nor is it once a window of
        steps lowers the objective by less than that share.
        """
        until = self.steps + (n_steps or math.inf)
        for found in islice(stepper, 0 if self.reason else n_steps):
            self._take(found)
            if self.reason or (gain is not None and self._has_stalled(gain)):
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

    def restart_at(self, start: Solution) -> None:
        """Measure progress afresh from `start`, where the next stepper begins."""
        self._values.clear()
        self._consider(start)

    def min_gain(self, gain: float) -> float:
        return gain * max(1, self.steps / _STEPS_AT_BASE_GAIN)

    def _has_stalled(self, gain: float) -> bool:
        values = self._values
        threshold = self.min_gain(gain) * abs(values[-1])  # a rounded kink can make E negative
        return len(values) > _WINDOW and values[-1 - _WINDOW] - values[-1] <= threshold

    def _consider(self, found: Solution) -> None:
        criterion = self._criterion
        self.last, self.last_score = found, criterion.score(found)
        self._values.append(found.objective)
        if self.last_score < self.best_score or not criterion.comparable(self.best, found):
            self.best = criterion.reported(found, self.last_score)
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
        elif self.steps - self.best_at >= max(self._criterion.patience, self.best_at // 2):
            self.reason = "validation"
