"""How the RKHS norm limits the size of a function and how fast it can vary.

The bounds follow from the reproducing property f(x) = <f, K(., x)> and the Cauchy-Schwarz
inequality. The norm does not count a polynomial trend, so the trend's own part is added to each
bound. The kernel's Fourier transform shows the same limits, frequency by frequency.
"""

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from .._model import KernelModel, as_model
from .._native.types import Array
from .._runtime import arrays, memory
from .._runtime.arrays import as_real
from ..bounds._inputs import times, unwrap
from ..kernels import Kernel
from ..kernels._base import as_kernel
from ..kernels._gram import as_pair

#: Rounding may change K(x, x) - 2 K(x, z) + K(z, z) by this share of K(x, x) + K(z, z).
_ROUNDING_ALLOWANCE = 1e-14


def kernel_distance(kernel: Kernel, X: Any, Z: Any = None) -> Array:
    """``sqrt(K(x, x) - 2 K(x, z) + K(z, z))``: the RKHS distance between the units at x and z.

    It keeps its relative accuracy for close points, except with a polynomial of degree above 1,
    a periodic, nested or custom kernel, or sparse points, where the absolute error is near
    ``1e-8 sqrt(K(x, x))``.

    Parameters
    ----------
    kernel : Kernel
    X : array-like or sparse matrix of shape (m, d)
    Z : array-like or sparse matrix of shape (n, d), optional
        By default X.

    Returns
    -------
    ndarray of shape (m, n)

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.kernel_distance(rf.Linear(), [[0.0, 0.0]], [[3.0, 4.0]])
    array([[5.]])
    """
    return _distances(_definite(as_kernel(kernel)), X, Z, 0.0)


def difference_bound(model: KernelModel, X: Any, Z: Any = None) -> Array:
    """Bound ``|f(x) - f(z)|`` for each pair of rows: the norm times :func:`kernel_distance`.

    With several outputs, this and the other bounds are on the Euclidean norm over the outputs. Each
    adds the part of a polynomial trend, if the model has one.

    Parameters
    ----------
    model : KernelModel
    X : array-like or sparse matrix of shape (m, d)
    Z : array-like or sparse matrix of shape (n, d), optional
        By default X.

    Returns
    -------
    ndarray of shape (m, n)

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.KernelModel(rf.Linear(), [[1.0]], [2.0])
    >>> rf.theory.difference_bound(model, [[0.0]], [[1.0], [3.0]])
    array([[2., 6.]])
    """
    X, Z = as_model(model, "model")._ordered(X), model._ordered(Z, "Z")
    bounds = times(
        model.rkhs_norm(), _distances(_definite(model.kernel), X, Z, _ROUNDING_ALLOWANCE)
    )
    if model.trend is not None:
        at_X, at_Z = (
            model.trend._values(model._queries(each)) for each in (X, X if Z is None else Z)
        )
        bounds += cdist(at_X, at_Z)
    return bounds


def lipschitz_bound(model: KernelModel) -> float:
    """A constant L, from the norm alone, with ``|f(x) - f(z)| <= L |x - z|`` for all x and z.

    The distance is Euclidean, in the units of X. The result is inf where the norm sets no such
    limit, or none is known: for a kernel with a cusp, a polynomial of degree above 1, a custom
    kernel, a nested kernel with such a part, or a product with a linear one, and for a trend of
    degree above 1.

    Parameters
    ----------
    model : KernelModel

    Returns
    -------
    float

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.lipschitz_bound(rf.KernelModel(rf.Gaussian(length_scale=2.0), [[0.0]], [3.0]))
    1.5
    """
    norm, trend = as_model(model, "model").rkhs_norm(), model.trend
    bound = float(times(norm, _definite(model.kernel)._lipschitz))
    if trend is None:
        return bound
    if trend.degree > 1:
        return math.inf
    slopes = np.einsum("dr,ro->do", trend.axes, arrays.as_matrix(trend.coefficients))
    return bound + float(np.linalg.norm(slopes, 2))


def uniform_bound(model: KernelModel, X: Any = None) -> Any:
    """Bound the model's distance from its intercept, by ``sqrt(K(x, x))`` times its norm.

    Parameters
    ----------
    model : KernelModel
    X : array-like or sparse matrix of shape (q, d), optional
        Gives one bound for each row. Without it the result is one number for all inputs, which
        is inf for linear, polynomial and custom kernels, for those with such a part, and with a
        polynomial trend.

    Returns
    -------
    float, or ndarray of shape (q,) if X is given

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.uniform_bound(rf.KernelModel(rf.Gaussian(), [[0.0]], [-3.0]))
    3.0
    """
    kernel, trend = _definite(as_model(model, "model").kernel), model.trend
    diagonals = kernel._diagonal_bound if X is None else kernel._diagonal(X := model._queries(X))
    bounds = times(model.rkhs_norm(), np.sqrt(diagonals))
    if trend is not None:
        bounds += math.inf if X is None else np.linalg.norm(trend._values(X), axis=1)
    return unwrap(bounds)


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


def _definite(kernel: Kernel) -> Kernel:
    if kernel._trend_degree >= 0:
        raise ValueError(
            f"{kernel} is only conditionally positive definite, so it gives no distance, and its "
            "seminorm bounds no value"
        )
    return kernel


def _distances(kernel: Kernel, X: Any, Z: Any, rounding: float) -> Array:
    """The kernel distances. Where their formula cancels, `rounding` raises them to upper bounds."""
    symmetric = Z is None
    if symmetric:
        X = Z = kernel._points(X, "X")
    else:
        X, Z = as_pair(kernel, X, Z)
    memory.require(40 * X.shape[0] * Z.shape[0], "the distances", "Ask for fewer rows at a time.")
    dense = arrays.is_dense(X) and arrays.is_dense(Z)
    if dense and (close := kernel._close_distances(X, Z)) is not None:
        return close
    if not kernel._trusted:
        kernel._check_definite(X if symmetric else arrays.stack(X, Z))
    columns = kernel._columns(Z)
    K = columns.symmetric_gram() if symmetric else columns.gram(X)
    diagonals = (1 + rounding) * (kernel._diagonal(X)[:, None] + kernel._diagonal(Z))
    distances: Array = np.sqrt(np.maximum(diagonals - 2 * K, 0))
    if symmetric:
        np.fill_diagonal(distances, 0)
    return distances
