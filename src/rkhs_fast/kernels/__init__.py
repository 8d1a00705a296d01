"""Kernels.

A kernel is a frozen value. Its ``length_scale``, one number or one per feature, divides the
inputs; in the formulas x and z are already divided, and r = ``|x - z|``.
"""

from ._base import Kernel
from ._custom import CustomKernel
from ._profiles import (
    Exponential,
    Gaussian,
    InverseMultiquadric,
    LaplacianL1,
    Linear,
    Matern,
    Polynomial,
)

__all__ = [
    "CustomKernel",
    "Exponential",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "LaplacianL1",
    "Linear",
    "Matern",
    "Polynomial",
]
