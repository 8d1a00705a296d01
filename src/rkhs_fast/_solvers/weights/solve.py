"""The entry point for the best weights of fixed centres, which chooses a solver to suit the loss.

The square loss goes to `ridge`, other smooth losses to `newton`, and losses with kinks to
`interior_point`.
"""

import math
from collections.abc import Collection

from ..._data import Problem, Settings, Solution
from ..._data.objective import objective, with_objective
from ..._data.outliers import ordinary_share, typical_residual
from ..._data.polynomials import detrended
from ..._data.problem import added
from ..._native.types import Points
from ..norm_bound import solve_bounded
from .interior_point import NARROWING, extrapolated, solve_kinked
from .newton import solve_smooth
from .path import Spectrum
from .ridge import solve_ridge

#: Beyond this many centres, searching for the penalty that meets `max_norm` costs less than an
#: eigendecomposition.
_MAX_SPECTRUM_CENTERS = 4000
#: A smooth loss meets `max_norm` to this precision by default.
_SMOOTH_PRECISION = 1e-9
#: A loss with kinks meets it to this precision by default.
_KINKED_PRECISION = 1e-6
#: No loss is asked to meet it more precisely than this.
_FINEST_PRECISION = 1e-12
#: With kinks, each solve in that search has this share of the precision as its tolerance.
_KINKED_GAP_SHARE = 0.1
#: Float64 cannot show a smaller share of E than this, so no solve has a smaller tolerance.
_MIN_TOLERANCE = 1e-14

#: Python's own time in a solve is worth this many multiply-adds.
_SOLVE_OVERHEAD = 2e6
#: A loss other than the square takes about this many passes over the rows.
_USUAL_PASSES = 10

#: With Huber's delta below this share of a typical residual, too few rows give Newton's method any
#: curvature.
_NARROW_DELTA = 0.01
#: A stage with a wider delta only starts the next stage, so it is solved to this tolerance times
#: its relative width.
_STAGE_TOLERANCE = 1e-6


def solve_weights(
    problem: Problem,
    centers: Points,
    settings: Settings,
    start: Solution | None = None,
    wrt: Collection[str] = (),
) -> Solution:
    """The weights and intercept that minimise E for these centres.

    The solution's `sums` hold the gradients of that minimum which are named in `wrt`, as variable
    projection needs them.
    """
    if not problem.trend.is_plain and problem.loss._quadratic:
        return _solve_with_trend(problem, centers, settings)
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


def _solve_with_trend(problem: Problem, centers: Points, settings: Settings) -> Solution:
    """Take the polynomial from a `Spectrum`. The other solvers then refine the weights."""
    level, reg = detrended(problem.but(polynomial=None)), problem.reg
    spectrum = Spectrum(level, centers)
    penalty = reg if problem.max_norm is None else spectrum.reg_for_norm(reg, problem.max_norm)
    found = spectrum.solution(penalty).but(reg=reg, effective_reg=penalty)
    rest, polynomial = level.less(found.polynomial), added(level.polynomial, found.polynomial)
    if problem.trend.needed:  # which they cannot do while the weights stay orthogonal to a trend
        return with_objective(rest, found).but(polynomial=polynomial)
    plain = rest.but(trend=rest.trend.constant)
    found = solve_weights(
        plain, centers, settings.inner(plain, settings.tol), found.but(polynomial=None)
    )
    return found.but(polynomial=polynomial)


def solve_work(problem: Problem, points: Points, n: int, rows: int | None = None) -> float:
    """About the multiply-adds of one solve for n centres like these points, with its gradients."""
    m, k = rows or problem.rows.shape[0], problem.k
    entry = problem.kernel._columns(points[:1]).cost
    squares, one_pass = m * n * (n / 2 + entry) + n**3, 2 * m * n * (entry + k)
    if problem.loss._quadratic:
        return squares + one_pass + _SOLVE_OVERHEAD
    return k * squares + _USUAL_PASSES * (one_pass + _SOLVE_OVERHEAD / 2)


def _solve_bounded(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> Solution:
    assert problem.max_norm is not None
    guess = None if start is None else start.effective_reg
    if problem.loss._quadratic and centers.shape[0] <= _MAX_SPECTRUM_CENTERS:
        guess = Spectrum(problem, centers).reg_for_norm(problem.reg, problem.max_norm)

    kinked = problem.loss._kinked
    precision = max(
        settings.tolerance(_KINKED_PRECISION if kinked else _SMOOTH_PRECISION), _FINEST_PRECISION
    )
    # An error of t in E leaves the norm uncertain by up to sqrt(t).
    inner_tol = precision * _KINKED_GAP_SHARE if kinked else max(precision**2, _MIN_TOLERANCE)

    def penalised(trial: Problem, previous: Solution | None) -> Solution:
        return solve_weights(trial, centers, settings.inner(trial, inner_tol), previous or start)

    return solve_bounded(problem, penalised, settings, precision, guess)


def solve_huber(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> Solution:
    """Solve for Huber's loss. A small delta is reached by continuation from wider ones.

    Each stage scales reg with delta, so that E / delta hardly changes on the way.
    """
    delta, last = problem.loss._smoothing_width, None
    share = delta / typical_residual(problem, settings, start or problem.constant(centers))
    for stage in range(math.ceil(math.log(share / _NARROW_DELTA, NARROWING)), 0, -1):
        factor = NARROWING**-stage
        wide = problem.but(loss=problem.loss._smoothed(factor * delta), reg=factor * problem.reg)
        solution = solve_smooth(
            wide, centers, settings.inner(wide, _STAGE_TOLERANCE * factor * share), start
        )
        start, last = extrapolated(solution, last), solution
    solution = solve_smooth(problem, centers, settings, start)
    if not settings.tol or solution.stop_reason != "tolerance":
        return solution
    if (share := ordinary_share(problem, settings, solution)) < 1:
        return solve_smooth(problem, centers, settings.but(tol=share * settings.tol), solution)
    return solution
