"""Levenberg and Marquardt's steps of the centres and the kernel's parameters.

The matrix J'J of Gauss and Newton comes from a sample of the rows, in float32. It only shapes a
step: the gradient is exact, and the weights are solved again at every point. Once factored, it also
preconditions some steps of L-BFGS, which supply the curvature that it lacks.

Gauss and Newton's matrix for the units of a radial kernel: J'J, a block of rows at a time.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows, Settings, Solution
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native import jacobian
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array, Profile
from .._runtime import memory, threads
from .._runtime.arrays import clean
from .coordinates import Coordinates
from .descent import ReducedObjective

#: J has this many rows for each unknown. Fewer leave directions unseen, and more gain little.
_ROWS_PER_UNKNOWN = 3
#: They are drawn afresh each time from this many times as many, which are read once.
_POOL = 8
#: Damping is a multiple of J'J's diagonal. The weights get this share of it, since they are solved
#: again anyway; and a light unit is held by the second share of the median centre's entry.
_WEIGHTS, _LIGHT = 0.01, 0.15
#: Its first value, low since a bad step costs less than a timid matrix; and its range, from
#: float32's rounding to where steps are mere gradients.
_FIRST, _LEAST, _MOST = 3e-3, 1e-5, 1e4
#: The factors by which it falls after a good step and rises after a bad one.
_EASED, _TIGHTENED = 2.5, 4.0
#: A step is good if E falls by this share of what the gradient promised.
_GOOD = 0.25
#: A matrix that costs more than this many evaluations of E gains less than L-BFGS would with them.
_MOST_COST = 15
#: The work of the steps of L-BFGS after each matrix, as a multiple of its own.
_REUSE = 2.0
#: An entry of J costs this many multiply-adds.
_ENTRY = 8
#: A matrix is made only if it takes less than this share of the time left.
_MOST_SHARE = 0.5

#: Rows of J are made this many at a time, while their part of K is in cache.
_BLOCK = 128
#: This many are multiplied at a time, which lets BLAS run at its full rate.
HEIGHT = 2048
#: Up to this order each thread has its own J'J; beyond it they share the work on one.
_OWN = 640


class LevenbergMarquardt:
    """It keeps its damping from one descent to the next."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self._problem, self._settings, self._damping = problem, settings, _FIRST
        self._batches: dict[int, Iterator[Rows]] = {}

    def _shape(self, space: Coordinates) -> tuple[int, int, float]:
        """The order of J'J, the rows that it takes, and its work in float64 multiply-adds."""
        (n, r), k = space.shape, self._problem.k
        order = n * r + space.count + (n + 1) * k
        size = min(self._problem.rows.shape[0], int(-(-_ROWS_PER_UNKNOWN * order // k)))
        return order, size, size * k * order * (order / 4 + _ENTRY) + order**3 / 8

    def suits(self, surface: ReducedObjective) -> bool:
        order, _, work = self._shape(surface.space)
        return (
            surface.space.radial is not None
            and work <= _MOST_COST * surface.price
            and memory.fits(4 * order * (2 * order + HEIGHT))
        )

    def steps(self, surface: ReducedObjective, point: Point[Solution]) -> Iterator[Point[Solution]]:
        _, size, work = self._shape(surface.space)
        reuse = int(_REUSE * work / surface.price)
        while self._settings.clock.allows(work + surface.price, _MOST_SHARE):
            surface.spend(work / (reuse + 1))  # shared by its steps, so that turns compare fairly
            curvature = None  # the last one's memory is free before the next is made
            before, curvature = point, self._curvature(surface.space, point, size)
            while point is before:
                point = self._attempt(surface, curvature, before)
                if self._damping > _MOST:
                    self._damping = _FIRST
                    return
            yield point
            for found in islice(lbfgs(surface.at, curvature.solve, point, before=before), reuse):
                surface.spend(work / (reuse + 1))
                yield (point := found)

    def _attempt(
        self, surface: ReducedObjective, curvature: "_Curvature", point: Point[Solution]
    ) -> Point[Solution]:
        """The end of a step at the present damping, or `point` if that is no lower."""
        if curvature.factor(self._damping):
            step = curvature.solve(point.gradient)
            trial = surface.at(point.x - step, point)
            if (fall := point.value - trial.value) > 0:
                if fall > _GOOD * float(np.einsum("i,i", step, point.gradient)):
                    self._damping = max(self._damping / _EASED, _LEAST)
                return trial
        self._damping *= _TIGHTENED
        return point

    def _curvature(self, space: Coordinates, point: Point[Solution], size: int) -> "_Curvature":
        solution, height = point.detail, point.detail.kernel._diagonal_bound
        X, bends = self._sample(solution, size)
        U, Z = space.seen(point.x, X)
        # Both are brought near 1, so that float32 holds the products whatever the units of y.
        weight, bend = height * abs(solution.weights).max() or 1.0, bends.sum() or 1.0
        W = np.ascontiguousarray(solution.weights.T * (height / weight))
        assert space.radial is not None
        units = GaussNewton(space.radial, np.ascontiguousarray(Z.T), W, space.count)
        reg = 2 * solution.penalty / (height * bend)
        H = units.squares(U, np.sqrt(bends / bend), space.inputs(X), reg)
        return _Curvature(H, weight * bend**0.5, space, point.x)

    def _sample(self, solution: Solution, size: int) -> tuple[Array, Array]:
        """Rows that stand for all, drawn in proportion to p V'', and each one's share of that."""
        problem, rng = self._problem, self._settings.rng
        pool = self._settings.sample(problem.rows, _POOL * size)
        if problem.loss._quadratic:
            if size not in self._batches:
                self._batches[size] = pool.batches(size, rng)
            rows = next(self._batches[size])
            return rows.X, np.repeat(2 * rows.p[:, None], problem.k, axis=1)
        h = problem.loss._pointwise().evaluate(solution.function().predict(pool.X), pool.y)[2]
        importance = pool.p * (total := h.sum(axis=1))
        if not importance.any():
            return pool.X[:1], np.zeros((1, problem.k))
        shares = h / np.where(total > 0, total, 1)[:, None]
        rows = Rows.normalised(pool.X, shares, importance).sample(size, rng).rows
        return rows.X, clean(rows.y * (rows.p * importance.sum())[:, None])


class _Curvature:
    """size^2 H stands for E's Hessian in the unknowns of `GaussNewton`."""

    def __init__(self, H: Array, size: float, space: Coordinates, x: Array) -> None:
        n, scales = space.shape[0], space.scales(x)
        self._damped = jacobian.Damped(H, n, scales, space.count, size, _LIGHT, _WEIGHTS)
        self._space = np.empty_like(H)
        self._L = Triangle.of(self._space)

    def factor(self, damping: float) -> bool:
        self._damped.write(damping, self._space)
        return self._L.factor()

    def solve(self, gradient: Array, _: object = None) -> Array:
        return self._damped.solve(self._L, gradient)


class GaussNewton(NamedTuple):
    """f(u) = sum_j W[:, j] phi(|u - Z[:, j]|^2) / phi(0), with `extra` parameters of the kernel."""

    profile: Profile
    Z: Array
    W: Array
    extra: int

    def squares(self, U: Array, roots: Array, inputs: Array | None, reg: float) -> Array:
        """The lower triangle of J'J plus the penalty's part, in float32.

        `jacobian.fill` says what the rows of J are, and gives the order of its unknowns.
        """
        (profile, Z, W, extra), k = self, len(self.W)
        size, height = Z.size + extra + W.size + k, max(1, HEIGHT // k)
        block = max(_BLOCK, _BLOCK**2 // Z.shape[1])

        def term(task: slice) -> Array:
            total = np.zeros((size, size), np.float32)
            space = np.empty(k * min(task.stop - task.start, height) * size, np.float32)
            for start in range(task.start, task.stop, height):
                J = space[: k * min(height, task.stop - start) * size].reshape(k, -1, size)

                def fill(part: slice, J: Array = J, start: int = start) -> None:
                    rows = slice(start + part.start, start + part.stop)
                    own = None if inputs is None else inputs[rows]
                    jacobian.fill(J[:, part], profile, U[rows], Z, W, roots[rows], own, extra)

                threads.run(fill, threads.slices(J.shape[1], block), parallel=size > _OWN)
                dense.add_squares(J.reshape(-1, size), total)
            return total

        shared = [slice(0, len(U))]
        tasks = threads.split(len(U), k * size**2 / 4, least=size) if size <= _OWN else shared
        H = threads.add_up(term, tasks)
        jacobian.add_penalty(H, profile, Z, W, reg, extra)
        return H
