"""`KernelRegressor`, the scikit-learn estimator for regression, with error bars and intervals."""

from functools import partial
from typing import Any, Self

from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from .._api.estimators import fit_regression
from .._api.running import as_clock
from .._native.types import Array
from .._runtime.arrays import as_real, is_lazy
from .._runtime.frames import by_name
from .._runtime.progress import Progress
from .._runtime.scalars import as_flag, as_number
from .._selection.error_bars import deviations_at, residual_quantiles
from ..losses import _UNSAVED, _as_loss
from ._base import all_or_nothing
from ._estimator import KernelEstimator, in_memory


class KernelRegressor(MultiOutputMixin, RegressorMixin, KernelEstimator):  # type: ignore[misc]
    """Kernel regression with any loss, exact, local or with a few units.

    Parameters
    ----------
    kernel : Kernel, optional
        By default :func:`rkhs_fast.tune` chooses it, for the features in their own units.
    reg : float, "auto" or array-like of shape (k,)
        The penalty beside the *mean* loss. With "auto", ``tune`` chooses it too.
    loss : str or Loss
        Any loss of :mod:`rkhs_fast.losses` that is not for classes. Under "poisson", ``predict``
        gives the mean, whose logarithm is ``model_``.
    method : "auto", "exact" or "local"
        "local" fits as :func:`rkhs_fast.fit_local` does, in time that is linear in the rows. "auto"
        is "local" from 10000 rows on, unless ``kernel``, ``n_units``, ``solver``, ``max_norm``,
        ``tol`` or ``max_iter`` is given.
    n_units : int, optional
        With a number, the model has only so many units, or with "local" its coarse model does. Time
        is then linear in the rows, and memory does not grow with them.
    fit_intercept : bool
        Whether the model has a constant term, which is not penalised.
    centers, move_centers, learn_scale, search, max_excess
        As in :func:`rkhs_fast.fit_units`. An array of centres, or ``max_excess``, gives an n-unit
        model even if ``n_units`` is None.
    solver
        As in :func:`rkhs_fast.fit_exact`.
    max_norm, tol, max_iter, random_state
        As in :func:`rkhs_fast.fit_exact` and :func:`rkhs_fast.fit_units`.
    max_time : float, optional
        Seconds for the whole of ``fit``, which keeps the best model that it has by then.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Attributes
    ----------
    model_ : KernelModel or LocalModel
        The fitted function.
    kernel_ : Kernel
        The model's kernel, whether given, chosen or learned.
    reg_ : float or ndarray of shape (k,)
        The reg of the fit, whether given or chosen.
    encoder_ : TableEncoder or None
        It makes the features that ``model_`` and ``kernel_`` take. None for sparse X or a
        ``CustomKernel``.
    ignored_columns_ : list
        The ids, free text and other columns that the encoder leaves out.
    feature_importances_ : ndarray of shape (d,)
        ``model_.feature_importances`` on a sample of the rows, for each of the caller's columns.
        Only for dense X and a built-in kernel.
    n_iter_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a data frame.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> KernelRegressor().fit(X, 1000 + np.sin(X[:, 0])).predict([[np.pi / 2]]).round(2)
    array([1001.])
    """

    __module__ = "rkhs_fast.sklearn"

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model, after choosing the kernel and ``reg`` if they are not given.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (m, d)
            It may be a :doc:`raw table </tables>`, with categories, dates and missing cells. It may
            be a Dask collection, unless the fit is exact.
        y : array-like of shape (m,) or (m, k)
        sample_weight : float or array-like of shape (m,), optional
            Only the ratios of the weights matter.
        groups : array-like of shape (m,), optional
            Rows with the same label are left out together, so that the kernel, ``reg`` and the
            error bars suit new groups, such as new patients.

        Returns
        -------
        self
        """
        clock, loss = as_clock(self.max_time), _as_loss(self.loss)
        if loss._targets in ("signs", "probabilities"):
            raise ValueError(f"the loss {self.loss!r} is for classes; use KernelClassifier")
        X, y, weight = self._data(X, y, sample_weight, multi_output=True, y_numeric=True)
        y = y if is_lazy(y) else as_real(y, "y")
        with Progress(self.progress):
            X = self._encoded(X, y, weight, groups)
            fitted, self._bars = fit_regression(self._recipe(X, clock), X, y, weight, groups)
        self._keep(fitted)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict y at each row of X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
            X may be a Dask collection, which gives a lazy Dask array.
        return_std : bool
            Whether to return ``std`` too. It needs a fit under the square loss.

        Returns
        -------
        mean : ndarray of shape (q,) or (q, k)
            The predictions, with as many dimensions as y had.
        std : ndarray of shape (q,) or (q, k)
            Only with ``return_std``. The standard deviation of a new y about each prediction. It
            includes the noise, and grows away from the data.
        """
        f = self._by_chunks(self._values, X)
        if return_std is False or not as_flag(return_std, "return_std"):
            return f
        if self._bars is None or (self.model_.info and self.model_.info.loss != "square"):
            raise ValueError(
                'return_std needs a fit with loss="square" by release 0.2 or later. Under another '
                "loss, use predict_interval."
            )
        return f, self._by_chunks(partial(deviations_at, self.model_, self._bars), X)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Any, Any]:
        """The ends of an interval that holds a new y with the probability ``level``.

        The ends are quantiles of the left-out residuals, scaled to the size of the errors near each
        row, so the noise need be neither normal nor the same everywhere. A new y is equally likely
        to be below the interval and above it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
        level : float
            The probability, strictly between 0 and 1.

        Returns
        -------
        low, high : ndarray
            Each is shaped as the predictions.
        """
        if (level := as_number(level, "level", above=0)) >= 1:
            raise ValueError(f"level must be less than 1, got {level:g}")
        f = self._by_chunks(self._values, X)
        if self._bars is None or "residuals" not in self._bars:
            raise ValueError(
                "predict_interval needs a loss of the residual, which Poisson's and a CustomLoss "
                "are not, and a fit by release 0.3 or later"
            )
        sizes = self._by_chunks(partial(deviations_at, self.model_, self._bars), X)
        low, high = (residual_quantiles(self._bars, (1 + side * level) / 2) for side in (-1, 1))
        return f + low * sizes, f + high * sizes

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted R^2, as a mean over the outputs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
        y : array-like of shape (q,) or (q, k)
            The columns of a frame are matched by name with those of the fit.
        sample_weight : array-like of shape (q,), optional

        Returns
        -------
        float
        """
        y = by_name(y, self._target_names, "y")
        y, predicted, weight = in_memory(y, self.predict(X), sample_weight)
        return float(r2_score(y, predicted, sample_weight=weight))

    def _values(self, X: Any) -> Array:
        """The model's values on the scale of y, which for Poisson's loss are their exponentials."""
        f, info = self.model_.predict(X), self.model_.info
        return f if info is None or info.loss == _UNSAVED else _as_loss(info.loss)._mean(f)
