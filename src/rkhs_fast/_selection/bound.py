"""The variational lower bound on the likelihood of a process with inducing points (Titsias, 2009).

`VariationalBound` lets the learner maximise the bound in place of the exact likelihood.
`minibatch_start` finds a start for that search with Adam (Kingma and Ba, 2015).
"""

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
#: A smaller batch would save little beside the fixed costs of a step.
_MIN_BATCH_ROWS = 1024
#: Adam runs only if the rows fill this many batches.
_MIN_BATCHES = 3
#: At most this many batches of rows are read, once, and Adam reuses them.
_MAX_BATCHES = 20
_ADAM_STEPS = 60
#: This is the first step of a parameter's logarithm, and of a centre's coordinate in length scales.
_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class VariationalBound:
    """The only term of a likelihood, on all of a problem's rows or on a `batch` that stands in."""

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


def minibatch_start(
    space: ParameterSpace, bound: VariationalBound, rng: np.random.Generator
) -> tuple[Hypothesis, Array]:
    """Run Adam on minibatches. Returns its end if that has the higher bound, or else the start.

    The second result is proportional to the curvature along each entry of the space. The mean
    square of the batches' gradients stands in for the curvature, since a centre far from most rows
    has little of either.
    """
    start, rows, likelihood = space.start, bound.problem.rows, space.likelihood
    size = max(_ROWS_PER_UNIT * start.centers.shape[0], _MIN_BATCH_ROWS)
    ones = np.ones(space.size)
    if rows.shape[0] < _MIN_BATCHES * size or "centers" not in space.wrt:
        return start, ones
    batches = rows.sample(_MAX_BATCHES * size, rng).rows.batches(size, rng)
    rates, x, adam = _LEARNING_RATE * ones, np.zeros(space.size), Adam()
    rates[space.centers] /= len(start.centers) ** 0.5
    with suppress(ValueError, OverflowError):  # a point that fails ends only this run of Adam
        for share in np.linspace(1, 0.1, _ADAM_STEPS):
            some = replace(likelihood, terms=[replace(bound, batch=next(batches))])
            gradient = space.point(x, some).gradient
            mean, inverse = adam.update(gradient, gradient)
            x = x - share * rates * mean * inverse
        end = likelihood(space.hypothesis(x))
        if end.log_likelihood > likelihood(start).log_likelihood and adam.squares.any():
            return end, adam.squares / adam.squares.mean() + 0.05
    return start, ones
