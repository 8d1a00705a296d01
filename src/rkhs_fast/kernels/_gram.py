"""Gram matrices, products with them, and the gradients of both (vector-Jacobian products).

The functions here validate their arguments, and leave the arithmetic to the kernel's `Columns`.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, frames, memory, threads
from ._base import BaseKernel, as_kernel
from ._columns import LossSums

#: Packing the centres for the native tiles costs more than using them if there are at most this
#: many rows, at least this many features, and at least `_MANY_CENTERS` centres.
_FEW_ROWS = 32
_MANY_CENTERS = 512
#: K(x, x) is differentiated in square blocks of this many rows. At this size, the wasted entries
#: off the diagonal cost about as much as setting up a block.
_DIAGONAL_BLOCK_ROWS = 256
_ALL_VARIABLES = "rows", "centers", "weights", "parameters"


def gram(kernel: BaseKernel, X: Any, Z: Any = None, *, out: Array | None = None) -> Array:
    """The matrix of kernel values between the rows of X and of Z.

    Parameters
    ----------
    kernel : Kernel
    X : array-like or sparse matrix of shape (m, d)
    Z : array-like or sparse matrix of shape (n, d), optional
        By default X, and the result is then symmetric bit for bit. If both are data frames, Z's
        columns are taken by X's names.
    out : ndarray of shape (m, n), optional
        Receives the result, whose dtype it must have.

    Returns
    -------
    ndarray of shape (m, n)
        float32 if X and Z are, else float64.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.gram(rf.Exponential(), [[0.0], [1.0]]).round(4)
    array([[1.    , 0.3679],
           [0.3679, 1.    ]])
    """
    symmetric = Z is None
    if symmetric:
        X = Z = as_kernel(kernel)._points(X, "X")
    else:
        X, Z = as_pair(kernel, X, Z)
    shape, dtype = (X.shape[0], Z.shape[0]), arrays.precision(X, Z)
    target = _writable(out, shape, dtype, X, Z)
    if target is None:
        memory.require(
            shape[0] * shape[1] * dtype.itemsize,
            "the Gram matrix",
            "Use matvec, which never stores it, or ask for fewer rows at a time.",
        )
    if symmetric:
        K = kernel._columns(Z, dtype).symmetric_gram(target)
    elif _is_faster_transposed(kernel, X, Z):
        K = np.ascontiguousarray(kernel._columns(X, dtype).gram(Z).T)
    else:
        K = kernel._columns(Z, dtype).gram(X, target)
    return _deliver(K, out)


def matvec(kernel: BaseKernel, X: Any, Z: Any, W: Any, *, out: Array | None = None) -> Array:
    """The product ``gram(kernel, X, Z) @ W``, without storing the Gram matrix.

    Parameters
    ----------
    kernel : Kernel
    X : array-like, sparse matrix or Dask array of shape (m, d)
        A Dask X gives a lazy Dask array.
    Z : array-like or sparse matrix of shape (n, d)
    W : array-like of shape (n,) or (n, k)
    out : ndarray of shape (m,) or (m, k), optional
        Receives the result, whose dtype it must have.

    Returns
    -------
    ndarray of shape (m,) or (m, k)
        float32 if X, Z and W are, else float64.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.matvec(rf.Linear(), [[1.0], [2.0]], [[3.0], [4.0]], [1.0, 1.0])
    array([ 7., 14.])
    """
    if arrays.is_lazy(X):
        if out is not None:
            raise TypeError(
                "out cannot be used with a Dask X, whose product is lazy; use the result's store "
                "method"
            )
        Z = frames.like(Z, X, "Z")
        Z, W = as_kernel(kernel)._points(Z, "Z").copy(), arrays.as_real(W, "W").copy()
        return by_chunks(kernel, partial(matvec, kernel, Z=Z, W=W), X)
    X, Z = as_pair(kernel, X, Z)
    W = arrays.as_columns(W, "W", Z.shape[0], "Z")
    shape, dtype = X.shape[:1] + W.shape[1:], arrays.precision(X, Z, W)
    target = _writable(out, shape, dtype, X, Z, W)
    f = kernel._columns(Z, dtype).product(
        X,
        arrays.clean(arrays.as_matrix(W), dtype),
        None if target is None else arrays.as_matrix(target),
    )
    return _deliver(f.reshape(shape), out)


@dataclass(frozen=True, eq=False)
class KernelGradients:
    """The gradients of a scalar, each with the shape of its variable.

    Attributes
    ----------
    d_X, d_Z : ndarray
        If X and Z are data frames, both have X's order of columns.
    d_W : ndarray or None
        None from :func:`gram_vjp`.
    d_parameters : ndarray
        The gradient in ``kernel.parameters``. It is always float64.
    """

    __module__ = "rkhs_fast"

    d_X: Array
    d_Z: Array
    d_W: Any
    d_parameters: Array


def matvec_vjp(kernel: BaseKernel, X: Any, Z: Any, W: Any, G: Any) -> KernelGradients:
    """The gradients of ``sum(G * matvec(kernel, X, Z, W))``, without storing the Gram matrix.

    A kernel's cusp contributes zero to the gradient at its tip.

    Parameters
    ----------
    kernel : Kernel
        Without a ``CustomKernel`` among its parts.
    X : array-like of shape (m, d)
    Z : array-like of shape (n, d)
    W : array-like of shape (n,) or (n, k)
    G : array-like of shape (m,) or (m, k)
        It has the shape of the product.

    Returns
    -------
    KernelGradients
        Computed in float64, and rounded to float32 if X, Z, W and G are.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> found = rf.matvec_vjp(rf.Linear(), [[2.0]], [[3.0]], [5.0], [1.0])
    >>> found.d_X, found.d_W, found.d_parameters
    (array([[15.]]), array([6.]), array([-60.]))
    """
    return matvec_gradients(kernel, X, Z, W, G, _ALL_VARIABLES)


def gram_vjp(kernel: BaseKernel, X: Any, Z: Any, G: Any) -> KernelGradients:
    """The gradients of ``sum(G * gram(kernel, X, Z))``, without storing the Gram matrix.

    A kernel's cusp contributes zero to the gradient at its tip.

    Parameters
    ----------
    kernel : Kernel
        Without a ``CustomKernel`` among its parts.
    X : array-like of shape (m, d)
    Z : array-like of shape (n, d), or None
        None stands for X. The whole gradient in X is then ``d_X + d_Z``.
    G : array-like of shape (m, n)

    Returns
    -------
    KernelGradients
        Computed in float64, and rounded to float32 if X, Z and G are.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.gram_vjp(3 * rf.Linear(), [[2.0]], [[5.0]], [[1.0]]).d_parameters
    array([-60.,  30.])
    """
    return gram_gradients(kernel, X, Z, G, _ALL_VARIABLES)


def matvec_gradients(
    kernel: BaseKernel, X: Any, Z: Any, W: Any, G: Any, wrt: Container[str]
) -> KernelGradients:
    """`matvec_vjp`, with None for the gradients that are not in `wrt`."""
    X, Z = _differentiable_pair(kernel, X, Z, "matvec_vjp")
    G = frames.like(G, W, "G")
    W = arrays.as_columns(W, "W", len(Z), "Z")
    G = _as_adjoint(G, (len(X), *W.shape[1:]), "the product")
    sums = kernel._columns(Z).pairing(
        X, arrays.as_matrix(G), arrays.clean(arrays.as_matrix(W)), wrt
    )
    d_W = sums.d_weights.reshape(W.shape) if "weights" in wrt else None
    return _as_gradients(arrays.precision(X, Z, W, G), sums, d_W)


def gram_gradients(
    kernel: BaseKernel, X: Any, Z: Any, G: Any, wrt: Container[str]
) -> KernelGradients:
    """`gram_vjp`, with None for the gradients that are not in `wrt`."""
    X, Z = _differentiable_pair(kernel, X, X if Z is None else Z, "gram_vjp")
    G = _as_adjoint(G, (len(X), len(Z)), "the Gram matrix")
    return _as_gradients(arrays.precision(X, Z, G), kernel._columns(Z).contract(X, G, wrt), None)


def diagonal_gradient(kernel: BaseKernel, X: Points, weights: Array) -> Array:
    """The gradient of sum_i weights_i K(x_i, x_i) in the parameters."""
    if math.isfinite(kernel._diagonal_bound):  # K(x, x) is the same everywhere
        X, weights = X[:1], weights.sum(keepdims=True)[: len(weights)]

    def term(rows: slice) -> Array:
        sums = kernel._columns(X[rows]).contract(X[rows], np.diag(weights[rows]), ("parameters",))
        return np.asarray(sums.d_parameters)

    return threads.add_up(term, threads.slices(len(weights), _DIAGONAL_BLOCK_ROWS) or [slice(0, 0)])


def diagonal_slopes(kernel: BaseKernel, X: Array) -> Array:
    """The gradient of K(x, x) in each row x."""
    slopes = np.empty(X.shape)
    for rows in threads.slices(len(X), _DIAGONAL_BLOCK_ROWS):
        own = kernel._columns(X[rows]).contract(X[rows], np.eye(len(X[rows])), ("rows",))
        slopes[rows] = 2 * own.d_rows
    return slopes


def by_chunks(kernel: BaseKernel, function: Callable[[Any], Array], X: Any) -> Array:
    """Apply `function` to each chunk of rows of the Dask array X, and return a lazy Dask array."""
    from .._dask.mapping import map_rows  # Dask is optional

    return cast(Array, map_rows(function, X, thread_safe=kernel._thread_safe))


def as_pair(kernel: BaseKernel, X: Any, Z: Any, name: str = "Z") -> tuple[Points, Points]:
    """Validate two sets of points with the same features. A data frame Z takes X's column order."""
    Z = Z if type(Z) is np.ndarray else frames.like(Z, X, name)
    X, Z = as_kernel(kernel)._points(X, "X"), kernel._points(Z, name)
    arrays.check_features(Z, name, X.shape[1], "X")
    return X, Z


def _differentiable_pair(kernel: BaseKernel, X: Any, Z: Any, purpose: str) -> tuple[Points, Points]:
    X, Z = as_pair(kernel, X, Z)
    kernel._require_gradient(purpose, X, Z)
    return X, Z


def _as_adjoint(G: Any, shape: tuple[int, ...], of: str) -> Array:
    if (array := arrays.as_real(G, "G")).shape != shape:
        raise ValueError(f"G must have the shape of {of}, {shape}, got {array.shape}")
    return array


def _as_gradients(dtype: np.dtype[Any], sums: LossSums, d_W: Any) -> KernelGradients:
    def rounded(gradient: Any) -> Any:
        return None if gradient is None else gradient.astype(dtype, copy=False)

    d_X, d_Z = rounded(sums.d_rows), rounded(sums.d_centers)
    return KernelGradients(d_X, d_Z, rounded(d_W), sums.d_parameters)


def _is_faster_transposed(kernel: BaseKernel, X: Points, Z: Points) -> bool:
    """Whether to compute K(Z, X)', because packing Z for the tiles would cost more than using it.

    A custom kernel packs nothing, so it never gains.
    """
    few = 0 < X.shape[0] <= _FEW_ROWS <= X.shape[1] and Z.shape[0] >= _MANY_CENTERS
    return bool(few and kernel._thread_safe and arrays.is_dense(X) and arrays.is_dense(Z))


def _writable(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any) -> Array | None:
    """Validate `out`. Return it if the native code can write straight into it, and else None."""
    if out is None:
        return None
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out must have shape {shape} and dtype {dtype}, got {out.shape} and {out.dtype}"
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    overlaps = any(arrays.is_dense(a) and np.may_share_memory(out, a) for a in inputs)
    return np.asarray(out) if out.flags.carray and not overlaps else None


def _deliver(result: Array, out: Array | None) -> Array:
    """Return `out` holding the result, or the result itself if there is no `out`."""
    if out is None:
        return result
    if not np.may_share_memory(result, out):
        out[...] = result
    return out
