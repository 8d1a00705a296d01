"""What follows from a bound on the least excess of n units, whatever gave that bound."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.scalars import as_number
from ._numbers import as_numbers, unwrap


class Guarantee(ABC):
    """The methods that all rates share."""

    @abstractmethod
    def _least_excess(self, n: Array) -> Array:
        """R_n, which does not rise with n."""

    @abstractmethod
    def _distance(self, excess: Array) -> Array:
        """How far from g a function of this excess can be."""

    def excess(self, n: Any, *, slack: Any = 0.0) -> Any:
        """A bound on the excess of any model within `slack` of the best E that n units reach.

        n and `slack` are numbers or arrays, and the result has their broadcast shape.
        """
        n, slack = as_numbers(n, "n", at_least=1), as_numbers(slack, "slack", at_least=0)
        return unwrap(self._least_excess(n) + slack)

    def rkhs_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """A bound on that model's distance from the exact solution in the RKHS norm."""
        return unwrap(self._distance(np.asarray(self.excess(n, slack=slack))))

    def units_for(self, excess: float, *, slack: float = 0.0) -> int:
        """The smallest n at which the bound is at most `excess`.

        It is often more than the number of rows, with which the exact model has no excess at all.
        """
        excess, slack = as_number(excess, "excess", above=0), as_number(slack, "slack", at_least=0)
        if slack >= excess:
            raise ValueError(f"excess must be greater than slack, got {excess:g} and {slack:g}")

        def reaches(n: int) -> bool:
            return bool(self._least_excess(np.asarray(float(n))) + slack <= excess)

        low, high = 0, 1
        while not reaches(high):
            low, high = high, 2 * high
            if high > 1e300:
                raise ValueError(f"the bound stays above {excess:g} for every n up to 1e300")
        while high - low > 1:  # the bisect module stops at 2^63
            middle = (low + high) // 2
            low, high = (low, middle) if reaches(middle) else (middle, high)
        return high
