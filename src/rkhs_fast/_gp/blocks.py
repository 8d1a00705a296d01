"""The posteriors of many small blocks of rows, each of which is independent of the others.

Model selection evaluates them hundreds of times. So the kernel is prepared once for all the blocks,
and the native core solves and inverts each block in one call.
"""

from collections.abc import Container, Sequence
from typing import Any, Literal

import numpy as np

from .._data import Trend
from .._data.trend import TrendFit
from .._linalg import dense
from .._native.blocks import DiagonalBlocks, invert_gram
from .._native.tiles import ALIGN
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean
from ..kernels import Kernel
from ..kernels._base import indefinite
from ..kernels._columns import TiledColumns
from .factorization import jittered_noises
from .posterior import EvidenceGradient

#: A block of n rows takes as long as this many times n^3 multiply-adds of a large product.
_COST_FACTOR = 2


class Blocks:
    """Blocks of the rows of X, laid end to end, with gaps that align them for `Columns`."""

    def __init__(self, X: Points, blocks: Sequence[Array], trend: Trend) -> None:
        sizes = np.array([len(block) for block in blocks])
        ends = np.cumsum(padded := sizes + -sizes % ALIGN)
        self.spans = [
            slice(start, start + n) for start, n in zip(ends - padded, sizes, strict=True)
        ]
        #: The row of X at each place. A gap repeats its block's rows.
        self.rows = np.concatenate(list(map(np.resize, blocks, padded)))[: self.spans[-1].stop]
        #: The places that are not gaps.
        self.used = np.concatenate([np.arange(span.start, span.stop) for span in self.spans])
        #: Each block's start and stop, and where its inverse starts among all the `entries`.
        self.places = np.column_stack(
            [ends - padded, ends - padded + sizes, np.cumsum(sizes**2) - sizes**2]
        )
        self.entries = int((sizes**2).sum())
        self.tasks = threads.split(len(sizes), _COST_FACTOR * float(np.mean(sizes**3.0)))
        self.X, self.trend = X[self.rows], trend
        self.basis = trend.basis(self.X)


class BlockPosterior:
    """Each block's fit to its own y, with M = K + diag(noise). Arrays have a row for each place.

    `keep` says how much of the inverse of M is needed later.
    """

    def __init__(
        self,
        kernel: Kernel,
        blocks: Blocks,
        y: Array,
        noise: Array,
        keep: Literal["nothing", "diagonal", "inverse"],
    ) -> None:
        self._blocks, self._columns = blocks, kernel._columns(blocks.X)
        (m, k), trend = y.shape, blocks.trend
        both = clean(np.hstack([y - trend.constant_part(y[0]), blocks.basis]) if trend else y)
        solved, whitened = np.zeros((2, *both.shape))
        self._pivots, self.diagonal = np.ones((2, m))
        self._inverses = np.empty(blocks.entries if keep == "inverse" else 0)
        self._invert(clean(noise), both, solved, whitened, keep)
        #: The inverse of M among the weights with H'c = 0 is M^-1 - U U' for this U.
        self.correction = np.zeros((m, trend.size))
        for span in blocks.spans if trend else ():
            # Generalised least squares is ordinary least squares after whitening.
            z, fit = whitened[span, :k], TrendFit(whitened[span, k:], np.ones(len(y[span])))
            solved[span, :k] -= np.einsum("ia,ao", solved[span, k:], fit.coefficients(z))
            z[:], self.correction[span] = fit.residuals(z), fit.whitened(solved[span, k:])
        self.weights = solved[:, :k]
        #: For each output, the sum over the blocks of (y - b)' M^-1 (y - b).
        self.squares = dense.column_dots(whitened[:, :k], whitened[:, :k])

    def _invert(self, noise: Array, y: Array, solved: Array, whitened: Array, keep: str) -> None:
        blocks, columns, pivots = self._blocks, self._columns, self._pivots
        diagonal = None if keep == "nothing" else self.diagonal
        left: Sequence[int] = range(len(blocks.spans))
        if isinstance(columns, TiledColumns):
            self._native = DiagonalBlocks(columns.packed, columns.own_inputs(), blocks.places)
            results = (
                solved,
                whitened,
                pivots,
                diagonal,
                self._inverses if keep == "inverse" else None,
            )
            threads.run(
                lambda b: self._native.invert(b.start, b.stop, noise, y, *results), blocks.tasks
            )
            left = [] if pivots.all() else [b for b in left if not pivots[blocks.spans[b]].all()]

        def with_jitter(block: int) -> None:
            span = blocks.spans[block]
            columns.block(blocks.X[span], span, K := np.empty((span.stop - span.start,) * 2))
            inverse = self.inverse(block).ravel() if keep == "inverse" else None
            results = solved[span], whitened[span], pivots[span]
            for raised in jittered_noises(noise[span], K.diagonal()):
                invert_gram(
                    K,
                    raised,
                    y[span],
                    *results,
                    None if diagonal is None else diagonal[span],
                    inverse,
                )
                if pivots[span].all():
                    return
            raise indefinite("its Cholesky factorisation fails even with jitter")

        threads.run(with_jitter, left, parallel=columns.parallel)

    def inverse(self, block: int) -> Array:
        start, stop, at = self._blocks.places[block]
        return self._inverses[at : at + (stop - start) ** 2].reshape(stop - start, -1)

    def complexity(self) -> float:
        """The logarithm of M's determinant."""
        return -2 * float(np.log(self._pivots).sum())

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        """As `Posterior.slopes`. It uses up the inverses."""
        a, blocks = clean((self.weights / np.sqrt(variances)).T), self._blocks
        d_noise = (dense.column_dots(a, a) - len(a) * self.diagonal)[blocks.used] / 2
        if "parameters" not in wrt:
            return EvidenceGradient(np.zeros(0), d_noise)

        def contract(found: list[Any]) -> None:
            native, inverses = self._native, self._inverses
            threads.run(
                lambda b: native.contract(b.start, b.stop, inverses, a, found), blocks.tasks
            )

        assert isinstance(self._columns, TiledColumns)
        d_parameters = self._columns.symmetric_gradient(len(blocks.spans), contract)
        return EvidenceGradient(d_parameters / 2, d_noise)
