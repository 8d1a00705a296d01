"""A lower bound on the exact optimum that needs no product with K, only sums over rows.

Solving the problem on more centres gives multipliers. With F the features of those landmarks and
r = diag(K - F F'), any beta has beta'K beta <= |F'beta|^2 + (sum_i |beta_i| sqrt(r_i))^2.
"""

import numpy as np

from .._centers.selection import select_centers
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._problem import Problem, Rows, Settings, Solution
from .._problem.duality import Repair
from .._problem.multipliers import Multipliers
from .._problem.sums import promising
from .._runtime import threads
from .._runtime.arrays import FLOAT64, stack
from .._weights.solve import solve_weights
from .duality import ROUNDING, DualSums, dual_sums, dual_value

#: Limits on the number of landmarks, whose cost grows with its square.
_FEWEST, _MOST = 256, 2048
#: Landmarks for each of the model's units, and rows whose features are held at a time.
_PER_UNIT, _BLOCK = 4, 1024
#: The landmarks leave out far more of E than this share.
_KINKED_TOLERANCE = 1e-4


def landmark_multipliers(problem: Problem, model: Solution, settings: Settings) -> Multipliers:
    """Those of the solution on a few times as many centres as the model has."""
    n = len(model.weights)
    count = int(np.clip(_PER_UNIT * n, _FEWEST, _MOST))
    given = model if 0 < n < count else None
    centers = select_centers(problem, "pivoted", count - n * (given is not None), settings, given).X
    centers = problem.kernel._own(
        centers if given is None else stack(model.centers, centers), FLOAT64
    )
    tol = _KINKED_TOLERANCE if problem.loss._kinked else None
    solution = solve_weights(
        problem, centers, settings.inner(problem, tol), promising(problem, model)
    )
    if isinstance(solution.multipliers, Multipliers):
        return solution.multipliers
    return Multipliers(problem.loss, solution.function())


def landmark_bound(problem: Problem, multipliers: Multipliers) -> float:
    K = problem.kernel._columns(multipliers.function.centers).symmetric_gram()
    # With more than its rounding added to K, F F' cannot exceed the true kernel.
    K.flat[:: len(K) + 1] += ROUNDING * K.trace() or 1.0
    if not (L := Triangle.of(K)).factor():
        return 0.0
    repair = Repair.of(problem, multipliers)
    sums, explained, rest = problem.rows.sum(_sums, multipliers, repair, L)
    return dual_value(problem, sums, dense.dot(explained, explained) + dense.dot(rest, rest))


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
        sums = dual_sums(repair, part, alpha, diagonal)
        return sums, dense.matmul(F.T, beta), np.einsum("i,ij", rest, abs(beta))

    return threads.add_up(term, rows.blocks(_BLOCK), parallel=columns.parallel)
