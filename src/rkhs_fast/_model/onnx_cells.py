"""Builds the ONNX graph of a local model's cells.

A loop takes one row at a time. It finds the row's anchors and gathers their cells' points, so the
memory does not grow with the number of rows.
"""

import numpy as np
from onnx import helper

from .._native.cells import BLENDED
from .._runtime import memory
from .._runtime.arrays import FLOAT64, is_dense
from ..kernels._columns import DenseColumns
from ..kernels._tree import formula
from .anchors import PADDING
from .local import LocalModel
from .onnx_graph import Graph, combined, mapped_views, predictions, profile_values, require_room


def local_part(graph: Graph, model: LocalModel, X: str) -> str:
    """Add the nodes that blend the cells at the rows X, and return the name of the result."""
    anchors, (m, d) = model._anchors, model.centers.shape
    require_room(graph.size + 8 * (m * d + model._weights.size))
    # A loop over no rows would fail, so a row of zeros is put first and dropped afterwards.
    X = graph("Concat", np.zeros((1, d)), X, axis=0)
    images = predictions(graph, anchors.embedding, X)
    images = graph("Min", graph("Max", images, anchors.box[0]), anchors.box[1])
    body = Graph(FLOAT64, f"{graph.name()}_", graph.size)
    ports = body.name(), body.name()
    f = _at_one_row(body, model, *(body.reshaped(port, 1, -1) for port in ports))
    inputs = [
        body.port(name, [size]) for name, size in zip(ports, (d, len(anchors.box[0])), strict=True)
    ]
    outputs = [body.port(f, [model._weights.shape[1]])]
    loop = helper.make_graph(body.nodes, body.name(), inputs, outputs, body.constants)
    graph.size = body.size
    f = graph("Scan", X, images, body=loop, num_scan_inputs=2)
    return graph("Slice", f, *(graph.constant([end], np.int64) for end in (1, 2**62)))


def _at_one_row(body: Graph, model: LocalModel, x: str, image: str) -> str:
    cells, sizes = model._cells, np.diff(model._cells.starts)

    def whole(value: object) -> str:
        return body.constant(value, np.int64)

    nearest, shares = _blend(body, model, image)
    # Each of the row's cells is padded to the largest size, with members of no weight.
    starts, ends = (
        body("Gather", whole(np.pad(bounds, (0, BLENDED))), nearest)
        for bounds in (cells.starts[:-1], cells.starts[1:])
    )
    places = body("Add", starts, whole(np.arange(sizes.max())))
    shares = body("Mul", shares, body.cast(inside := body("Less", places, ends), FLOAT64))
    places = body.reshaped(body("Where", inside, places, whole(0)), -1)
    members = body("Gather", body.constant(cells.members, np.int32), places)
    Z = body("Gather", _dense(model), members)
    steps, views = formula(model.kernel, _dense(model, slice(0, 1)), FLOAT64)
    rows, centers = mapped_views(body, views, x), mapped_views(body, views, Z)
    K = combined(
        body,
        steps,
        lambda step: _leaf(body, step.leaf, rows[step.view], centers[step.view]),
        lambda value: body("Identity", value),
    )
    terms = body.reshaped(body("Mul", K, body.reshaped(shares, -1, 1)), 1, -1)
    return body.reshaped(body("MatMul", terms, body("Gather", model._weights, places)), -1)


def _blend(body: Graph, model: LocalModel, image: str) -> tuple[str, str]:
    """Columns of the row's cells and their shares, as `Anchors.blend` gives them."""
    points = np.pad(model._anchors.points, ((0, BLENDED), (0, 0)), constant_values=PADDING)
    gaps = body("Sub", points, image)
    squares = body("MatMul", body("Mul", gaps, gaps), np.ones((points.shape[1], 1)))
    least, nearest, count = body.name(), body.name(), body.constant([BLENDED + 1], np.int64)
    top = helper.make_node("TopK", [squares, count], [least, nearest], least, axis=0, largest=0)
    body.nodes.append(top)
    first, last = (body.constant(at, np.int64) for at in (np.arange(BLENDED), [BLENDED]))
    bound = body("Gather", least, last)
    leads = body(
        "Div", body("Sub", bound, body("Gather", least, first)), body("Add", bound, 1e-300)
    )
    leads = body("Mul", leads, leads)
    total = body("Add", body("MatMul", np.ones((1, BLENDED)), leads), 1e-300)
    return body("Gather", nearest, first), body("Div", leads, total)


def _dense(model: LocalModel, rows: slice = slice(None)) -> object:
    if is_dense(Z := model.centers[rows]):
        return Z
    memory.require(
        32 * Z.shape[0] * Z.shape[1], "ONNX's dense copy of the rows", "Use save instead."
    )
    return Z.toarray()


def _leaf(body: Graph, leaf: DenseColumns, x: str, Z: str) -> str:
    """The column of one leaf's values between the row x and the points Z."""
    (kind, offset, power), d = leaf.profile, leaf.Z.shape[1]
    inverse, ones = 1 / np.resize(leaf.scales, d), np.ones((d, 1))
    if kind == "polynomial":
        products = body("Mul", body("Mul", Z, inverse), body("Mul", x, inverse))
        t = body("Add", body("MatMul", products, ones), offset)
        return t if power == 1 else body("Pow", t, power)
    gaps = body("Mul", body("Sub", Z, x), inverse)
    if kind == "laplacian_l1":
        return body("Exp", body("Neg", body("MatMul", body("Abs", gaps), ones)))
    return profile_values(body, leaf.profile, body("MatMul", body("Mul", gaps, gaps), ones))
