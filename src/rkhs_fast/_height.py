"""The largest value of K(x, x), which turns a bound on a norm into one on every prediction."""

import math

import numpy as np

from ._gram import Kernel
from ._native import tiles
from .kernels import ScaledKernel


def sup_height(kernel: Kernel) -> float:
    """s^2, the supremum of K(x, x) over all x; inf if it has none, or none is known."""
    if not isinstance(kernel, ScaledKernel) or kernel._profile[0] == "polynomial":
        return math.inf
    at_zero = np.zeros((1, 1))  # every other profile is a function of a distance
    tiles.apply_profile(kernel._profile, at_zero)
    return float(at_zero[0, 0])
