"""An exact fit whose reg is left to it, or that has a time limit."""

import math

import numpy as np

from .._centers.plan import UnitPlan
from .._exact.solve import solve_exact
from .._exact.system import KernelSystem
from .._problem import Problem, Rows, Settings, Solution
from .._runtime.arrays import FLOAT64
from .._runtime.clock import Clock
from .budget import timed_units
from .search import TUNING, select_model
from .trials import Request, SearchLog

#: The first timed factorisation has this many rows, and no fit of so few is cut down. They double
#: until one takes this share of the time.
_FIRST_ROWS, _TIMED = 256, 0.01
#: A solver for another loss than the square has done little before this many factorisations.
_FACTORISATIONS = 4
#: The most units of a model that stands in for the exact one.
_MOST_UNITS = 4096


def tuned_exact(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    """`solve_exact`, or a fit of fixed centres if that would be late."""
    rows, clock = problem.rows.in_memory("fit_exact"), settings.clock
    if problem.reg_is_open:
        request = Request.of(problem, problem.kernel, None, own_regs=False)
        log = SearchLog(Clock(TUNING * clock.left))
        problem = problem.but(reg=select_model(problem, request, settings.rng, log).tuning.reg)
    if clock.left == math.inf or _has_time(problem, rows, clock):
        return solve_exact(problem, settings, solver, start)
    clock.cut_short = True
    plan = UnitPlan(min(rows.shape[0], _MOST_UNITS), "uniform")
    return timed_units(problem, plan, settings.but(tol=None), None)


def _has_time(problem: Problem, rows: Rows, clock: Clock) -> bool:
    def system(count: int) -> KernelSystem:
        X = problem.kernel._own(rows.X[:count], FLOAT64)
        return KernelSystem(
            problem.kernel, X, problem.kernel._diagonal(X) + np.ones(count), problem.k
        )

    def factoring(each: KernelSystem) -> float:
        return each.cholesky_cost(FLOAT64) + each.product_cost

    if (m := rows.shape[0]) <= _FIRST_ROWS:
        return True
    whole, count = system(m), _FIRST_ROWS
    work = min(factoring(whole), whole.low_rank_cost(whole.useful_rank))
    work *= 1 if problem.loss._quadratic else _FACTORISATIONS
    while True:
        small, before = system(count), clock.left
        small.cholesky()
        clock.pace = (spent := before - clock.left) / factoring(small)
        if clock.allows(work) or spent >= _TIMED * clock.left or 2 * count > m:
            return clock.allows(work)
        count *= 2
