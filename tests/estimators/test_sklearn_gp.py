"""GaussianProcessRegressor against scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import gaussian_process
from sklearn.gaussian_process import kernels as gk
from sklearn.gaussian_process.tests import test_gpr as theirs
from sklearn.utils.estimator_checks import check_estimator

from rkhs_fast.sklearn import GaussianProcessRegressor

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore:invalid value encountered in log",  # a test of theirs has a bound of minus infinity
    "ignore:Predicted variances smaller than 0",  # and another a kernel with a false diagonal
)

# scikit-learn's own tests, which the fixture below points at our class.
globals().update({name: test for name, test in vars(theirs).items() if name.startswith("test_")})


@pytest.fixture(autouse=True)
def swapped(monkeypatch):
    monkeypatch.setattr(theirs, "GaussianProcessRegressor", GaussianProcessRegressor)


class Doubled(gk.RBF):
    def __call__(self, X, Y=None, eval_gradient=False):
        return super().__call__(2 * X, Y if Y is None else 2 * Y, eval_gradient)


WHITE = gk.WhiteKernel(0.2)
TRANSLATED = [
    2 * gk.RBF([1, 2, 3]) + WHITE,
    WHITE + gk.Matern([1, 2, 3], "fixed", nu=0.5) * 2 + gk.WhiteKernel(0.1, "fixed"),
    gk.ConstantKernel(2, "fixed") * gk.Matern([2.0]) + gk.Matern(3, nu=np.inf) + 0.5,
    (gk.Matern(2, nu=2.5) + 1) * gk.RationalQuadratic(2, 0.7),
    gk.RationalQuadratic(2, 1e5) + gk.RationalQuadratic(1, 1e-4, length_scale_bounds="fixed"),
    0.1 * gk.DotProduct(0.5) ** 3 + gk.DotProduct(2) + gk.DotProduct(0, "fixed"),
    3 * gk.ExpSineSquared(1.5, 2.5) * gk.RBF(4) + WHITE,
]
OTHERS = [
    gk.Matern(2, nu=1.0) + WHITE,
    gk.RBF(2) ** 1.5,
    gk.RBF() + WHITE * gk.DotProduct(),
    Doubled([1, 2, 3]),
    gk.PairwiseKernel(metric="laplacian"),
    WHITE,
]


def both(kernel, X, y, **options):
    classes = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
    return [cls(kernel, **options).fit(X, y) for cls in classes]


@pytest.mark.parametrize("kernel", TRANSLATED + OTHERS, ids=str)
def test_only_an_unknown_kernel_computes_its_own_matrices(rng, monkeypatch, kernel):
    X = rng.normal(size=(9, 1 if "Sine" in str(kernel) else 3))
    gp = GaussianProcessRegressor(kernel, optimizer=None, alpha=0.1).fit(X, X[:, 0])
    calls, compute = [], type(kernel).__call__
    monkeypatch.setattr(
        type(kernel), "__call__", lambda *a, **k: calls.append(a) or compute(*a, **k)
    )
    gp.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    gp.predict(X, return_std=True)
    assert bool(calls) == any(kernel is other for other in OTHERS)


@pytest.mark.parametrize("kernel", TRANSLATED + OTHERS, ids=str)
@pytest.mark.parametrize("outputs", [(), (1,), (3,)], ids=str)
def test_the_same_numbers(rng, kernel, outputs):
    d = 1 if "Sine" in str(kernel) else 3
    X, X_new, y = (
        rng.normal(size=(30, d)),
        rng.normal(size=(6, d)),
        rng.normal(3, 2, (30, *outputs)),
    )
    alpha = rng.uniform(0.1, 1, 30) if outputs else 0.1
    ours, peer = both(kernel, X, y, optimizer=None, alpha=alpha, normalize_y=outputs == (3,))
    theta = kernel.theta + 0.3 * rng.normal(size=kernel.n_dims)
    for method, argument, options in [
        ("log_marginal_likelihood", theta, {"eval_gradient": True}),
        ("predict", X_new, {"return_std": True}),
        ("predict", X_new, {"return_cov": True}),
    ]:
        found, expected = (getattr(gp, method)(argument, **options) for gp in (ours, peer))
        for a, b in zip(found, expected, strict=True):
            assert_allclose(a, b, rtol=1e-7, atol=1e-7, strict=True)
    assert_array_equal(ours.kernel_.theta, peer.kernel_.theta)
    assert ours.log_marginal_likelihood() == pytest.approx(peer.log_marginal_likelihood())
    assert_allclose(ours.L_, peer.L_)


@pytest.mark.parametrize("kernel", [TRANSLATED[0], Doubled([1, 2, 3]) + WHITE], ids=str)
def test_the_gradient_across_tiles(rng, kernel):
    fits = both(kernel, rng.normal(size=(700, 3)), rng.normal(size=700), optimizer=None)
    assert_allclose(*(gp.log_marginal_likelihood(kernel.theta, True)[1] for gp in fits), rtol=1e-8)


def test_the_same_fit_within_bounds_from_a_frame(rng):
    X = pd.DataFrame(rng.integers(0, 9, (60, 2)), columns=["a", "b"])
    y = np.sin(X["a"]) + 0.1 * rng.normal(size=60)
    kernel = 1.0 * gk.RBF([1, 1], (0.1, 20)) + WHITE
    ours, peer = both(kernel, X, y, n_restarts_optimizer=1, random_state=0)
    assert_allclose(ours.kernel_.theta, peer.kernel_.theta, atol=1e-3)
    assert ours.kernel_.k1.k2.length_scale[1] == pytest.approx(20)
    assert vars(ours).keys() >= vars(peer).keys()
    assert all(name.startswith("_") for name in vars(ours).keys() - vars(peer).keys())
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X), peer.predict(X), atol=1e-4)


def test_a_failed_trial_does_not_end_the_search():
    X = np.linspace(0, 10, 40)[:, None]
    y = np.sin(X[:, 0]) + 0.01 * np.cos(7 * X[:, 0])
    ours, peer = both(gk.RBF(0.2), X, y, alpha=0)
    assert ours.log_marginal_likelihood([9.0]) == -np.inf
    best = max(ours.log_marginal_likelihood([theta]) for theta in np.linspace(-2, 0, 200))
    assert ours.log_marginal_likelihood() > best - 0.01 > peer.log_marginal_likelihood()


def test_errors_are_scikit_learns_and_a_failed_fit_changes_nothing(rng):
    X, y = rng.normal(size=(9, 2)), rng.normal(size=9)
    gp = GaussianProcessRegressor(gk.RBF([1, 1])).fit(X, y)
    before = gp.predict(X)
    with pytest.raises(ValueError, match="Anisotropic kernel must have the same number"):
        gp.fit(X[:, :1], y)
    with pytest.raises(ValueError, match="theta has not the correct number"):
        gp.log_marginal_likelihood([0, 0, 0])
    assert_array_equal(gp.predict(X), before)


def test_the_estimator_checks():
    results = check_estimator(GaussianProcessRegressor(), on_fail=None, on_skip=None)
    assert len(results) > 40
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
