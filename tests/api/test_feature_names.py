"""A model that was fitted to a data frame takes a frame's columns by name."""

import io
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVR

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelRegressor, from_estimator, load

NAMES, KERNEL = ("age", "bulk", "größe"), rf.Gaussian([1.0, 2.0, 3.0])
X, y = reference.make_data(np.random.default_rng(0), 40, 3)
every_library = pytest.mark.parametrize("library", [pd, pl], ids=lambda module: module.__name__)
FITS = {
    "fit_exact": lambda X: rf.fit_exact(X, y, KERNEL, reg=1e-3),
    "fit_units": lambda X: rf.fit_units(X, y, KERNEL, reg=1e-3, n_units=3),
    "reg_path": lambda X: rf.reg_path(X, y, KERNEL, [1e-3]).model(),
    "solve": lambda X: rf.UnitObjective(X, y, KERNEL, reg=1e-3).solve(X[:4]),
    "compress": lambda X: rf.compress(rf.fit_exact(X, y, KERNEL, reg=1e-3), 3),
    "astype": lambda X: rf.fit_exact(X, y, KERNEL, reg=1e-3).astype("float32"),
    "KernelModel": lambda X: rf.KernelModel(KERNEL, X, y),
    "fit_gp": lambda X: rf.fit_gp(X, y, KERNEL, noise=0.1, learn=False).model,
}


def frame(library=pd, order=(0, 1, 2), names=NAMES):
    return library.DataFrame({names[j]: X[:, j] for j in order})


@every_library
@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_names_are_kept_and_used(library, fit):
    model, file = fit(frame(library)), io.BytesIO()
    model.save(file)
    expected = fit(X).predict(X)
    for each in model, rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model)):
        assert each.feature_names == NAMES and type(each.feature_names[0]) is str
        for query in X, frame(pd, (2, 0, 1)), frame(pl, (1, 0, 2)), frame().assign(label="spare"):
            assert_allclose(each.predict(query), expected, atol=1e-9)


@every_library
def test_other_names_are_refused(library):
    model, other = FITS["fit_exact"](frame()), frame(library, names=("bulk", "b", "age"))
    with pytest.raises(ValueError, match=r"X lacks the columns \['größe'\], and has \['b'\]"):
        model.predict(other)
    with pytest.raises(ValueError, match=r"X lacks the columns \['bulk'\]\."):
        model.predict(frame(library, (0, 2)))


def test_arrays_and_default_labels_go_by_position():
    named = FITS["fit_exact"](frame())
    for rows in X, pd.DataFrame(X), pd.DataFrame(X, columns=[0, 1, 2]):
        assert_array_equal(named.predict(rows), named.predict(X))
        model = FITS["fit_exact"](rows)
        assert model.feature_names is None
        assert_array_equal(model.predict(frame(pd, (2, 1, 0))), model.predict(X[:, ::-1]))


def test_names_that_cannot_be_matched_are_refused():
    for names in ["a", "a", "b"], "abc", ["a"]:
        for key in "feature_names", "target_names":
            with pytest.raises(ValueError, match=key):
                rf.KernelModel(KERNEL, X, X, **{key: names})
    with pytest.raises(ValueError, match=r"(?s)X has columns that share a name.*'a'"):
        FITS["fit_exact"](pd.DataFrame(X, columns=list("aab")))
    with pytest.raises(ValueError, match=r"default labels .* also the names \[2, 0, 1\]"):
        FITS["fit_exact"](pd.DataFrame(X)[[2, 0, 1]]).predict(pd.DataFrame(X))
    with pytest.raises(TypeError, match="X is a LazyFrame"):
        FITS["fit_exact"](frame(pl).lazy())


LABELS = {
    "integers": [10, 20, 30],
    "levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "mixed": ["1", 1, 0.5],
    "missing": [0.5, np.nan, 2.0],
    "dates": pd.date_range("2020-01-01", periods=3),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_files_and_pickles_keep_labels_of_any_type(labels):
    table = pd.DataFrame(X, columns=labels)
    turned, file = table.iloc[:, [2, 0, 1]], io.BytesIO()
    process = rf.fit_gp(table, np.sin(table), KERNEL, noise=0.1, learn=False)
    process.save(file)
    expected = process.updated(X, np.cos(X)).predict(X)
    for again in rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(process)):
        assert again.model.feature_names == again.model.target_names == process.model.target_names
        assert_allclose(again.updated(turned, np.cos(turned)).predict(turned), expected)


@pytest.mark.parametrize("kind", ["integers", "levels"])
def test_dask_frames_and_saved_estimators_keep_labels(kind):
    table = pd.DataFrame(X, columns=LABELS[kind])
    lazy, turned = (dd.from_pandas(t, 2) for t in (table, table.iloc[:, [2, 0, 1]]))
    centers, file = table.iloc[:4, ::-1], io.BytesIO()
    regressor = KernelRegressor(KERNEL, reg=1e-3, centers=centers, move_centers=False)
    regressor.fit(lazy, lazy).save(file)
    again, model = load(io.BytesIO(file.getvalue())), regressor.model_
    assert_array_equal(again.centers, X[:4])
    assert_allclose(again.predict(turned).compute(), model.predict(X))
    assert again.score(turned, turned) == pytest.approx(regressor.score(X, X))
    assert rf.certify(model, turned, turned) == rf.certify(model, lazy, lazy)
    assert_allclose(rf.matvec(KERNEL, lazy, centers, y[:4]).compute(), KERNEL(X, X[:4]) @ y[:4])


def test_a_conversion_keeps_the_names_that_scikit_learn_kept():
    for estimator in SVR(), KernelRidge(kernel="rbf"):
        model = from_estimator(estimator.fit(frame(), y))
        assert_allclose(model.predict(frame(pl, (2, 0, 1))), estimator.predict(frame()))


def test_every_call_that_meets_a_named_model():
    model, turned = FITS["fit_units"](frame()), frame(pd, (2, 0, 1))
    assert_array_equal(model.predict_gradient(turned), model.predict_gradient(X))
    assert rf.certify(model, turned, y) == rf.certify(model, X, y)
    lazy = dd.from_pandas(turned, npartitions=2)
    assert_allclose(model.predict(lazy).compute(), model.predict(X))
    fixed = {"reg": 1e-3, "move_centers": False}
    assert_array_equal(rf.fit_units(frame(), y, KERNEL, centers=turned[:3], **fixed).centers, X[:3])
    again = rf.fit_units(lazy, dd.from_pandas(pd.Series(y), 2), KERNEL, init=model, **fixed)
    assert again.feature_names == tuple(turned)
    assert_array_equal(again.centers, model.centers[:, [2, 0, 1]])
    with pytest.raises(ValueError, match="other has the feature_names"):
        model.rkhs_distance(again)


@pytest.mark.parametrize("n_units", [None, 5])
def test_a_gaussian_process(n_units):
    process, file = rf.fit_gp(frame(), y, KERNEL, learn=False, n_units=n_units), io.BytesIO()
    process.save(file)
    again, turned = rf.load(io.BytesIO(file.getvalue())), frame(pl, (2, 0, 1))
    assert_allclose(again.std(turned), process.std(X))
    more = again.updated(turned[:3], y[:3])
    assert_allclose(more.predict(turned), process.updated(X[:3], y[:3]).predict(X))
