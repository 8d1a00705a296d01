"""The converters with which skl2onnx exports the estimators. Importing this module registers them.

Each exported graph computes in float64, whatever the type of its input.
"""

import math
from typing import Any

import numpy as np
from onnx import helper
from skl2onnx import update_registered_converter
from skl2onnx._parse import _parse_sklearn_classifier, _parse_sklearn_simple_model
from skl2onnx.common.data_types import DoubleTensorType, guess_tensor_type
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes

from .._model import KernelModel, Model
from .._model.onnx_export import outputs_of
from .._model.onnx_graph import Graph
from .._runtime.arrays import FLOAT32, FLOAT64, as_matrix
from ..losses import Poisson, _short_form
from ._classifier import _ABSENT_CLASS_GAP, _PREDICTED_CLASS_LEAD, KernelClassifier
from ._encoder import TableEncoder
from ._features import KernelFeatures
from ._gp import GaussianProcessRegressor
from ._gp_kernels import translate
from ._onnx_meta import needs_raw_scores
from ._onnx_tables import encoded, is_one_matrix, parse_encoder
from ._regressor import KernelRegressor
from ._ridge import KernelRidge

#: From this opset on, `Unsqueeze` takes its axes as an input.
_MIN_OPSET = 13
#: From this opset of ONNX-ML on, `LabelEncoder` takes its keys and values as attributes.
_ML_OPSET = 2
#: From this opset on, all the reductions take their axes as an input.
_AXES_INPUT_OPSET = 18


def _model_of(estimator: Any) -> Model:
    if not isinstance(estimator, GaussianProcessRegressor):
        model = estimator.model_
    elif (ours := translate(estimator.kernel_, estimator.X_train_)) is None:
        model = None
    else:
        W = as_matrix(estimator.alpha_) * np.ravel(estimator._y_train_std)
        level = np.broadcast_to(np.ravel(estimator._y_train_mean), W.shape[1])
        model = KernelModel(ours.kernel, estimator.X_train_, W, level)
    if not isinstance(model, Model):
        raise TypeError(f"the kernel {estimator.kernel!r} cannot be exported: it is not built in")
    return model


def _output_shape(operator: Any) -> None:
    rows, k = operator.inputs[0], np.size(_model_of(operator.raw_operator).intercept)
    operator.outputs[0].type = type(guess_tensor_type(rows.type))([rows.get_first_dimension(), k])


def _parse(scope: Any, estimator: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    """Declare the outputs, and before them an encoder's operator if the inputs are a table's."""
    if getattr(estimator, "encoder_", None) is not None and not is_one_matrix(inputs):
        inputs = parse_encoder(scope, estimator.encoder_, inputs)
    parse = _parse_sklearn_simple_model
    if isinstance(estimator, KernelClassifier):
        # ONNX's ZipMap takes only float32, so float64 probabilities stay a matrix.
        zipped = scope.get_options(estimator, {"zipmap": True})["zipmap"] is True
        if not (zipped and isinstance(inputs[0].type, DoubleTensorType)):
            parse = _parse_sklearn_classifier
    return parse(scope, estimator, inputs, custom_parsers=custom_parsers)


def _convert(scope: Any, operator: Any, container: Any) -> None:
    if len(operator.inputs) != 1:
        raise ValueError(
            f"the estimator takes one matrix, but got {len(operator.inputs)} inputs; join a "
            "frame's columns with a ColumnTransformer"
        )
    estimator, graph = operator.raw_operator, _new_graph(operator, container)
    model, raw = _model_of(estimator), needs_raw_scores(scope, container, estimator)
    encoder = getattr(estimator, "encoder_", None)
    if encoder is None or any(each.raw_operator is encoder for each in scope.operators.values()):
        X = graph.cast(operator.inputs[0].full_name, FLOAT64)
    else:
        X = encoded(graph, encoder, operator.inputs)
    f = outputs_of(graph, model, X)
    if isinstance(estimator, KernelClassifier):
        *results, f = _classified(graph, estimator, f, container.target_opset, raw=raw)
    else:
        counts = model.info is not None and model.info.loss == _short_form(Poisson())
        results, f = [], graph("Exp", f) if counts else f
    double = isinstance(operator.outputs[-1].type, DoubleTensorType)
    _add(graph, [*results, graph.cast(f, FLOAT64 if double else FLOAT32)], operator, container)


def _convert_encoder(scope: Any, operator: Any, container: Any) -> None:
    graph = _new_graph(operator, container)
    _add(graph, [encoded(graph, operator.raw_operator, operator.inputs)], operator, container)


def _new_graph(operator: Any, container: Any) -> Graph:
    if container.target_opset < _MIN_OPSET:
        raise ValueError(
            f"target_opset must be at least {_MIN_OPSET}, got {container.target_opset}"
        )
    return Graph(FLOAT64, f"{operator.full_name}_", sum(map(_bytes_of, container.initializers)))


def _add(graph: Graph, results: list[str], operator: Any, container: Any) -> None:
    """Put the graph in skl2onnx's container, with its results as the operator's outputs."""
    container.initializers += graph.constants
    for node in graph.nodes:
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        options |= {"op_domain": node.domain, "op_version": _ML_OPSET} if node.domain else {}
        container.add_node(node.op_type, [*node.input], [*node.output], name=node.name, **options)
    for result, output in zip(results, operator.outputs, strict=True):
        container.add_node("Identity", result, output.full_name, name=graph.name())


def _bytes_of(constant: Any) -> int:
    itemsize: int = helper.tensor_dtype_to_np_dtype(constant.data_type).itemsize
    return math.prod(constant.dims, start=itemsize)


def _classified(graph: Graph, classifier: Any, f: str, opset: int, *, raw: bool) -> tuple[str, str]:
    """The nodes for the labels, and for the probabilities or the `raw` scores, from the outputs f.

    They mirror `KernelClassifier._scores` and `KernelClassifier._probabilities`.
    """
    if not (raw or hasattr(classifier, "predict_proba")):
        raise ValueError("an earlier release kept no probabilities for this classifier; fit again")
    k = len(present := classifier._present)

    def reduced(operator: str, values: str, keepdims: int = 0) -> str:
        if opset < _AXES_INPUT_OPSET and operator != "ReduceSum":
            return graph(operator, values, axes=[-1], keepdims=keepdims)
        return graph(operator, values, graph.constant([-1], np.int64), keepdims=keepdims)

    scores = margins = (
        graph("MatMul", f, [[0, 1]]) if not np.ndim(classifier.model_.intercept) else f
    )
    if classifier._pairs:
        pair = np.zeros((k, k), np.int64)
        pair[np.triu_indices(k, 1)] = np.arange(k * (k - 1) // 2)
        # Each class's margins over all the classes, with 0 over itself.
        pair_margins = graph("Gather", f, graph.constant(pair + pair.T, np.int64), axis=1)
        pair_margins = graph("Mul", pair_margins, np.tri(k) - np.tri(k).T)
    if classifier._pairs == "odds":
        scores = margins = graph("Neg", reduced("ReduceLogSumExp", graph("Neg", pair_margins)))
    elif classifier._pairs == "votes":  # the first of the classes with most votes wins
        votes = reduced("ReduceSum", graph.cast(graph("Greater", pair_margins, 0), FLOAT64))
        total = reduced("ReduceSum", pair_margins)
        order = graph("Div", total, graph("Mul", graph("Add", graph("Abs", total), 1), 3 * k))
        scores = graph("Add", votes, graph("Sub", order, np.arange(k) / k))
        margins = reduced("ReduceMin", graph("Add", pair_margins, np.diag(np.full(k, np.inf))))
    best = graph("ArgMax", scores, axis=1, keepdims=1)
    classes = classifier.classes_[present]
    labels = graph.constant(classes.tolist(), object if isinstance(classes[0], str) else np.int64)
    labels = graph("Gather", labels, graph.reshaped(best, -1))
    to_all_classes = present[:, None] == np.arange(len(classifier.classes_))
    if raw:
        floor = graph("Sub", reduced("ReduceMin", scores, keepdims=1), _ABSENT_CLASS_GAP)
        floor = graph("Mul", floor, ~to_all_classes.any(axis=0))
        scores = graph("Add", graph("MatMul", scores, to_all_classes), floor)
        # For two classes, skl2onnx expects decision_function's negative and then itself.
        two = len(classifier.classes_) == 2
        return labels, graph("MatMul", scores, [[1, -1], [-1, 1]]) if two else scores
    logits = graph("Mul", margins, classifier._slope)
    logits = graph("Add", logits, np.zeros(k) + classifier._bias)
    wins = graph("Equal", best, graph.constant(np.arange(k), np.int64))
    behind = graph(
        "And", wins, graph("Less", logits, top := reduced("ReduceMax", logits, keepdims=1))
    )
    logits = graph("Where", behind, graph("Add", top, _PREDICTED_CLASS_LEAD), logits)
    probabilities = graph("Softmax", logits, axis=1)
    return labels, graph("MatMul", probabilities, to_all_classes)


for _kind in KernelRegressor, KernelRidge, KernelFeatures, GaussianProcessRegressor:
    update_registered_converter(
        _kind, f"RkhsFast{_kind.__name__}", _output_shape, _convert, parser=_parse
    )
update_registered_converter(
    TableEncoder, "RkhsFastTableEncoder", lambda _: None, _convert_encoder, parser=parse_encoder
)
update_registered_converter(
    KernelClassifier,
    "RkhsFastKernelClassifier",
    calculate_linear_classifier_output_shapes,
    _convert,
    parser=_parse,
    options={
        "zipmap": [True, False, "columns"],
        "output_class_labels": [False, True],
        "nocl": [False],
        "raw_scores": [False, True],
    },
)
