"""The fused pass: a loss and all its gradients from one evaluation of K."""

import dataclasses

import numpy as np
import pytest
import reference
from internals import columns_of, pointwise_of
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast.kernels._columns import StoredColumns, Targets


def slope(function, at, direction, h=1e-6):
    return (function(at + h * direction) - function(at - h * direction)) / (2 * h)


def assert_sums(rng, kernel, loss, m, n, d, k):
    X, y = reference.make_data(rng, m, d, loss, k)
    p = reference.shares(m, np.r_[1, rng.integers(0, 3, m - 1)])
    kernel = dataclasses.replace(kernel, length_scale=np.sqrt(d) * np.exp(rng.random(d)))
    point = {
        "centers": rng.normal(size=(n, d)),
        "weights": rng.normal(size=(n, k)) / np.sqrt(n),
        "intercept": rng.normal(size=k),
        "parameters": kernel.parameters,
    }

    def value(centers, weights, intercept, parameters):
        f = reference.gram(kernel.with_parameters(parameters), X, centers) @ weights + intercept
        return p @ reference.loss(loss, f, y)

    def sums(*wrt):
        return columns_of(kernel, point["centers"]).loss_sums(
            X, Targets(y, p, 1.0), point["weights"], point["intercept"], pointwise, wrt
        )

    pointwise = pointwise_of(loss)
    together = sums("weights", "centers", "parameters")
    assert together.value == pytest.approx(value(**point), rel=1e-12)
    for name, at in point.items():
        direction = rng.normal(size=at.shape)
        expected = slope(lambda moved, name=name: value(**point | {name: moved}), at, direction)
        alone = sums(name)
        for result in (together, alone):
            found = np.sum(getattr(result, f"d_{name}") * direction)
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (101, 35, 3, 1), (9, 5, 130, 2), (50, 9, 9, 35)])
def test_every_kernel(simd, rng, kernel, shape):
    assert_sums(rng, kernel, "square", *shape)


@pytest.mark.parametrize("loss", reference.LOSSES, ids=reference.name_of)
def test_every_loss(rng, loss):
    assert_sums(rng, rf.Gaussian(), loss, 60, 7, 2, 3)


def test_rows_split_into_tasks(rng):
    assert_sums(rng, rf.Gaussian(), "square", 3000, 200, 1, 1)


@pytest.mark.parametrize("loss", reference.LOSSES, ids=reference.name_of)
def test_sparse_and_custom_columns_agree_with_the_tiles(rng, loss):
    X, y = reference.make_data(rng, 40, 3, loss, 2)
    arguments = Targets(y, rng.random(40), 0.1), y[:6], np.ones(2), pointwise_of(loss)
    kernel, Z = rf.Matern(), X[:6] + 0.1
    expected = columns_of(kernel, Z).loss_sums(X, *arguments, ["weights"])
    for columns in (
        columns_of(kernel, sparse.csr_array(Z)),
        columns_of(rf.CustomKernel(kernel), Z),
    ):
        found = columns.loss_sums(X, *arguments, ["weights"])
        for name in ("value", "d_intercept", "d_weights"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-12)


@pytest.mark.parametrize("k", [1, 35])
@pytest.mark.parametrize("form", ["dense", "custom"])
def test_the_symmetric_product_on_one_triangle(rng, form, k):
    Z, W = rng.normal(size=(2100, 2)), rng.normal(size=(2100, k))
    kernel = rf.Linear() if form == "dense" else rf.CustomKernel(lambda A, B: A @ B.T)
    np.testing.assert_allclose(columns_of(kernel, Z).symmetric_product(W), Z @ (Z.T @ W), atol=1e-9)


def test_gradients_in_distant_clusters_are_those_of_each_alone(simd, rng):
    X, Z, W = (rng.normal(size=s) for s in [(2, 60, 30), (2, 70, 30), (2, 70, 1)])
    X[1], Z[1] = X[1] + 1e5, Z[1] + 1e5

    def sums(X, Z, W):
        T, wrt = np.ones((len(X), 1)), ["centers", "rows", "parameters"]
        return columns_of(rf.Gaussian(5.0), Z).pairing(X, T, W, wrt)

    both, apart = sums(*map(np.vstack, (X, Z, W))), list(map(sums, X, Z, W))
    for name, join in [("d_centers", np.vstack), ("d_rows", np.vstack), ("d_parameters", sum)]:
        expected = join([getattr(each, name) for each in apart])
        np.testing.assert_allclose(getattr(both, name), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("form", ["dense", "sparse", "custom", "stored"])
@pytest.mark.parametrize(("m", "height"), [(30, 48), (333, 96)])
def test_a_fold_adds_each_row_to_its_place(simd, rng, form, m, height):
    X, Z, T, factors = (rng.normal(size=s) for s in [(m, 2), (37, 2), (m, 2), m])
    K, kernel = reference.gram(rf.Matern(), X, Z), rf.Matern()
    X, Z = map(sparse.csr_array, (X, Z)) if form == "sparse" else (X, Z)
    columns = columns_of(rf.CustomKernel(kernel) if form == "custom" else kernel, Z)
    if form == "stored":
        columns, X = StoredColumns(columns.symmetric_gram()), K
    folded, expected = np.zeros((2, height, 37))
    np.add.at(expected, np.arange(m) % height, factors[:, None] * K)
    np.testing.assert_allclose(columns.fold(X, factors, T, folded), K.T @ T, atol=1e-12)
    np.testing.assert_allclose(folded, expected, atol=1e-12)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 9, 1), (103, 37, 1), (103, 37, 3)])
def test_stored_columns_agree_with_the_tiles(simd, rng, m, n, k):
    X, Z, y, W = (rng.normal(size=s) for s in [(m, 2), (n, 2), (m, k), (n, k)])
    tiled, square = columns_of(rf.Matern(), Z), pointwise_of("square")
    for targets in Targets(y, rng.random(m), 0.1), Targets(None, None, 0.1):
        arguments = targets, W, rng.normal(size=k), square, ["weights"]
        found = StoredColumns(tiled.symmetric_gram()).loss_sums(tiled.gram(X), *arguments)
        for ours, expected in zip(found[:3], tiled.loss_sums(X, *arguments)[:3], strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-12)


@pytest.mark.parametrize("k", [1, 3, 35])
@pytest.mark.parametrize("kernel", [rf.Matern(), rf.Matern() * rf.Linear() + rf.Gaussian()])
def test_the_normal_product_in_float32(simd, rng, kernel, k):
    X, Z, theta = rng.normal(size=(130, 2)), rng.normal(size=(71, 2)), rng.normal(size=(72, k))
    A, weight = np.column_stack([rf.gram(kernel, X, Z), np.ones(130)]), rng.random(130)
    targets = Targets(None, 1e60 * weight, 1e-60)
    found = columns_of(kernel, Z, np.dtype("f")).normal_product(X, targets, 1e-70 * theta)
    expected = A.T @ (weight[:, None] * A) @ theta
    np.testing.assert_allclose(1e70 * found, expected, atol=1e-5 * abs(expected).max())
