"""Fitting as much of a problem as a time limit allows.

`timed_units` and `timed_exact` are the entry points. An optimiser's steps are short, and stop when
the time is up. But the choice of the initial centres and one solve for the weights cannot be
interrupted, so their sizes are set by timing smaller ones.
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
from .search import TUNING_TIME_SHARE, select_model
from .trials import Request, SearchLog
from .units import tuned_units

#: One solve may take this share of the time if the centres move.
_SOLVE_SHARE_MOVING = 1 / 25
#: One solve may take this share of the time if the centres are fixed and reg is to be chosen.
_SOLVE_SHARE_OPEN_REG = 1 / 10
#: One solve may take this share of the time otherwise.
_SOLVE_SHARE = 1 / 2
#: Choosing the centres may take this multiple of a solve's share.
_SELECTION_FACTOR = 2
#: Choosing the centres never gets more than this share of the time.
_MAX_SELECTION_SHARE = 0.3
#: Once the rows are down to this many for each unit, the number of units is reduced instead.
_MIN_ROWS_PER_UNIT = 8
#: After a fit on a sample, this share of the time is left for a last solve on more of the rows.
_FINAL_SOLVE_SHARE = 0.15
#: The timed solves, and that last solve, have this tolerance.
_TIMED_TOL = 1e-6
#: The first timed solve has this many units.
_FIRST_UNITS = 16
#: The first timed factorisation has this many rows. An exact fit of so few is never cut down.
_FIRST_ROWS = 256
#: The timed solves grow until one takes this share of the time left.
_TIMING_SHARE = 0.01
#: Under a loss other than the square, a solver needs this many factorisations to make progress.
_MIN_FACTORISATIONS = 4
#: A model that stands in for the exact one has at most this many units.
_MAX_UNITS = 4096


def timed_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """`tuned_units`, on a sample of the rows or with fewer units if the whole would be late."""
    clock, m = settings.clock, problem.rows.shape[0]
    if not problem.trend.is_plain and problem.loss._quadratic:
        # The centres are placed beside the least-squares trend, which the last solve then corrects.
        placed = timed_units(problem.but(trend=problem.trend.constant), plan, settings, start)
        found = solve_weights(problem.at(placed), placed.centers, settings)
        return found.but(center_indices=placed.center_indices, stop_reason=placed.stop_reason)
    if clock.left == math.inf:
        return tuned_units(problem, plan, settings, start)
    if plan.descends:
        share = _SOLVE_SHARE_MOVING
    else:
        share = _SOLVE_SHARE_OPEN_REG if problem.reg_is_open else _SOLVE_SHARE
    sizes = _SolveSizes(problem, plan, settings)
    _set_pace(clock, sizes.timed_runs(), sizes.work(m, plan.n_units) / (share * _TIMING_SHARE))
    rows, n = sizes.within(share, plan.n_units)
    selecting = selection_work(plan.selection, rows, n, sizes.entry_cost, will_move=plan.move)
    if not clock.allows(selecting, min(_SELECTION_FACTOR * share, _MAX_SELECTION_SHARE)):
        plan = replace(plan, selection="uniform")
    if (rows, n) == (m, plan.n_units):
        return tuned_units(problem, plan, settings, start)

    clock.cut_short = True
    sample = problem.rows.sample(rows, settings.rng)
    if start is not None:
        start = start.but(centers=start.centers[:n], weights=start.weights[:n], center_indices=None)
    shortened = settings.with_time_share(1 - _FINAL_SOLVE_SHARE)
    found = tuned_units(problem.but(rows=sample.rows), replace(plan, n_units=n), shortened, start)
    indices = None if found.center_indices is None else sample.indices[found.center_indices]
    if (
        not settings.monitor.stopped
        and (more := sizes.within(_SOLVE_SHARE, n))[0] > rows
        and more[1] == n
    ):
        larger = problem.at(found).but(rows=problem.rows.sample(more[0], settings.rng).rows)
        found = solve_weights(larger, found.centers, settings.inner(larger, _TIMED_TOL), found)
    return found.but(center_indices=indices, multipliers=None, gap=None, sums=None)


def timed_exact(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    """Choose reg if it is open. Then `solve_exact`, or fit fixed centres if that would be late."""
    rows, clock = problem.rows.in_memory("fit_exact"), settings.clock
    if problem.reg_is_open:
        request = Request.of(problem, problem.kernel, None, own_regs=False)
        log = SearchLog(Clock(TUNING_TIME_SHARE * clock.left))
        problem = problem.but(reg=select_model(problem, request, settings.rng, log).tuning.reg)
    if clock.left == math.inf or _has_time(problem, rows, clock):
        return solve_exact(problem, settings, solver, start)
    clock.cut_short = True
    plan = UnitPlan(min(rows.shape[0], _MAX_UNITS), "uniform")
    return timed_units(problem, plan, settings.but(tol=None), None)


class _SolveSizes:
    """Estimates the cost of a solve when the problem is cut down to fewer rows and units."""

    def __init__(self, problem: Problem, plan: UnitPlan, settings: Settings) -> None:
        # The timing has its own generator, so a limit that never binds changes no bit of the fit.
        self._settings = Settings(np.random.default_rng(0), settings.monitor, clock=settings.clock)
        self._clock, self._m, self._n = settings.clock, problem.rows.shape[0], plan.n_units
        if problem.reg_is_open:
            problem = problem.but(reg=provisional_reg(problem, self._settings))
        self._problem = problem
        self._point = self._rows(1).X
        self.entry_cost = problem.kernel._columns(self._point).cost

    def _rows(self, count: int) -> Rows:
        return self._settings.sample(self._problem.rows, count)

    def work(self, rows: int, n: int) -> float:
        return solve_work(self._problem, self._point, n, rows)

    def timed_runs(self) -> Iterator[float]:
        """Run solves whose rows and units double up to the whole problem, and yield their work."""
        n = min(_FIRST_UNITS, self._n)
        rows = min(_MIN_ROWS_PER_UNIT * n, self._m)
        while True:
            small = self._problem.but(rows=self._rows(rows))
            initial_solution(
                small, UnitPlan(n, "uniform"), self._settings.inner(small, _TIMED_TOL), None
            )
            yield self.work(rows, n)
            if (rows, n) == (self._m, self._n):
                return
            rows, n = min(2 * rows, self._m), min(2 * n, self._n)

    def within(self, share: float, n: int) -> tuple[int, int]:
        """The largest numbers of rows and of units, up to n, whose solve fits this share of time.

        Rows are given up before units are.
        """
        rows = self._m
        while not self._clock.allows(self.work(rows, n), share):
            if rows > _MIN_ROWS_PER_UNIT * max(n, _FIRST_UNITS):
                rows = rows * 7 // 8
            elif n > _FIRST_UNITS:
                n = n * 7 // 8
            else:
                break
        return rows, n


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

    def timed_runs() -> Iterator[float]:
        for doublings in range(int(math.log2(m / _FIRST_ROWS)) + 1):
            (small := system(_FIRST_ROWS << doublings)).cholesky()
            yield factoring(small)

    whole = system(m)
    work = min(factoring(whole), whole.low_rank_cost(whole.useful_rank))
    work *= 1 if problem.loss._quadratic else _MIN_FACTORISATIONS
    _set_pace(clock, timed_runs(), work)
    return clock.allows(work)


def _set_pace(clock: Clock, timed_runs: Iterator[float], work: float) -> None:
    """Set the clock's pace by timing ever larger runs.

    The runs end when one is long enough to trust, or when `work` is sure to fit in the time. Each
    step of the iterator makes one run, and yields its count of multiply-adds.
    """
    before = clock.left
    for done in timed_runs:
        clock.pace = (spent := before - (left := clock.left)) / done
        if spent >= _TIMING_SHARE * left or clock.allows(work):
            return
        before = left
