"""Nested built-in kernels on dense centres: one formula for the vector tiles."""

from collections.abc import Container
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..._native import tiles
from ..._native.types import Array, Points
from ..._runtime.arrays import clean, is_dense
from ..._runtime.blas_limit import serial_blas
from .dense import Found, TiledColumns, Wanted
from .formula import Step, Views, cost


class NestedColumns(TiledColumns):
    """Every leaf of `steps` is a DenseColumns."""

    def __init__(self, steps: list[Step], views: Views, dtype: np.dtype[Any]) -> None:
        # Counting every view's features also bounds the rows that a task maps at once.
        super().__init__(
            views.centers[0], dtype, cost(steps) + sum(Z.shape[1] for Z in views.centers[:-1])
        )
        self._steps, self._views = steps, views
        self._nodes = [step for step in steps if step.operation != "map"]
        self._seen = [step.view for step in steps if step.operation == "leaf"]
        # Whether a map with parameters lies between the input and each view.
        self._learned = [False]
        for source, function in views.maps.values():
            self._learned.append(self._learned[source] or function.n_parameters > 0)
        nodes = [(s.operation, s.amplitude, s.leaf and s.leaf.packed) for s in self._nodes]
        self.packed = tiles.Formula(nodes, self.n, dtype.itemsize)

    def _inputs(self, X: Points) -> list[Array]:
        views = self._views.of(X if is_dense(X) else X.toarray())
        cleaned = {view: clean(views[view], self.dtype) for view in set(self._seen)}
        return [cleaned[view] for view in self._seen] + views

    def _wanted(self, wrt: Container[str]) -> Wanted:
        rows, centers, parameters = (name in wrt for name in ("rows", "centers", "parameters"))
        both = (parameters and self._learned[node.view] for node in self._nodes)
        return [(rows or moved, centers or moved, parameters) for moved in both]

    def _gradients(
        self, found: Found, inputs: list[Array], span: slice, wrt: Container[str]
    ) -> tuple[Any, Any, Any]:
        rows, centers = inputs[len(self._seen) :], [Z[span] for Z in self._views.centers]
        by_map = {view: np.zeros(f.n_parameters) for view, (_, f) in self._views.maps.items()}
        shares = by_map if "parameters" in wrt else None
        with serial_blas() if any(self._learned) else nullcontext():
            d_rows = self._pull(rows, [own[0] for own in found], "rows" in wrt, shares)
            d_centers = self._pull(centers, [own[1] for own in found], "centers" in wrt, shares)
        if shares is None:
            return d_centers, None, d_rows
        pieces, by_node = [], iter(found)
        for step in self._steps:
            if step.operation == "map":
                pieces.append(by_map[step.view])
                continue
            _, _, d_log_scale, d_log_shape = next(by_node)
            if step.operation == "leaf":
                pieces.append(step.leaf.d_parameters(d_log_scale, d_log_shape))
            elif step.operation in ("constant", "amplify"):
                pieces.append(d_log_shape[:1])
        return d_centers, np.concatenate(pieces), d_rows

    def _pull(
        self, points: list[Array], by_node: list[Any], whole: bool, shares: dict[int, Array] | None
    ) -> Array | None:
        """Take the leaves' gradients in the rows, or in the centres, back through the maps.

        Adds to the maps' `shares` of the gradient in the parameters. Returns the gradient in the
        input if `whole`.
        """
        totals = {
            view: np.zeros(points[view].shape)
            for view, learned in enumerate(self._learned)
            if whole or (learned and shares is not None)
        }
        for node, gradient in zip(self._nodes, by_node, strict=True):
            if gradient is not None:
                totals[node.view] += gradient
        for view, (source, function) in reversed(self._views.maps.items()):
            if shares is not None and function.n_parameters:
                shares[view] += function.d_parameters(points[source], points[view], totals[view])
            if source in totals:
                function.pull(points[view], totals[view], totals[source])
        return totals.get(0)
