"""``gram`` and ``matvec`` for PyTorch's CPU tensors, with first derivatives in reverse mode."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _tensors
from .kernels import Kernel

__all__ = ["gram", "matvec"]


def gram(kernel: Kernel, X: Any, Z: Any = None, parameters: Any = None) -> Tensor:
    """:func:`rkhs_fast.gram`, differentiable once in X, Z and the parameters.

    Parameters
    ----------
    kernel : Kernel
        A built-in kernel, or one that is nested from those.
    X : tensor of shape (m, d)
    Z : tensor of shape (n, d), optional
        By default X.
    parameters : tensor, optional
        Replaces ``kernel.parameters``.

    Returns
    -------
    tensor of shape (m, n)
        float64 if X or Z is float64 or holds integers, and else float32.
    """
    return _apply(kernel, parameters, X, Z, None)


def matvec(kernel: Kernel, X: Any, Z: Any, W: Any, parameters: Any = None) -> Tensor:
    """The product ``gram(kernel, X, Z, parameters) @ W``, without storing the Gram matrix.

    It is differentiable once in X, Z, W and the parameters. The backward pass does not store the
    Gram matrix either.

    Parameters
    ----------
    kernel : Kernel
        A built-in kernel, or one that is nested from those.
    X : tensor of shape (m, d)
    Z : tensor of shape (n, d)
    W : tensor of shape (n,) or (n, k)
    parameters : tensor, optional
        Replaces ``kernel.parameters``.

    Returns
    -------
    tensor of shape (m,) or (m, k)
        float64 if X, Z or W is float64 or holds integers, and else float32.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X = torch.tensor([[2.0]], requires_grad=True)
    >>> matvec(rf.Linear(), X, torch.tensor([[3.0]]), torch.tensor([5.0])).sum().backward()
    >>> X.grad
    tensor([[15.]])
    """
    if W is None:
        raise TypeError("W must hold numbers, got None")
    return _apply(kernel, parameters, X, Z, W)


def _apply(kernel: Kernel, parameters: Any, X: Any, Z: Any, W: Any) -> Tensor:
    text, count = _described(kernel) or _described_eagerly(kernel)
    parameters, X, Z, W = map(_as_tensor, (parameters, X, Z, W), ("parameters", "X", "Z", "W"))
    _tensors.check_shapes(count, parameters, X, Z, W)
    vector = W is not None and W.ndim == 1
    Z = None if Z is X else Z
    W = W[:, None] if vector else W
    out: Tensor = _differentiable(text, parameters, X, Z, W)
    return out[:, 0] if vector else out


@torch.compiler.allow_in_graph
def _differentiable(text: str, parameters: Any, X: Tensor, Z: Any, W: Any) -> Any:
    """Apply `_Forward` out of torch.compile's sight.

    If torch.compile traced this call, it would drop `_Forward` under torch.func's transforms.
    """
    return _Forward.apply(text, parameters, X, Z, W)


@torch.compiler.assume_constant_result
def _described(kernel: Kernel) -> tuple[str, int] | None:
    """The kernel's text and its number of parameters, as constants of a compiled graph.

    The result is None for a kernel that torch.compile is still constructing, whose fields are not
    yet set.
    """
    if isinstance(kernel, Kernel) and not vars(kernel):
        return None
    return _description(kernel)


def _description(kernel: Kernel) -> tuple[str, int]:
    return _tensors.described(kernel), len(kernel.parameters)


_described_eagerly = torch.compiler.disable(_description)


def _as_tensor(value: Any, name: str) -> Tensor | None:
    if value is None:
        return None
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if tensor.device.type != "cpu":
        raise ValueError(
            f"{name} is on the device {tensor.device}, but rkhs_fast computes on the CPU; pass "
            f"{name}.cpu()"
        )
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be real and dense, got {tensor.dtype} in {tensor.layout}")
    single = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.float32 if single else torch.float64)


def _views(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]


def _batch_shape(X: Tensor, *others: Tensor | None) -> tuple[int, ...]:
    return tuple(
        torch.broadcast_shapes(*(t.shape[: X.ndim - 2] for t in (X, *others) if t is not None))
    )


@torch.library.custom_op("rkhs_fast::forward", mutates_args=())
def _forward(
    text: str, parameters: Tensor | None, X: Tensor, Z: Tensor | None, W: Tensor | None
) -> Tensor:
    out = _empty_result(text, parameters, X, Z, W)
    _tensors.forward(text, *_views(out, parameters, X, Z, W))
    return out


def _empty_result(text: str, parameters: Any, X: Tensor, Z: Any, W: Any) -> Tensor:
    width = W.shape[-1] if W is not None else (X if Z is None else Z).shape[-2]
    single = all(t is None or t.dtype == torch.float32 for t in (X, Z, W))
    shape = *_batch_shape(X, parameters, Z, W), X.shape[-2], width
    return X.new_empty(shape, dtype=torch.float32 if single else torch.float64)


@torch.library.custom_op("rkhs_fast::backward", mutates_args=())
def _backward(
    text: str,
    wanted: str,
    G: Tensor,
    parameters: Tensor | None,
    X: Tensor,
    Z: Tensor | None,
    W: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    found = _empty_gradients(text, wanted, G, parameters, X, Z, W)
    outs = _views(*_only_wanted(found, wanted))
    _tensors.backward(text, outs, *_views(G, parameters, X, Z, W))
    return found[0], found[1], found[2], found[3]


def _empty_gradients(text: str, wanted: str, G: Tensor, *inputs: Any) -> Any:
    """Allocate the gradients. `wanted` has a "1" for each input that needs one.

    The gradient of any other input is a tensor without entries.
    """
    batch = _batch_shape(G, *inputs)
    return tuple(
        G.new_empty((*batch, 0)) if t is None else t.new_empty(batch + t.shape[len(batch) :])
        for t in _only_wanted(inputs, wanted)
    )


def _only_wanted(tensors: Any, wanted: str) -> list[Any]:
    return [t if wanted[index] == "1" else None for index, t in enumerate(tensors)]


def _batch_axis_first(axes: Any, arguments: Any) -> list[Any]:
    """Move vmap's axis to the front of each tensor, or add an axis of length 1 if it has none."""
    return [
        (a[None] if axis is None else a.movedim(axis, 0)) if isinstance(a, Tensor) else a
        for axis, a in zip(axes, arguments, strict=True)
    ]


_forward.register_fake(_empty_result)
_backward.register_fake(_empty_gradients)
_forward.register_vmap(
    lambda _, axes, *arguments: (_forward(*_batch_axis_first(axes, arguments)), 0)
)
_backward.register_vmap(
    lambda _, axes, *arguments: (_backward(*_batch_axis_first(axes, arguments)), 0)
)


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(_tensors.SECOND_DERIVATIVE)


@torch.library.custom_op("rkhs_fast::refuse", mutates_args=())
def _refuse_when_run(adjoint: Tensor) -> Tensor:
    """Refuse a second derivative when it is computed, and not already when it is traced.

    torch.compile traces the backward pass of a gradient even if that pass will never run.
    """
    _refuse()


_refuse_when_run.register_fake(torch.empty_like)
_refuse_when_run.register_vmap(lambda _, axes, adjoint: (_refuse_when_run(adjoint), axes[0]))


class _Forward(torch.autograd.Function):
    """The forward operator with its gradients.

    torch.func's transforms accept an autograd.Function, but not an operator's own rule for
    gradients.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(text: str, parameters: Any, X: Tensor, Z: Any, W: Any) -> Any:
        return _forward(text, parameters, X, Z, W)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.text = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> Any:
        wanted = "".join(["1" if flag else "0" for flag in ctx.needs_input_grad[1:]])
        find = _Backward.apply if torch.is_grad_enabled() else _backward
        found = find(ctx.text, wanted, G, *ctx.saved_tensors)
        return None, *_only_wanted(found, wanted)

    jvp = staticmethod(_refuse)


class _Backward(torch.autograd.Function):
    """The backward operator, whose own derivatives raise an error."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.shapes = [a.shape if isinstance(a, Tensor) else None for a in inputs]

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> Any:
        refusal = _refuse_when_run(sum(adjoint.detach().sum() for adjoint in adjoints))
        return tuple(None if shape is None else refusal.expand(shape) for shape in ctx.shapes)

    jvp = staticmethod(_refuse)


def _register_gradients(function: Any, operator: Any, name: str) -> None:
    """Give an autograd.Function's rules to its bare operator, which is what a traced graph holds.

    Forward mode is refused, because PyTorch would silently take that derivative to be zero.
    """
    operator.register_autograd(function.backward, setup_context=function.setup_context)
    reverse_mode = torch.library.get_kernel(f"rkhs_fast::{name}", "AutogradCPU")

    def guarded(keys: Any, *arguments: Any) -> Any:
        if any(isinstance(a, Tensor) and unpack_dual(a).tangent is not None for a in arguments):
            _refuse()
        return reverse_mode.call_boxed(keys, *arguments)

    _LIBRARY.impl(name, guarded, "AutogradCPU", with_keyset=True)


_LIBRARY = torch.library.Library("rkhs_fast", "IMPL")
_register_gradients(_Forward, _forward, "forward")
_register_gradients(_Backward, _backward, "backward")
