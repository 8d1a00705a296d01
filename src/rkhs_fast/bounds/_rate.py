"""A rate for one learning problem."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native.types import Array
from ..kernels import Kernel
from ..losses import Loss
from ._design import HypothesisError
from ._guarantee import Guarantee
from ._numbers import times, unwrap


@dataclass(frozen=True, kw_only=True)
class Rate(Guarantee):
    """Some n-unit model has an excess of at most ``u / (n + shift) + v / sqrt(n)``.

    Made by :func:`rate`. The model's centres can be taken from the rows, so the bound holds for
    free centres too.

    Attributes
    ----------
    method : str
    u, v, shift : float
    kernel, loss, reg, intercept
        The problem.
    """

    method: str
    u: float
    v: float
    shift: float
    kernel: Kernel
    loss: str | Loss
    reg: float
    intercept: bool

    def _least_excess(self, n: Array) -> Array:
        return np.asarray(self.u / (n + self.shift) + self.v / np.sqrt(n))

    def _distance(self, excess: Array) -> Array:
        return np.asarray(np.sqrt(excess) / math.sqrt(self.reg))

    @property
    def caveat(self) -> str | None:
        """The hypothesis whose failure makes :meth:`sup_distance` inf, if one fails."""
        if self.intercept and self.loss != "square":
            return "only the square loss bounds the difference between two intercepts"
        if math.isinf(self.kernel._height):
            return (
                f"a uniform bound needs a bounded kernel, but K(x, x) has no known bound for "
                f"{type(self.kernel).__name__}; pointwise_distance gives bounds at given points"
            )
        return None

    def sup_distance(self, n: Any, *, slack: Any = 0.0) -> Any:
        """A bound on that model's difference from the exact prediction, over all inputs.

        It is inf where it cannot be proved, and :attr:`caveat` then says why.
        """
        excess = np.asarray(self.excess(n, slack=slack))
        if self.intercept and self.loss != "square":
            return unwrap(np.full_like(excess, math.inf))
        gain = self.kernel._height / self.reg
        if self.intercept:
            # For a difference h + b with mean t over the rows, |h(x) + b| <= 2 s |h| + |t|, and
            # the excess is at least reg |h|^2 + t^2.
            gain = 4 * gain + 1
        return unwrap(times(math.sqrt(gain), np.sqrt(excess)))

    def sharpened(self) -> "Rate":
        """The same square-loss theorem without its term in ``1 / sqrt(n)``.

        That term comes from the slope of E, which is zero at the minimiser.
        """
        if self.loss != "square":
            raise HypothesisError(f"the sharper form needs the square loss, got {self.loss!r}")
        # "outputs" bounds u / n + 2 u / sqrt(n) by v / sqrt(n), with v = 3 u.
        u = self.u + self.v / 3 * (self.method == "outputs")
        return dataclasses.replace(self, u=u, v=0.0)
