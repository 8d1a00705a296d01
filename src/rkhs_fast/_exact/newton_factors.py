"""Preconditioners for K + noise in Newton's steps. They invert it only where K matters."""

import numpy as np

from .._linalg.cg import Operator
from .._linalg.cholesky import Triangle
from .._linalg.dense import matmul
from .._native.types import Array
from .._runtime import memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .system import KernelSystem

#: Entries whose K_ii / noise add up to less than this hardly affect the condition number.
_NEGLIGIBLE = 10.0
#: A low-rank factor costs about this many more products with K than a Cholesky factor does.
_EXTRA_PRODUCTS = 10
#: Each step may need a new factor, so it gets half the usual rank, but not less than this.
_LEAST_RANK = 256
#: Changes in a K_ii / noise that is far below this do not call for a new factor.
_SMALL_RATIO = 0.03
#: Of the joint matrix: an entry's cost beyond the kernel's, and the columns' worth of scratch.
_ENTRY_COST, _SCRATCH = 100, 2048
#: Its diagonal is raised by this share, so that rounding leaves it definite.
_JITTER = 1e-13


def _mattering(ratios: Array) -> Array:
    order = np.argsort(ratios)
    return np.sort(order[np.cumsum(ratios[order]) > _NEGLIGIBLE])


class OutputFactor:
    """For one output, which may use `share` of the memory."""

    def __init__(
        self, whole: KernelSystem, noise: Array, solver: str, share: float, rng: np.random.Generator
    ) -> None:
        self._diagonal, self._noise = whole.diagonal, noise
        self._rows = _mattering(whole.diagonal / noise)
        self.low_rank = False
        self._inverse: Operator = np.copy
        if not len(self._rows):
            return
        system = KernelSystem(whole.kernel, whole.X[self._rows], noise[self._rows])
        dtype = FLOAT32 if system.suits_float32 else FLOAT64
        rank = min(system.affordable_rank(share), max(_LEAST_RANK, system.useful_rank // 2))
        if direct := solver == "cholesky":
            system.require_cholesky(dtype, 'Use solver="cg".')
        elif solver == "auto":
            rival = system.low_rank_cost(rank, 0) + _EXTRA_PRODUCTS * whole.product_cost / whole.k
            fits = memory.fits(system.cholesky_bytes(dtype) / share)
            direct = fits and system.cholesky_cost(dtype) < rival
        if direct and (factor := system.cholesky(dtype)) is not None:
            self._inverse = factor.solve
        else:
            self._inverse, self.low_rank = system.low_rank_inverse(rank, rng), True

    def suits(self, noise: Array) -> bool:
        before, now = (self._diagonal / each + _SMALL_RATIO for each in (self._noise, noise))
        return bool(abs(np.log(now / before)).max() < 1)

    def solve(self, residual: Array, noise: Array) -> Array:
        step, rows = residual / (self._diagonal + noise), self._rows
        scale = np.sqrt((self._diagonal + self._noise) / (self._diagonal + noise))[rows]
        step[rows] = scale * self._inverse((scale * residual[rows])[:, None])[:, 0]
        return np.asarray(step)


class JointFactor:
    """For coupled outputs together, whose steps sum to zero in each row.

    A row's leading output, the one with the least noise, takes up that sum. The others' steps are
    the unknowns. A small reg leaves few that matter, just when separate factors do worst.
    """

    def __init__(self, whole: KernelSystem, noise: Array) -> None:
        self._whole, self._noise = whole, noise
        self._leading = np.arange(whole.m), noise.argmin(axis=1)
        self._diagonal = 2 * whole.diagonal[:, None] + noise + noise[self._leading][:, None]
        ratios = 2 * whole.diagonal[:, None] / noise
        ratios[self._leading] = 0
        self._rows, self._outputs = np.divmod(_mattering(ratios.ravel()), whole.k)
        size = len(self._rows)
        self.cost = size**2 * (size / 6 + whole.columns.cost + _ENTRY_COST)
        self.bytes = 8 * size * (size / 2 + _SCRATCH)

    def inverse(self) -> Operator | None:
        """None if rounding leaves the matrix indefinite."""
        whole, rows, leading = self._whole, self._rows, self._leading
        signs = np.eye(whole.k)[self._outputs] - np.eye(whole.k)[leading[1][rows]]
        factor, Z = Triangle.empty(len(rows), FLOAT64), whole.X[rows]
        for span, band in zip(factor.spans, factor.bands, strict=True):
            whole.kernel._columns(Z[: span.stop]).gram(Z[span], band)
            band *= matmul(signs[span], signs[: span.stop].T)
            here, there = np.nonzero(rows[span, None] == rows[: span.stop])
            band[here, there] += self._noise[leading][rows[there]]
            own = self._diagonal[rows[span], self._outputs[span]]
            np.fill_diagonal(band[:, span], own * (1 + _JITTER))
        if not factor.factor():
            return None

        def solve(residual: Array) -> Array:
            contrasts = residual - residual[leading][:, None]
            s = contrasts / self._diagonal
            s[rows, self._outputs] = factor.solve(contrasts[rows, self._outputs, None])[:, 0]
            s[leading] = -s.sum(axis=1)
            return np.asarray(s)

        return solve
