"""A reusable factorisation, for Gaussian processes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._linalg import dense
from .._linalg.cg import conjugate_gradients
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._runtime import arrays, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import FLOAT64
from .._runtime.blas_limit import serial_blas
from ..kernels import Kernel
from ..kernels._base import as_kernel, indefinite
from .system import System

#: A squared pivot below this part of K(x, x) is mostly rounding.
_LEAST_PIVOT = 1e-14
#: Jitter is tried at this many powers of ten from there, before K is called indefinite.
_JITTERS = 10
#: A relative residual above this is warned of.
_ACCEPTABLE = 1e-6
#: A task of `variance` has about this many multiply-adds, within these numbers of rows.
_TASK, _TASK_ROWS = 2e10, (32, 256)


class Factorization:
    """The Cholesky factor of ``M = K + diag(noise)``, made by :func:`factorize`.

    Attributes
    ----------
    jitter : float
        The most that had to be added to any row's noise; 0 unless a warning said otherwise.
    noise : ndarray of shape (m,)
        Each row's noise, with its jitter.
    """

    def __init__(self, system: System, factor: Triangle, jitter: float) -> None:
        self._system, self._factor = system, factor
        self.jitter = jitter

    @property
    def noise(self) -> Array:
        return arrays.frozen(self._system.noise)

    def solve(self, y: Any) -> Array:
        """``M^-1 y``, for y of shape (m,) or (m, k)."""
        y = arrays.as_columns(y, "y", self._system.m, "X")
        B = arrays.clean(arrays.as_matrix(y))
        unit = dense.magnitudes(B)
        B = B / unit
        size = np.maximum(dense.column_dots(B, B), 1e-300)
        with serial_blas():
            steps = conjugate_gradients(self._system.apply, self._factor.solve, 0 * B, B)
            *_, (x, residual, _) = itertools.islice(steps, 2)
        error = np.sqrt(dense.column_dots(residual, residual) / size).max()
        if error > _ACCEPTABLE:
            warn(
                f"the solve has a relative residual of {error:.1e}, because K + diag(noise) is "
                "nearly singular; use more noise",
                AccuracyWarning,
            )
        return np.asarray(unit * x).reshape(y.shape)

    def logdet(self) -> float:
        """The natural logarithm of M's determinant."""
        return 2 * float(np.log(self._factor.diagonal()).sum())

    def variance(self, X_new: Any) -> Array:
        """``K(x, x) - K(x, X) M^-1 K(X, x)`` for each row x: the posterior variance, no noise."""
        system = self._system
        X = system.kernel._points(X_new, "X_new")
        arrays.check_features(X, "X_new", system.X.shape[1], "X")
        variance = system.kernel._diagonal(X)

        def subtract(rows: slice) -> None:
            features = self._factor.solve_rows(system.columns.gram(X[rows]))
            variance[rows] -= dense.row_dots(features, features)

        tasks = threads.slices(X.shape[0], int(np.clip(_TASK / system.m**2, *_TASK_ROWS)))
        with serial_blas():
            threads.run(subtract, tasks, parallel=system.columns.parallel)
        return np.maximum(variance, 0)


def factorize(X: Any, kernel: Kernel, *, noise: Any) -> Factorization:
    """Factor ``M = K(X, X) + diag(noise)`` in float64, storing one triangle.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    kernel : Kernel
    noise : float or array-like of shape (m,)
        Variances, not negative.

    Warns
    -----
    AccuracyWarning
        If M is singular to working precision and needs jitter. Each row's noise is then raised
        to at least a part of its own ``K(x, x)``: the least power of ten that gives a factor.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> M = rf.factorize([[0.0]], rf.Gaussian(), noise=1.0)
    >>> M.solve([4.0]).round(6), M.variance([[0.0]]).round(6)
    (array([2.]), array([0.5]))
    """
    X = as_kernel(kernel)._points(X, "X")
    if X.shape[0] == 0:
        raise ValueError("X has no rows")
    noise = _as_noise(noise, X.shape[0])
    X = kernel._own(X, FLOAT64)
    system = System(kernel, X, noise)
    system.require_cholesky(
        FLOAT64, 'For the posterior mean alone, use fit_exact with solver="cg".'
    )
    with serial_blas():
        kernel._check_definite(X)
        for raised in _noises(noise, system.diagonal):
            system.noise = raised
            factor = system.cholesky()
            if factor and (factor.diagonal() ** 2 > _LEAST_PIVOT * system.diagonal).all():
                break
            factor = None  # freed before the next one is made
        else:
            raise indefinite("its Cholesky factorisation fails even with jitter")
    if jitter := float((system.noise - noise).max()):
        warn(
            f"K + diag(noise) is singular to working precision, as repeated or close rows make "
            f"it with so little noise; a jitter of {jitter:.1e} at most was added to its diagonal",
            AccuracyWarning,
        )
    return Factorization(system, factor, jitter)


def _noises(noise: Array, diagonal: Array) -> Iterator[Array]:
    """The noise, and then the noise over ever higher floors.

    Rounding in a row of K is in proportion to that row's own K(x, x). The floors that follow the
    largest K(x, x) are for a custom kernel whose small entries come from cancellation.
    """
    yield noise
    positive = diagonal[diagonal > 0]
    own = np.maximum(diagonal, positive.min() if len(positive) else 1.0)
    for size in (own, own.max()):
        for power in range(_JITTERS):
            if ((floor := _LEAST_PIVOT * 10**power * size) > noise).any():
                yield np.maximum(noise, floor)


def _as_noise(noise: Any, m: int) -> Array:
    values = arrays.as_real(noise, "noise")
    if values.shape not in ((), (m,)):
        raise ValueError(f"noise must be a number or have shape ({m},), got {values.shape}")
    if values.min() < 0:
        place = f"[{np.argmax(values < 0)}]" if values.ndim else ""
        raise ValueError(f"noise must not be negative, but noise{place} is")
    return np.full(m, values, FLOAT64)
