"""A loss that the caller's function computes."""

import io

import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import rkhs_fast as rf
from rkhs_fast.losses import CustomLoss

KERNEL = rf.Gaussian(1.2)


def square(f, y):
    return (f - y) ** 2, 2 * (f - y), np.full_like(f, 2)


def poisson(f, y):
    mean = np.exp(f)
    return mean - y * f, mean - y, mean


def logistic(f, y):
    """As it is often written, which overflows and cancels."""
    wrong = 1 / (1 + np.exp(y * f))
    return np.log(1 + np.exp(-y * f)), -y * wrong, wrong * (1 - wrong)


def huber(f, y):
    clipped = np.clip(f - y, -0.4, 0.4)
    return clipped * (2 * (f - y) - clipped), 2 * clipped, 2 * (abs(f - y) < 0.4)


def gamma(f, y):
    """Where y is 0 it has no lower bound."""
    return f + y * np.exp(-f), 1 - y * np.exp(-f), y * np.exp(-f)


TWINS = [
    ("square", square),
    ("poisson", poisson),
    ("logistic", logistic),
    (rf.losses.Huber(0.4), huber),
]
every_twin = pytest.mark.parametrize(
    ("loss", "function"), TWINS, ids=[f.__name__ for _, f in TWINS]
)


def calls(X, y, function):
    """Each way in. The first two have units enough to be called from the fused pass."""
    loss, Z = CustomLoss(function), np.resize(X, (600, X.shape[1]))
    E = rf.UnitObjective(X, y, KERNEL, reg=1e-3, loss=loss)
    return [
        lambda: E.value_and_grad(np.full(600, 0.01), Z),
        lambda: E.value(np.ones(3), X[:3]),
        lambda: rf.fit_exact(X, y, KERNEL, reg=1e-3, loss=loss),
        lambda: rf.fit_units(X, y, KERNEL, reg=1e-3, loss=loss, n_units=4, intercept=True),
    ]


@every_twin
@pytest.mark.parametrize(
    ("n", "k", "nested"), [(5, None, 0), (500, None, 0), (500, 2, 1), (5, 2, 1)]
)
def test_the_objective_is_that_of_the_built_in_loss(rng, loss, function, n, k, nested):
    X, y = reference.make_data(rng, 1000, 2, loss, k)
    kernel, weight = reference.NESTED[0] if nested else KERNEL, rng.integers(0, 3, 1000)
    W, Z = rng.normal(size=(n, *y.shape[1:])) / n, rng.normal(size=(n, 2))
    wrt = "weights", "centers", "intercept", "parameters"
    ours, theirs = (
        rf.UnitObjective(X, y, kernel, reg=0.1, loss=each, sample_weight=weight)
        for each in (CustomLoss(function), loss)
    )
    found, expected = (E.value_and_grad(W, Z, intercept=0.3, wrt=wrt) for E in (ours, theirs))
    for name in "value", *(f"d_{name}" for name in wrt):
        assert_allclose(getattr(found, name), getattr(expected, name), 1e-10, 1e-13, err_msg=name)
    assert ours.value(W, Z, intercept=0.3) == pytest.approx(expected.value, 1e-12)


@every_twin
@pytest.mark.parametrize(
    ("k", "more"),
    [
        (None, {}),
        (2, {"intercept": True}),
        (None, {"intercept": True, "max_norm": 0.7}),
        (None, {"intercept": True, "reg": 1e-9, "kernel": rf.Linear()}),
    ],
)
def test_fits_are_those_of_the_built_in_loss(rng, loss, function, k, more):
    X, y = reference.make_data(rng, 80, 2, loss, k)
    options = {"kernel": KERNEL, "reg": 1e-3, **more}
    for fit, fixed in (rf.fit_exact, {}), (rf.fit_units, {"centers": X[:5], "move_centers": False}):
        found = fit(X, y, loss=CustomLoss(function), **options, **fixed)
        expected = fit(X, y, loss=loss, **options, **fixed)
        assert found.info.converged and found.info.loss == CustomLoss(function)
        assert found.info.objective == pytest.approx(expected.info.objective, abs=1e-7)
        assert_allclose(found.predict(X), expected.predict(X), atol=1e-4)


@pytest.mark.parametrize(("m", "size"), [(300, 1.0), (2500, 1.0), (300, 1e6)])
def test_centres_move_as_they_do_under_the_built_in_loss(rng, m, size):
    X, y = reference.make_data(rng, m, 2, "poisson")
    options = {"reg": 1e-3 * size, "n_units": 5, "intercept": size == 1, "learn_scale": m > 300}
    found, expected = (
        rf.fit_units(X, size * y, KERNEL, loss=loss, **options)
        for loss in (CustomLoss(poisson), "poisson")
    )
    assert found.info.converged and found.info.center_indices is None
    assert found.info.objective == pytest.approx(expected.info.objective, abs=1e-3 * size)


@pytest.mark.parametrize(("added", "level"), [(1e6, 0), (-1e6, 0), (0, 1e7)])
def test_a_level_in_the_loss_or_in_y_changes_nothing(rng, added, level):
    X, y = reference.make_data(rng, 100, 2)
    loss = CustomLoss(lambda f, y: (square(f, y)[0] + added, *square(f, y)[1:]))
    options = {"reg": 1e-3, "intercept": True}
    for fit, more, error in (rf.fit_exact, {}, 1e-4), (rf.fit_units, {"n_units": 4}, 0.05):
        found = fit(X, y + level, KERNEL, loss=loss, **options, **more)
        expected = fit(X, y, KERNEL, **options, **more)
        assert found.info.objective - added == pytest.approx(expected.info.objective, rel=error)


@pytest.mark.parametrize("function", [gamma, lambda f, y: (-y * f, -y, 0 * f)])
def test_a_loss_without_a_lower_bound(rng, function):
    X, y = reference.make_data(rng, 25, 2, "poisson")
    y[:3], K = 0, reference.gram(KERNEL, X)
    F = np.linalg.cholesky(K + 1e-12 * np.eye(25))

    def E(v):
        values, slopes, _ = function(F @ v, y)
        return values.mean() + 0.01 * v @ v, F.T @ slopes / 25 + 0.02 * v

    least = optimize.minimize(E, np.zeros(25), jac=True, tol=1e-10).fun
    options = {"reg": 0.01, "loss": CustomLoss(function)}
    for model in (
        rf.fit_exact(X, y, KERNEL, **options),
        rf.fit_units(X, y, KERNEL, centers=X, move_centers=False, **options),
    ):
        assert model.info.converged and model.info.objective == pytest.approx(least, 1e-7)


def test_float32_results_sparse_rows_and_dask(rng):
    X, y = reference.make_data(rng, 200, 2, "poisson")
    options = {"reg": 1e-3, "move_centers": False, "intercept": True}
    expected = rf.fit_units(X, y, KERNEL, loss="poisson", centers=X[:5], **options)
    for rows, targets, centers, function in (
        (X, y, X[:5], lambda f, y: list(poisson(np.float32(f), np.float32(y)))),
        (sparse.csr_array(X), y, sparse.csr_array(X[:5]), poisson),
        (da.from_array(X, (80, 2)), da.from_array(y, 80), X[:5], poisson),
    ):
        found = rf.fit_units(
            rows, targets, KERNEL, loss=CustomLoss(function), centers=centers, **options
        )
        assert found.info.objective == pytest.approx(expected.info.objective, 1e-5)


def test_the_function_gets_blocks_of_its_own(rng):
    X, y = reference.make_data(rng, 300, 2)
    kept = y.copy()

    def careless(f, y):
        assert f.shape == y.shape == (len(f),) and len(f) and f.dtype == y.dtype == np.float64
        f -= y
        y[:] = 2
        return f * f, 2 * f, y

    for call, clean in zip(calls(X, y, careless)[:2], calls(X, y, square), strict=False):
        found, expected = (getattr(result, "value", result) for result in (call(), clean()))
        assert found == pytest.approx(expected, 1e-12)
    assert np.array_equal(y, kept)


def changed(index, change):
    def function(f, y):
        terms = list(square(f, y))
        terms[index] = change(terms[index], y)
        return tuple(terms)

    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda f, y: (f - y) ** 2, "three arrays"),
        (lambda f, y: square(f, y)[:2], "three arrays"),
        (changed(0, lambda V, y: V.sum()), r"value has shape \(\)"),
        (changed(1, lambda slope, y: slope[:, None]), r"slope has shape \(\d+, 1\)"),
        (changed(0, lambda V, y: np.where(y == 7, np.nan, V)), "non-finite value nan .* y=7"),
        (changed(0, lambda V, y: np.where(y == 7, np.inf, V)), "non-finite value inf .* y=7"),
        (changed(2, lambda h, y: np.where(y == 7, np.inf, h)), "non-finite curvature"),
        (changed(2, lambda h, y: np.where(y == 7, -1.0, h)), "negative curvature -1 .* y=7"),
        (changed(1, lambda slope, y: -slope), "slope disagrees with its values"),
        (changed(1, lambda slope, y: 0.99 * slope), "slope disagrees with its values"),
        (changed(2, lambda h, y: 1e3 * h), "curvature disagrees with its slopes"),
    ],
)
def test_a_faulty_function_is_told_its_fault(rng, function, message):
    X, y = reference.make_data(rng, 300, 2)
    y[251] = 7
    for call in calls(X, y, function):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt()])
def test_an_exception_reaches_the_caller_as_it_is(rng, error, n_threads):
    X, y = reference.make_data(rng, 2000, 2)
    y[1500] = 7

    def failing(f, y):
        if 7 in y:
            raise error
        return square(f, y)

    for call in calls(X, y, failing):
        with rf.config_context(n_threads=n_threads), pytest.raises(type(error)) as caught:
            call()
        assert caught.value is error


def test_what_cannot_be_proved_says_so_and_the_model_is_saved(rng):
    X, y = reference.make_data(rng, 30, 2, "poisson")

    def likelihood(f, y):
        return np.exp(f) - y * f + special.gammaln(y + 1), *poisson(f, y)[1:]

    options = {"reg": 0.01, "loss": CustomLoss(likelihood)}
    model, file = rf.fit_exact(X, y, KERNEL, **options), io.BytesIO()
    model.save(file)
    again = rf.load(io.BytesIO(file.getvalue()))
    again.save(io.BytesIO())
    assert np.array_equal(again.predict(X), model.predict(X)) and again.info.loss == "custom"
    for call in (
        lambda: rf.certify(model, X, y),
        lambda: rf.certify(again, X, y),
        lambda: rf.fit_units(X, y, KERNEL, max_excess=0.1, **options),
        lambda: rf.bounds.rate(X, y, KERNEL, **options),
    ):
        with pytest.raises(ValueError, match=r"proved.*CustomLoss"):
            call()
    assert rf.certify(again, X, y, loss="poisson").excess < 1e-6
    with pytest.raises(TypeError, match=r"Wrap a function in rkhs_fast\.losses\.CustomLoss"):
        rf.fit_exact(X, y, KERNEL, reg=0.01, loss=likelihood)
    with pytest.raises(TypeError, match="callable"):
        CustomLoss("poisson")
