"""Posterior variances from a factor L of the centres' matrix. A row's features are L^-1 K(Z, x)."""

from collections.abc import Callable

import numpy as np

from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array, Points
from .._runtime import memory, threads
from .._runtime.blas_limit import serial_blas
from ..kernels import Kernel
from ..kernels._columns import Columns

#: A task has about this many multiply-adds, within these numbers of rows.
_TASK, _TASK_ROWS = 2e10, (32, 256)


def posterior_variance(
    kernel: Kernel,
    columns: Columns,
    factor: Triangle,
    X: Points,
    doubts: Callable[[Array], Array] | None = None,
) -> Array:
    """The diagonal of `posterior_covariance`, from a block of rows' features at a time."""
    found = kernel._diagonal(X)

    def adjust(rows: slice) -> None:
        features = factor.solve_rows(columns.gram(X[rows]), inverses=inverses)
        found[rows] -= dense.row_dots(features, features)
        if doubts is not None:
            found[rows] += dense.row_dots(more := doubts(features), more)

    tasks = threads.slices(X.shape[0], int(np.clip(_TASK / factor.n**2, *_TASK_ROWS)))
    with serial_blas():
        inverses = factor.block_inverses() if X.shape[0] > 2 * factor.height else None
        threads.run(adjust, tasks, parallel=columns.parallel)
    return np.maximum(found, 0)


def require_covariance(q: int, features: int) -> None:
    advice = "Ask for fewer rows, or for their variances alone."
    memory.require(8 * q * (q + features), f"the covariance of {q} rows", advice)


def posterior_covariance(
    kernel: Kernel, X: Points, features: Array, doubts: Array | None = None
) -> Array:
    """K(X, X) - features features' + doubts doubts', with no negative variance."""
    C = kernel._columns(X).symmetric_gram()
    dense.add_squares(features.T, C, -1.0)
    if doubts is not None:
        dense.add_squares(doubts.T, C)
    np.fill_diagonal(C, np.maximum(C.diagonal(), 0))
    return dense.mirror(C)
