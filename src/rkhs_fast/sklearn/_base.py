"""What the estimators share: nested parameters, the names of columns, and the checks of input."""

import dataclasses
import functools
import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.rows import as_sample_weight
from .._native.types import Array
from .._runtime import frames
from .._runtime.arrays import as_array, as_matrix, as_points, as_real, check_unmasked, is_lazy
from .._runtime.frames import Names, is_frame
from .._tables.reading import as_cells, holds_numbers, missing_cells, read_table
from ..kernels import Gaussian, Kernel
from ..losses import Loss
from ._saving import Saved

Method = TypeVar("Method", bound=Callable[..., Any])


class Named:
    """Keeps the column names of X and y. scikit-learn keeps only X's, and only strings."""

    _feature_names: Names = None
    _target_names: Names = None

    def _matched(self, X: Any, y: Any = None, *, reset: bool) -> Any:
        """X with its columns in the order of the fit, ready for scikit-learn's validation.

        With `reset`, the names of this X and y are recorded instead.
        """
        X = frames.unbatched(X)
        if reset:
            self._feature_names, self._target_names = frames.names_of(X), frames.names_of(y, "y")
            return X
        names, labels = fitted_names(self), frames.names_of(X)
        if labels != names and frames.are_strings(labels) and hasattr(self, "feature_names_in_"):
            # scikit-learn requires an estimator to refuse other names, with its own message.
            validate_data(self, X, reset=False, skip_check_array=True)
        return frames.by_name(X, names, "X")


class Estimator(Named, Saved, BaseEstimator):  # type: ignore[misc]
    """An estimator whose kernel's and loss's fields are parameters, as in ``kernel__length_scale``.

    So are the fields of a kernel's parts, as in ``kernel__k1__length_scale``.
    """

    kernel: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the estimator's parameters.

        Parameters
        ----------
        deep : bool
            Whether to include the fields of the kernel and the loss, such as
            ``kernel__length_scale``.

        Returns
        -------
        dict
            The value of each parameter, by its name.
        """
        params: dict[str, Any] = super().get_params(deep=deep)
        if deep:
            waiting = list(params.items())
            for name, value in waiting:
                waiting += [(f"{name}__{field}", getattr(value, field)) for field in _fields(value)]
            return dict(waiting)
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Setting a field of the kernel or the loss replaces it with a new one.

        Parameters
        ----------
        **params
            New values, by the names that ``get_params`` gives. A field of ``kernel=None`` is taken
            to be a field of a Gaussian kernel.

        Returns
        -------
        self
        """
        for name in {"kernel", "loss"} & set(self.get_params(deep=False)):
            keys = [key for key in params if key.startswith(f"{name}__")]
            value = params.get(name, getattr(self, name))
            if value is None and name == "kernel":
                value = Gaussian()
            if not keys or hasattr(value, "set_params"):
                continue
            changes = {key.partition("__")[2]: params.pop(key) for key in keys}
            params[name] = _changed(name, value, changes)
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _validated(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        """X, or X and y, after scikit-learn's validation. A custom kernel's X keeps its dtype."""
        targets = y if options.get("multi_output") else None
        X = X if is_lazy(X) else self._matched(X, targets, reset=options.get("reset", True))
        if not getattr(self.kernel, "_trusted", True):
            options["dtype"] = None
        elif is_frame(X) and not is_lazy(X) and not holds_numbers(X):
            for column in read_table(X).columns:
                if column.kind not in ("number", "empty"):
                    raise column.error(
                        "does not hold numbers. Put a TableEncoder before this step."
                    )
        return validated_numbers(self, X, y, **options)

    def _queries(self, X: Any) -> Any:
        """Validate rows to predict at. A plain float array is left to the model's faster checks."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2
        if plain and X.shape[1] == self.n_features_in_ and "feature_names_in_" not in vars(self):
            return X
        return self._validated(X, reset=False, ensure_min_samples=0)


def validated_numbers(
    estimator: Any, X: Any, y: Any = "no_validation", *, gaps: bool = False, **options: Any
) -> Any:
    """scikit-learn's validation, with errors that give the place of a fault.

    With `gaps`, a dense X may hold NaN and infinity.
    """
    for name, value in {"X": X, "y": y}.items():
        # scikit-learn would drop a mask, and load a Dask array whole.
        if is_lazy(value):
            as_array(value, name)
        check_unmasked(value, name)
    options |= {
        "accept_sparse": ("csr", "csc"),
        "ensure_all_finite": not gaps or sparse.issparse(X),
    }
    try:
        with config_context(assume_finite=False):  # the native code would make numbers of NaN
            return validate_data(estimator, X, y := as_labels(y), **options)
    except ValueError:
        if sparse.issparse(X):
            as_points(X, "X")
        for name, value in ({"y": y} if gaps else {"X": X, "y": y}).items():
            if np.asarray(value).dtype.kind == "f":
                as_real(value, name)
        raise


def check_targets(y: Any) -> None:
    """Refuse a missing or infinite target, by the name of its column."""
    if y is None or sparse.issparse(y):
        return
    values = as_array(as_cells(y, "y"), "y")
    if values.dtype.kind not in "fO" or values.ndim not in (1, 2):
        return
    names = frames.names_of(y, "y") or [getattr(y, "name", None) or None] * values[:1].size
    for place, (name, column) in enumerate(zip(names, as_matrix(values).T, strict=False)):
        bad = missing_cells(column) if column.dtype.hasobject else ~np.isfinite(column)
        if bad.any():
            at = [int(bad.argmax()), place][: values.ndim]
            state = "infinity" if "inf" in str(column[at[0]]) else "NaN"
            called = "" if name is None else f", in the column {name!r},"
            raise ValueError(f"y must be finite and not missing, but y{at}{called} is {state}")


def all_or_nothing(fit: Method) -> Method:
    """Make a method leave the estimator unchanged if it fails or is interrupted.

    The method works on a shallow copy, whose state the estimator then takes in one step.
    """

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        draft = object.__new__(type(self))
        draft.__dict__ = dict(vars(self))
        result = fit(draft, *args, **kwargs)
        self.__dict__ = draft.__dict__
        return self if result is draft else result

    return cast(Method, guarded)


def fitted_names(estimator: Any) -> Names:
    """The feature names that an estimator was fitted with, whether it is ours or scikit-learn's."""
    names = getattr(estimator, "feature_names_in_", None)
    return getattr(estimator, "_feature_names", None) if names is None else tuple(names)


def as_labels(y: Any) -> Any:
    """Convert pandas' nullable integers and booleans to NumPy's. scikit-learn would make floats."""
    if hasattr(y, "to_numpy") and (plain := np.asarray(y)).dtype.kind in "iub":
        return plain
    return y


def _fields(value: Any) -> list[str]:
    if isinstance(value, Kernel | Loss) and dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return []


def _changed(name: str, value: Any, changes: dict[str, Any]) -> Any:
    """A copy of a kernel or loss with these changes. A part is replaced before its fields are."""
    fields, inner = {}, defaultdict[str, dict[str, Any]](dict)
    for key, new in changes.items():
        field, nested, rest = key.partition("__")
        if field not in _fields(value):
            raise ValueError(
                f"Invalid parameter {field!r} for {name}={value!r}. Valid parameters "
                f"are: {_fields(value)}."
            )
        if nested:
            inner[field][rest] = new
        else:
            fields[field] = new
    for field, own in inner.items():
        fields[field] = _changed(f"{name}__{field}", fields.get(field, getattr(value, field)), own)
    return dataclasses.replace(value, **fields)


def as_weights(sample_weight: Any, m: int) -> Array | None:
    """Float64 weights, not all zero. A single number is every row's weight."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(m, sample_weight)
    weight = as_sample_weight(sample_weight, m).astype(np.float64)
    if not weight.any():
        raise ValueError("sample_weight is zero for every row; some weight must be positive")
    return weight
