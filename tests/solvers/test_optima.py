"""A fit that says it converged is at the optimum, and one that is not there says so."""

import warnings

import convex
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf
from rkhs_fast._api import exact as exact_door
from rkhs_fast._api import units as units_door
from rkhs_fast.losses import EpsilonInsensitive, Huber, Quantile

GAUSSIAN = rf.Gaussian(2.0)
ROBUST = ["absolute", Quantile(0.3), Huber(0.5), EpsilonInsensitive(0.1)]
every_robust_loss = pytest.mark.parametrize("loss", ROBUST, ids=reference.name_of)


def fit_fixed(X, y, kernel, **options):
    centers = "auto" if options.get("init") else X[:4]
    return rf.fit_units(X, y, kernel, centers=centers, move_centers=False, **options)


def fit_moving(X, y, kernel, **options):
    return rf.fit_units(X, y, kernel, n_units=4, **options)


@pytest.fixture
def line(rng):
    X = rng.normal(size=(30, 2))
    return X, X @ [1, -1] + 0.3 * rng.normal(size=30)


def true_objective(model, X, y, weight=None):
    function = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(*function, X, y, model.info.reg, model.info.loss, weight)


def least(model, X, y, centers, weight=None):
    grams, info = (reference.gram(model.kernel, A, centers) for A in (X, centers)), model.info
    return convex.minimum(*grams, y, info.loss, info.reg, weight, info.intercept, info.max_norm)


def random_case(seed):
    """A kernel, X, y, the centres or None for an exact fit, and the other arguments."""
    rng = np.random.default_rng(seed)
    kernel, loss = (rng.choice(np.array(a, object)) for a in (reference.KERNELS, reference.LOSSES))
    m, d = int(rng.integers(12, 40)), int(rng.integers(1, 4))
    X, y = reference.make_data(rng, m, d, loss)
    if rng.random() < 0.25:
        X = X[rng.integers(m // 3, size=m)]
    if reference.name_of(loss) in ("hinge", "logistic", "softmax"):
        y[:2] = np.eye(3)[:2] if loss == "softmax" else (-1, 1)
    elif rng.random() < 0.4:
        y[:2] = rng.choice([-1, 1], 2) * 10 ** rng.uniform(1, 4, 2)
    max_norm = rng.choice([None, None, 0.3, 2.0, 30.0])
    options = {
        "loss": loss,
        "reg": rng.choice([1e-2, 1e-4, 1e-6] + [0.0] * 3 * (max_norm is not None)),
        "max_norm": max_norm,
        "intercept": bool(rng.integers(2)),
        "sample_weight": np.r_[1, 1, rng.integers(0, 4, m - 2)] if rng.integers(2) else None,
    }
    centers = X[: rng.integers(2, 9)] if rng.integers(2) else None
    if rng.random() < 0.4:
        start, sizes = X if centers is None else centers, 10 ** rng.uniform(-1, 3, 2)
        weights = sizes[0] * rng.normal(size=(len(start), *y.shape[1:]))
        options["init"] = rf.KernelModel(kernel, start, weights, sizes[1])
    return kernel, X, y, centers, options


def check_case(seed):
    """Returns whether the fit converged."""
    kernel, X, y, centers, options = random_case(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if centers is None:
            model = rf.fit_exact(X, y, kernel, **options)
        else:
            given = "auto" if "init" in options else centers
            model = rf.fit_units(X, y, kernel, centers=given, move_centers=False, **options)
    assert all(w.category in (rf.AccuracyWarning, rf.ConvergenceWarning) for w in caught)
    info, weight = model.info, options["sample_weight"]
    value = true_objective(model, X, y, weight)
    assert info.objective == pytest.approx(value, rel=1e-6, abs=1e-8)
    norm = np.sum(model.weights * (reference.gram(kernel, model.centers) @ model.weights)) ** 0.5
    assert norm <= (info.max_norm or np.inf) * (1 + 1e-5)
    assert info.converged or caught
    best = least(model, X, y, X if centers is None else centers, weight)
    allowed = 1e-4 * min(best, 1.0) + 1e-5 * best + 1e-8
    assert value <= best + allowed or not info.converged
    assert info.gap is None or value - info.gap <= best * (1 + 1e-7) + 1e-8
    return info.converged


@pytest.mark.parametrize("seed", range(150))
def test_random_problems_reach_the_convex_solvers_minimum(seed):
    assert check_case(seed)


@pytest.mark.parametrize("kernel", [rf.Linear(), rf.Polynomial(degree=2)], ids=reference.name_of)
@pytest.mark.parametrize("loss", [Quantile(0.9), "absolute", "logistic", "softmax"], ids=str)
@pytest.mark.parametrize("intercept", [False, True])
def test_a_kernel_of_finite_rank_under_a_bound(line, kernel, loss, intercept):
    X, y = line
    flipped = np.where(np.arange(30) % 4, y, -y)  # so that the classes overlap
    y = {"logistic": np.sign(flipped), "softmax": np.eye(2)[(flipped > 0) * 1]}.get(loss, y)
    model = rf.fit_exact(X, y, kernel, reg=0, max_norm=2, loss=loss, intercept=intercept)
    best = convex.solve(K := reference.gram(kernel, X), K, y, loss, 0, None, intercept, 2)
    assert model.info.converged
    assert true_objective(model, X, y) == pytest.approx(best.objective, rel=2e-5)
    norm = np.sum(best.weights * (K @ best.weights)) ** 0.5
    assert model.rkhs_norm() == pytest.approx(norm, rel=1e-3)


def test_the_penalty_that_stands_in_for_zero_is_recorded(line):
    options = {"kernel": rf.Linear(), "reg": 0, "loss": "absolute"}
    loose, tight = (rf.fit_exact(*line, max_norm=bound, **options) for bound in (2, 1))
    assert loose.rkhs_norm() == pytest.approx(1.289, abs=1e-3)
    assert loose.info.effective_reg == 0 < loose.info.jitter < 1e-5
    assert tight.info.jitter == 0 < tight.info.effective_reg


@pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed, fit_moving])
@pytest.mark.parametrize("options", [{"reg": 0, "max_norm": 1}, {"reg": 1e-3}], ids=str)
@pytest.mark.parametrize("skew", [0, 1.3])
def test_a_tube_that_holds_all_of_y(line, fit, options, skew):
    X, y = line[0], line[1] / 10 + 5
    y[0] += skew  # and then the mean of y is not within epsilon of it
    with pytest.warns(rf.AccuracyWarning, match="epsilon=1 is so wide"):
        model = fit(X, y, GAUSSIAN, loss=EpsilonInsensitive(1.0), intercept=True, **options)
    assert model.info.converged
    assert model.info.objective == true_objective(model, X, y) == 0


@every_robust_loss
@pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed])
def test_a_start_whose_intercept_is_far_off(line, fit, loss):
    options = {"reg": 1e-3, "loss": loss, "intercept": True}
    cold = fit(*line, GAUSSIAN, **options)
    init = rf.KernelModel(GAUSSIAN, cold.centers, cold.weights, cold.intercept + 1000)
    warm = fit(*line, GAUSSIAN, init=init, **options)
    assert warm.info.converged
    assert warm.info.objective == pytest.approx(cold.info.objective, rel=2e-5)


@every_robust_loss
@pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed, fit_moving])
@pytest.mark.parametrize("outlier", [999999, 1e37])
def test_the_size_of_an_outlier_does_not_matter(line, fit, loss, outlier):
    X, y = line
    near, far = (
        fit(X, np.r_[first, y[1:]], GAUSSIAN, reg=1e-3, loss=loss, intercept=True)
        for first in (50, outlier)
    )
    assert far.info.converged
    assert_allclose(far.predict(X), near.predict(X), atol=1e-6)
    value = true_objective(far, X, np.r_[outlier, y[1:]])
    assert (far.info.objective, far.info.history[-1]) == pytest.approx((value, value), rel=1e-7)


@every_robust_loss
@pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed])
def test_outliers_of_every_size_do_not_loosen_the_tolerance(rng, fit, loss):
    X, y = reference.make_data(rng, 200, 2)
    options = {"reg": 1e-3, "loss": loss, "intercept": True}
    near, far = (
        fit(X, np.r_[first, y[30:]], GAUSSIAN, tol=tol, **options)
        for first, tol in ((np.full(30, 8.0), 1e-10), (np.geomspace(8, 1e9, 30), 1e-5))
    )
    assert_allclose(far.predict(X), near.predict(X), atol=0.01)


@every_robust_loss
def test_a_far_target_that_the_optimum_follows(line, loss):
    X, y = line
    X[0], y[0] = 20, 5000
    model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-7, loss=loss, intercept=True)
    assert model.predict(X[:1]) == pytest.approx(5000, abs=1)
    assert model.info.objective == pytest.approx(least(model, X, y, X), rel=1e-4)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "absolute"])
def test_years_as_a_feature(loss):
    X, y = np.arange(1900.0, 2026, 25)[:, None], np.array([-1, 1, -1, 1, 1, -1])
    kernel = rf.Polynomial(degree=2, offset=0)
    model = rf.fit_exact(X, y, kernel, reg=1 / 1200, loss=loss, intercept=True)
    F = X**2 - np.mean(X**2)  # the intercept takes up the mean
    size = abs(F).max()
    best = convex.minimum(F / size, np.eye(1), y, loss, 1 / 1200 / size**2, intercept=True)
    assert model.info.converged
    assert true_objective(model, X, y) == pytest.approx(best, rel=1e-6)


class TestTheCheck:
    """The solvers are made to lie."""

    @pytest.fixture
    def spoil(self, monkeypatch):
        def spoil(change):
            for door, name in ((exact_door, "timed_exact"), (units_door, "timed_units")):
                honest = getattr(door, name)
                monkeypatch.setattr(
                    door, name, lambda *a, honest=honest, **k: change(honest(*a, **k))
                )

        return spoil

    @pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed, fit_moving])
    @pytest.mark.parametrize("loss", reference.LOSSES, ids=reference.name_of)
    @pytest.mark.parametrize("part", ["weights", "intercept"])
    def test_a_small_error_is_seen(self, rng, spoil, fit, loss, part):
        X, y = reference.make_data(rng, 30, 2, loss)
        changes = {"weights": lambda w: 0.9 * w, "intercept": lambda b: b + np.eye(len(b))[0] / 5}
        spoil(lambda s: s.but(**{part: changes[part](getattr(s, part))}))
        with pytest.warns(rf.AccuracyWarning, match="could not prove"):
            model = fit(X, y, GAUSSIAN, reg=1e-3, loss=loss, intercept=True)
        assert (model.info.converged, model.info.stop_reason) == (False, "unproved")
        assert model.info.objective == pytest.approx(true_objective(model, X, y))

    @pytest.mark.parametrize("loss", ["square", "hinge"])
    def test_a_solvers_own_sums_are_not_taken_on_trust(self, rng, spoil, loss):
        X, y = reference.make_data(rng, 300, 2, loss)
        spoil(lambda s: s.but(weights=0.9 * s.weights, fitted=s.fitted))
        with pytest.warns(rf.AccuracyWarning, match="could not prove"):
            model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-3, loss=loss)
        assert model.info.objective == pytest.approx(true_objective(model, X, y))

    @pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed])
    @pytest.mark.parametrize("loss", ["square", "absolute", Huber(0.5)], ids=reference.name_of)
    def test_the_best_function_at_hand_is_returned(self, line, spoil, fit, loss):
        options = {"reg": 1e-3, "loss": loss, "intercept": True}
        good = fit(*line, GAUSSIAN, **options)
        spoil(lambda s: s.but(weights=-s.weights))
        with pytest.warns(rf.AccuracyWarning, match="the best constant is returned"):
            assert not fit(*line, GAUSSIAN, **options).weights.any()
        with pytest.warns(rf.AccuracyWarning, match="the start is returned"):
            assert fit(*line, GAUSSIAN, init=good, **options).rkhs_distance(good) == 0

    @pytest.mark.parametrize("fit", [rf.fit_exact, fit_fixed])
    @pytest.mark.parametrize("loss", ["square", "absolute", Huber(0.5)], ids=reference.name_of)
    def test_the_bound_is_enforced(self, line, spoil, fit, loss):
        spoil(lambda s: s.but(weights=1.01 * s.weights))
        with pytest.warns(rf.AccuracyWarning, match="above max_norm"):
            model = fit(*line, GAUSSIAN, reg=0, max_norm=1, loss=loss)
        assert model.rkhs_norm() == pytest.approx(1)
        assert not model.info.converged
