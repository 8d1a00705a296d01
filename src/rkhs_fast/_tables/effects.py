"""The effect of one column on a model's predictions: its partial dependence (Friedman, 2001)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._linalg.statistics import quantiles
from .._native.types import Array
from .._runtime.sampling import evenly_spaced
from .reading import Column, Table

#: The effect is a mean over this many rows.
_ROWS = 100
#: A column is tried at up to this many of its values, or of its most common levels.
_VALUES = 40


def tried_values(column: Column) -> Array:
    """Some values that cover the column, or its most common levels, in their order."""
    if column.kind == "empty":
        raise column.error("has no values")
    if not column.is_text:
        known = column.values[~np.isnan(column.values)]
        if len(values := np.unique(known)) <= _VALUES:
            return values
        p = np.full(len(known), 1 / len(known))
        low, high = (quantiles(known[:, None], p, share)[0] for share in (0.01, 0.99))
        return np.linspace(low, high, _VALUES)
    levels, counts = np.unique(column.values, return_counts=True)
    common = levels[np.sort(np.argsort(-counts, kind="stable")[:_VALUES])]
    places = {level: place for place, level in enumerate(column.order)}
    return np.array(sorted(common, key=lambda level: places.get(level, len(places))), object)


def responses(predict: Callable[[Table], Any], table: Table, place: int, values: Array) -> Array:
    """The predictions for some rows, with the column at `place` set to each of the values.

    The first axis is the value and the second the row.
    """
    some = np.arange(m := table.shape[0])[evenly_spaced(m, _ROWS)]
    rows = np.tile(some, len(values))
    columns = [column._replace(values=column.values[rows]) for column in table.columns]
    columns[place] = columns[place]._replace(values=values.repeat(len(some)))
    found = np.asarray(predict(Table(columns)))
    return found.reshape(len(values), len(some), *found.shape[1:])
