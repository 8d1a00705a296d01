"""The `Columns` of built-in kernels at dense centres, which the native core computes.

The core works in tiles, and uses each tile of K while it is in cache, so K is never stored.
`DenseColumns` is for one profile, and `NestedColumns` for a formula of several.
"""

from abc import abstractmethod
from collections.abc import Callable, Container
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ..._linalg.dense import dot, magnitudes
from ..._native import pointwise, tiles
from ..._native.types import Array, Points, Profile
from ..._runtime import threads
from ..._runtime.arrays import FLOAT64, clean, is_dense
from ..._runtime.blas_limit import serial_blas
from ..._runtime.loss_function import LossFunction
from .base import Columns, LossSums, Targets
from .formula import Step, Views, cost

#: For each node of a formula, whether to differentiate in its rows, centres and parameters.
WantedGradients: TypeAlias = list[tuple[bool, bool, bool]]
#: For each node, its gradients in its rows, centres, log length scales and log shape parameters.
NodeGradients: TypeAlias = list[tuple[Any, Any, Any, Any]]

#: A profile costs about this many multiply-adds, most of them in its exponential.
_PROFILE_COST = 16
#: Each feature of an L1 distance costs this many multiply-adds, because it is no matrix product.
_L1_COST = 3
#: Packing one entry of the centres costs this many multiply-adds, mostly in first touches of
#: memory.
_PACKING_COST = 100
#: The fused pass calls a custom loss on each of its short blocks. If a row of K costs fewer
#: multiply-adds than this, those calls take longer than computing K twice.
_MIN_ROW_COST_TO_FUSE = 4000
#: A task of `normal_product` needs this many rows to repay laying out the weights.
_NORMAL_MIN_ROWS = 256


class TiledColumns(Columns):
    """Columns that the native core computes from `packed`, a formula with any number of leaves."""

    packed: tiles.Formula

    @property
    @abstractmethod
    def leaves(self) -> list["DenseColumns"]: ...

    @abstractmethod
    def _inputs(self, X: Points) -> list[Array]:
        """The rows as each leaf sees them, and after those whatever `_gradients` needs."""

    @abstractmethod
    def _wanted(self, wrt: Container[str]) -> WantedGradients:
        """Which gradients the core must compute at each node, to give those in `wrt`."""

    @abstractmethod
    def _gradients(
        self, found: NodeGradients, inputs: list[Array], span: slice, wrt: Container[str]
    ) -> tuple[Any, Any, Any]:
        """The gradients in the centres, the parameters and the rows, from those at the nodes."""

    def block(self, X: Points, span: slice, out: Array) -> None:
        self.packed.gram(self._inputs(X), out, span.start, span.stop)

    def block_product(self, X: Points, span: slice, W: Array, out: Array) -> None:
        self.packed.product(self._inputs(X), W, out, span.start, span.stop)

    def block_both_ways(self, X: Points, span: slice, W: Array, T: Array) -> tuple[Array, Array]:
        return self.packed.both_ways(self._inputs(X), W, T, span.start, span.stop)

    def block_fold(self, X: Points, factors: Array, T: Array, out: Array) -> Array:
        return self.packed.fold(self._inputs(X), factors, T, out)

    def normal_product(self, X: Points, targets: Targets, theta: Array) -> Array:
        """A' diag(p) A theta for A = [K(X, Z), 1], in the columns' precision. y is not read."""
        unit = magnitudes(theta)  # scaling by it keeps theta within float32's range
        scaled = (theta / unit).astype(self.dtype)

        def term(rows: slice) -> Array:
            p = np.ones((rows.stop - rows.start, 1))
            if targets.weight is not None:
                p[:, 0] = targets.weight[rows]
            max_weight = p.max() or 1.0
            p = (p / max_weight).astype(self.dtype)
            T, back = self.packed.normal(self._inputs(X[rows]), p, scaled[:-1], scaled[-1:])
            return np.asarray(
                np.vstack([back, T.sum(axis=0, dtype=FLOAT64)]) * (max_weight * targets.unit)
            )

        tasks = self._split_rows(X, self.cost + 2 * theta.shape[1], least=_NORMAL_MIN_ROWS)
        return np.asarray(unit * threads.add_up(term, tasks) if tasks else 0 * theta)

    def block_sums(
        self,
        X: Points,
        span: slice,
        targets: Targets,
        W: Array,
        intercept: Array,
        loss: pointwise.Pointwise | LossFunction,
        wrt: Container[str],
    ) -> LossSums:
        if not isinstance(loss, LossFunction):
            return self._fused(X, span, targets, W, intercept, loss, wrt)
        y = np.zeros((X.shape[0], len(intercept))) if targets.y is None else targets.y
        p = targets.unit * (np.ones(len(y)) if targets.weight is None else targets.weight)
        needs_backward = any(map(any, self._wanted(wrt))) or "weights" in wrt
        if len(W) * self.cost >= _MIN_ROW_COST_TO_FUSE and needs_backward:
            with np.errstate(all="ignore"):  # the loss itself refuses what is not finite
                sums = self._fused(X, span, targets, W, intercept, loss, wrt)
            return sums._replace(value=sums.value - dot(p, loss.floor(y))) if loss.floor else sums
        # Evaluate the custom loss once on all the rows. The gradients then take a second pass.
        f = np.empty(y.shape)
        self.block_product(X, span, W, f)
        values, slopes, _ = loss.evaluate(f + intercept, y)
        value = dot(p[p > 0], values[p > 0])
        adjoints = Targets(p[:, None] * slopes, None, 1.0)
        if not needs_backward:
            return LossSums(value, np.einsum("i,ij", p, slopes), None, None, None)
        sums = self._fused(X, span, adjoints, W, intercept, pointwise.Pairing(), wrt)
        return sums._replace(value=value)

    def _fused(
        self,
        X: Points,
        span: slice,
        targets: Targets,
        W: Array,
        intercept: Array,
        loss: pointwise.Pointwise | LossFunction,
        wrt: Container[str],
    ) -> LossSums:
        """The loss and its gradients, from one native pass over the rows."""
        inputs, wanted = self._inputs(X), self._wanted(wrt)
        *sums, found = self.packed.fused(
            inputs, *targets, W, intercept, loss, "weights" in wrt, wanted, span.start, span.stop
        )
        return LossSums._make((*sums, *self._gradients(found, inputs, span, wrt)))

    def block_contract(self, X: Points, span: slice, G: Array, wrt: Container[str]) -> LossSums:
        if G.dtype != FLOAT64 or G.strides[1] != G.itemsize or not G.flags.aligned:
            G = clean(G)
        inputs = self._inputs(X)
        value, found = self.packed.contract(inputs, G, self._wanted(wrt), span.start, span.stop)
        return LossSums(value, np.zeros(0), None, *self._gradients(found, inputs, span, wrt))

    @abstractmethod
    def own_inputs(self) -> list[Array]:
        """The centres as each leaf sees them."""

    @abstractmethod
    def symmetric_gradient(self, count: int, contract: Callable[[list[Any]], object]) -> Array:
        """The gradient in the parameters of sum(G * K(Z, Z)), for a symmetric G of `count` blocks.

        `contract` fills three arrays for each node, as `DiagonalBlocks.contract` does.
        """


class DenseColumns(TiledColumns):
    """The columns of one profile. `scales` is repeated along the features as often as it fits."""

    def __init__(
        self, profile: Profile, scales: tuple[float, ...], Z: Array, dtype: np.dtype[Any]
    ) -> None:
        Z = clean(Z, dtype)
        kind, offset, _ = profile
        d = Z.shape[1]
        super().__init__(Z, dtype, d * (_L1_COST if kind == "laplacian_l1" else 1) + _PROFILE_COST)
        self.profile, self.scales, self._n_scales = profile, scales, len(scales)
        self._n_shapes = 2 if kind == "inverse_multiquadric" else int(offset > 0)
        serial = Z.size * _PACKING_COST < 2 * threads.MIN_TASK
        self.packed = packed = tiles.Centers(profile, scales, Z, serial)
        if not serial:
            spans = threads.split(self.n, d * _PACKING_COST, multiple=tiles.ALIGN)
            threads.run(partial(packed.fill, Z), spans)

    @property
    def leaves(self) -> list["DenseColumns"]:
        return [self]

    def own_inputs(self) -> list[Array]:
        return [self.Z]

    def symmetric_gradient(self, count: int, contract: Callable[[list[Any]], object]) -> Array:
        d_scale, d_shape = np.empty((count, self.Z.shape[1])), np.zeros((count, 2))
        contract([(None, d_scale, d_shape)])
        return self.d_parameters(d_scale.sum(axis=0), d_shape.sum(axis=0))

    def d_parameters(self, d_log_scale: Array, d_log_shape: Array) -> Array:
        """The gradient in the kernel's parameters, from those that the core gives for this leaf."""
        if len(d_log_scale) > self._n_scales:
            d_log_scale = d_log_scale.reshape(-1, self._n_scales).sum(axis=0)
        if self._n_shapes:
            return np.concatenate([d_log_scale, d_log_shape[: self._n_shapes]])
        return d_log_scale

    def _inputs(self, X: Points) -> list[Array]:
        return [clean(X if isinstance(X, np.ndarray) else X.toarray(), self.dtype)]

    def _wanted(self, wrt: Container[str]) -> WantedGradients:
        return [("rows" in wrt, "centers" in wrt, "parameters" in wrt)]

    def _gradients(
        self, found: NodeGradients, inputs: list[Array], span: slice, wrt: Container[str]
    ) -> tuple[Any, Any, Any]:
        d_rows, d_centers, d_scale, d_shape = found[0]
        return d_centers, None if d_scale is None else self.d_parameters(d_scale, d_shape), d_rows


class NestedColumns(TiledColumns):
    """The columns of a formula in which every leaf is a `DenseColumns`."""

    def __init__(self, steps: list[Step], views: Views, dtype: np.dtype[Any]) -> None:
        # Counting every view's features also bounds the rows that a task maps at once.
        super().__init__(
            views.centers[0], dtype, cost(steps) + sum(Z.shape[1] for Z in views.centers[:-1])
        )
        self._steps, self._views = steps, views
        self._nodes = [step for step in steps if step.operation != "map"]
        self._leaf_views = [step.view for step in steps if step.operation == "leaf"]
        # Whether a map with parameters lies between the input and each view.
        self._has_parameters = [False]
        for source, function in views.maps.values():
            self._has_parameters.append(self._has_parameters[source] or function.n_parameters > 0)
        nodes = [(s.operation, s.amplitude, s.leaf and s.leaf.packed) for s in self._nodes]
        self.packed = tiles.Formula(nodes, self.n, dtype.itemsize)

    @property
    def leaves(self) -> list[DenseColumns]:
        return [step.leaf for step in self._steps if step.operation == "leaf"]

    def own_inputs(self) -> list[Array]:
        return [leaf.Z for leaf in self.leaves]

    def symmetric_gradient(self, count: int, contract: Callable[[list[Any]], object]) -> Array:
        found = [
            (
                np.zeros(node.leaf.Z.shape)
                if node.leaf and self._has_parameters[node.view]
                else None,
                np.empty((count, node.leaf.Z.shape[1])) if node.leaf else None,
                np.zeros((count, 2)),
            )
            for node in self._nodes
        ]
        contract(found)
        # The rows are the centres, so the gradient in them is the same.
        by_map = {view: np.zeros(f.n_parameters) for view, (_, f) in self._views.maps.items()}
        with serial_blas():
            self._pull(self._views.centers, [own[0] for own in found], False, by_map)
        sums = [[None if part is None else part.sum(axis=0) for part in own[1:]] for own in found]
        return self._in_order({view: 2 * own for view, own in by_map.items()}, sums)

    def _inputs(self, X: Points) -> list[Array]:
        views = self._views.of(X if is_dense(X) else X.toarray())
        cleaned = {view: clean(views[view], self.dtype) for view in set(self._leaf_views)}
        return [cleaned[view] for view in self._leaf_views] + views

    def _wanted(self, wrt: Container[str]) -> WantedGradients:
        rows, centers, parameters = (name in wrt for name in ("rows", "centers", "parameters"))
        # The gradient in a map's parameters needs those in both the mapped rows and centres.
        both = (parameters and self._has_parameters[node.view] for node in self._nodes)
        return [(rows or moved, centers or moved, parameters) for moved in both]

    def _gradients(
        self, found: NodeGradients, inputs: list[Array], span: slice, wrt: Container[str]
    ) -> tuple[Any, Any, Any]:
        rows, centers = inputs[len(self._leaf_views) :], [Z[span] for Z in self._views.centers]
        by_map = {view: np.zeros(f.n_parameters) for view, (_, f) in self._views.maps.items()}
        d_maps = by_map if "parameters" in wrt else None
        with serial_blas() if any(self._has_parameters) else nullcontext():
            d_rows = self._pull(rows, [own[0] for own in found], "rows" in wrt, d_maps)
            d_centers = self._pull(centers, [own[1] for own in found], "centers" in wrt, d_maps)
        if d_maps is None:
            return d_centers, None, d_rows
        return d_centers, self._in_order(by_map, [own[2:] for own in found]), d_rows

    def _in_order(self, by_map: dict[int, Array], found: list[Any]) -> Array:
        """The gradient in the parameters, from the maps' and from each node's scales and shape."""
        pieces, by_node = [], iter(found)
        for step in self._steps:
            if step.operation == "map":
                pieces.append(by_map[step.view])
                continue
            d_log_scale, d_log_shape = next(by_node)
            if step.operation == "leaf":
                pieces.append(step.leaf.d_parameters(d_log_scale, d_log_shape))
            elif step.operation in ("constant", "amplify"):
                pieces.append(d_log_shape[:1])
        return np.concatenate(pieces)

    def _pull(
        self,
        points: list[Array],
        by_node: list[Any],
        wants_input: bool,
        d_maps: dict[int, Array] | None,
    ) -> Array | None:
        """Take the leaves' gradients in the rows, or in the centres, back through the maps.

        The gradient in each map's parameters is added to its entry of `d_maps`, unless that is
        None. The result is the gradient in the unmapped points if `wants_input`, and else None.
        """
        totals = {
            view: np.zeros(points[view].shape)
            for view, has_parameters in enumerate(self._has_parameters)
            if wants_input or (has_parameters and d_maps is not None)
        }
        for node, gradient in zip(self._nodes, by_node, strict=True):
            if gradient is not None:
                totals[node.view] += gradient
        for view, (source, function) in reversed(self._views.maps.items()):
            if d_maps is not None and function.n_parameters:
                d_maps[view] += function.d_parameters(points[source], points[view], totals[view])
            if source in totals:
                function.pull(points[view], totals[view], totals[source])
        return totals.get(0)
