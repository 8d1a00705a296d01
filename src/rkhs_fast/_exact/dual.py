"""The exact model for a loss with kinks, through its dual.

The weights are c = p alpha / (2 reg), for multipliers alpha in the loss's box. The duality gap is
then the mean over rows of V(r) - alpha r + epsilon |alpha|, where r = y - f - b.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot
from .._native.types import Array
from .._problem import Problem, Rows, Settings, Solution
from .._problem.robust import ordinary_share
from .decomposition import SIZE, Decomposition
from .kernel_rows import KernelRows
from .rows import counted_rows, on_all_rows, require_room, weights_on
from .working_set import Dual, with_sum

TOLERANCE, _MAX_ITER = 1e-5, 1000
#: Sums of the box's widths that differ by less than this share are tied.
_TIE = 1e-12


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
    zero = Dual(np.zeros(len(y)), y.copy(), low, high, problem.loss._tube, problem.intercept)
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
