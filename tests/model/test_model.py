"""KernelModel as a function."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import reference
from scipy import sparse

import rkhs_fast as rf

every_kernel = pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)


def random_model(rng, kernel, n=37, outputs=()):
    centers, weights = rng.normal(size=(n, 3)), rng.normal(size=(n, *outputs))
    return rf.KernelModel(kernel, centers, weights, rng.normal(size=outputs))


def values(model, X):
    return reference.gram(model.kernel, X, model.centers) @ model.weights + model.intercept


def inner(f, g):
    return np.sum(f.weights * (reference.gram(f.kernel, f.centers, g.centers) @ g.weights))


@every_kernel
@pytest.mark.parametrize("outputs", [(), (1,), (4,)])
def test_predictions_and_norms(rng, kernel, outputs):
    f, g = random_model(rng, kernel, 37, outputs), random_model(rng, kernel, 5, outputs)
    X = rng.normal(size=(9, 3))
    assert f.predict(X).shape == (9, *outputs)
    assert f.predict(X[:0]).shape == (0, *outputs)
    assert f.predict_gradient(X[:0]).shape == (0, *outputs, 3)
    np.testing.assert_allclose(f.predict(X), values(f, X), atol=1e-11)
    assert f.rkhs_norm() ** 2 == pytest.approx(inner(f, f), rel=1e-11)
    assert f.rkhs_inner(g) == pytest.approx(inner(f, g), rel=1e-11)
    squared = inner(f, f) - 2 * inner(f, g) + inner(g, g)
    assert f.rkhs_distance(g) ** 2 == pytest.approx(squared, rel=1e-11)


@every_kernel
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_gradient_against_finite_differences(simd, rng, kernel, outputs):
    model = random_model(rng, dataclasses.replace(kernel, length_scale=[1, 2, 3]), 50, outputs)
    X, h = rng.normal(size=(35, 3)), 1e-6
    slopes = [
        (values(model, X + step) - values(model, X - step)) / (2 * h) for step in h * np.eye(3)
    ]
    np.testing.assert_allclose(model.predict_gradient(X), np.stack(slopes, axis=-1), atol=1e-6)


@pytest.mark.parametrize("kernel", reference.KERNELS[:6], ids=reference.name_of)
def test_gradient_far_from_the_origin_and_from_other_centres(simd, rng, kernel):
    centers, X = rng.integers(-2000, 2000, size=(2, 8, 2)) / 1024  # the shifts below are exact
    weights = rng.normal(size=8)
    expected = rf.KernelModel(kernel, centers, weights).predict_gradient(X)
    both = rf.KernelModel(kernel, np.r_[centers + 1e9, centers + 1e12], np.r_[weights, weights])
    gradient = both.predict_gradient(np.r_[X + 1e9, X + 1e12])
    np.testing.assert_allclose(gradient, np.r_[expected, expected], atol=1e-11)


@pytest.mark.parametrize("kernel", [rf.Exponential(), rf.LaplacianL1()], ids=reference.name_of)
def test_a_cusp_has_gradient_zero(simd, kernel):
    model = rf.KernelModel(kernel, [[0.1, 0.7]], [2.0])
    assert model.predict_gradient([[0.1, 0.7]]).tolist() == [[0, 0]]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_norm_of_many_units(rng, form):
    """From 2048 units on, only one triangle of K is computed."""
    centers, weights = rng.normal(size=(2100, 2)), rng.normal(size=(2100, 2))
    model = rf.KernelModel(rf.Linear(), form(centers), weights)
    assert model.rkhs_norm() == pytest.approx(np.linalg.norm(centers.T @ weights), rel=1e-11)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_norms_of_huge_and_tiny_models(size):
    f, g = (rf.KernelModel(rf.Gaussian(), [[z]], [w * size]) for z, w in [(0, 3), (99, 4)])
    assert f.rkhs_norm() / size == pytest.approx(3)
    assert f.rkhs_distance(g) / size == pytest.approx(5)


def test_small_distances_are_accurate(rng):
    f = random_model(rng, rf.Gaussian())
    g = rf.KernelModel(f.kernel, f.centers[::-1], f.weights[::-1] * (1 + 1e-10), 5.0)
    assert f.rkhs_distance(f) == 0
    assert f.rkhs_distance(g) / f.rkhs_norm() == pytest.approx(1e-10, rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", ["datetime64[D]", "U10", object])
def test_distance_tells_rows_of_any_type_apart(dtype):
    rows = (1000 * np.arange(1, 7)[:, None]).astype(dtype)
    same = rf.CustomKernel(lambda A, B: A == B.T)
    f, g = rf.KernelModel(same, rows[:4], np.ones(4)), rf.KernelModel(same, rows[1:], np.ones(5))
    assert f.rkhs_distance(g) ** 2 == pytest.approx(3)


def test_an_indefinite_kernel_has_no_norm():
    model = rf.KernelModel(rf.CustomKernel(lambda A, B: 1 + abs(A - B.T)), [[0], [1]], [1, -1])
    with pytest.raises(ValueError, match=r"not positive semidefinite.*eigenvalue -1"):
        model.rkhs_norm()
    # Only some of many centres are examined beforehand, and row 1 is not among them.
    kernel = rf.CustomKernel(lambda A, B: (A == B.T) * np.where(A == 1, -2.0, 1.0))
    model = rf.KernelModel(kernel, np.c_[:800], np.arange(800) == 1)
    with pytest.raises(ValueError, match=r"not positive semidefinite.*squared norm is -2"):
        model.rkhs_norm()


def test_a_model_without_units():
    model = rf.KernelModel(rf.Gaussian(), np.empty((0, 2)), [], 3.0)
    assert model.predict([[1, 2]]).tolist() == [3]
    assert model.predict_gradient([[1, 2]]).tolist() == [[0, 0]]
    assert model.rkhs_norm() == model.rkhs_distance(model) == model.n_units == 0


def test_sparse_centres_and_queries(rng):
    dense, X = random_model(rng, rf.Matern()), rng.normal(size=(5, 3))
    model = rf.KernelModel(dense.kernel, sparse.csc_matrix(dense.centers), dense.weights)
    for queries in (X, sparse.csr_matrix(X)):
        np.testing.assert_allclose(model.predict(queries) + dense.intercept, values(dense, X))
        np.testing.assert_allclose(dense.predict(queries), values(dense, X))
    assert model.rkhs_distance(dense) == 0
    with pytest.raises(ValueError, match="predict_gradient needs dense points"):
        model.predict_gradient(X)


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_astype(rng, outputs):
    model, X = random_model(rng, rf.Gaussian(), 20, outputs), rng.normal(size=(6, 3))
    single, X32 = model.astype(np.float32), X.astype(np.float32)
    assert single.centers.dtype == single.weights.dtype == np.float32
    assert single.predict(X32).dtype == single.predict_gradient(X32).dtype == np.float32
    assert single.predict(X).dtype == model.predict(X32).dtype == np.float64
    assert single.astype("float64").weights.dtype == np.float64
    np.testing.assert_allclose(single.predict(X32), values(model, X), atol=1e-5)
    with pytest.raises(ValueError, match="dtype must be float32 or float64"):
        model.astype(int)


def test_astype_refuses_what_float32_cannot_hold():
    with pytest.raises(ValueError, match=r"weights.*float32"):
        rf.KernelModel(rf.Gaussian(), [[0.0]], [1e50]).astype(np.float32)


def test_a_model_owns_its_arrays(rng):
    centers, weights, intercept = rng.normal(size=(4, 2)), rng.normal(size=(4, 2)), np.ones(2)
    model = rf.KernelModel(rf.Gaussian(), centers, weights, intercept)
    expected = values(model, [[0, 0]])
    for array in (centers, weights, intercept):
        array += 1
    np.testing.assert_allclose(model.predict([[0, 0]]), expected)
    assert model.info is None
    for name in ("centers", "weights", "intercept"):
        with pytest.raises(ValueError, match="read-only"):
            getattr(model, name)[0] = 0
        with pytest.raises(AttributeError):
            setattr(model, name, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_immutable(rng, duplicate):
    X, y = reference.make_data(rng, 10, 2)
    model = rf.fit_exact(X, y, rf.Gaussian(), reg=1e-3, intercept=True)
    expected, twin = model.predict(X), duplicate(model)
    np.testing.assert_array_equal(twin.predict(X), expected)
    assert twin.info.objective == model.info.objective
    assert not twin.weights.flags.writeable


MODEL = rf.KernelModel(rf.Gaussian(), [[0.0]], [1.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rf.KernelModel(MODEL.kernel, [[0]], [1, 2]), ValueError, "weights has 2 rows"),
        (lambda: rf.KernelModel(MODEL.kernel, [[0]], [np.inf]), ValueError, r"weights\[0\] is inf"),
        (lambda: rf.KernelModel(MODEL.kernel, [[0]], [1], [1, 2]), ValueError, "intercept must be"),
        (lambda: MODEL.predict([[0, 0]]), ValueError, "X has 2 features, but the model has 1"),
        (lambda: MODEL.predict_gradient([[np.nan]]), ValueError, r"X\[0, 0\] is NaN"),
        (lambda: MODEL.rkhs_distance(None), TypeError, "other must be a KernelModel"),
        (
            lambda: MODEL.rkhs_distance(rf.KernelModel(rf.Gaussian(2), [[0]], [1])),
            ValueError,
            "other has the kernel",
        ),
        (
            lambda: MODEL.rkhs_inner(rf.KernelModel(MODEL.kernel, [[0]], [[1, 2]])),
            ValueError,
            "other has different outputs",
        ),
        (
            lambda: rf.KernelModel(rf.CustomKernel(np.minimum), [[0]], [1]).predict_gradient([[0]]),
            ValueError,
            "needs the kernel's gradient",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_float32_warns_only_of_accuracy_that_matters(rng):
    X, y = reference.make_data(rng, 200, 2)
    for rows, reg in (X, 1e-10), (X + 1e6, 1e-3):
        model = rf.fit_exact(rows, y, rf.Gaussian(), reg=reg)
        with pytest.warns(rf.AccuracyWarning, match="float32 changes the predictions"):
            single = model.astype("float32")
        assert abs(single.predict(rows.astype(np.float32)) - model.predict(rows)).max() > 1e-3
        single.astype("float32").astype("float64")
    for targets in y, 1e4 + y, 0 * y, 3 + 0 * y:
        rf.fit_exact(X, targets, rf.Gaussian(), reg=1e-4, intercept=True).astype("float32")
