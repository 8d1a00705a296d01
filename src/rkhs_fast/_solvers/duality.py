"""From multipliers alpha to a number that E cannot be below.

For any feasible alpha, with s the RKHS norm of sum_i p_i alpha_i K(., x_i),

    E(f) >= sum_i p_i psi(alpha_i) - max over |f| of (s |f| - reg |f|^2).

Over the span of some centres, s is the norm of that function's projection. Multipliers may come
from anywhere: they are made feasible here.
"""

import math
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows
from .._data.problem import Multipliers
from .._linalg.dense import dot
from .._native.types import Array
from .._runtime import threads
from .._runtime.arrays import FLOAT64
from ..losses import Loss


def sides(rows: Rows, loss: Loss, alpha: Array) -> Array:
    """The means of alpha's positive and negative parts, once it is within its box."""
    alpha = loss._feasible(alpha, rows.y)
    return np.array([np.einsum("i,ij", rows.p, np.maximum(s * alpha, 0)) for s in (1, -1)])


class Repair(NamedTuple):
    """Makes any rows' multipliers feasible. An intercept also needs them to sum to zero."""

    loss: Loss
    totals: Array | None  # of `sides`, if there is an intercept
    mean: Array  # of y
    offset: Array

    @classmethod
    def of(cls, problem: Problem, multipliers: Multipliers | Array) -> "Repair":
        """An array has a row for each of the problem's."""
        totals = problem.rows.sum(_sides, problem.loss, multipliers) if problem.trend else None
        return cls(problem.loss, totals, problem.moments.mean, problem.offset)

    def __call__(self, rows: Rows, alpha: Array) -> Array:
        alpha = self.loss._feasible(alpha, rows.y)
        if self.totals is None:
            return alpha
        return self.loss._balanced(alpha, rows.y, self.totals[0], self.totals[1], self.mean)

    def psi(self, rows: Rows, alpha: Array) -> float:
        """Of multipliers already repaired, which sum to zero wherever there is an offset."""
        return float(np.sum(rows.p[:, None] * self.loss._dual(alpha, rows.y - self.offset)))


def _sides(rows: Rows, loss: Loss, multipliers: Multipliers | Array) -> Array:
    if not callable(multipliers):
        return sides(rows[:], loss, multipliers)
    parts = (rows[block] for block in rows.blocks())
    return np.asarray(sum(sides(part, loss, multipliers(part)) for part in parts))


def best_gain(problem: Problem, s: float) -> float:
    """The largest s |f| - reg |f|^2 that `max_norm` allows."""
    norm = min(s / (2 * problem.reg) if problem.reg else math.inf, problem.max_norm or math.inf)
    return norm * (s - problem.reg * norm) if s else 0.0


class SpanSums(NamedTuple):
    """Means over the rows, for a bound over the span of the multipliers' centres."""

    psi: float
    pulls: Array  # of alpha K(x, centers)
    value: float  # of V at the multipliers' function f
    #: These two are taken before alpha's repair. Of V + alpha f - psi(alpha):
    slack: float
    #: And the pulls, with the mean of alpha as a last row.
    raw: Array


def span_sums(problem: Problem, multipliers: Multipliers) -> SpanSums:
    return problem.rows.sum(_span_sums, multipliers, Repair.of(problem, multipliers))


def _span_sums(rows: Rows, multipliers: Multipliers, repair: Repair) -> SpanSums:
    columns, W = multipliers.function._prepared(FLOAT64)
    k, idle = W.shape[1], np.hstack([W, W])

    def term(block: slice) -> SpanSums:
        part = rows[block]
        f = multipliers.function.predict(part.X)
        alpha = repair(part, raw := multipliers(part, f))
        values = repair.loss._pointwise().evaluate(f, part.y)[0]
        value, psi = dot(part.p, values), repair.psi(part, raw)
        slack = value + dot(part.p[:, None] * raw, f - repair.offset) - psi
        sums = columns.pairing(part.X, part.p[:, None] * np.hstack([alpha, raw]), idle, ["weights"])
        both = np.vstack([sums.d_weights, sums.d_intercept])
        return SpanSums(repair.psi(part, alpha), both[:-1, :k], value, slack, both[:, k:])

    return threads.add_up(term, rows.blocks(), parallel=False)


def span_bound(problem: Problem, sums: SpanSums, features: Array) -> float:
    """`features` are the pulls in an orthonormal basis of the span."""
    return sums.psi - best_gain(problem, math.sqrt(dot(features, features)))
