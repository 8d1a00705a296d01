"""`Columns`, a kernel with its second argument fixed at some centres.

This is the only way in which the other layers reach K. `base` holds the interface and its threaded
loops. `tiled` implements it with the native core, which never stores K, and `blocks` covers the
cases that the core cannot. `formula` and `maps` describe a nested kernel to both.
"""

from .base import Columns, LossSums, Products, Targets
from .blocks import (
    FETCH_COST,
    MIN_COST_TO_STORE,
    CombinedColumns,
    CustomColumns,
    SparseColumns,
    StoredColumns,
)
from .tiled import DenseColumns, NestedColumns, TiledColumns

__all__ = [
    "FETCH_COST",
    "MIN_COST_TO_STORE",
    "Columns",
    "CombinedColumns",
    "CustomColumns",
    "DenseColumns",
    "LossSums",
    "NestedColumns",
    "Products",
    "SparseColumns",
    "StoredColumns",
    "Targets",
    "TiledColumns",
]
