"""The fitted function, its record and its file."""

from .info import FitInfo
from .model import KernelModel, as_intercept, as_model

__all__ = ["FitInfo", "KernelModel", "as_intercept", "as_model"]
