"""The check that every fit's result goes through, which alone decides whether it has converged.

From a solver it takes only the function, and any multipliers. It works out E, the norm, and a
duality gap or a residual again from those, so a mistake in a solver's own records cannot pass.
"""

import math
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows, Settings, Solution
from .._data.loss_floor import tangents
from .._data.objective import best_constant, mean_curvature, objective, with_objective
from .._data.outliers import ordinary_share
from .._data.problem import Multipliers
from .._data.trend import TrendFit
from .._linalg.dense import column_dots, dot, magnitudes
from .._native.types import Array
from .._runtime.arrays import clean
from .._runtime.sampling import evenly_spaced
from .._solvers.duality import Repair, best_gain, span_bound, span_sums
from .._solvers.weights.basis import Basis
from .._solvers.weights.hessian import stacked_gradient

#: An error of this share of E still counts as converged, for when rounding stops a fit short of
#: `tol`.
_ACCEPTABLE_ERROR = 1e-4
#: So does this relative residual, in an exact square-loss fit.
_ACCEPTABLE_RESIDUAL = 1e-6
#: Zero has no relative error, so E counts as at least this share of the best constant's E.
_MIN_OBJECTIVE_SHARE = 1e-5
#: The check measures the error differently from a solver, so it may miss `tol` by this factor.
_TOLERANCE_MARGIN = 3
#: A norm may exceed `max_norm` by this share.
_NORM_SLACK = 1e-6
_ROUNDOFF = 1e-16
#: A solver's K c is compared with a new product on one row in this many.
_AUDIT_STEP = 64
_MIN_AUDITED_ROWS = 16
#: The two products must agree to this share of y's spread.
_AGREEMENT = 1e-8


def checked_solution(
    problem: Problem,
    settings: Settings,
    solution: Solution,
    rival: Solution | None = None,
    *,
    moved: bool = False,
) -> Solution:
    """The solution with its verdict, or with a better function if it failed and one is at hand.

    `rival` is the fit's initial function, if the fit promises not to end with a higher E. `moved`
    says that more than the weights was optimised, so that no convex evidence covers the whole fit.
    """
    if solution.stop_reason == "callback":
        return solution
    problem = problem.at(solution).less(solution.polynomial)
    found = _evidence(problem, solution)
    constant = best_constant(problem, solution)
    if constant.objective == 0 and problem.loss._has_dual:  # no function has a lower E
        return _replaced(solution, constant).but(
            converged=True, stop_reason="tolerance", gap=solution.gap and 0.0, multipliers=None
        )
    solution = solution.but(objective=found.value)
    failure: str | None
    if problem.max_norm is not None and found.norm > problem.max_norm * (1 + _NORM_SLACK):
        shrunk = solution.but(weights=solution.weights * (problem.max_norm / found.norm))
        solution = with_objective(problem, shrunk)
        failure = f"its norm was {found.norm:.6g}, above max_norm, so it was shrunk"
    else:
        failure = _failure(problem, settings, solution, found, constant)
    # A small gap or residual already shows that no function on the same centres is much better.
    rivals = [constant]
    if rival is not None and (failure or moved) and problem.allows(rival):
        rivals.append(with_objective(problem, rival))
    best = min(rivals, key=lambda each: each.objective)
    margin = 0.0 if failure else _tolerance(settings) * abs(best.objective)
    if best.objective + margin < solution.objective - _offset_rounding(problem):
        name = "the best constant" if best is constant else "the start"
        ended = solution.objective + problem.floor
        failure = f"it ended with E at {ended:.6g}, so {name} is returned"
        solution = _replaced(solution, best)
    if solution.stop_reason in ("max_iter", "max_units", "time"):
        return solution
    if failure or solution.caveat:
        caveat = solution.caveat or (
            f"the fit could not prove that it reached the minimum at reg={problem.reg:g}: "
            f"{failure}. A nearly singular kernel matrix, whose weights cancel, is the usual "
            "cause; a larger reg or scaled features avoid that."
        )
        return solution.but(stop_reason="unproved", caveat=caveat)
    return solution.but(converged=True, caveat=_cancellation(problem, solution))


class _Evidence(NamedTuple):
    """What the check measures of a solution: its E, its norm and its error."""

    value: float
    norm: float
    #: How far E may be above its minimum: a duality gap, or else what the gradient shows.
    error: float
    #: The relative residual of an exact square-loss fit.
    residual: float = 0.0


def _tolerance(settings: Settings) -> float:
    return max(_TOLERANCE_MARGIN * settings.tolerance(0.0), _ACCEPTABLE_ERROR)


def _failure(
    problem: Problem, settings: Settings, solution: Solution, found: _Evidence, constant: Solution
) -> str | None:
    """Why the evidence does not show convergence, or None if it does."""
    if not found.residual <= max(_TOLERANCE_MARGIN * settings.tolerance(0.0), _ACCEPTABLE_RESIDUAL):
        return f"its relative residual is {found.residual:.3g}"
    tol, size = _tolerance(settings), abs(found.value)
    error = min(found.error, found.value) if problem.loss._has_dual else found.error
    error += problem.reg * _ROUNDOFF * _squared_terms(solution).sum()
    absolute_tol = tol * _MIN_OBJECTIVE_SHARE * abs(constant.objective) + _offset_rounding(problem)
    if error <= absolute_tol + tol * size * (
        ordinary_share(problem, settings, solution) if error > 1e-4 * tol * size else 1
    ):
        return None
    return f"E is {found.value + problem.floor:.6g}, and may be {error:.3g} too high"


def _offset_rounding(problem: Problem) -> float:
    """What rounding in the last digit of y's offset can add to E."""
    digit = 8 * _ROUNDOFF * abs(problem.offset)[None]
    if not digit.any():
        return problem.loss._rounding
    slopes = problem.loss._pointwise().evaluate(problem.scale + digit, 0 * digit)[1]
    return dot(abs(slopes), digit)


def _replaced(solution: Solution, better: Solution) -> Solution:
    """The solution's record of the fit, with the function of `better`."""
    return solution.but(
        centers=better.centers,
        weights=better.weights,
        intercept=better.intercept,
        objective=better.objective,
        center_indices=better.center_indices,
        rank=better.rank,
        effective_reg=None,
        residual=None,
        gap=solution.gap and min(solution.gap, better.objective),
        caveat=None if better.objective == 0 else solution.caveat,
    )


def _squared_terms(solution: Solution) -> Array:
    """sum_j w_j^2 K(c_j, c_j) for each output. Rounding in a sum of units grows with its root."""
    with np.errstate(over="ignore"):
        terms = solution.weights * np.sqrt(solution.kernel._diagonal(solution.centers))[:, None]
        return column_dots(terms, terms)


def _cancellation(problem: Problem, solution: Solution) -> str | None:
    """A caveat if the weights cancel so much that rounding spoils the predictions.

    No residual or gap shows that rounding, because they are computed from the same rounded K.
    """
    mean_diagonal = solution.kernel._diagonal(solution.centers).sum() / max(
        len(solution.weights), 1
    )
    scales = np.sqrt(problem.spread) if solution.residual is not None else problem.scale
    terms = np.sqrt(_squared_terms(solution)) / np.where(scales > 0, scales, np.inf)
    error = _ROUNDOFF * math.sqrt(mean_diagonal) * float(terms.max())
    if error <= (_ACCEPTABLE_ERROR if solution.residual is None else _ACCEPTABLE_RESIDUAL):
        return None
    return (
        f"the kernel matrix is nearly singular at reg={problem.reg:g}, so the weights cancel and "
        f"rounding leaves a relative error of about {error:.0e} in the predictions; a larger reg "
        "or scaled features avoid this."
    )


def _evidence(problem: Problem, solution: Solution) -> _Evidence:
    """The strongest evidence that the solution offers: a gap, a residual, or else a gradient."""
    if isinstance(solution.multipliers, np.ndarray):
        return _gap_over_rows(problem, solution, solution.multipliers)
    if solution.multipliers is not None:
        return _gap_over_centers(problem, solution, solution.multipliers)
    if solution.residual is not None:
        return _residual(problem, solution)
    return _gradient(problem, solution)


def _on_rows(problem: Problem, solution: Solution) -> tuple[Rows, Array, Array, _Evidence]:
    """The rows of an exact fit, the weights c on them, K c, and evidence with E and the norm.

    A product with K can take a sixth of a fit's time. So the solver's K c is accepted if it agrees
    with a new product on some rows from all over X. Whatever spoils such a sum spoils it
    everywhere.
    """
    rows = problem.rows.in_memory("fit_exact")[:]
    c, Kc = np.zeros(rows.y.shape), solution.fitted
    c[solution.center_indices] = solution.weights
    columns, W = problem.kernel._columns(solution.centers), clean(solution.weights)
    if Kc is not None and len(Kc) == len(c):
        audited = evenly_spaced(len(c), max(len(c) // _AUDIT_STEP, _MIN_AUDITED_ROWS))
        differences = abs(columns.product(rows.X[audited], W) - Kc[audited])
        Kc = Kc if (differences <= _AGREEMENT * np.sqrt(problem.spread)).all() else None
    if Kc is None or len(Kc) != len(c):
        Kc = columns.product(rows.X, W)
    values = problem.loss._pointwise().evaluate(Kc + solution.intercept, rows.y)[0]
    square = max(dot(c, Kc), 0.0)
    return rows, c, Kc, _Evidence(dot(rows.p, values) + problem.reg * square, math.sqrt(square), 0)


def _gap_over_rows(problem: Problem, solution: Solution, alpha: Array) -> _Evidence:
    """Evidence from the duality gap over the whole RKHS."""
    rows, c, Kc, found = _on_rows(problem, solution)
    if problem.loss._has_dual:
        repair = Repair.of(problem, alpha)
        psi = repair.psi(rows, alpha := repair(rows, alpha))
    else:
        alpha, each = tangents(problem, rows, Kc, solution.intercept)
        psi = dot(rows.p, each)
    beta = rows.p[:, None] * alpha
    # At the optimum beta is 2 reg c, whose norm is known. The norm of the difference is bounded
    # term by term, which saves a product with K if that bound is small.
    rest = np.einsum(
        "i,ij", np.sqrt(problem.kernel._diagonal(rows.X)), abs(beta - 2 * solution.penalty * c)
    )
    s = 2 * solution.penalty * found.norm
    if (norm_error := math.sqrt(dot(rest, rest))) > _AGREEMENT * s:
        used = np.flatnonzero(beta.any(axis=1))
        image = problem.kernel._columns(rows.X[used]).symmetric_product(beta[used])
        s, norm_error = math.sqrt(max(dot(beta[used], image), 0.0)), 0.0
    return found._replace(error=found.value - psi + best_gain(problem, s + norm_error))


def _gap_over_centers(problem: Problem, solution: Solution, multipliers: Multipliers) -> _Evidence:
    """Evidence from the duality gap over the span of the solution's centres."""
    sums = span_sums(problem, multipliers)
    features = Basis.of(problem.kernel, solution.centers).to_features(sums.products)
    value = with_objective(problem, solution).objective
    return _Evidence(value, _norm(problem, solution), value - span_bound(problem, sums, features))


def _norm(problem: Problem, solution: Solution) -> float:
    """The solution's norm if `max_norm` makes it matter, and otherwise 0."""
    return 0.0 if problem.max_norm is None else solution.function().rkhs_norm()


def _slackness(problem: Problem, solution: Solution, norm: float) -> float:
    """What E could still gain if the norm grew to meet an active `max_norm`."""
    if problem.max_norm is None:
        return 0.0
    return (solution.penalty - problem.reg) * max(problem.max_norm**2 - norm**2, 0.0)


def _residual(problem: Problem, solution: Solution) -> _Evidence:
    """Evidence from the residual of (K + reg / p) c + b = y.

    That equation holds row by row only if no rows were merged. Otherwise the gradient is used.
    """
    if len(solution.weights) < problem.rows.shape[0]:
        return _gradient(problem, solution)
    rows, c, Kc, found = _on_rows(problem, solution)
    y, p = rows.y - problem.offset, np.maximum(rows.p, 1e-100)[:, None]
    residual = y - Kc - (solution.intercept - problem.offset) - solution.penalty * c / p
    y, residual = y / (unit := magnitudes(y)), residual / unit
    size = (
        np.maximum(column_dots(p * y, y), problem.spread / unit / unit)
        + (1e10 * _ROUNDOFF * problem.offset / unit) ** 2
    )
    relative = column_dots(p * residual, residual) / np.where(size > 0, size, 1)
    error = _slackness(problem, solution, found.norm)
    return found._replace(error=error, residual=math.sqrt(relative.max()))


def _gradient(problem: Problem, solution: Solution) -> _Evidence:
    """Evidence from the gradient: the most that a step in one weight or intercept surely gains."""
    s = solution
    lagrangian = problem.but(reg=s.penalty)
    sums = s.sums or objective(lagrangian, s.centers, s.weights, s.intercept, ["weights"])
    norm, diagonal = _norm(problem, s), s.kernel._diagonal(s.centers)[:, None]
    # A steep loss has no bound on its curvature, so the curvature near the solution is used.
    curvature = mean_curvature(problem, s) if problem.loss._steep else problem.loss._curvature
    max_diagonal = diagonal.max(initial=0.0)
    curvatures = np.vstack([diagonal * (curvature * max_diagonal + 2 * s.penalty), [[curvature]]])
    slopes = stacked_gradient(problem, sums)
    if problem.trend.needed:  # the weights must stay orthogonal to the trend
        H = problem.trend.basis(s.centers)[:, : problem.trend.needed]
        slopes[:-1] = TrendFit(H, np.ones(len(H))).residuals(slopes[:-1])
    gain = (
        float((abs(slopes) / np.sqrt(np.where(curvatures > 0, 2 * curvatures, np.inf))).max()) ** 2
    )
    value = sums.value - (s.penalty - problem.reg) * norm**2
    return _Evidence(value, norm, gain + _slackness(problem, s, norm))
