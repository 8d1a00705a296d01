"""Builds the graph of ONNX's standard operators that evaluates a `KernelModel`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._linalg.dense import row_dots
from .._native.types import Array, Profile
from .._runtime import arrays, memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .._runtime.sampling import evenly_spaced
from ..kernels._columns import DenseColumns
from ..kernels._columns.formula import OPERANDS, Step, Views, pop
from ..kernels._columns.maps import Circle, Globe, Map, Projection, Selection, Shift, origin_of
from ..kernels._tree import formula
from .model import KernelModel
from .polynomial import PolynomialTrend

#: A squared distance is expanded as |x|^2 - 2 x'z + |z|^2, which is quicker, if the rounding error
#: of that can change the outputs by no more than this share.
_EXPANSION_TOLERANCE = {FLOAT64: 1e-11, FLOAT32: 1e-5}
#: The outputs' size is measured at up to this many centres.
_MAX_MEASURED_CENTERS = 64
#: Protobuf cannot write 2 GiB. The constants may take all but 16 MiB, which is left for the nodes.
MAX_BYTES = 2**31 - 2**24


class Graph:
    """An ONNX graph under construction. Its values have names that begin with `prefix`.

    `size` counts the bytes of its constants, and those of any graph that this one will join.
    """

    def __init__(self, dtype: np.dtype[Any], prefix: str = "v", size: int = 0) -> None:
        self.size = size
        self.dtype = dtype
        self._names = (f"{prefix}{index}" for index in itertools.count())
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def name(self) -> str:
        return next(self._names)

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Add a constant, and return its name.

        A number becomes a 1 x 1 matrix, because onnxruntime fuses a scalar into a product as
        float32.
        """
        array = np.asarray(value, dtype or self.dtype)
        self.size += array.nbytes
        require_room(self.size)
        name = self.name()
        self.constants.append(
            numpy_helper.from_array(array if array.ndim else array[None, None], name)
        )
        return name

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output.

        Each input is a name, or a value that becomes a constant of the graph's precision.
        """
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = self.name()
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def cast(self, value: str, dtype: np.dtype[Any]) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshaped(self, value: str, *shape: int) -> str:
        return self("Reshape", value, self.constant(shape, np.int64))

    def port(self, name: str, shape: list[Any] | None) -> onnx.ValueInfoProto:
        """The declaration of an input or output of the graph."""
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, kind, shape)


def predictions(graph: Graph, model: KernelModel, X: str) -> str:
    """Add the nodes that evaluate the model, and return the name of its matrix of outputs.

    `X` names the matrix of rows, which must have the graph's precision.
    """
    if not model.kernel._trusted:
        raise TypeError(
            "a model with a CustomKernel cannot be exported, because ONNX cannot hold the "
            "function's code"
        )
    require_room(graph.size + _constant_entries(model) * graph.dtype.itemsize)
    Z, W = _units(model)
    allowed_ulps = _allowed_ulps(model, Z, W, graph.dtype)
    steps, views = formula(model.kernel, Z, FLOAT64)
    rows = mapped_views(graph, views, X)

    def constant(value: float) -> str:
        return graph("Add", graph("MatMul", X, np.zeros((Z.shape[1], 1))), np.full(len(Z), value))

    K = combined(graph, steps, lambda s: _leaf(graph, s.leaf, rows[s.view], allowed_ulps), constant)
    f = graph("Add", graph("MatMul", K, W), np.full(W.shape[1], model.intercept))
    return f if model.trend is None else graph("Add", f, _polynomial(graph, model.trend, X))


def _polynomial(graph: Graph, trend: PolynomialTrend, X: str) -> str:
    """The trend's values. They are computed in float64, as in the library."""
    X = graph("Sub", graph.cast(X, FLOAT64), graph.constant(trend.origin, FLOAT64))
    columns = [graph("MatMul", X, graph.constant(trend.axes, FLOAT64))]
    for lower, factors in trend._steps:
        pair = zip((columns[-1], columns[0]), (lower, factors), strict=True)
        columns.append(
            graph(
                "Mul", *(graph("Gather", a, graph.constant(at, np.int64), axis=1) for a, at in pair)
            )
        )
    coefficients = graph.constant(arrays.as_matrix(trend.coefficients), FLOAT64)
    return graph.cast(graph("MatMul", graph("Concat", *columns, axis=1), coefficients), graph.dtype)


def mapped_views(graph: Graph, views: Views, X: str) -> list[str]:
    """The names of the rows X in each of a kernel's views."""
    rows = [X]
    for source, function in views.maps.values():
        rows.append(_mapped(graph, function, rows[source]))
    return rows


def combined(
    graph: Graph, steps: list[Step], leaf: Callable[[Step], str], constant: Callable[[float], str]
) -> str:
    """The kernel's values, from those of its formula's leaves and constants."""
    stack: list[str] = []
    for step in steps:
        parts = pop(stack, OPERANDS[step.operation])
        match step.operation:
            case "leaf":
                stack.append(leaf(step))
            case "constant":
                stack.append(constant(step.amplitude))
            case "amplify":
                stack.append(graph("Mul", *parts, step.amplitude))
            case "add" | "multiply":
                stack.append(graph(step.operation[:3].title(), *parts))
            case _:
                stack += parts
    return stack[0]


def require_room(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"the ONNX graph would take at least {size / 2**30:.2f} GiB, but its format, protobuf, "
            "holds less than 2 GiB. Use fewer units (see n_units and compress), or save instead."
        )


def _constant_entries(model: KernelModel) -> int:
    """Count the weights and each leaf's dense copy of the centres, without making any copy."""
    steps, _ = formula(model.kernel, np.zeros((1, model.centers.shape[1])), FLOAT64)
    width: int = sum(step.leaf.Z.shape[1] for step in steps if step.operation == "leaf")
    return model.weights.size + model.n_units * width


def _units(model: KernelModel) -> tuple[Array, Array]:
    """Dense centres and a matrix of weights. A model without units gets one of weight zero."""
    Z, W = model.centers, arrays.clean(arrays.as_matrix(model.weights))
    if not model.n_units:
        return np.zeros((1, Z.shape[1])), np.zeros((1, W.shape[1]))
    if not arrays.is_dense(Z):
        size = 32 * Z.shape[0] * Z.shape[1]  # they are copied on their way into the graph
        memory.require(size, "ONNX's dense copy of the centres", "Use save instead.")
        Z = Z.toarray()
    return arrays.clean(Z), W


def _allowed_ulps(model: KernelModel, Z: Array, W: Array, dtype: np.dtype[Any]) -> float:
    """The error allowed in a kernel entry, in units of its last place.

    It is small if the weights cancel, because the outputs are then much smaller than their terms.
    """
    units = KernelModel(model.kernel, Z, W)
    sizes = abs(units.predict(Z[evenly_spaced(len(Z), _MAX_MEASURED_CENTERS)])).max(axis=0)
    roots = np.sqrt(np.abs(model.kernel._diagonal(Z)))
    terms = roots.max() * np.hypot.reduce(W * roots[:, None], axis=0, initial=0)
    shares = np.divide(sizes, terms, out=np.ones_like(sizes), where=terms > 0)
    return float(_EXPANSION_TOLERANCE[dtype] * shares.min() / np.finfo(dtype).eps)


def _mapped(graph: Graph, function: Map, X: str) -> str:
    """Apply a map of the features to X. It computes in float64, as it does in the library."""
    if isinstance(function, Selection):
        return graph("Gather", X, graph.constant(function.features, np.int64), axis=1)

    def double(value: Any) -> str:
        return graph.constant(value, FLOAT64)

    X = X if graph.dtype == FLOAT64 else graph.cast(X, FLOAT64)
    if isinstance(function, Shift):
        X = graph("Sub", X, double(function.origin))
    elif isinstance(function, Projection):
        X = X if function.origin is None else graph("Sub", X, double(function.origin))
        X = graph("MatMul", X, double(function.matrix))
    elif isinstance(function, Globe):
        # The sines of the longitude and the latitude, and then their cosines.
        X = graph("Max", graph("Min", X, double([np.inf, 90])), double([-np.inf, -90]))
        angles = graph("Add", graph("Concat", X, X, axis=1), double([0, 0, 90, 90]))
        sines = graph("Sin", graph("Mul", angles, double(math.pi / 180)))
        first, second = (
            graph("Gather", sines, graph.constant(at, np.int64), axis=1)
            for at in ([2, 0, 1], [3, 3, 3])
        )
        X = graph(
            "Mul", first, graph("Add", graph("Mul", second, double([1, 1, 0])), double([0, 0, 1]))
        )
    else:
        assert isinstance(function, Circle)
        rest = graph("Mod", X, double(function.period), fmod=1)
        half = graph("Mul", rest, double(math.pi / function.period))
        sine = graph("Sin", half)
        drop = graph("Mul", graph("Mul", sine, sine), double(-2))
        X = graph("Concat", drop, graph("Sin", graph("Add", half, half)), axis=1)
    return X if graph.dtype == FLOAT64 else graph.cast(X, graph.dtype)


def _leaf(graph: Graph, leaf: DenseColumns, X: str, allowed_ulps: float) -> str:
    """The kernel matrix between X and the centres, for one leaf of the kernel's tree."""
    (kind, offset, power), Z = leaf.profile, leaf.Z
    inverse = 1 / np.resize(leaf.scales, Z.shape[1])
    if kind == "polynomial":
        t = graph("Add", graph("MatMul", graph("Mul", X, inverse), (Z * inverse).T), offset)
        return t if power == 1 else graph("Pow", t, power)
    if kind == "laplacian_l1":
        return graph("Exp", graph("Neg", _direct_distances(graph, X, Z, inverse, square=False)))
    centred = (Z - (origin := origin_of(Z))) * inverse
    norms = row_dots(centred, centred)
    # The expansion errs by a few units in the last place of the squared norms. The centres' norms
    # stand in for a row's, because a row matters only when it is near a centre.
    slope = dict.fromkeys(("exponential", "polyharmonic", "multiquadric"), math.inf)
    slope["inverse_multiquadric"] = power / (offset or 1) ** 2
    if not 4 * slope.get(kind, 1.5) * (float(norms.max()) + 1) <= allowed_ulps:
        return profile_values(
            graph, leaf.profile, _direct_distances(graph, X, Z, inverse, square=True)
        )
    U = graph("Mul", graph("Sub", X, origin), inverse)
    own = graph("MatMul", graph("Mul", U, U), np.ones((len(inverse), 1)))
    t = graph("Add", graph("Add", graph("MatMul", U, -2 * centred.T), norms), own)
    return profile_values(graph, leaf.profile, graph("Abs", t))


def _direct_distances(graph: Graph, X: str, Z: Array, inverse: Array, *, square: bool) -> str:
    """Distances from direct differences, summed in a loop so that memory does not grow with d."""
    body = Graph(graph.dtype, f"{graph.name()}_")
    total, x, z, scale = ports = [body.name() for _ in range(4)]
    gap = body("Mul", body("Sub", x, z), scale)
    more = body("Add", total, body("Mul", gap, gap) if square else body("Abs", gap))
    inputs, outputs = ([body.port(name, None) for name in names] for names in (ports, [more]))
    zeros = graph("Add", graph("MatMul", X, np.zeros((len(inverse), 1))), np.zeros(len(Z)))
    columns = graph("Unsqueeze", graph("Transpose", X), graph.constant([2], np.int64))
    loop = helper.make_graph(body.nodes, body.name(), inputs, outputs)
    return graph("Scan", zeros, columns, Z.T, inverse[:, None], body=loop, num_scan_inputs=3)


def profile_values(graph: Graph, profile: Profile, t: str) -> str:
    """The kernel's value as a function of the squared distance t."""
    kind, offset, power = profile
    if kind == "gaussian":
        return graph("Exp", graph("Mul", t, -0.5))
    if kind == "inverse_multiquadric":
        return graph("Pow", graph("Add", t, offset**2), -power)
    if kind == "multiquadric":
        return graph("Neg", graph("Sqrt", graph("Add", t, 1)))
    if kind == "polyharmonic":
        values = graph("Mul", graph("Pow", t, power / 2), 1 if int(power) & 2 else -1)
        if power % 2:
            return values
        log_t = graph("Log", graph("Max", t, np.finfo(graph.dtype).tiny))
        return graph("Mul", values, graph("Mul", log_t, 0.5))
    twice_nu = {"exponential": 1, "matern32": 3, "matern52": 5}[kind]
    # The cap keeps an infinite distance from making infinity times zero.
    a = graph("Min", graph("Sqrt", graph("Mul", t, twice_nu)), 1e4)
    decay = graph("Exp", graph("Neg", a))
    if twice_nu == 1:
        return decay
    rise = a if twice_nu == 3 else graph("Mul", a, graph("Add", graph("Mul", a, 1 / 3), 1))
    return graph("Mul", graph("Add", rise, 1), decay)
