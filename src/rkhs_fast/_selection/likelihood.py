"""The marginal likelihood of a Gaussian process, summed over independent blocks of rows.

One block of all the rows gives the exact likelihood (Rasmussen and Williams, "Gaussian Processes
for Machine Learning", section 5.4). Blocks of neighbours give a composite one, in linear time.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, cast

import numpy as np

from .._data import Trend
from .._gp.factorization import factored
from .._gp.posterior import ExactPosterior, Posterior
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.deferred import cached_property
from ..kernels import Gaussian, Kernel
from ..kernels._gram import diagonal_gradient
from .records import Records
from .trials import SearchLog

#: The scale at which the numbers of two groups are unrelated.
_UNRELATED = 0.01
#: The random draws, in all the blocks together, from which Fisher's information is estimated.
_DRAWS = 8


class Hypothesis(NamedTuple):
    """Output o has the covariance ``variances[o] * (K + noise[o] * I)`` at the usual weight."""

    kernel: Kernel
    noise: Array
    #: The variance of an effect that the rows of one of the caller's groups share, on K's scale.
    effect: float = 1.0
    #: The inducing points of a variational bound.
    centers: Any = None
    #: The prior deviation of the log length scales about their common level.
    width: float = 1.5
    #: The rest is what a likelihood found.
    variances: Any = None
    log_likelihood: float = -math.inf
    #: Fisher's information in each of the kernel's parameters.
    information: Any = None
    #: The number of those parameters that the rows determined.
    freedom: float = 0.0


class LikelihoodGradient(NamedTuple):
    parameters: Array
    log_effect: float
    #: Outputs with one noise share its slope equally.
    log_noise: Array
    centers: Any


class LikelihoodTerm(Protocol):
    """Some rows. Each has the noise ``level * weights + floor``."""

    @property
    def weights(self) -> Any: ...

    def posterior(
        self, kernel: Kernel, noise: Array, centers: Any, outputs: Array
    ) -> Posterior: ...


@dataclass(frozen=True)
class Block:
    X: Points
    y: Array
    weights: Array
    trend: Trend

    def posterior(self, kernel: Kernel, noise: Array, centers: Any, outputs: Array) -> Posterior:
        return ExactPosterior.of(factored(kernel, self.X, noise), self.y[:, outputs], self.trend)


@dataclass(frozen=True)
class MarginalLikelihood:
    """Only the outputs that vary count, since the others have a likelihood without bound.

    The variances are solved for. With `amplitude` "each" every output has its own, with "relative"
    their product is 1, and with "none" each is 1. With "labels" they are in proportion to the
    outputs' spreads, so that a rare class has its say, and a row's outputs are one observation.
    """

    terms: Sequence[LikelihoodTerm]
    varies: Array
    m: int
    #: Some rows, which show the mean of K(x, x).
    typical: Points
    amplitude: Literal["each", "labels", "relative", "none"]
    #: The share of that mean which is added to the noise, so that rounding does not take over.
    nugget: float
    log: SearchLog
    #: Replicates that were replaced by their means: how many, and their sums of squares.
    replicates: float = 0.0
    scatter: Any = 0.0
    #: Whether the last column of each block's X numbers the caller's groups.
    grouped: bool = False

    @classmethod
    def of(
        cls, sample: Records, blocks: Sequence[Array], trend: Trend, **options: Any
    ) -> "MarginalLikelihood":
        """For a merged sample. A noise is that of an observation of the sample's mean weight."""
        rows, usual = np.concatenate(blocks), sample.p.sum() / sample.counts.sum()
        X, y, weights = sample.X, sample.y, usual / sample.p
        if grouped := sample.grouped and isinstance(X, np.ndarray):
            X = np.column_stack([X, sample.group])
        replicates = float((sample.counts[rows] - 1).sum())
        return cls(
            [Block(X[each], y[each], weights[each], trend) for each in blocks],
            (trend.misses(y[rows]) | (sample.scatter[rows] > 0)).any(axis=0),
            len(rows),
            replicates=replicates,
            scatter=np.einsum("i,ij", 1 / weights[rows], sample.scatter[rows]),
            grouped=grouped,
            **options,
        )

    @property
    def n_outputs(self) -> int:
        return 1 if self.amplitude == "labels" else int(self.varies.sum())

    @property
    def n_targets(self) -> int:
        """Those that tell of the kernel, which replicates do not."""
        return self.m * self.n_outputs

    @cached_property
    def _spreads(self) -> Array:
        """The variance of the noise of each output that varies, if all of it is noise."""
        squares = self.scatter
        for block in cast(Sequence[Block], self.terms):
            residuals = block.trend.on(block.X, p := 1 / block.weights).residuals(block.y)
            squares = squares + np.einsum("i,ij", p, residuals**2)
        return np.asarray(np.maximum(squares[self.varies], 1e-300) / (self.m + self.replicates))

    @cached_property
    def of_constant(self) -> float:
        """The log likelihood of noise alone, where the variances are solved for."""
        if self.amplitude not in ("each", "labels"):
            return -math.inf
        logdet = sum(float(np.log(block.weights).sum()) for block in self.terms)
        each = 1 + float(np.log(math.tau * self._spreads).mean())
        return -self.n_outputs * ((self.m + self.replicates) * each + logdet) / 2

    def height(self, kernel: Kernel) -> float:
        if math.isfinite(height := kernel._diagonal_bound):
            return height
        return float(kernel._diagonal(self.typical).mean()) or 1.0

    def _floor(self, hypothesis: Hypothesis) -> float:
        return self.nugget * (self.height(hypothesis.kernel) + self.grouped * hypothesis.effect)

    def _whole(self, hypothesis: Hypothesis) -> Kernel:
        if not self.grouped:
            return hypothesis.kernel
        d = self.typical.shape[1]
        return hypothesis.kernel.on(range(d)) + hypothesis.effect * Gaussian(_UNRELATED).on(d)

    def __call__(self, hypothesis: Hypothesis) -> Hypothesis:
        """With its log likelihood, which is minus infinity where it cannot be computed."""
        try:
            return self.evaluate(hypothesis)[0]
        except ValueError:
            return hypothesis._replace(log_likelihood=-math.inf)

    def evaluate(
        self, hypothesis: Hypothesis, wrt: Container[str] | None = None
    ) -> tuple[Hypothesis, Array, LikelihoodGradient]:
        """The hypothesis with its log likelihood, that of each output, and the gradient.

        `wrt` may name "parameters" and "centers". None leaves the whole gradient as zeros.
        """
        kernel, noise, k = self._whole(hypothesis), hypothesis.noise, len(self.varies)
        floor, n = self._floor(hypothesis), self.m + self.replicates
        levels = sorted(set(noise[self.varies].tolist()))
        tasks = [(t, v, (noise == v) & self.varies) for v in levels for t in self.terms]

        def condition(task: tuple[LikelihoodTerm, float, Array]) -> tuple[Posterior, Array, float]:
            term, level, outputs = task
            each_row = level * term.weights + floor
            found = term.posterior(kernel, each_row, hypothesis.centers, outputs)
            return found, found.fit.squares, found.complexity()

        found = threads.run(condition, tasks, parallel=kernel._thread_safe)
        squares = self.scatter / (noise + floor)
        logdets = self.replicates * np.log(noise + floor)
        for (*_, outputs), (_, square, complexity) in zip(tasks, found, strict=True):
            squares[outputs] += square
            logdets[outputs] += complexity
        variances = self._variances(squares / n)
        share = self.n_outputs / self.varies.sum()
        values = squares / variances + logdets + n * np.log(math.tau * variances)
        values *= -share / 2 * self.varies
        if not math.isfinite(value := float(values.sum())):
            raise ValueError(f"the likelihood is beyond the range of floats for {kernel}")
        self.log.progress.step()
        hypothesis = hypothesis._replace(variances=variances, log_likelihood=value)
        if wrt is None:
            return hypothesis, values, LikelihoodGradient(np.zeros(0), 0.0, np.zeros(k), None)

        slopes = threads.run(
            lambda i: found[i][0].slopes(variances[tasks[i][2]], wrt), range(len(tasks))
        )
        d_level = self.varies * (self.scatter / (noise + floor) / variances - self.replicates)
        d_floor = float((d_level := d_level / (noise + floor) / 2).sum())
        for (term, _, outputs), own in zip(tasks, slopes, strict=True):
            d_level[outputs] += float((own.d_noise * term.weights).sum()) / outputs.sum()
            d_floor += float(own.d_noise.sum())
        d_parameters, d_effect = np.sum([own.d_parameters for own in slopes], axis=0), 0.0
        if self.grouped and "parameters" in wrt:
            d_effect = d_parameters[-1] + self.nugget * hypothesis.effect * d_floor
            d_parameters = d_parameters[:-2]
        if "parameters" in wrt and abs(floor * d_floor) > 1e-6:  # the floor follows K's height
            count = self.typical.shape[0]
            shares = np.full(count, self.nugget * d_floor / count)
            d_parameters += diagonal_gradient(hypothesis.kernel, self.typical, shares)
        moved = [own.d_centers for own in slopes if own.d_centers is not None]
        d_centers = np.sum(moved, axis=0) if moved else None
        scaled = share * d_parameters, share * d_effect, share * d_level * noise
        return hypothesis, values, LikelihoodGradient(*scaled, d_centers)

    def _variances(self, squares: Array) -> Array:
        found, squares = np.ones(len(squares)), np.maximum(squares[self.varies], 1e-300)
        if self.amplitude == "relative":
            found[self.varies] = squares / np.exp(np.log(squares).mean())
        elif self.amplitude == "labels":
            found[self.varies] = self._spreads * (squares / self._spreads).mean()
        elif self.amplitude == "each":
            found[self.varies] = squares
        return found

    def information(self, hypothesis: Hypothesis) -> Array:
        """The diagonal of Fisher's matrix, tr(M^-1 K_j M^-1 K_j) / 2 for each parameter j.

        That trace is the mean of (u' K_j v)^2 for independent u and v of the covariance M^-1.
        """
        kernel, draws = self._whole(hypothesis), -(-_DRAWS // len(self.terms))
        level = math.exp(np.log(hypothesis.noise[self.varies] + 1e-300).mean())
        floor = self._floor(hypothesis)

        def term(index: int) -> Array:
            block = self.terms[index]
            posterior = block.posterior(kernel, level * block.weights + floor, None, self.varies)
            columns, factor = posterior.whitening
            normal = np.random.default_rng(index).standard_normal((2 * draws, factor.n))
            pairs = factor.solve_rows(normal, transposed=True).reshape(draws, 2, -1, 1)
            sums = (columns.pairing(columns.Z, u, v, ("parameters",)) for u, v in pairs)
            return np.asarray(np.square([each.d_parameters for each in sums]).mean(axis=0) / 2)

        total = np.sum(threads.run(term, range(len(self.terms))), axis=0) * self.n_outputs
        return np.asarray(total[:-2] if self.grouped else total)
