"""The kernels that are worth judging, in stages that see ever more of the rows."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from .._exact.factorization import factored
from .._linalg import dense
from .._linalg.spreads import deviations, tamed
from .._model import KernelModel
from .._native.types import Array
from .._runtime.arrays import is_dense
from ..kernels import Exponential, Gaussian, Kernel, LaplacianL1, Matern, Transformed
from .blocks import some_blocks
from .climb import Blocks, Guess, Terms
from .groups import Groups
from .prior import learned
from .trials import Log

#: The rows in a block and in all the blocks: for the first scales, for the race among families,
#: for its winner, and for a matrix, which has the most parameters.
_FIRST, _RACE, _FINAL, _MATRIX = (128, 768), (128, 2048), (256, 3072), (192, 4032)
#: The most steps of a climb: from afar, from the end of another, and in a matrix.
_STEPS, _FEW_STEPS, _MATRIX_STEPS = 20, 6, 15
#: Widths are scanned from this multiple of the data's radius down to the spacing of the rows, in
#: this ratio, at each of these ratios of noise to signal.
_WIDEST, _NARROWER, _RATIOS = 2.0, 3.0, (0.3, 0.003)
#: A lead in cost that is clear. If the Gaussian has it, rough kernels are not tried.
_CLEAR = 0.05
#: No feature counts for less than this share of the most relevant one, so scales stay finite.
_LEAST_RELEVANCE = 1e-3
#: The most columns of a matrix, and the targets for each of its entries that a climb needs.
_MOST_RANK, _TARGETS_PER_ENTRY = 32, 5
#: Beyond this many features no matrix is sought, since that takes time with their cube.
_MOST_FEATURES = 1000
#: With fewer rows than this, the first stage has seen most of them, and a matrix is climbed only
#: if its first guess already leads.
MANY_ROWS = 1500
#: With no more than this many, the race has seen enough, and its winner stays as it is.
_FEW_ROWS = 600
#: The rows in a fit whose gradients are taken, and in all such fits.
_GRADIENTS = (384, 2048)


class Proposer:
    """For a merged sample in standard units."""

    def __init__(self, sample: Groups, terms: Terms, log: Log) -> None:
        self.sample, self._terms, self._log = sample, terms, log
        self._d, self._dense = sample.X.shape[1], is_dense(sample.X)
        #: The radius of the rows, as a kernel's scales.
        self._radius = np.full(self._d, math.sqrt(self._d)) if self._dense else np.array(1.0)

    def _blocks(self, kernel: Kernel, shape: tuple[int, int]) -> Blocks:
        blocks = [self.sample.take(rows) for rows in some_blocks(self.sample, kernel, *shape)]
        return Blocks(blocks, self._terms, self._log)

    def _reg_at(self, ratio: float) -> float:
        return self._terms.fixed or ratio * float(self.sample.mass.mean())

    def plain(self) -> Guess:
        """A guess that has cost nothing."""
        return Guess(Matern(_WIDEST * self._radius), self._reg_at(_RATIOS[0]))

    def widths(self, family: Callable[[Array], Kernel] = Matern) -> list[Guess]:
        """The widths that are better than their neighbours on a grid, best first.

        A trend and a season each give one, and no descent leads from the first to the second.
        """
        plain = self.plain()
        blocks = self._blocks(plain.kernel, _FIRST if self._dense else _GRADIENTS)
        # The rows may lie near a curve or a plane, so no more dimensions than that are counted on.
        spacing = len(self.sample.p) ** (-1 / min(self._d, 2))
        regs = dict.fromkeys(map(self._reg_at, _RATIOS))
        found: list[Guess] = []
        stretch = _WIDEST
        while (stretch > spacing or len(found) < 2) and not self._log.late:
            kernel = family(stretch * self._radius)
            found.append(min((blocks.priced(Guess(kernel, reg)) for reg in regs), key=_cost))
            stretch /= _NARROWER
        costs = [math.inf, *map(_cost, found), math.inf]
        peaks = [g for i, g in enumerate(found) if g.cost < costs[i] and g.cost <= costs[i + 2]]
        return sorted(peaks, key=_cost) or [plain]

    def first(self, factors: Array | float = 1.0) -> tuple[Guess, Guess]:
        """A Matérn kernel with one width for all the features, and with a scale for each.

        The outputs' regs start in the ratios of these factors.
        """
        blocks = self._blocks(self.plain().kernel, _FIRST)
        alike, *others = (guess._replace(reg=guess.reg * factors) for guess in self.widths())
        shaped = blocks.climb(alike, _STEPS)
        for other in others[:1]:
            shaped = min(shaped, blocks.climb(other, _STEPS, shaped.cost), key=_cost)
        return alike, shaped

    def others(self, start: Guess, *, tied: bool, smooth: bool, matrix: bool) -> list[Guess]:
        """The likeliest kernel and its nearest rivals, from a Matérn kernel's scales.

        With `smooth`, only kernels of one term without a cusp, whose centres move well. If `tied`,
        the likelihood is not trusted with the scales.
        """
        blocks, m = self._blocks(start.kernel, _RACE), len(self.sample.p)

        def climbed(guess: Guess, steps: int, rival: float = math.inf) -> Guess:
            return blocks.priced(guess) if tied or not steps else blocks.climb(guess, steps, rival)

        def enter(kernel: Kernel, steps: int) -> Guess:
            found.append(climbed(Guess(kernel, middle.reg), steps, min(map(_cost, found))))
            return found[-1]

        found = [middle := climbed(start, _FEW_STEPS * (m > MANY_ROWS))]
        soft = enter(Gaussian((lengths := middle.kernel._scale) / 2), _STEPS)
        single = min(found, key=_cost)
        if not smooth and middle.cost < soft.cost + _CLEAR:
            if middle.cost < soft.cost:
                enter(Exponential(2 * lengths), _FEW_STEPS)
            # At long scales the second term is a sum of one function of each feature.
            if m > MANY_ROWS and not tied:  # the first scales may lie in a poor local minimum
                enter(Matern(self._radius / 2) + LaplacianL1(2 * self._radius**2), _STEPS)
            else:
                enter(single.kernel + 0.5 * LaplacianL1(2 * self._radius * lengths), _STEPS)
        wanted = matrix and 1 < self._d <= _MOST_FEATURES and not self._log.late
        if turned := self._turned(single) if wanted else None:
            found.append(turned := blocks.priced(turned))
        best, rival = sorted(found, key=blocks.fair)[:2]
        if turned and self._can_climb(turned, leads=best is turned):
            best, blocks = rival if best is turned else best, self._blocks(single.kernel, _MATRIX)
            start, bar = min(turned, self._diagonal(single), key=_cost), blocks.priced(best).cost
            if blocks.fair(rival := blocks.climb(start, _MATRIX_STEPS, bar)) < bar - _CLEAR:
                return [rival]
        if m > _FEW_ROWS and best.steps is None and not tied:
            steps = _STEPS if m > MANY_ROWS else _FEW_STEPS
            best = self._blocks(best.kernel, _FINAL).climb(best, steps)
        return [best, rival]

    def _can_climb(self, turned: Guess, *, leads: bool) -> bool:
        enough = _TARGETS_PER_ENTRY * len(turned.kernel.parameters) <= self.sample.y.size
        return enough and (leads or len(self.sample.p) > MANY_ROWS) and not self._log.late

    def _diagonal(self, shaped: Guess) -> Guess:
        """The same kernel with a matrix, or as near as its strongest features come."""
        inverse = 1 / shaped.kernel._scale
        strongest = np.sort(np.argsort(-inverse, kind="stable")[:_MOST_RANK])
        return _mapped(shaped, np.diag(inverse)[:, strongest], 0.0)._replace(cost=shaped.cost)

    def by_relevance(self, guess: Guess) -> Guess:
        """With each feature's scale inverse to the fit's slope along it, at the same radius."""
        slopes = np.sqrt(np.sum([dense.column_dots(G, G) for G in self._gradients(guess)], axis=0))
        if not slopes.max() > 0:
            return guess
        slopes = np.maximum(slopes / slopes.max(), _LEAST_RELEVANCE)
        lengths = np.hypot.reduce(slopes) / np.hypot.reduce(1 / guess.kernel._scale) / slopes
        freedom = learned(np.log(slopes) - np.log(slopes).mean())
        return Guess(guess.kernel._rescaled(lengths), guess.reg, math.inf, freedom)

    def _gradients(self, shaped: Guess) -> Iterator[Array]:
        """Those of fits to blocks, with a row for each of their rows and outputs, and weighted."""
        for rows in some_blocks(self.sample, shaped.kernel, *_GRADIENTS):
            X, y, p, *_, share = self.sample.take(rows)
            weights, regs = np.empty_like(y), np.broadcast_to(shaped.reg, y.shape[1])
            for reg in np.unique(regs):
                factor = factored(shaped.kernel, X, reg / (share * p))._factor
                weights[:, regs == reg] = factor.solve(y[:, regs == reg])
            slopes = KernelModel(shaped.kernel, X, weights).predict_gradient(X)
            yield (slopes * np.sqrt(share * p)[:, None, None]).reshape(-1, self._d)

    def _turned(self, shaped: Guess) -> Guess | None:
        """With the root of the mean outer product of the fit's gradients as its matrix."""
        outer = np.zeros((self._d, self._d))
        for G in self._gradients(shaped):
            dense.matmul(G.T, G, add_to=outer)
        values, vectors = dense.eigh(outer)
        sizes = np.maximum(values[-_MOST_RANK:], 0)
        root, (X, _, p, *_) = vectors[:, -_MOST_RANK:] * np.sqrt(sizes), self.sample
        if not (size := np.hypot.reduce(deviations(dense.matmul(tamed(X, p), root), p))) > 0:
            return None
        root *= np.hypot.reduce(1 / shaped.kernel._scale) / size
        # Each direction that counts was fitted to the rows, in as many ways as there are features.
        directions = 1 / ((sizes / sizes.sum()) ** 2).sum()
        return _mapped(shaped, root, self._d * directions / 2)


def halfway(alike: Guess, shaped: Guess) -> Guess:
    """The first kernel, with half of what the second has learned of the features."""
    logs = np.log(shaped.kernel._scale)
    factors = np.exp((logs.mean() - logs) / 2)
    lengths = alike.kernel._scale * np.sqrt(np.mean(factors**2)) / factors
    # Freedom is counted by the squares of the moves.
    return Guess(alike.kernel._rescaled(lengths), alike.reg, math.inf, shaped.freedom / 4)


def _mapped(shaped: Guess, matrix: Array, freedom: float) -> Guess:
    squares = matrix**2
    steps = np.append(1.0, np.outer(squares.sum(axis=1), squares.sum(axis=0)) ** 0.25)
    kernel = Transformed(shaped.kernel._rescaled(1.0), matrix)
    return Guess(kernel, shaped.reg, math.inf, shaped.freedom + freedom, steps)


def _cost(guess: Guess) -> float:
    return guess.cost
