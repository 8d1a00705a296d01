"""The function of n units that is nearest to a given one in the RKHS norm."""

from collections.abc import Collection

import numpy as np

from .._data import Solution
from .._data.objective import add_penalty
from .._linalg.dense import dot
from .._native.types import Array, Points
from .._runtime import memory
from .._runtime.arrays import is_dense
from .._solvers.pivoted_cholesky import DEPENDENT
from .._solvers.weights.basis import Basis
from ..kernels import Kernel
from .coordinates import coordinates
from .descent import Descent, ReducedObjective, quasi_newton
from .greedy import best_pivots
from .loop import GAIN, Criterion, Loop


class _Distance(Criterion):
    """Huge weights that cancel can make a distance look smaller than it is."""

    def __init__(self, height: float) -> None:
        self._rounding = 1e-16 * height

    def score(self, solution: Solution) -> float:
        return solution.objective + self._rounding * dot(solution.weights, solution.weights)


def nearest_function(kernel: Kernel, centers: Points, W: Array, n: int) -> Solution:
    """Forward selection among the centres, then descent. The objective is the squared distance."""
    columns = kernel._columns(centers)
    memory.require(8 * n * (columns.n + 3 * n), f"a compression to {n} units", "Use fewer.")
    values, diagonal = columns.symmetric_product(W), kernel._diagonal(centers)
    whole = dot(W, values)

    def project(
        _: Kernel, new: Points, near: Solution | None, wrt: Collection[str] = ()
    ) -> Solution:
        basis = Basis.of(kernel, new)
        weights = basis.to_weights(basis.to_features(columns.product(new, W)))
        # |f - g|^2 = |g|^2 - 2 <f, g> + |f|^2
        sums = (own := kernel._columns(new)).pairing(centers, -2 * W, weights, wrt)
        sums = add_penalty(sums, own, weights, 1.0, wrt)
        distance = max(whole + sums.value, 0.0)
        return Solution(kernel, new, weights, np.zeros(W.shape[1]), distance, 0.0, "", sums=sums)

    chosen = best_pivots(
        lambda j: columns.gram(centers[j : j + 1])[0], diagonal, values, DEPENDENT * diagonal, n
    )
    best = project(kernel, centers[chosen if len(chosen) else slice(1)], None)
    if not (kernel._differentiable and is_dense(centers)):
        return best
    start = best.but(centers=coordinates(best, centers, kernel).off_cusps(np.random.default_rng(0)))
    loop = Loop(best, _Distance(diagonal.max()))
    surface = ReducedObjective(project, coordinates(start, centers, kernel))
    loop.run(Descent({"lbfgs": quasi_newton}).steps(surface, start), GAIN)
    return loop.best
