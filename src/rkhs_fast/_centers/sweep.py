"""The sweep: cheap, stochastic steps of the centres on minibatches, for the start of a fit.

Each step solves for the weights on a minibatch, then moves the centres by Adam (Kingma and Ba,
2015) with one learning rate per unit. The minibatch's targets lie partway from the present function
towards y, so the weights remember earlier batches, and one least-squares step serves every loss.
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

#: A batch has at least this many rows for each unit, which is enough to determine the weights.
_ROWS_PER_UNIT = 6
_MIN_BATCH_ROWS = 1024
#: Batches are drawn from a pool of this many rows, which is read once.
_POOL_ROWS = 1 << 18
#: The pool makes at most this many batches. Large data may be mostly noise, and need large batches.
_MAX_BATCHES = 24
#: A batch's weights are noisy anyway, so their E need be no nearer its minimum than this share.
_BATCH_TOLERANCE = 1e-6

#: The learning rate is constant for at least two stages of this many steps. Each later stage
#: doubles the number of steps so far.
_STAGE_STEPS = 40
#: The steps are doubled only if they then cost no more than this many solves on all the rows.
_MAX_COST = 64
#: The steps are doubled only if the last stage lowered E by this share of it.
_MIN_STAGE_GAIN = 0.1
#: A smaller gain suffices if the kernel is learned too, since such a fit goes on gaining for
#: longer.
_MIN_STAGE_GAIN_LEARNING = 0.03
#: After the constant stages, the rate falls to this share of itself over as many steps again.
_FINAL_RATE_SHARE = 0.02
#: A sweep may take this share of the time left. Early in a fit, nothing gains more for its time.
_MAX_TIME_SHARE = 0.8

#: A centre moves by at most this many length scales in a step.
_CENTER_RATE = 0.38
#: The logarithm of a length scale moves by at most this much in a step.
_SCALE_RATE = 0.08
#: Twice the mean curvature gives half of Newton's step, which averages out a batch's noise.
_MEAN_DAMPING = 2.0
#: Where a few rows hold all the curvature, damping by this share of theirs prevents overshooting.
_PEAK_DAMPING = 0.5
_SQUARE = Square()


def sweep(
    mover: Mover, start: Solution, noise: float = 0.0, max_reg: float = math.inf
) -> Iterator[Solution]:
    """Take stages of steps at a constant and then a falling rate, yielding a refit after each.

    The refits are on all the rows, and choose a reg of at most `max_reg`. `noise` adds a random
    move of that many `Coordinates.lengths` to each step, which falls with the rate.
    """
    clock = mover.clock.part(_MAX_TIME_SHARE / 2)  # the falling rate takes the other half
    steps = _MinibatchSteps(mover, start, noise, max_reg)
    work = partial(solve_work, mover.problem.but(loss=_SQUARE), start.centers, len(start.weights))
    max_steps = 0 if noise else _MAX_COST * work() / work(steps.size)
    min_gain = _MIN_STAGE_GAIN_LEARNING if mover.plan.learn else _MIN_STAGE_GAIN
    while True:
        before, count = steps.full_fit, max(steps.taken, _STAGE_STEPS)
        yield steps.stage(1.0 for _ in range(count) if clock.left)
        gains = steps.full_fit.objective < (1 - min_gain) * before.objective
        if not clock.left or not (
            steps.taken == _STAGE_STEPS or (gains and 2 * steps.taken <= max_steps)
        ):
            break
    for rates in np.array_split(np.linspace(1, _FINAL_RATE_SHARE, steps.taken), 2):
        yield steps.stage(rates)


def sweep_pays(problem: Problem, n: int) -> bool:
    """Whether there are rows enough for a minibatch to be cheaper than all of them."""
    return (m := problem.rows.shape[0]) >= 2 * _batch_size(m, n)


def _batch_size(m: int, n: int) -> int:
    return max(_ROWS_PER_UNIT * n, _MIN_BATCH_ROWS, min(m, _POOL_ROWS) // _MAX_BATCHES)


class _MinibatchSteps:
    """The state of a sweep. `full_fit` is its latest solution on all the rows."""

    def __init__(self, mover: Mover, start: Solution, noise: float, max_reg: float) -> None:
        self._mover, self._noise, self._max_reg = mover, noise, max_reg
        self._space = space = mover.space(start)
        self.size = _batch_size(mover.problem.rows.shape[0], len(start.weights))
        self._settings = settings = mover.inner_settings.inner(mover.problem, _BATCH_TOLERANCE)
        pool = settings.sample(mover.problem.rows, max(_POOL_ROWS, 4 * self.size))
        self._batches = pool.batches(self.size, settings.rng)
        self._x = space.start
        self.full_fit = start
        self._adam = Adam()

    @property
    def taken(self) -> int:
        return self._adam.steps

    def stage(self, rates: Iterable[float]) -> Solution:
        """Step at each of these shares of the full rate, and then refit, which may change reg."""
        space, current, reg = self._space, self.full_fit, self.full_fit.penalty
        for rate in rates:
            self._mover.clock.check()
            current = self._step(current, reg, rate)
        near = current.but(reg=self.full_fit.reg, effective_reg=reg)
        kernel, centers = space.kernel(self._x), space.centers(self._x)
        self.full_fit = self._mover.refit_approximately(kernel, centers, near, self._max_reg)
        return self.full_fit

    def _step(self, current: Solution, reg: float, share: float) -> Solution:
        space, x, settings = self._space, self._x, self._settings
        working = _working_problem(
            self._mover.problem, next(self._batches), current, space.kernel(x), reg
        )
        current = solve_ridge(working, space.centers(x), settings, current, space.wrt)
        gradient = space.gradient(x, current)
        mean, rates = self._adam.update(gradient, space.sizes(gradient, space.lengths(x)))
        self._x = x - share * mean * space.diagonal(
            x, _CENTER_RATE * rates[:-1], _SCALE_RATE * rates[-1]
        )
        if self._noise:
            self._x = space.perturbed(self._x, share**2 * self._noise, settings.rng)
        return current


def _working_problem(
    problem: Problem, batch: Rows, current: Solution, kernel: Kernel, reg: float
) -> Problem:
    """The least-squares problem of one batch, whose targets are a damped gradient step from f.

    It has the same stationary points as E.
    """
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
