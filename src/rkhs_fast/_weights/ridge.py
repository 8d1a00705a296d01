"""The weights of fixed centres under the square loss.

Every method is conjugate gradients over fused passes, so the true residual is always checked.
They differ in the Hessian that preconditions them: one in float32, a sample's, the plain one, or a
whitened one.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from .._linalg.cg import conjugate_gradients
from .._linalg.dense import column_dots, dot
from .._native.types import Array, Points
from .._problem import Problem, Settings, Solution
from .._problem.sums import add_penalty, loss_sums, objective
from ..kernels._columns import LossSums
from .basis import NEARLY_SINGULAR, least_eigenvalue
from .hessian import Hessian
from .products import Anchor
from .small import SmallRidge
from .theta import stacked_gradient, to_solution

_TOLERANCE = 1e-14
#: An error in E that rounding holds above this part of y's spread is worth a warning.
_ACCEPTABLE = 1e-10
#: float32 resolves the Hessian if the centres' Gram matrix has eigenvalues above this, since the
#: Hessian's condition is about the square of that matrix's.
_WELL_APART = 1e-3
#: With fewer centres, float32 cannot repay a look at those eigenvalues at every step of a descent.
_SINGLE_PAYS = 800


class _Method(NamedTuple):
    name: str
    hessian: Hessian
    steps: int
    #: Whether the Hessian is only an estimate, so that a stall says nothing of rounding.
    rough: bool = False


def solve_ridge(
    problem: Problem,
    centers: Points,
    settings: Settings,
    start: Solution | None = None,
    wrt: Collection[str] = (),
) -> Solution:
    """The solution's `sums` hold the gradients named in `wrt`."""
    if small := SmallRidge.of(problem, centers, settings.tolerance(_TOLERANCE)):
        whitened = start is not None and start.whitened
        if quick := small.solve(problem.kernel, centers, problem.reg, whitened, wrt):
            settings.monitor.record(quick)
            return quick
    for method in _methods(problem, centers, settings, start):
        solution, error = _refine(problem, centers, method, settings, {"weights", *wrt})
        accurate = error <= _ACCEPTABLE * problem.spread.sum()
        if solution.stop_reason in ("tolerance", "callback") or settings.exhausted:
            break
        if accurate and solution.stop_reason == "rounding" and not method.rough:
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
    """From the cheapest to the surest."""
    m, n = problem.rows.shape[0], centers.shape[0]
    whiten, apart = start is not None and start.whitened, False
    if not whiten and m >= 4 * n and (start is None or n >= _SINGLE_PAYS):
        least = least_eigenvalue(problem.kernel._columns(centers).symmetric_gram())
        whiten, apart = not least > NEARLY_SINGULAR, least > _WELL_APART
    cold = Anchor(problem.loss, problem.constant(centers).function(), pull=1.0)
    costs = _Costs.of(problem, centers, settings.tolerance(_TOLERANCE), whiten)
    sampled, size = costs.sampled()
    worthwhile, steps = 0.8 * costs.hessian if problem.reg else 0, int(costs.hessian) + 5
    if apart and costs.single() < min(sampled, worthwhile):
        hessian = Hessian(problem, problem.rows, centers, cold._replace(single=True), whiten)
        yield _Method("cg", hessian, steps, rough=True)
        del hessian
    elif sampled < worthwhile:
        anchor = cold if start is None else Anchor(problem.loss, start.function(), pull=0.0)
        sample = settings.sample(problem.rows, size)
        yield _Method("cg", Hessian(problem, sample, centers, anchor, whiten), steps, rough=True)
    hessian = Hessian(problem, problem.rows, centers, cold, whiten)
    if hessian.basis is None:
        yield _Method("cholesky", hessian, 10)
        del hessian
        hessian = Hessian(problem, problem.rows, centers, cold, whiten=True)
    yield _Method("features", hessian, 10)


class _Costs(NamedTuple):
    """Predicted times, in steps of conjugate gradients."""

    m: int
    n: int
    hessian: float  # of all the rows, in float64
    fall: float  # the logarithm of the factor by which the error in E must fall

    @classmethod
    def of(cls, problem: Problem, centers: Points, tol: float, whiten: bool) -> "_Costs":
        m, n = problem.rows.shape[0], centers.shape[0]
        entry = problem.kernel._columns(centers[:1]).cost
        # A fused pass saves the cost of storing an entry, but adds the penalty and the solve.
        step = (max(entry - 10, 10) + problem.k) * (1 + 3 * n / m)
        hessian = (n * (1 if whiten else 0.5) + entry) / step
        return cls(m, n, hessian, -math.log(min(max(tol, 1e-16), 0.1)))

    def sampled(self) -> tuple[float, int]:
        """The least time with a sample's Hessian, and that sample's size.

        With c n rows, a step divides the error in E by about c^0.75.
        """
        per_n = self.hessian * self.n / self.m
        times = {c: per_n * c + self.fall / (0.75 * math.log(c)) + 2 for c in (4, 6, 8, 16, 32, 64)}
        return min((time, c * self.n) for c, time in times.items())

    def single(self) -> float:
        """With a Hessian in float32, a step divides the error by 100 or more."""
        return 0.55 * self.hessian + self.fall / math.log(100) + 2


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
        solution = to_solution(problem, centers, theta, value, method.name, hessian)
        return solution.but(sums=sums, caveat=caveat)

    def apply(direction: Array) -> Array:
        W, b = direction[:-1], direction[-1]
        arguments = problem.kernel, centers, W, b, problem.loss, ["weights"]
        sums = problem.rows.sum(loss_sums, *arguments, zero_targets=True)
        sums = add_penalty(sums, problem.kernel._columns(centers), W, problem.reg, ["weights"])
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
