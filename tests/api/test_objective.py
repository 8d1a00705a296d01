"""UnitObjective against the reference, and every gradient against finite differences."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import KERNELS, LOSSES, make_data, name_of
from scipy import sparse

import rkhs_fast as rf

EVERYTHING = ("weights", "centers", "intercept", "length_scale")
GAUSSIAN = rf.Gaussian(1.3)


def differences(function, at, step=1e-6):
    at = np.asarray(at, dtype=float)
    moves = step * np.eye(at.size).reshape(at.size, *at.shape)
    return np.reshape([function(at + h) - function(at - h) for h in moves], at.shape) / (2 * step)


def check_gradients(rng, kernel, loss, m=23, n=4, d=3, k=None, per_feature=True):
    X, y = make_data(rng, m, d, loss, k)
    weight = rng.uniform(size=m) + 0.1
    point = {
        "weights": 0.3 * rng.normal(size=(n, *y.shape[1:])),
        "centers": rng.normal(size=(n, d)),
        "intercept": 0.3 * rng.normal(size=y.shape[1:]),
        "length_scale": np.sqrt(d) * rng.uniform(0.7, 1.4, size=d if per_feature else ()),
    }

    def slow(weights, centers, intercept, length_scale):
        scaled = replace(kernel, length_scale=length_scale)
        return reference.objective(scaled, centers, weights, intercept, X, y, 0.05, loss, weight)

    E = rf.UnitObjective(X, y, kernel, reg=0.05, loss=loss, sample_weight=weight)
    result = E.value_and_grad(**point, wrt=EVERYTHING)
    assert result.value == pytest.approx(slow(**point), rel=1e-11)
    assert E.value(**point) == pytest.approx(result.value, rel=1e-12)
    for name in EVERYTHING:
        expected = differences(lambda v, name=name: slow(**point | {name: v}), point[name])
        found = getattr(result, f"d_{name}")
        assert np.shape(found) == expected.shape
        assert_allclose(found, expected, rtol=1e-6, atol=1e-8 * (1 + result.value), err_msg=name)


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_gradients_of_every_kernel_and_loss(rng, kernel, loss):
    check_gradients(rng, kernel, loss)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_gradients_under_every_instruction_set(rng, kernel, simd):
    check_gradients(rng, kernel, "square", m=53, n=9, d=2, k=2, per_feature=False)


@given(
    st.sampled_from(KERNELS),
    st.integers(1, 110),
    st.integers(1, 19),
    st.integers(1, 6),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
)
def test_gradients_at_any_shape(kernel, m, n, d, k, per_feature):
    check_gradients(np.random.default_rng([m, n, d]), kernel, "square", m, n, d, k, per_feature)


@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(3000, 70, 3, 1), (90, 40, 150, 2), (99, 65, 4, 40)]
)
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_a_directional_derivative_at_larger_shapes(rng, kernel, m, n, d, k):
    X, y = make_data(rng, m, d, k=k)
    point = [rng.normal(size=(n, k)) / n, rng.normal(size=(n, d)), rng.normal(size=k)]
    has_cusp = isinstance(kernel, rf.Exponential | rf.LaplacianL1)
    point.append(np.full(d, float(d) if has_cusp else np.sqrt(d)))
    moves = [rng.normal(size=part.shape) for part in point]

    def slow(t):
        W, centers, b, scale = (part + t * move for part, move in zip(point, moves, strict=True))
        return reference.objective(replace(kernel, length_scale=scale), centers, W, b, X, y, 0.1)

    result = rf.UnitObjective(X, y, kernel, reg=0.1).value_and_grad(
        *point[:2], intercept=point[2], length_scale=point[3], wrt=EVERYTHING
    )
    parts = (getattr(result, f"d_{name}") for name in EVERYTHING)
    slope = sum(np.sum(part * move) for part, move in zip(parts, moves, strict=True))
    assert slope == pytest.approx(differences(slow, 0.0, 1e-7), rel=2e-5)


@pytest.fixture
def case(rng):
    """X, y, weights and centres."""
    return *make_data(rng, 60, 3), rng.normal(size=5), rng.normal(size=(5, 3))


def test_only_the_gradients_asked_for(case):
    X, y, *units = case
    E = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1)
    whole = E.value_and_grad(*units, wrt=EVERYTHING)
    for name in EVERYTHING:
        result = E.value_and_grad(*units, wrt=name)
        assert [v for v in EVERYTHING if getattr(result, f"d_{v}") is not None] == [name]
        assert_allclose(getattr(result, f"d_{name}"), getattr(whole, f"d_{name}"), rtol=1e-12)


def test_minibatches_average_to_the_whole(case, rng):
    X, y, *units = case
    E = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1, sample_weight=rng.uniform(size=60))
    whole = E.value_and_grad(*units)
    batches = slice(0, 20), list(range(20, 40)), np.arange(60) >= 40
    parts = [E.value_and_grad(*units, rows=rows) for rows in batches]
    assert len({part.value for part in parts}) == 3
    for name in ("value", "d_weights", "d_centers"):
        assert_allclose(np.mean([getattr(p, name) for p in parts], axis=0), getattr(whole, name))


@pytest.mark.parametrize("kernel", KERNELS[:6], ids=name_of)
def test_gradients_far_from_the_origin(case, kernel):
    X, y, W, centers = case
    X, centers = np.round(X * 1024) / 1024, np.round(centers * 1024) / 1024
    near, far = (
        rf.UnitObjective(X + shift, y, kernel, reg=0.1).value_and_grad(
            W, centers + shift, wrt=EVERYTHING
        )
        for shift in (0, 2.0**30)
    )
    for name in EVERYTHING:
        assert_allclose(getattr(far, f"d_{name}"), getattr(near, f"d_{name}"), atol=1e-11)


@pytest.mark.parametrize("kernel", [rf.Exponential(), rf.LaplacianL1()], ids=name_of)
def test_a_cusp_has_the_mean_of_its_slopes(case, kernel):
    X, y, W, _ = case
    found = rf.UnitObjective(X, y, kernel, reg=0.1).value_and_grad(W, X[:5]).d_centers
    expected = differences(lambda c: reference.objective(kernel, c, W, 0, X, y, 0.1), X[:5])
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "held",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda a: a.astype(np.int16),
        lambda a: a.astype(np.float32),
        lambda a: a.astype(">f8"),
        lambda a: np.repeat(a[::-1], 2, axis=0)[::-2],
    ],
)
def test_input_as_users_hold_it(case, held):
    X, y, W, centers = (np.round(2 * a) for a in case)
    expected = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1).value_and_grad(W, centers)
    E = rf.UnitObjective(held(X), held(y), GAUSSIAN, reg=0.1)
    assert_allclose(E.value_and_grad(held(W), held(centers)).d_centers, expected.d_centers, 1e-12)


def test_the_data_are_copied_and_threads_may_share_them(case):
    X, y, W, centers = case
    E = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1)
    before = [E.value_and_grad(W * i, centers).d_centers for i in range(8)]
    X[:], y[:] = 0, 0
    with ThreadPoolExecutor(4) as pool:
        after = list(pool.map(lambda i: E.value_and_grad(W * i, centers).d_centers, range(8)))
    assert_array_equal(after, before)


def test_sparse_rows_and_custom_kernels(case):
    X, y, *units = case
    expected = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1).value_and_grad(*units)
    custom = rf.CustomKernel(lambda A, B: reference.gram(GAUSSIAN, A, B))
    for points, kernel in (sparse.csr_array(X), GAUSSIAN), (X, custom):
        E = rf.UnitObjective(points, y, kernel, reg=0.1)
        assert_allclose(E.value_and_grad(*units, wrt="weights").d_weights, expected.d_weights)
    with pytest.raises(ValueError, match="wrt='centers'"):
        E.value_and_grad(*units)
    E = rf.UnitObjective(sparse.csr_array(X), y, GAUSSIAN, reg=0.1)
    assert_allclose(E.value_and_grad(*units).d_centers, expected.d_centers)
    with pytest.raises(ValueError, match="needs dense points"):
        E.value_and_grad(units[0], sparse.csr_array(units[1]))


@pytest.mark.parametrize("intercept", [False, True])
def test_solve_leaves_no_gradient_in_the_weights(case, intercept):
    X, y, _, centers = case
    E = rf.UnitObjective(X, y, GAUSSIAN, reg=1e-3)
    model = E.solve(centers, intercept=intercept, length_scale=2.0)
    weights, b = reference.ridge(rf.Gaussian(2.0), X, y, 1e-3, centers, intercept=intercept)
    assert model.kernel == rf.Gaussian(2.0)
    assert_allclose(np.append(model.weights, model.intercept), np.append(weights, b), rtol=1e-8)
    result = E.value_and_grad(model.weights, centers, intercept=model.intercept, length_scale=2.0)
    assert result.value == pytest.approx(model.info.objective)
    assert_allclose(result.d_weights, 0, atol=1e-9)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": np.ones(4)}, ValueError, "weights"),
        ({"weights": np.ones((5, 2))}, ValueError, r"weights must have shape \(5,\)"),
        ({"centers": np.ones((5, 2))}, ValueError, "centers"),
        ({"centers": np.full((5, 3), np.nan)}, ValueError, "centers"),
        ({"intercept": [1, 2]}, ValueError, "intercept"),
        ({"length_scale": -1}, ValueError, "length_scale"),
        ({"length_scale": [1, 2]}, ValueError, "length_scale"),
        ({"wrt": "reg"}, ValueError, "wrt"),
        ({"rows": [60]}, ValueError, "index 60"),
        ({"rows": []}, ValueError, "selects no row"),
        ({"rows": [True, False]}, ValueError, "mask of 2"),
        ({"rows": [0.5]}, TypeError, "rows must be"),
    ],
)
def test_bad_arguments(case, change, error, message):
    X, y, weights, centers = case
    E = rf.UnitObjective(X, y, GAUSSIAN, reg=0.1)
    with pytest.raises(error, match=message):
        E.value_and_grad(**{"weights": weights, "centers": centers} | change)
