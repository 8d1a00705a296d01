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
from .._runtime.arrays import clean, stack
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._columns import Columns
from ..kernels._completion import completed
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
    variance_gradient,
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

#: `read(name, *shapes)` gives a saved field, and raises an error unless it has one of any shapes.
FieldReader: TypeAlias = Callable[..., Any]


class PosteriorMean(NamedTuple):
    """The posterior mean. With M = K + diag(noise), `squares` holds each (y - b)' M^-1 (y - b)."""

    weights: Array
    #: The trend's coefficients. The first row is the intercept, which is there even if it is 0.
    coefficients: Array
    squares: Array


class EvidenceGradient(NamedTuple):
    """The gradient of the evidence. `d_noise` has one entry, or one for each row."""

    d_parameters: Array
    d_noise: Array
    d_centers: Any = None


class Posterior(ABC):
    """The posterior of k outputs, each with a trend as its mean and the covariance K + diag(noise).

    Multiplying an output's covariance by a number does not change its posterior mean, so those
    multiples, the `variances`, enter only the evidence. An infinite variance leaves its output out.
    The trend's coefficients have a flat prior. Unless the trend is plain, the evidence is the
    restricted likelihood (Patterson and Thompson, 1971), which is that of orthonormal contrasts.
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
    def correction_slopes(self, D: Array) -> tuple[Array, Array]:
        """The gradients of half a row's sum of squares, in its features and its trend's basis."""

    @abstractmethod
    def complexity(self) -> float:
        """The log determinant of M, plus any terms for the trend and for approximating K."""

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
    def n_observations(self) -> int:
        return self.m

    @property
    def squares(self) -> Array:
        return self.fit.squares

    def evidence(self, variances: Array) -> float:
        """The log likelihood at the best constant mean or else restricted, or a bound on it."""
        n = self.n_observations - self.trend.lost
        squares = float((self.fit.squares / variances).sum())
        logs = np.log(variances[np.isfinite(variances)])
        complexity = self.complexity() + n * float(logs.mean())
        return log_density(squares, complexity, n, len(logs))

    def variance(self, X: Points) -> Array:
        self.correction(X[:0], np.empty((0, self.whitening[1].n)))  # fills the threads' caches
        return posterior_variance(self.kernel, *self.whitening, X, self.correction)

    def variance_and_gradient(self, X: Array) -> tuple[Array, Array]:
        """The variance at each row, and its gradient in that row."""
        columns, factor = self.whitening
        features = factor.solve_rows(columns.gram(X))
        D = self.correction(X, features)
        by_features, by_basis = self.correction_slopes(D)
        gradient = variance_gradient(self.kernel, columns, factor, X, by_features - features)
        if self.trend.monomials is not None:
            gradient += 2 * self.trend.monomials._gradient(X, by_basis[:, 1:])
        variance = (
            self.kernel._diagonal(X) - dense.row_dots(features, features) + dense.row_dots(D, D)
        )
        return np.maximum(variance, 0), gradient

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
        rows = np.vstack([self._targets.T, self._basis().T])
        return self.whitening[1].solve_rows(clean(rows), known=known)

    @property
    def _targets(self) -> Array:
        return np.asarray(self.y - self._offset)

    @property
    def _offset(self) -> Array:
        """A guess at the constant mean, which is subtracted from y to lessen rounding."""
        return self.trend.constant_part(self.y[0])

    @cached_property
    def _whitened_trend(self) -> TrendFit:
        """Generalised least squares is ordinary least squares after L^-1."""
        return TrendFit(self._whitened[self.y.shape[1] :].T, np.ones(self.n_observations))

    @cached_property
    def fit(self) -> PosteriorMean:
        return self._solved()

    def _solved(self) -> PosteriorMean:
        z, coefficients = self._whitened[: self.y.shape[1]].copy(), self._offset[None]
        if self.trend:
            coefficients = self._whitened_trend.coefficients(z.T)
            coefficients[0] += self._offset
            z = clean(self._whitened_trend.residuals(z.T).T)
        squares = dense.row_dots(z, z)
        weights = self.whitening[1].solve_rows(z, transposed=True).T
        return PosteriorMean(np.ascontiguousarray(weights), coefficients, squares)

    def correction(self, X: Points, features: Array) -> Array:
        """The uncertainty of the trend (Rasmussen and Williams, equation 2.42)."""
        if not self.trend:
            return features[:, :0]
        explained = np.einsum("ij,aj->ia", features, self._whitened[self.y.shape[1] :])
        return self._whitened_trend.whitened(self.trend.basis(X) - explained)

    def correction_slopes(self, D: Array) -> tuple[Array, Array]:
        if not self.trend:
            return np.zeros((len(D), 1)), D
        by_basis = self._whitened_trend.unwhitened(D)
        return -np.einsum("ia,aj->ij", by_basis, self._whitened[self.y.shape[1] :]), by_basis

    def complexity(self) -> float:
        logdet = self.whitening[1].logdet()
        if self.trend.is_plain:
            return logdet
        plain = TrendFit(self._basis(), np.ones(self.n_observations))
        return logdet + self._whitened_trend.logdet() - plain.logdet()

    def _basis(self) -> Array:
        return self.trend.basis(self.centers)

    def _trend_directions(self) -> Array:
        """The U for which M^-1 - U U' takes the place of M^-1 in the restricted likelihood."""
        rows = self._whitened_trend.whitened(self._whitened[self.y.shape[1] :].T).T
        return clean(self.whitening[1].solve_rows(np.array(rows, order="C"), transposed=True).T)

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        columns, factor = self.whitening
        a = np.ascontiguousarray((self.fit.weights / np.sqrt(variances)).T[np.isfinite(variances)])
        contract = by_columns(columns) if "parameters" in wrt else lambda *_: np.zeros(0)
        U = None if self.trend.is_plain else self._trend_directions()
        del self.factorization  # its memory serves for the inverse
        d_parameters, d_noise = likelihood_gradient(contract, factor.invert(), a)
        if U is not None:
            d_noise += len(a) / 2 * dense.row_dots(U, U)
            if "parameters" in wrt:
                d_parameters += (
                    len(a) / 2 * columns.pairing(columns.Z, U, U, ["parameters"]).d_parameters
                )
        return EvidenceGradient(d_parameters, d_noise)

    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        if factor == 1 and len(outputs) == self.y.shape[1]:
            return self
        some = replace(self, y=self.y.take(outputs, axis=1), noise=np.asarray(factor * self.noise))
        if factor == 1:
            some.factorization = self.factorization
        return some

    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        y = np.concatenate([self.y, y])
        if self.trend.needed:  # the kernel must be completed for the new rows too
            X, noise = stack(self.centers, X), np.append(self.noise, np.full(len(X), noise))
            return type(self)(completed(self.kernel, X), X, y, noise, self.trend)
        found = self.factorization._extended(X, noise)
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
        f += self.trend.values(self.centers[rows], b)
        residual = np.abs(self.y[rows] - f - noise[rows, None] * a[rows]).max(axis=0)
        size = np.abs(self.y).max(axis=0)
        spread = self.y.std(axis=0) + _MIN_SPREAD * size if self.trend else size
        return float((residual / np.where(spread > 0, spread, 1)).max())

    def saved(self) -> dict[str, Any]:
        return {"y": self.y, "jittered": self.noise}

    @classmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        m = model.n_units
        noise = as_noise(read("jittered", (m,)), m)
        kernel = completed(model.kernel, model.centers) if trend.needed else model.kernel
        return cls(kernel, model.centers, clean(read("y", (m, k))), noise, trend)
