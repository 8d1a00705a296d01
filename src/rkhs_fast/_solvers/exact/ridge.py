"""Kernel ridge regression: the exact model for the square loss.

The weights c and the trend's coefficients b solve (K + reg / p) c + H b = y, with H'c = 0. Every
method here is conjugate gradients on the true matrix, and they differ only in the preconditioner. A
Cholesky factor leaves one or a few steps, whereas a low-rank (Nystrom) factor and a sparse
(Vecchia) one never store the matrix. A matrix that is singular to working precision goes to
`finite_rank`, which reports no residual.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Rows, Settings, Solution
from ..._linalg.cg import Iterate, Operator
from ..._linalg.dense import column_dots, dot, magnitudes
from ..._linalg.statistics import group_means
from ..._native.types import Array
from ..._runtime import memory
from ..._runtime.arrays import FLOAT32, FLOAT64, distinct_rows
from ..refinement import Checked, refine
from .finite_rank import ENTRY_BYTES, solve_finite_rank, solve_singular
from .system import KernelSystem, balanced_weights, counted_rows, require_room
from .vecchia import VecchiaFactor

#: By default the relative residual must fall to this.
_TOLERANCE = 1e-11
#: Float64 cannot show a smaller relative residual than this.
_MIN_RESIDUAL = 1e-15
#: If rounding keeps the relative residual above this, the matrix is too near singular.
_ACCEPTABLE_RESIDUAL = 1e-6
#: Beyond this `condition_bound`, dependent rows would get weights so large that their cancellation
#: spoils the model's norm.
_ILL_CONDITIONED = 2e7
#: Beyond this `condition_bound`, an unfinished solve is put down to a singular matrix rather than
#: to slow convergence.
_SINGULAR = 1e11
#: With a Cholesky factor as the preconditioner, a few steps are usually enough.
_MAX_CHOLESKY_STEPS = 25
_MAX_LOW_RANK_STEPS = 2000
#: The time with Vecchia's factor may be this many times what is predicted.
_PATIENCE = 2
#: Without room for a preconditioner of this rank, the fit is refused.
_MIN_RANK = 16


def solve_square(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    ridge, solution = _ExactRidge(problem), None
    if ridge.system.condition_bound > _ILL_CONDITIONED:
        solution = solve_finite_rank(problem, ridge.rows, ridge.indices)
    if solution is None:
        weights = balanced_weights(problem, ridge.rows, start)
        if (solution := _by_iteration(ridge, solver, weights, settings)) is not None:
            return solution
        solution = solve_singular(problem, ridge.rows, ridge.indices)
    settings.monitor.record(solution)
    return solution


class _Preconditioner(NamedTuple):
    #: None if the factorisation failed.
    inverse: Operator | None
    max_steps: int
    #: Whether it only approximates M, so that many steps are needed.
    is_approximate: bool


class _ExactRidge:
    """The linear system of a problem. Repeated rows are merged if it is ill-conditioned.

    Its y, and the weights being iterated, are divided by `unit`.
    """

    def __init__(self, problem: Problem) -> None:
        rows, self.indices = counted_rows(problem)
        self.problem, self.unit = problem, magnitudes(rows.y)
        self.system = KernelSystem(problem.kernel, rows.X, problem.reg / rows.p, problem.k)
        self.constant = 0.0  # what merging repeated rows takes out of E
        if self.system.condition_bound > _ILL_CONDITIONED:
            first, group = distinct_rows(rows.X)
            total, mean = group_means(group, rows.p, rows.y)
            self.constant = dot(rows.p, ((rows.y - mean[group]) ** 2).sum(axis=1))
            rows, self.indices = Rows(rows.X[first], mean, total, 1.0), self.indices[first]
            self.system = KernelSystem(problem.kernel, rows.X, problem.reg / total, problem.k)
        self.rows, self.y, self.p = rows, rows.y / self.unit, rows.p
        self.trend = problem.trend.on(rows.X, self.p)

    def initial(self, weights: Array | None) -> tuple[Array, Array]:
        """The weights to start from, and their residual.

        An output starts from zero unless the given weights are better than that.
        """
        if weights is None:
            return np.zeros_like(self.y), self.y
        image = self.system.apply(c := weights / self.unit)
        helps = column_dots(c, 2 * self.y - image) > 0
        return np.where(helps, c, 0), self.y - np.where(helps, image, 0)


class _Preconditioned:
    """The system with one preconditioner, as the `RidgeSystem` that `refine` takes."""

    def __init__(self, ridge: _ExactRidge, inverse: Operator, name: str, tol: float) -> None:
        self._ridge, self._name, self._tol = ridge, name, tol
        self.apply, self.precondition = ridge.system.apply, ridge.trend.preconditioner(inverse)
        #: The residual of the last estimate, with what was made of it.
        self._last: tuple[Array, Solution, float] | None = None

    def estimate(self, start: Iterate, now: Iterate) -> tuple[Solution, bool]:
        solution, relative = self._solution(now.x, now.residual)
        self._last = now.residual, solution, relative
        return solution, relative <= max(self._tol, _MIN_RESIDUAL)

    def check(self, x: Array, residual: Array | None) -> Checked:
        ridge = self._ridge
        residual = ridge.y - self.apply(x) if residual is None else residual
        if self._last is not None and self._last[0] is residual:
            _, solution, relative = self._last
        else:
            solution, relative = self._solution(x, residual)
        fitted = (ridge.y - residual - ridge.system.noise[:, None] * x) * ridge.unit
        return Checked(solution.but(fitted=fitted), residual, relative**2, relative <= self._tol)

    def _solution(self, c: Array, residual: Array) -> tuple[Solution, float]:
        """The solution for the weights c, and the relative size of their residual y - M c.

        The residual gives the intercept and E without another product with K.
        """
        ridge = self._ridge
        problem, y, p, unit = ridge.problem, ridge.y, ridge.p[:, None], ridge.unit
        coefficients = ridge.trend.coefficients(residual)
        intercept = problem.trend.intercept(coefficients)
        b = problem.trend.values(ridge.rows.X, coefficients) if problem.trend else intercept
        error = residual + ridge.system.noise[:, None] * c  # y - K c
        size = column_dots(p * y, y)
        squares = column_dots(p * (residual - b), residual - b) / np.where(size > 0, size, 1)
        terms = column_dots(p * (error - b), error - b) + problem.reg * column_dots(c, y - error)
        relative = math.sqrt(squares.max())
        return Solution(
            problem.kernel,
            ridge.system.X,
            c * unit,
            intercept * unit + problem.offset,
            objective=dot(terms * unit, unit) + ridge.constant,
            reg=problem.reg,
            solver=self._name,
            center_indices=ridge.indices,
            residual=relative,
            polynomial=problem.trend.polynomial(coefficients * unit),
        ), relative


def _by_iteration(
    ridge: _ExactRidge, solver: str, weights: Array | None, settings: Settings
) -> Solution | None:
    """Try each preconditioner until one succeeds. None if the matrix is too near singular."""
    system, unfinished, stalled = ridge.system, None, False
    if solver == "auto":
        system.keep_if_costly()
    for method in _methods(system, solver, settings):
        if method.inverse is not None:
            solution, _, error, *_ = _iterate(ridge, method, weights, settings)
            capped = solution.stop_reason == "max_iter"
            stalled = solution.stop_reason == "rounding" and not error <= _ACCEPTABLE_RESIDUAL**2
            is_final = settings.exhausted if capped else not stalled
            if is_final:
                return solution
            unfinished = solution if method.is_approximate else None
        del method  # frees its factor before the next one is made
    can_pivot = stalled and memory.fits(ENTRY_BYTES * system.m**2)
    return None if can_pivot or system.condition_bound > _SINGULAR else unfinished


def _methods(system: KernelSystem, solver: str, settings: Settings) -> Iterator[_Preconditioner]:
    """The methods to try, in order of predicted time. Each is built when its turn comes."""
    precisions = [FLOAT32, FLOAT64] if system.suits_float32 else [FLOAT64]
    if solver == "cholesky":
        system.require_cholesky(
            precisions[0], 'Use solver="cg", which never stores the matrix, or fit_units.'
        )
    precisions = [t for t in precisions if solver != "cg" and memory.fits(system.cholesky_bytes(t))]
    by_factor = system.cholesky_cost(precisions[0]) if precisions else math.inf
    rank, expected = system.quickest_rank(settings.rng, 0 if solver == "cholesky" else by_factor)

    def low_rank(steps: float) -> _Preconditioner:
        min_bytes = system.low_rank_bytes(min(system.m, _MIN_RANK))
        require_room(min_bytes, "conjugate gradients", system.m)
        return _Preconditioner(system.low_rank_inverse(rank, settings.rng), int(steps), True)

    if solver != "cholesky":
        # An iterative method gives way once it has taken as long as a rival would.
        by_low_rank, vecchia = system.low_rank_cost(rank, expected), VecchiaFactor(system)
        by_neighbours = vecchia.cost(min(by_factor, _MAX_LOW_RANK_STEPS * system.product_cost))
        if by_low_rank < min(by_neighbours, by_factor) < math.inf:
            yield low_rank(expected * min(_PATIENCE * by_neighbours, by_factor) / by_low_rank)
        if by_neighbours < math.inf:
            steps = int(_PATIENCE * by_neighbours / system.product_cost)
            yield _Preconditioner(vecchia.inverse(settings.rng), steps, True)
    for dtype in precisions:
        yield _Preconditioner(
            getattr(system.cholesky(dtype), "solve", None), _MAX_CHOLESKY_STEPS, False
        )
    if solver != "cholesky" and FLOAT64 not in precisions:
        yield low_rank(settings.cap(_MAX_LOW_RANK_STEPS))


def _iterate(
    ridge: _ExactRidge, method: _Preconditioner, weights: Array | None, settings: Settings
) -> Checked:
    assert method.inverse is not None
    name = "cg" if method.is_approximate else "cholesky"
    system = _Preconditioned(ridge, method.inverse, name, settings.tolerance(_TOLERANCE))
    c, residual = ridge.initial(weights)
    if c.any() and (warm := system.check(c, residual)).converged:
        return warm
    in_float32 = ridge.system.float32_apply if method.is_approximate else None
    return refine(system, c, residual, settings, method.max_steps, in_float32)
