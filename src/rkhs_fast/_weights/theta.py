"""Weights and intercept as one matrix theta of n + 1 rows, with the intercept last."""

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem, Solution
from ..kernels._columns import LossSums
from .hessian import Hessian


def stacked(solution: Solution) -> Array:
    return np.vstack([solution.weights, solution.intercept])


def stacked_gradient(problem: Problem, sums: LossSums) -> Array:
    return np.vstack([sums.d_weights, sums.d_intercept * problem.intercept])


def to_solution(
    problem: Problem, centers: Points, theta: Array, objective: float, solver: str, hessian: Hessian
) -> Solution:
    weights, intercept = theta[:-1], theta[-1]
    return Solution(
        problem.kernel,
        centers,
        weights,
        intercept,
        objective,
        problem.reg,
        solver,
        rank=hessian.rank,
        whitened=hessian.whitened,
    )
