"""``gram`` and ``matvec`` for JAX's CPU arrays, with gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from . import _tensors
from .kernels import Kernel

__all__ = ["gram", "matvec"]


def gram(kernel: Kernel, X: Any, Z: Any = None, parameters: Any = None) -> jax.Array:
    """:func:`rkhs_fast.gram`, differentiable once in X, Z and the parameters.

    Parameters
    ----------
    kernel : Kernel
        Built in, or nested from those. Under ``jax.jit``, close over it or make it static.
    X : array of shape (m, d)
    Z : array of shape (n, d), optional
        By default X.
    parameters : array, optional
        Replaces ``kernel.parameters``.

    Returns
    -------
    array of shape (m, n)
        float64 if JAX has it enabled, and X or Z is float64 or holds integers; else float32.
    """
    return _apply(kernel, parameters, X, Z, None)


def matvec(kernel: Kernel, X: Any, Z: Any, W: Any, parameters: Any = None) -> jax.Array:
    """``gram(kernel, X, Z, parameters) @ W``, for W of shape (n,) or (n, k).

    It is differentiable in W too, and neither pass stores the Gram matrix.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> jax.grad(lambda X: matvec(rf.Linear(), X, [[3.0]], [5.0]).sum())(jnp.array([[2.0]]))
    Array([[15.]], dtype=float32)
    """
    if W is None:
        raise TypeError("W must hold numbers, got None")
    return _apply(kernel, parameters, X, Z, W)


def _apply(kernel: Kernel, parameters: Any, X: Any, Z: Any, W: Any) -> jax.Array:
    text = _tensors.described(kernel)
    parameters, X, Z, W = map(_as_array, (parameters, X, Z, W), ("parameters", "X", "Z", "W"))
    _tensors.check_shapes(len(kernel.parameters), parameters, X, Z, W)
    kernel._points(np.empty((0, X.shape[1])), "X")  # raised in the callback, it would be wrapped
    vector = W is not None and W.ndim == 1
    out: jax.Array = _compiled(text, parameters, X, Z, W[:, None] if vector else W)
    return out[:, 0] if vector else out


def _as_array(value: Any, name: str) -> jax.Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    for device in () if isinstance(array, jax.core.Tracer) else array.devices():
        if device.platform != "cpu":
            raise ValueError(
                f"{name} is on the device {device}, but rkhs_fast computes on the CPU; pass "
                f'jax.device_put({name}, jax.devices("cpu")[0])'
            )
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32) if floating else float)


def _call(function: Callable[..., None], text: str, shapes: Any, *arrays: Any) -> Any:
    """`function` reads XLA's own buffers, and writes into them."""

    def callback(_: Any, *buffers: Any) -> None:
        function(text, *jax.tree.map(np.asarray, buffers))

    call = jax.custom_jvp(buffer_callback(callback, shapes, vmap_method="expand_dims"))
    call.defjvp(_refuse)
    return call(*arrays)


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(_tensors.SECOND_DERIVATIVE)


def _forward(text: str, parameters: Any, X: Any, Z: Any, W: Any) -> Any:
    width = W.shape[1] if W is not None else len(X if Z is None else Z)
    shape = jax.ShapeDtypeStruct((len(X), width), jnp.result_type(*jax.tree.leaves((X, Z, W))))
    return _call(_tensors.forward, text, shape, parameters, X, Z, W)


def _with_residuals(text: str, *primals: Any) -> Any:
    inputs = [primal and primal.value for primal in primals]
    wanted = [primal.value if primal and primal.perturbed else None for primal in primals]
    return _forward(text, *inputs), (inputs, wanted)


def _backward(text: str, residuals: Any, G: Any) -> Any:
    inputs, wanted = residuals
    if isinstance(G, jax.custom_derivatives.SymbolicZero):
        return (None,) * len(inputs)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), wanted)
    return tuple(_call(_tensors.backward, text, shapes, G, *inputs))


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_with_residuals, _backward, symbolic_zeros=True)
#: Without this, each eager call would compile its callback afresh.
_compiled = jax.jit(_differentiable, static_argnums=0)
