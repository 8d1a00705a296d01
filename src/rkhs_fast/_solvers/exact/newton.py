"""The exact model for a smooth loss: Newton's method on 2 reg c + p V'(K c + b) = 0."""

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

_TOLERANCE, _MAX_ITER = 1e-12, 200
#: Room for this many arrays of y's size.
_COPIES = 30
#: Rounding has the last word after this many steps in a row that lower E by less than this share.
_STALLS, _PROGRESS = 3, 1e-13
#: Damping is divided by the second after a step longer than the first, and else grows by the third.
_LONG_STEP, _RELIEF, _CAUTION = 0.6, 10, 4
#: Less curvature than this, times reg over K's diagonal, is as good as none.
_LEAST_CURVATURE = 1e-7
#: The loosest relative accuracy of a step. Nearer the end it is the root of the relative gap.
_FORCING = 0.05
#: The whole step stands if it leaves this share of the slope. A search has the second's accuracy.
_FLAT, _SEARCH_TOLERANCE = 0.05, 0.01
#: The longest step, which is allowed while its rounding is below this share of E.
_LONGEST, _SAFE_ROUNDING = 4, 1e-8


class _NewtonPoint(NamedTuple):
    c: Array
    Kc: Array
    b: Array
    objective: float
    values: Array
    slopes: Array
    curvatures: Array


def solve_newton(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    rows, indices = counted_rows(problem)
    require_room(8 * _COPIES * rows.y.size, "Newton's method", rows.shape[0])
    system, tol = (
        NewtonSystem(problem, rows.X, solver, settings.rng),
        settings.tolerance(_TOLERANCE),
    )
    point, damping, stalls = _first(problem, rows, system, start), 1.0, 0
    for count in range(settings.cap(_MAX_ITER) + 1):
        alpha, gap, gradient = _certified(problem, rows, system, point)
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
        if stalls == _STALLS or count == settings.cap(_MAX_ITER):
            break
        before = point.objective
        relative_gap = gap / abs(before) if before else 1.0
        s, d = _direction(problem, rows, system, point, gradient, damping, relative_gap)
        point, length = _line_search(problem, rows, system, point, s, d)
        damping = damping / _RELIEF if length > _LONG_STEP else min(_CAUTION * damping, 1.0)
        stalls = 0 if point.objective < before - _PROGRESS * abs(before) else stalls + 1
    return solution.but(
        stop_reason="rounding" if stalls == _STALLS and system.finished else "max_iter"
    )


def _at(problem: Problem, rows: Rows, c: Array, Kc: Array, b: Array) -> _NewtonPoint:
    values, slopes, curvatures = problem.loss._pointwise().evaluate(Kc + b, rows.y)
    objective = dot(rows.p, values) + problem.reg * max(dot(c, Kc), 0.0)
    return _NewtonPoint(c, Kc, b, objective, values, slopes, curvatures)


def _first(
    problem: Problem, rows: Rows, system: NewtonSystem, start: Solution | None
) -> _NewtonPoint:
    zero = np.zeros(rows.y.shape)
    cold = _at(problem, rows, zero, zero, problem.level - problem.offset)
    c = balanced_weights(problem, rows, start)
    if start is None or c is None:
        return cold
    c -= problem.loss._coupled * c.mean(axis=1, keepdims=True)
    warm = _at(problem, rows, c, system.K.apply(c), start.intercept - problem.offset)
    return min(cold, warm, key=lambda point: point.objective)


def _certified(
    problem: Problem, rows: Rows, system: NewtonSystem, point: _NewtonPoint
) -> tuple[Array, float, Array]:
    """Multipliers, their duality gap, and E's gradient in c."""
    loss, p, alpha = problem.loss, rows.p[:, None], -point.slopes
    if loss._has_dual:
        if problem.trend:
            up, down = ((p * np.maximum(side, 0)).sum(axis=0) for side in (alpha, -alpha))
            alpha = loss._balanced(alpha, rows.y, up, down, problem.moments.mean)
        tilt = (alpha * (point.Kc + point.b) - loss._dual(alpha, rows.y)).sum(axis=1)
    else:
        alpha, psi = tangents(problem, rows, point.Kc, point.b)
        tilt = (alpha * point.Kc).sum(axis=1) - psi
    lacks = [2 * problem.reg * point.c - p * a for a in (alpha, -point.slopes)]
    images = system.K.apply(np.hstack(lacks[: 1 + bool(problem.trend)]))
    apart = abs(dot(lacks[0], images[:, : problem.k])) / (4 * problem.reg)
    gap = max(dot(rows.p, point.values + tilt), 0) + apart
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
    """The steps in c and b.

    Where V is nearly linear, Newton's step would fly off. So `damping` adds a share of the
    curvature of the parabola that has V's value and slope, and bottoms out at about zero.
    """
    p, reg = rows.p[:, None], problem.reg
    w = problem.loss._newton_weights(point.slopes, point.curvatures, rows.y)
    heights = np.where(point.values > 0, point.values, np.inf)[:, None] + 1e-300
    w = np.maximum(w, damping * point.slopes**2 / heights)
    least = _LEAST_CURVATURE * p * min(reg / (system.K.diagonal.max() or 1), 1)
    noise = 2 * reg / np.maximum(p * w, least)
    pull, precision = (p * point.slopes).sum(axis=0), min(_FORCING, math.sqrt(relative_gap))

    def allowed(s: Array, d: Array) -> float:
        return -precision * (dot(gradient, s) + dot(pull, d)) / (2 * reg)

    return system.solve(noise, -noise * (point.c + p * point.slopes / (2 * reg)), allowed)


def _line_search(
    problem: Problem, rows: Rows, system: NewtonSystem, point: _NewtonPoint, s: Array, d: Array
) -> tuple[_NewtonPoint, float]:
    """The whole step if it ends near the least E along its line, and else that least."""
    Ks = system.K.apply(s)
    weighted = rows.p[:, None] * (Ks + d)
    # A whole step removes the part of c that K cannot see. Longer ones inflate it, and its
    # rounding would come to hide E's slope.
    rounding = 1e-16 * problem.reg * dot(abs(s).sum(axis=1), np.sqrt(system.K.diagonal)) ** 2
    longest = _LONGEST if rounding < _SAFE_ROUNDING * abs(point.objective) else 1

    def moved(length: float) -> _NewtonPoint:
        c, Kc, b = point.c + length * s, point.Kc + length * Ks, point.b + length * d
        return _at(problem, rows, c, Kc, b)

    def slope(length: float) -> float:
        if (there := moved(length)).objective == math.inf:
            return math.inf
        return dot(there.slopes, weighted) + 2 * problem.reg * dot(there.c, Ks)

    length, first, last = 1.0, slope(0.0), slope(1.0)
    if not first < 0:
        return point, 0.0
    if abs(last) > -_FLAT * first:
        while last < 0 and length < longest:
            last = slope(length := 2 * length)
        low = 0.0
        # Interpolation is lost on an exponential, so its bracket is first halved.
        while problem.loss._steep and last > -first and length - low > _SEARCH_TOLERANCE * low:
            if (middle := slope(half := (low + length) / 2)) < 0:
                low = half
            else:
                length, last = half, middle
        if problem.loss._steep and last > -first:
            length = low
        elif last > 0:
            length = brentq(slope, low, length, xtol=1e-300, rtol=_SEARCH_TOLERANCE, disp=False)
    return moved(length), length
