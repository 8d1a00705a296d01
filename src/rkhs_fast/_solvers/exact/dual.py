"""The exact model for a loss with kinks, as in support vector machines (SVM), through its dual.

The weights are c = p alpha / (2 reg), for multipliers alpha in the loss's box. The duality gap is
then the mean over rows of V(r) - alpha r + epsilon |alpha|, where r = y - f - b.

Each output's dual is solved by a decomposition method with shrinking (Joachims, 1999), which
improves one working set of rows at a time. This module chooses the sets, and the method for each.
The methods themselves, among them SMO, are in `working_set`.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Rows, Settings, Solution
from ..._data.outliers import ordinary_share
from ..._linalg.dense import dot
from ..._native.types import Array
from ..._runtime import memory
from ...kernels._columns import MIN_COST_TO_STORE
from .system import counted_rows, on_all_rows, require_room, weights_on
from .working_set import (
    MAX_ENTERING_SHARE,
    Dual,
    KernelRows,
    by_active_set,
    by_interior_point,
    by_pairs,
    padded,
    with_sum,
)

#: By default the duality gap must fall to this share of E.
TOLERANCE = 1e-5
_MAX_ITER = 1000
#: Sums of the box's widths that differ by less than this share count as tied.
_TIE_SHARE = 1e-12

#: A working set has this many rows.
WORKING_SET_SIZE = 504
#: This many working sets are solved between two passes over all the rows.
_WORKING_SETS_PER_PASS = 10
#: A working set is left once its violation has fallen to this share.
_VIOLATION_REDUCTION = 0.1
#: A working set is also left after this many SMO steps for each row of a full set.
_MAX_STEPS_PER_ROW = 4
#: A problem of up to this many rows has a single working set, with K in float32.
_MAX_FLOAT32_SET = 5000
#: That set is left once its violation has fallen to this share.
_FLOAT32_REDUCTION = 1e-4
#: It is also left after this many steps for each row: few at first, since shrinking may follow.
_FLOAT32_STEPS_PER_ROW = 2, 8

#: The interior-point method takes at least this many rows, if there are so many.
_MIN_INTERIOR_ROWS = 1000
#: It is not tried if it would need more rows than this.
_MAX_INTERIOR_ROWS = 6000
#: It needs this many bytes for each entry of K.
_INTERIOR_ENTRY_BYTES = 17
#: It costs this many times the cube of its rows.
_INTERIOR_COST = 6

#: The overheads are the fixed costs of one call at any size, in multiply-adds.
_WORKING_SET_OVERHEAD = 5e6
_ACTIVE_SET_OVERHEAD = 1e8
_INTERIOR_OVERHEAD = 2e8
_STEP_OVERHEAD = 3000
#: An SMO step costs this much for each row of the working set.
_STEP_COST_PER_ROW = 30
#: A costly method that helped is likely to be needed again. It is retried once SMO has spent this
#: share of its cost.
_PATIENCE_AFTER_SUCCESS = 0.3
#: A costly method that did not help waits this many times as long as before.
_BACK_OFF = 3

#: A residual's likely rounding is this share of the size of the units that are summed in it.
_UNIT_ROUNDING = 4e-15
#: To that is added this share of the size of the residuals themselves.
_RESIDUAL_ROUNDING = 1e-15
#: Residuals are updated in float32 while the violation is this many times their likely error.
_FLOAT32_MARGIN = 300


def solve_dual(problem: Problem, settings: Settings, start: Solution | None) -> Solution:
    rows, indices = counted_rows(problem)
    m, tol = rows.shape[0], settings.tolerance(TOLERANCE)
    require_room(
        8 * (m * (16 + 8 * problem.k) + 2 * min(m, WORKING_SET_SIZE) ** 2), "the dual solver", m
    )
    K = KernelRows(problem.kernel, rows.X)
    roots = np.sqrt(problem.kernel._diagonal(rows.X))
    y = rows.y.T
    start_weights = weights_on(rows.X, start, problem.k)
    outputs = [
        Decomposition(K, _initial_dual(problem, rows, K, o, start_weights), roots)
        for o in range(problem.k)
    ]
    statuses = [_output_status(problem.reg, each.dual, y[o]) for o, each in enumerate(outputs)]
    reason = "max_iter"

    def exact_solution() -> Solution:
        for o, each in enumerate(outputs):
            if each.make_exact():
                statuses[o] = _output_status(problem.reg, each.dual, y[o])
        return _solution(problem, rows, indices, outputs, statuses)

    for _ in range(settings.cap(_MAX_ITER)):
        moved = False
        for o, (each, now) in enumerate(zip(outputs, statuses, strict=True)):
            if now.gap > tol * now.objective:
                # The gap falls about as fast as the violation does.
                goal = each.dual.violation(*each.dual.slopes()) * tol * now.objective / now.gap
                moved |= each.advance(goal / 2)
                statuses[o] = _output_status(problem.reg, each.dual, y[o])
        near = all(now.gap <= tol * now.objective for now in statuses)
        solution = (
            exact_solution() if near else _solution(problem, rows, indices, outputs, statuses)
        )
        if settings.monitor.record(solution):
            return exact_solution().but(stop_reason="callback")
        if all(now.gap <= tol * now.objective for now in statuses):
            tol = settings.tolerance(TOLERANCE) * ordinary_share(problem, settings, solution)
            if all(now.gap <= tol * now.objective for now in statuses):
                return solution
        elif not (moved or near):
            reason = "rounding"
            break
    return exact_solution().but(stop_reason=reason)


class Decomposition:
    """The decomposition method for the dual of one output.

    SMO steps are cheap, but make slow progress where K is ill-conditioned among the free weights.
    So they take turns with two methods that factor that part of K: an active-set method, which is
    quick from near the answer, and an interior-point method, which works from anywhere. Costs count
    multiply-adds, not seconds, to keep the result reproducible. `roots` is the square root of K's
    diagonal.
    """

    def __init__(self, K: KernelRows, dual: Dual, roots: Array) -> None:
        self._K, self.dual, self._roots = K, dual, roots
        self._active_set, self._interior = _RetrySchedule(), _RetrySchedule()
        self._recent = np.empty(0, np.intp)
        # While the residuals are updated in float32, `_exact` is the last dual with exact
        # residuals, and `_squared_changes` adds up the squared changes in the weights since then.
        self._exact = copy.deepcopy(dual) if K.multiplies_in_float32 else None
        self._squared_changes, self._trusts_float32 = 0.0, True

    def make_exact(self) -> bool:
        """Recompute the residuals in float64, and stop using float32.

        Returns False if the residuals were exact already.
        """
        if (exact := self._exact) is not None:
            every, self._exact = np.arange(len(self._roots)), None
            change = self._K.product(every, every, self.dual.weights - exact.weights)
            self.dual.residuals[:] = exact.residuals - change
        return exact is not None

    def _product(self, rows: Array, units: Array, change: Array) -> Array:
        return self._K.product(rows, units, change, in_float32=self._exact is not None)

    @property
    def rounding(self) -> float:
        """The likely error in a residual."""
        terms = self.dual.weights * self._roots
        size = math.sqrt(dot(terms, terms)) * self._roots.max()
        return float(
            _UNIT_ROUNDING * size + _RESIDUAL_ROUNDING * np.median(abs(self.dual.residuals))
        )

    def advance(self, goal: float) -> bool:
        """Run whichever method is due. SMO stops early if the violation falls to `goal`.

        Returns False if only rounding is left.
        """
        up, down = self.dual.slopes()
        violation, floor = self.dual.violation(up, down), self.rounding
        if self._exact is not None:
            length = math.sqrt(self._squared_changes) or float(
                (self.dual.high - self.dual.low).max()
            )
            if not violation > max(_FLOAT32_MARGIN * self._K.float32_error * length, floor):
                self.make_exact()
                return self.advance(goal)
        if not violation > floor:
            return False
        free = self.dual.is_free()
        b = self._intercept(up, down, free)
        n_free = int(free.sum())
        urgency = np.where(free, np.inf, np.maximum(up - b, down + b))
        ready = n_free > 0 and np.count_nonzero(urgency > 0) - n_free <= MAX_ENTERING_SHARE * n_free
        size = min(len(free), max(_MIN_INTERIOR_ROWS, 2 * n_free))
        active_set_cost = n_free**2 * (n_free / 2 + 2 * self._K.cost) + _ACTIVE_SET_OVERHEAD
        interior_due = self._interior.due(_INTERIOR_COST * size**3 + _INTERIOR_OVERHEAD)
        if ready and self._active_set.due(active_set_cost):
            self.make_exact()
            solved = by_active_set(self._K, self.dual, b, floor)
            self._active_set.taken(helped := self.dual.gain(solved) > 0)
            self.dual = solved if helped else self.dual
        elif (
            interior_due
            and size <= _MAX_INTERIOR_ROWS
            and memory.fits(_INTERIOR_ENTRY_BYTES * size**2)
        ):
            self.make_exact()
            self._solve_interior(np.sort(np.argsort(-urgency)[:size]))
        else:
            active = np.arange(len(free))
            # Shrinking: leave out the rows whose weights are far from moving.
            if len(active) > 2 * WORKING_SET_SIZE and not self._K.cached:
                active = np.flatnonzero(urgency > -violation / 2)
            goal = max(min(goal, violation / 2), floor)
            if self._suits_one_set(len(active)):
                self.make_exact()
                self._solve_as_one_set(active, b, max(goal, _FLOAT32_REDUCTION * violation))
            else:
                self._solve_working_sets(part := self.dual.take(active), active, goal)
                self._accept(part, active)
        return True

    def _suits_one_set(self, size: int) -> bool:
        return (
            self._trusts_float32
            and WORKING_SET_SIZE < size <= len(self._roots) <= _MAX_FLOAT32_SET
            and self._K.float32_error < math.inf
            and memory.spare(4 * size**2)
        )

    def _solve_as_one_set(self, active: Array, b: float, goal: float) -> None:
        """Let SMO in float32 propose weights for all these rows. float64 judges them."""
        rows, K = self._K.float32_block(active)
        local = self.dual.take(rows)
        centred = local._replace(residuals=local.residuals - b)
        steps_per_row = _FLOAT32_STEPS_PER_ROW[bool(local.weights.any())]
        weights, steps = by_pairs(K, centred, goal, steps_per_row * len(rows))
        change = self._product(rows, rows, weights - local.weights)
        solved = local._replace(weights=weights, residuals=local.residuals - change)
        self._trusts_float32 = centred.gain(solved._replace(residuals=solved.residuals - b)) > 0
        if self._trusts_float32:
            self._accept(solved, rows)
        self._spend(2 * len(rows) ** 2, steps, len(rows) / 2)

    def _spend(self, entries: float, steps: int, rows: float) -> None:
        """Count the cost of a working set towards the other methods' turns."""
        cost = min(self._K.cost, MIN_COST_TO_STORE) * entries + _WORKING_SET_OVERHEAD
        cost += steps * (_STEP_COST_PER_ROW * rows + _STEP_OVERHEAD)
        self._active_set.spent += cost
        self._interior.spent += cost

    def _intercept(self, up: Array, down: Array, free: Array) -> float:
        """The intercept that suits the free weights."""
        if not self.dual.balanced:
            return 0.0
        return float(np.median(up[free]) if free.any() else (up.max() - down.max()) / 2)

    def _solve_working_sets(self, part: Dual, active: Array, goal: float) -> None:
        """Improve `part`, the dual on the `active` rows, in place by SMO on a few working sets."""
        recent = np.flatnonzero(np.isin(active, self._recent))
        for _ in range(_WORKING_SETS_PER_PASS):
            up, down = part.slopes()
            if not (violation := part.violation(up, down)) > goal:
                break
            chosen, fresh = _working_set(up, down, recent)
            K, local = self._block(active[chosen]), part.take(chosen)
            whole = len(chosen) == len(active)
            tolerance = max(goal / 2, 0.0 if whole else _VIOLATION_REDUCTION * violation)
            weights, steps = by_pairs(K, local, tolerance, _MAX_STEPS_PER_ROW * WORKING_SET_SIZE)
            change = weights - local.weights
            part.residuals[:] -= self._product(active, active[chosen], change)
            self._squared_changes += dot(change, change)
            part.weights[chosen] = weights
            recent = fresh
            self._spend(len(K) ** 2 + len(active) * int(np.count_nonzero(change)), steps, len(K))
        self._recent = active[recent]

    def _solve_interior(self, chosen: Array) -> None:
        local = self.dual.take(chosen)
        solved = by_interior_point(self._block(chosen), local)
        self._interior.taken(helped := local.gain(solved) > 0)
        if helped:
            self._accept(solved, chosen)

    def _block(self, units: Array) -> Array:
        return padded(len(units), partial(self._K.block, units))

    def _accept(self, part: Dual, rows: Array) -> None:
        """Take over the weights of `part`, the dual on these rows, and update every residual."""
        dual, rest = self.dual, np.delete(np.arange(len(self._roots)), rows)
        dual.residuals[rest] -= self._product(rest, rows, part.weights - dual.weights[rows])
        dual.weights[rows], dual.residuals[rows] = part.weights, part.residuals


@dataclass
class _RetrySchedule:
    """When to try a costly method: once SMO has spent `patience` times its cost since last time."""

    spent: float = 0.0
    patience: float = 1.0

    def due(self, cost: float) -> bool:
        return self.spent > self.patience * cost

    def taken(self, helped: bool) -> None:
        self.spent, self.patience = (
            0.0,
            _PATIENCE_AFTER_SUCCESS if helped else max(1.0, _BACK_OFF * self.patience),
        )


def _working_set(up: Array, down: Array, recent: Array) -> tuple[Array, Array]:
    """The next working set, and the rows of it that the set after it should keep.

    The set holds the rows with the steepest slopes in each direction, and the `recent` rows.
    Without that overlap, successive sets undo each other's work.
    """
    if len(up) <= WORKING_SET_SIZE:
        return np.arange(len(up)), recent
    up[recent] = down[recent] = -np.inf
    count = (WORKING_SET_SIZE - len(recent)) // 2
    chosen = np.zeros(len(up), bool)
    for slopes in (up, down):
        chosen[np.argpartition(slopes, -count)[-count:]] = True
    fresh = np.flatnonzero(chosen)
    chosen[recent] = True
    return np.flatnonzero(chosen), fresh[:: 1 if len(recent) else 2]


def _initial_dual(
    problem: Problem, rows: Rows, K: KernelRows, output: int, start_weights: Array | None
) -> Dual:
    """The dual at the start's weights, made feasible, or at zero weights if those are better."""
    y, scale = rows.y[:, output], rows.p / (2 * problem.reg)
    low, high = (scale * end for end in problem.loss._box(y))
    zero = Dual(np.zeros(len(y)), y.copy(), low, high, problem.loss._epsilon, bool(problem.trend))
    if start_weights is None:
        return zero
    c = with_sum(zero._replace(weights=start_weights[:, output].clip(low, high)), 0)
    every = np.arange(len(y))
    warm = zero._replace(weights=c, residuals=y - K.product(every, every, c))
    return warm if zero.gain(warm) > 0 else zero


class _OutputStatus(NamedTuple):
    """The best intercept for one output's weights, and that output's parts of E and of the gap."""

    intercept: float
    objective: float
    gap: float


def _output_status(reg: float, dual: Dual, y: Array) -> _OutputStatus:
    c, b = dual.weights, _best_intercept(dual) if dual.balanced else 0.0
    r = dual.residuals - b
    beyond = np.maximum(abs(r) - dual.epsilon, 0)
    losses = np.where(r > 0, dual.high, -dual.low) * beyond  # p V / (2 reg)
    gap = float((losses - c * r + dual.epsilon * abs(c)).sum())
    objective = 2 * losses.sum() + max(dot(c, y - dual.residuals), 0.0)
    return _OutputStatus(b, reg * float(objective), 2 * reg * max(gap, 0.0))


def _best_intercept(dual: Dual) -> float:
    """A weighted quantile of the loss's kinks, or the middle if a whole interval is best."""
    kinks, jumps = dual.residuals, dual.high - dual.low
    if dual.epsilon:
        kinks = np.concatenate([kinks - dual.epsilon, kinks + dual.epsilon])
        jumps = np.concatenate([dual.high, -dual.low])
    order = np.argsort(kinks)
    thresholds = dual.high.sum() * np.array([1 - _TIE_SHARE, 1 + _TIE_SHARE])
    ends = np.searchsorted(np.cumsum(jumps[order]), thresholds)
    return float(kinks[order[np.minimum(ends, len(order) - 1)]].mean())


def _solution(
    problem: Problem,
    rows: Rows,
    indices: Array,
    outputs: list[Decomposition],
    statuses: list[_OutputStatus],
) -> Solution:
    weights = np.column_stack([each.dual.weights for each in outputs])
    intercept, objective, gap = np.array(statuses).T
    support = np.flatnonzero(weights.any(axis=1))
    alpha = problem.loss._feasible(2 * problem.reg * weights / rows.p[:, None], rows.y)
    return Solution(
        problem.kernel,
        rows.X[support],
        weights[support],
        intercept + problem.offset,
        objective=float(objective.sum()),
        reg=problem.reg,
        solver="dual",
        center_indices=indices[support],
        gap=float(gap.sum()),
        multipliers=on_all_rows(problem, indices, alpha),
        fitted=rows.y - np.column_stack([each.dual.residuals for each in outputs]),
    )
