"""Fourier transforms of kernels that depend on x - z alone."""

from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.arrays import as_real
from ..kernels import Kernel
from ..kernels._base import as_kernel


def fourier_transform(kernel: Kernel, frequencies: Any) -> Array:
    """``F k(w) = (2 pi)^(-d/2) integral k(t) exp(-i w.t) dt``, where ``K(x, z) = k(x - z)``.

    The norm is ``|f|^2 = (2 pi)^(-d/2) integral |F f(w)|^2 / F k(w) dw``, so the faster the
    transform falls, the more the penalty charges for high frequencies.

    Parameters
    ----------
    kernel : Gaussian, Exponential, Matern or LaplacianL1
        Or a sum or multiple of them. For any other, a ValueError says that it is not known.
    frequencies : array-like of shape (q, d)
        In radians per unit of X.

    Returns
    -------
    ndarray of shape (q,)

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.fourier_transform(rf.Exponential(), [[0.0], [1.0]]).round(4)
    array([0.7979, 0.3989])
    """
    frequencies = as_kernel(kernel)._points(as_real(frequencies, "frequencies"), "frequencies")
    # Logarithms, since in many dimensions the factors overflow long before their product.
    return np.asarray(np.exp(kernel._log_transform(frequencies)))
