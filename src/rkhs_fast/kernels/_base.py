"""What a kernel is, and all that the other layers may ask of one."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from .._linalg import dense
from .._native.types import Array, Points
from .._runtime import arrays
from .._runtime.arrays import FLOAT64
from ._columns import Columns

#: A kernel that is not known to be positive semidefinite is examined on this many rows.
EXAMINED = 400
#: An eigenvalue may be negative by this share, which admits a matrix computed in float32.
MARGIN = 1e-6


class Kernel(ABC):
    """The base of all kernels. ``kernel(X, Z)`` is ``gram(kernel, X, Z)``."""

    #: Whether several threads may evaluate it at once.
    _thread_safe = True
    #: Whether it is known to be symmetric and positive semidefinite, and takes only numbers.
    _trusted = True
    #: Whether its columns have gradients at dense points.
    _differentiable = False

    def __call__(self, X: Any, Z: Any = None) -> Array:
        from ._products import gram

        return gram(self, X, Z)

    @property
    def parameters(self) -> Array:
        """A flat, unconstrained vector of what can be learned: logarithms for positive numbers."""
        return np.empty(0)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """One name for each entry of ``parameters``."""
        return ()

    def with_parameters(self, vector: Any) -> Self:
        """The kernel of the same form whose ``parameters`` are these."""
        return self

    @property
    def _is_scale(self) -> Array:
        """For each parameter, whether it is the logarithm of a length in the input space."""
        return np.zeros(len(self.parameters), bool)

    @property
    def _has_cusp(self) -> bool:
        """Whether K has a corner where two points meet."""
        return False

    @property
    def _height(self) -> float:
        """The supremum of K(x, x) over all x; inf if it has none, or none is known."""
        return math.inf

    def _lengths(self, d: int) -> Array:
        """For each feature, a distance over which K changes much; inf if K ignores the feature."""
        return np.ones(d)

    def _require_gradient(self, purpose: str, *points: Points) -> None:
        if not self._differentiable:
            raise ValueError(f"{purpose} needs the kernel's gradient, which a CustomKernel lacks")
        if not all(map(arrays.is_dense, points)):
            raise ValueError(f"{purpose} needs dense points, but got a sparse matrix")

    def _check_definite(self, X: Points) -> None:
        """Refuse an untrusted kernel that is asymmetric or indefinite on some of the rows."""
        if self._trusted or (m := X.shape[0]) == 0:
            return
        spaced = np.linspace(0, m - 1, min(m, EXAMINED)).round().astype(np.intp)
        values, _ = dense.eigh(self._columns(X[spaced]).symmetric_gram())
        if values[0] < -MARGIN * np.abs(values).max():
            raise indefinite(f"its Gram matrix has the eigenvalue {values[0]:.3g}")

    @abstractmethod
    def _points(self, X: Any, name: str) -> Points:
        """X, validated as input to this kernel."""

    @abstractmethod
    def _columns(self, Z: Points, dtype: np.dtype[Any] = FLOAT64) -> Columns:
        """The kernel with its second argument fixed."""

    @abstractmethod
    def _diagonal(self, X: Points) -> Array:
        """K(x, x) for each row."""

    def _dimension(self, d: int) -> float:
        """The dimension of the RKHS on d features, which no Gram matrix's rank exceeds."""
        return math.inf

    def _own(self, Z: Points, dtype: np.dtype[Any]) -> Points:
        """A read-only copy of centres, for a model of this precision."""
        if arrays.is_dense(Z):
            return arrays.frozen(Z, dtype)
        Z = Z.astype(dtype, copy=True)
        for part in (Z.data, Z.indices, Z.indptr):
            part.flags.writeable = False
        return Z


def as_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be a kernel object such as rkhs_fast.Gaussian(), got {kernel!r}. "
            "Wrap a function in rkhs_fast.CustomKernel."
        )
    return kernel


def indefinite(evidence: str) -> ValueError:
    return ValueError(
        f"the custom kernel is not positive semidefinite on these points ({evidence}), so it "
        "defines no RKHS norm"
    )
