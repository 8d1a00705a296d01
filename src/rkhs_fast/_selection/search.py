"""Choosing a kernel and reg. The likelihood proposes, and the loss on left-out rows decides."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._centers.selection import select_centers
from .._exact.path import ExactPath
from .._linalg.dense import quantiles
from .._linalg.spreads import deviations, winsorised
from .._native.types import Array
from .._problem import Monitor, Problem, Settings
from .._problem.arguments import as_problem
from .._problem.problem import OPEN
from .._runtime.arrays import is_dense
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import TimeUp
from .._weights.spectrum import Spectrum
from ..kernels import Gaussian, Kernel, Matern
from ..kernels._centring import centred
from ..kernels._starts import stretched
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
from .reg import LEAST_REG, MOST_REG, best_reg, descend_grid
from .replicates import without_false_replicates
from .sample import Records, draw_records, has_labels, rounded
from .standard import Standardiser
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


class _Shortlist(NamedTuple):
    """The best candidates so far, and the judge of the square loss once there is one."""

    finalists: list[Candidate]
    judge: SquareJudge | None = None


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
        request = replace(request, kernel=centred(given, sample.X) if request.intercept else given)
        restored = lambda _: given  # noqa: E731
    best, score = _KernelSearch(sample, request, rng, log).best()
    trials = tuple(Trial(restored(each.kernel), each.reg, each.score) for each in log.trials)
    return Choice(Tuning(restored(best.kernel), best.reg, score, trials), best.freedom, drawn)


class _KernelSearch:
    """Kernels are learned and first judged under the square loss, whatever the caller's."""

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
        self._aim_at(_pulled_in(sample.y, sample.p) if self._robust else sample.y)

    def _aim_at(self, y: Array) -> None:
        """The square-loss fits see these targets, centred and of unit size."""
        sample, intercept = self._given, self._request.intercept
        mean = y[0] + np.einsum("i,ij", sample.p, y - y[0])
        self._level, sizes = intercept * mean, np.ones(y.shape[1])
        if not sample.labels:
            sizes = np.hypot(deviations(y, sample.p), mean - self._level)
            sizes = np.full_like(sizes, sizes.max()) if self._summed else sizes
        self._units, varies = np.where(sizes > 0, sizes, 1.0), (y != y[0] * intercept).any(axis=0)
        self._sample = sample._replace(y=rounded((y - self._level) / self._units * varies))

    def _judge(self, near: Kernel, *, every: bool = False) -> SquareJudge:
        return SquareJudge(
            self._sample,
            near,
            self._request.intercept,
            self._least,
            self._log,
            units=self._units,
            summed=self._summed,
            every=every,
            recorded=self._request.loss._quadratic,
        )

    def best(self) -> tuple[Candidate, float]:
        """The last choice that there was time for, and its loss if that was measured."""
        with suppress(TimeUp):
            for choice, judge in self._choices():
                best, score = choice, math.nan
                score = judge.trial(best).score if judge else score
        best = best if self._request.reg is None else best._replace(reg=self._request.reg)
        trials = self._log.trials
        if not any(t.kernel == best.kernel and np.array_equal(t.reg, best.reg) for t in trials):
            self._log.add(Trial(best.kernel, best.reg, score))
        return best, score

    def _choices(self) -> Iterator[tuple[Candidate, Judge | None]]:
        """Ever better ones, each with the judge of the caller's loss if that has seen it."""
        request, sample = self._request, self._given
        square, own_regs = request.loss._quadratic, request.own_regs and not sample.labels
        for step in self._of_kernel(request.kernel) if request.kernel else self._of_any_kernel():
            measured = square and request.reg is None
            yield self._for_loss(step.finalists[0], step.judge), step.judge if measured else None
        finalists, judge = step
        assert judge is not None
        if square and request.reg is not None:
            floor = LEAST_REG * mean_diagonal(sample, finalists[0].kernel)
            yield finalists[0]._replace(reg=np.maximum(request.reg, floor)), judge
        elif square and own_regs:
            yield judge.with_own_regs(finalists[0]), judge
        elif not square and (request.reg is None or np.all(request.reg)):
            few, ranked = sample.thinned(FOLD_ROWS, self._rng), []
            folds = FoldJudge(few, request.loss, request.intercept, self._log)
            starts = [self._for_loss(each, judge) for each in finalists]
            if isinstance(request.loss, Quantile) and request.kernel is None and is_dense(sample.X):
                starts[1:] = [starts[-1]._replace(kernel=self._of_slopes())]
            for found in starts:
                found = folds.searched(found) if request.reg is None else found
                ranked.append(
                    folds.with_own_regs(found) if request.reg is None and own_regs else found
                )
                yield (best := min(ranked, key=folds.loss)), folds
            if request.reg is None and not folds.beats(best, constant := folds.constant(best)):
                yield constant, folds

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
        intercept = self._request.intercept
        problem = as_problem(
            few.X, few.y, kernel, reg=OPEN, sample_weight=few.p, intercept=intercept
        )
        return problem, few.share

    def _of_kernel(self, kernel: Kernel) -> Iterator[_Shortlist]:
        """The best reg of the whole grid on a few rows, and from there a walk on more."""
        if self._reg is not None:
            reg = max(self._reg, LEAST_REG * mean_diagonal(self._sample, kernel))
            yield _Shortlist([Candidate(kernel, reg)], self._judge(kernel))
            return
        problem, share = self._problem_of(_PATH_ORDER, kernel)
        path = ExactPath(problem)
        # A ratio of noise to signal is carried to all the rows.
        best = Candidate(kernel, max(best_reg(path) * share, LEAST_REG * path.scale))
        yield _Shortlist([best])
        if self._robust:
            self._discount_outliers(best)
        judge = self._judge(kernel)
        yield _Shortlist([judge.at_best_reg(judge.at_best_reg(best), stride=1)], judge)

    def _discount_outliers(self, found: Candidate) -> bool:
        """Pull any y that is far from its left-out prediction near it. False if none was.

        Without noise, ordinary residuals differ by orders of magnitude, so an outlier must also be
        out by half of y's spread.
        """
        given, before = self._given, self._sample.y
        _, f, variances = self._judge(found.kernel, every=True).left_out(*found[:2])
        f, doubt = (
            self._level + self._units * f,
            np.sqrt(variances + found.reg / given.mass[:, None]),
        )
        near = f + doubt * _pulled_in((given.y - f) / doubt, given.p, ordinary=0.5003)
        self._aim_at(np.where(np.abs(given.y - near) > self._units / 2, near, given.y))
        return not np.array_equal(before, self._sample.y)

    def _forms(self) -> Forms:
        # An output without noise would widen the kernel without end, which would not suit another
        # output, nor a few units.
        ratio = 1e-3 if len(self._units) > 1 else 1e-6 * (self._request.n_units is not None)
        least = max(self._least, ratio * self._mass)
        return Forms(self._sample.merged(), self._reg, least, self._log)

    def _of_any_kernel(self) -> Iterator[_Shortlist]:
        forms, request, sample = self._forms(), self._request, self._sample
        plain = Candidate(Matern(2 * forms.radius), self._reg or NOISE_RATIOS[0] * self._mass)
        yield _Shortlist([plain])
        dense = is_dense(sample.X)
        if sample.n_independent < 3 or (dense and not sample.X.any()) or not sample.y.any():
            yield _Shortlist([plain], self._judge(plain.kernel))
            return
        if dense:
            firsts, learner = forms.first()
            yield _Shortlist([forms.candidate(firsts[-1])])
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
        yield _Shortlist([best], judge)
        found = forms.rivals(start, smooth=request.n_units is not None, matrix=request.matrix)
        rivals = [best if each.kernel is start.kernel else entered(each) for each in found]
        holder = rivals[0] if trusted else best
        field = sorted([best, *rivals], key=judge.loss)
        best = next((c for c in field if judge.beats(c, holder, margin)), holder)
        runner_up = next((each for each in field if each.kernel != best.kernel), best)
        yield _Shortlist([best], judge)
        if best is not base or trusted:
            best = judge.adjusted(best, trusted, with_reg=with_reg)
        if dense:
            best = judge.without(functools.partial(learner.idle_features, firsts[-1]), best)
        constant = plain._replace(reg=MOST_REG)
        if with_reg and judge.explains_little(best) and not judge.beats(best, constant):
            yield _Shortlist([constant, best], judge)
        elif request.n_units is not None and request.n_units < min(len(sample.p), _PATH_ORDER):
            yield _Shortlist([self._widened(best, request.n_units)], judge)
        else:
            yield _Shortlist([best, runner_up], judge)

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
                trial, select_centers(trial, "auto", n_units, settings, rough=True).X
            )
            return float(spectrum.loo_error(np.array([trial.reg])).sum())

        return widened(
            descend_grid(lambda new, old: 0 < new <= 6 and error(new) < 0.99 * error(old))
        )


def _pulled_in(values: Array, p: Array, **options: float) -> Array:
    return np.asarray(quantiles(values, p, 0.5) + winsorised(values, p, **options))
