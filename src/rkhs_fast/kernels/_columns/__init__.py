"""A kernel with its second argument fixed: the only way in which other layers reach K."""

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
