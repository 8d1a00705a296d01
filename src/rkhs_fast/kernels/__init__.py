"""The built-in kernels, and the operations that combine them into new ones.

A kernel is an immutable value. Its ``length_scale`` divides the inputs, and is either one number or
one per feature (automatic relevance determination, ARD). In the formulas, x and z are already
divided by it, and r = ``|x - z|``.

Kernels nest to any depth: ``k1 + k2``, ``k1 * k2``, ``2.5 * k``, ``k.on(features)`` and
``Transformed(k, matrix)``.
"""

from ._algebra import (
    Amplified,
    Completed,
    Constant,
    Kernel,
    Product,
    Restricted,
    Spherical,
    Sum,
    Transformed,
)
from ._custom import CustomKernel
from ._profiles import (
    Exponential,
    Gaussian,
    InverseMultiquadric,
    LaplacianL1,
    Linear,
    Matern,
    Multiquadric,
    Periodic,
    Polyharmonic,
    Polynomial,
)

__all__ = [
    "Amplified",
    "Completed",
    "Constant",
    "CustomKernel",
    "Exponential",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "LaplacianL1",
    "Linear",
    "Matern",
    "Multiquadric",
    "Periodic",
    "Polyharmonic",
    "Polynomial",
    "Product",
    "Restricted",
    "Spherical",
    "Sum",
    "Transformed",
]

# Pickles name a class by its module. The public one stays valid if the class moves to another file.
for _name in __all__:
    globals()[_name].__module__ = __name__
