"""The names of a data frame's columns. Any frame with `columns` and `frame[names]` will do."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from .alerts import warn

Names: TypeAlias = tuple[str, ...] | None


def _labels(X: Any) -> list[Any] | None:
    """Arrow's `columns` are the data themselves, so it has none."""
    framed = hasattr(X, "columns") and not hasattr(type(X), "column_names")
    return list(X.columns) if framed else None


def _are_names(labels: Sequence[Any]) -> bool:
    return all(isinstance(label, str) for label in labels) and len(set(labels)) == len(labels)


def names_of(X: Any) -> Names:
    """None unless X is a frame whose labels are distinct strings."""
    labels = _labels(X)
    return tuple(map(str, labels)) if labels and _are_names(labels) else None


def as_names(value: Any) -> Names:
    if isinstance(value, str) or not _are_names(labels := list(value)):
        raise ValueError(f"feature_names must be distinct strings, got {value!r}")
    return tuple(map(str, labels))


def by_name(X: Any, names: Names, name: str) -> Any:
    """A frame's columns of these names, in this order. Anything else is left as it is."""
    if names is None or (labels := _labels(X)) is None or tuple(labels) == names:
        return X
    counts = Counter(labels)
    if not (missing := [label for label in names if counts[label] != 1]):
        return X[list(names)]
    if len(labels) != len(names):
        raise ValueError(
            f"{name} has {len(labels)} features, but the model has {len(names)}. It lacks one "
            f"column of each of the names {missing}."
        )
    warn(
        f"{name} is read by position, because its columns are {labels}, but the model's "
        f"feature_names are {list(names)}. Rename the columns, or pass an array.",
        UserWarning,
    )
    return X


def places(labels: Names, names: Names) -> list[int] | None:
    """Where each of the names is among the labels, if they are the same in another order."""
    if labels is None or names is None or labels == names or set(labels) != set(names):
        return None
    place = {label: index for index, label in enumerate(labels)}
    return [place[name] for name in names]
