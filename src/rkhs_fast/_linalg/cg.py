"""Preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._native.types import Array
from .dense import column_dots

Operator = Callable[[Array], Array]


class Iterate(NamedTuple):
    x: Array
    residual: Array
    energy: Array  # r' M^-1 r for each column: about the squared error in A's norm


def conjugate_gradients(
    apply: Operator, precondition: Operator, x: Array, residual: Array
) -> Iterator[Iterate]:
    """Yield the start, then each step on A x = b, given b - A x. The caller decides when to stop.

    Each column is its own system, and all share the calls to `apply`. The iteration ends by
    itself only when no column has a direction of positive curvature left.
    """
    direction = precondition(residual)
    energy = column_dots(residual, direction)
    while True:
        yield Iterate(x, residual, energy)
        image = apply(direction)
        curvature = column_dots(direction, image)
        if not (curvature > 0).any():
            return
        step = _ratio(energy, curvature)
        x, residual = x + step * direction, residual - step * image
        steepest = precondition(residual)
        previous, energy = energy, column_dots(residual, steepest)
        direction = steepest + _ratio(energy, previous) * direction


def _ratio(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
