"""The eigenvalues and eigenfunctions of a kernel on a sample: its empirical Mercer expansion.

They come from a full eigendecomposition of the weighted Gram matrix. The eigenfunctions reach other
points by the Nyström extension.
"""

from typing import Any

import numpy as np

from .._linalg import dense
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import arrays, memory
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import Names, names_of
from .._runtime.scalars import as_count, as_number
from .._solvers.exact.path import MAX_ROWS
from ..bounds._inputs import WeightedRows, as_numbers, unwrap
from ..kernels import Kernel
from ..kernels._base import EIGENVALUE_TOLERANCE, as_kernel, indefinite


class MercerSpectrum:
    """``K(x, z) = sum_k eigenvalues[k] phi_k(x) phi_k(z)`` on a sample.

    Made by :func:`mercer_spectrum`.

    Attributes
    ----------
    eigenvalues : ndarray
        One for each row of positive weight, descending. Those lost in rounding are 0.
    rank : int
        The number of positive eigenvalues.
    """

    __module__ = "rkhs_fast.theory"

    def __init__(
        self, kernel: Kernel, X: Points, eigenvalues: Array, scaled: Array, names: Names = None
    ) -> None:
        self._kernel, self._X, self._scaled, self._names = kernel, X, scaled, names
        self.eigenvalues = arrays.frozen(eigenvalues)
        self.rank = int(np.count_nonzero(eigenvalues))

    def eigenfunctions(self, count: int) -> KernelModel:
        """The leading phi_k, as the outputs of one model, which can be evaluated anywhere.

        They are orthonormal in the weighted mean over the rows, and ``|phi_k|^2`` in the RKHS is
        ``1 / eigenvalues[k]``.

        Parameters
        ----------
        count : int
            The number of eigenfunctions, from 1 to ``rank``.

        Returns
        -------
        KernelModel
            It has `count` outputs.
        """
        if as_count(count, "count") > self.rank:
            raise ValueError(f"count must be at most the rank, {self.rank}, got {count}")
        weights = self._scaled[:, :count] / self.eigenvalues[:count]
        return KernelModel(self._kernel, self._X, weights, feature_names=self._names)

    def effective_dimension(self, reg: Any) -> Any:
        """The effective dimension, ``sum_k eigenvalues[k] / (eigenvalues[k] + reg)``.

        Parameters
        ----------
        reg : float or array-like
            The weight of the penalty. It must not be negative.

        Returns
        -------
        float or ndarray
            It has the shape of `reg`.
        """
        values = self.eigenvalues[: self.rank]
        return unwrap((values / (values + as_numbers(reg, "reg", at_least=0)[..., None])).sum(-1))


def mercer_spectrum(X: Any, kernel: Kernel, *, sample_weight: Any = None) -> MercerSpectrum:
    """Decompose the operator ``f -> sum_i p_i K(., x_i) f(x_i)``, in time cubic in the rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    kernel : Kernel
    sample_weight : array-like of shape (m,), optional

    Returns
    -------
    MercerSpectrum

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.theory.mercer_spectrum([[0.0], [0.0], [0.0], [99.0]], rf.Gaussian()).eigenvalues
    array([0.75, 0.25, 0.  , 0.  ])
    """
    sample = WeightedRows.of_inputs(X, kernel, sample_weight)
    _check_size(sample.m)
    with serial_blas():
        values, vectors = dense.eigh(sample.weighted_gram())
    if values[0] < -EIGENVALUE_TOLERANCE * np.abs(values).max():
        raise indefinite(f"its weighted Gram matrix has the eigenvalue {values[0]:.3g}")
    values[values <= 4 * np.sqrt(sample.m) * np.finfo(float).eps * values[-1]] = 0
    vectors *= np.sqrt(sample.p)[:, None]
    own = kernel._own(sample.X, arrays.FLOAT64)
    return MercerSpectrum(kernel, own, values[::-1], vectors[:, ::-1], names_of(X))


def effective_dimension(X: Any, kernel: Kernel, *, reg: Any, sample_weight: Any = None) -> Any:
    """The degrees of freedom of the exact square-loss fit: the trace of its hat matrix.

    It is roughly the number of eigenvalues of :func:`mercer_spectrum` that exceed `reg`.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    kernel : Kernel
    reg : float or array-like
        The weight of the penalty. It must not be negative.
    sample_weight : array-like of shape (m,), optional

    Returns
    -------
    float or ndarray
        It has the shape of `reg`.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> round(rf.theory.effective_dimension([[0.0], [99.0]], rf.Gaussian(), reg=0.5), 6)
    1.0
    """
    reg = as_numbers(reg, "reg", at_least=0)
    return mercer_spectrum(X, kernel, sample_weight=sample_weight).effective_dimension(reg)


def check_positive_semidefinite(kernel: Kernel, X: Any, *, tol: float = 1e-10) -> float:
    """Check a kernel on all the rows of X, and return its Gram matrix's smallest eigenvalue.

    A kernel that passes may still be indefinite on other points.

    Parameters
    ----------
    kernel : Kernel
    X : array-like or sparse matrix of shape (m, d)
    tol : float
        How far below zero an eigenvalue may lie, relative to the largest in size. A kernel that
        is computed in float32 needs about 1e-6.

    Returns
    -------
    float
        The smallest eigenvalue.

    Raises
    ------
    ValueError
        If the matrix is asymmetric or has an eigenvalue further below zero than `tol` allows.

    Examples
    --------
    >>> import numpy as np, rkhs_fast as rf
    >>> growing = rf.CustomKernel(lambda A, B: np.exp((A - B.T) ** 2))
    >>> rf.theory.check_positive_semidefinite(growing, [[0.0], [1.0]])
    Traceback (most recent call last):
    ValueError: the kernel is not positive semidefinite: its Gram matrix has the eigenvalue -1.72
    """
    tol, X = as_number(tol, "tol", at_least=0), as_kernel(kernel)._points(X, "X")
    if X.shape[0] == 0:
        raise ValueError("X has no rows")
    _check_size(X.shape[0])
    with serial_blas():
        values, _ = dense.eigh(kernel._columns(X).symmetric_gram())
    if values[0] < -tol * np.abs(values).max():
        raise ValueError(
            "the kernel is not positive semidefinite: its Gram matrix has the eigenvalue "
            f"{values[0]:.3g}"
        )
    return float(values[0])


def _check_size(m: int) -> None:
    alternative = "Pass a random sample of the rows."
    memory.require(24 * m * m, f"the eigenvalues of {m} rows", alternative)
    if m > MAX_ROWS:
        raise MemoryError(
            f"a full decomposition takes at most {MAX_ROWS} rows, but X has {m}. {alternative}"
        )
