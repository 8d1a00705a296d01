"""`fit_gp`: exact and variational posteriors, and the search for their prior."""

import json
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

import rkhs_fast as rf
from rkhs_fast._data.validation import as_problem
from rkhs_fast._runtime.clock import Clock
from rkhs_fast._selection import bound
from rkhs_fast._selection.learner import ParameterSpace
from rkhs_fast._selection.likelihood import Hypothesis, MarginalLikelihood
from rkhs_fast._selection.prior import Prior
from rkhs_fast._selection.trials import SearchLog
from rkhs_fast.kernels._scaling import amplified

KERNEL = 2 * rf.Matern([1.0, 2.0], nu=2.5)
ROUTES = pytest.mark.parametrize("n_units", [None, 15])


def wave(rng, m=80, noise=0.1):
    X = rng.uniform(-3, 3, (m, 2))
    return X, 5 + np.sin(X[:, 0]) + 0.2 * X[:, 1] + noise * rng.normal(size=m)


@ROUTES
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("k", "each"), [(None, False), (2, True)])
def test_the_posterior_against_the_reference(rng, n_units, intercept, k, each):
    X, y = reference.make_data(rng, 50, 2, k=k)
    noise, X_new = rng.uniform(0.1, 1, 50) if each else 0.3, rng.normal(size=(7, 2))
    options = {"learn": False, "intercept": intercept, "n_units": n_units}
    gp = rf.fit_gp(X[:40], y[:40], KERNEL, noise=noise[:40] if each else noise, **options)
    earlier = 40, gp.model.n_units
    for m in (40, 50):
        some, centers = noise[:m] if each else noise, gp.model.centers if n_units else None
        rows = X[:m], y[:m], some
        mean, C, value = reference.process(KERNEL, *rows, X_new, intercept, centers, earlier)
        assert (gp.kernel, gp.jitter, gp.model.info.converged) == (KERNEL, 0, True)
        assert_array_equal(gp.noise, some)
        assert gp.log_likelihood == pytest.approx(value, rel=1e-8)
        assert_allclose(gp.predict(X_new), mean, atol=1e-7)
        assert_allclose(gp.covariance(X_new), np.dstack([C, C]) if k else C, atol=1e-7)
        assert_allclose(gp.std(X_new).T ** 2, np.broadcast_to(C.diagonal(), mean.T.shape), 1e-6)
        old, before = gp, gp.std(X_new)
        gp = gp.updated(X[40:], y[40:], noise=noise[40:] if each else None)
        assert_array_equal(old.std(X_new), before)


@pytest.mark.parametrize("noise", ["auto", 0.02])
def test_the_likelihood_is_at_its_maximum(rng, noise):
    X, y = wave(rng, 60)
    gp = rf.fit_gp(X, y, noise=noise, prior=None)

    def fall(x):
        level = np.exp(x[-1]) if noise == "auto" else noise
        return -reference.process(gp.kernel.with_parameters(x[:-1]), X, y, level, X[:1], True)[2]

    start = np.append(gp.kernel.parameters, np.log(gp.noise))
    assert -fall(start) == pytest.approx(gp.log_likelihood, rel=1e-9)
    assert -optimize.minimize(fall, start + 0.3).fun < gp.log_likelihood + 1e-4


@ROUTES
@pytest.mark.parametrize("noise", ["auto", 0.02])
def test_units_do_not_matter(rng, n_units, noise):
    X, y = wave(rng)
    units, unit = np.array([1e9, 1e-7]), 1e-60
    plain = rf.fit_gp(X, y, noise=noise, n_units=n_units)
    noise = noise if noise == "auto" else noise * unit**2
    scaled = rf.fit_gp((X + 50) * units, (y - 99) * unit, noise=noise, n_units=n_units)
    tolerance = 1e-2 if n_units else 1e-6
    assert_allclose(scaled.predict((X + 50) * units) / unit + 99, plain.predict(X), atol=tolerance)
    assert_allclose(scaled.std((X + 50) * units) / unit, plain.std(X), atol=tolerance)
    contrasts = len(y) - (1 + len(plain.model.trend.coefficients) if plain.model.trend else 0)
    moved = scaled.log_likelihood + contrasts * np.log(unit)
    assert moved == pytest.approx(plain.log_likelihood, abs=30 * tolerance)


@pytest.mark.parametrize(
    "kernel",
    [
        rf.Gaussian(),
        rf.Exponential() + 3 * rf.Gaussian([1, 1]),
        2 * rf.Gaussian().on([0]) + rf.Linear().on([1]),
        rf.Transformed(rf.Gaussian(), np.eye(2)),
    ],
    ids=str,
)
def test_a_kernel_in_the_wrong_units_is_only_one_start(rng, kernel):
    X, y = wave(rng)
    plain, scaled = rf.fit_gp(X, y, kernel), rf.fit_gp(1e8 * X, 1e-8 * y, kernel)
    assert scaled.log_likelihood + 80 * np.log(1e-8) == pytest.approx(plain.log_likelihood, abs=0.1)
    assert 0.005 < plain.noise < 0.02


def test_a_signal_that_no_start_sees_is_not_taken_for_noise(rng):
    X = rng.random((80, 10))
    y = np.sin(14 * X[:, 0]) + 0.1 * rng.normal(size=80)
    X_new = rng.random((50, 10))
    assert np.std(rf.fit_gp(X, y).predict(X_new) - np.sin(14 * X_new[:, 0])) < 0.15


def test_a_period_is_refined_from_the_one_given(rng):
    t = np.sort(rng.uniform(0, 240, 150))[:, None]
    y = 0.05 * t[:, 0] + np.sin(2 * np.pi * t[:, 0] / 12.1) ** 3 + 0.1 * rng.normal(size=150)
    gp = rf.fit_gp(t, y, 1 * rf.Gaussian() + 1 * rf.Periodic(period=12))
    assert gp.kernel.k2.kernel.period == pytest.approx(12.1, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_amplified_multiplies_any_kernel(seed):
    rng = np.random.default_rng(seed)
    kernel, X = reference.random_kernel(rng, 2, seed % 4), rng.normal(size=(5, 2))
    louder = amplified(kernel, 7.0)
    assert_allclose(louder(X), 7 * kernel(X), rtol=1e-10, atol=1e-13)
    assert amplified(louder, 2.0).parameter_names == louder.parameter_names


@ROUTES
def test_outputs_have_their_own_units(rng, n_units):
    X, y = wave(rng)
    one = rf.fit_gp(X, y, n_units=n_units)
    three = rf.fit_gp(X, np.c_[y, 1e6 * y, np.full(80, 0.1)], n_units=n_units)
    assert_allclose(
        three.predict(X) / [1, 1e6, 0.1],
        np.c_[one.predict(X), one.predict(X), np.ones(80)],
        atol=2e-2,
    )
    assert_allclose(three.std(X)[:, :2] / [1, 1e6], np.c_[one.std(X), one.std(X)], atol=1e-2)
    assert three.output_scales[0] ** 2 * three.noise == pytest.approx(one.noise, rel=0.05)


@ROUTES
@pytest.mark.parametrize(("m", "level"), [(1, 3.0), (9, 0.1), (9, 0.0)])
def test_a_constant_y(rng, n_units, m, level):
    X = rng.normal(size=(m, 2))
    gp = rf.fit_gp(X, np.full(m, level), n_units=n_units)
    assert_allclose(gp.predict(X + 1), level, atol=1e-12)
    assert gp.std(X).max() < 0.01 * gp.std(X + 99).min()


def test_noise_free_data(rng):
    X, y = wave(rng, 150, noise=0)
    for kernel, noise in [(None, "auto"), (rf.Gaussian([1, 1]), "auto"), (rf.Gaussian(), 0)]:
        gp = rf.fit_gp(X[:120], y[:120], kernel, noise=noise)
        assert np.abs(gp.predict(X[:120]) - y[:120]).max() < 1e-3
        assert np.median(np.abs(gp.predict(X[120:]) - y[120:])) < 1e-3
        assert 0 <= gp.std(X).min() <= np.median(gp.std(X)) < 1e-3


def test_repeated_rows_are_warned_of_only_if_jitter_changes_the_mean(rng):
    X, y = wave(rng, 20, noise=0)
    twice = np.r_[X, X]
    same = rf.fit_gp(twice, np.r_[y, y], KERNEL, noise=0, learn=False)
    assert 0 < same.jitter < 1e-12
    assert_allclose(same.predict(X), y, atol=1e-9)
    with pytest.warns(rf.AccuracyWarning, match="different y"):
        other = rf.fit_gp(twice, np.r_[y, y + 1], KERNEL, noise=0, learn=False)
    assert_allclose(other.predict(X), y + 0.5, atol=1e-3)
    assert not other.model.info.converged
    with pytest.warns(rf.AccuracyWarning, match="different y"):
        same.updated(X[:1], y[:1] + 1)
    learned = rf.fit_gp(twice, np.r_[y + 0.1, y - 0.1])
    assert learned.noise == pytest.approx(0.02, rel=0.5)


@ROUTES
def test_copies_of_records_count_once(rng, n_units):
    X, y = wave(rng, 50, 0.3)
    once = rf.fit_gp(X, y, n_units=n_units)
    copied = rf.fit_gp(np.r_[X, X, X[:9]], np.r_[y, y, y[:9]], n_units=n_units)
    assert copied.noise == pytest.approx(once.noise, rel=0.03)
    assert_allclose([copied.predict(X), copied.std(X)], [once.predict(X), once.std(X)], 0.02)


def test_equal_rows_of_discrete_data_are_separate_observations(rng):
    x = rng.integers(0, 3, (600, 1))
    y = rng.random(600) < np.array([0.1, 0.8, 0.3])[x[:, 0]]
    gp = rf.fit_gp(x, y)
    assert gp.model.n_units == 600
    assert_allclose(
        gp.predict([[0], [1], [2]]), [y[x[:, 0] == j].mean() for j in range(3)], atol=0.02
    )


class TestBeliefs:
    t = np.linspace(0, 30, 90)[:, None]
    y = 3 * np.sin(2 * np.pi * t[:, 0] / 4.3) + 0.2 * np.random.default_rng(0).normal(size=90)

    @pytest.mark.parametrize("name", ["period", "kernel__period", ["kernel__period"]], ids=str)
    @pytest.mark.parametrize("n_units", [None, 15])
    def test_a_fixed_parameter_keeps_its_bits(self, name, n_units):
        kernel = 2 * rf.Periodic(period=4.29)
        found = rf.fit_gp(self.t, self.y, kernel, fixed=name, n_units=n_units).kernel
        assert found.kernel.period == 4.29
        assert found.amplitude != 2 and found.kernel.length_scale != 1

    def test_a_fixed_amplitude_leaves_the_noise_free(self):
        gp = rf.fit_gp(self.t, self.y, 5 * rf.Gaussian(), fixed="amplitude")
        assert gp.kernel.amplitude == 5
        assert gp.noise == pytest.approx(0.04, rel=0.5)

    def test_one_of_several_scales_is_fixed(self, rng):
        X, y = wave(rng)
        gp = rf.fit_gp(X, y, rf.Gaussian([0.7, 0.7]), fixed=["length_scale[0]"])
        assert gp.kernel.kernel.length_scale[0] == 0.7 < 2 < gp.kernel.kernel.length_scale[1]

    def test_a_prior_may_rule_out_the_other_starts(self, rng):
        X, y = wave(rng)
        gp = rf.fit_gp(X, y, rf.Gaussian(50.0), prior=lambda p: 0.0 if 3 < p[0] < 4 else -np.inf)
        assert 3 < gp.kernel.parameters[0] < np.log(50)
        with pytest.raises(ValueError, match="the prior or the likelihood is not finite"):
            rf.fit_gp(X, y, prior=lambda _: -np.inf)

    def test_the_callers_prior_gives_the_mode_of_the_posterior(self, rng):
        X, y = wave(rng, 40)

        def prior(parameters):
            (log_scale,) = parameters
            return -50 * log_scale**2

        def fall(x):
            kernel = gp.kernel.with_parameters(x[:-1])
            return -reference.process(kernel, X, y, np.exp(x[-1]), X[:1], True)[2] - prior(x[:1])

        gp = rf.fit_gp(X, y, rf.Gaussian(), prior=prior)
        found = np.append(gp.kernel.parameters, np.log(gp.noise))
        assert_allclose(found, optimize.minimize(fall, found + 0.3).x, atol=0.01)


def test_a_failed_trial_does_not_end_the_search(rng):
    def with_holes(parameters):
        """Flat, but for a third of all points. The start is not among those."""
        failed.append(round(1e3 * parameters.sum()) % 3 == 0)
        return -np.inf if failed[-1] else 0.0

    (X, y), failed = wave(rng), []
    found, best = (rf.fit_gp(X, y, prior=prior).log_likelihood for prior in (with_holes, None))
    assert any(failed)
    assert found == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("each", [False, True])
def test_a_start_from_a_sample_reaches_the_maximum_on_all_the_rows(rng, each):
    X, y = wave(rng, 900)  # starts are compared on 800 rows
    noise = rng.uniform(0.005, 0.02, 900) if each else "auto"
    gp = rf.fit_gp(X, y, rf.Gaussian(), noise=noise, prior=None)

    def value(step):
        kernel = gp.kernel.with_parameters(gp.kernel.parameters + step[:2])
        level = noise if each else gp.noise * np.exp(step[2])
        return rf.fit_gp(X, y, kernel, noise=level, learn=False).log_likelihood

    steps = 0.01 * np.eye(3)[: 2 if each else 3]
    assert max(map(value, [*steps, *-steps])) < gp.log_likelihood + 2e-6 * len(y)


def test_a_sample_that_misses_the_only_event(rng):
    X = rng.normal(size=(20_000, 2))
    gp = rf.fit_gp(X, np.arange(20_000) == 7, n_units=2, tol=0.1)
    assert_allclose(gp.predict(X[:9]), 0, atol=0.01)


def test_the_bound_rises_to_the_likelihood(rng):
    X, y = wave(rng, 200)
    exact = rf.fit_gp(X, y, prior=None)
    few, more, all_ = (rf.fit_gp(X, y, n_units=n, tol=1e-5, prior=None) for n in (6, 30, 999))
    assert few.log_likelihood < more.log_likelihood < all_.log_likelihood < exact.log_likelihood
    assert (few.model.n_units, all_.model.n_units) == (6, 200)
    assert more.log_likelihood > exact.log_likelihood - 1
    assert_allclose(all_.predict(X), exact.predict(X), atol=1e-3)


@pytest.mark.parametrize("each", [False, True])
def test_a_sweep_of_batches_gains_on_all_the_rows(rng, each):
    X = rng.normal(size=(3100, 4))
    y = np.sin(X[:, 0] * X[:, 1]) + X[:, 2] * X[:, 3] + 0.1 * rng.normal(size=3100)
    variances = rng.uniform(0.1, 0.3, 3100)

    def bound_per_row(m):
        options = {"noise": variances[:m] if each else "auto", "n_units": 16, "max_iter": 1}
        with pytest.warns(rf.ConvergenceWarning):
            return (
                rf.fit_gp(X[:m], y[:m], 4 * rf.Gaussian(3.0), learn=False, **options).log_likelihood
                / m
            )

    # A sweep needs three batches of 1024 rows.
    assert bound_per_row(3100) > bound_per_row(3050) + 0.1


@pytest.mark.filterwarnings("ignore::rkhs_fast.ConvergenceWarning")
def test_a_sweep_that_loses_is_dropped(rng):
    """The rows lie at 16 points, which are the first centres and the best."""
    X = np.tile(points := rng.normal(size=(16, 4)), (200, 1))
    y = X[:, 0] + 0.01 * rng.normal(size=3200)
    gp = rf.fit_gp(X, y, rf.Gaussian(), noise=1e-4, learn=False, n_units=16, max_iter=1)
    assert_allclose(np.sort(gp.model.centers, axis=0), np.sort(points, axis=0), atol=1e-5)


def test_a_batch_stands_for_all_the_rows(rng):
    X, y = wave(rng, 30)
    thrice = as_problem(np.tile(X, (3, 1)), np.tile(y, 3), KERNEL, reg=0, intercept=True)

    def gradient(batch):
        terms = [bound.VariationalBound(thrice, batch)]
        likelihood = MarginalLikelihood(
            terms, np.ones(1, bool), 90, X, "each", 1e-11, SearchLog(Clock())
        )
        start = Hypothesis(KERNEL, np.array([0.1]), centers=X[:4])
        return ParameterSpace(likelihood, Prior(KERNEL, X), start, True).first.gradient

    assert_allclose(gradient(as_problem(X, y, KERNEL, reg=0).rows), gradient(None), atol=1e-7)


def test_intervals_cover_draws_from_the_prior(rng):
    X = rng.uniform(-4, 4, (900, 2))
    f = 7 + np.linalg.cholesky(KERNEL(X) + 1e-9 * np.eye(900)) @ rng.normal(size=900)
    y = f + 0.2 * rng.normal(size=900)
    gp = rf.fit_gp(X[:300], y[:300])
    z = (y - gp.predict(X))[300:] / np.sqrt(gp.std(X[300:]) ** 2 + gp.noise)
    assert 0.92 < np.mean(np.abs(z) < 1.96) < 0.98


@ROUTES
def test_samples(rng, n_units):
    X, y = wave(rng, 30)
    gp, X_new = rf.fit_gp(X, np.c_[y, 3 * y], n_units=n_units), np.r_[X[:2] + 0.4, X[:1] + 0.4]
    draws = gp.sample(X_new, 20000)
    assert draws.shape == (20000, 3, 2)
    assert_array_equal(draws, gp.sample(X_new, 20000, random_state=0))
    assert_allclose(draws[:, 0], draws[:, 2], atol=1e-6)
    assert np.abs((draws.mean(axis=0) - gp.predict(X_new)) / gp.std(X_new)).max() < 0.03
    C = gp.covariance(X_new)[..., 1]
    assert_allclose(np.cov(draws[..., 1].T), C, atol=0.04 * C.max())
    assert gp.sample(X[:0], 4).shape == (4, 0, 2)
    assert gp.std(X[:0]).shape == (0, 2)


@ROUTES
def test_its_mean_is_an_ordinary_model(rng, n_units):
    X, y = wave(rng)
    model = rf.fit_gp(X, y, n_units=n_units).model
    proof = rf.certify(model, X, y)
    assert proof.objective == pytest.approx(model.info.objective, rel=1e-6)
    assert proof.excess < (0.2 if n_units else 1e-6) * proof.objective
    assert rf.compress(model, 5).n_units == 5
    assert model.predict_gradient([[0, 0]])[0] == pytest.approx([1, 0.2], abs=0.2)


@ROUTES
@pytest.mark.parametrize("k", [None, 2])
def test_saving_and_pickling(rng, tmp_path, n_units, k):
    X, y = reference.make_data(rng, 30, 2, k=k)
    gp = rf.fit_gp(X, y, n_units=n_units, noise="auto" if k else rng.uniform(0.1, 1, 30))
    gp.save(tmp_path / "gp")
    assert b"_gp" not in pickle.dumps(gp)
    for again in (rf.load(tmp_path / "gp"), pickle.loads(pickle.dumps(gp))):
        assert (repr(again), again.log_likelihood) == (repr(gp), gp.log_likelihood)
        for a, b in [(again, gp), [g.updated(X[:3] + 1, y[:3], noise=0.2) for g in (again, gp)]]:
            assert_array_equal([a.predict(X), a.std(X)], [b.predict(X), b.std(X)])


@pytest.mark.parametrize("name", ["gp_exact", "gp_units"])
def test_files_and_pickles_of_version_2_open(name):
    folder = Path(__file__).parents[1] / "fixtures" / "v2"
    expected = json.loads((folder / "processes.json").read_text())
    unpickled = pickle.loads((folder / "processes.pickle").read_bytes())[name]
    X, y, answers = expected["X"], expected["y"], expected[name]["predictions"]
    for gp in (rf.load(folder / f"{name}.npz"), unpickled):
        assert_allclose([gp.predict(X), gp.std(X)], answers[:2], rtol=1e-9)
        noise, after, value = 0.1, answers[2:], expected[name]["log_likelihood"]
        if name == "gp_units":
            # Version 2 added no centres in an update. Rows that say nothing add none either, and
            # have the posterior solved again from the file's sums.
            noise, after = 1e14, answers[:2]
            value = (
                gp.log_likelihood
                - len(X) * np.log(2 * np.pi * noise * gp.output_scales**2).sum() / 2
            )
        more = gp.updated(X, y, noise=noise)
        assert_allclose([more.predict(X), more.std(X)], after, rtol=1e-9)
        assert more.log_likelihood == pytest.approx(value, rel=1e-9)


@pytest.mark.parametrize(
    ("n_units", "name", "value"),
    [(None, "y", np.ones(3)), (None, "jittered", -np.ones(20)), (4, "L", np.zeros((4, 4)))],
)
def test_an_inconsistent_file(rng, tmp_path, n_units, name, value):
    rf.fit_gp(*wave(rng, 20), n_units=n_units).save(path := tmp_path / "gp.npz")
    with np.load(path) as file:
        members = dict(file) | {f"gp.{name}": value}
    np.savez(path, **members)
    with pytest.raises(ValueError, match="damaged"):
        rf.load(path)


@ROUTES
def test_inputs_as_users_hold_them(rng, n_units):
    X, y = rng.integers(0, 30, (60, 2)), rng.integers(0, 3, 60)
    y += X[:, 0] // 3
    expected = rf.fit_gp(own := X.astype(float), target := y.astype(float), n_units=n_units)
    before = expected.std(X), expected.updated(X[:1], y[:1]).predict(X)
    own[:], target[:] = 0, 0
    assert_array_equal((expected.std(X), expected.updated(X[:1], y[:1]).predict(X)), before)
    forms = [(X.tolist(), y.tolist()), (pd.DataFrame(X), pd.Series(y))]
    for held, values in [*forms, (np.asfortranarray(X, np.float32), y.astype(np.float32))]:
        gp = rf.fit_gp(held, values, n_units=n_units)
        assert_array_equal([gp.predict(held), gp.std(held)], [expected.predict(X), before[0]])


@ROUTES
def test_kernels_without_gradients_learn_only_the_noise(rng, n_units):
    X, y = wave(rng)
    exact = rf.fit_gp(X, y, KERNEL, learn=False)
    n_units = n_units and 80
    for held, kernel in [(sparse.csr_array(X), KERNEL), (X, rf.CustomKernel(KERNEL))]:
        gp = rf.fit_gp(held, y, kernel, learn=False, n_units=n_units, tol=1e-6)
        assert gp.noise == pytest.approx(exact.noise, rel=1e-3)
        assert_allclose(gp.std(X), exact.std(X), rtol=1e-3)
        with pytest.raises(ValueError, match="learn=True needs"):
            rf.fit_gp(held, y, kernel)


def test_dask_rows(rng):
    X, y = wave(rng, 200)
    lazy = da.from_array(X, ((120, 0, 80), 2)), da.from_array(y, ((120, 0, 80),))
    options = {"n_units": 8, "tol": 0.05, "noise": rng.uniform(0.01, 0.02, 200)}
    found, expected = rf.fit_gp(*lazy, **options), rf.fit_gp(X, y, **options)
    assert_allclose(found.std(X), expected.std(X), rtol=1e-4)
    with pytest.raises(TypeError, match="an exact fit_gp"):
        rf.fit_gp(*lazy)


@pytest.mark.parametrize(("m", "n_units"), [(700, None), (3000, 100)])
def test_the_same_bits_on_any_threads(rng, m, n_units):
    X, y = wave(rng, m)
    found = []
    for count in (1, 3):
        with rf.config_context(n_threads=count), pytest.warns(rf.ConvergenceWarning):
            gp = rf.fit_gp(X, y, n_units=n_units, max_iter=2)
            found.append([gp.predict(X), gp.std(X)])
    assert_array_equal(*found)
    assert not gp.model.info.converged


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"noise": "learn"}, ValueError, 'noise must be "auto"'),
        ({"noise": -1}, ValueError, "noise must not be negative"),
        ({"noise": [1, 2]}, ValueError, r"noise must be a number or have shape \(3,\)"),
        ({"noise": [1, 0, 1], "n_units": 2}, ValueError, "noise must be positive"),
        ({"n_units": 0}, ValueError, "n_units must be at least 1"),
        ({"fixed": ["period"]}, ValueError, r"fixed holds 'period'.*length_scale\[0\]"),
        ({"prior": "flat"}, ValueError, "prior, if not None or a function"),
        ({"learn": "yes"}, TypeError, "learn must be True or False"),
        ({"kernel": "rbf"}, TypeError, "kernel must be a kernel object"),
        ({"y": [1, np.nan, 2]}, ValueError, r"y\[1\] is NaN"),
        ({"y": [1e-200, 0, 0]}, ValueError, "rescale y"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rf.fit_gp(**{"X": [[0], [1], [2]], "y": [0, 1, 3]} | change)


def test_bad_updates_and_too_many_rows(rng):
    gp = rf.fit_gp([[0], [1], [2]], [0, 1, 3], noise=[1, 2, 3])
    with pytest.raises(ValueError, match="noise is needed"):
        gp.updated([[4]], [1])
    with pytest.raises(ValueError, match=r"y_more must have shape \(1,\)"):
        gp.updated([[4]], [[1, 2]], noise=1)
    with pytest.raises(ValueError, match="X_more has 2 features"):
        gp.updated([[4, 5]], [1], noise=1)
    with rf.config_context(max_memory=1e7), pytest.raises(MemoryError, match='Pass method="local"'):
        rf.fit_gp(*wave(rng, 3000))


@pytest.mark.parametrize("kernel", [None, 1 * rf.Gaussian() + 1 * rf.Periodic(period=31.0)])
def test_a_guided_search_reaches_the_maximum_in_few_steps(rng, kernel):
    """A block of neighbours is shorter than the period."""
    X = rng.uniform(0, 100, (900, 1))
    y = np.sin(2 * np.pi * X[:, 0] / 30) + 0.3 * np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=900)
    usual, strict = (rf.fit_gp(X, y, kernel, prior=None, tol=tol) for tol in (None, 1e-11))
    assert usual.log_likelihood > strict.log_likelihood - 0.1
    assert usual.model.info.n_iter < 15


def test_a_short_season_is_found_beside_a_drift(rng):
    t = rng.permutation(1500)[:, None] * 1.0
    f = np.sin(2 * np.pi * t[:, 0] / 20) + t[:, 0] / 150
    gp = rf.fit_gp(t[:1000], f[:1000] + 0.5 * rng.normal(size=1000))
    assert np.std(gp.predict(t[1000:]) - f[1000:]) < 0.35
