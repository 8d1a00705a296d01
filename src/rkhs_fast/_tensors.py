"""Gram matrices, products and their gradients, on the NumPy views of a framework's tensors.

A framework's graph holds only tensors and plain values, so a kernel travels as text. Under vmap
all the arrays have the same number of leading batch axes, each of full length or of length 1.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import kernels
from ._native.types import Array
from .kernels import Kernel
from .kernels._base import as_kernel
from .kernels._gradients import gram_gradients, matvec_gradients
from .kernels._products import gram, matvec
from .kernels._tree import walk

#: The differentiable arguments, by the names that `Columns` has for their gradients.
VARIABLES = "parameters", "rows", "centers", "weights"
SECOND_DERIVATIVE = (
    "rkhs_fast's gram and matvec have first derivatives only, in reverse mode; second derivatives "
    "and forward mode need the kernel written in the framework's own operations"
)


def described(kernel: Kernel) -> str:
    parts = [part for part, _ in walk(as_kernel(kernel))]
    for part in parts:
        if getattr(kernels, name := type(part).__name__, None) is not type(part) or (
            part._stored() is None
        ):
            raise TypeError(
                f"kernel must be made of built-in kernels, whose gradients are known, but it has a "
                f"{name}"
            )
    flat = [(type(part).__name__, part._own_fields()) for part in parts]
    return json.dumps(flat, default=np.ndarray.tolist)


@functools.lru_cache
def _kernel(text: str) -> Kernel:
    return Kernel._rebuilt([(getattr(kernels, name), fields) for name, fields in json.loads(text)])


def check_shapes(count: int, parameters: Any, X: Any, Z: Any, W: Any) -> None:
    """Of any framework's tensors, before their axes can be taken for batches.

    `count` is the number of the kernel's parameters.
    """
    for name, points in ("X", X), ("Z", Z):
        if points is not None and points.ndim != 2:
            raise ValueError(
                f"{name} must be 2-D with one point per row, got shape {tuple(points.shape)}. "
                "For batches, use vmap."
            )
    Z = X if Z is None else Z
    if Z.shape[1] != X.shape[1]:
        raise ValueError(f"Z has {Z.shape[1]} features, but X has {X.shape[1]}")
    if W is not None and (W.ndim not in (1, 2) or W.shape[0] != Z.shape[0]):
        n = Z.shape[0]
        raise ValueError(f"W must have shape ({n},) or ({n}, k) to match Z, got {tuple(W.shape)}")
    if parameters is not None and tuple(parameters.shape) != (count,):
        raise ValueError(
            f"parameters must have shape ({count},), as kernel.parameters does, got "
            f"{tuple(parameters.shape)}"
        )


def forward(text: str, out: Array, parameters: Any, X: Array, Z: Any, W: Any) -> None:
    """out = K(X, Z), times the matrix W unless that is None. Z = None is X."""
    shared = (a is None or set(a.shape[: X.ndim - 2]) == {1} for a in (parameters, Z, W))
    if X.ndim > 2 and Z is not None and all(shared) and out.flags.c_contiguous and out.size:
        # Batches of rows alone are just more rows.
        first = (0,) * (X.ndim - 2)
        parameters, Z, W = (a if a is None else a[first] for a in (parameters, Z, W))
        X, out = X.reshape(-1, X.shape[-1]), out.reshape(-1, out.shape[-1])
    for index, kernel, (x, z, w) in _each(text, out.shape[:-2], parameters, X, Z, W):
        if w is None:
            gram(kernel, x, z, out=out[index])
        else:
            matvec(kernel, x, x if z is None else z, w, out=out[index])


def backward(
    text: str, outs: Sequence[Any], G: Array, parameters: Any, X: Array, Z: Any, W: Any
) -> None:
    """Fill the gradients of sum(G * forward), in the order of VARIABLES. None is not wanted."""
    wrt = {name for name, out in zip(VARIABLES, outs, strict=True) if out is not None}
    if Z is None and "rows" in wrt:
        wrt.add("centers")
    batch = next(out for out in outs if out is not None).shape[: X.ndim - 2]
    for index, kernel, (x, z, w, g) in _each(text, batch, parameters, X, Z, W, G):
        if w is None:
            found = gram_gradients(kernel, x, z, g, wrt)
        else:
            found = matvec_gradients(kernel, x, x if z is None else z, w, g, wrt)
        d_X = found.d_X + found.d_Z if z is None and "rows" in wrt else found.d_X
        for out, gradient in zip(
            outs, (found.d_parameters, d_X, found.d_Z, found.d_W), strict=True
        ):
            if out is not None:
                out[index] = gradient


def _each(
    text: str, batch: tuple[int, ...], *arrays: Any
) -> Iterator[tuple[tuple[int, ...], Kernel, list[Any]]]:
    """Each member of the batch: its index, its kernel, and its arrays after the parameters."""
    whole = [a if a is None else np.broadcast_to(a, batch + a.shape[len(batch) :]) for a in arrays]
    for index in np.ndindex(batch):
        parameters, *own = (a if a is None else a[index] for a in whole)
        kernel = _kernel(text)
        yield index, kernel if parameters is None else kernel.with_parameters(parameters), own
