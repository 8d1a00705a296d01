"""How much of a function's change each feature accounts for."""

from collections.abc import Callable

import numpy as np

from .._linalg.spreads import deviations, winsorised
from .._native.types import Array
from .._runtime import threads
from .._runtime.arrays import clean

#: The entries of the gradient that are held at a time, and the rows that give the spreads.
_BLOCK, _SPREAD_ROWS = 1 << 20, 1 << 14


def importances(gradient: Callable[[Array], Array], X: Array, p: Array, k: int) -> Array:
    """For a function with k outputs, among rows with the weights p."""
    (m, d), some = X.shape, slice(None, None, -(-len(X) // _SPREAD_ROWS))
    spread = deviations(winsorised(X[some], p[some]), p[some] / p[some].sum())
    sizes = np.zeros((k, d))
    for rows in threads.slices(m, max(_BLOCK // (k * d), 1)):
        slopes = gradient(clean(X[rows])).reshape(-1, k, d) * spread
        sizes = np.hypot(
            sizes, np.hypot.reduce(slopes * np.sqrt(p[rows])[:, None, None], initial=0)
        )
    totals = sizes.sum(axis=1, keepdims=True)
    shares = (sizes / np.where(totals > 0, totals, 1)).sum(axis=0)
    return np.asarray(shares / (shares.sum() or 1))
