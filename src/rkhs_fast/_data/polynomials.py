"""Posing a problem that has a polynomial trend, or a kernel that needs one.

The monomials are those of coordinates in which the rows are centred and uncorrelated. Only sums
over the rows are needed, so they may be on Dask.
"""

from typing import Any

import numpy as np

from .._linalg import dense
from .._model import PolynomialTrend
from .._model.polynomial import monomial_count
from .._native.types import Array
from .._runtime.arrays import clean, is_dense
from .._runtime.scalars import as_choice, as_count
from ..kernels import Kernel, Spherical
from ..kernels._completion import completed
from ..kernels._tree import walk
from .problem import Problem
from .rows import Rows, Source, fixed_sample
from .trend import Trend, inverse_root

#: The monomials are held for this many rows at a time.
_BLOCK_ROWS = 2048
#: A kernel is completed on this many rows of Dask data or of a memory map.
_SAMPLE_ROWS = 1 << 14


def as_degree(trend: Any, intercept: bool, kernel: Kernel) -> int:
    """The degree of the trend that the caller asks for and the kernel needs, or -1 for none."""
    needed = kernel._trend_degree
    if isinstance(trend, str):
        as_choice(trend, "trend, if not a degree,", ["auto"])
        return max(needed, intercept - 1)
    if (degree := as_count(trend, "trend", at_least=0)) < needed:
        raise ValueError(f"{kernel} needs a trend of degree {needed} or more, got {degree}")
    return degree


def with_trend(problem: Problem, degree: int, monomials: PolynomialTrend | None = None) -> Problem:
    """The problem with a trend of this degree, and with a kernel that is definite on its rows.

    The `monomials` may be given, if they are to be those of a model.
    """
    rows, kernel, d = problem.rows, problem.kernel, problem.rows.shape[1]
    needed = monomial_count(d, kernel._trend_degree)
    if degree < 1 and not needed:
        return problem.but(trend=Trend(degree + 1))
    some = (
        rows.X if isinstance(rows, Rows) and not rows.mapped else fixed_sample(rows, _SAMPLE_ROWS).X
    )
    if not (is_dense(some) and some.dtype.kind in "fiub"):
        raise ValueError(
            f"{kernel if needed else 'a polynomial trend'} needs dense rows of numbers"
        )
    if degree > 0 and not problem.loss._quadratic:
        raise ValueError(
            'a polynomial trend needs loss="square". Under another loss, add a Linear or '
            "Polynomial term to a positive definite kernel; its trend is then penalised."
        )
    if degree > 0 and any(isinstance(part, Spherical) for part, _ in walk(kernel)):
        raise ValueError(
            "a polynomial in longitude and latitude would jump at the date line, so Spherical "
            "takes no trend beyond a constant. Add a term Spherical(Linear()) instead."
        )
    trend = Trend(1, needed=needed)
    if degree > 0:
        trend = polynomial_trend(rows, monomials or monomials_for(rows, degree), needed)
    return problem.but(trend=trend, kernel=completed(kernel, some) if needed else kernel)


def monomials_for(rows: Source, degree: int, features: Array | None = None) -> PolynomialTrend:
    """The monomials of all the features, or of as many dimensions as these `features` span."""
    m, d = rows.shape
    if features is None and m < (size := monomial_count(d, degree)):
        raise ValueError(
            f"a trend of degree {degree} in {d} features needs at least {size} rows, but X has {m}"
        )
    first = clean(fixed_sample(rows, 1).X)[0]
    squares = rows.sum(_sums, Trend(d + 1, PolynomialTrend._zero(1, first, np.eye(d))))[0]
    mean = squares[0, 1:]
    used = np.ones(d) if features is None else np.isin(np.arange(d), features)
    axes = inverse_root((squares[1:, 1:] - np.outer(mean, mean)) * np.outer(used, used)).T
    if features is None and (r := axes.shape[1]) < d:
        shape = {0: "are all one point", 1: "all lie on one line", 2: "all lie in one plane"}
        raise ValueError(
            f"the rows of X {shape.get(r, f'span only {r} dimensions')}, so they do not determine "
            f"a trend in {d} features. Drop the features that are constant or follow from others."
        )
    return PolynomialTrend._zero(degree, first + mean, axes * used[:, None])


def polynomial_trend(rows: Source, monomials: PolynomialTrend, needed: int = 0) -> Trend:
    size = len(monomials.coefficients) + 1
    if len(root := inverse_root(rows.sum(_sums, Trend(size, monomials))[0])) < size:
        raise ValueError(
            f"the rows of X do not determine a trend of degree {monomials.degree}, because a "
            "polynomial is 0 on them all. Too few distinct rows do that, and so do rows on a "
            "circle or a feature with too few values."
        )
    return Trend(size, monomials, dense.matmul(root.T, root), needed)


def detrended(problem: Problem) -> Problem:
    """The problem with the least-squares polynomial taken out of y, which changes no model."""
    if problem.trend.monomials is None or problem.polynomial is not None:
        return problem
    squares, products = problem.rows.sum(_sums, problem.trend, problem.offset)
    root = inverse_root(squares)  # the rows may be only some of those that the trend was made for
    return problem.less(
        problem.trend.polynomial(dense.matmul(root.T, dense.matmul(root, products)))
    )


def _sums(rows: Rows, trend: Trend, offset: Any = 0.0) -> tuple[Array, Array]:
    """H'PH and H'P(y - offset)."""
    total = np.zeros((trend.size, trend.size + rows.y.shape[1]))
    for part in (rows[block] for block in rows.blocks(_BLOCK_ROWS)):
        H = trend.basis(part.X)
        dense.matmul((part.p[:, None] * H).T, np.hstack([H, part.y - offset]), add_to=total)
    return total[:, : trend.size], total[:, trend.size :]
