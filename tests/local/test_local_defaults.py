"""Local models behind the estimators and `fit_gp`."""

import io
import pickle
import sys
from functools import cache

import dask.array as da
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.metrics import log_loss

import rkhs_fast as rf
from rkhs_fast import losses
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor, load


def wave(X):
    return np.sin(14 * X[:, 0]) * np.cos(11 * X[:, 1])


_rng = np.random.default_rng(0)
X, Q = _rng.uniform(-1, 1, (10_000, 2)), _rng.uniform(-1, 1, (2000, 2))
Y, Y_NEW = (wave(rows) + 0.1 * _rng.normal(size=len(rows)) for rows in (X, Q))
FEW = slice(3000)


def rmse(f, y):
    return np.sqrt(np.mean((f - y) ** 2))


@cache
def regressor():
    return KernelRegressor().fit(X, Y)


@cache
def process():
    return rf.fit_gp(X, Y)


class TestMethod:
    def test_many_rows_get_a_local_model(self):
        assert isinstance(regressor().model_, rf.LocalModel)
        assert isinstance(process(), rf.GaussianProcess)
        assert isinstance(process().model, rf.LocalModel)

    @pytest.mark.parametrize(
        "options",
        [
            {"kernel": rf.Linear()},
            {"n_units": 2, "move_centers": False},
            {"method": "exact"},
            {"tol": 0.1},
        ],
        ids=str,
    )
    def test_other_calls_do_what_they_did(self, options):
        fitted = KernelRegressor(max_time=0.2, **options).fit(X, Y)
        assert isinstance(fitted.model_, rf.KernelModel)

    def test_few_rows_get_an_exact_model(self):
        assert isinstance(KernelRegressor().fit(X[:50], Y[:50]).model_, rf.KernelModel)
        assert isinstance(rf.fit_gp(X[:50], Y[:50]).model, rf.KernelModel)

    def test_what_a_local_fit_cannot_do_is_refused(self):
        with pytest.raises(ValueError, match="does not take max_norm"):
            KernelRegressor(method="local", max_norm=1).fit(X, Y)
        with pytest.raises(ValueError, match="ovo"):
            KernelClassifier(method="local", multi_class="ovo").fit(X, Y > 0)
        with pytest.raises(ValueError, match="only one"):
            rf.fit_gp(X, Y, method="local", n_units=5)
        with pytest.raises(ValueError, match="method"):
            KernelRegressor(method="near").fit(X, Y)

    def test_dask_rows(self):
        fitted = KernelRegressor().fit(da.from_array(X, (4000, 2)), da.from_array(Y, 4000))
        f = fitted.predict(da.from_array(Q, (1000, 2))).compute()
        assert_allclose(f, regressor().predict(Q), atol=0.03)


class TestEstimators:
    def test_error_bars_and_intervals_cover(self):
        f, std = regressor().predict(Q, return_std=True)
        low, high = regressor().predict_interval(Q, 0.8)
        assert rmse(f, wave(Q)) < 0.025
        assert 0.93 < np.mean(np.abs(f - Y_NEW) < 1.96 * std) < 0.975
        assert 0.75 < np.mean((low < Y_NEW) & (high > Y_NEW)) < 0.85
        assert regressor().predict([[9.0, 9.0]], return_std=True)[1] > 3 * std.mean()
        assert_allclose(regressor().feature_importances_, [0.56, 0.44], atol=0.06)

    def test_near_copies_do_not_narrow_the_bars(self):
        rows = np.r_[X[FEW], X[FEW].astype(np.float32)]
        f, std = KernelRegressor(method="local").fit(rows, np.tile(Y[FEW], 2)).predict(Q, True)
        assert np.mean(np.abs(f - Y_NEW) < 1.96 * std) > 0.92

    def test_groups_are_held_out_whole(self, rng):
        centres, effects = rng.uniform(-1, 1, (400, 2)), rng.normal(size=400)
        groups = np.arange(4000) % 400
        rows = centres[groups] + 1e-3 * rng.normal(size=(4000, 2))
        y = rows[:, 0] + effects[groups] + 0.01 * rng.normal(size=4000)
        std = KernelRegressor(method="local").fit(rows, y, groups=groups).predict(Q, True)[1]
        assert 0.8 < np.median(std) < 1.4

    def test_a_quantile_has_its_share_below_it(self):
        fitted = KernelRegressor(method="local", loss=losses.Quantile(0.9)).fit(X[FEW], Y[FEW])
        assert 0.86 < np.mean(fitted.predict(Q) > Y_NEW) < 0.94

    @pytest.mark.parametrize("loss", ["square", "hinge", "softmax"])
    def test_classes_and_probabilities(self, loss):
        """Whole cells hold one class, and the last class has a single row."""
        labels, truth = (
            np.digitize(np.sin(5 * A[:, 0]) * A[:, 1], [-0.3, 0.3]) for A in (X[FEW], Q)
        )
        labels[0] = 3
        fitted = KernelClassifier(method="local", loss=loss).fit(X[FEW], labels)
        assert fitted.score(Q, truth) > 0.96
        assert log_loss(truth, fitted.predict_proba(Q), labels=range(4)) < 0.15

    @pytest.mark.parametrize("seed", [0, 1])
    def test_a_rare_class_in_tight_clusters_is_found(self, seed):
        rng, rows = np.random.default_rng(seed), X.copy()
        rows[:50], new = (
            Q[:10].repeat(n, 0) + 0.002 * rng.normal(size=(10 * n, 2)) for n in (5, 20)
        )
        assert KernelClassifier().fit(rows, np.arange(len(X)) < 50).predict(new).mean() > 0.8

    def test_fine_detail_is_not_taken_for_noise(self, rng):
        t = rng.random((40_000, 1))
        f = np.sin(3 * t[:, 0]) + 0.3 * np.sin(30_000 * t[:, 0])
        y = f + 0.02 * rng.normal(size=len(t))
        assert rmse(KernelRegressor().fit(t, y).predict(t), f) < 0.02
        assert rmse(rf.fit_gp(t, y).predict(t), f) < 0.02

    @pytest.mark.parametrize("m", [4000, 40_000])
    def test_a_weak_smooth_signal_is_not_taken_for_a_constant(self, rng, m):
        t = rng.uniform(-1, 1, (m, 1))
        fitted = KernelRegressor().fit(t, np.sin(3 * t[:, 0]) + 2 * rng.normal(size=m))
        assert rmse(fitted.predict(Q[:, :1]), np.sin(3 * Q[:, 0])) < 10 / m**0.5

    def test_files_pickles_and_onnx(self):
        regressor().save(file := io.BytesIO())
        for copy in load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(regressor())):
            assert_array_equal(copy.predict(Q[:9], True), regressor().predict(Q[:9], True))
        graph = to_onnx(regressor(), Q[:1]).SerializeToString()
        found = onnxruntime.InferenceSession(graph).run(None, {"X": Q[:50]})[0]
        assert_allclose(found[:, 0], regressor().predict(Q[:50]), atol=1e-7)


class TestProcess:
    def test_its_band_covers(self):
        gp = process()
        assert rmse(gp.predict(Q), wave(Q)) < 0.035
        assert 0.008 < gp.noise < 0.013
        band = 1.96 * np.sqrt(gp.std(Q) ** 2 + gp.noise)
        assert 0.93 < np.mean(np.abs(gp.predict(Q) - Y_NEW) < band) < 0.975

    def test_it_is_near_the_exact_process(self):
        noise = np.where(X[:1500, 0] > 0, 0.01, 0.04)
        exact, local = (
            rf.fit_gp(X[:1500], Y[:1500], rf.Matern(0.2), noise=noise, learn=False, method=method)
            for method in ("exact", "local")
        )
        assert_array_equal(local.noise, noise)
        assert rmse(local.predict(Q), exact.predict(Q)) < 0.03
        ratios = local.std(Q) / exact.std(Q)
        assert 0.995 < ratios.min() < np.median(ratios) < 1.01
        assert ratios.max() < 1.2

    def test_the_joint_law_has_the_stated_variances(self):
        gp, rows = process(), np.r_[Q[:30] / 10, Q[:10], [[50.0, 0]]]
        C, draws = gp.covariance(rows), gp.sample(rows, 4000)
        assert_allclose(C.diagonal(), gp.std(rows) ** 2, rtol=1e-6)
        assert np.linalg.eigvalsh(C)[0] > -1e-12
        sizes = np.outer(gp.std(rows), gp.std(rows))
        assert_allclose(np.cov(draws.T) / sizes, C / sizes, atol=0.1)
        assert (C / sizes - np.eye(len(C))).max() > 0.5

    def test_an_update_learns_a_new_region(self):
        gp, more, new = process(), X[:500] / 4 + [2, 0], Q[:200] / 5 + [2, 0]
        after = gp.updated(more, wave(more))
        assert rmse(after.predict(new), wave(new)) < 0.05 < rmse(gp.predict(new), wave(new)) / 5
        assert after.std(new).mean() < gp.std(new).mean() / 5
        assert rmse(after.predict(Q), wave(Q)) < 1.1 * rmse(gp.predict(Q), wave(Q))
        assert (after.kernel, after.noise) == (gp.kernel, gp.noise)
        assert gp.updated(more[:3], wave(more[:3]), noise=1.0).noise.shape == (len(X) + 3,)

    def test_outputs_files_and_pickles(self):
        gp = rf.fit_gp(X[:1000], np.c_[Y[:1000], 100 * wave(X[:1000])], method="local")
        gp.save(file := io.BytesIO())
        assert gp.noise.shape == gp.output_scales.shape == (2,)
        for copy in rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(gp)):
            assert_array_equal(copy.std(Q[:9]), gp.std(Q[:9]))
            assert copy.log_likelihood == gp.log_likelihood
            assert copy.updated(Q[:2], np.zeros((2, 2))).sample(Q[:3], 4).shape == (4, 3, 2)
        with pytest.raises(ValueError, match="ratios"):
            gp.updated(Q[:2], np.zeros((2, 2)), noise=1.0)


class TestProgress:
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    @pytest.mark.parametrize(
        ("fit", "stage"),
        [
            (lambda **o: KernelRegressor(**o).fit(X[:99], Y[:99]), "choosing the kernel"),
            (lambda **o: KernelClassifier(n_units=3, **o).fit(X[:99], Y[:99] > 0), "choosing"),
            (lambda **o: rf.fit_local(X[:99], Y[:99], rf.Matern(), reg=1e-3, **o), "cells"),
            (lambda **o: rf.fit_gp(X[:99], Y[:99], **o), "learning the kernel"),
        ],
    )
    def test_it_is_shown_for_a_long_fit_in_a_terminal(self, monkeypatch, fit, stage):
        def shown(stream, **options):
            monkeypatch.setattr(sys, "stderr", stream)
            fit(**options)
            return stream.getvalue()

        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr("rkhs_fast._runtime.progress._DELAY", 1e9)
        assert not shown(self.Terminal())
        assert stage in shown(io.StringIO(), progress=True)
        monkeypatch.setattr("rkhs_fast._runtime.progress._DELAY", 0)
        assert stage in shown(self.Terminal())
        assert not shown(io.StringIO())
        assert not shown(self.Terminal(), progress=False)
