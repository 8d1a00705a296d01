"""`Columns`, a kernel with its second argument fixed at some centres.

This is the only way in which the other layers reach K. `base` holds the interface and its threaded
loops. `tiled` implements it with the native core, which never stores K, and `blocks` covers the
cases that the core cannot. `formula` and `maps` describe a nested kernel to both.
"""

from .base import Columns, LossSums, Products, Targets
from .blocks import (
    FETCHING,
    WORTH_KEEPING,
    CombinedColumns,
    CustomColumns,
    SparseColumns,
    StoredColumns,
)
from .tiled import DenseColumns, NestedColumns, TiledColumns

__all__ = [
    "FETCHING",
    "WORTH_KEEPING",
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
