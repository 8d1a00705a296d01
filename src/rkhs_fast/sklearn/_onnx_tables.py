"""The converter with which skl2onnx exports a `TableEncoder`, alone or inside an estimator."""

from typing import Any

import numpy as np
from skl2onnx.common.data_types import DoubleTensorType, StringTensorType

from .._model.onnx_graph import Graph
from .._runtime.arrays import FLOAT64
from .._tables.onnx_rules import Input, features_of, filled
from ._encoder import TableEncoder


def is_one_matrix(inputs: Any) -> bool:
    return len(inputs) == 1 and not isinstance(inputs[0].type, StringTensorType)


def parse_encoder(
    scope: Any, encoder: TableEncoder, inputs: Any, custom_parsers: Any = None
) -> Any:
    """Declare the encoder's operator, whose one output is float64 whatever the inputs are."""
    operator = scope.declare_local_operator("RkhsFastTableEncoder", encoder)
    operator.inputs = inputs
    shape = [None, len(encoder.get_feature_names_out())]
    operator.outputs.append(scope.declare_local_variable("features", DoubleTensorType(shape)))
    return operator.outputs


def encoded(graph: Graph, encoder: TableEncoder, inputs: Any) -> str:
    """Add the nodes that turn the operator's inputs into a matrix of features."""
    if encoder._rules is None and is_one_matrix(inputs):
        X = graph.cast(inputs[0].full_name, FLOAT64)
        return X if encoder._medians is None else filled(graph, X, encoder._medians)
    rules, parts = encoder._all_rules(), []
    for rule, column in zip(rules, _columns(graph, encoder, inputs), strict=True):
        parts += [] if column is None else features_of(graph, rule, column)
    return graph("Concat", *parts, axis=1)


def _columns(graph: Graph, encoder: TableEncoder, inputs: Any) -> list[Input | None]:
    """Each column of the fit, or None if it is ignored.

    Inputs that bear the columns' names are matched by them. Any others go by position.
    """
    names = [str(name) for name in encoder._feature_names or range(encoder.n_features_in_)]
    widths = [each.type.shape[1] if len(each.type.shape) > 1 else 1 for each in inputs]
    cells = [(each, at, n) for each, n in zip(inputs, widths, strict=True) for at in range(n or 0)]
    used = [bool(rule["labels"]) for rule in encoder._all_rules()]
    named = {cell[0].raw_name: cell for cell in cells if cell[2] == 1}
    if named.keys() & set(names):
        if lost := [name for name in np.compress(used, names).tolist() if name not in named]:
            raise ValueError(f"the ONNX inputs lack the columns {lost}")
        cells = [named.get(name, cells[0]) for name in names]
    elif len(cells) != len(names):
        raise ValueError(
            f"the fit had {len(names)} columns, but the ONNX inputs declare {len(cells)}"
        )

    def column(name: str, variable: Any, place: int, width: int) -> Input:
        value = graph.reshaped(variable.full_name, -1, width)
        value = graph("Gather", value, graph.constant([place], np.int64), axis=1)
        is_text = isinstance(variable.type, StringTensorType)
        return Input(name, value if is_text else graph.cast(value, FLOAT64), is_text)

    return [
        column(name, *cell) if is_used else None
        for name, cell, is_used in zip(names, cells, used, strict=True)
    ]
