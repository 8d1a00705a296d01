"""Computes the objective E and its gradients for a model of n units, as sums over the rows.

E is the weighted mean loss plus reg |f|^2. `wrt` names the gradients that are wanted.
"""

from collections.abc import Collection

import numpy as np

from .._linalg.dense import dot
from .._native.types import Array, Points
from ..kernels import Kernel
from ..kernels._columns import Columns, LossSums
from ..losses import Loss
from .problem import Problem, Solution
from .rows import Rows, fixed_sample
from .settings import Settings

#: A quantile of this many rows is within a percent or two of that of all.
_CONSTANT_SAMPLE_ROWS = 1024
#: Few rows suffice for the kernel's mean diagonal, which only sets the order of magnitude of a reg.
_DIAGONAL_SAMPLE_ROWS = 256


def objective(
    problem: Problem,
    centers: Points,
    W: Array,
    intercept: Array,
    wrt: Collection[str] = (),
) -> LossSums:
    """E, with the gradients named in `wrt`."""
    sums = problem.rows.sum(loss_sums, problem.kernel, centers, W, intercept, problem.loss, wrt)
    return add_penalty(sums, problem.kernel._columns(centers), W, problem.reg, wrt)


def loss_sums(
    rows: Rows,
    kernel: Kernel,
    centers: Points,
    W: Array,
    intercept: Array,
    loss: Loss,
    wrt: Collection[str],
) -> LossSums:
    columns = kernel._columns(centers)
    return columns.loss_sums(rows.X, rows.targets, W, intercept, loss._pointwise(), wrt)


def add_penalty(
    sums: LossSums, columns: Columns, W: Array, reg: float, wrt: Collection[str]
) -> LossSums:
    """Add reg |f|^2 = reg W'KW and its gradients."""
    if reg == 0:
        return sums
    if "centers" not in wrt and "parameters" not in wrt:
        pull = reg * columns.symmetric_product(W)
        d_weights = sums.d_weights + 2 * pull if "weights" in wrt else None
        return sums._replace(value=sums.value + dot(W, pull), d_weights=d_weights)
    # `pairing` differentiates with respect to one side of W'KW, which by symmetry gives half of the
    # gradients in the weights and centres. Its gradient in the kernel's parameters is already
    # whole.
    half = columns.pairing(columns.Z, reg * W, W, wrt)
    return LossSums(
        sums.value + half.value,
        sums.d_intercept,
        sums.d_weights + 2 * half.d_weights if "weights" in wrt else None,
        sums.d_centers + 2 * half.d_centers if "centers" in wrt else None,
        sums.d_parameters + half.d_parameters if "parameters" in wrt else None,
    )


def with_objective(problem: Problem, solution: Solution) -> Solution:
    """The solution, with its `objective` recomputed for this problem."""
    s = solution
    return s.but(objective=objective(problem, s.centers, s.weights, s.intercept).value)


def data_term(problem: Problem, solution: Solution | None) -> float:
    """The mean loss of a solution, or of the constant `problem.level`."""
    if solution is None:
        return problem.rows.sum(_constant_loss, problem.loss, problem.level)
    unpenalised = problem.but(reg=0.0, kernel=solution.kernel)
    return objective(unpenalised, solution.centers, solution.weights, solution.intercept).value


def _constant_loss(rows: Rows, loss: Loss, level: Array) -> float:
    parts = (rows[block] for block in rows.blocks())
    evaluate = loss._pointwise().evaluate
    return sum(dot(r.p, evaluate(np.broadcast_to(level, r.y.shape), r.y)[0]) for r in parts)


def start_if_better(problem: Problem, start: Solution | None) -> Solution | None:
    """`start`, or None if a constant has a lower objective.

    A poor start is worse than none, because Newton's method is slow where V is nearly linear.
    """
    if start is None or problem.loss._quadratic:
        return start
    return start if with_objective(problem, start).objective <= data_term(problem, None) else None


def best_constant(problem: Problem, like: Solution) -> Solution:
    """The best constant model: the centres of `like` with zero weights, and an intercept.

    Unless the loss is quadratic, the intercept is estimated from a sample.
    """
    level = problem.level
    if problem.loss._quadratic:
        value = float(problem.spread.sum())
    else:
        if problem.trend and not problem.moments.within(problem.loss._epsilon):
            rows = fixed_sample(problem.rows, _CONSTANT_SAMPLE_ROWS)
            level = problem.loss._constant(rows.y, rows.p)
        value = problem.rows.sum(_constant_loss, problem.loss, level)
    return like.but(weights=np.zeros_like(like.weights), intercept=level, objective=value)


def diagonal_mean(kernel: Kernel, X: Points) -> float:
    """The mean of K(x, x), which is the scale of `reg`; 1 if that is zero."""
    return float(kernel._diagonal(X).mean()) or 1.0


def sampled_diagonal_mean(problem: Problem, settings: Settings) -> float:
    return diagonal_mean(problem.kernel, settings.sample(problem.rows, _DIAGONAL_SAMPLE_ROWS).X)


def mean_curvature(problem: Problem, solution: Solution) -> float:
    """The mean of V'' at the solution over a sample of rows, for the output where it is largest."""
    rows = fixed_sample(problem.rows, _CONSTANT_SAMPLE_ROWS)[:]
    curvatures = problem.loss._pointwise().evaluate(solution.function().predict(rows.X), rows.y)[2]
    return float(np.einsum("i,ij", rows.p, curvatures).max())
