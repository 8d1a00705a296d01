"""scikit-learn estimators. They need scikit-learn 1.6 or later."""

from contextlib import suppress as _suppress

try:
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        'rkhs_fast.sklearn needs scikit-learn 1.6 or later: pip install "scikit-learn>=1.6"'
    ) from error

from ._classifier import KernelClassifier
from ._convert import from_estimator
from ._encoder import TableEncoder
from ._features import KernelFeatures
from ._gp import GaussianProcessRegressor
from ._gp_kernels import GPKernel
from ._regressor import KernelRegressor
from ._ridge import KernelRidge
from ._ridge import PairwiseKernel as PairwiseKernel  # for pickles
from ._saving import load

with _suppress(ImportError):  # skl2onnx is optional, and knows only the converters it is told of
    from . import _onnx  # noqa: F401

__all__ = [
    "GPKernel",
    "GaussianProcessRegressor",
    "KernelClassifier",
    "KernelFeatures",
    "KernelRegressor",
    "KernelRidge",
    "TableEncoder",
    "from_estimator",
    "load",
]
