"""What the exact solvers do alike with rows: take them, and put weights or multipliers on them."""

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem, Rows, Solution
from .._runtime import memory
from .._runtime.arrays import distinct_rows, stack

#: A floor on a row's weight, so that reg / p is finite.
_LEAST_P = 1e-100


def counted_rows(problem: Problem) -> tuple[Rows, Array]:
    """The rows of positive weight, with y less `problem.offset`, and their indices."""
    rows, indices = problem.rows.in_memory("fit_exact").positive()
    return Rows(rows.X, rows.y - problem.offset, np.maximum(rows.p, _LEAST_P), 1.0), indices


def on_all_rows(problem: Problem, indices: Array, alpha: Array) -> Array:
    """The multipliers of the counted rows, among zeros for the others."""
    multipliers = np.zeros((problem.rows.shape[0], problem.k))
    multipliers[indices] = alpha
    return multipliers


def require_room(size: float, method: str, m: int) -> None:
    alternative = "Use fit_units, whose memory does not grow with the rows."
    memory.require(size, f"{method} on {m} rows", alternative)


def balanced_weights(problem: Problem, rows: Rows, start: Solution | None) -> Array | None:
    """`weights_on` these rows, shifted to sum to zero if there is an intercept."""
    c = weights_on(rows.X, start, problem.k)
    return None if c is None else c - problem.intercept * np.outer(rows.p, c.sum(axis=0))


def weights_on(X: Points, start: Solution | None, k: int) -> Array | None:
    """The weights of those of the start's centres that are rows of X; None if none is."""
    if start is None:
        return None
    m = X.shape[0]
    _, group = distinct_rows(stack(X, start.centers))
    # Equal rows are paired off in order, which restores an earlier fit's weights exactly.
    keys = [_numbered(part, len(group)) for part in (group[:m], group[m:])]
    _, rows, units = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    weights = np.zeros((m, k))
    weights[rows] = start.weights[units]
    return weights if weights.any() else None


def _numbered(group: Array, size: int) -> Array:
    """A key for each entry, from its value and the number of equal entries before it."""
    order = np.argsort(group, kind="stable")
    before = np.empty_like(group)
    before[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return np.asarray(group.astype(np.int64) * size + before)
