"""Choosing a kernel and reg by cross-validation on a sample of the rows.

Candidates lie on grids, so that rounding in the data does not move the choice.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._exact.path import ExactPath
from .._exact.solve import solve_exact
from .._linalg.dense import dot
from .._model import KernelModel
from .._native.types import Array
from .._problem import Monitor, Settings
from .._problem.arguments import as_problem
from .._problem.problem import OPEN
from .._runtime.blas_limit import serial_blas
from ..kernels import Gaussian, Kernel, Matern
from ..kernels._profiles import ScaledKernel
from ..losses import Loss
from .groups import Groups, radius, spreads
from .reg import least

#: An eigendecomposition of this order is the price of each candidate kernel.
SAMPLE_ROWS = 1000
#: reg times the rows, over the mean of K(x, x): a ratio of noise to signal.
_NOISE = np.logspace(-7, 1, 33)
#: The least reg, over the mean of K(x, x), at which float64 still solves the problem well.
_LEAST_REG = 1e-10
#: The least ratio of noise to signal for other losses, whose solvers crawl below it: C = 5000.
_LEAST_NOISE = 1e-4
#: Of the values of reg whose errors are this close to the least, the largest is taken.
_SLACK = 0.005
#: Scales per feature are refined while that lowers the error by this share.
_GAIN = 0.01
#: They need this many rows each, and get at most this many rounds.
_ROWS_PER_SCALE, _ROUNDS = 10, 3
#: No feature counts for less than this share of the most relevant one, so scales stay finite.
_LEAST_RELEVANCE = 1e-3
#: Slopes need no precision, and the decomposition resolves this reg.
_SLOPE_REG = 100 * _LEAST_REG
#: Other losses: the folds, the tolerance of a fit to one, and the ratio between the regs tried.
_FOLDS, _ROUGH, _REG_STEP = 4, 1e-3, 4.0
#: A walk along a grid takes at most this many steps, while each brings the error below this share.
_REACH, _BETTER = 6, 0.999
_FAMILIES = (Gaussian, Matern)


class Trial(NamedTuple):
    """A kernel's best square-loss fit to a sample."""

    error: float
    kernel: Kernel
    reg: float
    path: ExactPath


@serial_blas()
def choose(
    sample: Groups, kernel: Kernel | None, reg: float | None, loss: Loss, intercept: bool
) -> tuple[Kernel, float]:
    """Fill in what is None. reg goes between the sample and all rows at a fixed ratio of noise."""
    if kernel is not None:
        trial = _attempt(sample.merged(), kernel, intercept)
    else:
        alike = None if reg is None else reg / sample.share / (_stiffness(sample, loss) or 1.0)
        trial = _best_kernel(sample.merged(), intercept, alike)
    if reg is None and loss._quadratic:
        reg = max(trial.reg * sample.share, _LEAST_REG * _height(sample, trial.kernel))
    elif reg is None:
        reg = _best_reg(sample, trial, loss, intercept) * sample.share
    return trial.kernel, reg


def _attempt(sample: Groups, kernel: Kernel, intercept: bool, reg: float | None = None) -> Trial:
    """The leave-one-out error at `reg`, or at the best one. The sample is merged."""
    height = _height(sample, kernel)
    regs = height * _NOISE / len(sample.p)
    if reg is not None:
        regs = np.array([max(reg, _LEAST_REG * height)])
    problem = as_problem(*sample[:2], kernel, reg=OPEN, sample_weight=sample.p, intercept=intercept)
    errors = (path := ExactPath(problem)).loo_error(regs)
    return Trial(float(errors.sum(axis=1).min()), kernel, least(regs, errors, _SLACK), path)


def _best_kernel(sample: Groups, intercept: bool, reg: float | None) -> Trial:
    """The width, then the smoothness, then a scale per feature if that clearly helps."""

    def judge(kernel: Kernel) -> Trial:
        return _attempt(sample, kernel, intercept, reg)

    def best_width(kernel: ScaledKernel) -> Trial:
        scale = np.asarray(kernel.length_scale)
        trial = functools.cache(lambda step: judge(kernel._rescaled(scale * 2.0**step)))
        return trial(_descend(lambda step: trial(step).error))

    best = min(
        (best_width(family(radius(sample))) for family in _FAMILIES), key=lambda trial: trial.error
    )
    m, d = sample.X.shape
    if not (isinstance(sample.X, np.ndarray) and 1 < d <= m / _ROWS_PER_SCALE):
        return best
    shaped = best
    for _ in range(_ROUNDS):
        trial = best_width(_by_relevance(sample, shaped))
        if not trial.error < (1 - _GAIN) * shaped.error:
            break
        shaped = trial
    # Akaike's correction, for d - 1 more parameters that were fitted to the same rows.
    return shaped if shaped.error * (1 + 2 * (d - 1) / m) < best.error else best


def _by_relevance(sample: Groups, trial: Trial) -> ScaledKernel:
    """The kernel with each feature's scale inverse to the fitted function's slope along it."""
    kernel, spread = trial.kernel, spreads(sample)
    assert isinstance(kernel, ScaledKernel)
    gradient = trial.path.solution(max(trial.reg, _SLOPE_REG)).function().predict_gradient(sample.X)
    relevance = spread * np.sqrt(np.einsum("i,ikj,ikj->j", sample.p, gradient, gradient))
    if not 0 < relevance.max() < np.inf:
        return kernel
    relevance = np.maximum(relevance / relevance.max(), _LEAST_RELEVANCE)
    extent = np.linalg.norm(spread / kernel.length_scale)
    scale = np.where(spread > 0, spread, spread.max()) / relevance
    return kernel._rescaled(scale * np.linalg.norm(relevance) / extent)


def _best_reg(sample: Groups, trial: Trial, loss: Loss, intercept: bool) -> float:
    """The reg of another loss than the square, by its mean on held-out folds."""
    if loss._targets != "values":  # the sample may have missed a rare class
        mixed = (sample.y > 0).any(axis=0) & (sample.y <= 0).any(axis=0)
        if not mixed.any():
            return trial.reg
        sample = sample._replace(y=np.ascontiguousarray(sample.y[:, mixed]))
    least = _LEAST_NOISE * _height(sample, trial.kernel) / sample.n_groups
    least *= _stiffness(sample, loss) or 1.0
    noise = math.sqrt(trial.error / sample.y.shape[1])
    first = max(trial.reg * _stiffness(sample, loss, noise) / 2, _REG_STEP * least)
    folds = list(_folds(sample, loss))
    previous: dict[int, KernelModel] = {}

    def reg_at(step: int) -> float:
        return max(first * _REG_STEP**step, least)

    @functools.cache
    def error(reg: float) -> float:
        total = 0.0
        for index, (train, test) in enumerate(folds):
            X, y, p = sample.X[train], sample.y[train], sample.p[train]
            problem = as_problem(
                X,
                y,
                trial.kernel,
                reg=reg / p.sum(),
                loss=loss,
                sample_weight=p,
                intercept=intercept,
            )
            # Not fit_exact, which warns: a fit that stops short is judged as it stands.
            settings = Settings(np.random.default_rng(0), Monitor(problem), tol=_ROUGH)
            start = problem.start_from(previous[index]) if index in previous else None
            model = previous[index] = problem.model(solve_exact(problem, settings, start=start))
            f = model.predict(sample.X[test])
            total += dot(sample.p[test], loss._pointwise().evaluate(f, sample.y[test])[0])
        return total

    return reg_at(_descend(lambda step: error(reg_at(step))))


def _stiffness(sample: Groups, loss: Loss, size: float | None = None) -> float:
    """The loss over the square loss, at residuals of this size: the ratio of regs that act alike.

    By default the size is y's standard deviation.
    """
    if loss._targets != "values":
        return 1.0
    if size is None:
        size = radius(sample._replace(X=sample.y)) / math.sqrt(sample.y.shape[1])
    values = loss._pointwise().evaluate(np.array([[size], [-size]]), np.zeros((2, 1)))[0]
    return float(values.mean()) / size / size if size else 0.0


def _folds(sample: Groups, loss: Loss) -> Iterator[tuple[Array, Array]]:
    """Rows to fit and to test. The first group with each label is never held out."""
    fold = np.random.default_rng(0).permutation(sample.n_groups) % _FOLDS
    if loss._targets != "values":
        fold[sample.group[(sample.y > 0).argmax(axis=0)]] = -1
        fold[sample.group[(sample.y <= 0).argmax(axis=0)]] = -1
    for index in range(_FOLDS):
        held = fold[sample.group] == index
        if held.any() and not held.all():
            yield np.flatnonzero(~held), np.flatnonzero(held)


def _height(sample: Groups, kernel: Kernel) -> float:
    return dot(sample.p, kernel._diagonal(sample.X)) or 1.0


def _descend(error: Callable[[int], float]) -> int:
    """Walk from 0 over the integers while a step clearly lowers the error."""
    step = 0
    for direction in (-1, 1):
        while abs(step) < _REACH and error(step + direction) < _BETTER * error(step):
            step += direction
        if step:
            break
    return step
