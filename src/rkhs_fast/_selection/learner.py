"""The one learner of kernels and noise: the mode of their posterior, by L-BFGS."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._native.lbfgs import Point, lbfgs
from .._native.types import Array
from .._runtime.clock import TimeUp
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._scaling import natural_steps, spreads
from .likelihood import Hypothesis, MarginalLikelihood
from .prior import Prior

#: Ratios of noise to signal from which a search may start.
NOISE_RATIOS = (0.3, 0.003)
#: A gain in log likelihood that is too small to matter, or to be told from chance.
NEGLIGIBLE = 2.0
#: No trial goes more than this many natural steps from the start: a factor of 1e13.
_REACH = 30.0
#: About the curvature of one target's log likelihood, in a natural step of a parameter.
_CURVATURE = 0.05
#: The same for a length scale whose feature makes all of the distances.
_SCALE_CURVATURE = 0.5
#: Up to this many outputs may each bring a term of their own to a kernel.
_MOST_TERMS = 4


class StoppingRule(NamedTuple):
    """A search ends once `window` steps gain less than `tol` in all, or after `max_steps`."""

    tol: float
    max_steps: int
    window: int = 2
    #: It also ends where no slope is steeper than this.
    flat: float = 0.0


class ParameterSpace:
    """A hypothesis as a vector of natural steps from a start, and its log posterior there.

    The vector holds the free parameters, the logarithm of each distinct noise, that of the groups'
    effect, and any centres that can move.
    """

    def __init__(
        self, likelihood: MarginalLikelihood, prior: Prior, start: Hypothesis, learn_noise: bool
    ) -> None:
        self.likelihood, self.prior, self.start = likelihood, prior, start
        self._origin, self._steps = start.kernel.parameters, np.empty(0)
        if prior.free.any():
            self._steps = natural_steps(start.kernel, likelihood.typical)[prior.free]
        levels, self._level_of = np.unique(start.noise, return_inverse=True)
        self._log_ratios = np.log(levels / likelihood.height(start.kernel))
        self.wrt, self._lengths = ["parameters"] * bool(prior.free.any()), np.empty(0)
        if start.kernel._differentiable and isinstance(start.centers, np.ndarray):
            # Each centre holds only its share of the rows, so it can take a longer step.
            (n, d), sizes = start.centers.shape, 2 * spreads(likelihood.typical)
            self._lengths = np.full((n, d), n**0.5 * np.minimum(start.kernel._lengths(d), sizes))
            self.wrt.append("centers")
        effects = likelihood.grouped and bool(self.wrt)
        counts = len(self._steps), len(levels) * learn_noise, effects, self._lengths.size
        ends = np.cumsum([0, *counts]).tolist()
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

    @cached_property
    def first(self) -> Point[Hypothesis]:
        return self.point(np.zeros(self.size))

    def curvatures(self, x: Array) -> Array:
        """A length scale matters in proportion to its feature's share of the squared distances."""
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
    """The start, and then each step while any gains. A trial that fails only shortens a step."""

    def evaluate(x: Array, near: Point[Hypothesis]) -> Point[Hypothesis]:
        space.likelihood.log.clock.check()
        with suppress(ValueError, OverflowError):
            if np.abs(x).max() < _REACH:
                return space.point(x)
        return Point(x, math.inf, np.zeros_like(x), near.detail)

    def precondition(slopes: Array, point: Point[Hypothesis]) -> Array:
        step = slopes / (space.curvatures(point.x) if curvatures is None else curvatures)
        return np.asarray(step if point.x.any() else step / max(np.abs(step).max(), 1))

    yield space.first
    if space.size:
        with suppress(TimeUp):
            yield from lbfgs(evaluate, precondition, space.first)


def run_ascent(
    points: Iterable[Point[Hypothesis]], stop: StoppingRule, rival: float = -math.inf
) -> tuple[Hypothesis, int]:
    """The end of an ascent, and its steps. It is given up once it will not reach a rival."""
    values: list[float] = []
    for point in points:
        values.append(point.value)
        gain = values[-1 - stop.window] - point.value if len(values) > stop.window else math.inf
        hopeless = point.detail.log_likelihood + 3 * gain < rival  # the gains will only shrink
        flat = not np.abs(point.gradient).max(initial=0) > stop.flat
        if gain < stop.tol or hopeless or flat or len(values) > stop.max_steps:
            break
    return point.detail, len(values) - 1


class KernelLearner(NamedTuple):
    """The ways in which a likelihood is searched. Each takes a hypothesis and gives a better."""

    likelihood: MarginalLikelihood
    stop: StoppingRule
    learn_noise: bool = True

    def learn(self, start: Hypothesis, prior: Prior, rival: float = -math.inf) -> Hypothesis:
        """The most probable hypothesis near a start, at the start's width."""
        self.likelihood.log.clock.check()
        space = ParameterSpace(self.likelihood, prior, start, self.learn_noise)
        return run_ascent(ascent(space), self.stop, rival)[0]._replace(information=None)

    def informed(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """With its information and its freedom."""
        if not prior.free.any() or found.information is not None:
            return found
        information = self.likelihood.information(found)
        return found._replace(
            information=information, freedom=prior.freedom(information, found.width)
        )

    def at_best_width(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """Learned again at the width that the evidence prefers, until that is one already tried."""
        tried = {found.width}
        while (found := self.informed(found, prior)).information is not None:
            width = prior.best_width(found.kernel.parameters, found.information, found.width)
            if width in tried:
                break
            tried.add(width)
            found = self.learn(found._replace(width=width), prior)
        return found

    def scanned(self, kernels: Sequence[Kernel], noise: Array | None) -> list[Hypothesis]:
        """Each kernel at its best noise, unless that is given."""
        found = []
        for kernel in kernels:
            self.likelihood.log.clock.check()
            unit = np.full(len(self.likelihood.varies), self.likelihood.height(kernel))
            noises = [ratio * unit for ratio in NOISE_RATIOS] if noise is None else [noise]
            found.append(likeliest(self.likelihood(Hypothesis(kernel, each)) for each in noises))
        return found

    def from_starts(self, starts: Sequence[Hypothesis], prior: Prior) -> Hypothesis:
        """A start that cannot be computed, as outside the caller's prior, is passed over."""
        found: list[Hypothesis] = []
        for start in starts:
            try:
                rival = likeliest(found).log_likelihood if found else -math.inf
                found.append(self.learn(start, prior, rival))
            except ValueError:
                if start is starts[-1] and not found:
                    raise
        return likeliest(found)

    def finds_signal(self, found: Hypothesis, prior: Prior) -> bool:
        """Whether it is likelier than a constant by more than its parameters gain by chance."""
        gain = found.log_likelihood - self.likelihood.of_constant
        return bool(gain > 2 * NEGLIGIBLE + min(prior.free.sum(), self.likelihood.m / 8))

    def retried(self, found: Hypothesis, widest: Kernel, prior: Prior) -> Hypothesis:
        """While no signal is found, learn again with as much noise as signal, at two widths.

        A signal that no start sees looks like noise. The shortest scales then score best, and there
        K is diagonal and has no slope. With much noise, K still couples the rows.
        """
        scales = prior.free & (widest._fields_of_parameters == "length_scale")
        for factor in (1 / 3, 1) if self.learn_noise else ():
            if not self.finds_signal(found, prior):
                kernel = widest.with_parameters(widest.parameters + math.log(factor) * scales)
                noise = np.full(len(found.noise), self.likelihood.height(kernel))
                with suppress(ValueError):
                    found = likeliest([found, self.learn(Hypothesis(kernel, noise), prior)])
        return found

    def idle_features(self, found: Hypothesis) -> Array:
        """Those that gain next to nothing, weakest first, for a kernel with one scale for each.

        The likelihood is taken to be quadratic in each inverse square scale.
        """
        d = self.likelihood.typical.shape[1]
        slopes = self.likelihood.evaluate(found, ["parameters"])[2].parameters
        gains = np.where(found.information > 0, found.information / 8 - slopes / 2, np.inf)[:d]
        count = min((gains < NEGLIGIBLE).sum(), np.isfinite(gains).sum() - 1)  # one must stay
        return np.argsort(gains)[: max(count, 0)]

    def with_own_noises(self, found: Hypothesis, prior: Prior) -> Hypothesis:
        """An output leaves the shared noise for a rung of a ladder, if that gains a tenth per row.

        Outputs on one rung go on sharing a noise, and so a factorisation.
        """
        if not self.learn_noise or self.likelihood.n_outputs < 2:
            return found
        height, k = self.likelihood.height(found.kernel), len(found.noise)
        ladder = height * np.logspace(-9, 1, 8)
        values = np.array(
            [self.likelihood.evaluate(found._replace(noise=np.full(k, v)))[1] for v in ladder]
        )
        gains = values.max(axis=0) - self.likelihood.evaluate(found)[1]
        if not (better := gains > NEGLIGIBLE + 0.1 * self.likelihood.m).any():
            return found
        noise = np.where(better, ladder[values.argmax(axis=0)], found.noise)
        return self.learn(found._replace(noise=noise), prior)

    def own_terms(self, shared: Hypothesis, prior: Prior) -> tuple[list[Kernel], Array]:
        """The kernel that each output would learn alone, and the noises, for a few outputs.

        Their sum serves outputs that depend on different features.
        """
        likelihood, noise, terms = self.likelihood, shared.noise.copy(), []
        for output in np.flatnonzero(likelihood.varies & (1 < likelihood.n_outputs <= _MOST_TERMS)):
            alone = replace(likelihood, varies=np.arange(len(noise)) == output)
            found = self._replace(likelihood=alone).learn(shared, prior)
            terms.append(found.kernel)
            noise[output] = found.noise[output]
        return terms, noise


def likeliest(hypotheses: Iterable[Hypothesis]) -> Hypothesis:
    return max(hypotheses, key=lambda each: each.log_likelihood)


def peaks(scan: Sequence[Hypothesis]) -> list[Hypothesis]:
    """Those that are likelier than their neighbours in a scan, likeliest first.

    A trend and a season each give one, and no ascent leads from the first to the second.
    """
    values = [-math.inf, *(each.log_likelihood for each in scan), -math.inf]
    found = [each for i, each in enumerate(scan) if values[i] < values[i + 1] >= values[i + 2]]
    return sorted(found, key=lambda each: -each.log_likelihood) or [scan[0]]
