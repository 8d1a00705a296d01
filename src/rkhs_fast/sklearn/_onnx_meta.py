"""Guarding the export of meta-estimators around ours, some of which skl2onnx silently gets wrong.

Their converters belong to skl2onnx. So our converter can only give them the raw scores that they
meant to ask for, or raise an error.
"""

from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, StackingClassifier
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import Pipeline

from .._api.estimators import gives_log_odds
from ._classifier import KernelClassifier


def needs_raw_scores(scope: Any, container: Any, estimator: Any) -> bool:
    """Whether the graph needs the estimator's `decision_function` rather than its probabilities.

    Raises ValueError if skl2onnx would convert a meta-estimator around it wrongly.
    """
    models = {id(each.raw_operator): each.raw_operator for each in scope.operators.values()}
    around = [model for model in models.values() if _holds(model, estimator)]
    # The outermost pipeline gets no operator, so its only trace is an id among the options.
    needed = len(around) == 1 and any(
        isinstance(key, int) and key not in models and options.get("raw_scores")
        for key, options in (container.options or {}).items()
    )
    for meta in around:
        raw = container.get_options(meta).get("raw_scores", False)
        if fault := _fault(meta, raw):
            raise ValueError(f"skl2onnx would convert this {type(meta).__name__} wrongly: {fault}")
        needed |= any(_last(member) is estimator for member in _scored(meta, raw))
    return needed


def _holds(value: Any, estimator: Any) -> bool:
    """Whether the value is the estimator, or contains it within scikit-learn's own objects."""
    if type(value).__module__.startswith("sklearn."):
        value = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, list | tuple):
        return any(_holds(part, estimator) for part in value)
    return value is estimator


def _last(model: Any) -> Any:
    """The estimator that predicts for a pipeline or a search. Neither passes raw_scores on."""
    if isinstance(model, Pipeline):
        return _last(model[-1])
    return _last(model.best_estimator_) if isinstance(model, GridSearchCV) else model


def _scored(meta: Any, raw: bool) -> list[Any]:
    """The members from which the meta-estimator takes raw scores, if they have any."""
    if isinstance(meta, CalibratedClassifierCV):
        return [each.estimator for each in meta.calibrated_classifiers_]
    if isinstance(meta, StackingClassifier):
        pairs = zip(meta.estimators_, meta.stack_method_, strict=False)
        members = [member for member, method in pairs if method == "decision_function"]
        return [*members, meta.final_estimator_] if raw else members
    if raw or isinstance(meta, OneVsOneClassifier):
        return list(getattr(meta, "estimators_", [meta]))
    return []


def _fault(meta: Any, raw: bool) -> str | None:
    """What skl2onnx gets wrong, and what to do instead."""
    k = len(getattr(meta, "classes_", ()))
    for member in _scored(meta, raw):
        cut_off = (last := _last(member)) is not member and not isinstance(last, KernelClassifier)
        if cut_off and hasattr(last, "decision_function"):
            return (
                f"it takes the probabilities of the {type(last).__name__} in a "
                f"{type(member).__name__} for its scores; wrap the {type(last).__name__} alone"
            )
    match meta:
        case CalibratedClassifierCV() if meta.method != "sigmoid":
            return f'it does not follow method="{meta.method}"; use method="sigmoid"'
        case TunedThresholdClassifierCV():
            return "it ignores the threshold; convert estimator_, and apply best_threshold_ to that"
        case OneVsOneClassifier() if not np.array_equal(meta.classes_, np.arange(k)):
            return "it gives a class's index for its label; use the labels 0, 1, 2, ..."
        case OneVsRestClassifier() if k > 2 and not (raw or meta.multilabel_):
            last = _last(meta.estimators_[0])
            if isinstance(last, KernelClassifier) and not gives_log_odds(last.loss):
                return (
                    "it chooses the label by the probabilities and not by the scores; use "
                    'KernelClassifier(multi_class="ovr") alone, or the option raw_scores'
                )
        case BaggingClassifier() if any(len(each.classes_) < k for each in meta.estimators_):
            return "it needs every member to have seen every class; raise max_samples"
        case StackingClassifier() if {*meta.stack_method_} - {"predict_proba"}:
            if k == 2 or "predict" in meta.stack_method_:
                return f'it cannot stack {meta.stack_method_}; use stack_method="predict_proba"'
    return None
