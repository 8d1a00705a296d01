"""Learning a process of n inducing points by Titsias's lower bound on the likelihood."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._data import Problem, Rows
from .._gp.posterior import Posterior
from .._gp.variational import variational_posterior
from .._linalg.optimize import Adam
from .._native.types import Array
from ..kernels import Kernel
from .learner import ParameterSpace
from .likelihood import Hypothesis

#: A batch has this many rows for each centre, so that the mean fits little of its noise.
_ROWS_PER_UNIT = 6
#: Fewer rows would save little beside a step's fixed costs.
_LEAST_BATCH = 1024
#: There is a sweep if the rows fill this many batches.
_FEWEST_BATCHES = 3
#: It reads at most this many, once.
_MOST_BATCHES = 20
_STEPS = 60
#: The first step of a parameter's logarithm, and of a centre's coordinate in lengths.
_RATE = 0.1


@dataclass(frozen=True)
class VariationalBound:
    """The one term of a likelihood, for all of a problem's rows. A `batch` may stand for those."""

    problem: Problem
    batch: Rows | None = None
    weights: Any = 1.0

    def posterior(self, kernel: Kernel, noise: Array, centers: Any, outputs: Array) -> Posterior:
        problem, batch = self.problem.but(kernel=kernel), self.batch
        if not outputs.all():
            places, (mean, variance, low, high) = np.flatnonzero(outputs), problem.moments
            own = type(problem.moments)(mean[places], variance[places], low[places], high[places])
            rows, batch = problem.rows.picked(places), batch and batch.picked(places)
            problem = problem.but(rows=rows, moments=own, outputs=places.shape, target_names=None)
        return variational_posterior(problem, centers, float(noise), for_gradient=True, batch=batch)


def swept(
    space: ParameterSpace, bound: VariationalBound, rng: np.random.Generator
) -> tuple[Hypothesis, Array]:
    """The end of a run of Adam on minibatches, if its bound is the higher, or else the start.

    With it comes a multiple of the curvature in each entry of the space, for which the mean square
    of the batches' gradients stands. A centre far from most rows has little of both.
    """
    start, rows, likelihood = space.start, bound.problem.rows, space.likelihood
    size, alike = max(_ROWS_PER_UNIT * start.centers.shape[0], _LEAST_BATCH), np.ones(space.size)
    if rows.shape[0] < _FEWEST_BATCHES * size or "centers" not in space.wrt:
        return start, alike
    batches = rows.sample(_MOST_BATCHES * size, rng).rows.batches(size, rng)
    rates, x, adam = _RATE * alike, np.zeros(space.size), Adam()
    rates[space.centers] /= len(start.centers) ** 0.5
    with suppress(ValueError, OverflowError):  # a point that fails ends only the sweep
        for share in np.linspace(1, 0.1, _STEPS):
            some = replace(likelihood, terms=[replace(bound, batch=next(batches))])
            gradient = space.point(x, some).gradient
            mean, inverse = adam.update(gradient, gradient)
            x = x - share * rates * mean * inverse
        end = likelihood(space.hypothesis(x))
        if end.log_likelihood > likelihood(start).log_likelihood and adam.squares.any():
            return end, adam.squares / adam.squares.mean() + 0.05
    return start, alike
