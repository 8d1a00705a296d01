"""The dual of a loss with kinks on a working set of rows, and three methods that solve it.

- `by_pairs` is sequential minimal optimisation (SMO; Platt, 1998), with the second-order choice of
  each pair (Fan, Chen and Lin, 2005). The native core takes its steps.
- `by_interior_point` is the predictor-corrector method of Mehrotra (1992).
- `by_active_set` is the primal-dual active-set method (Hintermueller, Ito and Kunisch, 2002). It
  finishes the whole dual once few weights change status.

`KernelRows` supplies the entries of K, and the module `dual` decides which method to run when.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._linalg import dense
from ..._linalg.cg import Operator, conjugate_gradients
from ..._linalg.cholesky import Triangle
from ..._linalg.dense import dot, magnitudes, matmul
from ..._native import tiles
from ..._native.types import Array, Points
from ..._runtime import config, memory
from ..._runtime.arrays import FLOAT32, FLOAT64
from ..._runtime.deferred import cached_property
from ...kernels import Kernel
from ...kernels._columns import MIN_COST_TO_STORE
from .system import KernelSystem

#: In float32, a residual counts as at most this many times the tolerance.
_MAX_FLOAT32_RESIDUAL = 1e20
_MAX_INTERIOR_STEPS = 60
#: The interior-point method ends at this relative gap.
_INTERIOR_GAP = 1e-13
#: Its steps go this share of the way to the boundary, so as to stay inside.
_FRACTION_TO_BOUNDARY = 0.99
#: It raises K's diagonal by this share, so that rounding leaves K definite.
_INTERIOR_JITTER = 1e-13
#: If the weights miss their sum by this share of their sizes, that is only rounding.
_SUM_ROUNDING = 1e-14

#: Unless `max_memory` offers more, the cache of K's rows takes at most this many bytes.
_CACHE_BYTES = 2e9
#: The cache fetches this many rows at a time.
_BATCH = 256
#: A cache that would hold fewer batches than this is not made.
_MIN_CACHED_BATCHES = 4
#: With fewer rows, products are too small a part of the work for float32 to pay.
_MIN_FLOAT32_ROWS = 3000
#: A block in float32 serves again if at least this share of its rows are wanted.
_MIN_REUSED_SHARE = 0.6

#: The active-set method tends to cycle if the weights that would become free number more than this
#: share of those that are free.
MAX_ENTERING_SHARE = 0.15
#: It gives up after two steps that do not reduce the number of weights changing status, or after
#: one step that multiplies that number by this.
_SURGE = 4
#: It raises K's diagonal by this share, which is enough to factor K when free rows repeat.
_ACTIVE_SET_JITTER = 1e-11
#: A solve with a float32 factor is refined to this relative residual.
_REFINED_RESIDUAL = 1e-7
_MAX_REFINEMENTS = 6
#: A factor is amended, rather than made again, while at most this share of its rows differ.
_MAX_AMENDED_SHARE = 0.15


class Dual(NamedTuple):
    """Minimise c'K c / 2 - y'c + epsilon |c|_1 within [low, high], with sum(c) = 0 if `balanced`.

    An instance also holds the current point: the `weights` c and their `residuals` y - K c.
    """

    weights: Array
    residuals: Array
    low: Array
    high: Array
    epsilon: float
    balanced: bool

    def take(self, rows: Array) -> "Dual":
        weights, residuals, low, high = (a[rows] for a in self[:4])
        return Dual(weights, residuals, low, high, self.epsilon, self.balanced)

    def slopes(self) -> tuple[Array, Array]:
        """The gain per unit of raising each weight, and of lowering it; -inf at a bound."""
        c, r, epsilon = self.weights, self.residuals, self.epsilon
        up, down = r, -r
        if epsilon:
            up, down = up - np.copysign(epsilon, c + 0.0), down - np.copysign(epsilon, 0.0 - c)
        return np.where(c < self.high, up, -np.inf), np.where(c > self.low, down, -np.inf)

    def violation(self, up: Array, down: Array) -> float:
        """The steepest gain of a feasible move, which is not positive at the optimum."""
        initial = -np.inf if self.balanced else 0.0
        return float(up.max(initial=initial) + down.max(initial=initial))

    def is_free(self) -> Array:
        """Which weights are neither on a bound nor on the kink at zero."""
        c = self.weights
        return np.asarray((self.low < c) & (c < self.high) & ((c != 0) | (self.epsilon == 0)))

    def moved(self, K: Array, weights: Array) -> "Dual":
        change = matmul(K[: len(weights), : len(weights)], (weights - self.weights)[:, None])
        return self._replace(weights=weights, residuals=self.residuals - change[:, 0])

    def gain(self, other: "Dual") -> float:
        """How much lower the other's objective is."""
        smooth = dot(other.weights - self.weights, self.residuals + other.residuals) / 2
        return smooth - self.epsilon * float((abs(other.weights) - abs(self.weights)).sum())


def padded(size: int, fill: Callable[[Array], object], dtype: np.dtype[Any] = FLOAT64) -> Array:
    """The K of a working set, as `fill` writes it, with the zeros around it that SMO needs.

    Its order is a multiple of 16, and at least one more than `size`.
    """
    K = np.empty((size + 16 - size % 16,) * 2, dtype)
    fill(K[:size, :size])  # first, so that its threads share the first touch of the memory
    K[size:], K[:, size:] = 0, 0
    return K


def by_pairs(K: Array, dual: Dual, tolerance: float, max_steps: int) -> tuple[Array, int]:
    """Better weights by SMO, and the number of steps taken. K must be `padded`.

    If K is in float32, so are the residuals that choose the steps.
    """
    size, state = len(dual.weights), np.zeros((5, len(K)))
    state[:4, :size], state[4, :size] = dual[:4], dual.epsilon
    if not dual.balanced:
        # SMO keeps the sum of the weights, so an extra weight with no bounds and no unit absorbs
        # it.
        state[2:4, size] = -np.inf, np.inf
    unit = 1.0
    if K.dtype == FLOAT32:
        state /= (unit := math.ldexp(1, math.frexp(tolerance)[1]))
        state[1].clip(-_MAX_FLOAT32_RESIDUAL, _MAX_FLOAT32_RESIDUAL, out=state[1])
    steps = tiles.pair_steps(K, state, tolerance / unit, max_steps)
    return state[0, :size] * unit, steps


def by_interior_point(K: Array, dual: Dual) -> Dual:
    """The solved dual, in a number of steps that hardly depends on K's condition.

    K must be `padded`. Each weight is the sum of a positive and a negative part, or is one part if
    epsilon is 0.
    """
    low, high, linear = dual.low[None], dual.high[None], np.zeros((1, 1))
    if dual.epsilon:
        low, high = np.vstack([low, 0 * low]), np.vstack([0 * high, high])
        linear = np.array([[-dual.epsilon], [dual.epsilon]])
    # Each bound of each part has a slack, which is the part's distance from it, and a multiplier.
    slack = np.array([(high - low) / 2] * 2)
    sign = np.array([1.0, -1.0])[:, None, None]
    total = dual.weights.sum()
    at, b = dual.moved(K, (low + slack[0]).sum(axis=0)), 0.0
    multiplier = np.full_like(slack, abs(at.residuals).max() + dual.epsilon or 1.0)
    scale = abs(dual.residuals).max() + dual.epsilon
    for _ in range(_MAX_INTERIOR_STEPS):
        curvature = (multiplier / slack).sum(axis=0)
        noise = 1 / (1 / curvature).sum(axis=0)
        M = K[: len(noise), : len(noise)].copy()
        M.flat[:: len(M) + 1] = M.diagonal() * (1 + _INTERIOR_JITTER) + noise
        L = Triangle.of(M)
        size = dot(abs(at.weights), abs(at.residuals - b) + scale)
        if dot(slack, multiplier) <= _INTERIOR_GAP * size or not L.factor():
            break
        ones = L.solve(np.ones((len(M), 1)))[:, 0]
        target = np.zeros_like(slack)  # for each product of a slack and its multiplier
        for predicting in (True, False):
            rhs = at.residuals - b - linear + (sign * target / slack).sum(axis=0)
            share = noise / curvature
            mean = (share * rhs).sum(axis=0)
            step = L.solve(mean[:, None])[:, 0]
            shift = dual.balanced * (step.sum() + at.weights.sum() - total) / ones.sum()
            d_slack = sign * (share * (step - shift * ones + (rhs - rhs[::-1]) / curvature[::-1]))
            d_multiplier = (target - multiplier * d_slack) / slack - multiplier
            length = 1 / max(
                1.0,
                max((-d_slack / slack).max(), (-d_multiplier / multiplier).max())
                / _FRACTION_TO_BOUNDARY,
            )
            if predicting:
                gap_share = dot(slack + length * d_slack, multiplier + length * d_multiplier) / dot(
                    slack, multiplier
                )
                target = gap_share**3 * (slack * multiplier).mean() - d_slack * d_multiplier
        slack, multiplier, b = (
            slack + length * d_slack,
            multiplier + length * d_multiplier,
            b + length * shift,
        )
        at = dual.moved(
            K, np.where(slack[0] < slack[1], low + slack[0], high - slack[1]).sum(axis=0)
        )
    # A part rests on a bound if moving it there changes the residuals by less than the multiplier
    # of that bound.
    rests = slack * np.maximum(K.diagonal()[: slack.shape[2]], 1e-300) < multiplier
    inside = np.where(slack[0] < slack[1], low + slack[0], high - slack[1])
    nearer = np.where(slack[0] < slack[1], low, high)
    weights = np.where(np.where(slack[0] < slack[1], *rests), nearer, inside).sum(axis=0)
    return dual.moved(K, with_sum(dual._replace(weights=weights), total))


def with_sum(dual: Dual, total: float) -> Array:
    """The weights, moved within their box to sum to `total` if the dual is `balanced`.

    Only the free weights move, if they have enough room.
    """
    c = dual.weights
    missing = total - c.sum()
    if not (dual.balanced and missing):
        return c
    room = (dual.high if missing > 0 else dual.low) - c
    for share in (np.copysign(np.minimum(abs(room), abs(c)), missing) * dual.is_free(), room):
        if abs(share.sum()) >= abs(missing):
            return np.asarray(np.clip(c + share * (missing / share.sum()), dual.low, dual.high))
        if abs(missing) <= _SUM_ROUNDING * abs(c).sum():
            break
    return c


class KernelRows:
    """Blocks of K and products with K. Rows are computed as needed, or cached if costly."""

    def __init__(self, kernel: Kernel, X: Points) -> None:
        self.kernel, self.X = kernel, X
        self.cost = kernel._columns(X[:1]).cost
        self._cache: _Cache | None = None
        self._single: tuple[Array, Array] | None = None
        if self.cost > MIN_COST_TO_STORE:
            budget = min(memory.available() / 2, config.max_memory() or _CACHE_BYTES)
            slots = int(min(budget / (8 * X.shape[0]) - _BATCH, X.shape[0]))
            if slots >= min(_MIN_CACHED_BATCHES * _BATCH, X.shape[0]):
                self._cache = _Cache(kernel, X, slots)

    @property
    def cached(self) -> bool:
        """Whether whole rows of K are cached. If so, a product costs no less for fewer rows."""
        return self._cache is not None

    def block(self, units: Array, out: Array) -> None:
        """Write K[units, units] into `out`."""
        if self._cache is not None and (slots := self._cache.slot[units]).min() >= 0:
            out[:] = self._cache.store[np.ix_(slots, units)]
        else:
            Z = self.X[units]
            self.kernel._columns(Z).gram(Z, out)

    def float32_block(self, units: Array) -> tuple[Array, Array]:
        """Some rows that include `units`, and their `padded` block of K in float32."""
        if self._single is not None:
            rows = self._single[0]
            if len(units) > _MIN_REUSED_SHARE * len(rows) and np.isin(units, rows).all():
                return self._single
        self._single, Z = None, self.X[units]
        fill = partial(self.kernel._columns(Z, FLOAT32).gram, Z)
        self._single = units, padded(len(units), fill, FLOAT32)
        return self._single

    @cached_property
    def float32_error(self) -> float:
        """The error of an entry in float32, or infinity if that is unsafe."""
        return self.kernel._float32_error(self.X)

    @property
    def multiplies_in_float32(self) -> bool:
        is_worthwhile = not self.cached and self.X.shape[0] >= _MIN_FLOAT32_ROWS
        return is_worthwhile and self.float32_error < math.inf

    def product(self, rows: Array, units: Array, weights: Array, in_float32: bool = False) -> Array:
        """K[rows, units] times the weights."""
        units, weights = units[weights != 0], weights[weights != 0]
        if not (len(units) and len(rows)):
            return np.zeros(len(rows))
        if self._cache is not None:
            return np.asarray(self._cache.product(units, weights)[rows])
        X = self.X if len(rows) == self.X.shape[0] else self.X[rows]
        if in_float32:
            W, columns = weights[:, None], self.kernel._columns(self.X[units], FLOAT32)
            unit = magnitudes(W)
            return np.asarray(unit * columns.product(X, (W / unit).astype(FLOAT32))[:, 0])
        return self.kernel._columns(self.X[units]).product(X, weights[:, None])[:, 0]


class _Cache:
    """A cache of whole rows of K, which evicts the least recently used."""

    def __init__(self, kernel: Kernel, X: Points, slots: int) -> None:
        self._X, self._columns = X, kernel._columns(X)
        self.store = np.empty((slots, X.shape[0]))
        self.slot = np.full(X.shape[0], -1)
        self._used, self._clock = np.zeros(slots, np.int64), 0

    def product(self, units: Array, weights: Array) -> Array:
        total = np.zeros(self.store.shape[1])
        # Use the cached rows first, before new rows can evict them.
        order = np.argsort(self.slot[units] < 0, kind="stable")
        for batch in np.split(order, range(_BATCH, len(order), _BATCH)):
            slots = self._fetch(units[batch])
            picker = sparse.csr_array(
                (weights[batch], slots, [0, len(slots)]), (1, len(self.store))
            )
            total += (picker @ self.store)[0]
        return total

    def _fetch(self, units: Array) -> Array:
        self._clock += 1
        held = self.slot[units] >= 0
        self._used[self.slot[units[held]]] = self._clock
        if len(new := units[~held]):
            freed = np.argsort(self._used, kind="stable")[: len(new)]
            self.slot[np.isin(self.slot, freed)] = -1
            self.store[freed] = self._columns.gram(self._X[new])
            self.slot[new], self._used[freed] = freed, self._clock
        return np.asarray(self.slot[units])


def by_active_set(K: KernelRows, dual: Dual, b: float, floor: float) -> Dual:
    """The dual at feasible weights, which are optimal unless the method gave up.

    Each step solves for the free weights exactly. It then fixes those that passed a bound or the
    kink at zero, and frees those whose slope, at the intercept b, exceeds `floor`.
    """
    at, free, side = dual, dual.is_free(), np.sign(dual.weights)
    every = np.arange(len(free))
    solve = _FreeSetSolver(K)
    min_changes, strikes = math.inf, 0

    def moved(weights: Array) -> Dual:
        change = K.product(every, every, weights - at.weights)
        return at._replace(weights=weights, residuals=at.residuals - change)

    while True:
        up, down = at.slopes()
        rising, falling = ~free & (up - b > floor), ~free & (down + b > floor)
        side = np.where(~free & (at.weights == 0), 1.0 * rising - falling, side)
        clipped = at.weights.clip(dual.low, dual.high)
        if dual.epsilon:
            clipped[clipped * side < 0] = 0
        leaving = clipped != at.weights
        changes = int((leaving | rising | falling).sum())
        strikes += 0 if changes < min_changes else 1 if changes < _SURGE * min_changes else 2
        min_changes = min_changes if at is dual else min(changes, min_changes)
        free = (free & ~leaving) | rising | falling
        if (changes == 0 and at is not dual) or strikes >= 2:
            break
        rows = np.flatnonzero(free)
        rhs = at.residuals[rows] - K.product(rows, every, clipped - at.weights)
        if (solved := solve(rows, rhs - b - dual.epsilon * side[rows])) is None:
            break
        step, ones = solved.T
        shift = dual.balanced * (step.sum() + clipped.sum()) / ones.sum()
        clipped[rows] += step - shift * ones
        at, b = moved(clipped), b + shift
    # Move from the initial dual, which gives the least rounding if the steps went far astray.
    at = dual
    return moved(with_sum(dual._replace(weights=clipped), 0.0))


class _FreeSetSolver:
    """Solves with the free rows' block of K.

    It factors in float32 and refines the result. Once that has failed, it factors in float64.
    """

    def __init__(self, K: KernelRows) -> None:
        self._K, self._try_float32 = K, True
        self._last: tuple[Array, Triangle] | None = None  # the rows last factored, and their factor

    def __call__(self, rows: Array, rhs: Array) -> Array | None:
        """K[rows, rows]^-1 [rhs, 1], or None if the block is empty, too large or indefinite."""
        kernel, Z = self._K.kernel, self._K.X[rows]
        system = KernelSystem(kernel, Z, _ACTIVE_SET_JITTER * kernel._diagonal(Z), k=2)
        if not len(rows) or not memory.fits(system.cholesky_bytes(FLOAT64)):
            return None
        B = np.column_stack([rhs, np.ones(len(rows))])
        if self._try_float32 and system.float32_saves(_MAX_REFINEMENTS):
            if (x := _refined(system, self._amended(rows), B)) is not None:
                return x
            self._last = None
            if (factor := system.cholesky(FLOAT32)) is not None:
                self._last = rows, factor
                if (x := _refined(system, factor.solve, B)) is not None:
                    return x
            self._try_float32, self._last = False, None
        factor = system.cholesky()
        return None if factor is None else factor.solve(B)

    def _amended(self, rows: Array) -> Operator | None:
        """The inverse for these rows from the last factor, if few rows were added or removed."""
        if self._last is None:
            return None
        (old, L), X, kernel = self._last, self._K.X, self._K.kernel
        added, removed = np.setdiff1d(rows, old), np.flatnonzero(~np.isin(old, rows))
        if len(added) + len(removed) > _MAX_AMENDED_SHARE * len(old):
            return None
        if len(added):
            below = L.solve_rows(kernel._columns(X[old]).gram(X[added]).astype(FLOAT32))
            corner = kernel._columns(X[added]).symmetric_gram().astype(FLOAT32)
            dense.add_squares(below.T, corner, -1.0)
            if not (last := Triangle.of(corner)).factor():
                return None
            L = L.extended(below, last)
        # Lagrange multipliers hold the removed weights at zero. That amounts to a projection after
        # L^-1.
        V = np.zeros((len(removed), L.n), FLOAT32)
        V[np.arange(len(removed)), removed] = 1
        held = np.zeros((len(removed), len(removed)), FLOAT32)
        dense.add_squares(L.solve_rows(V).T, held)
        if len(removed) and not Triangle.of(held).factor():
            return None
        V = Triangle.of(held).solve_rows(np.ascontiguousarray(V.T))
        order = np.argsort(every := np.concatenate([old, added]))
        places = order[np.searchsorted(every, rows, sorter=order)]

        def solve(B: Array) -> Array:
            unit, z = dense.magnitudes(B), np.zeros((B.shape[1], L.n), FLOAT32)
            z[:, places] = (B / unit).T
            dense.matmul(dense.matmul(L.solve_rows(z), V), V.T, add_to=z, factor=-1.0)
            return np.asarray(L.solve_rows(z, transposed=True).T[places] * unit)

        return solve


def _refined(system: KernelSystem, inverse: Operator | None, B: Array) -> Array | None:
    """Solve by a few steps preconditioned with `inverse`. None means that they were not enough."""
    if inverse is None:
        return None
    iterates = conjugate_gradients(system.apply, inverse, np.zeros_like(B), B)
    goal = _REFINED_RESIDUAL * abs(B).max(axis=0)
    for x, residual, *_ in itertools.islice(iterates, 1 + _MAX_REFINEMENTS):
        if (abs(residual) <= goal).all():
            return x
    return None
