"""Levenberg-Marquardt steps in the centres and the parameters of a radial kernel.

The method is that of Levenberg (1944) and Marquardt (1963). Its Gauss-Newton matrix J'J is summed
in float32 over a sample of the rows, a block at a time. That matrix only shapes a step: the
gradient is exact, and the weights are solved for again at every point. Once factored, the matrix
also preconditions some steps of L-BFGS, which supply the curvature that it lacks.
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

#: J has this many rows for each unknown. Fewer leave directions undetermined; more gain little.
_ROWS_PER_UNKNOWN = 3
#: The rows of each J are drawn afresh from a pool of this many times as many, which is read once.
_POOL_FACTOR = 8

#: The damping is a multiple of J'J's diagonal. It starts low, since a bad step costs less than an
#: overdamped matrix.
_INITIAL_DAMPING = 3e-3
#: Less damping than this would be lost in float32's rounding.
_MIN_DAMPING = 1e-5
#: With more damping than this, a step is a mere gradient step.
_MAX_DAMPING = 1e4
#: The damping is divided by this after a good step.
_DAMPING_DECREASE = 2.5
#: The damping is multiplied by this after a step that fails.
_DAMPING_INCREASE = 4.0
#: A step is good if E falls by this share of what the gradient promised.
_MIN_GAIN_RATIO = 0.25
#: The weights get only this share of the damping, since they are solved for again anyway.
_WEIGHT_DAMPING_SHARE = 0.01
#: In the damping, each centre's diagonal entry is raised by this share of the median such entry,
#: which restrains units of little weight.
_CENTER_DAMPING_FLOOR = 0.15

#: A matrix that costs more than this many evaluations of E gains less than L-BFGS would with them.
_MAX_COST = 15
#: After each matrix, the steps of L-BFGS get this multiple of the matrix's own work.
_REUSE_WORK = 2.0
#: An entry of J costs this many multiply-adds.
_ENTRY_COST = 8
#: A matrix is made only if it takes less than this share of the time left.
_MAX_TIME_SHARE = 0.5

#: Rows of J are filled in this many at a time, while their part of K is in cache.
_FILL_ROWS = 128
#: Rows of J are multiplied this many at a time, which lets BLAS run at its full rate.
_PRODUCT_ROWS = 2048
#: Up to this order each thread has its own J'J. Beyond it, the threads share the work on one.
_MAX_PER_THREAD_ORDER = 640


class LevenbergMarquardt:
    """A stepper for `Descent`. It keeps its damping from one descent to the next."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self._problem, self._settings = problem, settings
        self._damping = _INITIAL_DAMPING
        self._batches: dict[int, Iterator[Rows]] = {}

    def _shape(self, space: Coordinates) -> tuple[int, int, float]:
        """The order of J'J, the number of rows sampled, and the work in float64 multiply-adds."""
        (n, r), k = space.shape, self._problem.k
        order = n * r + space.count + (n + 1) * k
        size = min(self._problem.rows.shape[0], int(-(-_ROWS_PER_UNKNOWN * order // k)))
        return order, size, size * k * order * (order / 4 + _ENTRY_COST) + order**3 / 8

    def suits(self, reduced: ReducedObjective) -> bool:
        order, _, work = self._shape(reduced.space)
        return (
            reduced.space.radial is not None
            and work <= _MAX_COST * reduced.cost
            and memory.fits(4 * order * (2 * order + _PRODUCT_ROWS))
        )

    def steps(self, reduced: ReducedObjective, point: Point[Solution]) -> Iterator[Point[Solution]]:
        _, size, work = self._shape(reduced.space)
        reuse = int(_REUSE_WORK * work / reduced.cost)
        while self._settings.clock.allows(work + reduced.cost, _MAX_TIME_SHARE):
            # The matrix's work is spread over the steps that use it, so that turns compare fairly.
            reduced.spend(work / (reuse + 1))
            curvature = None  # frees the last matrix before the next is made
            before, curvature = point, self._curvature(reduced.space, point, size)
            while point is before:
                point = self._attempt(reduced, curvature, before)
                if self._damping > _MAX_DAMPING:
                    self._damping = _INITIAL_DAMPING
                    return
            yield point
            for found in islice(lbfgs(reduced.at, curvature.solve, point, before=before), reuse):
                reduced.spend(work / (reuse + 1))
                yield (point := found)

    def _attempt(
        self, reduced: ReducedObjective, curvature: "_Curvature", point: Point[Solution]
    ) -> Point[Solution]:
        """The point after a step at the present damping, or `point` if the step does not lower E.

        The damping is adapted to the outcome.
        """
        if curvature.factor(self._damping):
            step = curvature.solve(point.gradient)
            trial = reduced.at(point.x - step, point)
            if (fall := point.value - trial.value) > 0:
                if fall > _MIN_GAIN_RATIO * float(np.einsum("i,i", step, point.gradient)):
                    self._damping = max(self._damping / _DAMPING_DECREASE, _MIN_DAMPING)
                return trial
        self._damping *= _DAMPING_INCREASE
        return point

    def _curvature(self, space: Coordinates, point: Point[Solution], size: int) -> "_Curvature":
        solution, diagonal = point.detail, point.detail.kernel._diagonal_bound
        X, curvatures = self._sample(solution, size)
        U, Z = space.scaled(point.x, X)
        # The weights and the curvatures are scaled to about 1, so that float32 holds their
        # products whatever the units of y.
        max_weight = diagonal * abs(solution.weights).max() or 1.0
        total_curvature = curvatures.sum() or 1.0
        W = np.ascontiguousarray(solution.weights.T * (diagonal / max_weight))
        assert space.radial is not None
        units = GaussNewton(space.radial, np.ascontiguousarray(Z.T), W, space.count)
        reg = 2 * solution.penalty / (diagonal * total_curvature)
        H = units.squares(U, np.sqrt(curvatures / total_curvature), space.inputs(X), reg)
        return _Curvature(H, max_weight * total_curvature**0.5, space, point.x)

    def _sample(self, solution: Solution, size: int) -> tuple[Array, Array]:
        """Rows drawn in proportion to p V'', and the part of the sum of p V'' that each carries."""
        problem, rng = self._problem, self._settings.rng
        pool = self._settings.sample(problem.rows, _POOL_FACTOR * size)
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
    """Solves with the damped Gauss-Newton matrix.

    size^2 H approximates E's Hessian in the unknowns of `GaussNewton`.
    """

    def __init__(self, H: Array, size: float, space: Coordinates, x: Array) -> None:
        n, scales = space.shape[0], space.scales(x)
        self._damped = jacobian.Damped(
            H, n, scales, space.count, size, _CENTER_DAMPING_FLOOR, _WEIGHT_DAMPING_SHARE
        )
        self._buffer = np.empty_like(H)
        self._L = Triangle.of(self._buffer)

    def factor(self, damping: float) -> bool:
        self._damped.write(damping, self._buffer)
        return self._L.factor()

    def solve(self, gradient: Array, _: object = None) -> Array:
        return self._damped.solve(self._L, gradient)


class GaussNewton(NamedTuple):
    """The units of a radial kernel, from which the Gauss-Newton matrix is built.

    The function is f(u) = sum_j W[:, j] phi(|u - Z[:, j]|^2) / phi(0). The unknowns also include
    `extra` parameters of the kernel.
    """

    profile: Profile
    Z: Array
    W: Array
    extra: int

    def squares(self, U: Array, roots: Array, inputs: Array | None, reg: float) -> Array:
        """The lower triangle of J'J plus the penalty's part, in float32.

        `jacobian.fill` says what the rows of J are, and gives the order of its unknowns.
        """
        (profile, Z, W, extra), k = self, len(self.W)
        size = Z.size + extra + W.size + k
        chunk = max(1, _PRODUCT_ROWS // k)
        block = max(_FILL_ROWS, _FILL_ROWS**2 // Z.shape[1])

        def term(task: slice) -> Array:
            total = np.zeros((size, size), np.float32)
            buffer = np.empty(k * min(task.stop - task.start, chunk) * size, np.float32)
            for start in range(task.start, task.stop, chunk):
                J = buffer[: k * min(chunk, task.stop - start) * size].reshape(k, -1, size)

                def fill(part: slice, J: Array = J, start: int = start) -> None:
                    rows = slice(start + part.start, start + part.stop)
                    own = None if inputs is None else inputs[rows]
                    jacobian.fill(J[:, part], profile, U[rows], Z, W, roots[rows], own, extra)

                threads.run(
                    fill, threads.slices(J.shape[1], block), parallel=size > _MAX_PER_THREAD_ORDER
                )
                dense.add_squares(J.reshape(-1, size), total)
            return total

        shared = [slice(0, len(U))]
        tasks = (
            threads.split(len(U), k * size**2 / 4, least=size)
            if size <= _MAX_PER_THREAD_ORDER
            else shared
        )
        H = threads.add_up(term, tasks)
        jacobian.add_penalty(H, profile, Z, W, reg, extra)
        return H
