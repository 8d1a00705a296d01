"""The weights of fixed centres under a loss with kinks: an interior-point method.

Rounding the kinks by a barrier leaves a smooth problem whose slopes are feasible multipliers.
The rounding narrows until their duality gap is small. No step keeps anything for each row.
"""

from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot
from .._model import KernelModel
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import data_term, kernel_height
from .._runtime import threads
from .._runtime.arrays import FLOAT64
from .._types import Array, Points
from ..losses import KinkedLoss, Loss, Smoothed
from .basis import Basis
from .hessian import Hessian
from .newton import solve_smooth
from .products import Anchor

_TOLERANCE, _LEVELS = 1e-7, 40
#: The ratio of one level's width to the last. A few Newton steps then reach the new minimiser.
NARROWING = 0.2
#: A gap that rounding holds above this share of E is worth a warning.
_ACCEPTABLE = 1e-3


class Multipliers(NamedTuple):
    """A rule that gives any row's multipliers: -dV/df at `function`, plus `step` to first order."""

    loss: Loss
    function: KernelModel
    step: KernelModel | None = None

    def __call__(self, rows: Rows, f: Array | None = None) -> Array:
        f = self.function.predict(rows.X) if f is None else f
        _, slopes, curvatures = self.loss._pointwise().evaluate(f, rows.y)
        if self.step is None:
            return -slopes
        return self.loss._feasible(-slopes - curvatures * self.step.predict(rows.X), rows.y)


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


class _Level(NamedTuple):
    """The problem under one width of barrier, solved to `tol`."""

    problem: Problem
    solution: Solution
    tol: float
    slack: float  # about the least gap that its multipliers can give


def solve_kinked(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None = None
) -> Solution:
    best, multipliers = narrow(problem, centers, settings, start)
    assert best.gap is not None
    notable = _ACCEPTABLE * best.objective + 1e-9 * residual_scale(problem)
    if best.stop_reason == "rounding" and best.gap > notable:
        best = best.but(
            caveat=f"at reg={problem.reg:g} the weights cancel so much that rounding leaves a "
            f"duality gap of {best.gap:.3g}; a larger reg or fewer units avoid this"
        )
    if not isinstance(problem.rows, Rows) or problem.rows.mapped:
        return best
    return best.but(multipliers=multipliers(problem.rows[:]))


def narrow(
    problem: Problem, centers: Points, settings: Settings, start: Solution | None
) -> tuple[Solution, Multipliers]:
    """The best solution, and the multipliers that give the best lower bound."""
    assert isinstance(problem.loss, KinkedLoss)
    tol, basis = settings.tolerance(_TOLERANCE), Basis.of(problem.kernel, centers)
    scale, height = residual_scale(problem), kernel_height(problem.kernel, centers)
    width = max(data_term(problem, start) / problem.k, 1e-3 * scale)
    levels: list[_Level] = []
    guess, best, proof = start, None, None
    for left in reversed(range(settings.cap(_LEVELS))):
        smooth = problem.but(loss=Smoothed(problem.loss, width))
        # A level need only come near its minimiser, unless its multipliers are to be the last.
        near = 1e-3 * width / (width + (best.objective if best else scale))
        solution = solve_smooth(smooth, centers, settings.inner(smooth, near), guess)
        gap = _gap(problem, Multipliers(smooth.loss, solution.function()), basis)
        levels.append(_Level(smooth, solution, near, gap.slack))
        noise = 1e-13 * scale + 1e-15 * height * np.sqrt(dot(solution.weights, solution.weights))
        if gap.slack <= 0.7 * tol * gap.value or width < noise or not left:
            solution, gap = _polished(levels[-1], settings, basis)
            levels[-1] = levels[-1]._replace(solution=solution)
        if best is None or gap.value < best.objective:
            best = solution.but(objective=gap.value, solver="barrier")
        proof = gap if proof is None or gap.bound >= proof.bound else proof
        if stuck := gap.slack <= 0.01 * tol * gap.value or width < noise:
            proof = _best_proof(proof, levels[:-1], best.objective, tol, settings, basis)
        remaining = float(np.clip(best.objective - proof.bound, 0, best.objective))
        best = best.but(gap=remaining, stop_reason="max_iter")
        if settings.monitor.record(best):
            return best.but(stop_reason="callback"), proof.multipliers
        if remaining <= tol * best.objective:
            return best.but(stop_reason="tolerance"), proof.multipliers
        if stuck:
            return best.but(stop_reason="rounding"), proof.multipliers
        guess = extrapolated(solution, levels[-2].solution if len(levels) > 1 else None)
        width *= NARROWING
    assert best is not None and proof is not None
    return best, proof.multipliers


def _polished(level: _Level, settings: Settings, basis: Basis) -> tuple[Solution, _Gap]:
    """The level solved closely, with the best multipliers that it gives."""
    smooth, closely = level.problem, settings.inner(level.problem, 1e-5 * level.tol)
    solution = solve_smooth(smooth, level.solution.centers, closely, level.solution)
    return solution, _balanced_gap(smooth, solution, basis)


def _best_proof(
    proof: _Gap, wider: list[_Level], value: float, tol: float, settings: Settings, basis: Basis
) -> _Gap:
    """Where rounding spoils the multipliers of a narrow barrier, a wider one can prove more."""
    for level in wider[::-1]:
        if min(value - proof.bound, value) <= max(3 * level.slack, tol * value):
            break
        proof = max(proof, _polished(level, settings, basis)[1], key=lambda gap: gap.bound)
    return proof


def residual_scale(problem: Problem) -> float:
    """The size of the residuals before any fit."""
    return float(np.sqrt(problem.spread.mean())) or 1.0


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
    function, whiten = level.function(), level.solver == "newton-features"
    anchor = Anchor(smooth.loss, function, pull=0.0, shared=False)
    hessian = Hessian(smooth, smooth.rows, level.centers, anchor, whiten)
    best = gap = _gap(smooth, Multipliers(smooth.loss, function), basis)
    theta = np.zeros_like(gap.gradient)
    for _ in range(4):
        if gap.imbalance <= 0.01 * gap.slack:
            break
        theta -= hessian.solve(gap.gradient) / 2
        step = KernelModel(smooth.kernel, level.centers, theta[:-1], theta[-1])
        gap = _gap(smooth, Multipliers(smooth.loss, function, step), basis)
        best = max(best, gap, key=lambda each: each.bound)
    return best


def _gap(problem: Problem, multipliers: Multipliers, basis: Basis) -> _Gap:
    columns, W = multipliers.function._prepared(FLOAT64)
    (value, slack), pulls, total = problem.rows.sum(_gap_sums, multipliers)
    held = problem.reg * columns.symmetric_product(W)
    gradient = np.vstack([2 * held - pulls, -total * problem.intercept])
    features = basis.to_features(gradient)
    # The best intercept is taken to be within the residuals' scale of this one.
    shift = residual_scale(problem) * float(np.abs(gradient[-1]).sum())
    imbalance = dot(features, features) / (4 * problem.reg) + shift
    return _Gap(multipliers, float(value) + dot(W, held), float(slack), imbalance, gradient)


def _gap_sums(rows: Rows, multipliers: Multipliers) -> tuple[Array, Array, Array]:
    """The means of V and V + alpha f - psi(alpha); of alpha K(x, centers); and of alpha."""
    assert isinstance(multipliers.loss, Smoothed)
    loss, (columns, W) = multipliers.loss.loss, multipliers.function._prepared(FLOAT64)

    def term(block: slice) -> tuple[Array, Array, Array]:
        part = rows[block]
        f = multipliers.function.predict(part.X)
        values, alpha = loss._pointwise().evaluate(f, part.y)[0], multipliers(part, f)
        slack = values - loss._dual(alpha, part.y - f).sum(axis=1)  # psi is linear in y
        sums = columns.pairing(part.X, part.p[:, None] * alpha, W, ["weights"])
        return np.array([dot(part.p, values), dot(part.p, slack)]), sums.d_weights, sums.d_intercept

    return threads.add_up(term, rows.blocks(), parallel=False)
