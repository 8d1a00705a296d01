"""Fourier transforms of kernels that depend on x - z alone."""

import math
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.arrays import as_real
from ..kernels import Exponential, Gaussian, Kernel, LaplacianL1, Matern
from ..kernels._base import as_kernel


def fourier_transform(kernel: Kernel, frequencies: Any) -> Array:
    """``F k(w) = (2 pi)^(-d/2) integral k(t) exp(-i w.t) dt``, where ``K(x, z) = k(x - z)``.

    The norm is ``|f|^2 = (2 pi)^(-d/2) integral |F f(w)|^2 / F k(w) dw``, so the faster the
    transform falls, the more the penalty charges for high frequencies.

    Parameters
    ----------
    kernel : Gaussian, Exponential, Matern or LaplacianL1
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
    if not isinstance(kernel, Gaussian | Exponential | Matern | LaplacianL1):
        raise ValueError(
            "the Fourier transform is available for Gaussian, Exponential, Matern and "
            f"LaplacianL1 kernels, got {type(as_kernel(kernel)).__name__}"
        )
    frequencies = kernel._points(as_real(frequencies, "frequencies"), "frequencies")
    scales = kernel._lengths(d := frequencies.shape[1])
    squares = (frequencies * scales) ** 2
    # Logarithms, since in many dimensions the factors overflow long before their product.
    if isinstance(kernel, Gaussian):
        log = -squares.sum(axis=1) / 2
    elif isinstance(kernel, LaplacianL1):
        log = _log_matern(squares, 0.5, 1).sum(axis=1)
    else:
        log = _log_matern(squares.sum(axis=1), kernel.nu if isinstance(kernel, Matern) else 0.5, d)
    return np.asarray(np.exp(log + np.log(scales).sum()))


def _log_matern(squares: Array, nu: float, d: int) -> Array:
    """Of nu^(-d/2) Gamma(nu + d/2) / Gamma(nu) (1 + |w|^2 / (2 nu))^-(nu + d/2)."""
    constant = math.lgamma(nu + d / 2) - math.lgamma(nu) - d / 2 * math.log(nu)
    return np.asarray(constant - (nu + d / 2) * np.log1p(squares / (2 * nu)))
