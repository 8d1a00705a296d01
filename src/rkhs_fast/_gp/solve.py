"""A whole fit of a Gaussian process: the search for its prior, and then the posterior."""

import math

import numpy as np

from .._centers.selection import select
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._problem import Problem, Settings
from .._problem.sums import kernel_height
from .._runtime import memory
from ..kernels import Kernel
from ..kernels._starts import amplified, suited
from .evidence import varying
from .process import GaussianProcess, conditioned
from .search import best_prior, typical_rows

#: A variance beyond this or its inverse leaves no room for the arithmetic.
_RANGE = 1e250
#: The noise of a constant y, as a share of the prior variance.
_QUIET = 1e-6
#: The square matrices of the centres that a step holds at once.
_MATRICES = 14


def require_memory(problem: Problem, n_units: int | None) -> None:
    m = problem.rows.shape[0]
    if n_units:
        n = min(n_units, m)
        memory.require(8 * _MATRICES * n**2, f"a Gaussian process of {n} units", "Use fewer.")
    else:
        memory.require(
            8 * Triangle.entries(m),
            f"an exact Gaussian process on {m} rows",
            "Pass n_units, such as 512, for an approximation whose memory does not grow with m.",
        )


def fit_process(
    problem: Problem,
    settings: Settings,
    noise: Array | None,
    *,
    learn: bool,
    given: bool,
    n_units: int | None,
) -> GaussianProcess:
    """The arguments are those of `best_prior`, but y may be constant."""
    m, kernel, centers = problem.rows.shape[0], problem.kernel, None
    varies, sizes = _sizes(problem)
    variances, stop_reason, free = np.ones(problem.k), "tolerance", learn and noise is None
    if varies.any() and (learn or n_units or noise is None or not given):
        found = best_prior(
            problem, settings, noise=noise, learn=learn, given=given, n_units=n_units
        )
        kernel, centers, stop_reason = found.kernel, found.prior.centers, found.stop_reason
        variances[varies] = found.variances[varies]
        noise = np.asarray(m * found.reg) if noise is None else noise
    elif learn or not given:
        kernel = suited(kernel, typical_rows(problem, settings))
        kernel = amplified(kernel, _geometric_mean(sizes) / _height(kernel, problem, settings))
    if noise is None:
        noise = np.asarray(_QUIET * _height(kernel, problem, settings))
    if free:
        variances[~varies] = sizes[~varies] / _height(kernel, problem, settings)
        common = _geometric_mean(variances) if problem.k > 1 else float(variances[0])
        kernel, noise, variances = amplified(kernel, common), noise * common, variances / common
    problem = problem.but(kernel=kernel)
    if n_units and centers is None:
        centers = select(problem, "pivoted", n_units, settings).X
    scales, n_iter = np.sqrt(variances).reshape(problem.outputs), len(settings.monitor.history)
    return conditioned(problem, centers, noise, np.ones(problem.k), scales, stop_reason, n_iter)


def _sizes(problem: Problem) -> tuple[Array, Array]:
    """Which outputs vary about their mean, and the variance of each.

    A constant output says nothing of the prior. Its variance is taken as its square, or as 1.
    """
    _, _, low, high = problem.moments
    varies = varying(problem)
    with np.errstate(over="ignore"):
        sizes = np.where(varies, problem.spread, np.where(high == 0, 1, high**2))
    if not (usable := (sizes > 1 / _RANGE) & (sizes < _RANGE)).all():
        at = np.argmin(usable)
        raise ValueError(
            f"y runs from {low[at]:.3g} to {high[at]:.3g}, so its variance is too near the end of "
            "the range of floats; rescale y"
        )
    return varies, sizes


def _height(kernel: Kernel, problem: Problem, settings: Settings) -> float:
    return kernel_height(kernel, typical_rows(problem, settings))


def _geometric_mean(values: Array) -> float:
    return math.exp(np.log(values).mean())
