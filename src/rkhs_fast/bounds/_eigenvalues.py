"""An interval that holds every eigenvalue of S = P^1/2 K P^1/2.

A Ritz value lies below the largest eigenvalue, and a small residual does not show that Lanczos
missed no larger one. So its vectors only feed inequalities that hold for any vectors.
"""

import math

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from .._linalg import dense
from .._linalg.cg import Operator
from .._native.types import Array
from .._runtime import memory, threads
from .._runtime.arrays import clean
from .._runtime.blas_limit import serial_blas
from ._inputs import WeightedRows

#: Above this order a full decomposition costs far more than Lanczos.
DENSE_ROWS = 3000
#: Lanczos needs well more rows than the vectors that it keeps.
_FEWEST_FOR_LANCZOS = 64
#: Limits on its work. Stopping early loosens the bound, and never makes it false.
_RITZ_PAIRS, _RESTARTS, _POWER_STEPS = 24, 10, 30
#: The relative accuracy of a Ritz value, and how near the bound must come to it.
_TOLERANCE, _NEAR = 1e-8, 1e-6
_EPS = float(np.finfo(np.float64).eps)


def enclose(sample: WeightedRows) -> tuple[float, float, bool]:
    """Its ends, and whether they are the extreme eigenvalues, up to rounding."""
    m = sample.m
    if not sample.diagonal.any():
        return 0.0, 0.0, True
    exact = m < _FEWEST_FOR_LANCZOS or (m <= DENSE_ROWS and memory.fits(16 * m * m))
    with serial_blas():
        low, high = _decomposed(sample) if exact else _matrix_free(sample)
    rounding = 4 * _EPS * math.sqrt(m) * high
    return max(low - rounding, 0.0), high + rounding, exact


def _decomposed(sample: WeightedRows) -> tuple[float, float]:
    S = sample.weighted_gram()
    values = threads.interruptibly(lambda: np.linalg.eigvalsh(S))  # SciPy's holds the GIL
    return float(values[0]), float(values[-1])


def _matrix_free(sample: WeightedRows) -> tuple[float, float]:
    memory.require(
        8 * sample.m * (6 * _RITZ_PAIRS), f"Lanczos on {sample.m} rows", "Pass fewer rows."
    )
    root = np.sqrt(sample.p)[:, None]

    def apply(V: Array) -> Array:
        return np.asarray(root * sample.columns.symmetric_product(clean(root * V)))

    # Gershgorin's discs of K P, which has the eigenvalues of S.
    sums = sample.reduce_rows(sample.X, lambda K, _: np.einsum("ij,j->i", np.abs(K), sample.p))
    low = float((2 * sample.p * sample.diagonal - sums).min())
    if math.isfinite(sample.kernel._diagonal_bound):  # the bounded kernels have no negative value
        high = _ratio_bound(apply, _ritz_vectors(apply, root, 1))
    else:
        squares = sample.reduce_rows(sample.X, lambda K, _: np.einsum("ij,ij,j->i", K, K, sample.p))
        start = np.random.default_rng(0).standard_normal(root.shape)
        V = _ritz_vectors(apply, start, _RITZ_PAIRS)
        high = _remainder_bound(apply, V, dense.dot(sample.p, squares))
    return low, min(high, float(sums.max()))


def _ritz_vectors(apply: Operator, start: Array, count: int) -> Array:
    """Orthonormal estimates of up to `count` leading eigenvectors."""
    m = len(start)
    S = LinearOperator((m, m), lambda v: apply(v.reshape(m, 1)), dtype=np.float64)
    V: Array
    try:
        _, V = eigsh(S, count, which="LA", v0=start[:, 0], maxiter=_RESTARTS, tol=_TOLERANCE)
    except ArpackNoConvergence as unfinished:
        V = unfinished.eigenvectors if unfinished.eigenvectors.size else start
    return clean(scipy.linalg.qr(V, mode="economic")[0])


def _ratio_bound(apply: Operator, v: Array) -> float:
    """Collatz-Wielandt: with no negative entry in S or v, no eigenvalue exceeds max (S v) / v.

    A power step never raises the ratio, and mends entries of v that are too small to be right.
    """
    best = math.inf
    for _ in range(_POWER_STEPS):
        v = np.maximum(np.abs(v) / np.abs(v).max(), 1e-100)
        image = apply(v)
        best = min(best, float((image / v).max()))
        if best <= (1 + _NEAR) * dense.dot(v, image) / dense.dot(v, v):
            break
        v = image
    return best


def _remainder_bound(apply: Operator, V: Array, squares: float) -> float:
    """In a basis that extends V, S = [[H, R'], [R, T]], so |S| <= max(|H|, |T|) + |R|.

    T is bounded by what H leaves of `squares`, the squared Frobenius norm of S.
    """
    image = apply(V)
    H = dense.matmul(V.T, image)
    R = image - dense.matmul(V, H)
    rest = math.sqrt(max(squares - dense.dot(H, H), 0.0))
    bound = max(float(scipy.linalg.eigvalsh(H)[-1]), rest) + math.sqrt(dense.dot(R, R))
    return min(bound, math.sqrt(squares))
