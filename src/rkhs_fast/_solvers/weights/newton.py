"""The weights of fixed centres under a smooth loss, by Newton's method combined with L-BFGS.

Each Hessian preconditions a few steps of L-BFGS (Liu and Nocedal, 1989), as many as cost about what
the Hessian did. Those steps also make up for what the Hessian leaves out, which is the coupling of
softmax's outputs.
"""

from itertools import islice

from ..._data import Problem, Settings, Solution
from ..._data.objective import data_term, objective
from ..._linalg.dense import dot
from ..._native.lbfgs import Point, lbfgs
from ..._native.types import Array, Points
from ...kernels._columns import LossSums
from .hessian import Hessian, stacked, stacked_gradient, to_solution
from .normal_equations import Expansion, Thinning

#: By default the estimated error in E must fall to this share of E.
_TOLERANCE = 1e-15
_MAX_STEPS = 5000
#: A Hessian can judge convergence until E has changed by this share since it was formed.
_MAX_TRUSTED_CHANGE = 0.01
#: Changes in E below this share of it may be rounding.
_ROUNDING = 1e-11


def solve_smooth(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    tol, solution = settings.tolerance(_TOLERANCE), start or problem.constant(centers)
    entry = problem.kernel._columns(centers[:1]).cost
    steps_per_hessian = 1 + centers.shape[0] // int(4 * entry) + 30 * problem.loss._coupled
    # A barrier can take E through zero, so E alone cannot be the measure of its changes.
    width = 0.0 if problem.loss._unsmoothed is problem.loss else problem.loss._smoothing_width

    def evaluate(theta: Array, _: object = None) -> Point[LossSums]:
        sums = objective(problem, centers, theta[:-1], theta[-1], ["weights"])
        return Point(theta, sums.value, stacked_gradient(problem, sums), sums)

    def precondition(gradient: Array, _: object = None) -> Array:
        return _balanced(problem, hessian.solve(_balanced(problem, gradient))) / 2

    def excess(point: Point[LossSums]) -> float:
        """An estimate of how far E is above its minimum: half the squared Newton decrement."""
        return dot(point.gradient, precondition(point.gradient)) / 2

    def size(point: Point[LossSums]) -> float:
        return abs(point.value) + width

    def current(point: Point[LossSums]) -> Solution:
        name = "newton" if hessian.basis is None else "newton-features"
        found = to_solution(problem, centers, point.x, point.value, name, hessian)
        return found.but(sums=point.detail)

    point, stalls, min_excess = None, 0, float("inf")
    while True:
        hessian = _hessian(problem, centers, solution, thinned=steps_per_hessian > 2)
        if point is None:
            kept = solution.centers is centers and solution.kernel == problem.kernel
            point = evaluate(_balanced(problem, stacked(solution) if kept else hessian.start))
            # From a start far up a steep loss, Newton's method would lower f by only 1 in each
            # step. So such a start is dropped.
            if problem.loss._steep and start and not point.value <= data_term(problem, None):
                return solve_smooth(problem, centers, settings)
        solution = current(point)
        before, initial_excess = point.value, excess(point)
        if initial_excess <= tol * size(point):
            return solution
        descent = lbfgs(evaluate, precondition, point, noise=_ROUNDING * size(point))
        for point in islice(descent, steps_per_hessian):
            solution = current(point)
            if settings.monitor.record(solution):
                return solution.but(stop_reason="callback")
            near = excess(point) <= tol * size(point)
            if near and before - point.value <= _MAX_TRUSTED_CHANGE * size(point):
                return solution
            if len(settings.monitor.history) >= settings.cap(_MAX_STEPS):
                return solution.but(stop_reason="max_iter")
            if near:
                break
        improved = initial_excess < min_excess / 2 or before - point.value > _ROUNDING * size(point)
        stalls = 0 if improved else stalls + 1
        min_excess = min(min_excess, initial_excess)
        if stalls == 2:
            return solution.but(stop_reason="rounding")


def _hessian(problem: Problem, centers: Points, at: Solution, *, thinned: bool) -> Hessian:
    """A `thinned` Hessian samples the rows. It is cheaper, but needs a few more steps."""
    alike = problem.loss._coupled and not at.weights.any()  # all classes have one curvature
    thin = Thinning.of(problem, centers) if thinned else None
    expansion = Expansion(problem.loss, at.function(), pull=0.0, shared=alike, thin=thin)
    return Hessian(problem, problem.rows, centers, expansion, whiten=at.whitened)


def _balanced(problem: Problem, theta: Array) -> Array:
    """Take the mean over the outputs off theta, if the outputs are coupled.

    Softmax ignores what its outputs have in common, so the minimiser has no such part.
    """
    return theta - theta.mean(axis=1, keepdims=True) if problem.loss._coupled else theta
