"""A preconditioner for the square loss from a sketch of the rows, and the costs that choose it.

Each of the sketch's rows is a sum of rows of K with random signs, as in CountSketch (Clarkson and
Woodruff, 2013). Unlike a sample it misses no row, so it holds where the data is uneven. With only a
few rows for each centre, the sketch's Hessian overstates some directions a little but leaves others
nearly empty. The centres fill those in, as rows that stand for their neighbours.

A solve judges its error by this estimate, which therefore must not overstate any direction by much.
So a centre counts only if it is a row, and for a few times that row's weight at most.

`Costs` predicts the time of a solve with a sketch, with a float32 Hessian and with the true one.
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
from ...kernels._columns import FETCH_COST, Columns
from .basis import Basis, sound_factor
from .hessian import Hessian
from .passes import Passes

#: The centres' share of the estimate is this, times the sketch's `contraction`.
_CENTERS_SHARE = 0.7
#: A centre counts for at most this many times the weight of its row.
_MAX_CENTER_COPIES = 8
#: The centres are expected to fill in for the sketch if at least this share of them are rows.
_MIN_SHARE_ON_ROWS = 0.9
#: The data is read in blocks of this many times the sketch's rows.
_BLOCK_OVER_SKETCH = 32
#: One task converts this many rows to another precision.
_CONVERT_TASK_ROWS = 64
#: One task looks for the centres among this many rows.
_MATCH_TASK_ROWS = 4096

#: Float32 can form the features only if the centres' least eigenvalue is above this.
_MIN_FLOAT32_EIGENVALUE = 1e-5
#: That eigenvalue times reg / K(x, x) must also be above this.
_MIN_FLOAT32_CURVATURE = 1e-13
#: A reg and a K(x, x) between this and its inverse are well within float32's range.
_FLOAT32_RANGE = 1e20
#: Each precision resolves eigenvalues down to this, in a matrix with a unit diagonal.
_MIN_RESOLVED_EIGENVALUE = {FLOAT32: 1e-6, FLOAT64: 1e-14}
#: Up to this condition number, multiplying by a block's inverse may replace substitution.
_MAX_INVERTED_CONDITION = {FLOAT32: 1e3, FLOAT64: 1e9}
#: Float32 resolves the Hessian of all the rows if the centres' least eigenvalue is above this. The
#: Hessian's condition number is about the square of their Gram matrix's.
_MIN_FLOAT32_HESSIAN_EIGENVALUE = 1e-3

#: A sketch has one of these numbers of rows for each centre.
_SKETCH_ROWS_PER_CENTER = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)
_SKETCH_ENTRY_BYTES = 12
#: A pass over the rows takes this many times its count of multiply-adds.
_PASS_COST = 1.4
#: Steps in float32 take this share of that time, including the passes that correct them.
_FLOAT32_TIME_SHARE = 0.55
#: Storing an entry and reading it back costs this much.
_STORED_ENTRY_COST = 60
#: The triangular solves of a step cost this many times n^2.
_SOLVE_COST = 30
#: Python's own time in a step is worth this many multiply-adds.
_STEP_OVERHEAD = 2e7
#: This is about the logarithm of the ratio of a constant's E to a fit's.
_LOG_INITIAL_EXCESS = 2.5
#: No step with a sketch is expected to leave a smaller share of the error than this.
_MIN_CONTRACTION = 1e-3
#: An estimate is allowed this many steps more than fit in twice the true Hessian's time.
_GRACE_STEPS = 5


class Sketcher:
    """What is known about a sketch for these centres before its number of rows is chosen."""

    def __init__(self, problem: Problem, centers: Points, basis: Basis) -> None:
        self.basis, kept = basis, centers[basis.kept]
        #: For each kept centre, the weight of the rows equal to it. It stays 0 if that is costly to
        #: find.
        self.row_weights = np.zeros(len(basis.kept))
        rows = problem.rows
        if isinstance(rows, Rows) and not rows.mapped and is_dense(rows.X) and is_dense(kept):
            self.row_weights = _weights_at(rows, kept) if len(kept) else self.row_weights
        # The basis's pivots tell the number of directions in which the data outweighs reg.
        pivots = basis.L.diagonal() ** 2
        self._effective_dimension = float((pivots / (pivots + len(pivots) * problem.reg)).sum())
        max_diagonal = float(problem.kernel._diagonal(kept).max(initial=0))
        in_range = (
            min(max_diagonal, problem.reg) > 1 / _FLOAT32_RANGE
            and max(max_diagonal, problem.reg) < _FLOAT32_RANGE
        )
        single = in_range and basis.least > max(
            _MIN_FLOAT32_EIGENVALUE, _MIN_FLOAT32_CURVATURE * max_diagonal / problem.reg
        )
        #: The precision in which to form the features.
        self.feature_dtype = FLOAT32 if single else FLOAT64
        #: The precisions to try, in order, for the Hessian of those features.
        self.hessian_dtypes = [FLOAT32, FLOAT64] if in_range else [FLOAT64]

    def contraction(self, sketch_rows: int) -> float:
        """About the share of E's error that one step leaves, with a sketch of this many rows."""
        filled = np.count_nonzero(self.row_weights) >= _MIN_SHARE_ON_ROWS * len(self.row_weights)
        return self._effective_dimension / (sketch_rows + filled * self._effective_dimension)


class SketchedHessian(Hessian):
    """The Hessian as a sketch estimates it, in the basis's features. Use it only if `sound`."""

    def __init__(
        self, passes: Passes, sketcher: Sketcher, sketch_rows: int, start: Solution | None
    ) -> None:
        problem, centers, basis = passes.problem, passes.centers, sketcher.basis
        self._problem, self._n, self.basis = problem, centers.shape[0], basis
        self.rank, self.truncated, self.whitened = len(basis.kept), False, basis.ill_conditioned
        kept, r = centers[basis.kept], self.rank
        sketch, targets = passes.sum(_sketch, sketch_rows, problem.offset)
        if r < self._n:
            sketch = sketch.take(np.append(basis.kept, self._n), axis=1)
        share = _CENTERS_SHARE * sketcher.contraction(sketch_rows)
        features = sketch[:, : r + 1]
        # A centre's mass would match the diagonal of K'K if all the other centres had that mass
        # too.
        masses = share * _column_squares(features[:, :r]) / basis.crowds
        masses = np.minimum(masses, _MAX_CENTER_COPIES * sketcher.row_weights)
        rest = 1 - share * np.count_nonzero(masses) / r
        features = _whitened(features, basis.L, sketcher.feature_dtype)
        self._inverses = []
        for dtype in sketcher.hessian_dtypes:
            H = np.zeros((r + 1, r + 1), dtype)
            dense.add_squares(_converted(features, dtype), H, rest)
            if masses.any():
                _add_centers(basis.L, masses, H)
            H[range(r), range(r)] += problem.reg
            size = r + problem.trend.size
            if factor := sound_factor(H[:size, :size], _MIN_RESOLVED_EIGENVALUE[dtype]):
                self._inverses = [factor.solve]
                break
        self.start = np.zeros((self._n + 1, problem.k))
        if start is None:
            self.start[-1], self.residual = problem.offset, np.zeros_like(self.start)
            self.residual[:-1] = targets
        else:  # keep the start's values at the centres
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

    return threads.add_up(term, rows.blocks(_MATCH_TASK_ROWS))


def _sketch(rows: Rows, columns: Columns, sketch_rows: int, offset: Array) -> tuple[Array, Array]:
    """The sketch of P^1/2 [K 1], and the targets K' P (y - offset).

    A row's sign and place follow from its index, however the rows are cut into chunks.
    """
    n = columns.n
    sketch, targets = np.zeros((sketch_rows, n + 8 - n % 8)), np.zeros((n, len(offset)))
    rng = np.random.Generator(np.random.PCG64(0).advance(rows.first))
    for block in rows.blocks(_BLOCK_OVER_SKETCH * sketch_rows):
        part = rows[block]
        p = part.p
        factors = np.copysign(np.sqrt(p), rng.random(len(p)) - 0.5)
        targets += columns.fold(part.X, factors, p[:, None] * (part.y - offset), sketch[:, :n])
        sketch[:, n] += np.bincount(np.arange(len(p)) % sketch_rows, factors, sketch_rows)
    return np.roll(sketch, rows.first, axis=0) if rows.first else sketch, targets


def _column_squares(A: Array) -> Array:
    parts = threads.slices(len(A), 4 * _CONVERT_TASK_ROWS)
    return threads.add_up(lambda rows: dense.column_dots(A[rows], A[rows]), parts)


def _converted(A: Array, dtype: np.dtype[Any]) -> Array:
    if A.dtype == dtype:
        return A
    copy = np.empty(A.shape, dtype)
    threads.run(
        lambda rows: np.copyto(copy[rows], A[rows]), threads.slices(len(A), _CONVERT_TASK_ROWS)
    )
    return copy


def _whitened(sketch: Array, L: Triangle, dtype: np.dtype[Any]) -> Array:
    """Convert a sketch of K to one of the features, in this precision.

    The last column is the constant's, and keeps its values.
    """
    sketch, L = _converted(sketch, dtype), L if dtype == FLOAT64 else L.copy(dtype)
    L.solve_rows(sketch[:, :-1], inverses=L.block_inverses(_MAX_INVERTED_CONDITION[dtype]))
    return sketch


def _add_centers(L: Triangle, masses: Array, H: Array) -> None:
    """Add the centres to H as rows with these masses.

    A centre's features are its row of L, followed by a 1 for the constant.
    """
    for span, band in zip(L.spans, L.bands, strict=True):
        roots = np.sqrt(masses[span, None])
        rows = np.multiply(band, roots, out=np.empty(band.shape, H.dtype))
        rows[:, span] = np.tril(rows[:, span])
        dense.add_squares(rows, H[: span.stop, : span.stop])
        H[-1:, : span.stop] += dense.matmul(roots.T.astype(H.dtype), rows)
    H[-1, -1] += masses.sum()


class Pass(Enum):
    """How a step of conjugate gradients gets K."""

    COMPUTED = 0  # afresh, in float64
    FLOAT32 = 1  # afresh, in float32
    KEPT = 2  # from memory


class SketchChoice(NamedTuple):
    time: float
    sketch_rows: int
    passes: Pass


class Costs(NamedTuple):
    """Predicted times of the ways to solve for the weights under the square loss.

    They count float64 multiply-adds at the speed of BLAS, not seconds, so that a fit is
    reproducible.
    """

    problem: Problem
    centers: Points
    basis: Basis
    #: The cost of an entry of K.
    entry: float
    #: The logarithm of the factor by which the error in E must fall.
    log_reduction: float

    @classmethod
    def of(cls, problem: Problem, centers: Points, basis: Basis, tol: float) -> "Costs":
        entry = problem.kernel._columns(centers[:1]).cost
        return cls(
            problem,
            centers,
            basis,
            entry,
            _LOG_INITIAL_EXCESS - math.log(min(max(tol, 1e-16), 0.1)),
        )

    def _step(self, passes: Pass = Pass.COMPUTED) -> float:
        m, n, k = self.problem.rows.shape[0], self.basis.n, self.problem.k
        entry = _PASS_COST * ((FETCH_COST if passes is Pass.KEPT else self.entry) + 2 * k)
        entry *= _FLOAT32_TIME_SHARE if passes is Pass.FLOAT32 else 1
        return (m + n) * n * entry + _SOLVE_COST * n * n * (1 + k / 8) + _STEP_OVERHEAD

    def _of_all_rows(self, per_center: float) -> float:
        """The time to form a Hessian from all the rows, at `per_center` r^2 for each row."""
        r = len(self.basis.kept)
        return self.problem.rows.shape[0] * r * (per_center * r + _STORED_ENTRY_COST + self.entry)

    def patience(self, passes: Pass) -> int:
        """The number of steps after which an approximate Hessian gives way to the true one."""
        return int(2 * self.exact / self._step(passes)) + _GRACE_STEPS

    @property
    def exact(self) -> float:
        """The time with the true Hessian."""
        return self._of_all_rows(1 if self.basis.ill_conditioned else 0.5) + self._step()

    @property
    def single(self) -> float:
        """The time with a Hessian in float32, whose steps divide the error by 100 or more."""
        if self.basis.ill_conditioned or not self.basis.least > _MIN_FLOAT32_HESSIAN_EIGENVALUE:
            return math.inf
        steps = max(self.log_reduction - 2 * _LOG_INITIAL_EXCESS, 0) / math.log(100) + 2
        return self._of_all_rows(0.3) + steps * self._step()

    def sketched(self, sketcher: Sketcher, max_steps: float) -> SketchChoice:
        """The quickest choice of sketch, among those that surely need fewer than `max_steps`."""
        m, n, r = self.problem.rows.shape[0], self.basis.n, len(self.basis.kept)
        row_cost = (
            r * r * (0.65 if sketcher.feature_dtype == FLOAT32 else 0.95) + _STORED_ENTRY_COST * r
        )
        plans = []
        first_pass = {Pass.COMPUTED: self._step()}
        if Passes.can_keep(self.problem, n):
            first_pass[Pass.KEPT] = self._step() + _STORED_ENTRY_COST * (m + n) * n
        if Passes.suit_float32(self.problem, self.centers, self.basis.least):
            first_pass[Pass.FLOAT32] = (2 - _FLOAT32_TIME_SHARE) * self._step()
        for share in _SKETCH_ROWS_PER_CENTER:
            sketch_rows = PERIOD * math.ceil(share * r / PERIOD)
            if not (
                0 < 2 * sketch_rows <= m and memory.spare(_SKETCH_ENTRY_BYTES * sketch_rows * n)
            ):
                continue
            contraction = max(sketcher.contraction(sketch_rows), _MIN_CONTRACTION)
            if (
                contraction < 1
                and 2 * (steps := self.log_reduction / -math.log(contraction) + 1) < max_steps
            ):
                for kind, time in first_pass.items():
                    plans.append(
                        SketchChoice(
                            time + sketch_rows * row_cost + steps * self._step(kind),
                            sketch_rows,
                            kind,
                        )
                    )
        return min(
            plans, key=lambda plan: plan.time, default=SketchChoice(math.inf, 0, Pass.COMPUTED)
        )
