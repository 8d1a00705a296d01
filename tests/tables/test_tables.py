"""Raw tables in the estimators: each kind of column, in each library, and new data."""

import datetime
import io
import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DoubleTensorType, Int64TensorType, StringTensorType
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import rkhs_fast as rf
import rkhs_fast.plot
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor, TableEncoder, load

SIZES, NOISE = ["small", "medium", "large"], 0.1
ODD = 'pr$ce_{ "in" $, \\n'


def rmse(f, y):
    return float(np.sqrt(np.mean((np.asarray(f) - np.asarray(y)) ** 2)))


def make_table(m, seed):
    """A table with a column of each kind, and a target that depends on most of them."""
    rng = np.random.default_rng(seed)
    x, town, size, day = rng.normal(size=m), *(rng.integers(n, size=m) for n in (12, 3, 300))
    age, member, wait = rng.integers(20, 70, m), rng.random(m) < 0.5, rng.integers(9000, size=m)
    gap = rng.random((3, m)) < 0.1
    start = pd.Timestamp("2021-01-04 09:00", tz="Europe/Paris")
    frame = pd.DataFrame(
        {
            "id": [f"row-{seed}-{i}" for i in range(m)],
            ODD: x,
            "town": np.where(gap[0], None, [f"t${n}$ é" for n in town]),
            "size": pd.Categorical.from_codes(size, SIZES, ordered=True),
            "age": pd.Series(age, dtype="Int64").mask(gap[1]),
            "member": pd.Series(member, dtype="boolean"),
            "day": pd.Series(start + pd.to_timedelta(day, "D")).mask(gap[2]),
            "wait": pd.to_timedelta(wait, "s"),
            "note": [f"this is note {n}" for n in rng.integers(2 * m, size=m)],
        }
    )
    f = np.sin(x) + np.where(gap[0], 1, np.cos(3 * town)) + size / 2 + member + gap[1]
    f += wait / 9000 + np.where(gap[2], 0.5, day / 300)
    return frame, f + NOISE * rng.normal(size=m)


(X, Y), (Q, YQ) = make_table(500, 0), make_table(200, 1)


@pytest.fixture(scope="module")
def fitted():
    return KernelRegressor().fit(X, Y)


def in_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def in_polars(frame):
    table = pl.from_arrow(in_arrow(frame))
    return table.with_columns(pl.col("size").cast(pl.String).cast(pl.Enum(SIZES)))


FORMS = {
    "polars": in_polars,
    "arrow": in_arrow,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
}


def test_a_raw_table_is_learned_and_left_as_it_was(fitted):
    assert rmse(fitted.predict(Q), YQ) < 2 * NOISE
    assert fitted.ignored_columns_ == ["id", "note"]
    pd.testing.assert_frame_equal(X, make_table(500, 0)[0])


@pytest.mark.parametrize("options", [{"method": "local"}, {"n_units": 40}], ids=str)
def test_local_and_small_models_take_it(options):
    assert rmse(KernelRegressor(**options).fit(X, Y).predict(Q), YQ) < 2.5 * NOISE


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_library_gives_the_same_fit_and_predictions(fitted, form):
    assert_allclose(np.asarray(fitted.predict(form(Q))), fitted.predict(Q), atol=1e-9)
    assert_allclose(KernelRegressor().fit(form(X), Y).predict(Q), fitted.predict(Q), atol=1e-6)


def test_a_column_may_come_in_another_form(fitted):
    other = Q.astype({"size": object, "town": "category", "age": float, "member": int})
    other["day"] = Q["day"].dt.tz_convert("Asia/Tokyo")
    assert_allclose(fitted.predict(other), fitted.predict(Q), atol=1e-9)


def test_new_levels_new_gaps_and_later_dates_cost_only_their_own_effects(fitted):
    later = Q["day"] + pd.Timedelta(days=7000)
    for change in {"town": "new"}, {ODD: np.nan}, {"size": None}, {"day": later}, {"wait": None}:
        assert rmse(fitted.predict(Q.assign(**change)), YQ) < 0.8 < 0.7 * YQ.std()


@pytest.mark.parametrize("form", [pd.Categorical, lambda ids: [f"{n:05}" for n in ids]])
def test_codes_are_not_read_as_numbers(form, rng):
    ids, effects = rng.integers(300, size=4000), rng.normal(size=300)
    frame = pd.DataFrame({"code": form(ids), "x": rng.normal(size=4000)})
    y = effects[ids] + np.sin(frame["x"]) + 0.2 * rng.normal(size=4000)
    fitted = KernelRegressor().fit(frame[:3000], y[:3000])
    assert rmse(fitted.predict(frame[3000:]), y[3000:]) < 0.25
    as_numbers = frame[3000:].assign(code=ids[3000:])
    assert_allclose(fitted.predict(as_numbers), fitted.predict(frame[3000:]))


@pytest.mark.parametrize("digits", [1, 6])
def test_a_measurement_in_text_is_read_as_one(digits, rng):
    x = rng.uniform(-9, 9, 400).round(digits)
    frame = pd.DataFrame({"x": ["NA", *map(str, x[1:])]})
    y = np.sin(x) + NOISE * rng.normal(size=400)
    fitted = KernelRegressor().fit(frame[:300], y[:300])
    assert rmse(fitted.predict(frame[300:]), y[300:]) < 1.4 * NOISE


def test_a_category_that_acts_only_with_another_column_is_kept(rng):
    kind, x = rng.integers(12, size=900), rng.normal(size=900)
    frame, y = pd.DataFrame({"kind": pd.Categorical(kind), "x": x}), x * (-1) ** kind
    assert rmse(KernelRegressor().fit(frame[:700], y[:700]).predict(frame[700:]), y[700:]) < 0.3


def test_arrays_and_lists_may_have_gaps_and_text(rng):
    A = rng.normal(size=(200, 2))
    y = A[:, 0] + 3 * (gaps := rng.random(200) < 0.2)
    A[gaps, 1] = np.nan
    rows = [[a, None if b != b else b] for a, b in A]
    fitted = KernelRegressor().fit(A, y)
    assert rmse(fitted.predict(rows), y) < 0.01
    worded = [[a, "gap" if gap else "full"] for a, gap in zip(A[:, 0], gaps, strict=True)]
    assert rmse(KernelRegressor().fit(worded, y).predict(worded), y) < 0.01


def test_finite_numbers_pass_through_untouched(rng):
    A = rng.normal(size=(9, 2)).astype(np.float32)
    encoder = TableEncoder()
    assert encoder.fit_transform(A) is A and encoder.transform(A) is A


@pytest.mark.parametrize(
    ("cells", "fault"),
    [
        ([1.0, np.inf], "must be finite"),
        ([1.0, "one"], "mixes float and str"),
        ([[1], [2]], "holds a list"),
        ([datetime.datetime(2020, 1, 1), pd.Timestamp(0, tz="UTC")], "mixes dates"),
    ],
)
def test_a_bad_column_is_named(cells, fault):
    with pytest.raises((ValueError, TypeError), match=f"column 'bad' {fault}"):
        KernelRegressor().fit(X.assign(bad=cells * 250), Y)


def test_other_faults_are_named(fitted):
    with pytest.raises(ValueError, match="'price'"):
        KernelRegressor().fit(X, pd.Series(Y, name="price").mask(X["age"].isna()))
    with pytest.raises(ValueError, match="'kind'"):
        KernelClassifier().fit(X, X["town"].rename("kind"))
    with pytest.raises(ValueError, match="'age' held numbers in the fit"):
        fitted.predict(Q.assign(age="old"))
    with pytest.raises(ValueError, match=r"no column.*'id', 'note'"):
        KernelRegressor().fit(X[["id", "note"]], Y)


def test_files_and_pickles_take_the_raw_columns(fitted):
    fitted.save(file := io.BytesIO())
    for again in load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(fitted)):
        assert_array_equal(again.predict(Q, return_std=True), fitted.predict(Q, return_std=True))
        assert again.ignored_columns_ == fitted.ignored_columns_


def onnx_columns(frame):
    """Each column as ONNX takes it."""
    for name, column in frame.items():
        if column.dtype.kind in "Mm":
            column = column - pd.Timestamp(0, tz="UTC") if column.dtype.kind == "M" else column
            yield name, column.dt.total_seconds().to_numpy()[:, None]
        elif column.dtype.kind in "fib":
            yield name, column.to_numpy(float, na_value=np.nan)[:, None]
        else:
            yield name, column.astype(object).fillna("").to_numpy()[:, None]


def run_onnx(estimator, columns):
    kinds = {"O": StringTensorType, "f": DoubleTensorType, "i": Int64TensorType}
    types = [(name, kinds[a.dtype.kind]([None, a.shape[1]])) for name, a in columns.items()]
    graph = to_onnx(estimator, initial_types=types)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, columns.values(), strict=True)))[-1]


def test_onnx_takes_the_raw_columns_in_any_order(fitted):
    new = Q.assign(town=["new", *Q["town"][1:]], day=Q["day"] + pd.Timedelta(days=900, hours=14))
    for frame in Q, new, Q.iloc[:, :0:-1]:
        whole = new if frame is new else Q
        found = run_onnx(fitted, dict(onnx_columns(frame)))
        assert_allclose(found[:, 0], fitted.predict(whole), atol=1e-8)
    with pytest.raises(ValueError, match=r"lack the columns \['age'\]"):
        run_onnx(fitted, dict(onnx_columns(Q.drop(columns="age"))))


def test_onnx_takes_classifiers_pipelines_codes_and_gaps(rng):
    classifier = KernelClassifier(method="local").fit(X, np.where(np.median(Y) < Y, "high", "low"))
    found = run_onnx(classifier, dict(onnx_columns(Q)))
    assert_allclose(found, classifier.predict_proba(Q), atol=1e-8)
    pipeline = make_pipeline(TableEncoder(), Ridge()).fit(X, Y)
    assert_allclose(run_onnx(pipeline, dict(onnx_columns(Q)))[:, 0], pipeline.predict(Q), atol=1e-8)

    codes = rng.integers(20, size=(200, 1))
    frame = pd.DataFrame({"a": pd.Categorical(codes[:, 0]), "b": (codes[::-1, 0] / 4).astype(str)})
    fitted = KernelRegressor().fit(frame, np.sin(codes + codes[::-1] / 4)[:, 0])
    new = pd.DataFrame({"a": [3, 77, 19], "b": ["", "0.3", "1.25"]})
    found = run_onnx(fitted, {name: new[[name]].to_numpy() for name in new})
    assert_allclose(found[:, 0], fitted.predict(new), atol=1e-8)

    whole = rng.normal(size=(60, 2))
    gappy = np.where(whole > 1, np.nan, whole)
    for A in whole, gappy:
        fitted = KernelRegressor(rf.Gaussian()).fit(A, whole.sum(axis=1))
        assert_allclose(run_onnx(fitted, {"X": gappy})[:, 0], fitted.predict(gappy), atol=1e-8)


def test_importances_and_effects_are_by_the_callers_columns(fitted):
    shares = dict(zip(X, fitted.feature_importances_, strict=True))
    assert shares["id"] == shares["note"] == 0 and sum(shares.values()) == pytest.approx(1)
    assert shares["town"] > shares["wait"] > 0
    bars = rf.plot.feature_importances(fitted, Q)
    assert {label.get_text() for label in bars.get_yticklabels()} == set(X)
    plots = {name: rf.plot.effect(fitted, Q, name) for name in (ODD, "size", "town", "day")}
    for ax in bars, *plots.values():
        ax.figure.canvas.draw()  # which fails if a name is read as mathematics
    x, f = plots[ODD].lines[0].get_xydata().T
    assert np.std(f - np.sin(x)) < NOISE
    band = plots[ODD].collections[0].get_paths()[0].vertices
    assert 2 * NOISE < np.ptp(band[band[:, 0] == x[20], 1]) < 9 * NOISE
    assert [label.get_text() for label in plots["size"].get_xticklabels()] == SIZES
    assert_allclose(np.diff(plots["size"].lines[0].get_ydata()), 0.5, atol=NOISE)
    chances = rf.plot.effect(KernelClassifier().fit(X, np.median(Y) < Y), Q, "member")
    assert 0 < chances.lines[0].get_ydata()[0] < 0.5 < chances.lines[0].get_ydata()[1] < 1
    plt.close("all")


@pytest.mark.parametrize("count", [20, 40])
def test_each_level_may_have_a_slope_of_its_own(count, rng):
    kind, x, (level, slope) = (
        rng.integers(count, size=2000),
        rng.normal(size=2000),
        rng.normal(size=(2, count)),
    )
    frame, f = (
        pd.DataFrame({"kind": pd.Categorical(kind), "x": x}),
        level[kind] + 2 * slope[kind] * x,
    )
    fitted = KernelRegressor().fit(frame[:800], f[:800] + 0.3 * rng.normal(size=800))
    assert rmse(fitted.predict(frame[800:]), f[800:]) < 0.2 * f.std()


def test_a_level_is_known_however_it_is_spelt(rng):
    k = rng.integers(4, size=200)
    padded, flags = np.char.zfill(k.astype(str), 2), k > 1
    for y, forms in [
        (k**2 % 5, [pd.Categorical(k), pd.Categorical(1.0 * k), (1.0 * k).astype(str), padded]),
        (1.0 * flags, [flags, flags.astype(str), pd.Categorical(flags)]),
    ]:
        for form in forms:
            fitted = KernelRegressor().fit(pd.DataFrame({"c": form}), y)
            assert all(rmse(fitted.predict(pd.DataFrame({"c": new})), y) < 0.01 for new in forms)
    codes = pd.DataFrame({"c": 10**17 + k})
    with pytest.raises(ValueError, match=r"'c' has the levels .* pass it as text"):
        KernelRegressor().fit(codes.astype(str), k).predict(codes)


def test_text_as_files_give_it(rng):
    x, day = rng.normal(size=300), rng.permutation(300)
    frame = pd.DataFrame(
        {
            "id": [f"{n:06}" for n in range(300)],
            "row": np.arange(1, 301).astype(str),
            "x": ["#N/A", *map(str, x[1:])],
            "day": (np.datetime64("2024-01-01") + day).astype(str),
        }
    )
    fitted = KernelRegressor().fit(frame[:200], (y := x + day / 100)[:200])
    assert fitted.ignored_columns_ == ["id", "row"]
    assert rmse(fitted.predict(frame[200:]), y[200:]) < NOISE
    with pytest.raises(ValueError, match="'x' must be finite"):
        KernelRegressor().fit(frame.replace("#N/A", "inf"), y)
    with pytest.raises(ValueError, match=r"y\[2\] is NaN"):
        KernelClassifier().fit(frame, ["a", "b", np.nan] * 100)


def test_rarer_types_of_column():
    days = pd.date_range("2024-01-01", periods=20)
    zone = datetime.timezone(datetime.timedelta(hours=-8), "PST")
    frame = pd.DataFrame(
        {"a": days.tz_localize(zone), "b": days.tz_localize("dateutil/Europe/London")}
    )
    assert_allclose(np.diff(TableEncoder().fit_transform(frame)[:, 0]), 1)
    assert TableEncoder().fit(frame).ignored_columns_ == []
    far = pa.table({"a": [datetime.date(1970, 1, 2), datetime.date(9999, 12, 31)]})
    assert TableEncoder().fit_transform(far)[:, 0].tolist() == [1, 2932896]
    backed = in_arrow(X[["size"]]).to_pandas(types_mapper=pd.ArrowDtype)
    assert_array_equal(TableEncoder().fit_transform(backed)[:, 0], X["size"].cat.codes)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_small_dask_frame_of_numbers(gaps):
    frame = pd.DataFrame({"x": X[ODD].mask(X["age"].isna() & gaps), "y": Y})
    lazy = dd.from_pandas(frame, npartitions=3)
    found = KernelRegressor().fit(lazy[["x"]], lazy["y"]).predict(lazy[["x"]]).compute()
    assert_allclose(found, KernelRegressor().fit(frame[["x"]], Y).predict(frame[["x"]]))
    with pytest.raises(TypeError, match="map_partitions"):
        TableEncoder().fit(lazy)
