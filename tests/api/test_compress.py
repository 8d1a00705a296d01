"""The nearest model of fewer units."""

import numpy as np
import pytest
import reference
from scipy import sparse

import rkhs_fast as rf

KERNEL = rf.Gaussian(1.3)


def squared_distance(first, second):
    centers = np.vstack([reference._dense(model.centers) for model in (first, second)])
    weights = np.concatenate([first.weights, -second.weights])
    return np.sum(weights * (reference.gram(first.kernel, centers) @ weights))


def maurey_jones_barron(model, n):
    """The sharper form, a |f|^2 / (a + n |f|^2), with the units as the dictionary."""
    K, W = reference.gram(model.kernel, model.centers), model.weights.reshape(model.n_units, -1)
    whole = np.sum(W * (K @ W))
    a = (np.sqrt(K.diagonal()) @ np.linalg.norm(W, axis=1)) ** 2 - whole
    return a * whole / (a + n * whole)


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
@pytest.mark.parametrize("kind", ["positive", "signed", "outputs"])
def test_never_worse_than_maurey_jones_barron(rng, kernel, kind):
    weights = rng.normal(size=(40, 2) if kind == "outputs" else 40)
    weights = abs(weights) if kind == "positive" else weights
    model = rf.KernelModel(kernel, 1.5 * rng.normal(size=(40, 3)), weights, 0.7)
    for n in 1, 6:
        small = rf.compress(model, n)
        assert small.n_units <= n and small.weights.shape[1:] == weights.shape[1:]
        assert np.all(small.intercept == 0.7) and small.info is None
        assert squared_distance(small, model) <= maurey_jones_barron(model, n)
        # The remainder is orthogonal to the units that are kept.
        np.testing.assert_allclose(
            small.predict(small.centers), model.predict(small.centers), rtol=1e-6, atol=1e-6
        )


def test_moving_beats_selection_which_serves_custom_kernels_and_sparse_centres(rng):
    centers, weights = rng.normal(size=(50, 3)), rng.normal(size=50)
    custom = rf.CustomKernel(lambda A, B: reference.gram(KERNEL, A, B))
    model = rf.KernelModel(KERNEL, centers, weights)
    selected = rf.compress(rf.KernelModel(custom, centers, weights), 5)
    thin = rf.compress(rf.KernelModel(KERNEL, sparse.csr_array(centers), weights), 5)
    np.testing.assert_array_equal(thin.centers.toarray(), selected.centers)
    assert squared_distance(selected, model) <= maurey_jones_barron(model, 5)
    assert squared_distance(rf.compress(model, 5), model) < 0.7 * squared_distance(selected, model)


def test_hidden_units_are_found(rng):
    hidden = rf.KernelModel(KERNEL, [[0, 0], [3, 1], [-2, 2]], [1.0, -2.0, 0.5])
    X = rng.uniform(-4, 5, size=(200, 2))
    model = rf.fit_exact(X, hidden.predict(X), KERNEL, reg=1e-10)
    small = rf.compress(model, 3)
    assert small.rkhs_distance(hidden) < 1e-2
    assert rf.certify(small, X, hidden.predict(X)).excess < 1e-6
    assert small.info.center_indices is None and np.isnan(small.info.objective)


@pytest.mark.parametrize("scale", [0.0, 1e-170, 1.0, 1e170])
def test_repeated_centres_and_weights_of_any_size(scale):
    centers = np.repeat([[0.0], [1.0], [5.0]], 4, axis=0)
    small = rf.compress(rf.KernelModel(KERNEL, centers, np.full(12, scale)), 5)
    expected = scale * reference.gram(KERNEL, centers).sum(axis=1)
    np.testing.assert_allclose(small.predict(centers), expected, rtol=1e-7)


def test_a_small_model_is_returned_and_bad_arguments_are_named(rng):
    model = rf.KernelModel(KERNEL, rng.normal(size=(4, 2)), np.ones(4))
    assert rf.compress(model, 4) is model
    single = rf.compress(model.astype(np.float32), 2)
    assert single.rkhs_distance(rf.compress(model, 2)) < 1e-3
    with pytest.raises(ValueError, match="n_units"):
        rf.compress(model, 0)
    with pytest.raises(TypeError, match="model"):
        rf.compress("model.npz", 2)
