"""Newton's step for the exact model is a ridge problem: (K + noise) s + b = targets.

Each output has its own noise, 2 reg over p times the loss's curvature. With an intercept b the
columns of s sum to zero. Where outputs are coupled its rows do too.
"""

from collections.abc import Callable

import numpy as np

from .._linalg.cg import Operator, conjugate_gradients
from .._linalg.dense import dot
from .._problem import Problem
from .._runtime import memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .._types import Array, Points
from .system import System

#: Rows whose K_ii / noise add up to less than this hardly affect the condition number.
_NEGLIGIBLE = 10.0
_MAX_STEPS, _USUAL_STEPS = 300, 10


class _Factor:
    """A preconditioner for one output. It inverts K + noise on the rows where K matters."""

    def __init__(
        self, whole: System, noise: Array, solver: str, share: float, rng: np.random.Generator
    ) -> None:
        self._diagonal, self._noise = whole.diagonal, noise
        order = np.argsort(whole.diagonal / noise)
        self._rows = np.sort(order[np.cumsum((whole.diagonal / noise)[order]) > _NEGLIGIBLE])
        self.name = "cg" if solver == "cg" else "cholesky"
        self._inverse: Operator = np.copy
        if len(self._rows):
            system = System(whole.kernel, whole.X[self._rows], noise[self._rows])
            self._inverse = self._invert(system, solver, share, rng, whole.product_cost / whole.k)

    def _invert(
        self, system: System, solver: str, share: float, rng: np.random.Generator, product: float
    ) -> Operator:
        """`share` is this output's, of the memory, and `product` the cost of one with K."""
        dtype = FLOAT32 if system.suits_float32 else FLOAT64
        size, rank = system.cholesky_bytes(dtype), system.affordable_rank(share)
        rank = min(rank, max(256, system.useful_rank // 2))
        if solver == "cholesky":
            memory.require(size, f"a Cholesky factor of {system.m} rows", 'Use solver="cg".')
        cheaper = system.cholesky_cost(dtype) < 1.3 * system.m * rank**2 + _USUAL_STEPS * product
        direct = solver == "cholesky" or (solver == "auto" and cheaper and memory.fits(size / share))
        if direct and (factor := system.cholesky(dtype)) is not None:
            return factor.solve
        self.name = "cg"
        return system.low_rank_inverse(rank, rng)

    def suits(self, noise: Array) -> bool:
        before, now = self._diagonal / self._noise + 0.03, self._diagonal / noise + 0.03
        return bool(abs(np.log(now / before)).max() < 1)

    def solve(self, residual: Array, noise: Array) -> Array:
        step, rows = residual / (self._diagonal + noise), self._rows
        scale = np.sqrt((self._diagonal + self._noise) / (self._diagonal + noise))[rows]
        step[rows] = scale * self._inverse((scale * residual[rows])[:, None])[:, 0]
        return np.asarray(step)


class NewtonSystem:
    """Keeps each output's preconditioner for as long as it suits."""

    def __init__(self, problem: Problem, X: Points, solver: str, rng: np.random.Generator) -> None:
        self._problem, self._solver, self._rng = problem, solver, rng
        self.K = System(problem.kernel, X, np.zeros(X.shape[0]), problem.k)
        self._factors: dict[int, _Factor] = {}

    @property
    def name(self) -> str:
        names = {factor.name for factor in self._factors.values()} | {self._solver}
        return "cg" if "cg" in names else "cholesky"

    def solve(
        self, noise: Array, targets: Array, allowed: Callable[[Array, Array], float]
    ) -> tuple[Array, Array]:
        """s and b, once the residual's squares over the noise sum to no more than is `allowed`."""
        shares = (1 / noise) / (1 / noise).sum(axis=1, keepdims=True)

        def reduced(residual: Array) -> Array:
            """Without the multipliers of the rows' sums."""
            if not self._problem.loss._coupled:
                return residual
            return np.asarray(residual - (shares * residual).sum(axis=1, keepdims=True))

        inverse = self._preconditioner(noise, shares, reduced)
        intercept = self._intercept(inverse, targets.shape)
        b = intercept(targets)

        def precondition(column: Array) -> Array:
            nonlocal b
            residual = column.reshape(noise.shape)
            b = intercept(residual)
            return inverse(residual - b).reshape(-1, 1)

        def apply(column: Array) -> Array:
            s = column.reshape(noise.shape)
            return reduced(self.K.apply(s) + noise * s).reshape(-1, 1)

        first, rest = b, reduced(targets - b).reshape(-1, 1)
        iterates = conjugate_gradients(apply, precondition, np.zeros_like(rest), rest)
        for count, (x, left, energy) in enumerate(iterates):
            s, error = x.reshape(noise.shape), reduced(left.reshape(noise.shape) - b)
            if count == 0:
                floor = 1e-24 * energy
            if dot(error / noise, error) <= allowed(s, first + b):
                break
            if energy <= floor or count == _MAX_STEPS:
                break
        return s, first + b

    def _preconditioner(self, noise: Array, shares: Array, reduced: Operator) -> Operator:
        coupled, k = self._problem.loss._coupled, self._problem.k
        # Each output alone sees the diagonal of a coupled row's Hessian.
        own = (noise / np.maximum(1 - shares, 1e-14) if coupled else noise).T.copy()
        for o in range(k):
            if o not in self._factors or not self._factors[o].suits(own[o]):
                self._factors.pop(o, None)
                self._factors[o] = _Factor(self.K, own[o], self._solver, 1 / k, self._rng)

        def inverse(residual: Array) -> Array:
            columns = enumerate(reduced(residual).T)
            s = np.column_stack([self._factors[o].solve(r, own[o]) for o, r in columns])
            return np.asarray(s - shares * s.sum(axis=1, keepdims=True) if coupled else s)

        return inverse

    def _intercept(self, inverse: Operator, shape: tuple[int, ...]) -> Operator:
        """For a residual r, the b with which inverse(r - b) has columns that sum to zero."""
        k = self._problem.k
        if not self._problem.intercept:
            return lambda _: np.zeros(k)
        if not self._problem.loss._coupled:
            ones = inverse(np.ones(shape))
            return lambda residual: np.einsum("ij,ij->j", ones, residual) / ones.sum(axis=0)
        sums = np.array([inverse(np.broadcast_to(unit, shape)).sum(axis=0) for unit in np.eye(k)])
        # A common intercept changes nothing, so the commonest class keeps its own.
        rest = np.delete(np.arange(k), sums.diagonal().argmax())
        solver = np.zeros((k, k))
        solver[np.ix_(rest, rest)] = np.linalg.inv(sums[np.ix_(rest, rest)])
        return lambda residual: np.einsum("ij,j", solver, inverse(residual).sum(axis=0))
