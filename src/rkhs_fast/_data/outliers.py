"""All that the library does about outliers in y.

| who | does | by |
|---|---|---|
| A solver of a robust loss | Clips far targets, which does not change the minimiser | `clipping_for` |
| Its tolerances and widths | Go by the residuals that are not outliers | `typical_residual` |
| Model selection | Learns a kernel from targets that are pulled in | `pulled_in`, `discounted` |
| A square-loss fit | Names the rows that spoil it | `spoiling_rows` |

A robust loss is linear far from the fitted function, so the distance to a target out there adds only
a constant to E. Left in, that constant would swamp the digits and the tolerances of everything else.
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

#: The bulk of y ends where the distance from the median grows by this factor in one step. The
#: fence stands as many times further out.
_JUMP = 10.0
#: The bulk ends within this many median distances, however its tail goes on.
_LONGEST_TAIL = 1e3
#: A fence that the fit reaches moves out by this factor.
_WIDENING = 1e3
_SAMPLE = 1024

#: A residual of more than this many times the median's size is an outlier's.
_FAR = 10
#: The ordinary rows of a sample can have no loss at all, but a tolerance must stay positive.
_LEAST_SHARE = 1e-4
#: The median of this many rows is within a few percent of that of all.
_ROBUST_SAMPLE = 1024
#: A residual below this share of y's scale is that of a row which the fit passes through.
_FITTED = 1e-6
#: A target that spoils a square-loss fit is at least this many robust deviations from the median.
_SPOILING_DEVIATIONS = 20.0


class Clipping(NamedTuple):
    """For each output, y is clipped to within `reach` of `middle`."""

    middle: Array
    reach: Array

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.middle - self.reach, self.middle + self.reach

    def widened(self) -> "Clipping":
        return Clipping(self.middle, _WIDENING * self.reach)

    def clips(self, problem: Problem) -> bool:
        low, high = self.ends
        return bool((problem.moments.low < low).any() or (problem.moments.high > high).any())

    def around(self, problem: Problem) -> Problem:
        rows = problem.rows.clipped(*self.ends)
        return problem.but(rows=rows, moments=moments(rows))

    def surplus(self, problem: Problem, solution: Solution) -> float:
        """What clipping takes out of the solution's E."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[0]

    def holds_back(self, problem: Problem, solution: Solution) -> bool:
        """Whether the function comes so near a clipped target that V's slope there is changed."""
        return problem.rows.sum(_surplus, self, problem.loss, solution.function())[1] > 0


def clipping_for(problem: Problem) -> Clipping | None:
    """None if the loss is not robust, or no target lies so far out."""
    if not problem.loss._robust:
        return None
    rows = fixed_sample(problem.rows, _SAMPLE)
    middle = quantiles(rows.y, rows.p, 0.5)
    edges = np.array([_edge(abs(column), rows.p) for column in (rows.y - middle).T])
    # Without an intercept, the function may stay near zero wherever y is.
    fence = Clipping(middle, _JUMP * (edges + abs(middle) * (not problem.trend)))
    return fence if fence.clips(problem) else None


def _edge(distances: Array, p: Array) -> float:
    """The largest distance within the bulk."""
    if not distances.any():
        return np.inf
    median = float(quantiles(distances[:, None], p * (distances > 0), 0.5)[0])
    tail = np.sort(distances[distances >= median])
    last = np.argmax(np.append(tail[1:] / _JUMP > tail[:-1], True))
    return min(float(tail[last]), _LONGEST_TAIL * median)


def _surplus(rows: Rows, fence: Clipping, loss: Loss, function: KernelModel) -> tuple[float, int]:
    value, changed, evaluate = 0.0, 0, loss._pointwise().evaluate
    for part in (rows[block] for block in rows.blocks()):
        part = part[np.flatnonzero((part.y != part.y.clip(*fence.ends)).any(axis=1) & (part.p > 0))]
        f, near = function.predict(part.X), part.y.clip(*fence.ends)
        true = evaluate(f, part.y)
        value += dot(part.p, true[0] - evaluate(f, near)[0])
        # A function that the fence holds back rests on it only to within the solver's tolerance.
        inner = np.where(near == part.y, near, (near + fence.middle) / 2)
        changed += int((true[1] != evaluate(f, inner)[1]).sum())
    return value, changed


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
    rows = settings.sample(problem.rows, _ROBUST_SAMPLE)[:]
    r = rows.y - near.function().predict(rows.X)
    if problem.trend and not near.weights.any():  # the intercept may be y's mean
        r -= quantiles(r, rows.p, 0.5)
    # A fit with kinks can pass through half of the rows, which says nothing of the others.
    sizes = np.where(abs(r) > _FITTED * problem.scale, abs(r), 0).sum(axis=1) / problem.k
    size = quantiles(sizes[:, None], rows.p * (sizes > 0), 0.5)[0]
    return rows, r, float(size) or problem.scale


def pulled_in(values: Array, p: Array, **options: float) -> Array:
    """Each column with its extreme entries winsorised."""
    return np.asarray(quantiles(values, p, 0.5) + winsorised(values, p, **options))


def discounted(y: Array, f: Array, deviations: Array, p: Array, spreads: Array) -> Array:
    """y, with any entry that is far from its left-out prediction f pulled in towards that.

    Without noise, ordinary residuals differ by orders of magnitude, so an outlier must also be out
    by half of its output's spread.
    """
    near = f + deviations * pulled_in((y - f) / deviations, p, ordinary=0.5003)
    return np.where(np.abs(y - near) > spreads / 2, near, y)


def spoiling_rows(y: Array, f: Array, p: Array) -> Array:
    """Which rows lie far outside the range of y, and hold most of the square error of f."""
    errors = (y - f) ** 2 * p[:, None]
    far = np.abs(y - quantiles(y, p, 0.5)) > _SPOILING_DEVIATIONS * robust_deviations(y, p)
    return np.asarray((far & ((errors * far).sum(axis=0) > errors.sum(axis=0) / 2)).any(axis=1))
