"""The Cholesky factor L of M = K + diag(noise), and what a Gaussian process computes from it.

L gives the log marginal likelihood of y with its gradient, and the posterior variance (Rasmussen
and Williams, 2006, "Gaussian Processes for Machine Learning", algorithm 2.1 and equation 5.9). The
features of a row x are L^-1 K(Z, x), where Z holds the centres.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._linalg import dense
from .._linalg.cg import conjugate_gradients
from .._linalg.cholesky import Triangle
from .._native import blas
from .._native.types import Array, Points
from .._runtime import arrays, memory, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import FLOAT64
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import Names, by_name, names_of
from .._solvers.exact.system import KernelSystem
from ..kernels import Kernel
from ..kernels._base import as_kernel, indefinite
from ..kernels._columns import Columns
from ..kernels._gram import diagonal_slopes

#: A squared pivot below this share of K(x, x) is mostly rounding.
_MIN_PIVOT = 1e-14
#: Jitter is tried at this many powers of ten from `_MIN_PIVOT` up, before K is called indefinite.
_JITTER_STEPS = 10
#: If added rows need more than this many steps of jitter, the old rows need jitter too.
_MAX_NEW_ROW_JITTERS = 3
#: A solve warns if its relative residual is above this.
_MAX_RESIDUAL = 1e-6

#: A tile on the diagonal is contracted in strips of this many rows, to skip most of its zeros.
_STRIP_ROWS = 256
#: A task of `posterior_variance` has about this many multiply-adds.
_TASK_WORK = 2e10
_MIN_TASK_ROWS = 32
_MAX_TASK_ROWS = 256

#: Given (rows, span, G), it gives the gradient of sum(G * K[rows, span]) in the kernel's
#: parameters.
Contraction: TypeAlias = Callable[[slice, slice, Array], Array]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A log likelihood and its gradient.

    Attributes
    ----------
    value : float
    d_parameters : ndarray
        The gradient in ``kernel.parameters``.
    d_noise : float or ndarray of shape (m,)
        The gradient in the noise itself, not in its logarithm. It is shaped as the noise was given.
    """

    __module__ = "rkhs_fast"

    value: float
    d_parameters: Array
    d_noise: Any


class Factorization:
    """The Cholesky factor of ``M = K + diag(noise)``, made by :func:`factorize`.

    Attributes
    ----------
    jitter : float
        The most that had to be added to any row's noise. It is 0 unless there was a warning.
    noise : ndarray of shape (m,)
        Each row's noise, with its jitter.
    """

    __module__ = "rkhs_fast"

    def __init__(self, system: KernelSystem, factor: Triangle, asked: Array) -> None:
        """`asked` is the noise without jitter: one number, or one for each row."""
        self._system, self._factor, self._asked = system, factor, asked
        self.jitter = float((system.noise - asked).max())
        #: The names of X's columns, if `factorize` was given a frame.
        self._names: Names = None

    @property
    def noise(self) -> Array:
        return arrays.frozen(self._system.noise)

    def solve(self, y: Any) -> Array:
        """Solve the linear system ``M x = y``.

        Parameters
        ----------
        y : array-like of shape (m,) or (m, k)

        Returns
        -------
        ndarray of shape (m,) or (m, k)
            ``M^-1 y``.

        Warns
        -----
        AccuracyWarning
            If M is so nearly singular that the relative residual is above 1e-6.
        """
        y = arrays.as_columns(y, "y", self._system.m, "X")
        B = arrays.clean(arrays.as_matrix(y))
        unit = dense.magnitudes(B)
        B = B / unit
        size = np.maximum(dense.column_dots(B, B), 1e-300)
        with serial_blas():
            steps = conjugate_gradients(self._system.apply, self._factor.solve, 0 * B, B)
            *_, (x, residual, *_) = itertools.islice(steps, 2)
        error = np.sqrt(dense.column_dots(residual, residual) / size).max()
        if error > _MAX_RESIDUAL:
            warn(
                f"the solve has a relative residual of {error:.1e}, because K + diag(noise) is "
                "nearly singular; use more noise",
                AccuracyWarning,
            )
        return np.asarray(unit * x).reshape(y.shape)

    def logdet(self) -> float:
        """The natural logarithm of M's determinant.

        Returns
        -------
        float
        """
        return self._factor.logdet()

    def log_likelihood(self, y: Any) -> float:
        """The log density of y under N(0, M). The columns of a matrix y are independent.

        Parameters
        ----------
        y : array-like of shape (m,) or (m, k)

        Returns
        -------
        float
            The log density, summed over the columns of y.
        """
        return self._density(self._whitened(y))

    def log_likelihood_and_grad(self, y: Any) -> Likelihood:
        """:meth:`log_likelihood`, with its gradient in the kernel's parameters and the noise.

        It costs about two factorisations, however many parameters there are, and stores one more
        triangle. Any jitter is held constant. X must be dense, and the kernel must have no
        ``CustomKernel`` among its parts.

        Parameters
        ----------
        y : array-like of shape (m,) or (m, k)

        Returns
        -------
        Likelihood

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> M = rf.factorize([[0.0]], 3 * rf.Gaussian(), noise=1.0)
        >>> found = M.log_likelihood_and_grad([4.0])
        >>> round(found.value, 4), found.d_parameters.round(4) + 0, round(found.d_noise, 4)
        (-3.6121, array([0.   , 1.125]), 0.375)
        """
        system = self._system
        system.kernel._require_gradient("log_likelihood_and_grad", system.X)
        memory.require(
            8 * Triangle.entries(system.m), "the likelihood's gradient", "Use fewer rows."
        )
        with serial_blas():
            value = self._density(z := self._whitened(y))
            a = self._factor.solve_rows(z, transposed=True)
            W = self._factor.copy().invert()
            d_parameters, d_noise = likelihood_gradient(by_columns(system.columns), W, a)
        return Likelihood(
            value, d_parameters, d_noise if self._asked.ndim else float(d_noise.sum())
        )

    def variance(self, X_new: Any) -> Array:
        """The posterior variance of the function, without the noise.

        Parameters
        ----------
        X_new : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q,)
            ``K(x, x) - K(x, X) M^-1 K(X, x)`` for each row x.
        """
        X = self._queries(X_new, "X_new")
        return posterior_variance(self._system.kernel, self._system.columns, self._factor, X)

    def covariance(self, X_new: Any) -> Array:
        """The posterior covariance of the rows, whose diagonal is their :meth:`variance`.

        Parameters
        ----------
        X_new : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q, q)
        """
        X = self._queries(X_new, "X_new")
        require_covariance(X.shape[0], self._system.m)
        with serial_blas():
            return posterior_covariance(self._system.kernel, X, self._features(X))

    def extended(self, X_more: Any, *, noise: Any = None) -> "Factorization":
        """The factorisation with k more rows after the m, in O(m^2 k) time.

        This factorisation stays as it is, and the two share their memory.

        Parameters
        ----------
        X_more : array-like or sparse matrix of shape (k, d)
        noise : float or array-like of shape (k,), optional
            The new rows' noise. By default it is that of the old rows, if that was one number.

        Returns
        -------
        Factorization
            The factorisation of all m + k rows.

        Warns
        -----
        AccuracyWarning
            If the new rows need jitter. Where the old rows need more too, all are factored again.

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> M = rf.factorize([[0.0]], rf.Gaussian(), noise=1.0)
        >>> M.extended([[0.0], [0.0]]).variance([[0.0]]).round(6), M.variance([[0.0]]).round(6)
        (array([0.25]), array([0.5]))
        """
        found = self._extended(self._queries(X_more, "X_more"), noise)
        found._names = self._names
        asked = np.broadcast_to(found._asked, found._system.m)[self._system.m :]
        if (found._system.noise > np.append(self._system.noise, asked)).any():
            _warn_of_jitter(found.jitter)
        return found

    def _extended(self, X_more: Points, noise: Any) -> "Factorization":
        old, k = self._system, X_more.shape[0]
        more, asked = more_noise(self._asked, old.m, noise, k)
        if k == 0:
            return self
        X = old.kernel._own(arrays.stack(old.X, X_more), FLOAT64)
        new = KernelSystem(old.kernel, X[old.m :], np.full(k, more))
        memory.require(16 * k * (old.m + k), f"an extension by {k} rows", "Add fewer.")
        with serial_blas():
            old.kernel._check_definite(X)
            below = self._features(new.X)
            corner = _schur_factor(new, below)
            if corner is None:
                return factored(old.kernel, X, asked)
        system = KernelSystem(old.kernel, X, np.append(old.noise, new.noise))
        return Factorization(system, self._factor.extended(below, corner), asked)

    def _queries(self, X: Any, name: str) -> Points:
        X = self._system.kernel._points(by_name(X, self._names, name), name)
        arrays.check_features(X, name, self._system.X.shape[1], "X")
        return X

    def _features(self, X: Points) -> Array:
        """L^-1 K(., x) for each row x."""
        return self._factor.solve_rows(self._system.columns.gram(X))

    def _whitened(self, y: Any) -> Array:
        """L^-1 y, with a row for each column of y."""
        y = arrays.as_matrix(arrays.as_columns(y, "y", self._system.m, "X"))
        with serial_blas():
            return self._factor.solve_rows(np.array(y.T, FLOAT64, order="C"))

    def _density(self, z: Array) -> float:
        return log_density(dense.dot(z, z), self.logdet(), self._system.m, len(z))


def factorize(X: Any, kernel: Kernel, *, noise: Any) -> Factorization:
    """Factor ``M = K(X, X) + diag(noise)`` in float64, storing one triangle.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    kernel : Kernel
    noise : float or array-like of shape (m,)
        The variance of the noise, for all rows or for each. It must not be negative.

    Returns
    -------
    Factorization

    Warns
    -----
    AccuracyWarning
        If M is singular to working precision and needs jitter. Each row's noise is then raised
        to at least a share of its own ``K(x, x)``. The share is the least power of ten at which the
        factorisation succeeds.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> M = rf.factorize([[0.0]], rf.Gaussian(), noise=1.0)
    >>> M.solve([4.0]).round(6), M.variance([[0.0]]).round(6)
    (array([2.]), array([0.5]))
    """
    names, X = names_of(X), as_kernel(kernel)._points(X, "X")
    if X.shape[0] == 0:
        raise ValueError("X has no rows")
    noise = as_noise(noise, X.shape[0])
    with serial_blas():
        found = factored(kernel, kernel._own(X, FLOAT64), noise)
    found._names = names
    if found.jitter:
        _warn_of_jitter(found.jitter)
    return found


def factored(kernel: Kernel, X: Points, noise: Array) -> Factorization:
    """Factor M with the least jitter that works, and give no warning.

    The result holds X and `noise` themselves, and not copies.
    """
    system = KernelSystem(kernel, X, np.full(X.shape[0], noise))
    system.require_cholesky(
        FLOAT64, 'For the posterior mean alone, use fit_exact with solver="cg".'
    )
    kernel._check_definite(X)
    for raised in jittered_noises(system.noise, system.diagonal):
        system.noise = raised
        factor = system.cholesky()
        if factor and _has_reliable_pivots(factor, system):
            return Factorization(system, factor, noise)
        factor = None  # freed before the next one is made
    raise indefinite("its Cholesky factorisation fails even with jitter")


def _schur_factor(new: KernelSystem, below: Array) -> Triangle | None:
    """The factor of the new rows' Schur complement in M, or None if it needs too much jitter.

    Any jitter is added to `new.noise`.
    """
    schur = new.columns.symmetric_gram()
    dense.matmul(below, below.T, add_to=schur, factor=-1.0)
    for raised in itertools.islice(
        jittered_noises(new.noise, new.diagonal), 1 + _MAX_NEW_ROW_JITTERS
    ):
        new.noise = raised
        factor = Triangle.of(schur + np.diag(new.noise))
        if factor.factor() and _has_reliable_pivots(factor, new):
            return factor
    return None


def _has_reliable_pivots(factor: Triangle, system: KernelSystem) -> bool:
    return bool((factor.diagonal() ** 2 > _MIN_PIVOT * system.diagonal).all())


def _warn_of_jitter(jitter: float) -> None:
    warn(
        f"K + diag(noise) is singular to working precision, as repeated or close rows make "
        f"it with so little noise; a jitter of {jitter:.1e} at most was added to its diagonal",
        AccuracyWarning,
    )


def jittered_noises(noise: Array, diagonal: Array) -> Iterator[Array]:
    """Yield the noise, and then the noise raised to ever higher floors.

    Rounding in a row of K is in proportion to that row's own K(x, x), so the first floors are too.
    The later floors follow the largest K(x, x). They are for a custom kernel whose small entries
    come from cancellation.
    """
    yield noise
    positive = diagonal[diagonal > 0]
    own = np.maximum(diagonal, positive.min() if len(positive) else 1.0)
    for size in (own, own.max()):
        for power in range(_JITTER_STEPS):
            if ((floor := _MIN_PIVOT * 10**power * size) > noise).any():
                yield np.maximum(noise, floor)


def as_noise(noise: Any, m: int) -> Array:
    """Validate and copy the noise, which is one variance or one for each of m rows."""
    values = arrays.as_real(noise, "noise")
    if values.shape not in ((), (m,)):
        raise ValueError(f"noise must be a number or have shape ({m},), got {values.shape}")
    if (values < 0).any():
        place = f"[{np.argmax(values < 0)}]" if values.ndim else ""
        raise ValueError(f"noise must not be negative, but noise{place} is")
    return arrays.frozen(values, FLOAT64)


def more_noise(old: Array, m: int, noise: Any, k: int) -> tuple[Array, Array]:
    """The noise of k new rows that follow m old ones, and the noise of all the rows.

    The noise of all the rows stays one number if it can.
    """
    if noise is None and old.ndim:
        raise ValueError("noise is needed for the new rows, since the old have one value each")
    more = old if noise is None else as_noise(noise, k)
    if old.ndim or more.ndim or more != old:
        return more, np.append(np.full(m, old), np.full(k, more))
    return more, old


def log_density(squares: float, logdet: float, m: int, k: int) -> float:
    """The Gaussian log density of k independent columns y of m rows.

    `squares` is the sum of their y' M^-1 y, and `logdet` is the logarithm of M's determinant.
    """
    return -(squares + k * (logdet + m * math.log(math.tau))) / 2


def by_columns(columns: Columns) -> Contraction:
    """The contraction with the derivatives of the kernel matrix on these columns' centres."""

    def contract(rows: slice, span: slice, G: Array) -> Array:
        sums = columns.block_contract(columns.Z[rows], span, G, ("parameters",))
        return np.asarray(sums.d_parameters)

    return contract


def likelihood_gradient(contract: Contraction, W: Triangle, a: Array) -> tuple[Array, Array]:
    """The log likelihood's gradients in the kernel's parameters and in each row's noise.

    The k rows of `a` are M^-1 y, and the gradient in M is (a'a - k M^-1) / 2. Each tile of one
    triangle of that matrix is formed from W = L^-1, contracted with K's derivatives while it is in
    cache, and dropped.
    """
    k, d_noise = len(a), np.empty(W.n)

    def term(tile: tuple[int, int]) -> Array:
        G, rows, span = W.squared(*tile), W.spans[tile[0]], W.spans[tile[1]]
        if rows != span:
            blas.gemm(a[:, rows].T, a[:, span], G, -1 / k, 1.0)
            return contract(rows, span, G)
        blas.syrk(a[:, rows].T, G, -1 / k)
        diagonal = G.ravel()[:: len(G) + 1]
        diagonal /= 2  # every other entry also stands for its mirror image
        d_noise[rows] = -k * diagonal
        total = None
        for strip in threads.slices(len(G), _STRIP_ROWS):
            start, stop = rows.start + strip.start, rows.start + strip.stop
            part = contract(slice(start, stop), slice(rows.start, stop), G[strip, : strip.stop])
            total = threads.add(total, part)
        return np.asarray(total)

    tiles = [(i, j) for i in range(len(W.bands)) for j in range(i + 1)]
    return -k * threads.add_up(term, tiles), d_noise


def posterior_variance(
    kernel: Kernel,
    columns: Columns,
    factor: Triangle,
    X: Points,
    correction: Callable[[Points, Array], Array] | None = None,
) -> Array:
    """The diagonal of `posterior_covariance`, computed for a block of rows at a time.

    `correction` takes a block's rows and features, as `Posterior.correction` does.
    """
    found = kernel._diagonal(X)

    def adjust(rows: slice) -> None:
        features = factor.solve_rows(columns.gram(X[rows]), inverses=inverses)
        found[rows] -= dense.row_dots(features, features)
        if correction is not None:
            found[rows] += dense.row_dots(more := correction(X[rows], features), more)

    task_rows = int(np.clip(_TASK_WORK / factor.n**2, _MIN_TASK_ROWS, _MAX_TASK_ROWS))
    tasks = threads.slices(X.shape[0], task_rows)
    with serial_blas():
        inverses = factor.block_inverses() if X.shape[0] > 2 * factor.height else None
        threads.run(adjust, tasks, parallel=columns.parallel)
    return np.maximum(found, 0)


def variance_gradient(
    kernel: Kernel, columns: Columns, factor: Triangle, X: Array, by_features: Array
) -> Array:
    """The gradient of the variance in each row, through K(x, x) and the features.

    `by_features` is half of its gradient in the features, and is overwritten.
    """
    gradient = columns.contract(X, factor.solve_rows(by_features, transposed=True), ["rows"]).d_rows
    gradient *= 2
    return np.asarray(
        gradient if math.isfinite(kernel._diagonal_bound) else gradient + diagonal_slopes(kernel, X)
    )


def std_gradient(variance: Array, gradient: Array) -> Array:
    """The gradient of the root of a variance. It is taken to be 0 where the variance is."""
    return np.asarray(gradient / (2 * np.sqrt(np.where(variance > 0, variance, np.inf)))[:, None])


def require_covariance(q: int, features: int) -> None:
    advice = "Ask for fewer rows, or for their variances alone."
    memory.require(8 * q * (q + features), f"the covariance of {q} rows", advice)


def posterior_covariance(
    kernel: Kernel, X: Points, features: Array, correction: Array | None = None
) -> Array:
    """K(X, X) - features features' + correction correction', with no negative variance."""
    C = kernel._columns(X).symmetric_gram()
    dense.add_squares(features.T, C, -1.0)
    if correction is not None:
        dense.add_squares(correction.T, C)
    np.fill_diagonal(C, np.maximum(C.diagonal(), 0))
    return dense.mirror(C)
