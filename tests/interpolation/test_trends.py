"""Polynomial trends, and the kernels that need them, against dense algebra."""

import io
import pickle

import dask.array as da
import numpy as np
import onnxruntime
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import interpolate, linalg, sparse

import rkhs_fast as rf

_rng = np.random.default_rng(0)
X, Q = _rng.uniform(-1, 1, (90, 2)), _rng.uniform(-2, 2, (25, 2))
Y = np.sin(3 * X[:, 0]) + 9 * X[:, 1] + 2 * X[:, 0] ** 2 + 0.1 * _rng.normal(size=90)
WEIGHT, REG, UTM = _rng.uniform(0.5, 2, 90), 1e-4, np.array([4e5, 5.6e6])
CASES = [
    (rf.Matern(0.7), 1),
    (rf.Gaussian([0.5, 0.9]), 2),
    (rf.Polyharmonic(1), 0),
    (rf.Polyharmonic(2), 1),
    (rf.Polyharmonic(3, [1.0, 2.0]), 2),
    (rf.Polyharmonic(4), 2),
    (rf.Multiquadric(0.5), 0),
    (2 * rf.Polyharmonic(3).on([0]) + rf.Gaussian(), 1),
]
every_case = pytest.mark.parametrize(("kernel", "degree"), CASES, ids=str)


def slopes(function, Q, step=1e-5):
    return np.stack([function(Q + s) - function(Q - s) for s in step * np.eye(Q.shape[1])], -1) / (
        2 * step
    )


def on_centers(kernel, degree, Z, X, y, reg, Q):
    """The model of these centres at Q. A kernel that needs a trend has weights orthogonal to it."""
    needed = kernel._trend_degree
    free = linalg.null_space(reference.monomials(Z, needed).T) if needed >= 0 else np.eye(len(Z))
    A, B = (
        np.c_[reference.gram(kernel, P, Z) @ free, reference.monomials(P, degree)] for P in (X, Q)
    )
    penalty = np.zeros((A.shape[1],) * 2)
    penalty[: free.shape[1], : free.shape[1]] = free.T @ reference.gram(kernel, Z) @ free
    return B @ np.linalg.solve(A.T @ A / len(X) + reg * penalty, A.T @ y / len(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "kernel", [*map(rf.Polyharmonic, range(1, 8)), rf.Multiquadric([0.5, 2.0])], ids=str
)
def test_the_kernels_and_their_gradients(kernel, dtype, simd):
    expected = reference.gram(kernel, Q, X)
    tolerance = 1000 * np.finfo(dtype).eps * abs(expected).max()
    assert_allclose(kernel(Q.astype(dtype), X.astype(dtype)), expected, rtol=0, atol=tolerance)
    assert_allclose(kernel(X).diagonal(), kernel.diag(X), atol=1e-12)
    model = rf.KernelModel(kernel, X, Y)
    assert_allclose(model.predict_gradient(Q), slopes(model.predict, Q), rtol=1e-5)
    assert np.isfinite(model.predict_gradient(X)).all()


@every_case
@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_an_exact_fit(kernel, degree, solver):
    model = rf.fit_exact(X, Y, kernel, reg=REG, trend=degree, sample_weight=WEIGHT, solver=solver)
    expected = reference.kriging(kernel, X, Y, REG * WEIGHT.sum() / WEIGHT, degree, Q)[0]
    assert model.info.converged and model.kernel == kernel
    assert_allclose(model.predict(Q), expected, atol=1e-6)
    norm = model.weights @ reference.gram(kernel, X) @ model.weights
    assert model.rkhs_norm() ** 2 == pytest.approx(norm)
    loss = np.average((model.predict(X) - Y) ** 2, weights=WEIGHT)
    assert model.info.objective == pytest.approx(loss + REG * norm)
    assert_allclose(model.predict_gradient(Q), slopes(model.predict, Q), atol=1e-5)


@every_case
def test_given_centres_and_their_certificate(kernel, degree):
    model = rf.fit_units(X, Y, kernel, reg=REG, trend=degree, centers=X[:20], move_centers=False)
    assert model.info.converged
    assert_allclose(model.predict(Q), on_centers(kernel, degree, X[:20], X, Y, REG, Q), atol=1e-5)
    excess = model.info.objective - rf.fit_exact(X, Y, kernel, reg=REG, trend=degree).info.objective
    for effort, most in {"none": 3, "low": 3, "high": 1.01}.items():
        assert excess <= rf.certify(model, X, Y, effort=effort).excess <= most * excess


@every_case
@pytest.mark.parametrize("centers", [None, X[:15]], ids=["exact", "centers"])
def test_a_path_leaves_each_row_out(kernel, degree, centers):
    A, y = X[15:45], Y[15:45]

    def fitted(rows, Q):
        Z = A[rows] if centers is None else centers
        return on_centers(kernel, degree, Z, A[rows], y[rows], 0.01, Q)

    path = rf.reg_path(A, y, kernel, [0.01], trend=degree, centers=centers)
    left_out = [fitted(np.arange(30) != i, A[[i]])[0] for i in range(30)]
    assert path.loo_error[0] == pytest.approx(np.mean((left_out - y) ** 2), rel=1e-5)
    assert_allclose(
        pickle.loads(pickle.dumps(path)).model().predict(Q), fitted(slice(None), Q), atol=1e-5
    )


@every_case
def test_a_process(kernel, degree):
    gp = rf.fit_gp(X[:70], Y[:70], kernel, noise=0.01, learn=False, trend=degree)
    gp.save(file := io.BytesIO())
    for first in gp, rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(gp)):
        whole = first.updated(3 * X[70:], Y[70:])
        mean, C, evidence = reference.kriging(kernel, np.r_[X[:70], 3 * X[70:]], Y, 0.01, degree, Q)
        assert_allclose(whole.predict(Q), mean, atol=1e-5)
        assert_allclose(whole.covariance(Q), C, atol=1e-5)
        assert_allclose(whole.std(Q) ** 2, C.diagonal(), atol=1e-5)
        assert whole.log_likelihood == pytest.approx(evidence) and whole.kernel == kernel
    assert_allclose(gp.std_gradient(Q), slopes(gp.std, Q, 1e-4), atol=1e-3)


@pytest.mark.parametrize(("kernel", "degree"), [CASES[0], CASES[3], CASES[6]], ids=str)
def test_learning_maximises_the_restricted_likelihood(kernel, degree):
    gp = rf.fit_gp(X, Y, kernel, trend=degree, prior=None)
    values = np.append(gp.kernel.parameters, np.log(gp.noise))

    def evidence(v):
        return reference.kriging(gp.kernel.with_parameters(v[:-1]), X, Y, np.exp(v[-1]), degree, Q)[
            2
        ]

    assert gp.log_likelihood == pytest.approx(evidence(values), abs=1e-4)
    assert abs(slopes(lambda v: evidence(v[0]), values[None], 1e-3)).max() < 0.05
    assert 0.003 < rf.fit_gp(X, Y, kernel, trend=degree).noise < 0.03


def test_a_process_of_n_units_on_all_the_rows_is_the_exact_one():
    gp = rf.fit_gp(X[:40], Y[:40], rf.Matern(0.7), noise=0.01, learn=False, trend=2, n_units=40)
    mean, C, evidence = reference.kriging(rf.Matern(0.7), X[:40], Y[:40], 0.01, 2, Q)
    gp = pickle.loads(pickle.dumps(gp))
    assert_allclose(gp.predict(Q), mean, atol=1e-5)
    assert_allclose(gp.covariance(Q), C, atol=1e-5)
    assert gp.log_likelihood == pytest.approx(evidence, abs=1e-4)
    assert_allclose(gp.std_gradient(Q), slopes(gp.std, Q), atol=1e-5)
    mean = reference.kriging(rf.Matern(0.7), X, Y, 0.01, 2, X)[0]
    assert_allclose(gp.updated(X[40:], Y[40:]).predict(X), mean, atol=0.1)


FITS = {
    "exact": lambda X, y, k: rf.fit_exact(X, y, k, reg=REG, trend=2),
    "auto": lambda X, y, k: rf.fit_exact(X, y, k, reg="auto", trend=2),
    "moving": lambda X, y, k: rf.fit_units(X, y, k, reg=REG, n_units=8, trend=2),
    "auto-units": lambda X, y, k: rf.fit_units(X, y, k, reg="auto", n_units=8, trend=2),
    "bounded": lambda X, y, k: rf.fit_units(X, y, k, reg=0, max_norm=3, n_units=8, trend=2),
    "local": lambda X, y, k: rf.fit_local(X, y, k, reg="auto", trend=2, cell_size=16),
    "gp": lambda X, y, k: rf.fit_gp(X, y, k, trend=2).model,
    "gp-units": lambda X, y, k: rf.fit_gp(X, y, k, trend=2, n_units=12).model,
    "gp-local": lambda X, y, k: rf.fit_gp(X, y, k, trend=2, method="local").model,
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_every_fit_reproduces_its_trend_on_map_coordinates_and_ships(fit):
    def trend(A):
        return 1e3 * (5 + A[:, 0] - 2 * A[:, 0] * A[:, 1])

    plain, drifting = (fit(UTM + 50 * X, y, rf.Matern(30.0)) for y in (Y, Y + trend(X)))
    assert np.std(plain.predict(UTM + 50 * X) - Y) < 0.3
    found = drifting.predict(rows := UTM + 50 * Q)
    # A local fit draws its few centres and its probes in an order that depends on y.
    assert_allclose(
        found - trend(Q), plain.predict(rows), atol=20 if hasattr(plain, "coarse") else 0.05
    )
    drifting.save(file := io.BytesIO())
    for again in rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(drifting)):
        assert_array_equal(again.predict(rows), found)
    session = onnxruntime.InferenceSession(drifting.to_onnx().SerializeToString())
    assert_allclose(session.run(None, {"X": rows})[0], found, atol=1e-5)


@every_case
def test_the_kernels_ship(kernel, degree):
    model = rf.fit_exact(X, np.c_[Y, X[:, 0] ** 3], kernel, reg=[REG, 0.01], trend=degree)
    assert_allclose(
        model.predict(Q)[:, 0],
        rf.fit_exact(X, Y, kernel, reg=REG, trend=degree).predict(Q),
        atol=1e-6,
    )
    assert rf.certify(model, X, np.c_[Y, X[:, 0] ** 3]).excess < 1e-4 * model.info.objective
    model.save(file := io.BytesIO())
    assert_array_equal(rf.load(io.BytesIO(file.getvalue())).predict(Q), model.predict(Q))
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    for rows in Q, X:
        assert_allclose(session.run(None, {"X": rows})[0], model.predict(rows), atol=1e-7)


@pytest.mark.parametrize("kernel", [rf.Matern(0.7), rf.Polyharmonic(2)], ids=str)
def test_dask_rows_give_the_same_model(kernel):
    options = {"reg": REG, "trend": 2, "centers": X[:20], "move_centers": False}
    lazy = rf.fit_units(
        A := da.from_array(X, (25, 2)), y := da.from_array(Y, 25), kernel, **options
    )
    assert_allclose(lazy.predict(Q), rf.fit_units(X, Y, kernel, **options).predict(Q), atol=1e-6)
    assert rf.certify(lazy, A, y).objective == pytest.approx(lazy.info.objective)


def test_the_cubic_smoothing_spline_is_scipys():
    x = np.sort(X[:, 0])
    y, grid = np.sin(4 * x) + Y - Y.round(1), np.linspace(x[0], x[-1], 50)
    model = rf.fit_exact(x[:, None], y, rf.Polyharmonic(3), reg="auto")
    theirs = interpolate.make_smoothing_spline(x, y, lam=len(x) * model.info.reg / 12)
    assert_allclose(model.predict(grid[:, None]), theirs(grid), atol=1e-6)
    assert np.std(model.predict(grid[:, None]) - np.sin(4 * grid)) < 0.02


def test_a_spline_interpolates_without_a_penalty():
    for y in Y, 3 + X[:, 0]:
        model = rf.fit_exact(UTM + 5000 * X, y, rf.Polyharmonic(2), reg=0)
        assert_allclose(model.predict(UTM + 5000 * X), y, atol=1e-6)


def test_a_local_spline_and_a_local_process(rng):
    A, new = rng.uniform(-1, 1, (2, 3000, 2))
    f, truth = (np.sin(9 * B[:, 0]) * np.cos(7 * B[:, 1]) + 20 * B[:, 0] for B in (A, new))
    spline = rf.fit_local(A, f, rf.Polyharmonic(2), reg=0)
    spline.save(file := io.BytesIO())
    assert np.std(rf.load(io.BytesIO(file.getvalue())).predict(new) - truth) < 0.01
    gp = rf.fit_gp(A, f + 0.05 * rng.normal(size=3000), method="local")
    assert abs(gp.predict([[9.0, 0.0]]) - 180) < 3 * gp.std([[9.0, 0.0]]) < 20
    assert gp.std([[90.0, 0.0]]) > 3 * gp.std([[4.0, 0.0]])
    assert_allclose(gp.covariance(Q).diagonal(), gp.std(Q) ** 2)
    assert_allclose(gp.std_gradient(Q), slopes(gp.std, Q, 1e-6), atol=1e-4)
    assert gp.updated(new[:9], truth[:9]).predict([[9.0, 0.0]]) == pytest.approx(
        gp.predict([[9.0, 0.0]]), abs=2
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_default_process_follows_a_drift_and_only_a_drift(seed):
    rng = np.random.default_rng(seed)
    A, far = (
        np.c_[rng.uniform(0, 10, (300, 2)), np.arange(300)],
        rng.uniform(12, 20, (50, 3)) * [1, 0.3, 400],
    )
    wave, noise = np.sin(2 * A[:, 0]) * np.cos(A[:, 1]), 0.05 * rng.normal(size=300)
    gp = rf.fit_gp(A, 5 * A[:, 0] + wave + noise)
    assert np.sqrt(np.mean((gp.predict(far) - 5 * far[:, 0]) ** 2)) < 1.5
    assert rf.fit_gp(A, wave + noise).model.trend is None
    assert rf.fit_gp(A, 5 * A[:, 0] + wave + noise, trend=0).model.trend is None


def test_universal_kriging_is_pykriges():
    uk = pytest.importorskip("pykrige.uk")
    options = {"variogram_parameters": {"psill": 2.0, "range": 3 * 0.8, "nugget": 0.0}}
    theirs = uk.UniversalKriging(*X.T, Y, "exponential", drift_terms=["regional_linear"], **options)
    mean, variance = theirs.execute("points", *Q.T)
    gp = rf.fit_gp(X, Y, 2 * rf.Exponential(0.8), noise=0.0, learn=False, trend=1)
    assert_allclose(gp.predict(Q), mean, atol=1e-8)
    assert_allclose(gp.std(Q) ** 2, variance, atol=1e-8)


CIRCLE = np.c_[np.cos(Y), np.sin(Y)]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rf.fit_exact(X[:5], Y[:5], rf.Matern(), reg=1, trend=2), "at least 6 rows"),
        (lambda: rf.fit_gp(UTM + X[:, :1] * [3, 4], Y, trend=1), "lie on one line"),
        (lambda: rf.fit_local(X * [1, 0], Y, rf.Polyharmonic(), reg=1), "lie on one line"),
        (lambda: rf.fit_exact(CIRCLE, Y, rf.Matern(), reg=1, trend=2), "on a circle"),
        (lambda: rf.fit_exact(X, Y, rf.Polyharmonic(), reg=1, trend=0), "degree 1 or more"),
        (lambda: rf.fit_exact(X, Y, rf.Matern(), reg=1, trend=1, loss="absolute"), 'loss="square"'),
        (lambda: rf.fit_exact(sparse.csr_array(X), Y, rf.Matern(), reg=1, trend=1), "dense rows"),
        (lambda: rf.fit_exact(X, Y, rf.Polyharmonic() * rf.Matern(), reg=1), "defines no norm"),
        (lambda: rf.fit_gp(X, Y, rf.Multiquadric(), n_units=5), "must be exact"),
        (lambda: rf.factorize(X, rf.Multiquadric(), noise=1), "only conditionally"),
        (lambda: rf.UnitObjective(X, Y, rf.Polyharmonic(), reg=1), "only conditionally"),
        (lambda: rf.bounds.condition(X, rf.Polyharmonic(), reg=1), "only conditionally"),
        (lambda: rf.theory.mercer_spectrum(X, rf.Polyharmonic()), "only conditionally"),
    ],
)
def test_what_cannot_be_fitted_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
