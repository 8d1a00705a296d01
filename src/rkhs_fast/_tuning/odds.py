"""From scores for classes to probabilities, by one factor that leaves their order as it is."""

import math
from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot, row_dots
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array

#: The factor times the scores' spread lies between these. Scores that say nothing get the first.
_FLATTEST, _FIRST, _STEEPEST = 1e-3, 4.0, 1e3
#: The search ends once the slope of the mean log loss in the factor's logarithm is this small.
_LEVEL = 1e-10


class Odds(NamedTuple):
    slope: float
    log_loss: float


def calibrated(scores: Array, chosen: Array, p: Array) -> Odds:
    """The slope at which softmax(slope * scores) has the least log loss.

    `chosen` is true at each row's class. One column is the second of two classes, whose first
    scores 0. As in Platt's method, the labels are doubted by one row's worth, so that scores
    which part the classes still give a finite slope.
    """
    if scores.shape[1] == 1:
        scores, chosen = np.hstack([0 * scores, scores]), np.hstack([~chosen, chosen])
    scores, p = scores - scores.max(axis=1, keepdims=True), p / p.sum()
    spread = -dot(p, scores.min(axis=1)) or 1.0
    scores, doubt = scores / spread, dot(p, p) / (1 + dot(p, p))
    aim = dot(p, (1 - doubt) * row_dots(scores, chosen.astype(float)) + doubt * scores.mean(axis=1))

    def evaluate(x: Array, _: object = None) -> Point[float]:
        slope = math.exp(np.clip(x[0], math.log(_FLATTEST), math.log(_STEEPEST)))
        totals = (odds := np.exp(slope * scores)).sum(axis=1)
        rise = slope * (dot(p, row_dots(odds, scores) / totals) - aim)
        inside = math.log(_FLATTEST) < x[0] < math.log(_STEEPEST)
        return Point(x, dot(p, np.log(totals)) - slope * aim, np.array([rise * inside]), slope)

    point = evaluate(np.array([math.log(_FIRST)]))
    for point in lbfgs(evaluate, lambda g, _: g / (1 + abs(g)), point, noise=1e-14):  # noqa: B020
        if abs(point.gradient[0]) < _LEVEL:
            break
    return Odds(point.detail / spread, point.value)
