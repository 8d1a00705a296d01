"""The rounding error of a model whose weights cancel.

No residual or gap shows it, since those are computed from the same rounded K.
"""

import math

import numpy as np

from .._linalg.dense import column_dots
from .._problem import Solution
from .._types import Array


def prediction_error(solution: Solution, scales: Array, height: float) -> float:
    """The likely error where K(x, x) is `height`, relative to each output's scale."""
    roots = np.sqrt(solution.kernel._diagonal(solution.centers))
    terms = solution.weights / np.where(scales > 0, scales, 1) * roots[:, None]
    return 1e-16 * math.sqrt(column_dots(terms, terms).max() * height)
