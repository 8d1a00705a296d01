"""The Hessian of E in the weights and intercept of fixed centres, and its inverse.

Solvers hold both as one matrix `theta` of n + 1 rows, with the intercept last.
"""

from typing import NamedTuple

import numpy as np

from .._gram import Kernel
from .._linalg import dense
from .._linalg.cg import Operator
from .._linalg.cholesky import Triangle
from .._lowrank import LowRank
from .._problem import Problem, Rows, Source
from .._runtime import threads
from .._types import Array, Points
from ..losses import Loss


class Basis(NamedTuple):
    """The independent centres, and L with K(kept, kept) = L L'.

    The features L^-1 K(kept, x) are orthonormal in the RKHS.
    """

    kept: Array
    L: Triangle

    @classmethod
    def of(cls, kernel: Kernel, centers: Points) -> "Basis":
        K = kernel._columns(centers).symmetric_gram()
        L, diagonal = Triangle.of(K), K.diagonal().copy()
        if L.factor() and _smallest_eigenvalue(L, diagonal) > 1e-11:
            return cls(np.arange(len(K)), L)
        del K, L
        factor = LowRank(kernel, centers, centers.shape[0]).grow(None)
        return cls(factor.pivots, factor.triangle())

    def to_features(self, gradient: Array) -> Array:
        """A gradient in the n weights, as one in the features' coefficients."""
        return self.L.solve_rows(np.array(gradient[self.kept].T, order="C")).T

    def to_weights(self, coefficients: Array, n: int) -> Array:
        weights = np.zeros((n, coefficients.shape[1]))
        rows = np.array(coefficients.T, order="C")
        weights[self.kept] = self.L.solve_rows(rows, transposed=True).T
        return weights


def _smallest_eigenvalue(L: Triangle, diagonal: Array) -> float:
    """Of L L' scaled to a unit diagonal, by two inverse iterations: a few times too high."""
    root = np.sqrt(diagonal)[:, None]
    v = np.random.default_rng(0).standard_normal((L.n, 1))
    for _ in range(2):
        v = root * L.solve(root * v / np.sqrt(dense.dot(v, v)))
    return float(1 / np.sqrt(dense.dot(v, v)))


class Curvature(NamedTuple):
    """The point at which a loss's second derivatives are taken."""

    loss: Loss
    width: float
    centers: Points
    theta: Array
    #: Rows whose second derivative is below this are left out.
    negligible: float = 0.0


def feature_products(
    rows: Rows, kernel: Kernel, centers: Points, L: Triangle | None, at: Curvature | None
) -> Array:
    """sum_i p_i h_i a_i a_i' on one triangle, where a_i = (L^-1 K(centers, x_i), 1).

    There is one matrix for each output, with h its curvature, or a single one with h = 1.
    """
    columns, n = kernel._columns(centers), centers.shape[0]
    current = None if at is None else kernel._columns(at.centers)

    def curvatures(part: Rows) -> Array:
        if at is None or current is None:
            return part.p[:, None]
        f = current.product(part.X, at.theta[:-1]) + at.theta[-1]
        h = at.loss._pointwise(at.width).evaluate(f, part.y)[2]
        return np.where(h > at.negligible, h * part.p[:, None], 0)

    def term(task: slice) -> Array:
        total = np.zeros((1 if at is None else at.theta.shape[1], n + 1, n + 1))
        for start in range(task.start, task.stop, height):
            part = rows[start : min(start + height, task.stop)]
            h = curvatures(part)
            used = np.flatnonzero(h.any(axis=1))
            A = np.empty((len(used), n + 8 - n % 8))
            A[:, n] = 1
            columns.gram(part.X if len(used) == len(h) else part.X[used], A[:, :n])
            if L is not None:
                L.solve_rows(A[:, :n])
            _add_weighted_squares(A[:, : n + 1], None if equal else h[used], total)
        return total * rows.unit if equal else total

    m, equal = rows.shape[0], at is None and rows.weight is None
    if n * n * (1 if at is None else at.theta.shape[1]) > 1200**2:
        height = 2048  # and the threads share the work on each block
        return term(slice(0, m))
    height = int(np.clip(2**17 // (n + 1), 384, 4096))
    tasks = threads.split(m, n * (n / 2 + columns.cost), least=2 * n + 256)
    return threads.add_up(term, tasks or [slice(0, 0)], parallel=columns.parallel)


def _add_weighted_squares(A: Array, h: Array | None, total: Array) -> None:
    def add(output: int) -> None:
        assert h is not None
        used = np.flatnonzero(h[:, output])
        scaled = A if len(total) == 1 else A[used]
        scaled *= np.sqrt(h[used, output : output + 1])
        dense.add_squares(scaled, total[output])

    if h is None:
        dense.add_squares(A, total[0])
    else:
        threads.run(add, range(len(total)))


class Hessian:
    """An inverse of K'DK + reg K(centers, centers), bordered by the intercept's row.

    D is p for the square loss, or p V''/2 for each output: half of E's Hessian. `source` may be
    a sample, which gives an estimate.

    The plain products cost half as much as those of orthonormal features, but square the
    condition number. They are kept if their factor proves sound, unless a `basis` is given.
    """

    def __init__(
        self,
        problem: Problem,
        source: Source,
        centers: Points,
        at: Curvature | None = None,
        basis: Basis | None = None,
    ) -> None:
        self._problem, self._n = problem, centers.shape[0]
        self.basis, self.rank = basis, self._n
        #: Whether directions that the data barely sees had to be given up.
        self.truncated = False
        if basis is None:
            products = source.sum(feature_products, problem.kernel, centers, None, at)
            if self._factor_plain(products, at, problem.kernel._columns(centers).symmetric_gram()):
                return
            del products
            self.basis = basis = Basis.of(problem.kernel, centers)
        self.rank = len(basis.kept)
        products = source.sum(feature_products, problem.kernel, centers[basis.kept], basis.L, at)
        self._inverses = [self._invert(self._trimmed(matrix, at)) for matrix in products]

    def _trimmed(self, matrix: Array, at: Curvature | None) -> Array:
        if at is not None:
            matrix *= 0.5
            # Where the loss is flat or linear on every row, the intercept still needs a scale.
            matrix[-1, -1] += 1e-10 * matrix[-1, -1] + 1e-6 * self._problem.reg
        return matrix if self._problem.intercept else matrix[:-1, :-1]

    def _factor_plain(self, products: Array, at: Curvature | None, K: Array) -> bool:
        self._inverses = []
        K *= self._problem.reg
        for matrix in products:
            H = self._trimmed(matrix, at)
            H[: self._n, : self._n] += K
            factor, diagonal = Triangle.of(H), H.diagonal().copy()
            # Rounding in H is about 1e-16 n, on this scale.
            if not (factor.factor() and _smallest_eigenvalue(factor, diagonal) > 1e-15 * len(H)):
                return False
            self._inverses.append(factor.solve)
        return True

    def _invert(self, A: Array) -> Operator:
        own = np.arange(self.rank)
        scale = float(A[own, own].sum())
        if self._problem.reg > 1e-13 * scale:
            factor = Triangle.of(H := A.copy())
            H[own, own] += self._problem.reg
            if factor.factor():
                return factor.solve
        # The intercept is eliminated first, since it is not part of the norm to be kept least.
        r = self.rank
        mean = A[r:, :r] / A[r:, r:].sum() if self._problem.intercept else np.zeros((0, r))
        centred = dense.mirror(A[:r, :r].copy())
        mu, V = dense.eigh(dense.matmul(mean.T, A[r:, :r], add_to=centred, factor=-1.0))
        mu = np.maximum(mu, 0) + self._problem.reg
        seen = mu > 1e-14 * scale
        self.truncated |= not seen.all()
        V, mu, corner = np.array(V[:, seen]), mu[seen, None], A.diagonal()[r:, None].copy()

        def solve(G: Array) -> Array:
            reduced = G[:r] - dense.matmul(mean.T, G[r:])
            v = dense.matmul(V, dense.matmul(V.T, reduced) / mu)
            return np.vstack([v, G[r:] / corner - dense.matmul(mean, v)])

        return solve

    def solve(self, gradient: Array) -> Array:
        """The step for a gradient in theta. Dependent centres and a fixed intercept get zero."""
        n, r = self._n, self.rank
        head = gradient[:n] if self.basis is None else self.basis.to_features(gradient)
        G = np.vstack([head, gradient[n : n + self._problem.intercept]])
        if len(self._inverses) == 1:
            S = self._inverses[0](G)
        else:
            S = np.hstack([solve(G[:, o : o + 1]) for o, solve in enumerate(self._inverses)])
        step = np.zeros_like(gradient)
        step[:n] = S[:r] if self.basis is None else self.basis.to_weights(S[:r], n)
        step[n : n + self._problem.intercept] = S[r:]
        return step
