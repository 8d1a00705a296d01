"""The weights of fixed centres under a loss with kinks: an interior-point method.

Rounding the kinks by a barrier leaves a smooth problem whose slopes are feasible multipliers.
The rounding narrows until their duality gap is small. No step keeps anything for each row.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot
from .._model import KernelModel
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import data_term, natural_multipliers, objective
from .._runtime import threads
from .._types import Array, Points
from ..losses import KinkedLoss, Loss, Smoothed
from .basis import Basis
from .newton import solve_smooth

_TOLERANCE, _LEVELS = 1e-7, 40
_NARROWING = 0.2


class Level(NamedTuple):
    """A rounded loss and its minimiser, at which its slopes are multipliers."""

    loss: Loss
    solution: Solution


def solve_kinked(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    best, proof = narrow(problem, centers, settings, start)
    if not isinstance(problem.rows, Rows):
        return best
    function = proof.solution.function()
    return best.but(multipliers=natural_multipliers(problem.rows[:], proof.loss, function))


def narrow(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> tuple[Solution, Level]:
    """The best solution, and the level that gives the best lower bound."""
    assert isinstance(problem.loss, KinkedLoss)
    tol, basis = settings.tolerance(_TOLERANCE), Basis.of(problem.kernel, centers)
    scale = residual_scale(problem)
    width = max(data_term(problem, start) / problem.k, 1e-3 * scale)
    guess, previous, best, proof, least = start, None, None, None, -np.inf
    reason = "max_iter"
    for _ in range(settings.cap(_LEVELS)):
        smooth = problem.but(loss=Smoothed(problem.loss, width))
        # A level need only come near its minimiser, but multipliers need the minimiser itself.
        rough = settings.inner(smooth, 1e-3 * width / (best.objective if best else scale))
        level = solve_smooth(smooth, centers, rough, guess)
        value, slack = _true_objective(smooth, level)
        if slack <= 0.7 * tol * value:
            level = solve_smooth(smooth, centers, settings.inner(smooth, 1e-3 * tol**2), level)
            value, slack = _true_objective(smooth, level)
        if (bound := value - slack - _imbalance(smooth, level, basis)) >= least:
            least, proof = bound, Level(smooth.loss, level)
        if best is None or value < best.objective:
            best = level.but(objective=value, solver="barrier", stop_reason="tolerance")
        gap = float(np.clip(best.objective - least, 0, best.objective))
        best = best.but(gap=gap)
        if settings.monitor.record(best):
            reason = "callback"
            break
        if gap <= tol * best.objective:
            reason = "tolerance"
            break
        if slack <= 0.01 * tol * value or width < 1e-13 * scale:
            reason = "rounding"
            break
        guess, previous, width = _extrapolated(level, previous), level, width * _NARROWING
    assert best is not None and proof is not None
    return best.but(stop_reason=reason), proof


def residual_scale(problem: Problem) -> float:
    """The size of the residuals before any fit."""
    return float(np.sqrt(problem.spread.mean())) or 1.0


def _extrapolated(level: Solution, previous: Solution | None) -> Solution:
    """The minimiser is nearly linear in the width."""
    if previous is None or previous.rank != level.rank:
        return level
    return level.but(
        weights=level.weights + _NARROWING * (level.weights - previous.weights),
        intercept=level.intercept + _NARROWING * (level.intercept - previous.intercept),
    )


def _true_objective(smooth: Problem, level: Solution) -> tuple[float, float]:
    """E, and the loss's part of the duality gap."""
    function = level.function()
    value, slack = smooth.rows.sum(_slack_sums, smooth.loss, function)
    return float(value) + smooth.reg * function.rkhs_norm() ** 2, float(slack)


def _slack_sums(rows: Rows, smoothed: Smoothed, function: KernelModel) -> Array:
    """The means of V, and of V + alpha f - psi(alpha)."""

    def term(block: slice) -> Array:
        part = rows[block]
        f = function.predict(part.X)
        values = smoothed.loss._pointwise().evaluate(f, part.y)[0]
        alpha = -smoothed._pointwise().evaluate(f, part.y)[1]
        slack = values - smoothed._dual(alpha, part.y - f).sum(axis=1)  # psi is linear in y
        return np.array([dot(part.p, values), dot(part.p, slack)])

    return threads.add_up(term, rows.blocks(), parallel=False)


def _imbalance(smooth: Problem, level: Solution, basis: Basis) -> float:
    """The rest of the gap: what the multipliers lack of balancing the penalty and the intercept."""
    sums = objective(smooth, level.centers, level.weights, level.intercept, ["weights"])
    gradient = basis.to_features(sums.d_weights)
    shift = smooth.intercept * residual_scale(smooth) * float(np.abs(sums.d_intercept).sum())
    return dot(gradient, gradient) / (4 * smooth.reg) + shift


def smoothed(problem: Problem, share: float) -> Problem:
    """The problem with any kinks rounded over this share of the residuals' scale."""
    if not isinstance(problem.loss, KinkedLoss):
        return problem
    return problem.but(loss=Smoothed(problem.loss, share * residual_scale(problem)))
