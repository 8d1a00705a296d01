"""Dask data on local threads. The same fit in memory is the reference."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from calls import python
from dask.callbacks import Callback
from scipy import sparse
from threadpoolctl import threadpool_info

import rkhs_fast as rf
from rkhs_fast._data.rows import moments
from rkhs_fast._data.validation import as_source
from rkhs_fast._runtime import config, threads

M, KERNEL = 600, rf.Gaussian(1.2)
_rng = np.random.default_rng(0)
X = _rng.normal(size=(M, 3))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.1 * _rng.normal(size=M)
WEIGHT = _rng.exponential(size=M)
CENTERS = X[:10].copy()
MODEL = rf.KernelModel(KERNEL, CENTERS, _rng.normal(size=10), 0.5)
UNEVEN = (0, 1, 250, 0, 0, 49, 100, 200, 0)


def lazy(array, rows=200, columns=-1):
    return da.from_array(array, chunks=(rows, columns)[: array.ndim])


def untouchable(array):
    def fail(chunk):
        raise AssertionError("a chunk was computed")

    return lazy(array).map_blocks(fail, meta=array)


def fit(X, y, **options):
    fixed = {"reg": 1e-3, "centers": CENTERS, "move_centers": False, "intercept": True}
    return rf.fit_units(X, y, options.pop("kernel", KERNEL), **fixed | options)


def assert_same(model, reference, tol=1e-10):
    assert type(model.centers) is type(model.weights) is np.ndarray
    np.testing.assert_allclose(model.predict(X), reference.predict(X), rtol=0, atol=tol)
    assert model.info.objective == pytest.approx(reference.info.objective, rel=tol)


def changed(array, *entries):
    array = array.copy()
    for place, value in entries:
        array[place] = value
    return array


def frame():
    table = pd.DataFrame(X, columns=list("abc")).assign(y=Y, w=WEIGHT)
    return dd.from_pandas(table, npartitions=3)


LAYOUTS = {
    "one chunk": lambda: (lazy(X, -1), lazy(Y, -1), lazy(WEIGHT, -1)),
    "many chunks": lambda: (lazy(X, 29), lazy(Y, 29), lazy(WEIGHT, 29)),
    "unequal and empty": lambda: (lazy(X, UNEVEN), lazy(Y, UNEVEN), lazy(WEIGHT, UNEVEN)),
    "cut differently": lambda: (lazy(X, UNEVEN), lazy(Y, 77), lazy(WEIGHT, UNEVEN[::-1])),
    "cut by columns": lambda: (lazy(X, 250, 2), lazy(Y), lazy(WEIGHT)),
    "beside NumPy": lambda: (lazy(X, UNEVEN), Y, list(WEIGHT)),
    "objects": lambda: (lazy(X.astype(object)), lazy(Y.astype(object)), lazy(WEIGHT)),
    "big-endian": lambda: (lazy(np.asfortranarray(X.astype(">f8"))), Y.astype(">f8"), WEIGHT),
    "dataframe": lambda: (frame()[list("abc")], frame().y, frame().w),
    "dataframe beside NumPy": lambda: (frame()[list("abc")], Y, lazy(WEIGHT, 77)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_fit_in_memory(layout):
    lazy_X, y, weight = LAYOUTS[layout]()
    assert_same(fit(lazy_X, y, sample_weight=weight), fit(X, Y, sample_weight=WEIGHT))


def test_chunks_of_unknown_size_are_counted_without_changing_the_callers_arrays():
    kept = (X[:, 0] > 0) & (np.arange(M) // 200 != 1)
    lazy_X, y = lazy(X, 200, 2)[lazy(kept)], lazy(Y, 150)[lazy(kept, 150)]
    assert_same(fit(lazy_X, y), fit(X[kept], Y[kept]))
    assert np.isnan(lazy_X.shape[0])


def test_a_pass_needs_no_fusion():
    with dask.config.set({"optimization.fuse.active": False}):
        assert_same(fit(lazy(X) * 2 / 2, lazy(Y, 77)), fit(X, Y))


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("square", np.c_[Y, 1e3 + Y**2]),
        (rf.losses.Huber(0.3), Y),
        ("logistic", np.sign(Y)),
        ("softmax", np.eye(3)[np.digitize(Y, [-0.4, 0.4])]),
        ("absolute", Y),
        ("hinge", np.sign(Y)),
        (rf.losses.Quantile(0.8), Y),
        (rf.losses.EpsilonInsensitive(0.1), Y),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else str(value),
)
def test_every_loss(loss, y):
    options = {"loss": loss, "sample_weight": WEIGHT}
    model, reference = fit(lazy(X, 350), lazy(y, 350, 1), **options), fit(X, y, **options)
    # Newton's preconditioner samples each chunk, and E is flat to second order at its minimum.
    assert_same(model, reference, 1e-5 if loss == "softmax" else 1e-6)
    assert model.info.objective == pytest.approx(reference.info.objective, rel=1e-11)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["equal", "weighted"])
@pytest.mark.parametrize(
    "options",
    [
        {"centers": "greedy", "n_units": 8},
        {"centers": "pivoted", "n_units": 8},
        {"centers": "kmeans", "n_units": 8},
        {"centers": "uniform", "n_units": 8},
        {"reg": "auto"},
        {"max_norm": 0.5},
    ],
    ids=str,
)
def test_choices_are_those_made_in_memory(options, weight):
    model = fit(lazy(X, UNEVEN), Y, sample_weight=weight, **options)
    reference = fit(X, Y, sample_weight=weight, **options)
    assert_same(model, reference, 1e-7)
    assert model.info.effective_reg == pytest.approx(reference.info.effective_reg, rel=1e-6)
    if "centers" in options:
        assert np.array_equal(model.centers, X[model.info.center_indices])


@pytest.mark.parametrize(
    "options", [{}, {"learn_scale": True}, {"learn_scale": True, "move_centers": False}], ids=str
)
def test_centers_move_and_scales_are_learned(options):
    options = {"move_centers": True, "callback": lambda state: state.n_iter == 4} | options
    model = fit(lazy(X, 350), lazy(Y, 350), **options)
    assert_same(model, fit(X, Y, **options), 1e-6)
    assert model.info.objective < 0.98 * fit(X, Y).info.objective


@pytest.mark.parametrize(("loss", "y"), [("square", Y), ("logistic", np.sign(Y))], ids=["a", "b"])
def test_the_certificate_without_products(loss, y):
    model = fit(X, y, loss=loss)
    proof = rf.certify(model, lazy(X, 350), lazy(y, 350))
    assert proof.excess == pytest.approx(rf.certify(model, X, y, effort="none").excess, rel=1e-5)
    best = fit(X, y, loss=loss, centers=X[:300])
    assert model.info.objective - best.info.objective <= proof.excess < model.info.objective


@pytest.mark.parametrize(
    ("loss", "y"), [("hinge", np.sign(Y)), ("softmax", np.c_[Y > 0, Y <= 0])], ids=["a", "b"]
)
def test_all_that_a_moving_fit_sends_and_returns_can_be_pickled(loss, y):
    options = {"loss": loss, "move_centers": True, "callback": lambda state: state.n_iter == 2}
    # This scheduler pickles every task and result, even for a pool of threads.
    with ThreadPoolExecutor(1) as pool, dask.config.set(scheduler="processes", pool=pool):
        model = fit(lazy(X, -1), y, **options)
    assert_same(model, fit(X, y, **options), 1e-5)


def test_reg_path_with_centers():
    regs = [1e-5, 1e-3, 1e-1]
    path = rf.reg_path(lazy(X), lazy(Y), KERNEL, regs, centers=CENTERS)
    reference = rf.reg_path(X, Y, KERNEL, regs, centers=CENTERS)
    np.testing.assert_allclose(path.loo_error, reference.loo_error, rtol=1e-10)
    assert_same(path.model(), reference.model())


def test_the_objective_and_its_gradients():
    y, X32 = Y.copy(), X.astype(np.float32)
    E = rf.UnitObjective(lazy(X32, UNEVEN), y, KERNEL, reg=0.1, sample_weight=lazy(WEIGHT))
    reference = rf.UnitObjective(X32, Y, KERNEL, reg=0.1, sample_weight=WEIGHT)
    y[:] = 0
    at = {"wrt": ("weights", "centers", "intercept", "length_scale"), "length_scale": [1, 2, 3]}
    found, expected = (e.value_and_grad(MODEL.weights, CENTERS, **at) for e in (E, reference))
    for name in ("value", *(f"d_{name}" for name in at["wrt"])):
        value = getattr(expected, name)
        np.testing.assert_allclose(getattr(found, name), value, rtol=1e-11, atol=1e-14)
    assert_same(E.solve(CENTERS), reference.solve(CENTERS))


def test_sums_do_not_depend_on_the_threads_or_on_which_chunk_ends_first():
    def late(chunk, block_id=None):
        time.sleep(0.02 * (block_id[0] in (0, 5)))
        return chunk

    E = rf.UnitObjective(lazy(X, 29).map_blocks(late, meta=X), Y, KERNEL, reg=0.1)
    results = []
    for scheduler, n_threads in [("sync", 1), ("threads", 1), ("threads", 4)]:
        with dask.config.set(scheduler=scheduler), rf.config_context(n_threads=n_threads):
            results.append(E.value_and_grad(MODEL.weights, CENTERS).d_centers)
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("chunks", "n_threads", "each"), [(12, 3, 1), (2, 6, 3), (12, 1, 1)])
def test_threads_are_not_oversubscribed(chunks, n_threads, each):
    seen = []

    def look(rows):
        time.sleep(0.005)
        blas = {i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"}
        seen.append((threading.get_ident(), config.n_threads(), blas))
        return 0

    source, _ = as_source(lazy(X, M // chunks), Y, KERNEL, None, keep=False)
    before = threadpool_info()
    with rf.config_context(n_threads=n_threads):
        source.sum(look)
    assert [limits for _, *limits in seen] == [[each, {1}]] * chunks
    assert len({thread for thread, *_ in seen}) * each <= n_threads
    assert threadpool_info() == before


@pytest.mark.parametrize(("chunks", "each"), [(1, 32), (4, 8), (40, 1)])
def test_the_more_chunks_the_fewer_tasks_in_each_whatever_thread_asks(chunks, each):
    def count_tasks(rows):
        def count(_):
            time.sleep(0.001)
            return [len(threads.split(1024, 1e6))]

        return threads.add_up(count, range(4))

    source, _ = as_source(lazy(X, M // chunks), Y, KERNEL, None)
    with rf.config_context(n_threads=8):
        assert source.sum(count_tasks) == [each] * 4 * chunks


def test_a_custom_kernel_runs_in_one_thread_at_a_time():
    busy = threading.Lock()

    def function(A, B):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        K = KERNEL(X[A[:, 0].astype(int)], X[B[:, 0].astype(int)])
        busy.release()
        return K

    names = np.arange(M).astype(str)[:, None]
    with rf.config_context(n_threads=4):
        model = fit(lazy(names, 100), Y, kernel=rf.CustomKernel(function), centers=names[:10])
    f = model.predict(lazy(names, 100)).compute(num_workers=4)
    np.testing.assert_allclose(f, fit(X, Y).predict(X), atol=1e-10)
    with pytest.raises(ValueError, match="eigenvalue"):
        fit(
            lazy(X),
            Y,
            kernel=rf.CustomKernel(lambda A, B: -KERNEL(A, B)),
            centers="auto",
            n_units=3,
        )


@pytest.mark.parametrize("scale", [1e-320, 1e307])
def test_weights_of_any_size(scale):
    weight = np.ceil(WEIGHT)
    assert_same(fit(lazy(X), Y, sample_weight=weight * scale), fit(X, Y, sample_weight=weight))


def test_rows_of_no_weight_are_never_centers():
    weight = np.arange(M) >= 450
    options = {"centers": "uniform", "n_units": 12}
    model = fit(lazy(X), Y, sample_weight=lazy(weight), **options)
    assert model.info.center_indices.min() >= 450
    assert_same(model, fit(X[450:], Y[450:], centers=model.centers))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_of_sorted_rows_comes_from_all_chunks_and_ignores_their_sizes(weighted):
    rows = np.arange(40_000.0)[:, None]
    weight = (1 + rows[:, 0] % 5) * (rows[:, 0] % 7 > 0) if weighted else None

    def draw(X):
        source, _ = as_source(X, rows[:, 0], KERNEL, weight, keep=False)
        return source.sample(1000, np.random.default_rng(1))

    expected = draw(rows)
    assert np.histogram(expected.indices, 10, (0, 40_000))[0].min() > 60
    for heights in (4000, (3, 0, 30_000, 9997)):
        sample = draw(lazy(rows, heights))
        assert np.array_equal(sample.indices, expected.indices)
        assert np.array_equal(sample.rows.X[:, 0], sample.indices)
        np.testing.assert_allclose(sample.rows.p, expected.rows.p, rtol=1e-12)


def test_the_spread_of_y_survives_a_large_level():
    y = np.c_[1e9 + np.sort(Y), np.full(M, 1000.1)]
    weight = WEIGHT * (np.arange(M) > 100)
    mean, variance, *_ = moments(as_source(lazy(X, 29), y, KERNEL, weight, keep=False)[0])
    exact = np.cov(y[:, 0] - 1e9, aweights=weight, ddof=0)
    assert variance[0] == pytest.approx(exact, rel=1e-6)
    assert (mean[1], variance[1]) == (1000.1, pytest.approx(0, abs=1e-35))


BAD = {
    "X[433, 1] is NaN": {"X": changed(X, ((433, 1), np.nan), ((590, 0), np.inf))},
    "y[251] is -infinity": {"y": changed(Y, (251, -np.inf), (599, np.nan))},
    "X[300, 2] is 1j": {"X": changed(X.astype(object), ((300, 2), 1j))},
    "X[300, 2] is 'a'": {"X": changed(X.astype(object), ((300, 2), "a"))},
    "masked at X[433, 1]": {"X": np.ma.masked_invalid(changed(X, ((433, 1), np.nan)))},
    "sample_weight[402] is -1.0": {"sample_weight": changed(WEIGHT, (402, -1), (500, -2))},
    "sample_weight[402] is NaN": {"sample_weight": changed(WEIGHT, (402, np.nan))},
    "sample_weight is zero for every row": {"sample_weight": 0 * WEIGHT},
    "sample_weight must have shape (600,), got (599,)": {"sample_weight": WEIGHT[1:]},
    "y has 599 rows, but X has 600": {"y": Y[1:]},
    "y must have shape (600,) or (600, k)": {"y": Y[:, None, None]},
    "X must be 2-D": {"X": Y},
    "X has no rows": {"X": X[:0], "y": Y[:0]},
    "X has no features": {"X": X[:, :0]},
    "holds 0 in row 333": {"y": changed(np.sign(Y), (333, 0), (555, 2)), "loss": "logistic"},
    "row 333 is": {"y": changed(np.c_[Y > 0, Y <= 0], (333, False)), "loss": "softmax"},
    "single class": {"y": np.ones(M), "loss": "hinge"},
    "X has 3 features, but length_scale has 2": {"kernel": rf.Gaussian([1, 2])},
}


@pytest.mark.parametrize("message", BAD)
def test_an_error_names_the_first_bad_place_in_the_whole_array(message):
    arguments = {
        name: da.from_array(value, chunks=50) if isinstance(value, np.ndarray) else value
        for name, value in ({"X": X, "y": Y} | BAD[message]).items()
    }
    with pytest.raises((TypeError, ValueError)) as error:
        fit(**arguments)
    assert message in str(error.value)


def test_collections_that_cannot_serve_say_what_to_do():
    with pytest.raises(TypeError, match=r"X\.map_blocks\(lambda chunk: chunk\.toarray"):
        fit(lazy(X).map_blocks(sparse.csr_array, meta=X), Y)
    with pytest.raises(ValueError, match=r"chunk 0 of X has shape \(199, 3\)"):
        fit(lazy(X).map_blocks(lambda chunk: chunk[1:], meta=X), Y)
    with pytest.raises(ValueError, match=r"X\.compute_chunk_sizes"):
        fit(lazy(X)[:, lazy(np.ones(3, bool))], Y)
    with pytest.raises(TypeError, match="from_delayed"):
        fit(dask.delayed(X), Y)
    with pytest.raises(TypeError, match=r"y\.compute\(\)"):
        fit(X, untouchable(Y))


@pytest.mark.parametrize("span", [slice(210, 450), slice(450, None)], ids=str)
def test_a_range_of_the_index(span):
    table, kept = frame().loc[span], pd.Series(range(M)).loc[span].to_numpy()
    assert_same(fit(table[list("abc")], table.y), fit(X[kept], Y[kept]))
    f = MODEL.predict(table[list("abc")])
    np.testing.assert_allclose(f.compute(), MODEL.predict(X[kept]), atol=1e-14)


def test_an_executor_as_the_scheduler():
    with ThreadPoolExecutor(2) as pool, dask.config.set(scheduler=pool):
        assert_same(fit(frame()[list("abc")], lazy(Y)), fit(X, Y))


NEED_ALL_ROWS = {
    "gram": lambda X, y: rf.gram(KERNEL, X),
    "gram's Z": lambda X, y: KERNEL(CENTERS, X),
    "matvec's Z": lambda X, y: rf.matvec(KERNEL, X, X, Y),
    "matvec's W": lambda X, y: rf.matvec(KERNEL, CENTERS, CENTERS, y[:10]),
    "fit_exact": lambda X, y: rf.fit_exact(X, y, KERNEL, reg=1e-3),
    "factorize": lambda X, y: rf.factorize(X, KERNEL, noise=0.1),
    "solve": lambda X, y: rf.factorize(CENTERS, KERNEL, noise=0.1).solve(y[:10]),
    "variance": lambda X, y: rf.factorize(CENTERS, KERNEL, noise=0.1).variance(X),
    "reg_path": lambda X, y: rf.reg_path(X, y, KERNEL, [1e-3]),
    "max_excess": lambda X, y: rf.fit_units(X, y, KERNEL, reg=1e-3, max_excess=0.1),
    "centers": lambda X, y: fit(CENTERS, Y[:10], centers=X),
    "certify": lambda X, y: rf.certify(MODEL, X, y, reg=1e-3, effort="high"),
    "bounds": lambda X, y: rf.bounds.rate(X, y, KERNEL, reg=1e-3),
    "KernelModel": lambda X, y: rf.KernelModel(KERNEL, X, y),
}


@pytest.mark.parametrize("call", NEED_ALL_ROWS)
def test_what_needs_all_the_rows_names_the_alternative_and_computes_nothing(call):
    with pytest.raises(TypeError, match=r"Dask collection.*\.compute\(\).*fit_units"):
        NEED_ALL_ROWS[call](untouchable(X), untouchable(Y))


def test_a_minibatch_names_the_alternative():
    E = rf.UnitObjective(lazy(X), Y, KERNEL, reg=0.1)
    with pytest.raises(TypeError, match=r"rows= needs all the rows.*on a slice"):
        E.value(MODEL.weights, CENTERS, rows=slice(10))


def test_estimators_do_not_collect():
    from sklearn.base import BaseEstimator

    from rkhs_fast import sklearn as estimators

    kinds = [getattr(estimators, name) for name in estimators.__all__]
    kinds = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseEstimator)]
    assert kinds
    for kind in kinds:
        with pytest.raises(TypeError, match=r"Dask.*(fit_units|map_partitions)"):
            kind().fit(untouchable(X), np.sign(Y))
        fitted = kind().fit(X[:30], np.sign(Y[:30]))
        for method in ("predict", "predict_proba", "decision_function", "transform"):
            if hasattr(fitted, method) and hasattr(fitted, "encoder_"):
                assert isinstance(getattr(fitted, method)(untouchable(X)), da.Array)
            elif hasattr(fitted, method):
                with pytest.raises(TypeError, match=r"Dask.*(fit_units|map_partitions)"):
                    getattr(fitted, method)(untouchable(X))


@pytest.mark.parametrize("outputs", [(), (1,), (2,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predictions_are_lazy(outputs, dtype, rng):
    model = rf.KernelModel(KERNEL, CENTERS, rng.normal(size=(10, *outputs)), 1.0).astype(dtype)
    points = X.astype(dtype)

    def product(X):
        return rf.matvec(KERNEL, X, model.centers, model.weights)

    for function in (model.predict, model.predict_gradient, product):
        expected = function(points)
        assert function(untouchable(points)).shape == expected.shape
        f = function(lazy(points, UNEVEN, 2))
        assert (type(f), f.dtype, f.chunks[0]) == (da.Array, dtype, UNEVEN)
        np.testing.assert_allclose(f.compute(), expected, atol=50 * np.finfo(dtype).eps)


def test_predictions_for_chunks_of_unknown_size():
    kept = X[:, 0] > 0
    f = MODEL.predict(lazy(X, 200, 2)[lazy(kept)])
    np.testing.assert_allclose(f.compute(), MODEL.predict(X[kept]), atol=1e-14)
    table = frame()
    table["f"] = MODEL.predict(table[list("abc")])
    np.testing.assert_allclose(table.f.compute(), MODEL.predict(X), atol=1e-14)


def test_a_parquet_table_is_read_by_partition_and_only_in_the_columns_used(tmp_path):
    frame().assign(**dict.fromkeys("defghij", "unused")).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    assert_same(fit(table[list("abc")], table.y), fit(X, Y))
    kept = table[table.a > 0]
    assert_same(fit(kept[list("abc")], kept.y), fit(X[X[:, 0] > 0], Y[X[:, 0] > 0]))
    columns = set()
    f = MODEL.predict(table[list("abc")])
    with Callback(posttask=lambda key, result, *_: columns.update(getattr(result, "columns", ()))):
        f.compute()
    assert columns <= set("abc")
    table["f"] = f
    np.testing.assert_allclose((table.f - table.y).compute(), MODEL.predict(X) - Y, atol=1e-14)


def test_nullable_columns():
    table = frame().astype("Float64")
    assert_same(fit(table[list("abc")], table.y), fit(X, Y))
    table["b"] = table.b.mask(table.b == X[433, 1])
    with pytest.raises((TypeError, ValueError), match=r"X\[433, 1\] is (NaN|<NA>)"):
        fit(table[list("abc")], table.y)


def test_a_lazy_product_keeps_its_own_arguments():
    Z, W = CENTERS.copy(), MODEL.weights.copy()
    f = rf.matvec(KERNEL, lazy(X), Z, W)
    Z[:] = W[:] = 0
    np.testing.assert_allclose(f.compute(), MODEL.predict(X) - 0.5, atol=1e-14)
    with pytest.raises(TypeError, match="store"):
        rf.matvec(KERNEL, lazy(X), Z, W, out=np.empty(M))


def test_errors_of_lazy_predictions():
    with pytest.raises(ValueError, match="X has 2 features, but the model has 3"):
        MODEL.predict(untouchable(X[:, :2]))
    bad = lazy(changed(X, ((433, 1), np.nan)))
    with pytest.raises(ValueError, match=r"X\[433, 1\] is NaN"):
        MODEL.predict(bad).compute()
    with pytest.raises(ValueError, match=r"X\.blocks\[2\]\[33, 1\] is NaN"):
        MODEL.predict(bad[lazy(np.ones(M, bool))]).compute()


def test_a_fit_with_given_centers_makes_few_passes():
    class Passes(Callback):
        count = 0

        def _start(self, graph):
            self.count += 1

    with Passes() as passes:
        fit(lazy(X), lazy(Y))
    assert passes.count == 3  # validation, the normal equations, their residual


def test_nothing_imports_dask_until_it_is_given_a_collection():
    code = (
        "import sys, rkhs_fast as rf\n"
        "rf.fit_units([[0.], [1.]], [0., 1.], rf.Gaussian(), reg=1, n_units=1).predict([[2.]])\n"
        "assert not {'dask', 'distributed', 'cloudpickle'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_far_outliers_are_clipped_in_the_chunks():
    y = changed(Y, (7, 1e30))
    options = {"reg": 1e-3, "loss": "absolute", "centers": X[:5], "move_centers": False}
    lazily, plainly = (rf.fit_units(A, y, KERNEL, **options) for A in (lazy(X, 200), X))
    assert lazily.info.converged
    assert lazily.info.objective == pytest.approx(1e30 / M)
    np.testing.assert_allclose(lazily.weights, plainly.weights, atol=1e-4)


def test_arrays_that_hold_expressions():
    """Dask reads `array.query-planning` once, so this needs its own interpreter."""
    code = """
import dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd, pytest
import rkhs_fast as rf
from numpy.testing import assert_allclose
from rkhs_fast.sklearn import KernelClassifier

X = np.random.default_rng(0).normal(size=(60, 2))
y, lazy = X[:, 0] ** 2, da.from_array(X / 2, chunks=(25, 1)) * 2
table = dd.from_pandas(pd.DataFrame(X, columns=["a", "b"]).assign(y=y), 3)
moved = table.shuffle("a")
options = {"kernel": rf.Gaussian(), "reg": 1e-3, "centers": X[:5], "move_centers": False}
expected = rf.fit_units(X, y, **options).predict(X)
for data in (lazy, lazy[:, 0] ** 2), (lazy, y), (moved[["a", "b"]], moved.y):
    model = rf.fit_units(*data, **options)
    assert_allclose((model.predict(lazy) - lazy[:, 0]).compute(), expected - X[:, 0])
    assert_allclose(model.predict(table[["a", "b"]]).compute(), expected)
labels = KernelClassifier(**options).fit(lazy, lazy[:, 0] > 0).predict(lazy).compute()
assert (labels == KernelClassifier(**options).fit(X, X[:, 0] > 0).predict(X)).all()
with pytest.raises(ValueError, match="different orders"):
    rf.fit_units(moved[["a", "b"]], lazy[:, 0], **options)
if not hasattr(table.values, "chunks"):
    with pytest.raises(TypeError, match="Pass the dataframe itself"):
        rf.fit_units(table.values, y, **options)
"""
    result = python(code, DASK_ARRAY__QUERY_PLANNING="True")
    assert result.returncode == 0, result.stderr
