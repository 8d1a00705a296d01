"""Gradients of a process, observed gradients, the sphere, and our kernels in other libraries."""

import io
import pickle

import numpy as np
import onnxruntime
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import gaussian_process
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import kernels as gk
from sklearn.metrics.pairwise import pairwise_kernels

import rkhs_fast as rf
from rkhs_fast.sklearn import GaussianProcessRegressor, GPKernel, load

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_rng = np.random.default_rng(0)
X, Q = _rng.uniform(-1, 1, (2, 30, 2))


def wave(X):
    return np.sin(3 * X[:, 0]) * np.cos(2 * X[:, 1]) + X[:, 1]


def slopes(function, Q, step=1e-5):
    return np.stack([function(Q + s) - function(Q - s) for s in step * np.eye(Q.shape[1])], -1) / (
        2 * step
    )


@pytest.mark.parametrize("kernel", [rf.Matern([0.5, 1.0], nu=2.5), *reference.NESTED], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"n_units": 9}, {"method": "local"}], ids=str
)
def test_gradients_of_the_mean_and_the_deviation(kernel, options):
    gp = rf.fit_gp(
        X,
        np.c_[wave(X), 50 * X[:, 0] ** 2 + X[::-1, 1]],
        kernel,
        noise=0.01,
        learn=False,
        **options,
    )
    assert_allclose(gp.predict_gradient(Q), slopes(gp.predict, Q), atol=1e-4)
    assert_allclose(gp.std_gradient(Q), slopes(gp.std, Q), atol=1e-5)
    assert gp.std_gradient(Q[:0]).shape == (0, 2, 2)


def test_each_output_has_its_own_gradient_of_the_deviation():
    gp = rf.fit_gp(X, np.c_[wave(X), 50 * X[:, 0] + 9 * _rng.normal(size=30)])
    assert_allclose(gp.std_gradient(Q), slopes(gp.std, Q, 1e-4), rtol=1e-3, atol=1e-4)


def test_observed_slopes_give_the_derivative_kernels_posterior():
    A, length, noise = X[:8], 0.7, 1e-4
    G = np.where(np.arange(16).reshape(8, 2) % 3, slopes(wave, A), np.nan)
    rows, features = np.nonzero(~np.isnan(G))

    def with_observations(P):
        K, gaps = reference.gram(rf.Gaussian(length), P, A), (P[:, None] - A) / length**2
        return np.c_[K, K[:, rows] * gaps[:, rows, features]], K, gaps

    top, K, gaps = with_observations(A)
    first, second = gaps[rows, :, features][:, rows], gaps[:, rows, features][rows]
    corner = K[np.ix_(rows, rows)] * ((features[:, None] == features) / length**2 - first * second)
    M = np.block([[top], [top[:, 8:].T, corner]]) + noise * np.diag(
        np.r_[np.ones(8), 1 / A.var(axis=0)[features]]
    )
    z, cross = np.r_[wave(A), G[rows, features]], with_observations(Q)[0]

    gp = rf.fit_gp(
        A, wave(A), rf.Gaussian(length), gradients=G, noise=noise, learn=False, intercept=False
    )
    gp.save(file := io.BytesIO())
    for each in gp, rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(gp)):
        assert_allclose(each.predict(Q), cross @ np.linalg.solve(M, z), atol=1e-4)
        C = reference.gram(rf.Gaussian(length), Q) - cross @ np.linalg.solve(M, cross.T)
        assert_allclose(each.covariance(Q), C, atol=1e-5)
        assert_allclose(each.std_gradient(Q), slopes(each.std, Q, 1e-4), atol=1e-4)
    assert gp.log_likelihood == pytest.approx(stats.multivariate_normal(cov=M).logpdf(z), abs=0.01)
    more = gp.updated(Q[:5], wave(Q[:5]))
    assert_allclose(more.predict(Q[:5]), wave(Q[:5]), atol=0.02)
    assert_allclose(more.predict_gradient(A)[rows, features], G[rows, features], atol=0.05)


@pytest.mark.parametrize("options", [{}, {"trend": 1}, {"kernel": rf.Polyharmonic(3)}], ids=str)
@pytest.mark.parametrize(("on_values", "on_slopes"), [(0, 0), (0.2, 0), (0, 0.3)])
def test_observed_slopes_help_whichever_is_noisy(on_values, on_slopes, options, rng):
    A = 1e3 * X[:14]
    y = wave(X[:14]) + on_values * rng.normal(size=14)
    G = (slopes(wave, X[:14]) + on_slopes * rng.normal(size=(14, 2))) / 1e3
    without, given = (
        np.std(rf.fit_gp(A, y, gradients=g, **options).predict(1e3 * Q) - wave(Q))
        for g in (None, G)
    )
    assert given < 0.8 * without


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gradients": X[:, :1]}, "shape of X"),
        ({"gradients": X + np.inf}, "gradients.*infinity"),
        ({"gradients": X, "kernel": rf.Exponential()}, "has a cusp"),
        ({"gradients": X, "n_units": 5}, "must be exact"),
    ],
)
def test_bad_gradients_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        rf.fit_gp(X, wave(X), **options)


def places(rng, m):
    return np.c_[rng.uniform(-180, 180, m), np.degrees(np.arcsin(rng.uniform(-1, 1, m)))]


def climate(P):
    return np.sin(reference.on_sphere(P) @ [[3, 1], [2, -4], [1, 3]]).sum(axis=1)


def test_the_sphere(rng):
    kernel, P = 2 * rf.Spherical(rf.Matern(0.6, nu=2.5)), places(rng, 40)
    assert_allclose(kernel(P, P[:9]), reference.gram(kernel, P, P[:9]), atol=1e-13)
    model = rf.KernelModel(kernel, P, climate(P))
    assert_allclose(model.predict_gradient(P[:9] / 2), slopes(model.predict, P[:9] / 2), atol=1e-8)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"X": P})[0], model.predict(P), atol=1e-9)
    with pytest.raises(ValueError, match="may be swapped"):
        rf.fit_gp(P[:, ::-1], climate(P), kernel)


@pytest.mark.parametrize(
    "fit",
    [
        lambda P, y: rf.fit_gp(P[:400], y[:400], rf.Spherical(rf.Matern(nu=2.5))).model,
        lambda P, y: rf.fit_gp(P, y, rf.Spherical(rf.Matern(nu=2.5)), method="local").model,
        lambda P, y: rf.fit_local(
            P, y, rf.Spherical(rf.Matern(0.5)), reg=1e-8, n_units=4, cell_size=32
        ),
        lambda P, y: rf.fit_units(P, y, rf.Spherical(rf.Gaussian(0.5)), reg=1e-8, n_units=50),
        lambda P, y: rf.fit_exact(P[:900], y[:900], rf.Spherical(rf.Multiquadric(0.3)), reg="auto"),
    ],
    ids=["gp", "gp-local", "local", "units", "exact"],
)
def test_fits_are_right_across_the_date_line_and_at_the_poles(fit, rng):
    model = fit(P := places(rng, 2500), climate(P))
    east = np.r_[np.c_[np.full(9, 180), np.linspace(-90, 90, 9)], [[10, 90], [10, -90]]]
    west = east * [-1, 1]
    assert_allclose(model.predict(east), model.predict(west), atol=1e-7)
    assert_allclose(model.predict(east), climate(east), atol=0.03)
    assert_allclose(
        model.predict_gradient(east[1:8]), slopes(model.predict, east[1:8], 1e-3), atol=1e-4
    )
    model.save(file := io.BytesIO())
    assert_allclose(rf.load(io.BytesIO(file.getvalue())).predict(west), model.predict(west))
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"X": west})[0], model.predict(west), atol=1e-6)


@pytest.mark.parametrize("kernel", [*reference.KERNELS, *reference.NESTED], ids=reference.name_of)
def test_kernels_serve_scikit_learn(kernel):
    K = reference.gram(kernel, X[:12])
    assert_allclose(kernel.diag(X[:12]), K.diagonal())
    assert_allclose(pairwise_kernels(X[:12], metric=kernel), K, atol=1e-12)
    found = KernelPCA(2, kernel=kernel).fit_transform(X[:12])
    assert_allclose(abs(found), abs(KernelPCA(2, kernel="precomputed").fit_transform(K)), atol=1e-8)


def test_the_drop_in_process_takes_our_kernels():
    y, ours = wave(X) + 0.1 * np.sin(99 * X[:, 0]), 1.0 * rf.Matern([1.0, 1.0], nu=2.5)
    theirs = gk.ConstantKernel() * gk.Matern([1.0, 1.0], nu=2.5)
    for given, like in (
        (ours, theirs),
        (GPKernel(ours) + gk.WhiteKernel(), theirs + gk.WhiteKernel()),
    ):
        expected = gaussian_process.GaussianProcessRegressor(like, alpha=0.01)
        gp = GaussianProcessRegressor(given, alpha=0.01)
        assert_allclose(gp.predict(Q, return_std=True), expected.predict(Q, return_std=True))
        gp.fit(X, y).save(file := io.BytesIO())
        for each in gp, load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(gp)):
            assert_allclose(each.predict(Q, True), expected.fit(X, y).predict(Q, True), atol=1e-3)
        assert gp.kernel is given
    plain = gaussian_process.GaussianProcessRegressor(given, alpha=0.01).fit(X, y)
    assert_allclose(plain.predict(Q), gp.predict(Q), atol=1e-3)


def test_the_drop_in_process_serves_scikit_optimize():
    kernel = (
        gk.ConstantKernel() * gk.Matern([1.0, 1.0], nu=2.5) + gk.DotProduct() + gk.WhiteKernel(1e-3)
    )
    gp = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, 9 * wave(X))
    found = gp.predict(Q, return_std=True, return_mean_grad=True, return_std_grad=True)
    assert_allclose(found[:2], gp.predict(Q, return_std=True), atol=1e-7)
    assert_allclose(found[2], slopes(gp.predict, Q), atol=1e-4)
    assert_allclose(found[3], slopes(lambda Q: gp.predict(Q, True)[1], Q, 1e-4), atol=1e-4)
    assert gp.predict(Q[:1], return_mean_grad=True)[1].shape == (2,)
    skopt = pytest.importorskip("skopt")
    their = skopt.learning.gaussian_process.kernels
    gp = GaussianProcessRegressor(
        their.ConstantKernel() * their.Matern([1.0, 1.0], nu=2.5), alpha=1e-8, normalize_y=True
    )
    optimizer = skopt.Optimizer(
        [(-1.0, 1.0)] * 2,
        gp,
        n_initial_points=6,
        acq_func="EI",
        acq_optimizer="lbfgs",
        random_state=0,
    )
    assert optimizer.run(lambda x: (x[0] - 0.3) ** 2 + x[1] ** 2, 14).fun < 0.01


@pytest.mark.parametrize("m", [1, 10])
def test_slopes_across_a_line_of_points(m):
    line = np.c_[np.linspace(0, 1, m), np.full(m, 0.5)]
    G = np.c_[np.cos(line[:, 0]), np.ones(m)]
    gp = rf.fit_gp(line, np.sin(line[:, 0]) + 0.5, gradients=G)
    assert_allclose(gp.predict_gradient(line), G, atol=1e-2)
    assert abs(gp.predict([[0, 0.9]]) - 0.9) < 3 * gp.std([[0, 0.9]])


def test_the_sphere_takes_no_polynomial(rng):
    P = places(rng, 30)
    with pytest.raises(ValueError, match="jump at the date line"):
        rf.fit_gp(P, climate(P), rf.Spherical(rf.Matern()), trend=1)
