"""The entry point of the exact fit, which chooses a solver to suit the loss.

The square loss goes to `ridge`, other smooth losses to `newton`, and losses with kinks to `dual`.
An ill-conditioned problem whose kernel matrix has a low rank goes to `finite_rank`.
"""

import numpy as np

from ..._data import Problem, Settings, Solution
from ..._data.objective import diagonal_mean
from ...losses import Loss
from ..norm_bound import solve_bounded
from .dual import TOLERANCE, solve_dual
from .finite_rank import solve_in_basis
from .newton import solve_newton
from .ridge import solve_square

#: Each row's weight is a multiplier divided by reg, so a small reg gives large units that cancel.
#: Once they add up to this many times the size of y, the norm has only a few digits left.
_MAX_CANCELLATION = 1e5
#: The square loss meets `max_norm` to this precision by default. No other loss is asked for more.
_FINEST_PRECISION = 1e-10
#: The other smooth losses meet `max_norm` to this precision by default.
_SMOOTH_PRECISION = 1e-8
#: With kinks, each solve in the search for `max_norm` is this many times as precise as the search.
_KINKED_MARGIN = 10


def solve_exact(
    problem: Problem, settings: Settings, solver: str = "auto", start: Solution | None = None
) -> Solution:
    if problem.max_norm is not None:
        return _solve_bounded(problem, settings, solver, start)
    if problem.loss._quadratic:
        return solve_square(problem, settings, solver, start)
    if _is_ill_conditioned(problem) and (solution := solve_in_basis(problem, settings, start)):
        return solution
    if problem.loss._kinked:
        return solve_dual(problem, settings, start)
    return solve_newton(problem, settings, solver, start)


def solvers_for(loss: Loss) -> tuple[str, ...]:
    """The values that `solver` may take with this loss."""
    return ("auto", "dual") if loss._kinked else ("auto", "cholesky", "cg")


def _is_ill_conditioned(problem: Problem) -> bool:
    """Whether weights on every row would be so large that their cancellation spoils the norm."""
    mean_diagonal = diagonal_mean(problem.kernel, problem.rows.in_memory("fit_exact").X)
    steepest = float(np.abs(problem.loss._box(np.ones((1, 1)))).max())
    slope = min(steepest, problem.loss._curvature * problem.scale)
    if problem.loss._steep:
        y = problem.rows.in_memory("fit_exact")[:].y
        slope = abs(problem.loss._pointwise().evaluate(0 * y + problem.level, y)[1]).mean()
        return bool(mean_diagonal * slope > _MAX_CANCELLATION * 2 * problem.reg)
    return mean_diagonal * slope > _MAX_CANCELLATION * 2 * problem.reg * problem.scale


def _solve_bounded(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    inner_tol, precision = settings.tol, settings.tolerance(_FINEST_PRECISION)
    if not problem.loss._quadratic:  # a gap of t leaves the norm uncertain by up to sqrt(t)
        kinked = problem.loss._kinked
        precision = max(
            settings.tolerance(TOLERANCE if kinked else _SMOOTH_PRECISION), _FINEST_PRECISION
        )
        inner_tol = precision / _KINKED_MARGIN if kinked else precision**2

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_exact(trial, settings.inner(trial, inner_tol), solver, previous or start)

    guess = None if start is None else start.effective_reg
    return solve_bounded(problem, penalised, settings, precision, guess)
