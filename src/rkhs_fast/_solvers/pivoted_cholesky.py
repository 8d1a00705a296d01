"""K = F F' + residual, by a blocked pivoted Cholesky factorisation, and what F is good for."""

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

#: A point whose residual is below this part of K(x, x) adds nothing but rounding to the pivots.
DEPENDENT, _DEPENDENT_IN_SINGLE = 1e-13, 2e-6
#: Pivots at a time, which makes the updates matrix products. Random blocks start at the second
#: number and double, because early draws from one residual repeat each other.
_BLOCK, _FIRST_BLOCK = 256, 8
#: A pivot is passed over below this share of the best in its block: others may be better by now.
_KEEP = 0.01
#: A custom kernel's pivot may be negative by this share of the largest K(x, x), which admits the
#: rounding that float32 values accumulate.
_NEGATIVE = 1e-4
#: Rows of a task, enough for BLAS to be fast and few enough to stay in cache; and of one update.
_FEWEST_ROWS, _MOST_ROWS, _UPDATE_ROWS = 256, 1024, 2048
#: Columns that one task scales for an update.
_SCALED_COLUMNS = 64
#: This share of its trace on the diagonal keeps the identity from rounding away beside it.
_GUARD = 4e-16
#: In float32 the diagonal grows by this share, so that rounding leaves the inverse definite.
_SINGLE_GUARD = 2.4e-7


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
        self._dependent = DEPENDENT if dtype == FLOAT64 else _DEPENDENT_IN_SINGLE
        self.diagonal = kernel._diagonal(X)
        self.residual = self.diagonal.copy()
        self._settle()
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
        """That of the weighted residual."""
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
                keys, count = -score[live], 2 * _BLOCK
            else:
                keys = random_keys(score[live], rng)
                count = min(_BLOCK, max(_FIRST_BLOCK, self.rank), rank - self.rank)
            if len(live) <= count:
                self.add(live, rank)
            else:
                self.add(live[np.argpartition(keys, count)[:count]], rank, keep=_KEEP)
        return self

    def add(self, candidates: Array, rank: int | None = None, keep: float = 0.0) -> None:
        """Make pivots of those candidates that the others do not explain.

        One is passed over when its weighted residual falls below `keep` times the largest.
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
            self.X.shape[0], work, multiple=16, least=_FEWEST_ROWS, most=_MOST_ROWS
        )
        threads.run(fill, tasks, parallel=columns.parallel)
        new[:, self.pivots], new[:, pivots] = 0, L.T
        self.pivots = np.concatenate([self.pivots, pivots])
        self.residual[pivots] = 0
        self._settle()

    def _settle(self) -> None:
        negative = self.residual < -_NEGATIVE * np.abs(self.diagonal).max(initial=0)
        if not self.kernel._trusted and negative.any():
            raise indefinite(f"a Cholesky pivot is {self.residual.min():.3g}")
        self.residual[self.residual <= self._dependent * np.abs(self.diagonal)] = 0


def woodbury(F: Array, noise: Array) -> Operator:
    """The inverse of F F' + diag(noise), for positive noise."""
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
    inner.flat[:: rank + 1] *= 1 + _SINGLE_GUARD * (F.dtype != FLOAT64)
    inner.flat[:: rank + 1] += 1 + _GUARD * (rank + inner.trace())
    factor = Triangle.of(inner)
    if not factor.factor():
        raise np.linalg.LinAlgError("the low-rank preconditioner could not be factored")

    def solve(B: Array) -> Array:
        unit = dense.magnitudes(scaled := B * inverse)  # for float32's range
        seen = dense.matmul(F.T, (scaled / unit).astype(F.dtype))
        explained = dense.matmul(F, factor.solve(seen).astype(F.dtype))
        return np.asarray((B - unit * explained) * inverse)

    return solve
