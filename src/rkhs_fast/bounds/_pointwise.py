"""From an excess to a bound on the difference in prediction at given points."""

import math
from typing import Any

import numpy as np

from .._exact.factorization import factorize
from .._native.types import Array
from .._runtime.arrays import check_features
from .._runtime.scalars import as_number
from ..kernels import Kernel
from ..losses import Loss, _as_loss
from ._design import Design, check_penalty

#: A posterior variance is a difference, whose rounding error is below this part of K(x, x).
_ROUNDING = 1e-12


def pointwise_distance(
    X: Any,
    X_new: Any,
    kernel: Kernel,
    *,
    reg: float,
    excess: float,
    loss: str | Loss = "square",
    sample_weight: Any = None,
) -> Array:
    """Bound ``|f(x) - g(x)|`` at each row x of `X_new`, for every f of this excess or less.

    The bound is ``sqrt(excess K(x, x) / reg)``, so it is finite for unbounded kernels too. For
    the square loss K(x, x) shrinks to a posterior variance, at the price of one factorisation,
    and some f attains the result. The problem has no intercept.

    Parameters
    ----------
    X, kernel, reg, loss, sample_weight
        The problem, as for :func:`rkhs_fast.fit_exact`.
    X_new : array-like or sparse matrix of shape (q, d)
    excess : float
        From a rate or a certificate.

    Returns
    -------
    ndarray of shape (q,)

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X_new = [[0.0], [99.0]]
    >>> rf.bounds.pointwise_distance([[0.0]], X_new, rf.Gaussian(), reg=0.01, excess=1.0).round(3)
    array([ 0.995, 10.   ])
    """
    reg = check_penalty(as_number(reg, "reg", at_least=0))
    gain = math.sqrt(as_number(excess, "excess", at_least=0) / reg)
    sample = Design.of_inputs(X, kernel, sample_weight)
    X_new = kernel._points(X_new, "X_new")
    check_features(X_new, "X_new", sample.X.shape[1], "X")
    heights = kernel._diagonal(X_new)
    if _as_loss(loss)._quadratic:
        variance = factorize(sample.X, kernel, noise=reg / sample.p).variance(X_new)
        heights = np.minimum(variance + _ROUNDING * heights, heights)
    return np.asarray(gain * np.sqrt(heights))
