"""gram and matvec inside PyTorch."""

import inspect
import sys

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402

from rkhs_fast.torch import gram, matvec  # noqa: E402

KERNEL = reference.NESTED[0]


def compiling(test):
    old = pytest.mark.skipif(
        torch.__version__ < "2.13", reason="it cannot trace a frozen dataclass"
    )
    # PyTorch's compiler uses parts of PyTorch that it has deprecated.
    return old(pytest.mark.filterwarnings("ignore::DeprecationWarning")(test))


def inputs(rng, kernel, *batch, k=()):
    arrays = [rng.normal(size=(*batch, *shape)) for shape in ((5, 2), (4, 2), (4, *k))]
    arrays.append(kernel.parameters + 0.1 * rng.normal(size=(*batch, len(kernel.parameters))))
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def loss(X, Z, W, parameters, kernel=KERNEL):
    both = gram(kernel, X, Z, parameters).sin().sum() + gram(kernel, X).sum()
    return both + matvec(kernel, X, Z, W, parameters).sin().sum() + matvec(kernel, Z, Z, W).sum()


def with_gradients(function, tensors):
    value = function(*tensors)
    return value, *torch.autograd.grad(value, tensors)


@pytest.mark.parametrize("kernel", reference.KERNELS + reference.NESTED, ids=reference.name_of)
def test_values_and_pytorchs_check_of_the_gradients(rng, kernel):
    X, Z, W, parameters = tensors = inputs(rng, kernel, k=(2,))
    x, z, w, vector = (tensor.detach().numpy() for tensor in tensors)
    K = reference.gram(kernel.with_parameters(vector), x, z)
    assert_allclose(gram(kernel, X, Z, parameters).detach(), K, 1e-12)
    assert_allclose(matvec(kernel, X, Z, W, parameters).detach(), K @ w, 1e-11)
    assert_allclose(gram(kernel, X).detach(), reference.gram(kernel, x), 1e-12)

    def outputs(X, Z, W, p):
        return matvec(kernel, X, Z, W, p), gram(kernel, X, Z, p), gram(kernel, X, None, p)

    assert torch.autograd.gradcheck(outputs, tensors, fast_mode=True, check_batched_grad=True)


def test_each_input_alone_and_batches_of_gradients(rng):
    tensors = inputs(rng, KERNEL)
    _, *whole = with_gradients(loss, tensors)
    for index, expected in enumerate(whole):
        alone = [tensor.detach().requires_grad_(i == index) for i, tensor in enumerate(tensors)]
        torch.testing.assert_close(torch.autograd.grad(loss(*alone), alone[index])[0], expected)
    X, Z, W, _ = tensors
    jacobian = torch.func.jacrev(lambda W: matvec(KERNEL, X, Z, W))(W)
    torch.testing.assert_close(jacobian, gram(KERNEL, X, Z))


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, 0, 0, None), (1, 0, None, 0)])
def test_vmap(rng, axes):
    members, step = inputs(rng, KERNEL, 3), torch.func.grad_and_value(loss, (0, 1, 2, 3))
    batch = [t[0] if a is None else t.movedim(0, a) for t, a in zip(members, axes, strict=True)]
    gradients, values = torch.vmap(step, axes)(*batch)
    for i in range(3):
        own = [t[0 if axis is None else i] for t, axis in zip(members, axes, strict=True)]
        torch.testing.assert_close(
            (values[i], *(g[i] for g in gradients)), with_gradients(loss, own)
        )
    outer = torch.autograd.grad(torch.vmap(loss, axes)(*batch).sum(), members[2])[0]
    torch.testing.assert_close(outer.sum(0), gradients[2].sum(0))


@compiling
def test_compile_makes_one_graph_for_each_kernel(rng):
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for kernel in rf.Gaussian(1.0), rf.Gaussian(2.0), reference.NESTED[1]:
        tensors = inputs(rng, kernel)
        found, expected = (
            with_gradients(lambda *a, f=f, k=kernel: f(*a, k), tensors) for f in (compiled, loss)
        )
        torch.testing.assert_close(found, expected)


@compiling
def test_a_kernel_that_is_made_inside_a_compiled_function(rng):
    def function(X):
        return gram(rf.Constant(3.0), X) + gram(2.0 * KERNEL, X)

    X = torch.tensor(rng.normal(size=(3, 2)))
    torch.testing.assert_close(torch.compile(function, backend="eager")(X), function(X))


class Bump(torch.nn.Module):
    """exp(-x^2 / 2), whose slope at 0.5 is SLOPE."""

    kernel = rf.Gaussian(1.0)

    def forward(self, X):
        return gram(self.kernel, X, torch.zeros(1, 1)).sum()


SLOPE = -0.5 * np.exp(-0.125)


def half():
    return torch.tensor([[0.5]], requires_grad=True)


def compile_afresh(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def by_dual_numbers(function, X):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, X))).tangent


@compiling
def test_compiled_transforms():
    batch, f = torch.full((2, 1, 1), 0.5, requires_grad=True), Bump()
    compile_afresh(torch.vmap(f))(batch).sum().backward()
    assert_allclose(batch.grad, SLOPE, 1e-6)
    slopes = compile_afresh(torch.vmap(torch.func.grad(f)))(batch)
    assert_allclose(slopes.detach(), SLOPE, 1e-6)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        slopes.sum().backward()


@compiling
@pytest.mark.parametrize("wrap", [lambda f: f, compile_afresh], ids=["eager", "compiled"])
def test_forward_mode_and_second_derivatives_are_refused_and_never_zero(wrap):
    f, func = Bump(), torch.func
    for derivative in (
        func.jacfwd(f),
        lambda X: func.jvp(f, (X,), (X,)),
        lambda X: by_dual_numbers(f, X),
        func.grad(lambda X: func.grad(f)(X).sum()),
    ):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            wrap(derivative)(half().detach())


@compiling
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_gradient(strict):
    X = half()
    f = torch.export.export(Bump(), (X.detach(),), strict=strict).module()
    (slope,) = torch.autograd.grad(f(X), X, create_graph=True)
    assert_allclose(slope.detach(), SLOPE, 1e-6)
    for refused in slope.backward, lambda: torch.func.jacfwd(f)(X.detach()):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            refused()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoilt", ["X", "Z", "W", "parameters", "G"])
@pytest.mark.parametrize("form", ["gram", "symmetric", "matvec"])
def test_values_that_are_not_finite_flow_as_in_pytorchs_own_operations(rng, form, spoilt, value):
    def own(X, Z, W, parameters):
        gaps = X[:, None] - (X if form == "symmetric" else Z)
        K = (-(gaps / parameters.exp()).square().sum(-1) / 2).exp()
        return K @ W if form == "matvec" else K

    def ours(X, Z, W, parameters):
        if form == "matvec":
            return matvec(kernel, X, Z, W, parameters)
        return gram(kernel, X, None if form == "symmetric" else Z, parameters)

    def results(function, value):
        (tensors | {"G": G})[spoilt].detach().view(-1)[-1] = value
        out = function(**tensors)
        return out, *torch.autograd.grad(out, [*tensors.values()], G, materialize_grads=True)

    kernel = rf.Gaussian()
    tensors = dict(zip(["X", "Z", "W", "parameters"], inputs(rng, kernel, k=(2,)), strict=True))
    G = torch.tensor(rng.normal(size=own(**tensors).shape))
    torch.testing.assert_close(results(ours, value), results(own, np.nan), equal_nan=True)


def test_a_gradient_scaler_skips_the_steps_that_overflow(rng):
    X, Z, W, parameters = tensors = [t.detach().float() for t in inputs(rng, KERNEL)]
    optimizer = torch.optim.SGD([t.requires_grad_() for t in tensors], lr=1e-3)
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=0.1), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append((matvec(KERNEL, X, Z, W, parameters) - 10).square().sum())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[1] == losses[0]


def test_precision_layouts_and_empty_tensors(rng):
    X, Z, W, parameters = (tensor.detach() for tensor in inputs(rng, KERNEL))
    expected = matvec(KERNEL, X, Z, W, parameters)
    assert torch.equal(
        matvec(KERNEL, X.T.contiguous().T, Z.tolist(), W.numpy(), parameters), expected
    )
    singles = [t.float().requires_grad_() for t in (X, Z, W)] + [parameters.requires_grad_()]
    found = with_gradients(lambda *a: matvec(KERNEL, *a).sum(), singles)
    assert [t.dtype for t in found] == [torch.float32] * 4 + [torch.float64]
    assert_allclose(found[0].detach(), expected.sum(), 1e-5)
    assert gram(KERNEL, X.bfloat16()).dtype == torch.float32
    assert gram(KERNEL, X.float(), Z.int()).dtype == torch.float64
    none = X[:0].requires_grad_()
    assert with_gradients(lambda X: matvec(KERNEL, X, Z, W).sum(), [none])[1].shape == (0, 2)


def test_the_core_reads_and_writes_the_tensors_own_memory(rng):
    def watch(frame, event, _):
        if event == "call" and frame.f_code is inspect.unwrap(rf.matvec).__code__:
            seen.extend(frame.f_locals[name].ctypes.data for name in ("X", "Z", "W", "out"))

    seen, (X, Z, W, _), before = [], inputs(rng, KERNEL), sys.getprofile()
    sys.setprofile(watch)
    try:
        out = matvec(KERNEL, X, Z, W)
    finally:
        sys.setprofile(before)
    assert seen == [tensor.data_ptr() for tensor in (X, Z, W, out)]


def test_refusals(rng):
    X, Z, W, parameters = inputs(rng, KERNEL)
    (first,) = torch.autograd.grad(matvec(KERNEL, X, Z, W).sum(), X, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.square().sum().backward()
    for error, message, call in [
        (ValueError, "Z is on the device meta", lambda: gram(KERNEL, X, Z.to("meta"))),
        (ValueError, "X must be 2-D", lambda: gram(KERNEL, X[None])),
        (ValueError, "Z has 1 features", lambda: gram(KERNEL, X, Z[:, :1])),
        (ValueError, r"W must have shape \(4,\)", lambda: matvec(KERNEL, X, Z, W[:3])),
        (ValueError, "parameters must have shape", lambda: gram(KERNEL, X, Z, parameters[1:])),
        (TypeError, "real and dense", lambda: gram(KERNEL, X.detach().to_sparse())),
        (TypeError, "has a CustomKernel", lambda: gram(KERNEL + rf.CustomKernel(np.inner), X)),
    ]:
        with pytest.raises(error, match=message):
            call()
