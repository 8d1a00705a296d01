"""The base class of the regressor and the classifier, which turns their parameters into a fit."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from .._api.estimators import Fitted, Recipe
from .._api.running import Controls
from .._api.units import UnitOptions
from .._data.trend import as_trend
from .._local.planning import METHODS, default_method
from .._native.types import Array
from .._runtime.arrays import as_matrix, is_dense, is_lazy
from .._runtime.clock import Clock
from .._runtime.frames import by_name, is_frame, names_of
from .._runtime.scalars import as_choice, as_flag, as_number
from .._tables.reading import Table, holds_numbers, read_table
from ..kernels import Gaussian, Kernel
from ..kernels._gram import by_chunks
from ..losses import Loss, _as_loss
from ._base import Estimator, as_labels, as_weights, check_targets
from ._encoder import TableEncoder, is_finite, read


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
        """The parameters as a recipe. Call it after `_encoded`, which names the features."""
        if isinstance(self.reg, str) and self.reg != "auto":
            as_number(self.reg, 'reg, if not "auto",')
        names = self._feature_names
        if names is not None and self._encodes:
            names = tuple(self.encoder_.get_feature_names_out())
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
            names,
            self._target_names,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._takes_tables
        return tags

    @property
    def _takes_tables(self) -> bool:
        """A custom kernel gets X as it is."""
        return bool(getattr(self.kernel, "_trusted", True))

    def _data(self, X: Any, y: Any, weight: Any, **options: Any) -> tuple[Any, Any, Any]:
        """X, y and the weights, as validated arrays or as Dask arrays with the same chunks.

        An X that needs encoding comes as a `Table`, for `_encoded`.
        """
        method, units, several = self._method(X), self._unit_options(), options.get("multi_output")
        if is_lazy(X):
            from .._data.dask_rows import aligned  # Dask is optional
            from .._tables.gathering import gathered_table

            if units is None and method == "exact" and holds_numbers(X):
                raise TypeError(
                    "X is a Dask collection, but an exact fit needs all the rows in memory. Set "
                    'n_units, so that fit_units reads a chunk at a time, or method="local", or '
                    "pass X.compute()."
                )
            weight = None if isinstance(weight, numbers.Real) and as_weights(weight, 1) else weight
            kernel = Gaussian() if self.kernel is None else self.kernel
            columns = aligned(X, y, kernel, weight, keep=False)
            self._check_columns(X, y if several else None, reset=True)
            are_few = (
                units is None and self._method(columns[0]) == "exact"
            )  # now that they are counted
            found = gathered_table(X, columns, are_few) if self._takes_tables else None
            if found is None:
                return columns[0], columns[1], None if weight is None else columns[2]
            targets, (X, y, *rest) = self._target_names, found
            weight = rest[0] if rest else None
        else:
            targets = names_of(y, "y") if several else None
        check_targets(y)
        if not self._takes_tables:
            X, y = self._validated(X, y, **options)
        else:
            X = read(self, X, reset=True, numbers=True)
            y = check_X_y(
                np.empty((X.shape[0], 0)),
                as_labels(y),
                ensure_min_features=0,
                estimator=self,
                **options,
            )[1]
            self._target_names = targets
        return X, y, as_weights(weight, X.shape[0])

    def _encoded(self, X: Any, y: Any, weight: Any, groups: Any) -> Any:
        """The features to train on, from what `_data` gave. It sets `encoder_`."""
        self.encoder_: Any = None
        if is_lazy(X) or not self._takes_tables or sparse.issparse(X):
            return X
        self.encoder_ = encoder = self._new_encoder()
        X = encoder._learned(X, as_matrix(y), weight, groups)
        if not X.shape[1]:
            raise ValueError(
                f"no column of X can be learned from: {encoder.ignored_columns_} are ids, free "
                "text, empty or without effect"
            )
        return X

    def _new_encoder(self) -> TableEncoder:
        encoder = TableEncoder()
        for name in ("n_features_in_", "feature_names_in_", "_feature_names"):
            if name in vars(self):
                setattr(encoder, name, vars(self)[name])
        return encoder

    @property
    def _encodes(self) -> bool:
        """Whether the model's features differ from the caller's columns."""
        return self.encoder_ is not None and self.encoder_._rules is not None

    def _queries(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if (encoder := self.encoder_) is None:
            return super()._queries(X)
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and not self._encodes
        unnamed = (
            plain and X.shape[1] == self.n_features_in_ and "feature_names_in_" not in vars(self)
        )
        if unnamed and is_finite(X):
            return X
        if not isinstance(X, Table):
            X = read(self, X, reset=False, numbers=not self._encodes)
        return encoder._applied(X)

    def _table(self, X: Any) -> Table:
        """New rows as raw columns, which the methods that predict take too."""
        check_is_fitted(self)
        if self.encoder_ is None:
            raise ValueError("this needs an estimator that was fitted to dense rows or a table")
        table: Table = read(self, X, reset=False, numbers=False)
        return table

    def _importances(self, shares: Array) -> Array:
        """The shares of the caller's columns, from those of the model's features."""
        if not self._encodes:
            return shares
        sizes = np.sqrt(np.bincount(self.encoder_.source_columns_, shares**2, self.n_features_in_))
        return np.asarray(sizes / (sizes.sum() or 1))

    def _check_columns(self, X: Any, y: Any = None, *, reset: bool) -> None:
        """Check the number and names of a Dask collection's columns, using an empty chunk."""
        empty = X._meta if is_frame(X) else np.empty((0, *X.shape[1:]))
        validate_data(
            self, self._matched(empty, y, reset=reset), reset=reset, skip_check_array=True
        )

    def _by_chunks(self, function: Callable[[Any], Array], X: Any) -> Array:
        """Validate X and apply a function to it. A Dask X stays lazy."""
        if not is_lazy(X):
            return function(self._queries(X))
        check_is_fitted(self)
        self._check_columns(X, reset=False)
        X = by_name(X, self._feature_names, "X")
        if self.encoder_ is None:
            return by_chunks(self.kernel_, function, X)
        if is_frame(X) and (self._encodes or not holds_numbers(X)):
            from .._tables.gathering import encoded_lazily

            width = len(self.encoder_.source_columns_)
            return by_chunks(self.kernel_, function, encoded_lazily(X, self._of_chunk, width))
        return by_chunks(self.kernel_, lambda chunk: function(self._of_chunk(chunk)), X)

    def _of_chunk(self, X: Any) -> Any:
        """The features of one chunk, whose columns are in the order of the fit."""
        plain = not self._encodes and not is_frame(X) and X.dtype.kind != "O" and is_finite(X)
        return X if plain else self.encoder_._applied(read_table(X, self._feature_names))

    def _keep(self, fitted: Fitted) -> None:
        self.model_, self.reg_, self.n_iter_, importances = fitted
        self.kernel_, centers = fitted.model.kernel, fitted.model.centers
        if self.encoder_ is None and self._takes_tables and is_dense(centers) and len(centers):
            # The rows were on Dask, so the centres give the medians for later gaps.
            self.encoder_ = self._new_encoder()
            self.encoder_._learned(centers, None, None, None)
        self.ignored_columns_ = list(self.encoder_.ignored_columns_) if self._encodes else []
        self.__dict__.pop("feature_importances_", None)
        if importances is not None:
            self.feature_importances_ = self._importances(importances)


def in_memory(*columns: Any) -> tuple[Any, ...]:
    return tuple(column.compute() if is_lazy(column) else column for column in columns)


def _is(value: Any, usual: Any) -> bool:
    """Equality that is safe for arrays."""
    return value is usual or (np.isscalar(value) and bool(value == usual))
