"""An interval that is sure to hold every eigenvalue of S = P^1/2 K P^1/2.

A small S is decomposed in full. A large one is never stored, and the Lanczos method estimates its
leading eigenvectors. Those estimates prove nothing by themselves: a Ritz value lies below the
largest eigenvalue, and a small residual does not show that no larger one was missed. So the Ritz
vectors are only put into inequalities that hold for any vectors.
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

#: Above this many rows, a full decomposition costs far more than Lanczos.
_MAX_DENSE_ROWS = 3000
#: Lanczos needs many more rows than the vectors that it keeps.
_MIN_LANCZOS_ROWS = 64
#: Lanczos computes at most this many Ritz vectors. Like the next two limits on the work, this can
#: loosen the bound, but never makes it false.
_MAX_RITZ_VECTORS = 24
_MAX_RESTARTS = 10
_MAX_POWER_STEPS = 30
#: Lanczos computes a Ritz value to this relative accuracy.
_RITZ_TOLERANCE = 1e-8
#: The power steps stop once the bound exceeds the Ritz value by no more than this share.
_BOUND_TOLERANCE = 1e-6
_EPS = float(np.finfo(np.float64).eps)


def eigenvalue_interval(sample: WeightedRows) -> tuple[float, float, bool]:
    """The interval's two ends, and whether they are the extreme eigenvalues up to rounding."""
    m = sample.m
    if not sample.diagonal.any():
        return 0.0, 0.0, True
    exact = m < _MIN_LANCZOS_ROWS or (m <= _MAX_DENSE_ROWS and memory.fits(16 * m * m))
    with serial_blas():
        low, high = _dense_interval(sample) if exact else _matrix_free_interval(sample)
    rounding = 4 * _EPS * math.sqrt(m) * high
    return max(low - rounding, 0.0), high + rounding, exact


def _dense_interval(sample: WeightedRows) -> tuple[float, float]:
    S = sample.weighted_gram()
    values = threads.interruptibly(lambda: np.linalg.eigvalsh(S))  # SciPy's holds the GIL
    return float(values[0]), float(values[-1])


def _matrix_free_interval(sample: WeightedRows) -> tuple[float, float]:
    memory.require(
        8 * sample.m * (6 * _MAX_RITZ_VECTORS), f"Lanczos on {sample.m} rows", "Pass fewer rows."
    )
    root = np.sqrt(sample.p)[:, None]

    def apply(V: Array) -> Array:
        return np.asarray(root * sample.columns.symmetric_product(clean(root * V)))

    # Gershgorin's discs of K P, which has the eigenvalues of S.
    sums = sample.reduce_rows(sample.X, lambda K, _: np.einsum("ij,j->i", np.abs(K), sample.p))
    low = float((2 * sample.p * sample.diagonal - sums).min())
    if math.isfinite(sample.kernel._diagonal_bound):  # the bounded kernels have no negative value
        high = _collatz_wielandt_bound(apply, _ritz_vectors(apply, root, 1))
    else:
        squares = sample.reduce_rows(sample.X, lambda K, _: np.einsum("ij,ij,j->i", K, K, sample.p))
        start = np.random.default_rng(0).standard_normal(root.shape)
        V = _ritz_vectors(apply, start, _MAX_RITZ_VECTORS)
        high = _remainder_bound(apply, V, dense.dot(sample.p, squares))
    return low, min(high, float(sums.max()))


def _ritz_vectors(apply: Operator, start: Array, count: int) -> Array:
    """Orthonormal estimates of up to `count` leading eigenvectors."""
    m = len(start)
    S = LinearOperator((m, m), lambda v: apply(v.reshape(m, 1)), dtype=np.float64)
    V: Array
    try:
        _, V = eigsh(
            S, count, which="LA", v0=start[:, 0], maxiter=_MAX_RESTARTS, tol=_RITZ_TOLERANCE
        )
    except ArpackNoConvergence as unfinished:
        V = unfinished.eigenvectors if unfinished.eigenvectors.size else start
    return clean(scipy.linalg.qr(V, mode="economic")[0])


def _collatz_wielandt_bound(apply: Operator, v: Array) -> float:
    """If S has no negative entry and v is positive, no eigenvalue of S exceeds max (S v) / v.

    A power step never raises that ratio, and corrects entries of v that are too small to be
    accurate.
    """
    best = math.inf
    for _ in range(_MAX_POWER_STEPS):
        v = np.maximum(np.abs(v) / np.abs(v).max(), 1e-100)
        image = apply(v)
        best = min(best, float((image / v).max()))
        if best <= (1 + _BOUND_TOLERANCE) * dense.dot(v, image) / dense.dot(v, v):
            break
        v = image
    return best


def _remainder_bound(apply: Operator, V: Array, squares: float) -> float:
    """A bound on the largest eigenvalue of S, from any orthonormal columns V.

    In a basis that extends V, S = [[H, R'], [R, T]], so |S| <= max(|H|, |T|) + |R|. `squares` is
    the squared Frobenius norm of S. What is left of it after H's share bounds |T|^2.
    """
    image = apply(V)
    H = dense.matmul(V.T, image)
    R = image - dense.matmul(V, H)
    rest = math.sqrt(max(squares - dense.dot(H, H), 0.0))
    bound = max(float(scipy.linalg.eigvalsh(H)[-1]), rest) + math.sqrt(dense.dot(R, R))
    return min(bound, math.sqrt(squares))
