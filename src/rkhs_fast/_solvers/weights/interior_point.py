"""The weights of fixed centres under a loss with kinks, by an interior-point method.

This is the barrier method (Boyd and Vandenberghe, 2004, chapter 11). Rounding the kinks by a
barrier leaves a smooth problem whose slopes are feasible multipliers. The barrier narrows stage by
stage until the duality gap of those multipliers is small. No step stores anything for each row.
"""

from typing import NamedTuple

import numpy as np

from ..._data import Problem, Settings, Solution
from ..._data.objective import data_term, diagonal_mean
from ..._data.outliers import ordinary_share
from ..._data.problem import Multipliers
from ..._linalg.dense import dot
from ..._model import KernelModel
from ..._native.types import Array, Points
from ..._runtime.arrays import FLOAT64
from ..duality import span_bound, span_sums
from .basis import Basis
from .hessian import Hessian
from .newton import solve_smooth
from .normal_equations import Expansion

#: By default the duality gap must fall to this share of E.
_TOLERANCE = 1e-7
#: This is more stages than float64 can tell apart.
_MAX_STAGES = 40
#: Each stage's barrier has this share of the last one's width. A few Newton steps then reach the
#: new minimiser.
NARROWING = 0.2
#: The first width is at least this share of y's scale, even if the start fits every row.
_MIN_INITIAL_WIDTH = 1e-3
#: A stage is solved to this share of the barrier's effect on E.
_STAGE_TOLERANCE = 1e-3
#: That tolerance is multiplied by this for a stage whose multipliers are to prove the gap.
_POLISH_FACTOR = 1e-5
#: A barrier narrower than this share of y's scale is lost in the rounding of y.
_ROUNDING_Y = 1e-13
#: A barrier narrower than this share of the size of K w is lost in the rounding of K w.
_ROUNDING_F = 1e-15
#: If the slack is below this share of the allowed gap, a polished stage can meet the tolerance.
_POLISH_SLACK = 0.7
#: If the slack is below this share of the allowed gap, a narrower barrier cannot help.
_NEGLIGIBLE_SLACK = 0.01
_MAX_BALANCING_STEPS = 4
#: The steps on the multipliers end once the imbalance is this share of the slack.
_NEGLIGIBLE_IMBALANCE = 0.01


def solve_kinked(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    """The best solution seen, with the multipliers that give the best lower bound."""
    tol = settings.tolerance(_TOLERANCE)
    basis = Basis.of(problem.kernel, centers)
    scale, mean_diagonal = problem.scale, diagonal_mean(problem.kernel, centers)
    width = max(data_term(problem, start) / problem.k, _MIN_INITIAL_WIDTH * scale)
    stages: list[_BarrierStage] = []
    guess, best, proof = start, None, None
    for stages_left in reversed(range(settings.cap(_MAX_STAGES))):
        smooth = problem.but(loss=problem.loss._smoothed(width))
        # A stage need only come near its minimiser. It is polished if it may be the last.
        stage_tol = _STAGE_TOLERANCE * width / (width + (best.objective if best else scale))
        solution = solve_smooth(smooth, centers, settings.inner(smooth, stage_tol), guess)
        gap = _gap(problem, Multipliers(smooth.loss, solution.function()), basis)
        stages.append(_BarrierStage(smooth, solution, stage_tol, gap.slack))
        size = np.sqrt(dot(solution.weights, solution.weights))
        noise = _ROUNDING_Y * scale + _ROUNDING_F * mean_diagonal * size
        if gap.slack <= _POLISH_SLACK * tol * gap.value or width < noise or not stages_left:
            solution, gap = _polished(stages[-1], settings, basis)
            stages[-1] = stages[-1]._replace(solution=solution)
        if best is None or gap.value < best.objective:
            best = solution.but(objective=gap.value, solver="barrier")
        proof = gap if proof is None or gap.bound >= proof.bound else proof
        if stuck := gap.slack <= _NEGLIGIBLE_SLACK * tol * gap.value or width < noise:
            proof = _best_proof(proof, stages[:-1], best.objective, tol, settings, basis)
        remaining = float(np.clip(best.objective - proof.bound, 0, best.objective))
        best = best.but(gap=remaining, multipliers=proof.multipliers, stop_reason="max_iter")
        if settings.monitor.record(best):
            return best.but(stop_reason="callback")
        if remaining <= tol * best.objective:
            tol = settings.tolerance(_TOLERANCE) * ordinary_share(problem, settings, best)
            if remaining <= tol * best.objective:
                return best.but(stop_reason="tolerance")
        if stuck:
            return best.but(stop_reason="rounding")
        guess = extrapolated(solution, stages[-2].solution if len(stages) > 1 else None)
        width *= NARROWING
    assert best is not None
    return best


class _Gap(NamedTuple):
    """E at the function from which the multipliers come, and the two parts of their duality gap."""

    multipliers: Multipliers
    value: float
    #: The loss's part of the gap, which measures complementary slackness.
    slack: float
    #: The rest of the gap, which is there because the multipliers do not quite balance the penalty
    #: and the intercept.
    imbalance: float
    #: The same imbalance, as a gradient in theta.
    gradient: Array

    @property
    def bound(self) -> float:
        return self.value - self.slack - self.imbalance


class _BarrierStage(NamedTuple):
    """The problem under one width of barrier, solved to `tol`."""

    problem: Problem
    solution: Solution
    tol: float
    slack: float  # about the least gap that its multipliers can give


def _polished(stage: _BarrierStage, settings: Settings, basis: Basis) -> tuple[Solution, _Gap]:
    """Solve the stage to a finer tolerance, and find the best multipliers that it gives."""
    smooth, closely = stage.problem, settings.inner(stage.problem, _POLISH_FACTOR * stage.tol)
    solution = solve_smooth(smooth, stage.solution.centers, closely, stage.solution)
    return solution, _balanced_gap(smooth, solution, basis)


def _best_proof(
    proof: _Gap,
    wider: list[_BarrierStage],
    value: float,
    tol: float,
    settings: Settings,
    basis: Basis,
) -> _Gap:
    """The gap with the highest lower bound, among `proof` and the `wider` stages.

    Where rounding spoils the multipliers of a narrow barrier, a wider barrier can prove more.
    """
    for stage in wider[::-1]:
        if min(value - proof.bound, value) <= max(stage.slack, tol * value):
            break
        proof = max(proof, _polished(stage, settings, basis)[1], key=lambda gap: gap.bound)
    return proof


def extrapolated(last: Solution, previous: Solution | None) -> Solution:
    """A guess at the next stage's minimiser, which is nearly linear in the width."""
    if previous is None or previous.rank != last.rank:
        return last
    return last.but(
        weights=last.weights + NARROWING * (last.weights - previous.weights),
        intercept=last.intercept + NARROWING * (last.intercept - previous.intercept),
    )


def _balanced_gap(smooth: Problem, stage: Solution, basis: Basis) -> _Gap:
    """The best gap that a few Newton steps reach, when applied to the multipliers alone.

    A narrow barrier magnifies any error in f into its slopes, even an error too small for the
    weights to express. A step of the linearised slopes has no such limit.
    """
    function = stage.function()
    expansion = Expansion(smooth.loss, function, pull=0.0, shared=False)
    hessian = Hessian(smooth, smooth.rows, stage.centers, expansion, stage.whitened)
    best = gap = _gap(smooth, Multipliers(smooth.loss, function), basis)
    theta = np.zeros_like(gap.gradient)
    for _ in range(_MAX_BALANCING_STEPS):
        if gap.imbalance <= _NEGLIGIBLE_IMBALANCE * gap.slack:
            break
        theta -= hessian.solve(gap.gradient) / 2
        step = KernelModel(smooth.kernel, stage.centers, theta[:-1], theta[-1])
        gap = _gap(smooth, Multipliers(smooth.loss, function, step), basis)
        best = max(best, gap, key=lambda each: each.bound)
    return best


def _gap(problem: Problem, multipliers: Multipliers, basis: Basis) -> _Gap:
    columns, W = multipliers.function._prepared(FLOAT64)
    sums = span_sums(problem.but(loss=multipliers.loss._unsmoothed), multipliers)
    penalty_product = problem.reg * columns.symmetric_product(W)
    value = sums.value + dot(W, penalty_product)
    bound = span_bound(problem, sums, basis.to_features(sums.products))
    gradient = np.vstack(
        [
            2 * penalty_product - sums.raw_products[:-1],
            -problem.trend.constant_part(sums.raw_products[-1]),
        ]
    )
    return _Gap(multipliers, value, sums.slack, value - sums.slack - bound, gradient)
