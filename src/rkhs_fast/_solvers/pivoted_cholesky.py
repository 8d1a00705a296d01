"""A low-rank factor K = F F' + residual, by a blocked pivoted Cholesky factorisation.

F F' is the Nystrom approximation on the pivots (Williams and Seeger, 2001). With greedy pivots the
method is the incomplete Cholesky factorisation (Fine and Scheinberg, 2001), and with random ones it
is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022). `woodbury` turns the factor
into a preconditioner.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from .._linalg import dense
from .._linalg.cg import Operator
from .._linalg.cholesky import Triangle
from .._native import blas
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import FLOAT64
from .._runtime.sampling import random_keys
from ..kernels import Kernel
from ..kernels._base import indefinite

#: A point whose residual is below this share of K(x, x) depends on the pivots, up to rounding.
DEPENDENT_SHARE = 1e-13
#: This is the same threshold for a factor in float32.
_DEPENDENT_IN_FLOAT32 = 2e-6
#: Pivots are taken this many at a time, so that the updates are matrix products.
_BLOCK_PIVOTS = 256
#: Random blocks start this small and double, because early draws from one residual are redundant.
_INITIAL_BLOCK_PIVOTS = 8
#: A candidate is skipped if its residual falls below this share of the largest in its block,
#: because points outside the block may be better by then.
_MIN_PIVOT_SHARE = 0.01
#: A custom kernel's pivot may be negative by this share of the largest K(x, x). That allows for the
#: rounding that float32 values accumulate.
_MAX_NEGATIVE_SHARE = 1e-4
#: A thread's task has enough rows for BLAS to be fast.
_MIN_TASK_ROWS = 256
#: A thread's task has few enough rows to stay in cache.
_MAX_TASK_ROWS = 1024

#: `woodbury` adds this many rows to its inner matrix in one update.
_UPDATE_ROWS = 2048
#: One task scales this many columns for such an update.
_SCALED_COLUMNS = 64
#: This share of the inner matrix's trace is added to its diagonal, so that the identity is not lost
#: in rounding.
_TRACE_JITTER = 4e-16
#: In float32 that diagonal also grows by this share, so that rounding leaves the inverse definite.
_FLOAT32_JITTER = 2.4e-7


class PivotedCholesky:
    """A growing factor of K(X, X). Each pivot's own row and column are reproduced exactly.

    `importance` weighs the residual diagonal when pivots are chosen; by default every point
    counts relative to its own K(x, x). A factor in float32 is only good to precondition with.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Points,
        max_rank: int,
        importance: Array | None = None,
        dtype: np.dtype[Any] = FLOAT64,
    ) -> None:
        self.kernel, self.X, self._dtype = kernel, X, dtype
        self._dependent = DEPENDENT_SHARE if dtype == FLOAT64 else _DEPENDENT_IN_FLOAT32
        self.diagonal = kernel._diagonal(X)
        self.residual = self.diagonal.copy()
        self._clear_negligible()
        if importance is None:
            importance = 1 / np.where(self.diagonal > 0, self.diagonal, 1)
        self.importance = importance
        self.pivots = np.empty(0, np.intp)
        # Transposed, so that memory beyond the rank reached is never touched.
        self._store = np.empty((min(max_rank, X.shape[0]), X.shape[0]), dtype)

    @property
    def rank(self) -> int:
        return len(self.pivots)

    @property
    def F(self) -> Array:
        return self._store[: self.rank].T

    @property
    def trace(self) -> float:
        """The trace of the residual, weighted by `importance`."""
        return dense.dot(self.importance, self.residual)

    @property
    def exhausted(self) -> bool:
        return not (self.importance * self.residual).any()

    def triangle(self) -> Triangle:
        """L with K(pivots, pivots) = L L'. The features of any x are L^-1 K(pivots, x)."""
        return Triangle.of(np.ascontiguousarray(self.F[self.pivots]))

    def grow(
        self, rng: np.random.Generator | None, *, rank: int | None = None, trace: float = 0.0
    ) -> "PivotedCholesky":
        """Add pivots up to `rank`, or until the weighted residual sums to `trace` or less.

        They are drawn in proportion to the weighted residual, or without `rng` taken greedily.
        """
        rank = len(self._store) if rank is None else min(rank, len(self._store))
        while self.rank < rank and (score := self.importance * self.residual).sum() > trace:
            live = np.flatnonzero(score)
            if rng is None:
                keys, count = -score[live], 2 * _BLOCK_PIVOTS
            else:
                keys = random_keys(score[live], rng)
                count = min(_BLOCK_PIVOTS, max(_INITIAL_BLOCK_PIVOTS, self.rank), rank - self.rank)
            if len(live) <= count:
                self.add(live, rank)
            else:
                self.add(live[np.argpartition(keys, count)[:count]], rank, keep=_MIN_PIVOT_SHARE)
        return self

    def add(self, candidates: Array, rank: int | None = None, keep: float = 0.0) -> None:
        """Make pivots of those candidates that the other pivots do not explain, up to `rank`.

        A candidate is skipped once its weighted residual is below `keep` times the block's largest.
        """
        candidates = candidates[self.residual[candidates] > 0]
        room = (len(self._store) if rank is None else rank) - self.rank
        if not len(candidates) or room <= 0:
            return
        known = np.ascontiguousarray(self.F[candidates])
        block = self.kernel._columns(self.X[candidates]).symmetric_gram()
        blas.syrk(known.astype(FLOAT64, copy=False), block, -1.0)
        root = np.sqrt(self.importance[candidates])
        block *= root * root[:, None]
        noise = self._dependent * self.diagonal[candidates] * root**2
        threshold = max(keep * block.diagonal().max(), noise.min())
        U, order, count, _ = lapack.dpstrf(block.T, tol=threshold, overwrite_a=1)
        order = order[:count] - 1
        count = min(
            room, int(np.argmin(np.append(U.diagonal()[:count] ** 2 > noise[order], False)))
        )
        if count == 0:  # the running residual overstated the best candidate
            self.residual[candidates[order[:1]] if len(order) else candidates] = 0
            return
        order = order[:count]
        L = np.ascontiguousarray(np.triu(U[:count, :count]).T / root[order, None], self._dtype)
        self._append(candidates[order], known[order], L)

    def _append(self, pivots: Array, known: Array, L: Array) -> None:
        old, new = self.F, self._store[self.rank : self.rank + len(pivots)]
        columns = self.kernel._columns(self.X[pivots])

        def fill(rows: slice) -> None:
            block = columns.gram(self.X[rows]).astype(self._dtype, copy=False)
            blas.gemm(old[rows], known.T, block, -1.0, 1.0)
            blas.solve_rows(L, block)
            new[:, rows] = block.T
            self.residual[rows] -= dense.row_dots(block, block)

        work = len(pivots) * (self.rank + len(pivots) + columns.cost)
        tasks = threads.split(
            self.X.shape[0], work, multiple=16, least=_MIN_TASK_ROWS, most=_MAX_TASK_ROWS
        )
        threads.run(fill, tasks, parallel=columns.parallel)
        new[:, self.pivots], new[:, pivots] = 0, L.T
        self.pivots = np.concatenate([self.pivots, pivots])
        self.residual[pivots] = 0
        self._clear_negligible()

    def _clear_negligible(self) -> None:
        """Zero the residuals that are only rounding, and refuse an indefinite custom kernel."""
        negative = self.residual < -_MAX_NEGATIVE_SHARE * np.abs(self.diagonal).max(initial=0)
        if not self.kernel._trusted and negative.any():
            raise indefinite(f"a Cholesky pivot is {self.residual.min():.3g}")
        self.residual[self.residual <= self._dependent * np.abs(self.diagonal)] = 0


def woodbury(F: Array, noise: Array) -> Operator:
    """The inverse of F F' + diag(noise), for positive noise, by the Woodbury identity."""
    m, rank = F.shape
    inverse = 1 / noise[:, None]
    roots, inner = np.sqrt(inverse).astype(F.dtype), np.zeros((rank, rank), F.dtype)
    space = np.empty((min(m, _UPDATE_ROWS), rank), F.dtype, order="F")

    def add(rows: slice) -> None:
        def scale(part: slice) -> None:
            np.multiply(F[rows, part], roots[rows], out=block[:, part])

        block = space[: rows.stop - rows.start]
        threads.run(scale, threads.slices(rank, _SCALED_COLUMNS))
        dense.add_squares(block, inner)

    for rows in threads.slices(m, _UPDATE_ROWS):
        add(rows)
    inner = inner.astype(FLOAT64, copy=False)
    if F.dtype != FLOAT64:
        inner.flat[:: rank + 1] *= 1 + _FLOAT32_JITTER
    inner.flat[:: rank + 1] += 1 + _TRACE_JITTER * (rank + inner.trace())
    factor = Triangle.of(inner)
    if not factor.factor():
        raise np.linalg.LinAlgError("the low-rank preconditioner could not be factored")

    def solve(B: Array) -> Array:
        unit = dense.magnitudes(scaled := B * inverse)  # keeps values in float32's range
        projected = dense.matmul(F.T, (scaled / unit).astype(F.dtype))
        explained = dense.matmul(F, factor.solve(projected).astype(F.dtype))
        return np.asarray((B - unit * explained) * inverse)

    return solve
