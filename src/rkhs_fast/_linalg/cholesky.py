"""A tiled Cholesky factorisation that works in place and stores only the lower triangle.

The work is a graph of BLAS calls of bounded size, which the library's threads share. This is the
tile algorithm of Buttari, Langou, Kurzak and Dongarra (2009).
"""

import numpy as np
from numpy.typing import DTypeLike

from .._native.types import Array
from .._runtime import threads
from .._runtime.deferred import blas
from . import dense

#: Each pair is (order, height): a matrix above that order has bands of that many rows. Taller bands
#: run gemm faster, but more bands share better between threads. A smaller matrix is one band.
_BAND_HEIGHTS = ((14000, 1152), (7000, 576), (2500, 384), (640, 256))
#: Right-hand sides are shared between threads in multiples of this, so that gemm stays efficient.
_RHS_PER_TASK = 128
#: This smaller multiple applies if there are few right-hand sides and the triangle is large.
_FEW_RHS_PER_TASK = 48
#: A triangle of at least this order counts as large.
_LARGE_ORDER = 1000
#: A large triangle solves up to this many right-hand sides one by one, because gemm would copy it.
_MAX_SEPARATE_RHS = 4
#: The product of one right-hand side with a block of more entries than this is run in parallel.
_MAX_SERIAL_GEMV_ENTRIES = 1 << 19
#: Bands of added rows are merged up to this height. It is low, because each merger copies them.
_MAX_MERGED_HEIGHT = 128
#: Multiplying by a block's inverse magnifies the error of substitution by up to the block's
#: condition number. Below this condition number, twelve digits are left.
_MAX_BLOCK_CONDITION = 1e4


#: In `factor`, task (i, j, k) updates tile (i, j) by finished column k, or finishes it if k = j.
_Task = tuple[int, int, int]


class Triangle:
    """The lower triangle of a symmetric matrix, and after `factor` its Cholesky factor L.

    It is held as bands of rows, each of which ends with its square block on the diagonal.
    `spans[i]` is the slice of rows in band i, and tile (i, j) is the columns `spans[j]` of band i.
    """

    def __init__(self, bands: list[Array]) -> None:
        self.bands = bands
        self.n = bands[-1].shape[1] if bands else 0
        self.spans = [slice(band.shape[1] - len(band), band.shape[1]) for band in bands]

    @classmethod
    def empty(cls, n: int, dtype: DTypeLike) -> "Triangle":
        """An uninitialised triangle. Its bands share one allocation, so as to get huge pages."""
        rest, bands = np.empty(cls.entries(n), dtype), []
        for span in _bands(n):
            size = (span.stop - span.start) * span.stop
            bands.append(rest[:size].reshape(-1, span.stop))
            rest = rest[size:]
        return cls(bands)

    @classmethod
    def of(cls, square: Array) -> "Triangle":
        """A view of the lower triangle of a square matrix."""
        return cls([square[span, : span.stop] for span in _bands(len(square))])

    @staticmethod
    def entries(n: int) -> int:
        return sum((span.stop - span.start) * span.stop for span in _bands(n))

    @property
    def height(self) -> int:
        """The number of rows in the tallest band."""
        return max(map(len, self.bands), default=0)

    def diagonal(self) -> Array:
        parts = [band.diagonal(band.shape[1] - len(band)) for band in self.bands]
        return np.concatenate([np.empty(0), *parts])

    def logdet(self) -> float:
        """The logarithm of the determinant of L L'."""
        return 2 * float(np.log(self.diagonal()).sum())

    def _copy_rows(self, out: Array) -> Array:
        """Fill `out`, a band of another triangle whose bands may start at other rows than ours."""
        first, last = out.shape[1] - len(out), out.shape[1]
        for own, band in zip(self.spans, self.bands, strict=True):
            if (start := max(own.start, first)) < (stop := min(own.stop, last)):
                rows = band[start - own.start : stop - own.start, :stop]
                out[start - first : stop - first, :stop] = rows
        return out

    def copy(self, dtype: DTypeLike | None = None) -> "Triangle":
        """A copy with the standard bands, which are those that `empty` gives."""
        new = Triangle.empty(self.n, dtype or self.bands[0].dtype)
        threads.run(self._copy_rows, new.bands[::-1])
        return new

    def extended(self, below: Array, corner: "Triangle") -> "Triangle":
        """The triangle [[L, 0], [below, corner]], which shares this one's bands."""
        pairs = zip(corner.spans, corner.bands, strict=True)
        whole = Triangle(self.bands + [np.hstack([below[span], band]) for span, band in pairs])
        # Bands merge like the carries of a binary counter, so rows that are added one by one are
        # seldom copied, and form few bands.
        bands, height = whole.bands[:-1], len(whole.bands[-1])
        while bands and len(bands[-1]) <= min(height, _MAX_MERGED_HEIGHT - height):
            height += len(bands.pop())
        return Triangle([*bands, whole._copy_rows(np.zeros((height, whole.n), below.dtype))])

    def _tile(self, i: int, j: int) -> Array:
        return self.bands[i][:, self.spans[j]]

    def factor(self) -> bool:
        """Overwrite the matrix with L. False means that it is not positive definite."""
        if len(self.bands) == 1:
            return blas.potrf(self.bands[0])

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
            threads.run(work, sorted(tasks, key=_factor_order), needs=_factor_dependencies)
        except np.linalg.LinAlgError:
            return False
        return True

    def invert(self) -> "Triangle":
        """Overwrite L with L^-1. Entries that the bands hold above the diagonal become zeros."""
        if len(self.bands) == 1:
            blas.trtri(self.bands[0])
            return self

        def work(task: _Task) -> None:
            i, j, k = task
            block = self._tile(i, j)
            if i == j:
                blas.trtri(block)
            elif k == j:
                blas.trmm(self._tile(j, j), block, -1.0, left=False)
            elif k < i:
                blas.gemm(self._tile(i, k), self._tile(k, j), block, -1.0, 1.0)
            else:
                blas.trmm(self._tile(i, i), block)

        def needs(task: _Task) -> set[_Task]:
            i, j, k = task
            if k > j:
                return {(i, j, k - 1), (i, i, i) if k == i else (k, j, k)}
            # The tile is overwritten only once the rest of its band has read it.
            return {(j, j, j), *((i, left, j) for left in range(j))} if i > j else set()

        count = len(self.bands)
        tasks = [(i, i, i) for i in range(count)] + [
            (i, j, k) for k in range(count) for i in range(k, count) for j in range(min(k + 1, i))
        ]
        threads.run(work, tasks, needs=needs)
        return self

    def squared(self, i: int, j: int) -> Array:
        """Tile (i, j) of (L L')^-1, for i >= j. `invert` must have been called.

        Of a tile on the diagonal, only the lower triangle is computed.
        """
        block = self._tile(i, j).copy()
        if i == j:
            blas.lauum(block)
        else:
            blas.trmm(self._tile(i, i), block, transposed=True)
        for k in range(i + 1, len(self.bands)):
            if i == j:
                blas.syrk(self._tile(k, i).T, block)
            else:
                blas.gemm(self._tile(k, i).T, self._tile(k, j), block, 1.0, 1.0)
        return block

    def block_inverses(self, condition: float = _MAX_BLOCK_CONDITION) -> dict[int, Array]:
        """The inverses of L's well-conditioned diagonal blocks, keyed by first row.

        They speed up `solve_rows`, because BLAS multiplies by a triangle three times as fast as it
        substitutes. Inverting a block of order h costs about as much as h / 3 substitutions.
        """
        inverses = {}

        def invert(i: int) -> None:
            inverse = np.tril(self._tile(i, i))
            norm = np.abs(inverse).sum(axis=1).max()
            blas.trtri(inverse)
            if norm * np.abs(inverse).sum(axis=1).max() < condition:
                inverses[self.spans[i].start] = inverse

        threads.run(invert, range(len(self.bands)))
        return inverses

    def solve_rows(
        self,
        B: Array,
        *,
        transposed: bool = False,
        known: Array | None = None,
        inverses: dict[int, Array] | None = None,
    ) -> Array:
        """Overwrite each row b of B with the x that solves L x = b, or L' x = b if `transposed`.

        Two options save time on L x = b: `known` holds the first entries of each x, and `inverses`
        is the result of `block_inverses`.
        """
        if len(self.bands) == 1 and len(B) <= _MAX_SEPARATE_RHS:
            blas.solve_rows(self.bands[0], B, transposed)
            return B
        steps = list(zip(self.spans, self.bands, strict=True))
        if known is not None:
            steps = [(span, band) for span, band in steps if span.stop > known.shape[1]]
            B[:, : steps[0][0].start] = known[:, : steps[0][0].start]

        def substitute(part: slice) -> None:
            rows = B[part]
            for span, band in reversed(steps) if transposed else steps:
                left, before, here = band[:, : span.start], rows[:, : span.start], rows[:, span]
                if transposed:
                    blas.solve_rows(band[:, span], here, True)
                    _subtract_product(here, left, before)
                    continue
                _subtract_product(before, left.T, here)
                if inverses and span.start in inverses:
                    blas.trmm(inverses[span.start], here, left=False, transposed=True)
                else:
                    blas.solve_rows(band[:, span], here)

        if len(B) <= _MAX_SEPARATE_RHS and self.n >= _LARGE_ORDER:
            threads.run(substitute, threads.slices(len(B), 1))
        else:
            sides = (
                _RHS_PER_TASK
                if len(B) > 4 * _RHS_PER_TASK or self.n < _LARGE_ORDER
                else _FEW_RHS_PER_TASK
            )
            work = self.n**2 / 2
            threads.run(substitute, threads.split(len(B), work, multiple=sides, least=sides))
        return B

    def solve(self, B: Array) -> Array:
        """(L L')^-1 B in float64, whatever the factor's precision."""
        if not self.bands:
            return B.copy()
        # Scaling each column to a largest entry of 1 keeps it within float32's range.
        size = np.abs(B).max(axis=0)
        size[size == 0] = 1
        rows = np.array((B / size).T, self.bands[0].dtype, order="C")
        self.solve_rows(self.solve_rows(rows), transposed=True)
        return np.asarray(np.multiply(rows.T, size, order="C"))


def _bands(n: int) -> list[slice]:
    return threads.slices(
        n, next((height for order, height in _BAND_HEIGHTS if n > order), max(n, 1))
    )


def _factor_dependencies(task: _Task) -> set[_Task]:
    i, j, k = task
    return ({(i, k, k), (j, k, k)} - {task}) | ({(i, j, k - 1)} if k else set())


def _factor_order(task: _Task) -> tuple[float, ...]:
    """The sort key of a task, which gives the factorisation a look-ahead of one column.

    Each column is finished among the updates by the column before it, so that no thread waits.
    """
    i, j, k = task
    if k < j:
        return k, j, i
    return (j - 1, j, j + 0.5) if i == j else (j - 1, j + 1.5, i)


def _subtract_product(A: Array, B: Array, out: Array) -> None:
    """out -= A B; a single row goes through gemv, which does not copy B."""
    if len(out) == 1 and B.size > _MAX_SERIAL_GEMV_ENTRIES:
        dense.matmul(B.T, A.T, add_to=out.T, factor=-1.0)
    elif len(out) == 1:
        blas.gemm(B.T, A.T, out.T, -1.0, 1.0)
    else:
        blas.gemm(A, B, out, -1.0, 1.0)
