"""A Gaussian process whose outputs have their own noise is one process for each output."""

import importlib
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import rkhs_fast as rf
from rkhs_fast._data.validation import as_problem
from rkhs_fast._gp.process import conditioned

V3 = Path(__file__).parents[1] / "fixtures" / "v3"
KERNEL = 1.5 * rf.Matern(1.2, nu=2.5)
FACTORS, SCALES = np.array([8.0, 0.5, 8.0]), np.array([0.5, 1.0, 2.0])
both_kinds = pytest.mark.parametrize("n_units", [None, 3])


def rows(m, shift=0.0):
    t = np.arange(m) + shift
    X = np.c_[2 * np.sin(1.7 * t), np.cos(2.3 * t) + shift]
    return X, np.sin(X @ [[1.0, 0.5, -1.0], [0.3, 2.0, 1.0]]) + np.cos(9 * t)[:, None] / 5


def made(X, Y, n_units, noise=0.02, factors=FACTORS, intercept=True):
    weight = 1 / noise if n_units and np.ndim(noise) else None
    problem = as_problem(X, Y, KERNEL, reg=0.0, intercept=intercept, sample_weight=weight)
    centers = X[:n_units] + 0.1 if n_units else None
    return conditioned(problem, centers, np.asarray(noise), factors, SCALES, "tolerance", 0)


def check(gp, X, Y, noise, n_units, earlier=None):
    """`noise` is what the attribute should be."""
    assert_allclose(gp.noise, noise, strict=True)
    X_new, total, intercept = rows(4, 0.5)[0], 0.0, gp.model.info.intercept
    more = (gp.model.centers, earlier or (0, 0)) if n_units else ()
    for o, square in enumerate(SCALES**2):
        own = square * noise[..., o]
        mean, C, value = reference.process(
            square * KERNEL, X, Y[:, o], own, X_new, intercept, *more
        )
        assert_allclose(gp.predict(X_new)[:, o], mean, atol=1e-6)
        assert_allclose(gp.covariance(X_new)[..., o], C, atol=1e-6)
        assert_allclose(gp.std(X_new)[:, o] ** 2, C.diagonal(), atol=1e-6)
        total += value
    assert gp.log_likelihood == pytest.approx(total, rel=1e-6)


def copies(gp):
    gp.save(file := io.BytesIO())
    return gp, rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(gp))


@both_kinds
@pytest.mark.parametrize("m", [3, 20])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_against_the_reference(n_units, m, by_row, intercept):
    (X, Y), noise = rows(m), np.linspace(0.01, 0.05, m) if by_row else 0.02
    for gp in copies(made(X, Y, n_units, noise, intercept=intercept)):
        check(gp, X, Y, np.multiply.outer(noise, FACTORS), n_units)
        assert f"one per {'row' if by_row else 'output'}" in repr(gp)
        assert_allclose(gp.model.info.reg, FACTORS / np.sum(1 / np.full(m, noise)))


@both_kinds
def test_equal_factors_give_one_noise(n_units):
    X, Y = rows(10)
    gp = made(X, Y, n_units, factors=np.full(3, 2.0))
    assert (gp.noise, gp.model.info.reg) == (0.04, 0.004)
    assert_array_equal(gp.predict(X), made(X, Y, n_units, 0.04, np.ones(3)).predict(X))


def test_the_mean_is_an_exact_model_with_a_reg_for_each_output():
    X, Y = rows(20)
    model = made(X, Y, None).model
    exact = rf.fit_exact(X, Y, KERNEL, reg=model.info.reg, intercept=True)
    assert model.info.objective == pytest.approx(exact.info.objective)
    assert rf.certify(model, X, Y).excess < 1e-10


@both_kinds
def test_draws_have_each_outputs_covariance(n_units):
    gp, X_new = made(*rows(20), n_units), rows(4, 0.5)[0]
    errors = (gp.sample(X_new, 20000) - gp.predict(X_new)) / gp.std(X_new)
    C, std = gp.covariance(X_new), gp.std(X_new)
    expected = np.einsum("ijo,op->iojp", C / std / std[:, None], np.eye(3))
    assert_allclose(np.einsum("sio,sjp->iojp", errors, errors) / 20000, expected, atol=0.04)
    assert gp.sample(X_new[:0], 2).shape == (2, 0, 3)
    assert gp.sample(X_new, 0).shape == (0, 4, 3)


@both_kinds
@pytest.mark.parametrize(
    "noise",
    [None, 0.02 * FACTORS, 0.1, [0.1, 0.2, 0.3], [[0.1], [0.2], [0.3]], np.eye(3) / 9 + 0.1],
    ids=["default", "same", "number", "outputs", "rows", "both"],
)
def test_updates_with_as_many_rows_as_outputs(n_units, noise):
    (X, Y), (X_more, Y_more), old = rows(3), rows(3, 3.0), 0.02 * FACTORS
    new = np.broadcast_to(old if noise is None else noise, (3, 3))
    joint = old if (new == old).all() else np.vstack([old, old, old, new])
    for gp in copies(made(X, Y, n_units)):
        assert gp.updated(X[:0], Y[:0]) is gp
        for more in copies(gp.updated(X_more, Y_more, noise=noise)):
            assert more.model.n_units > 3
            check(more, np.r_[X, X_more], np.r_[Y, Y_more], joint, n_units, (3, 3))
        check(gp, X, Y, old, n_units)


def test_an_update_adds_the_centres_that_any_output_needs():
    X = np.linspace(0, 1, 40)[:, None]
    problem = as_problem(X, np.sin(X) * [1, 2, 3], rf.Gaussian(), reg=0.0, intercept=True)
    for factors in ([1e6, 1e-4, 1e6], [1e-4, 1e6, 1e6]):
        gp = conditioned(problem, X[::13], np.ones(()), np.array(factors), SCALES, "tolerance", 0)
        quiet = np.argmin(factors)
        assert gp.updated([[9.0]], [[5.0] * 3]).predict([[9.0]])[0, quiet] == pytest.approx(5, 1e-3)


@both_kinds
def test_bad_noise_for_an_update(n_units):
    gp, more = made(*rows(5), n_units), rows(2, 0.5)
    with pytest.raises(ValueError, match=r"shape \(3,\), \(2, 1\) or \(2, 3\), got \(2,\)"):
        gp.updated(*more, noise=[0.1, 0.2])
    with pytest.raises(ValueError, match="must not be negative"):
        gp.updated(*more, noise=[0.1, -0.2, 0.1])
    with pytest.raises(ValueError, match="noise is needed"):
        gp.updated(*more, noise=0.3).updated(*more)


@pytest.mark.parametrize(("factors", "count"), [([1.0, 2.0, 3.0], 3), (FACTORS, 2)])
def test_each_level_of_noise_takes_the_memory_of_one_factorisation(factors, count):
    with rf.config_context(max_memory=3e7), pytest.raises(MemoryError, match=f"{count} levels of"):
        made(*rows(2000), None, factors=np.array(factors))


def test_the_band_for_y_has_the_outputs_noise():
    pyplot, (X, Y) = pytest.importorskip("matplotlib.pyplot"), rows(3)
    gp, plot = made(X[:, :1], Y, None), importlib.import_module("rkhs_fast.plot")
    for o in range(2):
        bands = {c.get_label(): c for c in plot.fit(gp, output=o).collections}
        x, edge = bands["95% of y"].get_paths()[0].vertices.T
        std = np.sqrt(gp.std(x[:, None]) ** 2 + gp.output_scales**2 * gp.noise)
        assert_allclose(abs(edge - gp.predict(x[:, None])[:, o]), 1.96 * std[:, o], rtol=1e-3)
        pyplot.close("all")


@pytest.mark.parametrize(("name", "n_units"), [("gp_exact", None), ("gp_units", 3)])
def test_version_3_opens(name, n_units):
    """The files hold ``made(*rows(6), n_units)`` as version 3 wrote it. Never write them again."""
    unpickled = pickle.loads((V3 / "processes.pickle").read_bytes())[name]
    for gp in rf.load(V3 / f"{name}.npz"), unpickled:
        check(gp, *rows(6), 0.02 * FACTORS, n_units)
