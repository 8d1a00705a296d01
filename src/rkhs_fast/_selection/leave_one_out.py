"""Leave-one-out predictions in closed form, without refitting.

When a group g of rows is left out, an exact square-loss model's values at those rows fall by V w_g.
Here w_g holds their weights, and V is their posterior covariance given the other rows (Rasmussen
and Williams, 2006, section 5.4.2). V is computed from a row's block of neighbours only. Under
another loss, each row gets the noise at which the square loss would give it the same weight and
residual.

Where a point was observed several times, one observation is left out and the others stay.

`left_out_of_model` serves a fitted model. The judge has `Neighbourhoods`, which fits each block by
itself, and `Pool`, which fits a few units to all the rows.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._data import Problem, Trend
from .._gp.blocks import BlockPosterior, Blocks
from .._linalg import dense
from .._model import KernelModel
from .._native.types import Array
from .._runtime.arrays import as_matrix
from .._runtime.blas_limit import serial_blas
from .._runtime.sampling import evenly_spaced
from .._solvers.reg_grid import MIN_REG
from .._solvers.weights.basis import Basis
from ..kernels import Kernel
from .blocks import some_blocks
from .records import Records

#: A block of neighbours has at most this many rows.
MAX_BLOCK_ROWS = 512
#: A `Pool` has this many centres.
_POOL_UNITS = 192
#: Units that move may be far from the exact model, so the estimate of a row's leverage is capped.
_MAX_LEVERAGE = 0.5


class LeftOut(NamedTuple):
    """Some records, their left-out predictions f, and the variances of f without the noise."""

    sample: Records
    f: Array
    variances: Array


@serial_blas()
def left_out_of_model(
    model: KernelModel,
    problem: Problem,
    sample: Records,
    reg: Array,
    rows: Array | None,
    mixing: Array | None = None,
) -> LeftOut:
    """A fitted model's left-out predictions for a sample of the problem's rows.

    `reg` has an entry for each output. For an exact model, `rows` are the rows of the problem that
    are its centres, and the sample must hold them all. Otherwise `rows` is None. If `mixing` is
    given, the model was fitted to y @ mixing.
    """
    targets = sample if mixing is None else sample._replace(y=dense.matmul(sample.y, mixing))
    targets = targets._replace(scatter=np.zeros_like(targets.y))
    square = problem.loss._quadratic and mixing is None
    if not square:  # only the square loss lets replicates be merged
        apart = np.arange(len(sample.p))
        targets = targets._replace(point=apart, group=sample.group if sample.grouped else apart)
    points = targets.merged()
    f, diagonal = as_matrix(model.predict(points.X)), mean_diagonal(points, model.kernel)
    noise = np.maximum(reg / points.mass[:, None], MIN_REG * diagonal)
    # Find each point's weight in an exact model. For n units, the residuals imply it.
    if rows is None:
        has_slope = problem.loss._pointwise().evaluate(f, points.y)[1] != 0
        weights = (
            (points.y - f) / noise * (has_slope if mixing is None else has_slope & (points.y != 0))
        )
    else:
        weights = np.zeros_like(f)
        np.add.at(weights, targets.point[sample.records_of(rows)], as_matrix(model.weights))
    # Each part is some outputs that share their noises, and the points that are used for them.
    parts = [(reg == own, np.arange(len(f))) for own in np.unique(reg)]
    if rows is not None and not square:
        with np.errstate(all="ignore"):
            noise = np.nan_to_num(np.abs((points.y - f) / weights))
        noise = noise.clip(MIN_REG * diagonal, diagonal / MIN_REG)
        parts = [(np.arange(len(reg)) == o, np.flatnonzero(w)) for o, w in enumerate(weights.T)]
    variances = np.zeros_like(f)
    for outputs, support in parts:
        if len(support):
            place, own = np.ix_(support, outputs), noise[support, outputs.argmax()]
            some = points._replace(y=points.y[:, outputs], labels=False).take(support)
            blocks = some_blocks(some, model.kernel, MAX_BLOCK_ROWS, len(support))
            near = Neighbourhoods(some, blocks, problem.trend)
            residuals, v = near.left_out(model.kernel, own, weights[place])
            share = 1.0 if rows is not None else _share_fitted(model, problem, v / own[:, None])
            f[place] -= share * (residuals - own[:, None] * weights[place])
            variances[place] = share * v
    return of_records(targets, points, f, variances, noise)._replace(sample=sample)


def mean_diagonal(sample: Records, kernel: Kernel) -> float:
    return dense.dot(sample.p, kernel._diagonal(sample.X)) or 1.0


class Neighbourhoods:
    """Left-out predictions within blocks of neighbours. Each point is in exactly one block."""

    def __init__(self, points: Records, blocks: list[Array], trend: Trend) -> None:
        self._blocks, self._points = Blocks(points.X, blocks, trend), points
        #: The place of each point among the blocks.
        self._places = self._blocks.used[np.argsort(np.concatenate(blocks))]
        self._y = points.y
        # A search moves one output's reg at a time, so the results at the other regs are cached.
        self._at_reg = functools.lru_cache(2 * points.y.shape[1])(
            lambda kernel, reg: self.left_out(kernel, reg / points.mass)
        )

    def left_out(
        self, kernel: Kernel, noise: Array, weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Each point's left-out residuals, and the diagonal of V as a column.

        Let A be the inverse of K + diag(noise) among the weights that are orthogonal to the trend.
        The residuals of a group g are then A_gg^-1 w_g. If `weights` is None, the weights of each
        block's own fit are used.
        """
        blocks, points = self._blocks, self._points
        y, noise, group = (each[blocks.rows] for each in (self._y, noise, points.group))
        shared = np.bincount(points.group).max() > 1
        fits = BlockPosterior(kernel, blocks, y, noise, "inverse" if shared else "diagonal")
        weights, U = fits.weights if weights is None else weights[blocks.rows], fits.correction
        variances = 1 / np.maximum(fits.diagonal - dense.row_dots(U, U), 1e-300)
        with np.errstate(over="ignore"):  # which a block of one group does, and is mended below
            residuals = weights * variances[:, None]
        for block, span in enumerate(blocks.spans):
            if not shared and span.stop - span.start > 1:
                continue
            labels, sizes = np.unique(group[span], return_counts=True)
            if len(labels) == 1:  # nothing is left to learn from
                X, p = blocks.X[span], points.p[blocks.rows[span]]
                residuals[span] = blocks.trend.on(X, p / p.sum()).residuals(y[span])
                variances[span] = kernel._diagonal(X) + noise[span]
                continue
            for own in (np.flatnonzero(group[span] == label) for label in labels[sizes > 1]):
                A, own = fits.inverse(block)[np.ix_(own, own)], own + span.start
                C = np.linalg.inv(A - np.einsum("ia,ja->ij", U[own], U[own]))
                residuals[own], variances[own] = dense.matmul(C, weights[own]), C.diagonal()
        return residuals[self._places], np.maximum(variances - noise, 0)[self._places, None]

    def predictions(self, kernel: Kernel, regs: Array) -> tuple[Array, Array]:
        """The left-out predictions of the blocks' own square-loss fits, and V, for each output."""
        f, variances = np.empty((2, *self._y.shape))
        for reg in set(regs.tolist()):
            (residuals, v), own = self._at_reg(kernel, reg), regs == reg
            f[:, own], variances[:, own] = (self._y - residuals)[:, own], v
        return f, variances


class Pool:
    """Left-out predictions of fixed centres that are fitted to all the points.

    They miss any fine detail, but see a signal that is too weak to show within one block.
    """

    def __init__(self, points: Records, trend: Trend) -> None:
        self._points, self._trend = points, trend
        self._centers = points.X[evenly_spaced(len(points.p), _POOL_UNITS)]
        self._features = functools.lru_cache(2)(self._principal_features)

    def _principal_features(self, kernel: Kernel) -> tuple[Array, Array]:
        """The centres' Nystrom features less the trend, made orthogonal, and their mean squares."""
        X, p, basis = self._points.X, self._points.p, Basis.of(kernel, self._centers, jittered=True)
        F = basis.L.solve_rows(kernel._columns(self._centers[basis.kept]).gram(X))
        F = self._trend.on(X, p).residuals(F)
        mu, V = dense.eigh(dense.matmul(F.T, p[:, None] * F))
        return dense.matmul(F, V), np.maximum(mu, 0)

    def predictions(self, kernel: Kernel, regs: Array) -> tuple[Array, Array]:
        """As in `Neighbourhoods`."""
        (X, y, p, *_), share, (F, mu) = self._points, self._points.share, self._features(kernel)
        fit, shrunk = self._trend.on(X, p), 1 / (mu[:, None] + regs / share)
        H = fit.whitened(self._trend.basis(X))
        spread = dense.matmul(F**2, shrunk) + dense.row_dots(H, H)[:, None]
        free = np.maximum(1 - p[:, None] * spread, MIN_REG)
        residuals = fit.residuals(y) - dense.matmul(F, shrunk * dense.matmul(F.T, p[:, None] * y))
        return y - residuals / free, regs / share * spread / free


def of_records(
    sample: Records, points: Records, f: Array, variances: Array, noise: Array
) -> LeftOut:
    """Turn predictions that leave out a whole point into ones that leave out one observation."""
    at = sample.point
    f, variances = f[at], variances[at]
    if not sample.grouped and points.counts.max() > 1:
        staying = ((1 - sample.p / sample.counts / points.p[at]) * (points.counts[at] > 1))[:, None]
        gain = variances * staying / (variances * staying + noise[at])
        others = sample.y + (points.y[at] - sample.y) / np.where(staying > 0, staying, 1)
        f, variances = f + gain * (others - f), variances * (1 - gain)
    return LeftOut(sample, f, variances)


def _share_fitted(model: KernelModel, problem: Problem, ratios: Array) -> Array:
    """The factor that turns an exact model's V into that of a model of n units.

    The rows' leverages are scaled down until they add up to the units' degrees of freedom. `ratios`
    is each row's V over its noise, which is h / (1 - h) for its leverage h.
    """
    (m, d), moved = problem.rows.shape, bool(model.info and model.info.center_indices is None)
    share = min(model.n_units, model.kernel._dimension(d)) / m
    freedom, h = share * (1 + moved * d / np.size(model.intercept)), ratios / (1 + ratios)
    h = np.minimum(h * min(freedom / (float(h.mean()) or 1), 1), max(share, _MAX_LEVERAGE))
    return np.asarray(h / np.maximum((1 - h) * ratios, 1e-300))
