"""A fit's history, callback, progress bar and deadline."""

import time
from collections.abc import Callable
from typing import Any

from .._model import KernelModel
from .._runtime.caching import cached_property
from .._runtime.clock import Clock
from .problem import Problem, Solution


class State:
    """What a callback is given after each iteration.

    Attributes
    ----------
    n_iter : int
    objective : float
    elapsed : float
        Seconds since the fit began.
    """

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
    """Solvers report each iteration to a monitor. `Monitor(problem)` only counts them."""

    def __init__(
        self,
        problem: Problem,
        callback: Callable[[State], Any] | None = None,
        bar: Any = None,
        clock: Clock | None = None,
    ) -> None:
        self._problem, self._callback, self._bar, self._clock = problem, callback, bar, clock
        self._start = time.perf_counter()
        self.history: list[float] = []
        self.stopped = False
        #: What stopped it, if it is `stopped`.
        self.reason = "callback"
        #: What a solution's true E exceeds the solver's by, if the solver sees a clipped y.
        self.surplus: Callable[[Solution], float] | None = None

    def report(self, objective: float, solution: Callable[[], Solution]) -> bool:
        """Record an iteration, and return whether to stop. `solution` may be called later."""
        if self.surplus is not None:
            objective += self.surplus(solution())
        self.history.append(float(objective))
        count, stated = len(self.history), float(objective + self._problem.floor)
        if self._bar is not None:
            self._bar.set_postfix_str(f"objective={stated:.6g}", refresh=False)
            self._bar.update()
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
