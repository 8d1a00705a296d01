"""What a loss requires of y, and y's mean and spread."""

from typing import NamedTuple

import numpy as np

from .._native.types import Array
from ..losses import Loss, _short_form
from .rows import Rows, Source

#: A row of probabilities may miss a sum of 1 by this, which admits those computed in float32.
_SUM_ROUNDING = 1e-6


class Moments(NamedTuple):
    """Weighted, for each output."""

    mean: Array
    variance: Array
    #: The range. Pickles of version 0.1 lack it.
    low: Array = np.array(-1e300)
    high: Array = np.array(1e300)

    def within(self, distance: float) -> bool:
        """Whether one constant for each output is within this distance of every y."""
        return bool((self.high - self.low <= 2 * distance).all())


def moments(source: Source) -> Moments:
    scatter = source.scatter()
    return Moments(scatter.mean, scatter.squares, scatter.low, scatter.high)


def check_labels(source: Source, loss: Loss, outputs: tuple[int, ...], *, fitting: bool) -> None:
    """A fit also needs more than one class."""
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


def _count_classes(rows: Rows, loss: Loss) -> Array:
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
    if len(
        bad := np.flatnonzero((y < 0).any(axis=1) | (np.abs(y.sum(axis=1) - 1) > _SUM_ROUNDING))
    ):
        raise ValueError(
            f"the {_short_form(loss)} loss needs each row of y to be class probabilities, not "
            f"negative and summing to 1, but row {first + bad[0]} is {y[bad[0]]}"
        )
