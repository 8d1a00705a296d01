"""A solver's `Settings`, and the `Monitor` to which it reports its iterations."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._model import KernelModel
from .._runtime.clock import Clock
from .._runtime.deferred import cached_property
from .._runtime.progress import Progress
from .problem import Problem, Solution
from .rows import Rows, Source


class State:
    """What a callback is given after each iteration.

    Attributes
    ----------
    n_iter : int
        The number of iterations so far.
    objective : float
        The objective after this iteration.
    elapsed : float
        Seconds since the fit began.
    """

    __module__ = "rkhs_fast"

    def __init__(
        self, n_iter: int, objective: float, elapsed: float, build: Callable[[], KernelModel]
    ) -> None:
        self.n_iter, self.objective, self.elapsed = n_iter, objective, elapsed
        self._build = build

    @cached_property
    def model(self) -> KernelModel:
        """The model at this iteration, built when first asked for."""
        return self._build()


class Monitor:
    """Records a solver's iterations, and passes them to the callback and the progress bar.

    It tells the solver to stop if the callback or the clock says so. `Monitor(problem)` only
    records.
    """

    def __init__(
        self,
        problem: Problem,
        callback: Callable[[State], Any] | None = None,
        bar: Progress | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._problem, self._callback, self._bar, self._clock = problem, callback, bar, clock
        self._start = time.perf_counter()
        self.history: list[float] = []
        self.stopped = False
        #: If the fit is `stopped`, this says why: "callback" or "time".
        self.reason = "callback"
        #: If the solver sees a clipped y, this gives what to add to its E to get the true E.
        self.surplus: Callable[[Solution], float] | None = None

    def report(self, objective: float, solution: Callable[[], Solution]) -> bool:
        """Record an iteration, and return whether to stop. `solution` may be called later."""
        if self.surplus is not None:
            objective += self.surplus(solution())
        self.history.append(float(objective))
        count = len(self.history)
        stated = float(objective + self._problem.floor)
        if self._bar is not None:
            self._bar.step(objective=stated)
        if self._callback is not None and not self.stopped:

            def build() -> KernelModel:
                current = solution().but(stop_reason="callback", objective=objective)
                return self._problem.model(current, self.history[:count])

            state = State(count, stated, time.perf_counter() - self._start, build)
            self.stopped = bool(self._callback(state))
        if self._clock is not None and not self.stopped and self._clock.is_up():
            self.stopped, self.reason = True, "time"
        return self.stopped

    def record(self, solution: Solution) -> bool:
        return self.report(solution.objective, lambda: solution)


@dataclass(frozen=True)
class Settings:
    """What a solver needs beside the problem. A `tol` or `max_iter` of None means its default."""

    rng: np.random.Generator
    monitor: Monitor
    tol: float | None = None
    max_iter: int | None = None
    clock: Clock = field(default_factory=Clock)
    _samples: dict[tuple[int, int], tuple[Source, Rows]] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def inner(self, problem: Problem, tol: float | None = None) -> "Settings":
        """The settings for a solve within one iteration, whose own iterations are not reported."""
        return Settings(
            self.rng, Monitor(problem, clock=self.clock), tol, None, self.clock, self._samples
        )

    def with_time_share(self, share: float) -> "Settings":
        """The settings with a clock that has only this share of the time left."""
        return self.but(clock=self.clock.part(share))

    def reseeded(self, seed: int) -> "Settings":
        """The settings with a new generator and no samples, so earlier draws have no effect."""
        return self.but(rng=np.random.default_rng(seed), _samples={})

    def tolerance(self, default: float) -> float:
        return default if self.tol is None else self.tol

    def cap(self, default: int) -> int:
        """The limit on iterations."""
        return default if self.max_iter is None else self.max_iter

    @property
    def exhausted(self) -> bool:
        """Whether the caller's `max_iter` has been reached."""
        return self.max_iter is not None and len(self.monitor.history) >= self.max_iter

    def sample(self, source: Source, count: int) -> Rows:
        """A sample of the rows, drawn once for the whole fit."""
        key = id(source), count
        if key not in self._samples:
            self._samples[key] = source, source.sample(count, self.rng).rows
        return self._samples[key][1]
