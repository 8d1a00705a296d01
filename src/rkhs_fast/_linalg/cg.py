"""Preconditioned conjugate gradients (CG; Hestenes and Stiefel, 1952) for many right-hand sides.

The iteration can run in mixed precision, with residual replacement. The "energy" of a residual r is
r' M^-1 r, where M is the preconditioner.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._native.types import Array
from .dense import column_dots

Operator = Callable[[Array], Array]

#: With float32 products, the residual is first replaced by the true one when its estimated energy
#: has fallen to this share of the initial energy.
_FIRST_REPLACEMENT_SHARE = 1e-4
#: After that, it is replaced by the time its energy has fallen to this many times its likely error.
_ERROR_MARGIN = 30
#: The residual is always replaced after this many steps.
_MAX_FLOAT32_STEPS = 25
#: The iteration restarts if the energy of a replacement's change exceeds this share of the new
#: residual's energy.
_MAX_DRIFT_SHARE = 0.5
#: A restart gives up float32, unless the energy fell to this share since the last replacement.
_USEFUL_ENERGY_SHARE = 0.01


class Iterate(NamedTuple):
    x: Array
    residual: Array
    energy: Array  # r' M^-1 r for each column: about the squared error in A's norm
    length: Array  # the step length alpha that led here, for each column


def conjugate_gradients(
    apply: Operator,
    precondition: Operator,
    x: Array,
    residual: Array,
    apply_float32: Operator | None = None,
) -> Iterator[Iterate]:
    """Solve A x = b from the initial x, whose `residual` is b - A x.

    The initial iterate is yielded first, and then one for each step. The caller decides when to
    stop: the iteration ends by itself only when no column has a direction of positive curvature
    left. Each column is its own system, and all share the calls to `apply`, which multiplies by A.

    `apply_float32` is a quicker version of `apply`. If it is given, the steps use it, so their
    residual is only an estimate. Every so often `apply` replaces that with the true residual.
    """
    steepest = precondition(residual)
    now = Iterate(x, residual, column_dots(residual, steepest), np.zeros(x.shape[1]))
    yield now
    direction = steepest
    last = now  # the latest iterate with a true residual
    steps = 0  # since `last`
    goal = _FIRST_REPLACEMENT_SHARE * now.energy
    while True:
        if apply_float32:  # round the direction, so that the step follows what is multiplied
            fractions, exponents = np.frexp(direction)
            direction = np.ldexp(fractions.astype(np.float32).astype(float), exponents)
        image = (apply_float32 or apply)(direction)
        curvature = column_dots(direction, image)
        previous = now.energy
        stepped = (curvature > 0).any() and (not apply_float32 or np.isfinite(curvature).all())
        if stepped:
            step = _ratio(previous, curvature)
            steps += 1
            residual = now.residual - step * image
            steepest = precondition(residual)
            now = Iterate(now.x + step * direction, residual, column_dots(residual, steepest), step)
            yield now
        elif not apply_float32:
            return
        if apply_float32 and (
            not stepped or steps >= _MAX_FLOAT32_STEPS or (now.energy <= goal).all()
        ):
            # Replace the residual, and measure how far the estimate had drifted from it.
            estimated = steepest
            residual = last.residual - apply(now.x - last.x)
            steepest = precondition(residual)
            energy = column_dots(residual, steepest)
            drift = column_dots(residual - now.residual, steepest - estimated)
            if not (stepped and (drift <= _MAX_DRIFT_SHARE * energy).all()):
                direction = np.zeros_like(direction)
                if not (stepped and (energy <= _USEFUL_ENERGY_SHARE * last.energy).all()):
                    apply_float32 = None
            goal_share = _ERROR_MARGIN * _ratio(drift, last.energy)
            goal = energy * np.minimum(goal_share, _USEFUL_ENERGY_SHARE / 2)
            now = now._replace(residual=residual, energy=energy)
            last, steps = now, 0
        direction = steepest + _ratio(now.energy, previous) * direction


def _ratio(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
