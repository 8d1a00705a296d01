"""`Problem`, which a solver is given, and `Solution`, which it returns.

`Problem.model` turns a solution into the `KernelModel` that the caller gets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._model import FitInfo, KernelModel, PolynomialTrend
from .._native.types import Array, Points
from .._runtime.arrays import FLOAT64, as_matrix, clean
from .._runtime.deferred import cached_property
from .._runtime.frames import Names
from ..kernels import Kernel
from ..kernels._columns import LossSums
from ..kernels._completion import uncompleted
from ..losses import Loss, _short_form
from .rows import Moments, Rows, Source, moments
from .trend import Trend

#: This stands for a reg that is still to be chosen. It is NaN, so that any use by mistake shows.
UNCHOSEN_REG = math.nan
#: What a polynomial leaves of y may be mere rounding, against which no error could be small. So its
#: variance is taken to be at least this share of y's.
_MIN_LEFT = 1e-14


class Multipliers(NamedTuple):
    """A rule that computes the dual multipliers of any rows, so that they need not be stored.

    They are -dV/df at `function`, or with a `step`, at function + step to first order.
    """

    loss: Loss
    function: KernelModel
    step: KernelModel | None = None

    def __call__(self, rows: Rows, f: Array | None = None) -> Array:
        f = self.function.predict(rows.X) if f is None else f
        _, slopes, curvatures = self.loss._pointwise().evaluate(f, rows.y)
        if self.step is None:
            return np.asarray(-slopes)
        return self.loss._feasible(-slopes - curvatures * self.step.predict(rows.X), rows.y)


@dataclass(frozen=True)
class Solution:
    """A solver's result, or a starting point for one.

    The fields that `FitInfo` also has mean the same as there. `weights` is always a matrix.
    """

    kernel: Kernel
    centers: Points
    weights: Array
    intercept: Array
    objective: float
    reg: float  # the reg with which `objective` was computed
    solver: str
    stop_reason: str = "tolerance"
    effective_reg: float | None = None
    rank: int | None = None
    center_indices: Array | None = None
    residual: float | None = None
    gap: float | None = None
    #: If `gap` is over the whole RKHS, this is an array with a row for each row of the problem.
    #: Otherwise it is a rule that computes them.
    multipliers: Array | Multipliers | None = None
    excess: float | None = None
    jitter: float = 0.0
    #: Solvers leave this False. Only the separate check of the result sets it.
    converged: bool = False
    #: Whether the centres are so nearly dependent that their Hessian needed orthonormal features.
    whitened: bool = False
    #: Why the answer is not quite the one asked for.
    caveat: str | None = None
    #: E's gradients here, if they were asked for.
    sums: LossSums | None = None
    #: For an exact fit, this is K times the weights on every row, as the solver computed it.
    fitted: Array | None = None
    #: The trend beyond the intercept, if the problem has monomials.
    polynomial: PolynomialTrend | None = None

    def but(self, **changes: Any) -> "Solution":
        """A changed copy. What was measured at one function is not carried over to another."""
        assert changes.keys() <= vars(self).keys()
        stale = not changes.keys().isdisjoint(("kernel", "centers", "weights", "intercept", "reg"))
        # Solvers do this at every step, and `dataclasses.replace` takes five times as long.
        copy = object.__new__(Solution)
        vars(copy).update(
            vars(self), **({"sums": None, "fitted": None} | changes if stale else changes)
        )
        return copy

    @property
    def penalty(self) -> float:
        """The reg at which the weights are optimal without a constraint."""
        return (self.effective_reg or self.reg) + self.jitter

    def function(self) -> KernelModel:
        """The function as a model with a matrix of weights, and without `info` or names."""
        return KernelModel(
            self.kernel, self.centers, self.weights, self.intercept, trend=self.polynomial
        )


def added(first: PolynomialTrend | None, second: PolynomialTrend | None) -> PolynomialTrend | None:
    """The sum of two polynomials in the same coordinates."""
    if first is None or second is None:
        return first or second
    return first._with(as_matrix(first.coefficients) + as_matrix(second.coefficients))


def with_kernel(solution: Solution, kernel: Kernel, trend: Trend) -> Solution:
    """The same function under a kernel that differs from its own only by the trend's polynomials.

    The difference goes to the trend. It is 0 if the weights are orthogonal to those polynomials.
    """
    X, W = solution.centers[:1], clean(solution.weights)
    if (monomials := trend.monomials) is not None:
        images = np.random.default_rng(0).standard_normal((4 * trend.size, len(monomials.origin)))
        X = monomials.origin + images @ np.linalg.pinv(monomials.axes)
    if not len(W):
        return solution.but(kernel=kernel)
    old, new = (each._columns(solution.centers).product(X, W) for each in (solution.kernel, kernel))
    change = trend.on(X, np.ones(len(X))).coefficients(old - new)
    polynomial = added(solution.polynomial, trend.polynomial(change))
    return solution.but(
        kernel=kernel, intercept=solution.intercept + change[0], polynomial=polynomial
    )


@dataclass(frozen=True)
class Problem:
    """Minimise E = sum_i p_i V(f(x_i) + b, y_i) + reg |f|^2, with |f| at most `max_norm`.

    V is the loss, p holds the rows' weights, which sum to 1, and b is the trend.
    """

    rows: Source
    kernel: Kernel
    loss: Loss
    reg: float  # UNCHOSEN_REG until it is chosen, if it is left to the fit
    trend: Trend
    max_norm: float | None
    outputs: tuple[int, ...]  # y.shape[1:]
    weighted: bool
    moments: Moments
    #: This mask marks which of the caller's rows are in `rows`. It is None if all of them are.
    counted: Array | None = None
    #: The caller's E exceeds the one that solvers see by this constant; see loss_floor.py.
    floor: float = 0.0
    feature_names: Names = None
    target_names: Names = None
    #: This has been taken out of y, and is added to the model again.
    polynomial: PolynomialTrend | None = None

    def but(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    def at(self, solution: Solution) -> "Problem":
        """The problem with the solution's kernel and reg, for a fit that chooses them."""
        return self.but(kernel=solution.kernel, reg=solution.reg)

    def less(self, polynomial: PolynomialTrend | None) -> "Problem":
        """The problem with a polynomial of its trend taken out of y."""
        if polynomial is None:
            return self
        rows = self.rows.less(polynomial._values)
        left = moments(rows)
        left = left._replace(variance=np.maximum(left.variance, _MIN_LEFT * self.moments.variance))
        return self.but(rows=rows, moments=left, polynomial=added(self.polynomial, polynomial))

    def allows(self, solution: Solution) -> bool:
        return self.max_norm is None or solution.function().rkhs_norm() <= self.max_norm

    @property
    def reg_is_open(self) -> bool:
        return math.isnan(self.reg)

    @property
    def k(self) -> int:
        """The number of outputs."""
        return self.outputs[0] if self.outputs else 1

    @cached_property
    def offset(self) -> Array:
        """A first guess at the intercept. Subtracting it keeps a large mean from costing digits."""
        if not (self.trend and self.loss._targets == "values"):
            return np.zeros(self.k)
        _, _, low, high = self.moments
        return np.where(
            high - low <= 2 * self.loss._epsilon, low + (high - low) / 2, self.moments.mean
        )

    @property
    def level(self) -> Array:
        """The constant that a fit starts from."""
        return self.offset if self.loss._level is None else self.loss._level

    @cached_property
    def spread(self) -> Array:
        """The mean square of each output about `offset`."""
        spread: Array = self.moments.variance + (self.moments.mean - self.offset) ** 2
        return spread

    @cached_property
    def scale(self) -> float:
        """The size of the residuals before any fit."""
        return float(np.sqrt(self.spread.mean())) or 1.0

    def start_from(self, model: KernelModel) -> Solution:
        """A model's function as a starting point, whose objective is not known."""
        centers, weights = self.kernel._own(model.centers, FLOAT64), clean(as_matrix(model.weights))
        intercept = self.trend.constant_part(np.full(self.k, model.intercept, FLOAT64))
        start = Solution(self.kernel, centers, weights, intercept, np.inf, self.reg, "")
        if (info := model.info) is None:
            return start
        bounded = info.effective_reg if self.max_norm is not None else None
        return start.but(solver=info.solver, effective_reg=bounded)

    def constant(self, like: Points) -> Solution:
        """The function without units, as a starting point. `like` is any matrix of points."""
        weights = np.empty((0, self.k))
        return Solution(self.kernel, like[:0], weights, self.level, np.inf, self.reg, "")

    def model(self, solution: Solution, history: Sequence[float] = ()) -> KernelModel:
        """The caller's model for this solution, with its `FitInfo` and names."""
        s = self._in_callers_rows(solution)
        if self.trend.needed:
            s = with_kernel(s, uncompleted(s.kernel), self.trend)
        assert not isinstance(s.multipliers, Multipliers)
        info = FitInfo(
            loss=_short_form(self.loss),
            reg=float(s.reg),
            effective_reg=float(s.reg if s.effective_reg is None else s.effective_reg),
            intercept=bool(self.trend),
            max_norm=self.max_norm,
            weighted=self.weighted,
            objective=float(s.objective + self.floor),
            converged=s.converged,
            stop_reason=s.stop_reason,
            n_iter=len(history),
            solver=s.solver,
            rank=len(s.weights) if s.rank is None else s.rank,
            jitter=s.jitter,
            history=tuple(value + self.floor for value in history),
            center_indices=s.center_indices,
            residual=s.residual,
            gap=s.gap,
            multipliers=None if s.multipliers is None else self._shaped(s.multipliers),
            excess=s.excess,
        )
        intercept = s.intercept.reshape(self.outputs)
        return KernelModel(
            s.kernel,
            s.centers,
            self._shaped(s.weights),
            intercept,
            trend=added(self.polynomial, s.polynomial),
            info=info,
            feature_names=self.feature_names,
            target_names=self.target_names,
        )

    def _in_callers_rows(self, solution: Solution) -> Solution:
        """The solution with its multipliers and centre indices in terms of the caller's rows.

        A rule for the multipliers is evaluated if the rows are in memory, and otherwise dropped.
        """
        if isinstance(rule := solution.multipliers, Multipliers):
            stored = isinstance(self.rows, Rows) and not self.rows.mapped
            alpha = rule(self.rows.in_memory("")[:]) if stored else None
            solution = solution.but(multipliers=alpha)
        if self.counted is None:
            return solution
        if solution.center_indices is not None:
            indices = np.flatnonzero(self.counted)[solution.center_indices]
            solution = solution.but(center_indices=indices)
        if isinstance(solution.multipliers, np.ndarray):
            multipliers = np.zeros((len(self.counted), self.k))
            multipliers[self.counted] = solution.multipliers
            solution = solution.but(multipliers=multipliers)
        return solution

    def _shaped(self, matrix: Array) -> Array:
        return matrix.reshape(len(matrix), *self.outputs)
