"""Scales for widths and tolerances that outliers in y cannot inflate."""

import numpy as np

from .._linalg.dense import dot
from .._problem import Problem, Rows, Settings, Solution
from .._types import Array
from ..losses import KinkedLoss, Smoothed, Square
from .kinks import residual_scale

#: A residual of more than this many times the median's size is an outlier's.
_FAR = 10
#: The ordinary rows of a sample can have no loss at all, but a tolerance must stay positive.
_LEAST_SHARE = 1e-4


def smoothed(problem: Problem, share: float, settings: Settings, near: Solution) -> Problem:
    """The problem with any kinks rounded over this share of a margin, or of a typical residual."""
    if not isinstance(problem.loss, KinkedLoss):
        return problem
    size = 1.0 if problem.loss._targets == "signs" else typical_residual(problem, settings, near)
    return problem.but(loss=Smoothed(problem.loss, share * size))


def typical_residual(problem: Problem, settings: Settings, near: Solution) -> float:
    """The median size of a residual, which is positive."""
    return _residuals(problem, settings, near)[2]


def ordinary_share(problem: Problem, settings: Settings, near: Solution) -> float:
    """About the share of E that is not owed to outliers; 1 unless they make most of it.

    A robust loss does not try to fit them, so a tolerance should not count their part.
    """
    if problem.loss._targets != "values" or problem.loss == Square():
        return 1.0
    rows, r, size = _residuals(problem, settings, near)
    values = problem.loss._pointwise().evaluate(rows.y - r.clip(-_FAR * size, _FAR * size), rows.y)
    ordinary = 2 * (dot(rows.p, values[0]) + near.reg * near.function().rkhs_norm() ** 2)
    return max(ordinary / near.objective, _LEAST_SHARE) if ordinary < near.objective else 1.0


def _residuals(problem: Problem, settings: Settings, near: Solution) -> tuple[Rows, Array, float]:
    """A sample of rows, their residuals, and the median size of those."""
    rows = settings.sample(problem.rows, 1024)[:]
    r = rows.y - near.function().predict(rows.X)
    if problem.intercept and not near.weights.any():  # the intercept may be y's mean
        r -= _medians(r, rows.p)
    # A fit with kinks can pass through half of the rows, which says nothing of the others.
    sizes = np.where(abs(r) > 1e-6 * residual_scale(problem), abs(r), 0).sum(axis=1) / problem.k
    size = _medians(sizes[:, None], rows.p * (sizes > 0))[0]
    return rows, r, float(size) or residual_scale(problem)


def _medians(values: Array, p: Array) -> Array:
    """The weighted median of each column."""
    order = np.argsort(values, axis=0)
    middle = np.argmax(np.cumsum(p[order], axis=0) >= p.sum() / 2, axis=0)
    return np.asarray(np.take_along_axis(values, order, axis=0)[middle, np.arange(len(middle))])
