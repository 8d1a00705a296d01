"""search=: a way out of local minima, which is seeded and never worse than the plain fit."""

from functools import partial

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data

import rkhs_fast as rf

KERNEL = rf.Gaussian(1.0)
pytestmark = pytest.mark.parametrize("search", ["restarts", "noisy", "anneal", "genetic"])


def test_known_units_are_found_where_the_plain_fit_sticks(rng, search):
    X, centers = rng.uniform(-3, 3, size=(120, 2)), rng.uniform(-2, 2, size=(4, 2))
    y = reference.gram(KERNEL, X, centers) @ (rng.uniform(1, 2, 4) * [1, -1, 1, -1])
    assert rf.fit_units(X, y, KERNEL, reg=1e-9, centers=X[:4]).info.objective > 1e-4
    for seed in range(8):  # each search succeeds for two seeds in three, or more
        model = rf.fit_units(
            X, y, KERNEL, reg=1e-9, centers=X[:4], search=search, random_state=seed
        )
        if model.info.objective < 1e-8:
            break
    assert model.info.objective < 1e-8
    assert_allclose(np.sort(model.centers, axis=0), np.sort(centers, axis=0), atol=0.01)
    assert (np.diff(model.info.history) < 1e-12).all()


@pytest.mark.slow
def test_one_unit_under_a_norm_bound(rng, search):
    X, y = make_data(rng, 20, 1)
    problem = {"reg": 0, "n_units": 1, "max_norm": 0.3}
    model = rf.fit_units(X, y, KERNEL, search=search, **problem)
    assert model.rkhs_norm() == pytest.approx(0.3)
    assert model.info.objective <= rf.fit_units(X, y, KERNEL, **problem).info.objective


def test_never_worse_than_the_plain_fit(rng, search):
    X, y = make_data(rng, 30, 2)
    problem = {"reg": 1e-2, "n_units": 2, "intercept": True}
    model = rf.fit_units(X, y, KERNEL, search=search, **problem)
    assert model.info.objective <= rf.fit_units(X, y, KERNEL, **problem).info.objective
    units = model.centers, model.weights, model.intercept
    assert model.info.objective == pytest.approx(reference.objective(KERNEL, *units, X, y, 1e-2))


def test_a_search_is_seeded_and_the_callback_stops_it(rng, search):
    X, y = make_data(rng, 40, 2)
    fit = partial(rf.fit_units, X, y, KERNEL, reg=1e-3, n_units=3)
    last = fit().info.n_iter + 1

    def searched():
        generator = np.random.default_rng(0)
        model = fit(search=search, random_state=generator, callback=lambda s: s.n_iter == last)
        assert (model.info.n_iter, model.info.stop_reason) == (last, "callback")
        return np.append(model.centers, generator.random())

    assert_array_equal(searched(), searched())
