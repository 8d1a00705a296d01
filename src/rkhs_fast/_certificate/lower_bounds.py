"""Lower bounds on the exact optimum's E, by weak duality, that allow for rounding.

A bound needs multipliers, which come from one of two sources. `landmark_multipliers` solves the
problem on more centres than the model has, called landmarks. `ascend` runs an exact solver, but
only as far as a certificate needs.

A bound also needs beta'K beta, where beta = p alpha. `verified_bound` computes that with one
product with K. `landmark_bound` needs only sums over the rows. With F the landmarks' Nystrom
features and r = diag(K - F F'), it uses

    beta'K beta <= |F'beta|^2 + (sum_i |beta_i| sqrt(r_i))^2.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._centers.selection import select_centers
from .._data import Monitor, Problem, Rows, Settings, Solution
from .._data.objective import start_if_better
from .._data.problem import Multipliers
from .._linalg import dense
from .._linalg.cg import conjugate_gradients
from .._linalg.cholesky import Triangle
from .._linalg.dense import column_dots, dot
from .._native.types import Array
from .._runtime import threads
from .._runtime.arrays import FLOAT64, stack
from .._solvers.duality import Repair, best_gain
from .._solvers.exact.solve import solve_exact
from .._solvers.exact.system import KernelSystem, balanced_weights
from .._solvers.weights.solve import solve_weights

#: Given a lower bound, returns how far it is allowed to be from the optimum.
Slack = Callable[[float], float]

#: This bounds the error of a kernel entry, or of a sum of them, relative to sqrt(K(x,x) K(z,z)).
ROUNDING = 3e-13
#: This bounds the error of the sum of psi, relative to the size of its terms.
_PSI_ROUNDING = 1e-14
#: The multipliers are tried at each of these scales. Shrinking keeps them feasible, and often gives
#: a better bound.
_SHRINKS = np.concatenate([[1.0], 1 - 0.5 ** np.arange(2, 14), 0.5 ** np.arange(1, 24, 0.5)])

_LANDMARKS_PER_UNIT = 4
_MIN_LANDMARKS = 256
#: The cost of the landmarks grows with the square of their number.
_MAX_LANDMARKS = 2048
#: The features of this many rows are held at a time.
_BLOCK_ROWS = 1024
#: With kinks, this tolerance is enough for the landmarks' problem, because the landmarks leave out
#: a far larger share of E.
_KINKED_TOLERANCE = 1e-4

#: The preconditioner's rank is this many times sqrt(m). Building it then costs 36 m^2
#: multiply-adds, or a few products with K, which is about as many as a certificate takes.
_RANK_PER_ROOT = 6
#: Up to this rank the preconditioner costs next to nothing, and on few rows it is then exact.
_MIN_RANK = 512
#: The exact solver's own tolerance is tight, so that the slack is what ends it.
_TOLERANCE = 1e-9
#: The gain still to come is extrapolated from this many of the latest values.
_EXTRAPOLATION_WINDOW = 4


def verified_bound(problem: Problem, rows: Rows, alpha: Array) -> float:
    """The lower bound that these multipliers prove, at the cost of one product with K."""
    repair = Repair.of(problem.but(rows=rows), alpha)
    alpha = repair(rows, alpha)
    beta = np.ascontiguousarray(rows.p[:, None] * alpha)
    squares = column_dots(beta, problem.kernel._columns(rows.X).symmetric_product(beta))
    sums = dual_sums(repair, rows, alpha, problem.kernel._diagonal(rows.X))
    return dual_value(problem, sums, float(squares.sum()))


def landmark_multipliers(problem: Problem, model: Solution, settings: Settings) -> Multipliers:
    """The multipliers of the solution on a few times as many centres as the model has."""
    n = len(model.weights)
    count = int(np.clip(_LANDMARKS_PER_UNIT * n, _MIN_LANDMARKS, _MAX_LANDMARKS))
    given = model if 0 < n < count else None
    centers = select_centers(problem, "pivoted", count - n * (given is not None), settings, given).X
    centers = problem.kernel._own(
        centers if given is None else stack(model.centers, centers), FLOAT64
    )
    tol = _KINKED_TOLERANCE if problem.loss._kinked else None
    solution = solve_weights(
        problem, centers, settings.inner(problem, tol), start_if_better(problem, model)
    )
    if isinstance(solution.multipliers, Multipliers):
        return solution.multipliers
    return Multipliers(problem.loss, solution.function())


def landmark_bound(problem: Problem, multipliers: Multipliers) -> float:
    """The lower bound that these multipliers prove without a product with K."""
    K = problem.kernel._columns(multipliers.function.centers).symmetric_gram()
    # With more than its rounding added to K, F F' cannot exceed the true kernel.
    K.flat[:: len(K) + 1] += ROUNDING * K.trace() or 1.0
    if not (L := Triangle.of(K)).factor():
        return 0.0
    repair = Repair.of(problem, multipliers)
    sums, explained, rest = problem.rows.sum(_landmark_sums, multipliers, repair, L)
    return dual_value(problem, sums, dense.dot(explained, explained) + dense.dot(rest, rest))


def ascend(
    problem: Problem, rows: Rows, model: Solution, settings: Settings, slack: Slack, max_iter: int
) -> Array:
    """Multipliers for `rows`, from at most `max_iter` iterations of an exact solver."""
    problem = problem.but(rows=rows)
    # Only an exact model is a useful start. With kinks it may have few units, and the dual solver
    # drops a start that is worse than none.
    start = model if 2 * len(model.weights) > rows.shape[0] or problem.loss._kinked else None
    if problem.loss._quadratic and problem.max_norm is None:
        return _conjugate_ascent(problem, rows, start, settings, slack, max_iter)
    solver = "auto" if problem.loss._kinked else "cg"
    watched = settings.but(
        monitor=_StopWithinSlack(problem, slack), tol=_TOLERANCE, max_iter=max_iter
    )
    solution = solve_exact(problem, watched, solver, start)
    if isinstance(solution.multipliers, np.ndarray):
        return solution.multipliers
    return (solution.multipliers or Multipliers(problem.loss, solution.function()))(rows)


class DualSums(NamedTuple):
    """The sums over rows that a bound needs. `magnitude` and `variation` bound its rounding."""

    #: The sum of p psi(shrink alpha), for each of `_SHRINKS`.
    psi: Array
    #: The size of psi's terms.
    magnitude: float
    variation: Array  # sum_i p_i |alpha_i| sqrt(K_ii) for each output


def dual_sums(repair: Repair, rows: Rows, alpha: Array, diagonal: Array) -> DualSums:
    """The sums for these rows, whose multipliers must already be repaired."""
    psi = np.array([repair.psi(rows, shrink * alpha) for shrink in _SHRINKS])
    sizes = abs(rows.y) + abs(rows.y - repair.offset) + abs(alpha)
    if repair.loss._steep:  # psi is alpha times logarithms, which are at most about this
        sizes = 1 + abs(np.log(np.maximum(np.maximum(rows.y, rows.y - alpha), 1e-300)))
    magnitude = dot(rows.p[:, None] * abs(alpha), sizes)
    return DualSums(psi, magnitude, np.einsum("i,ij", rows.p * np.sqrt(diagonal), abs(alpha)))


def dual_value(problem: Problem, sums: DualSums, squared_norm: float) -> float:
    """The best lower bound among `_SHRINKS`, given a bound on beta'K beta that ignores rounding."""
    s = _SHRINKS * np.sqrt(max(squared_norm, 0) + ROUNDING * dot(sums.variation, sums.variation))
    gains = np.array([best_gain(problem, size) for size in s])
    values = sums.psi - gains - _PSI_ROUNDING * (sums.magnitude + abs(sums.psi))
    return max(float(values.max()), 0.0)


def _landmark_sums(
    rows: Rows, multipliers: Multipliers, repair: Repair, L: Triangle
) -> tuple[DualSums, Array, Array]:
    """The `dual_sums`, F'beta, and sum_i |beta_i| sqrt(r_i)."""
    function = multipliers.function
    columns = function.kernel._columns(function.centers)

    def term(block: slice) -> tuple[DualSums, Array, Array]:
        part = rows[block]
        alpha = repair(part, multipliers(part))
        beta, F = part.p[:, None] * alpha, L.solve_rows(columns.gram(part.X))
        diagonal = function.kernel._diagonal(part.X)
        rest = np.sqrt(np.maximum(diagonal - dense.row_dots(F, F), 0) + ROUNDING * diagonal)
        sums = dual_sums(repair, part, alpha, diagonal)
        return sums, dense.matmul(F.T, beta), np.einsum("i,ij", rest, abs(beta))

    return threads.add_up(term, rows.blocks(_BLOCK_ROWS), parallel=columns.parallel)


class _StopWithinSlack(Monitor):
    """Stops a solver once its duality gap is within the slack."""

    def __init__(self, problem: Problem, slack: Slack) -> None:
        super().__init__(problem)
        self._slack = slack

    def report(self, objective: float, solution: Callable[[], Solution]) -> bool:
        super().report(objective, solution)
        gap = solution().gap
        self.stopped = gap is not None and gap <= self._slack(objective - gap)
        return self.stopped


def _conjugate_ascent(
    problem: Problem,
    rows: Rows,
    start: Solution | None,
    settings: Settings,
    slack: Slack,
    max_iter: int,
) -> Array:
    """Multipliers for the square loss, by conjugate gradients on M c = y.

    Each step raises the dual, which is reg (2 c'y - c'M c).
    """
    y, p, reg = rows.y - problem.offset, rows.p, problem.reg
    system = KernelSystem(problem.kernel, rows.X, reg / p, problem.k)
    rank = min(system.affordable_rank(), max(_MIN_RANK, int(_RANK_PER_ROOT * system.m**0.5)))
    inverse = problem.trend.on(rows.X, p).preconditioner(
        system.low_rank_inverse(rank, settings.rng)
    )
    c = balanced_weights(problem, rows, start)
    c, residual = (np.zeros_like(y), y) if c is None else (c, y - system.apply(c))
    values: list[float] = []
    iterates = conjugate_gradients(system.apply, inverse, c, residual, system.float32_apply)
    for c, left, energy, _ in iterates:
        values.append(reg * dot(c, y + left))
        remaining = min(reg * float(energy.sum()), _extrapolated_gain(values))
        if remaining <= slack(values[-1]) or len(values) > max_iter:
            break
    return np.asarray(2 * reg * c / p[:, None])


def _extrapolated_gain(values: list[float]) -> float:
    """Twice the gain still to come, if the gains keep shrinking at their slowest recent rate."""
    if len(values) < _EXTRAPOLATION_WINDOW:
        return math.inf
    gains = np.maximum(np.diff(values[-_EXTRAPOLATION_WINDOW:]), 1e-300)
    ratio = float((gains[1:] / gains[:-1]).max())
    return 2 * float(gains[-1]) * ratio / (1 - ratio) if ratio < 1 else math.inf
