"""What is wrong with a data frame that is not all numbers, and a pipeline that mends it."""

from collections import defaultdict
from typing import Any

import numpy as np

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


def complaint(frame: Any, estimator: str) -> str | None:
    """None if every column of a pandas or polars frame holds numbers, with none missing."""
    names = list(frame.columns)
    named = all(isinstance(name, str) for name in names)
    faults, keys = [], defaultdict[str, list[Any]](list)
    for place, name in enumerate(names):
        column = frame.iloc[:, place] if hasattr(frame, "iloc") else frame[name]
        if (found := _fault(np.asarray(column))) is not None:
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
