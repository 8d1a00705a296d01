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


def _terms(kernel: Any) -> list[Any]:
    return _terms(kernel.k1) + _terms(kernel.k2) if type(kernel) is theirs.Sum else [kernel]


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

    def _take(self, kernel: Any, name: str) -> tuple[Any, Array]:
        """The next hyperparameter's value, and the derivatives of its logarithms in theta."""
        value = np.squeeze(getattr(kernel, name))
        if self._theta is None or getattr(kernel, f"hyperparameter_{name}").fixed:
            return value, np.zeros((value.size, len(self._units)))
        start, self.left = len(self._theta) - self.left, self.left - value.size
        span = slice(start, start + value.size)
        return np.exp(self._theta[span]).reshape(value.shape), self._units[span]

    def term(self, kernel: Any) -> _Part | None:
        if type(kernel) is not theirs.WhiteKernel:
            return self._part(kernel)
        level, rows = self._take(kernel, "noise_level")
        self.white, self.d_white = self.white + float(level), self.d_white + level * rows[0]
        return None

    def _part(self, kernel: Any) -> _Part:
        match type(kernel):
            case theirs.Sum:
                (k1, rows1), (k2, rows2) = self._part(kernel.k1), self._part(kernel.k2)
                return k1 + k2, np.vstack([rows1, rows2])
            case theirs.Product:
                (k1, rows1), (k2, rows2) = self._part(kernel.k1), self._part(kernel.k2)
                if type(kernel.k1) is theirs.ConstantKernel:  # cheaper than a Product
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
            case theirs.Exponentiation if type(kernel.kernel) is theirs.DotProduct:
                if float(kernel.exponent).is_integer():
                    return self._polynomial(kernel.kernel, int(kernel.exponent))
        raise _Untranslatable

    def _polynomial(self, kernel: Any, degree: int) -> _Part:
        root, rows = self._take(kernel, "sigma_0")
        ours = Polynomial(degree=degree, offset=root**2)
        return ours, np.vstack([0 * rows, 2 * rows])[: len(ours.parameters)]
