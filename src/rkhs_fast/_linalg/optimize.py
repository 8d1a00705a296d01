"""Two optimisers that SciPy lacks: a safeguarded Newton's method for many scalars, and Adam."""

from collections.abc import Callable

import numpy as np

from .._native.types import Array

#: This is enough to go out to `_MAX_ABS_X`, and then follow an exponential's tail to its last
#: digit.
_MAX_STEPS = 100
#: A search gives up when |x| reaches this.
_MAX_ABS_X = 1e20
#: Until the minimum is bracketed, a step is at most this many times as long as the one before it.
#: The first step is at most 1.
_MAX_STEP_GROWTH = 4
#: A search ends when Newton's step promises less than this share of the decrease so far, or moves x
#: by less than this share of |x|.
_TOLERANCE = 1e-15
#: Adam's mean gradient decays at this rate. Both rates are quicker than usual, as runs are short.
_BETA1 = 0.85
#: Adam's mean squared gradient decays at this rate.
_BETA2 = 0.95


def minima(
    terms: Callable[[Array], tuple[Array, Array, Array]], start: Array
) -> tuple[Array, Array, Array]:
    """Minimise many convex functions of one variable side by side.

    The result holds each function's minimiser, its value there, and whether the search converged.
    `terms(x)` gives the values, slopes and curvatures, where an infinite value marks a step that
    went too far. Newton's steps are kept inside a bracket, which is bisected where they are slow.
    """
    x = start
    value, slope, curvature = terms(start)
    initial_value = value
    step = np.full(x.shape, 1 / _MAX_STEP_GROWTH)
    bound = np.copysign(np.inf, -slope)  # the minimum lies between x and this
    for _ in range(_MAX_STEPS):
        with np.errstate(all="ignore"):
            newton, width = abs(slope) / curvature, abs(bound - x)
            found = (slope == 0) | (newton * abs(slope) <= _TOLERANCE * (initial_value - value))
            found |= np.minimum(newton, width) <= _TOLERANCE * abs(x)
        if not (active := ~found & (abs(x) < _MAX_ABS_X)).any():
            break
        inside = np.where((newton < width) & (newton < step / 2), newton, width / 2)
        step = np.where(
            active, np.where(width < np.inf, inside, np.fmin(newton, _MAX_STEP_GROWTH * step)), 0
        )
        trial = x - np.copysign(step, slope)
        there = terms(trial)
        taken = active & (there[0] < np.inf)
        passed = taken & (np.signbit(there[1]) != np.signbit(slope))
        bound = np.where(passed, x, np.where(active & ~taken, trial, bound))
        x, value, slope, curvature = (
            np.where(taken, new, old)
            for new, old in zip((trial, *there), (x, value, slope, curvature), strict=True)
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
        self._mean = self._mean + (1 - _BETA1) * (gradient - self._mean)
        self.squares = self.squares + (1 - _BETA2) * (sizes**2 - self.squares)
        rms = np.sqrt(self.squares / (1 - _BETA2**self.steps))
        inverse = np.divide(1, rms, out=np.zeros_like(rms), where=rms > 0)
        return self._mean / (1 - _BETA1**self.steps), inverse
