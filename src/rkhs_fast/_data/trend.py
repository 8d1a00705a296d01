"""The part of a model that is not penalised: nothing, or a constant for each output.

A trend is a sum of basis functions, whose values at the rows form the matrix H. Its coefficients
have a row for each basis function and a column for each output. Solvers meet it in two ways. They
fit it to residuals by least squares, and they keep an exact model's weights c orthogonal to it, so
that H'c = 0 (Wahba, "Spline Models for Observational Data", chapter 1).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._linalg.cg import Operator
from .._native.types import Array, Points
from .._runtime.deferred import cached_property
from .._runtime.scalars import as_flag


@dataclass(frozen=True)
class Trend:
    """The choice of basis functions. A trend without any is false in a condition."""

    #: The number of basis functions, which is 1 for a constant.
    size: int

    def __bool__(self) -> bool:
        return self.size > 0

    def basis(self, X: Points) -> Array:
        """The matrix H for these rows."""
        return np.ones((X.shape[0], self.size))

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


class TrendFit:
    """Least squares over the columns of H, with a weight p for each row."""

    def __init__(self, H: Array, p: Array) -> None:
        self._H, weighted = H, p[:, None] * H
        self._gram = np.einsum("ia,ib->ab", weighted, H)
        self._solver = np.einsum("ia,ab->ib", weighted, _inverse(self._gram))

    def coefficients(self, values: Array) -> Array:
        return np.asarray(np.einsum("ia,io->ao", self._solver, values))

    def residuals(self, values: Array) -> Array:
        """The values, less the trend that fits them best."""
        return np.asarray(values - np.einsum("ia,ao->io", self._H, self.coefficients(values)))

    def whitened(self, rows: Array) -> Array:
        """Convert rows of values of the basis functions to a basis that is orthonormal under p."""
        return np.asarray(np.einsum("ia,ba->ib", rows, self._inverse_root))

    @cached_property
    def _inverse_root(self) -> Array:
        return _inverse(np.linalg.cholesky(self._gram))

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


def _inverse(A: Array) -> Array:
    """Of each square matrix along the last two axes. A small fit would feel a call to LAPACK."""
    return np.asarray(1 / A if A.shape[-1] <= 1 else np.linalg.inv(A))
