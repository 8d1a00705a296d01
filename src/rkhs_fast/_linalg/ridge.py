"""Ridge regression in a basis of eigenvectors: eigenvalues mu, and projections z of the targets."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from .._native.types import Array
from .dense import matmul, row_dots

#: A floor on the weight of the other rows, for a row that has all of it.
_LEAST_REST = 1e-16
#: Newton's method for a norm ends at this relative excess, or after this many steps.
_TOLERANCE, _MAX_STEPS = 1e-14, 100
#: The regs that "auto" tries, over K's scale: four to a decade.
_GRID = np.logspace(-11, 2, 53)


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


def reg_for_norm(mu: Array, z: Array, reg: float, max_norm: float) -> float:
    """The least penalty from `reg` up at which |z / (mu + penalty)| is at most `max_norm`.

    Newton's method on 1 / norm, which is concave, so the steps rise to the root.
    """
    squares = row_dots(z, z)
    for _ in range(_MAX_STEPS):
        terms = squares / (mu + reg) ** 2
        norm = math.sqrt(terms.sum())
        if norm <= max_norm * (1 + _TOLERANCE):
            break
        reg += (norm / max_norm - 1) * norm**2 / float((terms / (mu + reg)).sum())
    return reg


class Path(Protocol):
    """The solutions of one square-loss problem at every reg."""

    scale: float  # the mean of K(x, x), or of the part that the centres explain

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output."""


def default_regs(scale: float) -> Array:
    """The grid of `reg="auto"`."""
    return np.asarray(scale * _GRID)


def least(regs: Array, errors: Array, slack: float = 0.0) -> float:
    """The largest reg whose error, summed over outputs, is within `slack` of the least."""
    totals = errors.sum(axis=1)
    return float(regs[totals <= totals.min() * (1 + slack)].max())


def best_reg(path: Path, slack: float = 0.0) -> float:
    regs = default_regs(path.scale)
    return least(regs, path.loo_error(regs), slack)
