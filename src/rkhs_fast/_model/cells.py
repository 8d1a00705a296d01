"""`Cells`, small overlapping sets of points, each with a kernel expansion of its own.

The native core solves and evaluates the cells of a built-in kernel on dense points, many in one
call. For other kernels and for sparse points, Python computes each cell's kernel matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._native.cells import BLENDED, CellKernel, solve_gram
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean, is_dense
from .._runtime.deferred import cached_property
from .._runtime.sampling import evenly_spaced
from ..kernels import Kernel
from ..kernels._columns import Columns, TiledColumns
from .anchors import Blend

#: A kernel's maps take their origin from this many of the points.
_ORIGIN_POINTS = 16


class CellSolution(NamedTuple):
    #: A row for each member of each cell.
    weights: Array
    #: For each member that is held out, what the cell's other members predict, and its variance.
    predictions: Array
    variances: Array

    @classmethod
    def zeros(cls, members: int, held: int, k: int) -> "CellSolution":
        return cls(np.zeros((members, k)), np.zeros((held, k)), np.zeros(held))


@dataclass(frozen=True, eq=False)
class Cells:
    """Cell c holds the points whose indices are `members[starts[c]:starts[c + 1]]`."""

    kernel: Kernel
    points: Points
    starts: Array
    members: Array

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __len__(self) -> int:
        return len(self.starts) - 1

    def span(self, cell: int) -> slice:
        """The cell's place in `members`, and in its weights."""
        return slice(self.starts[cell], self.starts[cell + 1])

    def tasks(self) -> list[slice]:
        """Ranges of cells, each of which is worth a task when the cells are solved."""
        sizes = np.diff(self.starts).astype(np.float64)
        return threads.split(len(self), float(np.mean(sizes**2 * (sizes / 6 + self._columns.cost))))

    def part(self, cells: slice) -> tuple["Cells", Array]:
        """These cells with only their own points, and the indices of those points."""
        starts = self.starts[cells.start : cells.stop + 1]
        used, members = np.unique(self.members[starts[0] : starts[-1]], return_inverse=True)
        return Cells(
            self.kernel, self.points[used], starts - starts[0], members.astype(np.int32)
        ), used

    def solve(self, cells: slice, noise: Array, y: Array, held: Array, out: CellSolution) -> None:
        """Solve (K + diag(noise)) weights = y in these cells. `noise` and y are by point.

        The last members of cell c are also predicted from its others, into the rows from `held[c]`
        to `held[c + 1]`.
        """
        if self._native is not None:
            self._native.solve(cells.start, cells.stop, noise, y, held, *out)
            return
        for cell in range(cells.start, cells.stop):
            span, last = self.span(cell), slice(held[cell], held[cell + 1])
            if len(own := self.members[span]):
                K = self.kernel._columns(self.points[own]).symmetric_gram()
                results = out.weights[span], out.predictions[last], out.variances[last]
                solve_gram(K, noise[own], y[own], len(own) - len(results[1]), *results)

    def last_columns(self, noise: Array) -> Array:
        """The last column of each cell's (K + diag(noise))^-1, for a kernel that is native."""
        native, none = self._native, np.zeros(len(self.starts), np.int64)
        assert native is not None
        found = CellSolution.zeros(len(self.members), 1, 1)
        threads.run(
            lambda c: native.solve(c.start, c.stop, noise, None, none, *found), self.tasks()
        )
        return found.weights[:, 0]

    def values(self, X: Points, blend: Blend, weights: Array) -> Array:
        """The function of each of a row's cells at that row, of shape (q, BLENDED, k)."""
        q, k = X.shape[0], weights.shape[1]
        f, order = np.zeros((q * BLENDED, k)), blend.cells.argsort(axis=None)
        if (native := self._native) is not None:
            assert isinstance(self._columns, TiledColumns)
            queries, cost = self._columns._inputs(X), self._mean_size * (self._columns.cost + k)
            if len(order) * cost < threads.MIN_TASK:
                native.product(queries, blend.nearest, order, weights, f, True)
            else:
                threads.run(
                    lambda some: native.product(
                        queries, blend.nearest, order[some], weights, f, False
                    ),
                    threads.split(len(order), cost),
                )
            return f.reshape(q, BLENDED, k)

        def evaluate(task: tuple[int, Array]) -> None:
            span, entries = self.span(task[0]), task[1]
            columns = self.kernel._columns(self.points[self.members[span]])
            f[entries] = columns.product(X[entries // BLENDED], weights[span])

        threads.run(evaluate, list(self.queried(blend)), parallel=self.kernel._thread_safe)
        return f.reshape(q, BLENDED, k)

    def queried(self, blend: Blend) -> Iterator[tuple[int, Array]]:
        """Each cell that has members and a share in some rows, with its entries in the shares."""
        cells, entries = blend.cells.ravel(), np.flatnonzero(blend.shares)
        entries = entries[np.argsort(cells[entries], kind="stable")]
        found, firsts = np.unique(cells[entries], return_index=True)
        for cell, (start, stop) in zip(found, pairwise([*firsts, len(entries)]), strict=True):
            if self.starts[cell] < self.starts[cell + 1]:
                yield cell, entries[start:stop]

    @cached_property
    def _mean_size(self) -> float:
        return len(self.members) / len(self)

    @cached_property
    def _columns(self) -> Columns:
        return self.kernel._columns(
            self.points[evenly_spaced(self.points.shape[0], _ORIGIN_POINTS)]
        )

    @cached_property
    def _native(self) -> CellKernel | None:
        if not (isinstance(columns := self._columns, TiledColumns) and is_dense(self.points)):
            return None
        scales = [clean(np.resize(leaf.scales, leaf.Z.shape[1])) for leaf in columns.leaves]
        inputs = columns._inputs(self.points)
        return CellKernel(columns.packed, inputs, scales, self.starts, self.members)


def blended(shares: Array, values: Array) -> Array:
    """The sum of each row's values, which have shape (q, BLENDED, ...), times their shares."""
    terms = shares.reshape(*shares.shape, *[1] * (values.ndim - 2)) * values
    return np.asarray(terms[:, 0] + terms[:, 1] + terms[:, 2])  # in one order, whatever q is
