"""Validation of the rows' weights."""

import math
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime import arrays

#: Weights within this many powers of ten of 1 are safe to sum and to divide by.
_SAFE_DECADES = 100


def as_sample_weight(sample_weight: Any, m: int) -> Array:
    weight = arrays.as_real(sample_weight, "sample_weight")
    if weight.shape != (m,):
        raise ValueError(f"sample_weight must have shape ({m},), got {weight.shape}")
    if m and weight.min() < 0:
        at = int(np.argmax(weight < 0))
        raise ValueError(
            f"sample_weight must not be negative, but sample_weight[{at}] is {weight[at]}"
        )
    return weight


def weight_divisor(largest: float) -> float:
    """1, unless the weights' sum or its inverse could overflow."""
    if largest == 0:
        raise ValueError("sample_weight is zero for every row; some weight must be positive")
    return largest if abs(math.log10(largest)) > _SAFE_DECADES else 1.0
