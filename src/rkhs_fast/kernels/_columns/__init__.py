"""A kernel with its second argument fixed: the only way in which other layers reach K."""

from .base import Columns, LossSums, Products, Targets
from .combined import CombinedColumns
from .custom import CustomColumns
from .dense import DenseColumns
from .nested import NestedColumns
from .sparse import SparseColumns

__all__ = [
    "Columns",
    "CombinedColumns",
    "CustomColumns",
    "DenseColumns",
    "LossSums",
    "NestedColumns",
    "Products",
    "SparseColumns",
    "Targets",
]
