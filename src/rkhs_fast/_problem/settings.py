"""How hard a solver should try."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .monitor import Monitor
from .problem import Problem


@dataclass(frozen=True)
class Settings:
    """None leaves `tol` or `max_iter` to the solver."""

    rng: np.random.Generator
    monitor: Monitor
    tol: float | None = None
    max_iter: int | None = None

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def inner(self, problem: Problem, tol: float | None = None) -> "Settings":
        """For a solve within an iteration, which the caller does not see."""
        return Settings(self.rng, Monitor(problem), tol)

    def tolerance(self, default: float) -> float:
        return default if self.tol is None else self.tol

    def cap(self, default: int) -> int:
        return default if self.max_iter is None else self.max_iter
