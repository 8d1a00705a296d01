"""Greedy forward selection: each new centre is the candidate that lowers E the most.

The method is also known as orthogonal least squares (Chen, Cowan and Grant, 1991).
"""

from collections.abc import Callable

import numpy as np

from .._data import Problem, Solution
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array, Points
from .._runtime.arrays import stack
from .._solvers.weights.hessian import require_matrices
from .._solvers.weights.normal_equations import Expansion, normal_equations

#: A candidate is skipped if its squared distance from the span of the centres is below this share
#: of its squared norm, because such a distance is rounding noise.
_MIN_RELATIVE_DISTANCE = 1e-11
#: These shares of the diagonal are added in turn, until the given centres' block can be factored.
_JITTERS = 10.0 ** np.arange(-14, 1)


def forward_select(problem: Problem, current: Solution, pool: Points, count: int) -> Array:
    """The indices of up to `count` rows of `pool` to add to the current centres, best first.

    The fall in E is exact for the square loss. For other losses it is that of E's quadratic
    expansion about `current`.
    """
    n, points = len(current.weights), stack(current.centers, pool)
    require_matrices(points.shape[0])
    expansion = Expansion(problem.loss, current.function(), pull=1.0)
    squares, b = normal_equations(problem.rows, problem.kernel, points, expansion)
    A = dense.mirror(squares[0])
    A[:-1, :-1] += problem.reg * problem.kernel._columns(points).symmetric_gram()
    free = slice(n, len(A) - 1)
    floor = _MIN_RELATIVE_DISTANCE * A.diagonal()[free]
    given = np.r_[:n, len(A) - 1 : len(A) - 1 + problem.trend.size]
    A, b = _eliminate(A, b, given, free)
    return best_pivots(lambda j: A[j], A.diagonal(), b, floor, count)


def _eliminate(A: Array, b: Array, given: Array, free: slice) -> tuple[Array, Array]:
    """The normal equations of the `free` unknowns once the `given` ones are eliminated.

    Their matrix is the Schur complement, and it overwrites the free block of A.
    """
    rest, targets = A[free, free], b[free]
    given = given[A.diagonal()[given] > 0]
    if not len(given):
        return rest, targets
    for jitter in _JITTERS:
        block = A[np.ix_(given, given)]
        block.flat[:: len(given) + 1] *= 1 + jitter
        if (L := Triangle.of(block)).factor():
            break
    G = L.solve_rows(np.ascontiguousarray(A[free, given]))
    known = L.solve_rows(np.ascontiguousarray(b[given].T)).T
    dense.matmul(G, G.T, add_to=rest, factor=-1.0)
    return rest, targets - dense.matmul(G, known)


def best_pivots(
    row: Callable[[int], Array], diagonal: Array, b: Array, floor: Array, count: int
) -> Array:
    """The pivots of a Cholesky factorisation of A that takes the largest |b_j|^2 / A_jj first.

    `row(j)` gives row j of A. An index is skipped once its remaining diagonal is down to `floor`.
    """
    chosen: list[int] = []
    distance, b = diagonal.copy(), b.copy()
    factor = np.empty((min(count, len(b)), len(b)))
    while len(chosen) < count and (eligible := distance > floor).any():
        gain = dense.row_dots(b, b) / np.where(eligible, distance, 1)
        j = int(np.argmax(np.where(eligible, gain, -1)))
        known, column, root = factor[: len(chosen)], factor[len(chosen)], np.sqrt(distance[j])
        column[:] = row(j)
        dense.matmul(known.T, known[:, j : j + 1], add_to=column[:, None], factor=-1.0)
        column /= root
        b -= np.outer(column, b[j] / root)
        distance -= column**2
        distance[j] = -np.inf
        chosen.append(j)
    return np.array(chosen, np.intp)
