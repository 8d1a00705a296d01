"""Weighted statistics of columns, some of them robust to outliers. `p` holds the rows' weights."""

from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.arrays import clean
from .dense import dot

#: A column's usual distance from its median is the one that covers this share of the rows. The
#: value is chosen so that no count of equally weighted rows ties with it.
_ORDINARY_SHARE = 0.7937
#: An entry is extreme beyond this many usual distances: five deviations of a normal distribution.
_EXTREME_FACTOR = 4.0
#: A cumulative weight within this share of a quantile's level has reached it, but for rounding.
_TIE_TOLERANCE = 1e-12


def winsorised(values: Array, p: Array, ordinary: float = _ORDINARY_SHARE) -> Array:
    """Each column minus its median, with extreme entries clipped. A constant column becomes 0.

    The bound comes from the entries that differ from the median, so that a rarely set binary
    feature is not clipped to zero. `ordinary` is the share of those that sets the usual distance.
    """
    values = clean(values) - quantiles(clean(values), p, 0.5)
    order = np.argsort(sizes := np.abs(values), axis=0)
    sizes = np.take_along_axis(sizes, order, axis=0)
    below = np.cumsum(p[order] * (sizes > 0), axis=0)
    usual = sizes[np.argmax(below >= ordinary * below[-1], axis=0), np.arange(sizes.shape[1])]
    return np.asarray(values.clip(-_EXTREME_FACTOR * usual, _EXTREME_FACTOR * usual))


def deviations(values: Array, p: Array) -> Array:
    """The weighted standard deviation of each column."""
    values = clean(values) - clean(values[0])  # which makes a constant column exactly 0
    values -= np.einsum("i,ij", p, values)
    unit = np.maximum(np.abs(values).max(axis=0), 1e-300)
    return np.asarray(unit * np.sqrt(np.einsum("i,ij->j", p, (values / unit) ** 2)))


def robust_deviations(values: Array, p: Array) -> Array:
    return deviations(winsorised(values, p), p)


def group_means(group: Array, p: Array, values: Array) -> tuple[Array, Array]:
    """Each group's weight, and the weighted mean of its rows."""
    total = np.bincount(group, p)
    means = np.zeros((len(total), values.shape[1]))
    np.add.at(means, group, (p / total[group])[:, None] * values)
    return total, means


def quantiles(values: Array, p: Array, level: float) -> Array:
    """The weighted quantile of each column."""
    order = np.argsort(values, axis=0)
    at = np.argmax(np.cumsum(p[order], axis=0) >= level * p.sum() * (1 - _TIE_TOLERANCE), axis=0)
    return np.asarray(np.take_along_axis(values, order, axis=0)[at, np.arange(len(at))])


def z_score(gains: Array, p: Array, count: Any = 1, group: Array | None = None) -> float:
    """The weighted mean of the gains, divided by its standard error.

    A row may stand for `count` observations. The rows of one `group` count as one observation.
    """
    terms = p * (gains - (mean := dot(p, gains))) / np.sqrt(count)
    error = np.hypot.reduce(terms if group is None else np.bincount(group, terms))
    return float(mean / (error or 1e-300))
