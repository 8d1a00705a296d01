"""Cheap, noisy steps of the centres on minibatches, for the start of a fit.

Each step solves for the weights on a minibatch, then moves the centres by Adam with one rate per
unit. The minibatch's targets lie partway from the present function towards y, so the weights
remember earlier batches, and one least-squares step serves every loss.
"""

from collections.abc import Iterator

import numpy as np

from .._linalg.dense import dot
from .._problem import Problem, Rows, Solution
from .._weights.ridge import solve_ridge
from ..losses import Square
from .mover import Mover

#: A batch has enough rows to determine the weights, and more of many, which may be mostly noise.
_ROWS_PER_UNIT, _LEAST_BATCH, _BATCHES = 6, 1024, 24
#: A batch's weights need be no nearer its optimum than this share of E, being noisy anyway.
_TOLERANCE = 1e-6
#: The rate holds for half of the steps, and then falls to this share of itself.
_LAST_RATE = 0.02
#: A refit on all the rows costs several steps. It corrects reg, and lets the caller see progress.
_STEPS, _REFITS = 160, 4
#: The largest step of a centre, in length scales, and of a length scale's logarithm.
_RATE, _SCALE_RATE = 0.3, 0.08
#: Adam's rates of decay, which are quicker than usual because a sweep is short.
_MOMENTUM, _MEMORY = 0.85, 0.95
#: Batches are drawn from this many rows, which are read once.
_POOL = 1 << 18
#: Twice the mean curvature gives half of Newton's step, which averages out a batch's noise.
_MEAN_DAMPING = 2.0
#: Where a few rows hold all the curvature, this share of theirs keeps them from overshooting.
_PEAK_DAMPING = 0.5


def _batch_size(m: int, n: int) -> int:
    return max(_ROWS_PER_UNIT * n, _LEAST_BATCH, min(m, _POOL) // _BATCHES)


def pays(problem: Problem, start: Solution) -> bool:
    """Whether there are rows enough for a minibatch to be cheaper than all of them."""
    return (m := problem.rows.shape[0]) >= 2 * _batch_size(m, len(start.weights))


def sweep(mover: Mover, start: Solution, noise: float = 0.0) -> Iterator[Solution]:
    """A run of steps whose rate falls to zero, yielding a refit a few times along the way.

    `noise` adds a random move of that many lengths to each step, falling with the rate.
    """
    problem, settings, space = mover.problem, mover.quiet, mover.space(start)
    size = _batch_size(problem.rows.shape[0], len(start.weights))
    pool = settings.sample(problem.rows, max(_POOL, 4 * size))
    x, current, reg = space.start, start, start.penalty
    whole = start
    momentum, squares = np.zeros_like(x), np.zeros(len(start.weights) + 1)
    for step in range(1, _STEPS + 1):
        batch = pool.sample(size, settings.rng).rows
        working = _working_problem(problem.but(kernel=space.kernel(x), reg=reg), batch, current)
        current = solve_ridge(
            working, space.centers(x), settings.inner(working, _TOLERANCE), current, space.wrt
        )
        gradient, lengths = space.gradient(x, current), space.lengths(x)
        momentum += (1 - _MOMENTUM) * (gradient - momentum)
        squares += (1 - _MEMORY) * (space.sizes(gradient, lengths) ** 2 - squares)
        usual = np.sqrt(squares / (1 - _MEMORY**step))
        cooling = min(1.0, 2 * (1 - step / _STEPS) + _LAST_RATE)
        rates = np.divide(cooling, usual, out=np.zeros_like(usual), where=usual > 0)
        factors = space.diagonal(x, _RATE * rates[:-1], _SCALE_RATE * rates[-1])
        x = x - factors * momentum / (1 - _MOMENTUM**step)
        if noise:
            space.centers(x)[:] += cooling**2 * noise * space.random_moves(x, settings.rng)
        if step % (_STEPS // _REFITS) == 0:
            near = current.but(reg=whole.reg, effective_reg=reg)
            current = whole = mover.refit(space.kernel(x), space.centers(x), near)
            reg = whole.penalty
            yield current


def _working_problem(problem: Problem, batch: Rows, current: Solution) -> Problem:
    """Least squares towards a damped gradient step, which has E's stationary points."""
    f = current.function().predict(batch.X)
    _, slopes, h = problem.loss._pointwise().evaluate(f, batch.y)
    weighted = batch.p[:, None] * h
    mean = float(weighted.sum()) / problem.k
    damping = 1.0
    if mean > 0:
        damping = max(_MEAN_DAMPING * mean, _PEAK_DAMPING * dot(weighted, h) / (problem.k * mean))
    rows = Rows(batch.X, f - slopes / damping, batch.weight, batch.unit)
    return problem.but(rows=rows, loss=Square(), reg=2 * problem.reg / damping, max_norm=None)
