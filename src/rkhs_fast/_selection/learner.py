"""Learning a kernel's parameters and the noise, by maximising their posterior with L-BFGS.

This is type-II maximum likelihood (Rasmussen and Williams, 2006, chapter 5) with a prior.
`KernelLearner` is the entry point. The optimiser works in *natural steps*: one step of any
parameter changes K about as much as a factor of e in a length scale does.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._linalg import dense
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from .._runtime.arrays import clean
from .._runtime.clock import TimeUp
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._scaling import natural_steps, spreads
from .likelihood import Hypothesis, MarginalLikelihood
from .prior import Prior

#: A search may start from these ratios of noise to signal.
NOISE_RATIOS = (0.3, 0.003)
#: A gain in log likelihood below this is too small to matter, or to be told from overfitting.
NEGLIGIBLE_GAIN = 2.0
#: No trial goes more than this many natural steps from the start, which is a factor of 1e13.
_MAX_DISTANCE = 30.0
#: This is about the curvature of one target's log likelihood along a natural step of a parameter.
_CURVATURE = 0.05
#: This is that curvature for a length scale whose feature accounts for all of the distances.
_SCALE_CURVATURE = 0.5
#: Up to this many outputs may each add a term of their own to a kernel.
_MAX_TERMS = 4
#: A guide is climbed until a step gains less than this, or for this many steps.
_GUIDE_TOL = 0.05
_MAX_GUIDE_STEPS = 30
#: Its Hessian is measured by steps of this many of each parameter's estimated standard errors.
_DIFFERENCE = 0.3
#: No direction is taken to curve less than this share of what that estimate says.
_MIN_CURVATURE_SHARE = 1e-4


class StoppingRule(NamedTuple):
    """A search ends once `window` steps gain less than `tol` in all, or after `max_steps`."""

    tol: float
    max_steps: int
    window: int = 2
    #: The search also ends where no entry of the gradient is larger than this.
    gradient_tol: float = 0.0


class KernelLearner(NamedTuple):
    """The searches of one likelihood. Most of them take a hypothesis and return a better one."""

    likelihood: MarginalLikelihood
    stop: StoppingRule
    learn_noise: bool = True

    def learn(self, start: Hypothesis, prior: Prior, to_beat: float = -math.inf) -> Hypothesis:
        """The most probable hypothesis near a start, under the start's prior width.

        The search gives up once it is unlikely to reach the log likelihood `to_beat`.
        """
        self.likelihood.log.clock.check()
        space = ParameterSpace(self.likelihood, prior, start, self.learn_noise)
        return run_ascent(ascent(space), self.stop, to_beat)[0]._replace(information=None)

    def informed(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """The hypothesis with its Fisher information and its degrees of freedom filled in."""
        if not prior.free.any() or found.information is not None:
            return found
        information = self.likelihood.information(found)
        return found._replace(
            information=information, freedom=prior.freedom(information, found.width)
        )

    def at_best_width(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """Learn again at the prior width that the evidence prefers, until a width repeats."""
        tried = {found.width}
        while (found := self.informed(found, prior)).information is not None:
            width = prior.best_width(found.kernel.parameters, found.information, found.width)
            if width in tried:
                break
            tried.add(width)
            found = self.learn(found._replace(width=width), prior)
        return found

    def scanned(self, kernels: Sequence[Kernel], noise: Array | None) -> list[Hypothesis]:
        """Each kernel with its likelihood at `noise`, or else at the best of `NOISE_RATIOS`."""
        found = []
        for kernel in kernels:
            self.likelihood.log.clock.check()
            unit = np.full(len(self.likelihood.varies), self.likelihood.mean_diagonal(kernel))
            noises = [ratio * unit for ratio in NOISE_RATIOS] if noise is None else [noise]
            found.append(likeliest(self.likelihood(Hypothesis(kernel, each)) for each in noises))
        return found

    def from_starts(self, starts: Sequence[Hypothesis], prior: Prior) -> Hypothesis:
        """The likeliest of the hypotheses that are learned from these starts.

        A start that cannot be evaluated, such as one outside the caller's prior, is skipped.
        """
        found: list[Hypothesis] = []
        for start in starts:
            try:
                to_beat = likeliest(found).log_likelihood if found else -math.inf
                found.append(self.learn(start, prior, to_beat))
            except ValueError:
                if start is starts[-1] and not found:
                    raise
        return likeliest(found)

    def finds_signal(self, found: Hypothesis, prior: Prior) -> bool:
        """Whether the hypothesis is likelier than a constant by more than overfitting explains."""
        gain = found.log_likelihood - self.likelihood.of_constant
        return bool(gain > 2 * NEGLIGIBLE_GAIN + min(prior.free.sum(), self.likelihood.m / 8))

    def improves(self, found: Hypothesis, start: Hypothesis) -> bool:
        """Whether learning has gained more than its parameters could gain from noise."""
        gain = found.log_likelihood - self.likelihood(start).log_likelihood
        return gain > 2 * NEGLIGIBLE_GAIN + len(found.kernel.parameters)

    def retried(self, found: Hypothesis, widest: Kernel, prior: Prior) -> Hypothesis:
        """While no signal is found, learn again with as much noise as signal, at two scales.

        A signal that no start sees looks like noise. The shortest scales then score best, and there
        K is diagonal and the likelihood has no gradient. With much noise, K still couples the rows.
        """
        scales = prior.free & (widest._fields_of_parameters == "length_scale")
        for factor in (1 / 3, 1) if self.learn_noise else ():
            if not self.finds_signal(found, prior):
                kernel = widest.with_parameters(widest.parameters + math.log(factor) * scales)
                noise = np.full(len(found.noise), self.likelihood.mean_diagonal(kernel))
                with suppress(ValueError):
                    found = likeliest([found, self.learn(Hypothesis(kernel, noise), prior)])
        return found

    def idle_features(self, found: Hypothesis) -> Array:
        """The features that add almost nothing to the likelihood, weakest first.

        The kernel must have one length scale for each feature. The log likelihood is taken to be
        quadratic in each inverse square scale.
        """
        d = self.likelihood.typical.shape[1]
        slopes = self.likelihood.evaluate(found, ["parameters"])[2].parameters
        gains = np.where(found.information > 0, found.information / 8 - slopes / 2, np.inf)[:d]
        count = min(
            (gains < NEGLIGIBLE_GAIN).sum(), np.isfinite(gains).sum() - 1
        )  # keep one feature
        return np.argsort(gains)[: max(count, 0)]

    def with_own_noises(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """Move each output to its best noise on a grid, if that gains 0.1 in log likelihood a row.

        Outputs at the same place on the grid still share a noise, and so share a factorisation.
        """
        if not self.learn_noise or self.likelihood.n_outputs < 2:
            return found
        k = len(found.noise)
        grid = self.likelihood.mean_diagonal(found.kernel) * np.logspace(-9, 1, 8)
        values = np.array(
            [self.likelihood.evaluate(found._replace(noise=np.full(k, v)))[1] for v in grid]
        )
        gains = values.max(axis=0) - self.likelihood.evaluate(found)[1]
        if not (better := gains > NEGLIGIBLE_GAIN + 0.1 * self.likelihood.m).any():
            return found
        noise = np.where(better, grid[values.argmax(axis=0)], found.noise)
        return self.learn(found._replace(noise=noise), prior)

    def own_terms(self, shared: Hypothesis, prior: Prior) -> tuple[list[Kernel], Array]:
        """The kernel and the noise that each output would learn alone, if there are a few outputs.

        The sum of these kernels serves outputs that depend on different features.
        """
        likelihood, noise, terms = self.likelihood, shared.noise.copy(), []
        for output in np.flatnonzero(likelihood.varies & (1 < likelihood.n_outputs <= _MAX_TERMS)):
            alone = replace(likelihood, varies=np.arange(len(noise)) == output)
            found = self._replace(likelihood=alone).learn(shared, prior)
            terms.append(found.kernel)
            noise[output] = found.noise[output]
        return terms, noise


class ParameterSpace:
    """Maps a vector of natural steps from a start to a hypothesis and its log posterior.

    The vector has four parts: the kernel's free parameters, the logarithm of each distinct noise,
    the logarithm of the groups' effect, and the coordinates of any centres that can move.
    """

    def __init__(
        self, likelihood: MarginalLikelihood, prior: Prior, start: Hypothesis, learn_noise: bool
    ) -> None:
        self.likelihood, self.prior, self.start = likelihood, prior, start
        self._origin = start.kernel.parameters
        self._steps = np.empty(0)
        if prior.free.any():
            self._steps = natural_steps(start.kernel, likelihood.typical)[prior.free]
        levels, self._level_of = np.unique(start.noise, return_inverse=True)
        self._log_ratios = np.log(levels / likelihood.mean_diagonal(start.kernel))
        #: What the likelihood is differentiated with respect to.
        self.wrt = ["parameters"] if prior.free.any() else []
        #: The natural step of each coordinate of the centres, if they move.
        self._lengths = np.empty(0)
        if start.kernel._differentiable and isinstance(start.centers, np.ndarray):
            # Each centre holds only its share of the rows, so it can take a longer step.
            (n, d), sizes = start.centers.shape, 2 * spreads(likelihood.typical)
            self._lengths = np.full((n, d), n**0.5 * np.minimum(start.kernel._lengths(d), sizes))
            self.wrt.append("centers")
        effects = likelihood.grouped and bool(self.wrt)
        counts = len(self._steps), len(levels) * learn_noise, effects, self._lengths.size
        ends = np.cumsum([0, *counts]).tolist()
        # These slices locate the four parts of the vector.
        self.parameters, self.noise, self.effect, self.centers = map(slice, ends, ends[1:])
        self.size: int = ends[-1]

    def _parameters(self, x: Array) -> Array:
        found = self._origin.copy()
        found[self.prior.free] += self._steps * x[self.parameters]
        return found

    def hypothesis(self, x: Array) -> Hypothesis:
        kernel, noise, effect, centers, width, *_ = self.start
        if x[self.parameters].any():
            kernel = kernel.with_parameters(self._parameters(x))
        if len(logs := x[self.noise]):
            noise = noise * np.exp(logs)[self._level_of]
        if self._lengths.size:
            centers = centers + self._lengths * x[self.centers].reshape(self._lengths.shape)
        effect *= math.exp(x[self.effect].sum())
        return Hypothesis(kernel, noise, effect, centers, width, freedom=self.start.freedom)

    def point(self, x: Array, likelihood: MarginalLikelihood | None = None) -> Point[Hypothesis]:
        """Minus the log posterior, with its gradient."""
        prior = self.prior
        at, _, found = (likelihood or self.likelihood).evaluate(self.hypothesis(x), self.wrt)
        value, slopes = prior.log_density(self._parameters(x), at.width)
        gradient = np.zeros(self.size)
        if len(self._steps):
            gradient[self.parameters] = self._steps * (found.parameters + slopes)[prior.free]
        if len(x[self.noise]):
            more, slopes = prior.of_noise(self._log_ratios + x[self.noise])
            value += more
            gradient[self.noise] = np.bincount(self._level_of, found.log_noise) + slopes
        gradient[self.effect] = found.log_effect
        if self._lengths.size:
            gradient[self.centers] = (self._lengths * found.centers).ravel()
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            raise ValueError(f"the prior or the likelihood is not finite at {at.kernel}")
        return Point(x, -at.log_likelihood - value, -gradient, at)

    def trial(self, x: Array, near: Point[Hypothesis]) -> Point[Hypothesis]:
        """`point`, with an infinite value if that fails, which only shortens a step."""
        self.likelihood.log.clock.check()
        with suppress(ValueError, OverflowError):
            if np.abs(x).max() < _MAX_DISTANCE:
                return self.point(x)
        return Point(x, math.inf, np.zeros_like(x), near.detail)

    @cached_property
    def first(self) -> Point[Hypothesis]:
        return self.point(np.zeros(self.size))

    def curvatures(self, x: Array) -> Array:
        """An estimate of the diagonal of the Hessian at x, which preconditions L-BFGS.

        A length scale matters in proportion to its feature's share of the squared distances.
        """
        prior, found = self.prior, np.full(self.size, _CURVATURE)
        moves, own = self._parameters(x) - prior.mean, np.full(len(self._origin), _CURVATURE)
        for span in prior.spans:
            shares = np.exp(-2 * (moves[span] - moves[span].min()))
            own[span] = _SCALE_CURVATURE * (shares / shares.sum() + 0.02)
        found[self.parameters] = own[prior.free]
        found *= self.likelihood.n_targets
        found[self.noise] += self.likelihood.replicates * self.likelihood.n_outputs / 2
        deviations = prior.deviations(self.start.width)[prior.free]
        found[self.parameters] += (self._steps / deviations) ** 2
        return found


def ascent(space: ParameterSpace, curvatures: Array | None = None) -> Iterator[Point[Hypothesis]]:
    """Yield the start, and then each point that L-BFGS reaches, for as long as it gains."""

    def precondition(slopes: Array, point: Point[Hypothesis]) -> Array:
        step = slopes / (space.curvatures(point.x) if curvatures is None else curvatures)
        return np.asarray(step if point.x.any() else step / max(np.abs(step).max(), 1))

    yield space.first
    if space.size:
        with suppress(TimeUp):
            yield from lbfgs(space.trial, precondition, space.first)


def guided_ascent(
    space: ParameterSpace, guide: ParameterSpace, tol: float
) -> Iterator[Point[Hypothesis]]:
    """`ascent` in a few steps, given the same space with a cheap approximation of its likelihood.

    It starts from the guide's maximum, and the guide's Hessian there preconditions it. It ends once
    that predicts a gain of less than `tol` from the next step.
    """
    first = None
    with suppress(ValueError, OverflowError):
        top = guide.first
        for before, top in pairwise(islice(ascent(guide), _MAX_GUIDE_STEPS)):
            if before.value - top.value < _GUIDE_TOL:
                break
        units = guide.curvatures(top.x) ** -0.5
        moved = [guide.point(top.x + step).gradient for step in _DIFFERENCE * np.diag(units)]
        hessian = (np.array(moved) - top.gradient) * units / _DIFFERENCE
        values, vectors = dense.eigh(clean(hessian + hessian.T) / 2)
        root = units[:, None] * vectors / np.sqrt(np.maximum(abs(values), _MIN_CURVATURE_SHARE))
        first = space.point(top.x)
    if first is None:
        yield from ascent(space)
        return
    if space.likelihood(space.start).log_likelihood > first.detail.log_likelihood:
        first = space.first  # the guide has missed what only distant rows show

    def precondition(slopes: Array, _: Any) -> Array:
        step = np.einsum("ia,a", root, np.einsum("ia,i", root, slopes))
        return np.asarray(step / max(np.abs(step).max(), 1))

    for point in chain([first], lbfgs(space.trial, precondition, first)):
        yield point
        if np.square(np.einsum("ia,i", root, point.gradient)).sum() < 2 * tol:
            return


def run_ascent(
    points: Iterable[Point[Hypothesis]], stop: StoppingRule, to_beat: float = -math.inf
) -> tuple[Hypothesis, int]:
    """Follow an ascent until it stops. Returns the last hypothesis and the number of steps.

    The ascent is given up once it is unlikely to reach the log likelihood `to_beat`.
    """
    values: list[float] = []
    for point in points:
        values.append(point.value)
        gain = values[-1 - stop.window] - point.value if len(values) > stop.window else math.inf
        # Later gains will be smaller, so three times this one stands for all that are to come.
        hopeless = point.detail.log_likelihood + 3 * gain < to_beat
        flat = not np.abs(point.gradient).max(initial=0) > stop.gradient_tol
        if gain < stop.tol or hopeless or flat or len(values) > stop.max_steps:
            break
    return point.detail, len(values) - 1


def likeliest(hypotheses: Iterable[Hypothesis]) -> Hypothesis:
    return max(hypotheses, key=lambda each: each.log_likelihood)


def scan_factors(m: float, d: int) -> list[float]:
    """The length scales of a scan, from the radius of m rows down to their spacing, as its shares.

    The rows may lie near a curve or a plane, so their spacing assumes at most two dimensions.
    """
    count = math.ceil(math.log(2 * m ** (1 / min(d, 2)), 3))
    return [3.0**-step for step in range(max(count, 2))]


def peaks(scan: Sequence[Hypothesis]) -> list[Hypothesis]:
    """The hypotheses that are likelier than their neighbours in a scan, likeliest first.

    A trend and a season each give a peak, and no ascent leads from one peak to the other.
    """
    values = [-math.inf, *(each.log_likelihood for each in scan), -math.inf]
    found = [each for i, each in enumerate(scan) if values[i] < values[i + 1] >= values[i + 2]]
    return sorted(found, key=lambda each: -each.log_likelihood) or [scan[0]]
