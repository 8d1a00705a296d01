"""What all the estimators share: nested parameters, the names of columns, and checks of input."""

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
from .._runtime.arrays import as_array, as_points, as_real, check_unmasked, is_lazy
from .._runtime.frames import Names, is_frame
from ..kernels import Gaussian, Kernel
from ..losses import Loss
from ._saving import Saved

#: Strings are text, and not categories, if they average this many words and most of them differ.
_WORDS, _DISTINCT = 3, 0.5
#: The rows that decide that, and the columns that are named in words.
_EXAMINED, _NAMED = 1000, 5

_STEPS = {
    "categories": "make_pipeline(cast(str), "
    'OneHotEncoder(handle_unknown="ignore", max_categories=32))',
    "text": "make_pipeline(cast(str), TfidfVectorizer(max_features=64))",
    "dates": 'make_pipeline(cast("datetime64[s]"), cast(float))',
}
_PIPELINE = """
import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

def cast(dtype):
    return FunctionTransformer(np.asarray, kw_args={{"dtype": dtype}})

columns = make_column_transformer({steps}
    remainder=SimpleImputer(add_indicator=True),
    sparse_threshold=0,
)
pipeline = make_pipeline(columns, {estimator}())"""

Method = TypeVar("Method", bound=Callable[..., Any])


class Named:
    """Keeps the names of the columns of X and y, since scikit-learn keeps only X's strings."""

    _feature_names: Names = None
    _target_names: Names = None

    def _matched(self, X: Any, y: Any = None, *, reset: bool) -> Any:
        """X for scikit-learn's validation. With `reset`, the names are those of this X and y."""
        X = frames.unbatched(X)
        if reset:
            self._feature_names, self._target_names = frames.names_of(X), frames.names_of(y, "y")
            return X
        names, labels = fitted_names(self), frames.names_of(X)
        if labels != names and frames.are_strings(labels) and hasattr(self, "feature_names_in_"):
            # An estimator must refuse these, and in scikit-learn's words.
            validate_data(self, X, reset=False, skip_check_array=True)
        return frames.by_name(X, names, "X")


def fitted_names(estimator: Any) -> Names:
    """Of the features of any estimator, ours or scikit-learn's."""
    names = getattr(estimator, "feature_names_in_", None)
    return getattr(estimator, "_feature_names", None) if names is None else tuple(names)


def complaint(frame: Any, estimator: str) -> str | None:
    """None if every column of a frame holds numbers, with none missing."""
    named = frames.are_strings(frames.names_of(frame))
    faults, keys = [], defaultdict[str, list[Any]](list)
    for place, (name, column) in enumerate(frames.columns_of(frame)):
        if (found := _fault(column)) is not None:
            kind, row = found
            keys[kind].append(name if named else place)
            where = f" (X[{row}, {place}] is NaN)" if kind == "missing cells" else ""
            faults.append(f"column {name!r} has {kind}{where}")
    if not faults:
        return None
    steps = [(kind, keys[kind]) for kind in ("categories", "dates") if keys[kind]]
    steps += [("text", key) for key in keys["text"]]
    more = f", and {len(faults) - _NAMED} more" * (len(faults) > _NAMED)
    lines = "".join(f"\n    ({_STEPS[kind]}, {key!r})," for kind, key in steps)
    return (
        f"X must hold finite numbers, but {', '.join(faults[:_NAMED])}{more}. Fit this pipeline "
        f"to the frame instead:\n{_PIPELINE.format(steps=lines, estimator=estimator)}"
    )


def _fault(values: Any) -> tuple[str, int] | None:
    """Its kind, and the first row of a missing cell."""
    if values.dtype.kind == "M" or any(hasattr(v, "year") for v in values[:_EXAMINED]):
        return "dates", 0
    if strings := [v for v in values if isinstance(v, str)] if values.dtype.kind in "OUT" else []:
        some = strings[:_EXAMINED]
        wordy = sum(len(s.split()) for s in some) >= _WORDS * len(some)
        return "text" if wordy and len(set(some)) > _DISTINCT * len(some) else "categories", 0
    if values.dtype.kind == "O":
        missing = np.array([not hasattr(v, "__float__") or v != v for v in values], bool)
    else:
        missing = values != values
    return ("missing cells", int(missing.argmax())) if missing.any() else None


class Estimator(Named, Saved, BaseEstimator):  # type: ignore[misc]
    """The fields of a kernel or a loss are parameters too, as in ``kernel__length_scale``.

    So are those of a kernel's parts, as in ``kernel__k1__length_scale``.
    """

    kernel: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters; if ``deep``, with the fields of the kernel and the loss."""
        params: dict[str, Any] = super().get_params(deep=deep)
        if deep:
            waiting = list(params.items())
            for name, value in waiting:
                waiting += [(f"{name}__{field}", getattr(value, field)) for field in _fields(value)]
            return dict(waiting)
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Setting a field of the kernel or the loss replaces it with a new one.

        A field of ``kernel=None`` is taken to be a Gaussian's.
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
        """A custom kernel gets its rows in their own dtype."""
        for name, value in {"X": X, "y": y}.items():
            # scikit-learn would drop a mask, and load a Dask array whole.
            if is_lazy(value):
                as_array(value, name)
            check_unmasked(value, name)
        targets = y if options.get("multi_output") else None
        X, y = self._matched(X, targets, reset=options.get("reset", True)), as_labels(y)
        dtype = "numeric" if getattr(self.kernel, "_trusted", True) else None
        try:
            with config_context(assume_finite=False):  # the native code would make numbers of NaN
                return validate_data(
                    self, X, y, accept_sparse=("csr", "csc"), dtype=dtype, **options
                )
        except (TypeError, ValueError) as error:
            if dtype and is_frame(X) and (message := complaint(X, type(self).__name__)):
                raise ValueError(message) from None
            if isinstance(error, TypeError):
                raise
            # If NaN or infinity is the cause, our own checks give its place.
            if sparse.issparse(X):
                as_points(X, "X")
            for name, value in {"X": X, "y": y}.items():
                if np.asarray(value).dtype.kind == "f":
                    as_real(value, name)
            raise

    def _queries(self, X: Any) -> Any:
        """A plain array of floats is left to the model, which checks it in far less time."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2
        if plain and X.shape[1] == self.n_features_in_ and "feature_names_in_" not in vars(self):
            return X
        return self._validated(X, reset=False, ensure_min_samples=0)


def all_or_nothing(fit: Method) -> Method:
    """The method works on a shallow copy, whose state the estimator takes in one step."""

    @functools.wraps(fit)
    def guarded(self: Estimator, *args: Any, **kwargs: Any) -> Any:
        draft = object.__new__(type(self))
        draft.__dict__ = dict(vars(self))
        result = fit(draft, *args, **kwargs)
        self.__dict__ = draft.__dict__
        return self if result is draft else result

    return cast(Method, guarded)


def as_labels(y: Any) -> Any:
    """pandas' nullable integers and flags as NumPy's, where scikit-learn would make floats."""
    if hasattr(y, "to_numpy") and (plain := np.asarray(y)).dtype.kind in "iub":
        return plain
    return y


def _fields(value: Any) -> list[str]:
    if isinstance(value, Kernel | Loss) and dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return []


def _changed(name: str, value: Any, changes: dict[str, Any]) -> Any:
    """A new kernel or loss. A part is replaced first, and then its own fields are."""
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
