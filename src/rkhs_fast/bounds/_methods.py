"""The constants of each rate, and the choice among them."""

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
from ._eigenvalues import enclose
from ._inputs import HypothesisError, WeightedRows, check_penalty
from ._moduli import lipschitz_constant
from ._rate import Rate
from ._spectrum import from_eigenvalues


class Terms(NamedTuple):
    """R_n = u / (n + shift) + v / sqrt(n)"""

    u: float
    v: float
    shift: float = 0.0


class _Exact:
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
        # An iterative solution is `gap` above the minimum. This multiple of 1 / sqrt(n) covers
        # that up to n = m, and from there on the least excess is zero.
        self.allowance = max(solution.gap or 0.0, 0.0) * math.sqrt(sample.m)

    def mean_squares(self, centred: bool = False) -> tuple[Array, float]:
        """The weighted mean square over the rows of each K(., z_j), and of g."""
        p = self.sample.p

        def mean_square(K: Array, _: slice) -> Array:
            if centred:
                K -= np.einsum("ij,j->i", K, p)[:, None]
            return np.asarray(np.einsum("ij,ij,j->i", K, K, p))

        units = self.sample.reduce_rows(self.solution.centers, mean_square)
        return units, float(mean_square(self.values.T.copy(), slice(0)).sum())


def from_solution(sample: WeightedRows) -> Terms:
    """Theorem 5.2, or its counterpart for a Lipschitz loss."""
    g, problem = _Exact(sample), sample.problem
    a = max(sample.height * g.variation**2 - g.norm**2, 0.0)
    if problem.loss._quadratic:
        return _through_modulus(sample, a, g.norm)
    slope = lipschitz_constant(problem) * math.sqrt(sample.height)
    return Terms(problem.reg * a, slope * math.sqrt(a) + g.allowance)


def from_spectrum(sample: WeightedRows) -> Terms:
    """Theorem 5.4."""
    _check_square(sample, "spectrum")
    low, high, _ = enclose(sample)
    bound = from_eigenvalues(sample, low, high)
    return _through_modulus(sample, bound.variance, bound.norm)


def from_separation(sample: WeightedRows) -> Terms:
    """Corollary 6.1: with t the largest entry off K's diagonal, K P has small row sums."""
    _check_radial(sample, "separation")

    def nearest(K: Array, rows: slice) -> Array:
        np.fill_diagonal(K[:, rows], 0)
        return np.asarray(K.max(axis=1))

    t = float(sample.reduce_rows(sample.X, nearest).max())
    bound = from_eigenvalues(sample, 0.0, t + (1 - t) * float(sample.p.max()))
    return _through_modulus(sample, bound.variance, bound.norm)


def from_outputs(sample: WeightedRows) -> Terms:
    """Corollary 6.2."""
    _check_radial(sample, "outputs")
    reg = sample.problem.reg
    return Terms(0.0, 3 * (1 + reg) * float(row_dots(sample.y, sample.y).max()) / reg / reg)


def sharp(sample: WeightedRows) -> Terms:
    """Measure each unit by what it does to E, where the other rates use only its norm."""
    g, loss = _Exact(sample), sample.problem.loss
    if loss._quadratic:
        return _sharp_square(g)
    return _sharp_kinked(g) if loss._kinked else _sharp_smooth(g, loss._curvature)


def _sharp_square(g: _Exact) -> Terms:
    """The excess is a squared norm of f - g, and each greedy step adds 1 / a to its inverse."""
    reg = g.sample.problem.reg
    units, whole = g.mean_squares(centred=bool(g.sample.problem.trend))
    first = whole + reg * g.norm**2
    a = max(dot(g.sizes, np.sqrt(units + reg * g.diagonal)) ** 2 - first, 0.0)
    return _harmonic(first, a, 0.0)


def _sharp_smooth(g: _Exact, curvature: float) -> Terms:
    """A step along the steepest unit lowers an excess e by at least e^2 / a."""
    sample, problem = g.sample, g.sample.problem
    units, _ = g.mean_squares()
    a = 2 * dot(g.sizes, np.sqrt(curvature * units + 2 * problem.reg * g.diagonal)) ** 2
    constant = np.tile(g.solution.intercept, (sample.m, 1))
    values, _, _ = problem.loss._pointwise().evaluate(constant, clean(sample.y + problem.offset))
    return _harmonic(dot(sample.p, values) - g.solution.objective, a, g.allowance)


def _sharp_kinked(g: _Exact) -> Terms:
    """Draw n units in proportion to |c_j|: their variance in the norm, and over the rows."""
    problem = g.sample.problem
    units, whole = g.mean_squares()
    in_norm = max(g.variation * dot(g.sizes, g.diagonal) - g.norm**2, 0.0)
    on_rows = max(g.variation * dot(g.sizes, units) - whole, 0.0)
    v = lipschitz_constant(problem) * math.sqrt(on_rows)
    return Terms(problem.reg * in_norm, v + g.allowance)


def _harmonic(first: float, a: float, v: float) -> Terms:
    """1 / (1 / first + n / a), where `first` is the excess without units."""
    return Terms(a, v, a / first) if first > 0 else Terms(0.0, v)


def _through_modulus(sample: WeightedRows, a: float, norm: float) -> Terms:
    """(s^2 + reg) (t^2 + 2 |g| t) at t^2 = a / n."""
    quadratic = sample.height + sample.problem.reg
    return Terms(quadratic * a, 2 * quadratic * norm * math.sqrt(a) if a else 0.0)


def _check_square(sample: WeightedRows, method: str) -> None:
    if not sample.problem.loss._quadratic:
        raise HypothesisError(
            f'method="{method}" needs the square loss, got {_short_form(sample.problem.loss)!r}; '
            '"solution" and "sharp" take the others'
        )


def _check_radial(sample: WeightedRows, method: str) -> None:
    """With the square loss. The built-in kernels that are bounded are radial and positive."""
    _check_square(sample, method)
    name, height = type(sample.kernel).__name__, sample.kernel._diagonal_bound
    if math.isinf(height):
        failure = f"{name} is not known to be radial or bounded"
    elif height != 1:
        failure = f"{sample.kernel} has K(x, x) = {height:g}"
    else:
        return
    raise HypothesisError(
        f'method="{method}" needs a radial kernel with K(x, x) = 1, but {failure}; "spectrum", '
        '"solution" and "sharp" take every kernel'
    )


_TERMS = {
    "outputs": from_outputs,
    "separation": from_separation,
    "spectrum": from_spectrum,
    "solution": from_solution,
    "sharp": sharp,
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
        "solution" (Theorem 5.2) and "sharp" solve the exact problem, and take every loss but
        Poisson's and custom ones. The first four give the theorems as published; see
        :meth:`Rate.sharpened`.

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
