"""The fitted model, the record of its fit, and the file formats in which it is saved."""

from .info import FitInfo
from .model import KernelModel, as_intercept, as_model

__all__ = ["FitInfo", "KernelModel", "as_intercept", "as_model"]
