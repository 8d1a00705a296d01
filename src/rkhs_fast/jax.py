"""``gram`` and ``matvec`` for JAX's CPU arrays, with first derivatives in reverse mode."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import _tensors
from .kernels import Kernel

__all__ = ["gram", "matvec"]


def gram(kernel: Kernel, X: Any, Z: Any = None, parameters: Any = None) -> jax.Array:
    """:func:`rkhs_fast.gram`, differentiable once in X, Z and the parameters.

    Parameters
    ----------
    kernel : Kernel
        A built-in kernel, or one that is nested from those. Under ``jax.jit``, close over it or
        make it static.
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
    """The product ``gram(kernel, X, Z, parameters) @ W``, without storing the Gram matrix.

    It is differentiable once in X, Z, W and the parameters. The backward pass does not store the
    Gram matrix either.

    Parameters
    ----------
    kernel : Kernel
        A built-in kernel, or one that is nested from those. Under ``jax.jit``, close over it or
        make it static.
    X : array of shape (m, d)
    Z : array of shape (n, d)
    W : array of shape (n,) or (n, k)
    parameters : array, optional
        Replaces ``kernel.parameters``.

    Returns
    -------
    array of shape (m,) or (m, k)
        float64 if JAX has it enabled, and X, Z or W is float64 or holds integers; else float32.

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
    # Check the number of features now, since JAX would wrap an error that the callback raised.
    kernel._points(np.empty((0, X.shape[1])), "X")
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


def _varying_axes(of: Any) -> Any:
    """The axes along which values of this type differ among devices. JAX 0.10 renamed them."""
    return of.manual_axis_type.varying if hasattr(of, "manual_axis_type") else of.vma


def _varying(array: Any, axes: frozenset[Any]) -> Any:
    """Under shard_map, mark the array as differing among the devices along these axes.

    JAX then sums the devices' gradients in an array that they shared.
    """
    missing = tuple(axes - _varying_axes(jax.typeof(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


@partial(jax.jit, static_argnums=0)  # without jit, each eager call would compile its callback
def _compiled(text: str, *inputs: Any) -> Any:
    types = map(jax.typeof, jax.tree.leaves(inputs))
    axes = frozenset().union(*map(_varying_axes, types))
    return _bind(_PRODUCT, text, *jax.tree.map(lambda a: _varying(a, axes), inputs))


def _bind(primitive: Primitive, text: str, *arguments: Any) -> Any:
    """Apply a primitive. It takes only arrays, so `tree` records which arguments were None."""
    arrays, tree = jax.tree.flatten(arguments)
    return primitive.bind(*arrays, text=text, tree=tree)


def _call(function: Callable[..., None], text: str, shapes: Any, *arrays: Any) -> Any:
    """Call `function` from XLA, on NumPy views of XLA's own input and output buffers."""

    def callback(_: Any, *buffers: Any) -> None:
        function(text, *jax.tree.map(np.asarray, buffers))

    call = jax.custom_jvp(buffer_callback(callback, shapes, vmap_method="expand_dims"))
    call.defjvp(_refuse)
    return call(*arrays)


def _refuse(*_: Any, **__: Any) -> Any:
    raise NotImplementedError(_tensors.SECOND_DERIVATIVE)


def _result_type(*types: Any, text: str, tree: Any) -> Any:
    _, X, Z, W, *_ = tree.unflatten(types)
    batch = np.broadcast_shapes(*(each.shape[: X.ndim - 2] for each in types))
    width = W.shape[-1] if W is not None else (X if Z is None else Z).shape[-2]
    dtype = jnp.result_type(*(each.dtype for each in (X, Z, W) if each is not None))
    shape, sharding = (*batch, X.shape[-2], width), X.sharding.update(spec=jax.P())
    return X.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _evaluate(*arrays: Any, text: str, tree: Any) -> Any:
    result = _result_type(*map(jax.typeof, arrays), text=text, tree=tree)
    return _call(_tensors.forward, text, result, *tree.unflatten(arrays))


def _batched(primitive: Primitive, arrays: Any, axes: Any, **options: Any) -> Any:
    """The rule for vmap: move its axis to the front of each array, or add one of length 1."""
    pairs = zip(arrays, axes, strict=True)
    moved = (a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs)
    return primitive.bind(*moved, **options), 0


def _jvp(arrays: Any, tangents: Any, *, text: str, tree: Any) -> Any:
    inputs = tree.unflatten(arrays)
    *others, d_W = tangents = tree.unflatten(None if type(t) is ad.Zero else t for t in tangents)
    out = _bind(_PRODUCT, text, *inputs)
    if all(tangent is None for tangent in others):  # the product is linear in W
        return out, _bind(_PRODUCT, text, *inputs[:3], d_W)
    return out, _bind(_TANGENT, text, *inputs, *tangents)


def _transpose_product(G: Any, *arrays: Any, text: str, tree: Any) -> Any:
    """The transpose of the product in W, which is K(X, Z)' G = K(Z, X) G."""
    parameters, X, Z, W = tree.unflatten(arrays)
    if any(map(ad.is_undefined_primal, (parameters, X, Z))):
        raise NotImplementedError("only matvec has a transpose, and only in W")
    G = ad.instantiate_zeros(G)
    found = _bind(_PRODUCT, text, parameters, *((X, None) if Z is None else (Z, X)), G)
    return [None] * (len(arrays) - 1) + [_as_gradient(found, W.aval)]


def _transpose_tangent(G: Any, *arrays: Any, text: str, tree: Any) -> Any:
    """The transpose of the differential, which gives all the gradients from one pass."""
    arguments, G = tree.unflatten(arrays), ad.instantiate_zeros(G)
    wanted = [t.aval if ad.is_undefined_primal(t) else None for t in arguments[4:]]
    batch = G.shape[:-2]
    shapes = jax.tree.map(
        lambda t: jax.ShapeDtypeStruct(batch + t.shape[len(batch) :], t.dtype), wanted
    )
    found = _call(_tensors.backward, text, shapes, G, *arguments[:4])
    return tree.flatten_up_to((None,) * 4 + tuple(jax.tree.map(_as_gradient, found, wanted)))


def _as_gradient(found: Any, of: Any) -> Any:
    """Sum a gradient over the batches that shared the variable `of`, and give it that type."""
    shared = [axis for axis, size in enumerate(of.shape) if size != found.shape[axis]]
    found = found.sum(shared, keepdims=True).astype(of.dtype)
    if any(of.sharding.spec):
        found = jax.sharding.reshard(found, of.sharding)
    return _varying(found, _varying_axes(of))


#: This primitive maps (parameters, X, Z, W) to K(X, Z) W, or to K itself if W is None. A custom_vjp
#: would not do, because it has no transpose, which JAX's linear solvers need.
_PRODUCT = Primitive("rkhs_fast_product")
#: This is the differential of `_PRODUCT`. It takes the same four arguments and then their tangents.
#: It can be transposed, but not evaluated.
_TANGENT = Primitive("rkhs_fast_tangent")
for _primitive, _value, _derivative, _transpose in (
    (_PRODUCT, _evaluate, _jvp, _transpose_product),
    (_TANGENT, _refuse, _refuse, _transpose_tangent),
):
    _primitive.def_impl(_value)
    _primitive.def_abstract_eval(_result_type)
    mlir.register_lowering(_primitive, mlir.lower_fun(_value, multiple_results=False))
    batching.primitive_batchers[_primitive] = partial(_batched, _primitive)
    ad.primitive_jvps[_primitive] = _derivative
    ad.primitive_transposes[_primitive] = _transpose
