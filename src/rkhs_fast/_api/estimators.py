"""What an estimator's `fit` does once it holds arrays: choose, solve and calibrate.

`fit_regression` and `fit_classes` build one problem. They choose its kernel and reg, solve it, and
then turn its left-out predictions into error bars or probabilities.
"""

import numbers
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from .._data import Monitor, Problem, Settings, Trend
from .._data.rows import fixed_sample
from .._data.validation import as_problem
from .._local.fit import solve_local
from .._local.planning import all_records, is_local, plan_for, select_locally
from .._model import FitInfo, KernelModel, LocalModel, Model
from .._model.model import importances
from .._model.one_vs_one import pair_matrix, worst_margins
from .._native.types import Array, Points
from .._runtime.arrays import is_dense
from .._runtime.clock import Clock
from .._runtime.frames import Names
from .._runtime.scalars import as_count, as_generator
from .._selection.error_bars import ErrorBars, fit_error_bars, warn_of_outliers
from .._selection.judge import Candidate
from .._selection.leave_one_out import LeftOut, left_out_of_model
from .._selection.probabilities import biases_help, calibrated
from .._selection.records import Records, draw_records, has_labels
from .._selection.search import TUNING_TIME_SHARE, select_model
from .._selection.trials import Request, SearchLog
from ..kernels import Gaussian, Kernel
from ..losses import Logistic, Loss, Quantile, Softmax
from .exact import exact_model
from .outputs import OutputPart, as_regs, joined, one_reg, rescaled, shifted
from .running import Controls, check_penalised
from .tune import as_groups
from .units import UnitOptions, units_model

#: The fit gets this share of the time left. The rest is for error bars or probabilities.
_FITTING_TIME_SHARE = 0.85
#: Feature importances are computed from about this many kernel values.
_IMPORTANCE_WORK = 1 << 23
#: A local model's gradient at one row takes as long as this many of them.
_LOCAL_GRADIENT_WORK = 1 << 15
_MIN_IMPORTANCE_ROWS = 32
_MAX_IMPORTANCE_ROWS = 1024
#: An n-unit model is calibrated by the left-out predictions of this many rows.
_CALIBRATION_ROWS = 2000
#: If the time is already up, calibration uses only this many rows.
_LATE_CALIBRATION_ROWS = 256


class Recipe(NamedTuple):
    """An estimator's parameters. A `kernel` of None and a `reg` of "auto" are left to the fit."""

    kernel: Kernel | None
    reg: Any
    loss: Loss
    trend: Trend
    max_norm: Any
    solver: str
    #: None for an exact model. A local model reads only its `n_units`.
    units: UnitOptions | None
    #: "local", "exact", or "auto" if the number of rows is to decide between them.
    method: str
    controls: Controls
    clock: Clock
    feature_names: Names
    target_names: Names


class Fitted(NamedTuple):
    """A fitted model, with the other results that an estimator exposes as attributes."""

    model: Model
    reg: Any
    n_iter: int
    #: None if the model has no gradient.
    importances: Array | None


def fit_regression(
    recipe: Recipe, X: Any, y: Any, weight: Any, groups: Any
) -> tuple[Fitted, ErrorBars | None]:
    """The fitted model, with error bars if the loss is a function of the residual."""
    fit = _EstimatorFit(recipe, X, y, weight, groups)
    problem, loss = fit.problem, recipe.loss
    kernel, reg, freedom = fit.choose(own_regs=True)
    shares_centers = recipe.units is not None and problem.k > 1 and recipe.kernel is None
    model: Model
    if fit.is_local:
        model = fit.solve_locally(kernel, reg)
    elif shares_centers and loss._quadratic and fit.is_unbounded:
        # The outputs are standardised, so that none counts for more because of its units.
        sizes = np.sqrt(np.where(problem.spread > 0, problem.spread, 1))
        model = fit.solve(fit.problem_of(X, y / sizes, weight), kernel, reg)
        model = rescaled(model, problem, sizes)
    else:
        model = fit.solve(problem, kernel, reg)
    fitted = fit.described(model, reg, [model.info])
    if loss._targets != "values":
        return fitted, None
    left, rows = fit.left_out(fitted)
    chosen = problem.reg_is_open and not np.ndim(recipe.reg)
    if loss._quadratic and chosen:
        warn_of_outliers(left.sample, left.f, problem)
    if isinstance(loss, Quantile) and chosen and problem.trend:
        # A quantile fit passes through some of its own rows, so more new rows than training rows
        # fall beyond it. The left-out residuals correct the intercept for that.
        shift = loss._constant(left.sample.y - left.f, left.sample.p)
        model, left = shifted(model, problem, shift), left._replace(f=left.f + shift)
    return fitted._replace(model=model), fit_error_bars(model, left, problem, freedom, rows)


def fit_classes(
    recipe: Recipe, X: Any, y: Any, weight: Any, groups: Any, *, pairwise: bool
) -> tuple[Fitted, float, Any]:
    """The model, with the slope and the biases that turn its scores into probabilities.

    y holds a sign for each class, or under softmax a probability. With `pairwise` the model has an
    output for each pair of classes instead.
    """
    fit = _EstimatorFit(recipe, X, y, weight, groups)
    kernel, reg, _ = fit.choose(own_regs=False)
    k, rows = fit.problem.k, None
    assert not (pairwise and fit.is_local)
    model: Model
    if pairwise:
        model, rows, infos = _fit_pairs(fit, X, y.argmax(axis=1), weight, kernel, reg)
    else:
        model = (
            fit.solve_locally(kernel, reg) if fit.is_local else fit.solve(fit.problem, kernel, reg)
        )
        infos = [model.info]
    fitted = fit.described(model, reg, infos)
    if gives_log_odds(recipe.loss):
        return fitted, 1.0, 0.0
    (sample, f, _), _ = fit.left_out(fitted, rows, pair_matrix(k) if pairwise else None)
    margins = worst_margins(f, k) if pairwise else f
    slope, bias, *_ = calibrated(margins, sample.y > 0, sample.p, sample.counts.sum())
    if fit.is_local and recipe.trend and biases_help(f, sample, slope, bias):
        # Scores that are shrunk toward the common class would never predict a rare one.
        shift = (bias if k > 1 else bias[1:] - bias[0]) / slope
        return fitted._replace(model=shifted(model, fit.problem, shift)), slope, 0.0
    return fitted, slope, bias


def gives_log_odds(loss: Any) -> bool:
    return loss in ("logistic", "softmax", Logistic(), Softmax())


class _EstimatorFit:
    """The steps that regression and classification share."""

    def __init__(self, recipe: Recipe, X: Any, y: Any, weight: Any, groups: Any) -> None:
        self.recipe = recipe
        self.problem = self.problem_of(X, y, weight)
        self._groups = as_groups(groups, self.problem)
        #: The rows from which the kernel was chosen, which calibration can use again.
        self._sample: Records | None = None
        units = recipe.units or UnitOptions()
        self.is_local = is_local(recipe.method, self.problem.rows.shape[0])
        self._rng = as_generator(recipe.controls.random_state)
        #: For a local model, all the records, and then its left-out predictions.
        self._records: Records | None = None
        self._left: LeftOut | None = None
        if self.is_local:
            check_penalised(self.problem)
            rest = recipe.kernel, recipe.clock, self._rng, self._groups
            self._records = all_records(self.problem, *rest)
        #: Whether neither the norm nor the excess has a bound, which would tie outputs together.
        self.is_unbounded = recipe.max_norm is None and units.max_excess is None

    def problem_of(self, X: Any, y: Any, weight: Any) -> Problem:
        recipe = self.recipe
        problem = as_problem(
            X,
            y,
            Gaussian() if recipe.kernel is None else recipe.kernel,
            reg=one_reg(recipe.reg),
            loss=recipe.loss,
            sample_weight=weight,
            intercept=recipe.trend,
            max_norm=recipe.max_norm,
        )
        return problem.but(feature_names=recipe.feature_names, target_names=recipe.target_names)

    def choose(self, *, own_regs: bool) -> Candidate:
        """The kernel and reg, from the data where the recipe leaves them open."""
        recipe, problem, units = self.recipe, self.problem, self.recipe.units
        reg: Any = as_regs(recipe.reg, problem) if problem.reg_is_open else problem.reg
        learns = units is not None and bool(units.learn_scale)
        if recipe.kernel is not None and (reg is not None or learns):
            return Candidate(recipe.kernel, "auto" if reg is None else reg)
        n_units = None if units is None else problem.rows.shape[0]
        if self.is_local:
            n_units = None
        elif units is not None and isinstance(units.n_units, numbers.Integral):
            n_units = max(int(units.n_units), 1)
        own_regs = own_regs and self.is_unbounded and not learns
        request = Request.of(
            problem, recipe.kernel, reg, n_units=n_units, matrix=not learns, own_regs=own_regs
        )
        if self._records is None:
            log = SearchLog(Clock(TUNING_TIME_SHARE * recipe.clock.left))
            choice = select_model(problem, request, self._rng, log, self._groups)
        else:
            choice = select_locally(self._records, request, self._rng, recipe.clock)
        best, freedom, self._sample = choice
        # If the fit goes on to learn the kernel, it must choose reg again to suit that kernel.
        return Candidate(best.kernel, "auto" if learns and reg is None else best.reg, freedom)

    def solve(
        self, problem: Problem, kernel: Kernel, reg: Any, seconds: float | None = None
    ) -> KernelModel:
        recipe = self.recipe
        clock = Clock(_FITTING_TIME_SHARE * recipe.clock.left if seconds is None else seconds)
        problem = problem.but(kernel=kernel, reg=one_reg(reg))
        if recipe.units is None:
            return exact_model(problem, reg, recipe.controls, clock, recipe.solver)
        return units_model(problem, reg, recipe.controls, clock, recipe.units)

    def solve_locally(self, kernel: Kernel, reg: Any) -> LocalModel:
        assert self._records is not None
        recipe, problem = self.recipe, self.problem.but(kernel=kernel)
        clock = Clock(_FITTING_TIME_SHARE * recipe.clock.left)
        clock.cut_short = recipe.clock.cut_short
        n_units = None if recipe.units is None else as_count(recipe.units.n_units, "n_units")
        settings = Settings(self._rng, Monitor(problem), clock=clock)
        plan = plan_for(problem, n_units)
        model, self._left = solve_local(problem, self._records, reg, plan, settings)
        return model

    def described(self, model: Model, reg: Any, infos: list[FitInfo | None]) -> Fitted:
        """The model with its reported results. `infos` are the records of the solves behind it."""
        n_iter = max(1, *(info.n_iter for info in infos if info))
        found = None
        if model.kernel._differentiable and is_dense(model.centers):
            k = np.size(model.intercept)
            work = _LOCAL_GRADIENT_WORK if isinstance(model, LocalModel) else model.n_units
            count = np.clip(
                _IMPORTANCE_WORK // (k * work + 1), _MIN_IMPORTANCE_ROWS, _MAX_IMPORTANCE_ROWS
            )
            if is_dense((rows := fixed_sample(self.problem.rows, int(count))).X):
                found = importances(model.predict_gradient, rows.X, rows.p, k)
        return Fitted(model, model.info.reg if model.info else reg, n_iter, found)

    def left_out(
        self, fitted: Fitted, rows: Array | None = None, mixing: Array | None = None
    ) -> tuple[LeftOut, Array | None]:
        """What the model would have predicted for each of its own rows, had that row been left out.

        The second result holds the indices of the rows that are an exact model's centres, or is
        None. For a model without `info`, pass those indices as `rows`, in the numbering of the
        caller's X. `mixing` is the matrix that turned y into the model's targets, if there was one.
        """
        recipe, problem, sample, model = self.recipe, self.problem, self._sample, fitted.model
        if isinstance(model, LocalModel):
            assert self._left is not None
            return self._left, None
        (m, d), info = problem.rows.shape, model.info
        late = info.stop_reason == "time" if info else recipe.clock.cut_short
        regs = np.full(np.size(model.intercept), info.effective_reg if info else fitted.reg)
        # A singular K leaves the weights to a few rows, which stand for the others.
        singular = (info and info.solver == "pivoted") or model.kernel._dimension(d) <= m
        rows = info.center_indices if info else rows
        if recipe.units is not None or late or singular or rows is None:
            rows, m = None, _LATE_CALIBRATION_ROWS if late else _CALIBRATION_ROWS
        elif problem.counted is not None:
            rows = np.flatnonzero(problem.counted).searchsorted(rows)
        rng, labels = np.random.default_rng(0), has_labels(problem)
        if sample is None or (rows is not None and sample.share < 1):
            sample = draw_records(
                problem.rows, m, rng, recipe.kernel, labels=labels, groups=self._groups
            )
        sample = sample if rows is not None else sample.thinned(m, rng)
        return left_out_of_model(model, problem, sample, regs, rows, mixing), rows


def _fit_pairs(
    fit: _EstimatorFit, X: Points, labels: Array, weight: Array | None, kernel: Kernel, reg: float
) -> tuple[KernelModel, Array, list[FitInfo | None]]:
    """Fit a one-against-one classifier, with an output for each pair of classes.

    Returns the joined model, the rows that are its centres, and each pair's `info`. Each pair's
    loss keeps its share of the whole, so all pairs have the same C.
    """
    totals = np.bincount(labels, weight)
    pairs = list(combinations(range(len(totals)), 2))
    clock = fit.recipe.clock
    fitting = clock.part(_FITTING_TIME_SHARE)
    parts, infos = [], []
    for output, (first, second) in enumerate(pairs):
        rows = np.flatnonzero((labels == first) | (labels == second))
        signs = np.where(labels[rows, None] == second, 1.0, -1.0)
        problem = fit.problem_of(X[rows], signs, None if weight is None else weight[rows])
        own_reg = reg * (totals.sum() / (totals[first] + totals[second]))
        model = fit.solve(problem, kernel, own_reg, fitting.left / (len(pairs) - output))
        clock.cut_short |= bool(model.info and model.info.stop_reason == "time")
        parts.append(OutputPart.of(model, [output], rows))
        infos.append(model.info)
    used = np.unique(np.concatenate([part.rows for part in parts]))
    return joined(kernel, X, parts, len(parts))._named(fit.recipe.feature_names), used, infos
