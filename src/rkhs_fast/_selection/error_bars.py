"""Error bars: how far a new y may be from a model's prediction, calibrated on left-out residuals.

The variance of a new y is s(x)^2 (floor^2 + gain^2 v(x)). Here v is the posterior variance, given
the centres, of a Gaussian process with the model's kernel and reg. s is a small model of the
residuals' size. Intervals take the quantiles of the residuals over their deviations, as conformal
prediction does.

`fit_error_bars` calibrates the bars. `deviations_at` and `residual_quantiles` apply them to new
rows.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from scipy import special
from scipy.optimize import minimize_scalar

from .._centers.plan import UnitPlan
from .._centers.solve import initial_solution
from .._data import Monitor, Problem, Settings
from .._data.outliers import spoiling_rows
from .._data.trend import as_trend
from .._data.validation import as_problem
from .._gp.cells import cell_variances
from .._gp.posterior import ExactPosterior
from .._linalg.dense import dot, magnitudes
from .._linalg.statistics import quantiles, robust_deviations
from .._model import KernelModel, LocalModel, Model
from .._native.types import Array, Points
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import distinct_rows
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import Clock
from .._solvers.reg_grid import MIN_REG
from ..kernels import Matern
from ..kernels._images import images_of
from .blocks import neighbours, some_blocks
from .cross_validation import reg_ratios
from .forms import FIRST_STAGE, Forms
from .judge import optimism
from .learner import NEGLIGIBLE_GAIN
from .leave_one_out import MAX_BLOCK_ROWS, LeftOut, Neighbourhoods, mean_diagonal
from .likelihood import Hypothesis
from .records import Records, Standardiser, dense_numbers, rounded
from .trials import SearchLog

#: The error bars that an estimator keeps beside its model. Files and pickles hold these keys.
#: The first five are absent for a local model, whose cells give v.
#:
#: - "units": the indices of some centres, one block of neighbours after another.
#: - "ends": where each block ends in "units".
#: - "mass": the share of the data that each unit stands for.
#: - "intercept": whether the model has one.
#: - "reg", "floor", "gain": a number for each output.
#: - "scale": the model of log s. It is absent if s is constant.
#: - "gap_widening", "gap_variances": if present, the deviation grows by the factor "gap_widening"
#:   as v goes from the first row of "gap_variances" to the second.
#: - "residuals": left-out residuals over their deviations, sorted for each output.
ErrorBars: TypeAlias = dict[str, Any]

#: These values of floor^2 / gain^2 are tried, as multiples of the process's own noise.
_FLOOR_RATIOS = np.logspace(-6, 12, 73)
#: The model of s has this many units.
_SCALE_UNITS = 64
#: At most this many residuals are kept for intervals.
_MAX_KEPT_RESIDUALS = 1000


@serial_blas()
def fit_error_bars(
    model: Model, left: LeftOut, problem: Problem, freedom: float, rows: Array | None
) -> ErrorBars:
    """Calibrate a model's error bars on its left-out predictions.

    `freedom` counts the kernel's parameters that were fitted to the same rows that were left out.
    For an exact model, `rows` are the rows of the problem that are its centres. Otherwise `rows` is
    None.
    """
    sample, v = left.sample, left.variances
    if isinstance(model, LocalModel):
        bars, noise = ErrorBars(), np.resize(np.median(model._noise, axis=0), problem.k)
    else:
        bars = _process_of(model, left, problem, rows)
        noise = bars["reg"] * sample.counts.sum() / sample.share
        v = _variances(model, bars, sample.X) if rows is None else v

    # Fit floor, gain and s to the left-out residuals.
    residuals = sample.y - left.f
    unit = magnitudes(residuals)
    residuals = residuals / unit
    floor, gain = _floor_and_gain(residuals, v, sample, noise)
    # Patterns are sought only in many rows without groups: a group's residuals would pass for one.
    many = sample.n_independent > FIRST_STAGE.size and not sample.grouped
    if many and (scale := _scale_model(sample, _divided(residuals, np.sqrt(floor + gain * v)))):
        residuals, bars["scale"] = residuals / np.exp(scale.predict(sample.X)), scale
        floor, gain = _floor_and_gain(residuals, v, sample, noise)

    # Widen the bars until they cover, and keep evenly spaced quantiles of the residuals.
    z = _divided(residuals, np.sqrt(floor + gain * v))
    factor = coverage_factor(z, sample)
    size = unit * (factor * overfitting_factor(freedom, sample))
    count = int(min(sample.counts.sum(), _MAX_KEPT_RESIDUALS))
    levels = (np.arange(count) + 0.5) / count
    order = np.argsort(z, axis=0)
    places = [np.cumsum(sample.p[own]).searchsorted(levels) for own in order.T]
    z = np.take_along_axis(np.sort(z, axis=0), np.transpose(places), axis=0)
    sizes = {"floor": size * np.sqrt(floor), "gain": size * np.sqrt(gain)}
    bars |= sizes | {"residuals": z / factor}
    if many and rows is not None and problem.loss._quadratic:
        bars |= _across_gaps(model, bars, sample, v)
    return bars


def _process_of(
    model: KernelModel, left: LeftOut, problem: Problem, rows: Array | None
) -> ErrorBars:
    """The part of the bars that describes the process whose posterior variance is v."""
    assert model.info is not None
    sample, m, k = left.sample, problem.rows.shape[0], problem.k
    if rows is None:
        units = distinct_rows(model.centers)[0]
        mass = np.full(len(units), 1 / max(len(units), 1))
    else:
        points, units = np.unique(sample.point[sample.records_of(rows)], return_index=True)
        mass = np.bincount(sample.point, sample.mass)[points]
    blocks = [np.arange(len(units))]
    if len(units) > MAX_BLOCK_ROWS:
        blocks = neighbours(images_of(model.kernel, model.centers[units], mass), MAX_BLOCK_ROWS)
    reg, order = np.full(k, model.info.effective_reg), np.concatenate(blocks)
    if not problem.loss._quadratic:
        reg = reg / reg_ratios(sample, problem.loss, robust_deviations(sample.y - left.f, sample.p))
    return {
        "units": units[order],
        "ends": np.cumsum([len(block) for block in blocks]),
        "mass": mass[order],
        "reg": np.maximum(reg, MIN_REG * mean_diagonal(sample, model.kernel) / m),
        "intercept": np.array(bool(problem.trend)),
    }


@serial_blas()
def deviations_at(model: Model, bars: ErrorBars, X: Points) -> Array:
    """The standard deviation of a new y at each row of X, shaped like the model's predictions."""
    found = _deviations(bars, X := model._queries(X), _variances(model, bars, X))
    return np.asarray(found if np.ndim(model.intercept) else found[:, 0])


def residual_quantiles(bars: ErrorBars, level: float) -> Array:
    """Each output's quantile of the residuals, in units of their deviation.

    Beyond the last residual, the tail is taken to be normal.
    """
    z = bars["residuals"]
    levels = np.arange(1, len(z) + 1) / (len(z) + 1)
    beyond = special.ndtri(level) - special.ndtri(np.clip(level, levels[0], levels[-1]))
    return np.asarray([np.interp(level, levels, own) for own in z.T] + beyond)


def warn_of_outliers(sample: Records, f: Array, problem: Problem) -> None:
    """Name the rows far outside the range of y that hold most of the left-out square error."""
    if (rows := np.sort(sample.indices[spoiling_rows(sample.y, f, sample.p)])).size:
        rows = rows if problem.counted is None else np.flatnonzero(problem.counted)[rows]
        warn(
            f"y is so extreme in {'row' if len(rows) == 1 else 'rows'} "
            f"{', '.join(map(str, rows[:10]))}{', ...' * (len(rows) > 10)} that most of the square "
            "error is there, which spoils the fit elsewhere. Correct or drop them, or use a robust "
            'loss such as "absolute".',
            AccuracyWarning,
        )


def _across_gaps(model: Model, bars: ErrorBars, sample: Records, v: Array) -> ErrorBars:
    """How much wider the bars must be where a whole cluster of neighbours is left out.

    Rows along lines or in bursts predict each other well, and say little of the space between them.
    """
    points = sample.merged()
    blocks = some_blocks(points, model.kernel, *FIRST_STAGE)
    points = points.take(np.concatenate(blocks))
    blocks = np.split(np.arange(len(points.p)), np.cumsum([len(block) for block in blocks[:-1]]))
    images, group = images_of(model.kernel, points.X, points.p), np.zeros(len(points.p), np.intp)
    for block in blocks:
        for cluster in neighbours(images[block], max(len(block) // 8, 1)):
            group[block[cluster]] = block[cluster[0]]
    near = Neighbourhoods(points._replace(group=group), blocks, as_trend(bool(bars["intercept"])))
    f, far = near.predictions(model.kernel, bars["reg"])
    z = _divided(points.y - f, _deviations(bars, points.X, far))
    ends = np.stack([quantiles(v, sample.p, 0.5), quantiles(far, points.p, 0.5)])
    return {"gap_variances": ends, "gap_widening": coverage_factor(z, points)}


def coverage_factor(z: Array, sample: Records) -> Array:
    """The factor by which each column's deviation must grow to have a true 95% band.

    z holds left-out residuals over their deviations.
    """
    n = sample.counts.sum()
    needed = quantiles(np.abs(z), sample.p, min(0.95 * (n + 1) / n, 1.0)) / special.ndtri(0.975)
    return np.asarray(np.maximum(needed, 1))


def overfitting_factor(freedom: float, sample: Records) -> float:
    """A further factor on the deviations, for parameters that were fitted to the left-out rows."""
    return min(optimism(freedom, sample.n_independent), 3)


def _divided(residuals: Array, sizes: Array) -> Array:
    return np.asarray(residuals / np.where(sizes > 0, sizes, 1))


def _floor_and_gain(
    residuals: Array, v: Array, sample: Records, noise: Array
) -> tuple[Array, Array]:
    """The squares of floor and gain for each output, by maximum likelihood.

    Of the ratios between them that are about equally likely, the one nearest to the process's own
    is taken.
    """
    found, p = [], sample.p
    for squares, own, level in zip(residuals.T**2, v.T, noise, strict=True):
        shapes = own + level * _FLOOR_RATIOS[:, None]
        gains = np.einsum("j,ij->i", p * squares, 1 / shapes)
        costs = np.log(np.maximum(gains, 1e-300)) + np.einsum("j,ij->i", p, np.log(shapes))
        plausible = np.flatnonzero(
            costs - costs.min() <= 2 * NEGLIGIBLE_GAIN / sample.n_independent
        )
        best = plausible[np.abs(np.log(_FLOOR_RATIOS[plausible])).argmin()]
        found.append((gains[best] * level * _FLOOR_RATIOS[best], gains[best]))
    floor, gain = np.transpose(found)
    return floor, gain


def _scale_model(sample: Records, z: Array) -> KernelModel | None:
    """A model of the logarithm of the size of z, if the likelihood finds that this varies."""
    if dense_numbers(sample.X) is None or not z.any():
        return None
    logs = np.log(np.abs(z) + 0.1)  # a residual near 0 says no more than a small one
    logs = rounded(logs - np.einsum("i,ij", sample.p, logs))
    standard = Standardiser(sample._replace(y=logs, labels=False))
    points = standard.sample.merged()
    forms = Forms(points, None, MIN_REG, SearchLog(Clock()))
    kernel = Matern(forms.radius / 2)
    learner = forms.learner(kernel, FIRST_STAGE)
    found = learner.likelihood(Hypothesis(kernel, np.full(z.shape[1], 10.0)))
    if found.log_likelihood < (constant := learner.likelihood.of_constant):
        return None
    found = learner.informed(learner.learn(found, forms.prior), forms.prior)
    if found.log_likelihood < constant + 2 * NEGLIGIBLE_GAIN + found.freedom:
        return None
    _, reg, _ = forms.candidate(found)
    options = {"reg": reg / sample.share, "sample_weight": sample.p, "intercept": True}
    problem = as_problem(sample.X, logs, standard.restored(found.kernel), **options)
    settings = Settings(np.random.default_rng(0), Monitor(problem), tol=1e-6)
    plan = UnitPlan(min(_SCALE_UNITS, len(points.p)), "uniform")
    model = initial_solution(problem, plan, settings, None).function()
    # The logarithms understate the contrast, so the likeliest power of s is taken.
    logs = model.predict(sample.X) - model.intercept
    power = np.array([_likeliest_power(*pair, sample.p) for pair in zip(z.T, logs.T, strict=True)])
    return model._but(weights=model.weights * power, intercept=0 * model.intercept)


def _likeliest_power(z: Array, logs: Array, p: Array) -> float:
    """The likeliest power a from 0.5 to 2, if z is normal with deviations exp(a logs)."""

    def cost(power: float) -> float:
        variance = dot(p, z**2 * np.exp(-2 * power * logs))
        return math.log(variance + 1e-300) + 2 * power * dot(p, logs)

    return float(minimize_scalar(cost, bounds=(0.5, 2), options={"xatol": 0.05}).x)


def _variances(model: Model, bars: ErrorBars, X: Points) -> Array:
    """v at each row of X. Each block gives an upper bound on v, and the smallest is taken."""
    if isinstance(model, LocalModel):
        return cell_variances(model, X)
    found = np.full((X.shape[0], len(bars["reg"])), np.inf)
    if not len(bars["units"]):
        return np.zeros_like(found)
    for block in np.split(np.arange(len(bars["units"])), bars["ends"][:-1]):
        centers, y = model.centers[bars["units"][block]], np.zeros((len(block), 1))
        for reg in np.unique(bars["reg"]):
            noise, own = reg / bars["mass"][block], bars["reg"] == reg
            posterior = ExactPosterior(
                model.kernel, centers, y, noise, as_trend(bool(bars["intercept"]))
            )
            found[:, own] = np.minimum(found[:, own], posterior.variance(X)[:, None])
    return found


def _deviations(bars: ErrorBars, X: Points, v: Array) -> Array:
    found = np.hypot(bars["floor"], bars["gain"] * np.sqrt(v))
    if "scale" in bars:
        found *= np.exp(bars["scale"].predict(X))
    if "gap_widening" in bars:
        near, far = np.log(np.maximum(bars["gap_variances"], 1e-300))
        shares = (np.log(np.maximum(v, 1e-300)) - near) / np.maximum(far - near, 1)
        found *= bars["gap_widening"] ** shares.clip(0, 1)
    return np.asarray(found)
