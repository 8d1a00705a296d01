"""The exact solver for any loss."""

import numpy as np

from .._problem import Problem, Settings, Solution
from .._problem.norm_bound import solve_bounded
from ..losses import KinkedLoss, Loss, Square
from .cancellation import prediction_error
from .dual import TOLERANCE, solve_dual
from .newton import solve_newton
from .square import solve_square

#: A gap that rounding holds above this share of E is worth a warning.
_ACCEPTABLE = 1e-3


def solvers_for(loss: Loss) -> tuple[str, ...]:
    return ("auto", "dual") if isinstance(loss, KinkedLoss) else ("auto", "cholesky", "cg")


def solve_exact(
    problem: Problem, settings: Settings, solver: str = "auto", start: Solution | None = None
) -> Solution:
    if problem.max_norm is not None:
        return _solve_bounded(problem, settings, solver, start)
    if problem.loss == Square():
        return solve_square(problem, settings, solver, start)
    if isinstance(problem.loss, KinkedLoss):
        return _noting_rounding(problem, solve_dual(problem, settings, start))
    return _noting_rounding(problem, solve_newton(problem, settings, solver, start))


def _noting_rounding(problem: Problem, solution: Solution) -> Solution:
    """Add a caveat if rounding stalled the solve, or spoils the sums that make predictions."""
    assert solution.gap is not None
    height = solution.kernel._diagonal(solution.centers).max(initial=0)
    scale = np.sqrt(problem.spread.max()) or 1.0
    error = prediction_error(solution, np.full(problem.k, scale), height)
    large = solution.gap > _ACCEPTABLE * solution.objective + 1e-12 * scale
    if error <= _ACCEPTABLE / 10 and not (solution.stop_reason == "rounding" and large):
        return solution
    return solution.but(
        caveat=f"at reg={problem.reg:g} the weights cancel so much that rounding leaves a duality "
        f"gap of {solution.gap:.3g} and a relative error of about {error:.0e} in the predictions; "
        "a larger reg or scaled features avoid this."
    )


def _solve_bounded(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    inner, precision = settings.tol, settings.tolerance(1e-10)
    if problem.loss != Square():  # a gap of t leaves the norm uncertain by up to sqrt(t)
        kinked = isinstance(problem.loss, KinkedLoss)
        precision = max(settings.tolerance(TOLERANCE if kinked else 1e-8), 1e-10)
        inner = precision / 100 if kinked else precision**2

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_exact(trial, settings.inner(trial, inner), solver, previous or start)

    guess = None if start is None else start.effective_reg
    return solve_bounded(problem, penalised, settings, precision, guess)
