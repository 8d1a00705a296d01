"""Poisson's loss, which is steep, and whose E may be negative."""

import convex
import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf

KERNEL = rf.Gaussian(1.2)


def E_of(model, X, y, reg, weight=None):
    parts = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(*parts, X, y, reg, "poisson", weight)


@pytest.mark.parametrize(
    ("intercept", "k", "max_norm", "kernel"),
    [
        (False, None, None, KERNEL),
        (True, 2, None, KERNEL),
        (True, None, 0.5, KERNEL),
        (True, None, None, rf.Polynomial(2.0, degree=2)),
    ],
)
def test_both_fits_reach_the_optimum_and_certify_bounds_it(rng, intercept, k, max_norm, kernel):
    X, y = reference.make_data(rng, 50, 2, "poisson", k)
    weight, reg = rng.uniform(0, 2, 50) * (rng.random(50) > 0.1), 1e-3
    problem = {"intercept": intercept, "max_norm": max_norm}
    options = {"reg": reg, "loss": "poisson", "sample_weight": weight, **problem}
    exact = rf.fit_exact(X, y, kernel, **options)
    few = rf.fit_units(X, y, kernel, centers=X[:4], move_centers=False, **options)
    for model, Z in (few, X[:4]), (exact, X):
        grams = reference.gram(kernel, X, Z), reference.gram(kernel, Z)
        least = convex.minimum(*grams, y, "poisson", reg, weight, **problem)
        assert model.info.converged and model.info.loss == "poisson"
        assert model.info.objective == pytest.approx(E_of(model, X, y, reg, weight), abs=1e-9)
        assert model.info.objective == pytest.approx(least, abs=1e-6)
    excess, grid = few.info.objective - exact.info.objective, rng.normal(size=(50, 2))
    for effort in "none", "low", "auto", "high":
        found = rf.certify(few, X, y, sample_weight=weight, effort=effort)
        assert found.objective == pytest.approx(few.info.objective, abs=1e-9)
        assert found.lower_bound <= exact.info.objective and excess <= found.excess
        assert abs(few.predict(grid) - exact.predict(grid)).max() <= found.sup_distance
    assert found.excess <= 1.01 * excess
    assert rf.certify(exact, X, y, sample_weight=weight).excess < 1e-6


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("size", "swing"), [(1e-2, 1), (1e3, 1), (1e9, 1), (10, 10)])
def test_counts_of_any_size(rng, size, swing, intercept):
    X = rng.uniform(-2, 2, (300, 2))
    y = rng.poisson(size * np.exp(swing * np.sin(X[:, 0]) * np.cos(X[:, 1])))
    options = {"reg": 1e-5 * y.mean(), "loss": "poisson", "intercept": intercept}
    exact = rf.fit_exact(X, y, KERNEL, **options)
    moved = rf.fit_units(X, y, KERNEL, n_units=8, **options)
    for model in exact, moved:
        assert model.info.converged
        f = model.predict(X)
        slopes = model.kernel(model.centers, X) @ (np.exp(f) - y) / len(y)
        pulls = 2 * options["reg"] * model.kernel(model.centers) @ model.weights
        assert_allclose(slopes, -pulls, atol=1e-6 * y.mean())
    assert exact.info.objective <= moved.info.objective + 1e-12 * abs(moved.info.objective)


def test_minibatches_and_held_out_rows_find_the_mean(rng):
    X = rng.uniform(-2, 2, (3000, 2))
    truth = 4 * np.sin(2 * X[:, 0])
    y, seen = rng.poisson(np.exp(truth)), []
    options = {"loss": "poisson", "intercept": True, "learn_scale": True}
    model = rf.fit_units(X, y, KERNEL, reg="auto", n_units=10, callback=seen.append, **options)
    assert np.average((model.predict(X) - truth) ** 2, weights=y) < 0.01
    assert model.info.objective == pytest.approx(E_of(model, X, y, model.info.reg), abs=1e-8)
    last = seen[-1]
    assert last.objective == model.info.history[-1] == last.model.info.objective
    assert last.objective == pytest.approx(E_of(last.model, X, y, last.model.info.reg), abs=1e-8)


def test_a_start_that_overflows_is_left(rng):
    X, y = reference.make_data(rng, 40, 2, "poisson")
    wild, options = rf.KernelModel(KERNEL, X[:3], [900.0, 0, 60]), {"reg": 0.01, "loss": "poisson"}
    for fit, more in (rf.fit_exact, {}), (rf.fit_units, {"move_centers": False}):
        first = {"centers": X[:3]} if more else {}
        cold = fit(X, y, KERNEL, **options, **more, **first)
        warm = fit(X, y, KERNEL, init=wild, **options, **more)
        assert_allclose(warm.predict(X), cold.predict(X), atol=1e-5)
    assert rf.certify(wild, X, y, **options).excess == np.inf


@pytest.mark.parametrize("count", [1e-3, 3.0, 1e7])
def test_equal_counts_give_the_constant(rng, count):
    X, y = rng.normal(size=(30, 2)), np.full(30, count)
    options = {"reg": 1e-3, "loss": "poisson", "intercept": True}
    for model in (
        rf.fit_exact(X, y, KERNEL, **options),
        rf.fit_units(X, y, KERNEL, n_units=3, **options),
    ):
        assert_allclose(np.exp(model.predict(X)), count, 1e-10)
    with pytest.raises(ValueError, match="y is 0 in all the rows"):
        rf.fit_exact(X, 0 * y, KERNEL, **options)


def test_dask_a_cap_on_the_excess_and_the_objective(rng):
    X, y = reference.make_data(rng, 200, 2, "poisson")
    options = {"reg": 1e-3, "loss": rf.losses.Poisson()}
    fixed = {"centers": X[:5], "move_centers": False, "intercept": True}
    lazy = rf.fit_units(da.from_array(X, (80, 2)), da.from_array(y, 80), KERNEL, **fixed, **options)
    E = rf.UnitObjective(X, y, KERNEL, **options)
    solved = E.solve(X[:5], intercept=True)
    value = E.value(solved.weights, solved.centers, intercept=solved.intercept)
    assert_allclose([lazy.info.objective, solved.info.objective, value], E_of(solved, X, y, 1e-3))
    grown = rf.fit_units(X, y, KERNEL, max_excess=0.05, **options)
    assert grown.info.objective - rf.fit_exact(X, y, KERNEL, **options).info.objective <= 0.05
    with pytest.raises(rf.bounds.HypothesisError, match="bounded slope or curvature"):
        rf.bounds.rate(X, y, KERNEL, **options)
