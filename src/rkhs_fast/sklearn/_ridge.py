"""A drop-in for scikit-learn's `KernelRidge`, with its named kernels translated into ours."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import kernel_ridge
from sklearn.metrics.pairwise import pairwise_kernels

from .._api.exact import fit_exact
from .._api.outputs import OutputPart, joined
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import arrays, memory, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import is_dense, narrowed, stack
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import by_name
from ..kernels import CustomKernel, Gaussian, Kernel, LaplacianL1, Linear, Polynomial
from ._base import Estimator, all_or_nothing, as_weights

#: K may be asymmetric by this share of its largest entry, which admits a K computed in float32.
_MAX_ASYMMETRY = 1e-4
#: The symmetry is checked this many rows at a time, so that K is not copied.
_BLOCK_ROWS = 256
#: A reg or a squared pivot below this share of K's diagonal is mostly rounding.
_ROUNDING_SHARE = 1e-12


class KernelRidge(Estimator, kernel_ridge.KernelRidge):  # type: ignore[misc]
    """A drop-in for :class:`sklearn.kernel_ridge.KernelRidge`.

    It minimises ``sum_i sample_weight_i (y_i - f(x_i))^2 + alpha |f|^2``, with no intercept.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,)
        The penalty beside the *summed* square error.
    kernel : str, callable or Kernel
        "linear", "rbf", "laplacian", "poly" with a whole ``degree`` and ``coef0 >= 0``, and this
        library's kernel objects go to :func:`rkhs_fast.fit_exact`. For the others, scikit-learn
        computes the whole matrix.
    gamma, degree, coef0, kernel_params
        As in scikit-learn.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_targets)
    X_fit_ : ndarray or sparse matrix
    model_ : KernelModel or None
        What ``predict`` evaluates. None if the kernel is "precomputed".
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a data frame.

    Examples
    --------
    >>> ridge = KernelRidge(alpha=1.0).fit([[1.0], [2.0]], [1.0, 2.0])
    >>> ridge.predict([[6.0]]).round(6)
    array([5.])
    """

    __module__ = "rkhs_fast.sklearn"

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, d)
            With "precomputed", X is the kernel matrix, of shape (m, m).
        y : array-like of shape (m,) or (m, k)
        sample_weight : float or array-like of shape (m,), optional
            Each row's factor in the summed square error.

        Returns
        -------
        self
        """
        self._validate_params()
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        y, weight = arrays.as_real(y, "y"), as_weights(sample_weight, X.shape[0])
        precomputed = self.kernel == "precomputed"
        kernel = ridge_kernel(self)
        if kernel is not None:
            model, dual = self._solve(kernel, X, y, weight)
        else:
            dual, model = self._solve_stored(X, y, weight), None
            if not precomputed:
                model = KernelModel(CustomKernel(PairwiseKernel.of(self)), X, dual)
        self.dual_coef_ = dual.astype(arrays.precision(X, y), copy=False)
        self.X_fit_ = X if precomputed else X.copy()
        self.model_ = model and model._named(self._feature_names, self._target_names)
        return self

    def predict(self, X: Any) -> Array:
        """Predict y at each row of X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            With "precomputed", X holds kernel values against the training rows, of shape (q, m).

        Returns
        -------
        ndarray of shape (q,) or (q, k)
        """
        X = self._queries(X)
        if self.model_ is None:
            return np.asarray(arrays.as_points(X, "X") @ self.dual_coef_)
        return self.model_.predict(X).astype(arrays.precision(X, self.dual_coef_), copy=False)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted R^2, as a mean over the outputs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            As in ``predict``.
        y : array-like of shape (q,) or (q, k)
            The columns of a frame are matched by name with those of the fit.
        sample_weight : array-like of shape (q,), optional

        Returns
        -------
        float
        """
        return float(super().score(X, by_name(y, self._target_names, "y"), sample_weight))

    def _penalties(self, k: int) -> list[tuple[float, Array]]:
        """Each distinct alpha, with the targets that have it."""
        alpha = np.atleast_1d(arrays.as_real(self.alpha, "alpha"))
        values = np.unique(alpha).tolist()
        if alpha.ndim > 1 or (len(values) != 1 and len(alpha) != k):
            raise ValueError(f"alpha must be a number or one per target, {k}, got {alpha.shape}")
        if values[0] < 0:
            raise ValueError(f"alpha must not be negative, got {values[0]}")
        if len(values) == 1:
            return [(values[0], np.arange(k))]
        return [(value, np.flatnonzero(alpha == value)) for value in values]

    def _solve(
        self, kernel: Kernel, X: Points, y: Array, weight: Array | None
    ) -> tuple[KernelModel | None, Array]:
        Y, total = arrays.as_matrix(y), len(y) if weight is None else weight.sum()
        penalties, dual, parts = self._penalties(Y.shape[1]), np.empty(Y.shape), []
        for alpha, outputs in penalties:
            targets = y if len(penalties) == 1 else Y[:, outputs]
            model = fit_exact(X, targets, kernel, reg=alpha / total, sample_weight=weight)
            dual[:, outputs] = _on_every_row(model, X, Y[:, outputs], weight)
            parts.append(OutputPart.of(model, outputs))
        if len(parts) > 1:
            model = joined(kernel, X, parts, Y.shape[1])
        return model, dual.reshape(y.shape)

    def _solve_stored(self, X: Points, y: Array, weight: Array | None) -> Array:
        """The coefficients for a kernel that is not built in, from its whole stored matrix."""
        m, Y = len(y), arrays.as_matrix(y)
        if self.kernel != "precomputed":
            memory.require(16 * m * m, f"the kernel matrix of {m} rows", "Use a built-in kernel.")
            K = arrays.as_real(PairwiseKernel.of(self)(X), "the kernel matrix")
        elif X.shape != (m, m):
            raise ValueError(f"a precomputed kernel must be a square matrix, got shape {X.shape}")
        else:
            K = X if arrays.is_dense(X) else X.toarray()
        _check_symmetric(K)
        dual = np.empty(Y.shape)
        for alpha, outputs in self._penalties(Y.shape[1]):
            weights = np.ones(m) if weight is None else weight
            dual[:, outputs] = _solve_matrix(K, arrays.clean(Y[:, outputs]), alpha, weights)
        return dual.reshape(y.shape)


def _on_every_row(model: KernelModel, X: Points, Y: Array, weight: Array | None) -> Array:
    """A coefficient for every row, as scikit-learn has, though the model may have fewer centres."""
    assert model.info is not None
    p = np.full(len(Y), 1 / len(Y)) if weight is None else weight / weight.sum()
    if model.n_units < np.count_nonzero(p):
        X = model.kernel._points(X, "X")
        # The coefficients are residuals over reg, unless the residuals are mere rounding.
        if model.info.reg > _ROUNDING_SHARE * np.einsum("i,i", p, model.kernel._diagonal(X)):
            residuals = Y - arrays.as_matrix(model.predict(X))
            return np.asarray(p[:, None] * residuals / model.info.reg)
    dual = np.zeros(Y.shape)
    dual[model.info.center_indices] = arrays.as_matrix(model.weights)
    return dual


def _check_symmetric(K: Array) -> None:
    tolerance = _MAX_ASYMMETRY * max(float(K.max()), -float(K.min()))
    for rows in threads.slices(len(K), _BLOCK_ROWS):
        gaps = np.abs(np.subtract(K[rows], K[:, rows].T, dtype=np.float64))
        if gaps.max() > tolerance:
            i, j = np.argwhere(gaps > tolerance)[0] + (rows.start, 0)
            raise ValueError(
                f"the kernel matrix is not symmetric: K[{i}, {j}] is {K[i, j]:.9g}, but "
                f"K[{j}, {i}] is {K[j, i]:.9g}"
            )


def _solve_matrix(K: Array, y: Array, alpha: float, weight: Array) -> Array:
    """Solve (K + diag(alpha / weight)) c = y for c.

    If that matrix is not positive definite, c is the least-squares solution of least norm.
    """
    m, root = len(K), np.sqrt(weight)[:, None]

    def matrix(copies: int) -> Array:
        memory.require(8 * copies * m * m, f"solving for {m} rows", "Use a built-in kernel.")
        M = np.multiply(K, root, order="C")
        M *= root.T
        M.flat[:: m + 1] += alpha
        return M

    with serial_blas():
        M = matrix(1)
        floor, factor = _ROUNDING_SHARE * M.diagonal(), Triangle.of(M)
        if factor.factor() and (factor.diagonal() ** 2 > floor).all():
            return np.asarray(root * factor.solve(root * y))
        del M, factor
        warn(
            f"Singular matrix in solving dual problem: at alpha={alpha:g} the kernel matrix is not "
            "positive definite. Using the least-squares solution instead.",
            AccuracyWarning,
        )
        values, U = dense.eigh(matrix(3))
        kept = np.abs(values) > m * np.finfo(float).eps * np.abs(values).max()
        gain = np.divide(1, values, out=np.zeros(m), where=kept)
        return np.asarray(root * dense.matmul(U, gain[:, None] * dense.matmul(U.T, root * y)))


def built_in(kernel: Any, gamma: float, degree: float, coef0: float) -> Kernel | None:
    """Our kernel with the same values as one of scikit-learn's named kernels, if there is one."""
    if isinstance(kernel, Kernel):
        return kernel
    if kernel == "linear":
        return Linear()
    if not 1e-200 < gamma < 1e200:
        return None
    if kernel == "rbf":
        return Gaussian.from_gamma(gamma)
    if kernel == "laplacian":
        return LaplacianL1(1 / gamma)
    if kernel in ("poly", "polynomial") and degree in range(1, 1001) and coef0 >= 0:
        return Polynomial(1 / math.sqrt(gamma), degree=int(degree), offset=coef0)
    return None


@dataclass(frozen=True)
class PairwiseKernel:
    """``pairwise_kernels`` in float64, as the function of a CustomKernel."""

    __module__ = "rkhs_fast.sklearn"

    metric: Any
    params: dict[str, Any]

    @classmethod
    def of(cls, ridge: Any) -> "PairwiseKernel":
        if callable(ridge.kernel):
            return cls(ridge.kernel, dict(ridge.kernel_params or {}))
        params = {"gamma": ridge.gamma, "degree": ridge.degree, "coef0": ridge.coef0}
        return cls(ridge.kernel, {name: v for name, v in params.items() if v is not None})

    def __call__(self, A: Points, B: Points | None = None) -> Array:
        # Copies, because some of scikit-learn's kernels refuse read-only arrays.
        A, B = A.astype(np.float64), None if B is None else B.astype(np.float64)
        params = self.params
        if isinstance(self.metric, str) and not (is_dense(A) or (B is not None and is_dense(B))):
            # scikit-learn's sparse products take memory for every feature, used or not.
            params, count = {"gamma": 1 / A.shape[1]} | params, A.shape[0]
            both = narrowed(stack(A, A[:0] if B is None else B))[1]
            A, B = both[:count], None if B is None else both[count:]
        K = pairwise_kernels(A, B, metric=self.metric, filter_params=True, **params)
        return np.asarray(K)


def ridge_kernel(ridge: Any) -> Kernel | None:
    """The built-in kernel of a KernelRidge, ours or scikit-learn's, that has seen its data."""
    gamma = 1 / ridge.n_features_in_ if ridge.gamma is None else ridge.gamma
    return built_in(ridge.kernel, gamma, ridge.degree, ridge.coef0)
