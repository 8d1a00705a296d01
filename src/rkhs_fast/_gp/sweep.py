"""Cheap, noisy steps of a bound's prior on minibatches, before those on all the rows."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from .._native.types import Array
from .._problem import Settings
from .evidence import Evidence
from .space import Prior, Space

#: A batch has this many rows for each centre, so that the mean fits little of its noise. Fewer
#: than the second number would save little beside a step's fixed costs.
_ROWS_PER_UNIT, _LEAST_BATCH = 6, 1024
#: There is a sweep if the rows fill this many batches. It reads at most the second number, once.
_FEWEST_BATCHES, _MOST_BATCHES = 3, 20
#: Its steps, over which the rate falls to this share of itself.
_STEPS, _LAST_RATE = 60, 0.1
#: The first step of a parameter's logarithm, and of a centre's coordinate in lengths.
_RATE, _CENTER_RATE = 0.1, 0.1
#: Adam's rates of decay, which are quicker than usual because a sweep is short.
_MOMENTUM, _MEMORY = 0.8, 0.95
#: No curvature is taken to be below this share of the mean, since it is an estimate.
_FLATTEST = 0.05


def swept(evidence: Evidence, start: Prior, settings: Settings) -> tuple[Prior, Array | float]:
    """The end of a run of Adam if its bound on all the rows is the higher, or else the start.

    With it comes a multiple of the bound's curvature in each entry of its `Space`, for which the
    mean square of the batches' gradients stands. A centre far from most rows has little of both.
    """
    assert start.centers is not None
    rows, space = evidence.problem.rows, Space(start, evidence.learned, evidence.typical)
    size = max(_ROWS_PER_UNIT * start.centers.shape[0], _LEAST_BATCH)
    if rows.shape[0] < _FEWEST_BATCHES * size or "centers" not in space.wrt:
        return start, 1.0
    batches = rows.sample(_MOST_BATCHES * size, settings.rng).rows.batches(size, settings.rng)
    rates, (x, momentum, squares) = space.rates(_RATE, _CENTER_RATE), np.zeros((3, space.size))
    with suppress(ValueError, OverflowError):  # a point that fails ends only the sweep
        for taken, share in enumerate(np.linspace(1, _LAST_RATE, _STEPS), 1):
            gradient = replace(evidence, batch=next(batches)).point(space, x).gradient
            momentum += (1 - _MOMENTUM) * (gradient - momentum)
            squares += (1 - _MEMORY) * (gradient**2 - squares)
            usual = np.sqrt(squares / (1 - _MEMORY**taken)) * (1 - _MOMENTUM**taken)
            x = x - share * rates * momentum / np.where(usual > 0, usual, 1)
        if evidence(end := space.prior(x)) > evidence(start) and squares.any():
            return end, squares / squares.mean() + _FLATTEST
    return start, 1.0
