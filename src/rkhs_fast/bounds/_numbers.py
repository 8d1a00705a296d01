"""Arguments that are a number or an array of numbers, and results of the same shape."""

from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.arrays import as_real


def as_numbers(value: Any, name: str, *, at_least: float) -> Array:
    numbers = as_real(value, name).astype(np.float64)
    if numbers.size and numbers.min() < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, got {numbers.min():g}")
    return numbers


def unwrap(values: Any) -> Any:
    """A float in place of an array without axes."""
    return values if np.ndim(values) else float(values)


def times(factor: float, values: Any) -> Array:
    """A product in which zero wins over inf: the zero function is bounded under any kernel."""
    product = np.zeros(np.shape(values))
    np.multiply(factor, values, out=product, where=(values != 0) & (factor != 0))
    return product
