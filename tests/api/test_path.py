"""reg_path against loops of real refits."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import KERNELS, make_data, name_of
from scipy import sparse

import rkhs_fast as rf

GAUSSIAN, REGS = rf.Gaussian(1.3), [1e-5, 1e-2, 3.0]
exact_and_fixed = pytest.mark.parametrize("n", [None, 6], ids=["exact", "fixed"])


def refits(kernel, X, y, reg, centers, sample_weight=None, intercept=False):
    p, total = reference.shares(len(X), sample_weight), 0.0
    for i in np.flatnonzero(p):
        others = p * (np.arange(len(X)) != i)
        weights, b = reference.ridge(kernel, X, y, reg, centers, others, intercept)
        f = reference.gram(kernel, X[i : i + 1], X if centers is None else centers) @ weights + b
        total += p[i] * (y[i] - f[0]) ** 2
    return total


@exact_and_fixed
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("k", [None, 1, 2])
def test_errors_and_models(rng, n, intercept, weighted, k):
    X, y = make_data(rng, 21, 2, k=k)
    X[3] = X[4]
    centers = n and rng.normal(size=(n, 2))
    weight = np.r_[0, 9, rng.uniform(size=19)] if weighted else None
    path = rf.reg_path(
        X, y, GAUSSIAN, REGS, centers=centers, sample_weight=weight, intercept=intercept
    )
    expected = np.array([refits(GAUSSIAN, X, y, reg, centers, weight, intercept) for reg in REGS])
    assert path.loo_error.shape == (3, *y.shape[1:])
    assert_allclose(path.loo_error, expected, rtol=1e-7)
    assert path.best_reg == path.model().info.reg == REGS[expected.reshape(3, -1).sum(1).argmin()]

    model, units = path.model(0.004), X if n is None else centers
    weights, b = reference.ridge(GAUSSIAN, X, y, 0.004, centers, weight, intercept)
    assert_allclose(model.predict(X), reference.gram(GAUSSIAN, X, units) @ weights + b, atol=1e-9)
    value = reference.objective(GAUSSIAN, units, weights, b, X, y, 0.004, sample_weight=weight)
    assert model.info.objective == pytest.approx(value)


@exact_and_fixed
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_every_kernel(rng, n, kernel):
    X, y = make_data(rng, 15, 2)
    centers = n and X[[0, 1, 2, 3, 3, 4]]
    path = rf.reg_path(X, y, kernel, REGS, centers=centers, intercept=True)
    expected = [refits(kernel, X, y, reg, centers, intercept=True) for reg in REGS]
    assert_allclose(path.loo_error, expected, rtol=1e-6)


@exact_and_fixed
def test_the_error_is_that_of_the_librarys_own_refits(rng, n):
    X, y = make_data(rng, 12, 2)
    fixed = {"centers": X[:n], "move_centers": False} if n else {}
    fit = rf.fit_units if n else rf.fit_exact
    models = (
        fit(np.delete(X, i, 0), np.delete(y, i), GAUSSIAN, reg=0.01, **fixed) for i in range(12)
    )
    errors = [y[i] - model.predict(X)[i] for i, model in enumerate(models)]
    path = rf.reg_path(X, y, GAUSSIAN, [0.01], centers=fixed.get("centers"))
    assert path.loo_error[0] == pytest.approx(np.mean(np.square(errors)))


@exact_and_fixed
def test_sparse_rows_custom_kernels_and_the_level_of_y(rng, n):
    X, y = make_data(rng, 30, 3)
    X[X < 0.2] = 0
    custom = rf.CustomKernel(lambda A, B: reference.gram(GAUSSIAN, A, B))
    cases = [(X, y, GAUSSIAN), (sparse.csc_array(X), y, GAUSSIAN), (X, y + 1e6, custom)]
    first, *others = (
        rf.reg_path(*case, REGS, centers=n and X[:n], intercept=True).loo_error for case in cases
    )
    assert_allclose(others, [first, first], rtol=1e-6)


@exact_and_fixed
@pytest.mark.parametrize("reg", [0, 1e-13])
def test_a_model_below_the_rounding_of_the_eigenvalues(rng, n, reg):
    X, y = make_data(rng, 12, 3)
    model = rf.reg_path(X, y, GAUSSIAN, REGS, centers=n and X[:n]).model(reg)
    weights, _ = reference.ridge(GAUSSIAN, X, y, reg, X[:n])
    assert_allclose(model.weights, weights, rtol=1e-6)


def test_many_blocks_of_rows_agree_with_the_hat_matrix(rng):
    X, y = make_data(rng, 20000, 2)
    K, penalty = reference.gram(GAUSSIAN, X, X[:8]), 19999e-4 * reference.gram(GAUSSIAN, X[:8])
    S = np.linalg.solve(K.T @ K + penalty, K.T)
    errors = (y - K @ (S @ y)) / (1 - np.sum(K * S.T, axis=1))
    path = rf.reg_path(X, y, GAUSSIAN, [1e-4], centers=X[:8])
    assert path.loo_error[0] == pytest.approx(np.mean(errors**2), rel=1e-9)


def test_the_path_keeps_its_own_data(rng):
    X, y = make_data(rng, 20, 2)
    queries, path = X.copy(), rf.reg_path(X, y, GAUSSIAN, REGS)
    before = path.model().predict(queries)
    X[:], y[:] = 0, 0
    assert_allclose(path.model().predict(queries), before)


@pytest.mark.parametrize("intercept", [False, True])
def test_auto_with_fixed_centres_has_the_least_error(rng, intercept):
    X, y = make_data(rng, 60, 2, k=2)
    problem = {"centers": X[:25], "sample_weight": rng.uniform(size=60), "intercept": intercept}
    model = rf.fit_units(X, y, GAUSSIAN, reg="auto", move_centers=False, **problem)
    path = rf.reg_path(X, y, GAUSSIAN, [model.info.reg, *np.logspace(-9, 1, 200)], **problem)
    errors = path.loo_error.sum(axis=1)
    assert errors[0] <= 1.005 * errors.min()
    # E is right to about 1e-14, and so the predictions to the root of that.
    assert_allclose(model.predict(X), path.model(model.info.reg).predict(X), atol=1e-7)


@pytest.mark.parametrize("regs", [[], [[1.0]], 0.1, [1.0, 0.0], [-1.0], [np.nan]])
def test_bad_grids(rng, regs):
    with pytest.raises(ValueError, match="regs"):
        rf.reg_path(*make_data(rng, 5, 2), GAUSSIAN, regs)


def test_too_many_rows_point_to_centers():
    with pytest.raises(MemoryError, match="centers="):
        rf.reg_path(np.zeros((50_000, 1)), np.zeros(50_000), GAUSSIAN, REGS)
