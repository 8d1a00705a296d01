"""Tables on Dask: gathering one that needs encoding, and encoding one lazily."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from dask.base import compute

from .._native.types import Array
from .._runtime import memory
from .._runtime.frames import is_frame
from .reading import holds_numbers, missing_cells

#: A gathered cell takes about this many bytes, as an object and then as features.
_BYTES_PER_CELL = 100


def gathered_table(X: Any, columns: list[Any], always: bool) -> tuple[Any, ...] | None:
    """The aligned Dask arrays in memory, if `always` or if X needs encoding, and else None.

    Target means need all the rows with their targets. A frame X comes back with its types.
    """
    if not always and holds_numbers(X) and not _has_gaps(columns[0]):
        return None
    memory.require(
        _BYTES_PER_CELL * columns[0].size,
        "a Dask table with categories, dates or missing cells, which is encoded in memory,",
        "Fit a TableEncoder to a sample, and apply its transform with map_partitions.",
    )
    cells, *rest = compute(*columns)
    if not is_frame(X):
        return cells, *rest
    types = {
        name: dtype
        if not isinstance(dtype, pd.CategoricalDtype) or X[name].cat.known
        else "category"
        for name, dtype in X.dtypes.items()
    }
    return pd.DataFrame(cells, columns=X.columns).astype(types), *rest


def _has_gaps(X: Any) -> bool:
    if X.dtype.kind in "iub":
        return False
    gaps = X.map_blocks(_chunk_has_gaps, chunks=(1, 1), meta=np.empty((0, 0), bool))
    return bool(compute(gaps)[0].any())


def _chunk_has_gaps(chunk: Any) -> Array:
    return np.array([[isinstance(chunk, np.ndarray) and missing_cells(chunk.ravel()).any()]])


def encoded_lazily(X: Any, encode: Callable[[Any], Array], width: int) -> Any:
    """A Dask frame of each partition's features."""
    meta = pd.DataFrame(np.empty((0, width)))
    return X.map_partitions(lambda part: pd.DataFrame(encode(part), part.index), meta=meta)
