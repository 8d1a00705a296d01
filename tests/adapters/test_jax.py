"""gram and matvec inside JAX."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 2)
from jax.scipy.sparse import linalg  # noqa: E402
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


def assert_trees_agree(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-8, 1e-10), found, expected)


def sums_over_rows(X, Z, W, parameters):
    K, f = gram(KERNEL, X, Z, parameters), matvec(KERNEL, X, Z, W, parameters)
    return (K**2).sum() + (f**2).sum() + (matvec(KERNEL, X, Z, W) ** 2).sum()


@pytest.mark.parametrize("how", ["shard_map", "unchecked", "auto", "explicit"])
def test_gradients_with_the_rows_on_two_devices(rng, how):
    X, *others = inputs(rng, KERNEL)
    kind = jax.sharding.AxisType.Auto if how == "auto" else jax.sharding.AxisType.Explicit
    mesh, rows = jax.make_mesh((2,), ("rows",), (kind,)), jax.P("rows")
    sharded = jax.shard_map(
        lambda *arrays: jax.lax.psum(sums_over_rows(*arrays), "rows"),
        mesh=mesh,
        in_specs=(rows, jax.P(), jax.P(), jax.P()),
        out_specs=jax.P(),
        check_vma=how == "shard_map",
    )
    function = sums_over_rows if how in ("auto", "explicit") else sharded
    for wanted in (0, 1, 2, 3), 2:
        expected = jax.jit(jax.value_and_grad(sums_over_rows, wanted))(X[:4], *others)
        with jax.set_mesh(mesh):
            step = jax.jit(jax.value_and_grad(function, wanted))
            assert_trees_agree(step(jax.device_put(X[:4], rows), *others), expected)


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_jaxs_linear_solvers_and_gradients_through_them(rng, solver):
    def iterative(X, Z, b, parameters):
        def product(v):
            return matvec(KERNEL, X, X if solver == "cg" else Z, v, parameters) + 9 * v

        return (getattr(linalg, solver)(product, b, tol=1e-13)[0] ** 3).sum()

    def direct(X, Z, b, parameters):
        K = gram(KERNEL, X, X if solver == "cg" else Z, parameters)
        return (jax.numpy.linalg.solve(K + 9 * np.eye(4), b) ** 3).sum()

    X, *others = inputs(rng, KERNEL)
    steps = (jax.jit(jax.value_and_grad(f, (0, 1, 2, 3))) for f in (iterative, direct))
    assert_trees_agree(*(step(X[:4], *others) for step in steps))


def test_the_product_is_linear_in_w_to_every_transform(rng):
    X, Z, W, _ = inputs(rng, KERNEL)
    K, product = KERNEL(X, Z), lambda W: matvec(KERNEL, X, Z, W)
    assert_allclose(jax.jacfwd(product)(W), K)
    assert_allclose(jax.linear_transpose(product, W)(np.ones(5))[0], K.sum(axis=0))
    assert_allclose(jax.hessian(lambda W: (product(W) ** 2).sum())(W), 2 * K.T @ K)


def test_values_that_are_not_finite_spoil_only_what_depends_on_them(rng):
    X, Z, W, _ = inputs(rng, KERNEL)
    G = np.array([1, np.inf, 1, 1, 1])
    X[0, 1] = np.nan
    out, pull = jax.vjp(lambda X, W: matvec(KERNEL, X, Z, W), X, W)
    d_X, d_W = pull(G)
    assert np.isnan(out[0]) and np.isnan(d_X[:2]).all() and np.isnan(d_W).all()
    assert_allclose(out[1:], rf.matvec(KERNEL, X[1:], Z, W))
    assert_allclose(d_X[2:], rf.matvec_vjp(KERNEL, X[2:], Z, W, G[2:]).d_X)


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

    twice, forward = jax.grad(lambda X: jax.grad(total)(X).sum()), jax.jacfwd(total)
    for refused in jax.hessian(total), twice, forward, jax.jit(forward):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            refused(X)
    with pytest.raises(ValueError, match="X has 2 features, but length_scale has 3"):
        jax.jit(gram, static_argnums=0)(rf.Gaussian([1, 2, 3]), X)
    array, elsewhere = jax.numpy.asarray(X), type("Device", (), {"platform": "gpu"})()
    monkeypatch.setattr(type(array), "devices", lambda _: {elsewhere})
    with pytest.raises(ValueError, match=r"X is on the device .* computes on the CPU"):
        gram(KERNEL, array)
