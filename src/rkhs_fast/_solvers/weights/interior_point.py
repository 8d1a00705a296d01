"""The weights of fixed centres under a loss with kinks: an interior-point method.

Rounding the kinks by a barrier leaves a smooth problem whose slopes are feasible multipliers.
The rounding narrows until their duality gap is small. No step keeps anything for each row.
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

#: The default gap, as a share of E, and more levels than float64 can tell apart.
_TOLERANCE, _LEVELS = 1e-7, 40
#: The ratio of one level's width to the last. A few Newton steps then reach the new minimiser.
NARROWING = 0.2
#: The first width is at least this share of y's scale, even if the start fits every row.
_LEAST_FIRST_WIDTH = 1e-3
#: A level's tolerance as a share of the barrier's effect on E, and the further factor for one
#: whose multipliers are to be the proof.
_NEAR, _CLOSER = 1e-3, 1e-5
#: A barrier is lost in the rounding of y, and of K w, below these shares of their sizes.
_ROUNDING_Y, _ROUNDING_F = 1e-13, 1e-15
#: Shares of the allowed gap. With the loss's part below the first, a polished level can meet the
#: tolerance; below the second, a narrower barrier cannot help.
_PROMISING, _SPENT = 0.7, 0.01
#: Steps on the multipliers end after this many, or once the imbalance is this share of the slack.
_BALANCING_STEPS, _BALANCED = 4, 0.01


class _Gap(NamedTuple):
    """E at the multipliers' function, and the two parts of their duality gap."""

    multipliers: Multipliers
    value: float
    slack: float  # the loss's part
    imbalance: float  # what they lack of balancing the penalty and the intercept
    gradient: Array  # the same, in theta

    @property
    def bound(self) -> float:
        return self.value - self.slack - self.imbalance


class _BarrierStage(NamedTuple):
    """The problem under one width of barrier, solved to `tol`."""

    problem: Problem
    solution: Solution
    tol: float
    slack: float  # about the least gap that its multipliers can give


def solve_kinked(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    """The best solution seen, with the multipliers that give the best lower bound."""
    tol, basis = settings.tolerance(_TOLERANCE), Basis.of(problem.kernel, centers)
    scale, height = problem.scale, diagonal_mean(problem.kernel, centers)
    width = max(data_term(problem, start) / problem.k, _LEAST_FIRST_WIDTH * scale)
    levels: list[_BarrierStage] = []
    guess, best, proof = start, None, None
    for left in reversed(range(settings.cap(_LEVELS))):
        smooth = problem.but(loss=problem.loss._smoothed(width))
        # A level need only come near its minimiser, unless its multipliers are to be the last.
        near = _NEAR * width / (width + (best.objective if best else scale))
        solution = solve_smooth(smooth, centers, settings.inner(smooth, near), guess)
        gap = _gap(problem, Multipliers(smooth.loss, solution.function()), basis)
        levels.append(_BarrierStage(smooth, solution, near, gap.slack))
        size = np.sqrt(dot(solution.weights, solution.weights))
        noise = _ROUNDING_Y * scale + _ROUNDING_F * height * size
        if gap.slack <= _PROMISING * tol * gap.value or width < noise or not left:
            solution, gap = _polished(levels[-1], settings, basis)
            levels[-1] = levels[-1]._replace(solution=solution)
        if best is None or gap.value < best.objective:
            best = solution.but(objective=gap.value, solver="barrier")
        proof = gap if proof is None or gap.bound >= proof.bound else proof
        if stuck := gap.slack <= _SPENT * tol * gap.value or width < noise:
            proof = _best_proof(proof, levels[:-1], best.objective, tol, settings, basis)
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
        guess = extrapolated(solution, levels[-2].solution if len(levels) > 1 else None)
        width *= NARROWING
    assert best is not None
    return best


def _polished(level: _BarrierStage, settings: Settings, basis: Basis) -> tuple[Solution, _Gap]:
    """The level solved closely, with the best multipliers that it gives."""
    smooth, closely = level.problem, settings.inner(level.problem, _CLOSER * level.tol)
    solution = solve_smooth(smooth, level.solution.centers, closely, level.solution)
    return solution, _balanced_gap(smooth, solution, basis)


def _best_proof(
    proof: _Gap,
    wider: list[_BarrierStage],
    value: float,
    tol: float,
    settings: Settings,
    basis: Basis,
) -> _Gap:
    """Where rounding spoils the multipliers of a narrow barrier, a wider one can prove more."""
    for level in wider[::-1]:
        if min(value - proof.bound, value) <= max(level.slack, tol * value):
            break
        proof = max(proof, _polished(level, settings, basis)[1], key=lambda gap: gap.bound)
    return proof


def extrapolated(last: Solution, previous: Solution | None) -> Solution:
    """A guess at the next level's minimiser, which is nearly linear in the width."""
    if previous is None or previous.rank != last.rank:
        return last
    return last.but(
        weights=last.weights + NARROWING * (last.weights - previous.weights),
        intercept=last.intercept + NARROWING * (last.intercept - previous.intercept),
    )


def _balanced_gap(smooth: Problem, level: Solution, basis: Basis) -> _Gap:
    """Newton's steps, applied to the multipliers alone.

    A narrow barrier magnifies any error in f into its slopes, even an error too small for the
    weights to express. A step of the linearised slopes has no such limit.
    """
    function = level.function()
    expansion = Expansion(smooth.loss, function, pull=0.0, shared=False)
    hessian = Hessian(smooth, smooth.rows, level.centers, expansion, level.whitened)
    best = gap = _gap(smooth, Multipliers(smooth.loss, function), basis)
    theta = np.zeros_like(gap.gradient)
    for _ in range(_BALANCING_STEPS):
        if gap.imbalance <= _BALANCED * gap.slack:
            break
        theta -= hessian.solve(gap.gradient) / 2
        step = KernelModel(smooth.kernel, level.centers, theta[:-1], theta[-1])
        gap = _gap(smooth, Multipliers(smooth.loss, function, step), basis)
        best = max(best, gap, key=lambda each: each.bound)
    return best


def _gap(problem: Problem, multipliers: Multipliers, basis: Basis) -> _Gap:
    columns, W = multipliers.function._prepared(FLOAT64)
    sums = span_sums(problem.but(loss=multipliers.loss._unsmoothed), multipliers)
    held = problem.reg * columns.symmetric_product(W)
    value, bound = (
        sums.value + dot(W, held),
        span_bound(problem, sums, basis.to_features(sums.pulls)),
    )
    gradient = np.vstack([2 * held - sums.raw[:-1], -problem.trend.constant_part(sums.raw[-1])])
    return _Gap(multipliers, value, sums.slack, value - sums.slack - bound, gradient)
