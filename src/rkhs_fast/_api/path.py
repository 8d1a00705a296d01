"""`reg_path`, the regularisation path of the square loss.

One eigendecomposition gives the model and its exact leave-one-out error at every reg.
"""

from typing import Any

import numpy as np

from .._data import Problem, Settings, Solution
from .._data.polynomials import detrended
from .._data.problem import UNCHOSEN_REG
from .._data.validation import as_problem
from .._model import KernelModel
from .._native.types import Array
from .._runtime import arrays
from .._runtime.blas_limit import serial_blas
from .._runtime.scalars import as_number
from .._solvers.exact.path import ExactPath
from .._solvers.exact.solve import solve_exact
from .._solvers.reg_grid import least_error_reg
from .._solvers.weights.path import Spectrum
from .._solvers.weights.solve import solve_weights
from ..kernels import Kernel
from .running import as_centers, run_solver, with_origin

#: Below this share of the kernel's mean diagonal, reg is too near the rounding error of the
#: eigenvalues, so the model is solved for afresh.
_MIN_RELATIVE_REG = 1e-9


class RegPath:
    """The square-loss models of one data set at every reg, made by :func:`reg_path`.

    Attributes
    ----------
    regs : ndarray of shape (r,)
        The grid of values that was given.
    loo_error : ndarray of shape (r,) or (r, k)
        The weighted mean square error of predicting each row from a fit, at the same reg, to the
        other rows. It is ``inf`` where some row is fitted so exactly that rounding hides it.
    best_reg : float
        The value in ``regs`` with the least error, summed over outputs.
    """

    __module__ = "rkhs_fast"

    def __init__(self, problem: Problem, path: ExactPath | Spectrum, regs: Array) -> None:
        self._problem, self._path = problem, path
        errors = path.loo_error(regs)
        self.regs = regs
        self.loo_error = arrays.frozen(errors.reshape(len(regs), *problem.outputs))
        self.best_reg = least_error_reg(regs, errors)

    def model(self, reg: float | None = None) -> KernelModel:
        """The model at any reg, without another eigendecomposition.

        Parameters
        ----------
        reg : float, optional
            It need not be in ``regs``. The default is ``best_reg``.

        Returns
        -------
        KernelModel
        """
        reg = self.best_reg if reg is None else as_number(reg, "reg", at_least=0)
        problem, path = self._problem.but(reg=reg), self._path

        def solve(problem: Problem, settings: Settings) -> Solution:
            if reg >= _MIN_RELATIVE_REG * path.scale:
                return path.solution(reg)
            if isinstance(path, ExactPath):
                return solve_exact(problem, settings)
            return solve_weights(problem, path.centers, settings)

        return run_solver(problem, solve)


def reg_path(
    X: Any,
    y: Any,
    kernel: Kernel,
    regs: Any,
    *,
    centers: Any = None,
    sample_weight: Any = None,
    intercept: bool = False,
    trend: int | str = "auto",
) -> RegPath:
    """Exact leave-one-out errors of the square loss for a whole grid, from one decomposition.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel
    regs : array-like of shape (r,)
        Positive values of ``reg``.
    centers : array-like of shape (n, d), optional
        Fixed centres, at a cost of O(m n^2). By default the exact model, at O(m^3).
    sample_weight : array-like of shape (m,), optional
    intercept : bool
        Whether to fit an intercept, which is not penalised. Without ``centers``, a ``Linear`` term
        then gets an origin as in :func:`fit_exact`.
    trend : int or "auto"
        The degree of a polynomial that is not penalised, as in :func:`fit_exact`.

    Returns
    -------
    RegPath
        The errors and the best reg. It can also give the model at any reg.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X = np.linspace(0, 6, 30)[:, None]
    >>> rf.reg_path(X, np.sin(X[:, 0]), rf.Gaussian(), [1e-6, 1e-3, 1.0]).best_reg
    1e-06
    """
    grid = arrays.frozen(arrays.as_real(regs, "regs"), np.float64)
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"regs must be a vector of at least one value, got shape {grid.shape}")
    if grid.min() <= 0:
        raise ValueError(f"regs must be positive, but regs[{grid.argmin()}] is {grid.min():g}")
    problem = as_problem(
        X,
        y,
        kernel,
        reg=UNCHOSEN_REG,
        sample_weight=sample_weight,
        intercept=intercept,
        trend=trend,
        keep=True,
        needs_all="reg_path without centers" if centers is None else None,
    )
    with serial_blas():
        problem = detrended(problem)
        if centers is None:
            problem = with_origin(problem)
            return RegPath(problem, ExactPath(problem), grid)
        return RegPath(problem, Spectrum(problem, as_centers(centers, problem, fitting=True)), grid)
