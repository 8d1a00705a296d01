"""What is believed of a kernel's parameters before the rows are seen, in standard units."""

import math

import numpy as np

from .._linalg.dense import dot
from .._native.types import Array
from ..kernels import Kernel

#: The deviations: of a feature's log scale about the others', of their common level, of an entry
#: of a matrix in its steps, and of any other parameter about its start.
_APART, _LEVEL, _ENTRY, _OTHERS = 1.5, 2.0, 0.5, 2.0
#: A log scale counts as learned once it is this far from the others, and any other parameter once
#: it has moved by the second share of its deviation.
_LEARNED, _MOVED = 0.7, 0.25
#: About the likelihood's curvature for each row: in a scale that makes all of the distances, in
#: one that makes none of them, and in any other parameter.
_SHARP, _FLAT, _USUAL = 0.5, 0.01, 0.05


class Prior:
    """Beliefs about a move x from the `origin`, which has `count` parameters and then log regs.

    `steps` are for the entries of a matrix. Without them, each part of the kernel has d scales.
    """

    def __init__(
        self, kernel: Kernel, origin: Array, count: int, d: int, steps: Array | None
    ) -> None:
        self.steps, self._origin = np.ones(len(origin)), origin
        self._deviations = np.full(len(origin), _OTHERS)
        self._deviations[count:] = math.inf
        #: A row for each part of the kernel: the places of its scales.
        self._scales: Array = np.empty((0, 1), np.intp)
        if steps is None:
            self._scales = np.flatnonzero(kernel._is_scale).reshape(-1, d)
            self._deviations[self._scales] = math.inf
        else:
            self.steps[: len(steps)] = steps
            self._deviations[: len(steps)] = _ENTRY

    def _apart(self, x: Array) -> Array:
        logs = (self._origin + x)[self._scales]
        return np.asarray(logs - logs.mean(axis=1, keepdims=True))

    def price(self, x: Array) -> tuple[float, Array]:
        """Minus the log density, and its gradient."""
        pull = x / self._deviations**2
        apart, level = self._apart(x) / _APART, x[self._scales].mean(axis=1, keepdims=True) / _LEVEL
        price = (dot(x, pull) + dot(apart, apart) + dot(level, level)) / 2
        pull[self._scales] = apart / _APART + level / (_LEVEL * self._scales.shape[1])
        return price, pull

    def curvatures(self, x: Array) -> Array:
        """A scale matters in proportion to its feature's share of the squared distances."""
        found, shares = np.full(len(x), _USUAL), np.exp(-2 * self._apart(x))
        found[self._scales] = _FLAT + _SHARP * shares / shares.sum(axis=1, keepdims=True)
        return found

    def freedom(self, x: Array) -> float:
        """About how many parameters were fitted to the rows."""
        moves = _LEARNED * x / self._deviations / _MOVED
        return learned(self._apart(x)) + learned(moves)


def learned(apart: Array) -> float:
    """About how many of some log scales, which are this far from their mean, are their own."""
    return float(np.minimum((apart / _LEARNED) ** 2, 1).sum())
