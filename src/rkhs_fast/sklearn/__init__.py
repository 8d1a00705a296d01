"""scikit-learn estimators. They need scikit-learn 1.6 or later."""

try:
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        'rkhs_fast.sklearn needs scikit-learn 1.6 or later: pip install "scikit-learn>=1.6"'
    ) from error

from ._classifier import KernelClassifier
from ._convert import from_estimator
from ._features import KernelFeatures
from ._gp import GaussianProcessRegressor
from ._named import PairwiseKernel as PairwiseKernel  # for pickles
from ._regressor import KernelRegressor
from ._ridge import KernelRidge

__all__ = [
    "GaussianProcessRegressor",
    "KernelClassifier",
    "KernelFeatures",
    "KernelRegressor",
    "KernelRidge",
    "from_estimator",
]
