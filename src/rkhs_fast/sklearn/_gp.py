"""A drop-in for scikit-learn's `GaussianProcessRegressor` that computes with the native kernels."""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
from sklearn import clone, config_context, gaussian_process
from sklearn.utils.validation import validate_data

from .._gp.factorization import (
    Contraction,
    by_columns,
    likelihood_gradient,
    log_density,
    posterior_covariance,
    posterior_variance,
    require_covariance,
    std_gradient,
    variance_gradient,
)
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._native.types import Array
from .._runtime import arrays
from .._runtime.arrays import FLOAT64
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import by_name
from .._solvers.exact.system import KernelSystem
from ..kernels import Kernel
from ._base import Named, all_or_nothing
from ._gp_kernels import GPKernel, Translation, translate
from ._saving import Saved


class GaussianProcessRegressor(Named, Saved, gaussian_process.GaussianProcessRegressor):  # type: ignore[misc]
    """A drop-in for :class:`sklearn.gaussian_process.GaussianProcessRegressor`.

    It has the same parameters, kernels, optimizer and attributes. The likelihood, its gradient and
    the predictions are computed natively for sums and products of ``ConstantKernel``, ``RBF``,
    ``Matern`` of order 0.5, 1.5, 2.5 or infinity, ``RationalQuadratic``, ``DotProduct`` and its
    whole powers, and ``ExpSineSquared`` of one feature, plus any ``WhiteKernel`` terms. Another
    kernel computes its own matrices, and only the likelihood's solve is this library's.

    Parameters
    ----------
    kernel : sklearn.gaussian_process.kernels.Kernel or Kernel, optional
        The prior covariance. For one of this library's, ``kernel_`` is a :class:`GPKernel`.
    alpha : float or ndarray of shape (m,)
        The noise variance, which is added to the diagonal of the kernel matrix.
    optimizer : "fmin_l_bfgs_b", callable or None
        How the likelihood is maximised. None keeps the kernel's parameters as they are.
    n_restarts_optimizer : int
        The number of further runs of the optimizer, from random parameters within their bounds.
    normalize_y : bool
        Whether each output is scaled to a mean of 0 and a variance of 1 for the fit.
    copy_X_train : bool
        Whether the estimator keeps a copy of the training data, rather than a reference.
    n_targets : int, optional
        The number of outputs, for predictions from the prior before any fit.
    random_state : int, numpy.random.RandomState or None
        It seeds the restarts.

    Examples
    --------
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> gp = GaussianProcessRegressor(RBF(1.0, "fixed"), alpha=1.0).fit([[0.0]], [4.0])
    >>> mean, std = gp.predict([[0.0]], return_std=True)
    >>> mean.round(4), std.round(4)
    (array([2.]), array([0.7071]))
    """

    __module__ = "rkhs_fast.sklearn"

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        """Learn the kernel's parameters, and condition the process on the data.

        Parameters
        ----------
        X : array-like of shape (m, d)
        y : array-like of shape (m,) or (m, k)

        Returns
        -------
        self
        """
        X = arrays.as_array(X, "X") if arrays.is_lazy(X) else X  # this raises for Dask data
        given = self.get_params(deep=False)["kernel"]
        self.kernel = self._their_kernel()
        with config_context(assume_finite=False):  # the native code would make numbers of NaN
            super().fit(self._matched(X, y, reset=True), y)
        self.kernel = given
        self.L_: Array = arrays.clean(self.L_)  # in C order, as `predict` needs it
        return self

    def _their_kernel(self) -> Any:
        return GPKernel(self.kernel) if isinstance(self.kernel, Kernel) else self.kernel

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        return_mean_grad: bool = False,
        return_std_grad: bool = False,
    ) -> Any:
        """Predict the posterior mean, and if asked its standard deviation or its covariance.

        Parameters
        ----------
        X : array-like of shape (q, d)
        return_std : bool
            Whether to return ``std`` too.
        return_cov : bool
            Whether to return ``cov`` too. At most one of the two may be true.
        return_mean_grad, return_std_grad : bool
            Whether to return the gradients of the mean and of ``std`` too, as scikit-optimize asks
            for them. They need a fit to one output, with a kernel that is computed natively.

        Returns
        -------
        mean : ndarray of shape (q,) or (q, k)
        std : ndarray of shape (q,) or (q, k)
            Only with ``return_std``.
        cov : ndarray of shape (q, q) or (q, q, k)
            Only with ``return_cov``.
        mean_grad, std_grad : ndarray of shape (q, d), or (d,) for a single row
            Only with ``return_mean_grad`` and ``return_std_grad``.
        """
        X = self._matched(arrays.as_array(X, "X") if arrays.is_lazy(X) else X, reset=False)
        ours = translate(self.kernel_, self.X_train_) if hasattr(self, "L_") else None
        if return_mean_grad or return_std_grad:
            if (
                ours is None
                or return_cov
                or (return_std_grad and not return_std)
                or self.alpha_.size > len(self.L_)
            ):
                raise ValueError(
                    "gradients need a fit to one output with a kernel that is computed natively, "
                    "and no return_cov; return_std_grad also needs return_std"
                )
            with config_context(assume_finite=False), serial_blas():
                found = self._with_gradients(
                    ours, arrays.clean(validate_data(self, X, reset=False))
                )
            return tuple(
                itertools.compress(found, [True, return_std, return_mean_grad, return_std_grad])
            )
        if isinstance(self.kernel, Kernel) and not hasattr(self, "L_"):
            return (
                clone(self)
                .set_params(kernel=self._their_kernel())
                .predict(X, return_std, return_cov)
            )
        with config_context(assume_finite=False):
            if ours is None or (return_std and return_cov):
                return super().predict(X, return_std, return_cov)
            X = validate_data(self, X, reset=False)
        columns, units = ours.kernel._columns(self.X_train_), np.ravel(self._y_train_std)
        f = columns.product(X, arrays.clean(arrays.as_matrix(self.alpha_)))
        mean = _squeezed(f * units + self._y_train_mean)
        if not (return_std or return_cov):
            return mean
        factor = Triangle.of(arrays.clean(self.L_))
        if return_std:
            deviations = np.sqrt(posterior_variance(ours.kernel, columns, factor, X) + ours.white)
            return mean, _squeezed(np.multiply.outer(deviations, units))
        require_covariance(len(X), factor.n + len(X) * len(units))
        with serial_blas():
            C = posterior_covariance(ours.kernel, X, factor.solve_rows(columns.gram(X)))
        C.flat[:: len(X) + 1] += ours.white
        return mean, _squeezed(np.multiply.outer(C, units**2))

    def _with_gradients(self, ours: Translation, X: Array) -> tuple[Array, ...]:
        """The mean and the standard deviation, and then their gradients."""
        columns, unit = ours.kernel._columns(self.X_train_), float(np.ravel(self._y_train_std)[0])
        factor, weights = (
            Triangle.of(arrays.clean(self.L_)),
            arrays.clean(arrays.as_matrix(self.alpha_)),
        )
        mean = unit * columns.product(X, weights)[:, 0] + np.ravel(self._y_train_mean)
        mean_slopes = unit * columns.pairing(X, np.ones((len(X), 1)), weights, ["rows"]).d_rows
        features = factor.solve_rows(columns.gram(X))
        variance = (
            np.maximum(ours.kernel._diagonal(X) - dense.row_dots(features, features), 0)
            + ours.white
        )
        slopes = unit * std_gradient(
            variance, variance_gradient(ours.kernel, columns, factor, X, -features)
        )
        rows = 0 if len(X) == 1 else slice(None)
        return mean, unit * np.sqrt(variance), mean_slopes[rows], slopes[rows]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted R^2, as a mean over the outputs.

        Parameters
        ----------
        X : array-like of shape (q, d)
        y : array-like of shape (q,) or (q, k)
            The columns of a frame are matched by name with those of the fit.
        sample_weight : array-like of shape (q,), optional

        Returns
        -------
        float
        """
        return float(super().score(X, by_name(y, self._target_names, "y"), sample_weight))

    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """The log marginal likelihood of the training data, and if asked its gradient.

        Parameters
        ----------
        theta : array-like of shape (n_parameters,), optional
            The logarithms of the kernel's free parameters. By default, those of the fit.
        eval_gradient : bool
            Whether to return ``gradient`` too. It needs ``theta``.
        clone_kernel : bool
            If false, ``kernel_`` is set to ``theta``.

        Returns
        -------
        value : float
            It is minus infinity if the kernel matrix is not positive definite.
        gradient : ndarray of shape (n_parameters,)
            Only with ``eval_gradient``. The gradient in ``theta``.
        """
        if theta is None:
            return super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        ours = translate(self.kernel_, self.X_train_, np.ravel(theta).astype(FLOAT64))
        if not clone_kernel:
            self.kernel_.theta = theta
        if ours is not None:
            found = self._native_likelihood(ours, eval_gradient)
        else:
            kernel = self.kernel_.clone_with_theta(theta) if clone_kernel else self.kernel_
            found = self._likelihood_from_matrices(kernel, eval_gradient)
        value, slopes = found or (-math.inf, np.zeros_like(theta))
        return (value, slopes) if eval_gradient else value

    def _native_likelihood(self, ours: Translation, slopes: bool) -> tuple[float, Any] | None:
        noise = np.full(len(self.X_train_), ours.white + self.alpha, FLOAT64)
        system = KernelSystem(ours.kernel, self.X_train_, noise)
        system.require_cholesky(FLOAT64, "Use rkhs_fast.fit_gp with n_units.")
        with serial_blas():
            if (factor := system.cholesky()) is None:
                return None
            value, found = self._likelihood(factor, by_columns(system.columns) if slopes else None)
            return value, found and found[0] @ ours.d_parameters + found[1].sum() * ours.d_white

    def _likelihood_from_matrices(self, kernel: Any, slopes: bool) -> tuple[float, Any] | None:
        X = self.X_train_
        K, dK = kernel(X, eval_gradient=True) if slopes else (kernel(X), np.empty(0))
        K = np.array(K, FLOAT64, order="C")
        K.flat[:: len(K) + 1] += self.alpha

        def contract(rows: slice, span: slice, G: Array) -> Array:
            return np.asarray(np.einsum("ij,ijk->k", G, dK[rows, span]))

        with serial_blas():
            if not (factor := Triangle.of(K)).factor():
                return None
            value, found = self._likelihood(factor, contract if slopes else None)
            return value, found and found[0]

    def _likelihood(
        self, factor: Triangle, contract: Contraction | None
    ) -> tuple[float, tuple[Array, Array] | None]:
        z = factor.solve_rows(np.array(arrays.as_matrix(self.y_train_).T, FLOAT64, order="C"))
        value = np.float64(log_density(dense.dot(z, z), factor.logdet(), factor.n, len(z)))
        if contract is None:
            return value, None
        a = factor.solve_rows(z, transposed=True)
        return value, likelihood_gradient(contract, factor.invert(), a)

    def _constrained_optimization(self, obj_func: Any, initial_theta: Any, bounds: Any) -> Any:
        # BLAS's idle threads would spin against ours after each of the optimizer's own calls.
        native = self.optimizer == "fmin_l_bfgs_b" and translate(self.kernel_, self.X_train_)
        function = _finite(obj_func) if self.optimizer == "fmin_l_bfgs_b" else obj_func
        with serial_blas() if native else nullcontext():
            return super()._constrained_optimization(function, initial_theta, bounds)


def _finite(function: Callable[[Array], tuple[float, Array]]) -> Callable[[Array], Any]:
    """The function with each infinite value replaced by one well above its first value.

    L-BFGS-B stops at an infinite value, but backtracks from a large finite one.
    """
    first: list[float] = []

    def bounded(theta: Array) -> tuple[float, Array]:
        value, slopes = function(theta)
        if not first:
            first.append(value)
        return value if math.isfinite(value) else first[0] + abs(first[0]) + 1, slopes

    return bounded


def _squeezed(array: Array) -> Array:
    """Without the axis of the outputs, if there is only one."""
    return array[..., 0] if array.shape[-1] == 1 else array
