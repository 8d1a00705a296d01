"""Values and gradients of nested kernels, against the reference and its finite differences."""

import numpy as np
import pytest
import reference
from calls import diagonal
from internals import columns_of
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_slopes
from scipy import sparse

import rkhs_fast as rf

EVERYTHING = ("rows", "centers", "parameters")


def assert_gradients(rng, kernel, m, n, d, k):
    X, Z = rng.normal(size=(m, d)), rng.normal(size=(n, d))
    W, G, dense = rng.normal(size=(n, k)), rng.normal(size=(m, k)), rng.normal(size=(m, n))
    point = {"d_X": X, "d_Z": Z, "d_parameters": kernel.parameters}

    def K(d_X, d_Z, d_parameters):
        return reference.gram(kernel.with_parameters(d_parameters), d_X, d_Z)

    found = rf.matvec_vjp(kernel, X, Z, W, G)
    assert_slopes(rng, lambda **at: np.sum(G * (K(**at) @ W)), point, vars(found))
    expected = K(**point).T @ G
    assert_allclose(found.d_W, expected, atol=1e-11 * np.abs(expected).max())
    found = rf.gram_vjp(kernel, X, Z, dense)
    assert_slopes(rng, lambda **at: np.sum(dense * K(**at)), point, vars(found))


@pytest.mark.parametrize("seed", range(24))
def test_random_nestings(simd, seed):
    rng = np.random.default_rng(seed)
    m, n, d, k = [(53, 37, 3, 1), (7, 70, 2, 3), (1, 1, 1, 1), (13, 9, 18, 20)][seed % 4]
    kernel = reference.random_kernel(rng, d, 1 + seed % 5)
    X, Z, W = rng.normal(size=(m, d)), rng.normal(size=(n, d)), rng.normal(size=(n, k))
    K = reference.gram(kernel, X, Z)
    close = {"rtol": 1e-11, "atol": 1e-12 * n * np.abs(K).max()}
    assert_allclose(kernel(X, Z), K, **close)
    assert_allclose(kernel(sparse.csr_array(X), Z), K, **close)
    assert_allclose(kernel(X, sparse.csr_array(Z)), K, **close)
    assert_allclose(kernel(sparse.csr_array(X), sparse.csr_array(Z)), K, **close)
    assert_allclose(rf.matvec(kernel, X, Z, W), K @ W, **close)
    for rows in (X, sparse.csr_array(X)):
        assert_allclose(diagonal(kernel, rows), reference.gram(kernel, X).diagonal(), rtol=1e-11)
    single = kernel(X.astype("f"), Z.astype("f"))
    assert single.dtype == np.float32
    assert_allclose(single, K, atol=1e-4 * np.abs(K).max())
    assert_gradients(rng, kernel, m, n, d, k)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    "kernel",
    [*reference.KERNELS, rf.Periodic(2.0, period=3.0), rf.Constant()],
    ids=reference.name_of,
)
def test_every_leaf_alone_and_in_a_product(simd, rng, kernel, k):
    assert_gradients(rng, kernel, 50, 35, 3, k)
    assert_gradients(rng, 2 * (kernel * rf.Gaussian(3.0)), 50, 35, 3, k)


@pytest.mark.parametrize("kernel", reference.NESTED, ids=reference.name_of)
def test_many_tasks_give_the_same_bits_on_any_threads(rng, kernel):
    assert_gradients(rng, kernel, 1500, 130, 2, 1)
    X, Z, G = rng.normal(size=(3000, 2)), rng.normal(size=(300, 2)), rng.normal(size=(3000, 300))
    results = []
    for count in (1, 3):
        with rf.config_context(n_threads=count):
            results.append((rf.gram_vjp(kernel, X, Z, G), rf.matvec_vjp(kernel, X, Z, Z, X)))
    for one, many in zip(*results, strict=True):
        for name, value in vars(one).items():
            assert_array_equal(value, getattr(many, name))


def test_a_formula_too_large_to_keep_is_evaluated_again(rng):
    parts = [rf.Matern(scale) for scale in np.linspace(1, 2, 60)]
    X, Z = rng.normal(size=(30, 2)), rng.normal(size=(1000, 2))
    whole, *each = (rf.matvec_vjp(k, X, Z, Z[:, 0], X[:, 0]) for k in (sum(parts), *parts))
    for name in ("d_X", "d_Z", "d_W"):
        assert_allclose(getattr(whole, name), sum(getattr(e, name) for e in each), atol=1e-9)
    assert_allclose(whole.d_parameters, [e.d_parameters[0] for e in each], atol=1e-9)


@pytest.mark.parametrize("kernel", [rf.Gaussian(), *reference.NESTED], ids=reference.name_of)
def test_spans_add_up_and_each_gradient_stands_alone(rng, kernel):
    X, Z, G = rng.normal(size=(20, 2)), rng.normal(size=(150, 2)), rng.normal(size=(20, 150))
    columns = columns_of(kernel, Z)
    whole = columns.contract(X, G, EVERYTHING)
    assert whole.value == pytest.approx(np.sum(G * reference.gram(kernel, X, Z)))
    for name in EVERYTHING:
        spans = slice(0, 64), slice(64, 150)
        a, b = (getattr(columns.block_contract(X, s, G[:, s], [name]), f"d_{name}") for s in spans)
        found = np.vstack([a, b]) if name == "centers" else a + b
        assert_allclose(found, getattr(whole, f"d_{name}"), atol=1e-11)


@pytest.mark.parametrize(
    "kernel",
    [
        rf.Transformed(rf.Exponential(), [[0.3, 0.1], [0.7, -1.1]]),
        rf.Periodic(period=(0.7, 1.9)),
        rf.Gaussian() * rf.LaplacianL1().on([1]),
    ],
    ids=reference.name_of,
)
def test_far_from_the_origin(rng, kernel):
    X, G = rng.integers(-64, 64, (40, 2)) / 32, rng.normal(size=(40, 40))
    assert_allclose(kernel(X + 2.0**31), reference.gram(kernel, X), atol=1e-13)
    assert (kernel(X + 2.0**31, X + 2.0**31).diagonal() == 1).all()
    near, far = (rf.gram_vjp(kernel, A, None, G) for A in (X, X + 2.0**31))
    for name in ("d_X", "d_Z", "d_parameters"):
        assert_allclose(getattr(far, name), getattr(near, name), atol=1e-10)


def test_a_mapped_cusp_has_no_gradient_at_its_tip(simd, rng):
    kernel = rf.Transformed(rf.Exponential(), rng.normal(size=(37, 5)))
    Z = rng.normal(size=(45, 37))
    found = rf.gram_vjp(kernel, Z[4:11], Z, np.eye(45)[4:11])
    assert not (found.d_X.any() or found.d_Z.any() or found.d_parameters.any())


@pytest.mark.parametrize("kernel", [rf.Gaussian(), *reference.NESTED], ids=reference.name_of)
@pytest.mark.parametrize(("m", "n"), [(0, 3), (3, 0), (0, 0)])
def test_no_rows_or_no_centres(kernel, m, n):
    X, Z = np.ones((m, 2)), np.ones((n, 2))
    for found in (
        rf.gram_vjp(kernel, X, Z, np.ones((m, n))),
        rf.matvec_vjp(kernel, X, Z, np.ones(n), np.ones(m)),
    ):
        assert_array_equal(found.d_X, 0 * X)
        assert_array_equal(found.d_Z, 0 * Z)
        assert_array_equal(found.d_parameters, 0 * kernel.parameters)


def test_any_layout_and_precision(rng):
    kernel, (X, Z, G) = reference.NESTED[0], rng.normal(size=(3, 6, 6)).astype("f")
    expected = rf.gram_vjp(kernel, *(A.astype(float) for A in (X, Z, G)))
    single = rf.gram_vjp(kernel, X, Z, G)
    assert_array_equal(single.d_X, expected.d_X.astype("f"), strict=True)
    for form in (np.asfortranarray(G, float), G.astype(">f8"), G[::-1].astype(float)[::-1]):
        assert_array_equal(rf.gram_vjp(kernel, X, Z, form).d_Z, expected.d_Z)
    constant = np.broadcast_to(np.ones(6), (6, 6))
    assert_array_equal(*(rf.gram_vjp(kernel, X, Z, A).d_X for A in (constant, constant.copy())))


def test_bad_arguments_are_named():
    X, kernel = np.ones((3, 2)), rf.Gaussian()
    with pytest.raises(ValueError, match=r"G must have the shape of the Gram matrix, \(3, 3\)"):
        rf.gram_vjp(kernel, X, X, X)
    with pytest.raises(ValueError, match=r"G must have the shape of the product, \(3,\)"):
        rf.matvec_vjp(kernel, X, X, X[:, 0], X)
    with pytest.raises(ValueError, match=r"G\[0, 0\] is NaN"):
        rf.matvec_vjp(kernel, X, X, X, X * np.nan)
    with pytest.raises(ValueError, match=r"matvec_vjp needs the kernel's gradient.*CustomKernel"):
        rf.matvec_vjp(kernel + rf.CustomKernel(kernel), X, X, X, X)
    with pytest.raises(ValueError, match="gram_vjp needs dense points"):
        rf.gram_vjp(kernel, sparse.csr_array(X), X, np.ones((3, 3)))
