"""Judging kernels by the loss of the square fit's left-out predictions."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .._linalg.dense import dot, quantiles
from .._linalg.spreads import deviations, tamed
from .._native.types import Array
from .._problem.levels import best_shift
from ..kernels import Kernel
from ..losses import Loss, Square
from .blocks import some_blocks
from .groups import Groups
from .leftout import in_blocks
from .odds import calibrated
from .reg import LEAST_REG, default_regs, nearest, walk
from .standard import rounded
from .trials import Log, Trial

#: So many rows are one block, whose errors are exact. Of more, blocks of the second size are
#: judged, with the third number of rows in all.
_WHOLE, _BLOCK, _JUDGED = 700, 512, 4000
#: Outputs get their own reg if that brings some output's error below this share.
_OWN_REG = 0.9
#: A residual is an outlier's if it is extreme beside this share of them.
_TYPICAL = 0.5003
#: Without noise, ordinary residuals differ by orders of magnitude. So it must also be out by a
#: share of y's spread: the first to count for less in a score, and the second for y to be changed.
_FAR, _GROSS = 0.1, 0.5
#: A loss ignores outliers if its slope grows by less than the first factor while a large residual
#: grows by the second.
_STEEPER, _FURTHER = 3.0, 10.0
#: The least ratio of noise to signal for a loss other than the square, below which its solver
#: crawls: C = 5000.
LEAST_NOISE = 1e-4
#: Ratios of a group's noise to the signal that are tried.
_SHARED = np.array([0.01, 0.3])
#: No error counts as less than this share of its output's variance, where rounding begins.
_ROUNDING = 1e-24
#: A loss may be 0 for many kernels. This share of the square error then decides.
_TIE = 1e-6


def height(sample: Groups, kernel: Kernel) -> float:
    return dot(sample.p, kernel._diagonal(sample.X)) or 1.0


def are_classes(y: Array, loss: Loss) -> bool:
    """Whether y holds labels, so that its columns are on one scale."""
    return loss._targets in ("signs", "probabilities") or bool((np.abs(y) == 1).all())


def best_level(sample: Groups, loss: Loss) -> Array:
    """The best constant prediction for each output, or one near it."""
    if loss._targets != "any":
        return loss._constant(sample.y, sample.p)
    level, found = best_shift(loss._pointwise(), np.zeros_like(sample.y), sample.y, sample.p)
    return np.where(found, level, 0)


def ignores_outliers(sample: Groups, loss: Loss) -> bool:
    """Whether the loss is about linear far out. One that does not know is tried."""
    if loss._quadratic or are_classes(sample.y, loss):
        return False
    if loss._targets != "any":
        return loss._robust
    middle, spread = (
        quantiles(sample.y, sample.p, 0.5),
        deviations(tamed(sample.y, sample.p), sample.p),
    )
    f, y = (
        np.tile(best_level(sample, loss), (2, 1)),
        middle + np.outer([1, _FURTHER], _FURTHER * spread),
    )
    near, far = np.abs(loss._pointwise().explored(f, y)[1]).sum(axis=1)
    return bool(far < _STEEPER * near)


def losses_of(loss: Loss, f: Array, y: Array, p: Array) -> Array:
    """The mean loss of each output, or their sum if the loss couples them."""
    pointwise, whole = loss._pointwise(), [slice(None)]
    parts = whole if loss._coupled else [slice(o, o + 1) for o in range(y.shape[1])]
    pairs = ((np.ascontiguousarray(f[:, part]), np.ascontiguousarray(y[:, part])) for part in parts)
    return np.array([dot(p, pointwise.evaluate(*pair)[0]) for pair in pairs])


class Verdict(NamedTuple):
    kernel: Kernel
    #: One number, or one for each output.
    reg: Any
    #: Of each output, in units of its spread.
    errors: Array
    #: What is compared: the square of their mean root, or for classes the calibrated log loss.
    error: float


class Judge:
    """Fits see `merged`, whose y is centred, of unit size, and rid of outliers.

    Outputs count equally, or if `summed` as they do in E.
    """

    def __init__(self, sample: Groups, loss: Loss, intercept: bool, log: Log, summed: bool) -> None:
        self.sample, self.intercept, self._log, self._summed = sample, intercept, log, summed
        self.pooled, self.robust = are_classes(sample.y, loss), ignores_outliers(sample, loss)
        self._loss = loss if self.robust and loss._robust else Square()
        self._recorded = loss._quadratic
        #: The least reg, over a kernel's height, that the loss's solver can follow.
        self.least = LEAST_REG
        if self.pooled and not loss._quadratic:
            self.least = max(LEAST_REG, LEAST_NOISE * sample.share / sample.n_groups)
        y = pulled_in(sample.y, sample.p) if self.robust else sample.y
        mean = y[0] + np.einsum("i,ij", sample.p, y - y[0])
        self._level, self.unit = intercept * mean, np.ones(y.shape[1])
        if not self.pooled:
            size = np.hypot(deviations(y, sample.p), mean - self._level)
            size = np.full_like(size, size.max()) if summed else size
            self.unit = np.where(size > 0, size, 1.0)
        self._varies = (y != y[0] * intercept).any(axis=0)
        self._aim_at(y)

    def _aim_at(self, y: Array) -> None:
        self._y = rounded((y - self._level) / self.unit * self._varies)
        self.merged = self.sample._replace(y=self._y).merged()

    def arrange(self, kernel: Kernel, *, every: bool = False) -> None:
        """Choose the rows that are judged, in blocks that are neighbours under this kernel."""
        merged = self.merged
        size = len(merged.p) if len(merged.p) <= _WHOLE or merged.is_grouped else _BLOCK
        most = len(merged.p) if every else size if self._log.late else _JUDGED
        blocks = some_blocks(merged, kernel, size, most)
        self._blocks = [merged.take(rows) for rows in blocks]
        places = np.full(len(merged.p), -1)
        places[np.concatenate(blocks)] = np.arange(sum(map(len, blocks)))
        self._rows = np.flatnonzero(places[self.sample.point] >= 0)
        self._places = places[self.sample.point[self._rows]]
        self._verdicts: dict[tuple[int, float], Verdict] = {}

    def _predicted(self, kernel: Kernel, reg: float) -> tuple[Array, Array]:
        """For each row that is judged, with the variance that the kernel expects of its error."""
        noise = [reg / block.mass for block in self._blocks]
        residuals, variances = in_blocks(self._blocks, kernel, noise, self.intercept)
        f = np.concatenate([block.y for block in self._blocks]) - residuals
        return f[self._places], variances[self._places]

    def discount_outliers(self, kernel: Kernel, reg: float) -> bool:
        """Pull any y that is far from its left-out prediction near it. False if none was."""
        self.arrange(kernel, every=True)
        f, variances = self._predicted(kernel, reg)
        f, doubt = self._level + self.unit * f, np.sqrt(variances)[:, None]
        near = f + doubt * pulled_in((self.sample.y - f) / doubt, self.sample.p, _TYPICAL)
        far = np.abs(self.sample.y - near) > _GROSS * self.unit
        before = self._y
        self._aim_at(np.where(far, near, self.sample.y))
        self.arrange(kernel)
        return not np.array_equal(before, self._y)

    def __call__(self, kernel: Kernel, reg: Any) -> Verdict:
        if np.ndim(reg):
            errors = np.array([self(kernel, own).errors[o] for o, own in enumerate(reg)])
            return Verdict(kernel, reg, errors, _overall(errors))
        if (key := (id(kernel), float(reg))) not in self._verdicts:
            self._verdicts[key] = self._judged(kernel, float(reg))
        return self._verdicts[key]

    def _judged(self, kernel: Kernel, reg: float) -> Verdict:
        f, y, p = (
            self._predicted(kernel, reg)[0],
            self.sample.y[self._rows],
            self.sample.p[self._rows],
        )
        p = p / p.sum()
        if self._loss._quadratic:
            residuals = self._y[self._rows] - f
            errors = np.einsum("i,ij,ij->j", p, residuals, residuals)
        else:
            # An outlier costs every kernel the same, which would hide their differences.
            residuals = without_outliers(y - self._level - self.unit * f, p, self.unit)
            residuals -= self._loss._constant(residuals, p)
            errors = losses_of(self._loss, 0 * f, residuals, p) / self.unit
            errors = errors**2 + _TIE * np.einsum("i,ij->j", p, (residuals / self.unit) ** 2)
        errors = np.maximum(errors, _ROUNDING)
        if self._recorded:
            self._log.add(Trial(kernel, reg, self.score(errors)))
        if self.pooled and (y.shape[1] == 1 or ((y > 0).sum(axis=1) == 1).all()):
            return Verdict(kernel, reg, errors, calibrated(f + self._level, y > 0, p).log_loss)
        return Verdict(
            kernel, reg, errors, float(errors.mean()) if self._summed else _overall(errors)
        )

    @np.errstate(over="ignore", under="ignore")
    def score(self, errors: Array) -> float:
        """The square loss in the caller's units."""
        return float((errors * self._varies * self.unit**2).sum())

    def at_best_reg(self, kernel: Kernel, start: Any, stride: int = 2) -> Verdict:
        """Outputs that share a reg keep sharing one. Two places on the grid are a factor of 3."""
        start = self.on_grid(kernel, start).reg if self.merged.is_grouped else start
        if not np.ndim(start):
            return self(kernel, self._walked(kernel, start, None, stride))
        regs = np.empty(len(start))
        for reg in np.unique(start):
            regs[start == reg] = self._walked(kernel, reg, start == reg, stride)
        return self(kernel, regs)

    def _walked(self, kernel: Kernel, start: float, outputs: Any, stride: int = 2) -> float:
        regs = default_regs(scale := height(self.merged, kernel))
        low = nearest(self.least * scale, scale)
        first = max(nearest(start, scale), low)

        @functools.cache
        def error(place: int) -> float:
            if place != first and self._log.late:
                return math.inf
            verdict = self(kernel, regs[place])
            return verdict.error if outputs is None else _overall(verdict.errors[outputs])

        return float(regs[walk(error, first, low, len(regs) - 1, stride)])

    def on_grid(self, kernel: Kernel, reg: Any) -> Verdict:
        """Near a reg that suits single rows, or above it, since what a group shares is noise."""
        regs, merged = default_regs(scale := height(self.merged, kernel)), self.merged
        shared = _SHARED * merged.share / merged.n_groups if merged.is_grouped else []
        verdicts = []
        for least in (self.least, *shared):
            places = [nearest(max(own, least * scale), scale) for own in np.ravel(reg)]
            verdicts.append(self(kernel, regs[places].reshape(np.shape(reg))))
        return min(verdicts, key=lambda verdict: verdict.error)

    def each_output(self, start: Verdict) -> Verdict:
        """With its own reg for each output that this clearly helps."""
        if self.pooled or (k := len(self.unit)) == 1:
            return start
        regs = np.broadcast_to(start.reg, k)
        # A noisy output's error hardly changes with a reg that is far too small.
        firsts = regs * start.errors / start.errors[self._varies].min(initial=1.0)
        own = self(
            start.kernel, np.array([self._walked(start.kernel, firsts[o], [o]) for o in range(k)])
        )
        regs = np.where(own.errors < _OWN_REG * start.errors, own.reg, regs)
        return self(start.kernel, regs if np.ptp(regs) else regs[0])


def _overall(errors: Array) -> float:
    return float(np.sqrt(errors).mean() ** 2)


def pulled_in(values: Array, p: Array, *ordinary: float) -> Array:
    return np.asarray(quantiles(values, p, 0.5) + tamed(values, p, *ordinary))


def without_outliers(residuals: Array, p: Array, unit: Array) -> Array:
    """`unit` is the spread of each output."""
    near = pulled_in(residuals, p)
    return np.where(np.abs(residuals - near) > _FAR * unit, near, residuals)
