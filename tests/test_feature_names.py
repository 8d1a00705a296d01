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

import rkhs_fast as rf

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
def test_other_names_are_read_by_position_with_a_warning(library):
    model, other = FITS["fit_exact"](frame()), frame(library, names=("bulk", "b", "age"))
    with pytest.warns(
        UserWarning, match=r"\['bulk', 'b', 'age'\].*\['age', 'bulk', 'größe'\]"
    ) as seen:
        assert_array_equal(model.predict(other), model.predict(X))
    assert seen[0].filename == __file__
    with pytest.raises(ValueError, match=r"X has 2 features.*\['bulk'\]"):
        model.predict(frame(library, (0, 2)))


def test_without_distinct_strings_there_are_no_names():
    for rows in X, pd.DataFrame(X), pd.DataFrame(X, columns=list("aab")):
        model = FITS["fit_exact"](rows)
        assert model.feature_names is None
        assert_array_equal(model.predict(frame(pd, (2, 1, 0))), model.predict(X[:, ::-1]))
    for names in ["a", "a", "b"], "abc", [1, 2, 3], ["a"]:
        with pytest.raises(ValueError, match="feature_names"):
            rf.KernelModel(KERNEL, X, y, feature_names=names)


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
    with pytest.raises(ValueError, match="other has the features"):
        model.rkhs_distance(again)


@pytest.mark.parametrize("n_units", [None, 5])
def test_a_gaussian_process(n_units):
    process, file = rf.fit_gp(frame(), y, KERNEL, learn=False, n_units=n_units), io.BytesIO()
    process.save(file)
    again, turned = rf.load(io.BytesIO(file.getvalue())), frame(pl, (2, 0, 1))
    assert_allclose(again.std(turned), process.std(X))
    more = again.updated(turned[:3], y[:3])
    assert_allclose(more.predict(turned), process.updated(X[:3], y[:3]).predict(X))
