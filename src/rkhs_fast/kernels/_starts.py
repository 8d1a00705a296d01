"""Parameters that suit some data, whatever their units: where a search starts, and its steps."""

import dataclasses
import math
from typing import Any, cast

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays
from ._algebra import Amplified, Constant, Product
from ._base import Kernel
from ._mapped import Transformed
from ._periodic import Periodic
from ._profiles import DotKernel, ScaledKernel
from ._tree import fold, walk

#: The first length scale of a nested kernel starts at this multiple of the last. Terms that
#: started alike would have equal gradients, and so could never part.
_STAGGER = 4.0


def amplified(kernel: Kernel, factor: float) -> Kernel:
    """factor K, in the same form if the kernel's parameters can express that."""

    def visit(k: Any, _: None, parts: list[Kernel | None]) -> Kernel | None:
        if isinstance(k, Amplified | Constant):
            return _with(k, {name: factor * getattr(k, name) for name in k._learned})
        if isinstance(k, DotKernel):
            offset, degree = k._profile[1:]
            root = factor ** (1 / degree)
            scaled = {"length_scale": np.divide(k.length_scale, math.sqrt(root))}
            return _with(k, scaled | ({"offset": offset * root} if offset else {}))
        changed = [(name, part) for name, part in zip(k._parts, parts, strict=True) if part]
        needed = 1 if isinstance(k, Product) else len(parts)
        return _with(k, dict(changed[:needed])) if len(changed) >= needed > 0 else None

    return fold(walk(kernel), visit) or Amplified(kernel, factor)


def suited(kernel: Kernel, X: Points, stretch: float = 1.0) -> Kernel:
    """With length scales of `stretch` times the radius of X, and terms of equal height.

    A periodic part stays as it is: no moment of X says anything of a period.
    """
    count = sum(isinstance(k, ScaledKernel) for k, _ in walk(kernel))
    stretches = iter(stretch * _STAGGER ** (np.linspace(0.5, -0.5, count) * (count > 1)))

    def own(k: Any, points: Points) -> Any:
        """The kernel with its map suited to the points that it is given."""
        is_matrix = isinstance(k, Transformed)
        return _with(k, {"matrix": k.matrix / spreads(points)[:, None]}) if is_matrix else k

    def visit(k: Any, points: Points, parts: list[Kernel]) -> Kernel:
        changes: dict[str, Any] = dict(zip(k._parts, parts, strict=True))
        if isinstance(k, Amplified):
            changes["amplitude"] = 1 / (float(parts[0]._diagonal(points).mean()) or 1.0)
        elif isinstance(k, Constant):
            changes["value"] = 1.0
        elif isinstance(k, ScaledKernel):
            sizes = spreads(points, centred=not isinstance(k, DotKernel))
            each = isinstance(k.length_scale, tuple)
            radius = sizes * math.sqrt(len(sizes)) if each else np.hypot.reduce(sizes)
            changes["length_scale"] = next(stretches) * radius
        return _with(own(k, points), changes)

    return fold(walk(kernel, X, lambda whole, _, points: _seen(own(whole, points), points)), visit)


def natural_steps(kernel: Kernel, X: Points) -> Array:
    """For each parameter, a change that alters K on X about as much as a factor of e in a scale."""
    steps = [np.empty(0)]
    for k, points in walk(kernel, X, lambda whole, _, points: _seen(whole, points)):
        if isinstance(k, Transformed):
            images = spreads(_seen(k, points)) / math.sqrt(points.shape[1])
            steps.append(np.outer(1 / spreads(points), images).ravel())
        elif isinstance(k, Periodic):  # a change of period adds up over the cycles
            turns = math.tau * spreads(points) / k.period
            turns = turns if isinstance(k.period, tuple) else turns.max(keepdims=True)
            steps += [np.ones(np.size(k.length_scale)), 1 / np.maximum(turns, 1)]
        else:
            steps += [np.ones(np.size(getattr(k, name))) for name in k._learned]
    return np.concatenate(steps)


def spreads(X: Points, *, centred: bool = True) -> Array:
    """Each feature's root mean square about its mean, or about 0. A constant has its size, or 1."""
    X = arrays.clean(X if arrays.is_dense(X) else X.toarray())
    size = np.abs(X).max(axis=0)
    size[size == 0] = 1
    X = X / size
    spread = X.std(axis=0) if centred else np.sqrt((X * X).mean(axis=0))
    return np.asarray(size * np.where(spread > 0, spread, 1))


def _seen(kernel: Kernel, points: Points) -> Points:
    function = kernel._map(points)
    return points if function is None else function(points)


def _with(kernel: Any, changes: dict[str, Any]) -> Kernel:
    return cast(Kernel, dataclasses.replace(kernel, **changes) if changes else kernel)
