"""A Linear kernel's origin, and the one that an exact fit with an intercept gives it."""

import importlib
import io
import pickle

import calls
import numpy as np
import pytest
import reference
from calls import diagonal
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast import sklearn

NOW = 1.7e9
ORIGIN = np.array([NOW, 0.0])
MATRIX = [[1.0, 0.25], [-0.5, 0.75]]
FORMS = {
    "alone": lambda origin: rf.Linear(1.5, origin=origin),
    "nested": lambda origin: rf.Linear((1.5, 2.0), origin=origin) * rf.Gaussian().on(1) + 0.5,
    "transformed": lambda origin: rf.Transformed(rf.Linear(origin=origin @ MATRIX), MATRIX),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def points(rng, m):
    """They stay exact when they are moved to ORIGIN."""
    return np.round(rng.normal(size=(m, 2)) * 1024) / 1024


def test_the_field():
    kernel = rf.Linear(2.0, origin=np.array([1, -2]))
    assert repr(kernel) == "Linear(length_scale=2.0, origin=(1.0, -2.0))"
    assert repr(rf.Linear()) == "Linear(length_scale=1.0)"
    assert len({kernel, rf.Linear(2, origin=[1, -2]), rf.Linear(2.0)}) == 2
    assert kernel.parameter_names == ("length_scale",)
    assert kernel.with_parameters([0.0]) == rf.Linear(origin=(1, -2))
    estimator = sklearn.KernelRidge(kernel=kernel + 1).set_params(kernel__k1__origin=3)
    assert estimator.get_params()["kernel__k1__origin"] == 3.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rf.Linear(origin=np.nan), "origin must be finite"),
        (lambda: rf.Linear(origin=[[1.0]]), "origin must be a number or one per feature"),
        (lambda: rf.Linear([1, 2], origin=[1, 2, 3]), "2 features, but origin has 3"),
        (lambda: rf.Linear(origin=[1, 2])([[1.0]]), "origin has 2"),
        (lambda: rf.Linear(origin=[1, 2]).on(0)([[1.0, 2.0]]), "origin has 2"),
    ],
)
def test_bad_origins(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("origin", [-0.5, (2.0, 0.0)])
@pytest.mark.parametrize("rows", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("centers", [np.asarray, np.float32, sparse.csr_array])
def test_values(rng, origin, rows, centers):
    X, Z = (np.maximum(points(rng, m), 0) for m in (9, 5))
    alone = rf.Linear((1.5, 0.5), origin=origin)
    for kernel in alone, alone * rf.Gaussian() + alone.on([1, 0]):
        assert_allclose(kernel(rows(X), centers(Z)), reference.gram(kernel, X, Z), 1e-5, 1e-5)
        assert_allclose(diagonal(kernel, rows(X)), reference.gram(kernel, X).diagonal())


@each_form
def test_gradients(rng, form):
    kernel, X, Z, G = form(np.array([0.7, -1.2])), points(rng, 6), points(rng, 4), points(rng, 12)
    found, G = rf.gram_vjp(kernel, X, Z, G.reshape(6, 4)), G.reshape(6, 4)
    dX, dZ, dp = (1e-6 * rng.normal(size=a.shape) for a in (X, Z, kernel.parameters))
    up, down = (
        reference.gram(kernel.with_parameters(kernel.parameters + s * dp), X + s * dX, Z + s * dZ)
        for s in (1, -1)
    )
    change = np.sum(found.d_X * dX) + np.sum(found.d_Z * dZ) + found.d_parameters @ dp
    assert change == pytest.approx(np.sum(G * (up - down)) / 2, rel=1e-6)


@calls.each(taking=["kernel", "X"], losses=["square", "hinge"], but=["nested"])
def test_every_call_acts_as_on_moved_rows(call):
    case, origin = call.case(), np.array([8.0, -4.0])
    moved = {name: case[name] + origin for name in ("X", "centers")}
    other = 0 if call.function is calls.objective else rf.Matern()  # it needs one length_scale
    plain = call.numbers(case, kernel=rf.Linear(2.0) + other)
    found = call.numbers(case | moved, kernel=rf.Linear(2.0, origin=origin) + other)
    assert_allclose(found, plain, 1e-4, 1e-4)


@each_form
def test_files_pickles_and_onnx(rng, form):
    X, w = points(rng, 7), rng.normal(size=7)
    model, right = rf.KernelModel(form(ORIGIN), X + ORIGIN, w), form(0 * ORIGIN)(X) @ w
    model.save(file := io.BytesIO())
    for copy in rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model)):
        assert copy.kernel == model.kernel
        assert_allclose(copy.predict(X + ORIGIN), right, atol=1e-12)
    session = pytest.importorskip("onnxruntime").InferenceSession
    found = session(model.to_onnx().SerializeToString()).run(None, {"X": X + ORIGIN})[0]
    assert_allclose(found, right, atol=1e-12)


@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_frameworks(rng, framework):
    convert, kernel = pytest.importorskip(framework).asarray, rf.Linear(origin=(1, -2))
    module = importlib.import_module(f"rkhs_fast.{framework.partition('.')[0]}")
    X = points(rng, 4).astype(np.float32)
    assert_allclose(module.gram(kernel, convert(X)), reference.gram(kernel, X), 1e-5)


@pytest.mark.parametrize("held", [np.asarray, sparse.csr_array])
def test_only_terms_and_only_far_features_are_centred(held):
    def centred(kernel, X):
        return rf.fit_exact(X, np.arange(6) % 2, kernel, reg=100.0, intercept=True).kernel

    X = held(np.array([[99.0, 4.0, 0.1, 0.0], [101.0, 6.0, 0.1, 0.0]] * 3))
    line, curve, moved = rf.Linear(), rf.Gaussian(), rf.Linear(origin=(100, 0, 0.1, 0))
    assert centred(line, X) == moved
    assert (
        centred(2 * (curve + 3 * line) + line * curve, X) == 2 * (curve + 3 * moved) + line * curve
    )
    assert centred((line + curve).on([1, 0]), X) == (rf.Linear(origin=(0, 100)) + curve).on([1, 0])
    mapped = centred(rf.Transformed(line, [[2.0, 1.0], [0.0, -20.0]]).on([0, 1]), X)
    assert mapped.kernel.kernel.origin == pytest.approx((200, 0))
    for kernel in (
        curve + line.on([1, 3]),
        curve * (line + curve).on(0),
        rf.Linear(origin=0) + rf.Polynomial(),
    ):
        assert centred(kernel, X) == kernel


def season(rng, step):
    """Times from 0, of which the last 24 are for forecasts, and a kernel that suits them."""
    t = step * np.arange(144.0)[:, None]
    y = t[:, 0] / (50 * step) + np.sin(np.pi * t[:, 0] / (12 * step)) + 0.1 * rng.normal(size=144)
    return t, y[:120], rf.Linear(50.0 * step) + rf.Periodic(period=24.0 * step)


@pytest.mark.parametrize("step", [1, 3600])
@pytest.mark.parametrize(
    "options",
    [
        {"reg": 1e-4},
        {"reg": 1e-4, "solver": "cg"},
        {"reg": 1e-10},
        {"reg": 0, "max_norm": 2.0},
        {"reg": 1e-3, "loss": rf.losses.Huber(0.1)},
        {"reg": 1e-3, "loss": "absolute", "tol": 1e-10},
    ],
    ids=str,
)
def test_an_exact_fit_is_the_same_on_timestamps(rng, step, options):
    t, y, kernel = season(rng, step)
    near, far = (rf.fit_exact(T[:120], y, kernel, intercept=True, **options) for T in (t, t + NOW))
    assert near.kernel is kernel
    assert_allclose(far.predict(t + NOW), near.predict(t), atol=1e-4)
    assert far.info.objective == pytest.approx(near.info.objective, rel=1e-6)
    proved = rf.certify(near, t[:120], y).excess + 1e-6 * near.info.objective
    assert rf.certify(far, t[:120] + NOW, y).excess < 2 * proved


@pytest.mark.parametrize("loss", ["square", rf.losses.Huber(0.1), "absolute"], ids=str)
def test_a_start_may_have_any_origin(rng, loss):
    t, y, kernel = season(rng, 1)
    X, options = t[:120] + NOW, {"reg": 1e-3, "loss": loss, "intercept": True}
    best = rf.fit_exact(X, y, kernel, **options)
    earlier = rf.fit_exact(X[:100], y[:100], kernel, **options)
    for init in best, earlier, rf.KernelModel(kernel, X[:2], [1.0, -1.0], -NOW / 2500):
        found = rf.fit_exact(X, y, kernel, init=init, **options)
        assert found.kernel == best.kernel
        assert found.info.objective == pytest.approx(best.info.objective, rel=1e-4)


def test_reg_is_chosen_with_the_origin_in_place(rng):
    t, y, kernel = season(rng, 1)
    X, regs = t[:120], np.logspace(-7, 0, 8)
    near, far = (rf.reg_path(T, y, kernel, regs, intercept=True) for T in (X, X + NOW))
    assert_allclose(far.loo_error, near.loo_error, rtol=1e-6)
    assert_allclose(far.model().predict(t + NOW), near.model().predict(t), atol=1e-6)
    near, far = (
        rf.fit_exact(T, y, kernel, reg="auto", intercept=True) for T in (X - X.mean(), X + NOW)
    )
    assert_allclose(far.predict(t + NOW), near.predict(t - X.mean()), atol=1e-6)


@pytest.mark.parametrize("held", [np.asarray, sparse.csr_array])
def test_a_line_alone_and_a_reg_for_each_output(rng, held):
    X, Y, options = points(rng, 50), points(rng, 50), {"reg": [1e-12, 0.1], "intercept": True}
    near, far = (rf.fit_exact(held(A), Y, rf.Linear(), **options) for A in (X, X + ORIGIN))
    assert_allclose(far.predict(X + ORIGIN), near.predict(X), atol=1e-9)


def test_where_the_origin_matters_it_stays(rng):
    X, y, kernel = points(rng, 20) + 100, rng.normal(size=20), rf.Linear(100.0) + rf.Matern()
    assert rf.fit_exact(X, y, kernel, reg=0.1).kernel is kernel
    path = rf.reg_path(X, y, kernel, [0.1], centers=X[:3], intercept=True)
    assert_array_equal(path.model().kernel(X), kernel(X))
