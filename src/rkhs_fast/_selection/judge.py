"""Comparing models by their loss on left-out rows, with the standard error of the difference.

`Judge` holds the rules of comparison and the local searches of reg and width. `SquareJudge` gives
it the leave-one-out losses of square-loss fits, and `cross_validation.FoldJudge` gives it the
k-fold losses of other fits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import Trend
from .._data.trend import NO_TREND
from .._linalg.dense import dot
from .._linalg.statistics import z_score
from .._native.types import Array
from .._solvers.reg_grid import MAX_REG, REG_STEP, descend_grid
from ..kernels import Kernel
from ..kernels._scaling import ignoring, stretched
from .blocks import some_blocks
from .leave_one_out import MAX_BLOCK_ROWS, LeftOut, Neighbourhoods, Pool, mean_diagonal, of_records
from .probabilities import Calibration, calibrated
from .records import Records
from .trials import SearchLog, Trial

#: A fitted parameter costs this much log likelihood. Akaike's value of 1 is too little when the
#: best of several kernels is taken.
PARAMETER_COST = 2.0
#: Up to this many points form a single block, whose left-out errors are exact.
MAX_SINGLE_BLOCK = 700
#: About this many points of a larger sample are judged, or a third of them if that is more.
_JUDGED_POINTS = 4000
#: A kernel's length scales are adjusted by powers of this factor.
_STRETCH_STEP = 1.5
#: A weak feature may be worth more than it shows, so at most one is ignored per this many rows.
_ROWS_PER_IGNORED_FEATURE = 100
#: The limit is looser for features that never repeat a value, which more often leave their range.
_ROWS_PER_UNIQUE_FEATURE = 40


class Candidate(NamedTuple):
    kernel: Kernel
    #: One number, or one for each output.
    reg: Any
    #: The effective number of the kernel's parameters that were fitted to the rows.
    freedom: float = 0.0


class Score(NamedTuple):
    #: The caller's mean loss for each output.
    errors: Array
    #: The loss of each left-out row, by which candidates are compared. Lower is better.
    losses: Array


class Judge(ABC):
    """Scores and compares candidates on a sample.

    `bounds` are the lower and upper bounds of each output's reg, as multiples of the kernel's mean
    diagonal. A `margin` is a number of standard errors by which a change must win.
    """

    #: The rows that are left out.
    rows: Records

    def __init__(self, sample: Records, bounds: tuple[Any, Any], log: SearchLog) -> None:
        self._bounds, self._log, self._n = bounds, log, sample.n_independent
        self._scores: dict[tuple[Kernel, bytes], Score] = {}

    @abstractmethod
    def _score(self, kernel: Kernel, reg: Any) -> Score: ...

    def score(self, candidate: Candidate) -> Score:
        kernel, reg, _ = candidate
        if (key := (kernel, np.asarray(reg, float).tobytes())) not in self._scores:
            self._log.clock.check()
            self._scores[key] = self._score(kernel, reg)
        return self._scores[key]

    def trial(self, candidate: Candidate) -> Trial:
        return Trial(candidate.kernel, candidate.reg, float(self.score(candidate).errors.sum()))

    def _losses(self, candidate: Candidate) -> Array:
        """Each row's loss, with a penalty for the parameters that were fitted to these rows."""
        losses = self.score(candidate).losses
        if self.rows.labels:
            return losses + PARAMETER_COST * candidate.freedom / self._n
        return losses * optimism(candidate.freedom, self._n, self.rows.y.shape[1])

    def loss(self, candidate: Candidate) -> float:
        return dot(self.rows.p, self._losses(candidate))

    def beats(self, challenger: Candidate, incumbent: Candidate, margin: float = 1.0) -> bool:
        """Whether the challenger's loss is lower by more than `margin` standard errors."""
        rows, old, new = self.rows, self._losses(incumbent), self._losses(challenger)
        group = rows.group if rows.grouped else None
        with np.errstate(invalid="ignore"):  # nothing wins where a row cannot be left out
            return z_score(old - new, rows.p, rows.counts, group) > margin

    def at_best_reg(
        self, start: Candidate, margin: float = 0.0, stride: int = 2, output: int | None = None
    ) -> Candidate:
        """The candidate after a local search along the grid of regs, `stride` places at a time.

        By default all the outputs' regs move together, while each step wins by `margin`. If
        `output` is given, only that output's reg moves, while its error falls.
        """
        diagonal = mean_diagonal(self.rows, start.kernel)
        moving = np.arange(self.rows.y.shape[1]) == output

        def moved(step: int) -> Candidate:
            reg = start.reg * REG_STEP ** (step if output is None else step * moving)
            return start._replace(reg=self._within_bounds(reg, diagonal))

        def is_better(new: int, old: int) -> bool:
            if output is None:
                return self._improves(moved(new), moved(old), margin)
            return bool(np.less(*(self.score(moved(step)).errors[output] for step in (new, old))))

        return moved(descend_grid(is_better, stride))

    def _within_bounds(self, reg: Any, diagonal: float) -> Any:
        """Clip reg for a kernel of this mean diagonal. Equal regs become one number."""
        low, high = (bound if np.ndim(reg) else np.min(bound) for bound in self._bounds)
        reg = np.clip(reg, low * diagonal, high * diagonal)
        return reg if np.ptp(reg) else float(np.max(reg))

    def _improves(self, new: Candidate, old: Candidate, margin: float) -> bool:
        """A step must also gain `_min_gain`, or a search would cross every plateau."""
        return self.beats(new, old, margin) and self.loss(new) < self.loss(old) - self._min_gain(
            old
        )

    def _min_gain(self, candidate: Candidate) -> float:
        """For classes it is also at least one unit of log likelihood, over all the rows."""
        return max(1e-3 * self.loss(candidate), self.rows.labels / self._n)

    def adjusted(self, start: Candidate, margin: float, *, with_reg: bool) -> Candidate:
        """The candidate after a local search of its kernel's width and, `with_reg`, of its reg."""
        reached = {0: self.at_best_reg(start, margin) if with_reg else start}
        if margin and with_reg and np.allclose(reached[0].reg, start.reg, atol=0):
            return reached[0]  # nothing shows that the likelihood was misled

        def is_better(new: int, old: int) -> bool:
            kernel, reg, freedom = reached[old]
            factor = _STRETCH_STEP ** (new - old)
            # A wider kernel needs less reg to be as flexible.
            if with_reg:
                reg = self._within_bounds(reg / factor**2, mean_diagonal(self.rows, kernel))
            trial = Candidate(stretched(kernel, factor), reg, freedom)
            if better := abs(new) <= 3 and self._improves(trial, reached[old], margin):
                reached[new] = self.at_best_reg(trial, margin) if with_reg else trial
            return better

        return reached[descend_grid(is_better)]

    def with_own_regs(self, start: Candidate) -> Candidate:
        """Each output takes a reg of its own, if that lowers its error by a tenth."""
        best, k = start, self.rows.y.shape[1]
        for output in range(k if k > 1 else 0):
            own = self.at_best_reg(best, output=output)
            new, old = (self.score(each).errors[output] for each in (own, best))
            best = own if new < old - 0.1 * abs(old) else best
        return best

    def without_idle(self, idle: Callable[[], Array], start: Candidate) -> Candidate:
        """The candidate with the features that `idle()` lists ignored, if that costs little.

        If they cannot all be spared, only those that never repeat a value are tried. A long length
        scale is not enough: it fails once its feature leaves its range, as a running number or a
        time does.
        """
        if self._n < _ROWS_PER_UNIQUE_FEATURE:
            return start
        values = np.sort(self.rows.X[:, features := idle()], axis=0)
        unique = (np.diff(values, axis=0) > 0).sum(axis=0) >= self.rows.point.max()
        # The features stay if they gain a standard error more than the cost of one parameter, or
        # if they gain the cost of five parameters.
        richer, richest = (start._replace(freedom=start.freedom + more) for more in (1, 5))
        for some, rows in (
            (features, _ROWS_PER_IGNORED_FEATURE),
            (features[unique], _ROWS_PER_UNIQUE_FEATURE),
        ):
            if 0 < len(some) <= self._n / rows:
                other = start._replace(kernel=ignoring(start.kernel, some))
                if not self.beats(richer, other) and self.loss(other) < self.loss(richest):
                    return other
        return start


def optimism(freedom: float, n: int, k: int = 1) -> float:
    """The factor by which new errors exceed the left-out errors that a kernel was fitted to.

    `freedom` parameters were fitted to n rows of k outputs. The outputs are correlated, so they are
    worth less than k times as many rows.
    """
    return math.exp(min(PARAMETER_COST * freedom / (n * math.sqrt(k)), 50))


class SquareJudge(Judge):
    """Judges square-loss fits in closed form, in blocks of neighbours under the kernel `near`.

    The sample's y has been centred, and divided by `units`. The outputs count equally, or if
    `summed`, their square errors are added as in the objective. Classes are judged by their log
    loss after calibration. With `all_rows`, every row of a large sample is judged. The trials go to
    the log if `recorded`. With `own_trends`, each of several blocks fits its own intercept. If
    `near` is None, a `Pool` of all the rows takes the place of the blocks.
    """

    def __init__(
        self,
        sample: Records,
        near: Kernel | None,
        trend: Trend,
        min_reg: float,
        log: SearchLog,
        *,
        units: Array,
        summed: bool = False,
        all_rows: bool = False,
        block_rows: int = MAX_BLOCK_ROWS,
        own_trends: bool = True,
        recorded: bool = False,
    ) -> None:
        super().__init__(sample, (min_reg, MAX_REG), log)
        self._units, self._summed, self._recorded = units, summed, recorded
        self._calibration: Calibration | None = None
        self.rows, points = sample, sample.merged()
        self._fits: Neighbourhoods | Pool
        if near is None:
            self._points, self._fits = points, Pool(points, trend)
            return
        whole = len(points.p) <= MAX_SINGLE_BLOCK or sample.grouped
        size = len(points.p) if whole else block_rows
        count = max(_JUDGED_POINTS, len(points.p) // 3)
        blocks = some_blocks(points, near, size, len(points.p) if all_rows else count)
        if len(chosen := np.sort(np.concatenate(blocks))) < len(points.p):
            self.rows = sample.take(np.flatnonzero(np.isin(sample.point, chosen)))
            points, blocks = self.rows.merged(), [chosen.searchsorted(block) for block in blocks]
        trend = trend if whole else trend.constant if own_trends else NO_TREND
        self._points, self._fits = points, Neighbourhoods(points, blocks, trend)

    def explains_little(self, candidate: Candidate) -> bool:
        """Whether over half of y's mean square is left, so that a constant might compete."""
        with np.errstate(all="ignore"):
            errors = self.score(candidate).errors / self._units / self._units
        return not errors.sum() < np.einsum("i,ij,ij", self.rows.p, self.rows.y, self.rows.y) / 2

    def left_out(self, kernel: Kernel, reg: Any) -> LeftOut:
        points, regs = self._points, np.full(len(self._units), reg)
        f, variances = self._fits.predictions(kernel, regs)
        return of_records(self.rows, points, f, variances, regs / points.mass[:, None])

    @np.errstate(all="ignore")  # a row that the trend cannot do without has no left-out prediction
    def _score(self, kernel: Kernel, reg: Any) -> Score:
        (_, y, p, count, *_), f, _ = self.left_out(kernel, reg)
        errors = np.einsum("i,ij", p, squares := (y - f) ** 2)
        stated = errors * self._units**2
        if self._recorded:
            self._log.add(Trial(kernel, reg, float(stated.sum())))
        if self.rows.has_one_class_each:
            self._calibration = calibrated(f, y > 0, p, count.sum(), self._calibration)
            return Score(stated, self._calibration.losses)
        if self._summed:
            squares, errors = squares.sum(axis=1, keepdims=True), errors.sum(keepdims=True)
        # The mean of these is the sum of the root mean square errors, to which each row adds.
        roots = np.sqrt(np.maximum(errors, 1e-24))
        return Score(stated, (squares / roots + roots).sum(axis=1) / 2)
