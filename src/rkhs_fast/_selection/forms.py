"""The forms of kernel that compete when the caller gives none, each learned by the likelihood.

The rows are merged and in standard units. Later stages see more of them, in larger blocks.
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
from ..kernels import Exponential, Gaussian, Kernel, LaplacianL1, Matern, Transformed
from ..kernels._scaling import suited
from .blocks import some_blocks
from .judge import Candidate
from .learner import NOISE_RATIOS, KernelLearner, StoppingRule, peaks
from .likelihood import Hypothesis, MarginalLikelihood
from .prior import WIDTHS, Prior
from .records import Records
from .trials import SearchLog


class Stage(NamedTuple):
    """The most rows in a block, and in all the blocks."""

    size: int
    rows: int


FIRST = Stage(128, 768)
_RACE = Stage(128, 2048)
_FINAL = Stage(256, 3072)
#: A search ends when two steps gain less than this for each target, which would lower the error of
#: a prediction by about this share.
_GAIN = 0.01
#: With many rows it goes on until they gain less than this in all the rows.
_TOTAL_GAIN = 8.0
#: The least noise of labels, over K's height. A normal density has no upper bound, so without this
#: it would gain most from the rows that a few discrete features predict exactly. Values that
#: are often equal need a little for the same reason.
_LABEL_NOISE = 0.08
#: The most columns of a matrix.
_MOST_RANK = 32
#: Beyond this many features no matrix is sought, since that takes time with their cube.
_MOST_FEATURES = 1000
#: A matrix is learned only with this many targets for each of its entries.
_TARGETS_PER_ENTRY = 5


class Forms:
    """`reg` is that of the square loss, if it is not to be learned, and `least` its least value."""

    def __init__(self, points: Records, reg: float | None, least: float, log: SearchLog) -> None:
        self._points, self._log, (self._m, self._d) = points, log, points.X.shape
        self._mass = points.share / points.counts.sum()  # of a usual observation
        self._noise = None if reg is None else np.full(points.y.shape[1], reg / self._mass)
        ties = np.bincount(distinct_rows(points.y)[1]).max() - 1
        floor = _LABEL_NOISE if points.labels else NOISE_RATIOS[-1] * (ties / self._m) ** 2
        self._least = max(least / self._mass, floor)
        self._dense = is_dense(points.X)
        self._typical = winsorised(points.X, points.p) if self._dense else points.X[:1]
        #: The radius of the rows, as a kernel's scales.
        self.radius = np.full(self._d, math.sqrt(self._d)) if self._dense else np.array(1.0)
        #: That of every kernel of one term. The likelihood has no gradient for sparse rows.
        self.prior = Prior(
            Matern(self.radius), self._typical, np.full(self.radius.size, self._dense)
        )

    def learner(self, near: Kernel, stage: Stage) -> KernelLearner:
        """On blocks of rows that are neighbours under a kernel."""
        likelihood = MarginalLikelihood.of(
            self._points,
            some_blocks(self._points, near, *stage),
            trend=NO_TREND,
            typical=self._typical,
            amplitude="labels" if self._points.labels else "each",
            nugget=self._least,
            log=self._log,
        )
        stop = StoppingRule(min(_GAIN, _TOTAL_GAIN / self._m) * likelihood.n_targets, max_steps=20)
        return KernelLearner(likelihood, stop, learn_noise=self._noise is None)

    def candidate(self, found: Hypothesis) -> Candidate:
        """What the rows of a group share is noise to a model that must serve new groups."""
        points = self._points
        shared = points.grouped * found.effect * points.counts.sum() / points.n_groups
        regs = (found.noise + (self._noise is None) * (shared + self._least)) * self._mass
        return Candidate(found.kernel, regs if np.ptp(regs) else float(regs[0]), found.freedom)

    def _widths(
        self, learner: KernelLearner, family: Callable[[Array], Kernel]
    ) -> list[Hypothesis]:
        """The peaks of a scan of one shared scale, from the rows' radius down to their spacing."""
        # The rows may lie near a curve or a plane, so no more dimensions than that are counted on.
        count = math.ceil(math.log(2 * self._m ** (1 / min(self._d, 2)), 3))
        kernels = [family(2 * self.radius / 3**step) for step in range(max(count, 2))]
        return peaks(learner.scanned(kernels, self._noise))

    def of_one_scale(self, family: Callable[[Array], Kernel]) -> Hypothesis:
        return self._widths(self.learner(family(self.radius), _FINAL), family)[0]

    def first(self) -> tuple[list[Hypothesis], KernelLearner]:
        """Matérn kernels with a scale for each feature, and their learner.

        For values there is one, at the width of the prior that the evidence prefers.
        """
        if self._points.labels:
            return self._of_labels()
        learner, prior = self.learner(Matern(self.radius), FIRST), self.prior
        found = learner.from_starts(self._widths(learner, Matern)[:2], prior)
        if not learner.finds_signal(found, prior):
            # In many features, few of the rows that are near each other share a small block.
            learner = self.learner(found.kernel, Stage(FIRST.rows, FIRST.rows))
            found = learner.retried(learner.likelihood(found), Matern(self.radius), prior)
        found = learner.at_best_width(learner.with_own_noises(found, prior), prior)
        if self._m > 2 * FIRST.rows:
            found = (learner := self.learner(found.kernel, _RACE)).learn(found, prior)
        return [learner.informed(found, prior)], learner

    def _of_labels(self) -> tuple[list[Hypothesis], KernelLearner]:
        """The evidence of labels overstates what they say of the scales, so the judge must choose.

        It gets ever wider priors, and scales that follow the gradients of a fit.
        """
        learner, found = self.learner(Matern(self.radius), _FINAL), list[Hypothesis]()
        starts = self._widths(learner, Matern)[:2]
        for width in WIDTHS[:-1]:
            best = learner.from_starts([each._replace(width=width) for each in starts], self.prior)
            found += (starts := [learner.informed(best, self.prior)])
        found.insert(1, self._by_relevance(found[0])._replace(freedom=found[1].freedom))
        return found, learner

    def rivals(self, start: Hypothesis, *, smooth: bool, matrix: bool) -> list[Hypothesis]:
        """The forms that are worth judging, from a Matérn kernel's scales. The likeliest is first.

        With `smooth`, only kernels of one term without a cusp, whose centres move well.
        """
        if not self._dense:
            return [self.of_one_scale(family) for family in (Gaussian, Exponential)[: 2 - smooth]]
        best, *others = self._race(start, smooth, matrix)
        if self._points.labels:  # their likelihood favours rough kernels, and their loss may not
            return [best, *(each for each in others if isinstance(each.kernel, Gaussian))]
        if self._m > 2 * _FINAL.size:
            best = self.learner(best.kernel, _FINAL).learn(best, self._prior_of(best.kernel))
        return [best, others[0]]

    def _prior_of(self, kernel: Kernel) -> Prior:
        if not kernel._parts:
            return self.prior
        is_sum = kernel._unmapped()[1] is None
        return Prior(suited(kernel, self._typical) if is_sum else kernel, self._typical)

    def _race(self, start: Hypothesis, smooth: bool, matrix: bool) -> list[Hypothesis]:
        """Each form learned on the same rows, in the order of Akaike's criterion."""
        learner = self.learner(start.kernel, _RACE)
        likelihood, lengths = learner.likelihood, start.kernel._scale
        found, cost = [start := likelihood(start)], math.sqrt(likelihood.n_outputs)

        def merit(each: Hypothesis) -> float:
            return each.log_likelihood - cost * each.freedom

        def leads(each: Hypothesis) -> bool:
            return merit(each) > max(map(merit, found))

        def counted(each: Hypothesis) -> Hypothesis:
            """A richer form has at least the start's freedom. Its own matters only if it leads."""
            richer = each.kernel._parts and leads(each)
            return learner.informed(each, self._prior_of(each.kernel)) if richer else each

        def enter(kernel: Kernel, noise: Array = start.noise) -> None:
            rival = max(map(merit, found)) + cost * start.freedom
            ended = learner.learn(
                start._replace(kernel=kernel, noise=noise), self._prior_of(kernel), rival
            )
            found.append(counted(ended))

        enter(Gaussian(lengths / 2))
        single = max(found, key=merit)
        rough = merit(single) < merit(start) + 5 * _GAIN * likelihood.n_targets
        if rough and not smooth:
            if single is start:
                enter(Exponential(2 * lengths))
            # At long scales the second term is a sum of one function of each feature.
            enter(single.kernel + 0.5 * LaplacianL1(2 * self.radius * lengths))
        terms, noise = ([], start.noise) if smooth else learner.own_terms(start, self.prior)
        if terms:
            enter(sum((1.0 * term for term in terms[1:]), terms[0]), noise)
        if matrix and 1 < self._d <= _MOST_FEATURES and (kernel := self._with_matrix(single)):
            turned = counted(likelihood(single._replace(kernel=kernel, information=None)))
            enough = _TARGETS_PER_ENTRY * len(kernel.parameters) <= self._m * likelihood.n_outputs
            if enough and (leads(turned) or self._m > 2 * FIRST.rows):
                enter(kernel)
            elif leads(turned):
                found.append(turned)
        return sorted(found, key=merit, reverse=True)

    def _gradients(self, found: Hypothesis) -> Iterator[Array]:
        """Those of fits to blocks, with a row for each of their rows and outputs, and weighted."""
        regs = np.broadcast_to(self.candidate(found).reg, len(found.noise))
        for rows in some_blocks(self._points, found.kernel, 3 * _RACE.size, _RACE.rows):
            block = self._points.take(rows)
            weights = np.empty_like(block.y)
            for reg in np.unique(regs):
                factor = factored(found.kernel, block.X, reg / block.mass)._factor
                weights[:, regs == reg] = factor.solve(block.y[:, regs == reg])
            slopes = KernelModel(found.kernel, block.X, weights).predict_gradient(block.X)
            yield (slopes * np.sqrt(block.mass)[:, None, None]).reshape(-1, self._d)

    def _by_relevance(self, found: Hypothesis) -> Hypothesis:
        """From equal scales, each becomes inverse to the fit's slope along its feature, twice."""
        size = np.hypot.reduce(1 / found.kernel._scale)

        def following(slopes: Array) -> Hypothesis:
            return found._replace(kernel=Matern(np.hypot.reduce(slopes) / size / slopes))

        slopes = np.ones(self._d)
        for _ in range(2):
            slopes = np.sqrt(
                sum(dense.column_dots(G, G) for G in self._gradients(following(slopes)))
            )
            slopes = np.maximum(slopes / (slopes.max() or 1), 1e-3)
        return following(slopes)

    def _with_matrix(self, found: Hypothesis) -> Kernel | None:
        """The matrix is the root of the average gradient outer product (AGOP) of the fit."""
        outer = np.zeros((self._d, self._d))
        for G in self._gradients(found):
            dense.matmul(G.T, G, add_to=outer)
        values, vectors = dense.eigh(outer)
        root = vectors[:, -_MOST_RANK:] * np.sqrt(np.maximum(values[-_MOST_RANK:], 0))
        images = dense.matmul(self._typical, root)
        if not (size := np.hypot.reduce(deviations(images, self._points.p))) > 0:
            return None
        root *= np.hypot.reduce(1 / found.kernel._scale) / size
        return Transformed(found.kernel._rescaled(1.0), root)
