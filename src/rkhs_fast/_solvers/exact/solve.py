"""The exact solver for any loss."""

import numpy as np

from ..._data import Problem, Settings, Solution
from ..._data.objective import diagonal_mean
from ...losses import Loss
from ..norm_bound import solve_bounded
from .dual import TOLERANCE, solve_dual
from .finite_rank import solve_in_basis
from .newton import solve_newton
from .ridge import solve_square

#: A weight on each row is a multiplier over reg. Once the units add up to this many times the size
#: of y before they cancel, the norm has only a few digits left.
_DELICATE = 1e5
#: How nearly `max_norm` is met: by default for the square loss, which is also the most that the
#: others are asked for, and by default for smooth losses.
_FINEST, _SMOOTH_PRECISION = 1e-10, 1e-8
#: With kinks, each solve of that search is this many times as precise.
_MARGIN = 10


def solvers_for(loss: Loss) -> tuple[str, ...]:
    return ("auto", "dual") if loss._kinked else ("auto", "cholesky", "cg")


def solve_exact(
    problem: Problem, settings: Settings, solver: str = "auto", start: Solution | None = None
) -> Solution:
    if problem.max_norm is not None:
        return _solve_bounded(problem, settings, solver, start)
    if problem.loss._quadratic:
        return solve_square(problem, settings, solver, start)
    if _is_delicate(problem) and (solution := solve_in_basis(problem, settings, start)):
        return solution
    if problem.loss._kinked:
        return solve_dual(problem, settings, start)
    return solve_newton(problem, settings, solver, start)


def _is_delicate(problem: Problem) -> bool:
    height = diagonal_mean(problem.kernel, problem.rows.in_memory("fit_exact").X)
    steepest = float(np.abs(problem.loss._box(np.ones((1, 1)))).max())
    slope = min(steepest, problem.loss._curvature * problem.scale)
    if problem.loss._steep:
        y = problem.rows.in_memory("fit_exact")[:].y
        slope = abs(problem.loss._pointwise().evaluate(0 * y + problem.level, y)[1]).mean()
        return bool(height * slope > _DELICATE * 2 * problem.reg)
    return height * slope > _DELICATE * 2 * problem.reg * problem.scale


def _solve_bounded(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    inner, precision = settings.tol, settings.tolerance(_FINEST)
    if not problem.loss._quadratic:  # a gap of t leaves the norm uncertain by up to sqrt(t)
        kinked = problem.loss._kinked
        precision = max(settings.tolerance(TOLERANCE if kinked else _SMOOTH_PRECISION), _FINEST)
        inner = precision / _MARGIN if kinked else precision**2

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_exact(trial, settings.inner(trial, inner), solver, previous or start)

    guess = None if start is None else start.effective_reg
    return solve_bounded(problem, penalised, settings, precision, guess)
