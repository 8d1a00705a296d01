"""Scales for widths and tolerances that outliers in y cannot inflate."""

import numpy as np

from .._linalg.dense import dot, quantiles
from .._native.types import Array
from .problem import Problem, Solution
from .rows import Rows
from .settings import Settings

#: A residual of more than this many times the median's size is an outlier's.
_FAR = 10
#: The ordinary rows of a sample can have no loss at all, but a tolerance must stay positive.
_LEAST_SHARE = 1e-4
#: The median of this many rows is within a few percent of that of all.
_SAMPLE = 1024
#: A residual below this share of y's scale is that of a row which the fit passes through.
_FITTED = 1e-6


def smoothed(problem: Problem, share: float, settings: Settings, near: Solution) -> Problem:
    """The problem with any kinks rounded over this share of a margin, or of a typical residual."""
    if not problem.loss._kinked:
        return problem
    size = 1.0 if problem.loss._targets == "signs" else typical_residual(problem, settings, near)
    return problem.but(loss=problem.loss._smoothed(share * size))


def typical_residual(problem: Problem, settings: Settings, near: Solution) -> float:
    """The median size of a residual, which is positive."""
    return _residuals(problem, settings, near)[2]


def ordinary_share(problem: Problem, settings: Settings, near: Solution) -> float:
    """About the share of E that is not owed to outliers; 1 unless they make most of it.

    A robust loss does not try to fit them, so a tolerance should not count their part.
    """
    if not problem.loss._robust:
        return 1.0
    rows, r, size = _residuals(problem, settings, near)
    values = problem.loss._pointwise().evaluate(rows.y - r.clip(-_FAR * size, _FAR * size), rows.y)
    ordinary = 2 * dot(rows.p, values[0])
    if ordinary < near.objective:
        ordinary += 2 * near.reg * near.function().rkhs_norm() ** 2
    return max(ordinary / near.objective, _LEAST_SHARE) if ordinary < near.objective else 1.0


def is_within(tol: float, problem: Problem, settings: Settings, solution: Solution) -> bool:
    """Whether the solution's gap is within `tol` of the ordinary part of E."""
    assert solution.gap is not None
    goal = tol * abs(solution.objective)
    return solution.gap <= goal and solution.gap <= goal * ordinary_share(
        problem, settings, solution
    )


def _residuals(problem: Problem, settings: Settings, near: Solution) -> tuple[Rows, Array, float]:
    """A sample of rows, their residuals, and the median size of those."""
    rows = settings.sample(problem.rows, _SAMPLE)[:]
    r = rows.y - near.function().predict(rows.X)
    if problem.intercept and not near.weights.any():  # the intercept may be y's mean
        r -= quantiles(r, rows.p, 0.5)
    # A fit with kinks can pass through half of the rows, which says nothing of the others.
    sizes = np.where(abs(r) > _FITTED * problem.scale, abs(r), 0).sum(axis=1) / problem.k
    size = quantiles(sizes[:, None], rows.p * (sizes > 0), 0.5)[0]
    return rows, r, float(size) or problem.scale
