"""The losses V(f, y) of a prediction f for a target y. In the formulas, r = y - f.

Wherever a loss is expected, one without parameters can be given by its name, such as ``"square"``.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ._linalg.statistics import quantiles
from ._native import pointwise
from ._native.types import Array
from ._runtime.deferred import special
from ._runtime.loss_function import LossFunction
from ._runtime.scalars import as_number

__all__ = [
    "Absolute",
    "CustomLoss",
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Poisson",
    "Quantile",
    "Softmax",
    "Square",
]


class Loss(ABC):
    """The base of all losses.

    In its private methods, y and the dual multipliers alpha are matrices with a column per output,
    and p holds the rows' weights. A multiplier is feasible if it is -dV/df for some f.
    """

    #: What y holds: "values", "signs", "probabilities", "counts", or "any" if that is not known.
    _targets: ClassVar[str] = "values"
    #: Whether the outputs interact, so that the Hessian of a row is not diagonal.
    _coupled: ClassVar[bool] = False
    #: Whether V is the square of the residual.
    _quadratic: ClassVar[bool] = False
    #: Whether the slope of V jumps.
    _kinked: ClassVar[bool] = False
    #: The largest second derivative of V in f.
    _curvature: ClassVar[float] = math.inf
    #: Whether V may grow so fast that a Newton step can overshoot by many digits.
    _steep: ClassVar[bool] = False
    #: Whether V is known to be convex and its dual is known. Every proved bound needs both.
    _has_dual: ClassVar[bool] = True

    @classmethod
    def _stored(cls) -> tuple[str, ...] | None:
        """The fields to save beside the class's name, or None if the class cannot be saved."""
        return (
            tuple(f.name for f in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()
        )

    @property
    def _robust(self) -> bool:
        """Whether V is linear in the residual beyond some size."""
        return self._targets == "values" and bool(np.isfinite(self._box(np.ones((1, 1)))).all())

    @property
    def _epsilon(self) -> float:
        """The largest residual that costs nothing."""
        return 0.0

    @property
    def _smoothing_width(self) -> float:
        """The range of residuals over which a robust V bends between its linear pieces."""
        return 0.0 if self._kinked else math.inf

    def _smoothed(self, width: float) -> "Loss":
        """The loss of the same family with this `_smoothing_width`, or else this loss."""
        return self

    @property
    def _unsmoothed(self) -> "Loss":
        """The loss with kinks that this one stands in for, or else itself."""
        return self

    @property
    def _stated(self) -> "Loss":
        """The loss as the user gave it. This one may differ from it by a constant for each y."""
        return self

    @property
    def _level(self) -> Array | None:
        """The constant prediction that a fit starts from, or None for the problem's `offset`."""
        return None

    @property
    def _rounding(self) -> float:
        """The error that rounding can add to the mean loss at the constant `_level`."""
        return 0.0

    def _require_dual(self, purpose: str, kind: type[ValueError] = ValueError) -> None:
        if not self._has_dual:
            raise kind(
                f"{purpose} cannot be proved for a CustomLoss, whose convexity and dual are not "
                "known everywhere; it needs a built-in loss"
            )

    def _mean(self, f: Array) -> Array:
        """The prediction of y that f stands for."""
        return f

    def _constant(self, y: Array, p: Array) -> Array:
        """The best constant prediction for each output, or one near it."""
        return quantiles(y, p, 0.5)

    @abstractmethod
    def _pointwise(self) -> Any:
        """The object that evaluates V: a native `Pointwise`, or a `LossFunction`."""

    @abstractmethod
    def _dual(self, alpha: Array, y: Array) -> Array:
        """psi(alpha) = min over f of V(f, y) + alpha f, entry by entry, for feasible alpha."""

    @abstractmethod
    def _box(self, y: Array) -> tuple[Array, Array]:
        """The lowest and highest feasible multipliers. Zero always lies between them."""

    def _feasible(self, alpha: Array, y: Array) -> Array:
        """Feasible multipliers that are near alpha, which need not be feasible."""
        return np.clip(alpha, *self._box(y))

    def _balanced(self, alpha: Array, y: Array, up: Array, down: Array, mean: Array) -> Array:
        """Feasible multipliers changed so that their mean is zero, as an intercept requires.

        `up` and `down` are the means of their positive and negative parts, and `mean` that of y.
        """
        side = np.where(alpha > 0, up, down)
        return np.asarray(alpha * np.minimum(up, down) / np.where(side > 0, side, 1))

    def _newton_weights(self, slopes: Array, curvatures: Array, y: Array) -> Array:
        """w, for a row's Hessian diag(w); or diag(w) - w w' / sum(w) if the outputs are coupled."""
        return curvatures


@dataclass(frozen=True)
class Square(Loss):
    """The square loss, ``r^2``. Its name is ``"square"``."""

    _curvature = 2.0
    _quadratic = True

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Square()

    def _dual(self, alpha: Array, y: Array) -> Array:
        return np.asarray(alpha * (y - alpha / 4))

    def _box(self, y: Array) -> tuple[Array, Array]:
        return _constant_box(y, -np.inf, np.inf)


@dataclass(frozen=True)
class Huber(Loss):
    """Huber's loss: ``r^2`` while ``|r| <= delta``, and ``2 delta |r| - delta^2`` beyond.

    Parameters
    ----------
    delta : float
        The size of residual at which the loss turns linear, in the units of y. It must be positive.
    """

    delta: float = 1.0
    _curvature = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", as_number(self.delta, "delta", above=0))

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Huber(self.delta)

    @property
    def _smoothing_width(self) -> float:
        return self.delta

    def _smoothed(self, width: float) -> Loss:
        return Huber(width)

    def _dual(self, alpha: Array, y: Array) -> Array:
        return Square()._dual(alpha, y)

    def _box(self, y: Array) -> tuple[Array, Array]:
        return _constant_box(y, -2 * self.delta, 2 * self.delta)


@dataclass(frozen=True)
class Logistic(Loss):
    """The logistic loss, ``ln(1 + exp(-y f))``, for labels -1 and +1.

    Its name is ``"logistic"``.
    """

    _targets = "signs"
    _curvature = 0.25

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Logistic()

    def _constant(self, y: Array, p: Array) -> Array:
        return np.asarray(_log_mean(y > 0, p) - _log_mean(y < 0, p))

    def _dual(self, alpha: Array, y: Array) -> Array:
        t = np.clip(alpha * y, 0, 1)
        return np.asarray(special.entr(t) - special.xlog1py(1 - t, -t))

    def _box(self, y: Array) -> tuple[Array, Array]:
        return np.minimum(y, 0), np.maximum(y, 0)


@dataclass(frozen=True)
class Softmax(Loss):
    """The softmax (cross-entropy) loss, ``logsumexp(f) - y.f``. Its name is ``"softmax"``.

    Each row of y holds class probabilities.
    """

    _targets = "probabilities"
    _coupled = True
    _curvature = 0.5

    def _constant(self, y: Array, p: Array) -> Array:
        logs = _log_mean(y, p)
        return np.asarray(logs - logs.mean())

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Softmax()

    def _dual(self, alpha: Array, y: Array) -> Array:
        """Each row of a feasible alpha also sums to zero."""
        return np.asarray(special.entr(np.maximum(y - alpha, 0)))

    def _box(self, y: Array) -> tuple[Array, Array]:
        return y - 1, y

    def _feasible(self, alpha: Array, y: Array) -> Array:
        pi = np.maximum(y - alpha, 1e-300)
        return np.asarray(y - pi / pi.sum(axis=1, keepdims=True))

    def _balanced(self, alpha: Array, y: Array, up: Array, down: Array, mean: Array) -> Array:
        """Balance by mixing a little of one common distribution into each row's y - alpha.

        The rows of y - alpha are class probabilities. A class without examples gives all its
        probability to the common distribution.
        """
        predicted = np.maximum(mean - (up - down), 1e-300)
        present = mean > 0
        share = min(float((mean / predicted)[present].min()), 1.0)
        kept = share * (y - alpha) * present
        lack = np.maximum(mean - share * predicted, 0)
        spare = np.maximum(1 - kept.sum(axis=1, keepdims=True), 0)
        return np.asarray(y - kept - spare * lack / (lack.sum() or 1))

    def _newton_weights(self, slopes: Array, curvatures: Array, y: Array) -> Array:
        return np.asarray(np.maximum(slopes + y, curvatures))


@dataclass(frozen=True)
class Poisson(Loss):
    """The Poisson loss, ``exp(f) - y f``, for counts or rates y >= 0. Its name is ``"poisson"``.

    The predicted mean is ``exp(f)``.
    """

    _targets = "counts"

    def _pointwise(self) -> pointwise.Pointwise:
        return pointwise.Poisson()

    def _mean(self, f: Array) -> Array:
        return np.asarray(np.exp(f))

    def _constant(self, y: Array, p: Array) -> Array:
        return _log_mean(y, p)

    def _dual(self, alpha: Array, y: Array) -> Array:
        mean = np.maximum(y - alpha, 0)
        return np.asarray(mean + special.entr(mean))

    def _box(self, y: Array) -> tuple[Array, Array]:
        return np.broadcast_to(-np.inf, y.shape), y


@dataclass(frozen=True)
class CustomLoss(Loss):
    """Any smooth convex loss: ``function(f, y)`` returns V, dV/df and d2V/df2, entry by entry.

    f and y are new float64 arrays for some of the rows: vectors with one output, and else
    matrices. Each of the three results has their shape. The function must depend on nothing but
    its arguments, and may be called from several threads at once.

    Parameters
    ----------
    function : callable
        Takes f and y, and returns a tuple of the three arrays.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> def gamma(f, y):
    ...     ratio = y * np.exp(-f)
    ...     return f + ratio, 1 - ratio, ratio
    >>> options = {"reg": 1e-9, "loss": CustomLoss(gamma)}
    >>> model = rf.fit_exact([[0.0], [9.0]], [2.0, 50.0], rf.Gaussian(), **options)
    >>> np.exp(model.predict([[0.0], [9.0]])).round(3)
    array([ 2., 50.])
    """

    function: Callable[[Any, Any], Any]
    _targets = "any"
    _has_dual = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, got {self.function!r}")

    @classmethod
    def _stored(cls) -> None:
        return None

    def _pointwise(self) -> LossFunction:
        return LossFunction(self.function)

    def _dual(self, alpha: Array, y: Array) -> Array:
        raise NotImplementedError("the dual of a custom loss is not known")

    def _box(self, y: Array) -> tuple[Array, Array]:
        return _constant_box(y, -np.inf, np.inf)


class KinkedLoss(Loss):
    """A piecewise linear loss: the maximum of alpha r - epsilon |alpha| over alpha in a box."""

    _kinked = True

    @property
    @abstractmethod
    def _box_and_epsilon(self) -> tuple[float, float, float]:
        """The box's two ends, and epsilon. With labels -1 and +1, only y's half of it counts."""

    def _pointwise(self) -> pointwise.Pointwise:
        return self._smoothed_pointwise(0.0)

    @property
    def _epsilon(self) -> float:
        return self._box_and_epsilon[2]

    def _constant(self, y: Array, p: Array) -> Array:
        """The constant at which the mean slope of V passes zero.

        The slope jumps at y - epsilon and at y + epsilon, so this is a weighted quantile of those.
        """
        low, high, epsilon = self._box_and_epsilon
        kinks = np.vstack([y - epsilon, y + epsilon])
        return quantiles(kinks, np.concatenate([high * p, -low * p]), high / (high - low))

    def _smoothed(self, width: float) -> Loss:
        return Smoothed(self, width)

    def _smoothed_pointwise(self, width: float) -> pointwise.Pointwise:
        return pointwise.Kinked(*self._box_and_epsilon, self._targets == "signs", width)

    def _dual(self, alpha: Array, y: Array) -> Array:
        return np.asarray(alpha * y - self._box_and_epsilon[2] * np.abs(alpha))

    def _box(self, y: Array) -> tuple[Array, Array]:
        if self._targets == "signs":
            return np.minimum(y, 0), np.maximum(y, 0)
        return _constant_box(y, *self._box_and_epsilon[:2])


@dataclass(frozen=True)
class Smoothed(Loss):
    """A loss whose kinks are rounded over `width`. It shares the dual of the true loss."""

    loss: KinkedLoss
    width: float

    @property
    def _targets(self) -> str:  # type: ignore[override]
        return self.loss._targets

    def _pointwise(self) -> pointwise.Pointwise:
        return self.loss._smoothed_pointwise(self.width)

    @property
    def _smoothing_width(self) -> float:
        return self.width

    @property
    def _unsmoothed(self) -> Loss:
        return self.loss

    def _dual(self, alpha: Array, y: Array) -> Array:
        return self.loss._dual(alpha, y)

    def _box(self, y: Array) -> tuple[Array, Array]:
        return self.loss._box(y)


@dataclass(frozen=True)
class Absolute(KinkedLoss):
    """The absolute loss, ``|r|``. Its name is ``"absolute"``."""

    @property
    def _box_and_epsilon(self) -> tuple[float, float, float]:
        return -1.0, 1.0, 0.0


@dataclass(frozen=True)
class Hinge(KinkedLoss):
    """The hinge loss, ``max(1 - y f, 0)``, for labels -1 and +1. Its name is ``"hinge"``."""

    _targets = "signs"

    @property
    def _box_and_epsilon(self) -> tuple[float, float, float]:
        return -1.0, 1.0, 0.0


@dataclass(frozen=True)
class EpsilonInsensitive(KinkedLoss):
    """The loss of support vector regression, ``max(|r| - epsilon, 0)``.

    Parameters
    ----------
    epsilon : float
        The largest residual that costs nothing, in the units of y. It must not be negative.
    """

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", as_number(self.epsilon, "epsilon", at_least=0))

    @property
    def _box_and_epsilon(self) -> tuple[float, float, float]:
        return -1.0, 1.0, self.epsilon


@dataclass(frozen=True)
class Quantile(KinkedLoss):
    """The quantile (pinball) loss, ``max(level r, (level - 1) r)``.

    Parameters
    ----------
    level : float
        The quantile of y that minimises the loss. It must lie strictly between 0 and 1.
    """

    level: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", as_number(self.level, "level", above=0))
        if self.level >= 1:
            raise ValueError(f"level must be less than 1, got {self.level:g}")

    @property
    def _box_and_epsilon(self) -> tuple[float, float, float]:
        return self.level - 1, self.level, 0.0


_NAMED: dict[str, Loss] = {
    "square": Square(),
    "absolute": Absolute(),
    "hinge": Hinge(),
    "logistic": Logistic(),
    "softmax": Softmax(),
    "poisson": Poisson(),
}
#: This name stands for a CustomLoss in the record of a model that was read from a file.
_UNSAVED = "custom"


def _as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in _NAMED:
        return _NAMED[loss]
    if isinstance(loss, str) and loss == _UNSAVED:
        raise ValueError(
            f"the loss {loss!r} only records a CustomLoss, whose function no file holds and for "
            "which nothing can be proved. To fit with one, pass CustomLoss(function)."
        )
    hint = ". Wrap a function in rkhs_fast.losses.CustomLoss." if callable(loss) else ""
    raise (ValueError if isinstance(loss, str) else TypeError)(
        f"loss must be one of {', '.join(map(repr, _NAMED))}, or an object such as "
        f"rkhs_fast.losses.Huber(1.0), EpsilonInsensitive(0.1) or Quantile(0.5); got {loss!r}"
        + hint
    )


def _short_form(loss: Loss) -> str | Loss:
    """The name of the loss that the user gave, or that loss itself if it has no name."""
    return next((name for name, named in _NAMED.items() if named == loss._stated), loss._stated)


def _log_mean(y: Array, p: Array) -> Array:
    return np.asarray(np.log(np.maximum(np.einsum("i,ij", p, y), 1e-16)))


def _constant_box(y: Array, low: float, high: float) -> tuple[Array, Array]:
    return np.broadcast_to(low, y.shape), np.broadcast_to(high, y.shape)
