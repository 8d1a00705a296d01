"""Both sides of the duality gap, and the distances that the gap bounds."""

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
#: The cap on an exact solver's iterations.
_CAPS = {"auto": 100, "high": 2000}
#: The solver stops once the bound may be loose by this share of the excess: for "auto", and "high".
_USUAL_SHARE, _FINE_SHARE = 0.1, 1e-4
#: What rounding can do to E, a squared norm or a slope; and to a sum with the intercept.
_NOISE, _INTERCEPT_ROUNDING = 1e-12, 4e-16
#: The best intercept is bracketed from this share of the functions' distance, by steps of this
#: factor, in at most this many tries.
_FIRST_STEP, _WIDENING, _TRIES = 1 / 64, 4, 30


@dataclass(frozen=True)
class Certificate:
    """What :func:`certify` proves about a model f and the exact optimum g. Unprovable is ``inf``.

    Attributes
    ----------
    excess : float
        ``E(f) - E(g)`` is at most this.
    rkhs_distance : float
        ``|f - g|`` is at most this.
    sup_distance : float
        The two models' predictions differ by at most this, at any x and in any output.
    objective : float
        ``E(f)``.
    lower_bound : float
        ``E(g)`` is at least this, so it serves any other model of the same problem.
    """

    __module__ = "rkhs_fast"

    excess: float
    rkhs_distance: float
    sup_distance: float
    objective: float
    lower_bound: float


def lower_bound(
    problem: Problem, model: Solution, settings: Settings, effort: str, slack: Slack
) -> float:
    """A number that the exact optimum's E is not below; past "low", by about `slack` at most."""
    if problem.reg == 0 and problem.max_norm is None:
        return 0.0
    if effort == "none":
        return landmark_bound(problem, landmark_multipliers(problem, model, settings))
    rows, _ = problem.rows.in_memory("a certificate with products of K").positive()
    if effort == "low":
        return verified_bound(problem, rows, landmark_multipliers(problem, model, settings)(rows))
    alpha = ascend(problem, rows, model, settings, slack, _CAPS[effort])
    return verified_bound(problem, rows, alpha)


def upper_bound(problem: Problem, model: Solution) -> tuple[float, float]:
    """The model's E as computed, and a number that its true E is not above."""
    value = objective(problem, model.centers, model.weights, model.intercept).value
    sizes = np.einsum("i,ij", np.sqrt(problem.kernel._diagonal(model.centers)), abs(model.weights))
    height = problem.rows.sum(_mean_diagonal, problem.kernel)
    # The root mean square error of the predictions, which the loss's slope passes on to E.
    errors = ROUNDING * sizes * math.sqrt(height) + _INTERCEPT_ROUNDING * abs(model.intercept)
    slope = float(np.abs(problem.loss._box(np.ones((1, 1)))).max())
    if problem.loss._steep:
        slope = math.sqrt(problem.rows.sum(_squared_slopes, problem.loss, model.function(), sizes))
    elif math.isinf(slope):
        slope = 2 * math.sqrt(value) + float(errors.max())
    allowance = slope * float(errors.sum()) + ROUNDING * (value + problem.reg * dot(sizes, sizes))
    return value, value + allowance


def _squared_slopes(rows: Rows, loss: Loss, function: KernelModel, sizes: Array) -> float:
    """Their mean, at the worst that rounding can make of each prediction."""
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


def certificate(problem: Problem, model: Solution, settings: Settings, effort: str) -> Certificate:
    value, highest = upper_bound(problem, model)
    if math.isinf(value):  # a steep loss has overflowed
        return Certificate(value, value, value, value, problem.floor - _NOISE * abs(problem.floor))
    share = _USUAL_SHARE if effort == "auto" else _FINE_SHARE

    def slack(bound: float) -> float:
        return max(share * (value - bound), highest - value + _NOISE * value)

    least = lower_bound(problem, model, settings, effort, slack)
    excess = max(highest - least, 0.0)
    room = _room(problem, model, highest - least)
    distance = math.sqrt(room / problem.reg) if problem.reg else math.inf
    if problem.max_norm is not None:
        distance = min(distance, model.function().rkhs_norm() + problem.max_norm)
    apart, floor = _sup_distance(problem, model, room, distance), problem.floor
    return Certificate(excess, distance, apart, value + floor, least + floor - _NOISE * abs(floor))


def _room(problem: Problem, model: Solution, gap: float) -> float:
    """A bound on reg |f - g|^2, which the gap is as long as f meets the constraints."""
    if not problem.trend and model.intercept.any():
        return math.inf
    if problem.max_norm is not None:
        # The constraint's multiplier times max_norm^2 is at most E(0).
        beyond = (model.function().rkhs_norm() / problem.max_norm) ** 2 - 1
        gap += max(beyond + _NOISE, 0) * data_term(problem, None)
    return max(gap, 0.0)


def _sup_distance(problem: Problem, model: Solution, room: float, distance: float) -> float:
    height = problem.kernel._diagonal_bound
    if math.isinf(height) or math.isinf(distance):
        return math.inf
    apart = math.sqrt(height) * distance
    if not problem.trend:
        return apart + float(abs(model.intercept).max())
    if problem.loss._quadratic:
        # The mean difference on the rows is within the gap too. Bounded kernels are not negative,
        # so K(., x) is within sqrt(2 height) of the rows' mean.
        return math.sqrt(2) * apart + math.sqrt(room)
    if problem.loss._coupled:  # any constant may be added to all of softmax's intercepts
        return math.inf
    # Functions within `apart` of each other have best intercepts within that too.
    return 2 * apart + _intercept_error(problem, model, apart)


def _intercept_error(problem: Problem, model: Solution, scale: float) -> float:
    """A bound on the distance from the model's intercept to any that is best for its function."""
    unpenalised, step = problem.but(reg=0.0), _FIRST_STEP * scale
    for _ in range(_TRIES):
        below, above = (
            objective(unpenalised, model.centers, model.weights, b).d_intercept
            for b in (model.intercept - step, model.intercept + step)
        )
        if (below < -_NOISE).all() and (above > _NOISE).all():
            return step
        step *= _WIDENING
    return math.inf
