"""The weights of fixed centres under Huber's loss, however narrow its parabola."""

import math

from .._native.types import Points
from .._problem import Problem, Settings, Solution
from .._problem.robust import ordinary_share, typical_residual
from .kinks import NARROWING, extrapolated
from .newton import solve_smooth

#: With delta below this share of a typical residual, too few rows give Newton's method curvature.
_NARROW = 0.01
#: A wider level only starts the next, so it is solved to this tolerance times its relative width.
_ROUGH = 1e-6


def solve_huber(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> Solution:
    """A small delta is approached from wider ones. E / delta hardly changes on the way."""
    delta, last = problem.loss._bend, None
    share = delta / typical_residual(problem, settings, start or problem.constant(centers))
    for level in range(math.ceil(math.log(share / _NARROW, NARROWING)), 0, -1):
        factor = NARROWING**-level
        wide = problem.but(loss=problem.loss._smoothed(factor * delta), reg=factor * problem.reg)
        solution = solve_smooth(wide, centers, settings.inner(wide, _ROUGH * factor * share), start)
        start, last = extrapolated(solution, last), solution
    solution = solve_smooth(problem, centers, settings, start)
    if not settings.tol or solution.stop_reason != "tolerance":
        return solution
    if (share := ordinary_share(problem, settings, solution)) < 1:
        return solve_smooth(problem, centers, settings.but(tol=share * settings.tol), solution)
    return solution
