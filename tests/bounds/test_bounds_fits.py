"""The library's own fits against the a-priori bounds."""

import numpy as np
import pytest
import reference
from reference import KERNELS, LOSSES, name_of

import rkhs_fast as rf
from rkhs_fast import bounds


def draw(seed, loss="square"):
    """Data and a problem, with the kernels taken in turn and the rest at random."""
    rng = np.random.default_rng(seed)
    m = int(rng.integers(15, 50))
    X, y = reference.make_data(rng, m, int(rng.integers(1, 5)), loss, k=[None, 2][rng.integers(2)])
    problem = {
        "reg": 10 ** rng.uniform(-4 if loss == "square" else -2.5, 0.5),
        "loss": loss,
        "sample_weight": rng.dirichlet(np.ones(m)) if rng.integers(2) else None,
        "intercept": bool(rng.integers(3) == 0),
    }
    return X, y, KERNELS[seed % len(KERNELS)], problem


def E(model, X, y, problem):
    parts = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(
        *parts, X, y, problem["reg"], problem["loss"], problem["sample_weight"]
    )


def rates_that_apply(X, y, kernel, problem):
    radial = name_of(kernel) not in ("inversemultiquadric", "polynomial", "linear")
    methods = bounds.METHODS if radial else ("spectrum", "solution", "sharp")
    return [bounds.rate(X, y, kernel, method=method, **problem) for method in methods]


@pytest.mark.parametrize("free", [False, True], ids=["greedy", "free"])
@pytest.mark.parametrize("seed", range(24))
def test_square_loss_fits_meet_every_bound(seed, free):
    X, y, kernel, problem = draw(seed)
    exact, rates = rf.fit_exact(X, y, kernel, **problem), rates_that_apply(X, y, kernel, problem)
    queries = np.vstack([X, 2.5 * X[::-1]])
    options = {} if free else {"centers": "greedy", "move_centers": False}
    for n in (1, 3, 8):
        model = rf.fit_units(X, y, kernel, n_units=n, **problem, **options)
        gaps = (model.predict(queries) - exact.predict(queries)).reshape(len(queries), -1)
        excess = E(model, X, y, problem) - E(exact, X, y, problem)
        for rate in rates + [rate.sharpened() for rate in rates]:
            assert excess <= rate.excess(n)
            assert model.rkhs_distance(exact) <= rate.rkhs_distance(n)
            assert np.linalg.norm(gaps, axis=1).max() <= rate.sup_distance(n)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", LOSSES[1:], ids=name_of)
def test_lipschitz_losses_meet_their_bounds(loss, seed):
    X, y, kernel, problem = draw(3 * LOSSES.index(loss) + seed, loss)
    exact = rf.fit_exact(X, y, kernel, **problem)
    rates = [bounds.rate(X, y, kernel, method=m, **problem) for m in ("solution", "sharp")]
    for n in (1, 5):
        model = rf.fit_units(
            X, y, kernel, n_units=n, centers="greedy", move_centers=False, **problem
        )
        for rate in rates:
            assert E(model, X, y, problem) - E(exact, X, y, problem) <= rate.excess(n)
            assert model.rkhs_distance(exact) <= rate.rkhs_distance(n)
            assert (rate.sup_distance(n) == np.inf) == (rate.caveat is not None)


@pytest.mark.parametrize("loss", LOSSES[1:], ids=name_of)
def test_sampled_units_meet_the_lipschitz_rate_on_average(loss, rng):
    """The rate's own construction, which comes much nearer to it than a fit does."""
    X, y = reference.make_data(rng, 20, 2, loss)
    kernel, problem = KERNELS[4], {"reg": 0.05, "loss": loss, "sample_weight": None}
    exact = rf.fit_exact(X, y, kernel, **problem)
    K, c = reference.gram(kernel, exact.centers), exact.weights.reshape(exact.n_units, -1)
    sizes, n = np.linalg.norm(c, axis=1), 4
    draws = rng.choice(len(c), size=(100, n), p=sizes / sizes.sum())
    models = (
        rf.KernelModel(kernel, exact.centers[j], c[j] * (sizes.sum() / n / sizes[j, None]))
        for j in draws
    )
    mean = np.mean([E(model, X, y, problem) for model in models]) - E(exact, X, y, problem)
    stated, sharp = (bounds.rate(X, y, kernel, method=m, **problem) for m in ("solution", "sharp"))
    assert mean <= stated.excess(n)
    if name_of(loss) not in ("logistic", "softmax", "huber"):  # theirs is a rate of greedy steps
        assert mean <= sharp.excess(n) <= stated.excess(n)
    slope = bounds.modulus_of_continuity(X, y, kernel, reg=0, norm=0, loss=loss).linear  # L s
    a = K[0, 0] * sizes.sum() ** 2 - np.sum(c * (K @ c))
    assert stated.excess(n) == pytest.approx(slope * np.sqrt(a / n) + 0.05 * a / n, rel=1e-3)
    with pytest.raises(bounds.HypothesisError, match="needs the square loss"):
        stated.sharpened()


def test_logistic_rate_is_its_formula(rng):
    X, y = reference.make_data(rng, 20, 2, "logistic")
    kernel, reg, n = KERNELS[0], 0.01, np.array([1, 4, 30])
    exact = rf.fit_exact(X, y, kernel, reg=reg, loss="logistic")
    K = reference.gram(kernel, X, exact.centers)
    B = np.abs(exact.weights) @ np.sqrt((K**2).mean(axis=0) / 4 + 2 * reg)
    expected = 1 / (1 / (np.log(2) - exact.info.objective) + n / (2 * B**2))
    found = bounds.rate(X, y, kernel, reg=reg, loss="logistic").excess(n)
    np.testing.assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize("seed", range(16))
def test_compress_meets_the_maurey_jones_barron_bound(seed):
    X, y, kernel, problem = draw(seed)
    fitted = rf.fit_exact(X, y, kernel, **problem)
    for model in (fitted, rf.KernelModel(kernel, 5 * X, np.abs(y))):
        for n in (1, 4):
            distance = rf.compress(model, n).rkhs_distance(model)
            assert distance <= bounds.compression_bound(model, n, sharper=True) * (1 + 1e-9)
