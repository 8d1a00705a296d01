"""The size of the exact square-loss solution, without solving for it (Proposition 5.3)."""

import math
from dataclasses import dataclass
from typing import Any

from .._runtime.scalars import as_flag
from ..kernels import Kernel
from ._design import WeightedRows, check_penalty
from ._eigenvalues import enclose


@dataclass(frozen=True)
class SolutionBounds:
    """Upper bounds for the exact solution g, made by :func:`solution_bounds`.

    Attributes
    ----------
    variation : float
        On the sum of the sizes of g's weights, and so on its variation norm.
    norm : float
        On its RKHS norm.
    variance : float
        On ``a = s^2 variation(g)^2 - |g|^2``, the constant of :func:`maurey_jones_barron`.
    """

    variation: float
    norm: float
    variance: float


def from_eigenvalues(sample: WeightedRows, low: float, high: float) -> SolutionBounds:
    """c = P^1/2 v with (S + reg) v = P^1/2 y, so |c|_1 <= |v| and |g|^2 = v'S v."""
    size = math.sqrt(sample.problem.spread.sum()) / (sample.problem.reg + low)
    return SolutionBounds(size, math.sqrt(high) * size, max(sample.height - low, 0.0) * size * size)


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
        Take the smallest eigenvalue as 0, which gives the weaker equations 10 to 12.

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
    low, high, _ = enclose(sample)
    return from_eigenvalues(sample, 0.0 if simplified else low, high)
