"""The sizes of columns, which a few extreme rows do not set."""

import numpy as np

from .._native.types import Array
from .._runtime.arrays import clean
from .dense import quantiles

#: An entry is extreme beyond the second times the distance from the median that holds the first
#: share of the rows: five deviations of a normal. No count of equal weights ties with that share.
_ORDINARY, _EXTREME = 0.7937, 4.0


def winsorised(values: Array, p: Array, ordinary: float = _ORDINARY) -> Array:
    """Each column about its median, with extreme entries pulled in. A constant becomes 0.

    The bound comes from the entries that differ from the median, so a rare flag keeps its size.
    """
    values = clean(values) - quantiles(clean(values), p, 0.5)
    order = np.argsort(sizes := np.abs(values), axis=0)
    sizes = np.take_along_axis(sizes, order, axis=0)
    below = np.cumsum(p[order] * (sizes > 0), axis=0)
    usual = sizes[np.argmax(below >= ordinary * below[-1], axis=0), np.arange(sizes.shape[1])]
    return np.asarray(values.clip(-_EXTREME * usual, _EXTREME * usual))


def deviations(values: Array, p: Array) -> Array:
    """The weighted standard deviation of each column."""
    values = clean(values) - clean(values[0])  # which makes a constant column exactly 0
    values -= np.einsum("i,ij", p, values)
    unit = np.maximum(np.abs(values).max(axis=0), 1e-300)
    return np.asarray(unit * np.sqrt(np.einsum("i,ij->j", p, (values / unit) ** 2)))


def robust_deviations(values: Array, p: Array) -> Array:
    return deviations(winsorised(values, p), p)
