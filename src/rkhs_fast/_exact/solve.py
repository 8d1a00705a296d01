"""The exact solver for any loss."""

from .._problem import Problem, Settings, Solution
from .._problem.norm_bound import solve_bounded
from ..losses import KinkedLoss, Loss, Square
from .dual import TOLERANCE, solve_dual
from .newton import solve_newton
from .square import solve_square


def solvers_for(loss: Loss) -> tuple[str, ...]:
    return ("auto", "dual") if isinstance(loss, KinkedLoss) else ("auto", "cholesky", "cg")


def solve_exact(
    problem: Problem, settings: Settings, solver: str = "auto", start: Solution | None = None
) -> Solution:
    if problem.max_norm is not None:
        return _solve_bounded(problem, settings, solver, start)
    if isinstance(problem.loss, KinkedLoss):
        return solve_dual(problem, settings, start)
    solve = solve_square if problem.loss == Square() else solve_newton
    return solve(problem, settings, solver, start)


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
