"""Meeting `max_norm` with any solver of the penalised problem.

The solution's norm falls as the penalty grows, so the constrained solution is the penalised one
at the least penalty, not below `reg`, whose norm is within the bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .problem import Problem, Solution
from .robust import ordinary_share
from .settings import Settings
from .sums import data_term, sampled_diagonal_mean

#: Solves the problem without its constraint, starting from an earlier solution if there is one.
PenalisedSolver = Callable[[Problem, Solution | None], Solution]

#: Enough for bisection alone to reach float64's precision.
_TRIALS = 60
#: What stands in for reg = 0 is under these shares of the kernel's height, below which a penalty is
#: lost in rounding, and of the penalty that is surely enough.
_LEAST_OF_HEIGHT, _LEAST_OF_CEILING = 1e-13, 1e-9
#: The penalty that is surely enough is mostly far too much, so the search starts this much lower.
_FIRST_DROP = 30
#: The slope of log norm in log reg before two trials measure it, and the flattest that is believed.
#: The true one lies between -1 and 0.
_FIRST_SLOPE, _FLATTEST = -0.5, -1e-9
#: A step changes log reg by at most this: a factor of 100.
_REACH = 4.6


class _Penalised(NamedTuple):
    log_reg: float
    log_excess: float  # ln(norm / max_norm)
    square: float  # of the norm
    loss: float  # E without the penalty


def solve_bounded(
    problem: Problem,
    solve: PenalisedSolver,
    settings: Settings,
    precision: float,
    guess: float | None = None,
) -> Solution:
    """`precision` is the share of E to which the bound must be met, and also of a smooth norm."""
    assert problem.max_norm is not None
    bound, constant = problem.max_norm, abs(data_term(problem, None))
    height = sampled_diagonal_mean(problem, settings)
    # reg |f|^2 <= E(0), so this penalty is enough, unless a rounded kink makes V negative.
    ceiling = max((constant or height) / bound**2, problem.reg, 1e-300)
    floor = lowest = problem.reg or min(_LEAST_OF_HEIGHT * height, _LEAST_OF_CEILING * ceiling)
    reg = min(guess or ceiling / _FIRST_DROP, ceiling)
    trials: list[_Penalised] = []
    solution = best = None
    for _ in range(settings.cap(_TRIALS)):
        solution = solve(problem.but(reg=(reg := max(reg, floor)), max_norm=None), solution)
        norm = solution.function().rkhs_norm()
        feasible = _within_bound(problem, solution, norm)
        log_excess, loss = math.log(max(norm / bound, 1e-300)), solution.objective - reg * norm**2
        trials.append(_Penalised(math.log(reg), log_excess, norm**2, loss))
        goal = precision * abs(feasible.objective) * ordinary_share(problem, settings, feasible)
        # A penalty that adds less than the goal to E is as good as none.
        floor = problem.reg or max(lowest, goal / bound**2 / 2)
        least = _least(problem, solution) + (solution.gap or 0.0)
        near = problem.loss._kinked or abs(log_excess) <= precision
        if norm <= bound and (reg <= (problem.reg or 2 * floor) or feasible.objective == 0):
            best = _inactive(problem, solve, solution)
        elif (near and feasible.objective - least <= goal) or _bracket_width(trials) <= precision:
            best = feasible
        else:
            best = feasible if best is None or feasible.objective < best.objective else best
            if settings.monitor.record(best):
                return best.but(stop_reason="callback")
            floor = floor if norm <= bound else lowest
            reg = math.exp(_next_penalty(trials))
            continue
        settings.monitor.record(best)
        return best
    assert best is not None
    return best.but(stop_reason="max_iter")


def _inactive(problem: Problem, solve: PenalisedSolver, solution: Solution) -> Solution:
    """The answer when the least penalty tried is within the bound."""
    assert problem.max_norm is not None
    if problem.reg == 0 and problem.loss._quadratic:  # which alone is solved with no penalty
        unpenalised = solve(problem.but(max_norm=None), solution)
        if unpenalised.function().rkhs_norm() <= problem.max_norm:
            return unpenalised
    feasible = _within_bound(problem, solution, solution.function().rkhs_norm())
    return feasible.but(effective_reg=problem.reg, jitter=solution.reg - problem.reg)


def _least(problem: Problem, penalised: Solution) -> float:
    """Lagrange: the constrained optimum is at least this."""
    assert problem.max_norm is not None
    extra = (penalised.reg - problem.reg) * problem.max_norm**2
    return penalised.objective - (penalised.gap or 0.0) - extra


def _within_bound(problem: Problem, solution: Solution, norm: float) -> Solution:
    """A penalised solution, shrunk if need be, as an answer to the constrained problem."""
    assert problem.max_norm is not None
    penalised = solution
    if norm > problem.max_norm:
        solution = solution.but(weights=solution.weights * (problem.max_norm / norm))
    objective = data_term(problem, solution) + problem.reg * min(norm, problem.max_norm) ** 2
    gap = max(objective - _least(problem, penalised), 0.0)
    gap = min(gap, objective) if problem.loss._has_dual else gap  # a custom E may be negative
    return solution.but(
        objective=objective,
        reg=problem.reg,
        effective_reg=penalised.reg,
        gap=None if penalised.gap is None else gap,
    )


def _bracket(trials: list[_Penalised]) -> tuple[float, float]:
    low = max((t.log_reg for t in trials if t.log_excess > 0), default=-math.inf)
    return low, min((t.log_reg for t in trials if t.log_excess <= 0), default=math.inf)


def _bracket_width(trials: list[_Penalised]) -> float:
    low, high = _bracket(trials)
    return high - low


def _next_penalty(trials: list[_Penalised]) -> float:
    """A secant step in logarithms, kept inside the bracket."""
    last, slope = trials[-1], _FIRST_SLOPE
    if len(trials) > 1 and trials[-2].log_reg != last.log_reg:
        rise = last.log_excess - trials[-2].log_excess
        slope = min(rise / (last.log_reg - trials[-2].log_reg), _FLATTEST)
    step = last.log_reg + min(max(-last.log_excess / slope, -_REACH), _REACH)
    low, high = _bracket(trials)
    # With kinks the norm falls in stairs, on which a secant is lost. Between two treads, the
    # stair is at the penalty that makes their solutions equally good.
    nearest = min((abs(t.log_excess) for t in trials[:-1]), default=math.inf)
    if high - low < math.inf and abs(last.log_excess) > nearest / 2:
        wide, firm = (next(t for t in trials if t.log_reg == end) for end in (low, high))
        if wide.square > firm.square and firm.loss > wide.loss:
            step = math.log((firm.loss - wide.loss) / (wide.square - firm.square))
    return step if low < step < high else (low + high) / 2
