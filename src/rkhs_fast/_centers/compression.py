"""Compression of a model: the function of n units that is nearest to it in the RKHS norm.

This is the reduced set method (Burges, 1996).
"""

from collections.abc import Collection

import numpy as np

from .._data import Solution
from .._data.objective import add_penalty
from .._linalg.dense import dot
from .._native.types import Array, Points
from .._runtime import memory
from .._runtime.arrays import is_dense
from .._solvers.pivoted_cholesky import DEPENDENT_SHARE
from .._solvers.weights.basis import Basis
from ..kernels import Kernel
from .coordinates import coordinates
from .descent import Descent, ReducedObjective, quasi_newton
from .greedy import best_pivots
from .loop import GAIN, Criterion, Loop


def nearest_function(kernel: Kernel, centers: Points, W: Array, n: int) -> Solution:
    """Choose n of the centres by forward selection, and then move them by L-BFGS.

    The function to approximate has the weights W. The result's `objective` is its squared distance
    from that function.
    """
    columns = kernel._columns(centers)
    memory.require(8 * n * (columns.n + 3 * n), f"a compression to {n} units", "Use fewer.")
    values, diagonal = columns.symmetric_product(W), kernel._diagonal(centers)
    squared_norm = dot(W, values)

    def project(
        _: Kernel, new: Points, near: Solution | None, wrt: Collection[str] = ()
    ) -> Solution:
        basis = Basis.of(kernel, new)
        weights = basis.to_weights(basis.to_features(columns.product(new, W)))
        # |f - g|^2 = |g|^2 - 2 <f, g> + |f|^2
        sums = (own := kernel._columns(new)).pairing(centers, -2 * W, weights, wrt)
        sums = add_penalty(sums, own, weights, 1.0, wrt)
        distance = max(squared_norm + sums.value, 0.0)
        return Solution(kernel, new, weights, np.zeros(W.shape[1]), distance, 0.0, "", sums=sums)

    chosen = best_pivots(
        lambda j: columns.gram(centers[j : j + 1])[0],
        diagonal,
        values,
        DEPENDENT_SHARE * diagonal,
        n,
    )
    best = project(kernel, centers[chosen if len(chosen) else slice(1)], None)
    if not (kernel._differentiable and is_dense(centers)):
        return best
    start = best.but(centers=coordinates(best, centers, kernel).off_cusps(np.random.default_rng(0)))
    loop = Loop(best, _Distance(diagonal.max()))
    reduced = ReducedObjective(project, coordinates(start, centers, kernel))
    loop.run(Descent({"lbfgs": quasi_newton}).steps(reduced, start), GAIN)
    return loop.best


class _Distance(Criterion):
    """Scores by the squared distance, plus an allowance for its rounding error.

    Without the allowance, huge weights that cancel could make a distance look smaller than it is.
    """

    def __init__(self, max_diagonal: float) -> None:
        self._rounding = 1e-16 * max_diagonal

    def score(self, solution: Solution) -> float:
        return solution.objective + self._rounding * dot(solution.weights, solution.weights)
