"""The exact model where K is singular, so that a subset of the rows spans the whole solution.

Weights on every row would be multipliers divided by reg. When reg is small they are huge, and they
cancel. So a pivoted Cholesky factorisation picks rows that are independent in the RKHS, and only
those get units.
"""

import math

import numpy as np

from ..._data import Problem, Rows, Settings, Solution
from ..._data.objective import objective, start_if_better
from ..._data.problem import Multipliers
from ..._linalg import dense
from ..._native.types import Array
from ..._runtime import memory, threads
from ..._runtime.arrays import FLOAT64, distinct_rows
from ..duality import best_gain, span_bound, span_sums
from ..pivoted_cholesky import PivotedCholesky
from ..weights.basis import Basis
from ..weights.solve import solve_weights

#: Each entry of the low-rank factor needs this many bytes, with its copies and its singular
#: vectors.
ENTRY_BYTES = 48
#: If the kernel does not state a finite rank, one is looked for only up to this.
_MAX_SOUGHT_RANK = 1000
#: A basis may leave out this share of K's mean diagonal, which is taken for rounding.
_UNEXPLAINED_SHARE = 1e-14
#: Dimensions that rounding may have hidden deserve a caveat if they could lower E by this share.
_NOTABLE_GAIN = 1e-4
#: For the square loss, they deserve one if K's mean diagonal is more than this many times reg.
_MAX_DIAGONAL_OVER_REG = 1e10
#: If the rank is truly finite, squared pivots stay above this share of K(x, x). Otherwise they
#: decay gradually.
_MIN_SQUARED_PIVOT = 1e-9
#: Singular values below this share of the root of K's mean diagonal are taken for rounding.
_MIN_SINGULAR_VALUE = 1e-9


def solve_in_basis(problem: Problem, settings: Settings, start: Solution | None) -> Solution | None:
    """Solve on the independent rows, for any loss but the square. None if K's rank is too high."""
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    if (found := _finite_basis(problem, rows)) is None:
        return None
    factor, complete = found
    start = start_if_better(problem, start)
    pivots = np.sort(factor.pivots) if factor.rank else np.zeros(1, np.intp)
    centers = problem.kernel._own(rows.X[pivots], FLOAT64)
    if problem.loss._kinked or not problem.loss._has_dual:
        solution = solve_weights(problem, centers, settings, start)
    else:
        # At so small a reg, the gap is small only once the gradient is down to rounding.
        solution = solve_weights(problem, centers, settings.but(tol=0.0), start)
        sums = span_sums(problem, multipliers := Multipliers(problem.loss, solution.function()))
        bound = span_bound(
            problem, sums, Basis.of(problem.kernel, centers).to_features(sums.products)
        )
        gap = min(max(solution.objective - bound, 0.0), solution.objective)
        solution = solution.but(gap=gap, multipliers=multipliers)
    assert not isinstance(solution.multipliers, np.ndarray)
    alpha = (solution.multipliers or Multipliers(problem.loss, solution.function()))(rows)
    mean_diagonal = dense.dot(rows.p, factor.diagonal)
    hidden = (
        0.0
        if complete
        else _UNEXPLAINED_SHARE * mean_diagonal * dense.dot(rows.p[:, None] * alpha, alpha)
    )
    solution = solution.but(solver="pivoted", center_indices=indices[pivots])
    if best_gain(problem, math.sqrt(hidden)) <= _NOTABLE_GAIN * abs(solution.objective):
        return solution
    return solution.but(caveat=_caveat(problem, factor))


def solve_finite_rank(problem: Problem, rows: Rows, indices: Array) -> Solution | None:
    """Solve the square loss as `solve_singular` does. None if K's rank is too high."""
    if (found := _finite_basis(problem, rows)) is None:
        return None
    factor, complete = found
    solution = _least_squares(problem, rows, indices, factor)
    harmless = (
        complete or dense.dot(rows.p, factor.diagonal) <= _MAX_DIAGONAL_OVER_REG * problem.reg
    )
    return solution.but(caveat=None) if harmless else solution


def solve_singular(problem: Problem, rows: Rows, indices: Array) -> Solution:
    """The least-squares solution of minimum norm, on the rows that are independent in the RKHS.

    `rows` are distinct, and `problem.offset` has been taken off their y.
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


def _finite_basis(problem: Problem, rows: Rows) -> tuple[PivotedCholesky, bool] | None:
    """A factor of K with fewer columns than rows, and whether it surely misses no dimension.

    None means that no such factor was found.
    """
    m, dimension = rows.shape[0], problem.kernel._dimension(rows.shape[1])
    if (distinct := len(distinct_rows(rows.X)[0])) <= _MAX_SOUGHT_RANK:
        dimension = min(dimension, distinct)
    unknown = dimension >= m and not problem.kernel._trusted
    max_rank = min(m - 1, _MAX_SOUGHT_RANK) if unknown else dimension
    if max_rank >= m or not memory.fits(ENTRY_BYTES * m * max_rank):
        return None
    factor = PivotedCholesky(problem.kernel, rows.X, int(max_rank)).grow(None)
    floors = _MIN_SQUARED_PIVOT * factor.diagonal[factor.pivots]
    if unknown and (factor.triangle().diagonal() ** 2 < floors).any():
        return None
    unexplained = np.abs(factor.diagonal - dense.row_dots(factor.F, factor.F))
    if dense.dot(rows.p, unexplained) > _UNEXPLAINED_SHARE * dense.dot(rows.p, factor.diagonal):
        return None
    return factor, factor.rank == dimension


def _caveat(problem: Problem, factor: PivotedCholesky) -> str:
    return (
        f"the kernel matrix is singular to working precision at reg={problem.reg:g}, with rank "
        f"{factor.rank} for {len(factor.diagonal)} rows. The model is the best over the "
        "independent rows; a larger reg or scaled features avoid this."
    )


def _least_squares(
    problem: Problem, rows: Rows, indices: Array, factor: PivotedCholesky
) -> Solution:
    p = rows.p
    trend = problem.trend.on(rows.X, p)
    root = np.sqrt(p)[:, None]
    v = np.zeros((factor.rank, problem.k))
    if factor.rank:
        A = root * trend.residuals(factor.F)
        # This is NumPy's SVD, because SciPy's holds the interpreter's lock and so blocks Ctrl-C.
        U, s, Vt = threads.interruptibly(lambda: np.linalg.svd(A, full_matrices=False))
        kept = s > _MIN_SINGULAR_VALUE * np.sqrt(dense.dot(p, factor.diagonal))
        gain = np.divide(s, s * s + problem.reg, out=np.zeros_like(s), where=kept)
        v = dense.matmul(Vt.T, gain[:, None] * dense.matmul(U.T, root * rows.y))
    coefficients = trend.coefficients(rows.y - dense.matmul(factor.F, v))
    b = problem.offset + problem.trend.intercept(coefficients)
    polynomial = problem.trend.polynomial(coefficients)
    weights = factor.triangle().solve_rows(np.array(v.T, order="C"), transposed=True).T
    order = np.argsort(factor.pivots)
    pivots, weights = factor.pivots[order], np.ascontiguousarray(weights[order])
    return Solution(
        problem.kernel,
        rows.X[pivots],
        weights,
        b,
        objective=objective(problem.less(polynomial), rows.X[pivots], weights, b).value,
        reg=problem.reg,
        solver="pivoted",
        center_indices=indices[pivots],
        caveat=_caveat(problem, factor),
        polynomial=polynomial,
    )
