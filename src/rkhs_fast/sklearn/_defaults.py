"""Choosing a kernel and reg by cross-validation on a sample of the rows.

Candidates lie on grids, so that rounding in the data does not move the choice.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._exact.solve import solve_exact
from .._fit.path import RegPath, reg_path
from .._gram import Kernel
from .._linalg.dense import dot
from .._model import KernelModel
from .._problem import Monitor, Settings
from .._problem.arguments import as_problem
from .._runtime.blas_limit import serial_blas
from .._types import Array
from ..kernels import Gaussian, Matern, ScaledKernel
from ..losses import KinkedLoss, Loss
from ._sample import Sample, radius, spreads

#: An eigendecomposition of this order is the price of each candidate kernel.
SAMPLE_ROWS = 1000
#: reg times the rows, over the mean of K(x, x): a ratio of noise to signal.
_NOISE = np.logspace(-7, 1, 33)
#: The least reg, over the mean of K(x, x), at which float64 still solves the problem well.
_LEAST_REG = 1e-10
#: Of the values of reg whose errors are this close to the least, the largest is taken.
_SLACK = 0.005
#: A scale per feature must lower the error by this share, because it is fitted to the same rows.
_GAIN = 0.03
_ROWS_PER_SCALE = 10
_FOLDS = 4
_FAMILIES = (Gaussian, Matern)


class Trial(NamedTuple):
    """A kernel's best square-loss fit to a sample."""

    error: float
    kernel: Kernel
    reg: float
    path: RegPath


def attempt(sample: Sample, kernel: Kernel, intercept: bool, reg: float | None = None) -> Trial:
    """The leave-one-out error at `reg`, or at the best one. The sample is merged."""
    height = _height(sample, kernel)
    regs = height * _NOISE / len(sample.p) if reg is None else [max(reg, _LEAST_REG * height)]
    path = reg_path(sample.X, sample.y, kernel, regs, sample_weight=sample.p, intercept=intercept)
    errors = path.loo_error.sum(axis=1)
    best = np.flatnonzero(errors <= (1 + _SLACK) * errors.min())[-1]
    return Trial(float(errors.min()), kernel, float(path.regs[best]), path)


def best_kernel(sample: Sample, intercept: bool, reg: float | None) -> Trial:
    """The width, then the smoothness, then a scale per feature if that clearly helps."""

    def judge(kernel: Kernel) -> Trial:
        return attempt(sample, kernel, intercept, reg)

    def best_width(kernel: ScaledKernel) -> Trial:
        scale = np.asarray(kernel.length_scale)
        trial = functools.cache(lambda step: judge(kernel._rescaled(scale * 2.0**step)))
        return trial(_descend(lambda step: trial(step).error, 6))

    best = min(
        (best_width(family(radius(sample))) for family in _FAMILIES), key=lambda trial: trial.error
    )
    m, d = sample.X.shape
    if isinstance(sample.X, np.ndarray) and 1 < d <= m / _ROWS_PER_SCALE:
        for _ in range(3):
            trial = best_width(_by_relevance(sample, best))
            if not trial.error < (1 - _GAIN) * best.error:
                break
            best = trial
    return best


def _by_relevance(sample: Sample, trial: Trial) -> ScaledKernel:
    """The kernel with each feature's scale inverse to the fitted function's slope along it."""
    kernel, spread = trial.kernel, spreads(sample)
    assert isinstance(kernel, ScaledKernel)
    # Slopes need no precision, and this reg is one that the decomposition resolves.
    gradient = trial.path.model(max(trial.reg, 100 * _LEAST_REG)).predict_gradient(sample.X)
    relevance = spread * np.sqrt(np.einsum("i,ikj,ikj->j", sample.p, gradient, gradient))
    if not 0 < relevance.max() < np.inf:
        return kernel
    relevance = np.maximum(relevance / relevance.max(), 1e-3)
    extent = np.linalg.norm(spread / kernel.length_scale)
    scale = np.where(spread > 0, spread, spread.max()) / relevance
    return kernel._rescaled(scale * np.linalg.norm(relevance) / extent)


def best_reg(sample: Sample, trial: Trial, loss: Loss, intercept: bool) -> float:
    """The reg of another loss than the square, by its mean on held-out folds."""
    if loss._targets != "values":  # the sample may have missed a rare class
        mixed = (sample.y > 0).any(axis=0) & (sample.y <= 0).any(axis=0)
        if not mixed.any():
            return trial.reg
        sample = sample._replace(y=np.ascontiguousarray(sample.y[:, mixed]))
    folds, start = list(_folds(sample, loss)), _first_reg(sample, trial, loss)
    previous: dict[int, KernelModel] = {}

    @functools.cache
    def error(step: int) -> float:
        total = 0.0
        for index, (train, test) in enumerate(folds):
            model = previous[index] = _rough_fit(
                previous.get(index),
                sample.X[train],
                sample.y[train],
                trial.kernel,
                reg=start * 4.0**step / sample.p[train].sum(),
                loss=loss,
                sample_weight=sample.p[train],
                intercept=intercept,
            )
            f = model.predict(sample.X[test])
            total += dot(sample.p[test], loss._pointwise().evaluate(f, sample.y[test])[0])
        return total

    return float(start * 4.0 ** _descend(error, 4))


def _first_reg(sample: Sample, trial: Trial, loss: Loss) -> float:
    """The square loss's reg, scaled by how much the other loss curves beside it."""
    if loss._targets != "values":
        return max(trial.reg, 1e-3 * _height(sample, trial.kernel) / sample.n_groups) / 4
    if isinstance(loss, KinkedLoss):  # a kink, blurred by the noise
        return trial.reg / (2 * math.sqrt(trial.error / sample.y.shape[1]) or 1)
    return trial.reg


def _rough_fit(init: KernelModel | None, *args: Any, **kwargs: Any) -> KernelModel:
    """fit_exact without its warnings: a fit that stops short is judged as it stands."""
    problem = as_problem(*args, **kwargs)
    settings = Settings(np.random.default_rng(0), Monitor(problem), tol=1e-3)
    start = None if init is None else problem.start_from(init)
    with serial_blas():
        return problem.model(solve_exact(problem, settings, start=start))


def _folds(sample: Sample, loss: Loss) -> Iterator[tuple[Array, Array]]:
    """Rows to fit and to test. The first group with each label is never held out."""
    fold = np.random.default_rng(0).permutation(sample.n_groups) % _FOLDS
    if loss._targets != "values":
        fold[sample.group[(sample.y > 0).argmax(axis=0)]] = -1
        fold[sample.group[(sample.y <= 0).argmax(axis=0)]] = -1
    for index in range(_FOLDS):
        held = fold[sample.group] == index
        if held.any() and not held.all():
            yield np.flatnonzero(~held), np.flatnonzero(held)


def for_all_rows(sample: Sample, kernel: Kernel, reg: float) -> float:
    """A sample's reg, carried to all the data by keeping the ratio of noise to signal."""
    return max(reg * sample.share, _LEAST_REG * _height(sample, kernel))


def _height(sample: Sample, kernel: Kernel) -> float:
    return dot(sample.p, kernel._diagonal(sample.X)) or 1.0


def _descend(error: Callable[[int], float], reach: int) -> int:
    """Walk from 0 over the integers while a step lowers the error by a thousandth."""
    step = 0
    for direction in (-1, 1):
        while abs(step) < reach and error(step + direction) < 0.999 * error(step):
            step += direction
        if step:
            break
    return step
