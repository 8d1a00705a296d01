"""The periodic kernel: a Gaussian between points wound round a circle."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays
from ._base import Kernel
from ._columns.formula import Step
from ._columns.maps import Circle, Map, origin_of
from ._fields import as_lengths, check_lengths
from ._profiles import profile_columns


@dataclass(frozen=True)
class Periodic(Kernel):
    """``exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / length_scale_j^2)``

    Either field is one number or one per feature. ``period`` is in the units of X, and
    ``length_scale`` has none. With one feature this is scikit-learn's ``ExpSineSquared``.

    Examples
    --------
    >>> Periodic(period=7.0)([[0.0]], [[3.5], [700.0]]).round(4)
    array([[0.1353, 1.    ]])
    """

    length_scale: Any = 1.0
    _: KW_ONLY
    period: Any = 1.0
    _differentiable = True
    _diagonal_bound = 1.0

    def __post_init__(self) -> None:
        for name in self._learned:
            self._set(name, as_lengths(getattr(self, name), name))
        scale, period = self.length_scale, self.period
        if isinstance(scale, tuple) and isinstance(period, tuple) and len(scale) != len(period):
            raise ValueError(
                f"length_scale has {len(scale)} features, but period has {len(period)}"
            )

    @property
    def _learned(self) -> tuple[str, ...]:
        return "length_scale", "period"

    @property
    def _steepness(self) -> float:
        return math.tau / float(np.min(np.multiply(self.period, self.length_scale)))

    def _lengths(self, d: int) -> Array:
        # Near its peak K is a Gaussian of this width, and it is least at half a period.
        share = np.minimum(np.divide(self.length_scale, math.tau), 0.5)
        return np.full(d, np.multiply(share, self.period))

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name)
        for field in self._learned:
            check_lengths(X, name, getattr(self, field), field)
        return X

    def _diagonal(self, X: Points) -> Array:
        return np.ones(X.shape[0])

    def _map(self, Z: Points) -> Map:
        return Circle(np.asarray(self.period), origin_of(Z))

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        leaf = profile_columns(("gaussian", 0.0, 0.0), self.length_scale, Z, dtype)
        return [Step("leaf", view=view, leaf=leaf), Step("map", view=view)]
