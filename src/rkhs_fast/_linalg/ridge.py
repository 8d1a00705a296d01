"""Ridge regression in a basis of eigenvectors: eigenvalues mu, and projections z of the targets."""

import math
from collections.abc import Iterator

import numpy as np

from .._native.types import Array
from .dense import matmul, row_dots

#: A floor on the weight of the other rows, for a row that has all of it.
_LEAST_REST = 1e-16
#: Newton's method for a norm ends at this relative excess, or after this many steps.
_TOLERANCE, _MAX_STEPS = 1e-14, 100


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
