"""Ridge regression on a stored kernel matrix, which scikit-learn allows to be indefinite."""

import numpy as np

from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._runtime import memory, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.blas_limit import serial_blas


def check_symmetric(K: Array) -> None:
    """The margin admits a matrix that was computed in float32."""
    tolerance = 1e-4 * max(float(K.max()), -float(K.min()))
    for rows in threads.slices(len(K), 256):
        gaps = np.abs(np.subtract(K[rows], K[:, rows].T, dtype=np.float64))
        if gaps.max() > tolerance:
            i, j = np.argwhere(gaps > tolerance)[0] + (rows.start, 0)
            raise ValueError(
                f"the kernel matrix is not symmetric: K[{i}, {j}] is {K[i, j]:.9g}, but "
                f"K[{j}, {i}] is {K[j, i]:.9g}"
            )


def solve_stored(K: Array, y: Array, alpha: float, weight: Array) -> Array:
    """c with (K + alpha / weight) c = y; by least squares of least norm if that is singular."""
    m, root = len(K), np.sqrt(weight)[:, None]

    def matrix(copies: int) -> Array:
        memory.require(8 * copies * m * m, f"solving for {m} rows", "Use a built-in kernel.")
        M = np.multiply(K, root, order="C")
        M *= root.T
        M.flat[:: m + 1] += alpha
        return M

    with serial_blas():
        M = matrix(1)
        floor, factor = 1e-12 * M.diagonal(), Triangle.of(M)
        if factor.factor() and (factor.diagonal() ** 2 > floor).all():
            return np.asarray(root * factor.solve(root * y))
        del M, factor
        warn(
            f"Singular matrix in solving dual problem: at alpha={alpha:g} the kernel matrix is not "
            "positive definite. Using the least-squares solution instead.",
            AccuracyWarning,
        )
        values, U = dense.eigh(matrix(3))
        kept = np.abs(values) > m * np.finfo(float).eps * np.abs(values).max()
        gain = np.divide(1, values, out=np.zeros(m), where=kept)
        return np.asarray(root * dense.matmul(U, gain[:, None] * dense.matmul(U.T, root * y)))
