"""Preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._native.types import Array
from .dense import column_dots

Operator = Callable[[Array], Array]

#: With rough products, the residual is put right once its energy seems to have fallen to the first
#: share, or after this many steps. If that changes it by the third share of itself, the iteration
#: starts afresh; and without them, unless the energy has fallen to the last share.
_FALLEN, _ROUGH_STEPS, _MISLED, _USEFUL = 1e-4, 25, 0.5, 0.01


class Iterate(NamedTuple):
    x: Array
    residual: Array
    energy: Array  # r' M^-1 r for each column: about the squared error in A's norm
    length: Array  # of the step that led here, over its direction


def conjugate_gradients(
    apply: Operator,
    precondition: Operator,
    x: Array,
    residual: Array,
    rough: Operator | None = None,
) -> Iterator[Iterate]:
    """Yield the start, then each step on A x = b, given b - A x. The caller decides when to stop.

    Each column is its own system, and all share the calls to `apply`. The iteration ends by
    itself only when no column has a direction of positive curvature left.

    `rough` is a quicker `apply` with fewer digits. It takes the steps, and every so often `apply`
    replaces the residual, which is only an estimate in between.
    """
    direction = precondition(residual)
    energy = column_dots(residual, direction)
    last, steps = Iterate(x, residual, energy, np.zeros_like(energy)), 0
    yield last
    while True:
        image = (rough or apply)(direction)
        curvature = column_dots(direction, image)
        if rough and not (np.isfinite(curvature).all() and (curvature > 0).any()):
            rough = None
            continue
        if not (curvature > 0).any():
            return
        step, steps = _ratio(energy, curvature), steps + 1
        x, residual = x + step * direction, residual - step * image
        steepest = precondition(residual)
        previous, energy = energy, column_dots(residual, steepest)
        yield Iterate(x, residual, energy, step)
        if rough and (steps >= _ROUGH_STEPS or (energy <= _FALLEN * last.energy).all()):
            estimate, residual = residual, last.residual - apply(x - last.x)
            guess, steepest = steepest, precondition(residual)
            energy = column_dots(residual, steepest)
            if not (column_dots(residual - estimate, steepest - guess) <= _MISLED * energy).all():
                direction = np.zeros_like(direction)
                rough = rough if (energy <= _USEFUL * last.energy).all() else None
            last, steps = Iterate(x, residual, energy, step), 0
        direction = steepest + _ratio(energy, previous) * direction


def _ratio(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
