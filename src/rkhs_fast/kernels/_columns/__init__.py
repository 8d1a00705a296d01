"""A kernel with its second argument fixed: the only way in which other layers reach K."""

from .base import Columns, LossSums, Products, Targets
from .combined import CombinedColumns
from .custom import CustomColumns
from .dense import DenseColumns, TiledColumns
from .nested import NestedColumns
from .sparse import SparseColumns
from .stored import FETCHING, WORTH_KEEPING, StoredColumns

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
