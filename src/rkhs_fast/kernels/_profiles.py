"""The built-in kernels.

Each is a *profile*: a function of one number, which is the distance or the dot product of two
scaled points. The native core computes the profile, which a class here names by a tuple of its kind
and two shape parameters. The class adds what the other layers need to know about it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from .._native import tiles
from .._native.types import Array, Points, Profile
from .._runtime import arrays, threads
from .._runtime.arrays import FLOAT64
from .._runtime.deferred import distance, special
from .._runtime.scalars import as_count, as_number
from ._algebra import Kernel
from ._base import DIAGONAL_ROWS, as_coordinates, as_lengths, check_lengths
from ._columns import Columns, DenseColumns, SparseColumns
from ._columns.formula import Step
from ._columns.maps import Circle, Map, Shift, origin_of
from ._tree import nested_columns

#: Each feature of one of SciPy's distances costs about this many multiply-adds.
_FEATURE_COST = 20
#: One of SciPy's special functions costs about this many multiply-adds.
_SPECIAL_FUNCTION_COST = 2000
#: A higher power overflows or vanishes for all but a sliver of inputs.
_MAX_DEGREE = 1000
#: A polyharmonic kernel of a higher order is singular to working precision on a few dozen points.
_MAX_ORDER = 7
#: The native profile of each order of Matérn kernel.
_MATERN_PROFILES = {0.5: "exponential", 1.5: "matern32", 2.5: "matern52"}


@dataclass(frozen=True)
class ScaledKernel(Kernel):
    """A built-in kernel: a profile of a distance or product of scaled inputs."""

    length_scale: Any = 1.0
    _differentiable = True

    def __post_init__(self) -> None:
        self._set("length_scale", as_lengths(self.length_scale, "length_scale"))

    @property
    @abstractmethod
    def _profile(self) -> Profile:
        """The native profile."""

    def _only_profile(self, purpose: str) -> Profile:
        return self._profile

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("length_scale",)

    @property
    def _unit_lipschitz(self) -> float:
        """`_lipschitz` at a length scale of 1. For a radial kernel k(r) it is sqrt(-k''(0))."""
        return math.inf

    @property
    def _lipschitz(self) -> float:
        return self._unit_lipschitz / float(np.min(self.length_scale))

    def _lengths(self, d: int) -> Array:
        scales = np.empty(d)
        scales[:] = self.length_scale
        return scales

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name)
        check_lengths(X, name, self.length_scale, "length_scale")
        return X

    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        return profile_columns(self._profile, self.length_scale, Z, dtype)

    def _of_distances(self, X: Array, Z: Array, function: Callable[[Array], Any]) -> Array:
        """`function` of the scaled distance between each row of X and each row of Z.

        Subtracting before scaling keeps the digits of close points that are far from the origin.
        """
        X, Z = arrays.clean(X), arrays.clean(Z)
        inverse = 1 / self._lengths(X.shape[1])
        out = np.empty((len(X), len(Z)))

        def fill(rows: slice) -> None:
            if self._profile[0] == "laplacian_l1":
                out[rows] = function(distance.cdist(X[rows], Z, "cityblock", w=inverse))
            else:
                out[rows] = function(distance.cdist(X[rows], Z, "euclidean", w=inverse**2))

        row_cost = _FEATURE_COST * Z.size + _SPECIAL_FUNCTION_COST * len(Z)
        threads.run(fill, threads.split(len(X), row_cost))
        return out


class RadialKernel(ScaledKernel):
    """A profile of a distance r."""

    @abstractmethod
    def _relative_drop(self, r: Array) -> Any:
        """1 - K(r) / K(0), in a form that does not cancel for small r."""

    @property
    def _has_cusp(self) -> bool:
        return math.isinf(self._unit_lipschitz)

    @property
    def _radial(self) -> Profile | None:
        return None if self._has_cusp else self._profile

    @property
    def _diagonal_bound(self) -> float:
        tiles.apply_profile(self._profile, at_zero := np.zeros((1, 1)))
        return float(at_zero[0, 0])

    def _diagonal(self, X: Points) -> Array:
        return np.full(X.shape[0], self._diagonal_bound)

    def _close_distances(self, X: Array, Z: Array) -> Array:
        max_square = 2 * self._diagonal_bound
        return self._of_distances(X, Z, lambda r: np.sqrt(max_square * self._relative_drop(r)))

    def _log_unit_transform(self, squares: Array) -> Any:
        """`_log_transform` at a length scale of 1, from the squares of the frequencies."""
        raise self._no_transform()

    def _log_transform(self, frequencies: Array) -> Array:
        scales = self._lengths(frequencies.shape[1])
        log = self._log_unit_transform((frequencies * scales) ** 2)
        return np.asarray(log + np.log(scales).sum())


class DotKernel(ScaledKernel):
    """A profile of a dot product: (offset + x.z)^degree."""

    @property
    def _unit_lipschitz(self) -> float:
        return 1.0 if self._profile[2] == 1 else math.inf

    def _diagonal(self, X: Points) -> Array:
        t = np.zeros((1, X.shape[0]))
        inverse = 1 / np.asarray(self.length_scale)
        shift = self._map(X)
        for rows in threads.slices(X.shape[0], DIAGONAL_ROWS):
            with np.errstate(over="ignore"):
                points = X[rows] if shift is None else shift(X[rows])
                scaled = points.astype(FLOAT64, copy=False) * inverse
                t[0, rows] = (scaled * scaled).sum(axis=1)
        tiles.apply_profile(self._profile, t)
        if not np.isfinite(t).all():
            raise ValueError(f"{self} overflows on these points; use a larger length_scale")
        return t.ravel()

    def _close_distances(self, X: Array, Z: Array) -> Array | None:
        return self._of_distances(X, Z, lambda r: r) if self._profile[2] == 1 else None

    def _dimension(self, d: int) -> float:
        _, offset, degree = self._profile
        # This counts the monomials up to that degree, or without an offset, of exactly that degree.
        return math.comb(d + int(degree) - (offset == 0), int(degree))


@dataclass(frozen=True)
class Gaussian(RadialKernel):
    """The Gaussian (RBF, or squared exponential) kernel, ``exp(-r^2 / 2)``.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.

    Examples
    --------
    >>> Gaussian(length_scale=2.0)([[0.0]], [[0.0], [2.0]]).round(4)
    array([[1.    , 0.6065]])
    """

    @classmethod
    def from_gamma(cls, gamma: float) -> Self:
        """The kernel ``exp(-gamma |x - z|^2)`` of unscaled inputs: scikit-learn's "rbf".

        Parameters
        ----------
        gamma : float
            It must be positive.

        Returns
        -------
        Gaussian
            Its length scale is ``sqrt(1 / (2 gamma))``.
        """
        return cls(math.sqrt(0.5 / as_number(gamma, "gamma", above=0)))

    @property
    def _profile(self) -> Profile:
        return "gaussian", 0.0, 0.0

    @property
    def _unit_lipschitz(self) -> float:
        return 1.0

    def _relative_drop(self, r: Array) -> Any:
        return -np.expm1(-r * r / 2)

    def _log_unit_transform(self, squares: Array) -> Any:
        return -squares.sum(axis=1) / 2


@dataclass(frozen=True)
class Exponential(RadialKernel):
    """The exponential kernel, ``exp(-r)``, which is the Matérn kernel of order 0.5.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    """

    @property
    def _profile(self) -> Profile:
        return "exponential", 0.0, 0.0

    def _relative_drop(self, r: Array) -> Any:
        return -np.expm1(-r)

    def _log_unit_transform(self, squares: Array) -> Any:
        return _log_matern(squares.sum(axis=1), 0.5, squares.shape[1])


@dataclass(frozen=True)
class Matern(RadialKernel):
    """The Matérn kernel, as scikit-learn defines it.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    nu : {0.5, 1.5, 2.5}
        The order. A higher order gives smoother functions.
    """

    _: KW_ONLY
    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("nu", as_number(self.nu, "nu"))
        if self.nu not in _MATERN_PROFILES:
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {self.nu:g}")

    @property
    def _profile(self) -> Profile:
        return _MATERN_PROFILES[self.nu], 0.0, 0.0

    @property
    def _unit_lipschitz(self) -> float:
        return math.sqrt(self.nu / (self.nu - 1)) if self.nu > 1 else math.inf

    def _relative_drop(self, r: Array) -> Any:
        a = math.sqrt(2 * self.nu) * r
        if self.nu == 2.5:
            return (special.gammainc(2, a) + 2 * special.gammainc(3, a)) / 3
        return special.gammainc(2, a) if self.nu == 1.5 else -np.expm1(-a)

    def _log_unit_transform(self, squares: Array) -> Any:
        return _log_matern(squares.sum(axis=1), self.nu, squares.shape[1])


@dataclass(frozen=True)
class InverseMultiquadric(RadialKernel):
    """The inverse multiquadric kernel, ``(offset^2 + r^2)^-power``.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    offset : float
        It must be positive. K(x, x) is ``offset^(-2 power)``.
    power : float
        It must be positive. A smaller power gives heavier tails.
    """

    _: KW_ONLY
    offset: float = 1.0
    power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("offset", as_number(self.offset, "offset", above=0))
        self._set("power", as_number(self.power, "power", above=0))
        # The native code stores offset^-2, which must fit in float32, and offset^(-2 power).
        if abs(math.log10(self.offset)) > min(18, 150 / self.power):
            raise ValueError(
                f"offset {self.offset:g} with power {self.power:g} is beyond the range of floats; "
                "use an offset nearer 1, and set the width with length_scale"
            )

    @property
    def _profile(self) -> Profile:
        return "inverse_multiquadric", self.offset, self.power

    @property
    def _learned(self) -> tuple[str, ...]:
        return "length_scale", "offset", "power"

    @property
    def _unit_lipschitz(self) -> float:
        return math.sqrt(2 * self.power * self._diagonal_bound) / self.offset

    def _relative_drop(self, r: Array) -> Any:
        return -np.expm1(-self.power * np.log1p((r / self.offset) ** 2))


@dataclass(frozen=True)
class LaplacianL1(RadialKernel):
    """The Laplacian kernel of the L1 distance, ``exp(-sum |x - z|)``.

    It is scikit-learn's "laplacian" with ``gamma = 1 / length_scale``.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    """

    @property
    def _profile(self) -> Profile:
        return "laplacian_l1", 0.0, 0.0

    def _relative_drop(self, r: Array) -> Any:
        return -np.expm1(-r)

    def _log_unit_transform(self, squares: Array) -> Any:
        return _log_matern(squares, 0.5, 1).sum(axis=1)


class ConditionalKernel(ScaledKernel):
    """A profile of a distance that is positive definite only beside a polynomial trend."""

    def _diagonal(self, X: Points) -> Array:
        tiles.apply_profile(self._profile, at_zero := np.zeros((1, 1)))
        return np.full(X.shape[0], at_zero[0, 0] + 0.0)


@dataclass(frozen=True, init=False)
class Polyharmonic(ConditionalKernel):
    """The polyharmonic spline's kernel: ``-r``, ``r^2 log r``, ``r^3``, ``-r^4 log r``, ...

    It is conditionally positive definite. A fit gives it a trend of degree ``order // 2``, and its
    penalty is a seminorm, which is 0 for such polynomials.

    Parameters
    ----------
    order : int
        The power of r, from 1 to 7. Order 2 is the thin plate. Order 3 is the cubic spline in one
        dimension.
    length_scale : float or array-like of shape (d,)
        Divides the inputs. An interpolant depends only on the ratios of its entries.

    Examples
    --------
    >>> Polyharmonic(3)([[0.0]], [[2.0]])
    array([[8.]])
    """

    order: int = 2

    def __init__(self, order: int = 2, length_scale: Any = 1.0) -> None:
        self._set("length_scale", as_lengths(length_scale, "length_scale"))
        self._set("order", as_count(order, "order"))
        if self.order > _MAX_ORDER:
            raise ValueError(f"order must be at most {_MAX_ORDER}, got {self.order}")

    @property
    def _profile(self) -> Profile:
        return "polyharmonic", 0.0, self.order

    @property
    def _trend_degree(self) -> int:
        return self.order // 2

    @property
    def _has_cusp(self) -> bool:
        return self.order == 1


@dataclass(frozen=True)
class Multiquadric(ConditionalKernel):
    """Hardy's multiquadric kernel, ``-sqrt(1 + r^2)``.

    It is conditionally positive definite. A fit gives it an intercept, and its penalty is a
    seminorm, which is 0 for constants.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    """

    _trend_degree = 0

    @property
    def _profile(self) -> Profile:
        return "multiquadric", 0.0, 0.0


@dataclass(frozen=True)
class Polynomial(DotKernel):
    """The polynomial kernel, ``(offset + x.z)^degree``.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    degree : int
        From 1 to 1000. It is never learned.
    offset : float
        It must not be negative. An offset of 0 gives a homogeneous polynomial, and is not learned.
    """

    _: KW_ONLY
    degree: int = 3
    offset: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("degree", as_count(self.degree, "degree"))
        self._set("offset", as_number(self.offset, "offset", at_least=0))
        if self.degree > _MAX_DEGREE:
            raise ValueError(f"degree must be at most {_MAX_DEGREE}, got {self.degree}")

    @property
    def _profile(self) -> Profile:
        return "polynomial", self.offset, self.degree

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("length_scale", "offset") if self.offset else ("length_scale",)


@dataclass(frozen=True)
class Linear(DotKernel):
    """The linear kernel ``x.z``, where x and z are measured from ``origin`` before they are scaled.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        Divides the inputs. It must be positive.
    origin : float or array-like of shape (d,), optional
        By default 0. It is in the units of X, and is never learned.

    Examples
    --------
    >>> Linear(2.0, origin=2000.0)([[2004.0]], [[2000.0], [2006.0]])
    array([[0., 6.]])
    """

    _: KW_ONLY
    origin: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.origin is not None:
            self._set("origin", as_coordinates(self.origin, "origin"))
        scale, origin = self.length_scale, self.origin
        if isinstance(scale, tuple) and isinstance(origin, tuple) and len(scale) != len(origin):
            raise ValueError(
                f"length_scale has {len(scale)} features, but origin has {len(origin)}"
            )

    def __repr__(self) -> str:
        origin = "" if self.origin is None else f", origin={self.origin!r}"
        return f"{type(self).__qualname__}(length_scale={self.length_scale!r}{origin})"

    @property
    def _profile(self) -> Profile:
        return "polynomial", 0.0, 1.0

    def _only_profile(self, purpose: str) -> Profile:
        if self.origin is not None:
            raise TypeError(
                f"{purpose} takes no Linear kernel with an origin, got {self}. Subtract the origin "
                "from the rows and the centres, and pass the kernel without it."
            )
        return self._profile

    def _points(self, X: Any, name: str) -> Points:
        X = super()._points(X, name)
        check_lengths(X, name, self.origin, "origin")
        return X

    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        return super()._columns(Z, dtype) if self.origin is None else nested_columns(self, Z, dtype)

    def _map(self, Z: Points) -> Map | None:
        return None if self.origin is None else Shift(np.full(Z.shape[1], self.origin))

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        return [Step("leaf", view=view, leaf=super()._columns(Z, dtype))]


@dataclass(frozen=True)
class Periodic(Kernel):
    """The periodic kernel, ``exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / length_scale_j^2)``.

    With one feature this is scikit-learn's ``ExpSineSquared``. It is computed as a Gaussian kernel
    of the features mapped onto circles.

    Parameters
    ----------
    length_scale : float or array-like of shape (d,)
        It must be positive. Unlike the other kernels' length scales, it has no units.
    period : float or array-like of shape (d,)
        It must be positive, and is in the units of X.

    Examples
    --------
    >>> Periodic(period=7.0)([[0.0]], [[3.5], [700.0]]).round(4)
    array([[0.1353, 1.    ]])
    """

    length_scale: Any = 1.0
    _: KW_ONLY
    period: Any = 1.0
    _differentiable = True
    _diagonal_bound = 1.0

    def __post_init__(self) -> None:
        for name in self._learned:
            self._set(name, as_lengths(getattr(self, name), name))
        scale, period = self.length_scale, self.period
        if isinstance(scale, tuple) and isinstance(period, tuple) and len(scale) != len(period):
            raise ValueError(
                f"length_scale has {len(scale)} features, but period has {len(period)}"
            )

    @property
    def _learned(self) -> tuple[str, ...]:
        return "length_scale", "period"

    @property
    def _lipschitz(self) -> float:
        return math.tau / float(np.min(np.multiply(self.period, self.length_scale)))

    def _lengths(self, d: int) -> Array:
        # Near its peak K is a Gaussian of this width, and it is lowest at half a period.
        share = np.minimum(np.divide(self.length_scale, math.tau), 0.5)
        return np.full(d, np.multiply(share, self.period))

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name)
        for field in self._learned:
            check_lengths(X, name, getattr(self, field), field)
        return X

    def _diagonal(self, X: Points) -> Array:
        return np.ones(X.shape[0])

    def _map(self, Z: Points) -> Map:
        return Circle(np.asarray(self.period), origin_of(Z))

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        leaf = profile_columns(("gaussian", 0.0, 0.0), self.length_scale, Z, dtype)
        return [Step("leaf", view=view, leaf=leaf), Step("map", view=view)]


def profile_columns(profile: Profile, scale: Any, Z: Points, dtype: np.dtype[Any]) -> Columns:
    """The `Columns` of one profile. `scale` is repeated along the features as often as it fits."""
    if arrays.is_dense(Z):
        return DenseColumns(profile, scale if isinstance(scale, tuple) else (scale,), Z, dtype)
    scales = np.resize(scale, Z.shape[1]) if isinstance(scale, tuple) else np.asarray(scale)
    return SparseColumns(profile, scales, Z, dtype)


def _log_matern(squares: Array, nu: float, d: int) -> Array:
    """The logarithm of a Matérn kernel's Fourier transform in d dimensions, given |w|^2.

    The transform is nu^(-d/2) Gamma(nu + d/2) / Gamma(nu) (1 + |w|^2 / (2 nu))^-(nu + d/2).
    """
    constant = math.lgamma(nu + d / 2) - math.lgamma(nu) - d / 2 * math.log(nu)
    return np.asarray(constant - (nu + d / 2) * np.log1p(squares / (2 * nu)))
