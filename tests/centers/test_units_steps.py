"""The coordinates in which centres move, and the steps that are taken in them."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data, name_of

import rkhs_fast as rf
from rkhs_fast._centers.descent import ReducedObjective
from rkhs_fast._centers.marquardt import GaussNewton
from rkhs_fast._centers.mover import Mover
from rkhs_fast._centers.plan import UnitPlan
from rkhs_fast._centers.solve import initial_solution
from rkhs_fast._centers.sweep import sweep
from rkhs_fast._data import Monitor, Settings
from rkhs_fast._data.validation import as_problem

MATRIX = np.array([[1.0, 0.3], [-0.4, 0.8], [0.2, 0.1]])
FORMS = {
    "fixed": (rf.Gaussian(1.3), None),
    "number": (2 * rf.Matern(1.3), "scales"),
    "vector": (rf.Gaussian([1.0, 2.0, 1.5]), "scales"),
    "given map": (rf.Transformed(rf.Gaussian([0.8, 1.4]), MATRIX), None),
    "narrow map": (rf.Transformed(rf.Gaussian([0.8, 1.4]), MATRIX), "matrix"),
    "wide map": (rf.Transformed(rf.Gaussian(2.0), np.c_[MATRIX, np.eye(3)]), "matrix"),
    "nested map": (rf.Transformed(rf.Gaussian() + rf.Linear(), MATRIX), "matrix"),
}


def mover_and_start(X, y, kernel, learn, loss="square", n=4):
    options = {"sample_weight": None, "intercept": True, "max_norm": None}
    problem = as_problem(X, y, kernel, reg=1e-4, loss=loss, **options)
    settings = Settings(np.random.default_rng(0), Monitor(problem))
    plan = UnitPlan(n, "uniform", move=True, learn=learn)
    start = initial_solution(problem, plan, settings, None)
    return Mover(problem, plan, settings, start, 0.1), start


def profile(kernel):
    """The kernel's function of the distance, as GaussNewton takes it."""
    mover, start = mover_and_start(np.eye(5), np.arange(5.0), kernel, None)
    return mover.space(start).radial


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_in_the_coordinates(rng, form):
    X, y = make_data(rng, 80, 3, k=2)
    mover, start = mover_and_start(X * [1, 2, 0.5] + 3, y, *FORMS[form])
    surface = ReducedObjective(mover.solve, mover.space(start))
    x = surface.space.start + 0.05 * rng.normal(size=len(surface.space.start))
    point = surface.evaluate(x, start)
    steps = 1e-5 * np.eye(len(x))
    slopes = [
        (surface.at(x + h, point).value - surface.at(x - h, point).value) / 2e-5 for h in steps
    ]
    assert_allclose(point.gradient, slopes, atol=1e-7)


@pytest.mark.parametrize("kernel", [rf.Gaussian(), rf.Matern(nu=2.5)], ids=name_of)
@pytest.mark.parametrize("extra", [0, 1, 2, 6])
@pytest.mark.parametrize(("m", "n"), [(30, 3), (700, 170)], ids=["own", "shared"])
def test_the_matrix_of_gauss_and_newton(rng, kernel, extra, m, n):
    """Against differences of f, in the unknowns that `jacobian.pyx` lists."""
    inputs, roots = rng.normal(size=(m, 3)), rng.uniform(size=(m, 2))
    Z, W = rng.normal(size=(2, 2, n))

    def f(v):
        centers, own, weights, intercept = np.split(v, np.cumsum([Z.size, extra, W.size]))
        U, centers = inputs @ MATRIX, centers.reshape(Z.shape).T
        if extra == 6:
            U = inputs @ (MATRIX + own.reshape(3, 2))
        elif extra:
            U, centers = U / np.exp(own), centers / np.exp(own)
        K = reference.gram(kernel, U, centers)
        return (roots * (K @ weights.reshape(W.shape).T + intercept)).ravel()

    v = np.r_[Z.ravel(), np.zeros(extra), W.ravel(), 0, 0]
    directions = rng.normal(size=(3, len(v)))
    JV = np.array([(f(v + 1e-6 * h) - f(v - 1e-6 * h)) / 2e-6 for h in directions])
    units = GaussNewton(profile(kernel), Z, W, extra)
    H = units.squares(inputs @ MATRIX, roots, inputs if extra == 6 else None, 0.0)
    H = np.tril(H) + np.tril(H, -1).T
    assert_allclose(directions @ H @ directions.T, JV @ JV.T, atol=2e-4 * (JV**2).sum(1).max())


def test_the_penalty_in_that_matrix_is_a_squared_distance(rng):
    (Z, dZ), (W, dW), kernel = rng.normal(size=(2, 3, 5)), rng.normal(size=(2, 2, 5)), rf.Gaussian()
    H = GaussNewton(profile(kernel), Z, W, 0).squares(np.zeros((1, 3)), np.zeros((1, 2)), None, 1.0)
    v, h = np.r_[dZ.ravel(), dW.ravel(), 0, 0], 1e-3
    weights = np.r_[(W + h * dW).T, -(W - h * dW).T] / (2 * h)
    K = reference.gram(kernel, np.r_[(Z + h * dZ).T, (Z - h * dZ).T])
    expected = np.trace(weights.T @ K @ weights)
    assert v @ (np.tril(H) + np.tril(H, -1).T) @ v == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("loss", ["square", "logistic"])
@pytest.mark.parametrize("form", ["fixed", "vector", "narrow map"])
def test_a_sweep_goes_downhill(rng, form, loss):
    X = rng.normal(size=(2500, 3))
    y = np.sin(2 * X[:, 0]) * X[:, 1]
    mover, start = mover_and_start(X, y if loss == "square" else np.sign(y), *FORMS[form], loss, 8)
    *_, last = sweep(mover, start)
    assert last.objective < 0.8 * start.objective


def test_second_order_steps_pay_on_data_without_noise():
    def objective(rng):
        X, centers = rng.normal(size=(400, 3)), rng.normal(size=(8, 3))
        y = reference.gram(rf.Gaussian(), X, centers) @ rng.uniform(1, 2, size=8)
        options = {"centers": centers + 0.2 * rng.normal(size=centers.shape), "reg": 1e-14}
        model = rf.fit_units(X, y, rf.Gaussian(), callback=lambda s: s.n_iter == 30, **options)
        return model.info.objective

    typical = np.exp(np.mean([np.log(objective(np.random.default_rng(s))) for s in range(5)]))
    assert typical < 1e-6  # L-BFGS alone reaches 3e-6


@pytest.mark.parametrize("n_units", [6, 70], ids=["own", "shared"])
def test_threads_change_no_bit(rng, n_units):
    X, y = make_data(rng, 2000, 9)
    options = {"learn_scale": "matrix", "callback": lambda state: state.n_iter == 14}

    def weights(n_threads):
        with rf.config_context(n_threads=n_threads):
            return rf.fit_units(
                X, y, rf.Gaussian(3.0), reg=1e-6, n_units=n_units, **options
            ).weights

    assert_array_equal(weights(1), weights(3))
