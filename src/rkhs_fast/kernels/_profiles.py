"""The built-in kernels: each is a profile of a distance or a product."""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._native import tiles
from .._native.types import Array, Points, Profile
from .._runtime import arrays, threads
from .._runtime.arrays import FLOAT64
from .._runtime.scalars import as_count, as_number
from ._base import Kernel
from ._columns import Columns, DenseColumns, SparseColumns


@dataclass(frozen=True)
class ScaledKernel(Kernel):
    """A built-in kernel: a profile of a distance or product of scaled inputs."""

    length_scale: Any = 1.0
    _differentiable = True

    def __post_init__(self) -> None:
        scale = arrays.as_real(self.length_scale, "length_scale").astype(np.float64)
        if scale.ndim > 1 or scale.size == 0:
            raise ValueError(
                f"length_scale must be a number or one per feature, got shape {scale.shape}"
            )
        if (bad := np.flatnonzero(scale < 1e-300)).size:
            place = f"[{bad[0]}]" if scale.ndim else ""
            raise ValueError(
                f"length_scale must be positive, but length_scale{place} is {scale.flat[bad[0]]:g}"
            )
        self._set("length_scale", tuple(scale.tolist()) if scale.ndim else float(scale))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    @abstractmethod
    def _profile(self) -> Profile:
        """The native profile."""

    @property
    def _has_cusp(self) -> bool:
        return self._profile[0] in ("exponential", "laplacian_l1")

    @property
    def _height(self) -> float:
        if self._profile[0] == "polynomial":
            return math.inf
        at_zero = np.zeros((1, 1))  # every other profile is a function of a distance
        tiles.apply_profile(self._profile, at_zero)
        return float(at_zero[0, 0])

    @property
    def parameters(self) -> Array:
        return np.ravel(np.log(self.length_scale))

    @property
    def parameter_names(self) -> tuple[str, ...]:
        if isinstance(self.length_scale, tuple):
            return tuple(f"length_scale[{j}]" for j in range(len(self.length_scale)))
        return ("length_scale",)

    def with_parameters(self, vector: Any) -> Self:
        return self._rescaled(np.exp(vector).reshape(np.shape(self.length_scale)))

    @property
    def _is_scale(self) -> Array:
        return np.ones(np.size(self.length_scale), bool)

    def _rescaled(self, length_scale: ArrayLike) -> Self:
        return dataclasses.replace(self, length_scale=length_scale)

    def _lengths(self, d: int) -> Array:
        scales = np.empty(d)
        scales[:] = self.length_scale
        return scales

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name)
        if isinstance(self.length_scale, tuple):
            arrays.check_features(X, name, len(self.length_scale), "length_scale")
        return X

    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        if arrays.is_dense(Z):
            return DenseColumns(self._profile, np.asarray(self.length_scale), Z, dtype)
        return SparseColumns(self._profile, np.asarray(self.length_scale), Z, dtype)

    def _diagonal(self, X: Points) -> Array:
        t = np.zeros((1, X.shape[0]))
        if self._profile[0] == "polynomial":
            inverse = 1 / np.asarray(self.length_scale)
            for rows in threads.slices(X.shape[0], 4096):
                with np.errstate(over="ignore"):
                    scaled = X[rows].astype(FLOAT64, copy=False) * inverse
                    t[0, rows] = (scaled * scaled).sum(axis=1)
        tiles.apply_profile(self._profile, t)
        if not np.isfinite(t).all():
            raise ValueError(f"{self} overflows on these points; use a larger length_scale")
        return t.ravel()

    def _dimension(self, d: int) -> float:
        kind, offset, degree = self._profile
        if kind != "polynomial":
            return math.inf
        return math.comb(d + int(degree) - (offset == 0), int(degree))


@dataclass(frozen=True)
class Gaussian(ScaledKernel):
    """exp(-r^2 / 2)

    Examples
    --------
    >>> Gaussian(length_scale=2.0)([[0.0]], [[0.0], [2.0]]).round(4)
    array([[1.    , 0.6065]])
    """

    @classmethod
    def from_gamma(cls, gamma: float) -> Self:
        """The kernel ``exp(-gamma |x - z|^2)`` of unscaled inputs: scikit-learn's "rbf"."""
        return cls(math.sqrt(0.5 / as_number(gamma, "gamma", above=0)))

    @property
    def _profile(self) -> Profile:
        return "gaussian", 0.0, 0.0


@dataclass(frozen=True)
class Exponential(ScaledKernel):
    """exp(-r)"""

    @property
    def _profile(self) -> Profile:
        return "exponential", 0.0, 0.0


_MATERN = {0.5: "exponential", 1.5: "matern32", 2.5: "matern52"}


@dataclass(frozen=True)
class Matern(ScaledKernel):
    """The Matérn kernel of order ``nu`` = 0.5, 1.5 or 2.5, as scikit-learn defines it."""

    _: KW_ONLY
    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("nu", as_number(self.nu, "nu"))
        if self.nu not in _MATERN:
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {self.nu:g}")

    @property
    def _profile(self) -> Profile:
        return _MATERN[self.nu], 0.0, 0.0


@dataclass(frozen=True)
class InverseMultiquadric(ScaledKernel):
    """(offset^2 + r^2)^-power"""

    _: KW_ONLY
    offset: float = 1.0
    power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("offset", as_number(self.offset, "offset", above=0))
        self._set("power", as_number(self.power, "power", above=0))
        # The native code holds offset^-2, in float32 too, and offset^(-2 power).
        if abs(math.log10(self.offset)) > min(18, 150 / self.power):
            raise ValueError(
                f"offset {self.offset:g} with power {self.power:g} is beyond the range of floats; "
                "use an offset nearer 1, and set the width with length_scale"
            )

    @property
    def _profile(self) -> Profile:
        return "inverse_multiquadric", self.offset, self.power


@dataclass(frozen=True)
class LaplacianL1(ScaledKernel):
    """``exp(-sum |x - z|)``: scikit-learn's "laplacian" with gamma = 1 / length_scale."""

    @property
    def _profile(self) -> Profile:
        return "laplacian_l1", 0.0, 0.0


@dataclass(frozen=True)
class Polynomial(ScaledKernel):
    """(offset + x.z)^degree"""

    _: KW_ONLY
    degree: int = 3
    offset: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("degree", as_count(self.degree, "degree"))
        self._set("offset", as_number(self.offset, "offset", at_least=0))
        if self.degree > 1000:
            raise ValueError(f"degree must be at most 1000, got {self.degree}")

    @property
    def _profile(self) -> Profile:
        return "polynomial", self.offset, self.degree


@dataclass(frozen=True)
class Linear(ScaledKernel):
    """x.z"""

    @property
    def _profile(self) -> Profile:
        return "polynomial", 0.0, 1.0
