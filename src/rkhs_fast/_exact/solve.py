"""The exact solver for any loss."""

from .._problem import Problem, Settings, Solution
from .._problem.norm_bound import solve_bounded
from .square import SOLVERS, solve_square
from ..losses import Loss


def solvers_for(loss: Loss) -> tuple[str, ...]:
    return SOLVERS


def solve_exact(
    problem: Problem, settings: Settings, solver: str = "auto", start: Solution | None = None
) -> Solution:
    if problem.max_norm is None:
        return solve_square(problem, settings, solver, start)

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_exact(trial, settings.inner(trial, settings.tol), solver, previous or start)

    guess = None if start is None else start.effective_reg
    return solve_bounded(problem, penalised, settings, settings.tolerance(1e-10), guess)
