"""The primal-dual active-set method, which finishes the dual once few weights change status."""

import itertools
import math

import numpy as np

from .._linalg import dense
from .._linalg.cg import Operator, conjugate_gradients
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._runtime import memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .kernel_rows import KernelRows
from .system import KernelSystem
from .working_set import Dual, with_sum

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
