"""What a failed fit leaves behind, what prediction holds at once, and labels of nullable types."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor, KernelRidge

X = np.random.default_rng(0).normal(size=(30, 2))
Y = np.digitize(X[:, 0], [-0.5, 0.5])
FRAME = pd.DataFrame(X, columns=["a", "b"])
KERNEL = rf.Gaussian(2.0)
ESTIMATORS = {
    "ridge": KernelRidge(kernel=KERNEL),
    "regressor": KernelRegressor(KERNEL, reg=1e-3),
    "units": KernelRegressor(KERNEL, reg=1e-3, centers=X[:4], move_centers=False),
    "classifier": KernelClassifier(KERNEL, reg=1e-3, loss="hinge"),
    "features": KernelFeatures(KERNEL, n_units=5),
}
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)


def output(fitted, X):
    return (fitted.predict if hasattr(fitted, "predict") else fitted.transform)(X)


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@each_estimator
@pytest.mark.parametrize("other", [FRAME[["b", "a"]], X], ids=["renamed", "unnamed"])
@pytest.mark.parametrize("refit", [False, True])
def test_a_failed_fit_changes_nothing(estimator, other, refit, monkeypatch):
    estimator = clone(estimator).fit(FRAME, Y) if refit else clone(estimator)
    before = pickle.dumps(estimator)
    with pytest.raises(ValueError, match="sample_weight"):
        estimator.fit(other, Y + 5, sample_weight=-np.ones(30))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rf.KernelModel, "__init__", interrupt)
        estimator.fit(other, Y + 5)
    assert pickle.dumps(estimator) == before
    if not refit:
        with pytest.raises(NotFittedError):
            output(estimator, X)


def test_an_interrupted_fit_transform_changes_nothing(monkeypatch):
    features = KernelFeatures(KERNEL, n_units=5).fit(FRAME)
    before = pickle.dumps(features)
    monkeypatch.setattr(rf.KernelModel, "predict", interrupt)
    with pytest.raises(KeyboardInterrupt):
        features.fit_transform(X[:, :1])
    assert pickle.dumps(features) == before


@each_estimator
def test_a_refit_keeps_nothing_of_the_fit_before(estimator):
    refitted = clone(estimator).fit(FRAME, Y + 5)
    assert refitted.fit(X, Y) is refitted
    assert not hasattr(refitted, "feature_names_in_")
    assert_array_equal(output(refitted, X), output(clone(estimator).fit(X, Y), X))


@each_estimator
def test_a_list_of_masked_rows_is_refused(estimator):
    rows = list(np.ma.masked_equal(X, X[3, 1]))
    with pytest.raises(ValueError, match=r"masked at X\[3, 1\]"):
        clone(estimator).fit(rows, Y)
    with pytest.raises(ValueError, match=r"masked at X\[3, 1\]"):
        output(clone(estimator).fit(X, Y), rows)


def test_one_against_one_never_holds_every_pair_for_every_row(rng):
    fitted = KernelClassifier(KERNEL, reg=1e-3, multi_class="ovo").fit(X, np.arange(30) // 2)
    queries = rng.normal(size=(150_000, 2))  # 126 MB for all 105 pairs
    for method in (fitted.predict, fitted.decision_function):
        tracemalloc.start()
        try:
            result, peak = method(queries), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < result.nbytes + 6e7


@pytest.mark.parametrize(
    ("labels", "count", "form"),
    [
        (np.array(["x" * (1 + i // 2) for i in range(30)]), 21_000, np.asarray),
        (np.arange(30) // 2, 21_000, sparse.csc_array),
        (Y > 0, 1_100_000, np.asarray),
    ],
    ids=["strings", "sparse", "two"],
)
def test_blocks_of_queries_change_no_result(labels, count, form, rng):
    """The queries have more than 2^21 scores, which is more than one block holds."""
    fitted = KernelClassifier(KERNEL, reg=1e-3, loss="logistic", multi_class="ovo").fit(X, labels)
    few, picks = rng.normal(size=(100, 2)), rng.integers(100, size=count)
    queries, some = few[picks], slice(None, None, count // 21_000)
    assert_array_equal(fitted.predict(form(queries)), fitted.predict(few)[picks], strict=True)
    for method in fitted.decision_function, fitted.predict_proba, fitted.predict_log_proba:
        assert_allclose(method(form(queries))[some], method(few)[picks[some]], atol=1e-12)
    queries[-1, 1] = np.inf
    with pytest.raises(ValueError, match=rf"X\[{count - 1}, 1\] is infinity"):
        fitted.predict(form(queries))


@pytest.mark.parametrize("dtype", ["Int64", "UInt64"])
@pytest.mark.parametrize("form", [pd.Series, pd.array, pd.Index])
def test_nullable_labels_keep_their_values(form, dtype):
    labels = 2**60 + Y
    y = form(labels, dtype=dtype)
    fitted = KernelClassifier(KERNEL, reg=1e-6).fit(X, y)
    assert fitted.classes_.tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert fitted.score(X[::-1], y) == fitted.score(X[::-1], labels.astype(dtype.lower())) < 0.9
    features = KernelFeatures(KERNEL, n_units=4, centers="greedy")
    assert_array_equal(clone(features).fit(X, y).components_, features.fit(X, Y).components_)


def test_nullable_flags_stay_flags_and_missing_labels_are_refused():
    classifier = KernelClassifier(KERNEL, reg=1e-3)
    assert classifier.fit(X, pd.Series(Y > 0, dtype="boolean")).predict(X).dtype == bool
    with pytest.raises(ValueError, match=r"y\[29\] is NaN"):
        classifier.fit(X, pd.Series([*Y[1:], None], dtype="Int64"))
    with pytest.raises(ValueError, match=r"masked at y\[29\]"):
        classifier.fit(X, [*"ab" * 14, "a", np.ma.masked])
