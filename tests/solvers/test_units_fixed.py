"""fit_units with the square loss and centres that stay where they are given or chosen."""

from functools import partial

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import KERNELS, make_data, name_of
from scipy import optimize, sparse

import rkhs_fast as rf

GAUSSIAN = rf.Gaussian(1.3)
fit = partial(rf.fit_units, move_centers=False)
every_method = pytest.mark.parametrize("method", ["auto", "greedy", "pivoted", "kmeans", "uniform"])


def check_weights(kernel, X, y, reg, centers, atol=1e-8, **problem):
    model = fit(X, y, kernel, reg=reg, centers=centers, **problem)
    weights, b = reference.ridge(kernel, X, y, reg, centers, **problem)
    assert model.weights.shape == weights.shape
    assert_allclose(model.predict(X), reference.gram(kernel, X, centers) @ weights + b, atol=atol)
    value = reference.objective(
        kernel, centers, weights, b, X, y, reg, sample_weight=problem.get("sample_weight")
    )
    assert model.info.objective == pytest.approx(value, rel=100 * atol, abs=1e-14)
    assert model.info.converged
    return model


class TestWeights:
    @given(
        st.sampled_from(KERNELS),
        st.integers(1, 80),
        st.integers(1, 20),
        st.integers(1, 5),
        st.sampled_from([None, 1, 4]),
        st.booleans(),
        st.booleans(),
        st.sampled_from([np.float32, np.float64]),
    )
    def test_at_any_shape(self, kernel, m, n, d, k, weighted, intercept, dtype):
        rng = np.random.default_rng([m, n, d])
        X, y = (np.asfortranarray(a, dtype)[::-1] for a in make_data(rng, m, d, k=k))
        weight = rng.uniform(size=m) if weighted else None
        centers = 1.5 * rng.normal(size=(n, d))
        check_weights(kernel, X, y, 1e-2, centers, 1e-4, sample_weight=weight, intercept=intercept)

    @pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
    @pytest.mark.parametrize("move", [False, True])
    def test_m_units_are_the_exact_model(self, rng, kernel, move):
        X, y = make_data(rng, 30, 3, k=2)
        problem = {"reg": 1e-3, "intercept": True, "sample_weight": rng.uniform(size=30)}
        model = fit(X, y, kernel, n_units=30, move_centers=move, **problem)
        assert model.rkhs_distance(rf.fit_exact(X, y, kernel, **problem)) < 1e-5

    def test_repeated_centres(self, rng):
        X, y = make_data(rng, 100, 2)
        centers = np.repeat(X[:5], 8, axis=0).astype(np.float32)
        assert check_weights(GAUSSIAN, X, y, 1e-6, centers).info.rank == 5

    @pytest.mark.parametrize("reg", [1e-4, 1e-8])
    def test_a_wide_kernel(self, rng, reg):
        X, y = make_data(rng, 300, 2)
        kernel = rf.Gaussian(6.0)
        model = fit(X, y, kernel, reg=reg, centers=X[:150])
        assert model.info.rank < 60
        assert_allclose(model.predict(X), rf.fit_exact(X, y, kernel, reg=reg).predict(X), atol=2e-4)

    def test_no_penalty(self, rng):
        X, y = make_data(rng, 40, 3)
        check_weights(GAUSSIAN, X, y, 0.0, X[:12], intercept=True)

    def test_a_constant_is_left_to_the_intercept(self, rng):
        X = rng.normal(size=(50, 2))
        model = rf.fit_units(X, np.full(50, 1000), GAUSSIAN, reg=1e-3, n_units=4, intercept=True)
        assert_allclose(model.predict(3 * X), 1000, rtol=1e-14)

    @pytest.mark.parametrize("held", [sparse.csr_array, sparse.csc_matrix])
    @pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
    def test_sparse_rows(self, rng, held, kernel):
        X, y = make_data(rng, 60, 12)
        X[X < 0.5] = 0
        model = rf.fit_units(held(X), y, kernel, reg=1e-3, n_units=7)
        assert sparse.issparse(model.centers)
        dense = check_weights(kernel, X, y, 1e-3, X[model.info.center_indices])
        assert_allclose(model.predict(held(X)), dense.predict(X), atol=1e-9)

    @pytest.mark.parametrize("method", ["greedy", "pivoted", "uniform"])
    def test_a_precomputed_kernel(self, rng, method):
        X, y = make_data(rng, 50, 2)
        K, rows = reference.gram(GAUSSIAN, X), np.arange(50)[:, None]
        kernel = rf.CustomKernel(lambda A, B: K[np.ix_(A[:, 0], B[:, 0])])
        model = rf.fit_units(rows, y, kernel, reg=1e-3, n_units=7, centers=method)
        dense = check_weights(GAUSSIAN, X, y, 1e-3, X[model.info.center_indices])
        assert_allclose(model.predict(rows), dense.predict(X), atol=1e-9)

    def test_too_many_units_are_refused_with_the_need(self, rng):
        with rf.config_context(max_memory=10**6), pytest.raises(MemoryError, match="500 units"):
            fit(*make_data(rng, 600, 2), GAUSSIAN, reg=1e-3, n_units=500)


class TestMaxNorm:
    @pytest.mark.parametrize("reg", [0, 1e-4])
    @pytest.mark.parametrize("intercept", [False, True])
    def test_an_active_bound(self, rng, reg, intercept):
        X, y = make_data(rng, 60, 2, k=2)
        problem = {"centers": X[:10], "intercept": intercept, "sample_weight": rng.uniform(size=60)}

        def penalised(reg):
            return rf.KernelModel(
                GAUSSIAN, X[:10], *reference.ridge(GAUSSIAN, X, y, reg, **problem)
            )

        root = optimize.brentq(lambda reg: penalised(reg).rkhs_norm() - 1, 1e-6, 10, xtol=1e-14)
        model = fit(X, y, GAUSSIAN, reg=reg, max_norm=1, **problem)
        assert (model.info.reg, model.info.effective_reg) == (reg, pytest.approx(root))
        assert_allclose(model.predict(X), penalised(root).predict(X), atol=1e-7)

    @pytest.mark.parametrize("reg", [0, 1e-4])
    def test_an_inactive_bound(self, rng, reg):
        X, y = make_data(rng, 60, 2)
        model = fit(X, y, GAUSSIAN, reg=reg, max_norm=1e4, centers=X[:6])
        assert model.info.effective_reg == reg
        assert_allclose(model.weights, reference.ridge(GAUSSIAN, X, y, reg, X[:6])[0], rtol=1e-7)


class TestSelection:
    @every_method
    def test_centres_are_distinct_rows_that_count(self, rng, method):
        X, y = (np.repeat(a, 3, axis=0) for a in make_data(rng, 40, 2))
        weight = (rng.uniform(size=120) < 0.4) * 1.0
        model = fit(X, y, GAUSSIAN, reg=1e-3, n_units=15, centers=method, sample_weight=weight)
        assert_array_equal(model.centers, X[model.info.center_indices])
        assert weight[model.info.center_indices].all()
        assert len(np.unique(model.centers, axis=0)) == 15

    @every_method
    def test_centres_follow_the_weights(self, rng, method):
        X, y = make_data(rng, 200, 2)
        weight = np.where(np.arange(200) < 30, 1, 1e-9)
        X[30:] += 20
        model = fit(X, y, GAUSSIAN, reg=1e-3, n_units=5, centers=method, sample_weight=weight)
        assert model.info.center_indices.max() < 30

    @every_method
    @pytest.mark.parametrize("distinct", [1, 4])
    def test_fewer_distinct_rows_than_units(self, rng, method, distinct):
        X, y = (np.tile(a.T, 5).T for a in make_data(rng, distinct, 2))
        assert fit(X, y, GAUSSIAN, reg=1e-3, n_units=99, centers=method).n_units == distinct

    @every_method
    def test_more_units_than_the_kernel_has_dimensions(self, rng, method):
        model = fit(*make_data(rng, 40, 2), rf.Linear(), reg=1e-3, n_units=6, centers=method)
        assert (model.n_units, model.info.rank) == (6, 2)

    @pytest.mark.parametrize("intercept", [False, True])
    def test_greedy_takes_the_largest_fall_in_the_objective(self, rng, intercept):
        X, y = make_data(rng, 25, 2, k=2)
        weight, chosen = rng.uniform(size=25), []

        def value(row):
            centers = X[[*chosen, row]]
            units = reference.ridge(GAUSSIAN, X, y, 0.01, centers, weight, intercept)
            return reference.objective(GAUSSIAN, centers, *units, X, y, 0.01, "square", weight)

        for _ in range(6):
            chosen.append(min(range(25), key=value))
        problem = {"reg": 0.01, "sample_weight": weight, "intercept": intercept}
        first = fit(X, y, GAUSSIAN, n_units=3, centers="greedy", **problem)
        grown = fit(X, y, GAUSSIAN, n_units=6, centers="greedy", init=first, **problem)
        assert grown.info.center_indices.tolist() == chosen

    def test_greedy_attains_the_rate(self, rng):
        X, y = make_data(rng, 120, 3)
        least = rf.fit_exact(X, y, GAUSSIAN, reg=0.01).info.objective
        rate = rf.bounds.rate(X, y, GAUSSIAN, reg=0.01)
        for n in (1, 3, 10, 40):
            model = fit(X, y, GAUSSIAN, reg=0.01, n_units=n, centers="greedy")
            assert 0 < model.info.objective - least <= rate.excess(n)

    def test_greedy_over_a_pool_beats_uniform(self, rng):
        X, y = make_data(rng, 5000, 6)
        greedy, uniform = (
            fit(X, y, GAUSSIAN, reg=1e-4, n_units=20, centers=method).info.objective
            for method in ("greedy", "uniform")
        )
        assert greedy < 0.8 * uniform

    def test_auto_begins_greedily_however_many_units(self, rng):
        X, y = make_data(rng, 1200, 8)
        few = fit(X, y, GAUSSIAN, reg=1e-3, n_units=5, centers="greedy")
        many = fit(X, y, GAUSSIAN, reg=1e-3, n_units=1100)  # more than it chooses greedily
        assert_array_equal(many.centers[:5], few.centers)
        assert len(set(many.info.center_indices)) == 1100
        assert fit(X, y, GAUSSIAN, reg=1e-3, n_units=1150, init=many).info.rank == 1150

    @pytest.mark.parametrize("method", ["pivoted", "kmeans"])
    def test_every_cluster_gets_a_centre(self, rng, method):
        cluster = np.repeat(np.arange(6), [300, 10, 10, 10, 10, 10])
        X = 10 * cluster[:, None] + 0.01 * rng.normal(size=(350, 2))
        model = fit(X, cluster, GAUSSIAN, reg=1e-3, n_units=6, centers=method)
        assert sorted(cluster[model.info.center_indices]) == list(range(6))

    @every_method
    def test_growing_keeps_the_centres_and_never_raises_the_objective(self, rng, method):
        X, y = make_data(rng, 80, 2)
        model = fit(X, y, GAUSSIAN, reg=1e-5, n_units=1, centers=method)
        for n in (2, 7, 30, 80):
            grown = fit(X, y, GAUSSIAN, reg=1e-5, n_units=n, centers=method, init=model)
            assert_array_equal(grown.centers[: model.n_units], model.centers)
            assert_array_equal(grown.centers, X[grown.info.center_indices])
            assert grown.n_units == n
            assert grown.info.objective <= model.info.objective * (1 + 1e-12)
            model = grown


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n_units": None}, ValueError, "pass n_units"),
        ({"n_units": 0}, ValueError, "n_units"),
        ({"n_units": 2.5}, TypeError, "n_units"),
        ({"centers": "best"}, ValueError, "centers"),
        ({"centers": np.ones((2, 3))}, ValueError, "centers"),
        ({"centers": np.ones((0, 2))}, ValueError, "centers has no rows"),
        ({"centers": np.ones((4, 2))}, ValueError, "n_units is 3, but 4"),
        ({"move_centers": "yes"}, ValueError, "move_centers"),
        ({"search": "anneal"}, ValueError, "these are fixed"),
        ({"search": "all"}, ValueError, "search"),
        ({"reg": -1}, ValueError, "reg"),
        ({"tol": -1}, ValueError, "tol"),
        ({"callback": 1}, TypeError, "callback"),
        ({"init": rf.KernelModel(GAUSSIAN, [[0, 0]], [[1, 2]])}, ValueError, "init has 2 outputs"),
        ({"kernel": rf.CustomKernel(np.inner), "move_centers": True}, ValueError, "move_centers"),
        ({"kernel": rf.CustomKernel(np.inner), "learn_scale": True}, ValueError, "learn_scale"),
        ({"kernel": rf.CustomKernel(np.inner), "centers": "kmeans"}, ValueError, "kmeans"),
    ],
)
def test_bad_arguments(rng, change, error, message):
    with pytest.raises(error, match=message):
        fit(*make_data(rng, 9, 2), **{"kernel": GAUSSIAN, "reg": 0.1, "n_units": 3} | change)
