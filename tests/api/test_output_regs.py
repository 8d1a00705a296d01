"""One reg for each output."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelRegressor

_rng = np.random.default_rng(0)
X, KERNEL, REGS = _rng.normal(size=(50, 2)), rf.Gaussian(1.2), np.array([1e-1, 1e-4, 1e-1])
Y = np.c_[np.sin(X), X.prod(axis=1)] + 0.1 * _rng.normal(size=(50, 3))
OPTIONS = {"intercept": True, "sample_weight": np.arange(50) % 3}


@pytest.mark.parametrize("loss", ["square", "absolute"])
def test_an_exact_fit_is_that_of_each_output(loss):
    model = rf.fit_exact(X, Y, KERNEL, reg=REGS.tolist(), loss=loss, **OPTIONS)
    each = [rf.fit_exact(X, Y[:, o], KERNEL, reg=REGS[o], loss=loss, **OPTIONS) for o in range(3)]
    assert_allclose(model.predict(X).T, [m.predict(X) for m in each], atol=1e-4)
    assert model.info.objective == pytest.approx(sum(m.info.objective for m in each), rel=1e-5)
    assert model.info.converged and len(model.info.history) == model.info.n_iter
    assert_array_equal(X[model.info.center_indices], model.centers)
    assert rf.certify(model, X, Y, sample_weight=OPTIONS["sample_weight"]).excess < 1e-4
    again = rf.fit_exact(X, Y, KERNEL, reg=REGS, loss=loss, init=model, **OPTIONS)
    assert_allclose(again.predict(X), model.predict(X), atol=1e-4)


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize(
    "form", [np.asarray, lambda a: da.from_array(a, 20)], ids=["numpy", "dask"]
)
def test_units_get_the_best_weights_of_each_output(form, move):
    model = rf.fit_units(form(X), form(Y), KERNEL, reg=REGS, n_units=6, move_centers=move)
    K, inner, value = (
        reference.gram(KERNEL, X, model.centers),
        reference.gram(KERNEL, model.centers),
        0,
    )
    for y, reg, found in zip(Y.T, REGS, model.weights.T, strict=True):
        w = np.linalg.solve(K.T @ K / 50 + reg * inner, K.T @ y / 50)
        assert_allclose(K @ found, K @ w, atol=1e-7)
        value += np.mean((K @ w - y) ** 2) + reg * w @ inner @ w
    assert model.info.objective == pytest.approx(value)
    best = rf.fit_exact(X, Y, KERNEL, reg=REGS).info.objective
    assert rf.certify(model, X, Y).excess == pytest.approx(1.1 * (value - best), rel=0.1)


def test_equal_regs_are_one_reg():
    one, each = (rf.fit_units(X, Y, KERNEL, reg=r, n_units=4) for r in (0.01, [0.01] * 3))
    assert_array_equal(each.predict(X), one.predict(X))


def test_a_file_keeps_them(tmp_path):
    KernelRegressor(KERNEL, reg=REGS).fit(X, Y).model_.save(tmp_path / "model")
    assert_array_equal(rf.load(tmp_path / "model").info.reg, REGS)


def test_a_file_of_version_2_with_them_opens():
    model, x = (
        rf.load(Path(__file__).parents[1] / "fixtures/v2/own_regs.npz"),
        np.arange(6.0)[:, None],
    )
    again = rf.fit_exact(x, np.c_[np.sin(x), x], rf.Gaussian(), reg=[0.01, 0.1], intercept=True)
    assert_array_equal(model.info.reg, [0.01, 0.1])
    assert_allclose(model.predict(x + 0.5), again.predict(x + 0.5), atol=1e-9)


def test_outputs_that_were_scaled_to_share_centres_keep_a_true_record():
    model = KernelRegressor(n_units=5).fit(X, Y * [1, 10, 100]).model_
    assert rf.certify(model, X, Y * [1, 10, 100]).objective == pytest.approx(model.info.objective)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reg": [1, 2]}, r"one per output, shape \(3,\)"),
        ({"reg": [1, -2, 1]}, r"reg\[1\] is -2"),
        ({"reg": [1, np.nan, 1]}, r"reg\[1\] is NaN"),
        ({"reg": [1, 0, 1], "loss": "absolute"}, "reg=0"),
        ({"max_norm": 1}, "max_norm ties the outputs"),
        ({"max_excess": 1}, "max_excess ties the outputs"),
        ({"loss": "softmax", "y": np.eye(3)[np.arange(50) % 3]}, "the loss ties the outputs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        rf.fit_units(**{"X": X, "y": Y, "kernel": KERNEL, "reg": REGS, "n_units": 3} | options)
