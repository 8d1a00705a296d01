"""The weights of fixed centres under a smooth loss.

Newton's method, except that each Hessian serves as the preconditioner of a few L-BFGS steps,
as many as it cost to make. That also supplies what it lacks: the coupling of softmax's outputs.
"""

from itertools import islice

from .._linalg.dense import dot
from .._linalg.lbfgs import Point, lbfgs
from .._problem import Problem, Settings, Solution
from .._problem.sums import kernel_height, objective
from .._types import Array, Points
from ..losses import Smoothed
from .hessian import Hessian
from .products import Anchor
from .theta import stacked, stacked_gradient, to_solution

_TOLERANCE, _MAX_STEPS = 1e-15, 5000
#: A Hessian can judge convergence until E has changed by this part.
_TRUSTED = 0.01


def solve_smooth(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    n, tol = centers.shape[0], settings.tolerance(_TOLERANCE)
    solution = start or problem.constant(centers)
    negligible = 20 * problem.reg / kernel_height(problem.kernel, centers)
    entry = problem.kernel._columns(centers[:1]).cost
    steps = 1 + n // int(4 * entry) + 30 * problem.loss._coupled

    def evaluate(theta: Array, _: object = None) -> Point[None]:
        sums = objective(problem, centers, theta[:-1], theta[-1], ["weights"])
        return Point(theta, sums.value, stacked_gradient(problem, sums), None)

    def precondition(gradient: Array, _: object = None) -> Array:
        return _balanced(problem, hessian.solve(_balanced(problem, gradient))) / 2

    def excess(point: Point[None]) -> float:
        return dot(point.gradient, precondition(point.gradient)) / 2

    def current(point: Point[None]) -> Solution:
        name = "newton" if hessian.basis is None else "newton-features"
        return to_solution(problem, centers, point.x, point.value, name, hessian.rank)

    def size(point: Point[None]) -> float:
        """What changes in E are measured against. A barrier can take E itself through zero."""
        return abs(point.value) + (problem.loss.width if isinstance(problem.loss, Smoothed) else 0)

    point, stalls, least = None, 0, float("inf")
    while True:
        anchor = Anchor(problem.loss, solution.function(), 0.0, False, negligible)
        whiten = solution.solver == "newton-features"
        hessian = Hessian(problem, problem.rows, centers, anchor, whiten)
        if point is None:
            kept = solution.centers is centers and solution.kernel == problem.kernel
            point = evaluate(_balanced(problem, stacked(solution) if kept else hessian.start))
        solution, before, left = current(point), point.value, excess(point)
        if left <= tol * size(point):
            return solution
        descent = lbfgs(evaluate, precondition, point, noise=1e-11 * size(point))
        for point in islice(descent, steps):
            solution = current(point)
            if settings.monitor.record(solution):
                return solution.but(stop_reason="callback")
            if excess(point) <= tol * size(point):
                if before - point.value <= _TRUSTED * size(point):
                    return solution
                break
            if len(settings.monitor.history) >= settings.cap(_MAX_STEPS):
                return solution.but(stop_reason="max_iter")
        stalls = 0 if left < least / 2 or before - point.value > 1e-11 * size(point) else stalls + 1
        least = min(least, left)
        if stalls == 2:
            return solution.but(stop_reason="rounding")


def _balanced(problem: Problem, theta: Array) -> Array:
    """Softmax ignores what its outputs have in common, so the minimiser has none of that."""
    return theta - theta.mean(axis=1, keepdims=True) if problem.loss._coupled else theta
