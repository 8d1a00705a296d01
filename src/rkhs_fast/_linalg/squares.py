"""A' diag(h) A, added to a lower triangle."""

import numpy as np

from .._native.types import Array
from .._runtime import threads
from . import dense

#: Two units of float32's last place, added to the diagonal so that rounding leaves it definite.
_JITTER = 2.4e-7
#: Rows in a task that converts A, and in one that adds to the total.
_CONVERTED, _ADDED = 32, 64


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
