"""The interface of a kernel, and the validation of a kernel's fields.

`BaseKernel` lists all that the other layers may ask of a kernel. Its defaults assume as little as
they can about K, and a subclass overrides those for which it knows more.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from .._linalg import dense
from .._native.types import Array, Points, Profile
from .._runtime import arrays
from .._runtime.arrays import FLOAT64
from .._runtime.sampling import evenly_spaced
from ._columns import Columns, TiledColumns
from ._columns.formula import Step
from ._columns.maps import Map
from ._tree import fold, nested_columns, paths, walk

#: A kernel that is not known to be positive semidefinite is examined on this many rows.
DEFINITENESS_ROWS = 400
#: An eigenvalue may be negative by this share of the largest, which admits a float32 matrix.
EIGENVALUE_TOLERANCE = 1e-6
#: K(x, x) is computed for this many rows at a time, which bounds their scaled or mapped copies.
DIAGONAL_ROWS = 4096
#: The error of K in float32 is measured on a block of this shape.
_FLOAT32_PROBE_SHAPE = 32, 1024
#: Points and values of K below this size, and their sums, are well within float32's range.
_FLOAT32_RANGE = 1e18
#: The reciprocal of a smaller length would come too near overflow.
_MIN_LENGTH = 1e-300

AnyKernel = TypeVar("AnyKernel", bound="BaseKernel")


class BaseKernel(ABC):
    """A kernel's parameters, and all that a solver may ask of it. `Kernel` adds the operators."""

    #: The names of the fields that hold other kernels, its parts. They precede its other fields.
    _parts: ClassVar[tuple[str, ...]] = ()
    #: How tightly the kernel's repr binds: 0 for a sum, 1 for a product, 2 for a call.
    _precedence: ClassVar[int] = 2

    @property
    def parameters(self) -> Array:
        """A flat, unconstrained vector of what can be learned: logarithms for positive numbers.

        The parameters of a kernel's parts come before its own.
        """
        pieces = [k._encoded(name) for k, _ in walk(self) for name in k._learned]
        return np.concatenate(pieces) if pieces else np.empty(0)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """One name for each entry of ``parameters``, such as ``"k1__length_scale[0]"``."""
        return tuple(
            f"{path}{name}{list(index) or ''}"
            for kernel, path in paths(self, "", "__")
            for name in kernel._learned
            for index in np.ndindex(np.shape(getattr(kernel, name)))
        )

    def with_parameters(self, vector: Any) -> Self:
        """Return a kernel of the same form with other ``parameters``.

        Parameters
        ----------
        vector : array-like of shape (n_parameters,)
            The new values, in the order and the encoding of ``parameters``.

        Returns
        -------
        Kernel

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> (3 * rf.Gaussian(2.0)).with_parameters([0.0, 0.0])
        1.0 * Gaussian(length_scale=1.0)
        """
        vector = arrays.as_real(vector, "vector")
        order, rest = walk(self), arrays.clean(vector)
        count = sum(np.size(getattr(k, name)) for k, _ in order for name in k._learned)
        if vector.shape != (count,):
            raise ValueError(
                f"vector must have shape ({count},), as the kernel's parameters do, got "
                f"{vector.shape}"
            )

        def visit(kernel: Any, _: None, parts: list[Any]) -> Any:
            nonlocal rest
            changes = dict(zip(kernel._parts, parts, strict=True))
            for name in kernel._learned:
                size = np.size(getattr(kernel, name))
                changes[name], rest = kernel._decoded(name, rest[:size]), rest[size:]
            return dataclasses.replace(kernel, **changes) if changes else kernel

        return cast(Self, fold(order, visit))

    @property
    def _learned(self) -> tuple[str, ...]:
        """The names of the kernel's own fields that are parameters, in their order."""
        return ()

    def _encoded(self, name: str) -> Array:
        """A field's entries of `parameters`."""
        return np.log(np.ravel(getattr(self, name)))

    def _decoded(self, name: str, entries: Array) -> Array:
        """The inverse of `_encoded`. An entry that has not moved keeps its bits."""
        old = np.asarray(getattr(self, name))
        with np.errstate(over="ignore", under="ignore"):  # the constructor refuses inf by name
            new = np.where(entries == self._encoded(name), old.ravel(), np.exp(entries))
        if not new.all():
            raise ValueError(f"{name} must be positive, but exp({entries.min():g}) rounds to 0")
        return new.reshape(old.shape)

    @property
    def _fields_of_parameters(self) -> Array:
        """For each parameter, the name of its field."""
        fields = [(name, getattr(k, name)) for k, _ in walk(self) for name in k._learned]
        names = np.array([name for name, _ in fields], str)
        return names.repeat([np.size(value) for _, value in fields])

    @property
    def _is_scale(self) -> Array:
        """For each parameter, whether it is the logarithm of a length scale or of a period."""
        names = self._fields_of_parameters
        return np.asarray((names == "length_scale") | (names == "period"))

    @property
    def _scale(self) -> Array:
        """The kernel's own `length_scale`, whose logarithms come first among its parameters."""
        return np.asarray(self._with_scale().length_scale)

    def _rescaled(self, length_scale: Any) -> Self:
        return cast(Self, dataclasses.replace(self._with_scale(), length_scale=length_scale))

    def _with_scale(self) -> Any:
        """Return the kernel itself, or raise if it has no `length_scale` of its own."""
        if "length_scale" not in self._learned:
            raise ValueError(f"{self} has no length_scale of its own; use its parameters instead")
        return self

    def _own_fields(self) -> dict[str, Any]:
        """The kernel's fields by name, without those that hold its parts."""
        names = (field.name for field in dataclasses.fields(cast(Any, self)))
        return {name: getattr(self, name) for name in names if name not in self._parts}

    @classmethod
    def _stored(cls) -> tuple[str, ...] | None:
        """The fields to save beside the class's name, or None if the class cannot be saved."""
        return (
            tuple(f.name for f in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()
        )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def _thread_safe(self) -> bool:
        """Whether several threads may evaluate it at once."""
        return True

    @property
    def _trusted(self) -> bool:
        """Whether K is known to be symmetric and positive semidefinite, and takes only numbers."""
        return True

    @property
    def _differentiable(self) -> bool:
        """Whether the kernel's `Columns` can compute gradients, given dense points."""
        return False

    @property
    def _trend_degree(self) -> int:
        """The degree of the trend that a conditionally positive definite kernel needs, or -1."""
        return -1

    @property
    def _has_cusp(self) -> bool:
        """Whether K has a corner where two points meet."""
        return False

    @property
    def _radial(self) -> Profile | None:
        """The profile, if K is a multiple of one smooth function of the distance in `_lengths`."""
        return None

    @property
    def _diagonal_bound(self) -> float:
        """The supremum of K(x, x) over all x, or inf if there is none or none is known.

        Callers rely on this: if the bound is finite, K depends on x - z alone and is never
        negative.
        """
        return math.inf

    @property
    def _lipschitz(self) -> float:
        """A bound on `theory.kernel_distance` divided by |x - z|, or inf if none is known."""
        return math.inf

    def _close_distances(self, X: Array, Z: Array) -> Array | None:
        """sqrt(K(x, x) - 2 K(x, z) + K(z, z)) by a formula that does not cancel, or else None."""
        return None

    def _log_transform(self, frequencies: Array) -> Array:
        """The logarithm of K's Fourier transform, as `theory.fourier_transform` defines it."""
        raise self._no_transform()

    def _no_transform(self) -> ValueError:
        return ValueError(
            "the Fourier transform is available for Gaussian, Exponential, Matern and LaplacianL1 "
            f"kernels and their sums and multiples, got {type(self).__name__}"
        )

    def _only_profile(self, purpose: str) -> Profile:
        """The native profile, for a caller that can only apply one profile to unmapped inputs."""
        raise TypeError(
            f"{purpose} needs a built-in kernel that is one profile, such as Gaussian or Matern, "
            f"got {type(self).__name__}. Periodic, nested and custom kernels need the GIL."
        )

    def _lengths(self, d: int) -> Array:
        """For each feature, a distance over which K changes much; inf if K ignores the feature."""
        return np.ones(d)

    def _require_gradient(self, purpose: str, *points: Points) -> None:
        if not self._differentiable:
            raise ValueError(f"{purpose} needs the kernel's gradient, which a CustomKernel lacks")
        if not all(map(arrays.is_dense, points)):
            raise ValueError(f"{purpose} needs dense points, but got a sparse matrix")

    def _check_definite(self, X: Points) -> None:
        """Refuse an asymmetric or indefinite kernel, judging an untrusted one on some rows."""
        if self._trend_degree >= 0:
            raise ValueError(
                f"{self} is only conditionally positive definite, so it needs a fit that has a "
                "trend: fit_exact, fit_units, fit_local, fit_gp or reg_path"
            )
        if self._trusted or (m := X.shape[0]) == 0:
            return
        spaced = np.linspace(0, m - 1, min(m, DEFINITENESS_ROWS)).round().astype(np.intp)
        values, _ = dense.eigh(self._columns(X[spaced]).symmetric_gram())
        if values[0] < -EIGENVALUE_TOLERANCE * np.abs(values).max():
            raise indefinite(f"its Gram matrix has the eigenvalue {values[0]:.3g}")

    @abstractmethod
    def _points(self, X: Any, name: str) -> Points:
        """X, validated as input to this kernel."""

    def _check_part(self, X: Points, name: str) -> None:
        """Refuse an X that this kernel cannot take when it is a part of another kernel."""
        self._points(X, name)

    def _check_rows(self, X: Points) -> None:  # noqa: B027  (most have nothing to check)
        """Refuse a fit's rows if they are outside the kernel's domain. Centres may leave it."""

    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        """The kernel with its second argument fixed. A subclass overrides this or `_steps`."""
        return nested_columns(self, Z, dtype)

    def _float32_error(self, Z: Points) -> float:
        """The root mean square error of K(Z, Z) in float32, estimated on a sample of entries.

        It is inf where float32 is unsafe or would save no time.
        """
        if not (self._trusted and arrays.is_dense(Z)):
            return math.inf
        extent = max(float(Z.max(initial=0)), -float(Z.min(initial=0)))
        max_diagonal = self._diagonal(Z).max(initial=0)
        if not (max(extent, max_diagonal) < _FLOAT32_RANGE and max_diagonal > 1 / _FLOAT32_RANGE):
            return math.inf
        some, others = (Z[evenly_spaced(len(Z), count)] for count in _FLOAT32_PROBE_SHAPE)
        with np.errstate(all="ignore"):
            if not isinstance(single := self._columns(others, arrays.FLOAT32), TiledColumns):
                return math.inf
            errors = single.gram(some) - self._columns(others).gram(some)
            return float(np.nan_to_num(np.sqrt(np.mean(errors**2)), nan=math.inf, posinf=math.inf))

    def _map(self, Z: Points) -> Map | None:
        """The map that the kernel first applies to its inputs, if any, when its centres are Z."""
        return None

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        """The steps that this kernel adds to a formula, after those of its parts.

        Z holds the centres as this kernel sees them, and `view` is their index in `Views`.
        """
        return [Step("leaf", view=view, leaf=self._columns(Z, dtype))]

    @abstractmethod
    def _diagonal(self, X: Points) -> Array:
        """K(x, x) for each row."""

    def _dimension(self, d: int) -> float:
        """The dimension of the RKHS on d features, which no Gram matrix's rank exceeds."""
        return math.inf

    def _own(self, Z: Points, dtype: np.dtype[Any]) -> Points:
        """A read-only copy of the centres, for a model to keep.

        It has this dtype, except that an untrusted kernel's centres keep their own, since they need
        not be numbers.
        """
        dtype = dtype if self._trusted else Z.dtype
        if arrays.is_dense(Z):
            return arrays.frozen(Z, dtype)
        Z = Z.astype(dtype, copy=True)
        for part in (Z.data, Z.indices, Z.indptr):
            part.flags.writeable = False
        return Z


def as_kernel(kernel: AnyKernel, name: str = "kernel") -> AnyKernel:
    if not isinstance(kernel, BaseKernel):
        raise TypeError(
            f"{name} must be a kernel object such as rkhs_fast.Gaussian(), got {kernel!r}. "
            "Wrap a function in rkhs_fast.CustomKernel."
        )
    return kernel


def indefinite(evidence: str) -> ValueError:
    """The error to raise for a kernel that is not positive semidefinite."""
    return ValueError(
        f"the custom kernel is not positive semidefinite on these points ({evidence}), so it "
        "defines no RKHS norm"
    )


def as_coordinates(value: Any, name: str) -> float | tuple[float, ...]:
    """Validate a field that is a number, or one number per feature."""
    values = arrays.as_real(value, name).astype(np.float64)
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"{name} must be a number or one per feature, got shape {values.shape}")
    return tuple(values.tolist()) if values.ndim else float(values)


def as_lengths(value: Any, name: str) -> float | tuple[float, ...]:
    """Validate a field that is a positive number, or one per feature."""
    lengths = np.asarray(field := as_coordinates(value, name))
    if (bad := np.flatnonzero(lengths < _MIN_LENGTH)).size:
        place = f"[{bad[0]}]" if lengths.ndim else ""
        raise ValueError(f"{name} must be positive, but {name}{place} is {lengths.flat[bad[0]]:g}")
    return field


def check_lengths(X: Points, name: str, lengths: Any, of: str) -> None:
    """If the field called `of` has one entry per feature, require that many features of X."""
    if isinstance(lengths, tuple):
        arrays.check_features(X, name, len(lengths), of)


def as_features(value: Any) -> tuple[int, ...]:
    """Indices of columns, from one index, several, a slice or a mask."""
    if isinstance(value, slice):
        if value.stop is None or min(value.start or 0, value.stop) < 0:
            raise ValueError(f"features as a slice needs a stop, and no negative end; got {value}")
        value = range(value.start or 0, value.stop, value.step or 1)
    features = np.atleast_1d(arrays.as_array(value, "features"))
    if features.ndim != 1 or (features.size and features.dtype.kind not in "iub"):
        raise TypeError(f"features must be indices of columns, or a mask of them; got {value!r}")
    features = np.flatnonzero(features) if features.dtype.kind == "b" else features
    if not features.size:
        raise ValueError("features selects no column")
    if features.min() < 0:
        raise ValueError(f"features holds the column {features.min()}, but columns count from 0")
    return tuple(features.tolist())
