"""The exact posterior given a function's values and some of its slopes.

A slope is a linear functional of f, so it is observed as a value is (Rasmussen and Williams, 2006,
section 9.4). Here that functional is the difference between two points on either side of the row,
at a small share of the kernel's length. So the mean is an ordinary `KernelModel`, and every
differentiable kernel serves. The result is within about 1e-5 of that with exact derivatives.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from .._data import Trend
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import memory
from .._runtime.arrays import FLOAT64, clean
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._base import indefinite
from ..kernels._columns import Columns, LossSums
from ..kernels._completion import completed
from .factorization import jittered_noises
from .posterior import EvidenceGradient, ExactPosterior, FieldReader, PosteriorMean

#: The two points are this share of the kernel's length from the row. A difference's error grows
#: with its square, and rounding with the inverse of that.
_STEP = 2e-3
#: That length is taken to be at most this many times the feature's spread.
_MAX_LENGTH = 1e3
#: This share of a slope's variance is added to its noise, which covers that rounding.
_SLOPE_NUGGET = 1e-9
#: A likelihood's gradient holds this many matrices of the size of the points' Gram matrix.
_MATRICES = 3


class Slopes(NamedTuple):
    """The observed slopes, each along one feature at one row. The fields' names appear in files."""

    rows: Array
    features: Array
    values: Array
    #: The spread of each feature. A slope times this is in the units of y, and so is its noise.
    spreads: Array

    @classmethod
    def of(cls, gradients: Array, spreads: Array) -> "Slopes":
        rows, features = np.nonzero(~np.isnan(gradients))
        return cls(rows, features, gradients[rows, features], spreads)


class _ObservedColumns(Columns):
    """The covariances of f(x) with the observations, which are A times f at some points."""

    def __init__(self, points: Columns, A: Any) -> None:
        super().__init__(points.Z, FLOAT64, points.cost)
        self._points, self._A, self.n = points, A, A.shape[0]
        self.whole = slice(0, self.n)

    def block(self, X: Points, span: slice, out: Array) -> None:
        out[:] = (self._A @ self._points.gram(X).T).T[:, span]

    def contract(self, X: Points, G: Array, wrt: Container[str]) -> LossSums:
        return self._points.contract(X, clean(G @ self._A), wrt)


@dataclass(eq=False)
class SlopePosterior(ExactPosterior):
    """The posterior of one output. Its `centers` are the m rows, and then the pairs of points.

    The observations are y and then the slopes. `noise` has an entry for each of the rows.
    """

    observed: Slopes
    slope_noise: float

    @classmethod
    def at(
        cls,
        kernel: Kernel,
        X: Array,
        y: Array,
        noise: Array,
        trend: Trend,
        observed: Slopes,
        slope_noise: float,
    ) -> Self:
        count = len(X) + 2 * len(observed.rows)
        what = f"a Gaussian process with {len(X)} values and {len(observed.rows)} slopes"
        memory.require(8 * _MATRICES * count**2, what, "Put NaN in place of some of the slopes.")
        steps = _STEP * np.minimum(kernel._lengths(X.shape[1]), _MAX_LENGTH * observed.spreads)
        moves = np.diag(steps)[observed.features]
        points = np.vstack([X, X[observed.rows] + moves, X[observed.rows] - moves])
        return cls(kernel, points, y, np.full(len(X), noise), trend, observed, slope_noise)

    @property
    def n_observations(self) -> int:
        return self.m + len(self.observed.rows)

    @cached_property
    def _A(self) -> Any:
        """The matrix that turns the values at the centres into the observations."""
        ahead, behind = np.split(self.centers[self.m :], 2)
        factors = sparse.diags_array(
            self.observed.spreads[self.observed.features] / (ahead - behind).sum(axis=1)
        )
        return sparse.block_diag(
            [sparse.eye_array(self.m), sparse.hstack([factors, -factors])], "csr"
        )

    @cached_property
    def _factored(self) -> tuple[Columns, Triangle, Array]:
        """The `whitening`, and the noise of each observation with any jitter."""
        columns = self.kernel._columns(self.centers)
        K = clean(self._A @ (self._A @ columns.symmetric_gram()).T)
        noise = np.append(self.noise, self.slope_noise + _SLOPE_NUGGET * K.diagonal()[self.m :])
        for raised in jittered_noises(noise, K.diagonal()):
            if (factor := Triangle.of(K + np.diag(raised))).factor():
                return _ObservedColumns(columns, self._A), factor, raised
        raise indefinite("its Cholesky factorisation fails even with jitter")

    @property
    def whitening(self) -> tuple[Columns, Triangle]:
        return self._factored[:2]

    def _basis(self) -> Array:
        return np.asarray(self._A @ self.trend.basis(self.centers))

    @property
    def _targets(self) -> Array:
        slopes = self.observed.values * self.observed.spreads[self.observed.features]
        return np.append(self.y - self._offset, slopes)[:, None]

    @cached_property
    def _own_fit(self) -> PosteriorMean:
        """The fit, with a weight for each observation."""
        return self._solved()

    @cached_property
    def fit(self) -> PosteriorMean:
        return self._own_fit._replace(weights=self._A.T @ self._own_fit.weights)

    def complexity(self) -> float:
        """It is for the slopes in their own units."""
        return super().complexity() - 2 * float(
            np.log(self.observed.spreads[self.observed.features]).sum()
        )

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        columns, factor = self.whitening
        U = self._own_fit.weights / np.sqrt(variances)
        U = U if self.trend.is_plain else np.hstack([U, self._trend_directions()])
        G = dense.matmul(U, U.T, add_to=-0.5 * clean(factor.solve(np.eye(factor.n))), factor=0.5)
        d_noise = G.diagonal().copy()
        if "parameters" not in wrt:
            return EvidenceGradient(np.zeros(0), d_noise)
        np.fill_diagonal(G[self.m :, self.m :], (1 + _SLOPE_NUGGET) * d_noise[self.m :])
        sums = columns.contract(self.centers, self._A.T @ G, ["parameters"])
        return EvidenceGradient(sums.d_parameters, d_noise)

    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        return self

    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        X, noise = (
            np.vstack([self.centers[: self.m], X]),
            np.append(self.noise, np.full(len(y), noise)),
        )
        kernel = completed(self.kernel, X) if self.trend.needed else self.kernel
        return self.at(
            kernel, X, np.vstack([self.y, y]), noise, self.trend, self.observed, self.slope_noise
        )

    def checked(self, asked: Array, tolerance: float) -> tuple[Self, Array, float]:
        a, b, _ = self._own_fit
        f = self.whitening[0].gram(self.centers[: self.m]) @ a + self.trend.values(
            self.centers[: self.m], b
        )
        misfit = np.abs(self.y - f - np.reshape(asked, (-1, 1)) * a[: self.m]).max()
        used = self._factored[2][: self.m]
        found = self if np.array_equal(used, self.noise) else replace(self, noise=used)
        return found, used, float(misfit / (np.abs(self._targets).max() or 1))

    def saved(self) -> dict[str, Any]:
        fields = self.observed._asdict() | {"noise": self.slope_noise}
        return super().saved() | {f"slopes.{name}": value for name, value in fields.items()}

    @classmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        (count,), (n, d) = np.shape(read("slopes.rows")), model.centers.shape
        rows, features, values = (read(f"slopes.{name}", (count,)) for name in Slopes._fields[:3])
        m = n - 2 * count
        if not (np.isin(rows, range(m)).all() and np.isin(features, range(d)).all()):
            raise ValueError("its slopes are not at its rows and features")
        observed = Slopes(
            rows.astype(np.intp), features.astype(np.intp), values, read("slopes.spreads", (d,))
        )
        kernel = completed(model.kernel, model.centers) if trend.needed else model.kernel
        y, noise = clean(read("y", (m, k))), read("jittered", (m,))
        return cls(kernel, model.centers, y, noise, trend, observed, read("slopes.noise", ()))
