"""`rate`, and the methods by which it computes the constants of R_n for one problem.

Every method is a form of the Maurey-Jones-Barron argument: a random sample of n units of the exact
solution g approximates g to within sqrt(a / n). The methods differ in how much they compute to
bound a, from only the largest target to the exact solution itself.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._certificate.check import checked_solution
from .._data import Monitor, Settings
from .._linalg.dense import dot, row_dots
from .._native.types import Array
from .._runtime.arrays import clean
from .._runtime.blas_limit import serial_blas
from .._runtime.scalars import as_choice
from .._solvers.exact.solve import solve_exact
from ..kernels import Kernel
from ..losses import Loss, _short_form
from ._eigenvalues import eigenvalue_interval
from ._inputs import HypothesisError, WeightedRows, check_penalty
from ._moduli import lipschitz_constant
from ._rate import Rate
from ._spectrum import bounds_from_eigenvalues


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
        What the bound is computed from:

        - "outputs": only the largest ``|y|`` (Corollary 6.2).
        - "separation": the closest pair of rows (Corollary 6.1).
        - "spectrum": the extreme eigenvalues of K (Theorem 5.4).
        - "solution": the norms of the exact solution (Theorem 5.2).
        - "sharp": the exact solution, and the effect of each of its units on E.

        "outputs" and "separation" need the square loss and a radial kernel with K(x, x) = 1, and
        "spectrum" needs the square loss. "solution" and "sharp" solve the exact problem, and take
        every loss but Poisson's and custom ones. All but "sharp" give the theorems as published,
        which :meth:`Rate.sharpened` improves.

    Returns
    -------
    Rate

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
    sample = WeightedRows.of(
        X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight, intercept=intercept
    )
    problem = sample.problem
    check_penalty(problem.reg)
    with serial_blas():
        terms = terms_of(sample)
    return Rate(
        method=method,
        **terms._asdict(),
        kernel=kernel,
        loss=_short_form(problem.loss),
        reg=problem.reg,
        intercept=bool(problem.trend),
    )


class RateTerms(NamedTuple):
    """The constants of the bound R_n = u / (n + shift) + v / sqrt(n)."""

    u: float
    v: float
    shift: float = 0.0


class _ExactSolution:
    """The exact solution g = sum_j c_j K(., z_j), and the sums that the rates take from it."""

    def __init__(self, sample: WeightedRows) -> None:
        problem = sample.problem
        settings = Settings(np.random.default_rng(0), Monitor(problem))
        solution = checked_solution(problem, settings, solve_exact(problem, settings))
        if solution.caveat or (solution.stop_reason == "max_iter" and solution.gap is None):
            raise HypothesisError(
                f"the bound needs the exact solution, which cannot be computed accurately at "
                f"reg={problem.reg:g}; use a larger reg"
            )
        self.sample, self.solution = sample, solution
        self.c = clean(solution.weights)
        self.sizes = np.sqrt(row_dots(self.c, self.c))
        self.variation = float(self.sizes.sum())
        self.diagonal = sample.kernel._diagonal(solution.centers)
        function = solution.but(intercept=0 * solution.intercept).function()
        self.norm, self.values = function.rkhs_norm(), function.predict(sample.X)
        # An iterative solution may be up to `gap` above the minimum. allowance / sqrt(n) covers
        # that gap up to n = m, and from there on the least excess is zero.
        self.allowance = max(solution.gap or 0.0, 0.0) * math.sqrt(sample.m)

    def mean_squares(self, centred: bool = False) -> tuple[Array, float]:
        """The weighted mean square over the rows of each K(., z_j), and of g."""
        p = self.sample.p

        def mean_square(K: Array, _: slice) -> Array:
            if centred:
                K -= np.einsum("ij,j->i", K, p)[:, None]
            return np.asarray(np.einsum("ij,ij,j->i", K, K, p))

        unit_squares = self.sample.reduce_rows(self.solution.centers, mean_square)
        return unit_squares, float(mean_square(self.values.T.copy(), slice(0)).sum())


def _terms_from_outputs(sample: WeightedRows) -> RateTerms:
    """The rate from the size of the largest target alone (Corollary 6.2)."""
    _check_radial(sample, "outputs")
    reg = sample.problem.reg
    return RateTerms(0.0, 3 * (1 + reg) * float(row_dots(sample.y, sample.y).max()) / reg / reg)


def _terms_from_separation(sample: WeightedRows) -> RateTerms:
    """The rate from t, the largest entry off the diagonal of K (Corollary 6.1).

    t bounds the row sums of K P, and those bound its largest eigenvalue.
    """
    _check_radial(sample, "separation")

    def nearest(K: Array, rows: slice) -> Array:
        np.fill_diagonal(K[:, rows], 0)
        return np.asarray(K.max(axis=1))

    t = float(sample.reduce_rows(sample.X, nearest).max())
    bound = bounds_from_eigenvalues(sample, 0.0, t + (1 - t) * float(sample.p.max()))
    return _through_modulus(sample, bound.variance, bound.norm)


def _terms_from_spectrum(sample: WeightedRows) -> RateTerms:
    """The rate from the extreme eigenvalues of K, which bound the exact solution (Theorem 5.4)."""
    _check_square(sample, "spectrum")
    low, high, _ = eigenvalue_interval(sample)
    bound = bounds_from_eigenvalues(sample, low, high)
    return _through_modulus(sample, bound.variance, bound.norm)


def _terms_from_solution(sample: WeightedRows) -> RateTerms:
    """The rate from the exact solution's norm and variation norm.

    For the square loss this is Theorem 5.2. Other losses use their Lipschitz constant.
    """
    g = _ExactSolution(sample)
    problem = sample.problem
    a = max(sample.max_diagonal * g.variation**2 - g.norm**2, 0.0)
    if problem.loss._quadratic:
        return _through_modulus(sample, a, g.norm)
    slope = lipschitz_constant(problem) * math.sqrt(sample.max_diagonal)
    return RateTerms(problem.reg * a, slope * math.sqrt(a) + g.allowance)


def _sharp_terms(sample: WeightedRows) -> RateTerms:
    """The rate from each unit's effect on E, where the other methods use only the unit's norm."""
    g = _ExactSolution(sample)
    loss = sample.problem.loss
    if loss._quadratic:
        return _sharp_square(g)
    return _sharp_kinked(g) if loss._kinked else _sharp_smooth(g, loss._curvature)


def _sharp_square(g: _ExactSolution) -> RateTerms:
    """The sharp rate of the square loss.

    The excess is a squared norm of f - g, and each greedy step adds at least 1 / a to its
    reciprocal.
    """
    reg = g.sample.problem.reg
    unit_squares, g_square = g.mean_squares(centred=bool(g.sample.problem.trend))
    initial_excess = g_square + reg * g.norm**2
    a = max(dot(g.sizes, np.sqrt(unit_squares + reg * g.diagonal)) ** 2 - initial_excess, 0.0)
    return _harmonic(initial_excess, a, 0.0)


def _sharp_smooth(g: _ExactSolution, curvature: float) -> RateTerms:
    """The sharp rate of a loss of bounded curvature.

    A step along the unit of steepest descent lowers an excess e by at least e^2 / a.
    """
    sample, problem = g.sample, g.sample.problem
    unit_squares, _ = g.mean_squares()
    a = 2 * dot(g.sizes, np.sqrt(curvature * unit_squares + 2 * problem.reg * g.diagonal)) ** 2
    constant = np.tile(g.solution.intercept, (sample.m, 1))
    values, _, _ = problem.loss._pointwise().evaluate(constant, clean(sample.y + problem.offset))
    return _harmonic(dot(sample.p, values) - g.solution.objective, a, g.allowance)


def _sharp_kinked(g: _ExactSolution) -> RateTerms:
    """The sharp rate of a loss with kinks.

    Draw n units with probabilities in proportion to |c_j|. The variance of a draw in the RKHS norm
    bounds the rise in the penalty, and its variance over the rows bounds the rise in the loss.
    """
    problem = g.sample.problem
    unit_squares, g_square = g.mean_squares()
    in_norm = max(g.variation * dot(g.sizes, g.diagonal) - g.norm**2, 0.0)
    on_rows = max(g.variation * dot(g.sizes, unit_squares) - g_square, 0.0)
    v = lipschitz_constant(problem) * math.sqrt(on_rows)
    return RateTerms(problem.reg * in_norm, v + g.allowance)


def _harmonic(initial_excess: float, a: float, v: float) -> RateTerms:
    """The rate 1 / (1 / e0 + n / a) + v / sqrt(n), where e0 is `initial_excess`.

    That is the excess of the model without any units.
    """
    return RateTerms(a, v, a / initial_excess) if initial_excess > 0 else RateTerms(0.0, v)


def _through_modulus(sample: WeightedRows, a: float, norm: float) -> RateTerms:
    """The rate from the modulus of continuity (s^2 + reg) (t^2 + 2 |g| t), at t^2 = a / n."""
    quadratic = sample.max_diagonal + sample.problem.reg
    return RateTerms(quadratic * a, 2 * quadratic * norm * math.sqrt(a) if a else 0.0)


def _check_square(sample: WeightedRows, method: str) -> None:
    if not sample.problem.loss._quadratic:
        raise HypothesisError(
            f'method="{method}" needs the square loss, got {_short_form(sample.problem.loss)!r}; '
            '"solution" and "sharp" take the others'
        )


def _check_radial(sample: WeightedRows, method: str) -> None:
    """Require the square loss, and a radial kernel with K(x, x) = 1.

    A bound on K(x, x) is the test, as the bounded built-in kernels are radial and positive.
    """
    _check_square(sample, method)
    name, diagonal = type(sample.kernel).__name__, sample.kernel._diagonal_bound
    if math.isinf(diagonal):
        failure = f"{name} is not known to be radial or bounded"
    elif diagonal != 1:
        failure = f"{sample.kernel} has K(x, x) = {diagonal:g}"
    else:
        return
    raise HypothesisError(
        f'method="{method}" needs a radial kernel with K(x, x) = 1, but {failure}; "spectrum", '
        '"solution" and "sharp" take every kernel'
    )


_TERMS = {
    "outputs": _terms_from_outputs,
    "separation": _terms_from_separation,
    "spectrum": _terms_from_spectrum,
    "solution": _terms_from_solution,
    "sharp": _sharp_terms,
}

#: The methods of :func:`rate`. For the square loss each is at least as tight as the one before.
METHODS = tuple(_TERMS)
