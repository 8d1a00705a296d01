"""The estimators' names for columns, and what is wrong with a frame that is not all numbers."""

from collections import defaultdict
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from .._runtime import frames
from .._runtime.frames import Names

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
