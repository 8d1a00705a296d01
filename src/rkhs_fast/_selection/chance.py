"""Whether an n-unit fit has the freedom to fit noise, and whether it may have done so."""

import numpy as np

from .._centers.beginning import initial_solution
from .._centers.plan import UnitPlan
from .._linalg.dense import dot
from .._problem import Problem, Settings, Solution
from .._problem.sums import best_constant, data_term
from .._weights.solve import solve_work
from .reg import left_out_reg

#: Centres can fit the noise if there are at most this many rows for each of their coordinates.
_ROWS_PER_COORDINATE = 5
#: An entry of a matrix moves every unit, and counts as this many.
_ENTRY = 3
#: Coordinates that chase noise gain up to this many times their share of the rows.
_NOISE_GAIN = 3.0
#: What they gain on those rows they lose on others. Less than this share is not worth a second fit.
_HARMLESS = 0.02
#: The rows that show how much of a loss lies in the worst of them.
_TAIL_ROWS = 1 << 16
#: Choosing fixed centres and their reg costs about this many solves.
_SOLVES = 10


def count_coordinates(problem: Problem, plan: UnitPlan) -> int:
    """Those that are optimised, beside the weights."""
    d, (_, matrix) = problem.rows.shape[1], problem.kernel._unmapped()
    width = d if matrix is None else min(matrix.shape)
    return plan.n_units * width * plan.descends + _ENTRY * d * width * (plan.learn == "matrix")


def noise_capacity(problem: Problem, plan: UnitPlan) -> float:
    """Their number, as a share of that which could fit all the noise."""
    return _ROWS_PER_COORDINATE * count_coordinates(problem, plan) / problem.rows.shape[0]


def may_be_noise(problem: Problem, plan: UnitPlan, settings: Settings, solution: Solution) -> bool:
    """Whether it has gained no more than its coordinates could from noise alone.

    A learned kernel is held against a constant. A fit that chooses its own reg is also held against
    fixed centres, since those may have left nothing but noise.
    """
    share = _NOISE_GAIN * count_coordinates(problem, plan) / problem.rows.shape[0]
    if plan.learn and solution.objective > (1 - share) * best_constant(problem, solution).objective:
        return True
    if not (problem.reg_is_open and problem.loss._quadratic) or share < _HARMLESS:
        return False
    kernels = [problem.kernel, solution.kernel] if plan.learn else [problem.kernel]
    work = solve_work(problem.at(solution), solution.centers, plan.n_units)
    if not settings.clock.allows(_SOLVES * len(kernels) * work):
        return False
    error, inner = data_term(problem, solution), settings.reseeded(0).inner(problem)
    return any(
        error > _left_by_chance(problem.but(kernel=kernel), plan.n_units, share, inner)
        for kernel in kernels
    )


def _left_by_chance(problem: Problem, n: int, share: float, settings: Settings) -> float:
    """The error of n fixed centres, less this share of it and their n worst rows.

    Where noise has a heavy tail, a unit gains most by giving itself to one row.
    """
    fixed = initial_solution(problem, UnitPlan(n, choose_reg=left_out_reg), settings, None)
    rows = settings.sample(problem.rows, _TAIL_ROWS)
    losses = problem.loss._pointwise().evaluate(fixed.function().predict(rows.X), rows.y)[0]
    worst = np.sort(rows.p * losses)[::-1][: n * len(losses) // problem.rows.shape[0]]
    tail = float(worst.sum()) / (dot(rows.p, losses) or 1.0)
    return (1 - share - tail) * data_term(problem, fixed)
