"""Bounds on the exact square-loss problem that need only the extreme eigenvalues of K.

`condition` gives the condition number of its linear system. `solution_bounds` bounds the size of
its solution without solving for it (Proposition 5.3).
"""

import math
from dataclasses import dataclass
from typing import Any

from .._runtime.scalars import as_flag, as_number
from ..kernels import Kernel
from ._eigenvalues import eigenvalue_interval
from ._inputs import WeightedRows, check_penalty


@dataclass(frozen=True)
class Condition:
    """The condition number of ``S + reg I`` and its two bounds, made by :func:`condition`.

    Attributes
    ----------
    smallest, largest : float
        Every eigenvalue of ``S = P^1/2 K P^1/2`` lies between these. With equal weights, S is
        K / m.
    exact : bool
        Whether they are the extreme eigenvalues up to rounding. If not, the condition number and
        the other results here are upper bounds.
    reg : float
        The weight of the penalty.
    """

    __module__ = "rkhs_fast.bounds"

    smallest: float
    largest: float
    exact: bool
    reg: float

    @property
    def number(self) -> float:
        """The condition number, ``(reg + largest) / (reg + smallest)``."""
        return _ratio(self.reg + self.largest, self.reg + self.smallest)

    @property
    def kernel_bound(self) -> float:
        """A bound on :attr:`number` at every reg: ``largest / smallest`` (equation 3)."""
        return _ratio(self.largest, self.smallest)

    @property
    def reg_bound(self) -> float:
        """A bound on :attr:`number` however singular K is: ``1 + largest / reg`` (equation 4)."""
        return 1 + _ratio(self.largest, self.reg)

    def reg_for(self, limit: float) -> float:
        """The smallest reg at which :attr:`number` is at most `limit`.

        Parameters
        ----------
        limit : float
            The largest acceptable condition number. It must exceed 1.

        Returns
        -------
        float
        """
        limit = as_number(limit, "limit", above=1)
        # The factor keeps rounding from leaving the number just above the limit.
        return max((self.largest * (1 + 1e-15) - limit * self.smallest) / (limit - 1), 0.0)


def condition(X: Any, kernel: Kernel, *, reg: float = 0.0, sample_weight: Any = None) -> Condition:
    """The 2-norm condition number of the exact square-loss system, and its bounds.

    The matrix is ``S + reg I`` with ``S = P^1/2 K P^1/2``; for equal weights, a multiple of
    ``K + reg m I``. Above 3000 rows, or if K does not fit in memory, K is never stored.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    kernel : Kernel
    reg : float
        The weight of the penalty. It must not be negative.
    sample_weight : array-like of shape (m,), optional

    Returns
    -------
    Condition

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> twins = rf.bounds.condition([[0.0], [0.0]], rf.Gaussian(), reg=0.01)
    >>> round(twins.number), twins.kernel_bound, round(twins.reg_for(11), 6)
    (101, inf, 0.1)
    """
    reg = as_number(reg, "reg", at_least=0)
    return Condition(*eigenvalue_interval(WeightedRows.of_inputs(X, kernel, sample_weight)), reg)


@dataclass(frozen=True)
class SolutionBounds:
    """Upper bounds for the exact solution g, made by :func:`solution_bounds`.

    Attributes
    ----------
    variation : float
        A bound on the sum of the sizes of g's weights, and so on its variation norm.
    norm : float
        A bound on g's RKHS norm.
    variance : float
        A bound on ``a = s^2 variation(g)^2 - |g|^2``, the constant of :func:`maurey_jones_barron`.
    """

    __module__ = "rkhs_fast.bounds"

    variation: float
    norm: float
    variance: float


def solution_bounds(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: float,
    sample_weight: Any = None,
    intercept: bool = False,
    simplified: bool = False,
) -> SolutionBounds:
    """Bound the exact square-loss solution by the size of y and K's extreme eigenvalues.

    Parameters
    ----------
    X, y, kernel, reg, sample_weight, intercept
        The problem, as for :func:`rkhs_fast.fit_exact`.
    simplified : bool
        Take the smallest eigenvalue as 0, which gives simpler and weaker bounds (equations 10
        to 12).

    Returns
    -------
    SolutionBounds

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> bound = rf.bounds.solution_bounds([[0.0], [99.0]], [3.0, -3.0], rf.Gaussian(), reg=0.5)
    >>> round(bound.variation, 6), round(bound.variance, 6)
    (3.0, 4.5)
    """
    simplified = as_flag(simplified, "simplified")
    sample = WeightedRows.of(
        X, y, kernel, reg=reg, sample_weight=sample_weight, intercept=intercept
    )
    check_penalty(sample.problem.reg)
    low, high, _ = eigenvalue_interval(sample)
    return bounds_from_eigenvalues(sample, 0.0 if simplified else low, high)


def bounds_from_eigenvalues(sample: WeightedRows, low: float, high: float) -> SolutionBounds:
    """The bounds on the exact solution, given that the eigenvalues of S lie in [low, high].

    Its weights are c = P^1/2 v, where (S + reg) v = P^1/2 y. So |c|_1 <= |v| and |g|^2 = v'S v.
    """
    size = math.sqrt(sample.problem.spread.sum()) / (sample.problem.reg + low)
    return SolutionBounds(
        size, math.sqrt(high) * size, max(sample.max_diagonal - low, 0.0) * size * size
    )


def _ratio(a: float, b: float) -> float:
    return a / b if b else math.inf
