"""What the RKHS norm says about a function, and what a kernel says about a sample."""

from ._smoothness import (
    difference_bound,
    fourier_transform,
    kernel_distance,
    lipschitz_bound,
    uniform_bound,
)
from ._spectrum import (
    MercerSpectrum,
    check_positive_semidefinite,
    effective_dimension,
    mercer_spectrum,
)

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
