"""Everything that the library does about outliers in y.

A solver of a robust loss first clips the far targets (`clipping_for`), which does not change the
minimiser. Such a loss is linear far from the fitted function, so the distance to a far target adds
only a constant to the objective E. If it were left in, that constant would swamp the digits and the
tolerances of everything else. The solver also bases its tolerances and smoothing widths on the
residuals that are not outliers (`ordinary_share` and `typical_residual`).

Model selection learns a kernel from winsorised targets (`pulled_in` and `discounted`).

A square-loss fit keeps its outliers, but names the rows that spoil it (`spoiling_rows`).
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot
from .._linalg.statistics import quantiles, robust_deviations, winsorised
from .._model import KernelModel
from .._native.types import Array
from ..losses import Loss
from .problem import Problem, Solution
from .rows import Rows, fixed_sample, moments
from .settings import Settings

#: The bulk of y ends at the first gap where the sorted distances from the median grow by this
#: factor. y is clipped at this many times the radius of the bulk.
_GAP_FACTOR = 10.0
#: The radius of the bulk is at most this many median distances, even if the tail has no such gap.
_MAX_TAIL_RATIO = 1e3
#: If the fit reaches the bounds of a clipping, they move out by this factor.
_WIDENING_FACTOR = 1e3
#: The bounds are estimated from this many rows.
_CLIPPING_SAMPLE_ROWS = 1024

#: A row is an outlier if its residual is more than this many times the median absolute residual.
_OUTLIER_RESIDUAL_RATIO = 10
#: The ordinary rows of a sample can have no loss at all, but a tolerance must stay positive.
_MIN_ORDINARY_SHARE = 1e-4
#: The median of this many rows is within a few percent of that of all.
_RESIDUAL_SAMPLE_ROWS = 1024
#: A residual below this share of y's scale counts as zero: the fit passes through that row.
_ZERO_RESIDUAL_SHARE = 1e-6
#: A target that spoils a square-loss fit is at least this many robust deviations from the median.
_MIN_SPOILING_DEVIATIONS = 20.0


class Clipping(NamedTuple):
    """For each output, y is clipped to within `reach` of `middle`."""

    middle: Array
    reach: Array

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.middle - self.reach, self.middle + self.reach

    def widened(self) -> "Clipping":
        return Clipping(self.middle, _WIDENING_FACTOR * self.reach)

    def clips(self, problem: Problem) -> bool:
        """Whether any target of the problem lies outside the bounds."""
        low, high = self.ends
        return bool((problem.moments.low < low).any() or (problem.moments.high > high).any())

    def around(self, problem: Problem) -> Problem:
        """The problem with its targets clipped."""
        rows = problem.rows.clipped(*self.ends)
        return problem.but(rows=rows, moments=moments(rows))

    def surplus(self, problem: Problem, solution: Solution) -> float:
        """The amount by which clipping lowers the solution's E."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[0]

    def holds_back(self, problem: Problem, solution: Solution) -> bool:
        """Whether the function comes so near a clipped target that V's slope there is changed."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[1] > 0


def clipping_for(problem: Problem) -> Clipping | None:
    """The clipping of this problem's y, or None if the loss is not robust or no target is far."""
    if not problem.loss._robust:
        return None
    rows = fixed_sample(problem.rows, _CLIPPING_SAMPLE_ROWS)
    middle = quantiles(rows.y, rows.p, 0.5)
    radii = np.array([_bulk_radius(abs(column), rows.p) for column in (rows.y - middle).T])
    # Without an intercept, the function may stay near zero wherever y is.
    reach = radii if problem.trend else radii + abs(middle)
    clipping = Clipping(middle, _GAP_FACTOR * reach)
    return clipping if clipping.clips(problem) else None


def _bulk_radius(distances: Array, p: Array) -> float:
    """The largest distance from the median among the rows that belong to the bulk of y."""
    if not distances.any():
        return np.inf
    median = float(quantiles(distances[:, None], p * (distances > 0), 0.5)[0])
    tail = np.sort(distances[distances >= median])
    last = np.argmax(np.append(tail[1:] / _GAP_FACTOR > tail[:-1], True))
    return min(float(tail[last]), _MAX_TAIL_RATIO * median)


def _surplus(
    rows: Rows, clipping: Clipping, loss: Loss, function: KernelModel
) -> tuple[float, int]:
    """The loss that clipping removes, and the number of entries whose slope it changes."""
    evaluate = loss._pointwise().evaluate
    value, changed = 0.0, 0
    for part in (rows[block] for block in rows.blocks()):
        part = part[
            np.flatnonzero((part.y != part.y.clip(*clipping.ends)).any(axis=1) & (part.p > 0))
        ]
        f, clipped = function.predict(part.X), part.y.clip(*clipping.ends)
        true = evaluate(f, part.y)
        value += dot(part.p, true[0] - evaluate(f, clipped)[0])
        # A function that the clipping holds back reaches the bound only to within the solver's
        # tolerance, so the slopes are compared for a target halfway between the bound and the
        # middle.
        inner = np.where(clipped == part.y, clipped, (clipped + clipping.middle) / 2)
        changed += int((true[1] != evaluate(f, inner)[1]).sum())
    return value, changed


def smoothed(problem: Problem, share: float, settings: Settings, near: Solution) -> Problem:
    """The problem with any kinks in its loss smoothed.

    The width is `share` of the unit margin in classification, or else of a typical residual.
    """
    if not problem.loss._kinked:
        return problem
    size = 1.0 if problem.loss._targets == "signs" else typical_residual(problem, settings, near)
    return problem.but(loss=problem.loss._smoothed(share * size))


def typical_residual(problem: Problem, settings: Settings, near: Solution) -> float:
    """The median absolute residual of `near`, among those that are not zero. It is positive."""
    return _residuals(problem, settings, near)[2]


def ordinary_share(problem: Problem, settings: Settings, near: Solution) -> float:
    """Roughly the share of E that is not due to outliers. It is 1 unless they make up most of E.

    A robust loss does not try to fit outliers, so a tolerance should not count their part.
    """
    if not problem.loss._robust:
        return 1.0
    rows, r, size = _residuals(problem, settings, near)
    values = problem.loss._pointwise().evaluate(
        rows.y - r.clip(-_OUTLIER_RESIDUAL_RATIO * size, _OUTLIER_RESIDUAL_RATIO * size), rows.y
    )
    ordinary = 2 * dot(rows.p, values[0])
    if ordinary < near.objective:
        ordinary += 2 * near.reg * near.function().rkhs_norm() ** 2
    return max(ordinary / near.objective, _MIN_ORDINARY_SHARE) if ordinary < near.objective else 1.0


def is_within(tol: float, problem: Problem, settings: Settings, solution: Solution) -> bool:
    """Whether the solution's duality gap is at most `tol` times the part of E without outliers."""
    assert solution.gap is not None
    goal = tol * abs(solution.objective)
    return solution.gap <= goal and (
        solution.gap <= goal * ordinary_share(problem, settings, solution)
    )


def _residuals(problem: Problem, settings: Settings, near: Solution) -> tuple[Rows, Array, float]:
    """A sample of rows, their residuals, and the median size of the nonzero residuals."""
    rows = settings.sample(problem.rows, _RESIDUAL_SAMPLE_ROWS)[:]
    r = rows.y - near.function().predict(rows.X)
    if problem.trend and not near.weights.any():  # the intercept may be y's mean
        r -= quantiles(r, rows.p, 0.5)
    # A fit with kinks can pass through half of the rows, which says nothing of the others.
    sizes = (
        np.where(abs(r) > _ZERO_RESIDUAL_SHARE * problem.scale, abs(r), 0).sum(axis=1) / problem.k
    )
    size = quantiles(sizes[:, None], rows.p * (sizes > 0), 0.5)[0]
    return rows, r, float(size) or problem.scale


def pulled_in(values: Array, p: Array, **options: float) -> Array:
    """Each column with its extreme entries winsorised."""
    return np.asarray(quantiles(values, p, 0.5) + winsorised(values, p, **options))


def discounted(y: Array, f: Array, deviations: Array, p: Array, spreads: Array) -> Array:
    """y, with any entry that is far from its left-out prediction f pulled in towards f.

    `deviations` are the predictions' standard deviations. Without noise, ordinary residuals differ
    by orders of magnitude, so an entry changes only if it would move by over half its output's
    spread.
    """
    near = f + deviations * pulled_in((y - f) / deviations, p, ordinary=0.5003)
    return np.where(np.abs(y - near) > spreads / 2, near, y)


def spoiling_rows(y: Array, f: Array, p: Array) -> Array:
    """A mask of the rows whose y is far from the median, if they hold most of f's square error."""
    errors = (y - f) ** 2 * p[:, None]
    far = np.abs(y - quantiles(y, p, 0.5)) > _MIN_SPOILING_DEVIATIONS * robust_deviations(y, p)
    return np.asarray((far & ((errors * far).sum(axis=0) > errors.sum(axis=0) / 2)).any(axis=1))
