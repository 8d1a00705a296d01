"""The rule of reg="auto": the least leave-one-out error on a grid of values."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from .._linalg.dense import matmul, row_dots
from .._native.types import Array

#: The least reg, over the kernel's height, to which a search lets the kernel adapt. Float64 still
#: solves such a problem well.
LEAST_REG = 1e-10
#: The most, at which every model is a constant.
MOST_REG = 100.0
#: The ratio of neighbours on the grid.
REG_STEP = 10**0.25
#: A floor on the weight of the other rows, for a row that has all of it.
_LEAST_REST = 1e-16


class LeftOutPath(Protocol):
    """The solutions of one square-loss problem at every reg."""

    scale: float  # the mean of K(x, x), or of the part that the centres explain

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output."""


def default_regs(scale: float) -> Array:
    """From where rounding begins to `MOST_REG`."""
    return np.asarray(scale * np.logspace(-11, 2, 53))


def least_error_reg(regs: Array, errors: Array, slack: float = 0.0) -> float:
    """The largest reg whose error, summed over outputs, is within `slack` of the least."""
    totals = errors.sum(axis=1)
    return float(regs[totals <= totals.min() * (1 + slack)].max())


def best_reg(path: LeftOutPath, slack: float = 0.0) -> float:
    regs = default_regs(path.scale)
    return least_error_reg(regs, path.loo_error(regs), slack)


def descend_grid(is_better: Callable[[int, int], bool], stride: int = 1) -> int:
    """The same rule where each place on a grid costs a fit: from 0, go on while the next is better.

    Higher places are tried first.
    """
    place = 0
    for direction in (stride, -stride):
        while is_better(place + direction, place):
            place += direction
        if place:
            break
    return place


def leave_one_out_sums(
    G: Array, mu: Array, z: Array, regs: Array, p: Array
) -> Iterator[tuple[Array, Array]]:
    """For each reg and row i, sum_k G_ik z_k / s_ik and sum_k G_ik^2 / s_ik.

    s_ik = mu_k + reg (1 - p_i), since a refit without row i renormalises the other weights.
    """
    if len(p) and p.min() == p.max():
        inverse = 1 / (mu[:, None] + regs * max(1 - p[0], _LEAST_REST))
        diagonals = matmul(G * G, inverse)
        scaled = (inverse[:, :, None] * z[:, None, :]).reshape(len(mu), len(regs) * z.shape[1])
        solved = matmul(G, scaled).reshape(len(G), len(regs), z.shape[1])
        yield from zip(solved.transpose(1, 0, 2), diagonals.T, strict=True)
        return
    G = np.ascontiguousarray(G)
    for reg in regs:
        scaled = G / (mu + reg * np.maximum(1 - p[:, None], _LEAST_REST))
        yield matmul(scaled, z), row_dots(scaled, G)
