"""The rate for any functional on a Hilbert space, from its moduli (Theorem 4.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.scalars import as_number
from ._approximation import sampling_variance
from ._numbers import times, unwrap
from ._rate import Guarantee

#: A distance is sought between this and its inverse, to float64's relative precision.
_FARTHEST, _PRECISION = 1e100, 1e-15


@dataclass(frozen=True)
class GeneralRate(Guarantee):
    """The bound ``continuity(sqrt(variance / n))``, made by :func:`general_rate`."""

    continuity: Callable[[float], float]
    convexity: Callable[[float], float] | None
    variance: float
    radius: float

    def _least_excess(self, n: Array) -> Array:
        return _each(lambda t: _value(self.continuity, "continuity", t), np.sqrt(self.variance / n))

    def _distance(self, excess: Array) -> Array:
        return _each(self._farthest, excess)

    def _farthest(self, excess: float) -> float:
        """The last t with convexity(t) <= excess, from above. A root finder may stop before it."""
        convexity = self.convexity
        if convexity is None:
            return math.inf
        low, high = 0.0, 1.0
        while _value(convexity, "convexity", high) <= excess:
            low, high = high, 2 * high
            if high > _FARTHEST:
                return math.inf
        while high - low > _PRECISION * high and high > 1 / _FARTHEST:
            middle = (low + high) / 2
            inside = _value(convexity, "convexity", middle) <= excess
            low, high = (middle, high) if inside else (low, middle)
        return high

    def sup_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """A bound on the inner product of the difference with any element of the dictionary.

        For kernel units, that is the difference in prediction at the elements' centres.
        """
        return unwrap(times(self.radius, np.asarray(self.rkhs_distance(n, slack=slack))))


def _each(function: Callable[[float], float], values: Array) -> Array:
    return np.array([function(float(value)) for value in values.flat]).reshape(values.shape)


def _value(modulus: Callable[[float], float], name: str, t: float) -> float:
    value = modulus(t)
    return math.inf if value == math.inf else as_number(value, f"{name}({t:g})", at_least=0)


def general_rate(
    continuity: Callable[[float], float],
    convexity: Callable[[float], float] | None = None,
    *,
    variation: float,
    norm: float,
    radius: float = 1.0,
) -> GeneralRate:
    """How fast the minimum of a functional over n elements of a dictionary nears the true one.

    Parameters
    ----------
    continuity : callable
        A non-decreasing bound on the functional's rise within distance t of its minimiser.
    convexity : callable, optional
        A non-decreasing modulus of convexity. Without one, the distances are inf.
    variation, norm, radius : float
        Of the minimiser and the dictionary, as for :func:`maurey_jones_barron`.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rate = rf.bounds.general_rate(lambda t: 4 * t, lambda t: t**3, variation=5.0, norm=3.0)
    >>> rate.excess(4), round(rate.rkhs_distance(4), 6), rate.units_for(1.0)
    (8.0, 2.0, 256)
    """
    if not callable(continuity):
        raise TypeError(f"continuity must be callable, got {continuity!r}")
    if convexity is not None and not callable(convexity):
        raise TypeError(f"convexity must be callable or None, got {convexity!r}")
    variance = sampling_variance(variation, norm, radius)
    return GeneralRate(continuity, convexity, variance, float(radius))
