"""The linear system M = K + diag(noise) that the exact solvers share.

`KernelSystem` multiplies by M, factors it by Cholesky or preconditions it with a low-rank factor,
and predicts what each of those costs. The functions after it take a problem's rows into such a
system, and carry weights and multipliers between the two.
"""

import math
from typing import Any

import numpy as np

from ..._data import Problem, Rows, Solution
from ..._linalg.cg import Operator
from ..._linalg.cholesky import Triangle
from ..._linalg.dense import column_dots, magnitudes, matmul
from ..._native.tiles import ALIGN
from ..._native.types import Array, Points
from ..._runtime import memory, threads
from ..._runtime.arrays import FLOAT32, FLOAT64, distinct_rows, stack
from ..._runtime.deferred import cached_property
from ..._runtime.sampling import evenly_spaced
from ...kernels import Kernel
from ...kernels._columns import MIN_COST_TO_STORE, Columns, TiledColumns
from ..pivoted_cholesky import PivotedCholesky, woodbury

#: Conjugate gradients seldom need more steps than this with a preconditioner of the default rank.
USUAL_STEPS = 80
#: If a factor leaves t as the trace of residual / noise for each unit of its rank, they need about
#: the first of these numbers of steps, plus the second times the root of t.
_MIN_STEPS, _STEPS_PER_ROOT = 5, 25
#: That trace is measured at this rank and at half of it.
_PROBED_RANK = 128
#: In a product, an entry of K that is computed costs this many times `Columns.cost`.
_COMPUTED_ENTRY_COST = 0.7
#: In a product, an entry of K that is stored costs this much to fetch.
_STORED_ENTRY_COST = 20
#: Each output adds this much to the cost of an entry.
_COST_PER_OUTPUT = 1.5
#: Building a low-rank factor costs this many times m rank^2.
_FACTOR_BUILD_COST = 1.3
#: Applying a low-rank factor costs this many times m rank.
_FACTOR_APPLY_COST = 40
#: The rank that balances these costs is this many times sqrt(m * the cost of an entry).
_RANK_PER_ROOT = 2.7

#: A low-rank factor takes at most this share of the free memory.
_MAX_MEMORY_SHARE = 0.8
#: Its rank is multiplied by this until it fits.
_RANK_SHRINK = 0.95
#: A low-rank factor stops growing once the trace of residual / noise falls to this. The
#: preconditioned condition number is then at most 1 + this.
_TARGET_TRACE = 3.0
#: The preconditioner's noise is at least this share of K's trace, so that rounding leaves it
#: definite.
_MIN_PRECONDITIONER_NOISE = 1e-11

#: A Cholesky factor in float32 can precondition up to this `condition_bound`.
_MAX_FLOAT32_CONDITION = 2e7
#: Refining the solution from such a factor takes about this many products.
_FLOAT32_PRODUCTS = 8
#: Noise between this and its inverse is well within float32's range.
_FLOAT32_RANGE = 1e20
#: From this many rows on, conjugate gradients may take their products in float32.
_MIN_FLOAT32_ROWS = 4096
#: A product in float32 takes this share of the time of one in float64.
_FLOAT32_TIME_SHARE = 0.55
#: The error of a float32 product is measured on this many rows.
_PROBED_ROWS = 64
#: That error must be below this share of the noise.
_MAX_FLOAT32_ERROR = 0.01
#: A low-rank factor may be in float32 up to this `condition_bound`.
_MAX_FLOAT32_LOW_RANK_CONDITION = 2e6
#: It is built in float64 after all if it would leave a trace of residual / noise below this,
#: because float32's rounding would then be much of that trace.
_MIN_FLOAT32_TRACE = 100

#: Dividing by less noise than this could overflow.
_MIN_NOISE = 1e-200
#: This many rows, or fewer, are not worth sharing between threads.
_MAX_SERIAL_ROWS = 500
#: A row's weight p is raised to this, so that reg / p is finite.
_MIN_ROW_WEIGHT = 1e-100


class KernelSystem:
    """M = K(X, X) + diag(noise), for k right-hand sides at a time.

    Costs are counted in float64 multiply-adds at the speed of BLAS.
    """

    def __init__(self, kernel: Kernel, X: Points, noise: Array, k: int = 1) -> None:
        self.kernel, self.X, self.noise, self.k = kernel, X, noise, k
        self.m = len(noise)
        self._kept: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("columns", "float32_apply")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    @cached_property
    def columns(self) -> Columns:
        return self.kernel._columns(self.X)

    @cached_property
    def diagonal(self) -> Array:
        return self.kernel._diagonal(self.X)

    @cached_property
    def condition_bound(self) -> float:
        """1 + trace(K / noise), which bounds the condition number of M scaled by its noise."""
        if self.noise.min() < _MIN_NOISE:
            return math.inf
        return 1 + float((self.diagonal / self.noise).sum())

    @property
    def suits_float32(self) -> bool:
        """Whether a float32 factor can precondition M, and saves more than refinement costs."""
        return (
            self.float32_saves(_FLOAT32_PRODUCTS) and self.condition_bound < _MAX_FLOAT32_CONDITION
        )

    def float32_saves(self, products: float) -> bool:
        """Whether M fits float32's range, and a float32 factor saves this many products' cost."""
        return self._within_float32 and products * self.product_cost < self.cholesky_cost(FLOAT32)

    @property
    def _within_float32(self) -> bool:
        return bool(1 / _FLOAT32_RANGE < self.noise.min() <= self.noise.max() < _FLOAT32_RANGE)

    def keep_if_costly(self) -> None:
        """Store K, if its entries take longer to compute than to fetch and memory is ample."""
        if self.columns.cost > MIN_COST_TO_STORE and memory.spare(8 * self.m**2):
            self._kept = self.columns.symmetric_gram()

    def apply(self, C: Array) -> Array:
        KC = self.columns.symmetric_product(C) if self._kept is None else matmul(self._kept, C)
        return np.asarray(KC + self.noise[:, None] * C)

    @cached_property
    def float32_apply(self) -> Operator | None:
        """`apply` in float32, if that is quicker and its error is small beside the noise."""
        computed = self._kept is None and isinstance(self.columns, TiledColumns)
        if not (computed and self._iterates_in_float32):
            return None
        some, roots = evenly_spaced(self.m, _PROBED_ROWS), np.sqrt(self.noise[:, None])
        probe = np.sin(np.arange(1.0, self.m + 1) ** 2)[:, None] / roots
        with np.errstate(all="ignore"):  # whatever is out of range fails the probe
            single = self.kernel._columns(self.X, FLOAT32)
            errors = single.product(self.X[some], probe.astype(FLOAT32)) / roots[some]
            errors -= self.columns.product(self.X[some], probe) / roots[some]
            if not column_dots(errors, errors)[0] <= _MAX_FLOAT32_ERROR**2 * len(errors) / 2:
                return None
        noise = self.noise[:, None]

        def apply(C: Array) -> Array:
            unit = magnitudes(C)
            return np.asarray(
                unit * single.symmetric_product((C / unit).astype(FLOAT32)) + noise * C
            )

        return apply

    @property
    def _iterates_in_float32(self) -> bool:
        return (
            self.m >= _MIN_FLOAT32_ROWS
            and self._within_float32
            and self.condition_bound < _MAX_FLOAT32_CONDITION
        )

    @property
    def _factor_type(self) -> np.dtype[Any]:
        """The precision in which to build a low-rank factor."""
        single = (
            self._iterates_in_float32 and self.condition_bound < _MAX_FLOAT32_LOW_RANK_CONDITION
        )
        return FLOAT32 if single and self.kernel._trusted else FLOAT64

    @property
    def product_cost(self) -> float:
        entry = (
            _COMPUTED_ENTRY_COST * self.columns.cost if self._kept is None else _STORED_ENTRY_COST
        )
        return self.m**2 * (entry + _COST_PER_OUTPUT * self.k)

    def cholesky_cost(self, dtype: np.dtype[Any]) -> float:
        return self.m**3 * dtype.itemsize / 48

    def cholesky_bytes(self, dtype: np.dtype[Any]) -> float:
        return Triangle.entries(self.m) * dtype.itemsize + self._vector_bytes

    def require_cholesky(self, dtype: np.dtype[Any], advice: str) -> None:
        memory.require(self.cholesky_bytes(dtype), f"a Cholesky factor of {self.m} rows", advice)

    def cholesky(self, dtype: np.dtype[Any] = FLOAT64) -> Triangle | None:
        """M's factor, or None if rounding leaves it indefinite. Entries are computed in float64."""
        if self.m <= 2 * ALIGN and dtype == FLOAT64 and self._kept is None:
            self.columns.lower_block(self.columns.whole, M := np.empty((self.m, self.m)))
            M.ravel()[:: self.m + 1] += self.noise
            return triangle if (triangle := Triangle([M])).factor() else None
        triangle = Triangle.empty(self.m, dtype)

        def fill(task: tuple[int, slice]) -> None:
            band, rows = task
            first = triangle.spans[band].start
            out = triangle.bands[band][rows.start - first : rows.stop - first, : rows.stop]
            block = out if dtype == FLOAT64 else np.empty(out.shape)
            if self._kept is None:
                self.columns.lower_block(rows, block)
            else:
                block[:] = self._kept[rows, : rows.stop]
            own = np.arange(len(block))
            block[own, rows.start + own] += self.noise[rows]
            if block is not out:
                out[:] = block

        task_rows = ALIGN if self.columns.parallel else self.m
        tasks = [
            (band, slice(start, min(start + task_rows, span.stop)))
            for band, span in enumerate(triangle.spans)
            for start in range(span.start, span.stop, task_rows)
        ]
        threads.run(fill, tasks[::-1], parallel=self.columns.parallel and self.m > _MAX_SERIAL_ROWS)
        return triangle if triangle.factor() else None

    @property
    def _vector_bytes(self) -> float:
        return 8 * self.m * (12 * self.k + 8)

    def low_rank_bytes(self, rank: int) -> float:
        columns = self._factor_type.itemsize * (self.m + min(self.m, 2048))
        return float(rank * (columns + 16 * rank) + self._vector_bytes)

    @property
    def useful_rank(self) -> int:
        """The rank at which building a low-rank factor costs about as much as it saves."""
        return min(self.m, int(_RANK_PER_ROOT * math.sqrt(self.m * (self.columns.cost + self.k))))

    def affordable_rank(self, share: float = 1.0) -> int:
        """The `useful_rank`, or the largest rank that fits in this share of the memory."""
        rank, cap = self.useful_rank, memory.optional()
        if (wanted := self.low_rank_bytes(rank) / share) <= cap and memory.fits(
            wanted / _MAX_MEMORY_SHARE
        ):
            return rank
        budget = share * min(_MAX_MEMORY_SHARE * memory.available(), cap)
        while rank > 1 and self.low_rank_bytes(rank) > budget:
            rank = int(_RANK_SHRINK * rank)
        return rank

    def low_rank_cost(self, rank: int, steps: int = USUAL_STEPS) -> float:
        """The cost of building a low-rank factor and then taking steps of conjugate gradients."""
        step = self.product_cost + _FACTOR_APPLY_COST * self.m * rank
        share = _FLOAT32_TIME_SHARE if self._factor_type == FLOAT32 else 1
        return share * (_FACTOR_BUILD_COST * self.m * rank**2 + steps * step)

    def quickest_rank(self, rng: np.random.Generator, budget: float) -> tuple[int, int]:
        """The rank for the quickest whole solve, and the steps that it is predicted to take.

        Where noise hides most of K's spectrum, a small factor is enough. A probe shows how quickly
        the residual's trace falls, unless no solve could cost less than the `budget` anyway.
        """
        most, rank = self.affordable_rank(), _PROBED_RANK
        plans = [(most, USUAL_STEPS)]
        if most > rank and 2 * self.low_rank_cost(rank, _MIN_STEPS) < budget:
            factor = PivotedCholesky(self.kernel, self.X, rank, 1 / self._resolved_noise)
            early, late = (factor.grow(rng, rank=rank // part).trace for part in (2, 1))
            while rank < 2 * most:
                steps = _MIN_STEPS + _STEPS_PER_ROOT * math.sqrt(late / rank)
                plans += [(min(rank, most), int(steps))] if steps < USUAL_STEPS else []
                rank, early, late = 2 * rank, late, late * late / (early or 1)
        return min(plans, key=lambda plan: self.low_rank_cost(*plan))

    @property
    def _resolved_noise(self) -> Array:
        return np.maximum(self.noise, _MIN_PRECONDITIONER_NOISE * (self.diagonal.sum() or 1))

    def low_rank_inverse(self, rank: int, rng: np.random.Generator) -> Operator:
        """A Nystrom preconditioner for M, from a pivoted Cholesky factor of at most this rank."""
        noise = self._resolved_noise
        factor = PivotedCholesky(self.kernel, self.X, rank, 1 / noise, self._factor_type)
        if self._factor_type == FLOAT32:
            early, late = (factor.grow(rng, rank=rank // part).trace for part in (8, 4))
            # Predict the trace at the full rank, if each doubling of the rank gains as the last
            # did.
            if late**3 <= _MIN_FLOAT32_TRACE * early**2:
                del factor
                rank = rank if memory.spare(2 * self.low_rank_bytes(rank)) else max(rank // 2, 1)
                factor = PivotedCholesky(self.kernel, self.X, rank, 1 / noise)
        return woodbury(factor.grow(rng, trace=_TARGET_TRACE).F, noise)


def counted_rows(problem: Problem) -> tuple[Rows, Array]:
    """The rows of positive weight, with `problem.offset` taken off y, and their indices."""
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    return Rows(rows.X, rows.y - problem.offset, np.maximum(rows.p, _MIN_ROW_WEIGHT), 1.0), indices


def on_all_rows(problem: Problem, indices: Array, alpha: Array) -> Array:
    """Multipliers for all the rows: `alpha` for the `counted_rows`, and zero for the others."""
    multipliers = np.zeros((problem.rows.shape[0], problem.k))
    multipliers[indices] = alpha
    return multipliers


def require_room(size: float, method: str, m: int) -> None:
    alternative = "Use fit_units, whose memory does not grow with the rows."
    memory.require(size, f"{method} on {m} rows", alternative)


def balanced_weights(problem: Problem, rows: Rows, start: Solution | None) -> Array | None:
    """The start's `weights_on` these rows, shifted to sum to zero if there is an intercept."""
    c = weights_on(rows.X, start, problem.k)
    return None if c is None else problem.trend.on(rows.X, rows.p).orthogonal(c)


def weights_on(X: Points, start: Solution | None, k: int) -> Array | None:
    """For each row of X, the start's weight on an equal centre, or 0. None if all would be 0."""
    if start is None:
        return None
    m = X.shape[0]
    _, group = distinct_rows(stack(X, start.centers))
    # Equal rows are paired off in order, which restores an earlier fit's weights exactly.
    keys = [_numbered(part, len(group)) for part in (group[:m], group[m:])]
    _, rows, units = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    weights = np.zeros((m, k))
    weights[rows] = start.weights[units]
    return weights if weights.any() else None


def _numbered(group: Array, size: int) -> Array:
    """A key for each entry, from its value and the number of equal entries before it."""
    order = np.argsort(group, kind="stable")
    before = np.empty_like(group)
    before[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return np.asarray(group.astype(np.int64) * size + before)
