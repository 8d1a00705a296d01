"""What the RKHS norm says about a function, and what a kernel says about a sample."""

from ._fourier import fourier_transform
from ._mercer import (
    MercerSpectrum,
    check_positive_semidefinite,
    effective_dimension,
    mercer_spectrum,
)
from ._smoothness import difference_bound, kernel_distance, lipschitz_bound, uniform_bound

__all__ = [
    "MercerSpectrum",
    "check_positive_semidefinite",
    "difference_bound",
    "effective_dimension",
    "fourier_transform",
    "kernel_distance",
    "lipschitz_bound",
    "mercer_spectrum",
    "uniform_bound",
]
