"""Choosing the kernel and the noise of a Gaussian process, for `fit_gp`.

`fit_process` is the entry point. It maximises the marginal likelihood with a prior, first on a
sample from several starts and then on all the rows. With inducing points, the second search
maximises the variational bound of Titsias (2009) instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, cast

import numpy as np

from .._centers.loop import MAX_STEPS
from .._centers.selection import select_centers
from .._data import Problem, Rows, Settings
from .._data.objective import diagonal_mean
from .._data.polynomials import detrended, monomials_for, polynomial_trend
from .._data.trend import NO_TREND
from .._gp.posterior import NUGGET, ExactPosterior, harmonic_mean
from .._gp.process import GaussianProcess, conditioned
from .._gp.slopes import Slopes
from .._linalg.dense import matmul
from .._linalg.statistics import winsorised
from .._native.types import Array, Points
from .._runtime.arrays import FLOAT64, clean, is_dense
from .._runtime.clock import Clock
from .._solvers.reg_grid import MAX_REG
from ..kernels import Kernel
from ..kernels._completion import completed
from ..kernels._scaling import (
    amplified,
    centred,
    of_constant_features,
    spreads,
    suited,
    with_periods,
)
from .blocks import patches, some_blocks
from .bound import VariationalBound, minibatch_start
from .error_bars import coverage_factor, overfitting_factor, warn_of_outliers
from .forms import FINAL_STAGE_FOR_CELLS, PATCHES
from .judge import Candidate, SquareJudge
from .learner import (
    NEGLIGIBLE_GAIN,
    NOISE_RATIOS,
    KernelLearner,
    ParameterSpace,
    StoppingRule,
    ascent,
    guided_ascent,
    likeliest,
    peaks,
    run_ascent,
    scan_factors,
)
from .likelihood import ExactTerm, Hypothesis, MarginalLikelihood, SlopeTerm
from .prior import Belief, Prior
from .records import Records, draw_records, without_copies
from .replicates import without_false_replicates
from .trials import SearchLog

#: By default a search ends when ten steps gain less than this for each target.
_TOL = 1e-6
#: This looser tolerance is for the starts, and for the variational bound, whose centres could creep
#: on for thousands of steps.
_LOOSE_TOL = 5e-4
#: The starts are compared on at most this many points.
_SAMPLE_ROWS = 800
#: With more points, blocks of this many neighbours guide the search. Their Hessian takes an
#: evaluation for each parameter, so it pays only with this many points for each.
_GUIDE_BLOCK = 256
_GUIDE_ROWS_PER_PARAMETER = 10
#: The kernel's mean diagonal and the features' spreads are measured on this many rows.
_TYPICAL_ROWS = 2048
#: A variance above this, or below its inverse, would overflow or underflow in the arithmetic.
_MAX_VARIANCE = 1e250
#: The evidence for a linear trend is weighed on this many rows, if there are enough for each slope,
#: and if a plane leaves at most this share of y's variance.
_DRIFT_ROWS = 256
_MIN_ROWS_PER_SLOPE = 5
_MAX_LEFT_BY_DRIFT = 0.5
#: A feature joins that trend if its slope is this many standard errors from 0.
_MIN_SLOPE_Z = 4.0
#: The trend is taken if its slopes are still this far from 0 once the kernel has had its share.
_MIN_DRIFT_Z = 3.0
#: Observed slopes may have these multiples of the values' noise.
_SLOPE_NOISE_RATIOS = tuple(100.0**power for power in range(-4, 5))


@dataclass(frozen=True)
class ProcessOptions:
    #: The noise variance, or None if it is learned.
    noise: Array | None
    #: Whether the kernel is learned.
    learn: bool
    #: Which of the kernel's parameters are learned.
    free: Array
    belief: Belief
    #: Whether the kernel is the caller's, so that its parameters are a start.
    given: bool
    n_units: int | None
    #: Whether the search may give the problem a linear trend.
    may_drift: bool = False
    slopes: Slopes | None = None


def fit_process(problem: Problem, settings: Settings, options: ProcessOptions) -> GaussianProcess:
    with np.errstate(all="ignore"):  # a trial that overflows is detected by its result
        sample, problem = _prepared(problem, settings.rng, options)
        search = _ProcessSearch if options.slopes is None else _SlopeSearch
        return search(
            _with_drift(problem, sample, settings, options), sample, settings, options
        ).process()


def select_for_local_process(
    problem: Problem, records: Records, settings: Settings, options: ProcessOptions
) -> tuple[Problem, Array, Array, int]:
    """`_ProcessSearch.parameters`, learned on patches of neighbours among all these records.

    The kernel comes in the problem, with the trend.

    A noise that is given must have an entry for each of their points.
    """
    with np.errstate(all="ignore"):
        if options.noise is not None:
            points = records.merged()
            records = Records.of(
                Rows.normalised(points.X, points.y, None), np.arange(len(points.p))
            )
        problem = _with_drift(problem, records, settings, options)
        found, steps = (search := _PatchSearch(problem, records, settings, options)).best()
        kernel, noise, variances = search.parameters(found)
        return problem.but(kernel=kernel), noise, variances, steps


def _with_drift(
    problem: Problem, sample: Records, settings: Settings, options: ProcessOptions
) -> Problem:
    """The problem with a linear trend, if it may have one and the evidence asks for it.

    A kernel can mimic a drift among the rows, but not beyond them. The trend has only the features
    whose slopes are beyond doubt, since any other would do harm when it leaves its range.
    """
    if not (options.may_drift and is_dense(sample.X)):
        return problem
    own = settings.reseeded(0)
    few = sample.thinned(_DRIFT_ROWS, own.rng)
    if not len(features := _drifting_features(few.merged())):
        return problem
    monomials = monomials_for(problem.rows, 1, features)
    linear = problem.but(trend=polynomial_trend(problem.rows, monomials))
    search = _ProcessSearch(linear, few, own, options)
    (kernel, noise, variances), points = search.parameters(search.first_stage()[1]), few.merged()
    if options.noise is not None:
        noise = np.full(problem.k, options.noise.mean())
    # Wald's statistic is what the slopes gain under the kernel that was learned beside them.
    without, given = (
        ExactPosterior(kernel, points.X, points.y, noise.mean() / points.counts, each.trend).squares
        for each in (problem, linear)
    )
    is_clear = (without - given) / variances > _MIN_DRIFT_Z**2 * monomials.axes.shape[1]
    return linear if is_clear.any() else problem


def _drifting_features(points: Records) -> Array:
    """The features with a clear least-squares slope, if a plane explains much of some output."""
    (m, d), X = points.X.shape, clean(points.X)
    if m < _MIN_ROWS_PER_SLOPE * (d + 1):
        return np.zeros(0, np.intp)
    X, y = (X - X.mean(axis=0)) / spreads(X), points.y - points.y.mean(axis=0)
    inverse = np.linalg.pinv(matmul(X.T, X), 1e-10, hermitian=True)
    slopes = matmul(inverse, matmul(X.T, y))
    left = np.square(y - matmul(X, slopes)).sum(axis=0) / (m - d - 1)
    is_clear = slopes**2 > _MIN_SLOPE_Z**2 * np.outer(inverse.diagonal(), left)
    return np.flatnonzero((is_clear & (left < _MAX_LEFT_BY_DRIFT * y.var(axis=0))).any(axis=1))


def _prepared(
    problem: Problem, rng: np.random.Generator, options: ProcessOptions
) -> tuple[Records, Problem]:
    """A sample of the rows, and the problem without copies of its records.

    Copies look like proof that there is no noise. They stay if the noise is given or the prior is
    flat.
    """
    rows, in_memory = problem.rows, isinstance(problem.rows, Rows) and not problem.rows.mapped
    if options.noise is not None or options.belief is None or options.slopes is not None:
        return Records.of(
            *rows.sample(_SAMPLE_ROWS if options.n_units else rows.shape[0], rng)
        ), problem
    count = rows.shape[0] if in_memory or not options.n_units else _SAMPLE_ROWS
    sample = draw_records(rows, count, rng, None if options.learn else problem.kernel)
    sample = without_false_replicates(sample)
    if count == rows.shape[0] and isinstance(rows, Rows):
        problem, _ = without_copies(problem, sample, weighted=False)
    return sample._replace(p=sample.counts / sample.counts.sum()), problem


class _ProcessSearch:
    def __init__(
        self, problem: Problem, sample: Records, settings: Settings, options: ProcessOptions
    ) -> None:
        #: The search sees y without its least-squares polynomial, and the posterior sees it whole.
        self._whole, problem = problem, detrended(problem)
        if problem.polynomial is not None:
            sample = sample._replace(y=sample.y - problem.polynomial._values(sample.X))
        self._problem, self._sample = problem, sample
        self._settings, self._options = settings, options
        self._varies, self._y_variances = _output_variances(problem)
        self._log = SearchLog(Clock())
        self._learn_noise = options.noise is None
        #: Whether the kernel's parameters come from the data, if only from their spreads.
        self._adapts = options.learn or not options.given
        X = self._typical = _typical_rows(problem, settings, clip=self._adapts)
        if (slopes := options.slopes) is not None:  # they explore features that the rows do not
            is_new = np.isin(range(X.shape[1]), slopes.features) & (np.ptp(X, axis=0) == 0)
            if is_new.any():
                X = self._typical = np.vstack([X + s * is_new * slopes.spreads for s in (-1, 1)])
        kernel = centred(problem.kernel, X) if problem.trend else problem.kernel
        free = options.free | (not options.given)
        if self._adapts:
            constant = free & of_constant_features(kernel, X)
            changes = free if not options.given else constant
            values = np.where(changes, suited(kernel, X).parameters, kernel.parameters)
            kernel, free = kernel.with_parameters(values), free & ~constant
        # A kernel that has no amplitude gains one, unless that would move a fixed parameter.
        moved = amplified(kernel, 2.0).parameters[: len(free)] != kernel.parameters
        self._scalable = self._adapts and not (moved & ~options.free & options.given).any()
        self._kernel = self._scaled_to_targets(kernel)
        added = np.ones(len(self._kernel.parameters) - len(free), bool)
        #: The parameters that a start may change.
        self._open = np.append(free, added)
        #: The parameters that are learned.
        self._free = np.append(free & options.free, added & options.learn)
        self._amplitude: Any = "none"
        if options.learn and self._learn_noise:
            solved = self._scalable and not callable(options.belief)
            self._amplitude = "each" if solved else "relative"

    def _scaled_to_targets(self, kernel: Kernel) -> Kernel:
        """The kernel with a mean diagonal equal to the outputs' variance, if it may be scaled."""
        if not self._scalable:
            return kernel
        sizes = self._y_variances[self._varies] if self._varies.any() else self._y_variances
        return amplified(kernel, _geometric_mean(sizes) / diagonal_mean(kernel, self._typical))

    def _start(self, form: Kernel, stretch: float = 1.0) -> Kernel:
        """A kernel of this form whose length scales are `stretch` times the data's radius."""
        values = suited(form, self._typical, stretch).parameters
        return self._scaled_to_targets(
            form.with_parameters(np.where(self._open, values, self._kernel.parameters))
        )

    def _likelihood(self, points: Records, blocks: list[Array] | None = None) -> MarginalLikelihood:
        options = {"typical": self._typical, "amplitude": self._amplitude, "log": self._log}
        trend = self._problem.trend
        if blocks is None:
            blocks = [np.arange(len(points.p))]
        else:  # a mean for each block would hide how much the blocks differ
            points, trend = points._replace(y=points.y - self._problem.offset), NO_TREND
        found = MarginalLikelihood.of(points, blocks, trend, nugget=NUGGET, **options)
        if (noise := self._options.noise) is None:
            return found
        weights = noise[points.indices] if noise.ndim else np.full(len(points.p), noise)
        terms = [ExactTerm(points.X[b], points.y[b], weights[b], trend) for b in blocks]
        return replace(found, terms=terms)

    def _prior(self, like: Kernel | None = None) -> Prior:
        """The prior for the initial kernel's form, or for `like`, a sum of kernels of that form."""
        kernel, free = self._start(self._kernel) if self._adapts else self._kernel, self._free
        if like is not None and (terms := len(like.parameters) // max(len(free), 1)) > 1:
            kernel, free = reduce(add, [kernel] * terms), np.tile(free, terms)
        belief, count = self._options.belief, len(self._options.free)
        if callable(function := belief) and self._options.given:
            # The caller's function knows of no amplitude that was added.
            return Prior(kernel, self._typical, free, lambda values: function(values[:count]))
        return Prior(kernel, self._typical, free, belief)

    def _guess(self, ratio: float) -> Hypothesis:
        """A hypothesis that needs no search, with this ratio of noise to signal."""
        kernel, ones = self._kernel, np.ones(self._problem.k)
        kernel = self._start(kernel) if self._adapts else kernel
        noise = ratio * diagonal_mean(kernel, self._typical) if self._learn_noise else 1.0
        return Hypothesis(kernel, noise * ones, variances=ones)

    def best(self) -> tuple[Hypothesis, int]:
        if self._varies.any() and (self._adapts or self._learn_noise or self._options.n_units):
            return self._learned()
        return self._guess(1e-6), 0  # a constant y says nothing of the kernel

    def parameters(self, found: Hypothesis) -> tuple[Kernel, Array, Array]:
        """The kernel, and each output's noise and variance. A noise that is given counts as 1."""
        problem, varies = self._problem, self._varies
        kernel, noise, variances = found.kernel, found.noise, found.variances
        diagonal = diagonal_mean(kernel, self._typical)
        if self._learn_noise:
            noise = np.where(varies, noise, noise[varies.argmax()]) + NUGGET * diagonal
        if self._amplitude == "each":
            variances = np.where(varies, variances, self._y_variances / diagonal)
            common = _geometric_mean(variances) if problem.k > 1 else float(variances[0])
            kernel, noise, variances = amplified(kernel, common), noise * common, variances / common
        return kernel, noise, variances

    def process(self) -> GaussianProcess:
        (found, steps), options = self.best(), self._options
        kernel, noise, variances = self.parameters(found)
        if self._whole.trend.needed:
            kernel = completed(kernel, self._whole.rows.in_memory("").X)
        problem, centers = self._whole.but(kernel=kernel), found.centers
        if options.n_units and centers is None:
            centers = select_centers(problem, "pivoted", options.n_units, self._settings).X
        level = np.asarray(noise[0]) if options.noise is None else options.noise
        scales = np.sqrt(variances).reshape(problem.outputs)
        reason = "max_iter" if steps >= self._settings.cap(MAX_STEPS) else "tolerance"
        slopes = options.slopes and (options.slopes, self._slope_noise(level, kernel))
        return conditioned(problem, centers, level, noise / noise[0], scales, reason, steps, slopes)

    def _slope_noise(self, noise: Array, kernel: Kernel) -> float:
        return float(noise.mean())

    def first_stage(self) -> tuple[KernelLearner, Hypothesis]:
        """Learn on a sample from several starts."""
        points = self._sample.merged().thinned(_SAMPLE_ROWS, self._settings.rng)
        likelihood = self._likelihood(points)
        stop = StoppingRule(_LOOSE_TOL * likelihood.n_targets, max_steps=100, window=3)
        learner = KernelLearner(likelihood, stop, self._learn_noise)
        if not likelihood.varies.any():  # the sample has missed a rare event
            return learner, self._guess(NOISE_RATIOS[0])
        return learner, self._from_starts(learner)

    def _learned(self) -> tuple[Hypothesis, int]:
        """Go on from `first_stage` to all the rows, where steps are counted."""
        options, points, (learner, first) = self._options, self._sample.merged(), self.first_stage()
        found = first
        judged = options.belief == "auto" and first.information is not None
        default = judged and not options.given and options.free.all()
        if default:
            found = self._with_own_terms(learner, first)
        idle = partial(learner.idle_features, first) if default else lambda: np.zeros(0, np.intp)
        return self._on_all_rows(
            points, found, idle if judged and self._amplitude == "each" else None
        )

    def _on_all_rows(
        self, points: Records, found: Hypothesis, idle: Callable[[], Array] | None
    ) -> tuple[Hypothesis, int]:
        """Go on from a sample's hypothesis. With `idle`, the result is judged and calibrated."""
        options, settings = self._options, self._settings
        if options.n_units:
            space, curvatures = self._space_for_bound(found)
        else:
            whole, curvatures = self._likelihood(points), None
            space = ParameterSpace(whole, self._prior(found.kernel), found, self._learn_noise)
        n = space.likelihood.n_targets
        tol = settings.tolerance(_LOOSE_TOL if options.n_units else _TOL)
        # Each centre's gradient is small long before all the centres have converged.
        gradient_tol = n * (min(tol, _TOL) if options.n_units else tol)
        stop = StoppingRule(n * tol, settings.cap(MAX_STEPS), window=10, gradient_tol=gradient_tol)
        path, m = ascent(space, curvatures), len(points.p)
        is_exact = not (options.n_units or self._problem.trend.needed)
        if (
            is_exact
            and space.size
            and m > max(_SAMPLE_ROWS, _GUIDE_ROWS_PER_PARAMETER * space.size)
        ):
            blocks = self._likelihood(points, some_blocks(points, found.kernel, _GUIDE_BLOCK, m))
            guide = ParameterSpace(blocks, space.prior, found, self._learn_noise)
            path = guided_ascent(space, guide, stop.tol)
        found, steps = run_ascent(path, stop)
        if idle is not None and not options.n_units:
            found = self._calibrated(found, space.likelihood, idle)
        return found, steps

    def _from_starts(self, learner: KernelLearner) -> Hypothesis:
        """Learn from the scales and periods that the data suggest, and from the caller's kernel."""
        kernel, prior = self._kernel, self._prior()
        noise = None if self._learn_noise else np.ones(self._problem.k)
        starts = learner.scanned([kernel], noise) if self._options.given else []
        if self._adapts:
            (block,) = cast(list[ExactTerm], learner.likelihood.terms)
            factors = scan_factors(_SAMPLE_ROWS, self._typical.shape[1])
            scans = [
                learner.scanned([self._start(form, factor) for factor in factors], noise)
                for form in (kernel, *with_periods(kernel, block.X, block.y))
            ]
            best = max(scans, key=lambda scan: likeliest(scan).log_likelihood)
            starts = peaks(best)[:2] + [likeliest(scans[0])] * (best is not scans[0]) + starts
        found = learner.from_starts(starts, prior)
        if self._free.any():
            found = learner.retried(found, self._start(kernel), prior)
        found = learner.with_own_noises(found, prior)
        return learner.at_best_width(found, prior) if self._options.belief == "auto" else found

    def _with_own_terms(self, learner: KernelLearner, shared: Hypothesis) -> Hypothesis:
        """A sum of each output's own kernel, if the outputs depend on different features."""
        terms, noise = learner.own_terms(shared, self._prior())
        if not terms:
            return shared
        prior = self._prior(kernel := reduce(add, terms))
        summed = learner.informed(
            learner.learn(shared._replace(kernel=kernel, noise=noise), prior), prior
        )
        gain = summed.log_likelihood - summed.freedom - shared.log_likelihood + shared.freedom
        return summed if gain > NEGLIGIBLE_GAIN else shared

    def _space_for_bound(self, found: Hypothesis) -> tuple[ParameterSpace, Array]:
        """The space in which the variational bound is maximised, and its estimated curvatures."""
        options, settings = self._options, self._settings
        problem = self._problem.but(trend=self._problem.trend.constant)
        assert options.n_units is not None
        centers = select_centers(
            problem.but(kernel=found.kernel), "pivoted", options.n_units, settings
        ).X
        found = found._replace(centers=found.kernel._own(centers, FLOAT64))
        prior = self._prior(found.kernel)
        bound = VariationalBound(
            problem, weights=1.0 if options.noise is None else harmonic_mean(options.noise)
        )
        rest = self._typical, self._amplitude, NUGGET, self._log
        likelihood = MarginalLikelihood([bound], self._varies, problem.rows.shape[0], *rest)
        if self._learn_noise:
            # The bound counts what the centres cannot explain as noise, so it may need more noise.
            floors = likelihood.mean_diagonal(found.kernel) * np.array([0, *NOISE_RATIOS])
            noisier = (found._replace(noise=np.maximum(found.noise, floor)) for floor in floors)
            found = likeliest(map(likelihood, noisier))
        found, curvatures = minibatch_start(
            ParameterSpace(likelihood, prior, found, self._learn_noise), bound, settings.rng
        )
        space = ParameterSpace(likelihood, prior, found, self._learn_noise)
        # The centres move together, so the bound curves more than any one's gradient suggests.
        steepest = np.abs(space.first.gradient / curvatures).max(initial=1)
        return space, curvatures * steepest * (50 if "centers" in space.wrt else 1)

    def _calibrated(
        self, found: Hypothesis, likelihood: MarginalLikelihood, idle: Callable[[], Array]
    ) -> Hypothesis:
        """The hypothesis with variances at which the band for a new y covers the left-out targets.

        Before that, its idle features are ignored, and it becomes a constant if that is clearly
        better.
        """
        problem, units, n = self._problem, np.sqrt(self._y_variances), self._sample.n_independent
        if n < 2 + max(problem.trend.size, 1):
            return found
        sample = self._sample._replace(y=(self._sample.y - problem.offset) / units, share=1.0)
        if problem.trend.needed:
            found = found._replace(kernel=completed(found.kernel, sample.X))
        judge = SquareJudge(
            sample, found.kernel, problem.trend, 0.0, self._log, units=units, all_rows=True
        )
        diagonal = likelihood.mean_diagonal(found.kernel)
        best = judge.without_idle(
            idle, Candidate(found.kernel, (found.noise + NUGGET * diagonal) / n)
        )
        found = found._replace(kernel=best.kernel)
        if judge.beats(constant := best._replace(reg=np.full(problem.k, MAX_REG * diagonal)), best):
            best, found = constant, likelihood(found._replace(noise=n * constant.reg))
        rows, f, variances = judge.left_out(best.kernel, best.reg)
        warn_of_outliers(rows, f, problem)
        variances = (variances + n * best.reg) * found.variances / self._y_variances
        factors = coverage_factor((rows.y - f) / np.sqrt(variances), rows) * overfitting_factor(
            found.freedom, rows
        )
        return found._replace(variances=found.variances * factors**2)


class _SlopeSearch(_ProcessSearch):
    """Learns from the observed slopes too. They have a noise of their own."""

    #: A slope's noise over that of a value, after the slope is multiplied by its feature's spread.
    _ratio = 1.0

    def best(self) -> tuple[Hypothesis, int]:
        options, settings, prior = self._options, self._settings, self._prior()
        if len(self._sample.y) == 1 or not (self._adapts or self._learn_noise):
            return self._guess(1e-6), 0  # one point says nothing of the kernel
        self._varies[:] = True  # equal values may still have slopes
        guess = self._guess(NOISE_RATIOS[-1])
        kernels = [self._start(self._kernel, 3.0**-step) for step in range(-1, 3)] * self._adapts
        learner = self._learner(_LOOSE_TOL)
        starts = learner.scanned(
            kernels + [self._kernel] * options.given, None if self._learn_noise else guess.noise
        )
        found = learner.from_starts(peaks(starts)[:2], prior)
        tried = []
        for ratio in _SLOPE_NOISE_RATIOS:
            self._ratio = ratio
            # One of the two noises stays as it was.
            for factor in {1.0, 1 / ratio if self._learn_noise else 1.0}:
                trial = self._learner(_LOOSE_TOL).likelihood(
                    found._replace(noise=factor * found.noise)
                )
                tried.append((trial.log_likelihood + NEGLIGIBLE_GAIN * (ratio == 1), ratio, trial))
        _, self._ratio, found = max(tried, key=lambda each: each[0])
        learner = self._learner(settings.tolerance(_TOL))
        space = ParameterSpace(learner.likelihood, prior, found, self._learn_noise)
        return run_ascent(ascent(space), learner.stop)

    def _learner(self, tol: float) -> KernelLearner:
        (X, y, *_), observed, problem = self._sample, self._options.slopes, self._problem
        assert observed is not None
        if (polynomial := problem.polynomial) is not None:
            known = polynomial._gradient(X, polynomial.coefficients.T)
            observed = observed._replace(
                values=observed.values - known[observed.rows, observed.features]
            )
        noise = np.full(len(y), 1.0 if self._options.noise is None else self._options.noise)
        weights = np.append(noise, np.full(len(observed.rows), self._ratio * noise.mean()))
        term = SlopeTerm(X, y, weights, problem.trend, observed)
        likelihood = replace(
            self._likelihood(self._sample), terms=[term], varies=self._varies, m=len(weights)
        )
        stop = StoppingRule(tol * len(weights), self._settings.cap(MAX_STEPS), window=5)
        return KernelLearner(likelihood, stop, self._learn_noise)

    def _slope_noise(self, noise: Array, kernel: Kernel) -> float:
        floor = NUGGET * diagonal_mean(kernel, self._typical) * self._learn_noise
        return self._ratio * max(float(noise.mean()) - floor, 0) + floor


class _PatchSearch(_ProcessSearch):
    """Takes blocks of neighbours in place of all the rows, and leaves calibration to the caller.

    No feature is ignored, because one that is idle in those blocks may matter in all the rows.
    """

    def _on_all_rows(
        self, points: Records, found: Hypothesis, idle: Callable[[], Array] | None
    ) -> tuple[Hypothesis, int]:
        settings, prior, first = self._settings, self._prior(found.kernel), found
        everywhere, points = points, patches(points, found.kernel, *PATCHES)
        # The second round cuts its blocks in the metric that the first has learned.
        for is_first in (True, False):
            likelihood = self._likelihood(
                points, some_blocks(points, found.kernel, *FINAL_STAGE_FOR_CELLS)
            )
            if not likelihood.varies.any():
                return first, 0
            gain = settings.tolerance(_LOOSE_TOL) * likelihood.n_targets
            stop = StoppingRule(gain, settings.cap(MAX_STEPS), window=3)
            learner = KernelLearner(likelihood, stop, self._learn_noise)
            if is_first and self._adapts and len(found.kernel.parameters) == len(self._free):
                # Denser rows may show a finer pattern, to which no ascent would lead.
                steps = range(2, math.ceil(math.log(len(everywhere.p), 3)))
                finer = [self._start(self._kernel, 3.0**-step) for step in steps]
                starts = learner.scanned(finer, None if self._learn_noise else found.noise)
                found = likeliest([likelihood(found), *starts])
            space = ParameterSpace(likelihood, prior, found, self._learn_noise)
            found, count = run_ascent(ascent(space), stop)
            if is_first and not learner.improves(found, first):  # such small blocks say little
                found, points = first, everywhere.thinned(FINAL_STAGE_FOR_CELLS.rows, settings.rng)
        return found, count


def _typical_rows(problem: Problem, settings: Settings, *, clip: bool) -> Points:
    """A sample of X.

    With `clip`, extreme entries are clipped, and a feature is constant in the sample only if it is
    constant in all the rows.
    """
    X = settings.sample(problem.rows, _TYPICAL_ROWS).X
    if not (clip and is_dense(X)):
        return X
    X = np.median(X := clean(X), axis=0) + winsorised(X, np.full(len(X), 1 / len(X)))
    if len(X) < problem.rows.shape[0] and (constant := np.ptp(X, axis=0) == 0).any():
        X[0] += constant * len(X) * problem.rows.sum(_distances, X[0])
    return X


def _distances(rows: Rows, point: Array) -> Array:
    """The mean distance from a point along each feature."""
    parts = (rows[block] for block in rows.blocks())
    return np.asarray(sum(np.einsum("i,ij", part.p, np.abs(part.X - point)) for part in parts))


def _output_variances(problem: Problem) -> tuple[Array, Array]:
    """Which outputs vary about their prior mean, and the variance of each.

    A constant output says nothing of the prior. Its variance is taken as its square, or as 1.
    """
    _, _, low, high = problem.moments
    varies = np.asarray(low < high if problem.trend else (low != 0) | (high != 0))
    with np.errstate(over="ignore"):
        sizes = np.where(varies, problem.spread, np.where(high == 0, 1, high**2))
    if not (usable := (sizes > 1 / _MAX_VARIANCE) & (sizes < _MAX_VARIANCE)).all():
        at = np.argmin(usable)
        raise ValueError(
            f"y runs from {low[at]:.3g} to {high[at]:.3g}, so its variance is too near the end of "
            "the range of floats; rescale y"
        )
    return varies, sizes


def _geometric_mean(values: Array) -> float:
    return math.exp(np.log(values).mean())
