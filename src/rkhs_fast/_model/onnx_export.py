"""Exports either kind of model as an ONNX file's contents."""

import json

import onnx
from onnx import helper

from .local import LocalModel
from .model import KernelModel
from .onnx_cells import local_part
from .onnx_graph import Graph, predictions

#: This operator set is old enough for the runtimes in use.
OPSET = 17
#: This version of the file format came with that operator set.
_IR_VERSION = 8


def exported(model: KernelModel | LocalModel) -> onnx.ModelProto:
    plain = model.coarse if isinstance(model, LocalModel) else model
    graph = Graph(plain.weights.dtype)
    f = outputs_of(graph, model, "X")
    f = f if plain.weights.ndim == 2 else graph.reshaped(f, -1)
    graph.nodes.append(helper.make_node("Identity", [f], ["f"]))
    inputs = [graph.port("X", ["batch", model.centers.shape[1]])]
    outputs = [graph.port("f", ["batch", *plain.weights.shape[1:]])]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, type(model).__name__, inputs, outputs, graph.constants),
        producer_name="rkhs_fast",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    if model.feature_names is not None:
        helper.set_model_props(proto, {"feature_names": json.dumps(model.feature_names)})
    return proto


def outputs_of(graph: Graph, model: KernelModel | LocalModel, X: str) -> str:
    """`predictions` for either kind of model."""
    if isinstance(model, KernelModel):
        return predictions(graph, model, X)
    return graph("Add", predictions(graph, model.coarse, X), local_part(graph, model, X))
