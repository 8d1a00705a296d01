"""Choosing a kernel and reg. The likelihood proposes, and the loss on left-out rows decides."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._centers.selection import select_centers
from .._data import Monitor, Problem, Settings
from .._data.outliers import discounted, pulled_in
from .._data.problem import OPEN
from .._data.validation import as_problem
from .._linalg.statistics import deviations
from .._native.types import Array
from .._runtime.arrays import is_dense
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import TimeUp
from .._solvers.exact.path import ExactPath
from .._solvers.reg_grid import LEAST_REG, MOST_REG, best_reg, descend_grid
from .._solvers.weights.path import Spectrum
from ..kernels import Gaussian, Kernel, Matern
from ..kernels._scaling import centred, stretched
from ..losses import Quantile
from .cross_validation import (
    FOLD_ROWS,
    LEAST_NOISE,
    FoldJudge,
    best_level,
    ignores_outliers,
    stiffness,
)
from .forms import Forms
from .judge import Candidate, Judge, SquareJudge
from .learner import NOISE_RATIOS
from .leave_one_out import mean_diagonal
from .likelihood import Hypothesis
from .records import Records, Standardiser, draw_records, has_labels, rounded
from .replicates import without_false_replicates
from .trials import Request, SearchLog, Trial, Tuning

#: The share of a time limit that goes to choosing a kernel or reg.
TUNING = 0.4
#: The most rows in the sample.
SAMPLE_ROWS = 8192
#: The most entries of X in it.
_SAMPLE_ENTRIES = 1 << 22
#: The most rows of a sample with groups, which is judged as one block.
_GROUPED_ROWS = 1500
#: Under a time limit, no more rows are drawn than this a second: that step cannot be cut off.
_ROWS_PER_SECOND = 10_000
#: One decomposition of this order tries every reg, for as many rows or as many units.
_PATH_ORDER = 400


class Choice(NamedTuple):
    tuning: Tuning
    #: The number of the kernel's parameters that were fitted to the rows.
    freedom: float
    sample: Records


@serial_blas()
def select_model(
    problem: Problem,
    request: Request,
    rng: np.random.Generator,
    log: SearchLog,
    groups: Array | None = None,
) -> Choice:
    """`groups` holds a whole number for each row."""
    count = max(_SAMPLE_ENTRIES // problem.rows.shape[1] * (groups is None), _GROUPED_ROWS)
    count = int(min(count, SAMPLE_ROWS, max(_ROWS_PER_SECOND * log.clock.left, _PATH_ORDER)))
    given, labels = request.kernel, has_labels(problem)
    sample = draw_records(problem.rows, count, rng, given, labels=labels, groups=groups)
    sample = drawn = sample if log.clock.is_up() else without_false_replicates(sample)
    restored: Callable[[Kernel], Kernel]
    if given is None:
        standard = Standardiser(sample)
        sample, restored = standard.sample, functools.cache(standard.restored)
    else:
        request = replace(request, kernel=centred(given, sample.X) if request.trend else given)
        restored = lambda _: given  # noqa: E731
    search = _KernelSearch(sample, request, rng, log)
    with suppress(TimeUp):
        found = search.any_kernel() if request.kernel is None else search.one_kernel(request.kernel)
        search.under_own_loss(*found)
    best, score = search.result()
    trials = tuple(Trial(restored(each.kernel), each.reg, each.score) for each in log.trials)
    return Choice(Tuning(restored(best.kernel), best.reg, score, trials), best.freedom, drawn)


class _KernelSearch:
    """Kernels are learned and first judged under the square loss, whatever the caller's.

    Every step keeps its best choice, so that a time limit can end the search anywhere.
    """

    def __init__(
        self, sample: Records, request: Request, rng: np.random.Generator, log: SearchLog
    ) -> None:
        self._given, self._request, self._rng, self._log = sample, request, rng, log
        loss, self._robust = request.loss, ignores_outliers(sample, request.loss)
        self._summed = request.kernel is not None and request.reg is None and not request.own_regs
        self._mass = sample.share / sample.counts.sum()  # of a usual observation
        self._least = max(
            LEAST_REG, LEAST_NOISE * self._mass * (sample.labels and not loss._quadratic)
        )
        self._reg: float | None = None
        if request.reg is not None:  # the square loss's reg that acts alike
            self._reg = max(float(np.median(request.reg / stiffness(sample, loss))), LEAST_REG)
        self._aim_at(pulled_in(sample.y, sample.p) if self._robust else sample.y)

    def _aim_at(self, y: Array) -> None:
        """The square-loss fits see these targets, centred and of unit size."""
        sample, trend = self._given, self._request.trend
        mean = y[0] + np.einsum("i,ij", sample.p, y - y[0])
        self._level, sizes = trend.constant_part(mean), np.ones(y.shape[1])
        if not sample.labels:
            sizes = np.hypot(deviations(y, sample.p), mean - self._level)
            sizes = np.full_like(sizes, sizes.max()) if self._summed else sizes
        self._units, varies = np.where(sizes > 0, sizes, 1.0), trend.misses(y).any(axis=0)
        self._sample = sample._replace(y=rounded((y - self._level) / self._units * varies))

    def _judge(self, near: Kernel, *, every: bool = False) -> SquareJudge:
        return SquareJudge(
            self._sample,
            near,
            self._request.trend,
            self._least,
            self._log,
            units=self._units,
            summed=self._summed,
            every=every,
            recorded=self._request.loss._quadratic,
        )

    def _keep(self, choice: Candidate, judge: Judge | None) -> None:
        """Hold the best choice so far, with its score if a judge of the caller's loss has one."""
        self._best, self._score = choice, math.nan
        if judge is not None:
            self._score = judge.trial(choice).score

    def _propose(self, found: Candidate, judge: SquareJudge | None = None) -> None:
        """Hold a choice that was made under the square loss."""
        measured = self._request.loss._quadratic and self._request.reg is None
        self._keep(self._for_loss(found, judge), judge if measured else None)

    def result(self) -> tuple[Candidate, float]:
        """The last choice that there was time for, and its loss if that was measured."""
        best, reg, trials = self._best, self._request.reg, self._log.trials
        best = best if reg is None else best._replace(reg=reg)
        if not any(t.kernel == best.kernel and np.array_equal(t.reg, best.reg) for t in trials):
            self._log.add(Trial(best.kernel, best.reg, self._score))
        return best, self._score

    def under_own_loss(self, finalists: list[Candidate], judge: SquareJudge) -> None:
        """Settle the reg under the caller's loss. Any but the square also picks the finalist."""
        request, sample, best = self._request, self._given, finalists[0]
        own_regs = request.own_regs and not sample.labels and request.reg is None
        self._propose(best, judge)
        if request.loss._quadratic:
            if request.reg is not None:
                floor = LEAST_REG * mean_diagonal(sample, best.kernel)
                self._keep(best._replace(reg=np.maximum(request.reg, floor)), judge)
            elif own_regs:
                self._keep(judge.with_own_regs(best), judge)
        elif request.reg is None or np.all(request.reg):
            few, ranked = sample.thinned(FOLD_ROWS, self._rng), []
            folds = FoldJudge(few, request.loss, request.trend, self._log)
            starts = [self._for_loss(each, judge) for each in finalists]
            if isinstance(request.loss, Quantile) and request.kernel is None and is_dense(sample.X):
                starts[1:] = [starts[-1]._replace(kernel=self._of_slopes())]
            for found in starts:
                found = folds.searched(found) if request.reg is None else found
                ranked.append(folds.with_own_regs(found) if own_regs else found)
                self._keep(best := min(ranked, key=folds.loss), folds)
            if request.reg is None and not folds.beats(best, constant := folds.constant(best)):
                self._keep(constant, folds)

    def _for_loss(self, found: Candidate, judge: SquareJudge | None) -> Candidate:
        """With the reg that acts under the caller's loss as its own does under the square loss."""
        request = self._request
        if request.reg is not None or request.loss._quadratic:
            return found if request.reg is None else found._replace(reg=request.reg)
        sizes = None if judge is None else np.sqrt(judge.score(found).errors)
        # What is noise to the square loss may be signal to another, so no start is a constant.
        usual = mean_diagonal(self._sample, found.kernel) * self._mass
        regs = np.clip(found.reg, 4 * LEAST_NOISE * usual, 10 * usual)
        regs = regs * stiffness(self._given, request.loss, sizes) / 2
        shared = self._sample.labels or not request.own_regs or not np.ptp(regs)
        return found._replace(reg=float(np.exp(np.log(regs).mean())) if shared else regs)

    def _of_slopes(self) -> Kernel:
        """A kernel for the loss's slopes at the best constant.

        A quantile can vary where the mean does not, and then only they show how.
        """
        given, loss = self._given, self._request.loss
        level = np.tile(best_level(given, loss), (len(given.p), 1))
        self._aim_at(loss._pointwise().evaluate(level, given.y)[1])
        return self._forms().first()[0][-1].kernel

    def _problem_of(self, count: int, kernel: Kernel) -> tuple[Problem, float]:
        """The square-loss problem of a few of the points, and their share of the data."""
        few = self._sample.merged().thinned(count, np.random.default_rng(0))
        problem = as_problem(
            few.X, few.y, kernel, reg=OPEN, sample_weight=few.p, intercept=self._request.trend
        )
        return problem, few.share

    def one_kernel(self, kernel: Kernel) -> tuple[list[Candidate], SquareJudge]:
        """The best reg of the whole grid on a few rows, and from there a descent on more."""
        if self._reg is not None:
            reg = max(self._reg, LEAST_REG * mean_diagonal(self._sample, kernel))
            return [Candidate(kernel, reg)], self._judge(kernel)
        problem, share = self._problem_of(_PATH_ORDER, kernel)
        path = ExactPath(problem)
        # A ratio of noise to signal is carried to all the rows.
        self._propose(
            best := Candidate(kernel, max(best_reg(path) * share, LEAST_REG * path.scale))
        )
        if self._robust:
            self._discount_outliers(best)
        judge = self._judge(kernel)
        return [judge.at_best_reg(judge.at_best_reg(best), stride=1)], judge

    def _discount_outliers(self, found: Candidate) -> bool:
        """Pull in any y that is far from its left-out prediction. False means that none was."""
        given, before = self._given, self._sample.y
        _, f, variances = self._judge(found.kernel, every=True).left_out(*found[:2])
        f, doubts = (
            self._level + self._units * f,
            np.sqrt(variances + found.reg / given.mass[:, None]),
        )
        self._aim_at(discounted(given.y, f, doubts, given.p, self._units))
        return not np.array_equal(before, self._sample.y)

    def _forms(self) -> Forms:
        # An output without noise would widen the kernel without end, which would not suit another
        # output, nor a few units.
        ratio = 1e-3 if len(self._units) > 1 else 1e-6 * (self._request.n_units is not None)
        least = max(self._least, ratio * self._mass)
        return Forms(self._sample.merged(), self._reg, least, self._log)

    def any_kernel(self) -> tuple[list[Candidate], SquareJudge]:
        """The finalists among all the forms of kernel, the best first, and their judge."""
        forms, request, sample = self._forms(), self._request, self._sample
        plain = Candidate(Matern(2 * forms.radius), self._reg or NOISE_RATIOS[0] * self._mass)
        self._propose(plain)
        dense = is_dense(sample.X)
        if sample.n_independent < 3 or (dense and not sample.X.any()) or not sample.y.any():
            return [plain], self._judge(plain.kernel)
        if dense:
            firsts, learner = forms.first()
            self._propose(forms.candidate(firsts[-1]))
            # Outliers spoil the first kernel, and so their neighbours: they are sought twice.
            for _ in range(2 * self._robust):
                if not self._discount_outliers(forms.candidate(firsts[-1])):
                    break
                firsts, learner = (forms := self._forms()).first()
        else:
            firsts = [forms.of_one_scale(Matern)]
        judge, with_reg = self._judge(firsts[-1].kernel), self._reg is None
        # A kernel that the likelihood has learned from values stands, unless another wins by a
        # standard error. From labels, or by a scan of sparse rows, it gives the judge only a start.
        trusted = dense and not sample.labels
        margin = 1.0 if trusted else 0.5
        start, first = firsts[0], forms.candidate(firsts[0])
        best = base = first if trusted else judge.adjusted(first, 0, with_reg=with_reg)
        stretch = float(np.mean(base.kernel._scale / first.kernel._scale))

        def entered(found: Hypothesis) -> Candidate:
            """It takes over what the judge did to the first kernel, if it is as rough as that."""
            each = forms.candidate(found)
            if trusted:
                return each
            if isinstance(each.kernel, Gaussian) or not dense:
                return judge.adjusted(each, 0, with_reg=with_reg)
            return each._replace(kernel=stretched(each.kernel, stretch), reg=base.reg)

        for wider in firsts[1:]:
            if judge.beats(other := entered(wider), best, margin):
                start, best = wider, other
        self._propose(best, judge)
        found = forms.rivals(start, smooth=request.n_units is not None, matrix=request.matrix)
        rivals = [best if each.kernel is start.kernel else entered(each) for each in found]
        holder = rivals[0] if trusted else best
        field = sorted([best, *rivals], key=judge.loss)
        best = next((c for c in field if judge.beats(c, holder, margin)), holder)
        runner_up = next((each for each in field if each.kernel != best.kernel), best)
        self._propose(best, judge)
        if best is not base or trusted:
            best = judge.adjusted(best, trusted, with_reg=with_reg)
        if dense:
            best = judge.without(functools.partial(learner.idle_features, firsts[-1]), best)
        constant = plain._replace(reg=MOST_REG)
        if with_reg and judge.explains_little(best) and not judge.beats(best, constant):
            return [constant, best], judge
        if request.n_units is not None and request.n_units < min(len(sample.p), _PATH_ORDER):
            return [self._widened(best, request.n_units)], judge
        return [best, runner_up], judge

    def _widened(self, found: Candidate, n_units: int) -> Candidate:
        """Few units must be wider than many, to cover the same rows. Fixed centres say how much."""
        problem, share = self._problem_of(4 * _PATH_ORDER, found.kernel)

        def widened(step: int) -> Candidate:
            reg = found.reg if self._reg is not None else found.reg / 1.5 ** (2 * step)
            return found._replace(kernel=stretched(found.kernel, 1.5**step), reg=reg)

        @functools.cache
        def error(step: int) -> float:
            self._log.clock.check()
            kernel, reg, _ = widened(step)
            trial = problem.but(kernel=kernel, reg=float(np.max(reg)) / share)
            settings = Settings(np.random.default_rng(0), Monitor(trial))
            spectrum = Spectrum(
                trial, select_centers(trial, "auto", n_units, settings, will_move=True).X
            )
            return float(spectrum.loo_error(np.array([trial.reg])).sum())

        return widened(
            descend_grid(lambda new, old: 0 < new <= 6 and error(new) < 0.99 * error(old))
        )
