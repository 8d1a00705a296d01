"""Iterative refinement, with preconditioned conjugate gradients as its inner solver.

Both square-loss solvers use it: the exact one, and the one for given centres. The residual that
conjugate gradients update drifts from the true residual. So each run is followed by a check of the
true residual, and a new run starts from there, until the error is small or stops falling.
"""

import math
from typing import NamedTuple, Protocol

from .._data import Settings, Solution
from .._linalg.cg import Iterate, Operator, conjugate_gradients
from .._native.types import Array

#: A run must divide the squared error by this, or else rounding is taken to be all that is left.
_MIN_PROGRESS = 4


class Checked(NamedTuple):
    """An iterate, with what its true residual shows."""

    solution: Solution
    residual: Array
    #: A squared error, in the system's own measure.
    error: float
    converged: bool
    #: Whether rounding alone could explain the error.
    is_rounding: bool = False


class RidgeSystem(Protocol):
    """A positive definite system A x = b, which can turn any x into a model's `Solution`."""

    def apply(self, x: Array) -> Array:
        """The product A x."""

    def precondition(self, residual: Array) -> Array:
        """An approximation of A^-1 times the residual."""

    def estimate(self, start: Iterate, now: Iterate) -> tuple[Solution, bool]:
        """The solution at `now`, and whether the run's updated residual seems small enough."""

    def check(self, x: Array, residual: Array | None) -> Checked:
        """Judge x by its true residual, which the caller passes if it has it."""


def refine(
    system: RidgeSystem,
    x: Array,
    residual: Array | None,
    settings: Settings,
    max_steps: int,
    in_float32: Operator | None = None,
) -> Checked:
    """Iterate from x, and return the last iterate, with a `stop_reason` in its solution.

    An x without its `residual` came from a direct solve, so it is checked before any step. The
    first run takes its products from `in_float32`, if that is given.
    """
    monitor, steps, previous = settings.monitor, 0, math.inf
    while True:
        used_float32 = in_float32 is not None and residual is not None
        if residual is not None:
            run = conjugate_gradients(system.apply, system.precondition, x, residual, in_float32)
            now = start = next(run)
            in_float32 = None
            for now in run:
                steps += 1
                solution, is_near = system.estimate(start, now)
                if is_near or steps >= max_steps or monitor.record(solution) or settings.exhausted:
                    break
            # The residual has not yet drifted after a single step in float64.
            drifted = steps > (0 if used_float32 else 1)
            x, residual = now.x, None if drifted else now.residual
        found = system.check(x, residual)
        if not (settings.exhausted or monitor.stopped):
            monitor.record(found.solution)
        stalled = not (used_float32 or found.error < previous / _MIN_PROGRESS)
        ends = {
            "callback": monitor.stopped,
            "tolerance": found.converged,
            "max_iter": steps >= max_steps or settings.exhausted,
            "rounding": stalled or found.is_rounding,
        }
        for reason, reached in ends.items():
            if reached:
                return found._replace(solution=found.solution.but(stop_reason=reason))
        previous, residual = found.error, found.residual
