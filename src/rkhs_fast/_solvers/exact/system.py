"""The matrix M = K + diag(noise): its products, and the ways to invert it.

What the exact solvers do alike with rows: take them, and put weights or multipliers on them.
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
from ...kernels._columns import WORTH_KEEPING, Columns, TiledColumns
from ..pivoted_cholesky import PivotedCholesky, woodbury

#: The steps that conjugate gradients usually need with the default rank.
USUAL_STEPS = 80
#: Costs in a product: of a computed entry over `Columns.cost`, of a stored one, and of each output.
_COMPUTED, _FETCHED, _PER_OUTPUT = 0.7, 20, 1.5
#: Costs of a low-rank factor: to build it, over m rank^2, and to apply it, over m rank.
_BUILDING, _APPLYING = 1.3, 40
#: The rank that balances those, over the root of m times an entry's cost.
_RANK_PER_ROOT = 2.7
#: A factor takes at most this share of the free memory. Its rank shrinks by the second until so.
_MEMORY_SHARE, _SHRINK = 0.8, 0.95
#: The preconditioned condition number is at most 1 + this, the residual's trace over the noise.
_TRACE = 3.0
#: Its noise is at least this share of K's trace, so that rounding leaves it definite.
_LEAST_NOISE = 1e-11
#: A float32 factor preconditions up to this condition bound, at the price of this many products.
_FLOAT32_CONDITION, _FLOAT32_PRODUCTS = 2e7, 8
#: Noise between this and its inverse is well within float32's range.
_FLOAT32_RANGE = 1e20
#: From this many rows on, conjugate gradients may run in float32. That takes this share of the time
#: of a product, and needs its error in this many rows to be below the last share of the noise.
_ROUGH_ROWS, _ROUGH_TIME, _PROBED, _ROUGH_ERROR = 4096, 0.55, 64, 0.01
#: A low-rank factor may be in float32 up to this condition bound, unless the trace that it would
#: leave, over the noise, is below the second number: its rounding would then be much of that.
_LOW_RANK_CONDITION, _ROUNDED_TRACE = 2e6, 100
#: Dividing by less noise than this could overflow.
_NO_NOISE = 1e-200
#: Fewer rows than this are not worth sharing between threads.
_SERIAL_ROWS = 500

#: A floor on a row's weight, so that reg / p is finite.
_LEAST_P = 1e-100


class KernelSystem:
    """Costs are in float64 multiply-adds at the speed of BLAS."""

    def __init__(self, kernel: Kernel, X: Points, noise: Array, k: int = 1) -> None:
        self.kernel, self.X, self.noise, self.k = kernel, X, noise, k
        self.m = len(noise)
        self._kept: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("columns", "rough")
        }

    @cached_property
    def columns(self) -> Columns:
        return self.kernel._columns(self.X)

    @cached_property
    def diagonal(self) -> Array:
        return self.kernel._diagonal(self.X)

    @cached_property
    def condition_bound(self) -> float:
        """1 + trace(K / noise), which bounds the condition number of M scaled by its noise."""
        if self.noise.min() < _NO_NOISE:
            return math.inf
        return 1 + float((self.diagonal / self.noise).sum())

    @property
    def suits_float32(self) -> bool:
        """Whether a float32 factor can precondition M, and saves more than refinement costs."""
        return self.float32_saves(_FLOAT32_PRODUCTS) and self.condition_bound < _FLOAT32_CONDITION

    def float32_saves(self, products: float) -> bool:
        """Whether M is within float32's range, and factoring it so repays this many products."""
        return self._within_float32 and products * self.product_cost < self.cholesky_cost(FLOAT32)

    @property
    def _within_float32(self) -> bool:
        return bool(1 / _FLOAT32_RANGE < self.noise.min() <= self.noise.max() < _FLOAT32_RANGE)

    def keep_if_costly(self) -> None:
        """Store K, if its entries take longer to compute than to fetch and memory is ample."""
        if self.columns.cost > WORTH_KEEPING and memory.spare(8 * self.m**2):
            self._kept = self.columns.symmetric_gram()

    def apply(self, C: Array) -> Array:
        KC = self.columns.symmetric_product(C) if self._kept is None else matmul(self._kept, C)
        return np.asarray(KC + self.noise[:, None] * C)

    @cached_property
    def rough(self) -> Operator | None:
        """`apply` in float32, if that is quicker and its error is small beside the noise."""
        if not self._iterates_in_float32 or not isinstance(self.columns, TiledColumns):
            return None
        some, roots = evenly_spaced(self.m, _PROBED), np.sqrt(self.noise[:, None])
        probe = np.sin(np.arange(1.0, self.m + 1) ** 2)[:, None] / roots
        with np.errstate(all="ignore"):  # whatever is out of range fails the probe
            single = self.kernel._columns(self.X, FLOAT32)
            errors = single.product(self.X[some], probe.astype(FLOAT32)) / roots[some]
            errors -= self.columns.product(self.X[some], probe) / roots[some]
            if not column_dots(errors, errors)[0] <= _ROUGH_ERROR**2 * len(errors) / 2:
                return None
        noise = self.noise[:, None]

        def apply(C: Array) -> Array:
            unit = magnitudes(C)
            return np.asarray(
                unit * single.symmetric_product((C / unit).astype(FLOAT32)) + noise * C
            )

        return apply if self._kept is None else None

    @property
    def _iterates_in_float32(self) -> bool:
        return (
            self.m >= _ROUGH_ROWS
            and self._within_float32
            and self.condition_bound < _FLOAT32_CONDITION
        )

    @property
    def _factor_type(self) -> np.dtype[Any]:
        """That of a low-rank factor."""
        single = self._iterates_in_float32 and self.condition_bound < _LOW_RANK_CONDITION
        return FLOAT32 if single and self.kernel._trusted else FLOAT64

    @property
    def product_cost(self) -> float:
        entry = _COMPUTED * self.columns.cost if self._kept is None else _FETCHED
        return self.m**2 * (entry + _PER_OUTPUT * self.k)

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

        height = ALIGN if self.columns.parallel else self.m
        tasks = [
            (band, slice(start, min(start + height, span.stop)))
            for band, span in enumerate(triangle.spans)
            for start in range(span.start, span.stop, height)
        ]
        threads.run(fill, tasks[::-1], parallel=self.columns.parallel and self.m > _SERIAL_ROWS)
        return triangle if triangle.factor() else None

    @property
    def _vector_bytes(self) -> float:
        return 8 * self.m * (12 * self.k + 8)

    def low_rank_bytes(self, rank: int) -> float:
        columns = self._factor_type.itemsize * (self.m + min(self.m, 2048))
        return float(rank * (columns + 16 * rank) + self._vector_bytes)

    @property
    def useful_rank(self) -> int:
        """The rank at which building the factor costs about what it saves."""
        return min(self.m, int(_RANK_PER_ROOT * math.sqrt(self.m * (self.columns.cost + self.k))))

    def affordable_rank(self, share: float = 1.0) -> int:
        """The useful rank, or what fits in this share of the memory."""
        rank, cap = self.useful_rank, memory.optional()
        if (wanted := self.low_rank_bytes(rank) / share) <= cap and memory.fits(
            wanted / _MEMORY_SHARE
        ):
            return rank
        budget = share * min(_MEMORY_SHARE * memory.available(), cap)
        while rank > 1 and self.low_rank_bytes(rank) > budget:
            rank = int(_SHRINK * rank)
        return rank

    def low_rank_cost(self, rank: int, steps: int = USUAL_STEPS) -> float:
        """Of building the factor, and then taking steps of conjugate gradients."""
        step = self.product_cost + _APPLYING * self.m * rank
        share = _ROUGH_TIME if self._factor_type == FLOAT32 else 1
        return share * (_BUILDING * self.m * rank**2 + steps * step)

    def low_rank_inverse(self, rank: int, rng: np.random.Generator) -> Operator:
        noise = np.maximum(self.noise, _LEAST_NOISE * (self.diagonal.sum() or 1))
        factor = PivotedCholesky(self.kernel, self.X, rank, 1 / noise, self._factor_type)
        if self._factor_type == FLOAT32:
            early, late = (factor.grow(rng, rank=rank // part).trace for part in (8, 4))
            if late**3 <= _ROUNDED_TRACE * early**2:  # if each doubling gains as the last did
                del factor
                rank = rank if memory.spare(2 * self.low_rank_bytes(rank)) else max(rank // 2, 1)
                factor = PivotedCholesky(self.kernel, self.X, rank, 1 / noise)
        return woodbury(factor.grow(rng, trace=_TRACE).F, noise)


def counted_rows(problem: Problem) -> tuple[Rows, Array]:
    """The rows of positive weight, with y less `problem.offset`, and their indices."""
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    return Rows(rows.X, rows.y - problem.offset, np.maximum(rows.p, _LEAST_P), 1.0), indices


def on_all_rows(problem: Problem, indices: Array, alpha: Array) -> Array:
    """The multipliers of the counted rows, among zeros for the others."""
    multipliers = np.zeros((problem.rows.shape[0], problem.k))
    multipliers[indices] = alpha
    return multipliers


def require_room(size: float, method: str, m: int) -> None:
    alternative = "Use fit_units, whose memory does not grow with the rows."
    memory.require(size, f"{method} on {m} rows", alternative)


def balanced_weights(problem: Problem, rows: Rows, start: Solution | None) -> Array | None:
    """`weights_on` these rows, shifted to sum to zero if there is an intercept."""
    c = weights_on(rows.X, start, problem.k)
    return None if c is None else problem.trend.on(rows.X, rows.p).orthogonal(c)


def weights_on(X: Points, start: Solution | None, k: int) -> Array | None:
    """The weights of those of the start's centres that are rows of X; None if none is."""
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
