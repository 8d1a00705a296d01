"""Preconditioners for K + noise in Newton's steps. They invert it only where K matters."""

import numpy as np

from .._linalg.cg import Operator
from .._linalg.cholesky import Triangle
from .._linalg.dense import matmul
from .._native.types import Array
from .._runtime import memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .system import System

#: Entries whose K_ii / noise add up to less than this hardly affect the condition number.
_NEGLIGIBLE = 10.0
_USUAL_STEPS = 10


def _mattering(ratios: Array) -> Array:
    order = np.argsort(ratios)
    return np.sort(order[np.cumsum(ratios[order]) > _NEGLIGIBLE])


class OutputFactor:
    """For one output, which may use `share` of the memory."""

    def __init__(
        self, whole: System, noise: Array, solver: str, share: float, rng: np.random.Generator
    ) -> None:
        self._diagonal, self._noise = whole.diagonal, noise
        self._rows = _mattering(whole.diagonal / noise)
        self.name = "cg" if solver == "cg" else "cholesky"
        self._inverse: Operator = np.copy
        if len(self._rows):
            system = System(whole.kernel, whole.X[self._rows], noise[self._rows])
            self._inverse = self._invert(system, solver, share, rng, whole.product_cost / whole.k)

    def _invert(
        self, system: System, solver: str, share: float, rng: np.random.Generator, product: float
    ) -> Operator:
        """`product` is the cost of one with K."""
        dtype = FLOAT32 if system.suits_float32 else FLOAT64
        size, rank = system.cholesky_bytes(dtype), system.affordable_rank(share)
        rank = min(rank, max(256, system.useful_rank // 2))
        if solver == "cholesky":
            memory.require(size, f"a Cholesky factor of {system.m} rows", 'Use solver="cg".')
        cheaper = system.cholesky_cost(dtype) < 1.3 * system.m * rank**2 + _USUAL_STEPS * product
        chosen = solver == "auto" and cheaper and memory.fits(size / share)
        if (solver == "cholesky" or chosen) and (factor := system.cholesky(dtype)) is not None:
            return factor.solve
        self.name = "cg"
        return system.low_rank_inverse(rank, rng)

    def suits(self, noise: Array) -> bool:
        before, now = self._diagonal / self._noise + 0.03, self._diagonal / noise + 0.03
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

    def __init__(self, whole: System, noise: Array) -> None:
        self._whole, self._noise = whole, noise
        self._leading = np.arange(whole.m), noise.argmin(axis=1)
        self._diagonal = 2 * whole.diagonal[:, None] + noise + noise[self._leading][:, None]
        ratios = 2 * whole.diagonal[:, None] / noise
        ratios[self._leading] = 0
        self._rows, self._outputs = np.divmod(_mattering(ratios.ravel()), whole.k)
        size = len(self._rows)
        self.cost = size**2 * (size / 6 + whole.columns.cost + 100)
        self.bytes = 8 * size * (size / 2 + 2048)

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
            np.fill_diagonal(band[:, span], own * (1 + 1e-13))
        if not factor.factor():
            return None

        def solve(residual: Array) -> Array:
            contrasts = residual - residual[leading][:, None]
            s = contrasts / self._diagonal
            s[rows, self._outputs] = factor.solve(contrasts[rows, self._outputs, None])[:, 0]
            s[leading] = -s.sum(axis=1)
            return np.asarray(s)

        return solve
