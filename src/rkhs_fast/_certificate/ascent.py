"""Multipliers from the exact solvers, run only as far as a certificate needs."""

import math
from collections.abc import Callable

import numpy as np

from .._exact.rows import balanced_weights
from .._exact.solve import solve_exact
from .._exact.square import summing_to_zero
from .._exact.system import KernelSystem
from .._linalg.cg import conjugate_gradients
from .._linalg.dense import dot
from .._native.types import Array
from .._problem import Monitor, Problem, Rows, Settings, Solution
from .._problem.multipliers import Multipliers

#: How far a lower bound of this value may still be from the optimum.
Slack = Callable[[float], float]

#: The preconditioner's rank, over the root of m. Building it then costs 36 m^2 multiply-adds, or a
#: few products with K, which is about as many as a certificate takes.
_RANK_PER_ROOT = 6
#: Up to this rank it costs next to nothing, and on few rows it is then exact.
_LEAST_RANK = 512
#: The solver's own tolerance, which is tight so that the slack is what ends it.
_TOLERANCE = 1e-9
#: The latest values from which the gain to come is extrapolated.
_WINDOW = 4


def ascend(
    problem: Problem, rows: Rows, model: Solution, settings: Settings, slack: Slack, cap: int
) -> Array:
    """Multipliers for `rows`, after at most `cap` iterations."""
    problem = problem.but(rows=rows)
    # Only an exact model is a useful start. With kinks it may have few units, and the dual solver
    # drops a start that is worse than none.
    start = model if 2 * len(model.weights) > rows.shape[0] or problem.loss._kinked else None
    if problem.loss._quadratic and problem.max_norm is None:
        return _conjugate_ascent(problem, rows, start, settings, slack, cap)
    solver = "auto" if problem.loss._kinked else "cg"
    watched = settings.but(monitor=_UntilNear(problem, slack), tol=_TOLERANCE, max_iter=cap)
    solution = solve_exact(problem, watched, solver, start)
    if isinstance(solution.multipliers, np.ndarray):
        return solution.multipliers
    return (solution.multipliers or Multipliers(problem.loss, solution.function()))(rows)


class _UntilNear(Monitor):
    def __init__(self, problem: Problem, slack: Slack) -> None:
        super().__init__(problem)
        self._slack = slack

    def report(self, objective: float, solution: Callable[[], Solution]) -> bool:
        super().report(objective, solution)
        gap = solution().gap
        self.stopped = gap is not None and gap <= self._slack(objective - gap)
        return self.stopped


def _conjugate_ascent(
    problem: Problem, rows: Rows, start: Solution | None, settings: Settings, slack: Slack, cap: int
) -> Array:
    """Each step of conjugate gradients on M c = y raises the dual, reg (2 c'y - c'M c)."""
    y, p, reg = rows.y - problem.offset, rows.p, problem.reg
    system = KernelSystem(problem.kernel, rows.X, reg / p, problem.k)
    rank = min(system.affordable_rank(), max(_LEAST_RANK, int(_RANK_PER_ROOT * system.m**0.5)))
    inverse = summing_to_zero(problem, system.low_rank_inverse(rank, settings.rng), p)
    c = balanced_weights(problem, rows, start)
    c, residual = (np.zeros_like(y), y) if c is None else (c, y - system.apply(c))
    values: list[float] = []
    iterates = conjugate_gradients(system.apply, inverse, c, residual, system.rough)
    for c, left, energy, _ in iterates:
        values.append(reg * dot(c, y + left))
        remaining = min(reg * float(energy.sum()), _extrapolated_gain(values))
        if remaining <= slack(values[-1]) or len(values) > cap:
            break
    return np.asarray(2 * reg * c / p[:, None])


def _extrapolated_gain(values: list[float]) -> float:
    """Twice what is left, if the gains go on shrinking no faster than they lately did."""
    if len(values) < _WINDOW:
        return math.inf
    gains = np.maximum(np.diff(values[-_WINDOW:]), 1e-300)
    ratio = float((gains[1:] / gains[:-1]).max())
    return 2 * float(gains[-1]) * ratio / (1 - ratio) if ratio < 1 else math.inf
