"""Lower bounds on the objective E from multipliers alpha, by weak Fenchel duality.

For any feasible alpha, with s the RKHS norm of sum_i p_i alpha_i K(., x_i) and psi the loss's dual,

    E(f) >= sum_i p_i psi(alpha_i) - max over |f| of (s |f| - reg |f|^2).

For a bound over the span of some centres, s is the norm of that function's projection on the span.
The multipliers may come from anywhere, because `Repair` makes them feasible.
"""

import math
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows, Trend
from .._data.problem import Multipliers
from .._linalg.dense import dot, matmul
from .._model import KernelModel
from .._native.types import Array
from .._runtime import threads
from .._runtime.arrays import FLOAT64
from ..losses import Loss


class Repair(NamedTuple):
    """Makes the multipliers of any block of rows feasible.

    They are clipped to the loss's box. They are also made orthogonal to any trend, so that with an
    intercept their weighted sum over all the rows is zero.
    """

    loss: Loss
    #: The `signed_means` of all the rows, or None if there is no intercept.
    totals: Array | None
    mean: Array  # of y
    offset: Array
    #: For a polynomial trend, the part of the multipliers that lies in it.
    polynomial: KernelModel | None = None

    @classmethod
    def of(cls, problem: Problem, multipliers: Multipliers | Array) -> "Repair":
        """If `multipliers` is an array, it must have a row for each row of the problem."""
        trend = problem.trend
        if trend.monomials is not None:  # the loss is then the square, which has no box
            part = matmul(trend.precision, problem.rows.sum(_trend_sums, trend, multipliers))
            none = np.empty((0, problem.rows.shape[1])), part[:0]
            function = KernelModel(problem.kernel, *none, part[0], trend=trend.polynomial(part))
            return cls(problem.loss, None, problem.moments.mean, problem.offset, function)
        totals = (
            problem.rows.sum(_total_signed_means, problem.loss, multipliers)
            if problem.trend
            else None
        )
        return cls(problem.loss, totals, problem.moments.mean, problem.offset)

    def __call__(self, rows: Rows, alpha: Array) -> Array:
        alpha = self.loss._feasible(alpha, rows.y)
        if self.polynomial is not None:
            return np.asarray(alpha - self.polynomial._values(rows.X))
        if self.totals is None:
            return alpha
        return self.loss._balanced(alpha, rows.y, self.totals[0], self.totals[1], self.mean)

    def psi(self, rows: Rows, alpha: Array) -> float:
        """sum_i p_i psi(alpha_i), for multipliers that are already repaired.

        The offset can be taken off y, because repaired multipliers sum to zero if there is one.
        """
        return float(np.sum(rows.p[:, None] * self.loss._dual(alpha, rows.y - self.offset)))


def signed_means(rows: Rows, loss: Loss, alpha: Array) -> Array:
    """The means of alpha's positive and negative parts, after clipping alpha to its box."""
    alpha = loss._feasible(alpha, rows.y)
    return np.array([np.einsum("i,ij", rows.p, np.maximum(s * alpha, 0)) for s in (1, -1)])


def _total_signed_means(rows: Rows, loss: Loss, multipliers: Multipliers | Array) -> Array:
    if not callable(multipliers):
        return signed_means(rows[:], loss, multipliers)
    parts = (rows[block] for block in rows.blocks())
    return np.asarray(sum(signed_means(part, loss, multipliers(part)) for part in parts))


def _trend_sums(rows: Rows, trend: Trend, multipliers: Multipliers | Array) -> Array:
    """H'P alpha."""

    def term(block: slice) -> Array:
        part = rows[block]
        alpha = multipliers(part) if callable(multipliers) else multipliers[block]
        return matmul(trend.basis(part.X).T, part.p[:, None] * alpha)

    return threads.add_up(term, rows.blocks(), parallel=False)


def best_gain(problem: Problem, s: float) -> float:
    """The largest value of s |f| - reg |f|^2 that `max_norm` allows."""
    norm = min(s / (2 * problem.reg) if problem.reg else math.inf, problem.max_norm or math.inf)
    return norm * (s - problem.reg * norm) if s else 0.0


class SpanSums(NamedTuple):
    """Weighted means over the rows, for a bound over the span of the multipliers' centres."""

    #: The mean of psi(alpha).
    psi: float
    #: The mean of alpha K(x, centers).
    products: Array
    #: The mean loss V of the function f from which the multipliers come.
    value: float
    #: The mean of V + alpha f - psi(alpha), for alpha before its repair.
    slack: float
    #: The `products` for alpha before its repair, with the mean of that alpha as a last row.
    raw_products: Array


def span_bound(problem: Problem, sums: SpanSums, features: Array) -> float:
    """A lower bound on E over the span of the centres.

    `features` is `sums.products`, expressed in an orthonormal basis of that span.
    """
    return sums.psi - best_gain(problem, math.sqrt(dot(features, features)))


def span_sums(problem: Problem, multipliers: Multipliers) -> SpanSums:
    return problem.rows.sum(_span_sums, multipliers, Repair.of(problem, multipliers))


def _span_sums(rows: Rows, multipliers: Multipliers, repair: Repair) -> SpanSums:
    columns, W = multipliers.function._prepared(FLOAT64)
    k = W.shape[1]
    unused_weights = np.hstack([W, W])  # the gradients in the weights do not depend on these

    def term(block: slice) -> SpanSums:
        part = rows[block]
        f = multipliers.function.predict(part.X)
        alpha = repair(part, raw := multipliers(part, f))
        values = repair.loss._pointwise().evaluate(f, part.y)[0]
        value, psi = dot(part.p, values), repair.psi(part, raw)
        slack = value + dot(part.p[:, None] * raw, f - repair.offset) - psi
        sums = columns.pairing(
            part.X, part.p[:, None] * np.hstack([alpha, raw]), unused_weights, ["weights"]
        )
        both = np.vstack([sums.d_weights, sums.d_intercept])
        return SpanSums(repair.psi(part, alpha), both[:-1, :k], value, slack, both[:, k:])

    return threads.add_up(term, rows.blocks(), parallel=False)
