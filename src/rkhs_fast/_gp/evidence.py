"""The likelihood of a problem's y, or a bound on it, as a function of the prior."""

import math
from dataclasses import dataclass

import numpy as np

from .._native.lbfgs import Point
from .._native.types import Array, Points
from .._problem import Problem, Rows, Solution
from .._problem.sums import kernel_height
from .._runtime.arrays import clean
from ..kernels._gradients import diagonal_gradient
from .exact import ExactPosterior
from .posterior import NUGGET, Posterior, harmonic_mean
from .space import Prior, Space
from .variational import condition

#: The exponential of more than this is no float.
_LARGEST_LOG = 700


def varying(problem: Problem) -> Array:
    """Which outputs differ from their prior mean. The others have a likelihood without bound."""
    _, _, low, high = problem.moments
    return np.asarray(low < high if problem.intercept else (low != 0) | (high != 0))


@dataclass(frozen=True, kw_only=True)
class Found(Solution):
    """A prior, and the posterior mean for it.

    Output o has the covariance ``variances[o] * (K + diag(noise))``, where a learned noise is
    ``m * reg`` over m p_i. `objective` is the variance of a Gaussian that gives each target the
    same mean log density, over that of y. So a share of it is a gain in evidence for each target.
    """

    prior: Prior
    variances: Array
    evidence: float


@dataclass(frozen=True)
class Evidence:
    """`typical` are some of the rows. Only the outputs that vary count, and there must be one.

    `noise` is None if it is learned. A fixed one is one number, or one for each row. A bound takes
    only the number, and its rows' noise is that over m p_i. With a `batch`, a bound's sums are
    estimated from those rows, which serves for its gradient.
    """

    problem: Problem
    learned: bool  # whether the kernel's parameters are
    noise: Array | None
    typical: Points
    batch: Rows | None = None
    quietest: float = NUGGET  # the least ratio of a learned noise to K(x, x)

    @property
    def mass(self) -> int:
        """The number of targets."""
        return self.problem.rows.shape[0] * int(varying(self.problem).sum())

    @property
    def log_spread(self) -> float:
        return float(np.log(self.problem.spread[varying(self.problem)]).mean())

    def noise_of(self, prior: Prior) -> Array:
        """A fixed noise is raised to the nugget, below which the likelihood is mostly rounding."""
        height, rows = kernel_height(prior.kernel, self.typical), self.problem.rows
        if self.noise is not None:
            return np.asarray(np.maximum(self.noise, NUGGET * height))
        if prior.centers is not None:
            return np.asarray(prior.ratio * height)
        return np.asarray(prior.ratio * height / rows.shape[0] / rows.in_memory("").p)

    def _given(self, prior: Prior, noise: Array) -> tuple[Posterior, Array]:
        """With each output's factor on K and the noise: the best, if both are free."""
        posterior, free = self._posterior(prior, noise), self.learned and self.noise is None
        variances = posterior.fit.squares / posterior.m if free else 1.0
        return posterior, np.where(varying(self.problem), variances, math.inf)

    def _posterior(self, prior: Prior, noise: Array) -> Posterior:
        if prior.centers is not None:
            problem = self.problem.but(kernel=prior.kernel)
            return condition(problem, prior.centers, float(noise), rough=True, batch=self.batch)
        rows = self.problem.rows.in_memory("")
        return ExactPosterior(prior.kernel, rows.X, clean(rows.y), noise, self.problem.intercept)

    def __call__(self, prior: Prior) -> float:
        """Minus infinity where it cannot be computed."""
        try:
            posterior, variances = self._given(prior, self.noise_of(prior))
            value = posterior.evidence(variances)
        except ValueError:
            return -math.inf
        return value if math.isfinite(value) else -math.inf

    def point(self, space: Space, x: Array) -> Point[Found]:
        """What a descent lowers: minus the evidence in the units of y's spread, and a barrier."""
        noise = self.noise_of(prior := space.prior(x))
        posterior, variances = self._given(prior, noise)
        evidence = posterior.evidence(variances)
        d_parameters, d_noise, d_centers = posterior.slopes(variances, space.wrt)
        # In the logarithm of K's height, which a learned noise and the nugget follow.
        d_log = float((d_noise * noise * (self.noise is None or noise > self.noise)).sum())
        if self.learned and d_log:
            count = self.typical.shape[0]
            each = np.full(count, d_log / count / kernel_height(prior.kernel, self.typical))
            d_parameters = d_parameters + diagonal_gradient(prior.kernel, self.typical, each)
        price, pull = space.barrier(x)
        value = self.mass * (price - self.log_spread / 2) - evidence
        gradient = space.gradient(d_parameters, d_log * (self.noise is None), d_centers)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            raise ValueError(f"the likelihood is beyond the range of floats for {prior.kernel}")
        found = Found(
            prior.kernel,
            posterior.centers,
            posterior.fit.weights,
            posterior.fit.intercept,
            objective=math.exp(min(2 * value / self.mass - 1, _LARGEST_LOG)) / math.tau,
            reg=harmonic_mean(noise) / posterior.m,
            solver="likelihood",
            prior=prior,
            variances=variances,
            evidence=evidence,
        )
        return Point(x, value, self.mass * pull - gradient, found)
