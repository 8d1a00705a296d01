"""A Cholesky factorisation in place on one triangle, by BLAS calls of bounded size."""

import numpy as np
from numpy.typing import DTypeLike

from .._native import blas
from .._native.types import Array
from .._runtime import threads

#: Orders, each with the height of bands beyond it. Taller bands run gemm faster; more of them share
#: better between threads. A smaller matrix is one band.
_HEIGHTS = ((14000, 1152), (7000, 768), (2500, 384), (640, 256))
#: Right-hand sides are shared between threads in multiples of this, so that gemm stays efficient.
_SIDES = 128


def _bands(n: int) -> list[slice]:
    return threads.slices(n, next((height for order, height in _HEIGHTS if n > order), max(n, 1)))


#: (i, j, k) updates tile (i, j) by the finished column k, or finishes it if k = j.
_Task = tuple[int, int, int]


def _needs(task: _Task) -> set[_Task]:
    i, j, k = task
    return ({(i, k, k), (j, k, k)} - {task}) | ({(i, j, k - 1)} if k else set())


def _turn(task: _Task) -> tuple[float, ...]:
    """Each column is finished amid the updates by the one before, so that no thread waits."""
    i, j, k = task
    if k < j:
        return k, j, i
    return (j - 1, j, j + 0.5) if i == j else (j - 1, j + 1.5, i)


class Triangle:
    """The lower triangle of a symmetric matrix, and after `factor` its Cholesky factor L.

    It is held as bands of rows, each of which ends with its square block on the diagonal.
    """

    def __init__(self, bands: list[Array]) -> None:
        self.bands = bands
        self.n = bands[-1].shape[1] if bands else 0
        self.spans = _bands(self.n)

    @classmethod
    def empty(cls, n: int, dtype: DTypeLike) -> "Triangle":
        return cls([np.empty((span.stop - span.start, span.stop), dtype) for span in _bands(n)])

    @classmethod
    def of(cls, square: Array) -> "Triangle":
        """A view of the lower triangle of a square matrix."""
        return cls([square[span, : span.stop] for span in _bands(len(square))])

    @staticmethod
    def entries(n: int) -> int:
        return sum((span.stop - span.start) * span.stop for span in _bands(n))

    def diagonal(self) -> Array:
        parts = [band.diagonal(band.shape[1] - len(band)) for band in self.bands]
        return np.concatenate([np.empty(0), *parts])

    def _tile(self, i: int, j: int) -> Array:
        return self.bands[i][:, self.spans[j]]

    def factor(self) -> bool:
        """Overwrite the matrix with L. False means that it is not positive definite."""

        def work(task: _Task) -> None:
            i, j, k = task
            block, left, above = self._tile(i, j), self._tile(i, k), self._tile(j, k)
            if k < j < i:
                blas.gemm(left, above.T, block, -1.0, 1.0)
            elif k < j:
                blas.syrk(left, block, -1.0)
            elif j < i:
                blas.solve_rows(above, block)
            elif not blas.potrf(block):
                raise np.linalg.LinAlgError

        count = len(self.bands)
        tasks = [(i, j, k) for i in range(count) for j in range(i + 1) for k in range(j + 1)]
        try:
            threads.run(work, sorted(tasks, key=_turn), needs=_needs)
        except np.linalg.LinAlgError:
            return False
        return True

    def solve_rows(self, B: Array, *, transposed: bool = False) -> Array:
        """Overwrite each row b of B with the x that solves L x = b, or L' x = b."""

        def substitute(part: slice) -> None:
            rows = B[part]
            steps = list(zip(self.spans, self.bands, strict=True))
            for span, band in reversed(steps) if transposed else steps:
                left, before, here = band[:, : span.start], rows[:, : span.start], rows[:, span]
                if transposed:
                    blas.solve_rows(band[:, span], here, True)
                    _subtract(here, left, before)
                else:
                    _subtract(before, left.T, here)
                    blas.solve_rows(band[:, span], here)

        threads.run(substitute, threads.split(len(B), self.n**2 / 2, multiple=_SIDES, least=_SIDES))
        return B

    def solve(self, B: Array) -> Array:
        """(L L')^-1 B in float64, whatever the factor's precision."""
        if not self.bands:
            return B.copy()
        # Unit columns stay within float32's range.
        size = np.abs(B).max(axis=0)
        size[size == 0] = 1
        rows = np.array((B / size).T, self.bands[0].dtype, order="C")
        self.solve_rows(self.solve_rows(rows), transposed=True)
        return np.asarray(np.multiply(rows.T, size, order="C"))


def _subtract(A: Array, B: Array, out: Array) -> None:
    """out -= A B; a single row goes through gemv, which does not copy B."""
    if len(out) == 1:
        blas.gemm(B.T, A.T, out.T, -1.0, 1.0)
    else:
        blas.gemm(A, B, out, -1.0, 1.0)
