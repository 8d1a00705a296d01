"""Dataframes whose rows Dask has moved. The rows that it started from give the right fit."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import rkhs_fast as rf
from rkhs_fast._data.validation import as_source

M, KERNEL, FEATURES = 400, rf.Gaussian(1.2), ["a", "b"]
_rng = np.random.default_rng(0)
X = _rng.normal(size=(M, 2))
Y, WEIGHT = np.sin(X[:, 0]) * X[:, 1], _rng.exponential(size=M)
ROWS = pd.DataFrame(X, columns=FEATURES).assign(
    y=Y, w=WEIGHT, g=_rng.integers(20, size=M), id=_rng.permutation(M)
)
GROUPS = pd.DataFrame({"g": range(20), "unused": 1.0})
CENTERS = X[:8].copy()
MODEL = rf.KernelModel(KERNEL, CENTERS, _rng.normal(size=8))

BY_ARRIVAL = {
    "shuffle": lambda t: t.shuffle("g"),
    "merge": lambda t: t.merge(dd.from_pandas(GROUPS, npartitions=3), on="g", broadcast=False),
    "set_index": lambda t: t.set_index("g"),
    "sort_values": lambda t: t.sort_values("g"),
    "groupby, split": lambda t: t.groupby("id").mean(split_out=3),
}
BY_CUT = {
    "broadcast": lambda t: t.merge(dd.from_pandas(GROUPS, npartitions=3), on="g", broadcast=True),
    "small merge": lambda t: dd.from_pandas(GROUPS, npartitions=1).merge(t, on="g"),
    "groupby": lambda t: t.groupby("id").mean(),
    "groupby, recut": lambda t: t.groupby("id").sum().repartition(npartitions=2),
}
MOVES = BY_ARRIVAL | BY_CUT
IN_PLACE = {
    "read": lambda t: t,
    "centred": lambda t: t.assign(a=t.a - 0 * t.a.mean()),
    "repartition": lambda t: t.repartition(npartitions=3),
    "concat": lambda t: dd.concat([t[t.g < 5], t[t.g >= 5]]),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    dd.from_pandas(ROWS, npartitions=8).to_parquet(folder)
    return dd.read_parquet(folder)


def fit(X, y, **options):
    fixed = {"reg": 1e-3, "centers": CENTERS, "move_centers": False}
    return rf.fit_units(X, y, KERNEL, **fixed | options)


def assert_right(X_lazy, y, weight=None):
    model = fit(X_lazy, y, sample_weight=weight)
    reference = fit(X, Y, sample_weight=None if weight is None else WEIGHT)
    np.testing.assert_allclose(model.weights, reference.weights, rtol=1e-9)


@pytest.mark.parametrize("move", MOVES)
def test_columns_of_one_dataframe_stay_paired(table, move):
    moved = MOVES[move](table)
    assert_right(moved[FEATURES], moved.y, moved.w)


def test_columns_of_two_shuffles_are_refused(table):
    grouped = table.groupby("id")
    with pytest.raises(ValueError, match="X and y may be in different orders"):
        fit(grouped[FEATURES].mean(split_out=2), grouped.y.mean(split_out=2))


@pytest.mark.parametrize("scheduler", ["sync", "processes", "executor"])
def test_every_local_scheduler(table, scheduler):
    moved = table.shuffle("g")
    # "processes" pickles every task and result, even for a pool of threads.
    with (
        ThreadPoolExecutor(2) as pool,
        dask.config.set(scheduler=pool if scheduler == "executor" else scheduler, pool=pool),
    ):
        assert_right(moved[FEATURES], moved.y)


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: rf.UnitObjective(X, y, KERNEL, reg=0.1).value(MODEL.weights, CENTERS),
        lambda X, y: rf.reg_path(X, y, KERNEL, [1e-3, 0.1], centers=CENTERS).loo_error,
        lambda X, y: rf.certify(MODEL, X, y, reg=0.1, effort="none").excess,
    ],
    ids=["UnitObjective", "reg_path", "certify"],
)
def test_every_call_that_takes_y(table, call):
    moved = table.set_index("g")
    np.testing.assert_allclose(call(moved[FEATURES], moved.y), call(X, Y), rtol=1e-6)
    with pytest.raises(ValueError, match="X and y may be in different orders"):
        call(moved[FEATURES].values, moved.y.values)


@pytest.mark.parametrize("move", MOVES)
def test_arrays_that_were_planned_apart_are_refused(table, move):
    moved = MOVES[move](table)
    for pair in [
        (moved[FEATURES].values, moved.y.values),
        (moved[FEATURES], moved.y.to_dask_array()),
        (moved[FEATURES], Y),
    ]:
        with pytest.raises(ValueError, match=r"X and y may be in different orders.*without \.val"):
            fit(*pair)
    with pytest.raises(ValueError, match="X and sample_weight may be in different orders"):
        fit(moved[FEATURES], moved.y, sample_weight=moved.w.values)


@pytest.mark.parametrize("move", ["shuffle", "groupby"])
def test_arrays_from_one_evaluation_are_accepted(table, move):
    moved = MOVES[move](table)
    both = moved[[*FEATURES, "y"]].to_dask_array(lengths=True)
    assert_right(both[:, :2], both[:, 2])
    kept = moved.persist()
    assert_right(kept[FEATURES].values, kept.y.values)
    assert_right(kept[FEATURES], kept.y.compute())


@pytest.mark.parametrize("step", IN_PLACE)
def test_arrays_whose_rows_never_moved_are_accepted(table, step):
    same = IN_PLACE[step](table)
    assert_right(same[FEATURES].values, same.y.values)


def test_an_index_means_the_same_row_in_every_pass(table):
    calls = itertools.count()

    def arrive(part):
        return part.sample(frac=1, random_state=next(calls))

    moved = table.shuffle("g").map_partitions(arrive, meta=ROWS)
    source, _ = as_source(moved[FEATURES], moved.y, KERNEL, moved.w * (moved.a > 0))
    first, second = (source.sample(50, np.random.default_rng(0)).rows.X for _ in range(2))
    assert np.array_equal(first, second)
    assert first[:, 0].min() > 0  # rows of weight 0 are never drawn


def test_shuffled_rows_are_on_disk_for_as_long_as_they_are_needed(table, tmp_path):
    moved = table.shuffle("g")
    with dask.config.set(temporary_directory=str(tmp_path)):
        E = rf.UnitObjective(moved[FEATURES], moved.y, KERNEL, reg=0.1)
    assert len(list(tmp_path.glob("rkhs_fast-*/*"))) == 8
    del E
    gc.collect()
    assert not list(tmp_path.glob("rkhs_fast-*"))


@pytest.mark.parametrize("move", BY_ARRIVAL)
def test_results_that_could_not_be_matched_to_their_rows_are_refused(table, move):
    points = MOVES[move](table)[FEATURES]
    calls = MODEL.predict, MODEL.predict_gradient, lambda X: rf.matvec(KERNEL, X, CENTERS, Y[:8])
    for call, X_lazy in itertools.product(calls, [points, points.values]):
        with pytest.raises(ValueError, match="map_partitions"):
            call(X_lazy)


@pytest.mark.parametrize("step", ["repartition", "concat", "merge", "broadcast", "shuffle"])
def test_predictions_become_a_column_in_map_partitions(table, step):
    moved = (MOVES | IN_PLACE)[step](table)
    found = moved.map_partitions(lambda part: part.assign(f=MODEL.predict(part[FEATURES])))
    errors = (found.f - found.y).compute()
    np.testing.assert_allclose(np.sort(errors), np.sort(MODEL.predict(X) - Y), atol=1e-13)
