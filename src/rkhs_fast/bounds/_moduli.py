"""The moduli of continuity and convexity of E, and the pointwise distances that follow.

The modulus of continuity bounds how fast E can change. The modulus of convexity says how fast E
must grow away from its minimum. Both are from Proposition 5.1.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data import Problem
from .._gp.factorization import factorize
from .._linalg.dense import dot, row_dots
from .._native.types import Array
from .._runtime.scalars import as_number
from ..kernels import Kernel
from ..kernels._gram import as_pair
from ..losses import Loss, _as_loss
from ._inputs import WeightedRows, as_numbers, check_penalty, unwrap

#: A posterior variance is a difference, whose rounding error is below this share of K(x, x).
_ROUNDING_ALLOWANCE = 1e-12


@dataclass(frozen=True)
class Modulus:
    """The function ``t -> quadratic t^2 + linear t``.

    Parameters
    ----------
    quadratic, linear : float
        The coefficients.
    """

    __module__ = "rkhs_fast.bounds"

    quadratic: float
    linear: float = 0.0

    def __call__(self, t: Any) -> Any:
        """Evaluate the modulus.

        Parameters
        ----------
        t : float or array-like
            A distance in the RKHS norm. It must not be negative.

        Returns
        -------
        float or ndarray
            It has the shape of `t`.
        """
        t = as_numbers(t, "t", at_least=0)
        return unwrap((self.quadratic * t + self.linear) * t)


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

    Returns
    -------
    Modulus

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X, y = [[0.0], [99.0]], [0.0, 1.0]
    >>> rf.bounds.modulus_of_continuity(X, y, rf.Gaussian(), reg=1.0, norm=0.0)
    Modulus(quadratic=2.0, linear=1.0)
    """
    norm = as_number(norm, "norm", at_least=0)
    sample = WeightedRows.of(X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight)
    problem = sample.problem
    if problem.loss._quadratic:
        quadratic = sample.max_diagonal + problem.reg
        slope = 2 * dot(sample.p, np.sqrt(row_dots(sample.y, sample.y)))
    else:
        quadratic, slope = problem.reg, lipschitz_constant(problem)
    return Modulus(quadratic, 2 * quadratic * norm + slope * math.sqrt(sample.max_diagonal))


def modulus_of_convexity(reg: float) -> Modulus:
    """The least excess of a function at distance t from g, under any convex loss: ``reg t^2``.

    Parameters
    ----------
    reg : float
        The weight of the penalty. It must be positive.

    Returns
    -------
    Modulus

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.bounds.modulus_of_convexity(0.5)(4.0)
    8.0
    """
    return Modulus(check_penalty(as_number(reg, "reg", at_least=0)))


def pointwise_distance(
    X: Any,
    X_new: Any,
    kernel: Kernel,
    *,
    reg: float,
    excess: float,
    loss: str | Loss = "square",
    sample_weight: Any = None,
) -> Array:
    """Bound ``|f(x) - g(x)|`` at each row x of `X_new`, for every f of this excess or less.

    The bound is ``sqrt(excess K(x, x) / reg)``, so it is finite for unbounded kernels too. For
    the square loss K(x, x) shrinks to a posterior variance, at the price of one factorisation,
    and some f attains the result. The problem has no intercept.

    Parameters
    ----------
    X, kernel, reg, loss, sample_weight
        The problem, as for :func:`rkhs_fast.fit_exact`.
    X_new : array-like or sparse matrix of shape (q, d)
    excess : float
        A bound on the excess of f, such as a rate or a certificate gives.

    Returns
    -------
    ndarray of shape (q,)

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X_new = [[0.0], [99.0]]
    >>> rf.bounds.pointwise_distance([[0.0]], X_new, rf.Gaussian(), reg=0.01, excess=1.0).round(3)
    array([ 0.995, 10.   ])
    """
    reg = check_penalty(as_number(reg, "reg", at_least=0))
    gain = math.sqrt(as_number(excess, "excess", at_least=0) / reg)
    X, X_new = as_pair(kernel, X, X_new, "X_new")
    sample = WeightedRows.of_inputs(X, kernel, sample_weight)
    diagonals = kernel._diagonal(X_new)
    if _as_loss(loss)._quadratic:
        variance = factorize(sample.X, kernel, noise=reg / sample.p).variance(X_new)
        diagonals = np.minimum(variance + _ROUNDING_ALLOWANCE * diagonals, diagonals)
    return np.asarray(gain * np.sqrt(diagonals))


def lipschitz_constant(problem: Problem) -> float:
    """The largest Euclidean norm of V's gradient in a row's outputs; inf for the square loss."""
    if problem.loss._coupled:
        return math.sqrt(2)  # the distance between two probability vectors
    slopes = problem.loss._box(np.array([[-1.0], [1.0]]))
    return float(np.abs(slopes).max()) * math.sqrt(problem.k)
