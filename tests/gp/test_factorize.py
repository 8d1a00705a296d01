"""`factorize`, as a Gaussian-process library would use it."""

import pickle
import tracemalloc

import numpy as np
import pytest
import reference
from reference import assert_slopes
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rkhs_fast as rf


@pytest.mark.parametrize(("m", "equal_noise"), [(1, True), (60, True), (60, False), (700, False)])
def test_against_scikit_learn(rng, m, equal_noise):
    X, y = reference.make_data(rng, m, 3)
    X_new, noise = rng.normal(size=(300, 3)), 0.05 if equal_noise else rng.uniform(0.01, 1, m)
    gp = GaussianProcessRegressor(kernels.Matern([1, 2, 3], nu=2.5), alpha=noise, optimizer=None)
    mean, deviation = gp.fit(X, y).predict(X_new, return_std=True)
    kernel = rf.Matern([1, 2, 3], nu=2.5)
    M = rf.factorize(X, kernel, noise=noise)
    weights = M.solve(y)
    assert M.jitter == 0
    np.testing.assert_allclose(rf.matvec(kernel, X_new, X, weights), mean, atol=1e-10)
    np.testing.assert_allclose(M.variance(X_new), deviation**2, atol=1e-10)
    np.testing.assert_allclose(
        M.covariance(X_new), gp.predict(X_new, return_cov=True)[1], atol=1e-10
    )
    value, slopes = gp.log_marginal_likelihood(gp.kernel_.theta, eval_gradient=True)
    found = M.log_likelihood_and_grad(y)
    assert found.value == M.log_likelihood(y) == pytest.approx(value, rel=1e-10)
    np.testing.assert_allclose(found.d_parameters, slopes, rtol=1e-8, atol=1e-12)
    evidence = -(y @ weights + M.logdet() + m * np.log(2 * np.pi)) / 2
    assert evidence == pytest.approx(gp.log_marginal_likelihood(), rel=1e-10)


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
@pytest.mark.parametrize("form", ["float32", "sparse", "custom"])
def test_every_kernel_and_kind_of_input(rng, kernel, form):
    X, X_new = rng.normal(size=(2, 40, 3)).astype(np.float32)
    Y, K_new = rng.normal(size=(40, 3)), reference.gram(kernel, X, X_new)
    matrix = reference.gram(kernel, X) + 0.1 * np.eye(40)
    variance = (reference.gram(kernel, X_new) - K_new.T @ np.linalg.solve(matrix, K_new)).diagonal()
    if form == "sparse":
        X, X_new = sparse.csc_array(X), sparse.csr_matrix(X_new)
    custom = rf.CustomKernel(lambda A, B: reference.gram(kernel, A, B))
    M = rf.factorize(X, custom if form == "custom" else kernel, noise=0.1)
    np.testing.assert_allclose(M.solve(Y), np.linalg.solve(matrix, Y), atol=1e-10)
    np.testing.assert_allclose(M.variance(X_new), variance, atol=1e-10)
    assert M.logdet() == pytest.approx(np.linalg.slogdet(matrix)[1])
    assert M.variance(X_new[:0]).shape == (0,)


def test_right_sides_of_any_size(rng):
    X, y = reference.make_data(rng, 30, 2)
    M, sizes = rf.factorize(X, rf.Gaussian(), noise=0.1), np.array([0, 1e-250, 1, 1e250])
    np.testing.assert_allclose(M.solve(np.outer(y, sizes)), np.outer(M.solve(y), sizes), rtol=1e-9)
    assert not M.solve(0 * y).any()


def test_owns_its_data_and_can_be_pickled(rng):
    X, y = reference.make_data(rng, 30, 2)
    noise, X_new = np.full(30, 0.1), X + 0.1
    M = rf.factorize(X, rf.Gaussian(), noise=noise)
    expected = M.solve(y), M.variance(X_new)
    X[:], noise[:] = 0, 5
    for factor in (M, pickle.loads(pickle.dumps(M))):
        np.testing.assert_array_equal((factor.solve(y), factor.variance(X_new)), expected)


def test_no_noise_interpolates():
    M = rf.factorize([[0], [1], [3]], rf.Gaussian(), noise=0)
    assert M.jitter == 0
    assert 0 <= M.variance([[1]])[0] < 1e-14


def test_repeated_rows_get_jitter_and_a_warning():
    with pytest.warns(rf.AccuracyWarning, match="repeated.*jitter of 1.0e-14"):
        M = rf.factorize([[0], [0], [99]], rf.Gaussian(), noise=0)
    assert M.jitter == 1e-14
    first, second, third = M.solve([2, 2, 3])
    np.testing.assert_allclose([first + second, third], [2, 3])
    assert M.variance([[0]])[0] < 1e-14


@pytest.mark.parametrize("kernel", [rf.Linear(), rf.Polynomial()], ids=reference.name_of)
@pytest.mark.parametrize("noise", [1e-6, [1e-6, 1e-5, 1e-4, 0, 0]], ids=["equal", "per row"])
def test_large_rows_give_small_ones_no_jitter(kernel, noise):
    X = np.array([[1, 0, 0], [1, 1, 0], [0, 2, 0], [0, 0, 1e6], [0, 0, 1e6]])
    with pytest.warns(rf.AccuracyWarning, match="jitter"):
        M = rf.factorize(X, kernel, noise=noise)
    noise, K = np.full(5, noise), reference.gram(kernel, X[:3])
    variance = (K - K @ np.linalg.solve(K + np.diag(noise[:3]), K)).diagonal()
    np.testing.assert_allclose(M.variance(X[:3]), variance, rtol=1e-5)
    np.testing.assert_array_equal(M.noise[:3], noise[:3])
    assert M.jitter == (M.noise - noise).max() <= 1.01e-14 * kernel(X).max()


def test_rows_of_no_height():
    for X in ([[0.0]], [[0.0], [1e-3], [1e3]]):
        with pytest.warns(rf.AccuracyWarning, match="jitter"):
            M = rf.factorize(X, rf.Linear(), noise=0)
        assert np.isfinite(M.logdet())
        assert (M.variance(X) <= 1e-13 * np.square(X).ravel()).all()


def test_a_custom_kernel_whose_small_entries_are_rounding():
    table = np.array([[1, 1e-8], [1e-8, 1e-17]])
    with pytest.warns(rf.AccuracyWarning, match="jitter"):
        M = rf.factorize([[0], [1]], rf.CustomKernel(lambda A, B: table[A, B.T]), noise=0)
    assert M.jitter == 1e-14


def test_an_inaccurate_solve_is_warned_of(rng):
    M = rf.factorize(rng.random((60, 1)), rf.Gaussian(), noise=1e-13)
    with pytest.warns(rf.AccuracyWarning, match="relative residual"):
        M.solve(rng.normal(size=60))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": -1}, "noise must not be negative"),
        ({"noise": [1, -1]}, r"noise\[1\]"),
        ({"noise": [1, 1, 1]}, r"noise must be a number or have shape \(2,\)"),
        ({"noise": np.nan}, "noise is NaN"),
        ({"X": np.empty((0, 1))}, "X has no rows"),
        ({"kernel": rf.CustomKernel(lambda A, B: abs(A - B.T))}, "not positive semidefinite"),
        ({"kernel": rf.Polynomial(1e-9, degree=50)}, "overflows"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        rf.factorize(**{"X": [[0], [1]], "kernel": rf.Gaussian(), "noise": 1} | change)


def test_bad_arguments_to_the_methods():
    M = rf.factorize([[0], [1]], rf.Gaussian(), noise=1)
    with pytest.raises(ValueError, match="y has 3 rows, but X has 2"):
        M.solve([1, 2, 3])
    with pytest.raises(ValueError, match="X_new has 2 features, but X has 1"):
        M.variance([[1, 2]])
    with pytest.raises(ValueError, match="X_more has 2 features, but X has 1"):
        M.extended([[1, 2]])
    with pytest.raises(ValueError, match=r"noise must be a number or have shape \(1,\)"):
        M.extended([[2]], noise=[1, 1])
    with pytest.raises(ValueError, match="noise is needed"):
        M.extended([[2]], noise=3).extended([[4]])
    with pytest.raises(ValueError, match="needs the kernel's gradient"):
        rf.factorize([[0]], rf.CustomKernel(np.add), noise=1).log_likelihood_and_grad([1])
    with rf.config_context(max_memory=10**6), pytest.raises(MemoryError, match="covariance"):
        M.covariance(np.zeros((1000, 1)))


@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_of_nested_kernels(seed):
    rng = np.random.default_rng(seed)
    m, d, k = [(40, 3, 1), (1, 1, 2), (300, 2, 3), (33, 4, 1), (70, 1, 2), (700, 2, 1)][seed % 6]
    kernel = reference.random_kernel(rng, d, 1 + seed % 3)
    X, y = rng.normal(size=(m, d)), rng.normal(size=(m, k))
    noise = np.abs(kernel(X)).max() * rng.uniform(0.1, 1, () if seed % 4 < 2 else m)
    found = rf.factorize(X, kernel, noise=noise).log_likelihood_and_grad(y)
    assert found.value == pytest.approx(reference.log_likelihood(kernel, X, y, noise), rel=1e-10)
    assert np.shape(found.d_noise) == np.shape(noise)

    def value(parameters, logs):
        return reference.log_likelihood(kernel.with_parameters(parameters), X, y, np.exp(logs))

    point = {"parameters": kernel.parameters, "logs": np.log(noise)}
    slopes = {"parameters": found.d_parameters, "logs": np.asarray(found.d_noise * noise)}
    assert_slopes(rng, value, point, slopes, h=1e-5)


def test_the_gradient_stores_two_triangles_and_has_the_same_bits_on_any_threads(rng):
    X, y = reference.make_data(rng, m := 1300, 8)
    found = []
    for count in (1, 3):
        tracemalloc.start()
        with rf.config_context(n_threads=count):
            M = rf.factorize(X, 2 * rf.Matern(np.full(8, 3.0)), noise=0.1)
            found.append(M.log_likelihood_and_grad(y))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 1.6 * 8 * m**2
    np.testing.assert_equal(*map(vars, found))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (20, *[1] * 140), (650, 3, 0, 90), (5, 700)])
def test_extended_equals_factoring_again(rng, sizes):
    X, y = reference.make_data(rng, sum(sizes), 2)
    kernel, X_new = 2 * rf.Matern([1, 2]) + rf.Linear(), rng.normal(size=(9, 2))
    first = M = rf.factorize(X[: sizes[0]], kernel, noise=0.1)
    before = first.variance(X_new)
    for part in np.split(X, np.cumsum(sizes)[:-1])[1:]:
        M = M.extended(part)
    whole = rf.factorize(X, kernel, noise=0.1)
    np.testing.assert_array_equal(first.variance(X_new), before)
    np.testing.assert_allclose(M.solve(y), whole.solve(y), atol=1e-9)
    np.testing.assert_allclose(M.covariance(X_new), whole.covariance(X_new), atol=1e-11)
    found, expected = (factor.log_likelihood_and_grad(y) for factor in (M, whole))
    for name, value in vars(expected).items():
        np.testing.assert_allclose(getattr(found, name), value, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_extended_with_its_own_noise(rng, form):
    X, y = reference.make_data(rng, 12, 2)
    noise = np.r_[[0.1] * 6, [0.5] * 3, 1, 2, 3]
    M = rf.factorize(X[:6], rf.Gaussian(), noise=0.1).extended(form(X[6:9]), noise=0.5)
    M = M.extended(X[9:].tolist(), noise=[1, 2, 3])
    np.testing.assert_array_equal(M.noise, noise)
    assert M.log_likelihood(y) == pytest.approx(
        reference.log_likelihood(rf.Gaussian(), X, y, noise)
    )


def test_extended_by_rows_that_need_jitter(rng):
    M = rf.factorize([[0], [1]], rf.Gaussian(), noise=0)
    with pytest.warns(rf.AccuracyWarning, match="jitter"):
        M = M.extended([[0]])
    assert 0 < M.jitter <= 1e-13
    assert M.extended([[9]]).jitter == M.jitter  # and no second warning
    X = np.sort(rng.random((60, 1)), axis=0)
    M = rf.factorize(X[:4], rf.Gaussian(), noise=0)
    with pytest.warns(rf.AccuracyWarning, match="jitter"):
        M = M.extended(X[4:])
    assert M.jitter <= 1e-12
    assert M.covariance(X).diagonal().min() >= 0


@pytest.mark.parametrize(("noise", "inverted"), [(0.05, True), (1e-11, False)])
def test_the_variances_of_many_rows_are_those_of_few(rng, noise, inverted):
    X, X_new = rng.normal(size=(700, 3)), rng.normal(size=(600, 3))
    M = rf.factorize(X, rf.Gaussian(2.0), noise=noise)
    few = np.hstack([M.variance(part) for part in np.split(X_new, 3)])
    np.testing.assert_allclose(M.variance(X_new), few, rtol=1e-4 * (not inverted), atol=2e-14)
