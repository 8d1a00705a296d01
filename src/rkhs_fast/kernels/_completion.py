"""Making a conditionally positive definite kernel definite on a fit's rows.

Such a kernel is definite only for weights that are orthogonal to some polynomials. On a bounded
domain, a large enough multiple of those polynomials' kernel makes it definite for all weights. If
the polynomials are in an unpenalised trend, that term changes neither the fit nor its variance. So
every solver can serve these kernels as it is.
"""

import dataclasses
from functools import reduce
from operator import mul
from typing import Any, cast

import numpy as np

from .._linalg.cholesky import Triangle
from .._linalg.dense import row_dots
from .._native.types import Array
from .._runtime.arrays import clean
from .._runtime.sampling import evenly_spaced
from ._algebra import Completed, Constant, Kernel
from ._profiles import Linear
from ._tree import fold, walk

#: The multiple is found on this many rows from all over, and as many of the outermost.
_ROWS = 64
#: It is raised by this factor until it suffices there, and then twice more for the other rows.
_GROWTH = 4.0
_MAX_TRIES = 20
#: This share of the largest entry is added to the diagonal, so that close rows do not decide.
_JITTER = 1e-9


def completed(kernel: Kernel, X: Array) -> Kernel:
    """The kernel, made positive definite on the dense rows X if it is only conditionally so.

    A kernel that was completed before, for other rows or parameters, gets a new polynomial term.
    """

    def visit(k: Any, _: None, parts: list[Kernel]) -> Kernel:
        return _with_polynomials(k.k1, X) if isinstance(k, Completed) else _with_parts(k, parts)

    return _with_polynomials(kernel, X) if kernel._trend_degree >= 0 else fold(walk(kernel), visit)


def uncompleted(kernel: Kernel) -> Kernel:
    """The kernel without the polynomial term of `completed`."""

    def visit(k: Any, _: None, parts: list[Kernel]) -> Kernel:
        return parts[0] if isinstance(k, Completed) else _with_parts(k, parts)

    return fold(walk(kernel), visit)


def _with_parts(kernel: Any, parts: list[Kernel]) -> Kernel:
    named = zip(kernel._parts, parts, strict=True)
    changes = {name: new for name, new in named if new is not getattr(kernel, name)}
    return cast(Kernel, dataclasses.replace(kernel, **changes) if changes else kernel)


def _with_polynomials(kernel: Kernel, X: Array) -> Kernel:
    X = clean(X)
    origin, extents = X.mean(axis=0), np.ptp(X, axis=0)
    images = (X - origin) / (extents := np.where(extents > 0, extents, 1))
    squares = row_dots(images, images)
    some = np.vstack([X[evenly_spaced(len(X), _ROWS)], X[np.argsort(squares)[-_ROWS:]]])
    linear = Linear(extents * (np.sqrt(squares.max()) or 1), origin=origin) + 1
    polynomials = reduce(mul, [linear] * kernel._trend_degree or [Constant()])
    K, P = (each._columns(some).symmetric_gram() for each in (kernel, polynomials))
    multiple = float(np.abs(K).max()) or 1.0
    K.flat[:: len(K) + 1] += _JITTER * multiple
    for _ in range(_MAX_TRIES):
        if Triangle.of(K + multiple * P).factor():
            return Completed(kernel, _GROWTH**2 * multiple * polynomials)
        multiple *= _GROWTH
    raise ValueError(f"{kernel} is not conditionally positive definite on these rows, or overflows")
