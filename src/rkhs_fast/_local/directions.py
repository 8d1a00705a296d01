"""Centres that let a small coarse model follow a linear trend through very many features.

A trend through thousands of features, as in text, is neither local nor within the span of a few
rows. But the difference of two units at c + w and c - w is nearly the linear function along w. So a
ridge regression finds each output's direction, and the coarse model gets that pair of centres.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from .._data.outliers import pulled_in
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean, is_dense, narrowed, widened
from .._runtime.sampling import evenly_spaced
from .._selection.records import Records
from ..kernels import Kernel

#: The linear part of the kernel is measured among this many rows.
_MEASURED_ROWS = 128
#: The ridge regression has this tolerance, and takes at most this many steps.
_TOLERANCE = 1e-3
_MAX_STEPS = 40
#: The centres lie this share of the rows' radius from their mean.
_REACH = 0.3


def trend_centers(kernel: Kernel, rows: Records, regs: Array, n_units: int) -> Points:
    """Two centres for each output, or none if `n_units` rows can span the features."""
    X, p, d = rows.X, rows.p, rows.X.shape[1]
    if not kernel._differentiable or kernel._unmapped()[1] is not None or d <= n_units:
        return X[:0]
    used, A = (np.arange(d), X) if is_dense(X) else narrowed(X)
    inverse, mean = 1 / kernel._lengths(d)[used], A.T @ p
    some = evenly_spaced(len(p), _MEASURED_ROWS)
    B = (A[some] - mean) * inverse if is_dense(A) else A[some] @ sparse.diags_array(inverse)
    inner = B @ B.T if is_dense(B) else (B @ B.T).toarray()
    halves = (inner.diagonal()[:, None] + inner.diagonal()) / 2 - inner
    K, apart = kernel._columns(X[some]).symmetric_gram(), ~np.eye(len(inner), dtype=bool)
    if not (apart.any() and np.ptp(halves[apart]) > 0):
        return X[:0]
    # K is about top - slope |x - z|^2 / 2. What it has more on its diagonal acts as noise.
    top, slope = np.polynomial.polynomial.polyfit(halves[apart], K[apart], 1) * [1, -1]
    if not slope > 0:
        return X[:0]
    penalties = (regs / rows.share + max(K.diagonal().mean() - top, 0) / len(p)) / slope
    roots, y = np.sqrt(p), pulled_in(rows.y, p)
    design = LinearOperator(
        A.shape,
        lambda w: roots * (A @ (inverse * w) - mean @ (inverse * w)),
        lambda r: inverse * (A.T @ (roots * r) - mean * (roots @ r)),
        dtype=np.float64,
    )

    def step(output: int) -> Array:
        targets, damp = roots * (y[:, output] - p @ y[:, output]), np.sqrt(penalties[output])
        w = lsqr(design, targets, damp, _TOLERANCE, _TOLERANCE, iter_lim=_MAX_STEPS)[0]
        w *= _REACH * np.sqrt(halves.mean()) / (np.linalg.norm(w) or 1)
        return np.asarray(w / np.where(inverse > 0, inverse, np.inf))

    steps = np.array(threads.run(step, range(len(regs))))
    found = clean(np.vstack([mean + steps, mean - steps]))
    return found if is_dense(X) else widened(found, used, d)
