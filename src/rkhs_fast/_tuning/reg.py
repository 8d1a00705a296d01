"""The rule of reg="auto": the least error on a grid."""

from typing import Protocol

import numpy as np

from .._native.types import Array

#: reg over the kernel's height: from where rounding begins to where every model is a constant.
_GRID = np.logspace(-11, 2, 53)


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
