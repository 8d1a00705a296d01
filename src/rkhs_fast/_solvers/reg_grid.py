"""The rule of reg="auto": choose the value on a grid with the least leave-one-out error."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from .._linalg.dense import matmul, row_dots
from .._native.types import Array

#: A search lets the kernel adapt to no smaller reg than this, relative to the kernel's mean
#: diagonal. Float64 still solves such a problem well.
MIN_REG = 1e-10
#: This is the largest reg on the same scale. At it, every model is a constant.
MAX_REG = 100.0
#: Neighbours on the grid differ by this factor.
REG_STEP = 10**0.25
#: The other rows' weight, 1 - p_i, is raised to this in case one row has all of the weight.
_MIN_OTHER_WEIGHT = 1e-16


class LeftOutPath(Protocol):
    """The solutions of one square-loss problem at every reg."""

    #: The mean of K(x, x), or of the part of it that the centres explain.
    scale: float

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output."""


def best_reg(path: LeftOutPath, slack: float = 0.0) -> float:
    """The reg that the rule chooses from the default grid."""
    regs = default_regs(path.scale)
    return least_error_reg(regs, path.loo_error(regs), slack)


def default_regs(scale: float) -> Array:
    """The grid, from where rounding begins up to `MAX_REG`, for a kernel of this mean diagonal."""
    return np.asarray(scale * np.logspace(-11, 2, 53))


def least_error_reg(regs: Array, errors: Array, slack: float = 0.0) -> float:
    """The largest reg whose error, summed over outputs, is within `slack` of the least."""
    totals = errors.sum(axis=1)
    return float(regs[totals <= totals.min() * (1 + slack)].max())


def descend_grid(is_better: Callable[[int, int], bool], stride: int = 1) -> int:
    """A local minimum on a grid where each place costs a fit, so that few can be tried.

    The search starts at place 0 and moves on while `is_better(next_place, place)`. It tries the
    higher places first.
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
        inverse = 1 / (mu[:, None] + regs * max(1 - p[0], _MIN_OTHER_WEIGHT))
        diagonals = matmul(G * G, inverse)
        scaled = (inverse[:, :, None] * z[:, None, :]).reshape(len(mu), len(regs) * z.shape[1])
        solved = matmul(G, scaled).reshape(len(G), len(regs), z.shape[1])
        yield from zip(solved.transpose(1, 0, 2), diagonals.T, strict=True)
        return
    G = np.ascontiguousarray(G)
    for reg in regs:
        scaled = G / (mu + reg * np.maximum(1 - p[:, None], _MIN_OTHER_WEIGHT))
        yield matmul(scaled, z), row_dots(scaled, G)
