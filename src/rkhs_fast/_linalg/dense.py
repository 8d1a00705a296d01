"""Dense products and eigenvalues, on our threads and SciPy's BLAS."""

import numpy as np

from .._native import tiles
from .._native.types import Array
from .._runtime import threads
from .._runtime.deferred import blas
from . import dense

#: The side of the blocks that go to one BLAS call, and the most rows that one call sums over.
TILE, _DEPTH = 512, 8192
#: Reading an entry costs this many multiply-adds, which matters with few columns.
_READING = 8
#: A product is split along its inner axis if that is this many times as long as the others.
_DEEP = 16
#: The width of the blocks that `mirror` transposes, and the order above which threads share them.
_MIRROR_WIDTH, _MIRROR_SERIAL = 1024, 1000
_UPPER = ~np.tri(64, dtype=bool)
#: `eigh` is too quick to need interrupting below the first order, and uses BLAS's threads between
#: the other two. They are not safe on very large matrices.
_QUICK, _THREADED_FROM, _THREADED_TO = 200, 1000, 12000

#: Two units of float32's last place, added to the diagonal so that rounding leaves it definite.
_JITTER = 2.4e-7
#: Rows in a task that converts A, and in one that adds to the total.
_CONVERTED, _ADDED = 32, 64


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


def matmul(A: Array, B: Array, *, add_to: Array | None = None, factor: float = 1.0) -> Array:
    """factor A B, in a new matrix or added to an old one."""
    (m, inner), n = A.shape, B.shape[1]
    out = np.zeros((m, n), A.dtype) if add_to is None else add_to
    width = n + _READING
    if inner > _DEEP * max(m, n) and m * n <= TILE * TILE:

        def term(part: slice) -> Array:
            result = np.empty_like(out, order="C")
            blas.gemm(A[:, part], B[part], result, factor)
            return result

        out += threads.add_up(term, threads.split(inner, m * width, least=TILE))
    elif m >= n:
        parts = threads.split(m, inner * width, multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A[part], B, out[part], factor, 1.0), parts)
    else:
        parts = threads.split(n, inner * (m + _READING), multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A, B[:, part], out[:, part], factor, 1.0), parts)
    return out


def add_squares(A: Array, out: Array, factor: float = 1.0) -> None:
    """Add factor A'A to the lower triangle of `out`, in calls of bounded size."""
    m, n = A.shape

    def add_tile(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        # Only with the widest vectors does BLAS spend more in packing than it gains by it.
        if block.strides[1] == block.itemsize and tiles.selected() == "avx512":
            tiles.add_squares(block, rows, columns, out, factor)
        elif rows == columns:
            blas.syrk(block[:, rows].T, out[rows, rows], factor)
        else:
            blas.gemm(block[:, rows].T, block[:, columns], out[rows, columns], factor, 1.0)

    edges = threads.slices(
        n, max(n, 1) if n <= TILE + TILE // 4 else -(-n // round(n / TILE + 0.5))
    )
    below = [(rows, columns) for i, rows in enumerate(edges) for columns in edges[:i]]
    for part in threads.slices(m, _DEPTH):
        block = A[part]
        threads.run(add_tile, below + [(edge, edge) for edge in edges])


def mirror(A: Array) -> Array:
    """Copy the lower triangle of a square matrix over the upper one."""

    def copy(rows: slice) -> None:
        for columns in threads.slices(rows.start, _MIRROR_WIDTH):
            A[columns, rows] = A[rows, columns].T
        corner = A[rows, rows]
        np.copyto(corner, corner.T.copy(), where=_UPPER[: len(corner), : len(corner)])

    threads.run(copy, threads.slices(len(A), len(_UPPER))[::-1], parallel=len(A) > _MIRROR_SERIAL)
    return A


def eigh(A: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors. A is symmetric and contiguous, and is lost."""
    if len(A) < _QUICK:
        return blas.syevd(A) if len(A) else np.empty(0), A.T
    threaded = _THREADED_FROM < len(A) <= _THREADED_TO
    return threads.interruptibly(lambda: blas.syevd(A), threaded=threaded), A.T


def add_weighted(A: Array, h: Array | None, total: Array) -> None:
    """Add A' diag(h) A for each column of h. A is lost."""

    def add(output: int) -> None:
        assert h is not None
        used = slice(None) if len(total) == 1 else np.flatnonzero(h[:, output])
        scaled = A[used]
        scaled *= np.sqrt(h[used, output : output + 1])
        dense.add_squares(scaled, total[output])

    if h is None:
        dense.add_squares(A, total[0])
    else:
        threads.run(add, range(len(total)))


def add_in_single(A: Array, h: Array, total: Array) -> None:
    """Add A' diag(h) A at twice the speed, and to about eight digits. A is lost.

    The columns' means, which would cost digits, are taken out and put back in float64.
    """
    if not (mass := h.sum()):
        return
    mean = dense.matmul(A.T, h[:, None] / mass)
    rest, squares = np.empty(A.shape, np.float32), np.zeros(total.shape, np.float32)
    roots = np.sqrt(h / mass).astype(np.float32)[:, None]

    def convert(rows: slice) -> None:
        A[rows] -= mean.T
        rest[rows] = A[rows]
        rest[rows] *= roots[rows]

    def add(rows: slice) -> None:
        lower = rows, slice(rows.stop)
        total[lower] += mass * (squares[lower] + mean[rows] * mean[: rows.stop].T)

    threads.run(convert, threads.slices(len(A), _CONVERTED))
    dense.add_squares(rest, squares)
    squares.flat[:: len(squares) + 1] *= 1 + _JITTER
    threads.run(add, threads.slices(len(total), _ADDED))
