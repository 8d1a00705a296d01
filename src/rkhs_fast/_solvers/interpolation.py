"""Radial basis interpolation with any noise, even none, and with a polynomial of any degree.

The weights w and the polynomial's coefficients b solve (K + diag(noise)) w + H b = y with H'w = 0.
`solve_interpolant` solves that for all the points, and `from_neighbours` for those near each query.
"""

import warnings
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy import linalg
from scipy.spatial import KDTree

from .._data import Trend
from .._linalg.dense import column_dots, magnitudes
from .._model import KernelModel, PolynomialTrend
from .._model.polynomial import monomial_count
from .._native import tiles
from .._native.neighbours import solve_neighbourhoods
from .._native.types import Array
from .._runtime import memory, threads
from .._runtime.arrays import FLOAT64, clean
from ..kernels import Kernel
from ..kernels._completion import completed
from .exact.system import KernelSystem

#: A Cholesky factor's solution is refined until its residual is this share of y's size.
_TOLERANCE = 1e-10
_MAX_REFINEMENTS = 3
#: If a residual above this share is left, the matrix is too near singular for such a factor.
_ACCEPTABLE_RESIDUAL = 1e-8
#: An interpolant is refused if rounding changes it by this share of y's size.
_MAX_ROUNDING = 0.05
#: Monomials are dependent if a singular value is below this share of the largest.
_MIN_SINGULAR_VALUE = 1e-10
#: A neighbourhood is examined for that if its elimination meets a smaller pivot than this.
_SUSPECT_PIVOT = 1e-12
#: One task holds about this many entries for its queries' neighbours.
_TASK_ENTRIES = 1 << 17
_LEAF_QUERIES = 64
_ADVICE = 'Pass neighbors, or method="local".'


def trend_of_degree(degree: int, origin: Array, scales: Array) -> Trend:
    if degree < 1:
        return Trend(degree + 1)
    monomials = PolynomialTrend._zero(degree, origin, np.diag(1 / scales))
    return Trend(monomial_count(len(origin), degree), monomials)


def solve_interpolant(kernel: Kernel, X: Array, y: Array, noise: Array, degree: int) -> KernelModel:
    """By a Cholesky factor if the trend makes the kernel definite, or else by elimination."""
    extents = np.ptp(X, axis=0) / 2
    trend = trend_of_degree(degree, X.min(axis=0) + extents, np.where(extents > 0, extents, 1))
    _require_full_rank((H := trend.basis(X))[None])
    found = None
    if degree >= kernel._trend_degree and noise.min() >= 0:
        found = _by_cholesky(kernel, X, y, noise, trend)
    weights, b = found or _by_elimination(kernel, X, y, noise, H)
    return KernelModel(kernel, X, weights, trend.intercept(b), trend=trend.polynomial(b))


def _by_cholesky(
    kernel: Kernel, X: Array, y: Array, noise: Array, trend: Trend
) -> tuple[Array, Array] | None:
    system = KernelSystem(completed(kernel, X), X, noise, y.shape[1])
    system.require_cholesky(FLOAT64, _ADVICE)
    if (factor := system.cholesky()) is None:
        return None
    solve, unit = trend.on(X, np.ones(len(X))).constrained(factor.solve), magnitudes(y)
    y, columns, H = y / unit, kernel._columns(X), trend.basis(X)
    weights, b, residual = np.zeros_like(y), np.zeros((trend.size, y.shape[1])), y
    for _ in range(_MAX_REFINEMENTS):
        weights, b = (old + step for old, step in zip((weights, b), solve(residual), strict=True))
        residual = (
            y
            - columns.symmetric_product(clean(weights))
            - noise[:, None] * weights
            - np.einsum("ia,ao", H, b)
        )
        if (error := np.sqrt(column_dots(residual, residual).max() / len(y))) <= _TOLERANCE:
            break
    return (weights * unit, b * unit) if error <= _ACCEPTABLE_RESIDUAL else None


def _by_elimination(
    kernel: Kernel, X: Array, y: Array, noise: Array, H: Array
) -> tuple[Array, Array]:
    m, size = len(X), len(X) + H.shape[1]
    memory.require(8 * size**2, f"an interpolant of {m} points", _ADVICE)
    A = np.zeros((size, size))
    kernel._columns(X).gram(X, A[:m, :m])
    A[range(m), range(m)] += noise
    A[:m, m:], A[m:, :m] = H, H.T
    with warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):
        factor = threads.interruptibly(lambda: linalg.lu_factor(A.T, True, False), threaded=True)
    if not factor[0].diagonal().all():
        raise LinAlgError("Singular matrix.")
    found = linalg.lu_solve(factor, np.pad(y, ((0, size - m), (0, 0))))
    f = kernel._columns(X).symmetric_product(clean(found[:m])) + np.einsum("ia,ao", H, found[m:])
    _require_accuracy(y - f - noise[:, None] * found[:m], magnitudes(y))
    return found[:m], found[m:]


def _require_accuracy(errors: Array, sizes: Array) -> None:
    """Refuse a result that rounding has ruined. `sizes` has the largest value of each output."""
    if not (np.abs(errors) <= _MAX_ROUNDING * sizes).all():
        raise LinAlgError(
            "Singular matrix, to working precision. Some points are too close for their values to "
            'differ as they do. Pass a positive smoothing, smoothing="auto", or a larger epsilon.'
        )


def _require_full_rank(bases: Array) -> None:
    """Refuse a stack of matrices of monomials, if the columns of one are dependent."""
    if bases.size:
        values = np.linalg.svd(bases, compute_uv=False)
        rank = (values > _MIN_SINGULAR_VALUE * values[:, :1]).sum(axis=1).min()
        if rank < bases.shape[2]:
            raise LinAlgError(
                "Singular matrix. The matrix of monomials at the points does not have full column "
                f"rank ({rank}/{bases.shape[2]}), as when they all lie on one line. Use a lower "
                "degree, or more neighbors."
            )


def from_neighbours(
    kernel: Kernel,
    tree: Any,
    y: Array,
    noise: Array,
    degree: int,
    count: int,
    queries: Array,
    *,
    gradient: bool,
) -> Array:
    """At each query, the interpolant of its `count` nearest points, or that one's gradient.

    `tree` is a k-d tree of the points. The result has shape (q, k), or (q, k, d).
    """
    (q, d), k = queries.shape, y.shape[1]
    trend, profile = trend_of_degree(degree, np.zeros(d), np.ones(d)), kernel._only_profile("")
    columns, lengths, one = kernel._columns(np.zeros((1, d))), kernel._lengths(d), np.ones((1, 1))
    found, largest = np.empty((q, k, d) if gradient else (q, k)), magnitudes(y)

    def fill(rows: Array) -> None:
        near = tree.query(X := queries[rows], count)[1].reshape(len(X), count)
        gaps = X[:, None] - tree.data.take(near, axis=0)
        # Each neighbourhood has its own coordinates for the polynomial.
        middles = np.einsum("qnd->qd", gaps) / count
        offsets = middles[:, None] - gaps
        sizes = np.sqrt(np.einsum("qnd,qnd->qd", offsets, offsets) / count)
        sizes[sizes == 0] = 1
        H = trend.basis((offsets / sizes[:, None]).reshape(-1, d)).reshape(
            len(X), count, trend.size
        )
        solved, pivots = np.zeros((len(X), count + trend.size, k)), np.empty(len(X))
        solved[:, :count] = y.take(near, axis=0)
        solve_neighbourhoods(profile, offsets / lengths, H, noise.take(near), solved, pivots)
        _require_full_rank(H[pivots < _SUSPECT_PIVOT])
        if not pivots.all():
            raise LinAlgError("Singular matrix.")
        weights, b, gaps = solved[:, :count], solved[:, count:], gaps.reshape(-1, d)
        if not gradient:
            K = np.empty((len(X), count))
            tiles.apply_profile(
                profile, np.einsum("id,id->i", u := gaps / lengths, u, out=K.reshape(-1))[None]
            )
            rounding = np.finfo(float).eps * np.einsum("qn,qnk->qk", abs(K), abs(weights))
            _require_accuracy(rounding, largest)
            found[rows] = np.einsum("qn,qnk->qk", K, weights) + np.einsum(
                "qa,qak->qk", trend.basis(middles / sizes), b
            )
            return
        slopes = columns.pairing(gaps, np.ones((len(gaps), 1)), one, ["rows"]).d_rows
        found[rows] = np.einsum("qnd,qnk->qkd", slopes.reshape(len(X), count, d), weights)
        for output in range(k if trend.monomials else 0):
            assert trend.monomials is not None
            found[rows, output] += (
                trend.monomials._gradient(middles / sizes, b[:, 1:, output]) / sizes
            )

    # Queries that are near each other read the same parts of the tree, so they are taken together.
    order = KDTree(queries, _LEAF_QUERIES, balanced_tree=False).indices
    tasks = threads.slices(q, 1 + _TASK_ENTRIES // (count * (d + trend.size + k)))
    threads.run(fill, [order[task] for task in tasks])
    return found
