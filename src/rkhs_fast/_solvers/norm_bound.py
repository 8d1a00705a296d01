"""Meets `max_norm` (Ivanov regularisation) with any solver of the penalised problem.

The solution's norm falls as the penalty grows. So the constrained solution is the penalised
solution at the smallest penalty, not below `reg`, whose norm is within the bound. That penalty is
bracketed and then found by Brent's method.
"""

import functools
import math
from collections.abc import Callable

from scipy.optimize import brentq

from .._data import Problem, Settings, Solution
from .._data.objective import data_term, sampled_diagonal_mean
from .._data.outliers import ordinary_share

#: Solves the problem without its constraint, starting from an earlier solution if there is one.
PenalisedSolver = Callable[[Problem, Solution | None], Solution]

#: This many trials are enough for bisection alone to reach float64's precision.
_MAX_TRIALS = 60
#: The penalty that stands in for reg = 0 is at most this share of the kernel's mean diagonal. A
#: smaller penalty would be lost in rounding.
_NEGLIGIBLE_OVER_DIAGONAL = 1e-13
#: That penalty is also at most this share of the ceiling, the penalty that surely meets the bound.
_NEGLIGIBLE_OVER_CEILING = 1e-9
#: The ceiling is usually far too large, so the search starts this many times lower.
_INITIAL_DROP = 30
#: A step changes log reg by at most this, which is a factor of 100 in reg.
_MAX_LOG_STEP = 4.6


def solve_bounded(
    problem: Problem,
    solve: PenalisedSolver,
    settings: Settings,
    precision: float,
    guess: float | None = None,
) -> Solution:
    """The best solution whose norm is within the problem's `max_norm`.

    E is found to the relative accuracy `precision`. For a smooth loss, the norm also meets an
    active bound to that accuracy. `guess` is a penalty to start the search from.
    """
    search = _PenaltySearch(problem, solve, settings, precision)
    search.is_active = bool(guess or problem.reg)
    log_excess = functools.cache(search.log_excess)
    here = math.log(max(min(guess or search.ceiling / _INITIAL_DROP, search.ceiling), search.floor))
    # The slope of log norm in log reg is between -1 and 0, so no root is nearer than the excess.
    step = 2 * log_excess(here)
    while log_excess(here):
        there = max(here + min(max(step, -_MAX_LOG_STEP), _MAX_LOG_STEP), math.log(search.floor))
        if log_excess(here) * log_excess(there) < 0:
            brentq(log_excess, here, there, xtol=precision, maxiter=_MAX_TRIALS, disp=False)
            break
        here, step = there, 4 * step
    return search.best


class _PenaltySearch:
    """Tries penalties, and keeps the best answer that is within the bound."""

    best: Solution
    #: Whether some penalty is known to be needed. If so, and the loss has kinks, any penalty that
    #: gives the minimum E will do.
    is_active = False

    def __init__(
        self, problem: Problem, solve: PenalisedSolver, settings: Settings, precision: float
    ) -> None:
        assert problem.max_norm is not None
        self._problem, self._solve, self._settings = problem, solve, settings
        self._bound, self._precision = problem.max_norm, precision
        self._last: Solution | None = None
        self._trials_left = settings.cap(_MAX_TRIALS)
        constant = abs(data_term(problem, None))
        diagonal = sampled_diagonal_mean(problem, settings)
        #: Since reg |f|^2 <= E(0), this penalty meets the bound, unless a rounded kink makes V
        #: negative.
        self.ceiling = max((constant or diagonal) / self._bound**2, problem.reg, 1e-300)
        negligible = min(
            _NEGLIGIBLE_OVER_DIAGONAL * diagonal, _NEGLIGIBLE_OVER_CEILING * self.ceiling
        )
        #: The least penalty that is worth a trial.
        self.floor = self._lowest = problem.reg or negligible

    def log_excess(self, log_reg: float) -> float:
        """ln(norm / max_norm) at this penalty, or 0 once the search is over."""
        problem, settings, bound = self._problem, self._settings, self._bound
        at_floor = log_reg <= math.log(self.floor)
        reg = self.floor if at_floor else math.exp(log_reg)
        previous = self._last
        self._last = solution = self._solve(problem.but(reg=reg, max_norm=None), previous)
        norm = solution.function().rkhs_norm()
        feasible = _within_bound(problem, solution, norm)
        excess = math.log(max(norm / bound, 1e-300))
        goal = (
            self._precision * abs(feasible.objective) * ordinary_share(problem, settings, feasible)
        )
        # A penalty that adds less than the goal to E is as good as none.
        floor = problem.reg or max(self._lowest, goal / bound**2 / 2)
        self.floor = floor if norm <= bound else self._lowest
        suboptimality = (
            feasible.objective - _lagrangian_bound(problem, solution) - (solution.gap or 0.0)
        )
        self.is_active |= norm > bound
        near = (problem.loss._kinked and self.is_active) or abs(excess) <= self._precision
        if norm <= bound and (reg <= (problem.reg or 2 * floor) or feasible.objective == 0):
            self.best, excess = _inactive(problem, self._solve, solution), 0.0
        elif suboptimality <= goal and near:
            self.best, excess = feasible, 0.0
        elif previous is None or feasible.objective <= self.best.objective:
            self.best = feasible
        self._trials_left -= 1
        if (settings.monitor.record(self.best) or not self._trials_left) and excess:
            reason = "callback" if settings.monitor.stopped else "max_iter"
            self.best, excess = self.best.but(stop_reason=reason), 0.0
        return excess


def _inactive(problem: Problem, solve: PenalisedSolver, solution: Solution) -> Solution:
    """The answer if the constraint is inactive: even the smallest penalty meets the bound."""
    assert problem.max_norm is not None
    # Only the square loss can be solved with no penalty at all.
    if problem.reg == 0 and problem.loss._quadratic:
        unpenalised = solve(problem.but(max_norm=None), solution)
        if unpenalised.function().rkhs_norm() <= problem.max_norm:
            return unpenalised
    feasible = _within_bound(problem, solution, solution.function().rkhs_norm())
    return feasible.but(effective_reg=problem.reg, jitter=solution.reg - problem.reg)


def _lagrangian_bound(problem: Problem, penalised: Solution) -> float:
    """A lower bound on the constrained optimum's E, from a penalised solution."""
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
    gap = max(objective - _lagrangian_bound(problem, penalised), 0.0)
    gap = min(gap, objective) if problem.loss._has_dual else gap  # a custom E may be negative
    return solution.but(
        objective=objective,
        reg=problem.reg,
        effective_reg=penalised.reg,
        gap=None if penalised.gap is None else gap,
    )
