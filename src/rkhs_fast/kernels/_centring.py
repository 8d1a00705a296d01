"""An origin at the data for the linear terms of a kernel.

Far from its origin, a linear kernel is so large that the other terms of a sum are lost in its
rounding. Moving the origin adds only a constant to each of its functions and keeps their norms. So
an exact model with an unpenalised intercept is the same function about any origin.
"""

import dataclasses
from typing import Any, TypeAlias, cast

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays
from ._algebra import Amplified, Sum
from ._base import Kernel
from ._mapped import Restricted, Transformed
from ._profiles import Linear
from ._tree import fold, walk

#: A feature is far from 0 if its mean is over this many standard deviations. A nearer one costs a
#: sum at most two digits.
_FAR = 10.0

#: The kernels that map the rows on their way to a term of the top-level sum. None is not a term.
_Route: TypeAlias = tuple[Any, ...] | None


def centred(kernel: Kernel, X: Points) -> Kernel:
    """The kernel with an origin at the rows X for each Linear term that has none and needs one.

    A factor of a product is not a term. If nothing changes, the result is `kernel` itself. X has
    been validated, and has at least one row.
    """

    def enter(whole: Kernel, _: str, route: _Route) -> _Route:
        if route is not None and isinstance(whole, Restricted | Transformed):
            return *route, whole
        return route if isinstance(whole, Sum | Amplified) else None

    def visit(k: Any, route: _Route, parts: list[Kernel]) -> Kernel:
        named = zip(k._parts, parts, strict=True)
        changes: dict[str, Any] = {name: new for name, new in named if new is not getattr(k, name)}
        if route is not None and isinstance(k, Linear) and k.origin is None:
            points = X
            for whole in route:
                points = whole._map(points)(points)
            if (origin := _far_means(points)).any():
                changes["origin"] = origin
        return cast(Kernel, dataclasses.replace(k, **changes) if changes else k)

    return fold(walk(kernel, (), enter), visit)


def _far_means(X: Points) -> Array:
    """The mean of each feature that is far from 0, and 0 for the others."""
    origin, features = np.zeros(X.shape[1]), np.arange(X.shape[1])
    if not arrays.is_dense(X):  # a feature that is mostly zero is not far from it
        features = np.flatnonzero(2 * np.bincount(X.indices) > X.shape[0])
        X = X[:, features].toarray()
    X = arrays.clean(X)
    size = np.abs(X).max(axis=0)
    X = X / np.where(size > 0, size, 1)  # no square overflows, and a constant's mean is exact
    means = X.mean(axis=0)
    origin[features] = np.where(np.abs(means) > _FAR * X.std(axis=0), size * means, 0)
    return origin
