"""A sparse inverse factor of M = K + diag(noise), to precondition rough kernels (Vecchia, 1988).

In a random order, each row is conditioned only on its nearest earlier rows. That gives a sparse U
with U U' near the inverse of M. It suits the problems that no low rank does: those in which a row's
neighbours screen it from all the rest.
"""

import math

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..._linalg.cg import Operator
from ..._linalg.dense import row_dots
from ..._model.cells import Cells
from ..._native.types import Array
from ..._runtime import memory, threads
from ..._runtime.arrays import is_dense
from ..._runtime.deferred import cached_property
from ..._runtime.sampling import evenly_spaced
from ...kernels._columns import TiledColumns
from ...kernels._images import images_of
from .system import KernelSystem

#: A row is conditioned on this many others.
_NEIGHBOURS = 48
#: Building the factor costs this many multiply-adds for each row, and holds this many bytes.
_ROW_COST = 1e6
_ROW_BYTES = 40 * _NEIGHBOURS
#: How well they screen is measured at this many rows, against this many neighbours.
_PROBES = 16
_MANY_NEIGHBOURS = 4 * _NEIGHBOURS
#: If the further neighbours lower the logarithm of a row's variance by g, conjugate gradients take
#: at most about the first of these numbers of steps, plus the second times the root of g.
_MIN_STEPS, _STEPS_PER_ROOT = 10, 450
#: The noise is at least this share of K(x, x), so that rounding leaves each block definite.
_MIN_NOISE_SHARE = 1e-12
_TASK_ROWS = 512


class VecchiaFactor:
    def __init__(self, system: KernelSystem) -> None:
        self._system = system

    @cached_property
    def _images(self) -> Array:
        system = self._system
        return images_of(system.kernel, system.X, np.full(system.m, 1 / system.m), clip=False)

    def cost(self, budget: float) -> float:
        """The predicted cost of a whole solve. It is infinite where that must exceed `budget`."""
        system, building = self._system, _ROW_COST * self._system.m
        if not (
            system.m > _MANY_NEIGHBOURS
            and building + _MIN_STEPS * system.product_cost < budget
            and isinstance(system.columns, TiledColumns)
            and is_dense(system.X)
            and memory.fits(_ROW_BYTES * system.m)
            and np.isfinite(self._images).all()
        ):
            return math.inf
        steps = _MIN_STEPS + _STEPS_PER_ROOT * math.sqrt(max(self._unscreened(), 0))
        cost = building + steps * system.product_cost
        return cost if cost < budget else math.inf

    def inverse(self, rng: np.random.Generator) -> Operator | None:
        """The product with U U', or None if rounding leaves a block indefinite."""
        order = rng.permutation(m := self._system.m)
        near = _earlier_neighbours(self._images[order])
        cells, columns = self._last_columns(np.where(near < 0, -1, order[near]))
        precisions = columns[cells.starts[1:] - 1]
        if not (np.isfinite(columns).all() and precisions.min() > 0):
            return None
        columns /= np.sqrt(precisions).repeat(np.diff(cells.starts))
        transposed = sparse.csr_array((columns, cells.members, cells.starts), (m, m))
        return lambda R: np.asarray(transposed.T @ (transposed @ R))

    def _last_columns(self, rows: Array) -> tuple[Cells, Array]:
        """A cell for each row of indices, of which -1 is none, with its `last_columns`."""
        system, starts = self._system, np.append(0, (rows >= 0).sum(axis=1).cumsum())
        cells = Cells(system.kernel, system.X, starts, rows[rows >= 0].astype(np.int32))
        return cells, cells.last_columns(
            np.maximum(system.noise, _MIN_NOISE_SHARE * system.diagonal)
        )

    def _unscreened(self) -> float:
        """By how much further neighbours lower the logarithm of a row's variance, on average."""

        def nearest_last(row: int) -> Array:
            squares = row_dots(gaps := self._images - self._images[row], gaps)
            near = np.argpartition(squares, _MANY_NEIGHBOURS)[: _MANY_NEIGHBOURS + 1]
            return np.asarray(near[np.argsort(-squares[near])])

        many = np.array(
            threads.run(nearest_last, range(m := self._system.m)[evenly_spaced(m, _PROBES)])
        )
        more, fewer = (
            columns[cells.starts[1:] - 1]
            for cells, columns in map(self._last_columns, (many, many[:, -_NEIGHBOURS - 1 :]))
        )
        return float(np.log(more / fewer).mean()) if min(more.min(), fewer.min()) > 0 else math.inf


def _earlier_neighbours(images: Array) -> Array:
    """Each row's nearest earlier rows and then the row itself, with -1 in the unused places."""
    near = np.full((len(images), _NEIGHBOURS + 1), -1)
    near[:, -1], stop = np.arange(len(images)), len(images)

    def fill(rows: Array) -> None:
        found = np.asarray(tree.query(images[rows], min(2 * _NEIGHBOURS + 2, tree.n))[1])
        found[found >= rows[:, None]] = -1
        first = np.argsort(found < 0, axis=1, kind="stable")[:, :_NEIGHBOURS]
        near[rows, : first.shape[1]] = np.take_along_axis(found, first, axis=1)

    while stop > 1:
        tree, stop = KDTree(images[:stop], balanced_tree=False), stop // 2
        rows = tree.indices[tree.indices >= stop]  # at least half of the tree comes before each
        threads.run(fill, [rows[task] for task in threads.slices(len(rows), _TASK_ROWS)])
    return near
