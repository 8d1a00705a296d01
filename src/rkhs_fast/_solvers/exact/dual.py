"""The exact model for a loss with kinks, through its dual.

The weights are c = p alpha / (2 reg), for multipliers alpha in the loss's box. The duality gap is
then the mean over rows of V(r) - alpha r + epsilon |alpha|, where r = y - f - b.

The dual of one output, improved a working set at a time.
"""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Rows, Settings, Solution
from ..._data.outliers import ordinary_share
from ..._linalg.dense import dot
from ..._native.types import Array
from ..._runtime import memory
from ...kernels._columns import WORTH_KEEPING
from .system import counted_rows, on_all_rows, require_room, weights_on
from .working_set import (
    READY,
    Dual,
    KernelRows,
    by_active_set,
    by_interior_point,
    by_pairs,
    padded,
    with_sum,
)

TOLERANCE, _MAX_ITER = 1e-5, 1000
#: Sums of the box's widths that differ by less than this share are tied.
_TIE = 1e-12

#: The rows in a working set, and the working sets between two looks at all the rows.
SIZE, _ROUNDS = 504, 10
#: A working set is left once its violation falls to this share, or after this many steps a row.
_REDUCTION, _STEPS = 0.1, 4
#: The fewest and the most rows for the interior-point method, and its bytes for each entry of K.
_SMALLEST, _LARGEST, _ENTRY_BYTES = 1000, 6000, 17
#: Its cost over the cube of the rows.
_INTERIOR_COST = 6
#: Costs at any size: of a working set, of the active-set method and of the interior-point method.
_ROUND_OVERHEAD, _ACTIVE_SET_OVERHEAD, _INTERIOR_OVERHEAD = 5e6, 1e8, 2e8
#: A step on a pair costs the first for each row, and the second at any size.
_STEP_COST, _STEP_OVERHEAD = 30, 3000
#: A dear method that helped is likely to be needed again. One that did not waits ever longer.
_EAGER, _BACK_OFF = 0.3, 3
#: A residual's likely rounding, over the size of the units in it, and over that of the residuals.
_UNIT_ROUNDING, _RESIDUAL_ROUNDING = 4e-15, 1e-15
#: Residuals are updated in float32 while the violation is this many times their likely error.
_ROUGH_MARGIN = 300


@dataclass
class _Turn:
    """When to try a dear method: once steps on pairs have cost as much since its last try."""

    spent: float = 0.0
    patience: float = 1.0

    def due(self, cost: float) -> bool:
        return self.spent > self.patience * cost

    def taken(self, helped: bool) -> None:
        self.spent, self.patience = 0.0, _EAGER if helped else max(1.0, _BACK_OFF * self.patience)


class Decomposition:
    """Steps on pairs are cheap, but crawl where K is ill-conditioned among the free weights.

    So they take turns with two methods that factor that part of K: an active-set method, which is
    quick from near the answer, and an interior-point method, which works from anywhere. Costs count
    multiply-adds, not seconds, to keep the result reproducible.
    """

    def __init__(self, K: KernelRows, dual: Dual, roots: Array) -> None:
        self._K, self.dual, self._roots = K, dual, roots
        self._active_set, self._interior = _Turn(), _Turn()
        self._recent = np.empty(0, np.intp)
        # While the residuals are updated in float32: the last exact ones, and the squared changes.
        self._exact = copy.deepcopy(dual) if K.rough_error < math.inf else None
        self._travelled = 0.0

    def settle(self) -> bool:
        """Make the residuals exact, now and from now on. False means that they were."""
        if (exact := self._exact) is not None:
            every, self._exact = np.arange(len(self._roots)), None
            change = self._K.product(every, every, self.dual.weights - exact.weights)
            self.dual.residuals[:] = exact.residuals - change
        return exact is not None

    def _product(self, rows: Array, units: Array, change: Array) -> Array:
        return self._K.product(rows, units, change, rough=self._exact is not None)

    @property
    def rounding(self) -> float:
        """The likely error in a residual."""
        terms = self.dual.weights * self._roots
        size = math.sqrt(dot(terms, terms)) * self._roots.max()
        return float(
            _UNIT_ROUNDING * size + _RESIDUAL_ROUNDING * np.median(abs(self.dual.residuals))
        )

    def advance(self, goal: float) -> bool:
        """Some rounds of work, but no more once the violation is `goal`.

        False means that only rounding is left.
        """
        up, down = self.dual.slopes()
        violation, floor = self.dual.violation(up, down), self.rounding
        if self._exact is not None:
            length = math.sqrt(self._travelled) or float((self.dual.high - self.dual.low).max())
            if not violation > max(_ROUGH_MARGIN * self._K.rough_error * length, floor):
                self.settle()
                return self.advance(goal)
        if not violation > floor:
            return False
        free = self.dual.is_free()
        b, count = self._intercept(up, down, free), int(free.sum())
        urgency = np.where(free, np.inf, np.maximum(up - b, down + b))
        ready = count > 0 and np.count_nonzero(urgency > 0) - count <= READY * count
        size = min(len(free), max(_SMALLEST, 2 * count))
        active_set_cost = count**2 * (count / 2 + 2 * self._K.cost) + _ACTIVE_SET_OVERHEAD
        interior_due = self._interior.due(_INTERIOR_COST * size**3 + _INTERIOR_OVERHEAD)
        if ready and self._active_set.due(active_set_cost):
            self.settle()
            solved = by_active_set(self._K, self.dual, b, floor)
            self._active_set.taken(helped := self.dual.gain(solved) > 0)
            self.dual = solved if helped else self.dual
        elif interior_due and size <= _LARGEST and memory.fits(_ENTRY_BYTES * size**2):
            self.settle()
            self._solve_interior(np.sort(np.argsort(-urgency)[:size]))
        else:
            active = np.arange(len(free))
            if len(active) > 2 * SIZE and not self._K.cached:  # the rest are far from moving
                active = np.flatnonzero(urgency > -violation / 2)
            part = self.dual.take(active)
            self._rounds(part, active, max(min(goal, violation / 2), floor))
            self._accept(part, active)
        return True

    def _intercept(self, up: Array, down: Array, free: Array) -> float:
        """The one that suits the free weights."""
        if not self.dual.balanced:
            return 0.0
        return float(np.median(up[free]) if free.any() else (up.max() - down.max()) / 2)

    def _rounds(self, part: Dual, active: Array, goal: float) -> None:
        recent = np.flatnonzero(np.isin(active, self._recent))
        for _ in range(_ROUNDS):
            up, down = part.slopes()
            if not (violation := part.violation(up, down)) > goal:
                break
            chosen, fresh = _working_set(up, down, recent)
            K, local = self._block(active[chosen]), part.take(chosen)
            whole = len(chosen) == len(active)
            tolerance = max(goal / 2, _REDUCTION * violation * (not whole))
            weights, steps = by_pairs(K, local, tolerance, _STEPS * SIZE)
            change = weights - local.weights
            part.residuals[:] -= self._product(active, active[chosen], change)
            self._travelled += dot(change, change)
            part.weights[chosen] = weights
            recent = fresh
            entries = len(K) ** 2 + len(active) * np.count_nonzero(change)
            cost = min(self._K.cost, WORTH_KEEPING) * entries + _ROUND_OVERHEAD
            cost += steps * (_STEP_COST * len(K) + _STEP_OVERHEAD)
            self._active_set.spent += cost
            self._interior.spent += cost
        self._recent = active[recent]

    def _solve_interior(self, chosen: Array) -> None:
        local = self.dual.take(chosen)
        solved = by_interior_point(self._block(chosen), local)
        self._interior.taken(helped := local.gain(solved) > 0)
        if helped:
            self._accept(solved, chosen)

    def _block(self, units: Array) -> Array:
        K = padded(len(units))
        self._K.block(units, K[: len(units), : len(units)])
        return K

    def _accept(self, part: Dual, rows: Array) -> None:
        dual, rest = self.dual, np.delete(np.arange(len(self._roots)), rows)
        dual.residuals[rest] -= self._product(rest, rows, part.weights - dual.weights[rows])
        dual.weights[rows], dual.residuals[rows] = part.weights, part.residuals


def _working_set(up: Array, down: Array, recent: Array) -> tuple[Array, Array]:
    """The rows most eager to move each way, with the `recent` ones; and those that are new.

    Without the overlap, successive sets undo each other's work.
    """
    if len(up) <= SIZE:
        return np.arange(len(up)), recent
    up[recent] = down[recent] = -np.inf
    count = (SIZE - len(recent)) // 2
    chosen = np.zeros(len(up), bool)
    for slopes in (up, down):
        chosen[np.argpartition(slopes, -count)[-count:]] = True
    fresh = np.flatnonzero(chosen)
    chosen[recent] = True
    return np.flatnonzero(chosen), fresh[:: 1 if len(recent) else 2]


class _Standing(NamedTuple):
    """Of one output."""

    intercept: float
    objective: float
    gap: float


def solve_dual(problem: Problem, settings: Settings, start: Solution | None) -> Solution:
    rows, indices = counted_rows(problem)
    m, tol = rows.shape[0], settings.tolerance(TOLERANCE)
    require_room(8 * (m * (16 + 8 * problem.k) + 2 * min(m, SIZE) ** 2), "the dual solver", m)
    K, roots = KernelRows(problem.kernel, rows.X), np.sqrt(problem.kernel._diagonal(rows.X))
    y, known = rows.y.T, weights_on(rows.X, start, problem.k)
    outputs = [
        Decomposition(K, _first(problem, rows, K, o, known), roots) for o in range(problem.k)
    ]
    standings = [_standing(problem.reg, each.dual, y[o]) for o, each in enumerate(outputs)]
    reason = "max_iter"

    def settled() -> Solution:
        for o, each in enumerate(outputs):
            if each.settle():
                standings[o] = _standing(problem.reg, each.dual, y[o])
        return _solution(problem, rows, indices, outputs, standings)

    for _ in range(settings.cap(_MAX_ITER)):
        moved = False
        for o, (each, now) in enumerate(zip(outputs, standings, strict=True)):
            if now.gap > tol * now.objective:
                # The gap falls about as fast as the violation does.
                goal = each.dual.violation(*each.dual.slopes()) * tol * now.objective / now.gap
                moved |= each.advance(goal / 2)
                standings[o] = _standing(problem.reg, each.dual, y[o])
        near = all(now.gap <= tol * now.objective for now in standings)
        solution = settled() if near else _solution(problem, rows, indices, outputs, standings)
        if settings.monitor.record(solution):
            return settled().but(stop_reason="callback")
        if all(now.gap <= tol * now.objective for now in standings):
            tol = settings.tolerance(TOLERANCE) * ordinary_share(problem, settings, solution)
            if all(now.gap <= tol * now.objective for now in standings):
                return solution
        elif not (moved or near):
            reason = "rounding"
            break
    return settled().but(stop_reason=reason)


def _first(problem: Problem, rows: Rows, K: KernelRows, output: int, known: Array | None) -> Dual:
    """The known weights made feasible, if that is better than zero."""
    y, scale = rows.y[:, output], rows.p / (2 * problem.reg)
    low, high = (scale * end for end in problem.loss._box(y))
    zero = Dual(np.zeros(len(y)), y.copy(), low, high, problem.loss._tube, bool(problem.trend))
    if known is None:
        return zero
    c = with_sum(zero._replace(weights=known[:, output].clip(low, high)), 0)
    every = np.arange(len(y))
    warm = zero._replace(weights=c, residuals=y - K.product(every, every, c))
    return warm if zero.gain(warm) > 0 else zero


def _standing(reg: float, dual: Dual, y: Array) -> _Standing:
    c, b = dual.weights, _best_intercept(dual) if dual.balanced else 0.0
    r = dual.residuals - b
    beyond = np.maximum(abs(r) - dual.epsilon, 0)
    losses = np.where(r > 0, dual.high, -dual.low) * beyond  # p V / (2 reg)
    gap = float((losses - c * r + dual.epsilon * abs(c)).sum())
    objective = 2 * losses.sum() + max(dot(c, y - dual.residuals), 0.0)
    return _Standing(b, reg * float(objective), 2 * reg * max(gap, 0.0))


def _best_intercept(dual: Dual) -> float:
    """A weighted quantile of the loss's kinks; the middle, if a whole interval is best."""
    kinks, jumps = dual.residuals, dual.high - dual.low
    if dual.epsilon:
        kinks = np.concatenate([kinks - dual.epsilon, kinks + dual.epsilon])
        jumps = np.concatenate([dual.high, -dual.low])
    order = np.argsort(kinks)
    levels = dual.high.sum() * np.array([1 - _TIE, 1 + _TIE])
    ends = np.searchsorted(np.cumsum(jumps[order]), levels)
    return float(kinks[order[np.minimum(ends, len(order) - 1)]].mean())


def _solution(
    problem: Problem,
    rows: Rows,
    indices: Array,
    outputs: list[Decomposition],
    standings: list[_Standing],
) -> Solution:
    weights = np.column_stack([each.dual.weights for each in outputs])
    intercept, objective, gap = np.array(standings).T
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
