"""The dual of a loss with kinks, restricted to some rows, and two ways to solve it."""

from typing import NamedTuple

import numpy as np

from .._linalg.cholesky import Triangle
from .._linalg.dense import dot, matmul
from .._native import tiles
from .._native.types import Array

#: The interior-point method ends after this many steps, or at this relative gap.
_INTERIOR_STEPS, _INTERIOR_GAP = 60, 1e-13
#: Its steps go this share of the way to the boundary, so as to stay inside.
_REACH = 0.99
#: K's diagonal is raised by this share, so that rounding leaves it definite.
_JITTER = 1e-13
#: A sum of weights that misses by this share of their sizes misses only by rounding.
_SUM_ROUNDING = 1e-14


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
