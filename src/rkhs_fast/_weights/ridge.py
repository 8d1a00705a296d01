"""The weights of fixed centres under the square loss.

Every method is conjugate gradients over fused passes, so the true residual is always checked.
They differ in the Hessian that preconditions them: a sketch's, one in float32, the plain one, or a
whitened one.
"""

import math
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from .._linalg.cg import conjugate_gradients
from .._linalg.dense import column_dots, dot
from .._native.types import Array, Points
from .._problem import Problem, Settings, Solution
from ..kernels._columns import WORTH_KEEPING, LossSums
from .basis import Basis
from .costs import Costs, Pass
from .hessian import Hessian, require_matrices
from .passes import Passes
from .products import Expansion
from .sketch import SketchedHessian, Sketcher
from .small import SmallRidge
from .theta import stacked_gradient, to_solution

_TOLERANCE = 1e-14
#: An error in E that rounding holds above these parts of E and of y's spread is worth a warning.
_ACCEPTABLE, _NEGLIGIBLE = 1e-6, 1e-10
#: The rounding in a sum of units, over the root of their squares. An error within the second number
#: of times what that explains is rounding.
_ROUNDOFF, _NOISY = 1e-15, 10
#: Steps aim this far below the tolerance, because the error that they see is an estimate.
_MARGIN = 2
#: With fewer centres, an estimate of the Hessian cannot repay a look at those eigenvalues at every
#: step of a descent; and with fewer rows for each centre, at any time.
_LOOKING_PAYS, _ROWS_PER_CENTER = 800, 3
#: A gradient in the centres is as accurate as E suggests if their least eigenvalue is above this.
_STEADY = 1e-3
#: The steps allowed with the true Hessian, which needs one or two.
_TRUE_STEPS = 10
#: An estimate is used if it is predicted to take at most this share of the true Hessian's time.
_WORTHWHILE = 0.8


class _RidgeMethod(NamedTuple):
    name: str
    passes: Passes
    hessian: Hessian
    steps: int
    tol: float
    rough: bool = False  # whether the first steps take their passes in float32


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
    for method in _methods(problem, centers, settings, start, bool(set(wrt) - {"weights"})):
        solution, error = _refine(method, settings, {"weights", *wrt})
        accurate = error <= max(
            _ACCEPTABLE * solution.objective, _NEGLIGIBLE * problem.spread.sum()
        )
        if solution.stop_reason in ("tolerance", "callback") or settings.exhausted:
            break
        if accurate and solution.stop_reason == "rounding":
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
    problem: Problem, centers: Points, settings: Settings, start: Solution | None, moving: bool
) -> Iterator[_RidgeMethod]:
    """From the cheapest to the surest. `moving` asks for gradients beyond those in the weights."""
    tol = settings.tolerance(_TOLERANCE)
    m, n = problem.rows.shape[0], centers.shape[0]
    whiten = start is not None and start.whitened
    cold = Expansion(problem.loss, problem.constant(centers).function(), pull=1.0)
    if m >= _ROWS_PER_CENTER * n and (start is None or n >= _LOOKING_PAYS):
        require_matrices(n)
        basis = Basis.of(problem.kernel, centers, rough=True)
        whiten = basis.delicate
        # Those need the weights themselves, which E leaves loose if the centres are close.
        finer = max(tol * min(basis.least / _STEADY, 1), min(tol, _TOLERANCE)) if moving else tol
        rough = _rough_method(problem, centers, basis, cold, settings.but(tol=finer), start)
        del basis
        if rough is not None:
            yield rough
        del rough
    dear = problem.kernel._columns(centers[:1]).cost > WORTH_KEEPING
    passes = Passes(problem, centers, keep=dear and not whiten and Passes.can_keep(problem, n))
    hessian = Hessian(problem, problem.rows, centers, cold, whiten, passes)
    if hessian.basis is None:
        yield _RidgeMethod("cholesky", passes, hessian, _TRUE_STEPS, tol)
        del hessian
        hessian = Hessian(problem, problem.rows, centers, cold, whiten=True)
    yield _RidgeMethod("features", passes, hessian, _TRUE_STEPS, tol)


def _rough_method(
    problem: Problem,
    centers: Points,
    basis: Basis,
    cold: Expansion,
    settings: Settings,
    start: Solution | None,
) -> _RidgeMethod | None:
    """The quickest with an estimate of the Hessian, unless the true one is about as quick."""
    costs = Costs.of(problem, centers, basis, tol := settings.tolerance(_TOLERANCE))
    sketcher = Sketcher(problem, centers, basis)
    plan = costs.sketched(sketcher, settings.max_iter or math.inf)
    worthwhile = _WORTHWHILE * costs.exact if problem.reg else 0
    if costs.single < min(plan.time, worthwhile):
        hessian = Hessian(problem, problem.rows, centers, cold._replace(single=True), whiten=False)
        return _RidgeMethod(
            "cg", Passes(problem, centers), hessian, costs.patience(Pass.COMPUTED), tol
        )
    if plan.time < worthwhile:
        passes = Passes(problem, centers, keep=plan.passes is Pass.KEPT)
        if (estimate := SketchedHessian(passes, sketcher, plan.height, start)).sound:
            steps = costs.patience(plan.passes)
            return _RidgeMethod("cg", passes, estimate, steps, tol, plan.passes is Pass.ROUGH)
    return None


def _refine(
    method: _RidgeMethod, settings: Settings, wrt: Collection[str]
) -> tuple[Solution, float]:
    """Steps from the true residual, restarted until it is small or stalls. Also the error in E."""
    passes, problem, centers = method.passes, method.passes.problem, method.passes.centers
    hessian, theta, monitor = method.hessian, method.hessian.start, settings.monitor
    share = method.tol * problem.spread / (problem.spread.sum() or 1)
    # A step longer than 1 shows by how much the Hessian's inverse can understate the error.
    checked, steps, understated, caveat = math.inf, 0, 1.0, None
    if hessian.truncated and problem.reg:
        caveat = _too_singular(problem, "directions that the data barely sees were left out")

    def current(theta: Array, value: float, sums: LossSums | None = None) -> Solution:
        solution = to_solution(problem, centers, theta, value, method.name, hessian)
        return solution.but(sums=sums, caveat=caveat)

    def apply(direction: Array) -> Array:
        return stacked_gradient(problem, passes.objective(direction, ["weights"], zero_y=True)) / 2

    @cache
    def amplification() -> Array:
        signs = np.sin(np.arange(1.0, len(theta) + 1) ** 2)[:, None] * np.ones(problem.k)
        signs[:-1] *= _ROUNDOFF * problem.reg * problem.kernel._diagonal(centers)[:, None]
        signs[-1] = 0
        return column_dots(signs, hessian.solve(signs))

    def noise(theta: Array) -> Array:
        """The error in E that a gradient seems to show, for the rounding in reg K w alone."""
        if not hessian.whitened:
            return np.zeros(problem.k)
        return amplification() * column_dots(theta[:-1], theta[:-1])

    def descend(origin: Array, residual: Array, first: float) -> Array:
        """From where E is `first`, until the error seems small."""
        nonlocal steps, understated, checked
        rough = passes.rough_product if method.rough and not steps else None
        checked = math.inf if rough else checked  # a stall in float32 says nothing of float64
        iterates = conjugate_gradients(apply, hessian.solve, origin, residual, rough)
        theta, _, initial, _ = next(iterates)
        for theta, left, energy, length in iterates:
            steps, understated = steps + 1, max(understated, float(length.max()))
            value = first - dot(theta - origin, residual + left)
            goal = share * max(value, 0) / (_MARGIN * understated)
            goal = np.maximum(np.maximum(goal, noise(theta)), 1e-18 * initial)
            if (energy <= goal).all() or steps >= method.steps:
                break
            if monitor.record(current(theta, value)) or settings.exhausted:
                break
        return theta

    if hessian.residual is not None:
        theta = descend(theta, hessian.residual, float(problem.spread.sum()))
    while True:
        sums = passes.objective(theta, wrt)
        solution, residual = current(theta, sums.value, sums), -stacked_gradient(problem, sums) / 2
        errors = understated * column_dots(residual, hessian.solve(residual))
        error, goal = float(errors.sum()), share * sums.value
        if not (settings.exhausted or monitor.stopped):
            monitor.record(solution)
        if monitor.stopped:
            return solution.but(stop_reason="callback"), error
        if (errors <= goal).all():
            return solution, error
        if steps >= method.steps or settings.exhausted:
            return solution.but(stop_reason="max_iter"), error
        if not error < checked / 4 or (errors <= goal + _NOISY * noise(theta)).all():
            return solution.but(stop_reason="rounding"), error
        checked = error
        theta = descend(theta, residual, sums.value)
