"""The posterior variance and covariance of a local model.

Each cell is a Gaussian process given its own points. With the shares w_c and the cells' posterior
errors e_c taken as independent, the error of the blend is modelled as the sum of sqrt(w_c) e_c.
That is a valid process, whose variance is the blend of the cells' variances. A cell sees only some
of the rows, so this variance is never less than the exact process's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._data.trend import NO_TREND
from .._model import LocalModel
from .._model.cells import blended
from .._native.cells import BLENDED
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean, distinct_rows
from .factorization import require_covariance
from .posterior import ExactPosterior


def noise_groups(noise: Array, k: int) -> list[tuple[Array, Array]]:
    """Each distinct column of the noise, after the indices of those of k outputs that have it."""
    columns = clean(noise.T)
    first, group = distinct_rows(columns) if len(columns) > 1 else ([0], np.zeros(k))
    return [(np.flatnonzero(group == at), columns[own]) for at, own in enumerate(first)]


@dataclass(frozen=True)
class CellPosterior:
    """The posterior of outputs that have this noise at each of the model's points.

    A cell is factored whenever it is asked for, since all the factors would dwarf the model.
    """

    model: LocalModel
    noise: Array
    #: The number of rows that the points stand for.
    m: int = 0

    def picked(self, outputs: Array) -> "CellPosterior":
        return self

    def variance(self, X: Points) -> Array:
        shares, found = self._each_cell(X, lambda posterior, rows: posterior.variance(rows))
        variances = np.repeat(self.model.kernel._diagonal(X), BLENDED)  # those of an empty cell
        for entries, own in found:
            variances[entries] = own
        return blended(shares, variances.reshape(shares.shape))

    def covariance(self, X: Points) -> Array:
        require_covariance(q := X.shape[0], BLENDED * q)
        shares, found = self._each_cell(X, lambda posterior, rows: posterior.covariance(rows))
        C, unused = np.zeros((q, q)), shares.flatten()
        for entries, own in found:
            roots, rows = np.sqrt(shares.flat[entries]), entries // BLENDED
            C[np.ix_(rows, rows)] += own * np.outer(roots, roots)
            unused[entries] = 0
        C.flat[:: q + 1] += unused.reshape(shares.shape).sum(axis=1) * self.model.kernel._diagonal(
            X
        )
        return C

    def _each_cell(
        self, X: Points, function: Callable[[ExactPosterior, Points], Array]
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """The shares, and for each cell its entries among them, with the function at their rows."""
        kernel, anchors, cells = self.model.kernel, self.model._anchors, self.model._cells
        blend = anchors.blend(anchors.images(X))

        def apply(task: tuple[int, Array]) -> tuple[Array, Array]:
            own, entries = cells.members[cells.span(task[0])], task[1]
            y = np.zeros((len(own), 1))
            posterior = ExactPosterior(kernel, cells.points[own], y, self.noise[own], NO_TREND)
            return entries, function(posterior, X[entries // BLENDED])

        tasks = list(cells.queried(blend))
        return blend.shares, threads.run(apply, tasks, parallel=kernel._thread_safe)


def cell_variances(model: LocalModel, X: Points) -> Array:
    """The posterior variance of each output at each row."""
    found = np.empty((X.shape[0], np.size(model.intercept)))
    for outputs, noise in noise_groups(model._noise, found.shape[1]):
        found[:, outputs] = CellPosterior(model, noise).variance(X)[:, None]
    return found
