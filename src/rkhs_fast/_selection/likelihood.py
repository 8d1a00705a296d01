"""The marginal likelihood of a Gaussian process, summed over independent blocks of rows.

One block of all the rows gives the exact likelihood (Rasmussen and Williams, 2006, "Gaussian
Processes for Machine Learning", section 5.4). Blocks of neighbours give a composite likelihood, in
linear time.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol, cast

import numpy as np

from .._data import Trend
from .._gp.blocks import BlockPosterior, Blocks
from .._gp.factorization import factored
from .._gp.posterior import ExactPosterior, Posterior
from .._gp.slopes import SlopePosterior, Slopes
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import stack
from .._runtime.deferred import cached_property
from ..kernels import Gaussian, Kernel
from ..kernels._completion import completed
from ..kernels._gram import diagonal_gradient
from .records import Records
from .trials import SearchLog

#: A Gaussian kernel of this length scale on the groups' numbers makes different groups independent.
_GROUP_SCALE = 0.01
#: Fisher's information is estimated from this many random draws, in all the blocks together.
_DRAWS = 8
#: A block of more rows than this is better factored by all the threads together.
_MAX_BATCHED_ROWS = 640


class Hypothesis(NamedTuple):
    """A kernel and noises, with what is known of their likelihood.

    Output o has the covariance ``variances[o] * (K + noise[o] * I)`` on rows of the mean weight.
    """

    kernel: Kernel
    noise: Array
    #: The variance of an effect that the rows of one of the caller's groups share, on K's scale.
    effect: float = 1.0
    #: The inducing points of a variational bound.
    centers: Any = None
    #: The prior's width: the deviation of the log length scales about their common level.
    width: float = 1.5
    #: Each output's variance. This field and the later ones are results, which a search fills in.
    variances: Any = None
    log_likelihood: float = -math.inf
    #: Fisher's information in each of the kernel's parameters.
    information: Any = None
    #: The effective number of the kernel's parameters that the rows determined.
    freedom: float = 0.0


class LikelihoodGradient(NamedTuple):
    parameters: Array
    log_effect: float
    #: Outputs that have the same noise share its derivative equally.
    log_noise: Array
    centers: Any


class LikelihoodTerm(Protocol):
    """The rows of one term of a likelihood. Their noises are ``level * weights + floor``."""

    @property
    def weights(self) -> Any: ...

    def posterior(
        self, kernel: Kernel, noise: Array, centers: Any, outputs: Array
    ) -> Posterior: ...


@dataclass(frozen=True)
class ExactTerm:
    """A block of rows whose likelihood is computed exactly."""

    X: Points
    y: Array
    weights: Array
    trend: Trend

    def posterior(self, kernel: Kernel, noise: Array, centers: Any, outputs: Array) -> Posterior:
        return ExactPosterior.of(factored(kernel, self.X, noise), self.y[:, outputs], self.trend)


@dataclass(frozen=True)
class SlopeTerm:
    """All the rows, with their observed slopes. A slope has the last of the weights."""

    X: Array
    y: Array
    weights: Array
    trend: Trend
    observed: Slopes

    def posterior(self, kernel: Kernel, noise: Array, centers: Any, outputs: Array) -> Posterior:
        return SlopePosterior.at(
            kernel, self.X, self.y, noise[: len(self.y)], self.trend, self.observed, noise[-1]
        )


class _SmallTerms:
    """Exact terms that are small enough to be evaluated together, as one term."""

    def __init__(self, terms: Sequence[ExactTerm]) -> None:
        ends = np.cumsum([len(term.y) for term in terms])
        X, blocks = reduce(stack, (t.X for t in terms)), np.split(np.arange(ends[-1]), ends[:-1])
        self._blocks = Blocks(X, blocks, terms[0].trend)
        self._y = np.concatenate([term.y for term in terms])[self._blocks.rows]
        self.weights = np.concatenate([term.weights for term in terms])

    def posterior(
        self, kernel: Kernel, noise: Array, outputs: Array, wrt: Container[str] | None
    ) -> BlockPosterior:
        keep: Any = "nothing" if wrt is None else "inverse" if "parameters" in wrt else "diagonal"
        blocks = self._blocks
        return BlockPosterior(kernel, blocks, self._y[:, outputs], noise[blocks.rows], keep)


@dataclass(frozen=True)
class MarginalLikelihood:
    """The log likelihood of a hypothesis, with its gradient and its Fisher information.

    Only the outputs that vary count, since the likelihood of the others has no upper bound. The
    outputs' variances are solved for in closed form, under the constraint that `amplitude` names:

    - "each": every output has a free variance.
    - "relative": the product of the variances is 1.
    - "none": every variance is 1.
    - "labels": the variances are in proportion to the outputs' spreads, so that a rare class counts
      too. A row's outputs count as one observation.
    """

    terms: Sequence[LikelihoodTerm]
    #: Which outputs vary.
    varies: Array
    #: The number of rows in all the terms.
    m: int
    #: The mean of K(x, x) is measured on these rows.
    typical: Points
    amplitude: Literal["each", "labels", "relative", "none"]
    #: This share of the mean of K(x, x) is added to the noise, so that rounding does not take over.
    nugget: float
    log: SearchLog
    #: The number of observations that were removed by replacing replicates with their means.
    replicates: float = 0.0
    #: For each output, the replicates' sum of squares about their means.
    scatter: Any = 0.0
    #: Whether the last column of each block's X numbers the caller's groups.
    grouped: bool = False
    #: The degrees of freedom that a restricted likelihood gives up to the trend.
    lost: int = 0
    #: Whether the kernels are `Completed` ones, whose polynomial term must follow their parameters.
    completes: bool = False

    @classmethod
    def of(
        cls, sample: Records, blocks: Sequence[Array], trend: Trend, **options: Any
    ) -> "MarginalLikelihood":
        """The likelihood of blocks of a merged sample.

        A hypothesis's noise is then that of an observation with the sample's mean weight.
        """
        rows, usual = np.concatenate(blocks), sample.p.sum() / sample.counts.sum()
        X, y, weights = sample.X, sample.y, usual / sample.p
        if grouped := sample.grouped and isinstance(X, np.ndarray):
            X = np.column_stack([X, sample.group])
        replicates = float((sample.counts[rows] - 1).sum())
        return cls(
            [ExactTerm(X[each], y[each], weights[each], trend) for each in blocks],
            (trend.misses(y[rows]) | (sample.scatter[rows] > 0)).any(axis=0),
            len(rows),
            replicates=replicates,
            scatter=np.einsum("i,ij", 1 / weights[rows], sample.scatter[rows]),
            grouped=grouped,
            lost=trend.lost * len(blocks),
            completes=trend.needed > 0,
            **options,
        )

    @property
    def n_outputs(self) -> int:
        return 1 if self.amplitude == "labels" else int(self.varies.sum())

    @property
    def n_targets(self) -> int:
        """The number of targets that say something about the kernel. Replicates do not."""
        return self.m * self.n_outputs

    @property
    def _n(self) -> float:
        """The degrees of freedom of each output."""
        return max(self.m + self.replicates - self.lost, 1)

    @cached_property
    def _batched(self) -> Sequence[LikelihoodTerm | _SmallTerms]:
        if all(
            isinstance(t, ExactTerm) and t.trend.is_plain and len(t.y) <= _MAX_BATCHED_ROWS
            for t in self.terms
        ):
            return [_SmallTerms(cast(Sequence[ExactTerm], self.terms))]
        return self.terms

    @cached_property
    def _spreads(self) -> Array:
        """The noise variance of each output that varies, if the output is nothing but noise."""
        squares = self.scatter
        for block in cast(Sequence[ExactTerm], self.terms):
            residuals = block.trend.on(block.X, p := 1 / block.weights).residuals(block.y)
            squares = squares + np.einsum("i,ij", p, residuals**2)
        return np.asarray(np.maximum(squares[self.varies], 1e-300) / self._n)

    @cached_property
    def of_constant(self) -> float:
        """The log likelihood of noise alone, or minus infinity if the variances are not free."""
        if self.amplitude not in ("each", "labels"):
            return -math.inf
        logdet = sum(float(np.log(block.weights).sum()) for block in self.terms)
        each = 1 + float(np.log(math.tau * self._spreads).mean())
        return -self.n_outputs * (self._n * each + logdet) / 2

    def mean_diagonal(self, kernel: Kernel) -> float:
        if math.isfinite(bound := kernel._diagonal_bound):
            return bound
        return float(kernel._diagonal(self.typical).mean()) or 1.0

    def _noise_floor(self, hypothesis: Hypothesis) -> float:
        return self.nugget * (
            self.mean_diagonal(hypothesis.kernel) + self.grouped * hypothesis.effect
        )

    def _kernel_of(self, hypothesis: Hypothesis) -> Kernel:
        """The kernel of the terms, which begins with the hypothesis's own parameters."""
        if self.completes:
            return completed(hypothesis.kernel, cast(ExactTerm, self.terms[0]).X)
        if not self.grouped:
            return hypothesis.kernel
        d = self.typical.shape[1]
        return hypothesis.kernel.on(range(d)) + hypothesis.effect * Gaussian(_GROUP_SCALE).on(d)

    def __call__(self, hypothesis: Hypothesis) -> Hypothesis:
        """The hypothesis with its log likelihood, or with minus infinity if that fails."""
        try:
            return self.evaluate(hypothesis)[0]
        except ValueError:
            return hypothesis._replace(log_likelihood=-math.inf)

    def evaluate(
        self, hypothesis: Hypothesis, wrt: Container[str] | None = None
    ) -> tuple[Hypothesis, Array, LikelihoodGradient]:
        """The hypothesis with its log likelihood, each output's log likelihood, and the gradient.

        `wrt` may name "parameters" and "centers". If it is None, the gradient is not computed.
        """
        kernel, noise, k = self._kernel_of(hypothesis), hypothesis.noise, len(self.varies)
        floor, n = self._noise_floor(hypothesis), self._n
        levels = sorted(set(noise[self.varies].tolist()))
        tasks = [(t, v, (noise == v) & self.varies) for v in levels for t in self._batched]

        def condition(task: tuple[Any, float, Array]) -> tuple[Any, Array, float]:
            term, level, outputs = task
            each_row = level * term.weights + floor
            if isinstance(term, _SmallTerms):
                found = term.posterior(kernel, each_row, outputs, wrt)
            else:
                found = term.posterior(kernel, each_row, hypothesis.centers, outputs)
            return found, found.squares, found.complexity()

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
        # Apply the chain rule through each row's noise, which is level * weights + floor.
        d_level = self.varies * (self.scatter / (noise + floor) / variances - self.replicates)
        d_level = d_level / (noise + floor) / 2
        d_floor = float(d_level.sum())
        for (term, _, outputs), own in zip(tasks, slopes, strict=True):
            d_level[outputs] += float((own.d_noise * term.weights).sum()) / outputs.sum()
            d_floor += float(own.d_noise.sum())
        d_parameters, d_effect = np.sum([own.d_parameters for own in slopes], axis=0), 0.0
        if self.grouped and "parameters" in wrt:
            # The last two parameters are the scale and the amplitude of the groups' term.
            d_effect = d_parameters[-1] + self.nugget * hypothesis.effect * d_floor
            d_parameters = d_parameters[:-2]
        if "parameters" in wrt and abs(floor * d_floor) > 1e-6:  # the floor depends on the kernel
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

        M is K plus the noise, and K_j is the derivative of K. The trace is estimated as the mean of
        (u' K_j v)^2 over independent normal u and v with the covariance M^-1.
        """
        kernel = self._kernel_of(hypothesis)
        draws = -(-_DRAWS // len(self.terms))  # for each block, rounded up
        level = math.exp(np.log(hypothesis.noise[self.varies] + 1e-300).mean())
        floor = self._noise_floor(hypothesis)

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
