"""The linear system of one Newton step for the exact model, and its preconditioners.

The step is a ridge problem, (K + noise) s + b = targets, which conjugate gradients solve. Each
output has its own noise, 2 reg / (p V''). With an intercept b, the columns of s sum to zero. If the
loss couples the outputs, as softmax does, the rows of s sum to zero too.

`OutputFactor` preconditions one output, and `JointFactor` all the coupled outputs together. Both
factor only the entries where K is significant beside the noise, and use the diagonal for the rest.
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

#: Given s and b, returns how large the sum of residual^2 / noise may be.
Allowance = Callable[[Array, Array], float]

_MAX_STEPS = 1000
#: Python's own time in a step is worth this many multiply-adds for each output.
_STEP_OVERHEAD = 2e6
#: With separate factors, conjugate gradients are at first expected to take this many steps.
_INITIAL_EXPECTED_STEPS = 5.0
#: Once the error's energy has fallen to this share, only rounding is left.
_MIN_ENERGY_SHARE = 1e-24
#: The share of a row's curvature that its other outputs have is raised to this, because it may
#: round to zero.
_MIN_OTHER_SHARE = 1e-14

#: Entries whose K_ii / noise add up to less than this hardly affect the condition number.
_NEGLIGIBLE_TRACE = 10.0
#: A low-rank factor costs about this many more products with K than a Cholesky factor does.
_EXTRA_PRODUCTS = 10
#: Each Newton step may need a new factor, so a factor gets half the usual rank, but at least this.
_MIN_RANK = 256
#: Changes in a K_ii / noise that is far below this do not call for a new factor.
_SMALL_RATIO = 0.03

#: An entry of the joint matrix costs this much more than the kernel's value does.
_JOINT_ENTRY_COST = 100
#: Forming the joint matrix needs scratch space for this many of its columns.
_JOINT_SCRATCH_COLUMNS = 2048
#: The joint matrix's diagonal is raised by this share, so that rounding leaves it definite.
_JITTER = 1e-13


class NewtonSystem:
    """Solves for one step after another, and reuses each output's preconditioner while it suits."""

    def __init__(self, problem: Problem, X: Points, solver: str, rng: np.random.Generator) -> None:
        self._problem, self._solver, self._rng = problem, solver, rng
        self.K = KernelSystem(problem.kernel, X, np.zeros(X.shape[0]), problem.k)
        if solver == "auto":
            self.K.keep_if_costly()
        self._factors: dict[int, OutputFactor] = {}
        self._expected_steps = _INITIAL_EXPECTED_STEPS
        #: Whether the last solve met its allowance, or at least ran until only rounding was left.
        self.finished = True

    @property
    def name(self) -> str:
        low_rank = self._solver == "cg" or any(each.low_rank for each in self._factors.values())
        return "cg" if low_rank else "cholesky"

    def solve(self, noise: Array, targets: Array, allowed: Allowance) -> tuple[Array, Array]:
        """The steps s in the weights and b in the intercept.

        Coupled outputs switch to a joint factor once the steps with separate factors have cost as
        much as it would.
        """
        if self._problem.loss._coupled and self._solver != "cg":
            joint = JointFactor(self.K, noise)
            budget = joint.cost / (self.K.product_cost + _STEP_OVERHEAD * self.K.k)
            if budget < _MAX_STEPS and memory.fits(joint.bytes):
                if budget > self._expected_steps:
                    step = self._iterate(
                        noise, targets, allowed, self._separate_inverse(noise), budget
                    )
                    if self.finished:
                        return step
                    self._expected_steps = 2 * budget
                self._factors.clear()
                if (inverse := joint.inverse()) is not None:
                    return self._iterate(noise, targets, allowed, inverse, _MAX_STEPS)
        return self._iterate(noise, targets, allowed, self._separate_inverse(noise), _MAX_STEPS)

    def _iterate(
        self, noise: Array, targets: Array, allowed: Allowance, inverse: Operator, max_steps: float
    ) -> tuple[Array, Array]:
        reduced, balanced = self._reducer(noise), self._balancer(inverse, targets.shape)
        initial_b, b = balanced(targets)[1], np.zeros(targets.shape[1])

        def precondition(column: Array) -> Array:
            nonlocal b
            s, shift = balanced(column.reshape(noise.shape) - b)
            b = b + shift
            return s.reshape(-1, 1)

        def apply(column: Array) -> Array:
            s = column.reshape(noise.shape)
            return reduced(self.K.apply(s) + noise * s).reshape(-1, 1)

        initial_residual = reduced(targets - initial_b).reshape(-1, 1)
        iterates = conjugate_gradients(
            apply, precondition, np.zeros_like(initial_residual), initial_residual
        )
        for count, (x, residual, energy, _) in enumerate(iterates):
            s, error = x.reshape(noise.shape), reduced(residual.reshape(noise.shape) - b)
            if count == 0:
                floor = _MIN_ENERGY_SHARE * energy
            met = dot(error / noise, error) <= allowed(s, initial_b + b)
            if met or energy <= floor or count >= max_steps:
                break
        self.finished = met or count < max_steps
        return s, initial_b + b

    def _reducer(self, noise: Array) -> Operator:
        """A function that takes the multipliers of the zero row sums out of a residual."""
        if not self._problem.loss._coupled:
            return lambda residual: residual
        shares = _curvature_shares(noise)
        return lambda residual: residual - (shares * residual).sum(axis=1, keepdims=True)

    def _separate_inverse(self, noise: Array) -> Operator:
        """A preconditioner with an `OutputFactor` for each output."""
        coupled, k = self._problem.loss._coupled, self._problem.k
        shares, reduced = _curvature_shares(noise), self._reducer(noise)
        # Each output alone sees the diagonal of a coupled row's Hessian.
        own = (noise / np.maximum(1 - shares, _MIN_OTHER_SHARE) if coupled else noise).T.copy()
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
        """A function from a residual r to s = inverse(r - b) and b, where s's columns sum to 0."""
        k = self._problem.k
        trend = self._problem.trend
        if not (trend and self._problem.loss._coupled):
            solve = trend.on(self.K.X, np.ones(shape[0])).constrained(inverse, k)

            def each_output(residual: Array) -> tuple[Array, Array]:
                s, coefficients = solve(residual)
                return s, trend.intercept(coefficients)

            return each_output
        sums = np.array([inverse(np.broadcast_to(unit, shape)).sum(axis=0) for unit in np.eye(k)])
        # Adding one constant to every intercept changes nothing, so the commonest class's intercept
        # is held fixed.
        rest = np.delete(np.arange(k), sums.diagonal().argmax())
        solver = np.zeros((k, k))
        solver[np.ix_(rest, rest)] = np.linalg.inv(sums[np.ix_(rest, rest)])

        def all_outputs(residual: Array) -> tuple[Array, Array]:
            b = np.einsum("ij,j", solver, (s := inverse(residual)).sum(axis=0))
            return s - inverse(np.broadcast_to(b, shape)), b

        return all_outputs


def _curvature_shares(noise: Array) -> Array:
    """Each output's share of its row's curvature."""
    return np.asarray((1 / noise) / (1 / noise).sum(axis=1, keepdims=True))


def _significant(ratios: Array) -> Array:
    """The indices of all the ratios except the smallest, whose sum is negligible."""
    order = np.argsort(ratios)
    return np.sort(order[np.cumsum(ratios[order]) > _NEGLIGIBLE_TRACE])


class OutputFactor:
    """A preconditioner for one output, which may use `share` of the memory."""

    def __init__(
        self, whole: KernelSystem, noise: Array, solver: str, share: float, rng: np.random.Generator
    ) -> None:
        self._diagonal, self._noise = whole.diagonal, noise
        self._rows = _significant(whole.diagonal / noise)
        self.low_rank = False
        self._inverse: Operator = np.copy
        if not len(self._rows):
            return
        system = KernelSystem(whole.kernel, whole.X[self._rows], noise[self._rows])
        dtype = FLOAT32 if system.suits_float32 else FLOAT64
        rank = min(system.affordable_rank(share), max(_MIN_RANK, system.useful_rank // 2))
        if direct := solver == "cholesky":
            system.require_cholesky(dtype, 'Use solver="cg".')
        elif solver == "auto":
            low_rank_cost = (
                system.low_rank_cost(rank, 0) + _EXTRA_PRODUCTS * whole.product_cost / whole.k
            )
            fits = memory.fits(system.cholesky_bytes(dtype) / share)
            direct = fits and system.cholesky_cost(dtype) < low_rank_cost
        if direct and (factor := system.cholesky(dtype)) is not None:
            self._inverse = factor.solve
        else:
            self._inverse, self.low_rank = system.low_rank_inverse(rank, rng), True

    def suits(self, noise: Array) -> bool:
        """Whether the noise has changed so little that this factor is still good."""
        before, now = (self._diagonal / each + _SMALL_RATIO for each in (self._noise, noise))
        return bool(abs(np.log(now / before)).max() < 1)

    def solve(self, residual: Array, noise: Array) -> Array:
        """Apply the factor, rescaled from the noise that it was built for to this noise."""
        step, rows = residual / (self._diagonal + noise), self._rows
        scale = np.sqrt((self._diagonal + self._noise) / (self._diagonal + noise))[rows]
        step[rows] = scale * self._inverse((scale * residual[rows])[:, None])[:, 0]
        return np.asarray(step)


class JointFactor:
    """A preconditioner for all the coupled outputs together, whose steps sum to zero in each row.

    A row's leading output is the one with the least noise. Its step is minus the sum of the others,
    which are the unknowns. A small reg leaves few significant unknowns, and that is just when
    separate factors do worst.
    """

    def __init__(self, whole: KernelSystem, noise: Array) -> None:
        self._whole, self._noise = whole, noise
        self._leading = np.arange(whole.m), noise.argmin(axis=1)
        self._diagonal = 2 * whole.diagonal[:, None] + noise + noise[self._leading][:, None]
        ratios = 2 * whole.diagonal[:, None] / noise
        ratios[self._leading] = 0
        self._rows, self._outputs = np.divmod(_significant(ratios.ravel()), whole.k)
        size = len(self._rows)
        self.cost = size**2 * (size / 6 + whole.columns.cost + _JOINT_ENTRY_COST)
        self.bytes = 8 * size * (size / 2 + _JOINT_SCRATCH_COLUMNS)

    def inverse(self) -> Operator | None:
        """The preconditioner, or None if rounding leaves the matrix indefinite."""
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
