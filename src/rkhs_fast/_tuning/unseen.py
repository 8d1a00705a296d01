"""What a fitted model would have predicted for its own rows, had it not seen them.

Without row i, an exact model's value there falls by w_i v_i: its weight, times the variance that
the other rows leave at x_i. That is exact for the square loss. For another loss each row has the
noise at which the square loss would give it the same weight and residual. Only the row's block of
neighbours counts in v_i.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._linalg.dense import matmul
from .._model import KernelModel
from .._native.types import Array, Points
from .._problem import Problem
from .._runtime.arrays import as_matrix, distinct_rows, stack
from .._runtime.blas_limit import serial_blas
from .blocks import some_blocks
from .groups import Groups, draw
from .judge import height
from .leftout import in_blocks
from .reg import LEAST_REG

#: The rows that are predicted, fewer if the time is up, and the rows in a block of neighbours.
_ROWS, _HURRIED_ROWS, BLOCK = 2000, 256, 512
#: A model with fewer parameters than this for each row has fitted no row's noise.
_NEGLIGIBLE = 0.01
#: Units that move may be far from the exact model, so no row counts as more fitted than this.
_MOST_LEVERAGE = 0.5


class Unseen(NamedTuple):
    """Some of the training rows, with weights that sum to 1."""

    X: Points
    y: Array
    p: Array
    f: Array
    #: The distinct centres, as rows of the model's, and the share of the data that each stands for.
    units: Array
    mass: Array
    #: For each entry of f, the v of an exact square-loss model.
    variances: Array | None = None


@serial_blas()
def unseen(
    model: KernelModel,
    problem: Problem,
    reg: Array,
    *,
    exact: bool,
    hurried: bool = False,
    mixing: Array | None = None,
) -> Unseen:
    """`reg` has one entry for each output. The model was fitted to y @ mixing, if that is given."""
    count, info = _HURRIED_ROWS if hurried else _ROWS, model.info
    (m, d), fit = problem.rows.shape, _Fit(model, problem, reg, mixing)
    # A singular K leaves the weights to a few rows, which stand for the others.
    if exact and not (info and info.solver == "pivoted") and model.kernel._dimension(d) > m:
        sample = draw(problem.rows, m, np.random.default_rng(0))
        if len(distinct_rows(sample.X)[0]) > sample.point.max():  # the features are not discrete
            return fit.by_weights(sample, count)
    return fit.by_leverage(draw(problem.rows, count, np.random.default_rng(0)))


class _Fit(NamedTuple):
    model: KernelModel
    problem: Problem
    reg: Array
    mixing: Array | None

    def by_weights(self, sample: Groups, count: int) -> Unseen:
        """For a sample of all the rows."""
        model, points = self.model, sample.merged()
        place = distinct_rows(stack(points.X, model.centers))[1][len(points.p) :]
        if place.max(initial=0) >= len(points.p):  # objects that a custom kernel cannot match
            return self.by_leverage(sample.thinned(count, np.random.default_rng(0)))
        weights = np.zeros((len(points.p), len(self.reg)))
        np.add.at(weights, place, as_matrix(model.weights))
        rows = np.sort(np.random.default_rng(0).permutation(len(sample.p))[:count])
        at, variances = sample.point[rows], np.zeros((len(rows), len(self.reg)))
        for outputs, support, noise in self._noises(points, weights):
            v = np.zeros(len(points.p))
            v[support] = self._variances(points.take(support), noise)
            variances[:, outputs] = v[at, None]
        X, y, p, *_ = sample.take(rows)
        f = as_matrix(model.predict(X)) - weights[at] * variances
        place, units = np.unique(place, return_index=True)
        return Unseen(X, y, p, f, units, points.mass[place], variances)

    def _noises(self, points: Groups, weights: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Some outputs, the points that have weight in them, and the noise of those."""
        if self.problem.loss._quadratic and self.mixing is None:
            for reg in np.unique(self.reg):
                yield self.reg == reg, np.arange(len(points.p)), reg / points.mass
            return
        for output, level in enumerate(np.atleast_1d(self.model.intercept)):
            if len(support := np.flatnonzero(weights[:, output])):
                w, y = weights[support, output, None], points.y[support]
                y = y[:, [output]] if self.mixing is None else matmul(y, self.mixing[:, [output]])
                f = self.model.kernel._columns(points.X[support]).symmetric_product(w) + level
                yield np.array([output]), support, np.abs((y - f) / w)[:, 0]

    def _variances(self, points: Groups, noise: Array) -> Array:
        kernel = self.model.kernel
        size = height(points, kernel)
        noise = noise.clip(LEAST_REG * size, size / LEAST_REG)
        blocks = some_blocks(points, kernel, BLOCK, len(noise))
        parts = [points._replace(y=points.y[:, :1]).take(rows) for rows in blocks]
        found = in_blocks(parts, kernel, [noise[rows] for rows in blocks], self.problem.intercept)
        order = np.argsort(np.concatenate(blocks))
        return np.asarray(np.maximum(found.variances[order] - noise, 0))

    def by_leverage(self, sample: Groups) -> Unseen:
        """The exact model's leverages, scaled down to the number of parameters that there are."""
        model, loss, (m, d) = self.model, self.problem.loss, self.problem.rows.shape
        f, units = as_matrix(model.predict(sample.X)), distinct_rows(model.centers)[0]
        moved = bool(model.info and model.info.center_indices is None)
        share = min(len(units), model.kernel._dimension(d)) / m
        if (freedom := share * (1 + moved * d / f.shape[1])) > _NEGLIGIBLE:
            y, points = (
                sample.y if self.mixing is None else matmul(sample.y, self.mixing),
                sample.merged(),
            )
            pulled = loss._pointwise().evaluate(f, y)[1] != 0
            residuals = (y - f) * (pulled if self.mixing is None else pulled & (y != 0))
            for reg in np.unique(self.reg):
                noise = max(reg, LEAST_REG * height(points, model.kernel)) / points.mass
                v = self._variances(points, noise)
                h = (v / (v + noise))[sample.point]
                h *= min(freedom / (float(h.mean()) or 1), 1)
                h = np.minimum(h, max(share, _MOST_LEVERAGE))[:, None]
                f -= h / np.maximum(1 - h, LEAST_REG) * residuals * (self.reg == reg)
        return Unseen(*sample[:3], f, units, np.full(len(units), 1 / max(len(units), 1)))
