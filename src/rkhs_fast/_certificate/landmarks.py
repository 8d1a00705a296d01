"""A lower bound on the exact optimum that needs no product with K, only sums over rows.

Solving the problem on more centres gives multipliers. With F the features of those landmarks and
r = diag(K - F F'), any beta has beta'K beta <= |F'beta|^2 + (sum_i |beta_i| sqrt(r_i))^2.
"""

import numpy as np

from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import kernel_height
from .._runtime import threads
from .._runtime.arrays import FLOAT64, stack
from .._types import Array
from .._units.kinks import Multipliers, narrow
from .._units.selection import select
from .._units.weights import solve_weights
from ..losses import KinkedLoss
from .duality import ROUNDING, DualSums, Repair, dual_value, sides

#: Limits on the number of landmarks, whose cost grows with its square.
_FEWEST, _MOST = 256, 2048


def landmark_multipliers(problem: Problem, model: Solution, settings: Settings) -> Multipliers:
    """Those of the solution on about four times the model's centres."""
    n = len(model.weights)
    count = int(np.clip(4 * n, _FEWEST, _MOST))
    given = model if 0 < n < count else None
    centers = select(problem, "pivoted", count - n * (given is not None), settings, given).X
    centers = problem.kernel._own(
        centers if given is None else stack(model.centers, centers), FLOAT64
    )
    if not isinstance(problem.loss, KinkedLoss):
        solution = solve_weights(problem, centers, settings.inner(problem), model)
        return Multipliers(problem.loss, solution.function())
    rough, reg = settings.inner(problem, 1e-5), problem.reg
    if problem.max_norm is not None:
        reg = solve_weights(problem, centers, rough, model).effective_reg or 0.0
    reg = reg or 1e-13 * kernel_height(problem.kernel, centers)
    return narrow(problem.but(reg=reg, max_norm=None), centers, rough, model)[1]


def landmark_bound(problem: Problem, multipliers: Multipliers) -> float:
    K = problem.kernel._columns(multipliers.function.centers).symmetric_gram()
    # With more than its rounding added to K, F F' cannot exceed the true kernel.
    K.flat[:: len(K) + 1] += ROUNDING * K.trace() or 1.0
    if not (L := Triangle.of(K)).factor():
        return 0.0
    totals = problem.rows.sum(_sides, multipliers) if problem.intercept else np.zeros(0)
    sums, explained, rest = problem.rows.sum(_sums, multipliers, Repair.of(problem, totals), L)
    return dual_value(problem, sums, dense.dot(explained, explained) + dense.dot(rest, rest))


def _sides(rows: Rows, multipliers: Multipliers) -> Array:
    parts = (rows[block] for block in rows.blocks())
    return np.asarray(sum(sides(r, multipliers.loss, multipliers(r)) for r in parts))


def _sums(
    rows: Rows, multipliers: Multipliers, repair: Repair, L: Triangle
) -> tuple[DualSums, Array, Array]:
    function = multipliers.function
    columns = function.kernel._columns(function.centers)

    def term(block: slice) -> tuple[DualSums, Array, Array]:
        part = rows[block]
        alpha = repair(part, multipliers(part))
        beta, F = part.p[:, None] * alpha, L.solve_rows(columns.gram(part.X))
        diagonal = function.kernel._diagonal(part.X)
        rest = np.sqrt(np.maximum(diagonal - dense.row_dots(F, F), 0) + ROUNDING * diagonal)
        explained = dense.matmul(F.T, beta)
        return repair.sums(part, alpha, diagonal), explained, np.einsum("i,ij", rest, abs(beta))

    return threads.add_up(term, rows.blocks(1024), parallel=columns.parallel)
