"""Dense matrix products and eigenvalues, computed by SciPy's BLAS on the library's threads."""

import numpy as np

from .._native import tiles
from .._native.types import Array
from .._runtime import threads
from .._runtime.deferred import blas

#: One BLAS call gets a block with about this many rows and columns.
TILE = 512
#: One call in `add_squares` sums over at most this many rows.
_MAX_SUMMED_ROWS = 8192
#: Reading an entry costs this many multiply-adds, which matters with few columns.
_READ_COST = 32
#: A product is split along its inner axis if that is this many times as long as the others.
_INNER_SPLIT_RATIO = 16

#: `mirror` transposes blocks of this many columns.
_MIRROR_WIDTH = 1024
#: Above this order, threads share the blocks of `mirror`.
_MAX_SERIAL_MIRROR_ORDER = 1000
#: This marks the entries above the diagonal in one of those blocks, and so sets their height.
_UPPER_MASK = ~np.tri(64, dtype=bool)

#: Below this order, `eigh` is too quick to need interrupting.
_MIN_INTERRUPTIBLE_EIGH = 200
#: Above this order, `eigh` uses BLAS's own threads.
_MAX_SERIAL_EIGH = 1000
#: Above this order `eigh` is serial again, because BLAS's threads are unsafe on such matrices.
_MAX_THREADED_EIGH = 12000

#: The diagonal is raised by two units in float32's last place, so that rounding leaves it definite.
_FLOAT32_JITTER = 2.4e-7
#: In `add_weighted_float32`, one task converts this many rows of A.
_CONVERT_TASK_ROWS = 32
#: In `add_weighted_float32`, one task adds to this many rows of the total.
_ADD_TASK_ROWS = 64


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
    """The product factor * A B, as a new matrix or added in place to `add_to`."""
    (m, inner), n = A.shape, B.shape[1]
    out = np.zeros((m, n), A.dtype) if add_to is None else add_to
    width = n + _READ_COST
    if inner > _INNER_SPLIT_RATIO * max(m, n) and m * n <= TILE * TILE:

        def term(part: slice) -> Array:
            result = np.empty_like(out, order="C")
            blas.gemm(A[:, part], B[part], result, factor)
            return result

        out += threads.add_up(term, threads.split(inner, m * width, least=TILE))
    elif m >= n:
        parts = threads.split(m, inner * width, multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A[part], B, out[part], factor, 1.0), parts)
    else:
        parts = threads.split(n, inner * (m + _READ_COST), multiple=16, least=TILE // 2)
        threads.run(lambda part: blas.gemm(A, B[:, part], out[:, part], factor, 1.0), parts)
    return out


def add_squares(A: Array, out: Array, factor: float = 1.0) -> None:
    """Add factor A'A to the lower triangle of `out`, in calls of bounded size."""
    m, n = A.shape

    def add_tile(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        # Our own routine wins only with AVX-512, where BLAS's packing costs more than it gains.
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
    for part in threads.slices(m, _MAX_SUMMED_ROWS):
        block = A[part]
        threads.run(add_tile, below + [(edge, edge) for edge in edges])


def mirror(A: Array) -> Array:
    """Copy the lower triangle of a square matrix over the upper one."""

    def copy(rows: slice) -> None:
        for columns in threads.slices(rows.start, _MIRROR_WIDTH):
            A[columns, rows] = A[rows, columns].T
        corner = A[rows, rows]
        np.copyto(corner, corner.T.copy(), where=_UPPER_MASK[: len(corner), : len(corner)])

    threads.run(
        copy,
        threads.slices(len(A), len(_UPPER_MASK))[::-1],
        parallel=len(A) > _MAX_SERIAL_MIRROR_ORDER,
    )
    return A


def eigh(A: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their vectors. The symmetric, contiguous A is overwritten."""
    if len(A) < _MIN_INTERRUPTIBLE_EIGH:
        return blas.syevd(A) if len(A) else np.empty(0), A.T
    threaded = _MAX_SERIAL_EIGH < len(A) <= _MAX_THREADED_EIGH
    return threads.interruptibly(lambda: blas.syevd(A), threaded=threaded), A.T


def add_weighted(A: Array, h: Array | None, total: Array) -> None:
    """Add A' diag(h[:, o]) A to the lower triangle of total[o] for each output o.

    None stands for one column of ones. A may be overwritten.
    """

    def add(output: int) -> None:
        assert h is not None
        used = slice(None) if len(total) == 1 else np.flatnonzero(h[:, output])
        scaled = A[used]
        scaled *= np.sqrt(h[used, output : output + 1])
        add_squares(scaled, total[output])

    if h is None:
        add_squares(A, total[0])
    else:
        threads.run(add, range(len(total)))


def add_weighted_float32(A: Array, h: Array, total: Array) -> None:
    """Add A' diag(h) A to the lower triangle of `total`, with the product in float32.

    That is twice as fast, and good to about eight digits. The columns' means would cost digits, so
    they are subtracted first and put back in float64. A is overwritten.
    """
    if not (mass := h.sum()):
        return
    mean = matmul(A.T, h[:, None] / mass)
    rest, squares = np.empty(A.shape, np.float32), np.zeros(total.shape, np.float32)
    roots = np.sqrt(h / mass).astype(np.float32)[:, None]

    def convert(rows: slice) -> None:
        A[rows] -= mean.T
        rest[rows] = A[rows]
        rest[rows] *= roots[rows]

    def add(rows: slice) -> None:
        lower = rows, slice(rows.stop)
        total[lower] += mass * (squares[lower] + mean[rows] * mean[: rows.stop].T)

    threads.run(convert, threads.slices(len(A), _CONVERT_TASK_ROWS))
    add_squares(rest, squares)
    squares.flat[:: len(squares) + 1] *= 1 + _FLOAT32_JITTER
    threads.run(add, threads.slices(len(total), _ADD_TASK_ROWS))
