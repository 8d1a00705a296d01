"""What the PyTorch and JAX adapters share: `forward` and `backward` on NumPy views of tensors.

A framework's graph holds only tensors and plain values, so a kernel is passed as JSON text. Under
vmap, all the arrays have the same number of leading batch axes, each of full length or of length 1.

The native core takes only finite numbers. A framework lets inf and NaN propagate, and a gradient
scaler relies on that. So such entries reach the core as zeros, and each result that depends on one
is then set to NaN.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import kernels
from ._native.types import Array
from .kernels import Kernel
from .kernels._base import as_kernel
from .kernels._gram import gram, gram_gradients, matvec, matvec_gradients
from .kernels._tree import walk

#: The differentiable arguments, by the names that `Columns` has for their gradients.
VARIABLES = "parameters", "rows", "centers", "weights"
SECOND_DERIVATIVE = (
    "rkhs_fast's gram and matvec have first derivatives only, in reverse mode; second derivatives "
    "and forward mode need the kernel written in the framework's own operations"
)


def described(kernel: Kernel) -> str:
    """The kernel as JSON text. It must be made of built-in kernels."""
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
def _kernel_from_text(text: str) -> Kernel:
    return Kernel._rebuilt([(getattr(kernels, name), fields) for name, fields in json.loads(text)])


def check_shapes(count: int, parameters: Any, X: Any, Z: Any, W: Any) -> None:
    """Check the shapes of any framework's tensors, before a wrong axis can be taken for a batch.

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


@contextmanager
def _without_float_warnings() -> Iterator[None]:
    """Overflow without a warning, as a framework does.

    `np.errstate` is not used as the decorator itself, because in NumPy 1 that is not thread-safe.
    """
    with np.errstate(all="ignore"):
        yield


@_without_float_warnings()
def forward(text: str, out: Array, parameters: Any, X: Array, Z: Any, W: Any) -> None:
    """out = K(X, Z), times the matrix W unless that is None. A Z of None stands for X."""
    shared = (a is None or set(a.shape[: X.ndim - 2]) == {1} for a in (parameters, Z, W))
    if X.ndim > 2 and Z is not None and all(shared) and out.flags.c_contiguous and out.size:
        # When only X has batches, they can be treated as more rows of one X.
        first = (0,) * (X.ndim - 2)
        parameters, Z, W = (a if a is None else a[first] for a in (parameters, Z, W))
        X, out = X.reshape(-1, X.shape[-1]), out.reshape(-1, out.shape[-1])
    batch = out.shape[:-2]
    for index, kernel, (x, z, w), masks in _batch_members(text, batch, parameters, X, Z, W):
        if w is None:
            gram(kernel, x, z, out=out[index])
        else:
            matvec(kernel, x, x if z is None else z, w, out=out[index])
        if masks:
            out[index][_nan_mask_of_results(*masks)] = np.nan


@_without_float_warnings()
def backward(
    text: str, outs: Sequence[Any], G: Array, parameters: Any, X: Array, Z: Any, W: Any
) -> None:
    """Fill `outs` with the gradients of sum(G * forward), in the order of VARIABLES.

    An entry of `outs` is None if that gradient is not wanted.
    """
    wrt = {name for name, out in zip(VARIABLES, outs, strict=True) if out is not None}
    if Z is None and "rows" in wrt:
        wrt.add("centers")
    batch = next(out for out in outs if out is not None).shape[: X.ndim - 2]
    for index, kernel, (x, z, w, g), masks in _batch_members(text, batch, parameters, X, Z, W, G):
        if w is None:
            found = gram_gradients(kernel, x, z, g, wrt)
        else:
            found = matvec_gradients(kernel, x, x if z is None else z, w, g, wrt)
        gradients = found.d_parameters, found.d_X, found.d_Z, found.d_W
        nan_masks = _nan_masks_of_gradients(*masks) if masks else ()
        for gradient, where in zip(gradients, nan_masks, strict=False):
            if gradient is not None:
                gradient[where] = np.nan
        for name, out, gradient in zip(VARIABLES, outs, gradients, strict=True):
            if out is not None:
                out[index] = gradient + found.d_Z if z is None and name == "rows" else gradient


def _batch_members(
    text: str, batch: tuple[int, ...], *arrays: Any
) -> Iterator[tuple[tuple[int, ...], Kernel, list[Any], list[Any]]]:
    """Yield (index, kernel, arrays, masks) for each member of the batch.

    The first of `arrays` holds the parameters, which go into the kernel. The others are yielded
    with zeros in place of their non-finite entries, which the masks mark. If all is finite, the
    list of masks is empty.
    """
    whole = [a if a is None else np.broadcast_to(a, batch + a.shape[len(batch) :]) for a in arrays]
    for index in np.ndindex(batch):
        parameters, *own = (a if a is None else a[index] for a in whole)
        kernel, usable = _kernel_from_text(text), True
        masks: list[Any] = []
        try:
            kernel = kernel if parameters is None else kernel.with_parameters(parameters)
        except ValueError:  # a parameter or its exponential is not finite, which spoils every row
            usable = False
        if not (usable and all(a is None or np.isfinite(a).all() for a in own)):
            masks = [a if a is None else ~np.isfinite(a) for a in own]
            own = [a if a is None else np.nan_to_num(a, posinf=0, neginf=0) for a in own]
            masks[0] |= not usable
        yield index, kernel, own, masks


def _nan_mask_of_results(X: Any, Z: Any, W: Any) -> Any:
    """The mask of the results that depend on a non-finite input, given the inputs' masks."""
    rows, centers = X.any(axis=1), (X if Z is None else Z).any(axis=1)
    return rows[:, None] | (centers if W is None else centers.any() | W.any(axis=0))


def _nan_masks_of_gradients(X: Any, Z: Any, W: Any, G: Any) -> tuple[Any, ...]:
    """The masks of the gradients that depend on a non-finite input, in the order of VARIABLES.

    All the features of a point share one entry of a mask.
    """
    rows, centers = X.any(axis=1), (X if Z is None else Z).any(axis=1)
    weights = None if W is None else _nan_mask_of_results(X if Z is None else Z, X, G)  # of K' G
    if W is not None:
        rows, centers = rows | G.any(axis=1), centers | W.any(axis=1)
    rows, centers = rows | centers.any(), centers | rows.any()
    if W is None:
        rows, centers = rows | G.any(axis=1), centers | G.any(axis=0)
    return rows.any(), rows, centers, weights
