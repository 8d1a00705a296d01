"""The exact square-loss model when K + reg / p is singular to working precision."""

import numpy as np

from .._linalg import dense
from .._native.types import Array
from .._problem import Problem, Rows, Solution
from .._problem.sums import objective
from .._runtime import memory, threads
from .._weights.lowrank import LowRank
from .finite_rank import ENTRY_BYTES, finite_basis, singular_caveat


def solve_finite_rank(problem: Problem, rows: Rows, indices: Array) -> Solution | None:
    """As `solve_singular`, if a few of the rows give all of K."""
    if (found := finite_basis(problem, rows)) is None:
        return None
    factor, whole = found
    solution = _least_squares(problem, rows, indices, factor)
    # A missing dimension may be one that rounding hid, and only a tiny reg would have used it.
    harmless = whole or dense.dot(rows.p, factor.diagonal) <= 1e10 * problem.reg
    return solution.but(caveat=None) if harmless else solution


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
    p = rows.p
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
        caveat=singular_caveat(problem, factor),
    )
