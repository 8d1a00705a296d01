"""A lower bound on the exact optimum's E that allows for rounding."""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import column_dots, dot
from .._native.types import Array
from .._problem import Problem, Rows
from .._problem.duality import Repair, best_gain

#: A bound on the error of a kernel entry, or of a sum of them, relative to sqrt(K(x,x) K(z,z)).
ROUNDING = 3e-13
#: The same for the sum of psi, relative to the size of its terms.
_PSI_ROUNDING = 1e-14
#: Shrinking feasible multipliers keeps them feasible, and often gives a better bound.
_SHRINKS = np.concatenate([[1.0], 1 - 0.5 ** np.arange(2, 14), 0.5 ** np.arange(1, 24, 0.5)])


class DualSums(NamedTuple):
    """Sums over rows. The last two measure what rounding can do."""

    psi: Array  # for each of _SHRINKS
    magnitude: float  # of psi's terms
    variation: Array  # sum_i p_i |alpha_i| sqrt(K_ii) for each output


def dual_sums(repair: Repair, rows: Rows, alpha: Array, diagonal: Array) -> DualSums:
    """Of multipliers already repaired."""
    psi = np.array([repair.psi(rows, shrink * alpha) for shrink in _SHRINKS])
    sizes = abs(rows.y) + abs(rows.y - repair.offset) + abs(alpha)
    if repair.loss._steep:  # psi is alpha times logarithms, which are at most about this
        sizes = 1 + abs(np.log(np.maximum(np.maximum(rows.y, rows.y - alpha), 1e-300)))
    magnitude = dot(rows.p[:, None] * abs(alpha), sizes)
    return DualSums(psi, magnitude, np.einsum("i,ij", rows.p * np.sqrt(diagonal), abs(alpha)))


def dual_value(problem: Problem, sums: DualSums, squared_norm: float) -> float:
    """The lower bound, given an upper bound on s^2 but for rounding."""
    s = _SHRINKS * np.sqrt(max(squared_norm, 0) + ROUNDING * dot(sums.variation, sums.variation))
    gains = np.array([best_gain(problem, size) for size in s])
    values = sums.psi - gains - _PSI_ROUNDING * (sums.magnitude + abs(sums.psi))
    return max(float(values.max()), 0.0)


def verified_bound(problem: Problem, rows: Rows, alpha: Array) -> float:
    """The lower bound that these multipliers prove, at the cost of one product with K."""
    repair = Repair.of(problem.but(rows=rows), alpha)
    alpha = repair(rows, alpha)
    beta = np.ascontiguousarray(rows.p[:, None] * alpha)
    squares = column_dots(beta, problem.kernel._columns(rows.X).symmetric_product(beta))
    sums = dual_sums(repair, rows, alpha, problem.kernel._diagonal(rows.X))
    return dual_value(problem, sums, float(squares.sum()))
