"""Dense products and eigenvalues, on our threads and scipy's BLAS."""

import numpy as np

from .._native import blas
from .._native.types import Array
from .._runtime import threads

TILE = 512


def dot(a: Array, b: Array) -> float:
    """The sum of all products a_i b_i."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def column_dots(A: Array, B: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", A, B))


def row_dots(A: Array, B: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", A, B))


def magnitudes(A: Array) -> Array:
    """A power of two near each column's largest entry. Dividing by it keeps squares in range."""
    return np.asarray(np.ldexp(0.5, np.frexp(np.abs(A).max(axis=0, initial=0))[1]))


def quantiles(values: Array, p: Array, level: float) -> Array:
    """The weighted quantile of each column."""
    order = np.argsort(values, axis=0)
    at = np.argmax(np.cumsum(p[order], axis=0) >= level * p.sum() * (1 - 1e-12), axis=0)
    return np.asarray(np.take_along_axis(values, order, axis=0)[at, np.arange(len(at))])


def matmul(A: Array, B: Array, *, add_to: Array | None = None, factor: float = 1.0) -> Array:
    """factor A B, in a new matrix or added to an old one."""
    (m, inner), n = A.shape, B.shape[1]
    out = np.zeros((m, n), A.dtype) if add_to is None else add_to
    width = n + 8  # with few columns, reading A costs more than multiplying it
    if inner > 16 * max(m, n) and m * n <= TILE * TILE:

        def term(part: slice) -> Array:
            result = np.empty_like(out, order="C")
            blas.gemm(A[:, part], B[part], result, factor)
            return result

        out += threads.add_up(term, threads.split(inner, m * width, least=TILE))
    elif m >= n:
        parts = threads.split(m, inner * width, multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A[part], B, out[part], factor, 1.0), parts)
    else:
        parts = threads.split(n, inner * (m + 8), multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A, B[:, part], out[:, part], factor, 1.0), parts)
    return out


def add_squares(A: Array, out: Array) -> None:
    """Add A'A to the lower triangle of `out`, in calls of bounded size."""
    m, n = A.shape

    def add_tile(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        if rows == columns:
            blas.syrk(block[:, rows].T, out[rows, rows])
        else:
            blas.gemm(block[:, rows].T, block[:, columns], out[rows, columns], 1.0, 1.0)

    edges = threads.slices(
        n, max(n, 1) if n <= TILE + TILE // 4 else -(-n // round(n / TILE + 0.5))
    )
    tiles = [(rows, columns) for i, rows in enumerate(edges) for columns in edges[:i]]
    for part in threads.slices(m, 8192):
        block = A[part]
        threads.run(add_tile, tiles + [(edge, edge) for edge in edges])


def mirror(A: Array) -> Array:
    """Copy the lower triangle of a square matrix over the upper one."""

    def copy(rows: slice) -> None:
        for columns in threads.slices(rows.start, 1024):
            A[columns, rows] = A[rows, columns].T
        corner = A[rows, rows]
        np.copyto(corner, corner.T.copy(), where=_UPPER[: len(corner), : len(corner)])

    threads.run(copy, threads.slices(len(A), len(_UPPER))[::-1], parallel=len(A) > 1000)
    return A


_UPPER = ~np.tri(64, dtype=bool)


def eigh(A: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors. A is symmetric and contiguous, and is lost."""
    if len(A) < 200:
        return blas.syevd(A) if len(A) else np.empty(0), A.T
    # Threaded BLAS is not safe on very large matrices.
    return threads.interruptibly(lambda: blas.syevd(A), threaded=1000 < len(A) <= 12000), A.T
