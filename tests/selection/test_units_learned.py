"""fit_units with a learned matrix, with its kernel's form or reg left to it, or a time limit."""

import itertools
import tracemalloc
from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import KERNELS, LOSSES, NESTED, make_data, name_of

import rkhs_fast as rf
from rkhs_fast._runtime import clock

GAUSSIAN = rf.Gaussian(2.0)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def value(model, X, y, loss="square", sample_weight=None):
    units = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(*units, X, y, model.info.reg, loss, sample_weight)


def ridge(rng, m, d):
    """y varies along one direction, which is no feature's."""
    X = rng.normal(size=(m, d))
    return X, np.sin(2 * X.sum(axis=1) / d**0.5)


def after(steps):
    return lambda state: state.n_iter >= steps


class TestMatrix:
    @pytest.mark.parametrize("kernel", KERNELS + NESTED, ids=name_of)
    def test_every_kernel(self, rng, kernel):
        X, y = ridge(rng, 300, 3)
        options = {"reg": 1e-3, "n_units": 4, "tol": 0.03, "intercept": True}
        plain = rf.fit_units(X, y, kernel, **options)
        model = rf.fit_units(X, y, kernel, learn_scale="matrix", **options)
        assert (model.kernel.kernel, model.kernel.matrix.shape) == (kernel, (3, 3))
        assert model.info.objective == pytest.approx(value(model, X, y))
        assert model.info.objective < plain.info.objective

    @pytest.mark.parametrize("loss", LOSSES, ids=name_of)
    def test_every_loss_with_weights_and_outputs(self, rng, loss):
        X, y = make_data(rng, 100, 3, loss, k=2)
        weight = rng.uniform(size=100) * (rng.uniform(size=100) > 0.1)
        options = {"reg": 1e-3, "n_units": 3, "loss": loss, "sample_weight": weight}
        plain = rf.fit_units(X, y, GAUSSIAN, move_centers=False, **options)
        model = rf.fit_units(X, y, GAUSSIAN, learn_scale="matrix", callback=after(14), **options)
        assert model.info.objective == pytest.approx(value(model, X, y, loss, weight))
        assert not np.allclose(model.kernel.matrix, np.eye(3), atol=0.1)
        assert model.info.objective < plain.info.objective

    @pytest.mark.parametrize("move", [False, True])
    def test_the_direction_is_found(self, rng, move):
        X, y = ridge(rng, 800, 4)
        options = {"reg": 1e-7, "n_units": 10, "move_centers": move, "tol": 0.02}
        model = rf.fit_units(X, y, GAUSSIAN, learn_scale="matrix", **options)
        direction = np.linalg.svd(model.kernel.matrix)[0][:, 0]
        assert abs(direction.sum()) == pytest.approx(2, abs=1e-3)
        assert rmse(model, *ridge(rng, 500, 4)) < 0.05
        assert move or np.array_equal(model.centers, X[model.info.center_indices])

    def test_a_projection_keeps_its_shape_and_its_memory_is_linear_in_d(self, rng):
        def peak(d):
            X, y = ridge(rng, 300, d)
            kernel = rf.Transformed(rf.Gaussian(), rng.normal(size=(d, 2)) / d**0.5)
            options = {"learn_scale": "matrix", "callback": after(15)}
            tracemalloc.start()
            model = rf.fit_units(X, y, kernel, reg=1e-4, n_units=4, **options)
            used = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert (model.kernel.matrix.shape, model.centers.shape) == ((d, 2), (4, d))
            return used

        assert peak(3000) < 5 * peak(750)

    def test_a_projection_finds_the_signal_among_many_features(self, rng):
        X, y = ridge(rng, 4000, 100)
        kernel = rf.Transformed(rf.Gaussian(), rng.normal(size=(100, 2)) / 10)
        model = rf.fit_units(X, y, kernel, reg=1e-6, n_units=8, learn_scale="matrix", tol=0.03)
        assert rmse(model, *ridge(rng, 500, 100)) < 0.1

    def test_constant_and_repeated_features_far_from_the_origin(self, rng):
        X, y = ridge(rng, 600, 2)
        X = np.c_[X, X[:, 0], np.zeros(600)] + 1e4
        model = rf.fit_units(X, y, GAUSSIAN, reg=1e-7, n_units=8, learn_scale="matrix", tol=0.03)
        assert rmse(model, X, y) < 0.05

    @pytest.mark.parametrize("learn_scale", ["matrix", "auto"])
    def test_memory_maps_and_dask(self, rng, tmp_path, learn_scale):
        X, y = ridge(rng, 700, 3)
        np.save(tmp_path / "X.npy", X)
        options = {"reg": 1e-5, "n_units": 6, "learn_scale": learn_scale, "callback": after(12)}
        plain = rf.fit_units(X, y, GAUSSIAN, **options)
        mapped = rf.fit_units(np.load(tmp_path / "X.npy", mmap_mode="r"), y, GAUSSIAN, **options)
        lazy = rf.fit_units(da.from_array(X, (350, 3)), da.from_array(y, 350), GAUSSIAN, **options)
        assert_array_equal(mapped.weights, plain.weights)
        assert_allclose(lazy.predict(X), plain.predict(X), atol=1e-3)

    def test_the_certificate_is_for_the_learned_kernel(self, rng):
        X, y = ridge(rng, 300, 3)
        model = rf.fit_units(X, y, GAUSSIAN, reg=1e-4, n_units=3, learn_scale="matrix", tol=0.03)
        excess = model.info.objective - rf.fit_exact(X, y, model.kernel, reg=1e-4).info.objective
        assert 0 < excess <= rf.certify(model, X, y).excess < 1.5 * excess

    def test_a_bad_choice_is_named(self, rng):
        with pytest.raises(ValueError, match=r"learn_scale.*'matrix'"):
            rf.fit_units(*ridge(rng, 9, 2), GAUSSIAN, reg=0.1, n_units=2, learn_scale="full")


class TestAuto:
    def test_an_oblique_signal_gets_a_matrix(self, rng):
        X, y = ridge(rng, 600, 6)
        model = rf.fit_units(X, y, GAUSSIAN, reg="auto", n_units=6, learn_scale="auto", tol=0.03)
        assert isinstance(model.kernel, rf.Transformed)
        assert rmse(model, *ridge(rng, 500, 6)) < 0.1

    def test_a_matrix_that_would_fit_the_noise_is_passed_over(self, rng):
        X = rng.normal(size=(1300, 20))
        f = np.sin(2 * X[:, 0]) + X[:, 1]
        problem = X[:300], f[:300] + 0.5 * rng.normal(size=300), rf.Gaussian(4.0)
        model = rf.fit_units(*problem, reg="auto", n_units=8, learn_scale="auto", tol=0.03)
        assert np.shape(model.kernel.length_scale) == (20,)
        assert rmse(model, X[300:], f[300:]) < 0.4

    @pytest.mark.parametrize("learn_scale", [False, True])
    @pytest.mark.parametrize("degrees", [3, 100], ids=["heavy", "light"])
    def test_centres_with_some_freedom_do_not_chase_noise(self, rng, degrees, learn_scale):
        X = rng.normal(size=(4000, 4))
        f = np.sin(X[:, 0]) + X[:, 1] * np.tanh(X[:, 2])
        noise = rng.standard_t(degrees, size=2000)
        problem = X[:2000], f[:2000] + 1.2 * noise / noise.std(), rf.Gaussian(np.full(4, 2.0))
        fit = partial(rf.fit_units, *problem, reg="auto", intercept=True, n_units=40)
        moved, fixed = fit(learn_scale=learn_scale), fit(move_centers=False)
        assert rmse(moved, X[2000:], f[2000:]) < 1.2 * rmse(fixed, X[2000:], f[2000:])

    @pytest.mark.slow
    def test_an_early_rise_of_the_held_out_error_does_not_end_the_fit(self, dataset):
        X, y, *test = dataset("kin40k")
        problem = X[:8000], y[:8000], rf.Gaussian(np.full(8, 8**0.5))
        fit = partial(rf.fit_units, *problem, reg="auto", intercept=True, n_units=32)
        auto, matrix = fit(learn_scale="auto"), fit(learn_scale="matrix")
        assert rmse(auto, *test) < 1.05 * rmse(matrix, *test)

    @pytest.mark.parametrize("loss", ["logistic", "absolute"])
    def test_reg_is_chosen_for_any_loss(self, rng, loss):
        X, y = make_data(rng, 2400, 3, loss)
        options = {"n_units": 20, "move_centers": False, "loss": loss}

        def error(reg):
            model = rf.fit_units(X[:400], y[:400], GAUSSIAN, reg=reg, **options)
            units = model.kernel, model.centers, model.weights, model.intercept
            return reference.objective(*units, X[400:], y[400:], 0.0, loss)

        assert error("auto") < 1.1 * min(map(error, np.logspace(-6, -2, 5)))


@pytest.mark.parametrize("start", [1e-3, 1e9])
@pytest.mark.parametrize("learn_scale", [True, "matrix"])
def test_a_start_that_is_a_million_times_too_narrow_or_wide(rng, start, learn_scale):
    X = rng.uniform(0, 1000, size=(1000, 2))
    y = np.sin(3 * X[:, 0] / 1000) * np.cos(2 * X[:, 1] / 1000)
    options = {"reg": 1e-8, "n_units": 15, "learn_scale": learn_scale, "tol": 0.03}
    model = rf.fit_units(X[:600], y[:600], rf.Gaussian([start, start]), **options)
    assert rmse(model, X[600:], y[600:]) < 0.01


SIGNALS = {
    "two": lambda X: np.sin(2.5 * X[:, 0]) * X[:, 1],
    "three": lambda X: np.sin(2 * X[:, 0]) * np.cos(2 * X[:, 1]) * X[:, 2],
}


@pytest.mark.parametrize(
    ("signal", "seeds", "misses"),
    [
        ("two", 1, 0),
        pytest.param("two", 10, 0, marks=pytest.mark.slow),
        pytest.param("three", 10, 2, marks=pytest.mark.slow),
    ],
)
def test_a_few_features_are_found_among_thirty(signal, seeds, misses):
    errors = []
    for rng in map(np.random.default_rng, range(seeds)):
        X = rng.uniform(-1.7, 1.7, size=(7000, 30))
        f = SIGNALS[signal](X)
        y, kernel = f / f.std() + 0.2 * rng.normal(size=7000), rf.Gaussian(np.full(30, 30**0.5))
        options = {"reg": "auto", "n_units": 32, "learn_scale": True, "random_state": rng}
        errors.append(rmse(rf.fit_units(X[:5000], y[:5000], kernel, **options), X[5000:], y[5000:]))
    assert np.sum(np.array(errors) > 0.25) <= misses


class TestMaxTime:
    """The clock here gains a millisecond each time that it is read."""

    @pytest.fixture(autouse=True)
    def ticks(self, monkeypatch):
        ticks = itertools.count()
        monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1e3))
        return ticks

    @pytest.mark.parametrize("limit", [1e-6, 0.05, 0.25])
    @pytest.mark.parametrize(
        ("m", "options"),
        [
            (300, {"reg": 1e-6}),
            (2500, {"reg": "auto", "learn_scale": "matrix"}),
            (300, {"reg": "auto", "learn_scale": "auto"}),
            (300, {"reg": 1e-5, "loss": "absolute"}),
            (300, {"reg": 1e-6, "search": "restarts"}),
        ],
        ids=["plain", "sweep", "trials", "kinks", "search"],
    )
    def test_the_fit_ends_in_time_with_a_true_record(self, rng, ticks, limit, m, options):
        X, y = make_data(rng, m, 4)
        model = rf.fit_units(X, y, GAUSSIAN, n_units=12, tol=0, max_time=limit, **options)
        assert next(ticks) / 1e3 < 1.1 * limit + 0.1
        assert (model.info.stop_reason, model.info.converged) == ("time", False)
        loss = options.get("loss", "square")
        assert model.info.objective == pytest.approx(value(model, X, y, loss), rel=1e-6)

    def test_a_limit_that_is_not_reached_changes_nothing(self, rng):
        X, y = make_data(rng, 2500, 3)
        options = {"reg": "auto", "n_units": 5, "learn_scale": True, "tol": 0.05}
        model = rf.fit_units(X, y, GAUSSIAN, max_time=1e6, **options)
        assert model.info.converged
        assert_array_equal(model.weights, rf.fit_units(X, y, GAUSSIAN, **options).weights)

    @pytest.mark.parametrize("limit", [0, -1, np.nan, "1"])
    def test_a_bad_limit_is_named(self, rng, limit):
        with pytest.raises((ValueError, TypeError), match="max_time"):
            rf.fit_units(*ridge(rng, 9, 2), GAUSSIAN, reg=0.1, n_units=2, max_time=limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n_units", "target"),
    [("kin40k", 128, 0.09), ("kin40k", 256, 0.067), ("pol", 32, 0.098)],
)
def test_accuracy_on_real_data(dataset, name, n_units, target):
    X, y, *test = dataset(name)
    kernel = rf.Gaussian(np.full(d := X.shape[1], d**0.5))
    options = {"reg": "auto", "intercept": True, "learn_scale": "matrix"}
    assert rmse(rf.fit_units(X, y, kernel, n_units=n_units, **options), *test) < target
