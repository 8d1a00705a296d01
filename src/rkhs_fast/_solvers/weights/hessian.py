"""The Hessian of E in the weights and intercept of fixed centres, and its inverse.

Solvers hold the weights and the intercept as one matrix `theta` of n + 1 rows, with the intercept
last.
"""

import numpy as np

from ..._data import Problem, Solution, Source
from ..._linalg import dense
from ..._linalg.cg import Operator
from ..._linalg.cholesky import Triangle
from ..._native.types import Array, Points
from ..._runtime import memory, threads
from ...kernels._columns import LossSums
from ...kernels._columns.base import squares_scratch
from .basis import Basis, sound_factor
from .normal_equations import Expansion, normal_equations, row_equations, without_trend
from .passes import Passes

#: Rounding in a Hessian of order n is about 1e-16 n, on the scale of its diagonal. So its factor is
#: trusted only if no eigenvalue is below n times this.
_ROUNDING = 1e-15
#: Where the loss is flat or linear on every row, the intercept's curvature is this share of reg.
_MIN_INTERCEPT_CURVATURE = 1e-6
#: A reg above this share of the features' trace survives the rounding in a Cholesky factor.
_MIN_CHOLESKY_REG = 1e-13
#: An eigenvalue below this share of that trace is only rounding.
_NEGLIGIBLE_EIGENVALUE = 1e-14


class Hessian:
    """An inverse of K'DK + reg K(centers, centers), bordered by the intercept's row.

    D is p V''/2 at the expansion, so the matrix is half of E's Hessian. `source` may be a sample of
    the rows, which gives an estimate.

    Products of the plain columns of K cost half as much as those of orthonormal features, but
    square the condition number. So the plain columns are tried first, unless `whiten`, and the
    features are used if the plain factor cannot be trusted.
    """

    #: The theta that solves the expansion's normal equations.
    start: Array
    #: Minus half of E's gradient at `start`. It is known only for some starts that are constants.
    residual: Array | None = None

    def __init__(
        self,
        problem: Problem,
        source: Source,
        centers: Points,
        expansion: Expansion,
        whiten: bool,
        passes: Passes | None = None,
    ) -> None:
        """If the expansion has no units, `passes` may supply K in place of the source."""
        self._passes = passes
        self._problem, self._n = problem, centers.shape[0]
        require_matrices(self._n, 1 if expansion.shared else problem.k)
        self.basis: Basis | None = None
        self.rank = self._n
        #: Whether directions that the data barely sees had to be given up.
        self.truncated = False
        penalty_targets = np.zeros((self._n + 1, problem.k))
        if expansion.pull < 1:
            penalty_targets[:-1] = (1 - expansion.pull) * problem.reg * expansion.units(centers)
        if whiten or not self._factor_plain(source, centers, expansion, penalty_targets):
            self._factor_features(source, centers, expansion, penalty_targets)
        self.whitened = self.basis is not None
        self.start[-1] += expansion.function.intercept

    def _factor_plain(
        self, source: Source, centers: Points, expansion: Expansion, penalty_targets: Array
    ) -> bool:
        problem, n, size = self._problem, self._n, self._n + self._problem.trend.size
        if self._passes is None:
            squares, targets = normal_equations(source, problem.kernel, centers, expansion)
        else:
            squares, targets = self._passes.sum(row_equations, expansion)
        K = problem.kernel._columns(centers).symmetric_gram()
        K *= problem.reg

        def factor(output: int) -> Triangle | None:
            H = self._with_intercept_scale(squares[output])
            H[:n, :n] += K
            return sound_factor(H[:size, :size], _ROUNDING * n)

        factors = threads.run(factor, range(len(squares)))
        inverses = [L.solve for L in factors if L is not None]
        if len(inverses) < len(squares):
            return False
        self._inverses: list[Operator] = list(inverses)
        self.start = self.solve(targets + penalty_targets)
        return True

    def _factor_features(
        self, source: Source, centers: Points, expansion: Expansion, penalty_targets: Array
    ) -> None:
        kernel = self._problem.kernel
        self.basis = basis = Basis.of(kernel, centers)
        self.rank = len(basis.kept)
        squares, targets = normal_equations(source, kernel, centers[basis.kept], expansion, basis.L)
        self._inverses = [self._invert(self._with_intercept_scale(A)) for A in squares]
        targets[:-1] += basis.to_features(penalty_targets)
        self.start = self._solve_features(targets)

    def _with_intercept_scale(self, A: Array) -> Array:
        A[-1, -1] = max(A[-1, -1], _MIN_INTERCEPT_CURVATURE * self._problem.reg, 1e-100)
        return A

    def _invert(self, A: Array) -> Operator:
        """The inverse by Cholesky, or by a truncated eigendecomposition if reg is too small."""
        reg, trend, r = self._problem.reg, self._problem.trend, self.rank
        own = np.arange(r)
        scale = float(A[own, own].sum())
        if reg > _MIN_CHOLESKY_REG * scale:
            factor = Triangle.of(H := A[: r + trend.size, : r + trend.size].copy())
            H[own, own] += reg
            if factor.factor():
                return factor.solve
        # The intercept is eliminated first, because it is not part of the norm that is minimised.
        matrix, mean = without_trend(A, trend)
        mu, V = dense.eigh(matrix)
        mu = np.maximum(mu, 0) + reg
        resolved = mu > _NEGLIGIBLE_EIGENVALUE * scale
        self.truncated |= not resolved.all()
        V, mu, mean, corner = (
            np.array(V[:, resolved]),
            mu[resolved, None],
            mean[: trend.size],
            A[r, r],
        )

        def solve(G: Array) -> Array:
            reduced = G[:r] - dense.matmul(mean.T, G[r:])
            v = dense.matmul(V, dense.matmul(V.T, reduced) / mu)
            return np.vstack([v, G[r:] / corner - dense.matmul(mean, v)])

        return solve

    def solve(self, gradient: Array) -> Array:
        """The step for a gradient in theta. Dependent centres and a fixed intercept get zero."""
        if self.basis is not None:
            gradient = np.vstack([self.basis.to_features(gradient), gradient[-1:]])
        return self._solve_features(gradient)

    def _solve_features(self, gradient: Array) -> Array:
        n, r, trend = self._n, self.rank, self._problem.trend
        G = gradient[: r + trend.size]
        if len(self._inverses) == 1:
            S = self._inverses[0](G)
        else:
            S = np.hstack([solve(G[:, o : o + 1]) for o, solve in enumerate(self._inverses)])
        step = np.zeros((n + 1, G.shape[1]))
        step[:n] = S[:r] if self.basis is None else self.basis.to_weights(S[:r])
        step[n : n + trend.size] = S[r:]
        return step


def require_matrices(n: int, count: int = 1) -> None:
    """Refuse a solve with `count` Hessians that would not fit in memory."""
    memory.require(
        8 * ((2 * count + 1) * n * n + squares_scratch(n)), f"a fit of {n} units", "Use fewer."
    )


def stacked(solution: Solution) -> Array:
    """The solution's weights and intercept as one `theta`."""
    return np.vstack([solution.weights, solution.intercept])


def stacked_gradient(problem: Problem, sums: LossSums) -> Array:
    return np.vstack([sums.d_weights, problem.trend.constant_part(sums.d_intercept)])


def to_solution(
    problem: Problem, centers: Points, theta: Array, objective: float, solver: str, hessian: Hessian
) -> Solution:
    weights, intercept = theta[:-1], theta[-1]
    return Solution(
        problem.kernel,
        centers,
        weights,
        intercept,
        objective,
        problem.reg,
        solver,
        rank=hessian.rank,
        whitened=hessian.whitened,
    )
