"""An estimate of the square loss's Hessian from a sketch of the rows, to precondition with.

Each of the sketch's rows is a sum of rows of K with random signs. Unlike a sample it misses no row,
so it holds where the data is uneven. A few rows for each centre overstate some directions a little
but leave others nearly empty. The centres fill those in, as rows that stand for their neighbours.

A solve judges its error by the estimate, which therefore must not overstate any direction by much.
So a centre counts only if it is a row, and for a few times that row's weight at most.

Predicted times of the ways to solve for the weights under the square loss.

They count float64 multiply-adds at the speed of BLAS, not seconds, so that a fit is reproducible.
"""

import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..._data import Problem, Rows, Solution
from ..._linalg import dense
from ..._linalg.cholesky import Triangle
from ..._native.tiles import PERIOD
from ..._native.types import Array, Points
from ..._runtime import memory, threads
from ..._runtime.arrays import FLOAT32, FLOAT64, clean, is_dense
from ...kernels._columns import FETCHING, Columns
from .basis import Basis, sound_factor
from .hessian import Hessian
from .passes import Passes

#: The centres' share of the estimate is this, times the sketch's `crowding`.
_CENTERS_SHARE = 0.7
#: The most times its row's weight that a centre counts for.
_MOST_COPIES = 8
#: Centres fill in for the sketch if this share of them are rows.
_MOSTLY = 0.9
#: The data is read this many times the sketch's height at a time.
_ROUNDS = 32
#: Rows that one task converts, and that one looks for the centres among.
_CONVERTED, _MATCHED = 64, 4096
#: float32 can form the features while the centres' least eigenvalue is above the first number, and
#: its product with reg, over K(x, x), above the second.
_APART, _FORMED = 1e-5, 1e-13
#: reg and K(x, x) between this and its inverse are well within float32's range.
_RANGE = 1e20
#: For each precision, the least eigenvalue that it resolves in a matrix with a unit diagonal, and
#: the condition number up to which a block's inverse may stand for substitution.
_RESOLVED, _INVERTIBLE = {FLOAT32: 1e-6, FLOAT64: 1e-14}, {FLOAT32: 1e3, FLOAT64: 1e9}

#: float32 resolves the Hessian if the centres' Gram matrix has eigenvalues above this, since the
#: Hessian's condition is about the square of that matrix's.
_WELL_APART = 1e-3
#: The heights to choose from for a sketch, over the centres; and its bytes for each entry.
_HEIGHTS, _SKETCH_BYTES = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8), 12
#: A pass takes this many times its count of multiply-adds. Steps in float32 take the second share
#: of that, with the passes that correct them.
_PASS, _ROUGH = 1.4, 0.55
#: Storing an entry and reading it, a step's solves over n^2, and its Python.
_STORING, _SOLVING, _STEP_OVERHEAD = 60, 30, 2e7
#: About the logarithm of the factor between a constant's E and a fit's.
_FIRST_FALL = 2.5
#: No step with a sketch is counted on to leave less of the error than this.
_LEAST_LEFT = 1e-3
#: Steps that an estimate is allowed beyond the time of twice the true Hessian.
_GRACE = 5


class Sketcher:
    """What is known of a sketch for these centres before its height is chosen."""

    def __init__(self, problem: Problem, centers: Points, basis: Basis) -> None:
        self.basis, kept = basis, centers[basis.kept]
        #: The weight of the rows that each kept centre is equal to, where that is cheap to find.
        self.own = np.zeros(len(basis.kept))
        rows = problem.rows
        if isinstance(rows, Rows) and not rows.mapped and is_dense(rows.X) and is_dense(kept):
            self.own = _weights_at(rows, kept) if len(kept) else self.own
        # The directions that the data sees above reg. The basis's pivots tell their number.
        pivots = basis.L.diagonal() ** 2
        self._seen = float((pivots / (pivots + len(pivots) * problem.reg)).sum())
        top = float(problem.kernel._diagonal(kept).max(initial=0))
        in_range = min(top, problem.reg) > 1 / _RANGE and max(top, problem.reg) < _RANGE
        single = in_range and basis.least > max(_APART, _FORMED * top / problem.reg)
        #: The precision for the features, and those to try for their squares.
        self.forming = FLOAT32 if single else FLOAT64
        self.squaring = [FLOAT32, FLOAT64] if in_range else [FLOAT64]

    def crowding(self, height: int) -> float:
        """About the share of E's error that a step leaves, with a sketch of this height."""
        filled = np.count_nonzero(self.own) >= _MOSTLY * len(self.own)
        return self._seen / (height + filled * self._seen)


class SketchedHessian(Hessian):
    """The estimate, in the basis's features. It is of no use unless `sound`."""

    def __init__(
        self, passes: Passes, sketcher: Sketcher, height: int, start: Solution | None
    ) -> None:
        problem, centers, basis = passes.problem, passes.centers, sketcher.basis
        self._problem, self._n, self.basis = problem, centers.shape[0], basis
        self.rank, self.truncated, self.whitened = len(basis.kept), False, basis.delicate
        kept, r = centers[basis.kept], self.rank
        sketch, targets = passes.sum(_sketch, height, problem.offset)
        if r < self._n:
            sketch = sketch.take(np.append(basis.kept, self._n), axis=1)
        share = _CENTERS_SHARE * sketcher.crowding(height)
        features = sketch[:, : r + 1]
        # Each centre weighs enough to match the diagonal of K'K, were all the others like it.
        masses = share * _column_squares(features[:, :r]) / basis.crowds
        masses = np.minimum(masses, _MOST_COPIES * sketcher.own)
        rest = 1 - share * np.count_nonzero(masses) / r
        features = _whitened(features, basis.L, sketcher.forming)
        self._inverses = []
        for dtype in sketcher.squaring:
            H = np.zeros((r + 1, r + 1), dtype)
            dense.add_squares(_converted(features, dtype), H, rest)
            if masses.any():
                _add_centers(basis.L, masses, H)
            H[range(r), range(r)] += problem.reg
            size = r + problem.trend.size
            if factor := sound_factor(H[:size, :size], _RESOLVED[dtype]):
                self._inverses = [factor.solve]
                break
        self.start = np.zeros((self._n + 1, problem.k))
        if start is None:
            self.start[-1], self.residual = problem.offset, np.zeros_like(self.start)
            self.residual[:-1] = targets
        else:  # its values at the centres are kept
            units = start.function().predict(kept) - start.intercept
            self.start[basis.kept], self.start[-1] = basis.L.solve(units), start.intercept

    @property
    def sound(self) -> bool:
        return bool(self._inverses)


def _weights_at(rows: Rows, centers: Array) -> Array:
    """For each of some distinct centres, the sum of p over the rows that are equal to it."""
    direction = np.sin(np.arange(1.0, centers.shape[1] + 1) ** 2)
    order = np.argsort(keys := np.einsum("ij,j", clean(centers), direction))
    keys = keys[order]

    def term(block: slice) -> Array:
        part = rows[block]
        found = np.einsum("ij,j", X := clean(part.X), direction)
        nearest = np.minimum(np.searchsorted(keys, found), len(keys) - 1)
        hits = np.flatnonzero(keys[nearest] == found)
        hits = hits[(X[hits] == centers[order[nearest[hits]]]).all(axis=1)]
        return np.bincount(order[nearest[hits]], part.p[hits], len(keys)).astype(float)

    return threads.add_up(term, rows.blocks(_MATCHED))


def _sketch(rows: Rows, columns: Columns, height: int, offset: Array) -> tuple[Array, Array]:
    """That of [K 1], whose rows count by the roots of p; and K' p (y - offset).

    A row's sign and place follow from its index, however the rows are cut into chunks.
    """
    n = columns.n
    sketch, targets = np.zeros((height, n + 8 - n % 8)), np.zeros((n, len(offset)))
    rng = np.random.Generator(np.random.PCG64(0).advance(rows.first))
    for block in rows.blocks(_ROUNDS * height):
        part = rows[block]
        p = part.p
        factors = np.copysign(np.sqrt(p), rng.random(len(p)) - 0.5)
        targets += columns.fold(part.X, factors, p[:, None] * (part.y - offset), sketch[:, :n])
        sketch[:, n] += np.bincount(np.arange(len(p)) % height, factors, height)
    return np.roll(sketch, rows.first, axis=0) if rows.first else sketch, targets


def _column_squares(A: Array) -> Array:
    parts = threads.slices(len(A), 4 * _CONVERTED)
    return threads.add_up(lambda rows: dense.column_dots(A[rows], A[rows]), parts)


def _converted(A: Array, dtype: np.dtype[Any]) -> Array:
    if A.dtype == dtype:
        return A
    copy = np.empty(A.shape, dtype)
    threads.run(lambda rows: np.copyto(copy[rows], A[rows]), threads.slices(len(A), _CONVERTED))
    return copy


def _whitened(sketch: Array, L: Triangle, dtype: np.dtype[Any]) -> Array:
    """The sketch of the features, in this precision. The last column stays."""
    sketch, L = _converted(sketch, dtype), L if dtype == FLOAT64 else L.copy(dtype)
    L.solve_rows(sketch[:, :-1], inverses=L.block_inverses(_INVERTIBLE[dtype]))
    return sketch


def _add_centers(L: Triangle, masses: Array, H: Array) -> None:
    """Add the squares of the centres' own features, which are the rows of L, and a 1 each."""
    for span, band in zip(L.spans, L.bands, strict=True):
        roots = np.sqrt(masses[span, None])
        rows = np.multiply(band, roots, out=np.empty(band.shape, H.dtype))
        rows[:, span] = np.tril(rows[:, span])
        dense.add_squares(rows, H[: span.stop, : span.stop])
        H[-1:, : span.stop] += dense.matmul(roots.T.astype(H.dtype), rows)
    H[-1, -1] += masses.sum()


class Pass(Enum):
    """How a step gets K."""

    COMPUTED, ROUGH, KEPT = range(3)


class SketchChoice(NamedTuple):
    time: float
    height: int  # of the sketch
    passes: Pass


class Costs(NamedTuple):
    problem: Problem
    centers: Points
    basis: Basis
    entry: float  # of K
    fall: float  # the logarithm of the factor by which the error in E must fall

    @classmethod
    def of(cls, problem: Problem, centers: Points, basis: Basis, tol: float) -> "Costs":
        entry = problem.kernel._columns(centers[:1]).cost
        return cls(
            problem, centers, basis, entry, _FIRST_FALL - math.log(min(max(tol, 1e-16), 0.1))
        )

    def _step(self, passes: Pass = Pass.COMPUTED) -> float:
        m, n, k = self.problem.rows.shape[0], self.basis.n, self.problem.k
        entry = _PASS * ((FETCHING if passes is Pass.KEPT else self.entry) + 2 * k)
        entry *= _ROUGH if passes is Pass.ROUGH else 1
        return (m + n) * n * entry + _SOLVING * n * n * (1 + k / 8) + _STEP_OVERHEAD

    def _of_all_rows(self, per_center: float) -> float:
        r = len(self.basis.kept)
        return self.problem.rows.shape[0] * r * (per_center * r + _STORING + self.entry)

    def patience(self, passes: Pass) -> int:
        """The steps after which an estimate gives way to the true Hessian."""
        return int(2 * self.exact / self._step(passes)) + _GRACE

    @property
    def exact(self) -> float:
        return self._of_all_rows(1 if self.basis.delicate else 0.5) + self._step()

    @property
    def single(self) -> float:
        """With a Hessian in float32, a step divides the error by 100 or more."""
        if self.basis.delicate or not self.basis.least > _WELL_APART:
            return math.inf
        steps = max(self.fall - 2 * _FIRST_FALL, 0) / math.log(100) + 2
        return self._of_all_rows(0.3) + steps * self._step()

    def sketched(self, sketcher: Sketcher, most_steps: float) -> SketchChoice:
        """The quickest with a sketch, among those that are sure to need fewer steps than this."""
        m, n, r = self.problem.rows.shape[0], self.basis.n, len(self.basis.kept)
        row = r * r * (0.65 if sketcher.forming == FLOAT32 else 0.95) + _STORING * r
        plans, first = [], {Pass.COMPUTED: self._step()}
        if Passes.can_keep(self.problem, n):
            first[Pass.KEPT] = self._step() + _STORING * (m + n) * n
        if Passes.suit_float32(self.problem, self.centers, self.basis.least):
            first[Pass.ROUGH] = (2 - _ROUGH) * self._step()
        for share in _HEIGHTS:
            height = PERIOD * math.ceil(share * r / PERIOD)
            if not (0 < 2 * height <= m and memory.spare(_SKETCH_BYTES * height * n)):
                continue
            left = max(sketcher.crowding(height), _LEAST_LEFT)
            if left < 1 and 2 * (steps := self.fall / -math.log(left) + 1) < most_steps:
                for kind, time in first.items():
                    plans.append(
                        SketchChoice(time + height * row + steps * self._step(kind), height, kind)
                    )
        return min(
            plans, key=lambda plan: plan.time, default=SketchChoice(math.inf, 0, Pass.COMPUTED)
        )
