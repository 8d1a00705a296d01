"""The kernel's distance, and the bounds that a small norm puts on a function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import gammainc

from .._model import KernelModel, as_model
from .._native.types import Array, Points
from .._runtime import arrays, memory, threads
from ..bounds._numbers import times, unwrap
from ..kernels import Kernel
from ..kernels._base import as_kernel
from ..kernels._products import _second_points
from ..kernels._profiles import ScaledKernel

#: The rounding error allowed for in K(x, x) - 2 K(x, z) + K(z, z), relative to its first and last.
_ROUNDING = 1e-14

#: 1 - K(r) / K(0) from r, offset and power, in forms that do not cancel for small r.
_FALLS: dict[str, Callable[[Array, float, float], Any]] = {
    "gaussian": lambda r, *_: -np.expm1(-r * r / 2),
    "exponential": lambda r, *_: -np.expm1(-r),
    "laplacian_l1": lambda r, *_: -np.expm1(-r),
    "matern32": lambda r, *_: gammainc(2, math.sqrt(3) * r),
    "matern52": lambda r, *_: (gammainc(2, a := math.sqrt(5) * r) + 2 * gammainc(3, a)) / 3,
    "inverse_multiquadric": lambda r, c, power: -np.expm1(-power * np.log1p((r / c) ** 2)),
}


def kernel_distance(kernel: Kernel, X: Any, Z: Any = None) -> Array:
    """``sqrt(K(x, x) - 2 K(x, z) + K(z, z))``: the RKHS distance between the units at x and z.

    It keeps its relative accuracy for close points, except with a polynomial of degree above 1,
    a custom kernel or sparse points, where the absolute error is near ``1e-8 sqrt(K(x, x))``.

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
    return _distances(as_kernel(kernel), X, Z, 0.0)


def _distances(kernel: Kernel, X: Any, Z: Any, rounding: float) -> Array:
    symmetric, X = Z is None, kernel._points(X, "X")
    Z = X if symmetric else _second_points(kernel, X, Z)
    memory.require(40 * X.shape[0] * Z.shape[0], "the distances", "Ask for fewer rows at a time.")
    if isinstance(kernel, ScaledKernel) and arrays.is_dense(X) and arrays.is_dense(Z):
        kind, offset, power = kernel._profile
        if kind in _FALLS:
            fall, most = _FALLS[kind], 2 * kernel._height
            return _by_radius(kernel, X, Z, lambda r: np.sqrt(times(most, fall(r, offset, power))))
        if (kind, power) == ("polynomial", 1):
            return _by_radius(kernel, X, Z, lambda r: r)
    if not kernel._trusted:
        kernel._check_definite(X if symmetric else arrays.stack(X, Z))
    columns = kernel._columns(Z)
    K = columns.symmetric_gram() if symmetric else columns.gram(X)
    heights = (1 + rounding) * (kernel._diagonal(X)[:, None] + kernel._diagonal(Z))
    distances: Array = np.sqrt(np.maximum(heights - 2 * K, 0))
    if symmetric:
        np.fill_diagonal(distances, 0)
    return distances


def _by_radius(
    kernel: ScaledKernel, X: Points, Z: Points, function: Callable[[Array], Array]
) -> Array:
    """Subtracting before scaling keeps the digits of close points far from the origin."""
    X, Z, inverse = arrays.clean(X), arrays.clean(Z), 1 / kernel._lengths(X.shape[1])
    l1 = kernel._profile[0] == "laplacian_l1"
    out = np.empty((len(X), len(Z)))

    def fill(rows: slice) -> None:
        if l1:
            out[rows] = function(cdist(X[rows], Z, "cityblock", w=inverse))
        else:
            out[rows] = function(cdist(X[rows], Z, "euclidean", w=inverse**2))

    threads.run(fill, threads.split(len(X), 20 * Z.size + 2000 * len(Z)))
    return out


def difference_bound(model: KernelModel, X: Any, Z: Any = None) -> Array:
    """Bound ``|f(x) - f(z)|`` for each pair of rows: the norm times :func:`kernel_distance`.

    With several outputs, this and the other bounds are on the Euclidean norm over the outputs.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.KernelModel(rf.Linear(), [[1.0]], [2.0])
    >>> rf.theory.difference_bound(model, [[0.0]], [[1.0], [3.0]])
    array([[2., 6.]])
    """
    return times(as_model(model, "model").rkhs_norm(), _distances(model.kernel, X, Z, _ROUNDING))


def lipschitz_bound(model: KernelModel) -> float:
    """A constant L, from the norm alone, with ``|f(x) - f(z)| <= L |x - z|`` for all x and z.

    The distance is Euclidean, in the units of X. The result is inf where the norm sets no such
    limit: for a kernel with a cusp, a polynomial of degree above 1, or a custom kernel.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.lipschitz_bound(rf.KernelModel(rf.Gaussian(length_scale=2.0), [[0.0]], [3.0]))
    1.5
    """
    norm = as_model(model, "model").rkhs_norm()
    return norm * _steepness(model.kernel) if norm else 0.0


def _steepness(kernel: Kernel) -> float:
    """The largest ratio of the kernel's distance to the Euclidean one: sqrt(-k''(0)) if radial."""
    if not isinstance(kernel, ScaledKernel):
        return math.inf
    kind, offset, power = kernel._profile
    if kind == "inverse_multiquadric":
        slope = math.sqrt(2 * power * kernel._height) / offset
    elif kind == "polynomial":
        slope = 1.0 if power == 1 else math.inf
    else:
        slope = math.sqrt({"gaussian": 1, "matern32": 3, "matern52": 5 / 3}.get(kind, math.inf))
    return slope / float(np.min(kernel.length_scale))


def uniform_bound(model: KernelModel, X: Any = None) -> Any:
    """Bound the model's distance from its intercept, by ``sqrt(K(x, x))`` times its norm.

    Parameters
    ----------
    model : KernelModel
    X : array-like or sparse matrix of shape (q, d), optional
        Gives one bound for each row. Without it the result is one number for all inputs, which
        is inf for linear, polynomial and custom kernels.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.uniform_bound(rf.KernelModel(rf.Gaussian(), [[0.0]], [-3.0]))
    3.0
    """
    kernel = as_model(model, "model").kernel
    heights = kernel._height if X is None else kernel._diagonal(model._queries(X))
    return unwrap(times(model.rkhs_norm(), np.sqrt(heights)))
