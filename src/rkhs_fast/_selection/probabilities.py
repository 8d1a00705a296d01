"""Calibrating scores into class probabilities: Platt scaling (1999), for any number of classes.

The probabilities are softmax(slope * scores + bias), with one slope and a bias for each class.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot, matmul, row_dots
from .._linalg.statistics import z_score
from .._native.types import Array
from .records import Records

#: A bias has this prior deviation.
_BIAS_DEVIATION = 1.0
#: The steepness, which is the slope times the scores' spread, has this prior deviation.
_SLOPE_DEVIATION = 50.0
#: Newton's method ends when a step would lower the mean log loss by less than this.
_TOLERANCE = 1e-7
#: The steepness stays positive, so that even uninformative scores keep their order.
_MIN_STEEPNESS = 1e-3
_MAX_STEPS = 50


class Calibration(NamedTuple):
    slope: float
    bias: Array
    #: The slope times the scores' spread.
    steepness: float
    #: The log loss of each row.
    losses: Array


def calibrated(
    scores: Array, chosen: Array, p: Array, n: float, near: Calibration | None = None
) -> Calibration:
    """The most probable slope and biases, for rows of weights p that stand for n observations.

    `chosen` is true at each row's class. A single column of scores is for the second of two
    classes, and the first class scores 0. The labels are smoothed by one observation's worth, so
    that scores which separate the classes still give a finite slope. The search starts from `near`,
    if that is given.
    """
    if scores.shape[1] == 1:
        scores, chosen = np.hstack([0 * scores, scores]), np.hstack([~chosen, chosen])
    p, k = p / p.sum(), scores.shape[1]
    scores = scores - scores.mean(axis=1, keepdims=True)
    scores = scores / (spread := dot(p, np.ptp(scores, axis=1)) or 1.0)
    targets = (n * chosen + 1 / k) / (n + 1)
    target_moments = np.append(np.einsum("i,ij", p, targets), dot(p, row_dots(targets, scores)))
    # The biases are free to undo what the slope does to the mean scores.
    means = np.einsum("i,ij", p, scores)
    means /= np.hypot.reduce(means) or 1.0
    precision = np.eye(k + 1) / (n * _SLOPE_DEVIATION**2)
    precision[:k, :k] += (np.eye(k) - np.outer(means, means)) / (n * _BIAS_DEVIATION**2)

    def evaluate(x: Array) -> tuple[float, Array, Array]:
        tops = (logits := x[-1] * scores + x[:-1]).max(axis=1)
        exps = np.exp(logits - tops[:, None])
        logs = np.log(totals := exps.sum(axis=1)) + tops
        return (
            dot(p, logs) + dot(x, precision @ x / 2 - target_moments),
            exps / totals[:, None],
            logs,
        )

    # Newton's method, with step halving. x holds the k biases and then the steepness.
    x = np.append(np.zeros(k), 2.0) if near is None else np.append(near.bias, near.steepness)
    value, probabilities, logs = evaluate(x)
    for _ in range(_MAX_STEPS):
        weighted = p[:, None] * probabilities
        means = np.column_stack([probabilities, row_dots(probabilities, scores)])
        moments = np.diag(np.append(weighted.sum(axis=0), dot(weighted, scores**2))) + precision
        moments[-1, :-1] = moments[:-1, -1] = np.einsum("ij,ij->j", weighted, scores)
        hessian = matmul(means.T, p[:, None] * means, add_to=moments, factor=-1.0)
        gradient = np.einsum("i,ij", p, means) - target_moments + precision @ x
        step = np.linalg.solve(hessian, gradient)
        if x[-1] - step[-1] < _MIN_STEEPNESS:
            step[-1] = x[-1] - _MIN_STEEPNESS
            step[:-1] = np.linalg.solve(hessian[:k, :k], gradient[:k] - hessian[:k, k] * step[-1])
        while dot(step, gradient) > _TOLERANCE and not (found := evaluate(x - step))[0] < value:
            step /= 2
        if not dot(step, gradient) > _TOLERANCE:
            break
        x, (value, probabilities, logs) = x - step, found
    losses = logs - row_dots(x[-1] * scores + x[:-1], chosen.astype(float))
    return Calibration(float(x[-1] / spread), x[:-1], float(x[-1]), losses)


def biases_help(scores: Array, sample: Records, slope: float, bias: Array) -> bool:
    """Whether the biases put significantly more left-out rows in their right class."""
    chosen = sample.y > 0
    if scores.shape[1] == 1:
        scores, chosen = np.hstack([0 * scores, scores]), np.hstack([~chosen, chosen])
    rows = np.arange(len(scores))
    plain, biased = (chosen[rows, (slope * scores + b).argmax(axis=1)] for b in (0, bias))
    return z_score(1.0 * biased - plain, sample.p, sample.counts) > 1
