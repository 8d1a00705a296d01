"""The validated inputs of a bound.

`WeightedRows` holds the rows that a bound is about, and makes the passes over their Gram matrix.
The functions after it serve arguments that may be either a number or an array.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._data import Problem
from .._data.validation import as_problem
from .._native.types import Array, Points
from .._runtime import threads
from .._runtime.arrays import as_real
from .._runtime.deferred import cached_property
from ..kernels import Kernel
from ..kernels._base import as_kernel
from ..kernels._columns.base import stored_rows
from ..losses import _short_form


class HypothesisError(ValueError):
    """A bound does not apply to this problem. The message names the hypothesis that fails."""

    __module__ = "rkhs_fast.bounds"


class WeightedRows:
    """The rows of a problem that have positive weight. y is a matrix, less `problem.offset`."""

    def __init__(self, problem: Problem) -> None:
        rows, _ = problem.rows.in_memory("a bound").positive()
        self.problem, self.kernel = problem, problem.kernel
        self.X, self.y, self.p = rows.X, rows.y - problem.offset, rows.p
        self.m = len(self.p)
        self.columns = self.kernel._columns(self.X)

    @classmethod
    def of(cls, X: Any, y: Any, kernel: Kernel, **options: Any) -> "WeightedRows":
        problem = as_problem(X, y, kernel, needs_all="a bound", **options)
        problem.loss._require_dual("a bound", HypothesisError)
        if problem.loss._steep:
            raise HypothesisError(
                "the bound needs a loss of bounded slope or curvature, which "
                f"{_short_form(problem.loss)!r} is not; certify bounds a fitted model's excess"
            )
        return cls(problem)

    @classmethod
    def of_inputs(cls, X: Any, kernel: Kernel, sample_weight: Any) -> "WeightedRows":
        """The rows for a result that depends on neither the targets nor `reg`."""
        X = as_kernel(kernel)._points(X, "X")
        return cls.of(X, np.zeros(X.shape[0]), kernel, reg=0, sample_weight=sample_weight)

    @cached_property
    def diagonal(self) -> Array:
        return self.kernel._diagonal(self.X)

    @property
    def max_diagonal(self) -> float:
        """s^2, the largest K(x, x) over the rows.

        E sees only the rows, so a larger value elsewhere does not enter a bound on the excess.
        """
        return float(self.diagonal.max())

    def weighted_gram(self) -> Array:
        """S = P^1/2 K P^1/2, which is K / m for equal weights."""
        root = np.sqrt(self.p)
        S = self.columns.symmetric_gram()
        S *= root
        S *= root[:, None]
        return S

    def reduce_rows(self, Z: Points, reduce: Callable[[Array, slice], Array]) -> Array:
        """One value for each row of K(Z, X), from `reduce(block, rows)`.

        `block` holds those `rows` of the matrix, and `reduce` may overwrite it.
        """
        values = np.empty(Z.shape[0])

        def fill(rows: slice) -> None:
            values[rows] = reduce(self.columns.gram(Z[rows]), rows)

        tasks = threads.slices(Z.shape[0], stored_rows(self.m))
        threads.run(fill, tasks, parallel=self.columns.parallel)
        return values


def check_penalty(reg: float) -> float:
    if reg == 0:
        raise HypothesisError("the bound needs reg > 0, which makes E uniformly convex, got reg=0")
    return reg


def as_numbers(value: Any, name: str, *, at_least: float) -> Array:
    numbers = as_real(value, name).astype(np.float64)
    if numbers.size and numbers.min() < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, got {numbers.min():g}")
    return numbers


def unwrap(values: Any) -> Any:
    """A float in place of an array without axes."""
    return values if np.ndim(values) else float(values)


def times(factor: float, values: Any) -> Array:
    """`factor * values` with 0 * inf = 0, since the zero function is bounded under any kernel."""
    product = np.zeros(np.shape(values))
    np.multiply(factor, values, out=product, where=(values != 0) & (factor != 0))
    return product
