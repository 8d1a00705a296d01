"""Validates the arguments of a fit, and builds its `Problem` from them."""

from typing import Any

import numpy as np

from .._model import PolynomialTrend
from .._native.types import Array
from .._runtime.arrays import FLOAT64, as_array, as_columns, as_matrix, is_lazy
from .._runtime.frames import names_of
from .._runtime.scalars import as_number
from ..kernels import Kernel
from ..kernels._base import as_kernel
from ..losses import Loss, _as_loss, _short_form
from .loss_floor import without_loss_floor
from .polynomials import as_degree, with_trend
from .problem import UNCHOSEN_REG, Problem
from .rows import (
    Rows,
    Source,
    as_sample_weight,
    fixed_sample,
    moments,
    not_in_memory,
    owned,
    weight_divisor,
)
from .trend import as_trend

#: A memory map of up to this many entries may be copied. A pass converts about as many at a time.
_MAX_COPIED_MAP_ENTRIES = 1 << 20
#: This many rows of Dask data are fetched to check that a custom kernel is positive definite.
_KERNEL_CHECK_ROWS = 400
#: A row of probabilities may miss a sum of 1 by this, which admits those computed in float32.
_PROBABILITY_SUM_TOLERANCE = 1e-6


def as_problem(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: Any,
    loss: Any = "square",
    sample_weight: Any = None,
    intercept: Any = False,
    trend: Any = None,
    max_norm: Any = None,
    keep: bool = False,
    needs_all: str | None = None,
) -> Problem:
    """The validated problem.

    Pass `keep` if the problem outlives the call, so that it does not share the caller's arrays. If
    the caller cannot work on Dask data, `needs_all` names its purpose for the error message. The
    data is then refused before any pass over it. A caller that passes `trend` can work with
    polynomials, and with kernels that need them. For a model's own monomials, it is that model's
    trend.
    """
    if needs_all and is_lazy(X):
        raise not_in_memory(needs_all)
    loss, plain = _as_loss(loss), as_trend(intercept)
    reg = reg if reg is UNCHOSEN_REG else as_number(reg, "reg", at_least=0)
    if max_norm is not None:
        max_norm = as_number(max_norm, "max_norm", above=0)
    names = {"feature_names": names_of(X), "target_names": names_of(y, "y")}
    source, outputs = as_source(X, y, kernel, sample_weight, keep=keep)
    check_labels(source, loss, outputs, fitting=True)
    counted = None
    if isinstance(source, Rows):
        source, counted = _without_zero_weights(source)
    weighted = sample_weight is not None
    problem = Problem(
        source, kernel, loss, reg, plain, max_norm, outputs, weighted, moments(source), counted
    )
    if isinstance(trend, PolynomialTrend):
        problem = with_trend(problem, trend.degree, trend)
    elif trend is not None:
        problem = with_trend(problem, as_degree(trend, bool(plain), kernel))
    if isinstance(source, Rows):
        kernel._check_rows(source.X)
        problem.kernel._check_definite(source.X)
    elif not kernel._trusted or problem.kernel._trend_degree >= 0:
        problem.kernel._check_definite(fixed_sample(source, _KERNEL_CHECK_ROWS).X)
    return without_loss_floor(problem.but(**names))


def as_source(
    X: Any, y: Any, kernel: Kernel, sample_weight: Any, *, keep: bool = False
) -> tuple[Source, tuple[int, ...]]:
    """The validated rows, and y's shape beyond its first axis. A memory map is never copied."""
    kernel = as_kernel(kernel)
    if is_lazy(X):
        from .dask_rows import as_dask_rows  # Dask is optional

        return as_dask_rows(X, y, kernel, sample_weight, keep=keep)
    X = kernel._points(X, "X")
    if (m := X.shape[0]) == 0:
        raise ValueError("X has no rows")
    y = as_columns(y, "y", m, "X")
    weight = None if sample_weight is None else as_sample_weight(sample_weight, m)
    if weight is not None and (divisor := weight_divisor(float(weight.max()))) != 1:
        weight = weight / divisor
    rows = Rows.normalised(X, as_matrix(y), weight)
    if keep:
        X = X if rows.mapped else kernel._own(X, FLOAT64)
        weight = None if weight is None else owned(weight, FLOAT64)
        rows = Rows(X, owned(rows.y, FLOAT64), weight, rows.unit)
    return rows, y.shape[1:]


def as_group_numbers(groups: Any, m: int, counted: Array | None = None) -> Array:
    """Validate m group labels, and number those of the rows that are `counted`."""
    if (labels := as_array(groups, "groups")).shape != (m,):
        raise ValueError(f"groups must have shape ({m},), got {labels.shape}")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise ValueError(f"groups must not be missing, but groups[{np.isnan(labels).argmax()}] is")
    try:
        names, numbers = np.unique(
            labels if counted is None else labels[counted], return_inverse=True
        )
    except TypeError as error:
        raise TypeError(f"groups must be labels of one type, with none missing: {error}") from None
    if len(names) < 2:
        raise ValueError("groups has a single label, so no rows could be left out")
    return numbers


def check_labels(source: Source, loss: Loss, outputs: tuple[int, ...], *, fitting: bool) -> None:
    """Check that y is valid for the loss. With `fitting`, labels must also have several classes."""
    if loss._targets in ("values", "any"):
        return
    name = _short_form(loss)
    if loss._targets == "probabilities" and outputs in ((), (1,)):
        raise ValueError(
            f"the {name} loss needs y of shape (m, classes), each row holding class "
            "probabilities. For integer labels pass np.eye(classes)[labels]."
        )
    positive, negative = source.sum(_count_classes, loss)
    if not fitting:
        return
    if loss._targets == "signs" and not (positive.all() and negative.all()):
        column = int(np.argmin((positive > 0) & (negative > 0)))
        raise ValueError(
            f"{f'y[:, {column}]' if outputs else 'y'} has a single class among the rows of "
            f"positive weight; the {name} loss needs examples of both -1 and +1"
        )
    if np.count_nonzero(positive) < 2 and loss._targets == "probabilities":
        raise ValueError(
            f"y has a single class among the rows of positive weight; the {name} loss needs "
            "examples of at least two"
        )


def _without_zero_weights(rows: Rows) -> tuple[Rows, Array | None]:
    """Drop the rows of weight 0, and drop the weights themselves if they are all equal.

    Neither may affect a fit, not even its random draws. The second result is a mask of the rows
    that are kept, or None if all are. A large memory map keeps its rows of weight 0, because only a
    copy could drop them.
    """
    counted = None
    may_copy = not rows.mapped or rows.X.size <= _MAX_COPIED_MAP_ENTRIES
    if may_copy and rows.weight is not None and not rows.weight.all():
        counted = rows.weight > 0
        rows = rows[np.flatnonzero(counted)]
    if rows.weight is not None and rows.weight.min() == rows.weight.max():
        rows = Rows.normalised(rows.X, rows.y, None)
    return rows, counted


def _count_classes(rows: Rows, loss: Loss) -> Array:
    """Validate y, and count each column's positive and negative entries in rows with p > 0."""
    counts = np.zeros((2, rows.y.shape[1]))
    check = {"signs": _check_signs, "counts": _check_counts}.get(
        loss._targets, _check_probabilities
    )
    for block in rows.blocks():
        part = rows[block]
        check(part.y, rows.first + block.start, loss)
        y = part.y[part.p > 0]
        counts += (y > 0).sum(axis=0), (y < 0).sum(axis=0)
    return counts


def _check_signs(y: Array, first: int, loss: Loss) -> None:
    if len(bad := np.argwhere(np.abs(y) != 1)):
        i, o = bad[0]
        raise ValueError(
            f"the {_short_form(loss)} loss takes the labels -1 and +1, but y holds {y[i, o]:g} "
            f"in row {first + i}. For labels 0 and 1 pass 2 * y - 1."
        )


def _check_counts(y: Array, first: int, loss: Loss) -> None:
    if len(bad := np.argwhere(y < 0)):
        i, o = bad[0]
        raise ValueError(
            f"the {_short_form(loss)} loss takes counts or rates, which are not negative, but y "
            f"holds {y[i, o]:g} in row {first + i}"
        )


def _check_probabilities(y: Array, first: int, loss: Loss) -> None:
    wrong_sum = np.abs(y.sum(axis=1) - 1) > _PROBABILITY_SUM_TOLERANCE
    if len(bad := np.flatnonzero((y < 0).any(axis=1) | wrong_sum)):
        raise ValueError(
            f"the {_short_form(loss)} loss needs each row of y to be class probabilities, not "
            f"negative and summing to 1, but row {first + bad[0]} is {y[bad[0]]}"
        )
