"""`TableEncoder`, which turns a raw table into the numbers that a kernel takes."""

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.validation import as_group_numbers
from .._linalg.statistics import quantiles
from .._native.types import Array
from .._runtime.arrays import as_array, as_matrix, as_real, blocks, check_columns, is_lazy
from .._runtime.sampling import evenly_spaced
from .._runtime.scalars import as_choice
from .._tables.reading import Table, as_cells, holds_numbers, read_table
from .._tables.rules import Rule, apply_rules, learn_rules, level_coder
from ._base import Named, all_or_nothing, as_weights, check_targets, validated_numbers
from ._saving import Saved

#: The medians of a table of finite numbers are taken over this many rows.
_MEDIAN_ROWS = 1024


class TableEncoder(Named, Saved, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turn categories, dates and missing cells into numbers, as the estimators do for such an X.

    A column's type decides how it is read, as :doc:`/tables` lists. A matrix of finite numbers is
    returned as it is. ``fit_transform`` keeps each row's own target out of its features, so it
    differs from ``fit`` and then ``transform``, and only it suits the training rows.

    Parameters
    ----------
    target_type : "auto", "continuous" or "classes"
        What y holds. "auto" takes text and booleans for classes, and whole numbers too if they have
        at most 20 values.

    Attributes
    ----------
    ignored_columns_ : list
        The names, or else the places, of the columns that give no feature: ids, free text, columns
        without a value, and categories of many levels that show no effect on y.
    source_columns_ : ndarray of shape (n_features_out,)
        For each feature, the place of the column that it comes from.
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a data frame.

    Examples
    --------
    >>> rows = [["red", 1.0], ["blue", None], ["red", 3.0], ["blue", 5.0]]
    >>> encoder = TableEncoder().fit(rows)
    >>> encoder.get_feature_names_out().tolist()
    ['x0 (is red)', 'x1', 'x1 (missing)']
    >>> encoder.transform([["green", None]])
    array([[0.5, 3. , 1. ]])
    """

    __module__ = "rkhs_fast.sklearn"

    def __init__(self, target_type: str = "auto") -> None:
        self.target_type = target_type

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn how to encode each column.

        Parameters
        ----------
        X : data frame or array-like of shape (m, d)
        y : array-like of shape (m,) or (m, k), optional
            Without it, a category gets a feature for each of its 32 most common levels.
        sample_weight : array-like of shape (m,), optional
        groups : array-like of shape (m,), optional
            No row's features then depend much on the targets of its own group.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight, groups)
        return self

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Any:
        """Learn how to encode each column, and return the features to train on.

        Parameters
        ----------
        X, y, sample_weight, groups
            As in :meth:`fit`.

        Returns
        -------
        ndarray of shape (m, n_features_out)
        """
        return self._fit(X, y, sample_weight, groups)

    def transform(self, X: Any) -> Any:
        """Encode new rows.

        Parameters
        ----------
        X : data frame or array-like of shape (q, d)

        Returns
        -------
        ndarray of shape (q, n_features_out)
        """
        check_is_fitted(self)
        return self._applied(read(self, X, reset=False, numbers=self._rules is None))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The features' names, such as "age", "age (missing)" and "town (target mean 1)".

        Parameters
        ----------
        input_features : sequence of str, optional
            The names of the columns, if the fit did not give them.

        Returns
        -------
        ndarray of str objects
        """
        check_is_fitted(self)
        known = self._feature_names or [f"x{place}" for place in range(self.n_features_in_)]
        names = [str(name) for name in (known if input_features is None else input_features)]
        if len(names) != self.n_features_in_:
            raise ValueError(f"input_features should have length equal to {self.n_features_in_}")
        if hasattr(self, "feature_names_in_") and names != list(self.feature_names_in_):
            raise ValueError("input_features is not equal to feature_names_in_")
        labelled = zip(names, self._all_rules(), strict=True)
        found = [f"{n} ({own})" if own else n for n, rule in labelled for own in rule["labels"]]
        return np.array(found, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_coders"}

    @all_or_nothing
    def _fit(self, X: Any, y: Any, weight: Any, groups: Any) -> Any:
        as_choice(self.target_type, "target_type", ("auto", "continuous", "classes"))
        X = read(self, X, reset=True, numbers=True)
        targets = self._targets(y, X.shape[0]) if isinstance(X, Table) else None
        return self._learned(X, targets, as_weights(weight, X.shape[0]), groups)

    def _targets(self, y: Any, m: int) -> Array | None:
        if y is None:
            return None
        check_targets(y)
        check_columns((y := as_array(y, "y")).shape, "y", m, "X")
        few = y.ndim == 1 and type_of_target(y) != "continuous" and len(np.unique(y)) <= 20
        if self.target_type == "classes" or (
            self.target_type == "auto" and (few or y.dtype.kind in "OUST")
        ):
            classes, places = np.unique(y, return_inverse=True)
            return np.asarray(
                places.reshape(m, 1) == np.arange(len(classes) == 2, len(classes)), float
            )
        return as_matrix(as_real(y, "y"))

    def _learned(self, X: Any, y: Array | None, weight: Array | None, groups: Any) -> Any:
        """`fit_transform` for what `read` has given, and a matrix of targets."""
        (m, d), self._coders = X.shape, dict[int, Callable[[Array], Array]]()
        self._rules: list[Rule] | None = None
        self.ignored_columns_, self.source_columns_ = [], np.arange(d * (not sparse.issparse(X)))
        if not isinstance(X, Table):
            rows = np.arange(m) if weight is None else np.flatnonzero(weight)
            rows = rows[evenly_spaced(len(rows), _MEDIAN_ROWS)]
            p = np.ones(len(rows)) if weight is None else weight[rows]
            self._medians = None if sparse.issparse(X) else quantiles(X[rows].astype(float), p, 0.5)
            return X
        groups = None if groups is None else as_group_numbers(groups, m)
        self._rules, features = learn_rules(X, y, weight, groups)
        counts = [len(rule["labels"]) for rule in self._rules]
        names = self._feature_names or range(d)
        self.ignored_columns_ = [name for name, n in zip(names, counts, strict=True) if not n]
        self.source_columns_ = np.repeat(np.arange(d), counts)
        return features

    def _all_rules(self) -> list[Rule]:
        if self._rules is not None:
            return self._rules
        if self._medians is None:
            return [{"kind": "number", "labels": [""]}] * self.n_features_in_
        plain = {"kind": "number", "labels": [""], "gaps": False}
        return [plain | {"median": median} for median in self._medians]

    def _applied(self, X: Any) -> Any:
        """`transform` for what `read` has given."""
        if not isinstance(X, Table):
            return X
        if "median" not in (rules := self._all_rules())[0] and self._rules is None:
            raise ValueError(
                "X must hold finite numbers, and no NaN, because the fit was to sparse rows"
            )
        coders = self.__dict__.setdefault("_coders", {})

        def codes(place: int, texts: Array) -> Array:
            if place not in coders:
                coders[place] = level_coder(rules[place]["levels"])
            return np.asarray(coders[place](texts))

        return apply_rules(rules, X, codes)


def read(estimator: Any, X: Any, *, reset: bool, numbers: bool) -> Any:
    """X as a `Table`; or with `numbers`, as a validated matrix if it holds only finite numbers.

    The estimator's record of the columns is checked, or with `reset` it is made.
    """
    if is_lazy(X) and isinstance(estimator, TableEncoder):
        raise TypeError(
            "X is a Dask collection. Fit a TableEncoder to a sample in memory, and apply its "
            "transform with map_partitions."
        )
    X, size = as_cells(estimator._matched(X, reset=reset)), int(reset)
    if holds_numbers(X):
        matrix = validated_numbers(estimator, X, reset=reset, ensure_min_samples=size, gaps=True)
        if sparse.issparse(matrix):
            if numbers:
                return matrix
            X = cast(Any, matrix).toarray()
        elif numbers and (matrix.dtype.kind != "f" or is_finite(matrix)):
            return matrix
        return read_table(X, estimator._feature_names)
    table = read_table(X, estimator._feature_names)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    if table.shape[0] < size:
        raise ValueError("X has no rows")
    return table


def is_finite(X: Array) -> bool:
    return all(np.isfinite(block).all() for _, block in blocks(X))
