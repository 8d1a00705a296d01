"""The density of y under N(0, M), and its gradient, from M's Cholesky factor L."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._linalg.cholesky import Triangle
from .._native import blas
from .._native.types import Array
from .._runtime import threads
from ..kernels._columns import Columns

#: A tile on the diagonal is contracted in strips of this many rows, to skip most of its zeros.
_STRIP = 256

#: Gives the gradient of sum(G * K[rows, span]) in the kernel's parameters.
Contraction: TypeAlias = Callable[[slice, slice, Array], Array]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A log likelihood and its gradient.

    Attributes
    ----------
    value : float
    d_parameters : ndarray
        In ``kernel.parameters``.
    d_noise : float or ndarray of shape (m,)
        In the noise itself, not its logarithm, and shaped as the noise was given.
    """

    __module__ = "rkhs_fast"  # pickles hold this name, which outlasts the private layout

    value: float
    d_parameters: Array
    d_noise: Any


def log_density(squares: float, logdet: float, m: int, k: int) -> float:
    """Of k independent columns of m rows, where `squares` is the sum of their y' M^-1 y."""
    return -(squares + k * (logdet + m * math.log(math.tau))) / 2


def by_columns(columns: Columns) -> Contraction:
    def contract(rows: slice, span: slice, G: Array) -> Array:
        sums = columns.block_contract(columns.Z[rows], span, G, ("parameters",))
        return np.asarray(sums.d_parameters)

    return contract


def likelihood_gradient(contract: Contraction, W: Triangle, a: Array) -> tuple[Array, Array]:
    """In the kernel's parameters and in each row's noise. The k rows of `a` are M^-1 y.

    The gradient in M is (a'a - k M^-1) / 2. Each tile of one triangle of that is formed from
    W = L^-1, contracted with K's derivatives while it is in cache, and dropped.
    """
    k, d_noise = len(a), np.empty(W.n)

    def term(tile: tuple[int, int]) -> Array:
        G, rows, span = W.squared(*tile), W.spans[tile[0]], W.spans[tile[1]]
        if rows != span:
            blas.gemm(a[:, rows].T, a[:, span], G, -1 / k, 1.0)
            return contract(rows, span, G)
        blas.syrk(a[:, rows].T, G, -1 / k)
        diagonal = G.ravel()[:: len(G) + 1]
        diagonal /= 2  # every other entry also stands for its mirror image
        d_noise[rows] = -k * diagonal
        total = None
        for strip in threads.slices(len(G), _STRIP):
            start, stop = rows.start + strip.start, rows.start + strip.stop
            part = contract(slice(start, stop), slice(rows.start, stop), G[strip, : strip.stop])
            total = threads.add(total, part)
        return np.asarray(total)

    tiles = [(i, j) for i in range(len(W.bands)) for j in range(i + 1)]
    return -k * threads.add_up(term, tiles), d_noise
