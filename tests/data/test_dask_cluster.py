"""Dask data on a real cluster: two worker processes on loopback."""

import os
import signal
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream, wait
from threadpoolctl import threadpool_info

import rkhs_fast as rf
from rkhs_fast._data.validation import as_source
from rkhs_fast._runtime import config

KERNEL = rf.Gaussian(1.2)
_rng = da.random.default_rng(0)
LAZY_X = _rng.normal(size=(18_000, 3), chunks=(3000, 3))
LAZY_Y = np.sin(LAZY_X[:, 0]) + LAZY_X[:, 1:].prod(axis=1) + _rng.normal(size=18_000, chunks=3000)
X, Y = da.compute(LAZY_X, LAZY_Y, scheduler="sync")
CENTERS = X[:8].copy()


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        from benchmarks.large_data import two_workers
    with two_workers() as client:
        yield client


@pytest.fixture
def client(session):
    session.wait_for_workers(2, timeout=120)  # a killed worker is started again
    return session


def fit(X, y, **options):
    return rf.fit_units(
        X, y, KERNEL, **{"reg": 1e-3, "centers": CENTERS, "move_centers": False} | options
    )


def worker_pids(client):
    return set(client.run(os.getpid).values())


HOLDINGS = {
    "generated": lambda: (LAZY_X, LAZY_Y),
    "persisted": lambda: (LAZY_X.persist(), LAZY_Y.persist()),
    "in the graph": lambda: (da.from_array(X, chunks=((1, 0, 9000, 8999), 2)), Y),
    "cut differently": lambda: (LAZY_X, da.from_array(Y, chunks=7000)),
    "of unknown size": lambda: (LAZY_X[np.isfinite(LAZY_Y)], LAZY_Y[np.isfinite(LAZY_Y)]),
}


@pytest.mark.parametrize("holding", HOLDINGS)
def test_the_fit_is_that_in_memory(client, holding):
    weight = np.arange(len(X)) % 3
    options = {"sample_weight": weight, "intercept": True}
    model, reference = fit(*HOLDINGS[holding](), **options), fit(X, Y, **options)
    np.testing.assert_allclose(model.weights, reference.weights, rtol=1e-10)
    assert model.info.objective == pytest.approx(reference.info.objective, rel=1e-12)


def test_centers_and_reg_are_chosen_and_the_result_is_certified(client):
    options = {"centers": "pivoted", "n_units": 8, "reg": "auto"}
    model, reference = fit(LAZY_X, LAZY_Y, **options), fit(X, Y, **options)
    assert np.array_equal(model.centers, reference.centers)
    np.testing.assert_allclose(model.weights, reference.weights, rtol=1e-6)
    proof = rf.certify(model, LAZY_X, LAZY_Y)
    assert proof.excess == pytest.approx(rf.certify(model, X, Y, effort="none").excess, rel=1e-5)


@pytest.mark.parametrize("step", ["shuffle", "merge", "set_index"])
def test_rows_that_workers_exchange_stay_paired_and_in_one_order(client, step, tmp_path):
    rows = pd.DataFrame(X, columns=list("abc")).assign(y=Y, g=np.arange(len(X)) % 50)
    dd.from_pandas(rows, npartitions=4).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    groups = dd.from_pandas(pd.DataFrame({"g": range(50)}), npartitions=2)
    if step == "merge":
        table = table.merge(groups, on="g", broadcast=False)
    else:
        table = getattr(table, step)("g")
    E = rf.UnitObjective(table[list("abc")], table.y, KERNEL, reg=1e-3)
    with get_task_stream(client) as stream:
        model = E.solve(CENTERS)
    assert {task["key"][0].split("-")[0] for task in stream.data} == {"rkhs_chunk", "rkhs_merge"}
    np.testing.assert_allclose(model.weights, fit(X, Y).weights, rtol=1e-9)
    with pytest.raises(ValueError, match="X and y may be in different orders"):
        fit(table[list("abc")].values, table.y.values)
    with pytest.raises(ValueError, match="map_partitions"):
        model.predict(table[list("abc")].values)
    table = table.persist()
    model = fit(table[list("abc")].values, table.y.values)
    np.testing.assert_allclose(model.weights, fit(X, Y).weights, rtol=1e-9)


def test_an_array_that_workers_recut_keeps_its_order(client):
    recut = LAZY_X.rechunk((4500, 3), method="p2p")
    np.testing.assert_allclose(fit(recut, Y).weights, fit(X, Y).weights, rtol=1e-9)


@pytest.mark.parametrize("d", [3, 18_000], ids=["small arguments", "centres above 1 MB"])
def test_the_cluster_gives_the_bits_of_local_threads(client, d):
    A = da.random.default_rng(1).normal(size=(60, d), chunks=(10, d)) / np.sqrt(d)
    options = {"loss": rf.losses.Huber(1.0), "centers": A[:8].compute()}
    remote = fit(A, Y[:60], **options)
    with dask.config.set(scheduler="threads"):
        local = fit(A, Y[:60], **options)
    assert np.array_equal(remote.weights, local.weights)


def test_only_partial_sums_leave_their_task(client):
    with get_task_stream(client) as stream:
        fit(LAZY_X, LAZY_Y)
    assert {task["key"][0].split("-")[0] for task in stream.data} == {"rkhs_chunk", "rkhs_merge"}
    assert max(task["nbytes"] for task in stream.data) < 3000 * 8 / 4


def test_tasks_run_in_the_workers_on_one_thread_each(client):
    def look(rows):
        blas = {i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"}
        return [(os.getpid(), config.n_threads(), blas)]

    source, _ = as_source(LAZY_X, LAZY_Y, KERNEL, None, keep=False)
    with rf.config_context(n_threads=64):
        seen = source.sum(look)
    assert [limits for _, *limits in seen] == [[1, {1}]] * 6
    assert {pid for pid, *_ in seen} <= worker_pids(client)


def test_predictions_stay_on_the_workers(client):
    model = rf.KernelModel(KERNEL, CENTERS, np.arange(8.0), 0.5)
    f = model.predict(LAZY_X).persist()
    assert len(client.futures_of(f)) == 6
    np.testing.assert_allclose(f.compute(), model.predict(X), atol=1e-13)


def test_a_workers_error_names_the_place(client):
    bad = da.where(da.arange(len(Y), chunks=3000) >= 12_345, np.nan, LAZY_Y)
    with pytest.raises(ValueError, match=r"y\[12345\] is NaN"):
        fit(LAZY_X, bad)


def test_a_stopped_fit_is_saved_and_resumed(client, tmp_path):
    def stop_at(count):
        return {"move_centers": True, "callback": lambda state: state.n_iter == count}

    data = da.compute(LAZY_X[::12], LAZY_Y[::12])
    lazy = LAZY_X[::12].rechunk(750).persist(), LAZY_Y[::12].rechunk(750).persist()
    stopped = fit(*lazy, **stop_at(3))
    assert stopped.info.stop_reason == "callback"
    stopped.save(tmp_path / "model.npz")
    options = {"centers": "auto", "init": rf.load(tmp_path / "model.npz"), **stop_at(3)}
    resumed = fit(*lazy, **options)
    assert max(resumed.info.history) <= stopped.info.objective * (1 + 1e-12)
    assert resumed.info.objective < stopped.info.objective < stopped.info.history[0]
    assert resumed.info.objective == pytest.approx(fit(*data, **options).info.objective, rel=1e-6)


def test_losing_a_worker_and_the_chunks_that_it_held(client):
    lazy_X, y = LAZY_X.persist(), LAZY_Y.persist()
    wait([lazy_X, y])
    expected = fit(lazy_X, y, loss=rf.losses.Huber(1.0))
    held = client.has_what()
    victim = client.run(os.getpid)[max(held, key=lambda address: len(held[address]))]

    def kill(state):
        if state.n_iter == 1:
            os.kill(victim, signal.SIGKILL)

    model = fit(lazy_X, y, loss=rf.losses.Huber(1.0), callback=kill)
    assert model.info.n_iter > 1
    assert victim not in worker_pids(client)
    assert np.array_equal(model.weights, expected.weights)


def test_losing_a_worker_in_the_middle_of_a_pass(client, tmp_path):
    visits = tmp_path / "visits"

    def fatal_in_the_second_pass(chunk, block_id=None):
        if block_id[0] == 3:
            with visits.open("a") as file:
                print(os.getpid(), file=file)
            if len(visits.read_text().split()) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    model = fit(LAZY_X.map_blocks(fatal_in_the_second_pass, meta=X), LAZY_Y)
    assert int(visits.read_text().split()[1]) not in worker_pids(client)
    assert np.array_equal(model.weights, fit(LAZY_X, LAZY_Y).weights)
