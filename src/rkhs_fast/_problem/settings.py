"""How hard a solver should try."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._runtime.clock import Clock
from .monitor import Monitor
from .problem import Problem
from .rows import Rows, Source


@dataclass(frozen=True)
class Settings:
    """None leaves `tol` or `max_iter` to the solver."""

    rng: np.random.Generator
    monitor: Monitor
    tol: float | None = None
    max_iter: int | None = None
    clock: Clock = field(default_factory=Clock)
    _samples: dict[tuple[int, int], tuple[Source, Rows]] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def inner(self, problem: Problem, tol: float | None = None) -> "Settings":
        """For a solve within an iteration, which the caller does not see."""
        return Settings(
            self.rng, Monitor(problem, clock=self.clock), tol, None, self.clock, self._samples
        )

    def hurried(self, share: float) -> "Settings":
        """With this share of the time left."""
        return self.but(clock=self.clock.part(share))

    def reseeded(self, seed: int) -> "Settings":
        """For a fit whose random choices owe nothing to what was done before it."""
        return self.but(rng=np.random.default_rng(seed), _samples={})

    def tolerance(self, default: float) -> float:
        return default if self.tol is None else self.tol

    def cap(self, default: int) -> int:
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
