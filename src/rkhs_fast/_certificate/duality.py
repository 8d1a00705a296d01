"""From multipliers alpha to a number that the exact optimum's E cannot be below.

For any feasible alpha, with s the RKHS norm of sum_i p_i alpha_i K(., x_i),

    E(f) >= sum_i p_i psi(alpha_i) - max over |f| of (s |f| - reg |f|^2).

Multipliers may come from anywhere: they are made feasible here, and rounding is allowed for.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import column_dots, dot
from .._problem import Problem, Rows
from .._types import Array
from ..losses import Loss

#: A bound on the error of a kernel entry, or of a sum of them, relative to sqrt(K(x,x) K(z,z)).
ROUNDING = 3e-13
#: Shrinking feasible multipliers keeps them feasible, and often gives a better bound.
_SHRINKS = np.concatenate([[1.0], 1 - 0.5 ** np.arange(2, 14), 0.5 ** np.arange(1, 24, 0.5)])


class DualSums(NamedTuple):
    """Sums over rows. The last two measure what rounding can do."""

    psi: Array  # for each of _SHRINKS
    magnitude: float  # of psi's terms
    variation: Array  # sum_i p_i |alpha_i| sqrt(K_ii) for each output


def sides(rows: Rows, loss: Loss, alpha: Array) -> Array:
    """The means of alpha's positive and negative parts, once it is within its box."""
    alpha = loss._feasible(alpha, rows.y)
    return np.array([np.einsum("i,ij", rows.p, np.maximum(s * alpha, 0)) for s in (1, -1)])


class Repair(NamedTuple):
    """Makes any rows' multipliers feasible. An intercept also needs them to sum to zero."""

    loss: Loss
    totals: Array | None  # of `sides`, if there is an intercept
    mean: Array  # of y
    offset: Array

    @classmethod
    def of(cls, problem: Problem, totals: Array) -> "Repair":
        mean = problem.moments.mean
        return cls(problem.loss, totals if problem.intercept else None, mean, problem.offset)

    def __call__(self, rows: Rows, alpha: Array) -> Array:
        alpha = self.loss._feasible(alpha, rows.y)
        if self.totals is None:
            return alpha
        return self.loss._balanced(alpha, rows.y, self.totals[0], self.totals[1], self.mean)

    def sums(self, rows: Rows, alpha: Array, diagonal: Array) -> DualSums:
        """Of multipliers already repaired, which sum to zero wherever there is an offset."""
        p, y = rows.p[:, None], rows.y - self.offset
        psi = np.array([np.sum(p * self.loss._dual(shrink * alpha, y)) for shrink in _SHRINKS])
        magnitude = dot(p * abs(alpha), abs(rows.y) + abs(y) + abs(alpha))
        return DualSums(psi, magnitude, np.einsum("i,ij", rows.p * np.sqrt(diagonal), abs(alpha)))


def dual_value(problem: Problem, sums: DualSums, squared_norm: float) -> float:
    """The lower bound, given an upper bound on s^2 but for rounding."""
    if problem.reg == 0 and problem.max_norm is None:
        return 0.0
    s = _SHRINKS * np.sqrt(max(squared_norm, 0) + ROUNDING * dot(sums.variation, sums.variation))
    best = s / (2 * problem.reg) if problem.reg else np.full_like(s, np.inf)
    norm = np.minimum(best, problem.max_norm or np.inf)
    values = sums.psi - norm * (s - problem.reg * norm) - 1e-14 * (sums.magnitude + abs(sums.psi))
    return max(float(values.max()), 0.0)


def verified_bound(problem: Problem, rows: Rows, alpha: Array) -> float:
    """The lower bound that these multipliers prove, at the cost of one product with K."""
    repair = Repair.of(problem, sides(rows, problem.loss, alpha))
    alpha = repair(rows, alpha)
    beta = np.ascontiguousarray(rows.p[:, None] * alpha)
    squares = column_dots(beta, problem.kernel._columns(rows.X).symmetric_product(beta))
    sums = repair.sums(rows, alpha, problem.kernel._diagonal(rows.X))
    return dual_value(problem, sums, float(squares.sum()))
