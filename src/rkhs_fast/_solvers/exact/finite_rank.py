"""The exact model where K is singular, so that some of the rows give all of it.

Weights on every row would be multipliers over reg. When reg is small they are huge, and cancel.
"""

import math

import numpy as np

from ..._data import Problem, Rows, Settings, Solution
from ..._data.objective import objective, promising
from ..._data.problem import Multipliers
from ..._linalg import dense
from ..._native.types import Array
from ..._runtime import memory, threads
from ..._runtime.arrays import FLOAT64, distinct_rows
from ..duality import best_gain, span_bound, span_sums
from ..pivoted_cholesky import PivotedCholesky
from ..weights.basis import Basis
from ..weights.solve import solve_weights

#: For each entry of the low-rank factor: itself, its copies and its singular vectors.
ENTRY_BYTES = 48
#: A rank that the kernel does not promise is looked for only up to this.
_MAX_FOUND = 1000
#: The share of K's mean diagonal that a basis may leave out, as rounding.
_UNEXPLAINED = 1e-14
#: Dimensions that rounding may have hidden matter if they could lower E by this share.
_NOTABLE = 1e-4
#: For the square loss, they matter if K's mean diagonal is more than this many times reg.
_HARMLESS = 1e10
#: Where the rank is finite, squared pivots stay above this share of K(x, x). Others fade away.
_CLEAR_PIVOT = 1e-9
#: Singular values below this share of the root of K's mean diagonal are taken for rounding.
_LEAST_SINGULAR = 1e-9


def _finite_basis(problem: Problem, rows: Rows) -> tuple[PivotedCholesky, bool] | None:
    """A factor of K with fewer columns than rows, and whether it surely misses no dimension."""
    m, dimension = rows.shape[0], problem.kernel._dimension(rows.shape[1])
    if (distinct := len(distinct_rows(rows.X)[0])) <= _MAX_FOUND:
        dimension = min(dimension, distinct)
    unknown = dimension >= m and not problem.kernel._trusted
    max_rank = min(m - 1, _MAX_FOUND) if unknown else dimension
    if max_rank >= m or not memory.fits(ENTRY_BYTES * m * max_rank):
        return None
    factor = PivotedCholesky(problem.kernel, rows.X, int(max_rank)).grow(None)
    floors = _CLEAR_PIVOT * factor.diagonal[factor.pivots]
    if unknown and (factor.triangle().diagonal() ** 2 < floors).any():
        return None
    unexplained = np.abs(factor.diagonal - dense.row_dots(factor.F, factor.F))
    if dense.dot(rows.p, unexplained) > _UNEXPLAINED * dense.dot(rows.p, factor.diagonal):
        return None
    return factor, factor.rank == dimension


def solve_in_basis(problem: Problem, settings: Settings, start: Solution | None) -> Solution | None:
    """For any loss but the square. None if K's rank is not that low."""
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    if (found := _finite_basis(problem, rows)) is None:
        return None
    (factor, whole), start = found, promising(problem, start)
    pivots = np.sort(factor.pivots) if factor.rank else np.zeros(1, np.intp)
    centers = problem.kernel._own(rows.X[pivots], FLOAT64)
    if problem.loss._kinked or not problem.loss._has_dual:
        solution = solve_weights(problem, centers, settings, start)
    else:  # at so small a reg, only a gradient that is all rounding gives a small gap
        solution = solve_weights(problem, centers, settings.but(tol=0.0), start)
        sums = span_sums(problem, multipliers := Multipliers(problem.loss, solution.function()))
        least = span_bound(problem, sums, Basis.of(problem.kernel, centers).to_features(sums.pulls))
        gap = min(max(solution.objective - least, 0.0), solution.objective)
        solution = solution.but(gap=gap, multipliers=multipliers)
    assert not isinstance(solution.multipliers, np.ndarray)
    alpha = (solution.multipliers or Multipliers(problem.loss, solution.function()))(rows)
    height = dense.dot(rows.p, factor.diagonal)
    hidden = 0.0 if whole else _UNEXPLAINED * height * dense.dot(rows.p[:, None] * alpha, alpha)
    solution = solution.but(solver="pivoted", center_indices=indices[pivots])
    if best_gain(problem, math.sqrt(hidden)) <= _NOTABLE * abs(solution.objective):
        return solution
    return solution.but(caveat=_caveat(problem, factor))


def _caveat(problem: Problem, factor: PivotedCholesky) -> str:
    return (
        f"the kernel matrix is singular to working precision at reg={problem.reg:g}, with rank "
        f"{factor.rank} for {len(factor.diagonal)} rows. The model is the best over the "
        "independent rows; a larger reg or scaled features avoid this."
    )


def solve_finite_rank(problem: Problem, rows: Rows, indices: Array) -> Solution | None:
    """As `solve_singular`, if a few of the rows give all of K."""
    if (found := _finite_basis(problem, rows)) is None:
        return None
    factor, whole = found
    solution = _least_squares(problem, rows, indices, factor)
    harmless = whole or dense.dot(rows.p, factor.diagonal) <= _HARMLESS * problem.reg
    return solution.but(caveat=None) if harmless else solution


def solve_singular(problem: Problem, rows: Rows, indices: Array) -> Solution:
    """Least squares, of least norm, over the rows that are independent in the RKHS.

    `rows` are distinct, and their y is less `problem.offset`.
    """
    m = rows.shape[0]
    max_rank = int(min(memory.available() / (ENTRY_BYTES * m), m))
    factor = PivotedCholesky(problem.kernel, rows.X, max_rank).grow(None)
    if not factor.exhausted:
        memory.require(
            ENTRY_BYTES * m * m,
            f"a singular kernel matrix of {m} rows (reg is {problem.reg:g})",
            "Use a larger reg, or fit_units.",
        )
    return _least_squares(problem, rows, indices, factor)


def _least_squares(
    problem: Problem, rows: Rows, indices: Array, factor: PivotedCholesky
) -> Solution:
    p = rows.p
    trend = problem.trend.on(rows.X, p)
    root = np.sqrt(p)[:, None]
    v = np.zeros((factor.rank, problem.k))
    if factor.rank:
        A = root * trend.residuals(factor.F)
        # NumPy's, since SciPy's holds the interpreter's lock against Ctrl-C.
        U, s, Vt = threads.interruptibly(lambda: np.linalg.svd(A, full_matrices=False))
        kept = s > _LEAST_SINGULAR * np.sqrt(dense.dot(p, factor.diagonal))
        gain = np.divide(s, s * s + problem.reg, out=np.zeros_like(s), where=kept)
        v = dense.matmul(Vt.T, gain[:, None] * dense.matmul(U.T, root * rows.y))
    b = problem.offset - problem.trend.intercept(trend.coefficients(dense.matmul(factor.F, v)))
    weights = factor.triangle().solve_rows(np.array(v.T, order="C"), transposed=True).T
    order = np.argsort(factor.pivots)
    pivots, weights = factor.pivots[order], np.ascontiguousarray(weights[order])
    return Solution(
        problem.kernel,
        rows.X[pivots],
        weights,
        b,
        objective=objective(problem, rows.X[pivots], weights, b).value,
        reg=problem.reg,
        solver="pivoted",
        center_indices=indices[pivots],
        caveat=_caveat(problem, factor),
    )
