"""The posteriors of many small blocks of rows, each of which is independent of the others.

Model selection evaluates them hundreds of times. So the kernel is prepared once for all the blocks,
and the native core solves and inverts each block in one call.
"""

from collections.abc import Container, Sequence
from typing import Literal

import numpy as np

from .._data import Trend
from .._data.trend import TrendFit
from .._linalg import dense
from .._native.cells import invert_gram
from .._native.tiles import ALIGN
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import clean
from .._runtime.deferred import blas
from ..kernels import Kernel
from ..kernels._base import indefinite
from ..kernels._columns import TiledColumns
from .factorization import jittered_noises
from .posterior import EvidenceGradient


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
        #: The inverse of M among the weights with H'c = 0 is M^-1 - U U' for this U.
        self.correction = np.zeros((m, trend.size))

        def solve(span: slice) -> Array | None:
            K = np.empty((n := span.stop - span.start, n))
            self._columns.block(blocks.X[span], span, K)
            inverse = np.empty_like(K) if keep == "inverse" else None
            diagonal = None if keep == "nothing" else self.diagonal[span]
            results = solved[span], whitened[span], self._pivots[span], diagonal, inverse
            raised = jittered_noises(noise[span], K.diagonal())
            if not any(invert_gram(K, each, both[span], *results) for each in raised):
                raise indefinite("its Cholesky factorisation fails even with jitter")
            if trend:  # generalised least squares is ordinary least squares after whitening
                z, fit = whitened[span, :k], TrendFit(whitened[span, k:], np.ones(n))
                solved[span, :k] -= np.einsum("ia,ao", solved[span, k:], fit.coefficients(z))
                z[:], self.correction[span] = fit.residuals(z), fit.whitened(solved[span, k:])
            return inverse

        self.inverses = threads.run(solve, blocks.spans, parallel=self._columns.parallel)
        self.weights = solved[:, :k]
        #: For each output, the sum over the blocks of (y - b)' M^-1 (y - b).
        self.squares = dense.column_dots(whitened[:, :k], whitened[:, :k])

    def complexity(self) -> float:
        """The logarithm of M's determinant."""
        return -2 * float(np.log(self._pivots).sum())

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        """As `Posterior.slopes`. It uses up the inverses."""
        a, k, spans = clean(self.weights / np.sqrt(variances)), len(variances), self._blocks.spans
        d_noise = (dense.row_dots(a, a) - k * self.diagonal)[self._blocks.used] / 2
        if "parameters" not in wrt:
            return EvidenceGradient(np.zeros(0), d_noise)

        def slope_in_matrix(block: int) -> Array:
            G, own = self.inverses[block], a[spans[block]]
            assert G is not None
            blas.gemm(own, own.T, G, 0.5, -k / 2)
            return G

        assert isinstance(self._columns, TiledColumns)
        return EvidenceGradient(self._columns.contract_diagonal(spans, slope_in_matrix), d_noise)
