"""Validation of the fields that several kernels have."""

from typing import Any

import numpy as np

from .._native.types import Points
from .._runtime import arrays

#: The reciprocal of a smaller length would come too near overflow.
_SHORTEST = 1e-300


def as_coordinates(value: Any, name: str) -> float | tuple[float, ...]:
    """A number, or one per feature."""
    values = arrays.as_real(value, name).astype(np.float64)
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"{name} must be a number or one per feature, got shape {values.shape}")
    return tuple(values.tolist()) if values.ndim else float(values)


def as_lengths(value: Any, name: str) -> float | tuple[float, ...]:
    """A positive number, or one per feature."""
    lengths = np.asarray(field := as_coordinates(value, name))
    if (bad := np.flatnonzero(lengths < _SHORTEST)).size:
        place = f"[{bad[0]}]" if lengths.ndim else ""
        raise ValueError(f"{name} must be positive, but {name}{place} is {lengths.flat[bad[0]]:g}")
    return field


def check_lengths(X: Points, name: str, lengths: Any, of: str) -> None:
    if isinstance(lengths, tuple):
        arrays.check_features(X, name, len(lengths), of)


def as_features(value: Any) -> tuple[int, ...]:
    """Indices of columns, from one index, several, a slice or a mask."""
    if isinstance(value, slice):
        if value.stop is None or min(value.start or 0, value.stop) < 0:
            raise ValueError(f"features as a slice needs a stop, and no negative end; got {value}")
        value = range(value.start or 0, value.stop, value.step or 1)
    features = np.atleast_1d(arrays.as_array(value, "features"))
    if features.ndim != 1 or (features.size and features.dtype.kind not in "iub"):
        raise TypeError(f"features must be indices of columns, or a mask of them; got {value!r}")
    features = np.flatnonzero(features) if features.dtype.kind == "b" else features
    if not features.size:
        raise ValueError("features selects no column")
    if features.min() < 0:
        raise ValueError(f"features holds the column {features.min()}, but columns count from 0")
    return tuple(features.tolist())
