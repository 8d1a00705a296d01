"""Fitting as much of a problem as there is time for.

Steps are short, and stop when the time is up. What cannot be cut off is the choice of the first
centres and one solve for the weights, so those are sized by timing smaller ones.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._centers.plan import UnitPlan, provisional_reg
from .._centers.selection import selection_work
from .._centers.solve import initial_solution
from .._data import Problem, Rows, Settings, Solution
from .._runtime.arrays import FLOAT64
from .._runtime.clock import Clock
from .._solvers.exact.solve import solve_exact
from .._solvers.exact.system import KernelSystem
from .._solvers.weights.solve import solve_weights, solve_work
from .search import TUNING, select_model
from .trials import Request, SearchLog
from .units import tuned_units

#: The share of the time that one solve may take: if centres move, if reg is chosen, and otherwise.
_MOVING, _CHOOSING, _PLAIN = 1 / 25, 1 / 10, 1 / 2
#: The same for choosing the centres, as a multiple of that; it need not be more than the second.
_SELECTING, _MOST_SELECTING = 2, 0.3
#: Units are given up rather than have fewer rows than this for each.
_ROWS_PER_UNIT = 8
#: After a fit on a sample, the share of the time for a last solve on more of the rows.
_CLOSING = 0.15
#: The tolerance of a timed solve.
_ROUGH = 1e-6
#: The first timed solve has this many units.
_FIRST_UNITS = 16
#: The first timed factorisation has this many rows. No exact fit of so few is cut down.
_FIRST_ROWS = 256
#: The timed solves grow until one takes this share of the time left.
_TIMED = 0.01

#: A solver for another loss than the square has done little before this many factorisations.
_FACTORISATIONS = 4
#: The most units of a model that stands in for the exact one.
_MOST_UNITS = 4096


def timed_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """`tuned_units`, on a sample of the rows or with fewer units if the whole would be late."""
    clock, m = settings.clock, problem.rows.shape[0]
    if clock.left == math.inf:
        return tuned_units(problem, plan, settings, start)
    share = _MOVING if plan.descends else _CHOOSING if problem.reg_is_open else _PLAIN
    sizes = _Sizes(problem, plan, settings)
    _set_pace(clock, sizes.rehearsals(), sizes.work(m, plan.n_units) / (share * _TIMED))
    rows, n = sizes.within(share, plan.n_units)
    selecting = selection_work(plan.selection, rows, n, sizes.entry, will_move=plan.move)
    if not clock.allows(selecting, min(_SELECTING * share, _MOST_SELECTING)):
        plan = replace(plan, selection="uniform")
    if (rows, n) == (m, plan.n_units):
        return tuned_units(problem, plan, settings, start)

    clock.cut_short, sample = True, problem.rows.sample(rows, settings.rng)
    if start is not None:
        start = start.but(centers=start.centers[:n], weights=start.weights[:n], center_indices=None)
    hurried = settings.hurried(1 - _CLOSING)
    found = tuned_units(problem.but(rows=sample.rows), replace(plan, n_units=n), hurried, start)
    indices = None if found.center_indices is None else sample.indices[found.center_indices]
    if (
        not settings.monitor.stopped
        and (more := sizes.within(_PLAIN, n))[0] > rows
        and more[1] == n
    ):
        larger = problem.at(found).but(rows=problem.rows.sample(more[0], settings.rng).rows)
        found = solve_weights(larger, found.centers, settings.inner(larger, _ROUGH), found)
    return found.but(center_indices=indices, multipliers=None, gap=None, sums=None)


class _Sizes:
    """The problem cut down to some rows and units, and how long a solve of that takes."""

    def __init__(self, problem: Problem, plan: UnitPlan, settings: Settings) -> None:
        # Its own random numbers, so that a limit which never binds changes no bit of the fit.
        self._settings = Settings(np.random.default_rng(0), settings.monitor, clock=settings.clock)
        self._clock, self._m, self._n = settings.clock, problem.rows.shape[0], plan.n_units
        if problem.reg_is_open:
            problem = problem.but(reg=provisional_reg(problem, self._settings))
        self._problem = problem
        self._point = self._rows(1).X
        self.entry = problem.kernel._columns(self._point).cost

    def _rows(self, count: int) -> Rows:
        return self._settings.sample(self._problem.rows, count)

    def work(self, rows: int, n: int) -> float:
        return solve_work(self._problem, self._point, n, rows)

    def rehearsals(self) -> Iterator[float]:
        """Solves that double in their rows and units, up to the whole."""
        n = min(_FIRST_UNITS, self._n)
        rows = min(_ROWS_PER_UNIT * n, self._m)
        while True:
            small = self._problem.but(rows=self._rows(rows))
            initial_solution(
                small, UnitPlan(n, "uniform"), self._settings.inner(small, _ROUGH), None
            )
            yield self.work(rows, n)
            if (rows, n) == (self._m, self._n):
                return
            rows, n = min(2 * rows, self._m), min(2 * n, self._n)

    def within(self, share: float, n: int) -> tuple[int, int]:
        """The most rows, and then up to n units, whose solve takes this share of the time left."""
        rows = self._m
        while not self._clock.allows(self.work(rows, n), share):
            if rows > _ROWS_PER_UNIT * max(n, _FIRST_UNITS):
                rows = rows * 7 // 8
            elif n > _FIRST_UNITS:
                n = n * 7 // 8
            else:
                break
        return rows, n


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

    def rehearsals() -> Iterator[float]:
        for doublings in range(int(math.log2(m / _FIRST_ROWS)) + 1):
            (small := system(_FIRST_ROWS << doublings)).cholesky()
            yield factoring(small)

    whole = system(m)
    work = min(factoring(whole), whole.low_rank_cost(whole.useful_rank))
    work *= 1 if problem.loss._quadratic else _FACTORISATIONS
    _set_pace(clock, rehearsals(), work)
    return clock.allows(work)


def _set_pace(clock: Clock, rehearsals: Iterator[float], work: float) -> None:
    """Time ever larger rehearsals, until one is long enough to trust or `work` is sure to fit.

    Each step of the iterator runs one, and yields its count of multiply-adds.
    """
    before = clock.left
    for done in rehearsals:
        clock.pace = (spent := before - (left := clock.left)) / done
        if spent >= _TIMED * left or clock.allows(work):
            return
        before = left
