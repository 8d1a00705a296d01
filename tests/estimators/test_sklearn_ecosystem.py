"""The estimators and kernels among scikit-learn's tools, data frames, pickle and joblib."""

import os
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from calls import threads_in_use
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor, KernelRidge

_rng = np.random.default_rng(0)
X = _rng.normal(size=(45, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1]
LABELS = np.digitize(Y, [-0.5, 0.5])
ESTIMATORS = {
    "ridge": KernelRidge(kernel="rbf"),
    "stored": KernelRidge(kernel="cosine"),
    "regressor": KernelRegressor(loss=rf.losses.Huber(0.5), reg=1e-3),
    "softmax": KernelClassifier(rf.Matern(2.0), loss="softmax", reg=1e-2, n_units=2),
    "pairs": KernelClassifier(loss="hinge", reg=1e-2),
    "features": KernelFeatures(n_units=4),
}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "estimators.pickle"


def output(fitted, X):
    names = ("predict_proba", "decision_function", "predict", "transform")
    return next(getattr(fitted, name) for name in names if hasattr(fitted, name))(X)


def test_fields_of_kernels_and_losses_are_parameters():
    kernel = rf.Matern(2.0)
    estimator = KernelRegressor(kernel, loss=rf.losses.Quantile(0.5))
    assert estimator.get_params()["kernel__nu"] == 1.5
    estimator.set_params(kernel__nu=2.5, loss__level=0.9, reg=0.1)
    copy = clone(estimator)
    assert (copy.kernel, copy.loss.level, copy.reg) == (rf.Matern(2.0, nu=2.5), 0.9, 0.1)
    assert kernel.nu == 1.5
    estimator.set_params(kernel__length_scale=3, kernel=rf.Exponential())
    assert estimator.kernel == rf.Exponential(3)
    assert KernelFeatures().set_params(kernel__length_scale=3).kernel == rf.Gaussian(3)
    with pytest.raises(ValueError, match=r"Invalid parameter 'gamma'.*length_scale"):
        estimator.set_params(kernel__gamma=1)
    with pytest.raises(ValueError, match="length_scale must be positive"):
        estimator.set_params(kernel__length_scale=0)


def test_a_parallel_search_does_not_oversubscribe(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    pipeline = Pipeline([("scale", StandardScaler()), ("fit", KernelRegressor(rf.Gaussian()))])
    grid = {"fit__kernel__length_scale": [0.01, 1.0, 1000.0], "fit__reg": [1e-4]}
    scoring = {
        "r2": "r2",
        "threads": lambda *_: threads_in_use(),
        "process": lambda *_: os.getpid(),
    }
    try:
        search = GridSearchCV(pipeline, grid, scoring=scoring, refit="r2", cv=2, n_jobs=2).fit(X, Y)
    finally:
        get_reusable_executor().shutdown()
    assert search.best_estimator_[-1].kernel_ == rf.Gaussian(1.0)
    assert os.getpid() not in search.cv_results_["split0_test_process"]
    assert search.cv_results_["mean_test_threads"].max() <= max(1, joblib.cpu_count() // 2)


def test_fits_in_several_threads():
    def predictions(_):
        return KernelRegressor(loss="absolute").fit(X, Y).predict(X)

    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(predictions, range(2)):
            assert_array_equal(found, predictions(None))


def test_weights_are_routed_through_a_pipeline():
    weight = np.arange(45) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(KernelRegressor().set_fit_request(sample_weight=True))
        found = pipeline.fit(X, Y, sample_weight=weight).predict(X)
    assert_array_equal(found, KernelRegressor().fit(X, Y, weight).predict(X))


def test_calibration_gives_the_square_loss_probabilities():
    calibrated = CalibratedClassifierCV(KernelClassifier(), cv=3).fit(X, LABELS)
    assert calibrated.predict_proba(X)[np.arange(45), LABELS].mean() > 0.6


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_frames(library):
    frame = library.DataFrame({"u": X[:, 0], "v": X[:, 1]})
    names = np.array(["low", "middle", "high"])[LABELS]
    labels = library.Series(names.tolist(), dtype="category" if library is pd else pl.Categorical)
    fitted = KernelClassifier().fit(frame, labels)
    assert fitted.feature_names_in_.tolist() == ["u", "v"]
    assert_array_equal(fitted.predict(frame), KernelClassifier().fit(X, names).predict(X))
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(frame[["v", "u"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        fitted.predict(X)
    assert KernelRegressor().fit(frame, frame).predict(frame).shape == (45, 2)
    features = KernelFeatures(n_units=2).set_output(transform=library.__name__).fit_transform(frame)
    assert isinstance(features, library.DataFrame)
    assert list(features.columns) == ["kernelfeatures0", "kernelfeatures1"]


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        (rf.Gaussian.from_gamma(0.7), {"gamma": 0.7}),
        (rf.Polynomial(2.0, degree=2), {"kernel": "poly", "gamma": 0.25, "degree": 2, "coef0": 1}),
    ],
)
def test_our_kernels_in_svc(kernel, params):
    ours = pickle.loads(pickle.dumps(clone(SVC(kernel=kernel, tol=1e-8)).fit(X, LABELS)))
    peer = SVC(**params, tol=1e-8).fit(X, LABELS)
    assert_allclose(ours.decision_function(X + 0.1), peer.decision_function(X + 0.1), atol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_pickle_and_joblib(name, tmp_path):
    fitted = clone(ESTIMATORS[name]).fit(X, LABELS)
    expected, data = output(fitted, X), pickle.dumps(fitted)
    joblib.dump(fitted, tmp_path / "fitted")
    for loaded in (pickle.loads(data), joblib.load(tmp_path / "fitted", mmap_mode="r")):
        assert_array_equal(output(loaded, X), expected)
        assert_array_equal(output(loaded.fit(X, LABELS), X), expected)
    strings = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert not [text for text in strings if text.startswith("rkhs_fast") and "._" in text]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_pickled_by_the_first_release(name):
    """The file holds, for each name, an estimator with queries and its output at them."""
    fitted, queries, expected = pickle.loads(FIXTURE.read_bytes())[name]
    assert_allclose(output(fitted, queries), expected, rtol=1e-9, atol=1e-12)
    assert clone(fitted).get_params() == ESTIMATORS[name].get_params()
