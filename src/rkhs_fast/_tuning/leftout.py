"""What the square-loss fit predicts for rows that it has not seen, without refitting."""

from typing import NamedTuple

import numpy as np

from .._exact.factorization import factored
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._runtime.deferred import linalg
from ..kernels import Kernel
from .blocks import each
from .groups import Groups


class LeftOut(NamedTuple):
    residuals: Array
    #: Of each residual, if y has the covariance K + diag(noise).
    variances: Array


def _left_out(factor: Triangle, y: Array, group: Array, intercept: bool) -> LeftOut:
    """For the matrix M = L L', with each group left out in turn.

    With A the inverse of M, less its part along the constant if there is an intercept, the
    residuals of a group g are A_gg^-1 (A y)_g. An intercept needs two groups.
    """
    m = factor.n
    solved, W = factor.solve(np.column_stack([y, np.ones(m)])), factor.invert()
    a, ones = solved[:, :-1], solved[:, -1:]
    along = intercept * ones / np.sqrt(ones.sum())
    a = a - along * np.einsum("ij,ik->k", along, y)
    diagonal = -(along[:, 0] ** 2)
    for band in W.bands:
        diagonal[: band.shape[1]] += dense.column_dots(band, band)
    variances = 1 / np.maximum(diagonal, 1e-300)
    residuals = a * variances[:, None]
    if (shared := np.flatnonzero(np.bincount(group) > 1)).size:
        whole = W._copy_rows(np.zeros((m, m)))
        for rows in (np.flatnonzero(group == label) for label in shared):
            A = dense.matmul(whole[:, rows].T, whole[:, rows]) - along[rows] * along[rows].T
            inverse = linalg.pinvh(A)
            residuals[rows], variances[rows] = dense.matmul(inverse, a[rows]), inverse.diagonal()
    return LeftOut(residuals, variances)


def _in_block(block: Groups, kernel: Kernel, noise: Array, intercept: bool) -> LeftOut:
    """For each row of a merged sample, from the other groups."""
    level = intercept * np.einsum("i,ij", block.p, block.y)
    if block.n_groups == 1:  # nothing is left to learn from
        return LeftOut(block.y - level, kernel._diagonal(block.X) + noise)
    factor = factored(kernel, block.X, noise)._factor
    return _left_out(factor, block.y - level, block.group, intercept)


def in_blocks(blocks: list[Groups], kernel: Kernel, noise: list[Array], intercept: bool) -> LeftOut:
    """The results of all the blocks, one after another."""
    found = each(
        lambda i: _in_block(blocks[i], kernel, noise[i], intercept),
        len(blocks),
        kernel._thread_safe,
    )
    return LeftOut._make(map(np.concatenate, zip(*found, strict=True)))
