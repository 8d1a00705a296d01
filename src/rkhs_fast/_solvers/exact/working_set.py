"""Rows of K for the dual solver: computed as they are needed, or kept if they are dear.

The dual of a loss with kinks, restricted to some rows, and two ways to solve it.

The primal-dual active-set method, which finishes the dual once few weights change status.
"""

import itertools
import math
from typing import NamedTuple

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
from ...kernels._columns import WORTH_KEEPING
from .system import KernelSystem

#: Unless `max_memory` offers more, the cache takes at most this many bytes.
_CACHE_BYTES = 2e9
#: Rows fetched at a time. A cache that holds fewer batches than the second number is not made.
_BATCH, _FEWEST_BATCHES = 256, 4
#: With fewer rows, products are too small a part of the work for float32 to pay.
_ROUGH_ROWS = 3000

#: The interior-point method ends after this many steps, or at this relative gap.
_INTERIOR_STEPS, _INTERIOR_GAP = 60, 1e-13
#: Its steps go this share of the way to the boundary, so as to stay inside.
_REACH = 0.99
#: K's diagonal is raised by this share, so that rounding leaves it definite.
_JITTER = 1e-13
#: A sum of weights that misses by this share of their sizes misses only by rounding.
_SUM_ROUNDING = 1e-14

#: The method tends to cycle if more weights than this share of the free ones want to join them.
READY = 0.15
#: Relative to K's diagonal: enough to factor it when free rows repeat.
_RIDGE = 1e-11
#: The relative residual to which a float32 solve is refined, and the most steps that may take.
_RESIDUAL, _REFINEMENTS = 1e-7, 6
#: A factor is amended, not made again, while at most this share of its rows differ.
_AMENDED = 0.15
#: It gives up after two steps that bring no fewer changes, or one that brings this many times more.
_SURGE = 4


class KernelRows:
    def __init__(self, kernel: Kernel, X: Points) -> None:
        self.kernel, self.X = kernel, X
        self.cost = kernel._columns(X[:1]).cost
        self._cache: _Cache | None = None
        if self.cost > WORTH_KEEPING:
            budget = min(memory.available() / 2, config.max_memory() or _CACHE_BYTES)
            slots = int(min(budget / (8 * X.shape[0]) - _BATCH, X.shape[0]))
            if slots >= min(_FEWEST_BATCHES * _BATCH, X.shape[0]):
                self._cache = _Cache(kernel, X, slots)

    @property
    def cached(self) -> bool:
        """If so, a product costs no less for fewer rows."""
        return self._cache is not None

    def block(self, units: Array, out: Array) -> None:
        """out = K[units, units]"""
        if self._cache is not None and (slots := self._cache.slot[units]).min() >= 0:
            out[:] = self._cache.store[np.ix_(slots, units)]
        else:
            Z = self.X[units]
            self.kernel._columns(Z).gram(Z, out)

    @cached_property
    def rough_error(self) -> float:
        """That of an entry in a `rough` product; infinite if there is no use in those."""
        slow = self.cached or self.X.shape[0] < _ROUGH_ROWS
        return math.inf if slow else self.kernel._float32_error(self.X)

    def product(self, rows: Array, units: Array, weights: Array, rough: bool = False) -> Array:
        """K[rows, units] weights, in float32 if `rough`."""
        units, weights = units[weights != 0], weights[weights != 0]
        if not (len(units) and len(rows)):
            return np.zeros(len(rows))
        if self._cache is not None:
            return np.asarray(self._cache.product(units, weights)[rows])
        X = self.X if len(rows) == self.X.shape[0] else self.X[rows]
        if rough:
            W, columns = weights[:, None], self.kernel._columns(self.X[units], FLOAT32)
            unit = magnitudes(W)
            return np.asarray(unit * columns.product(X, (W / unit).astype(FLOAT32))[:, 0])
        return self.kernel._columns(self.X[units]).product(X, weights[:, None])[:, 0]


class _Cache:
    """Whole rows of K. The least recently used makes way."""

    def __init__(self, kernel: Kernel, X: Points, slots: int) -> None:
        self._X, self._columns = X, kernel._columns(X)
        self.store = np.empty((slots, X.shape[0]))
        self.slot = np.full(X.shape[0], -1)
        self._used, self._clock = np.zeros(slots, np.int64), 0

    def product(self, units: Array, weights: Array) -> Array:
        total = np.zeros(self.store.shape[1])
        order = np.argsort(self.slot[units] < 0, kind="stable")  # those held, before they can go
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


class Dual(NamedTuple):
    """Minimise c'K c / 2 - y'c + epsilon |c|_1 within [low, high], with sum(c) = 0 if `balanced`.

    It is held at the weights c, with `residuals` y - K c.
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
        least = -np.inf if self.balanced else 0.0
        return float(up.max(initial=least) + down.max(initial=least))

    def is_free(self) -> Array:
        c = self.weights
        return np.asarray((self.low < c) & (c < self.high) & ((c != 0) | (self.epsilon == 0)))

    def moved(self, K: Array, weights: Array) -> "Dual":
        change = matmul(K[: len(weights), : len(weights)], (weights - self.weights)[:, None])
        return self._replace(weights=weights, residuals=self.residuals - change[:, 0])

    def gain(self, other: "Dual") -> float:
        """How much lower the other's objective is."""
        smooth = dot(other.weights - self.weights, self.residuals + other.residuals) / 2
        return smooth - self.epsilon * float((abs(other.weights) - abs(self.weights)).sum())


def padded(size: int) -> Array:
    """Room for the K of a working set, with at least one more row and column, of zeros."""
    K = np.empty((size + 8 - size % 8,) * 2)
    K[size:], K[:, size:] = 0, 0
    return K


def by_pairs(K: Array, dual: Dual, tolerance: float, most: int) -> tuple[Array, int]:
    """Better weights, and the steps taken. K is `padded`."""
    size, state = len(dual.weights), np.zeros((5, len(K)))
    state[:4, :size], state[4, :size] = dual[:4], dual.epsilon
    if not dual.balanced:  # an unbounded weight with no unit takes up the sum
        state[2:4, size] = -np.inf, np.inf
    steps = tiles.pair_steps(K, state, tolerance, most)
    return state[0, :size], steps


def by_interior_point(K: Array, dual: Dual) -> Dual:
    """Mehrotra's method, whose steps do not multiply as K's condition worsens. K is `padded`.

    Each weight is the sum of a positive and a negative part, or is one part if epsilon is 0.
    """
    low, high, linear = dual.low[None], dual.high[None], np.zeros((1, 1))
    if dual.epsilon:
        low, high = np.vstack([low, 0 * low]), np.vstack([0 * high, high])
        linear = np.array([[-dual.epsilon], [dual.epsilon]])
    room = np.array([(high - low) / 2] * 2)  # of each part, to its lower and its upper bound
    sign, total = np.array([1.0, -1.0])[:, None, None], dual.weights.sum()
    at, b = dual.moved(K, (low + room[0]).sum(axis=0)), 0.0
    force = np.full_like(room, abs(at.residuals).max() + dual.epsilon or 1.0)
    scale = abs(dual.residuals).max() + dual.epsilon
    for _ in range(_INTERIOR_STEPS):
        stiffness = (force / room).sum(axis=0)
        noise = 1 / (1 / stiffness).sum(axis=0)
        M = K[: len(noise), : len(noise)].copy()
        M.flat[:: len(M) + 1] = M.diagonal() * (1 + _JITTER) + noise
        L, size = Triangle.of(M), dot(abs(at.weights), abs(at.residuals - b) + scale)
        if dot(room, force) <= _INTERIOR_GAP * size or not L.factor():
            break
        ones, target = L.solve(np.ones((len(M), 1)))[:, 0], np.zeros_like(room)
        for predicting in (True, False):
            pull = at.residuals - b - linear + (sign * target / room).sum(axis=0)
            share = noise / stiffness
            mean = (share * pull).sum(axis=0)
            step = L.solve(mean[:, None])[:, 0]
            shift = dual.balanced * (step.sum() + at.weights.sum() - total) / ones.sum()
            d_room = sign * (share * (step - shift * ones + (pull - pull[::-1]) / stiffness[::-1]))
            d_force = (target - force * d_room) / room - force
            length = 1 / max(1.0, max((-d_room / room).max(), (-d_force / force).max()) / _REACH)
            if predicting:
                left = dot(room + length * d_room, force + length * d_force) / dot(room, force)
                target = left**3 * (room * force).mean() - d_room * d_force
        room, force, b = room + length * d_room, force + length * d_force, b + length * shift
        at = dual.moved(K, np.where(room[0] < room[1], low + room[0], high - room[1]).sum(axis=0))
    # A part rests on a bound if moving it there changes the residuals by less than its force.
    rests = room * np.maximum(K.diagonal()[: room.shape[2]], 1e-300) < force
    inside = np.where(room[0] < room[1], low + room[0], high - room[1])
    nearer = np.where(room[0] < room[1], low, high)
    weights = np.where(np.where(room[0] < room[1], *rests), nearer, inside).sum(axis=0)
    return dual.moved(K, with_sum(dual._replace(weights=weights), total))


def with_sum(dual: Dual, total: float) -> Array:
    """Weights in the box, with this sum if they are balanced. Free ones move, if they suffice."""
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


def by_active_set(K: KernelRows, dual: Dual, b: float, floor: float) -> Dual:
    """Feasible weights, which are optimal unless the method gave up.

    Each step solves for the free weights exactly. It then fixes those that passed a bound or the
    kink at zero, and frees those whose slope, at the intercept b, exceeds `floor`.
    """
    at, free, side = dual, dual.is_free(), np.sign(dual.weights)
    every, solve, fewest, strikes = np.arange(len(free)), _FreeSetSolver(K), math.inf, 0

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
        strikes += 0 if changes < fewest else 1 if changes < _SURGE * fewest else 2
        fewest = fewest if at is dual else min(changes, fewest)
        free = (free & ~leaving) | rising | falling
        if (changes == 0 and at is not dual) or strikes >= 2:
            break
        rows = np.flatnonzero(free)
        pull = at.residuals[rows] - K.product(rows, every, clipped - at.weights)
        if (solved := solve(rows, pull - b - dual.epsilon * side[rows])) is None:
            break
        step, ones = solved.T
        shift = dual.balanced * (step.sum() + clipped.sum()) / ones.sum()
        clipped[rows] += step - shift * ones
        at, b = moved(clipped), b + shift
    at = dual  # from which rounding is least, if the steps flew far
    return moved(with_sum(dual._replace(weights=clipped), 0.0))


class _FreeSetSolver:
    """Factors in float32 and refines, until that fails once."""

    def __init__(self, K: KernelRows) -> None:
        self._K, self._single = K, True
        self._last: tuple[Array, Triangle] | None = None  # the rows last factored, and their factor

    def __call__(self, rows: Array, pull: Array) -> Array | None:
        """K[rows, rows]^-1 [pull, 1], if that can be had."""
        kernel, Z = self._K.kernel, self._K.X[rows]
        system = KernelSystem(kernel, Z, _RIDGE * kernel._diagonal(Z), k=2)
        if not len(rows) or not memory.fits(system.cholesky_bytes(FLOAT64)):
            return None
        B = np.column_stack([pull, np.ones(len(rows))])
        if self._single and system.float32_saves(_REFINEMENTS):
            if (x := _refined(system, self._amended(rows), B)) is not None:
                return x
            self._last = None
            if (factor := system.cholesky(FLOAT32)) is not None:
                self._last = rows, factor
                if (x := _refined(system, factor.solve, B)) is not None:
                    return x
            self._single, self._last = False, None
        factor = system.cholesky()
        return None if factor is None else factor.solve(B)

    def _amended(self, rows: Array) -> Operator | None:
        """The inverse for these rows from the last factor, if few have come or gone."""
        if self._last is None:
            return None
        (old, L), X, kernel = self._last, self._K.X, self._K.kernel
        come, gone = np.setdiff1d(rows, old), np.flatnonzero(~np.isin(old, rows))
        if len(come) + len(gone) > _AMENDED * len(old):
            return None
        if len(come):
            below = L.solve_rows(kernel._columns(X[old]).gram(X[come]).astype(FLOAT32))
            corner = kernel._columns(X[come]).symmetric_gram().astype(FLOAT32)
            dense.add_squares(below.T, corner, -1.0)
            if not (last := Triangle.of(corner)).factor():
                return None
            L = L.extended(below, last)
        # Multipliers hold the weights that have gone at zero, which is a projection after L^-1.
        V = np.zeros((len(gone), L.n), FLOAT32)
        V[np.arange(len(gone)), gone] = 1
        held = np.zeros((len(gone), len(gone)), FLOAT32)
        dense.add_squares(L.solve_rows(V).T, held)
        if len(gone) and not Triangle.of(held).factor():
            return None
        V = Triangle.of(held).solve_rows(np.ascontiguousarray(V.T))
        order = np.argsort(every := np.concatenate([old, come]))
        places = order[np.searchsorted(every, rows, sorter=order)]

        def solve(B: Array) -> Array:
            unit, z = dense.magnitudes(B), np.zeros((B.shape[1], L.n), FLOAT32)
            z[:, places] = (B / unit).T
            dense.matmul(dense.matmul(L.solve_rows(z), V), V.T, add_to=z, factor=-1.0)
            return np.asarray(L.solve_rows(z, transposed=True).T[places] * unit)

        return solve


def _refined(system: KernelSystem, inverse: Operator | None, B: Array) -> Array | None:
    if inverse is None:
        return None
    iterates = conjugate_gradients(system.apply, inverse, np.zeros_like(B), B)
    goal = _RESIDUAL * abs(B).max(axis=0)
    for x, residual, *_ in itertools.islice(iterates, 1 + _REFINEMENTS):
        if (abs(residual) <= goal).all():
            return x
    return None
