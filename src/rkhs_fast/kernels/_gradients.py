"""Gradients through a Gram matrix, or through a product with one: vector-Jacobian products."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays, frames, threads
from ._base import Kernel
from ._columns import LossSums
from ._products import as_pair

#: K(x, x) is differentiated in square blocks of this many rows, where waste and set-up are even.
_DIAGONAL_ROWS = 256
_ALL = "rows", "centers", "weights", "parameters"


@dataclass(frozen=True, eq=False)
class KernelGradients:
    """The gradients of a number, each with its variable's shape.

    Attributes
    ----------
    d_X, d_Z : ndarray
        If X and Z are data frames, both have X's order of columns.
    d_W : ndarray or None
        None from :func:`gram_vjp`.
    d_parameters : ndarray
        In ``kernel.parameters``, and always float64.
    """

    __module__ = "rkhs_fast"  # pickles hold this name, which outlasts the private layout

    d_X: Array
    d_Z: Array
    d_W: Any
    d_parameters: Array


def matvec_vjp(kernel: Kernel, X: Any, Z: Any, W: Any, G: Any) -> KernelGradients:
    """The gradients of ``sum(G * matvec(kernel, X, Z, W))``, without storing the Gram matrix.

    A kernel's cusp contributes zero to the gradient at its tip.

    Parameters
    ----------
    kernel : Kernel
        Without a ``CustomKernel`` among its parts.
    X : array-like of shape (m, d)
    Z : array-like of shape (n, d)
    W : array-like of shape (n,) or (n, k)
    G : array-like of shape (m,) or (m, k), as W is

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
    return matvec_gradients(kernel, X, Z, W, G, _ALL)


def matvec_gradients(
    kernel: Kernel, X: Any, Z: Any, W: Any, G: Any, wrt: Container[str]
) -> KernelGradients:
    """`matvec_vjp`, with None for the gradients that are not in `wrt`."""
    X, Z = _both_points(kernel, X, Z, "matvec_vjp")
    G, W = frames.like(G, W, "G"), arrays.as_columns(W, "W", len(Z), "Z")
    G = _as_adjoint(G, (len(X), *W.shape[1:]), "the product")
    sums = kernel._columns(Z).pairing(
        X, arrays.as_matrix(G), arrays.clean(arrays.as_matrix(W)), wrt
    )
    d_W = sums.d_weights.reshape(W.shape) if "weights" in wrt else None
    return _rounded(arrays.precision(X, Z, W, G), sums, d_W)


def gram_vjp(kernel: Kernel, X: Any, Z: Any, G: Any) -> KernelGradients:
    """The gradients of ``sum(G * gram(kernel, X, Z))``, without storing the Gram matrix.

    A kernel's cusp contributes zero to the gradient at its tip.

    Parameters
    ----------
    kernel : Kernel
        Without a ``CustomKernel`` among its parts.
    X : array-like of shape (m, d)
    Z : array-like of shape (n, d), or None
        None is X. The whole gradient in X is then ``d_X + d_Z``.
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
    return gram_gradients(kernel, X, Z, G, _ALL)


def gram_gradients(kernel: Kernel, X: Any, Z: Any, G: Any, wrt: Container[str]) -> KernelGradients:
    """`gram_vjp`, with None for the gradients that are not in `wrt`."""
    X, Z = _both_points(kernel, X, X if Z is None else Z, "gram_vjp")
    G = _as_adjoint(G, (len(X), len(Z)), "the Gram matrix")
    return _rounded(arrays.precision(X, Z, G), kernel._columns(Z).contract(X, G, wrt), None)


def _rounded(dtype: np.dtype[Any], sums: LossSums, d_W: Any) -> KernelGradients:
    def rounded(gradient: Any) -> Any:
        return None if gradient is None else gradient.astype(dtype, copy=False)

    d_X, d_Z = rounded(sums.d_rows), rounded(sums.d_centers)
    return KernelGradients(d_X, d_Z, rounded(d_W), sums.d_parameters)


def diagonal_gradient(kernel: Kernel, X: Points, weights: Array) -> Array:
    """The gradient of sum_i weights_i K(x_i, x_i) in the parameters."""
    if math.isfinite(kernel._diagonal_bound):  # K(x, x) is the same everywhere
        X, weights = X[:1], weights.sum(keepdims=True)[: len(weights)]

    def term(rows: slice) -> Array:
        sums = kernel._columns(X[rows]).contract(X[rows], np.diag(weights[rows]), ("parameters",))
        return np.asarray(sums.d_parameters)

    return threads.add_up(term, threads.slices(len(weights), _DIAGONAL_ROWS) or [slice(0, 0)])


def _both_points(kernel: Kernel, X: Any, Z: Any, purpose: str) -> tuple[Points, Points]:
    X, Z = as_pair(kernel, X, Z)
    kernel._require_gradient(purpose, X, Z)
    return X, Z


def _as_adjoint(G: Any, shape: tuple[int, ...], of: str) -> Array:
    if (array := arrays.as_real(G, "G")).shape != shape:
        raise ValueError(f"G must have the shape of {of}, {shape}, got {array.shape}")
    return array
