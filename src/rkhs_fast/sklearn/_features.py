"""`KernelFeatures`, a transformer for the Nystrom method (Williams and Seeger, 2001)."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from .._api.running import as_centers
from .._centers.selection import select_centers
from .._data import Monitor, Rows, Settings
from .._data.validation import as_problem
from .._linalg import dense
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import arrays, memory
from .._runtime.blas_limit import serial_blas
from .._runtime.scalars import as_choice, as_count, as_generator
from .._selection.records import draw_records, radius
from ..kernels import Gaussian, Kernel
from ..kernels._base import as_kernel, indefinite
from ._base import Estimator, all_or_nothing, as_weights

_METHODS = ("pivoted", "kmeans", "uniform", "greedy")
#: The width of the default kernel is measured on this many rows.
_SAMPLE_ROWS = 10000


class KernelFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):  # type: ignore[misc]
    """Features whose dot products approximate a kernel, as ``Nystroem``'s do.

    They are ``K(X, centers) K(centers, centers)^-1/2``.

    Parameters
    ----------
    kernel : Kernel, optional
        By default a Gaussian with ``gamma`` = 1 / (the sum of the features' variances).
    n_units : int
        The number of centres, and of features; fewer if X has fewer distinct rows.
    centers : str or array-like of shape (n, d)
        "pivoted", "kmeans", "uniform" or "greedy", which needs y; or the centres themselves, in
        which case ``n_units`` is not used.
    random_state : int, numpy.random.Generator or None
        It seeds the choice of the centres.

    Attributes
    ----------
    kernel_ : Kernel
    components_ : ndarray or sparse matrix of shape (n, d)
        The centres.
    component_indices_ : ndarray of shape (n,) or None
        Their rows in X, unless they were given.
    normalization_ : ndarray of shape (n, n)
        ``K(centers, centers)^-1/2``.
    model_ : KernelModel
        The features, as the outputs of one model.
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a data frame.

    Examples
    --------
    >>> X = np.linspace(0, 3, 200)[:, None]
    >>> F = KernelFeatures(Gaussian(), n_units=10).fit_transform(X)
    >>> bool(np.abs(F @ F.T - Gaussian()(X)).max() < 1e-4)
    True
    """

    __module__ = "rkhs_fast.sklearn"

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        n_units: int = 100,
        centers: Any = "pivoted",
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.n_units = n_units
        self.centers = centers
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Choose the centres, and compute the normalisation.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, d)
        y : array-like of shape (m,) or (m, k), optional
            Only ``centers="greedy"`` uses y. Floats, a matrix, and integers with over 100 distinct
            values are taken as values, and anything else as labels.
        sample_weight : float or array-like of shape (m,), optional
            The rows' weights in the choice of the centres and of the default kernel.

        Returns
        -------
        self
        """
        count, rng = as_count(self.n_units, "n_units"), as_generator(self.random_state)
        named = isinstance(self.centers, str)
        if named and as_choice(self.centers, "centers", _METHODS) == "greedy":
            if y is None:
                raise ValueError(
                    'centers="greedy" requires y to be passed, but the target y is None'
                )
            X, y = self._validated(X, y, multi_output=True)
            y = _as_targets(y)
        else:
            X = self._validated(X)
            y = np.zeros(X.shape[0])
        weight = as_weights(sample_weight, len(y))
        if self.kernel is None:
            rows = Rows.normalised(arrays.as_points(X, "X"), np.zeros((len(y), 1)), weight)
            kernel: Kernel = Gaussian(radius(draw_records(rows, _SAMPLE_ROWS, rng)) / np.sqrt(2))
        else:
            kernel = as_kernel(self.kernel)
        problem = as_problem(X, y, kernel, reg=0.0, sample_weight=weight, intercept=True)
        problem = problem.but(feature_names=self._feature_names)
        with serial_blas():
            if named:
                found = select_centers(
                    problem, self.centers, count, Settings(rng, Monitor(problem))
                )
                found = found.take(_order(found.X))
                centers, indices = kernel._own(found.X, arrays.FLOAT64), found.indices
                if problem.counted is not None:
                    indices = np.flatnonzero(problem.counted)[indices]
            else:
                centers, indices = as_centers(self.centers, problem, fitting=True), None
            weights = _inverse_root(kernel, centers)
        model = KernelModel(kernel, centers, weights, feature_names=self._feature_names)
        self.model_, self.kernel_, self.component_indices_ = model, kernel, indices
        return self

    @all_or_nothing
    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit to X, and then transform it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, d)
        y : array-like of shape (m,) or (m, k), optional
            As in ``fit``.
        **fit_params
            Further arguments of ``fit``.

        Returns
        -------
        ndarray of shape (m, n)
            The features of X.
        """
        return super().fit_transform(X, y, **fit_params)

    @property
    def components_(self) -> Points:
        return self.model_.centers

    @property
    def normalization_(self) -> Array:
        return self.model_.weights

    @property
    def _n_features_out(self) -> int:
        return self.model_.n_units

    def transform(self, X: Any) -> Array:
        """Compute the features of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q, n)
            They are computed in float64, and rounded to float32 if X is float32.
        """
        X = self._queries(X)
        return self.model_.predict(X).astype(arrays.precision(X), copy=False)


def _as_targets(y: Array) -> Array:
    """y as values, or labels as one-hot columns. Integers with many values count as values."""
    if y.dtype.kind == "f" or y.ndim == 2:
        return y
    classes, labels = np.unique(y, return_inverse=True)
    if y.dtype.kind in "iu" and len(classes) > 100:
        return y
    return np.asarray(labels[:, None] == np.arange(len(classes)), np.float64)


def _order(centers: Points) -> Array:
    """An order of the centres that does not depend on that of the rows."""
    if centers.dtype.kind not in "fiub":
        return np.arange(centers.shape[0])
    if arrays.is_dense(centers):
        features = np.arange(centers.shape[1])
    else:
        features, centers = arrays.narrowed(centers)
    return np.argsort(centers @ np.sqrt(features + 2 + np.pi), kind="stable")


def _inverse_root(kernel: Kernel, centers: Points) -> Array:
    """K(centers, centers)^-1/2.

    Directions that are lost in rounding are left out, so that repeated centres do no harm.
    """
    n = centers.shape[0]
    memory.require(32 * n * n, f"normalising {n} features", "Use fewer centres.")
    values, U = dense.eigh(kernel._columns(centers).symmetric_gram())
    if values[0] < -1e-6 * np.abs(values).max():
        raise indefinite(f"its Gram matrix has the eigenvalue {values[0]:.3g}")
    kept = values > 1e-13 * values[-1]
    gain = np.divide(1, np.sqrt(np.abs(values)), out=np.zeros(n), where=kept)
    return dense.matmul(U * gain, U.T)
