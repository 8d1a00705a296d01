"""How hard a solver should try."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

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
    _samples: dict[tuple[int, int], tuple[Source, Rows]] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def inner(self, problem: Problem, tol: float | None = None) -> "Settings":
        """For a solve within an iteration, which the caller does not see."""
        return self.but(monitor=Monitor(problem), tol=tol, max_iter=None)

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
