"""The posterior given all rows, from the Cholesky factor of K + diag(noise)."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._exact.factorization import Factorization, as_noise, factored
from .._exact.likelihood import by_columns, likelihood_gradient
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime.arrays import clean
from .._runtime.caching import cached_property
from ..kernels import Kernel
from ..kernels._columns import Columns
from .posterior import FieldReader, Posterior, PosteriorMean, Slopes

#: The equations are checked on this many rows, and on those that jitter changes most.
_CHECKED = 24
#: Where rounding spoils the mean, the noise is raised to these shares of K(x, x) in turn.
_FLOORS = (1e-12, 1e-10, 1e-8)
#: A spread below this share of y's size is lost when the mean is subtracted.
_LEAST_SPREAD = 1e-10


@dataclass(eq=False)
class ExactPosterior(Posterior):
    """`noise` is one number or one for each row. Nothing is factored until it is needed."""

    kernel: Kernel
    centers: Points
    y: Array
    noise: Array
    has_intercept: bool

    def __post_init__(self) -> None:
        self.m = len(self.y)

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
        """The rows L^-1 y. With an intercept, y is less its first row, and L^-1 1 comes last."""
        y = np.c_[self.y - self.y[0], np.ones(self.m)] if self.has_intercept else self.y
        return self.whitening[1].solve_rows(np.array(y.T, order="C"), known=known)

    @cached_property
    def fit(self) -> PosteriorMean:
        z, level = self._whitened[: self.y.shape[1]].copy(), np.zeros(self.y.shape[1])
        if self.has_intercept:
            ones = self._whitened[-1:]
            shift = dense.matmul(z, ones.T) / dense.dot(ones, ones)
            z -= shift * ones
            level = self.y[0] + shift[:, 0]
        squares = dense.row_dots(z, z)
        weights = self.whitening[1].solve_rows(z, transposed=True).T
        return PosteriorMean(np.ascontiguousarray(weights), level, squares)

    def doubts(self, features: Array) -> Array:
        if not self.has_intercept:
            return features[:, :0]
        ones = self._whitened[-1:]
        return np.asarray((1 - dense.matmul(features, ones.T)) / np.sqrt(dense.dot(ones, ones)))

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
        whole = replace(self, centers=found._system.X, y=y, noise=found.noise)
        whole.factorization = found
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
        spread = self.y.std(axis=0) + _LEAST_SPREAD * size if self.has_intercept else size
        return float((left / np.where(spread > 0, spread, 1)).max())

    def saved(self) -> dict[str, Any]:
        return {"y": self.y, "jittered": self.noise}

    @classmethod
    def restored(cls, model: KernelModel, k: int, intercept: bool, read: FieldReader) -> Self:
        m = model.n_units
        noise = as_noise(read("jittered", (m,)), m)
        return cls(model.kernel, model.centers, clean(read("y", (m, k))), noise, intercept)
