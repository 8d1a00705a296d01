"""The one judge of models: the loss on left-out rows, with its standard error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._data import Trend
from .._linalg.dense import dot
from .._linalg.statistics import z_score
from .._native.types import Array
from .._solvers.reg_grid import MOST_REG, REG_STEP, descend_grid
from ..kernels import Kernel
from ..kernels._scaling import ignoring, stretched
from .blocks import some_blocks
from .leave_one_out import BLOCK, LeftOut, Neighbourhoods, mean_diagonal, of_records
from .probabilities import Calibration, calibrated
from .records import Records
from .trials import SearchLog, Trial

#: What a fitted parameter costs in log likelihood. Akaike's 1 is too little for the best of several
#: kernels.
PARAMETER_COST = 2.0
#: So many points are one block, whose left-out errors are exact.
_WHOLE = 700
#: Of more points, about this many are judged.
_JUDGED = 4000
#: A kernel's length scales are adjusted by powers of this.
_STRETCH = 1.5
#: A weak feature may be worth more than it shows, so one is ignored only for this many rows.
_ROWS_PER_IGNORED = 100
#: The same for a feature that never repeats a value, which is likelier to leave its range.
_ROWS_PER_UNIQUE = 40


class Candidate(NamedTuple):
    kernel: Kernel
    #: One number, or one for each output.
    reg: Any
    #: The number of the kernel's parameters that were fitted to the rows.
    freedom: float = 0.0


class Score(NamedTuple):
    #: The caller's mean loss for each output.
    errors: Array
    #: What is compared, for each row that was left out. Lower is better.
    losses: Array


class Judge(ABC):
    """Judges fits to a sample. `bounds` are those of each output's reg, over K's height."""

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
        """With an allowance for the parameters that have seen the rows which are left out."""
        losses = self.score(candidate).losses
        if self.rows.labels:
            return losses + PARAMETER_COST * candidate.freedom / self._n
        return losses * optimism(candidate.freedom, self._n, self.rows.y.shape[1])

    def loss(self, candidate: Candidate) -> float:
        return dot(self.rows.p, self._losses(candidate))

    def beats(self, challenger: Candidate, holder: Candidate, by: float = 1.0) -> bool:
        """Whether its loss is lower by more than this many standard errors of the difference."""
        rows, gains = self.rows, self._losses(holder) - self._losses(challenger)
        return z_score(gains, rows.p, rows.counts, rows.group if rows.grouped else None) > by

    def at_best_reg(
        self, start: Candidate, by: float = 0.0, stride: int = 2, output: int | None = None
    ) -> Candidate:
        """All the regs move together while that wins `by` so much, or one output's by its error."""
        size, moving = (
            mean_diagonal(self.rows, start.kernel),
            np.arange(self.rows.y.shape[1]) == output,
        )

        def moved(step: int) -> Candidate:
            reg = start.reg * REG_STEP ** (step if output is None else step * moving)
            return start._replace(reg=self._within_bounds(reg, size))

        def is_better(new: int, old: int) -> bool:
            if output is None:
                return self._improves(moved(new), moved(old), by)
            return bool(np.less(*(self.score(moved(step)).errors[output] for step in (new, old))))

        return moved(descend_grid(is_better, stride))

    def _within_bounds(self, reg: Any, size: float) -> Any:
        """For a kernel of this height. Regs that are all equal become one number."""
        low, high = (bound if np.ndim(reg) else np.min(bound) for bound in self._bounds)
        reg = np.clip(reg, low * size, high * size)
        return reg if np.ptp(reg) else float(np.max(reg))

    def _improves(self, new: Candidate, old: Candidate, by: float) -> bool:
        """A step must also gain a thousandth, or a walk would cross every plateau."""
        return self.beats(new, old, by) and self.loss(new) < self.loss(old) - self._resolution(old)

    def _resolution(self, candidate: Candidate) -> float:
        return 1e-3 * self.loss(candidate)

    def adjusted(self, start: Candidate, by: float, *, with_reg: bool) -> Candidate:
        """With the width, and the reg, that win `by` so much near its own."""
        reached = {0: self.at_best_reg(start, by) if with_reg else start}
        if by and with_reg and np.allclose(reached[0].reg, start.reg, atol=0):
            return reached[0]  # nothing shows that the likelihood was misled

        def is_better(new: int, old: int) -> bool:
            (kernel, reg, freedom), factor = reached[old], _STRETCH ** (new - old)
            # A wider kernel needs less reg to be as flexible.
            if with_reg:
                reg = self._within_bounds(reg / factor**2, mean_diagonal(self.rows, kernel))
            trial = Candidate(stretched(kernel, factor), reg, freedom)
            if better := abs(new) <= 3 and self._improves(trial, reached[old], by):
                reached[new] = self.at_best_reg(trial, by) if with_reg else trial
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

    def without(self, idle: Callable[[], Array], start: Candidate) -> Candidate:
        """Ignoring the idle features if all can be spared, or else those that never repeat a value.

        A scale that is merely long fails once its feature leaves its range, as a running number or
        a time does.
        """
        if self._n < _ROWS_PER_UNIQUE:
            return start
        values = np.sort(self.rows.X[:, features := idle()], axis=0)
        unique = (np.diff(values, axis=0) > 0).sum(axis=0) >= self.rows.point.max()
        # They stay if they beat the cost of a parameter by a standard error, or gain that of five.
        richer, richest = (start._replace(freedom=start.freedom + more) for more in (1, 5))
        for some, rows in (features, _ROWS_PER_IGNORED), (features[unique], _ROWS_PER_UNIQUE):
            if 0 < len(some) <= self._n / rows:
                other = start._replace(kernel=ignoring(start.kernel, some))
                if not self.beats(richer, other) and self.loss(other) < self.loss(richest):
                    return other
        return start


def optimism(freedom: float, n: int, k: int = 1) -> float:
    """The factor by which new errors exceed the left-out ones, to which parameters were fitted.

    The k outputs are correlated, so they are worth less than as many more rows.
    """
    return math.exp(min(PARAMETER_COST * freedom / (n * math.sqrt(k)), 50))


class SquareJudge(Judge):
    """Judges square-loss fits in closed form, in blocks of neighbours under the kernel `near`.

    The sample's y is in the given `units`. Outputs count equally, or if `summed` as they do in E.
    Classes are judged by their log loss after calibration. The log keeps the trials if `recorded`.
    """

    def __init__(
        self,
        sample: Records,
        near: Kernel,
        trend: Trend,
        least: float,
        log: SearchLog,
        *,
        units: Array,
        summed: bool = False,
        every: bool = False,
        recorded: bool = False,
    ) -> None:
        super().__init__(sample, (least, MOST_REG), log)
        self._units, self._summed, self._recorded = units, summed, recorded
        self._calibration: Calibration | None = None
        self.rows, points = sample, sample.merged()
        size = len(points.p) if len(points.p) <= _WHOLE or sample.grouped else BLOCK
        blocks = some_blocks(points, near, size, len(points.p) if every else _JUDGED)
        if len(chosen := np.sort(np.concatenate(blocks))) < len(points.p):
            self.rows = sample.take(np.flatnonzero(np.isin(sample.point, chosen)))
            points, blocks = self.rows.merged(), [chosen.searchsorted(block) for block in blocks]
        self._points, self._near = points, Neighbourhoods(points, blocks, trend)

    def explains_little(self, candidate: Candidate) -> bool:
        """Whether over half of y's mean square is left, so that a constant might compete."""
        with np.errstate(all="ignore"):
            errors = self.score(candidate).errors / self._units / self._units
        return not errors.sum() < np.einsum("i,ij,ij", self.rows.p, self.rows.y, self.rows.y) / 2

    def left_out(self, kernel: Kernel, reg: Any) -> LeftOut:
        points, regs = self._points, np.full(len(self._units), reg)
        f, variances = self._near.predictions(kernel, regs)
        return of_records(self.rows, points, f, variances, regs / points.mass[:, None])

    def _score(self, kernel: Kernel, reg: Any) -> Score:
        (_, y, p, count, *_), f, _ = self.left_out(kernel, reg)
        errors = np.einsum("i,ij", p, squares := (y - f) ** 2)
        with np.errstate(over="ignore", under="ignore"):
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
