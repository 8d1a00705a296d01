"""The fused pass: a loss and all its gradients from one evaluation of K."""

import dataclasses

import numpy as np
import pytest
import reference
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast.kernels._columns import Targets
from rkhs_fast.losses import _as_loss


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
        return kernel._columns(point["centers"]).loss_sums(
            X, Targets(y, p, 1.0), point["weights"], point["intercept"], pointwise, wrt
        )

    pointwise = _as_loss(loss)._pointwise()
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
    arguments = Targets(y, rng.random(40), 0.1), y[:6], np.ones(2), _as_loss(loss)._pointwise()
    kernel, Z = rf.Matern(), X[:6] + 0.1
    expected = kernel._columns(Z).loss_sums(X, *arguments, ["weights"])
    for columns in (kernel._columns(sparse.csr_array(Z)), rf.CustomKernel(kernel)._columns(Z)):
        found = columns.loss_sums(X, *arguments, ["weights"])
        for name in ("value", "d_intercept", "d_weights"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-12)


@pytest.mark.parametrize("k", [1, 35])
@pytest.mark.parametrize("form", ["dense", "custom"])
def test_the_symmetric_product_on_one_triangle(rng, form, k):
    Z, W = rng.normal(size=(2100, 2)), rng.normal(size=(2100, k))
    kernel = rf.Linear() if form == "dense" else rf.CustomKernel(lambda A, B: A @ B.T)
    np.testing.assert_allclose(kernel._columns(Z).symmetric_product(W), Z @ (Z.T @ W), atol=1e-9)
