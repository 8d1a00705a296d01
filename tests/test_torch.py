"""gram and matvec inside PyTorch."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf
from rkhs_fast import _tensors

torch = pytest.importorskip("torch")
from rkhs_fast.torch import gram, matvec  # noqa: E402

KERNEL = reference.NESTED[0]
# PyTorch's compiler uses parts of PyTorch that it has deprecated.
compiling = pytest.mark.filterwarnings("ignore::DeprecationWarning")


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


def test_the_core_reads_and_writes_the_tensors_own_memory(rng, monkeypatch):
    def spy(kernel, *arrays, out):
        seen.extend(array.ctypes.data for array in (*arrays, out))
        rf.matvec(kernel, *arrays, out=out)

    seen, (X, Z, W, _) = [], inputs(rng, KERNEL)
    monkeypatch.setattr(_tensors, "matvec", spy)
    out = matvec(KERNEL, X, Z, W)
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
        (ValueError, r"X\[0, 0\] is NaN", lambda: gram(KERNEL, X * np.nan)),
        (TypeError, "real and dense", lambda: gram(KERNEL, X.detach().to_sparse())),
        (TypeError, "has a CustomKernel", lambda: gram(KERNEL + rf.CustomKernel(np.inner), X)),
    ]:
        with pytest.raises(error, match=message):
            call()
