"""Meeting `max_norm` with any solver of the penalised problem.

The solution's norm falls as the penalty grows, so the constrained solution is the penalised one
at the least penalty, not below `reg`, whose norm is within the bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..losses import Square
from .problem import Problem, Solution
from .settings import Settings
from .sums import data_term, kernel_height

#: Solves the problem without its constraint, starting from an earlier solution if there is one.
Solver = Callable[[Problem, Solution | None], Solution]

_TRIALS = 60


class _Trial(NamedTuple):
    log_reg: float
    log_excess: float  # ln(norm / max_norm)


def solve_bounded(
    problem: Problem,
    solve: Solver,
    settings: Settings,
    precision: float,
    guess: float | None = None,
) -> Solution:
    """`precision` is how near, relatively, the norm must come to an active bound."""
    assert problem.max_norm is not None
    bound = problem.max_norm
    # reg |f|^2 <= E(0), so this penalty is enough, unless a rounded kink makes V negative.
    ceiling = max(abs(data_term(problem, None)) / bound**2, problem.reg, 1e-300)
    height = kernel_height(problem.kernel, settings.sample(problem.rows, 256).X)
    floor = problem.reg or min(1e-13 * height, 1e-9 * ceiling)
    reg = min(max(ceiling / 30 if guess is None else guess, floor), ceiling)
    trials: list[_Trial] = []
    solution = best = None
    for _ in range(settings.cap(_TRIALS)):
        solution = solve(problem.but(reg=reg, max_norm=None), solution)
        norm = solution.function().rkhs_norm()
        feasible = _within_bound(problem, solution, norm)
        trials.append(_Trial(math.log(reg), math.log(max(norm / bound, 1e-300))))
        if reg == floor and norm <= bound:
            best = _inactive(problem, solve, solution)
        elif abs(trials[-1].log_excess) <= precision or _bracket_width(trials) <= precision:
            best = feasible
        else:
            best = feasible if best is None or feasible.objective < best.objective else best
            if settings.monitor.record(best):
                return best.but(stop_reason="callback")
            reg = max(math.exp(_next_penalty(trials)), floor)
            continue
        settings.monitor.record(best)
        return best
    assert best is not None
    return best.but(stop_reason="max_iter")


def _inactive(problem: Problem, solve: Solver, solution: Solution) -> Solution:
    """The answer when the least penalty tried is within the bound."""
    assert problem.max_norm is not None
    if problem.reg == 0 and problem.loss == Square():  # which alone is solved with no penalty
        unpenalised = solve(problem.but(max_norm=None), solution)
        if unpenalised.function().rkhs_norm() <= problem.max_norm:
            return unpenalised
    norm = solution.function().rkhs_norm()
    return _within_bound(problem, solution, norm).but(effective_reg=problem.reg)


def _within_bound(problem: Problem, solution: Solution, norm: float) -> Solution:
    """A penalised solution, shrunk if need be, as an answer to the constrained problem."""
    assert problem.max_norm is not None
    penalised = solution
    if norm > problem.max_norm:
        solution = solution.but(weights=solution.weights * (problem.max_norm / norm))
    norm = min(norm, problem.max_norm)
    objective = data_term(problem, solution) + problem.reg * norm**2
    gap = penalised.gap
    if gap is not None:  # Lagrange: the constrained optimum is at least this
        least = penalised.objective - gap - (penalised.reg - problem.reg) * problem.max_norm**2
        gap = max(objective - least, 0.0)
    return solution.but(objective=objective, reg=problem.reg, effective_reg=penalised.reg, gap=gap)


def _bracket(trials: list[_Trial]) -> tuple[float, float]:
    low = max((t.log_reg for t in trials if t.log_excess > 0), default=-math.inf)
    return low, min((t.log_reg for t in trials if t.log_excess <= 0), default=math.inf)


def _bracket_width(trials: list[_Trial]) -> float:
    low, high = _bracket(trials)
    return high - low


def _next_penalty(trials: list[_Trial]) -> float:
    """A secant step in logarithms, kept inside the bracket and to a factor of 100."""
    last, slope = trials[-1], -0.5
    if len(trials) > 1 and trials[-2].log_reg != last.log_reg:
        rise = last.log_excess - trials[-2].log_excess
        slope = min(rise / (last.log_reg - trials[-2].log_reg), -1e-9)
    step = last.log_reg + min(max(-last.log_excess / slope, -4.6), 4.6)
    low, high = _bracket(trials)
    return step if low < step < high else (low + high) / 2
