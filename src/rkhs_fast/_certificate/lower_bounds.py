"""A lower bound on the exact optimum's E that allows for rounding.

A lower bound on the exact optimum that needs no product with K, only sums over rows.

Solving the problem on more centres gives multipliers. With F the features of those landmarks and
r = diag(K - F F'), any beta has beta'K beta <= |F'beta|^2 + (sum_i |beta_i| sqrt(r_i))^2.

Multipliers from the exact solvers, run only as far as a certificate needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._centers.selection import select_centers
from .._data import Monitor, Problem, Rows, Settings, Solution
from .._data.objective import promising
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

#: A bound on the error of a kernel entry, or of a sum of them, relative to sqrt(K(x,x) K(z,z)).
ROUNDING = 3e-13
#: The same for the sum of psi, relative to the size of its terms.
_PSI_ROUNDING = 1e-14
#: Shrinking feasible multipliers keeps them feasible, and often gives a better bound.
_SHRINKS = np.concatenate([[1.0], 1 - 0.5 ** np.arange(2, 14), 0.5 ** np.arange(1, 24, 0.5)])

#: Limits on the number of landmarks, whose cost grows with its square.
_FEWEST, _MOST = 256, 2048
#: Landmarks for each of the model's units, and rows whose features are held at a time.
_PER_UNIT, _BLOCK = 4, 1024
#: The landmarks leave out far more of E than this share.
_KINKED_TOLERANCE = 1e-4

#: How far a lower bound of this value may still be from the optimum.
Slack = Callable[[float], float]

#: The preconditioner's rank, over the root of m. Building it then costs 36 m^2 multiply-adds, or a
#: few products with K, which is about as many as a certificate takes.
_RANK_PER_ROOT = 6
#: Up to this rank it costs next to nothing, and on few rows it is then exact.
_LEAST_RANK = 512
#: The solver's own tolerance, which is tight so that the slack is what ends it.
_TOLERANCE = 1e-9
#: The latest values from which the gain to come is extrapolated.
_WINDOW = 4


class DualSums(NamedTuple):
    """Sums over rows. The last two measure what rounding can do."""

    psi: Array  # for each of _SHRINKS
    magnitude: float  # of psi's terms
    variation: Array  # sum_i p_i |alpha_i| sqrt(K_ii) for each output


def dual_sums(repair: Repair, rows: Rows, alpha: Array, diagonal: Array) -> DualSums:
    """Of multipliers already repaired."""
    psi = np.array([repair.psi(rows, shrink * alpha) for shrink in _SHRINKS])
    sizes = abs(rows.y) + abs(rows.y - repair.offset) + abs(alpha)
    if repair.loss._steep:  # psi is alpha times logarithms, which are at most about this
        sizes = 1 + abs(np.log(np.maximum(np.maximum(rows.y, rows.y - alpha), 1e-300)))
    magnitude = dot(rows.p[:, None] * abs(alpha), sizes)
    return DualSums(psi, magnitude, np.einsum("i,ij", rows.p * np.sqrt(diagonal), abs(alpha)))


def dual_value(problem: Problem, sums: DualSums, squared_norm: float) -> float:
    """The lower bound, given an upper bound on s^2 but for rounding."""
    s = _SHRINKS * np.sqrt(max(squared_norm, 0) + ROUNDING * dot(sums.variation, sums.variation))
    gains = np.array([best_gain(problem, size) for size in s])
    values = sums.psi - gains - _PSI_ROUNDING * (sums.magnitude + abs(sums.psi))
    return max(float(values.max()), 0.0)


def verified_bound(problem: Problem, rows: Rows, alpha: Array) -> float:
    """The lower bound that these multipliers prove, at the cost of one product with K."""
    repair = Repair.of(problem.but(rows=rows), alpha)
    alpha = repair(rows, alpha)
    beta = np.ascontiguousarray(rows.p[:, None] * alpha)
    squares = column_dots(beta, problem.kernel._columns(rows.X).symmetric_product(beta))
    sums = dual_sums(repair, rows, alpha, problem.kernel._diagonal(rows.X))
    return dual_value(problem, sums, float(squares.sum()))


def landmark_multipliers(problem: Problem, model: Solution, settings: Settings) -> Multipliers:
    """Those of the solution on a few times as many centres as the model has."""
    n = len(model.weights)
    count = int(np.clip(_PER_UNIT * n, _FEWEST, _MOST))
    given = model if 0 < n < count else None
    centers = select_centers(problem, "pivoted", count - n * (given is not None), settings, given).X
    centers = problem.kernel._own(
        centers if given is None else stack(model.centers, centers), FLOAT64
    )
    tol = _KINKED_TOLERANCE if problem.loss._kinked else None
    solution = solve_weights(
        problem, centers, settings.inner(problem, tol), promising(problem, model)
    )
    if isinstance(solution.multipliers, Multipliers):
        return solution.multipliers
    return Multipliers(problem.loss, solution.function())


def landmark_bound(problem: Problem, multipliers: Multipliers) -> float:
    K = problem.kernel._columns(multipliers.function.centers).symmetric_gram()
    # With more than its rounding added to K, F F' cannot exceed the true kernel.
    K.flat[:: len(K) + 1] += ROUNDING * K.trace() or 1.0
    if not (L := Triangle.of(K)).factor():
        return 0.0
    repair = Repair.of(problem, multipliers)
    sums, explained, rest = problem.rows.sum(_sums, multipliers, repair, L)
    return dual_value(problem, sums, dense.dot(explained, explained) + dense.dot(rest, rest))


def _sums(
    rows: Rows, multipliers: Multipliers, repair: Repair, L: Triangle
) -> tuple[DualSums, Array, Array]:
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

    return threads.add_up(term, rows.blocks(_BLOCK), parallel=columns.parallel)


def ascend(
    problem: Problem, rows: Rows, model: Solution, settings: Settings, slack: Slack, cap: int
) -> Array:
    """Multipliers for `rows`, after at most `cap` iterations."""
    problem = problem.but(rows=rows)
    # Only an exact model is a useful start. With kinks it may have few units, and the dual solver
    # drops a start that is worse than none.
    start = model if 2 * len(model.weights) > rows.shape[0] or problem.loss._kinked else None
    if problem.loss._quadratic and problem.max_norm is None:
        return _conjugate_ascent(problem, rows, start, settings, slack, cap)
    solver = "auto" if problem.loss._kinked else "cg"
    watched = settings.but(monitor=_UntilNear(problem, slack), tol=_TOLERANCE, max_iter=cap)
    solution = solve_exact(problem, watched, solver, start)
    if isinstance(solution.multipliers, np.ndarray):
        return solution.multipliers
    return (solution.multipliers or Multipliers(problem.loss, solution.function()))(rows)


class _UntilNear(Monitor):
    def __init__(self, problem: Problem, slack: Slack) -> None:
        super().__init__(problem)
        self._slack = slack

    def report(self, objective: float, solution: Callable[[], Solution]) -> bool:
        super().report(objective, solution)
        gap = solution().gap
        self.stopped = gap is not None and gap <= self._slack(objective - gap)
        return self.stopped


def _conjugate_ascent(
    problem: Problem, rows: Rows, start: Solution | None, settings: Settings, slack: Slack, cap: int
) -> Array:
    """Each step of conjugate gradients on M c = y raises the dual, reg (2 c'y - c'M c)."""
    y, p, reg = rows.y - problem.offset, rows.p, problem.reg
    system = KernelSystem(problem.kernel, rows.X, reg / p, problem.k)
    rank = min(system.affordable_rank(), max(_LEAST_RANK, int(_RANK_PER_ROOT * system.m**0.5)))
    inverse = problem.trend.on(rows.X, p).preconditioner(
        system.low_rank_inverse(rank, settings.rng)
    )
    c = balanced_weights(problem, rows, start)
    c, residual = (np.zeros_like(y), y) if c is None else (c, y - system.apply(c))
    values: list[float] = []
    iterates = conjugate_gradients(system.apply, inverse, c, residual, system.rough)
    for c, left, energy, _ in iterates:
        values.append(reg * dot(c, y + left))
        remaining = min(reg * float(energy.sum()), _extrapolated_gain(values))
        if remaining <= slack(values[-1]) or len(values) > cap:
            break
    return np.asarray(2 * reg * c / p[:, None])


def _extrapolated_gain(values: list[float]) -> float:
    """Twice what is left, if the gains go on shrinking no faster than they lately did."""
    if len(values) < _WINDOW:
        return math.inf
    gains = np.maximum(np.diff(values[-_WINDOW:]), 1e-300)
    ratio = float((gains[1:] / gains[:-1]).max())
    return 2 * float(gains[-1]) * ratio / (1 - ratio) if ratio < 1 else math.inf
