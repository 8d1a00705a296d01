"""The posterior given all rows, from the Cholesky factor of K + diag(noise)."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._exact.factorization import Factorization, as_noise, factored
from .._exact.likelihood import by_columns, gradient
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime.arrays import as_matrix, clean
from .._runtime.caching import cached_property
from ..kernels import Kernel
from ..kernels._columns import Columns
from .posterior import Fit, Posterior, Reader, Slopes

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
    def _ones(self) -> Array:
        """L^-1 1, as a row."""
        return self.whitening[1].solve_rows(np.ones((1, self.m)))

    @cached_property
    def fit(self) -> Fit:
        factor, level = self.whitening[1], self.y.mean(axis=0) * self.has_intercept
        z = factor.solve_rows(np.array((self.y - level).T, order="C"))
        if self.has_intercept:
            shift = dense.matmul(z, self._ones.T) / dense.dot(self._ones, self._ones)
            z -= shift * self._ones
            level += shift[:, 0]
        squares = dense.row_dots(z, z)
        return Fit(np.ascontiguousarray(factor.solve_rows(z, transposed=True).T), level, squares)

    def doubts(self, features: Array) -> Array:
        if not self.has_intercept:
            return features[:, :0]
        ones = self._ones
        return np.asarray((1 - dense.matmul(features, ones.T)) / np.sqrt(dense.dot(ones, ones)))

    def complexity(self) -> float:
        return self.factorization.logdet()

    def slopes(self, variances: Array, wrt: Container[str]) -> Slopes:
        columns, factor = self.whitening
        a = np.ascontiguousarray((self.fit.weights / np.sqrt(variances)).T[np.isfinite(variances)])
        contract = by_columns(columns) if "parameters" in wrt else lambda *_: np.zeros(0)
        return Slopes(*gradient(contract, factor, a))

    def extended(self, X: Points, y: Array, noise: Array) -> "ExactPosterior":
        found = self.factorization._extended(X, noise)
        y = np.concatenate([self.y, y])
        whole = replace(self, centers=found._system.X, y=y, noise=found.noise)
        vars(whole)["factorization"] = found
        return whole

    def checked(self, asked: Array, tolerance: float) -> tuple["ExactPosterior", Array, float]:
        found = self
        for floor in _FLOORS:
            if found._misfit(used := found.factorization.noise) <= tolerance:
                break
            found = replace(
                self, noise=np.maximum(used, floor * self.kernel._diagonal(self.centers))
            )
        found.noise = found.factorization.noise
        return found, found.noise, found._misfit(np.broadcast_to(asked, self.m))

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
    def restored(cls, model: KernelModel, intercept: bool, read: Reader) -> Self:
        m, k = as_matrix(model.weights).shape
        noise = as_noise(read("jittered", (m,)), m)
        return cls(model.kernel, model.centers, clean(read("y", (m, k))), noise, intercept)
