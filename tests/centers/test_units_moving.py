"""fit_units with the square loss, and centres or length scales that move."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import KERNELS, make_data, name_of

import rkhs_fast as rf

GAUSSIAN = rf.Gaussian(1.3)


def value(model, X, y, sample_weight=None):
    units = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(*units, X, y, model.info.reg, sample_weight=sample_weight)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@settings(max_examples=20)
@given(
    st.sampled_from(KERNELS),
    st.integers(1, 60),
    st.integers(1, 8),
    st.integers(1, 4),
    st.sampled_from([None, 2]),
    st.sampled_from([0.0, 1e-3, "auto"]),
    st.booleans(),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::rkhs_fast.AccuracyWarning")
def test_the_record_is_true_at_any_shape(kernel, m, n, d, k, reg, intercept, learn_scale):
    rng = np.random.default_rng([m, n, d])
    X, y = make_data(rng, m, d, k=k)
    weight = rng.uniform(size=m)
    options = {"intercept": intercept, "learn_scale": learn_scale, "sample_weight": weight}
    model = rf.fit_units(X, y, kernel, reg=reg, n_units=n, tol=0.05, **options)
    assert model.weights.shape == (min(m, n), *y.shape[1:])
    assert model.info.objective == pytest.approx(value(model, X, y, weight), rel=1e-4, abs=1e-9)
    assert model.info.converged


@pytest.mark.parametrize("kernel", KERNELS[:-1], ids=name_of)
def test_known_units_are_found_from_rows_of_the_data(rng, kernel):
    """So a centre can also leave the cusp that it starts on."""
    X, centers = rng.uniform(-3, 3, size=(150, 2)), np.array([[-1.5, 0.5], [1.5, -1.0]])
    y = reference.gram(kernel, X, centers) @ [1.0, -2.0]
    start = X[[np.argmin(((X - center - 0.3) ** 2).sum(axis=1)) for center in centers]]
    model = rf.fit_units(X, y, kernel, reg=1e-12, centers=start)
    assert_allclose(model.centers, centers, atol=1e-3)
    assert model.info.center_indices is None


@pytest.mark.parametrize("learn_scale", [False, True])
def test_the_result_is_stationary(rng, learn_scale):
    X, centers = rng.normal(size=(300, 2)), [[-1, -1], [1, 1], [-1, 1]]
    y = reference.gram(rf.Gaussian(), X, centers) @ [[1, 2], [-2, 1], [1, -1]]
    y += 0.1 * rng.normal(size=y.shape)
    problem = {"reg": 1e-3, "sample_weight": rng.uniform(size=300)}
    kernel = rf.Gaussian([1.0, 1.0])
    model = rf.fit_units(
        X, y, kernel, n_units=3, intercept=True, learn_scale=learn_scale, tol=1e-12, **problem
    )
    wrt = ["weights", "centers", "intercept"] + ["length_scale"] * learn_scale
    result = rf.UnitObjective(X, y, model.kernel, **problem).value_and_grad(
        model.weights, model.centers, intercept=model.intercept, wrt=wrt
    )
    assert max(np.abs(getattr(result, f"d_{name}")).max() for name in wrt) < 1e-5
    assert (model.kernel != kernel) == learn_scale


@pytest.mark.parametrize("m", [200, 2500], ids=["descent", "sweep"])
@pytest.mark.parametrize("options", [{"reg": 1e-4}, {"reg": "auto", "learn_scale": True}])
def test_the_units_of_the_data_do_not_matter(rng, m, options):
    """Powers of two, so that rounding cannot lead the two fits apart."""
    X, y = make_data(rng, m, 2)
    factors, size = np.array([2.0**-20, 2.0**12]), 2.0**-30
    options = {"n_units": 5, "intercept": True, "tol": 0.01, **options}
    plain = rf.fit_units(X, y, rf.Gaussian([1.0, 1.0]), **options)
    scaled = rf.fit_units(X * factors, y * size, rf.Gaussian(factors), **options)
    assert scaled.info.n_iter == plain.info.n_iter
    assert_allclose(scaled.predict(X * factors) / size, plain.predict(X), atol=1e-4)


@pytest.mark.parametrize("m", [300, 2500], ids=["descent", "sweep"])
def test_moving_and_growing_never_raise_the_objective(rng, m):
    X, y = make_data(rng, m, 4)
    problem = {"reg": 1e-4, "tol": 0.01}
    fixed = rf.fit_units(X, y, GAUSSIAN, n_units=3, move_centers=False, **problem)
    moved = rf.fit_units(X, y, GAUSSIAN, init=fixed, **problem)
    grown = rf.fit_units(X, y, GAUSSIAN, n_units=7, init=moved, **problem)
    again = rf.fit_units(X, y, GAUSSIAN, init=grown, **problem)
    history = [value for model in (moved, grown, again) for value in model.info.history]
    assert (np.diff([fixed.info.objective, *history]) < 1e-12).all()
    assert grown.info.objective < moved.info.objective < 0.9 * fixed.info.objective


def test_the_seed_decides_the_result_and_the_threads_do_not(rng):
    X, y = make_data(rng, 2500, 3)

    def centers(seed, n_threads):
        with rf.config_context(n_threads=n_threads):
            options = {"n_units": 6, "tol": 0.1, "random_state": seed}
            return rf.fit_units(X, y, GAUSSIAN, reg=1e-4, **options).centers

    first = centers(1, 1)
    assert_array_equal(centers(1, 3), first)
    assert not np.array_equal(centers(2, 1), first)


def test_a_unit_that_fits_nothing_is_moved(rng):
    X, centers = rng.uniform(-6, 6, size=(100, 1)), np.array([[-3.0], [3.0]])
    y = reference.gram(GAUSSIAN, X, centers).sum(axis=1)
    model = rf.fit_units(X, y, GAUSSIAN, reg=1e-9, centers=[[-2.5], [500.0]])
    assert_allclose(np.sort(model.centers, axis=0), centers, atol=1e-3)


@pytest.mark.parametrize(("m", "reg"), [(150, 0), (150, 1e-4), (2100, 0)])
def test_max_norm(rng, m, reg):
    X, y = make_data(rng, m, 3)
    problem = {"reg": reg, "max_norm": 0.8, "n_units": 4}
    model = rf.fit_units(X, y, GAUSSIAN, tol=1e-9, **problem)
    fixed = rf.fit_units(X, y, GAUSSIAN, move_centers=False, **problem)
    assert model.rkhs_norm() == pytest.approx(0.8)
    assert model.info.objective == pytest.approx(value(model, X, y))
    assert model.info.objective < fixed.info.objective
    lagrangian = rf.UnitObjective(X, y, GAUSSIAN, reg=model.info.effective_reg)
    result = lagrangian.value_and_grad(model.weights, model.centers)
    assert max(abs(result.d_weights).max(), abs(result.d_centers).max()) < 1e-4


class TestControl:
    @pytest.mark.parametrize("m", [60, 2500], ids=["held out", "sweep"])
    def test_the_callback_sees_true_models_and_can_stop(self, rng, m):
        X, y = make_data(rng, m, 3)
        states = []

        def callback(state):
            states.append(state)
            return state.n_iter == 6

        model = rf.fit_units(X, y, GAUSSIAN, reg="auto", n_units=5, callback=callback)
        assert (model.info.stop_reason, model.info.converged) == ("callback", False)
        assert model.info.history == tuple(state.objective for state in states)
        assert_allclose([value(state.model, X, y) for state in states], model.info.history)
        assert_array_equal(model.weights, states[5].model.weights)

    @pytest.mark.parametrize("m", [60, 2500], ids=["held out", "sweep"])
    def test_max_iter_warns(self, rng, m):
        with pytest.warns(rf.ConvergenceWarning, match="max_iter after 2"):
            model = rf.fit_units(*make_data(rng, m, 3), GAUSSIAN, reg="auto", n_units=5, max_iter=2)
        assert (model.info.n_iter, model.info.converged) == (2, False)

    def test_progress(self, rng, capsys):
        rf.fit_units(*make_data(rng, 30, 2), GAUSSIAN, reg=0.1, n_units=2, progress=True)
        assert "objective=" in capsys.readouterr().err


class TestLearnScale:
    @pytest.mark.parametrize("scale", [0.6, np.array([0.6, 1.5])])
    @pytest.mark.parametrize("move", [False, True])
    def test_the_true_scale_is_found(self, rng, scale, move):
        X = rng.normal(size=(200, 2))
        y = reference.gram(rf.Matern(scale), X, X[:2]) @ [1.0, -1.0]
        start = rf.Matern(np.ones(np.shape(scale)))
        options = {"centers": X[:2], "move_centers": move, "learn_scale": True}
        model = rf.fit_units(X, y, start, reg=1e-10, **options)
        assert np.shape(model.kernel.length_scale) == np.shape(scale)
        assert_allclose(model.kernel.length_scale, scale, rtol=1e-3)
        assert replace(model.kernel, length_scale=start.length_scale) == start
        assert np.array_equal(model.centers, X[:2]) != move

    @pytest.mark.parametrize("kernel", [rf.Linear(), rf.Polynomial()], ids=name_of)
    def test_a_scale_that_trades_against_reg_does_not_run_away(self, rng, kernel):
        X, y = make_data(rng, 80, 1)
        options = {"reg": "auto", "n_units": 7, "max_norm": 0.7, "centers": "uniform"}
        model = rf.fit_units(X, y, kernel, learn_scale=True, **options)
        assert model.kernel.length_scale > 4e-5
        assert model.info.objective == pytest.approx(value(model, X, y), rel=1e-4)

    def test_idle_features_are_switched_off(self, rng):
        X = np.column_stack([rng.normal(size=(800, 3)), np.ones(800)])
        y = np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=800)
        kernel = rf.Gaussian(np.full(4, 2.0))
        model = rf.fit_units(X, y, kernel, reg="auto", n_units=8, learn_scale=True)
        scales = model.kernel.length_scale
        assert min(scales[1:3]) > 8 * scales[0]
        assert rmse(model, X, np.sin(2 * X[:, 0])) < 0.03

    @pytest.mark.parametrize("signal", [0, 1])
    def test_small_noisy_data_are_not_overfitted(self, signal):
        """There are as many coordinates of centres as rows, and the noise has size 1.

        Chance can flatter a fit on 24 held-out rows, so it is the usual error that is judged.
        """
        guarded, unguarded, exact = [], [], []
        for seed in range(5):
            rng, kernel = np.random.default_rng(seed), rf.Gaussian(np.full(6, 2.5))
            X = rng.normal(size=(1120, 6))
            f = signal * (np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1])
            problem = X[:120], f[:120] + rng.normal(size=120), kernel
            models = (
                rf.fit_units(*problem, reg="auto", n_units=20, learn_scale=True),
                rf.fit_units(*problem, reg=1e-5, n_units=20, tol=0.1),
                rf.fit_exact(*problem, reg="auto"),
            )
            for errors, model in zip((guarded, unguarded, exact), models, strict=True):
                errors.append(rmse(model, X[120:], f[120:]))
        assert np.median(guarded) < np.median(exact) + 0.15
        assert np.median(guarded) < 0.5 * np.median(unguarded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "n_units", "reg", "target"),
    [
        ("kin40k", None, 128, 1e-6, 0.28),
        ("kin40k", None, 512, 1e-7, 0.16),
        ("kin40k", rf.Gaussian, 128, "auto", 0.24),
        ("pol", rf.Gaussian, 128, "auto", 0.165),
        ("kin40k", rf.Matern, 512, "auto", 0.225),
        ("pol", rf.Matern, 512, "auto", 0.113),
    ],
)
def test_accuracy_on_real_data(dataset, name, family, n_units, reg, target):
    X, y, *test = dataset(name)
    d = X.shape[1]
    kernel = family(np.full(d, np.sqrt(d))) if family else rf.Gaussian.from_gamma(0.1)
    model = rf.fit_units(X, y, kernel, reg=reg, n_units=n_units, learn_scale=bool(family))
    assert rmse(model, *test) < target
