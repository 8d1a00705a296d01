"""The weights of fixed centres under the square loss: Nystrom kernel ridge regression.

A small problem goes to `SmallRidge`. Otherwise the normal equations are solved by conjugate
gradients, with one pass over the rows for each step, so the true residual is always checked. The
methods differ in the Hessian that preconditions them. Two are approximate: one from a sketch of the
rows, and one in float32. Two are true: one in the plain columns of K, and one in orthonormal
(whitened) features.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ..._data import Problem, Settings, Solution
from ..._linalg.cg import Iterate
from ..._linalg.dense import column_dots, dot
from ..._native.types import Array, Points
from ..._runtime.deferred import cached_property
from ...kernels._columns import MIN_COST_TO_STORE, LossSums
from ..refinement import Checked, refine
from .basis import Basis
from .hessian import Hessian, require_matrices, stacked_gradient, to_solution
from .normal_equations import Expansion, SmallRidge
from .passes import Passes
from .sketch import Costs, Pass, SketchedHessian, Sketcher

#: By default the error in E must fall to this share of E.
_TOLERANCE = 1e-14
#: If rounding keeps the error above this share of E, the solution gets a caveat.
_ACCEPTABLE_ERROR = 1e-6
#: An error below this share of y's spread never gets one.
_NEGLIGIBLE_ERROR = 1e-10
#: The rounding in a sum of units is this share of the root of the sum of their squares.
_ROUNDOFF = 1e-15
#: An error within this many times what that rounding explains is taken for rounding.
_ROUNDING_MARGIN = 10
#: The steps aim this many times below the tolerance, because they see only an estimate of the
#: error.
_TOLERANCE_MARGIN = 2

#: An approximate Hessian first needs the centres' `Basis`, with its least eigenvalue. With fewer
#: rows than this for each centre, it cannot repay that work.
_MIN_ROWS_PER_CENTER = 3
#: With fewer centres than this, it cannot repay that work at every step of a descent.
_MIN_CENTERS_IN_DESCENT = 800
#: An approximate Hessian is used if it is predicted to take at most this share of the true
#: Hessian's time.
_MAX_TIME_SHARE = 0.8
#: A gradient in the centres is as accurate as E suggests if the least eigenvalue of their Gram
#: matrix is above this.
_WELL_CONDITIONED = 1e-3
#: With the true Hessian as the preconditioner, one or two steps are usually enough.
_MAX_TRUE_HESSIAN_STEPS = 10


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
        solution, _, error, *_ = _refined(method, settings, {"weights", *wrt})
        accurate = error <= max(
            _ACCEPTABLE_ERROR * solution.objective, _NEGLIGIBLE_ERROR * problem.spread.sum()
        )
        if solution.stop_reason in ("tolerance", "callback") or settings.exhausted:
            break
        if accurate and solution.stop_reason == "rounding":
            break
        del method  # frees its factor before the next one is made
    else:
        solution = solution.but(stop_reason="rounding")
        if not accurate:
            return solution.but(caveat=_too_singular(problem, f"E may be {error:.1e} too high"))
    return solution


class _RidgeMethod(NamedTuple):
    """A preconditioner, with the passes, the limit on steps and the tolerance that go with it."""

    name: str
    passes: Passes
    hessian: Hessian
    steps: int
    tol: float
    in_float32: bool = False  # whether the first steps take their passes in float32


def _too_singular(problem: Problem, outcome: str) -> str:
    return (
        f"the centres' normal equations are singular to working precision at "
        f"reg={problem.reg:g}, so {outcome}; a larger reg avoids this"
    )


def _methods(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None, moving: bool
) -> Iterator[_RidgeMethod]:
    """The methods to try, from the cheapest to the most reliable. Each is built in its turn.

    `moving` says that the caller wants gradients beyond those in the weights.
    """
    tol = settings.tolerance(_TOLERANCE)
    m, n = problem.rows.shape[0], centers.shape[0]
    whiten = start is not None and start.whitened
    cold = Expansion.about(problem.constant(centers))
    if m >= _MIN_ROWS_PER_CENTER * n and (start is None or n >= _MIN_CENTERS_IN_DESCENT):
        require_matrices(n)
        basis = Basis.of(problem.kernel, centers, jittered=True)
        whiten = basis.ill_conditioned
        # Gradients in the centres or the kernel need accurate weights, and a small error in E does
        # not ensure that if the centres are close together.
        finer = (
            max(tol * min(basis.least / _WELL_CONDITIONED, 1), min(tol, _TOLERANCE))
            if moving
            else tol
        )
        approximate = _approximate_method(
            problem, centers, basis, cold, settings.but(tol=finer), start
        )
        del basis
        if approximate is not None:
            yield approximate
        del approximate
    costly = problem.kernel._columns(centers[:1]).cost > MIN_COST_TO_STORE
    passes = Passes(problem, centers, keep=costly and not whiten and Passes.can_keep(problem, n))
    hessian = Hessian(problem, problem.rows, centers, cold, whiten, passes)
    if hessian.basis is None:
        yield _RidgeMethod("cholesky", passes, hessian, _MAX_TRUE_HESSIAN_STEPS, tol)
        del hessian
        hessian = Hessian(problem, problem.rows, centers, cold, whiten=True)
    yield _RidgeMethod("features", passes, hessian, _MAX_TRUE_HESSIAN_STEPS, tol)


def _approximate_method(
    problem: Problem,
    centers: Points,
    basis: Basis,
    cold: Expansion,
    settings: Settings,
    start: Solution | None,
) -> _RidgeMethod | None:
    """The quickest method with an approximate Hessian. None if the true one is about as quick."""
    tol = settings.tolerance(_TOLERANCE)
    costs = Costs.of(problem, centers, basis, tol)
    sketcher = Sketcher(problem, centers, basis)
    plan = costs.sketched(sketcher, settings.max_iter or math.inf)
    worthwhile = _MAX_TIME_SHARE * costs.exact if problem.reg else 0
    if costs.single < min(plan.time, worthwhile):
        hessian = Hessian(problem, problem.rows, centers, cold._replace(single=True), whiten=False)
        return _RidgeMethod(
            "cg", Passes(problem, centers), hessian, costs.patience(Pass.COMPUTED), tol
        )
    if plan.time < worthwhile:
        passes = Passes(problem, centers, keep=plan.passes is Pass.KEPT)
        if (estimate := SketchedHessian(passes, sketcher, plan.sketch_rows, start)).sound:
            steps = costs.patience(plan.passes)
            return _RidgeMethod("cg", passes, estimate, steps, tol, plan.passes is Pass.FLOAT32)
    return None


class _NormalSystem:
    """The normal equations in theta, as the `RidgeSystem` that `refine` takes.

    Errors are measured as the amount by which E exceeds its minimum.
    """

    def __init__(self, method: _RidgeMethod, wrt: Collection[str]) -> None:
        self._method, self._wrt, self._passes = method, wrt, method.passes
        self._problem = problem = method.passes.problem
        self.precondition = method.hessian.solve
        self._share = method.tol * problem.spread / (problem.spread.sum() or 1)
        #: The value of E where the present run of conjugate gradients started.
        self._start_value = float(problem.spread.sum())
        #: A step longer than 1 shows by how much the Hessian's inverse can understate the error.
        self._understated = 1.0
        self._caveat = None
        if method.hessian.truncated and problem.reg:
            outcome = "directions that the data barely sees were left out"
            self._caveat = _too_singular(problem, outcome)

    def apply(self, x: Array) -> Array:
        sums = self._passes.objective(x, ["weights"], zero_y=True)
        return stacked_gradient(self._problem, sums) / 2

    def estimate(self, start: Iterate, now: Iterate) -> tuple[Solution, bool]:
        self._understated = max(self._understated, float(now.length.max()))
        value = self._start_value - dot(now.x - start.x, start.residual + now.residual)
        goal = self._share * max(value, 0) / (_TOLERANCE_MARGIN * self._understated)
        goal = np.maximum(np.maximum(goal, self._rounding(now.x)), 1e-18 * start.energy)
        return self._solution(now.x, value, None), bool((now.energy <= goal).all())

    def check(self, x: Array, residual: Array | None) -> Checked:
        sums = self._passes.objective(x, self._wrt)  # the gradients are needed in any case
        self._start_value, residual = sums.value, -stacked_gradient(self._problem, sums) / 2
        errors = self._understated * column_dots(residual, self.precondition(residual))
        converged = bool((errors <= (goal := self._share * sums.value)).all())
        is_rounding = not converged and bool(
            (errors <= goal + _ROUNDING_MARGIN * self._rounding(x)).all()
        )
        solution = self._solution(x, sums.value, sums)
        return Checked(solution, residual, float(errors.sum()), converged, is_rounding)

    def _solution(self, theta: Array, value: float, sums: LossSums | None) -> Solution:
        name, passes, hessian, *_ = self._method
        solution = to_solution(self._problem, passes.centers, theta, value, name, hessian)
        return solution.but(sums=sums, caveat=self._caveat)

    def _rounding(self, theta: Array) -> Array:
        """The apparent error in E that rounding in reg K w alone puts into a gradient."""
        if not self._method.hessian.whitened:
            return np.zeros(self._problem.k)
        return self._amplification * column_dots(theta[:-1], theta[:-1])

    @cached_property
    def _amplification(self) -> Array:
        """That apparent error for weights of unit length, measured with a vector like noise."""
        problem, diagonal = self._problem, self._problem.kernel._diagonal(self._passes.centers)
        signs = np.sin(np.arange(1.0, len(diagonal) + 2) ** 2)[:, None] * np.ones(problem.k)
        signs[:-1] *= _ROUNDOFF * problem.reg * diagonal[:, None]
        signs[-1] = 0
        return column_dots(signs, self.precondition(signs))


def _refined(method: _RidgeMethod, settings: Settings, wrt: Collection[str]) -> Checked:
    hessian = method.hessian
    in_float32 = method.passes.float32_product if method.in_float32 else None
    system = _NormalSystem(method, wrt)
    return refine(system, hessian.start, hessian.residual, settings, method.steps, in_float32)
