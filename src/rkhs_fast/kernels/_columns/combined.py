"""Nested kernels on sparse centres or with a custom part: their leaves' blocks, combined."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._native.tiles import ALIGN
from ..._native.types import Array, Points
from ..._runtime import threads
from .base import Columns
from .formula import OPERANDS, Step, Views, combine, cost, leaves, pop

#: Entries of a piece. A few such pieces stay in the second-level cache.
_PIECE = 1 << 16
#: Its most columns, which leaves it enough rows to pay for a call of each leaf.
_PIECE_WIDTH = 16 * ALIGN


class CombinedColumns(Columns):
    def __init__(self, steps: list[Step], views: Views, dtype: np.dtype[Any]) -> None:
        super().__init__(views.centers[0], dtype, cost(steps))
        self._steps, self._views = steps, views
        self.parallel = all(leaf.parallel for leaf in leaves(steps))

    def _combine(self, out: Array, fill: Callable[[Step, Array], None]) -> None:
        stack: list[Any] = []
        for step in self._steps:
            if step.operation == "leaf":
                stack.append(np.empty(out.shape, self.dtype))
                fill(step, stack[-1])
            else:
                operands = pop(stack, OPERANDS[step.operation])
                with np.errstate(over="ignore", invalid="ignore"):  # as on the tiles
                    stack.append(combine(step.operation, step.amplitude, operands))
        out[:] = stack[0]

    def _piece(self, views: list[Points], span: slice, out: Array) -> None:
        self._combine(out, lambda step, K: step.leaf.block(views[step.view], span, K))

    def block(self, X: Points, span: slice, out: Array) -> None:
        m, n = out.shape
        for rows in threads.slices(m, _PIECE // max(1, min(n, _PIECE_WIDTH))):
            views = self._views.of(X[rows])
            for part in threads.slices(n, _PIECE_WIDTH):
                columns = slice(span.start + part.start, span.start + part.stop)
                self._piece(views, columns, out[rows, part])

    def lower_block(self, rows: slice, out: Array) -> None:
        if self.parallel:
            super().lower_block(rows, out)
        else:  # a custom leaf checks its symmetry here
            self._combine(out, lambda step, K: step.leaf.lower_block(rows, K))

    def probe(self, X: Points, span: slice) -> None:
        if not self.parallel:
            views = self._views.of(X)
            for step in self._steps:
                if step.operation == "leaf":
                    step.leaf.probe(views[step.view], span)
