"""The ways in which kernel estimators are known to fail."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.gaussian_process import kernels as gp_kernels
from sklearn.utils import get_tags

import rkhs_fast as rf
from rkhs_fast.sklearn import (
    GaussianProcessRegressor,
    KernelClassifier,
    KernelFeatures,
    KernelRegressor,
    KernelRidge,
)

_rng = np.random.default_rng(0)
X = _rng.integers(-40, 40, size=(30, 2)).astype(float)
Y = np.digitize(X.sum(axis=1), [-15, 15]).astype(float)
ESTIMATORS = {
    "ridge": KernelRidge(kernel="rbf", gamma=1e-3),
    "stored": KernelRidge(kernel="cosine"),
    "regressor": KernelRegressor(),
    "classifier": KernelClassifier(),
    "pairs": KernelClassifier(loss="hinge", reg=1e-3),
    "units": KernelRegressor(n_units=4, move_centers=False),
    "features": KernelFeatures(n_units=5),
}


@pytest.fixture(params=ESTIMATORS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


def output(fitted, X):
    names = ("decision_function", "predict", "transform")
    return next(getattr(fitted, name) for name in names if hasattr(fitted, name))(X)


def strided(a):
    return np.repeat(a[::-1], 2, axis=0)[::-2]


def read_only(a):
    return np.broadcast_to(a, a.shape)


def test_data_as_users_hold_it(estimator):
    weight = 1.0 + np.arange(30) % 3
    expected = output(estimator.fit(X, Y, weight), X)
    forms = [
        np.ndarray.tolist,
        np.asfortranarray,
        strided,
        read_only,
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.int8),
        lambda a: pd.DataFrame(a, range(30, 0, -1), ["u", "v"]) if a.ndim == 2 else pd.Series(a),
        lambda a: pl.DataFrame(a) if a.ndim == 2 else pl.Series(a),
    ]
    for form in forms:
        found = output(estimator.fit(form(X), form(Y), form(weight)), form(X))
        assert_allclose(found, expected, atol=1e-12)


def test_the_callers_arrays_are_neither_changed_nor_kept(estimator):
    A, y, weight = X.copy(), Y.copy(), np.full(30, 2.0)
    before = output(estimator.fit(A, y, weight), X)
    assert (A == X).all() and (y == Y).all() and (weight == 2).all()
    A[:] = y[:] = weight[:] = 0
    assert_array_equal(output(estimator, X), before)


def test_a_far_row_of_no_weight(estimator):
    expected = output(estimator.fit(X, Y), X)
    estimator.fit(np.vstack([[5e4, 5e4], X]), np.append(0, Y), np.append(0, np.ones(30)))
    assert_allclose(output(estimator, X), expected, atol=1e-9)


def test_a_far_query_leaves_the_others_alone(estimator):
    alone = output(estimator.fit(X, Y), X[:1])
    assert_allclose(output(estimator, [X[0], [1e9, 1e9]])[:1], alone, atol=1e-12)


def test_no_query_rows(estimator):
    shape = (0, *output(estimator.fit(X, Y), X).shape[1:])
    assert output(estimator, X[:0]).shape == output(estimator, X[:0].astype(int)).shape == shape


def test_bad_values_are_placed(estimator):
    spoiled = np.arange(60).reshape(30, 2) == 7
    cases = {
        r"X\[3, 1\] is NaN": np.where(spoiled, np.nan, X),
        r"X\[3, 1\] is -infinity": np.where(spoiled, -np.inf, X).tolist(),
        r"masked at X\[3, 1\]": np.ma.array(X, mask=spoiled),
        "Complex": X + 1j,
    }
    cases[r"X\[3, 1\] is infinity"] = sparse.csr_array(np.where(spoiled, np.inf, X))
    if get_tags(estimator).input_tags.allow_nan:
        del cases[r"X\[3, 1\] is NaN"]
    fitted = clone(estimator).fit(X, Y)
    for message, A in cases.items():
        with pytest.raises(ValueError, match=message):
            estimator.fit(A, Y)
        with pytest.raises(ValueError, match=message):
            output(fitted, A)
    with pytest.raises(ValueError, match="X has 1 features"):
        output(fitted, X[:, :1])
    if not isinstance(estimator, KernelFeatures):
        with pytest.raises(ValueError, match=r"y\[3\] is NaN"):
            estimator.fit(X, np.where(spoiled[:, 1], np.nan, Y))


@pytest.mark.parametrize("weight", [np.arange(30) - 1, np.zeros(30), np.ones(29), -1.0, np.nan])
def test_bad_weights(estimator, weight):
    with pytest.raises(ValueError, match="sample_weight"):
        estimator.fit(X, Y, weight)


@pytest.mark.parametrize("name", ["ridge", "regressor", "classifier", "units"])
def test_large_offsets_and_constant_columns(name):
    estimator = clone(ESTIMATORS[name])
    expected = output(estimator.fit(X, Y), X)
    for A in (X + 1.7e9, np.column_stack([X, np.full(30, 0.1)])):
        assert_allclose(output(estimator.fit(A, Y), A), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::rkhs_fast.AccuracyWarning")
@pytest.mark.parametrize("reg", [0, 2e-16])
def test_a_singular_system(reg):
    x, y, kernel = np.c_[[0, 0.4, 0.4, 1.1, 1.7]], [0, 1, 3, 0, 1], rf.Gaussian.from_gamma(1)
    for fitted, A in [
        (KernelRidge(5 * reg, kernel="rbf", gamma=1), x),
        (KernelRidge(5 * reg, kernel="precomputed"), kernel(x)),
        (KernelRegressor(kernel, reg=reg), x),
    ]:
        assert_allclose(fitted.fit(A, y).predict(A), [0, 2, 2, 0, 1], atol=1e-6)


def test_float32_rows_are_fitted_in_float64(rng):
    x = rng.random((300, 1), np.float32)
    y = np.sin(6 * x[:, 0]) + 0.1 * rng.standard_normal(300, np.float32)
    for estimator in (
        KernelRidge(300 * 3e-8, kernel="rbf", gamma=10),
        KernelRegressor(rf.Gaussian.from_gamma(10), reg=3e-8),
    ):
        expected = estimator.fit(x.astype(float), y.astype(float)).predict(x.astype(float))
        assert_allclose(estimator.fit(x, y).predict(x), expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"n_units": 50}, {"loss": "absolute"}], ids=str)
def test_degenerate_regressions(options):
    regressor = KernelRegressor(**options)
    assert_allclose(regressor.fit(X, np.full(30, 1000)).predict(X + 0.5), 1000)
    assert_allclose(regressor.fit(X[:1], [[1, 2, 3]]).predict(X[:2]), [[1, 2, 3]] * 2, atol=1e-6)
    assert_allclose(regressor.fit(np.ones((3, 2)), [1, 2, 3]).predict(X), 2, atol=1e-4)


@pytest.mark.parametrize("absent", [0, 1, 2])
@pytest.mark.parametrize("loss", ["square", "hinge", "logistic", "softmax"])
def test_a_class_of_no_weight(loss, absent):
    labels, kept = np.array(["a", "b", "c"])[Y.astype(int)], absent != Y
    classifier = KernelClassifier(loss=loss, reg=1e-3, class_weight="balanced")
    expected = clone(classifier).fit(X[kept], labels[kept])
    assert classifier.fit(X, labels, kept).classes_.tolist() == ["a", "b", "c"]
    assert_array_equal(classifier.predict(X), expected.predict(X))
    assert_array_equal(X[classifier.model_.info.center_indices], classifier.model_.centers)
    probabilities = np.insert(expected.predict_proba(X), absent, 0, axis=1)
    assert_allclose(classifier.predict_proba(X), probabilities, atol=1e-4)
    with pytest.raises(ValueError, match="1 class among the rows of positive weight"):
        classifier.fit(X, labels, ~kept)


def test_a_hopeless_hinge_problem_ends_and_owns_up(recwarn):
    x, kernel = np.c_[1900:2026:25], rf.Polynomial(degree=2)
    info = KernelClassifier(kernel, loss="hinge", reg=1 / 12).fit(x, np.arange(6) % 2).model_.info
    assert info.gap <= 1e-4 * info.objective or "gap" in str(recwarn.pop().message)


def test_a_cap_on_iterations_warns_at_the_callers_line():
    with pytest.warns(rf.ConvergenceWarning) as caught:
        KernelClassifier(loss="softmax", max_iter=1).fit(X, Y)
    assert len(caught) == 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", [KernelRidge, KernelRegressor, KernelClassifier, KernelFeatures])
def test_functions_that_are_not_kernels(kind):
    for function, cause in [
        (lambda A, B: A @ B.T + 99 * A[:, :1], "not symmetric"),
        (lambda A, B: -np.abs(A[:, :1] - B[:, 0]), "definite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kind(kernel=rf.CustomKernel(function)).fit(X, Y)


def test_a_stored_matrix_that_would_not_fit():
    with rf.config_context(max_memory=5000), pytest.raises(MemoryError, match="built-in kernel"):
        KernelRidge(kernel="cosine").fit(X, Y)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "estimator",
    [
        KernelRegressor(rf.Gaussian(), reg=1e-3),
        KernelClassifier(rf.Gaussian(), reg=1e-3),
        KernelFeatures(n_units=3, centers="greedy"),
        KernelRidge(kernel="rbf"),
        KernelRidge(kernel="cosine"),
        GaussianProcessRegressor(optimizer=None),
        GaussianProcessRegressor(gp_kernels.Matern(nu=0.7), alpha=0.1, optimizer=None),
    ],
    ids=repr,
)
def test_assume_finite_does_not_let_nan_become_a_number(estimator, bad):
    X, y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12.0) % 2
    bad_X, bad_y = X.copy(), y.copy()
    bad_X[3, 1] = bad_y[3] = bad
    fitted = clone(estimator).fit(X, y)
    methods = "predict", "predict_proba", "decision_function", "transform", "sample_y"
    calls = [(getattr(fitted, name), bad_X) for name in methods if hasattr(fitted, name)]
    calls.append((fitted.fit, bad_X, y))
    takes_gaps = np.isnan(bad) and get_tags(estimator).input_tags.allow_nan
    with config_context(assume_finite=True):
        for method, *arguments in (*([] if takes_gaps else calls), (fitted.fit, X, bad_y)):
            with pytest.raises(ValueError, match=r"NaN|infinity"):
                method(*arguments)
