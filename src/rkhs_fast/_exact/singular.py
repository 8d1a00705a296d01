"""The exact square-loss model when K + reg / p is singular to working precision."""

import numpy as np

from .._linalg import dense
from .._lowrank import LowRank
from .._problem import Problem, Rows, Solution
from .._problem.sums import objective
from .._runtime import memory, threads
from .._types import Array
from ..kernels import CustomKernel

#: For each entry of the low-rank factor: itself, its copies and its singular vectors.
ENTRY_BYTES = 48


def solve_finite_rank(problem: Problem, rows: Rows, indices: Array) -> Solution | None:
    """As `solve_singular`, if the RKHS has fewer dimensions than there are rows, so that a few
    of them give all of K. Weights on every row would be residuals over reg, and cancel.
    """
    m, dimension = rows.shape[0], problem.kernel._dimension(rows.shape[1])
    unknown = isinstance(problem.kernel, CustomKernel)
    max_rank = min(m - 1, 1000) if unknown else dimension
    if max_rank >= m or not memory.fits(ENTRY_BYTES * m * max_rank):
        return None
    factor = LowRank(problem.kernel, rows.X, int(max_rank)).grow(None)
    # Where the rank is finite, the pivots stop well short of rounding instead of fading into it.
    if (
        unknown
        and (factor.triangle().diagonal() ** 2 < 1e-9 * factor.diagonal[factor.pivots]).any()
    ):
        return None
    height = dense.dot(rows.p, factor.diagonal)
    unexplained = np.abs(factor.diagonal - dense.row_dots(factor.F, factor.F))
    if dense.dot(rows.p, unexplained) > 1e-14 * height:
        return None
    solution = _least_squares(problem, rows, indices, factor)
    # A missing dimension may be one that rounding hid, and only a tiny reg would have used it.
    whole = factor.rank == dimension or height <= 1e10 * problem.reg
    return solution.but(caveat=None) if whole else solution


def solve_singular(problem: Problem, rows: Rows, indices: Array) -> Solution:
    """Least squares, of least norm, over the rows that are independent in the RKHS.

    `rows` are distinct, and their y is less `problem.offset`.
    """
    m = rows.shape[0]
    max_rank = min(m, int(min(memory.available() / (ENTRY_BYTES * m), m)))
    factor = LowRank(problem.kernel, rows.X, max_rank).grow(None)
    if not factor.exhausted:
        memory.require(
            ENTRY_BYTES * m * m,
            f"a singular kernel matrix of {m} rows (reg is {problem.reg:g})",
            "Use a larger reg, or fit_units.",
        )
    return _least_squares(problem, rows, indices, factor)


def _least_squares(problem: Problem, rows: Rows, indices: Array, factor: LowRank) -> Solution:
    m, p = rows.shape[0], rows.p
    mean = np.einsum("i,ij", p, factor.F) * problem.intercept
    root = np.sqrt(p)[:, None]
    v = np.zeros((factor.rank, problem.k))
    if factor.rank:
        A = root * (factor.F - mean)
        # NumPy's, since SciPy's holds the interpreter's lock against Ctrl-C.
        U, s, Vt = threads.interruptibly(lambda: np.linalg.svd(A, full_matrices=False))
        kept = s > 1e-9 * np.sqrt(dense.dot(p, factor.diagonal))
        gain = np.divide(s, s * s + problem.reg, out=np.zeros_like(s), where=kept)
        v = dense.matmul(Vt.T, gain[:, None] * dense.matmul(U.T, root * rows.y))
    b = problem.offset - np.einsum("i,ij", mean, v)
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
        caveat=(
            f"the kernel matrix is singular to working precision at reg={problem.reg:g}, with "
            f"rank {factor.rank} for {m} distinct rows. The model is the least-squares fit over "
            "the independent rows; a larger reg avoids this."
        ),
    )
