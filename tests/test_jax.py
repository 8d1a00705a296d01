"""gram and matvec inside JAX."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf

jax = pytest.importorskip("jax")
from jax.test_util import check_grads  # noqa: E402

from rkhs_fast.jax import gram, matvec  # noqa: E402

KERNEL = reference.NESTED[0]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def inputs(rng, kernel, *batch, k=()):
    arrays = [rng.normal(size=(*batch, *shape)) for shape in ((5, 2), (4, 2), (4, *k))]
    return *arrays, kernel.parameters + 0.1 * rng.normal(size=(*batch, len(kernel.parameters)))


def loss(X, Z, W, parameters):
    both = (gram(KERNEL, X, Z, parameters) ** 2).sum() + gram(KERNEL, X).sum()
    return both + (matvec(KERNEL, X, Z, W, parameters) ** 2).sum()


STEP = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))


@pytest.mark.parametrize(
    "kernel", [rf.Matern([1.0, 2.0]), *reference.NESTED], ids=reference.name_of
)
def test_values_and_jaxs_check_of_the_gradients(rng, kernel):
    @jax.jit
    def outputs(X, Z, W, p):
        return matvec(kernel, X, Z, W, p), gram(kernel, X, Z, p), gram(kernel, X, None, p)

    X, Z, W, parameters = arrays = inputs(rng, kernel, k=(2,))
    moved = kernel.with_parameters(parameters)
    expected = (
        reference.gram(moved, X, Z) @ W,
        reference.gram(moved, X, Z),
        reference.gram(moved, X),
    )
    for found, right in zip(outputs(*arrays), expected, strict=True):
        assert_allclose(found, right, 1e-11)
    check_grads(outputs, arrays, order=1, modes=["rev"])


def test_each_input_alone_without_jit_and_batches_of_gradients(rng):
    X, Z, W, _ = arrays = inputs(rng, KERNEL)
    for index, expected in enumerate(STEP(*arrays)[1]):
        assert_allclose(jax.grad(loss, index)(*arrays), expected, 1e-10)
    assert_allclose(jax.jacrev(lambda W: matvec(KERNEL, X, Z, W))(W), KERNEL(X, Z), 1e-12)


@pytest.mark.parametrize("axes", [(0, None, None, None), (None, 0, 0, None), (1, 0, None, 0)])
def test_vmap(rng, axes):
    members = inputs(rng, KERNEL, 3)
    pairs = list(zip(members, axes, strict=True))
    batch = [a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in pairs]
    found = jax.tree.leaves(jax.jit(jax.vmap(STEP, axes))(*batch))
    for i in range(3):
        expected = jax.tree.leaves(STEP(*(a[0 if axis is None else i] for a, axis in pairs)))
        for ours, right in zip(found, expected, strict=True):
            assert_allclose(ours[i], right, 1e-10)


def test_nested_vmap_and_the_gradient_of_a_vmap(rng):
    X, Z, W, _ = inputs(rng, KERNEL)
    entry = jax.vmap(lambda x, z: gram(KERNEL, x[None], z[None])[0, 0], (None, 0))
    assert_allclose(jax.vmap(entry, (0, None))(X, Z), KERNEL(X, Z), 1e-12)
    found = jax.grad(lambda Z: jax.vmap(lambda x: matvec(KERNEL, x[None], Z, W))(X).sum())(Z)
    assert_allclose(found, rf.matvec_vjp(KERNEL, X, Z, W, np.ones(5)).d_Z, 1e-11)


def test_single_precision_and_empty_arrays(rng):
    X, Z, W, _ = inputs(rng, KERNEL)
    with jax.enable_x64(False):
        value, d_X = jax.value_and_grad(lambda X: matvec(KERNEL, X, Z.tolist(), W).sum())(X)
        assert matvec(KERNEL, X[:0], Z, W).shape == (0,)
    assert value.dtype == d_X.dtype == np.float32
    assert_allclose(d_X, rf.matvec_vjp(KERNEL, X, Z, W, np.ones(5)).d_X, atol=1e-4)


def test_refusals(rng, monkeypatch):
    X, Z, W, _ = inputs(rng, KERNEL)

    def total(X):
        return matvec(KERNEL, X, Z, W).sum()

    for second in jax.hessian(total), jax.grad(lambda X: jax.grad(total)(X).sum()):
        with pytest.raises(NotImplementedError, match="second derivatives"):
            second(X)
    with pytest.raises(ValueError, match="X has 2 features, but length_scale has 3"):
        jax.jit(gram, static_argnums=0)(rf.Gaussian([1, 2, 3]), X)
    with pytest.raises(Exception, match=r"X\[0, 0\] is NaN"):
        total(X * np.nan).block_until_ready()
    array, elsewhere = jax.numpy.asarray(X), type("Device", (), {"platform": "gpu"})()
    monkeypatch.setattr(type(array), "devices", lambda _: {elsewhere})
    with pytest.raises(ValueError, match=r"X is on the device .* computes on the CPU"):
        gram(KERNEL, array)
