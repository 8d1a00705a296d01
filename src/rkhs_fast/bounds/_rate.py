"""Rates: bounds R_n on the least excess that n units can reach, and what follows from them.

`BaseRate` turns R_n into distances from the exact solution, and into numbers of units. `Rate` is
the R_n of one kernel problem, whose constants `_methods` computes. `GeneralRate` is the R_n of any
functional on a Hilbert space, from its moduli of continuity and convexity (Theorem 4.2).
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.scalars import as_number
from ..kernels import Kernel
from ..losses import Loss, _as_loss
from ._approximation import sampling_variance
from ._inputs import HypothesisError, as_numbers, times, unwrap

#: A distance is sought between this and its reciprocal.
_MAX_DISTANCE = 1e100
#: The bisection for a distance stops at about float64's relative precision.
_RELATIVE_TOLERANCE = 1e-15


class BaseRate(ABC):
    """The methods that all rates share."""

    @abstractmethod
    def _min_excess_bound(self, n: Array) -> Array:
        """R_n, the bound on the least excess of n units. It does not rise with n."""

    @abstractmethod
    def _distance(self, excess: Array) -> Array:
        """How far from g a function of this excess can be."""

    def excess(self, n: Any, *, slack: Any = 0.0) -> Any:
        """Bound the excess of any model that is within `slack` of the best model of n units.

        Parameters
        ----------
        n : int or array-like
            The number of units, at least 1.
        slack : float or array-like
            How far the model's E may be above the lowest E that n units reach.

        Returns
        -------
        float or ndarray
            It has the broadcast shape of `n` and `slack`.
        """
        n, slack = as_numbers(n, "n", at_least=1), as_numbers(slack, "slack", at_least=0)
        return unwrap(self._min_excess_bound(n) + slack)

    def rkhs_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """Bound the RKHS distance from the exact solution, for a model as in :meth:`excess`.

        Parameters
        ----------
        n : int or array-like
            The number of units, at least 1.
        slack : float or array-like
            How far the model's E may be above the lowest E that n units reach.

        Returns
        -------
        float or ndarray
            It has the broadcast shape of `n` and `slack`.
        """
        return unwrap(self._distance(np.asarray(self.excess(n, slack=slack))))

    def units_for(self, excess: float, *, slack: float = 0.0) -> int:
        """The smallest n at which the bound is at most `excess`.

        It is often more than the number of rows, although the exact model has only that many units
        and no excess at all.

        Parameters
        ----------
        excess : float
            The excess to guarantee. It must be greater than `slack`.
        slack : float
            How far the model's E may be above the lowest E that n units reach.

        Returns
        -------
        int
        """
        excess, slack = as_number(excess, "excess", above=0), as_number(slack, "slack", at_least=0)
        if slack >= excess:
            raise ValueError(f"excess must be greater than slack, got {excess:g} and {slack:g}")

        def reaches(n: int) -> bool:
            return bool(self._min_excess_bound(np.asarray(float(n))) + slack <= excess)

        low, high = 0, 1
        while not reaches(high):
            low, high = high, 2 * high
            if high > 1e300:
                raise ValueError(f"the bound stays above {excess:g} for every n up to 1e300")
        while high - low > 1:  # the bisect module stops at 2^63
            middle = (low + high) // 2
            low, high = (low, middle) if reaches(middle) else (middle, high)
        return high


@dataclass(frozen=True, kw_only=True)
class Rate(BaseRate):
    """Some n-unit model has an excess of at most ``u / (n + shift) + v / sqrt(n)``.

    Made by :func:`rate`. The model's centres can be taken from the rows, so the bound holds for
    free centres too.

    Attributes
    ----------
    method : str
        The method of :func:`rate` that gave the bound.
    u, v, shift : float
        The constants of the bound.
    loss, reg, intercept, kernel
        The problem that the bound is about.
    """

    __module__ = "rkhs_fast.bounds"

    method: str
    u: float
    v: float
    shift: float
    kernel: Kernel
    loss: str | Loss
    reg: float
    intercept: bool

    def _min_excess_bound(self, n: Array) -> Array:
        return np.asarray(self.u / (n + self.shift) + self.v / np.sqrt(n))

    def _distance(self, excess: Array) -> Array:
        return np.asarray(np.sqrt(excess) / math.sqrt(self.reg))

    @property
    def caveat(self) -> str | None:
        """The hypothesis whose failure makes :meth:`sup_distance` inf, if one fails."""
        if self.intercept and not _as_loss(self.loss)._quadratic:
            return "only the square loss bounds the difference between two intercepts"
        if math.isinf(self.kernel._diagonal_bound):
            return (
                f"a uniform bound needs a bounded kernel, but K(x, x) has no known bound for "
                f"{type(self.kernel).__name__}; pointwise_distance gives bounds at given points"
            )
        return None

    def sup_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """Bound the largest difference from the exact prediction, for a model as in :meth:`excess`.

        The bound holds over all inputs. It is inf where it cannot be proved, and :attr:`caveat`
        then says why.

        Parameters
        ----------
        n : int or array-like
            The number of units, at least 1.
        slack : float or array-like
            How far the model's E may be above the lowest E that n units reach.

        Returns
        -------
        float or ndarray
            It has the broadcast shape of `n` and `slack`.
        """
        excess = np.asarray(self.excess(n, slack=slack))
        if self.intercept and not _as_loss(self.loss)._quadratic:
            return unwrap(np.full_like(excess, math.inf))
        gain = self.kernel._diagonal_bound / self.reg
        if self.intercept:
            # For a difference h + b with mean t over the rows, |h(x) + b| <= 2 s |h| + |t|, and
            # the excess is at least reg |h|^2 + t^2.
            gain = 4 * gain + 1
        return unwrap(times(math.sqrt(gain), np.sqrt(excess)))

    def sharpened(self) -> "Rate":
        """The same square-loss bound without its term in ``1 / sqrt(n)``.

        That term comes from the slope of E, which is zero at the minimiser.

        Returns
        -------
        Rate
            Its ``v`` is 0.

        Raises
        ------
        HypothesisError
            If the loss is not the square loss.
        """
        if not _as_loss(self.loss)._quadratic:
            raise HypothesisError(f"the sharper form needs the square loss, got {self.loss!r}")
        # "outputs" bounds u / n + 2 u / sqrt(n) by v / sqrt(n), with v = 3 u.
        u = self.u + self.v / 3 * (self.method == "outputs")
        return dataclasses.replace(self, u=u, v=0.0)


@dataclass(frozen=True)
class GeneralRate(BaseRate):
    """The bound ``continuity(sqrt(variance / n))``, made by :func:`general_rate`.

    Attributes
    ----------
    continuity : callable
        The functional's modulus of continuity at its minimiser.
    convexity : callable or None
        Its modulus of convexity, if one is known.
    variance : float
        The constant a of :func:`maurey_jones_barron`.
    radius : float
        A bound on the norm of every element of the dictionary.
    """

    __module__ = "rkhs_fast.bounds"

    continuity: Callable[[float], float]
    convexity: Callable[[float], float] | None
    variance: float
    radius: float

    def _min_excess_bound(self, n: Array) -> Array:
        return _elementwise(
            lambda t: _checked_value(self.continuity, "continuity", t), np.sqrt(self.variance / n)
        )

    def _distance(self, excess: Array) -> Array:
        return _elementwise(self._invert_convexity, excess)

    def _invert_convexity(self, excess: float) -> float:
        """The largest t with convexity(t) <= excess, rounded up.

        Bisection keeps the result an upper bound, whereas a root finder may stop short of it.
        """
        convexity = self.convexity
        if convexity is None:
            return math.inf
        low, high = 0.0, 1.0
        while _checked_value(convexity, "convexity", high) <= excess:
            low, high = high, 2 * high
            if high > _MAX_DISTANCE:
                return math.inf
        while high - low > _RELATIVE_TOLERANCE * high and high > 1 / _MAX_DISTANCE:
            middle = (low + high) / 2
            inside = _checked_value(convexity, "convexity", middle) <= excess
            low, high = (middle, high) if inside else (low, middle)
        return high

    def sup_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """Bound the inner product of f - g with any element of the dictionary.

        Here f is a model as in :meth:`excess`, and g is the minimiser. For kernel units, the inner
        product is the difference in prediction at the element's centre.

        Parameters
        ----------
        n : int or array-like
            The number of units, at least 1.
        slack : float or array-like
            How far the model's E may be above the lowest E that n units reach.

        Returns
        -------
        float or ndarray
            It has the broadcast shape of `n` and `slack`.
        """
        return unwrap(times(self.radius, np.asarray(self.rkhs_distance(n, slack=slack))))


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
        The minimiser's variation norm and norm, and a bound on the norms of the dictionary's
        elements, as for :func:`maurey_jones_barron`.

    Returns
    -------
    GeneralRate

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


def _elementwise(function: Callable[[float], float], values: Array) -> Array:
    return np.array([function(float(value)) for value in values.flat]).reshape(values.shape)


def _checked_value(modulus: Callable[[float], float], name: str, t: float) -> float:
    value = modulus(t)
    return math.inf if value == math.inf else as_number(value, f"{name}({t:g})", at_least=0)
