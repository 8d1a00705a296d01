"""The base class of the regressor and the classifier, which turns their parameters into a fit."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from .._api.estimators import Fitted, Recipe
from .._api.running import Controls
from .._api.units import UnitOptions
from .._data.trend import as_trend
from .._local.planning import METHODS, default_method
from .._model import LocalModel
from .._native.types import Array
from .._runtime.arrays import is_lazy
from .._runtime.clock import Clock
from .._runtime.frames import is_frame
from .._runtime.scalars import as_choice, as_flag, as_number
from ..kernels import Gaussian, Kernel
from ..kernels._gram import by_chunks
from ..losses import Loss, _as_loss
from ._base import Estimator, as_weights


class KernelEstimator(Estimator):
    """Holds the shared parameters, and passes them to `_api/estimators.py` as a `Recipe`."""

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        reg: Any = "auto",
        loss: str | Loss = "square",
        method: str = "auto",
        n_units: int | None = None,
        fit_intercept: bool = True,
        centers: Any = "auto",
        move_centers: bool | str = "auto",
        learn_scale: bool | str = False,
        search: str | None = None,
        max_norm: float | None = None,
        max_excess: float | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        max_time: float | None = None,
        random_state: Any = 0,
        progress: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.reg = reg
        self.loss = loss
        self.method = method
        self.n_units = n_units
        self.fit_intercept = fit_intercept
        self.centers = centers
        self.move_centers = move_centers
        self.learn_scale = learn_scale
        self.search = search
        self.max_norm = max_norm
        self.max_excess = max_excess
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.max_time = max_time
        self.random_state = random_state
        self.progress = progress

    def _unit_options(self) -> UnitOptions | None:
        """The options of an n-unit fit, or None for an exact fit."""
        options = UnitOptions(*(getattr(self, name) for name in UnitOptions._fields))
        if self.n_units is None and self.max_excess is None and isinstance(self.centers, str):
            for name, usual in UnitOptions._field_defaults.items():
                if not _is(value := getattr(self, name), usual):
                    raise ValueError(f"{name}={value!r} needs n_units")
            return None
        if not _is(self.solver, "auto"):
            raise ValueError(f"solver={self.solver!r} is for exact fits; leave it as 'auto'")
        return options

    def _exact_only(self) -> dict[str, Any]:
        """The parameters that are set, of those that a local fit has no use for."""
        usual = {"solver": "auto", "max_norm": None, "tol": None, "max_iter": None}
        usual |= {k: v for k, v in UnitOptions._field_defaults.items() if k != "n_units"}
        return {k: value for k, v in usual.items() if not _is(value := getattr(self, k), v)}

    def _method(self, X: Any) -> str:
        """The method, which stays "auto" only if the number of rows is to decide."""
        method, given = as_choice(self.method, "method", METHODS), self._exact_only()
        if method == "local" and given:
            raise ValueError(f'method="local" does not take {", ".join(given)}')
        if method != "auto" or given or self.kernel is not None or self.n_units is not None:
            return "local" if method == "local" else "exact"
        return default_method(X)

    def _recipe(self, X: Any, clock: Clock) -> Recipe:
        """The parameters as a recipe. Call it after `_data`, which records the columns' names."""
        if isinstance(self.reg, str) and self.reg != "auto":
            as_number(self.reg, 'reg, if not "auto",')
        return Recipe(
            self.kernel,
            self.reg,
            _as_loss(self.loss),
            as_trend(as_flag(self.fit_intercept, "fit_intercept")),
            self.max_norm,
            self.solver,
            self._unit_options(),
            self._method(X),
            Controls(self.tol, self.max_iter, self.random_state),
            clock,
            self._feature_names,
            self._target_names,
        )

    def _data(self, X: Any, y: Any, weight: Any, **options: Any) -> tuple[Any, Any, Any]:
        """X, y and the weights, as validated arrays or as Dask arrays with the same chunks."""
        method, units = self._method(X), self._unit_options()
        if not is_lazy(X):
            X, y = self._validated(X, y, **options)
            return X, y, as_weights(weight, X.shape[0])
        from .._data.dask_rows import aligned  # Dask is optional

        if units is None and method == "exact":
            raise TypeError(
                "X is a Dask collection, but an exact fit needs all the rows in memory. Set "
                'n_units, so that fit_units reads a chunk at a time, or method="local", or pass '
                "X.compute()."
            )
        weight = None if isinstance(weight, numbers.Real) and as_weights(weight, 1) else weight
        columns = aligned(
            X, y, Gaussian() if self.kernel is None else self.kernel, weight, keep=False
        )
        self._check_columns(X, y if options.get("multi_output") else None, reset=True)
        return columns[0], columns[1], None if weight is None else columns[2]

    def _check_columns(self, X: Any, y: Any = None, *, reset: bool) -> None:
        """Check the number and names of a Dask collection's columns, using an empty chunk."""
        empty = X._meta if is_frame(X) else np.empty((0, *X.shape[1:]))
        validate_data(
            self, self._matched(empty, y, reset=reset), reset=reset, skip_check_array=True
        )

    def _by_chunks(self, function: Callable[[Any], Array], X: Any) -> Array:
        """Validate X and apply a function to it. Unless the fit is exact, a Dask X stays lazy."""
        local = isinstance(getattr(self, "model_", None), LocalModel)
        if not is_lazy(X) or not (local or self._unit_options()):
            return function(self._queries(X))
        check_is_fitted(self)
        self._check_columns(X, reset=False)
        return by_chunks(self.kernel_, function, self.model_._ordered(X))

    def _keep(self, fitted: Fitted) -> None:
        self.model_, self.reg_, self.n_iter_, importances = fitted
        self.kernel_ = fitted.model.kernel
        self.__dict__.pop("feature_importances_", None)
        if importances is not None:
            self.feature_importances_ = importances


def in_memory(*columns: Any) -> tuple[Any, ...]:
    return tuple(column.compute() if is_lazy(column) else column for column in columns)


def _is(value: Any, usual: Any) -> bool:
    """Equality that is safe for arrays."""
    return value is usual or (np.isscalar(value) and bool(value == usual))
