"""`fit_local` and `LocalModel`."""

import io
import pickle
import signal
import subprocess
import sys
import time
from functools import cache

import dask.array as da
import numpy as np
import onnxruntime
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast import losses


def wave(X):
    return np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]) + X[:, 0]


_rng = np.random.default_rng(0)
X, Q = _rng.uniform(-1, 1, (2500, 2)), _rng.uniform(-1, 1, (400, 2))
Y = wave(X) + 0.05 * _rng.normal(size=len(X))
KERNEL, REG = rf.Matern(0.5, nu=2.5), 1e-6
#: So few units miss the wave, so that the cells must carry it.
SMALL = {"n_units": 10, "cell_size": 32}


def rmse(f, y):
    return np.sqrt(np.mean((f - y) ** 2))


@cache
def fitted(outputs=False):
    y = np.c_[Y, X[:, 0] ** 2] if outputs else Y
    return rf.fit_local(X, y, KERNEL, reg=[REG, 1e-9] if outputs else REG, **SMALL)


def exact_error(y=Y, **options):
    model = rf.fit_exact(X, y, KERNEL, intercept=True, **{"reg": REG} | options)
    return rmse(model.predict(Q), wave(Q))


@pytest.mark.parametrize("reg", [REG, "auto"])
def test_it_is_about_as_accurate_as_the_exact_model(reg):
    model = rf.fit_local(X, Y, KERNEL, reg=reg)
    assert rmse(model.predict(Q), wave(Q)) < 1.1 * exact_error(reg=reg)
    assert (model.info.solver, model.info.converged) == ("local", True)


def test_the_cells_carry_what_the_coarse_model_misses():
    model = fitted()
    assert (model.n_units, model.cell_size, model.local_share) == (10, 32, 1)
    assert (
        rmse(model.predict(Q), wave(Q))
        < 1.15 * exact_error()
        < rmse(model.coarse.predict(Q), wave(Q)) / 10
    )


def test_cells_that_would_only_fit_noise_get_no_share(rng):
    model = rf.fit_local(X, X[:, 0] + rng.normal(size=len(X)), rf.Gaussian(), reg=1e-7, cell_size=8)
    assert model.local_share < 0.3


def test_peaks_that_no_probe_sees_are_kept(rng):
    y = 0.1 * rng.normal(size=len(X)) + 5 * (np.arange(len(X)) < 3)
    gp = rf.fit_gp(X, y, rf.Gaussian(0.005), noise=0.01, learn=False, method="local")
    assert_allclose(gp.predict(X[:3]), 5, atol=0.4)


def test_a_far_quantile_comes_near_the_exact_one():
    options = {"reg": 1e-5, "loss": losses.Quantile(0.9), "intercept": True}
    exact, local = (
        rf.fit_exact(X, Y, KERNEL, **options),
        rf.fit_local(X, Y, KERNEL, **options | SMALL),
    )
    assert rmse(local.predict(Q), wave(Q) + 0.064) < 1.75 * rmse(exact.predict(Q), wave(Q) + 0.064)


def test_a_linear_term_does_not_shape_the_cells(rng):
    rows, new = (np.c_[A, 100 * rng.normal(size=(len(A), 3))] for A in (X, Q))
    kernel = KERNEL.on([0, 1]) + 1e-4 * rf.Linear().on([2, 3, 4])
    model = rf.fit_local(rows, Y, kernel, reg=REG, **SMALL)
    assert rmse(model.predict(new), wave(Q)) < 1.3 * exact_error()


def test_it_interpolates_without_a_penalty():
    model = rf.fit_local(X, wave(X), KERNEL, reg=0, **SMALL)
    assert_allclose(model.predict(X), wave(X), atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    ["absolute", losses.Huber(0.1), losses.EpsilonInsensitive(0.02), losses.Quantile(0.5)],
    ids=str,
)
def test_robust_losses_ignore_outliers(loss):
    y = np.where(np.arange(len(X)) % 40, Y, 1e4)
    model = rf.fit_local(X, y, KERNEL, reg=1e-5, loss=loss, **SMALL)
    assert rmse(model.predict(Q), wave(Q)) < 1.4 * exact_error(y, reg=1e-5, loss=loss)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "softmax", "poisson", "custom"])
def test_other_losses_come_near_the_exact_fit(rng, loss):
    def targets(points):
        if loss == "poisson":
            return rng.poisson(np.exp(wave(points) + 1)).astype(float)
        signs = np.sign(wave(points) + 0.2 * rng.normal(size=len(points)))
        return np.c_[signs < 0, signs > 0] * 1.0 if loss == "softmax" else signs

    def cosh(f, y):
        return np.logaddexp(f - y, y - f), np.tanh(f - y), 1 - np.tanh(f - y) ** 2

    chosen = losses.CustomLoss(cosh) if loss == "custom" else loss
    y, test = targets(X), rng.uniform(-1, 1, (4000, 2))
    exact = rf.fit_exact(X, y, KERNEL, reg=1e-5, loss=chosen, intercept=True, tol=1e-3)
    model = rf.fit_local(X, y, KERNEL, reg=1e-5, loss=chosen, **SMALL)
    evaluate = losses._as_loss(chosen)._pointwise().evaluate
    truth = targets(test).reshape(len(test), -1)
    best, ours, coarse = (
        evaluate(each.predict(test).reshape(truth.shape), truth)[0].mean()
        for each in (exact, model, model.coarse)
    )
    assert ours - best < 0.1 * (coarse - best)


def test_weights_and_copies_are_the_same_thing():
    counts = 1 + np.arange(len(X)) % 3
    copied = rf.fit_local(X.repeat(counts, 0), Y.repeat(counts), KERNEL, reg=REG, **SMALL)
    weighted = rf.fit_local(X, Y, KERNEL, reg=REG, sample_weight=counts, **SMALL)
    assert_allclose(copied.predict(Q), weighted.predict(Q), atol=1e-6)
    assert rmse(weighted.predict(Q), fitted().predict(Q)) > 1e-3


def test_rows_of_no_weight_and_the_order_of_the_rows_change_nothing(rng):
    order = rng.permutation(len(X) + 100)
    rows, y, weight = (
        np.r_[X, Q[:100]],
        np.r_[Y, np.full(100, 1e9)],
        np.r_[np.ones(len(X)), [0] * 100],
    )
    model = rf.fit_local(
        rows[order], y[order], KERNEL, reg=REG, sample_weight=weight[order], **SMALL
    )
    assert_allclose(model.predict(Q), fitted().predict(Q), atol=1e-7)


def test_predictions_are_continuous():
    def largest_step(count):
        return np.abs(np.diff(fitted().predict(np.linspace([-1.5, -1], [1.5, 0.8], count)))).max()

    assert largest_step(200_000) < largest_step(2000) / 50


@pytest.mark.parametrize("threads", [1, 3])
def test_neither_threads_nor_batches_change_a_bit(threads):
    with rf.config_context(n_threads=threads):
        model = rf.fit_local(X, Y, KERNEL, reg=REG, **SMALL)
        whole = model.predict(many := np.tile(Q, (30, 1)))
    assert_array_equal(whole, fitted().predict(many))
    assert_array_equal(whole[:40], [model.predict(Q[i : i + 1])[0] for i in range(40)])
    assert model.predict(Q[:0]).shape == (0,)


def test_far_from_the_data_it_is_the_intercept():
    far = [[1e3, 0], [-1e150, 1e150], [1e300, 1e300]]
    assert_allclose(fitted().predict(far), fitted().intercept)


@pytest.mark.parametrize("outputs", [False, True])
def test_the_gradient_is_that_of_the_predictions(outputs):
    model, rows = fitted(outputs), 1.2 * Q[:100]
    slopes = [model.predict(rows + h) - model.predict(rows - h) for h in 1e-6 * np.eye(2)]
    assert_allclose(model.predict_gradient(rows), np.stack(slopes, axis=-1) / 2e-6, atol=1e-4)


def test_importances_follow_the_function(rng):
    rows = np.c_[X, rng.normal(size=len(X))]
    model = rf.fit_local(rows, Y, rf.Matern([0.5, 0.5, 100], nu=2.5), reg=REG, **SMALL)
    first, second, idle = model.feature_importances(rows[:200])
    assert first > second > 10 * idle


class TestHardRows:
    def largest_cell(self, model):
        return np.diff(model._cells.starts).max()

    def test_many_copies_of_one_point(self):
        rows, y = np.r_[X, np.tile(X[0], (50_000, 1))], np.r_[Y, np.full(50_000, Y[0])]
        model = rf.fit_local(rows, y, KERNEL, reg=REG / 20, **SMALL)
        assert len(model.centers) == len(X)
        assert rmse(model.predict(Q), wave(Q)) < 1.2 * exact_error()

    @pytest.mark.parametrize("kind", ["uneven", "discrete", "wide", "one image"])
    def test_no_cell_grows_with_the_rows(self, rng, kind):
        rows = {
            "uneven": rng.normal(size=(3000, 2)) * 10 ** rng.uniform(-6, 3, (3000, 1)),
            "discrete": rng.integers(0, 2, (3000, 14)),
            "wide": rng.normal(size=(3000, 300)),
            "one image": np.c_[np.zeros(3000), rng.normal(size=3000)],
        }[kind]
        kernel = rf.Gaussian(rows.shape[1] ** 0.5).on(
            [0] if kind == "one image" else range(rows.shape[1])
        )
        model = rf.fit_local(rows, np.tanh(rows[:, 0]), kernel, reg=1e-6, cell_size=16)
        assert self.largest_cell(model) <= 6 * 16
        assert rmse(model.predict(rows), np.tanh(rows[:, 0])) < 0.2

    def test_a_region_of_few_rows_is_not_lost(self, rng):
        rows = np.r_[rng.normal(size=(6000, 2)) / 1000, X[:150]]
        y = np.sin(2 * rows[:, 0]) + 0.05 * rng.normal(size=len(rows))
        model = rf.fit_local(rows, y, rf.Gaussian(0.7), reg=1e-6)
        assert rmse(model.predict(Q), np.sin(2 * Q[:, 0])) < 0.04

    def test_sparse_rows_give_the_same_model(self):
        model = rf.fit_local(sparse.csr_matrix(X), Y, KERNEL, reg=REG, **SMALL)
        assert rmse(model.predict(sparse.csr_matrix(Q)), wave(Q)) < 1.15 * exact_error()
        assert_allclose(model.predict(Q), model.predict(sparse.csc_matrix(Q)), atol=1e-9)
        assert_allclose(fitted().predict(sparse.csr_matrix(Q)), fitted().predict(Q), atol=1e-9)

    def test_a_trend_through_more_features_than_units(self, rng):
        rows = sparse.random(3400, 600, 0.02, format="csr", random_state=0)
        y = rows @ rng.normal(size=600)
        model = rf.fit_local(rows[:3000], y[:3000], rf.Gaussian(10.0), reg=1e-7, **SMALL)
        assert rmse(model.predict(rows[3000:]), y[3000:]) < 0.2 * y.std()

    def test_a_custom_kernel_on_strings(self, rng):
        def kernel(A, B):
            return rf.Matern(0.5, nu=2.5)(A.astype(float), B.astype(float))

        rows, y = X[:600, :1].astype(str), np.sin(9 * X[:600, 0])
        model = rf.fit_local(rows, y, rf.CustomKernel(kernel), reg=1e-8, n_units=3, cell_size=32)
        assert rmse(model.predict(Q[:, :1].astype(str)), np.sin(9 * Q[:, 0])) < 0.01

    @pytest.mark.parametrize("m", [1, 2, 3, 9])
    def test_few_rows(self, m):
        model = rf.fit_local(X[:m], np.full(m, 3.0), KERNEL, reg=REG)
        assert_allclose(model.predict(Q), 3)


@pytest.mark.parametrize("outputs", [False, True])
def test_files_and_pickles_give_the_same_model(outputs):
    (model := fitted(outputs)).save(file := io.BytesIO())
    for copy in rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(Q), model.predict(Q))
        assert_array_equal(copy.local_share, model.local_share)
        assert (repr(copy), copy.info.solver) == (repr(model), "local")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("members", lambda a: a + 1),
        ("starts", lambda a: a[::-1]),
        ("weights", lambda a: a[1:]),
        ("anchors", lambda a: a[:, :1]),
        ("centers", lambda a: a[:, :1]),
    ],
)
def test_a_damaged_file_is_refused(name, change):
    fitted().save(file := io.BytesIO())
    members = dict(np.load(io.BytesIO(file.getvalue())))
    np.savez(file := io.BytesIO(), **members | {name: change(members[name])})
    with pytest.raises(ValueError, match="damaged"):
        rf.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("case", ["plain", "outputs", "nested", "one cell", "sparse"])
def test_onnx_predicts_the_same(case):
    nested = rf.Transformed(KERNEL, [[1, 0.2], [0, 1]]) + 0.1 * rf.LaplacianL1() * rf.Linear() + 1
    model = {
        "plain": fitted,
        "outputs": lambda: fitted(True),
        "nested": lambda: rf.fit_local(X, Y, nested, reg=REG, **SMALL),
        "one cell": lambda: rf.fit_local(
            X[:300], Y[:300], KERNEL, reg=REG, n_units=3, cell_size=300
        ),
        "sparse": lambda: rf.fit_local(sparse.csr_matrix(X), Y, KERNEL, reg=REG, **SMALL),
    }[case]()
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    for rows in (np.r_[1.3 * Q, [[1e9, -1e9]]], Q[:0]):
        assert_allclose(session.run(None, {"X": rows})[0], model.predict(rows), 1e-7, 1e-7)


def test_compress_takes_it_and_certify_does_not():
    with pytest.raises(TypeError, match="does not apply to a local model"):
        rf.certify(fitted(), X, Y)
    small = rf.compress(fitted(), 60)
    assert (type(small), small.n_units, small.kernel) == (rf.KernelModel, 60, KERNEL)
    assert rmse(small.predict(Q), fitted().predict(Q)) < 0.1
    assert rf.certify(small, X, Y).excess > 0


def test_without_time_it_returns_a_rough_model():
    model = rf.fit_local(X, Y, KERNEL, reg="auto", max_time=1e-6)
    assert (model.info.stop_reason, model.info.converged) == ("time", False)
    assert np.isfinite(model.predict(Q)).all()
    ample = rf.fit_local(X, Y, KERNEL, reg=REG, max_time=1e4, **SMALL)
    assert_array_equal(ample.predict(Q), fitted().predict(Q))


def test_bad_arguments_and_too_little_memory():
    for options in {"cell_size": 0}, {"n_units": "many"}, {"progress": "yes"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            rf.fit_local(X, Y, KERNEL, reg=REG, **options)
    with rf.config_context(max_memory=1e7), pytest.raises(MemoryError, match="cell_size"):
        rf.fit_local(X, Y, KERNEL, reg=REG, cell_size=2000)


def test_cells_are_solved_on_a_cluster():
    rows, y = da.from_array(X, (700, 2)), da.from_array(Y, 700)
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster), get_task_stream() as stream:
        model = rf.fit_local(rows, y, KERNEL, reg=REG, **SMALL)
        f = model.predict(da.from_array(Q, (150, 2))).compute()
    assert any("rkhs_cells" in str(task["key"]) for task in stream.data)
    assert_allclose(f, fitted().predict(Q), atol=1e-9)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_cells_that_would_take_many_minutes():
    code = """
import signal, numpy as np, rkhs_fast as rf
from rkhs_fast._runtime.progress import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
Progress.stage = lambda _, name: print(name, flush=True)
X = np.random.default_rng(0).normal(size=(1_000_000, 2))
try:
    rf.fit_local(X, X[:, 0], rf.Matern(), reg=1e-6, n_units=2, cell_size=1500)
except KeyboardInterrupt:
    print("stopped")
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert any(line.startswith("cells") for line in child.stdout)
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "stopped\n"
        finally:
            child.kill()
