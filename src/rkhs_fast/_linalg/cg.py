"""Preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._native.types import Array
from .dense import column_dots

Operator = Callable[[Array], Array]

#: With rough products, the residual is first put right once its energy seems to have fallen to this
#: share; then always by the time that it is this many times its likely error, or after these steps.
_FALLEN, _MARGIN, _ROUGH_STEPS = 1e-4, 30, 25
#: If that changes it by this share of itself, the iteration starts afresh; and without rough
#: products, unless the energy has fallen to the second share.
_MISLED, _USEFUL = 0.5, 0.01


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

    `rough` is a quicker `apply` in float32. It takes the steps, and every so often `apply`
    replaces the residual, which is only an estimate in between.
    """
    steepest = precondition(residual)
    now = Iterate(x, residual, column_dots(residual, steepest), np.zeros(x.shape[1]))
    yield now
    direction, last, steps = steepest, now, 0  # `last` has a true residual
    goal = _FALLEN * now.energy
    while True:
        if rough:  # the step must go along what was multiplied
            fractions, exponents = np.frexp(direction)
            direction = np.ldexp(fractions.astype(np.float32).astype(float), exponents)
        image = (rough or apply)(direction)
        curvature, previous = column_dots(direction, image), now.energy
        if sound := (curvature > 0).any() and (not rough or np.isfinite(curvature).all()):
            step, steps = _ratio(previous, curvature), steps + 1
            steepest = precondition(residual := now.residual - step * image)
            now = Iterate(now.x + step * direction, residual, column_dots(residual, steepest), step)
            yield now
        elif not rough:
            return
        if rough and (not sound or steps >= _ROUGH_STEPS or (now.energy <= goal).all()):
            guess, residual = steepest, last.residual - apply(now.x - last.x)
            energy = column_dots(residual, steepest := precondition(residual))
            misled = column_dots(residual - now.residual, steepest - guess)
            if not (sound and (misled <= _MISLED * energy).all()):
                direction = np.zeros_like(direction)
                rough = rough if sound and (energy <= _USEFUL * last.energy).all() else None
            goal = energy * np.minimum(_MARGIN * _ratio(misled, last.energy), _USEFUL / 2)
            now = now._replace(residual=residual, energy=energy)
            last, steps = now, 0
        direction = steepest + _ratio(now.energy, previous) * direction


def _ratio(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
