"""The rule of reg="auto": the least error on a grid."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem, Solution
from .._weights.spectrum import Spectrum

#: The least reg, over the kernel's height, to which a search lets the kernel adapt. Float64 still
#: solves such a problem well.
LEAST_REG = 1e-10
#: The most, at which every model is a constant.
MOST_REG = 100.0
#: The ratio of neighbours on the grid.
REG_STEP = 10**0.25


class LeftOutPath(Protocol):
    """The solutions of one square-loss problem at every reg."""

    scale: float  # the mean of K(x, x), or of the part that the centres explain

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output."""


def default_regs(scale: float) -> Array:
    """From where rounding begins to `MOST_REG`."""
    return np.asarray(scale * np.logspace(-11, 2, 53))


def least_error_reg(regs: Array, errors: Array, slack: float = 0.0) -> float:
    """The largest reg whose error, summed over outputs, is within `slack` of the least."""
    totals = errors.sum(axis=1)
    return float(regs[totals <= totals.min() * (1 + slack)].max())


def best_reg(path: LeftOutPath, slack: float = 0.0) -> float:
    regs = default_regs(path.scale)
    return least_error_reg(regs, path.loo_error(regs), slack)


def left_out_reg(
    problem: Problem, centers: Points, _: Solution | None, slack: float = 0.0
) -> float:
    """For a plan's `choose_reg`."""
    return best_reg(Spectrum(problem, centers), slack)


def descend_grid(is_better: Callable[[int, int], bool], stride: int = 1) -> int:
    """The same rule where each place on a grid costs a fit: from 0, go on while the next is better.

    Higher places are tried first.
    """
    place = 0
    for direction in (stride, -stride):
        while is_better(place + direction, place):
            place += direction
        if place:
            break
    return place
