"""Gram matrices and products with them."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, frames, memory
from ._base import Kernel, as_kernel

#: With at most this many rows, at least as many features and the second number of centres, packing
#: the centres costs more than using them.
_FEW, _MANY = 32, 512


def by_chunks(kernel: Kernel, function: Callable[[Any], Array], X: Any) -> Array:
    """A lazy Dask array: `function` of each chunk of rows."""
    from .._dask.mapping import map_rows  # Dask is optional

    return cast(Array, map_rows(function, X, thread_safe=kernel._thread_safe))


def gram(kernel: Kernel, X: Any, Z: Any = None, *, out: Array | None = None) -> Array:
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
    X, Z = (as_kernel(kernel)._points(X, "X"),) * 2 if symmetric else as_pair(kernel, X, Z)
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
    elif _few_against_many(kernel, X, Z):
        K = np.ascontiguousarray(kernel._columns(X, dtype).gram(Z).T)
    else:
        K = kernel._columns(Z, dtype).gram(X, target)
    return _deliver(K, out)


def _few_against_many(kernel: Kernel, X: Points, Z: Points) -> bool:
    """Whether packing Z for the tiles would cost more than using it. A custom kernel has none."""
    few = 0 < X.shape[0] <= _FEW <= X.shape[1] and Z.shape[0] >= _MANY
    return bool(few and kernel._thread_safe and arrays.is_dense(X) and arrays.is_dense(Z))


def matvec(kernel: Kernel, X: Any, Z: Any, W: Any, *, out: Array | None = None) -> Array:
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


def as_pair(kernel: Kernel, X: Any, Z: Any, name: str = "Z") -> tuple[Points, Points]:
    """Two sets of points with the same features, in X's order."""
    Z = Z if type(Z) is np.ndarray else frames.like(Z, X, name)
    X, Z = as_kernel(kernel)._points(X, "X"), kernel._points(Z, name)
    arrays.check_features(Z, name, X.shape[1], "X")
    return X, Z


def _writable(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Any) -> Array | None:
    """`out`, if the native code can write straight into it."""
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
    if out is None:
        return result
    if not np.may_share_memory(result, out):
        out[...] = result
    return out
