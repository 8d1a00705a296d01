"""The interface of a Gaussian process's posterior, and the exact posterior that implements it.

The exact posterior comes from the Cholesky factor of K + diag(noise) on all the rows (Rasmussen and
Williams, 2006, chapter 2). The approximate one is in `variational.py`. The evidence is the log
marginal likelihood.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from .._data import Trend
from .._data.trend import TrendFit
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime.arrays import clean
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._columns import Columns
from .factorization import (
    Factorization,
    as_noise,
    by_columns,
    factored,
    likelihood_gradient,
    log_density,
    posterior_covariance,
    posterior_variance,
    require_covariance,
)

#: This share of K(x, x) is the least noise that a search tries, and is added to the diagonal of the
#: centres' kernel matrix. Rounding then moves a log likelihood by about 1e-5 for each row.
NUGGET = 1e-11
#: The mean's equations are checked on this many rows, and on those that jitter changes most.
_CHECKED_ROWS = 24
#: Where rounding spoils the mean, the noise is raised to these shares of K(x, x) in turn.
_NOISE_FLOORS = (1e-12, 1e-10, 1e-8)
#: A spread below this share of y's size is lost when the mean is subtracted.
_MIN_SPREAD = 1e-10

#: `read(name, *shapes)` gives a saved field, and raises an error unless it has one of the shapes.
FieldReader: TypeAlias = Callable[..., Any]


class PosteriorMean(NamedTuple):
    """The posterior mean. With M = K + diag(noise), `squares` holds each (y - b)' M^-1 (y - b)."""

    weights: Array
    intercept: Array
    squares: Array


class EvidenceGradient(NamedTuple):
    """The gradient of the evidence. `d_noise` has one entry, or one for each row."""

    d_parameters: Array
    d_noise: Array
    d_centers: Any = None


class Posterior(ABC):
    """The posterior of k outputs, each with a constant mean and the covariance K + diag(noise).

    Multiplying an output's covariance by a number does not change its posterior mean, so those
    multiples, the `variances`, enter only the evidence. An infinite variance leaves its output out.
    The constant mean has a flat prior, or is 0.
    """

    kernel: Kernel
    centers: Points
    trend: Trend
    m: int

    @property
    @abstractmethod
    def fit(self) -> PosteriorMean: ...

    @property
    @abstractmethod
    def whitening(self) -> tuple[Columns, Triangle]:
        """The centres' columns, and the L for which a row's features are L^-1 K(centres, x)."""

    @abstractmethod
    def correction(self, X: Points, features: Array) -> Array:
        """A matrix D with a row for each row of X, which corrects the covariance.

        The posterior covariance is K(X, X) - features features' + D D'.
        """

    @abstractmethod
    def complexity(self) -> float:
        """The logarithm of M's determinant, plus any penalty for approximating K."""

    @abstractmethod
    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        """The evidence's gradient in the noise, and in any "parameters" or "centers" in `wrt`."""

    @abstractmethod
    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        """The posterior of only these outputs, with `factor` times the noise."""

    def widened(self, basis: Self, X: Points, noise: Array) -> Self:
        """`basis`, with any more centres that the new rows X call for.

        `basis` is a posterior whose centres begin with this one's.
        """
        return basis

    @abstractmethod
    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        """The posterior given more rows, on the centres of a `basis` widened for them."""

    @abstractmethod
    def checked(self, asked: Array, tolerance: float) -> tuple["Posterior", Array, float]:
        """Check the mean against its equations, and add jitter if rounding has spoiled it.

        Returns this posterior or one with more jitter, the noise which that posterior uses, and the
        relative residual of its mean in the equations for the noise that was `asked`.
        """

    @abstractmethod
    def saved(self) -> dict[str, Any]:
        """The fields that `restored` needs, beside the model of the posterior mean."""

    @classmethod
    @abstractmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        """Rebuild the posterior of k of the model's outputs from its saved fields."""

    @property
    def squares(self) -> Array:
        return self.fit.squares

    def evidence(self, variances: Array) -> float:
        """The log likelihood at the best constant mean, or a lower bound on it."""
        squares = float((self.fit.squares / variances).sum())
        logs = np.log(variances[np.isfinite(variances)])
        complexity = self.complexity() + self.m * float(logs.mean())
        return log_density(squares, complexity, self.m, len(logs))

    def variance(self, X: Points) -> Array:
        self.correction(X[:0], np.empty((0, self.centers.shape[0])))  # fills the threads' caches
        return posterior_variance(self.kernel, *self.whitening, X, self.correction)

    def covariance(self, X: Points) -> Array:
        columns, factor = self.whitening
        require_covariance(X.shape[0], 2 * factor.n)
        features = factor.solve_rows(columns.gram(X))
        return posterior_covariance(self.kernel, X, features, self.correction(X, features))


def harmonic_mean(noise: Array) -> float:
    """The harmonic mean of the noise, which is 0 if any entry is.

    It is m times the reg of the ridge problem that has the same solution, whose sample weights are
    1 / noise.
    """
    least = float(noise.min())
    return least and least / float(np.mean(least / noise))


@dataclass(eq=False)
class ExactPosterior(Posterior):
    """The posterior given all the rows, which are its centres.

    `noise` is one number or one for each row. M is factored when first needed, unless the posterior
    is made by `of` from a factorisation.
    """

    kernel: Kernel
    centers: Points
    y: Array
    noise: Array
    trend: Trend

    def __post_init__(self) -> None:
        self.m = len(self.y)

    @classmethod
    def of(cls, factorization: Factorization, y: Array, trend: Trend) -> Self:
        system = factorization._system
        found = cls(system.kernel, system.X, y, system.noise, trend)
        found.factorization = factorization
        return found

    @cached_property
    def factorization(self) -> Factorization:
        return factored(self.kernel, self.centers, self.noise)

    @property
    def whitening(self) -> tuple[Columns, Triangle]:
        return self.factorization._system.columns, self.factorization._factor

    @cached_property
    def _whitened(self) -> Array:
        return self._whiten()

    def _whiten(self, known: Array | None = None) -> Array:
        """The rows of L^-1 y, and after them those of L^-1 H for the trend's basis H."""
        rows = np.vstack([(self.y - self._offset).T, self.trend.basis(self.centers).T])
        return self.whitening[1].solve_rows(clean(rows), known=known)

    @property
    def _offset(self) -> Array:
        """A guess at the constant mean, which is subtracted from y to lessen rounding."""
        return self.trend.constant_part(self.y[0])

    @cached_property
    def _whitened_trend(self) -> TrendFit:
        """Generalised least squares is ordinary least squares after L^-1."""
        return TrendFit(self._whitened[self.y.shape[1] :].T, np.ones(self.m))

    @cached_property
    def fit(self) -> PosteriorMean:
        z, constant = self._whitened[: self.y.shape[1]].copy(), self._offset
        if self.trend:
            constant = constant + self.trend.intercept(self._whitened_trend.coefficients(z.T))
            z = clean(self._whitened_trend.residuals(z.T).T)
        squares = dense.row_dots(z, z)
        weights = self.whitening[1].solve_rows(z, transposed=True).T
        return PosteriorMean(np.ascontiguousarray(weights), constant, squares)

    def correction(self, X: Points, features: Array) -> Array:
        """The uncertainty of the trend (Rasmussen and Williams, equation 2.42)."""
        if not self.trend:
            return features[:, :0]
        explained = dense.matmul(features, self._whitened[self.y.shape[1] :].T)
        return self._whitened_trend.whitened(self.trend.basis(X) - explained)

    def complexity(self) -> float:
        return self.factorization.logdet()

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        columns, factor = self.whitening
        a = np.ascontiguousarray((self.fit.weights / np.sqrt(variances)).T[np.isfinite(variances)])
        contract = by_columns(columns) if "parameters" in wrt else lambda *_: np.zeros(0)
        del self.factorization  # its memory serves for the inverse
        return EvidenceGradient(*likelihood_gradient(contract, factor.invert(), a))

    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        if factor == 1 and len(outputs) == self.y.shape[1]:
            return self
        some = replace(self, y=self.y.take(outputs, axis=1), noise=np.asarray(factor * self.noise))
        if factor == 1:
            some.factorization = self.factorization
        return some

    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        found = self.factorization._extended(X, noise)
        y = np.concatenate([self.y, y])
        whole = self.of(found, y, self.trend)
        if np.array_equal(whole.noise[: self.m], self.factorization.noise):
            whole._whitened = whole._whiten(self._whitened)  # the old rows got no more jitter
        return whole

    def checked(self, asked: Array, tolerance: float) -> tuple["ExactPosterior", Array, float]:
        found, floors = self, iter(_NOISE_FLOORS)
        while (misfit := found._misfit(used := found.factorization.noise)) > tolerance:
            if (floor := next(floors, None)) is None:
                break
            raised = np.maximum(used, floor * self.kernel._diagonal(self.centers))
            found = replace(self, noise=raised)
        found.noise, asked = used, np.broadcast_to(asked, self.m)
        return found, used, found._misfit(asked) if (used > asked).any() else misfit

    def _misfit(self, noise: Array) -> float:
        """The largest entry of y - b - (K + diag(noise)) a on the checked rows, over y's spread."""
        a, b, _ = self.fit
        changed = np.abs((self.factorization.noise - noise)[:, None] * a).argmax(axis=0)
        rows = np.append(np.linspace(0, self.m - 1, _CHECKED_ROWS).astype(np.intp), changed)
        f = self.whitening[0].product(self.centers[rows], a)
        residual = np.abs(self.y[rows] - b - f - noise[rows, None] * a[rows]).max(axis=0)
        size = np.abs(self.y).max(axis=0)
        spread = self.y.std(axis=0) + _MIN_SPREAD * size if self.trend else size
        return float((residual / np.where(spread > 0, spread, 1)).max())

    def saved(self) -> dict[str, Any]:
        return {"y": self.y, "jittered": self.noise}

    @classmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        m = model.n_units
        noise = as_noise(read("jittered", (m,)), m)
        return cls(model.kernel, model.centers, clean(read("y", (m, k))), noise, trend)
