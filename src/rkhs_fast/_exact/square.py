"""The exact square-loss model: (K + reg / p) c + b = y, with sum(c) = 0 if there is a b.

Every method is conjugate gradients on the true matrix, so every solve has its residual checked.
They differ in the preconditioner, which after a Cholesky factorisation leaves one or a few steps.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._linalg.cg import Operator, conjugate_gradients
from .._linalg.dense import column_dots, dot, magnitudes
from .._native.types import Array
from .._problem import Problem, Rows, Settings, Solution
from .._runtime import memory
from .._runtime.arrays import FLOAT32, FLOAT64, distinct_rows
from .finite_rank import ENTRY_BYTES
from .singular import solve_finite_rank, solve_singular
from .start import weights_on
from .system import USUAL_STEPS, System

_TOLERANCE = 1e-11
#: A residual that rounding holds above this means that the matrix is too near singular.
_ACCEPTABLE = 1e-6
#: Beyond this condition bound, dependent rows would get weights so large that their cancellation
#: spoils the model's norm.
_DELICATE = 2e7


class _Method(NamedTuple):
    name: str
    inverse: Operator | None
    steps: int


class _Task(NamedTuple):
    problem: Problem
    system: System
    y: Array  # less problem.offset, and divided by `unit`, as are the weights being iterated
    unit: Array
    p: Array
    indices: Array
    constant: float  # what merging repeated rows took out of E


def solve_square(
    problem: Problem, settings: Settings, solver: str, start: Solution | None
) -> Solution:
    task = _prepare(problem)
    system, rows = task.system, Rows(task.system.X, task.y * task.unit, task.p, 1.0)
    solution = None
    if system.condition_bound > _DELICATE:
        solution = solve_finite_rank(problem, rows, task.indices)
    if solution is None:
        solution = _by_iteration(task, solver, weights_on(system.X, start, problem.k), settings)
        if solution is not None:
            return solution
        solution = solve_singular(problem, rows, task.indices)
    settings.monitor.record(solution)
    return solution


def _by_iteration(
    task: _Task, solver: str, weights: Array | None, settings: Settings
) -> Solution | None:
    """None means that the matrix is too near singular."""
    solution = None
    if solver == "auto":
        task.system.keep_if_dear()
    for method in _methods(task.system, solver, settings):
        if method.inverse is not None:
            solution = _iterate(task, method, weights, settings)
            if _is_final(solution, settings):
                return solution
        del method  # its factor, before the next one is made
    if solution is None or solution.solver != "cg" or task.system.condition_bound > 1e11:
        return None
    stalled = solution.stop_reason == "rounding"
    return None if stalled and memory.fits(ENTRY_BYTES * task.system.m**2) else solution


def _is_final(solution: Solution, settings: Settings) -> bool:
    assert solution.residual is not None
    if solution.stop_reason == "max_iter":
        return settings.exhausted
    return solution.stop_reason != "rounding" or solution.residual <= _ACCEPTABLE


def _prepare(problem: Problem) -> _Task:
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    y, p = rows.y - problem.offset, np.maximum(rows.p, 1e-100)  # so that reg / p is finite
    unit = magnitudes(y)
    system = System(problem.kernel, rows.X, problem.reg / p, problem.k)
    if system.condition_bound <= _DELICATE:
        return _Task(problem, system, y / unit, unit, p, indices, 0.0)
    first, group = distinct_rows(rows.X)
    total, mean = np.bincount(group, p), np.zeros((len(first), problem.k))
    np.add.at(mean, group, (p / total[group])[:, None] * y)
    scatter = dot(p, ((y - mean[group]) ** 2).sum(axis=1))
    system = System(problem.kernel, rows.X[first], problem.reg / total, problem.k)
    return _Task(problem, system, mean / unit, unit, total, indices[first], scatter)


def _methods(system: System, solver: str, settings: Settings) -> Iterator[_Method]:
    """The methods to try, in order of predicted time. Each is built when its turn comes."""
    precisions = [FLOAT32, FLOAT64] if system.suits_float32 else [FLOAT64]
    if solver == "cholesky":
        memory.require(
            system.cholesky_bytes(precisions[0]),
            f"a Cholesky factor of {system.m} rows",
            'Use solver="cg", which never stores the matrix, or fit_units.',
        )
    precisions = [t for t in precisions if solver != "cg" and memory.fits(system.cholesky_bytes(t))]
    rank = system.affordable_rank()

    def low_rank(steps: float) -> _Method:
        memory.require(
            system.low_rank_bytes(min(system.m, 16)),
            f"conjugate gradients on {system.m} rows",
            "Use fit_units, whose memory does not grow with the rows.",
        )
        return _Method("cg", system.low_rank_inverse(rank, settings.rng), int(steps))

    if solver == "auto" and precisions:
        advantage = system.cholesky_cost(precisions[0]) / system.low_rank_cost(rank)
        if advantage > 1:
            yield low_rank(USUAL_STEPS * advantage)
    for dtype in precisions:
        yield _Method("cholesky", getattr(system.cholesky(dtype), "solve", None), 25)
    if solver != "cholesky" and FLOAT64 not in precisions:
        yield low_rank(settings.cap(2000))


def _iterate(task: _Task, method: _Method, weights: Array | None, settings: Settings) -> Solution:
    """Conjugate gradients, restarted from the true residual until that is small or stalls."""
    assert method.inverse is not None
    inverse, system, monitor = method.inverse, task.system, settings.monitor
    c, residual = np.zeros_like(task.y), task.y
    if task.problem.intercept:
        inverse = summing_to_zero(inverse, task.p)
    if weights is not None:
        c, residual = _warm_start(task, weights / task.unit)
    tol, checked = settings.tolerance(_TOLERANCE), math.inf
    last = min(len(monitor.history) + method.steps, settings.cap(1 << 62))
    while True:
        steps, reason = 0, "tolerance"
        for steps, state in enumerate(conjugate_gradients(system.apply, inverse, c, residual)):
            solution = _solution(task, method.name, state.x, state.residual)
            assert solution.residual is not None
            if steps and monitor.record(solution):
                return solution.but(stop_reason="callback")
            if solution.residual <= max(tol, 1e-15):
                break
            if len(monitor.history) >= last:
                reason = "max_iter"
                break
        # One step from a true residual gives a true residual; more may drift from it.
        c = state.x
        residual = task.y - system.apply(c) if steps > 1 else state.residual
        solution = _solution(task, method.name, c, residual)
        solution = solution.but(fitted=(task.y - residual - system.noise[:, None] * c) * task.unit)
        assert solution.residual is not None
        if solution.residual <= tol:
            return solution
        if reason == "max_iter":
            return solution.but(stop_reason=reason)
        if not solution.residual < checked / 2:
            return solution.but(stop_reason="rounding")
        checked = solution.residual


def _warm_start(task: _Task, weights: Array) -> tuple[Array, Array]:
    """The weights and their residual; zero weights for an output where those are better."""
    c = weights - task.problem.intercept * np.outer(task.p, weights.sum(axis=0))
    image = task.system.apply(c)
    helps = column_dots(c, 2 * task.y - image) > 0
    return np.where(helps, c, 0), task.y - np.where(helps, image, 0)


def summing_to_zero(inverse: Operator, p: Array) -> Operator:
    """The preconditioner for the constraint sum(c) = 0, whose multiplier is the intercept."""
    ones = inverse(np.ones((len(p), 1)))

    def projected(residual: Array) -> Array:
        step = inverse(residual - np.einsum("i,ij", p, residual))
        return np.asarray(step - ones * (step.sum(axis=0) / ones.sum()))

    return projected


def _solution(task: _Task, solver: str, c: Array, residual: Array) -> Solution:
    """All that the residual y - M c tells, without another product."""
    problem, p = task.problem, task.p[:, None]
    b = np.einsum("i,ij", task.p, residual) * problem.intercept
    error = residual + task.system.noise[:, None] * c  # y - K c
    size = column_dots(p * task.y, task.y)
    relative = column_dots(p * (residual - b), residual - b) / np.where(size > 0, size, 1)
    terms = column_dots(p * (error - b), error - b) + problem.reg * column_dots(c, task.y - error)
    return Solution(
        problem.kernel,
        task.system.X,
        c * task.unit,
        b * task.unit + problem.offset,
        objective=dot(terms * task.unit, task.unit) + task.constant,
        reg=problem.reg,
        solver=solver,
        center_indices=task.indices,
        residual=math.sqrt(relative.max()),
    )
