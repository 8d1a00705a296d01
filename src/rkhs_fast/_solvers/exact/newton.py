"""The exact model for a smooth loss, by Newton's method on 2 reg c + p V'(K c + b) = 0.

This is an inexact Newton method (Dembo, Eisenstat and Steihaug, 1982) with damping and a line
search. Each step is a weighted ridge problem, as in iteratively reweighted least squares (IRLS),
which `newton_step` solves. The iteration ends when the duality gap is small.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from ..._data import Problem, Rows, Settings, Solution
from ..._data.loss_floor import tangents
from ..._data.outliers import is_within
from ..._linalg.dense import dot
from ..._native.types import Array
from .newton_step import NewtonSystem
from .system import balanced_weights, counted_rows, on_all_rows, require_room

#: By default the duality gap must fall to this share of E.
_TOLERANCE = 1e-12
_MAX_ITER = 200
#: The solver needs room for this many arrays of y's size.
_WORK_ARRAYS = 30
#: A step that lowers E by less than this share counts as a stall.
_MIN_PROGRESS = 1e-13
#: After this many stalls in a row, only rounding is taken to be left.
_MAX_STALLS = 3

#: A step counts as long if the line search keeps more than this share of it.
_LONG_STEP = 0.6
#: The damping is divided by this after a long step.
_DAMPING_DECREASE = 10
#: The damping is multiplied by this after any other step.
_DAMPING_INCREASE = 4
#: A curvature below this, times reg over K's diagonal, is as good as none.
_MIN_CURVATURE = 1e-7
#: A step is solved to at least this relative accuracy. Nearer the end, the accuracy is the square
#: root of the relative gap.
_MAX_FORCING = 0.05

#: The full step is accepted if the slope at its end is within this share of the initial slope.
_ACCEPTED_SLOPE = 0.05
#: Otherwise the line search finds the best length to this relative accuracy.
_SEARCH_TOLERANCE = 0.01
#: The line search may extend a step to this many times its length.
_MAX_LENGTH = 4
#: It may do so only while the step's rounding is below this share of E.
_SAFE_ROUNDING = 1e-8


def solve_newton(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    rows, indices = counted_rows(problem)
    require_room(8 * _WORK_ARRAYS * rows.y.size, "Newton's method", rows.shape[0])
    system = NewtonSystem(problem, rows.X, solver, settings.rng)
    tol = settings.tolerance(_TOLERANCE)
    point = _initial_point(problem, rows, system, start)
    damping, stalls = 1.0, 0
    for count in range(settings.cap(_MAX_ITER) + 1):
        alpha, gap, gradient = _duality_gap(problem, rows, system, point)
        solution = Solution(
            problem.kernel,
            rows.X,
            point.c,
            point.b + problem.offset - problem.loss._coupled * point.b.mean(),
            point.objective,
            problem.reg,
            solver=system.name,
            center_indices=indices,
            gap=gap,
            multipliers=on_all_rows(problem, indices, alpha),
            fitted=point.Kc,
        )
        if count and settings.monitor.record(solution):
            return solution.but(stop_reason="callback")
        if is_within(tol, problem, settings, solution):
            return solution
        if stalls == _MAX_STALLS or count == settings.cap(_MAX_ITER):
            break
        before = point.objective
        relative_gap = gap / abs(before) if before else 1.0
        s, d = _direction(problem, rows, system, point, gradient, damping, relative_gap)
        point, length = _line_search(problem, rows, system, point, s, d)
        damping = (
            damping / _DAMPING_DECREASE
            if length > _LONG_STEP
            else min(_DAMPING_INCREASE * damping, 1.0)
        )
        stalls = 0 if point.objective < before - _MIN_PROGRESS * abs(before) else stalls + 1
    return solution.but(
        stop_reason="rounding" if stalls == _MAX_STALLS and system.finished else "max_iter"
    )


class _NewtonPoint(NamedTuple):
    """An iterate, with its E and the loss's value and derivatives on each row."""

    c: Array
    Kc: Array
    b: Array
    objective: float
    values: Array
    slopes: Array
    curvatures: Array


def _point_at(problem: Problem, rows: Rows, c: Array, Kc: Array, b: Array) -> _NewtonPoint:
    values, slopes, curvatures = problem.loss._pointwise().evaluate(Kc + b, rows.y)
    objective = dot(rows.p, values) + problem.reg * max(dot(c, Kc), 0.0)
    return _NewtonPoint(c, Kc, b, objective, values, slopes, curvatures)


def _initial_point(
    problem: Problem, rows: Rows, system: NewtonSystem, start: Solution | None
) -> _NewtonPoint:
    """The constant, or the start's function if that has a lower E."""
    zero = np.zeros(rows.y.shape)
    cold = _point_at(problem, rows, zero, zero, problem.level - problem.offset)
    c = balanced_weights(problem, rows, start)
    if start is None or c is None:
        return cold
    c -= problem.loss._coupled * c.mean(axis=1, keepdims=True)
    warm = _point_at(problem, rows, c, system.K.apply(c), start.intercept - problem.offset)
    return min(cold, warm, key=lambda point: point.objective)


def _duality_gap(
    problem: Problem, rows: Rows, system: NewtonSystem, point: _NewtonPoint
) -> tuple[Array, float, Array]:
    """Feasible multipliers at this point, their duality gap, and E's gradient in c."""
    loss, p, alpha = problem.loss, rows.p[:, None], -point.slopes
    if loss._has_dual:
        if problem.trend:
            up, down = ((p * np.maximum(side, 0)).sum(axis=0) for side in (alpha, -alpha))
            alpha = loss._balanced(alpha, rows.y, up, down, problem.moments.mean)
        dual_terms = (alpha * (point.Kc + point.b) - loss._dual(alpha, rows.y)).sum(axis=1)
    else:
        alpha, psi = tangents(problem, rows, point.Kc, point.b)
        dual_terms = (alpha * point.Kc).sum(axis=1) - psi
    imbalances = [2 * problem.reg * point.c - p * a for a in (alpha, -point.slopes)]
    # The first imbalance gives the gap, and the second the gradient. Without an intercept, one
    # product serves for both.
    images = system.K.apply(np.hstack(imbalances[: 1 + bool(problem.trend)]))
    norm_gap = abs(dot(imbalances[0], images[:, : problem.k])) / (4 * problem.reg)
    gap = max(dot(rows.p, point.values + dual_terms), 0) + norm_gap
    return alpha, min(gap, point.objective) if loss._has_dual else gap, images[:, -problem.k :]


def _direction(
    problem: Problem,
    rows: Rows,
    system: NewtonSystem,
    point: _NewtonPoint,
    gradient: Array,
    damping: float,
    relative_gap: float,
) -> tuple[Array, Array]:
    """Newton's steps in c and b.

    Where V is nearly linear, the plain step would be far too long. So the curvature is raised to at
    least `damping` times that of the parabola which has V's value and slope, and whose minimum is
    about zero.
    """
    p, reg = rows.p[:, None], problem.reg
    w = problem.loss._newton_weights(point.slopes, point.curvatures, rows.y)
    values = np.where(point.values > 0, point.values, np.inf)[:, None] + 1e-300
    w = np.maximum(w, damping * point.slopes**2 / values)
    min_curvature = _MIN_CURVATURE * p * min(reg / (system.K.diagonal.max() or 1), 1)
    noise = 2 * reg / np.maximum(p * w, min_curvature)
    d_intercept = (p * point.slopes).sum(axis=0)
    precision = min(_MAX_FORCING, math.sqrt(relative_gap))

    def allowed(s: Array, d: Array) -> float:
        return -precision * (dot(gradient, s) + dot(d_intercept, d)) / (2 * reg)

    return system.solve(noise, -noise * (point.c + p * point.slopes / (2 * reg)), allowed)


def _line_search(
    problem: Problem, rows: Rows, system: NewtonSystem, point: _NewtonPoint, s: Array, d: Array
) -> tuple[_NewtonPoint, float]:
    """The next point along the steps s in c and d in b, and the length taken.

    The full step is taken if it ends near the minimum of E on its line. Otherwise that minimum is
    searched for.
    """
    Ks = system.K.apply(s)
    weighted = rows.p[:, None] * (Ks + d)
    # A full step removes the part of c that is in K's null space. Longer steps inflate that part,
    # and its rounding would come to hide E's slope.
    rounding = 1e-16 * problem.reg * dot(abs(s).sum(axis=1), np.sqrt(system.K.diagonal)) ** 2
    longest = _MAX_LENGTH if rounding < _SAFE_ROUNDING * abs(point.objective) else 1

    def moved(length: float) -> _NewtonPoint:
        c, Kc, b = point.c + length * s, point.Kc + length * Ks, point.b + length * d
        return _point_at(problem, rows, c, Kc, b)

    def slope(length: float) -> float:
        if (there := moved(length)).objective == math.inf:
            return math.inf
        return dot(there.slopes, weighted) + 2 * problem.reg * dot(there.c, Ks)

    length = 1.0
    initial_slope, end_slope = slope(0.0), slope(1.0)
    if not initial_slope < 0:
        return point, 0.0
    if abs(end_slope) > -_ACCEPTED_SLOPE * initial_slope:
        while end_slope < 0 and length < longest:
            end_slope = slope(length := 2 * length)
        low = 0.0
        # Interpolation does badly on an exponential, so a steep loss bisects its bracket first.
        while (
            problem.loss._steep
            and end_slope > -initial_slope
            and length - low > _SEARCH_TOLERANCE * low
        ):
            if (middle := slope(half := (low + length) / 2)) < 0:
                low = half
            else:
                length, end_slope = half, middle
        if problem.loss._steep and end_slope > -initial_slope:
            length = low
        elif end_slope > 0:
            length = brentq(slope, low, length, xtol=1e-300, rtol=_SEARCH_TOLERANCE, disp=False)
    return moved(length), length
