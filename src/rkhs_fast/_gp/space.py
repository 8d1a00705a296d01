"""A prior as one vector, in which a step of 1 is of moderate size whatever the data's units."""

import math
from typing import NamedTuple

import numpy as np

from .._linalg.dense import dot
from .._native.types import Array, Points
from ..kernels import Kernel
from ..kernels._starts import natural_steps, spreads
from .posterior import NUGGET

#: A parameter is pulled back once it is this many steps from its start: a factor of 1e10.
_REACH = 23.0
#: The noise is at most about this multiple of K(x, x), where the kernel has ceased to matter.
_LOUDEST = 1e8
#: A centre's step is this many lengths, times the root of the number of centres. Each holds only
#: its share of the rows, so the bound bends that much less in it than in a parameter.
_CENTER_STEP = 1.0
#: Along a feature that hardly matters, a length counts as at most this many of its spreads.
_LONGEST = 2.0


class Prior(NamedTuple):
    """`ratio` is a learned noise over the mean of K(x, x). No centres means all rows."""

    kernel: Kernel
    ratio: float
    centers: Points | None = None


class Space:
    """The parameters if they are `learned`, the ratio's logarithm, and any centres that can move.

    The start is 0. `points` are typical rows, and `quietest` is the least ratio.
    """

    def __init__(
        self, start: Prior, learned: bool, points: Points, quietest: float = NUGGET
    ) -> None:
        self._start, (kernel, ratio, centers) = start, start
        self._origin, self.wrt = kernel.parameters, ["parameters"] * learned
        self._steps = reach = self._lengths = np.empty(0)
        if learned:
            self._steps = natural_steps(kernel, points)
            reach = _REACH / np.where(kernel._is_scale, self._steps, 1)  # a period's are small
        self._low = np.append(-reach, math.log(quietest / ratio))
        self._high = np.append(reach, math.log(_LOUDEST / ratio))
        if kernel._differentiable and isinstance(centers, np.ndarray):
            lengths = np.minimum(kernel._lengths(centers.shape[1]), _LONGEST * spreads(points))
            self._lengths = np.full(centers.shape, _CENTER_STEP * len(centers) ** 0.5 * lengths)
            self.wrt.append("centers")
        self.size = len(self._low) + self._lengths.size

    def prior(self, x: Array) -> Prior:
        (kernel, ratio, centers), count = self._start, len(self._steps)
        if count:
            kernel = kernel.with_parameters(self._origin + self._steps * x[:count])
        if centers is not None and self._lengths.size:
            centers = centers + self._lengths * x[count + 1 :].reshape(self._lengths.shape)
        return Prior(kernel, ratio * math.exp(x[count]), centers)

    def gradient(self, d_parameters: Array, d_log_ratio: float, d_centers: Array | None) -> Array:
        moved = np.empty(0) if d_centers is None else (self._lengths * d_centers).ravel()
        return np.concatenate([self._steps * d_parameters, [d_log_ratio], moved])

    def rates(self, parameter: float, center: float) -> Array:
        """For each entry, this many of a parameter's steps, or of a centre's lengths."""
        rates = np.full(self.size, parameter)
        if self._lengths.size:
            rates[len(self._low) :] = center / (_CENTER_STEP * len(self._lengths) ** 0.5)
        return rates

    def barrier(self, x: Array) -> tuple[float, Array]:
        """A price for each target of leaving the bounds, and its gradient.

        It outgrows the evidence within half a step. Clipping instead would leave flat ground, from
        which no gradient leads back.
        """
        excess, bounded = np.zeros(self.size), x[: len(self._low)]
        excess[: len(bounded)] = bounded - bounded.clip(self._low, self._high)
        return dot(excess, excess) / 2, excess
