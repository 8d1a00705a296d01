"""Subtracts its minimum from a Poisson or custom loss, for the benefit of the solvers.

Such a loss need not have the minimum 0, nor reach its minimum at f = y. But tolerances are shares
of the objective E, so each row's smallest possible loss, its "floor", is subtracted from the loss V
while a solver runs. That changes E only by a constant. The fit starts from the best constant
prediction, as fits of other losses start from y's mean.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._linalg.dense import dot
from .._linalg.optimize import minima
from .._native import pointwise
from .._native.types import Array
from .._runtime.loss_function import LossFunction, Terms
from ..losses import Loss
from .problem import Problem
from .rows import Rows, fixed_sample

#: A custom loss's floor and best constant are found on this many rows.
_SAMPLE_ROWS = 256
#: Floors below this share of the best constant's loss are not worth taking off.
_NEGLIGIBLE_FLOOR_SHARE = 1e-12
#: This is a few units in the last place of a float64.
_RELATIVE_ROUNDING = 8e-16


def without_loss_floor(problem: Problem) -> Problem:
    """The problem with a loss whose floor is subtracted, and with the mean floor in `floor`."""
    if problem.loss._targets not in ("counts", "any"):
        return problem
    loss = _deviance(problem) if problem.loss._has_dual else _tabulated(problem)
    return problem.but(loss=loss, floor=problem.rows.sum(_mean_floor, loss))


@dataclass(frozen=True, eq=False)
class ShiftedLoss(Loss):
    """The caller's `loss` minus its floor."""

    loss: Loss
    #: The best constant prediction for each output, from which a fit starts.
    level: Array
    #: Rounding can add this much to E at the best constant.
    noise: float = 0.0
    _steep = True

    @property
    def _stated(self) -> Loss:
        return self.loss

    @property
    def _level(self) -> Array:
        return self.level

    @property
    def _rounding(self) -> float:
        return self.noise

    def _constant(self, y: Array, p: Array) -> Array:
        return self.level

    def _box(self, y: Array) -> tuple[Array, Array]:
        return self.loss._box(y)


class ShiftedPoisson(ShiftedLoss):
    """Half of Poisson's deviance, which is computed without the terms that cancel."""

    _targets = "counts"

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Deviance()

    def _floor(self, y: Array) -> Array:
        return np.asarray(self.loss._dual(np.zeros(y.shape), y).sum(axis=1))

    def _dual(self, alpha: Array, y: Array) -> Array:
        """The dual alpha ln y - q ln(q / y) - alpha, where q = y - alpha is the predicted mean."""
        q, counted = np.maximum(y - alpha, 0), np.where(y > 0, y, 1)
        near = abs(alpha) < y / 2
        logs = np.log(np.where(q > 0, q, 1)) - np.log(counted)
        logs[near] = np.log1p(-alpha[near] / y[near])
        return np.asarray(alpha * np.log(counted) - (q * logs + alpha))


@dataclass(frozen=True, eq=False)
class Tabulated(ShiftedLoss):
    """A custom loss minus its floor.

    The floor is interpolated between its values `floors` at the targets `knots`, so it is not a
    true lower bound.
    """

    knots: Any = None
    floors: Any = None
    _targets, _has_dual = "any", False

    def _pointwise(self) -> LossFunction:
        floor = None if self.floors is None else self._floor
        return LossFunction(self.loss._pointwise().function, floor, trials=True)

    def _floor(self, y: Array) -> Array:
        total = np.zeros(len(y))
        for o in range(0 if self.floors is None else y.shape[1]):
            total += np.interp(y[:, o], self.knots[:, o], self.floors[:, o])
        return total

    def _dual(self, alpha: Array, y: Array) -> Array:
        return self.loss._dual(alpha, y)


def _mean_floor(rows: Rows, loss: ShiftedPoisson | Tabulated) -> float:
    parts = (rows[block] for block in rows.blocks())
    return sum(dot(part.p, loss._floor(part.y)) for part in parts)


def _deviance(problem: Problem) -> ShiftedPoisson:
    mean = problem.moments.mean
    if problem.trend and not (mean > 0).all():
        raise ValueError(
            f"{f'y[:, {mean.argmin()}]' if problem.outputs else 'y'} is 0 in all the rows of "
            "positive weight, so the poisson loss has no best intercept; it needs a positive count"
        )
    level = np.log(mean) if problem.trend else np.zeros(problem.k)
    return ShiftedPoisson(
        problem.loss, level, dot(mean, (_RELATIVE_ROUNDING * (1 + abs(level))) ** 2)
    )


def _tabulated(problem: Problem) -> Tabulated:
    sample = fixed_sample(problem.rows, _SAMPLE_ROWS)[:]
    # The extremes are added, because a sample can miss a rare class.
    y = np.vstack([sample.y, problem.moments.low, problem.moments.high])
    p = np.append(sample.p, [1 / _SAMPLE_ROWS] * 2)
    function = problem.loss._pointwise()
    level = np.zeros(problem.k)
    zero = np.zeros(y.shape)
    function.terms(zero, y)  # this call only validates the function
    if problem.trend:
        level, found = best_shift(function, zero, y, p)
        level = np.where(found, level, 0)
    values, _, curvatures = problem.loss._pointwise().terms(zero + level, y)
    _, least, found = minima(lambda f: function.explored(f, y), zero + level)
    floors = np.where(found, least, values)  # V need not be bounded below
    noise = dot(
        p,
        (_RELATIVE_ROUNDING * abs(floors) + curvatures * (_RELATIVE_ROUNDING * level) ** 2).sum(
            axis=1
        ),
    )
    loss = Tabulated(problem.loss, level, noise)
    if abs(floors).max() <= _NEGLIGIBLE_FLOOR_SHARE * dot(p, values.sum(axis=1)):
        return loss
    order = np.argsort(y, axis=0)
    knots, floors = (np.take_along_axis(a, order, axis=0) for a in (y, floors))
    return replace(loss, knots=knots, floors=floors)


def best_shift(function: LossFunction, f: Array, y: Array, p: Array) -> tuple[Array, Array]:
    """For each output, the constant b that minimises the loss of f + b, and whether it exists."""

    def means(shift: Array) -> Terms:
        values, slopes, curvatures = (
            np.einsum("i,ij", p, a) for a in function.explored(f + shift, y)
        )
        return values, slopes, curvatures

    shift, _, found = minima(means, np.zeros(y.shape[1]))
    return shift, found


def tangents(problem: Problem, rows: Rows, g: Array, b: Array) -> tuple[Array, Array]:
    """Feasible multipliers alpha for the predictions g + b, and each row's dual value psi(alpha).

    This needs no formula for the dual: alpha = -dV/df at any f is feasible, and psi(alpha) is then
    V + alpha f. With an intercept, f is first shifted so that the multipliers have a weighted sum
    of zero. The term alpha b then adds nothing to the sum over the rows, so psi leaves it out.
    """
    function = problem.loss._pointwise()
    shift, found = np.zeros(problem.k), np.array(True)
    if problem.trend:
        shift, found = best_shift(function, g + b, rows.y, rows.p)
    values, slopes, _ = function.evaluate(g + b + shift, rows.y)
    psi = values - (slopes * (g + shift)).sum(axis=1)
    return -slopes, psi if found.all() else np.full(len(psi), -np.inf)
