"""Choosing a kernel and reg for a problem. `select_model` is the entry point.

It draws a sample in standard units. The marginal likelihood of a Gaussian process then proposes
kernels, and the loss on left-out rows decides among them.
"""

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
from .._data.problem import UNCHOSEN_REG
from .._data.validation import as_problem
from .._linalg.statistics import deviations
from .._native.types import Array
from .._runtime.arrays import is_dense
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import TimeUp
from .._solvers.exact.path import ExactPath
from .._solvers.reg_grid import MAX_REG, MIN_REG, best_reg, descend_grid
from .._solvers.weights.path import Spectrum
from ..kernels import Gaussian, Kernel, Matern
from ..kernels._scaling import centred, stretched
from ..losses import Quantile
from .blocks import patches
from .cross_validation import (
    MAX_FOLD_ROWS,
    MIN_NOISE_RATIO,
    FoldJudge,
    best_constant_prediction,
    ignores_outliers,
    reg_ratios,
)
from .forms import PATCHES, Forms, Stage, Survey
from .judge import MAX_SINGLE_BLOCK, Candidate, Judge, SquareJudge
from .learner import NOISE_RATIOS, KernelLearner
from .leave_one_out import MAX_BLOCK_ROWS, mean_diagonal
from .likelihood import Hypothesis
from .records import Records, Standardiser, draw_records, has_labels, rounded
from .replicates import without_false_replicates
from .trials import Request, SearchLog, Trial, Tuning

#: This share of a time limit goes to choosing a kernel or reg.
TUNING_TIME_SHARE = 0.4
#: The sample has at most this many rows.
SAMPLE_ROWS = 8192
#: The sample's X has at most this many entries.
_MAX_SAMPLE_ENTRIES = 1 << 22
#: A sample with groups is smaller, because it is judged as one block.
_MAX_GROUPED_ROWS = 1500
#: Drawing the sample cannot be interrupted, so it takes at most this many rows per second left.
_ROWS_PER_SECOND = 10_000
#: A kernel for a local model is judged in blocks of this many rows, which are like its cells.
_CELL_ROWS = 256
#: Under a loss other than the square, its reg is judged on these patches.
_FOLD_PATCHES = Stage(1024, 6144)
#: Up to this many rows or units, one matrix decomposition is used to try every reg.
_PATH_ORDER = 400


class Choice(NamedTuple):
    tuning: Tuning
    #: The effective number of the kernel's parameters that were fitted to the rows.
    freedom: float
    #: The rows from which the choice was made, in the caller's units.
    sample: Records


@serial_blas()
def select_model(
    problem: Problem,
    request: Request,
    rng: np.random.Generator,
    log: SearchLog,
    groups: Array | None = None,
) -> Choice:
    """Choose whichever of the kernel and reg the request leaves open.

    `groups` holds a whole number for each row. Rows with the same number are left out together.
    """
    count, labels = (
        _sample_size(problem.rows.shape[1], groups is not None, log),
        has_labels(problem),
    )
    sample = draw_records(problem.rows, count, rng, request.kernel, labels=labels, groups=groups)
    return _choose(sample, None, request, rng, log)


@serial_blas()
def select_for_cells(
    records: Records, request: Request, rng: np.random.Generator, log: SearchLog
) -> Choice:
    """`select_model` for a local model of all these records.

    A thinned sample takes fine detail for noise. So it only gives a first metric, and the search
    then runs on patches of neighbours in that metric. Groups are predicted from other groups, and
    not from their neighbours, so they keep the thinned sample.
    """
    if request.trend.monomials is not None:
        records = records._replace(y=request.trend.on(records.X, records.p).residuals(records.y))
    count = _sample_size(records.X.shape[1], records.grouped, log)
    dense = len(records.p) > count and not records.grouped
    return _choose(records.thinned(count, rng), records if dense else None, request, rng, log)


def _sample_size(d: int, grouped: bool, log: SearchLog) -> int:
    count = _MAX_GROUPED_ROWS if grouped else max(_MAX_SAMPLE_ENTRIES // d, _MAX_GROUPED_ROWS)
    return int(min(count, SAMPLE_ROWS, max(_ROWS_PER_SECOND * log.clock.left, _PATH_ORDER)))


def _choose(
    sample: Records,
    whole: Records | None,
    request: Request,
    rng: np.random.Generator,
    log: SearchLog,
) -> Choice:
    """Search on the sample, or on patches of the `whole` that it was drawn from."""
    log.progress.stage("choosing the kernel" if request.kernel is None else "choosing reg")
    if whole is None and not log.clock.is_up():
        sample = without_false_replicates(sample)
    drawn, given = sample, request.kernel

    # The search works on transformed features. `restored` maps its kernels back to the caller's.
    restored: Callable[[Kernel], Kernel]
    if given is None:
        standard = Standardiser(sample)
        sample, restored = standard.sample, functools.cache(standard.restored)
    else:
        request = replace(request, kernel=centred(given, sample.X) if request.trend else given)
        restored = lambda _: given  # noqa: E731

    search = _KernelSearch(sample, request, rng, log)
    if whole is not None:
        survey, dense = Survey(), whole
        if len(whole.p) > PATCHES.rows:
            metric, survey = search.survey()
            dense = patches(whole, restored(metric), *PATCHES).thinned(2 * PATCHES.rows, rng)
        denser = standard.applied(dense) if given is None else dense
        if (search := _KernelSearch(denser, request, rng, log, survey)).adds_to_survey():
            drawn = dense
        else:
            search = _KernelSearch(sample, request, rng, log, survey)
    with suppress(TimeUp):
        if request.kernel is None:
            finalists, judge = search.any_kernel()
        else:
            finalists, judge = search.one_kernel(request.kernel)
        search.finish_under_loss(finalists, judge)
    best, score = search.result()
    trials = tuple(Trial(restored(each.kernel), each.reg, each.score) for each in log.trials)
    return Choice(Tuning(restored(best.kernel), best.reg, score, trials), best.freedom, drawn)


class _KernelSearch:
    """One search: `any_kernel` or `one_kernel`, then `finish_under_loss`, then `result`.

    Kernels are learned and first judged under the square loss, whatever the caller's loss is. Every
    step keeps its best choice, so that a time limit can end the search anywhere.

    A search for a local model goes on from the `survey` of a thinner sample.
    """

    def __init__(
        self,
        sample: Records,
        request: Request,
        rng: np.random.Generator,
        log: SearchLog,
        survey: Survey | None = None,
    ) -> None:
        self._original, self._request, self._rng, self._log = sample, request, rng, log
        self._survey = survey
        #: Whether the sample is so small a part of the rows that a signal or a feature which it
        #: cannot prove may well matter in all of them.
        self._surveyed = bool(survey and survey.start)
        loss = request.loss
        self._robust = ignores_outliers(sample, loss)
        #: Whether the outputs' errors are summed in their own units, rather than counted equally.
        self._summed = request.kernel is not None and request.reg is None and not request.own_regs
        #: The mean weight of an observation among all the data. reg over this is a noise variance.
        self._mean_mass = sample.share / sample.counts.sum()
        self._min_reg = MIN_REG
        if sample.labels and not loss._quadratic:
            self._min_reg = max(MIN_REG, MIN_NOISE_RATIO * self._mean_mass)
        #: If the caller gave a reg, this is the equivalent reg under the square loss.
        self._fixed_reg: float | None = None
        if request.reg is not None:
            equivalent = float(np.median(request.reg / reg_ratios(sample, loss)))
            self._fixed_reg = max(equivalent, MIN_REG)
        self._set_targets(pulled_in(sample.y, sample.p) if self._robust else sample.y)

    def survey(self) -> tuple[Kernel, Survey]:
        """A kernel in whose metric to cut patches, and what a search on them should know."""
        if self._request.kernel is not None:
            return self._request.kernel, Survey()
        forms, sample = self._forms(), self._sample
        if is_dense(sample.X) and sample.X.any() and sample.y.any():
            with suppress(TimeUp):
                found = forms.learn_one_matern()[0]
                return found.kernel, Survey(found._replace(information=None))
        return Matern(forms.radius), Survey()

    def adds_to_survey(self) -> bool:
        """Whether these denser rows show anything that the survey's kernel misses.

        If they do not, their blocks are too small to say much, and the thinned sample is better.
        """
        if self._survey is None or (start := self._survey.start) is None:
            return True
        with suppress(TimeUp):
            if self._sample.y.any():
                found, learner = self._forms().learn_one_matern()
                self._survey = self._survey._replace(start=found._replace(information=None))
                return learner.improves(found, start)
        return False

    def any_kernel(self) -> tuple[list[Candidate], SquareJudge]:
        """Search all the forms of kernel. Returns the finalists, best first, and their judge."""
        forms, request, sample = self._forms(), self._request, self._sample
        dense = is_dense(sample.X)
        default = Candidate(
            Matern(2 * forms.radius), self._fixed_reg or NOISE_RATIOS[0] * self._mean_mass
        )
        self._propose(default)
        if sample.n_independent < 3 or (dense and not sample.X.any()) or not sample.y.any():
            return [default], self._square_judge(default.kernel)  # there is nothing to learn

        if dense:
            forms, materns, learner = self._learn_materns(forms)
        else:
            materns = [forms.of_one_scale(Matern)]
        judge = self._square_judge(materns[-1].kernel)
        comparison = _FormComparison(
            forms, judge, materns, sample, with_reg=self._fixed_reg is None
        )
        matern, best = comparison.best_matern()
        self._propose(best, judge)

        others = forms.other_forms(
            matern, judge, smooth=request.n_units is not None, matrix=request.matrix
        )
        best, runner_up = comparison.best_two(matern, best, others, proof=self._surveyed)
        self._propose(best, judge)

        best = comparison.refined(best)
        if dense and not self._surveyed:
            best = judge.without_idle(functools.partial(learner.idle_features, materns[-1]), best)
        if self._fixed_reg is None and not self._surveyed and judge.explains_little(best):
            if len(sample.p) > MAX_SINGLE_BLOCK and not sample.grouped:
                best, judge = self._with_all_rows(best, default.kernel)
            if not judge.beats(best, constant := default._replace(reg=MAX_REG)):
                return [constant, best], judge
        n_units = request.n_units
        if n_units is not None and n_units < min(len(sample.p), _PATH_ORDER):
            return [self._widened(best, n_units)], judge
        return [best, runner_up], judge

    def one_kernel(self, kernel: Kernel) -> tuple[list[Candidate], SquareJudge]:
        """Choose reg for a given kernel. Returns the one finalist and its judge.

        The whole grid of regs is tried on a few rows. A local search on more rows starts from the
        best of them.
        """
        if self._fixed_reg is not None:
            reg = max(self._fixed_reg, MIN_REG * mean_diagonal(self._sample, kernel))
            return [Candidate(kernel, reg)], self._square_judge(kernel)
        problem, share = self._small_problem(_PATH_ORDER, kernel)
        path = ExactPath(problem)
        # The factor `share` keeps the ratio of noise to signal the same on all the rows.
        best = Candidate(kernel, max(best_reg(path) * share, MIN_REG * path.scale))
        self._propose(best)
        if self._robust:
            self._discount_outliers(best)
        judge = self._square_judge(kernel)
        return [judge.at_best_reg(judge.at_best_reg(best), stride=1)], judge

    def finish_under_loss(self, finalists: list[Candidate], judge: SquareJudge) -> None:
        """Settle reg under the caller's loss.

        A loss other than the square also chooses among the finalists, by cross-validation.
        """
        request, sample, best = self._request, self._original, finalists[0]
        own_regs = request.own_regs and not sample.labels and request.reg is None
        self._propose(best, judge)
        if request.loss._quadratic:
            if request.reg is not None:
                floor = MIN_REG * mean_diagonal(sample, best.kernel)
                self._keep(best._replace(reg=np.maximum(request.reg, floor)), judge)
            elif own_regs:
                self._keep(judge.with_own_regs(best), judge)
        elif request.reg is None or np.all(request.reg):
            if fit := request.quick_fit if self._survey else None:
                few = patches(sample, best.kernel, *_FOLD_PATCHES).thinned(SAMPLE_ROWS, self._rng)
                finalists = finalists[-1:] if np.max(best.reg) >= MAX_REG else finalists[:1]
            else:
                few = sample.thinned(MAX_FOLD_ROWS, self._rng)
            folds = FoldJudge(few, request.loss, request.trend, self._log, fit)
            starts = [self._with_reg_for_loss(each, judge) for each in finalists]
            if isinstance(request.loss, Quantile) and request.kernel is None and is_dense(sample.X):
                starts[1:] = [starts[-1]._replace(kernel=self._kernel_for_slopes())]
            judged = []
            for found in starts:
                found = folds.search_reg(found) if request.reg is None else found
                judged.append(folds.with_own_regs(found) if own_regs else found)
                best = min(judged, key=folds.loss)
                self._keep(best, folds)
            doubted = request.reg is None and not self._surveyed
            if doubted and not folds.beats(best, constant := folds.constant(best)):
                self._keep(constant, folds)

    def result(self) -> tuple[Candidate, float]:
        """The last choice that there was time for, and its loss (NaN if it was not measured)."""
        best, reg, trials = self._best, self._request.reg, self._log.trials
        best = best if reg is None else best._replace(reg=reg)
        if not any(t.kernel == best.kernel and np.array_equal(t.reg, best.reg) for t in trials):
            self._log.add(Trial(best.kernel, best.reg, self._score))
        return best, self._score

    def _learn_materns(self, forms: Forms) -> tuple[Forms, list[Hypothesis], KernelLearner]:
        """`Forms.learn_materns`, repeated with new forms after any outliers are clipped."""
        materns, learner = forms.learn_materns()
        self._propose(forms.candidate(materns[-1]))
        # Outliers spoil the first kernel, and with it the predictions of their neighbours, so they
        # are looked for twice.
        for _ in range(2 if self._robust else 0):
            if not self._discount_outliers(forms.candidate(materns[-1])):
                break
            forms = self._forms()
            materns, learner = forms.learn_materns()
        return forms, materns, learner

    def _with_all_rows(self, best: Candidate, plain: Kernel) -> tuple[Candidate, SquareJudge]:
        """Judge a weak signal again, since a block may have too few rows to show it.

        Blocks and a pool both predict worse than the exact model, so the better of them decides. In
        the pool, a `plain` kernel with equal scales competes too.
        """
        # A constant for each block would follow a smooth signal, which one constant cannot.
        blocks = self._square_judge(best.kernel, all_rows=True, own_trends=False)
        pool = self._square_judge(None)
        pooled = pool.at_best_reg(best)
        pooled = min(pooled, pool.at_best_reg(Candidate(plain, pooled.reg)), key=pool.loss)
        if pool.loss(pooled) > blocks.loss(best):
            return best, blocks
        return pool.adjusted(pooled, 0.5, with_reg=True), pool

    def _widened(self, found: Candidate, n_units: int) -> Candidate:
        """The candidate with a kernel that is wide enough for `n_units`.

        A few units must be wider than many to cover the same rows. The leave-one-out error of a fit
        with fixed centres shows how much wider.
        """
        problem, share = self._small_problem(4 * _PATH_ORDER, found.kernel)

        def widened(step: int) -> Candidate:
            reg = found.reg if self._fixed_reg is not None else found.reg / 1.5 ** (2 * step)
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

    def _discount_outliers(self, found: Candidate) -> bool:
        """Clip each y that is far from its left-out prediction. Returns whether any y changed."""
        original, before = self._original, self._sample.y
        _, f, variances = self._square_judge(found.kernel, all_rows=True).left_out(*found[:2])
        f = self._offset + self._units * f
        stds = np.sqrt(variances + found.reg / original.mass[:, None])
        self._set_targets(discounted(original.y, f, stds, original.p, self._units))
        return not np.array_equal(before, self._sample.y)

    def _with_reg_for_loss(self, found: Candidate, judge: SquareJudge | None) -> Candidate:
        """The candidate, with its square-loss reg converted to one for the caller's loss."""
        request = self._request
        if request.reg is not None or request.loss._quadratic:
            return found if request.reg is None else found._replace(reg=request.reg)
        sizes = None if judge is None else np.sqrt(judge.score(found).errors)
        # What is noise to the square loss may be signal to another loss, so reg is kept below the
        # values at which the fit is a constant.
        usual = mean_diagonal(self._sample, found.kernel) * self._mean_mass
        regs = np.clip(found.reg, 4 * MIN_NOISE_RATIO * usual, 10 * usual)
        regs = regs * reg_ratios(self._original, request.loss, sizes) / 2
        shared = self._sample.labels or not request.own_regs or not np.ptp(regs)
        return found._replace(reg=float(np.exp(np.log(regs).mean())) if shared else regs)

    def _kernel_for_slopes(self) -> Kernel:
        """A kernel learned from the loss's slopes at the best constant, which become the targets.

        A quantile can vary where the mean does not, and then only these slopes show how it varies.
        """
        original, loss = self._original, self._request.loss
        constant = np.tile(best_constant_prediction(original, loss), (len(original.p), 1))
        self._set_targets(loss._pointwise().evaluate(constant, original.y)[1])
        return self._forms().learn_materns()[0][-1].kernel

    def _set_targets(self, y: Array) -> None:
        """Make y, centred and scaled to unit size, the targets of the square-loss fits."""
        sample, trend = self._original, self._request.trend
        mean = y[0] + np.einsum("i,ij", sample.p, y - y[0])
        self._offset = trend.constant_part(mean)
        sizes = np.ones(y.shape[1])
        if not sample.labels:
            sizes = np.hypot(deviations(y, sample.p), mean - self._offset)
            sizes = np.full_like(sizes, sizes.max()) if self._summed else sizes
        self._units = np.where(sizes > 0, sizes, 1.0)
        varies = trend.misses(y).any(axis=0)
        self._sample = sample._replace(y=rounded((y - self._offset) / self._units * varies))

    def _forms(self) -> Forms:
        # An output without noise would widen the kernel without end. That would suit neither the
        # other outputs nor a model of a few units, so those cases put a floor under the noise.
        if len(self._units) > 1:
            min_ratio = 1e-3
        elif self._request.n_units is not None:
            min_ratio = 1e-6
        else:
            min_ratio = 0.0
        min_reg = max(self._min_reg, min_ratio * self._mean_mass)
        return Forms(
            self._sample.merged(),
            self._fixed_reg,
            min_reg,
            self._log,
            self._survey,
        )

    def _square_judge(
        self, near: Kernel | None, *, all_rows: bool = False, own_trends: bool = True
    ) -> SquareJudge:
        return SquareJudge(
            self._sample,
            near,
            self._request.trend,
            self._min_reg,
            self._log,
            units=self._units,
            summed=self._summed,
            all_rows=all_rows,
            own_trends=own_trends and not self._survey,  # a cell has no trend of its own
            block_rows=_CELL_ROWS if self._survey else MAX_BLOCK_ROWS,
            recorded=self._request.loss._quadratic,
        )

    def _small_problem(self, count: int, kernel: Kernel) -> tuple[Problem, float]:
        """A square-loss problem on about `count` of the points, and their share of the data."""
        few = self._sample.merged().thinned(count, np.random.default_rng(0))
        problem = as_problem(
            few.X,
            few.y,
            kernel,
            reg=UNCHOSEN_REG,
            sample_weight=few.p,
            intercept=self._request.trend,
        )
        return problem, few.share

    def _keep(self, choice: Candidate, judge: Judge | None) -> None:
        """Keep the best choice so far. A judge, which must be of the caller's loss, scores it."""
        self._best, self._score = choice, math.nan
        if judge is not None:
            self._score = judge.trial(choice).score

    def _propose(self, found: Candidate, judge: SquareJudge | None = None) -> None:
        """Keep a choice that was made under the square loss, converted to the caller's loss."""
        measured = self._request.loss._quadratic and self._request.reg is None
        self._keep(self._with_reg_for_loss(found, judge), judge if measured else None)


class _FormComparison:
    """Chooses among learned kernels by their left-out loss.

    The likelihood is trusted if it was maximised on dense rows with real-valued targets. Its choice
    then stands unless another wins by a standard error. From labels, or from a scan of sparse rows,
    it gives only a start: the judge sets the width, and half a standard error wins.

    With `with_reg`, the judge may also change reg.
    """

    def __init__(
        self,
        forms: Forms,
        judge: SquareJudge,
        materns: list[Hypothesis],
        sample: Records,
        *,
        with_reg: bool,
    ) -> None:
        self._forms, self._judge, self._materns, self._with_reg = forms, judge, materns, with_reg
        self._dense = is_dense(sample.X)
        self._trusted = self._dense and not sample.labels
        self._margin = 1.0 if self._trusted else 0.5
        first = forms.candidate(materns[0])
        #: The first Matérn kernel, after any adjustment by the judge.
        self._base = first if self._trusted else judge.adjusted(first, 0, with_reg=with_reg)
        #: The factor by which that adjustment stretched the kernel.
        self._stretch = float(np.mean(self._base.kernel._scale / first.kernel._scale))

    def best_matern(self) -> tuple[Hypothesis, Candidate]:
        """The best Matérn kernel, as learned and as judged. A later one must win by the margin."""
        matern, best = self._materns[0], self._base
        for later in self._materns[1:]:
            if self._judge.beats(challenger := self._candidate(later), best, self._margin):
                matern, best = later, challenger
        return matern, best

    def best_two(
        self, matern: Hypothesis, judged: Candidate, others: list[Hypothesis], *, proof: bool
    ) -> tuple[Candidate, Candidate]:
        """The winner and the runner-up among the results of `best_matern` and the other forms.

        `others` has the likeliest form first, and may include the Matérn kernel itself. With
        `proof`, the judge has so many more rows than the likelihood had that any other must win.
        """
        judge = self._judge
        candidates = [
            judged if each.kernel is matern.kernel else self._candidate(each) for each in others
        ]
        incumbent = candidates[0] if self._trusted and not proof else judged
        ranked = sorted([judged, *candidates], key=judge.loss)
        best = next((c for c in ranked if judge.beats(c, incumbent, self._margin)), incumbent)
        runner_up = next((c for c in ranked if c.kernel != best.kernel), best)
        return best, runner_up

    def refined(self, best: Candidate) -> Candidate:
        """The winner, with its width and reg adjusted by the judge."""
        if best is self._base and not self._trusted:  # it has been adjusted already
            return best
        return self._judge.adjusted(best, 1.0 if self._trusted else 0.0, with_reg=self._with_reg)

    def _candidate(self, found: Hypothesis) -> Candidate:
        """A learned kernel, with the width and reg at which it is compared."""
        candidate = self._forms.candidate(found)
        if self._trusted:
            return candidate
        if isinstance(candidate.kernel, Gaussian) or not self._dense:
            return self._judge.adjusted(candidate, 0, with_reg=self._with_reg)
        # This kernel is no smoother than the first, so it can reuse the first's adjustment.
        kernel = stretched(candidate.kernel, self._stretch)
        return candidate._replace(kernel=kernel, reg=self._base.reg)
