"""A kernel with its second argument fixed: the only way in which other layers reach K."""

from .base import Columns, LossSums, Products, Targets
from .custom import CustomColumns
from .dense import DenseColumns
from .sparse import SparseColumns

__all__ = [
    "Columns",
    "CustomColumns",
    "DenseColumns",
    "LossSums",
    "Products",
    "SparseColumns",
    "Targets",
]
