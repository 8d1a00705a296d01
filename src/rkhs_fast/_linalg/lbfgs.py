"""Preconditioned L-BFGS.

scipy's takes no preconditioner, and cannot hand an evaluation the point it set out from.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from .._native.types import Array
from .dense import dot

Detail = TypeVar("Detail")

#: The pairs remembered, and the evaluations allowed in one line search.
_MEMORY, _TRIALS = 20, 25
#: Wolfe's constants: the share of the predicted fall to be made, and of the slope that may be left.
_DECREASE, _CURVATURE = 1e-4, 0.9
#: Where noise hides the values, a step passes unless the slope has turned up by this share.
_OVERSHOOT = 0.8
#: A fall below this share of the value is lost in rounding.
_ROUNDING = 1e-14
#: A step that is too short grows by the first. A bracket is cut between the others, off its ends.
_GROWTH, _LEAST_CUT, _MOST_CUT = 4, 0.1, 0.7


@dataclass(frozen=True)
class Point(Generic[Detail]):
    x: Array
    value: float
    gradient: Array
    detail: Detail


def lbfgs(
    evaluate: Callable[[Array, Point[Detail]], Point[Detail]],
    precondition: Callable[[Array, Point[Detail]], Array],
    point: Point[Detail],
    *,
    noise: float = 0.0,
) -> Iterator[Point[Detail]]:
    """Yield each step from `point`, until none lowers the value. The caller stops it sooner.

    Both functions are also given the current point. The first step tried is minus the
    preconditioned gradient. Values that differ by less than `noise` are told apart by slopes.
    """
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    while True:
        direction = -_inverse_hessian(pairs, precondition, point)
        found = _line_search(evaluate, point, direction, noise)
        if found is None:
            if not pairs:
                return
            pairs.clear()
            continue
        step, change = found.x - point.x, found.gradient - point.gradient
        if (curvature := dot(step, change)) > 0:
            pairs.append((step, change, curvature))
        point = found
        yield point


def _inverse_hessian(
    pairs: deque[tuple[Array, Array, float]],
    precondition: Callable[[Array, Point[Detail]], Array],
    point: Point[Detail],
) -> Array:
    """The two-loop recursion, applied to the point's gradient."""
    v, shares = point.gradient.copy(), []
    for step, change, curvature in reversed(pairs):
        shares.append(dot(step, v) / curvature)
        v -= shares[-1] * change
    v = precondition(v, point)
    if pairs:
        _, change, curvature = pairs[-1]
        v *= curvature / (dot(change, precondition(change, point)) or curvature)
    for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        v += (share - dot(change, v) / curvature) * step
    return v


def _line_search(
    evaluate: Callable[[Array, Point[Detail]], Point[Detail]],
    start: Point[Detail],
    direction: Array,
    noise: float,
) -> Point[Detail] | None:
    """A point that meets the weak Wolfe conditions, or else the furthest that is lower."""
    fall = -dot(start.gradient, direction)
    low, high = (0.0, start.value, -fall), None  # each a length, a value and a slope
    length, best = 1.0, None
    for _ in range(_TRIALS):
        if not length * fall > (0 if noise else _ROUNDING * abs(start.value)):
            break
        trial = evaluate(start.x + length * direction, start)
        slope, rise = dot(trial.gradient, direction), trial.value - start.value
        hidden = abs(rise) < noise and slope < _OVERSHOOT * fall
        if not (rise < -_DECREASE * length * fall or hidden):
            high = length, trial.value, slope
        elif slope < -_CURVATURE * fall:
            low, best = (length, trial.value, slope), trial
        else:
            return trial
        length = _GROWTH * length if high is None else _interpolate(low, high)
    return best


def _interpolate(low: tuple[float, float, float], high: tuple[float, float, float]) -> float:
    """The minimum of the parabola through both values and the low slope, kept off the ends."""
    width = high[0] - low[0]
    fall = -low[2] * width
    bend = high[1] - low[1] + fall
    fraction = fall / (2 * bend) if bend > 0 else _LEAST_CUT
    return low[0] + width * float(np.clip(fraction, _LEAST_CUT, _MOST_CUT))
