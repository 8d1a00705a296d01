"""Calls the function of a custom loss, and checks everything that it returns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._native.pointwise import LARGEST
from .._native.types import Array
from .arrays import FLOAT64, clean
from .sampling import evenly_spaced

Terms = tuple[Array, Array, Array]

_TERM_NAMES = "value", "slope", "curvature"
#: Beyond this argument exp overflows in float32, perhaps in code where NumPy cannot detect it.
_MAX_SAFE_EXPONENT = 88.0
#: The derivatives are compared with finite differences on this many rows.
_TEST_ROWS = 32
#: The step of those differences is _TEST_STEP + _TEST_RELATIVE_STEP |f|.
_TEST_STEP = 1e-4
_TEST_RELATIVE_STEP = 1e-6
#: Rounding may change a result by this many units in its last place.
_ROUNDING_ULPS = 100
#: A curvature that is this many times too large would make a solver stop early.
_MAX_CURVATURE_RATIO = 10


class LossFunction:
    """A custom loss behind the interface that the native losses give the solvers, for one pass.

    The first call also tests the derivatives by finite differences. `floor(y)` is subtracted from
    the values. With `trials`, f may come from a trial step that went too far, so an overflow is not
    an error: it gives an infinite value with zero slope and curvature.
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
        """V and its two derivatives for each entry of f. The floor is not subtracted."""
        if not f.size:
            return np.zeros(f.shape), np.zeros(f.shape), np.zeros(f.shape)
        with np.errstate(all="ignore"):
            return self.checked(self._call(f, y), f, y)

    def explored(self, f: Array, y: Array) -> Terms:
        """Like `terms`, for an arbitrary f. A result that is not finite marks f as too far."""
        with np.errstate(all="ignore"):
            terms, _ = _as_terms(self._call(f, y), f.shape)
        return _marked_too_far(terms, ~_are_finite(terms))

    def checked(self, result: Any, f: Array, y: Array) -> Terms:
        """Validate what the function returned for f and y, and copy it to arrays of f's shape."""
        terms, ulp = _as_terms(result, f.shape)
        if not (finite := _are_finite(terms)).all():
            if not (self._trials and self._overflows(f, y, ~finite)):
                _refuse_infinite(terms, f, y)
            terms = _marked_too_far(terms, ~finite)
        if self._trials and terms[0].max() > LARGEST:
            terms = _marked_too_far(terms, terms[0] > LARGEST)
        if (least := (curvatures := terms[2]).min()) < 0:
            if least < -_ROUNDING_ULPS * ulp * (curvatures.max() if curvatures.max() > 0 else 1):
                place = _place(f, y, curvatures == least)
                raise ValueError(
                    f"the custom loss has the negative curvature {least:.3g} {place}; it must be "
                    "convex in f"
                )
            np.maximum(curvatures, 0, out=curvatures)
        if not self.tested:
            rows = evenly_spaced(len(f), _TEST_ROWS)
            self._test_derivatives(f[rows], y[rows], [part[rows] for part in terms], ulp)
            self.tested = True
        return terms

    def _call(self, f: Array, y: Array) -> Any:
        shape = _callers_shape(f.shape)
        return self.function(*(np.array(a, FLOAT64, order="C").reshape(shape) for a in (f, y)))

    def _overflows(self, f: Array, y: Array, bad: Array) -> bool:
        """Whether overflow explains the `bad` entries: NumPy flags one, or |f| is large there."""
        flagged: list[str] = []
        with np.errstate(over="call", call=lambda kind, _: flagged.append(kind)):
            self._call(f[rows := bad.any(axis=1)], y[rows])
        return bool(flagged or not (abs(f[bad]) <= _MAX_SAFE_EXPONENT).any())

    def _test_derivatives(self, f: Array, y: Array, here: list[Array], ulp: float) -> None:
        """Compare the slopes and curvatures with finite differences.

        The slope of a convex function's chord lies between the slopes at its two ends. That holds
        for a step of any length, so only rounding needs an allowance.
        """
        further = f + (_TEST_STEP + _TEST_RELATIVE_STEP * abs(f))
        V, low, h = here
        W, high, g = self.explored(further, y)
        step = further - f
        chord = (W - V) / step
        usable = np.isfinite(V + W)
        size = 1 + abs(V) + (abs(low) + h * abs(f)) * abs(f)
        noise = _ROUNDING_ULPS * ulp * (size / step + abs(low))
        if (wrong := usable & ((chord < low - noise) | (chord > high + noise))).any():
            raise ValueError(
                f"the custom loss's slope disagrees with its values: {_place(f, y, wrong)} it "
                f"returned the slope {low[wrong][0]:.6g}, but the values change at the rate "
                f"{chord[wrong][0]:.6g}. It must return dV/df of a smooth convex V."
            )
        slope_change = (high - low + _ROUNDING_ULPS * ulp * (1 + abs(low) + h * abs(f))) / step
        if (wrong := usable & (np.minimum(h, g) > _MAX_CURVATURE_RATIO * slope_change)).any():
            raise ValueError(
                f"the custom loss's curvature disagrees with its slopes: {_place(f, y, wrong)} it "
                f"returned {h[wrong][0]:.6g}, but the slopes change at the rate "
                f"{slope_change[wrong][0]:.3g}"
            )


def _callers_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """With one output, the function sees vectors."""
    return shape[:1] if shape[1] == 1 else shape


def _as_terms(result: Any, shape: tuple[int, ...]) -> tuple[Terms, float]:
    """The three arrays in float64, and the machine epsilon of the coarsest dtype they came in."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        found = len(result) if isinstance(result, tuple | list) else f"one {type(result).__name__}"
        raise ValueError(
            "the custom loss must return three arrays of f's shape, (V, dV/df, d2V/df2), but it "
            f"returned {found}"
        )
    parts = [np.asarray(part) for part in result]
    expected = _callers_shape(shape)
    for name, part in zip(_TERM_NAMES, parts, strict=True):
        if part.dtype.kind not in "fiub":
            raise TypeError(f"the custom loss's {name} must be real, got dtype {part.dtype}")
        if part.shape != expected:
            raise ValueError(
                f"the custom loss's {name} has shape {part.shape}, but f has shape {expected}. "
                "Return one entry for each of f's; np.full_like(f, c) gives a constant."
            )
    ulp = max(float(np.finfo(p.dtype if p.dtype.kind == "f" else FLOAT64).eps) for p in parts)
    values, slopes, curvatures = (clean(part.reshape(shape).astype(FLOAT64)) for part in parts)
    return (values, slopes, curvatures), ulp


def _are_finite(terms: Terms) -> Array:
    return np.asarray(np.isfinite(terms[0]) & np.isfinite(terms[1]) & np.isfinite(terms[2]))


def _marked_too_far(terms: Terms, far: Array) -> Terms:
    terms[0][far], terms[1][far], terms[2][far] = np.inf, 0, 0
    return terms


def _refuse_infinite(terms: Terms, f: Array, y: Array) -> None:
    for name, part in zip(_TERM_NAMES, terms, strict=True):
        if (bad := ~np.isfinite(part)).any():
            raise ValueError(
                f"the custom loss must be finite, but it returned the non-finite {name} "
                f"{part[bad][0]} {_place(f, y, bad)}"
            )


def _place(f: Array, y: Array, where: Array) -> str:
    return f"at f={f[where][0]:.9g}, y={y[where][0]:.9g}"
