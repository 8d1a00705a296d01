"""Translating scikit-learn's Gaussian-process kernels into ours.

A translation includes the derivatives of our parameters in theta, which is scikit-learn's vector of
log hyperparameters, so that the chain rule can carry a gradient back.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.gaussian_process import kernels as theirs

from .._native.types import Array
from ..kernels import Constant, Gaussian, InverseMultiquadric, Kernel, Matern, Periodic, Polynomial

#: A kernel, and the derivatives of its parameters in theta, with a row for each.
_Part = tuple[Kernel, Array]
_BOUNDS = 1e-5, 1e5
#: At this step in a parameter, a central difference has about ten digits.
_STEP = 1e-5


class GPKernel(theirs.Kernel):  # type: ignore[misc]
    """One of this library's kernels, as a kernel of scikit-learn's Gaussian processes.

    :class:`GaussianProcessRegressor` wraps a plain kernel in this by itself. Wrap it yourself to
    combine it with scikit-learn's, as in ``GPKernel(kernel) + WhiteKernel()``.

    Parameters
    ----------
    kernel : Kernel
        Its ``parameters`` are ``theta``. Their bounds are scikit-learn's usual ones, 1e-5 and 1e5.
    """

    __module__ = "rkhs_fast.sklearn"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @property
    def theta(self) -> Array:
        """The kernel's ``parameters``."""
        return self.kernel.parameters

    @theta.setter
    def theta(self, theta: Array) -> None:
        self.kernel = self.kernel.with_parameters(theta)

    @property
    def hyperparameters(self) -> list[Any]:
        """One for each entry of ``theta``."""
        return [
            theirs.Hyperparameter(name, "numeric", _BOUNDS) for name in self.kernel.parameter_names
        ]

    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """The Gram matrix, and if asked its derivatives in ``theta``, by central differences.

        Parameters
        ----------
        X : array-like of shape (m, d)
        Y : array-like of shape (n, d), optional
        eval_gradient : bool

        Returns
        -------
        K : ndarray of shape (m, n)
        gradient : ndarray of shape (m, n, n_parameters)
            Only with ``eval_gradient``.
        """
        K = self.kernel(X := self._checked(X), Y)
        if not eval_gradient:
            return K
        gradient = np.empty((*K.shape, len(self.theta)))
        for at, step in enumerate(_STEP * np.eye(len(self.theta))):
            ahead, behind = (
                self.kernel.with_parameters(self.theta + s)(X, Y) for s in (step, -step)
            )
            gradient[..., at] = (ahead - behind) / (2 * _STEP)
        return K, gradient

    def diag(self, X: Any) -> Array:
        """K(x, x) for each row.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)
        """
        return self.kernel.diag(self._checked(X))

    def is_stationary(self) -> bool:
        """Whether K is known to depend only on the difference of two points.

        Returns
        -------
        bool
        """
        return math.isfinite(self.kernel._diagonal_bound)

    def __repr__(self) -> str:
        return f"GPKernel({self.kernel})"

    def _checked(self, X: Any) -> Any:
        self.kernel._check_definite(X := self.kernel._points(X, "X"))
        return X.astype(np.float64) if X.dtype.kind == "f" else X


class Translation(NamedTuple):
    """The kernel without its white-noise terms, those terms' sum, and both derivatives in theta."""

    kernel: Kernel
    white: float
    d_parameters: Array
    d_white: Array


def translate(kernel: Any, X: Array, theta: Array | None = None) -> Translation | None:
    """Our form of a scikit-learn kernel, at theta or else at the kernel's own parameters.

    The result is None if we have no such kernel, or if the kernel or theta is invalid. Reading
    theta here, and not through the kernel's own property, saves a millisecond.
    """
    reader = _ThetaReader(theta, X.shape[1] if X.ndim == 2 else 0)
    try:
        parts = [reader.term(term) for term in _terms(kernel)]
        found = [part for part in parts if part is not None]
        if not found or reader.left:
            return None
        whole = sum((ours for ours, _ in found[1:]), found[0][0])
        whole._points(X[:1], "X")
    except (_Untranslatable, ValueError, TypeError):  # scikit-learn will report any error
        return None
    return Translation(whole, reader.white, np.vstack([rows for _, rows in found]), reader.d_white)


class _Untranslatable(Exception):
    pass


def _class_of(kernel: Any) -> Any:
    """The kernel's class. Those of scikit-optimize only add a method to scikit-learn's."""
    cls = type(kernel)
    return getattr(theirs, cls.__name__, cls) if cls.__module__.startswith("skopt.") else cls


def _terms(kernel: Any) -> list[Any]:
    return _terms(kernel.k1) + _terms(kernel.k2) if _class_of(kernel) is theirs.Sum else [kernel]


class _ThetaReader:
    """Reads theta in scikit-learn's order: left to right, and by name within a kernel.

    Classes are matched exactly, since a subclass may compute anything.
    """

    def __init__(self, theta: Array | None, d: int) -> None:
        self._theta, self._d = theta, d
        #: The number of entries of theta that have not been read yet.
        self.left = 0 if theta is None else len(theta)
        self._units = np.eye(self.left)
        self.white, self.d_white = 0.0, np.zeros(self.left)

    def _next(self, count: int) -> slice:
        start = len(self._units) - self.left
        self.left -= 0 if self._theta is None else count
        return slice(start, start + count)

    def _take(self, kernel: Any, name: str) -> tuple[Any, Array]:
        """The next hyperparameter's value, and the derivatives of its logarithms in theta."""
        value = np.squeeze(getattr(kernel, name))
        if self._theta is None or getattr(kernel, f"hyperparameter_{name}").fixed:
            return value, np.zeros((value.size, len(self._units)))
        span = self._next(value.size)
        return np.exp(self._theta[span]).reshape(value.shape), self._units[span]

    def term(self, kernel: Any) -> _Part | None:
        if _class_of(kernel) is not theirs.WhiteKernel:
            return self._part(kernel)
        level, rows = self._take(kernel, "noise_level")
        self.white, self.d_white = self.white + float(level), self.d_white + level * rows[0]
        return None

    def _part(self, kernel: Any) -> _Part:
        if (
            type(kernel) is GPKernel
            and kernel.kernel._differentiable
            and kernel.kernel._trend_degree < 0
        ):
            span = self._next(count := len(kernel.theta))
            if self._theta is None:
                return kernel.kernel, np.zeros((count, 0))
            return kernel.kernel.with_parameters(self._theta[span]), self._units[span]
        match _class_of(kernel):
            case theirs.Sum:
                (k1, rows1), (k2, rows2) = self._part(kernel.k1), self._part(kernel.k2)
                return k1 + k2, np.vstack([rows1, rows2])
            case theirs.Product:
                (k1, rows1), (k2, rows2) = self._part(kernel.k1), self._part(kernel.k2)
                if _class_of(kernel.k1) is theirs.ConstantKernel:  # cheaper than a Product
                    return k1._diagonal_bound * k2, np.vstack([rows2, rows1])
                return k1 * k2, np.vstack([rows1, rows2])
            case theirs.ConstantKernel:
                value, rows = self._take(kernel, "constant_value")
                return Constant(value), rows
            case theirs.RBF | theirs.Matern:
                scale, rows = self._take(kernel, "length_scale")
                nu = getattr(kernel, "nu", math.inf)
                return Gaussian(scale) if nu == math.inf else Matern(scale, nu=nu), rows
            case theirs.RationalQuadratic:
                (alpha, by_alpha), (scale, rows) = (
                    self._take(kernel, n) for n in ("alpha", "length_scale")
                )
                ours = InverseMultiquadric(float(scale) * math.sqrt(2 * alpha), power=alpha)
                return ours, np.vstack([rows + by_alpha / 2, 0 * rows, by_alpha])
            case theirs.ExpSineSquared if self._d == 1:  # theirs uses the Euclidean distance
                (scale, rows), (period, by_period) = (
                    self._take(kernel, n) for n in ("length_scale", "periodicity")
                )
                return Periodic(scale, period=period), np.vstack([rows, by_period])
            case theirs.DotProduct:
                return self._polynomial(kernel, 1)
            case theirs.Exponentiation if _class_of(kernel.kernel) is theirs.DotProduct:
                if float(kernel.exponent).is_integer():
                    return self._polynomial(kernel.kernel, int(kernel.exponent))
        raise _Untranslatable

    def _polynomial(self, kernel: Any, degree: int) -> _Part:
        root, rows = self._take(kernel, "sigma_0")
        ours = Polynomial(degree=degree, offset=root**2)
        return ours, np.vstack([0 * rows, 2 * rows])[: len(ours.parameters)]
