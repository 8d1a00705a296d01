"""KernelRegressor."""

from typing import Any, Self

from sklearn.base import MultiOutputMixin, RegressorMixin

from .._native.types import Array
from .._runtime.arrays import as_real
from ..losses import _as_loss
from ._base import all_or_nothing, as_weights
from ._learner import Learner, iterations


class KernelRegressor(MultiOutputMixin, RegressorMixin, Learner):  # type: ignore[misc]
    """Kernel regression with any loss, exact or with a few units.

    Parameters
    ----------
    kernel : Kernel, optional
        By default chosen, with its length scale, by leave-one-out error on a sample of the rows.
    reg : float or "auto"
        The penalty beside the *mean* loss. "auto" cross-validates it on the same sample.
    loss : str or Loss
        "square", "absolute", ``Huber``, ``EpsilonInsensitive`` or ``Quantile``.
    n_units : int, optional
        By default the model is exact. With a number, time is linear in the rows.
    fit_intercept : bool
    centers, move_centers, learn_scale, search, max_excess
        As in :func:`rkhs_fast.fit_units`. An array of centres, or ``max_excess``, gives an n-unit
        model even if ``n_units`` is None.
    solver
        As in :func:`rkhs_fast.fit_exact`.
    max_norm, tol, max_iter, random_state
        As in both.

    Attributes
    ----------
    model_ : KernelModel
    kernel_ : Kernel
    reg_ : float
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

    __module__ = "rkhs_fast.sklearn"  # pickles hold this name, which outlasts the private layout

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to y of shape (m,) or (m, k). Only the ratios of the weights matter."""
        if (loss := _as_loss(self.loss))._targets != "values":
            raise ValueError(f"the loss {self.loss!r} is for classes; use KernelClassifier")
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        y, weight = as_real(y, "y"), as_weights(sample_weight, X.shape[0])
        units = self._unit_options()
        kernel, reg = self._choose(X, y, weight, loss)
        model = self._solve(X, y, weight, kernel, reg, units)
        self._keep(model, reg, iterations(model))
        return self

    def predict(self, X: Any) -> Array:
        """The predictions, of shape (q,) or (q, k) as y was."""
        X = self._queries(X)
        return self.model_.predict(X)
