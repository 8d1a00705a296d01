"""What the exact and the variational posterior share.

The posterior given all rows, from the Cholesky factor of K + diag(noise).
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

#: The least share of K(x, x) that is searched as noise, and that is added between centres.
#: Rounding then moves a log likelihood by about 1e-5 for each row.
NUGGET = 1e-11

#: Gives a saved field by its name, and refuses one that has none of the shapes after that.
FieldReader: TypeAlias = Callable[..., Any]

#: The equations are checked on this many rows, and on those that jitter changes most.
_CHECKED = 24
#: Where rounding spoils the mean, the noise is raised to these shares of K(x, x) in turn.
_FLOORS = (1e-12, 1e-10, 1e-8)
#: A spread below this share of y's size is lost when the mean is subtracted.
_LEAST_SPREAD = 1e-10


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
    def doubts(self, X: Points, features: Array) -> Array:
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
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        """The posterior of k of the model's outputs."""

    def evidence(self, variances: Array) -> float:
        """The log likelihood at the best constant mean, or a lower bound on it."""
        squares = float((self.fit.squares / variances).sum())
        logs = np.log(variances[np.isfinite(variances)])
        complexity = self.complexity() + self.m * float(logs.mean())
        return log_density(squares, complexity, self.m, len(logs))

    def variance(self, X: Points) -> Array:
        self.doubts(X[:0], np.empty((0, self.centers.shape[0])))  # fills the threads' caches
        return posterior_variance(self.kernel, *self.whitening, X, self.doubts)

    def covariance(self, X: Points) -> Array:
        columns, factor = self.whitening
        require_covariance(X.shape[0], 2 * factor.n)
        features = factor.solve_rows(columns.gram(X))
        return posterior_covariance(self.kernel, X, features, self.doubts(X, features))


def harmonic_mean(noise: Array) -> float:
    """m times the reg of the ridge problem with the same solution, whose weights are 1 / noise."""
    least = float(noise.min())
    return least and least / float(np.mean(least / noise))


@dataclass(eq=False)
class ExactPosterior(Posterior):
    """`noise` is one number or one for each row. Unless it is made by `of`, it is factored when needed."""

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
        """A guess at the constant, which takes y's level out of the arithmetic."""
        return self.trend.constant_part(self.y[0])

    @cached_property
    def _whitened_trend(self) -> TrendFit:
        """Generalised least squares is ordinary least squares after L^-1."""
        return TrendFit(self._whitened[self.y.shape[1] :].T, np.ones(self.m))

    @cached_property
    def fit(self) -> PosteriorMean:
        z, level = self._whitened[: self.y.shape[1]].copy(), self._offset
        if self.trend:
            level = level + self.trend.intercept(self._whitened_trend.coefficients(z.T))
            z = clean(self._whitened_trend.residuals(z.T).T)
        squares = dense.row_dots(z, z)
        weights = self.whitening[1].solve_rows(z, transposed=True).T
        return PosteriorMean(np.ascontiguousarray(weights), level, squares)

    def doubts(self, X: Points, features: Array) -> Array:
        """Those of the trend (Rasmussen and Williams, equation 2.42)."""
        if not self.trend:
            return features[:, :0]
        explained = dense.matmul(features, self._whitened[self.y.shape[1] :].T)
        return self._whitened_trend.whitened(self.trend.basis(X) - explained)

    def precision(self) -> tuple[Triangle, Array]:
        """W and U such that W'W - U U' is the inverse of M among the weights with H'c = 0.

        W takes the place of the factor, which is made again if it is needed later.
        """
        factor, U = self.whitening[1], np.empty((self.m, 0))
        if self.trend:
            U = self._whitened_trend.whitened(self._whitened[self.y.shape[1] :].T)
            U = factor.solve_rows(clean(U.T), transposed=True).T
        del self.factorization
        return factor.invert(), U

    def complexity(self) -> float:
        return self.factorization.logdet()

    def slopes(self, variances: Array, wrt: Container[str]) -> Slopes:
        columns, factor = self.whitening
        a = np.ascontiguousarray((self.fit.weights / np.sqrt(variances)).T[np.isfinite(variances)])
        contract = by_columns(columns) if "parameters" in wrt else lambda *_: np.zeros(0)
        del self.factorization  # its memory serves for the inverse
        return Slopes(*likelihood_gradient(contract, factor.invert(), a))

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
        found, floors = self, iter(_FLOORS)
        while (misfit := found._misfit(used := found.factorization.noise)) > tolerance:
            if (floor := next(floors, None)) is None:
                break
            raised = np.maximum(used, floor * self.kernel._diagonal(self.centers))
            found = replace(self, noise=raised)
        found.noise, asked = used, np.broadcast_to(asked, self.m)
        return found, used, found._misfit(asked) if (used > asked).any() else misfit

    def _misfit(self, noise: Array) -> float:
        """The largest entry of y - b - (K + diag(noise)) a that is seen, over y's spread."""
        a, b, _ = self.fit
        changed = np.abs((self.factorization.noise - noise)[:, None] * a).argmax(axis=0)
        rows = np.append(np.linspace(0, self.m - 1, _CHECKED).astype(np.intp), changed)
        f = self.whitening[0].product(self.centers[rows], a)
        left = np.abs(self.y[rows] - b - f - noise[rows, None] * a[rows]).max(axis=0)
        size = np.abs(self.y).max(axis=0)
        spread = self.y.std(axis=0) + _LEAST_SPREAD * size if self.trend else size
        return float((left / np.where(spread > 0, spread, 1)).max())

    def saved(self) -> dict[str, Any]:
        return {"y": self.y, "jittered": self.noise}

    @classmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        m = model.n_units
        noise = as_noise(read("jittered", (m,)), m)
        return cls(model.kernel, model.centers, clean(read("y", (m, k))), noise, trend)
