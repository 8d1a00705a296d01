"""scikit-learn's kernels, as ours."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels

from .._native.types import Array, Points
from .._runtime.arrays import is_dense, narrowed, stack
from ..kernels import Gaussian, Kernel, LaplacianL1, Linear, Polynomial


def built_in(kernel: Any, gamma: float, degree: float, coef0: float) -> Kernel | None:
    """Our kernel with the same values, if there is one."""
    if isinstance(kernel, Kernel):
        return kernel
    if kernel == "linear":
        return Linear()
    if not 1e-200 < gamma < 1e200:
        return None
    if kernel == "rbf":
        return Gaussian.from_gamma(gamma)
    if kernel == "laplacian":
        return LaplacianL1(1 / gamma)
    if kernel in ("poly", "polynomial") and degree in range(1, 1001) and coef0 >= 0:
        return Polynomial(1 / math.sqrt(gamma), degree=int(degree), offset=coef0)
    return None


@dataclass(frozen=True)
class PairwiseKernel:
    """``pairwise_kernels`` in float64, as the function of a CustomKernel."""

    __module__ = "rkhs_fast.sklearn"  # pickles hold this name, which outlasts the private layout

    metric: Any
    params: dict[str, Any]

    @classmethod
    def of(cls, ridge: Any) -> "PairwiseKernel":
        if callable(ridge.kernel):
            return cls(ridge.kernel, dict(ridge.kernel_params or {}))
        params = {"gamma": ridge.gamma, "degree": ridge.degree, "coef0": ridge.coef0}
        return cls(ridge.kernel, {name: v for name, v in params.items() if v is not None})

    def __call__(self, A: Points, B: Points | None = None) -> Array:
        # Copies, because some of scikit-learn's kernels refuse read-only arrays.
        A, B = A.astype(np.float64), None if B is None else B.astype(np.float64)
        params = self.params
        if isinstance(self.metric, str) and not (is_dense(A) or (B is not None and is_dense(B))):
            # scikit-learn's sparse products take memory for every feature, used or not.
            params, count = {"gamma": 1 / A.shape[1]} | params, A.shape[0]
            both = narrowed(stack(A, A[:0] if B is None else B))[1]
            A, B = both[:count], None if B is None else both[count:]
        K = pairwise_kernels(A, B, metric=self.metric, filter_params=True, **params)
        return np.asarray(K)


def ridge_kernel(ridge: Any) -> Kernel | None:
    """The built-in kernel of a KernelRidge, ours or scikit-learn's, that has seen its data."""
    gamma = 1 / ridge.n_features_in_ if ridge.gamma is None else ridge.gamma
    return built_in(ridge.kernel, gamma, ridge.degree, ridge.coef0)
