"""What the exact and the variational posterior share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from .._exact.likelihood import log_density
from .._exact.posterior import posterior_covariance, posterior_variance, require_covariance
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from ..kernels import Kernel
from ..kernels._columns import Columns

#: The least share of K(x, x) that is searched as noise, and that is added between centres.
#: Rounding then moves a log likelihood by about 1e-5 for each row.
NUGGET = 1e-11

#: Gives a saved field by its name, and refuses one that has none of the shapes after that.
FieldReader: TypeAlias = Callable[..., Any]


class PosteriorMean(NamedTuple):
    """The posterior mean. With M = K + diag(noise), `squares` holds each (y - b)' M^-1 (y - b)."""

    weights: Array
    intercept: Array
    squares: Array


class Slopes(NamedTuple):
    """The gradient of the evidence. That in the noise has one entry or one for each row."""

    d_parameters: Array
    d_noise: Array
    d_centers: Any = None


class Posterior(ABC):
    """Given k outputs, each with a constant mean and the covariance K + diag(noise).

    An output whose covariance is a multiple of that has the same mean, so those multiples, the
    `variances`, enter only the evidence. An infinite one leaves its output out. The constant has a
    flat prior, or is 0.
    """

    kernel: Kernel
    centers: Points
    has_intercept: bool
    m: int

    @property
    @abstractmethod
    def fit(self) -> PosteriorMean: ...

    @property
    @abstractmethod
    def whitening(self) -> tuple[Columns, Triangle]:
        """The centres' columns, and the L for which a row's features are L^-1 K(centres, x)."""

    @abstractmethod
    def doubts(self, features: Array) -> Array:
        """Rows whose products add to the covariance what the features' products overstate."""

    @abstractmethod
    def complexity(self) -> float:
        """The logarithm of M's determinant, and any price of approximating K."""

    @abstractmethod
    def slopes(self, variances: Array, wrt: Container[str]) -> Slopes:
        """In the noise, and in "parameters" and "centers" if `wrt` names them."""

    @abstractmethod
    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        """Of only these outputs, with `factor` times the noise."""

    def widened(self, basis: Self, X: Points, noise: Array) -> Self:
        """`basis`, whose centres begin with its own, with any more that the rows X call for."""
        return basis

    @abstractmethod
    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        """With more rows, given the `basis` that was widened for them."""

    @abstractmethod
    def checked(self, asked: Array, tolerance: float) -> tuple["Posterior", Array, float]:
        """It, or one with jitter that rounding spoils less; the noise of that; and by what share
        its mean misses the equations for the noise that was `asked`.
        """

    @abstractmethod
    def saved(self) -> dict[str, Any]:
        """What `restored` needs beside the model of its mean."""

    @classmethod
    @abstractmethod
    def restored(cls, model: KernelModel, k: int, intercept: bool, read: FieldReader) -> Self:
        """The posterior of k of the model's outputs."""

    def evidence(self, variances: Array) -> float:
        """The log likelihood at the best constant mean, or a lower bound on it."""
        squares = float((self.fit.squares / variances).sum())
        logs = np.log(variances[np.isfinite(variances)])
        complexity = self.complexity() + self.m * float(logs.mean())
        return log_density(squares, complexity, self.m, len(logs))

    def variance(self, X: Points) -> Array:
        self.doubts(np.empty((0, self.centers.shape[0])))  # fills the caches that threads share
        return posterior_variance(self.kernel, *self.whitening, X, self.doubts)

    def covariance(self, X: Points) -> Array:
        columns, factor = self.whitening
        require_covariance(X.shape[0], 2 * factor.n)
        features = factor.solve_rows(columns.gram(X))
        return posterior_covariance(self.kernel, X, features, self.doubts(features))


def harmonic_mean(noise: Array) -> float:
    """m times the reg of the ridge problem with the same solution, whose weights are 1 / noise."""
    least = float(noise.min())
    return least and least / float(np.mean(least / noise))
