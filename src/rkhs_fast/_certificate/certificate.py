"""A certificate of how near a model is to the exact optimum, from a duality gap.

The gap is an upper bound on the model's E, less a lower bound on the optimum's. Both bounds allow
for rounding. Since E is strongly convex, the gap also bounds the distance between the two
functions.
"""

import math
from dataclasses import dataclass

import numpy as np

from .._data import Problem, Rows, Settings, Solution
from .._data.objective import data_term, objective
from .._linalg.dense import dot
from .._model import KernelModel
from .._native.types import Array
from ..kernels import Kernel
from ..losses import Loss
from .lower_bounds import (
    ROUNDING,
    Slack,
    ascend,
    landmark_bound,
    landmark_multipliers,
    verified_bound,
)

EFFORTS = ("none", "low", "auto", "high")
#: These efforts run an exact solver, for at most this many iterations.
_MAX_ITER = {"auto": 100, "high": 2000}
#: With effort "auto", the solver stops once the bound is loose by at most this share of the excess.
_AUTO_SLACK_SHARE = 0.1
#: This is the same share for effort "high".
_HIGH_SLACK_SHARE = 1e-4
#: Rounding can change E, a squared norm or a slope by this much, relative to its size.
_RELATIVE_ROUNDING = 1e-12
#: Adding the intercept can change a prediction by this share of the intercept.
_INTERCEPT_ROUNDING = 4e-16
#: The bracket around the best intercept starts at this share of the distance between the functions.
_INITIAL_BRACKET = 1 / 64
#: Each try widens that bracket by this factor.
_BRACKET_GROWTH = 4
_MAX_BRACKET_TRIES = 30


@dataclass(frozen=True)
class Certificate:
    """What :func:`certify` proves about a model f and the exact optimum g.

    A bound that cannot be proved is ``inf``.

    Attributes
    ----------
    excess : float
        ``E(f) - E(g)`` is at most this.
    rkhs_distance : float
        The RKHS norm ``|f - g|`` is at most this.
    sup_distance : float
        The two models' predictions differ by at most this, at any x and in any output.
    objective : float
        The model's objective ``E(f)``.
    lower_bound : float
        ``E(g)`` is at least this. The bound also serves any other model of the same problem.
    """

    __module__ = "rkhs_fast"

    excess: float
    rkhs_distance: float
    sup_distance: float
    objective: float
    lower_bound: float


def certificate(problem: Problem, model: Solution, settings: Settings, effort: str) -> Certificate:
    value, highest = upper_bound(problem, model)
    if math.isinf(value):  # a steep loss has overflowed
        return Certificate(
            value, value, value, value, problem.floor - _RELATIVE_ROUNDING * abs(problem.floor)
        )
    share = _AUTO_SLACK_SHARE if effort == "auto" else _HIGH_SLACK_SHARE

    def slack(bound: float) -> float:
        return max(share * (value - bound), highest - value + _RELATIVE_ROUNDING * value)

    lowest = lower_bound(problem, model, settings, effort, slack)
    excess = max(highest - lowest, 0.0)
    penalty_bound = _penalty_bound(problem, model, highest - lowest)
    distance = math.sqrt(penalty_bound / problem.reg) if problem.reg else math.inf
    if problem.max_norm is not None:
        distance = min(distance, model.function().rkhs_norm() + problem.max_norm)
    sup = _sup_distance(problem, model, penalty_bound, distance)
    floor = problem.floor
    return Certificate(
        excess, distance, sup, value + floor, lowest + floor - _RELATIVE_ROUNDING * abs(floor)
    )


def lower_bound(
    problem: Problem, model: Solution, settings: Settings, effort: str, slack: Slack
) -> float:
    """A lower bound on the exact optimum's E.

    With effort "auto" or "high", it is within about `slack` of that E.
    """
    if problem.reg == 0 and problem.max_norm is None:
        return 0.0
    if effort == "none":
        return landmark_bound(problem, landmark_multipliers(problem, model, settings))
    rows, _ = problem.rows.in_memory("a certificate with products of K").positive()
    if effort == "low":
        return verified_bound(problem, rows, landmark_multipliers(problem, model, settings)(rows))
    alpha = ascend(problem, rows, model, settings, slack, _MAX_ITER[effort])
    return verified_bound(problem, rows, alpha)


def upper_bound(problem: Problem, model: Solution) -> tuple[float, float]:
    """The model's E as computed, and an upper bound on its true E that allows for rounding."""
    value = objective(problem, model.centers, model.weights, model.intercept).value
    sizes = np.einsum("i,ij", np.sqrt(problem.kernel._diagonal(model.centers)), abs(model.weights))
    mean_diagonal = problem.rows.sum(_mean_diagonal, problem.kernel)
    # The root mean square error of the predictions, which the loss's slope passes on to E.
    errors = ROUNDING * sizes * math.sqrt(mean_diagonal) + _INTERCEPT_ROUNDING * abs(
        model.intercept
    )
    slope = float(np.abs(problem.loss._box(np.ones((1, 1)))).max())
    if problem.loss._steep:
        slope = math.sqrt(problem.rows.sum(_squared_slopes, problem.loss, model.function(), sizes))
    elif math.isinf(slope):
        slope = 2 * math.sqrt(value) + float(errors.max())
    allowance = slope * float(errors.sum()) + ROUNDING * (value + problem.reg * dot(sizes, sizes))
    return value, value + allowance


def _squared_slopes(rows: Rows, loss: Loss, function: KernelModel, sizes: Array) -> float:
    """The mean of the loss's squared slopes, at the worst that rounding can make of each f(x)."""
    total = 0.0
    for part in (rows[block] for block in rows.blocks()):
        f = function.predict(part.X)
        errors = ROUNDING * (np.outer(np.sqrt(function.kernel._diagonal(part.X)), sizes) + abs(f))
        _, slopes, curvatures = loss._pointwise().evaluate(f + errors, part.y)
        total += dot(part.p, ((abs(slopes) + 2 * errors * curvatures) ** 2).sum(axis=1))
    return total


def _mean_diagonal(rows: Rows, kernel: Kernel) -> float:
    parts = (rows[block] for block in rows.blocks())
    return sum(dot(part.p, kernel._diagonal(part.X)) for part in parts)


def _penalty_bound(problem: Problem, model: Solution, gap: float) -> float:
    """A bound on reg |f - g|^2. It is the gap itself, if f meets the problem's constraints."""
    if not problem.trend and model.intercept.any():
        return math.inf
    if problem.max_norm is not None:
        # The constraint's multiplier times max_norm^2 is at most E(0).
        beyond = (model.function().rkhs_norm() / problem.max_norm) ** 2 - 1
        gap += max(beyond + _RELATIVE_ROUNDING, 0) * data_term(problem, None)
    return max(gap, 0.0)


def _sup_distance(
    problem: Problem, model: Solution, penalty_bound: float, distance: float
) -> float:
    """A bound on the difference in predictions at any x, from the RKHS `distance`."""
    max_diagonal = problem.kernel._diagonal_bound
    if math.isinf(max_diagonal) or math.isinf(distance) or problem.trend.monomials:
        return math.inf
    sup = math.sqrt(max_diagonal) * distance
    if not problem.trend:
        return sup + float(abs(model.intercept).max())
    if problem.loss._quadratic:
        # The gap also bounds the mean difference on the rows. Bounded kernels are not negative, so
        # K(., x) is within sqrt(2 max_diagonal) of its mean over the rows.
        return math.sqrt(2) * sup + math.sqrt(penalty_bound)
    if problem.loss._coupled:  # any constant may be added to all of softmax's intercepts
        return math.inf
    # If two functions differ by at most `sup` everywhere, so do their best intercepts.
    return 2 * sup + _intercept_error(problem, model, sup)


def _intercept_error(problem: Problem, model: Solution, scale: float) -> float:
    """A bound on the distance from the model's intercept to any that is best for its function."""
    unpenalised, step = problem.but(reg=0.0), _INITIAL_BRACKET * scale
    for _ in range(_MAX_BRACKET_TRIES):
        below, above = (
            objective(unpenalised, model.centers, model.weights, b).d_intercept
            for b in (model.intercept - step, model.intercept + step)
        )
        if (below < -_RELATIVE_ROUNDING).all() and (above > _RELATIVE_ROUNDING).all():
            return step
        step *= _BRACKET_GROWTH
    return math.inf
