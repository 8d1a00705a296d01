"""A loss that the caller's function computes, and so must be checked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._native.pointwise import LARGEST
from .._native.types import Array
from .arrays import FLOAT64, clean
from .sampling import evenly_spaced

Terms = tuple[Array, Array, Array]

_NAMES = "value", "slope", "curvature"
#: Past this, exp overflows in float32, and perhaps where NumPy cannot see it.
_FAR = 88.0
#: The rows on which slopes are compared with values, and the step in f: absolute, and as a share.
_PROBED, _STEP, _STEP_SHARE = 32, 1e-4, 1e-6
#: What rounding may do to a result, in units of its last place.
_ULPS = 100
#: A curvature that is this many times too large would make a solver stop early.
_OVERSTATED = 10


class LossFunction:
    """What a native loss is to the solvers, for one pass. The first call also tests the slopes.

    `floor(y)` is taken off the values. With `trials`, f may be a step that went too far, where an
    overflow gives an infinite value without a slope.
    """

    def __init__(
        self,
        function: Callable[[Array, Array], Any],
        floor: Callable[[Array], Array] | None = None,
        *,
        trials: bool = False,
    ) -> None:
        self.function, self.floor, self._trials = function, floor, trials
        self.tested = False

    def evaluate(self, predictions: Array, y: Array) -> Terms:
        """V for each row, and its first and second derivatives in each prediction."""
        values, slopes, curvatures = self.terms(predictions, y)
        values = values.sum(axis=1)
        return values if self.floor is None else values - self.floor(y), slopes, curvatures

    def terms(self, f: Array, y: Array) -> Terms:
        """The same, entry by entry and without the floor."""
        if not f.size:
            return np.zeros(f.shape), np.zeros(f.shape), np.zeros(f.shape)
        with np.errstate(all="ignore"):
            return self.checked(self._call(f, y), f, y)

    def explored(self, f: Array, y: Array) -> Terms:
        """`terms` where no fit has been, so that whatever is not finite is only too far."""
        with np.errstate(all="ignore"):
            terms, _ = _as_terms(self._call(f, y), f.shape)
        return _without(terms, ~_are_finite(terms))

    def checked(self, result: Any, f: Array, y: Array) -> Terms:
        """The function's result for these matrices, as new arrays of their shape."""
        terms, ulp = _as_terms(result, f.shape)
        if not (finite := _are_finite(terms)).all():
            if not (self._trials and self._overflows(f, y, ~finite)):
                _refuse_infinite(terms, f, y)
            terms = _without(terms, ~finite)
        if self._trials and terms[0].max() > LARGEST:
            terms = _without(terms, terms[0] > LARGEST)
        if (least := (curvatures := terms[2]).min()) < 0:
            if least < -_ULPS * ulp * (curvatures.max() if curvatures.max() > 0 else 1):
                place = _place(f, y, curvatures == least)
                raise ValueError(
                    f"the custom loss has the negative curvature {least:.3g} {place}; it must be "
                    "convex in f"
                )
            np.maximum(curvatures, 0, out=curvatures)
        if not self.tested:
            rows = evenly_spaced(len(f), _PROBED)
            self._test(f[rows], y[rows], [part[rows] for part in terms], ulp)
            self.tested = True
        return terms

    def _call(self, f: Array, y: Array) -> Any:
        shape = _seen(f.shape)
        return self.function(*(np.array(a, FLOAT64, order="C").reshape(shape) for a in (f, y)))

    def _overflows(self, f: Array, y: Array, bad: Array) -> bool:
        flagged: list[str] = []
        with np.errstate(over="call", call=lambda kind, _: flagged.append(kind)):
            self._call(f[rows := bad.any(axis=1)], y[rows])
        return bool(flagged or not (abs(f[bad]) <= _FAR).any())

    def _test(self, f: Array, y: Array, here: list[Array], ulp: float) -> None:
        """A convex function's chord is steeper than one end's slope, and less so than the other's.

        That holds for a step of any length, so only rounding needs an allowance.
        """
        further = f + (_STEP + _STEP_SHARE * abs(f))
        (V, low, h), (W, high, g), step = here, self.explored(further, y), further - f
        chord, usable = (W - V) / step, np.isfinite(V + W)
        size = 1 + abs(V) + (abs(low) + h * abs(f)) * abs(f)
        noise = _ULPS * ulp * (size / step + abs(low))
        if (wrong := usable & ((chord < low - noise) | (chord > high + noise))).any():
            raise ValueError(
                f"the custom loss's slope disagrees with its values: {_place(f, y, wrong)} it "
                f"returned the slope {low[wrong][0]:.6g}, but the values change at the rate "
                f"{chord[wrong][0]:.6g}. It must return dV/df of a smooth convex V."
            )
        bend = (high - low + _ULPS * ulp * (1 + abs(low) + h * abs(f))) / step
        if (wrong := usable & (np.minimum(h, g) > _OVERSTATED * bend)).any():
            raise ValueError(
                f"the custom loss's curvature disagrees with its slopes: {_place(f, y, wrong)} it "
                f"returned {h[wrong][0]:.6g}, but the slopes change at the rate "
                f"{bend[wrong][0]:.3g}"
            )


def _seen(shape: tuple[int, ...]) -> tuple[int, ...]:
    """With one output, the function sees vectors."""
    return shape[:1] if shape[1] == 1 else shape


def _as_terms(result: Any, shape: tuple[int, ...]) -> tuple[Terms, float]:
    """With the last place of the precision that they came in."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        found = len(result) if isinstance(result, tuple | list) else f"one {type(result).__name__}"
        raise ValueError(
            "the custom loss must return three arrays of f's shape, (V, dV/df, d2V/df2), but it "
            f"returned {found}"
        )
    parts = [np.asarray(part) for part in result]
    for name, part in zip(_NAMES, parts, strict=True):
        if part.dtype.kind not in "fiub":
            raise TypeError(f"the custom loss's {name} must be real, got dtype {part.dtype}")
        if part.shape != _seen(shape):
            raise ValueError(
                f"the custom loss's {name} has shape {part.shape}, but f has shape {_seen(shape)}. "
                "Return one entry for each of f's; np.full_like(f, c) gives a constant."
            )
    ulp = max(float(np.finfo(p.dtype if p.dtype.kind == "f" else FLOAT64).eps) for p in parts)
    values, slopes, curvatures = (clean(part.reshape(shape).astype(FLOAT64)) for part in parts)
    return (values, slopes, curvatures), ulp


def _are_finite(terms: Terms) -> Array:
    return np.asarray(np.isfinite(terms[0]) & np.isfinite(terms[1]) & np.isfinite(terms[2]))


def _without(terms: Terms, far: Array) -> Terms:
    terms[0][far], terms[1][far], terms[2][far] = np.inf, 0, 0
    return terms


def _refuse_infinite(terms: Terms, f: Array, y: Array) -> None:
    for name, part in zip(_NAMES, terms, strict=True):
        if (bad := ~np.isfinite(part)).any():
            raise ValueError(
                f"the custom loss must be finite, but it returned the non-finite {name} "
                f"{part[bad][0]} {_place(f, y, bad)}"
            )


def _place(f: Array, y: Array, where: Array) -> str:
    return f"at f={f[where][0]:.9g}, y={y[where][0]:.9g}"
