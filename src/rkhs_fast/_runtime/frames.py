"""Reads the names of a data frame's columns, and matches columns by name.

When both the data and the model have names, columns are selected by name, and a missing one is an
error. Arrays have no names, and neither do frames with the default labels 0, 1, 2 and so on, so
their columns are matched by position. Frames are read through narwhals, which is imported when the
first frame arrives.
"""

import math
import numbers
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from .arrays import is_lazy
from .deferred import imported

#: A name has one of the types that a saved file can hold. A tuple is a label of a MultiIndex.
Name: TypeAlias = str | int | float | tuple["Name", ...]
Names: TypeAlias = tuple[Name, ...] | None

#: An error message lists no more names than this.
_MAX_LISTED_NAMES = 10


def is_frame(X: Any) -> bool:
    """Whether X is a data frame. A Dask series has `columns` too, but its partitions do not."""
    return hasattr(type(X), "columns") and hasattr(type(_header(X)), "columns")


def names_of(X: Any, name: str = "X") -> Names:
    """The labels of X's columns, or None if X is not a frame or has only the default labels."""
    labels = _labels(X, name) if is_frame(X) else ()
    return None if _are_default(labels) else labels


def as_names(value: Any, name: str) -> Names:
    if isinstance(value, str) or len(set(names := tuple(map(_plain, value)))) < len(names):
        raise ValueError(f"{name} must be a sequence of distinct labels, got {value!r}")
    return None if _are_default(names) else names


def are_strings(names: Names) -> bool:
    return names is not None and all(isinstance(label, str) for label in names)


def by_name(X: Any, names: Names, name: str) -> Any:
    """Select a frame's columns with these names, in this order.

    X is returned unchanged if its columns are matched by position.
    """
    if names is None or not is_frame(X):
        return X
    labels = _labels(X, name)
    if _are_default(labels):
        if set(labels) == set(names):
            raise ValueError(
                f"{name} has the default labels {_listed(labels)}, which go by position, but they "
                f"are also the names {_listed(names)} in another order. Select the columns in "
                "that order, or pass an array."
            )
        return X
    if (order := places(labels, names, name)) is None:
        return X
    return X.iloc[:, order] if is_lazy(X) else as_narwhals(X, name)[:, order].to_native()


def like(Z: Any, X: Any, name: str) -> Any:
    """Z, with its columns in the order of X's if both are frames."""
    return by_name(Z, names_of(X), name) if is_frame(Z) else Z


def places(labels: Names, names: Names, name: str) -> list[int] | None:
    """The index of each of `names` among `labels`, or None if no column has to move."""
    if labels is None or names is None or labels == names:
        return None
    place = {label: index for index, label in enumerate(labels)}
    if missing := [label for label in names if label not in place]:
        wanted = set(names)
        others = [label for label in labels if label not in wanted]
        instead = f", and has {_listed(others)} instead" if others else ""
        raise ValueError(
            f"{name} lacks the columns {_listed(missing)}{instead}. Columns are matched by name, "
            "so rename them, or pass an array to go by position."
        )
    return [place[label] for label in names]


def unbatched(X: Any) -> Any:
    """An Arrow record batch as a table, since narwhals and scikit-learn read only those."""
    arrow = sys.modules.get("pyarrow")
    is_batch = isinstance(X, getattr(arrow, "RecordBatch", ()))
    return arrow.Table.from_batches([X]) if arrow and is_batch else X


def _header(X: Any) -> Any:
    """X itself, or for a Dask frame, an empty frame with the columns of its partitions."""
    return X._meta if is_lazy(X) else X


def as_narwhals(X: Any, name: str) -> Any:
    narwhals = imported("narwhals")
    try:
        return narwhals.from_native(unbatched(_header(X)), eager_only=True)
    except narwhals.exceptions.DuplicateError as error:
        raise ValueError(
            f"{name} has columns that share a name. Rename them, or pass an array. {error}"
        ) from None
    except TypeError as error:
        raise TypeError(
            f"{name} is a {type(X).__name__}, whose columns cannot be read by name. Pass a pandas, "
            "polars or Arrow frame that is in memory, or an array."
        ) from error


def _labels(X: Any, name: str) -> tuple[Name, ...]:
    labels = tuple(map(_plain, as_narwhals(X, name).columns))
    if len(set(labels)) < len(labels):
        raise ValueError(f"{name} has columns whose names print alike: {_listed(labels)}")
    return labels


def _plain(label: Any) -> Name:
    """The label as a `Name`. A label of any other type, such as a date, becomes its text."""
    if isinstance(label, str):
        return str(label)
    if isinstance(label, tuple | list):
        return tuple(map(_plain, label))
    if isinstance(label, numbers.Integral):
        return int(label)
    return float(label) if isinstance(label, numbers.Real) and math.isfinite(label) else str(label)


def _are_default(labels: tuple[Name, ...]) -> bool:
    return labels == tuple(range(len(labels)))


def _listed(labels: Iterable[Name]) -> str:
    labels = list(labels)
    return f"{labels[:_MAX_LISTED_NAMES]}" + f" and {len(labels) - _MAX_LISTED_NAMES} more" * (
        len(labels) > _MAX_LISTED_NAMES
    )
