"""The part of a model that is not penalised: nothing, a constant, or a polynomial.

A trend is a sum of basis functions, whose values at the rows form the matrix H. Its coefficients
have a row for each basis function and a column for each output. Solvers meet it in two ways. They
fit it to residuals by least squares, and they keep an exact model's weights c orthogonal to it, so
that H'c = 0 (Wahba, "Spline Models for Observational Data", chapter 1).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._linalg.cg import Operator
from .._linalg.dense import matmul, row_dots
from .._model import PolynomialTrend
from .._model.polynomial import monomial_count
from .._native.types import Array, Points
from .._runtime.deferred import cached_property
from .._runtime.scalars import as_flag

#: An eigenvalue below this share of the largest, at a unit diagonal, is taken for rounding.
_MIN_EIGENVALUE = 1e-13


@dataclass(frozen=True)
class Trend:
    """The choice of basis functions. A trend without any is false in a condition."""

    #: The number of basis functions, which is 1 for a constant.
    size: int
    #: The functions after the constant are the monomials of this polynomial.
    monomials: PolynomialTrend | None = None
    #: With monomials, the inverse of H'PH on the problem's rows.
    precision: Any = field(default=None, compare=False)
    #: A conditionally positive definite kernel needs this many of the first functions.
    needed: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether it is at most an intercept that the kernel does not need."""
        return self.monomials is None and not self.needed

    @property
    def constant(self) -> "Trend":
        """The intercept alone, if there is one."""
        return Trend(min(self.size, 1))

    def __bool__(self) -> bool:
        return self.size > 0

    @property
    def lost(self) -> int:
        """The degrees of freedom that the restricted likelihood gives up: none, if it is plain."""
        return 0 if self.is_plain else self.size

    def basis(self, X: Points) -> Array:
        """The matrix H for these rows."""
        ones = np.ones((X.shape[0], min(self.size, 1)))
        return (
            ones
            if self.monomials is None
            else np.concatenate([ones, *self.monomials._by_degree(X)], axis=1)
        )

    def values(self, X: Points, coefficients: Array) -> Array:
        """The trend at the rows. Without monomials it is one row, which serves them all."""
        return coefficients[:1] if self.monomials is None else matmul(self.basis(X), coefficients)

    def leverages(self, X: Points) -> Any:
        """Each row's leverage in the fit of the trend alone, divided by the row's weight."""
        if self.monomials is None:
            return self.size
        return row_dots(matmul(H := self.basis(X), self.precision), H)

    def polynomial(self, coefficients: Array) -> PolynomialTrend | None:
        """The trend with these coefficients, without its constant."""
        return self.monomials and self.monomials._with(coefficients[1:])

    def on(self, X: Points, p: Array) -> "TrendFit":
        """The least-squares fit of this trend on the rows X, which have the weights p."""
        return TrendFit(self.basis(X), p)

    def intercept(self, coefficients: Array) -> Array:
        """The constant of each output."""
        return np.asarray(coefficients[:1].sum(axis=0))

    def constant_part(self, values: Array) -> Array:
        """These values of the constant term, or zeros if there is no such term."""
        return values * bool(self)

    def misses(self, y: Array) -> Array:
        """For each entry of y, whether it differs from the constant that fits the first row."""
        return np.asarray(y != self.constant_part(y[0]))


NO_TREND = Trend(0)
CONSTANT = Trend(1)


def as_trend(intercept: Any) -> Trend:
    """The trend for the caller's `intercept` flag. A `Trend` is returned as it is."""
    if isinstance(intercept, Trend):
        return intercept
    return CONSTANT if as_flag(intercept, "intercept") else NO_TREND


def trend_of(model: Any) -> Trend:
    """The trend with which a model that has `info` was fitted. It lacks its `precision`."""
    needed = monomial_count(model.centers.shape[1], model.kernel._trend_degree)
    size = model.info.intercept if model.trend is None else len(model.trend.coefficients) + 1
    return Trend(int(size), model.trend, needed=needed)


class TrendFit:
    """Least squares over the columns of H, with a weight p for each row."""

    def __init__(self, H: Array, p: Array) -> None:
        self._H, weighted = H, p[:, None] * H
        self._gram = np.einsum("ia,ib->ab", weighted, H)
        inverse = (
            _inverse(self._gram) if H.shape[1] <= 1 else self._inverse_root.T @ self._inverse_root
        )
        self._solver = np.einsum("ia,ab->ib", weighted, inverse)

    def coefficients(self, values: Array) -> Array:
        return np.asarray(np.einsum("ia,io->ao", self._solver, values))

    def residuals(self, values: Array) -> Array:
        """The values, less the trend that fits them best."""
        return np.asarray(values - np.einsum("ia,ao->io", self._H, self.coefficients(values)))

    def whitened(self, rows: Array) -> Array:
        """Convert rows of values of the basis functions to a basis that is orthonormal under p."""
        return np.asarray(np.einsum("ia,ba->ib", rows, self._inverse_root))

    def unwhitened(self, rows: Array) -> Array:
        """The transpose of `whitened`."""
        return np.asarray(np.einsum("ib,ba->ia", rows, self._inverse_root))

    def logdet(self) -> float:
        """The logarithm of the determinant of H'PH."""
        return float(np.linalg.slogdet(self._gram)[1])

    @cached_property
    def _inverse_root(self) -> Array:
        """It leaves out what the rows do not determine, as in a small part of them."""
        if len(self._gram) <= 1:
            return _inverse(np.sqrt(self._gram))
        return inverse_root(self._gram)

    def orthogonal(self, c: Array) -> Array:
        """The nearest weights with H'c = 0. Each row moves in proportion to its p."""
        sums = np.einsum("ia,io->ao", self._H, c)
        return np.asarray(c - np.einsum("ia,ao->io", self._solver, sums))

    def constrained(self, inverse: Operator, k: int = 1) -> Callable[[Array], tuple[Array, Array]]:
        """A function that maps a residual r to s = inverse(r - H b) and b, such that H's = 0.

        If `inverse` applies a different matrix to each output, k is the number of outputs.
        """
        H = self._H
        if not H.size:
            return lambda residual: (inverse(residual), residual[:0])
        images = np.array([inverse(np.repeat(column[:, None], k, axis=1)) for column in H.T])
        solvers = _inverse(np.einsum("ia,bio->oab", H, images))

        def solve(residual: Array) -> tuple[Array, Array]:
            step = inverse(residual)
            b = np.einsum("oab,bo->ao", solvers, np.einsum("ia,io->ao", H, step))
            return step - np.einsum("aio,ao->io", images, b), b

        return solve

    def preconditioner(self, inverse: Operator) -> Operator:
        """Adapt the preconditioner `inverse` to conjugate gradients subject to H'c = 0."""
        solve = self.constrained(inverse)
        return (lambda residual: solve(self.residuals(residual))[0]) if self._H.size else inverse


def inverse_root(gram: Array) -> Array:
    """An R for which R'R inverts a Gram matrix on its range. R has a row for each dimension."""
    sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, vectors = np.linalg.eigh(gram / sizes / sizes[:, None])
    kept = values > _MIN_EIGENVALUE * values[-1]
    return np.asarray((vectors[:, kept] / np.sqrt(values[kept])).T / sizes)


def _inverse(A: Array) -> Array:
    """Of each square matrix along the last two axes. A small fit would feel a call to LAPACK."""
    return np.asarray(1 / A if A.shape[-1] <= 1 else np.linalg.inv(A))
