"""Adapting a kernel's parameters to the data, whatever the units of its features.

A search over the parameters takes its initial values from `suited` and `with_periods`, and the
sizes of its steps from `natural_steps`. `centred` moves the origin of linear terms to the data.
Kernels are immutable, so no function here changes the kernel that it is given.
"""

import dataclasses
import itertools
import math
from typing import Any, TypeAlias, cast

import numpy as np

from .._native.types import Array, Points
from .._runtime import arrays
from .._runtime.deferred import imported
from ._algebra import (
    Amplified,
    Completed,
    Constant,
    Kernel,
    Product,
    Restricted,
    Spherical,
    Sum,
    Transformed,
)
from ._profiles import DotKernel, Linear, Periodic, ScaledKernel
from ._tree import fold, walk

#: In a nested kernel, the first length scale starts at this multiple of the last. Terms that
#: started alike would have equal gradients, and so could never become different.
_STAGGER_RATIO = 4.0
#: A feature is ignored by giving it a length scale of this many times its size, at which none of
#: its values matters.
IGNORED_SCALE = 1e30
#: This many peaks of a periodogram are tried as a period.
_N_PEAKS = 3
#: A feature is far from 0 if its mean exceeds this many standard deviations. A nearer feature costs
#: a sum of kernels at most two digits.
_FAR_DEVIATIONS = 10.0

#: The kernels that map the rows on their way to a term of the top-level sum. It is None for a
#: kernel that is not such a term.
_Route: TypeAlias = tuple[Any, ...] | None


def suited(kernel: Kernel, X: Points, stretch: float = 1.0) -> Kernel:
    """The kernel with initial parameters that suit the rows X.

    The length scales are about `stretch` times the radius of X, and each amplitude gives its term a
    mean diagonal of 1. A constant feature that has a length scale of its own is ignored. A periodic
    part stays as it is.
    """
    count = sum(isinstance(k, ScaledKernel) for k, _ in walk(kernel))
    exponents = np.linspace(0.5, -0.5, count) if count > 1 else np.zeros(count)
    stretches = iter(stretch * _STAGGER_RATIO**exponents)

    def with_scaled_matrix(k: Any, points: Points) -> Any:
        """Divide each row of a `Transformed` kernel's matrix by its feature's spread."""
        is_matrix = isinstance(k, Transformed)
        return _replaced(k, {"matrix": k.matrix / spreads(points)[:, None]}) if is_matrix else k

    def visit(k: Any, points: Points, parts: list[Kernel]) -> Kernel:
        changes: dict[str, Any] = dict(zip(k._parts, parts, strict=True))
        if isinstance(k, Amplified):
            changes["amplitude"] = 1 / (abs(float(parts[0]._diagonal(points).mean())) or 1.0)
        elif isinstance(k, Constant):
            changes["value"] = 1.0
        elif isinstance(k, ScaledKernel):
            sizes = spreads(_mapped(k, points), centred=not isinstance(k, DotKernel))
            ignored = _constant_features(k, points)
            radius = np.hypot.reduce(sizes[~ignored])
            if isinstance(k.length_scale, tuple):
                radius = sizes * np.where(ignored, IGNORED_SCALE, math.sqrt((~ignored).sum()))
            changes["length_scale"] = next(stretches) * radius
        return _replaced(with_scaled_matrix(k, points), changes)

    def enter(whole: Kernel, _: str, points: Points) -> Points:
        return _mapped(with_scaled_matrix(whole, points), points)

    return fold(walk(kernel, X, enter), visit)


def of_constant_features(kernel: Kernel, X: Points) -> Array:
    """A mask of the parameters: the length scales with which `suited` ignores constant features."""
    found = np.zeros(len(kernel.parameters), bool)
    order = walk(kernel, X, lambda whole, _, points: _mapped(whole, points))
    parts = (part for part in order if isinstance(part[0], ScaledKernel))
    for span, (k, points) in zip(scale_spans(kernel), parts, strict=True):
        found[span] = _constant_features(k, points) if len(span) > 1 else False
    return found


def with_periods(kernel: Kernel, X: Points, y: Array) -> list[Kernel]:
    """Candidate kernels, with periods at the highest peaks of y's Lomb-Scargle periodogram.

    Several periodic parts take different peaks. The list is empty if there is no periodic part.
    """
    order = walk(kernel, X, lambda whole, _, points: _mapped(whole, points))
    if not any(isinstance(k, Periodic) for k, _ in order):
        return []
    ranks = itertools.count()

    def visit(k: Any, points: Points, parts: list[list[Kernel]]) -> list[Kernel]:
        if not isinstance(k, Periodic):
            named = (dict(zip(k._parts, each, strict=True)) for each in zip(*parts, strict=True))
            return [_replaced(k, changes) for changes in named] or [k] * _N_PEAKS
        first = next(ranks)
        found = np.array(
            [_peak_periods(column, y, first + _N_PEAKS)[first:] for column in points.T]
        ).T
        found = np.where(found > 0, found, k.period)
        return [_replaced(k, {"period": row if np.ndim(k.period) else row[0]}) for row in found]

    return fold(order, visit)


def natural_steps(kernel: Kernel, X: Points) -> Array:
    """For each parameter, a change that alters K on X about as much as a factor of e in a scale."""
    steps = [np.empty(0)]
    for k, points in walk(kernel, X, lambda whole, _, points: _mapped(whole, points)):
        if isinstance(k, Transformed):
            images = spreads(_mapped(k, points)) / math.sqrt(points.shape[1])
            steps.append(np.outer(1 / spreads(points), images).ravel())
        elif isinstance(k, Periodic):  # a change of period adds up over the cycles
            turns = math.tau * spreads(points) / k.period
            turns = turns if isinstance(k.period, tuple) else turns.max(keepdims=True)
            steps += [np.ones(np.size(k.length_scale)), 1 / np.maximum(turns, 1)]
        else:
            steps += [np.ones(np.size(getattr(k, name))) for name in k._learned]
    return np.concatenate(steps)


def centred(kernel: Kernel, X: Points) -> Kernel:
    """The kernel with an origin at the rows X for each Linear term that has none and needs one.

    Far from its origin, a linear kernel is so large that the other terms of a sum are lost in its
    rounding. Moving the origin adds only a constant to each of its functions, and keeps their
    norms. So an exact model with an unpenalised intercept is the same function about any origin.

    A factor of a product is not a term, and is left alone. If nothing changes, the result is
    `kernel` itself. X must have been validated, and have at least one row.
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


def amplified(kernel: Kernel, factor: float) -> Kernel:
    """`factor` times the kernel, in the same form if the kernel's parameters can express that."""

    def visit(k: Any, _: None, parts: list[Kernel | None]) -> Kernel | None:
        if isinstance(k, Amplified | Constant):
            return _replaced(k, {name: factor * getattr(k, name) for name in k._learned})
        if isinstance(k, DotKernel):
            offset, degree = k._profile[1:]
            root = factor ** (1 / degree)
            scaled = {"length_scale": np.divide(k.length_scale, math.sqrt(root))}
            return _replaced(k, scaled | ({"offset": offset * root} if offset else {}))
        if isinstance(k, Completed):  # its terms must keep their ratio
            return None
        changed = [(name, part) for name, part in zip(k._parts, parts, strict=True) if part]
        # A product needs one factor to absorb the change, but a sum needs every term to.
        needed = 1 if isinstance(k, Product) else len(parts)
        return _replaced(k, dict(changed[:needed])) if len(changed) >= needed > 0 else None

    return fold(walk(kernel), visit) or Amplified(kernel, factor)


def stretched(kernel: Kernel, factor: float) -> Kernel:
    """The kernel with every length scale and period multiplied by `factor`."""
    return kernel.with_parameters(kernel.parameters + math.log(factor) * kernel._is_scale)


def local_lengths(kernel: Kernel, d: int) -> Array:
    """The lengths by which rows are neighbours. A polynomial term is global, and does not count."""

    def visit(k: Any, _: None, parts: list[Kernel]) -> Kernel:
        if parts:
            return cast(Kernel, type(k)(*parts, **k._own_fields()))
        return cast(
            Kernel, k if math.isfinite(k._diagonal_bound) or k._trend_degree >= 0 else Constant()
        )

    lengths = fold(walk(kernel), visit)._lengths(d)
    return lengths if np.isfinite(lengths).any() else kernel._lengths(d)


def linear_on_sphere(kernel: Kernel, d: int) -> Kernel | None:
    """A kernel whose distances are about this one's near each point.

    It is linear in the features and in the points on the sphere. With no `Spherical` it is None.
    """
    if not any(isinstance(k, Spherical) for k, _ in walk(kernel)):
        return None

    def visit(k: Any, width: int, parts: list[Kernel]) -> Kernel:
        if isinstance(k, Spherical | Restricted | Transformed):
            return _replaced(k, {"kernel": parts[0]})
        if parts:
            return sum(parts[1:], parts[0])
        return Constant() if isinstance(k, Constant | DotKernel) else Linear(k._lengths(width))

    return fold(cast(Any, kernel)._widths(d), visit)


def ignoring(kernel: Kernel, features: Array) -> Kernel:
    """The kernel changed so that it ignores these features.

    It must be a `Transformed` kernel, or one whose terms all have a length scale for each feature.
    """
    inner, matrix = kernel._unmapped()
    if matrix is not None:
        matrix = matrix.copy()
        matrix[features] = 0
        return Transformed(inner, matrix)
    parameters = kernel.parameters
    for span in scale_spans(kernel):
        parameters[span[features]] += math.log(IGNORED_SCALE)
    return kernel.with_parameters(parameters)


def scale_spans(kernel: Kernel) -> list[Array]:
    """For each part that has length scales in the units of X, their indices in `parameters`."""
    spans, start = [], 0
    for k, _ in walk(kernel):
        if isinstance(k, ScaledKernel):
            spans.append(start + np.arange(np.size(k.length_scale)))
        start += sum(np.size(getattr(k, name)) for name in k._learned)
    return spans


def spreads(X: Points, *, centred: bool = True) -> Array:
    """Each feature's root mean square about its mean, or about 0 if not `centred`.

    Where that would be 0, the result is the feature's absolute value, or 1 if that is 0 too.
    """
    X = arrays.clean(X if arrays.is_dense(X) else X.toarray())
    size = np.abs(X).max(axis=0)
    size[size == 0] = 1
    X = X / size
    spread = X.std(axis=0) if centred else np.sqrt((X * X).mean(axis=0))
    return np.asarray(size * np.where(spread > 0, spread, 1))


def _peak_periods(t: Array, y: Array, count: int) -> Array:
    """The periods of the `count` highest peaks of y without its linear trend, padded with zeros."""
    found = np.zeros(count)
    t = arrays.clean(t) - t.min()
    if len(gaps := np.diff(np.unique(t))) < 4:
        return found
    # The frequencies run from one cycle over all the rows to one cycle in two median gaps (the
    # Nyquist frequency), beyond which the peaks repeat.
    cycles = np.arange(1, min(t.max() / np.median(gaps) / 2, 4 * len(t)), 1 / 8)
    t, y = t / t.max(), y - y.mean(axis=0)
    y = y - np.outer(t - t.mean(), np.einsum("i,ij", t, y) / (len(t) * t.var()))
    signal = imported("scipy.signal")
    power = sum(
        signal.lombscargle(t, own / own.std(), math.tau * cycles) for own in y.T if own.any()
    )
    peaks = signal.find_peaks(np.append(0, power))[0] - 1
    peaks = peaks[np.argsort(-np.atleast_1d(power)[peaks])][:count]
    found[: len(peaks)] = gaps.sum() / cycles[peaks]
    return found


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
    origin[features] = np.where(np.abs(means) > _FAR_DEVIATIONS * X.std(axis=0), size * means, 0)
    return origin


def _constant_features(kernel: ScaledKernel, points: Points) -> Array:
    """A mask of the features that tell the kernel nothing. It is all False if no feature is left.

    They are the constant features, or for a kernel of dot products, those that are zero.
    """
    seen = _mapped(kernel, points)
    seen = seen if arrays.is_dense(seen) else seen.toarray()
    found = (seen == (0 if isinstance(kernel, DotKernel) else seen[0])).all(axis=0)
    return np.asarray(found & ~found.all())


def _mapped(kernel: Kernel, points: Points) -> Points:
    function = kernel._map(points)
    return points if function is None else function(points)


def _replaced(kernel: Any, changes: dict[str, Any]) -> Kernel:
    return cast(Kernel, dataclasses.replace(kernel, **changes) if changes else kernel)
