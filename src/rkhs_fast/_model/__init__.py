"""The fitted models, the record of a fit, and the file formats in which they are saved."""

from .info import FitInfo
from .local import LocalModel
from .model import KernelModel, as_intercept, as_model
from .polynomial import PolynomialTrend

Model = KernelModel | LocalModel

__all__ = [
    "FitInfo",
    "KernelModel",
    "LocalModel",
    "Model",
    "PolynomialTrend",
    "as_intercept",
    "as_model",
]
