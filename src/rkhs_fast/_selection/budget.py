"""Fitting as much of a problem as there is time for.

Steps are short, and stop when the time is up. What cannot be cut off is the choice of the first
centres and one solve for the weights, so those are sized by timing smaller ones.
"""

import math
from dataclasses import replace

import numpy as np

from .._centers.beginning import initial_solution, provisional_reg
from .._centers.plan import UnitPlan
from .._centers.selection import selection_work
from .._problem import Problem, Rows, Settings, Solution
from .._weights.solve import solve_weights, solve_work
from .units import tuned_units

#: The share of the time that one solve may take: if centres move, if reg is chosen, and otherwise.
_MOVING, _CHOOSING, _PLAIN = 1 / 25, 1 / 10, 1 / 2
#: The same for choosing the centres, as a multiple of that; it need not be more than the second.
_SELECTING, _MOST_SELECTING = 2, 0.3
#: The first timed solve has this many units. They grow until one takes this share of the time.
_FIRST_UNITS, _TIMED = 16, 0.01
#: Units are given up rather than have fewer rows than this for each.
_ROWS_PER_UNIT = 8
#: After a fit on a sample, the share of the time for a last solve on more of the rows.
_CLOSING = 0.15
#: The tolerance of a timed solve.
_ROUGH = 1e-6


def timed_units(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> Solution:
    """`tuned_units`, on a sample of the rows or with fewer units if the whole would be late."""
    clock, m = settings.clock, problem.rows.shape[0]
    if clock.left == math.inf:
        return tuned_units(problem, plan, settings, start)
    share = _MOVING if plan.descends else _CHOOSING if problem.reg_is_open else _PLAIN
    sizes = _Sizes(problem, plan, settings)
    sizes.measure(share)
    rows, n = sizes.within(share, plan.n_units)
    selecting = selection_work(plan.selection, rows, n, sizes.entry, rough=plan.move)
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

    def _work(self, rows: int, n: int) -> float:
        return solve_work(self._problem, self._point, n, rows)

    def measure(self, share: float) -> None:
        """Set the clock's pace, by solves that grow until one is long or the whole must fit."""
        clock, n = self._clock, min(_FIRST_UNITS, self._n)
        rows = min(_ROWS_PER_UNIT * n, self._m)
        while True:
            small, before = self._problem.but(rows=self._rows(rows)), clock.left
            initial_solution(
                small, UnitPlan(n, "uniform"), self._settings.inner(small, _ROUGH), None
            )
            clock.pace = (spent := before - clock.left) / self._work(rows, n)
            whole = (rows, n) == (self._m, self._n)
            if (
                whole
                or spent >= _TIMED * clock.left
                or clock.allows(self._work(self._m, self._n), share * _TIMED)
            ):
                return
            rows, n = min(2 * rows, self._m), min(2 * n, self._n)

    def within(self, share: float, n: int) -> tuple[int, int]:
        """The most rows, and then up to n units, whose solve takes this share of the time left."""
        rows = self._m
        while not self._clock.allows(self._work(rows, n), share):
            if rows > _ROWS_PER_UNIT * max(n, _FIRST_UNITS):
                rows = rows * 7 // 8
            elif n > _FIRST_UNITS:
                n = n * 7 // 8
            else:
                break
        return rows, n
