"""Newton's step for the exact model is a ridge problem: (K + noise) s + b = targets.

Each output has its own noise, 2 reg over p times the loss's curvature. With an intercept b the
columns of s sum to zero. Where outputs are coupled its rows do too.

Preconditioners for K + noise in Newton's steps. They invert it only where K matters.
"""

from collections.abc import Callable

import numpy as np

from ..._data import Problem
from ..._linalg.cg import Operator, conjugate_gradients
from ..._linalg.cholesky import Triangle
from ..._linalg.dense import dot, matmul
from ..._native.types import Array, Points
from ..._runtime import memory
from ..._runtime.arrays import FLOAT32, FLOAT64
from .system import KernelSystem

_MAX_STEPS = 1000
#: The cost of one output's share of a step in Python, in multiply-adds.
_OVERHEAD = 2e6
#: Separate factors are first expected to take this many steps.
_FIRST_GUESS = 5.0
#: Once the error's energy has fallen to this share, only rounding is left.
_LEAST_ENERGY = 1e-24
#: A floor on the share of a row's curvature that its other outputs have, which may round to zero.
_LEAST_SHARE = 1e-14

#: How large the residual's squares over the noise may be in sum, given s and b.
Allowance = Callable[[Array, Array], float]

#: Entries whose K_ii / noise add up to less than this hardly affect the condition number.
_NEGLIGIBLE = 10.0
#: A low-rank factor costs about this many more products with K than a Cholesky factor does.
_EXTRA_PRODUCTS = 10
#: Each step may need a new factor, so it gets half the usual rank, but not less than this.
_LEAST_RANK = 256
#: Changes in a K_ii / noise that is far below this do not call for a new factor.
_SMALL_RATIO = 0.03
#: Of the joint matrix: an entry's cost beyond the kernel's, and the columns' worth of scratch.
_ENTRY_COST, _SCRATCH = 100, 2048
#: Its diagonal is raised by this share, so that rounding leaves it definite.
_JITTER = 1e-13


class NewtonSystem:
    """Keeps each output's preconditioner for as long as it suits."""

    def __init__(self, problem: Problem, X: Points, solver: str, rng: np.random.Generator) -> None:
        self._problem, self._solver, self._rng = problem, solver, rng
        self.K = KernelSystem(problem.kernel, X, np.zeros(X.shape[0]), problem.k)
        if solver == "auto":
            self.K.keep_if_costly()
        self._factors: dict[int, OutputFactor] = {}
        self._expected_steps = _FIRST_GUESS
        #: Whether the last solve met its allowance, or at least ran until only rounding was left.
        self.finished = True

    @property
    def name(self) -> str:
        low_rank = self._solver == "cg" or any(each.low_rank for each in self._factors.values())
        return "cg" if low_rank else "cholesky"

    def solve(self, noise: Array, targets: Array, allowed: Allowance) -> tuple[Array, Array]:
        """s and b. Coupled outputs get a joint factor once separate ones have cost as much."""
        if self._problem.loss._coupled and self._solver != "cg":
            joint = JointFactor(self.K, noise)
            budget = joint.cost / (self.K.product_cost + _OVERHEAD * self.K.k)
            if budget < _MAX_STEPS and memory.fits(joint.bytes):
                if budget > self._expected_steps:
                    step = self._iterate(noise, targets, allowed, self._separate(noise), budget)
                    if self.finished:
                        return step
                    self._expected_steps = 2 * budget
                self._factors.clear()
                if (inverse := joint.inverse()) is not None:
                    return self._iterate(noise, targets, allowed, inverse, _MAX_STEPS)
        return self._iterate(noise, targets, allowed, self._separate(noise), _MAX_STEPS)

    def _iterate(
        self, noise: Array, targets: Array, allowed: Allowance, inverse: Operator, most: float
    ) -> tuple[Array, Array]:
        reduced, balanced = self._reducer(noise), self._balancer(inverse, targets.shape)
        first, b = balanced(targets)[1], np.zeros(targets.shape[1])

        def precondition(column: Array) -> Array:
            nonlocal b
            s, shift = balanced(column.reshape(noise.shape) - b)
            b = b + shift
            return s.reshape(-1, 1)

        def apply(column: Array) -> Array:
            s = column.reshape(noise.shape)
            return reduced(self.K.apply(s) + noise * s).reshape(-1, 1)

        rest = reduced(targets - first).reshape(-1, 1)
        iterates = conjugate_gradients(apply, precondition, np.zeros_like(rest), rest)
        for count, (x, left, energy, _) in enumerate(iterates):
            s, error = x.reshape(noise.shape), reduced(left.reshape(noise.shape) - b)
            if count == 0:
                floor = _LEAST_ENERGY * energy
            met = dot(error / noise, error) <= allowed(s, first + b)
            if met or energy <= floor or count >= most:
                break
        self.finished = met or count < most
        return s, first + b

    def _reducer(self, noise: Array) -> Operator:
        """Takes the multipliers of the rows' sums out of a residual."""
        if not self._problem.loss._coupled:
            return lambda residual: residual
        shares = _shares(noise)
        return lambda residual: residual - (shares * residual).sum(axis=1, keepdims=True)

    def _separate(self, noise: Array) -> Operator:
        coupled, k = self._problem.loss._coupled, self._problem.k
        shares, reduced = _shares(noise), self._reducer(noise)
        # Each output alone sees the diagonal of a coupled row's Hessian.
        own = (noise / np.maximum(1 - shares, _LEAST_SHARE) if coupled else noise).T.copy()
        for o in range(k):
            if o not in self._factors or not self._factors[o].suits(own[o]):
                self._factors.pop(o, None)
                self._factors[o] = OutputFactor(self.K, own[o], self._solver, 1 / k, self._rng)

        def inverse(residual: Array) -> Array:
            columns = enumerate(reduced(residual).T)
            s = np.column_stack([self._factors[o].solve(r, own[o]) for o, r in columns])
            return np.asarray(s - shares * s.sum(axis=1, keepdims=True) if coupled else s)

        return inverse

    def _balancer(
        self, inverse: Operator, shape: tuple[int, ...]
    ) -> Callable[[Array], tuple[Array, Array]]:
        """For a residual r: inverse(r - b), and the b that makes its columns sum to zero."""
        k = self._problem.k
        trend = self._problem.trend
        if not (trend and self._problem.loss._coupled):
            solve = trend.on(self.K.X, np.ones(shape[0])).constrained(inverse, k)

            def apart(residual: Array) -> tuple[Array, Array]:
                s, coefficients = solve(residual)
                return s, trend.intercept(coefficients)

            return apart
        sums = np.array([inverse(np.broadcast_to(unit, shape)).sum(axis=0) for unit in np.eye(k)])
        # A common intercept changes nothing, so the commonest class keeps its own.
        rest = np.delete(np.arange(k), sums.diagonal().argmax())
        solver = np.zeros((k, k))
        solver[np.ix_(rest, rest)] = np.linalg.inv(sums[np.ix_(rest, rest)])

        def together(residual: Array) -> tuple[Array, Array]:
            b = np.einsum("ij,j", solver, (s := inverse(residual)).sum(axis=0))
            return s - inverse(np.broadcast_to(b, shape)), b

        return together


def _shares(noise: Array) -> Array:
    return np.asarray((1 / noise) / (1 / noise).sum(axis=1, keepdims=True))


def _mattering(ratios: Array) -> Array:
    order = np.argsort(ratios)
    return np.sort(order[np.cumsum(ratios[order]) > _NEGLIGIBLE])


class OutputFactor:
    """For one output, which may use `share` of the memory."""

    def __init__(
        self, whole: KernelSystem, noise: Array, solver: str, share: float, rng: np.random.Generator
    ) -> None:
        self._diagonal, self._noise = whole.diagonal, noise
        self._rows = _mattering(whole.diagonal / noise)
        self.low_rank = False
        self._inverse: Operator = np.copy
        if not len(self._rows):
            return
        system = KernelSystem(whole.kernel, whole.X[self._rows], noise[self._rows])
        dtype = FLOAT32 if system.suits_float32 else FLOAT64
        rank = min(system.affordable_rank(share), max(_LEAST_RANK, system.useful_rank // 2))
        if direct := solver == "cholesky":
            system.require_cholesky(dtype, 'Use solver="cg".')
        elif solver == "auto":
            rival = system.low_rank_cost(rank, 0) + _EXTRA_PRODUCTS * whole.product_cost / whole.k
            fits = memory.fits(system.cholesky_bytes(dtype) / share)
            direct = fits and system.cholesky_cost(dtype) < rival
        if direct and (factor := system.cholesky(dtype)) is not None:
            self._inverse = factor.solve
        else:
            self._inverse, self.low_rank = system.low_rank_inverse(rank, rng), True

    def suits(self, noise: Array) -> bool:
        before, now = (self._diagonal / each + _SMALL_RATIO for each in (self._noise, noise))
        return bool(abs(np.log(now / before)).max() < 1)

    def solve(self, residual: Array, noise: Array) -> Array:
        step, rows = residual / (self._diagonal + noise), self._rows
        scale = np.sqrt((self._diagonal + self._noise) / (self._diagonal + noise))[rows]
        step[rows] = scale * self._inverse((scale * residual[rows])[:, None])[:, 0]
        return np.asarray(step)


class JointFactor:
    """For coupled outputs together, whose steps sum to zero in each row.

    A row's leading output, the one with the least noise, takes up that sum. The others' steps are
    the unknowns. A small reg leaves few that matter, just when separate factors do worst.
    """

    def __init__(self, whole: KernelSystem, noise: Array) -> None:
        self._whole, self._noise = whole, noise
        self._leading = np.arange(whole.m), noise.argmin(axis=1)
        self._diagonal = 2 * whole.diagonal[:, None] + noise + noise[self._leading][:, None]
        ratios = 2 * whole.diagonal[:, None] / noise
        ratios[self._leading] = 0
        self._rows, self._outputs = np.divmod(_mattering(ratios.ravel()), whole.k)
        size = len(self._rows)
        self.cost = size**2 * (size / 6 + whole.columns.cost + _ENTRY_COST)
        self.bytes = 8 * size * (size / 2 + _SCRATCH)

    def inverse(self) -> Operator | None:
        """None if rounding leaves the matrix indefinite."""
        whole, rows, leading = self._whole, self._rows, self._leading
        signs = np.eye(whole.k)[self._outputs] - np.eye(whole.k)[leading[1][rows]]
        factor, Z = Triangle.empty(len(rows), FLOAT64), whole.X[rows]
        for span, band in zip(factor.spans, factor.bands, strict=True):
            whole.kernel._columns(Z[: span.stop]).gram(Z[span], band)
            band *= matmul(signs[span], signs[: span.stop].T)
            here, there = np.nonzero(rows[span, None] == rows[: span.stop])
            band[here, there] += self._noise[leading][rows[there]]
            own = self._diagonal[rows[span], self._outputs[span]]
            np.fill_diagonal(band[:, span], own * (1 + _JITTER))
        if not factor.factor():
            return None

        def solve(residual: Array) -> Array:
            contrasts = residual - residual[leading][:, None]
            s = contrasts / self._diagonal
            s[rows, self._outputs] = factor.solve(contrasts[rows, self._outputs, None])[:, 0]
            s[leading] = -s.sum(axis=1)
            return np.asarray(s)

        return solve
