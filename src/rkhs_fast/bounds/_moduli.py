"""How fast E can change, and how fast it must grow away from its minimum (Proposition 5.1)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._linalg.dense import dot, row_dots
from .._problem import Problem
from .._problem.arguments import as_problem
from .._runtime.scalars import as_number
from ..kernels import Kernel
from ..losses import Loss
from ._design import Design, check_penalty
from ._numbers import as_numbers, unwrap


@dataclass(frozen=True)
class Modulus:
    """The function ``t -> quadratic t^2 + linear t``, of a number or an array."""

    quadratic: float
    linear: float = 0.0

    def __call__(self, t: Any) -> Any:
        t = as_numbers(t, "t", at_least=0)
        return unwrap((self.quadratic * t + self.linear) * t)


def lipschitz_constant(problem: Problem) -> float:
    """The largest Euclidean norm of V's gradient in a row's outputs; inf for the square loss."""
    if problem.loss._coupled:
        return math.sqrt(2)  # the distance between two probability vectors
    slopes = problem.loss._box(np.array([[-1.0], [1.0]]))
    return float(np.abs(slopes).max()) * math.sqrt(problem.k)


def modulus_of_continuity(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: float,
    norm: float,
    loss: str | Loss = "square",
    sample_weight: Any = None,
) -> Modulus:
    """A bound on ``|E(f + h) - E(f)|`` for ``|f| <= norm`` and ``|h| <= t``, as a function of t.

    For the square loss it is ``(s^2 + reg) (t^2 + 2 norm t) + 2 s t sum_i p_i |y_i|``. The
    preprint has the least ``|y_i|`` in place of their mean, which is false. For a loss with
    Lipschitz constant L it is ``reg (t^2 + 2 norm t) + L s t``.

    Parameters
    ----------
    X, y, kernel, reg, loss, sample_weight
        The problem, as for :func:`rkhs_fast.fit_exact`.
    norm : float
        The RKHS norm of f, which has no intercept.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X, y = [[0.0], [99.0]], [0.0, 1.0]
    >>> rf.bounds.modulus_of_continuity(X, y, rf.Gaussian(), reg=1.0, norm=0.0)
    Modulus(quadratic=2.0, linear=1.0)
    """
    norm = as_number(norm, "norm", at_least=0)
    problem = as_problem(
        X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight, needs_all="a bound"
    )
    sample = Design(problem)
    if problem.loss._quadratic:
        quadratic = sample.height + problem.reg
        slope = 2 * dot(sample.p, np.sqrt(row_dots(sample.y, sample.y)))
    else:
        quadratic, slope = problem.reg, lipschitz_constant(problem)
    return Modulus(quadratic, 2 * quadratic * norm + slope * math.sqrt(sample.height))


def modulus_of_convexity(reg: float) -> Modulus:
    """``reg t^2``: under any convex loss, f at distance t from g has at least this excess.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.bounds.modulus_of_convexity(0.5)(4.0)
    8.0
    """
    return Modulus(check_penalty(as_number(reg, "reg", at_least=0)))
