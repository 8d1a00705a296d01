"""Each meta-estimator that skl2onnx converts, around ours: its graph is right, or it is refused."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, multiclass, multioutput
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, RANSACRegressor
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor

skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
from skl2onnx._supported_operators import sklearn_operator_name_map  # noqa: E402
from skl2onnx.sklapi import CastRegressor  # noqa: E402

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(60, 2)), RNG.normal(size=(100, 2)).astype(np.float32)
y = np.sin(X[:, 0]) + X[:, 1] + 0.5 * RNG.normal(size=60)
TWO, THREE = np.where(y > 0.5, "oak", "ash"), np.digitize(y, [-0.7, 0.7])
CLASSIFIER, REGRESSOR = (k(rf.Gaussian(), reg=0.01) for k in (KernelClassifier, KernelRegressor))
LOGISTIC, FEATURES = clone(CLASSIFIER).set_params(loss="logistic"), KernelFeatures(n_units=3)
SCALED, SEARCHED = make_pipeline(StandardScaler(), CLASSIFIER), GridSearchCV(CLASSIFIER, {}, cv=2)
CLASSIFIERS = [("a", CLASSIFIER), ("b", SCALED)]
REGRESSORS = [("a", REGRESSOR), ("b", make_pipeline(StandardScaler(), REGRESSOR))]


def calibrated(estimator, **options):
    return CalibratedClassifierCV(estimator, cv=2, **options)


def stacked(method):
    return ensemble.StackingClassifier(CLASSIFIERS, CLASSIFIER, cv=2, stack_method=method)


ANY_LABELS = [
    calibrated(CLASSIFIER),
    calibrated(clone(CLASSIFIER).set_params(loss="hinge"), ensemble=False),
    calibrated(SCALED),
    calibrated(GridSearchCV(SCALED, {}, cv=2)),
    calibrated(multiclass.OneVsRestClassifier(SEARCHED)),
    ensemble.AdaBoostClassifier(CLASSIFIER, n_estimators=2, random_state=0),
    ensemble.BaggingClassifier(CLASSIFIER, 2, max_features=1, random_state=0),
    ensemble.VotingClassifier(CLASSIFIERS, voting="hard", flatten_transform=False),
    ensemble.VotingClassifier(CLASSIFIERS, voting="soft", flatten_transform=False),
    multiclass.OneVsRestClassifier(LOGISTIC),
    stacked("auto"),
    SEARCHED,
]
RIGHT = [
    *((meta, labels) for meta in ANY_LABELS for labels in (TWO, 10 * THREE)),
    (stacked("decision_function"), THREE),
    (multiclass.OneVsOneClassifier(SCALED), THREE),
    (multiclass.OneVsRestClassifier(CLASSIFIER), TWO),
    (multiclass.OneVsRestClassifier(CLASSIFIER), 1 * (np.c_[X, y] > 0)),
    (multioutput.MultiOutputClassifier(CLASSIFIER), np.c_[THREE, THREE[::-1]]),
    (multioutput.MultiOutputRegressor(REGRESSOR), np.c_[y, -y]),
    (ensemble.AdaBoostRegressor(REGRESSOR, n_estimators=3, random_state=0), y),
    (ensemble.BaggingRegressor(REGRESSOR, 2, max_features=1, random_state=0), y),
    (ensemble.StackingRegressor(REGRESSORS, REGRESSOR, cv=2, passthrough=True), y),
    (ensemble.VotingRegressor(REGRESSORS, weights=np.array([1.0, 2.0])), y),
    (RANSACRegressor(REGRESSOR, min_samples=30, max_trials=2, random_state=0), y),
    (CastRegressor(REGRESSOR), y),
    (make_pipeline(StandardScaler(), REGRESSOR), y),
    (make_union(FEATURES, StandardScaler()), y),
    (make_column_transformer((FEATURES, [1]), remainder="passthrough"), y),
]
SMALL_BAGS = ensemble.BaggingClassifier(SCALED, 3, max_samples=20, random_state=0)
REFUSED = [
    (calibrated(CLASSIFIER, method="isotonic"), TWO, 'use method="sigmoid"'),
    (calibrated(make_pipeline(FEATURES, LogisticRegression())), TWO, "LogisticRegression alone"),
    (TunedThresholdClassifierCV(SCALED, cv=2), TWO, "ignores the threshold"),
    (multiclass.OneVsOneClassifier(CLASSIFIER), 10 * THREE, "labels 0, 1, 2"),
    (multiclass.OneVsRestClassifier(CLASSIFIER), THREE, 'multi_class="ovr"'),
    (stacked("decision_function"), TWO, "cannot stack"),
    (stacked("predict"), THREE, "cannot stack"),
    (SMALL_BAGS, np.digitize(y, np.sort(y)[[30, 59]]), "every class"),
]


def name_of(value):
    return type(value).__name__ if hasattr(value, "fit") else ""


def converted(meta):
    options = {id(meta): {"zipmap": False}} if is_classifier(meta) else None
    return skl2onnx.to_onnx(meta, QUERIES[:1], options=options)


@pytest.mark.parametrize(("meta", "targets"), RIGHT, ids=name_of)
def test_the_graph_answers_as_the_meta_estimator_does(meta, targets):
    meta = clone(meta).fit(X, targets)
    session = onnxruntime.InferenceSession(converted(meta).SerializeToString())
    *labels, found = session.run(None, {"X": QUERIES})
    methods = ["predict", "transform"]
    if labels:
        assert_array_equal(labels[0].ravel(), meta.predict(QUERIES).ravel())
        methods = ["predict_proba", "decision_function"]
    for method in [name for name in methods if hasattr(meta, name)][:1]:
        expected = getattr(meta, method)(QUERIES)
        assert_allclose(np.reshape(found, np.shape(expected)), expected, 0, 1e-5)


@pytest.mark.parametrize(("meta", "targets", "message"), REFUSED, ids=name_of)
def test_what_skl2onnx_would_get_wrong_is_refused(meta, targets, message):
    with pytest.raises(ValueError, match=f"skl2onnx would convert .* wrongly: .*{message}"):
        converted(clone(meta).fit(X, targets))


def test_no_meta_estimator_is_left_out():
    members = {"estimator", "estimators", "steps", "transformers", "transformer_list"}
    kinds = filter(None, sklearn_operator_name_map)
    metas = {k.__name__ for k in kinds if members & {*inspect.signature(k.__init__).parameters}}
    selectors = {"RFE", "RFECV", "SelectFromModel"}  # their graphs do not hold the estimator
    assert metas - selectors == {name_of(meta) for meta, *_ in RIGHT + REFUSED}


def test_the_members_share_protobufs_limit(monkeypatch):
    monkeypatch.setattr("rkhs_fast._model.onnx_graph.MAX_BYTES", 3000)
    converted(clone(REGRESSOR).fit(X, y))
    with pytest.raises(ValueError, match="2 GiB"):
        converted(ensemble.VotingRegressor(REGRESSORS).fit(X, y))
