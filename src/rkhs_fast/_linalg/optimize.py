"""The two optimisers that SciPy lacks: many scalar minimisations side by side, and Adam."""

from collections.abc import Callable

import numpy as np

from .._native.types import Array

#: Enough steps to go out to 1e20, and then to follow an exponential's tail to its last digit.
_STEPS, _FURTHEST = 100, 1e20
#: A step is at most this many times as long as the last, and the first at most 1.
_GROWTH = 4
#: A search ends when Newton's step promises less than this share of the fall so far, or moves x by
#: less than this share of it.
_PRECISION = 1e-15
#: Adam's rates of decay, which are quicker than usual because a sweep is short.
_MOMENTUM, _MEMORY = 0.85, 0.95


def minima(
    terms: Callable[[Array], tuple[Array, Array, Array]], start: Array
) -> tuple[Array, Array, Array]:
    """Where each function is least, its value there, and whether that was found.

    `terms` gives values, slopes and curvatures. An infinite value marks a step that went too far.
    Newton's steps are kept inside a bracket, which is halved where they are slow.
    """
    x, (value, slope, bend) = start, terms(start)
    first, last = value, np.full(x.shape, 1 / _GROWTH)
    bound = np.copysign(np.inf, -slope)  # the minimum lies between x and this
    for _ in range(_STEPS):
        with np.errstate(all="ignore"):
            newton, width = abs(slope) / bend, abs(bound - x)
            found = (slope == 0) | (newton * abs(slope) <= _PRECISION * (first - value))
            found |= np.minimum(newton, width) <= _PRECISION * abs(x)
        if not (going := ~found & (abs(x) < _FURTHEST)).any():
            break
        inside = np.where((newton < width) & (newton < last / 2), newton, width / 2)
        last = np.where(going, np.where(width < np.inf, inside, np.fmin(newton, _GROWTH * last)), 0)
        trial = x - np.copysign(last, slope)
        there = terms(trial)
        taken = going & (there[0] < np.inf)
        passed = taken & (np.signbit(there[1]) != np.signbit(slope))
        bound = np.where(passed, x, np.where(going & ~taken, trial, bound))
        x, value, slope, bend = (
            np.where(taken, new, old)
            for new, old in zip((trial, *there), (x, value, slope, bend), strict=True)
        )
    return x, value, found


class Adam:
    """The running means of Adam (Kingma and Ba, 2015), for short runs of minibatch steps."""

    def __init__(self) -> None:
        self.steps, self._mean = 0, np.zeros(())
        #: The running mean square of the gradient's sizes.
        self.squares = np.zeros(())

    def update(self, gradient: Array, sizes: Array) -> tuple[Array, Array]:
        """The mean gradient, and the inverse root mean square of `sizes`. A step is their product.

        `sizes` holds the gradient's norm over each group of coordinates that shares one rate.
        """
        self.steps += 1
        self._mean = self._mean + (1 - _MOMENTUM) * (gradient - self._mean)
        self.squares = self.squares + (1 - _MEMORY) * (sizes**2 - self.squares)
        usual = np.sqrt(self.squares / (1 - _MEMORY**self.steps))
        inverse = np.divide(1, usual, out=np.zeros_like(usual), where=usual > 0)
        return self._mean / (1 - _MOMENTUM**self.steps), inverse
