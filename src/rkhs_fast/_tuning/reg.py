"""The rule of reg="auto": the least error on a grid."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem, Solution
from .._weights.spectrum import Spectrum

#: reg over the kernel's height: from where rounding begins to where every model is a constant.
_GRID = np.logspace(-11, 2, 53)
#: The least reg, over the kernel's height, to which a search lets the kernel adapt. Float64 still
#: solves such a problem well.
LEAST_REG = 1e-10
#: A step along a grid must bring the error below this share.
_BETTER = 0.999


class Path(Protocol):
    """The solutions of one square-loss problem at every reg."""

    scale: float  # the mean of K(x, x), or of the part that the centres explain

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output."""


def default_regs(scale: float) -> Array:
    return np.asarray(scale * _GRID)


def least(regs: Array, errors: Array, slack: float = 0.0) -> float:
    """The largest reg whose error, summed over outputs, is within `slack` of the least."""
    totals = errors.sum(axis=1)
    return float(regs[totals <= totals.min() * (1 + slack)].max())


def best_reg(path: Path, slack: float = 0.0) -> float:
    regs = default_regs(path.scale)
    return least(regs, path.loo_error(regs), slack)


def left_out_reg(
    problem: Problem, centers: Points, _: Solution | None, slack: float = 0.0
) -> float:
    """For a plan's `choose_reg`."""
    return best_reg(Spectrum(problem, centers), slack)


def nearest(reg: float, scale: float) -> int:
    """The place in `default_regs` that is nearest to a reg."""
    return int(np.abs(np.log(_GRID) - np.log(max(reg / scale, _GRID[0]))).argmin())


def walk(error: Callable[[int], float], start: int, low: int, high: int, stride: int = 1) -> int:
    """The same rule where each place on a grid costs a fit: go on while the error clearly falls.

    Higher places are tried first, and keep a tie.
    """
    place = start
    for direction in (stride, -stride):
        while low <= place + direction <= high and error(place + direction) < _BETTER * error(
            place
        ):
            place += direction
        if place != start:
            break
    return place
