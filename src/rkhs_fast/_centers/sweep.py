"""Cheap, noisy steps of the centres on minibatches, for the start of a fit.

Each step solves for the weights on a minibatch, then moves the centres by Adam with one rate per
unit. The minibatch's targets lie partway from the present function towards y, so the weights
remember earlier batches, and one least-squares step serves every loss.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from .._data import Problem, Rows, Solution
from .._linalg.dense import dot
from .._linalg.optimize import Adam
from .._solvers.weights.ridge import solve_ridge
from .._solvers.weights.solve import solve_work
from ..kernels import Kernel
from ..losses import Square
from .mover import Mover

#: A batch has enough rows to determine the weights, and more of many, which may be mostly noise.
_ROWS_PER_UNIT, _LEAST_BATCH, _BATCHES = 6, 1024, 24
#: A batch's weights need be no nearer its optimum than this share of E, being noisy anyway.
_TOLERANCE = 1e-6
#: The rate holds for at least two stages of this many steps. Each later stage doubles their number,
#: if they then cost no more than this many solves on all the rows, and the last lowered E enough.
_STAGE, _SOLVES = 40, 64
#: That is this share of it, or the second if the kernel is learned too, which gains for longer.
_WORTH, _WORTH_LEARNING = 0.1, 0.03
#: The rate then falls, over as many steps again, to this share of itself.
_LAST_RATE = 0.02
#: The share of the time left that a sweep may take. Early on, nothing gains more for its time.
_SHARE = 0.8
#: The largest step of a centre, in length scales, and of a length scale's logarithm.
_RATE, _SCALE_RATE = 0.38, 0.08
#: Batches are drawn from this many rows, which are read once.
_POOL = 1 << 18
#: Twice the mean curvature gives half of Newton's step, which averages out a batch's noise.
_MEAN_DAMPING = 2.0
#: Where a few rows hold all the curvature, this share of theirs keeps them from overshooting.
_PEAK_DAMPING = 0.5
_SQUARE = Square()


def _batch_size(m: int, n: int) -> int:
    return max(_ROWS_PER_UNIT * n, _LEAST_BATCH, min(m, _POOL) // _BATCHES)


def sweep_pays(problem: Problem, n: int) -> bool:
    """Whether there are rows enough for a minibatch to be cheaper than all of them."""
    return (m := problem.rows.shape[0]) >= 2 * _batch_size(m, n)


def sweep(
    mover: Mover, start: Solution, noise: float = 0.0, most_reg: float = math.inf
) -> Iterator[Solution]:
    """A run of steps whose rate falls to zero, yielding a refit on all the rows after each stage.

    `noise` adds a random move of that many lengths to each step, falling with the rate.
    """
    clock, steps = mover.clock.part(_SHARE / 2), _MinibatchSteps(mover, start, noise, most_reg)
    work = partial(solve_work, mover.problem.but(loss=_SQUARE), start.centers, len(start.weights))
    longest = 0 if noise else _SOLVES * work() / work(steps.size)
    worth = _WORTH_LEARNING if mover.plan.learn else _WORTH
    while True:
        before, count = steps.whole, max(steps.taken, _STAGE)
        yield steps.stage(1.0 for _ in range(count) if clock.left)
        gains = steps.whole.objective < (1 - worth) * before.objective
        if not clock.left or not (steps.taken == _STAGE or (gains and 2 * steps.taken <= longest)):
            break
    for rates in np.array_split(np.linspace(1, _LAST_RATE, steps.taken), 2):
        yield steps.stage(rates)


class _MinibatchSteps:
    def __init__(self, mover: Mover, start: Solution, noise: float, most_reg: float) -> None:
        self._mover, self._noise, self._most_reg = mover, noise, most_reg
        self._space = space = mover.space(start)
        self.size = _batch_size(mover.problem.rows.shape[0], len(start.weights))
        self._settings = settings = mover.quiet.inner(mover.problem, _TOLERANCE)
        pool = settings.sample(mover.problem.rows, max(_POOL, 4 * self.size))
        self._batches = pool.batches(self.size, settings.rng)
        self._x, self.whole, self._adam = space.start, start, Adam()

    @property
    def taken(self) -> int:
        return self._adam.steps

    def stage(self, rates: Iterable[float]) -> Solution:
        """A step at each share of the full rate, and a refit, which may also correct reg."""
        space, current, reg = self._space, self.whole, self.whole.penalty
        for rate in rates:
            self._mover.clock.check()
            current = self._step(current, reg, rate)
        near = current.but(reg=self.whole.reg, effective_reg=reg)
        kernel, centers = space.kernel(self._x), space.centers(self._x)
        self.whole = self._mover.roughly(kernel, centers, near, self._most_reg)
        return self.whole

    def _step(self, current: Solution, reg: float, share: float) -> Solution:
        space, x, settings = self._space, self._x, self._settings
        working = _working(self._mover.problem, next(self._batches), current, space.kernel(x), reg)
        current = solve_ridge(working, space.centers(x), settings, current, space.wrt)
        gradient = space.gradient(x, current)
        mean, rates = self._adam.update(gradient, space.sizes(gradient, space.lengths(x)))
        self._x = x - share * mean * space.diagonal(x, _RATE * rates[:-1], _SCALE_RATE * rates[-1])
        if self._noise:
            self._x = space.shaken(self._x, share**2 * self._noise, settings.rng)
        return current


def _working(
    problem: Problem, batch: Rows, current: Solution, kernel: Kernel, reg: float
) -> Problem:
    """Least squares towards a damped gradient step, which has E's stationary points."""
    columns = current.kernel._columns(current.centers)
    f = columns.product(batch.X, current.weights) + current.intercept
    _, slopes, h = problem.loss._pointwise().evaluate(f, batch.y)
    weighted = batch.p[:, None] * h
    mean = float(weighted.sum()) / problem.k
    damping = 1.0
    if mean > 0:
        damping = max(_MEAN_DAMPING * mean, _PEAK_DAMPING * dot(weighted, h) / (problem.k * mean))
    rows = Rows(batch.X, f - slopes / damping, batch.weight, batch.unit)
    return problem.but(rows=rows, kernel=kernel, loss=_SQUARE, reg=2 * reg / damping, max_norm=None)
