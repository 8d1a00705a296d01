"""`PolynomialTrend`, the part of a model that is a polynomial of the features."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, threads
from .._runtime.arrays import FLOAT64
from .._runtime.deferred import cached_property
from .._runtime.scalars import as_count

#: The monomials are held for this many entries at a time.
_BLOCK_ENTRIES = 1 << 20


@dataclass(frozen=True, eq=False, repr=False)
class PolynomialTrend:
    """A polynomial without a constant term, in the coordinates ``u = (x - origin) @ axes``.

    A fit chooses coordinates in which its rows are centred and uncorrelated, so that the polynomial
    is well conditioned on map coordinates and timestamps.

    Parameters
    ----------
    degree : int
    origin : array-like of shape (d,)
    axes : array-like of shape (d, r)
    coefficients : array-like of shape (s,) or (s, k)
        One row for each monomial, by degree and then in the order of
        ``itertools.combinations_with_replacement``: u0, u1, u0 u0, u0 u1, u1 u1, ...

    Examples
    --------
    >>> PolynomialTrend(2, [10.0], [[1.0]], [0.0, 3.0])([[12.0]])
    array([12.])
    """

    __module__ = "rkhs_fast"

    degree: int
    origin: Any
    axes: Any
    coefficients: Any

    def __post_init__(self) -> None:
        vars(self)["degree"] = as_count(self.degree, "degree")
        for name in ("origin", "axes", "coefficients"):
            vars(self)[name] = arrays.frozen(arrays.as_real(getattr(self, name), name), FLOAT64)
        if self.axes.ndim != 2 or self.origin.shape != self.axes.shape[:1]:
            raise ValueError(
                f"axes must have a row for each entry of origin, got shape {self.axes.shape}"
            )
        count = monomial_count(self.axes.shape[1], self.degree) - 1
        if self.coefficients.shape[:1] != (count,) or self.coefficients.ndim > 2:
            raise ValueError(
                f"coefficients must have {count} rows, got shape {self.coefficients.shape}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PolynomialTrend.__init__(self, **state)

    def __repr__(self) -> str:
        return f"PolynomialTrend(degree={self.degree})"

    def __call__(self, X: Any) -> Array:
        """The polynomial's values.

        Parameters
        ----------
        X : array-like of shape (q, d)
            Its columns go by position.

        Returns
        -------
        ndarray of shape (q,) or (q, k)
        """
        X = arrays.as_points(X, "X")
        arrays.check_features(X, "X", len(self.origin), "the trend")
        return self._values(X).reshape(X.shape[0], *self.coefficients.shape[1:])

    def _values(self, X: Points) -> Array:
        C = arrays.as_matrix(self.coefficients)
        f = np.empty((X.shape[0], C.shape[1]))
        for rows in threads.slices(len(f), 1 + _BLOCK_ENTRIES // len(C)):
            f[rows] = np.einsum("ia,ao->io", self._basis(X[rows]), C)
        return f

    def _with(self, coefficients: Array) -> "PolynomialTrend":
        return PolynomialTrend(self.degree, self.origin, self.axes, coefficients)

    @classmethod
    def _zero(cls, degree: int, origin: Array, axes: Array) -> "PolynomialTrend":
        return cls(degree, origin, axes, np.zeros(monomial_count(axes.shape[1], degree) - 1))

    @cached_property
    def _steps(self) -> list[tuple[Array, Array]]:
        """For each degree beyond 1, its monomials as products of a lower one and a coordinate."""
        r = self.axes.shape[1]
        steps, last = [], np.arange(r)
        for _ in range(1, self.degree):
            lower, last = np.nonzero(last[:, None] <= np.arange(r))
            steps.append((lower, last))
        return steps

    def _by_degree(self, X: Points) -> list[Array]:
        rows = X if arrays.is_dense(X) else X.toarray()
        columns = [np.einsum("id,dr->ir", rows - self.origin, self.axes)]
        for lower, factors in self._steps:
            columns.append(columns[-1][:, lower] * columns[0][:, factors])
        return columns

    def _basis(self, X: Points) -> Array:
        """The monomials at each row."""
        return np.concatenate(self._by_degree(X), axis=1)

    def _gradient(self, X: Array, C: Array) -> Array:
        """The gradient at each row, of the polynomial whose coefficients are that row of C."""
        if self.degree == 1:
            return np.asarray(np.einsum("ir,dr->id", C + np.zeros((len(X), 1)), self.axes))
        columns = self._by_degree(X)
        ends = np.cumsum([each.shape[1] for each in columns])
        slopes = np.hsplit(np.array(np.broadcast_to(C, (len(X), ends[-1]))), ends[:-1])
        for at in reversed(range(len(self._steps))):
            (lower, factors), above = self._steps[at], slopes[at + 1]
            np.add.at(slopes[at].T, lower, (above * columns[0][:, factors]).T)
            np.add.at(slopes[0].T, factors, (above * columns[at][:, lower]).T)
        return np.asarray(np.einsum("ir,dr->id", slopes[0], self.axes))


def monomial_count(d: int, degree: int) -> int:
    """The number of monomials of d variables, with the constant. A degree of -1 has none."""
    return math.comb(d + degree, d) if degree >= 0 else 0
