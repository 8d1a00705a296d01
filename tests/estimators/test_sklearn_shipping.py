"""The estimators in their own files, and in ONNX pipelines."""

import io
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import kernels as gp
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rkhs_fast as rf
from rkhs_fast.sklearn import (
    GaussianProcessRegressor,
    KernelClassifier,
    KernelFeatures,
    KernelRegressor,
    KernelRidge,
    load,
)

RNG = np.random.default_rng(0)
X, Y = reference.make_data(RNG, 60, 2, k=2)
QUERIES, y = 1.5 * RNG.normal(size=(300, 2)), Y[:, 0]
WORDS = np.array(["oak", "ash", "élm", "fir"], object)[RNG.integers(0, 4, 60)]
NUMBERS = 10 * np.digitize(y, [-0.3, 0.3, 0.8])
GIVEN = {"kernel": reference.NESTED[0], "reg": 1e-3}
CASES = {
    "tuned": (KernelRegressor(random_state=np.random.default_rng(1)), Y),
    "huber": (KernelRegressor(loss=rf.losses.Huber(0.3), centers=X[:5], **GIVEN), y),
    "poisson": (KernelRegressor(loss="poisson", **GIVEN), RNG.poisson(np.exp(1 + y))),
    "two": (KernelClassifier(**GIVEN), y > 0.2),
    "votes": (KernelClassifier(loss="hinge", **GIVEN), WORDS),
    "odds": (KernelClassifier(loss="logistic", multi_class="ovo", **GIVEN), NUMBERS),
    "softmax": (KernelClassifier(loss="softmax", **GIVEN), WORDS.astype(str)),
    "absent": (KernelClassifier(class_weight={10: 0.0, np.int64(20): 2}, **GIVEN), NUMBERS),
    "ridge": (KernelRidge(alpha=np.array([0.1, 1.0]), kernel="rbf"), Y),
    "features": (KernelFeatures(n_units=5, random_state=np.random.RandomState(1)), y),
    "gp": (GaussianProcessRegressor(2 * gp.RBF([1, 2]) + gp.WhiteKernel(), normalize_y=True), y),
}
every_case = pytest.mark.parametrize("name", CASES)


@cache
def fitted(name):
    estimator, targets = CASES[name]
    return make_pipeline(StandardScaler(), clone(estimator)).fit(X, targets)


def reopened(estimator):
    estimator.save(file := io.BytesIO())
    with np.load(io.BytesIO(file.getvalue()), allow_pickle=False) as members:
        assert all(member.dtype != object for member in members.values())
    return load(io.BytesIO(file.getvalue()))


def answers(estimator, X):
    methods = "predict", "predict_proba", "decision_function", "transform"
    return [getattr(estimator, name)(X) for name in methods if hasattr(estimator, name)]


@every_case
def test_a_saved_estimator_answers_and_refits_as_it_did(name):
    again = reopened(original := fitted(name)[-1])
    assert type(again) is type(original) and vars(again).keys() == vars(original).keys()
    for found, expected in zip(answers(again, QUERIES), answers(original, QUERIES), strict=True):
        assert_array_equal(found, expected, strict=True)
    if name in ("tuned", "gp"):
        assert_array_equal(again.predict(X, return_std=True), original.predict(X, return_std=True))
    first, second = (clone(each).fit(X, CASES[name][1]) for each in (again, original))
    assert_array_equal(answers(first, X)[0], answers(second, X)[0])


def test_the_file_of_version_2_opens():
    folder = Path(__file__).parents[1] / "fixtures" / "v2"
    classifier = load(folder / "classifier.npz")
    with np.load(folder / "classifier_answers.npz") as expected:
        assert_array_equal(classifier.predict(expected["X"]), expected["labels"])
        assert_allclose(classifier.predict_proba(expected["X"]), expected["chances"], 1e-10)


def test_frames_sparse_rows_and_a_custom_loss():
    frame = pd.DataFrame(X, columns=["a", "b"])
    again = reopened(KernelFeatures(n_units=3).set_output(transform="pandas").fit(frame))
    assert isinstance(again.transform(frame), pd.DataFrame)
    with pytest.raises(ValueError, match="feature names"):
        again.transform(frame[["b", "a"]])
    loss = rf.losses.CustomLoss(lambda f, y: ((f - y) ** 2, 2 * (f - y), 2 + 0 * f))
    for estimator in KernelRidge(), KernelRegressor(loss=loss, **GIVEN):
        estimator.fit(sparse.csc_matrix(X), y)
        assert_array_equal(reopened(estimator).predict(X), estimator.predict(X))


def test_what_cannot_be_saved_or_opened(tmp_path):
    class Mine(KernelRidge):
        pass

    with pytest.raises(NotFittedError):
        KernelRegressor().save(tmp_path / "file")
    for estimator, message in [
        (Mine(), "subclass"),
        (KernelRidge(kernel="cosine"), "CustomKernel"),
        (GaussianProcessRegressor(optimizer=lambda f, x, bounds: (x, 0.0)), "optimizer holds"),
    ]:
        with pytest.raises(TypeError, match=message):
            estimator.fit(X, y).save(tmp_path / "file")
    assert not list(tmp_path.iterdir())
    (ridge := fitted("ridge")[-1]).save(tmp_path / "estimator")
    ridge.model_.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"kind 'estimator'.*rkhs_fast\.sklearn\.load"):
        rf.load(tmp_path / "estimator")
    with pytest.raises(ValueError, match=r"kind 'model'.*rkhs_fast\.load"):
        load(tmp_path / "model")
    for change in {"estimator": "load"}, {"state": '{"predict": 1}'}, {"state": '{"a": ["b"]}'}:
        with np.load(tmp_path / "estimator") as members:
            np.savez(tmp_path / "changed.npz", **dict(members) | change)
        with pytest.raises(ValueError, match=r"damaged.*unknown"):
            load(tmp_path / "changed.npz")


def through_onnx(pipeline, rows, **options):
    skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    proto = skl2onnx.to_onnx(pipeline, rows[:1], **options)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"X": rows})


@every_case
@pytest.mark.parametrize(
    ("dtype", "opset", "tolerance"), [(np.float64, None, 1e-9), (np.float32, 15, 1e-4)]
)
def test_a_pipeline_under_onnxruntime(name, dtype, opset, tolerance):
    pipeline, rows = fitted(name), QUERIES.astype(dtype)
    options = {"zipmap": False} if is_classifier(pipeline) else None
    *labels, found = through_onnx(pipeline, rows, options=options, target_opset=opset)
    expected = answers(pipeline, rows)
    if labels:
        assert_array_equal(labels[0], expected.pop(0))
    assert found.dtype == dtype
    scale = abs(expected[0]).max()
    assert_allclose(found, expected[0].reshape(len(rows), -1), 0, tolerance * scale)


@pytest.mark.parametrize("name", [name for name in CASES if is_classifier(CASES[name][0])])
def test_raw_scores_are_the_decision_function(name):
    pipeline = fitted(name)
    owner = id(pipeline) if name in ("two", "votes") else KernelClassifier
    options = {owner: {"zipmap": False, "raw_scores": True}}
    labels, found = through_onnx(pipeline, QUERIES, options=options)
    scores = pipeline.decision_function(QUERIES)
    assert_array_equal(labels, pipeline.predict(QUERIES))
    assert_allclose(found, scores if scores.ndim == 2 else np.c_[-scores, scores], 0, 1e-9)


def test_two_of_ours_in_one_pipeline_with_skl2onnxs_defaults():
    pipeline = make_pipeline(
        KernelFeatures(n_units=4), KernelClassifier(rf.Exponential(), reg=0.01)
    )
    labels, chances = through_onnx(pipeline.fit(X, WORDS), QUERIES)
    assert_array_equal(labels, pipeline.predict(QUERIES))
    assert_allclose(chances, pipeline.predict_proba(QUERIES), 1e-9)
    _, by_label = through_onnx(pipeline, QUERIES.astype(np.float32))
    assert_allclose(pd.DataFrame(by_label)[pipeline.classes_], chances, 1e-4)
    with pytest.raises(TypeError, match="not built in"):
        through_onnx(KernelRidge(kernel="precomputed").fit(np.eye(2), [1, 2]), np.eye(2))


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_estimators_of_version_3_open(name):
    """The regressor has a model of its errors' size, and the classifier has biases."""
    folder = Path(__file__).parents[1] / "fixtures" / "v3"
    unpickled = pickle.loads((folder / "estimators.pickle").read_bytes())[name]
    with np.load(folder / "estimator_answers.npz") as answers:
        for fitted in (load(folder / f"{name}.npz"), unpickled):
            if name == "classifier":
                found = fitted.predict_proba(answers["X"])
            else:
                found = [
                    *fitted.predict(answers["X"], True),
                    *fitted.predict_interval(answers["X"]),
                ]
            assert_allclose(found, answers[name], rtol=1e-8)
