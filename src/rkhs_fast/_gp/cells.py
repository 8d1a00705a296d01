"""The posterior variance and covariance of a local model.

Each cell is a Gaussian process given its own points. With the shares w_c and the cells' posterior
errors e_c taken as independent, the error of the blend is modelled as the sum of sqrt(w_c) e_c.
That is a valid process, whose variance is the blend of the cells' variances. A cell sees only some
of the rows, so this variance is never less than the exact process's.

The error of a polynomial trend is added, times the share of the prior's deviation that the cells
leave.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data.trend import NO_TREND, trend_of
from .._linalg.dense import matmul, row_dots
from .._model import LocalModel
from .._model.anchors import Blend
from .._model.cells import blended
from .._native.cells import BLENDED
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean
from .._runtime.deferred import cached_property
from .._runtime.sampling import evenly_spaced
from ..kernels import Kernel
from ..kernels._gram import diagonal_slopes
from .factorization import require_covariance
from .posterior import ExactPosterior
from .process import equal_groups

#: The doubt about a polynomial trend is that which this many of the points leave.
_TREND_POINTS = 512


def noise_groups(noise: Array, k: int) -> list[tuple[Array, Array]]:
    """Each distinct column of the noise, after the indices of those of k outputs that have it."""
    groups = equal_groups(noise) if noise.shape[1] > 1 else [np.arange(k)]
    return [(outputs, clean(noise[:, outputs[0]])) for outputs in groups]


@dataclass(frozen=True)
class CellPosterior:
    """The posterior of outputs that have this noise at each of the model's points.

    A cell is factored whenever it is asked for, since all the factors would dwarf the model.
    """

    model: LocalModel
    noise: Array
    #: The number of rows that the points stand for.
    m: int = 0

    @property
    def kernel(self) -> Kernel:
        return self.model.kernel

    def picked(self, outputs: Array) -> "CellPosterior":
        return self

    def variance(self, X: Points) -> Array:
        blend, found = self._each_cell(X, lambda posterior, rows: posterior.variance(rows))
        variances = np.repeat(prior := self.kernel._diagonal(X), BLENDED)  # those of an empty cell
        for entries, own in found:
            variances[entries] = own
        variance, doubt = (
            blended(blend.shares, variances.reshape(blend.shares.shape)),
            self._doubt(X),
        )
        return np.asarray(variance * (1 + row_dots(doubt, doubt) / np.where(prior > 0, prior, 1)))

    def variance_and_gradient(self, X: Array) -> tuple[Array, Array]:
        blend, found = self._each_cell(
            X, lambda posterior, rows: posterior.variance_and_gradient(rows)
        )
        prior, prior_slopes = self.kernel._diagonal(X), diagonal_slopes(self.kernel, X)
        variances, slopes = prior.repeat(BLENDED), prior_slopes.repeat(BLENDED, axis=0)
        for entries, own in found:
            variances[entries], slopes[entries] = own
        anchors, by_cell = self.model._anchors, variances.reshape(blend.shares.shape)
        variance = blended(blend.shares, by_cell)
        gradient = blended(blend.shares, slopes.reshape(len(X), BLENDED, -1))
        gradient += np.einsum("qc,qcd->qd", by_cell, anchors.slopes(X, anchors.images(X), blend))
        if (trend := self.model.trend) is None:
            return variance, gradient
        doubt, prior = self._doubt(X), np.where(prior > 0, prior, 1)[:, None]
        share = row_dots(doubt, doubt)[:, None] / prior
        by_basis = self._sampled._whitened_trend.unwhitened(doubt)[:, 1:]
        share_slopes = (2 * trend._gradient(X, by_basis) - share * prior_slopes) / prior
        return variance * (1 + share[:, 0]), gradient * (1 + share) + variance[
            :, None
        ] * share_slopes

    def covariance(self, X: Points) -> Array:
        require_covariance(q := X.shape[0], BLENDED * q)
        blend, found = self._each_cell(X, lambda posterior, rows: posterior.covariance(rows))
        C, unused, prior = np.zeros((q, q)), blend.shares.flatten(), self.kernel._diagonal(X)
        for entries, own in found:
            roots, rows = np.sqrt(blend.shares.flat[entries]), entries // BLENDED
            C[np.ix_(rows, rows)] += own * np.outer(roots, roots)
            unused[entries] = 0
        C.flat[:: q + 1] += unused.reshape(q, BLENDED).sum(axis=1) * prior
        doubt = self._doubt(X) * np.sqrt(C.diagonal() / np.where(prior > 0, prior, 1))[:, None]
        return matmul(doubt, doubt.T, add_to=C) if doubt.size else C

    def _doubt(self, X: Points) -> Array:
        """A root of the covariance of a polynomial trend's values. Without one it is empty."""
        if self.model.trend is None:
            return np.zeros((X.shape[0], 0))
        return self._sampled._whitened_trend.whitened(self._sampled.trend.basis(X))

    @cached_property
    def _sampled(self) -> ExactPosterior:
        some, trend = evenly_spaced(len(self.noise), _TREND_POINTS), trend_of(self.model)
        X, noise = self.model.centers[some], self.noise[some]
        return ExactPosterior(self.kernel, X, np.zeros((len(noise), 1)), noise, trend)

    def _each_cell(
        self, X: Points, function: Callable[[ExactPosterior, Points], Any]
    ) -> tuple[Blend, list[tuple[Array, Any]]]:
        """The blend, and each cell's entries among the shares with the function at their rows."""
        kernel, anchors, cells = self.model.kernel, self.model._anchors, self.model._cells
        blend = anchors.blend(anchors.images(X))

        def apply(task: tuple[int, Array]) -> tuple[Array, Any]:
            own, entries = cells.members[cells.span(task[0])], task[1]
            y = np.zeros((len(own), 1))
            posterior = ExactPosterior(kernel, cells.points[own], y, self.noise[own], NO_TREND)
            return entries, function(posterior, X[entries // BLENDED])

        tasks = list(cells.queried(blend))
        return blend, threads.run(apply, tasks, parallel=kernel._thread_safe)


def cell_variances(model: LocalModel, X: Points) -> Array:
    """The posterior variance of each output at each row."""
    found = np.empty((X.shape[0], np.size(model.intercept)))
    for outputs, noise in noise_groups(model._noise, found.shape[1]):
        found[:, outputs] = CellPosterior(model, noise).variance(X)[:, None]
    return found
