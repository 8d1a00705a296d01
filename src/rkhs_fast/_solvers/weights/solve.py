"""The best weights of fixed centres, for any loss."""

import math
from collections.abc import Collection

from ..._data import Problem, Settings, Solution
from ..._data.objective import objective
from ..._data.outliers import ordinary_share, typical_residual
from ..._native.types import Points
from ..norm_bound import solve_bounded
from .interior_point import NARROWING, extrapolated, solve_kinked
from .newton import solve_smooth
from .path import Spectrum
from .ridge import solve_ridge

#: Beyond this many centres, a search among penalties costs less than a spectrum.
_MAX_SPECTRUM = 4000
#: How closely `max_norm` is met by default, under a smooth loss and one with kinks; and at best.
_PRECISION, _KINKED_PRECISION, _FINEST = 1e-9, 1e-6, 1e-12
#: A solve with kinks gets this share of that precision for its gap, and no solve less than float64
#: can show of E.
_GAP_SHARE, _ROUNDING = 0.1, 1e-14
#: The Python around a solve, in multiply-adds, and the passes for a loss that is not the square.
_OVERHEAD, _PASSES = 2e6, 10

#: With delta below this share of a typical residual, too few rows give Newton's method curvature.
_NARROW = 0.01
#: A wider level only starts the next, so it is solved to this tolerance times its relative width.
_ROUGH = 1e-6


def solve_weights(
    problem: Problem,
    centers: Points,
    settings: Settings,
    start: Solution | None = None,
    wrt: Collection[str] = (),
) -> Solution:
    """With `wrt`, the solution's `sums` hold those gradients of E's least value."""
    if problem.max_norm is not None:
        solution = _solve_bounded(problem, centers, settings, start)
    elif problem.loss._quadratic:
        return solve_ridge(problem, centers, settings, start, wrt)
    elif problem.loss._kinked:
        solution = solve_kinked(problem, centers, settings, start)
    elif problem.loss._robust and problem.loss._unsmoothed is problem.loss:
        solution = solve_huber(problem, centers, settings, start)
    else:
        solution = solve_smooth(problem, centers, settings, start)
    if not wrt:
        return solution
    # The weights are optimal for the Lagrangian, so only its partial derivatives count.
    lagrangian = problem.but(reg=solution.effective_reg or problem.reg)
    sums = objective(lagrangian, centers, solution.weights, solution.intercept, wrt)
    return solution.but(sums=sums)


def solve_work(problem: Problem, points: Points, n: int, rows: int | None = None) -> float:
    """About the multiply-adds of one solve for n centres like these points, with its gradients."""
    m, k = rows or problem.rows.shape[0], problem.k
    entry = problem.kernel._columns(points[:1]).cost
    squares, one_pass = m * n * (n / 2 + entry) + n**3, 2 * m * n * (entry + k)
    if problem.loss._quadratic:
        return squares + one_pass + _OVERHEAD
    return k * squares + _PASSES * (one_pass + _OVERHEAD / 2)


def _solve_bounded(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> Solution:
    assert problem.max_norm is not None
    guess = None if start is None else start.effective_reg
    if problem.loss._quadratic and centers.shape[0] <= _MAX_SPECTRUM:
        guess = Spectrum(problem, centers).reg_for_norm(problem.reg, problem.max_norm)

    kinked = problem.loss._kinked
    precision = max(settings.tolerance(_KINKED_PRECISION if kinked else _PRECISION), _FINEST)
    # An error of t in E leaves the norm uncertain by up to sqrt(t).
    inner = precision * _GAP_SHARE if kinked else max(precision**2, _ROUNDING)

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_weights(trial, centers, settings.inner(trial, inner), previous or start)

    return solve_bounded(problem, penalised, settings, precision, guess)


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
