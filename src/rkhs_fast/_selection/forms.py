"""The forms of kernel that are tried when the caller gives none, each learned by the likelihood.

`Forms.learn_materns` learns a Matérn kernel with a length scale for each feature, which is
automatic relevance determination (ARD). `Forms.other_forms` starts from those scales to learn
Gaussian, exponential, summed and linearly transformed kernels. Later stages see more rows, in
larger blocks.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._data.trend import NO_TREND
from .._gp.factorization import factored
from .._linalg import dense
from .._linalg.statistics import deviations, winsorised
from .._model import KernelModel
from .._native.types import Array
from .._runtime.arrays import distinct_rows, is_dense
from ..kernels import Exponential, Gaussian, Kernel, LaplacianL1, Matern, Sum, Transformed
from ..kernels._scaling import suited
from .blocks import some_blocks
from .judge import Candidate, Judge
from .learner import NOISE_RATIOS, KernelLearner, StoppingRule, likeliest, peaks, scan_factors
from .likelihood import Hypothesis, MarginalLikelihood
from .prior import WIDTHS, Prior
from .records import Records
from .trials import SearchLog


class Stage(NamedTuple):
    """The maximum number of rows in one block (`size`), and in all the blocks together (`rows`)."""

    size: int
    rows: int


#: The first Matérn kernel is learned on these blocks.
FIRST_STAGE = Stage(128, 768)
#: The forms are compared on these blocks.
_COMPARISON_STAGE = Stage(128, 2048)
#: Labels and sparse rows use these blocks from the start.
_ONLY_STAGE = Stage(256, 3072)
#: The likeliest form is refined on these blocks.
_FINAL_STAGE = Stage(256, 6144)
#: A block at the real density covers little of the data, so a local model takes more, smaller ones.
FINAL_STAGE_FOR_CELLS = Stage(128, 6144)
#: The kernel of a local model is chosen on these patches of neighbours.
PATCHES = Stage(2048, 32768)
#: A search ends when two steps gain less log likelihood than this for each target. Such a gain
#: would lower the error of a prediction by about this share.
_MIN_GAIN_PER_TARGET = 0.01
#: With many rows, a search goes on until two steps gain less than this over all the rows.
_MIN_TOTAL_GAIN = 8.0
#: Labels have at least this noise, as a share of the kernel's mean diagonal. A normal density has
#: no upper bound, so without a floor the likelihood would gain most from the rows that a few
#: discrete features predict exactly. Values with many ties need a small floor for the same reason.
_MIN_LABEL_NOISE = 0.08
#: The matrix of a `Transformed` kernel has at most this many columns.
_MAX_MATRIX_RANK = 32
#: No matrix is sought for more features than this, since the time grows with their cube.
_MAX_MATRIX_FEATURES = 1000
#: A matrix is learned only if there are this many targets for each of its entries.
_TARGETS_PER_ENTRY = 5


class Survey(NamedTuple):
    """What a search for a local model knows from a thinned sample, if it has looked at one."""

    start: Hypothesis | None = None


class Forms:
    """Learns kernels on points, which are merged records in standard units.

    `reg` is the reg under the square loss, or None if it is to be learned. `min_reg` is its lower
    bound. `survey` is None unless the kernel is for a local model.
    """

    def __init__(
        self,
        points: Records,
        reg: float | None,
        min_reg: float,
        log: SearchLog,
        survey: Survey | None = None,
    ) -> None:
        self._points, self._log, self._survey = points, log, survey
        self._m, self._d = points.X.shape
        self._mean_mass = points.share / points.counts.sum()  # the mean weight of an observation
        self._fixed_noise = (
            None if reg is None else np.full(points.y.shape[1], reg / self._mean_mass)
        )
        ties = np.bincount(distinct_rows(points.y)[1]).max() - 1
        floor = _MIN_LABEL_NOISE if points.labels else NOISE_RATIOS[-1] * (ties / self._m) ** 2
        self._min_noise = max(min_reg / self._mean_mass, floor)
        self._dense = is_dense(points.X)
        self._typical = winsorised(points.X, points.p) if self._dense else points.X[:1]
        #: The radius of the rows, in the shape of a kernel's length scales.
        self.radius = np.full(self._d, math.sqrt(self._d)) if self._dense else np.array(1.0)
        #: The prior of every kernel of one term. For sparse rows no parameter is free, because the
        #: likelihood has no gradient there.
        self.prior = Prior(
            Matern(self.radius), self._typical, np.full(self.radius.size, self._dense)
        )

    def learner(self, near: Kernel, stage: Stage) -> KernelLearner:
        """A learner on blocks of rows that are neighbours under the kernel `near`."""
        likelihood = MarginalLikelihood.of(
            self._points,
            some_blocks(self._points, near, *stage),
            trend=NO_TREND,
            typical=self._typical,
            amplitude="labels" if self._points.labels else "each",
            nugget=self._min_noise,
            log=self._log,
        )
        stop = StoppingRule(
            min(_MIN_GAIN_PER_TARGET, _MIN_TOTAL_GAIN / self._m) * likelihood.n_targets,
            max_steps=20,
        )
        return KernelLearner(likelihood, stop, learn_noise=self._fixed_noise is None)

    def candidate(self, found: Hypothesis) -> Candidate:
        """A hypothesis as a candidate for the judge, with its noise converted to a reg."""
        points = self._points
        # What the rows of a group share is noise to a model that must serve new groups.
        shared = points.grouped * found.effect * points.counts.sum() / points.n_groups
        regs = (
            found.noise + (self._fixed_noise is None) * (shared + self._min_noise)
        ) * self._mean_mass
        return Candidate(found.kernel, regs if np.ptp(regs) else float(regs[0]), found.freedom)

    def _scan_scales(
        self, learner: KernelLearner, family: Callable[[Array], Kernel]
    ) -> list[Hypothesis]:
        """The peaks of a scan of one shared scale, from the rows' radius down to their spacing."""
        factors = scan_factors(self._m / self._points.share, self._d)
        kernels = [family(2 * self.radius * factor) for factor in factors]
        return peaks(learner.scanned(kernels, self._fixed_noise))

    def of_one_scale(self, family: Callable[[Array], Kernel]) -> Hypothesis:
        return self._scan_scales(self.learner(family(self.radius), _ONLY_STAGE), family)[0]

    def learn_materns(self) -> tuple[list[Hypothesis], KernelLearner]:
        """Matérn kernels with a scale for each feature, and their learner.

        Real-valued targets give one kernel, at the prior width that the evidence prefers. Labels
        give several.
        """
        if self._points.labels:
            return self._materns_for_labels()
        found, learner = self.learn_one_matern()
        return [found], learner

    def learn_one_matern(self) -> tuple[Hypothesis, KernelLearner]:
        prior = self.prior
        if self._survey and (found := self._survey.start) is not None:
            # Denser rows may show a finer pattern, to which no ascent would lead from the start.
            learner = self.learner(found.kernel, _COMPARISON_STAGE)
            found = likeliest([learner.likelihood(found), *self._scan_scales(learner, Matern)])
            return learner.informed(learner.learn(found, prior), prior), learner
        learner = self.learner(Matern(self.radius), FIRST_STAGE)
        found = learner.from_starts(self._scan_scales(learner, Matern)[:2], prior)
        if not learner.finds_signal(found, prior):
            # In many features, few of the rows that are near each other share a small block.
            learner = self.learner(found.kernel, Stage(FIRST_STAGE.rows, FIRST_STAGE.rows))
            found = learner.retried(learner.likelihood(found), Matern(self.radius), prior)
        found = learner.at_best_width(learner.with_own_noises(found, prior), prior)
        if self._m > 2 * FIRST_STAGE.rows:
            learner = self.learner(found.kernel, _COMPARISON_STAGE)
            found = learner.learn(found, prior)
        return learner.informed(found, prior), learner

    def _materns_for_labels(self) -> tuple[list[Hypothesis], KernelLearner]:
        """Several Matérn kernels for the judge to choose from, and their learner.

        The likelihood of labels overstates what they say about the scales. So the judge gets
        kernels learned under ever wider priors, and one whose scales follow the gradients of a fit.
        """
        learner, found = self.learner(Matern(self.radius), _ONLY_STAGE), list[Hypothesis]()
        starts = self._scan_scales(learner, Matern)[:2]
        for width in WIDTHS[:-1]:
            best = learner.from_starts([each._replace(width=width) for each in starts], self.prior)
            starts = [learner.informed(best, self.prior)]
            found += starts
        # It has about as much freedom as the second, so forms that start from it get that prior.
        found.insert(
            1, self._by_relevance(found[0])._replace(freedom=found[1].freedom, width=found[1].width)
        )
        return found, learner

    def other_forms(
        self, start: Hypothesis, judge: Judge, *, smooth: bool, matrix: bool
    ) -> list[Hypothesis]:
        """The forms that are worth judging, learned from a Matérn kernel's scales, likeliest first.

        `smooth` allows only kernels of one term without a cusp, whose centres move well. `matrix`
        allows a `Transformed` kernel. The result may include `start` itself.
        """
        if not self._dense:
            return [self.of_one_scale(family) for family in (Gaussian, Exponential)[: 2 - smooth]]
        best, *others = self._compare_forms(start, judge, smooth, matrix)
        if self._points.labels:  # their likelihood underrates these forms, beside their loss
            return [best, *(each for each in others if isinstance(each.kernel, Gaussian | Sum))]
        if self._m > 2 * _FINAL_STAGE.size:
            stage = FINAL_STAGE_FOR_CELLS if self._survey else _FINAL_STAGE
            best = self.learner(best.kernel, stage).learn(best, self._prior_of(best.kernel))
        return [best, *others[:1]]

    def _prior_of(self, kernel: Kernel) -> Prior:
        if not kernel._parts:
            return self.prior
        is_sum = kernel._unmapped()[1] is None
        return Prior(suited(kernel, self._typical) if is_sum else kernel, self._typical)

    def _compare_forms(
        self, start: Hypothesis, judge: Judge, smooth: bool, matrix: bool
    ) -> list[Hypothesis]:
        """Learn each form on the same rows, and rank them by Akaike's criterion, best first."""
        learner = self.learner(start.kernel, _COMPARISON_STAGE)
        likelihood, lengths = learner.likelihood, start.kernel._scale
        start = likelihood(start)
        found = [start]
        cost = math.sqrt(likelihood.n_outputs)  # of one parameter

        def criterion(each: Hypothesis) -> float:
            return each.log_likelihood - cost * each.freedom

        def leads(each: Hypothesis) -> bool:
            return criterion(each) > max(map(criterion, found))

        def with_freedom(each: Hypothesis) -> Hypothesis:
            """Count a richer form's degrees of freedom, but only if it leads with the start's.

            It has at least as many as the start, so a form that is behind would stay behind.
            """
            richer = each.kernel._parts and leads(each)
            return learner.informed(each, self._prior_of(each.kernel)) if richer else each

        def try_form(kernel: Kernel, noise: Array = start.noise) -> None:
            to_beat = max(map(criterion, found)) + cost * start.freedom
            learned = learner.learn(
                start._replace(kernel=kernel, noise=noise), self._prior_of(kernel), to_beat
            )
            found.append(with_freedom(learned))

        try_form(Gaussian(lengths / 2))
        # The richer forms build on one of the two. Flat regions reward a Gaussian kernel's
        # likelihood without end, so the judge has a veto.
        single = max(found, key=criterion)
        doubted = single is not start and not self._points.labels
        if doubted and judge.beats(self.candidate(start), self.candidate(single)):
            single, found = start, [start]
        may_be_nonsmooth = (
            criterion(single) < criterion(start) + 5 * _MIN_GAIN_PER_TARGET * likelihood.n_targets
        )
        if may_be_nonsmooth and not smooth:
            if single is start:
                try_form(Exponential(2 * lengths))
            # At long scales the second term is a sum of one function of each feature.
            try_form(single.kernel + 0.5 * LaplacianL1(2 * self.radius * lengths))
        terms, noise = ([], start.noise) if smooth else learner.own_terms(start, self.prior)
        if terms:
            try_form(sum((1.0 * term for term in terms[1:]), terms[0]), noise)
        if matrix and 1 < self._d <= _MAX_MATRIX_FEATURES and (kernel := self._with_matrix(single)):
            mapped = with_freedom(likelihood(single._replace(kernel=kernel, information=None)))
            enough = _TARGETS_PER_ENTRY * len(kernel.parameters) <= self._m * likelihood.n_outputs
            if enough and (leads(mapped) or self._m > 2 * FIRST_STAGE.rows):
                try_form(kernel)
            elif leads(mapped):
                found.append(mapped)
        return sorted(found, key=criterion, reverse=True)

    def _gradients(self, found: Hypothesis) -> Iterator[Array]:
        """For each block, the gradients of its fit: one weighted row for each point and output."""
        regs = np.broadcast_to(self.candidate(found).reg, len(found.noise))
        for rows in some_blocks(
            self._points, found.kernel, 3 * _COMPARISON_STAGE.size, _COMPARISON_STAGE.rows
        ):
            block = self._points.take(rows)
            weights = np.empty_like(block.y)
            for reg in np.unique(regs):
                factor = factored(found.kernel, block.X, reg / block.mass)._factor
                weights[:, regs == reg] = factor.solve(block.y[:, regs == reg])
            slopes = KernelModel(found.kernel, block.X, weights).predict_gradient(block.X)
            yield (slopes * np.sqrt(block.mass)[:, None, None]).reshape(-1, self._d)

    def _by_relevance(self, found: Hypothesis) -> Hypothesis:
        """A Matérn kernel whose scales are inverse to the fit's slope along each feature.

        The scales start equal, and are updated twice.
        """
        size = np.hypot.reduce(1 / found.kernel._scale)

        def from_slopes(slopes: Array) -> Hypothesis:
            return found._replace(kernel=Matern(np.hypot.reduce(slopes) / size / slopes))

        slopes = np.ones(self._d)
        for _ in range(2):
            slopes = np.sqrt(
                sum(dense.column_dots(G, G) for G in self._gradients(from_slopes(slopes)))
            )
            slopes = np.maximum(slopes / (slopes.max() or 1), 1e-3)
        return from_slopes(slopes)

    def _with_matrix(self, found: Hypothesis) -> Kernel | None:
        """A `Transformed` kernel, or None if the fit is flat.

        Its matrix is the root of the fit's average gradient outer product (AGOP), as in the
        recursive feature machines of Radhakrishnan, Beaglehole, Pandit and Belkin (2024).
        """
        outer = np.zeros((self._d, self._d))
        for G in self._gradients(found):
            dense.matmul(G.T, G, add_to=outer)
        values, vectors = dense.eigh(outer)
        root = vectors[:, -_MAX_MATRIX_RANK:] * np.sqrt(np.maximum(values[-_MAX_MATRIX_RANK:], 0))
        images = dense.matmul(self._typical, root)
        if not (size := np.hypot.reduce(deviations(images, self._points.p))) > 0:
            return None
        root *= np.hypot.reduce(1 / found.kernel._scale) / size
        return Transformed(found.kernel._rescaled(1.0), root)
