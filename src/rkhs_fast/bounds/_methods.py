"""rate."""

from typing import Any

from .._problem.arguments import as_problem
from .._runtime.blas_limit import serial_blas
from .._runtime.scalars import as_choice
from ..kernels import Kernel
from ..losses import Loss, _short_form
from . import _terms
from ._design import Design, check_penalty
from ._rate import Rate

_TERMS = {
    "outputs": _terms.from_outputs,
    "separation": _terms.from_separation,
    "spectrum": _terms.from_spectrum,
    "solution": _terms.from_solution,
    "sharp": _terms.sharp,
}

#: The methods of :func:`rate`. For the square loss each is at least as tight as the one before.
METHODS = tuple(_TERMS)


def rate(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: float,
    method: str = "sharp",
    loss: str | Loss = "square",
    sample_weight: Any = None,
    intercept: bool = False,
) -> Rate:
    """Bound the least excess that a model of n units can have, for every n at once.

    Parameters
    ----------
    X, y, kernel, reg, loss, sample_weight, intercept
        The problem, as for :func:`rkhs_fast.fit_exact`. `reg` must be positive.
    method : str
        "outputs" (Corollary 6.2) uses only the largest ``|y|``, and "separation" (Corollary 6.1)
        the closest pair of rows; both need the square loss and a radial kernel with K(x, x) = 1.
        "spectrum" (Theorem 5.4) uses K's extreme eigenvalues, and needs the square loss.
        "solution" (Theorem 5.2) and "sharp" solve the exact problem, and take every loss. The
        first four give the theorems as published; see :meth:`Rate.sharpened`.

    Raises
    ------
    HypothesisError
        If the method does not apply.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X, y = [[0.0], [1.0], [2.0]], [0.0, 1.0, -1.0]
    >>> rate = rf.bounds.rate(X, y, rf.Gaussian(), reg=0.5, method="outputs")
    >>> rate.excess([1, 4]), rate.units_for(0.1)
    (array([18.,  9.]), 32400)
    >>> rf.bounds.rate(X, y, rf.Gaussian(), reg=0.5).units_for(0.1)
    3
    """
    terms_of = _TERMS[as_choice(method, "method", METHODS)]
    problem = as_problem(
        X,
        y,
        kernel,
        reg=reg,
        loss=loss,
        sample_weight=sample_weight,
        intercept=intercept,
        needs_all="a bound",
    )
    check_penalty(problem.reg)
    with serial_blas():
        terms = terms_of(Design(problem))
    return Rate(
        method=method,
        **terms._asdict(),
        kernel=kernel,
        loss=_short_form(problem.loss),
        reg=problem.reg,
        intercept=problem.intercept,
    )
