"""The weights of fixed centres under the square loss.

Every method is conjugate gradients over fused passes, so the true residual is always checked.
They differ in the Hessian that preconditions them: a sample's, the plain one, or a whitened one.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from .._columns import LossSums
from .._linalg.cg import conjugate_gradients
from .._linalg.dense import column_dots, dot
from .._problem import Problem, Settings, Solution
from .._problem.sums import add_penalty, loss_sums, objective
from .._types import Array, Points
from .hessian import Hessian
from .products import Anchor
from .theta import stacked_gradient, to_solution

_TOLERANCE = 1e-14
#: An error in E that rounding holds above this part of y's spread is worth a warning.
_ACCEPTABLE = 1e-10


class _Method(NamedTuple):
    name: str
    hessian: Hessian
    steps: int


def solve_ridge(
    problem: Problem,
    centers: Points,
    settings: Settings,
    start: Solution | None = None,
    wrt: Collection[str] = (),
) -> Solution:
    """The solution's `sums` hold the gradients named in `wrt`."""
    for method in _methods(problem, centers, settings, start):
        solution, error = _refine(problem, centers, method, settings, {"weights", *wrt})
        accurate = error <= _ACCEPTABLE * problem.spread.sum()
        if solution.stop_reason in ("tolerance", "callback") or settings.exhausted:
            break
        if accurate and solution.stop_reason == "rounding" and method.name != "cg":
            break
        del method  # its factor, before the next one is made
    else:
        solution = solution.but(stop_reason="rounding")
        if not accurate:
            return solution.but(caveat=_too_singular(problem, f"E may be {error:.1e} too high"))
    return solution


def _too_singular(problem: Problem, outcome: str) -> str:
    return (
        f"the centres' normal equations are singular to working precision at "
        f"reg={problem.reg:g}, so {outcome}; a larger reg avoids this"
    )


def _methods(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> Iterator[_Method]:
    whiten = start is not None and start.solver == "features"
    cold = Anchor(problem.loss, problem.constant(centers).function(), pull=1.0)
    size, steps = _sample_plan(problem, centers, settings.tolerance(_TOLERANCE), whiten)
    if size:
        anchor = cold if start is None else Anchor(problem.loss, start.function(), pull=0.0)
        sample = settings.sample(problem.rows, size)
        yield _Method("cg", Hessian(problem, sample, centers, anchor, whiten), steps)
    hessian = Hessian(problem, problem.rows, centers, cold, whiten)
    if hessian.basis is None:
        yield _Method("cholesky", hessian, 10)
        del hessian
        hessian = Hessian(problem, problem.rows, centers, cold, whiten=True)
    yield _Method("features", hessian, 10)


def _sample_plan(problem: Problem, centers: Points, tol: float, whiten: bool) -> tuple[int, int]:
    """The rows for a sample's Hessian and the steps to allow it; no rows if it would not pay.

    With c n rows, a step of conjugate gradients divides the error in E by about c.
    """
    m, n = problem.rows.shape[0], centers.shape[0]
    entry = problem.kernel._columns(centers[:1]).cost
    passes = (n * (1 if whiten else 0.5) + entry) / (1.4 * entry + 2 * problem.k)  # for a Hessian
    digits = -math.log(min(max(tol, 1e-16), 0.1))
    cost, c = min((passes * c * n / m + digits / math.log(c) + 2, c) for c in (4, 6, 8, 16, 32, 64))
    return (c * n, int(passes) + 5) if cost < 0.8 * passes and problem.reg else (0, 0)


def _refine(
    problem: Problem, centers: Points, method: _Method, settings: Settings, wrt: Collection[str]
) -> tuple[Solution, float]:
    """Steps from the true residual, restarted until it is small or stalls. Also the error in E."""
    hessian, theta, monitor = method.hessian, method.hessian.start, settings.monitor
    share = settings.tolerance(_TOLERANCE) * problem.spread / (problem.spread.sum() or 1)
    caveat = None
    if hessian.truncated and problem.reg:
        caveat = _too_singular(problem, "directions that the data barely sees were left out")

    def current(theta: Array, value: float, sums: LossSums | None = None) -> Solution:
        solution = to_solution(problem, centers, theta, value, method.name, hessian.rank)
        return solution.but(sums=sums, caveat=caveat)

    def apply(direction: Array) -> Array:
        W, b = direction[:-1], direction[-1]
        arguments = problem.kernel, centers, W, b, problem.loss, ["weights"]
        sums = problem.rows.sum(loss_sums, *arguments, zero_targets=True)
        sums = add_penalty(sums, problem.kernel, centers, W, problem.reg, ["weights"])
        return stacked_gradient(problem, sums) / 2

    checked, steps = math.inf, 0
    while True:
        sums = objective(problem, centers, theta[:-1], theta[-1], wrt)
        solution, residual = current(theta, sums.value, sums), -stacked_gradient(problem, sums) / 2
        errors = column_dots(residual, hessian.solve(residual))
        error, goal = float(errors.sum()), share * sums.value
        if not (settings.exhausted or monitor.stopped):
            monitor.record(solution)
        if monitor.stopped:
            return solution.but(stop_reason="callback"), error
        if (errors <= goal).all():
            return solution, error
        if steps >= method.steps or settings.exhausted:
            return solution.but(stop_reason="max_iter"), error
        if not error < checked / 4:
            return solution.but(stop_reason="rounding"), error
        checked, origin = error, theta
        iterates = conjugate_gradients(apply, hessian.solve, origin, residual)
        next(iterates)
        for theta, left, energy in iterates:
            steps += 1
            if (energy <= np.maximum(goal / 2, 1e-18 * errors)).all() or steps >= method.steps:
                break
            value = sums.value - dot(theta - origin, residual + left)
            if monitor.record(current(theta, value)) or settings.exhausted:
                break
