"""A fitted function."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._linalg.dense import dot, magnitudes
from .._native.types import Array, Points
from .._runtime import arrays, memory
from .._runtime.arrays import FLOAT32, FLOAT64
from .._runtime.caching import cached_property
from ..kernels import Kernel
from ..kernels._base import MARGIN, as_kernel, indefinite
from ..kernels._columns import Columns
from ..kernels._products import by_chunks
from . import archive
from .info import FitInfo


@dataclass(frozen=True, eq=False, init=False, repr=False)
class KernelModel:
    """The function ``f(x) = sum_j weights[j] kernel(x, centers[j]) + intercept``.

    A model is immutable and keeps its own copies of its arrays.

    Parameters
    ----------
    kernel : Kernel
    centers : array-like or sparse matrix of shape (n, d)
    weights : array-like of shape (n,) or (n, k)
    intercept : float or array-like of shape (k,)
    info : FitInfo, optional
        The record of the fit that made the model.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.KernelModel(rf.Gaussian(), [[0.0]], [3.0], intercept=1.0)
    >>> model.predict([[0.0], [99.0]]), model.rkhs_norm()
    (array([4., 1.]), 3.0)
    """

    __module__ = "rkhs_fast"  # pickles hold this name, which outlasts the private layout

    kernel: Kernel
    centers: Any
    weights: Array
    intercept: Any
    info: FitInfo | None

    def __init__(
        self,
        kernel: Kernel,
        centers: Any,
        weights: Any,
        intercept: Any = 0.0,
        *,
        info: FitInfo | None = None,
    ) -> None:
        centers = as_kernel(kernel)._points(centers, "centers")
        weights = arrays.as_columns(weights, "weights", centers.shape[0], "centers")
        offsets = as_intercept(intercept, weights.shape[1:])
        dtype = arrays.precision(centers, weights)
        self.__dict__.update(
            kernel=kernel,
            centers=kernel._own(centers, dtype),
            weights=arrays.frozen(weights, dtype),
            intercept=arrays.frozen(offsets, dtype) if weights.ndim == 2 else float(offsets[0]),
            info=info,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_packed"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KernelModel.__init__(self, **state)

    def __repr__(self) -> str:
        return f"KernelModel({self.kernel}, n_units={self.n_units})"

    @property
    def n_units(self) -> int:
        return len(self.weights)

    def predict(self, X: Any) -> Array:
        """The function's values, of shape (q,) or (q, k); float32 if the model and X are.

        A Dask X gives a lazy Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict, X)
        X = self._queries(X)
        columns, W = self._prepared(arrays.precision(X, self.weights))
        f = columns.product(X, W)
        f += self.intercept
        return f if self.weights.ndim == 2 else f[:, 0]

    def predict_gradient(self, X: Any) -> Array:
        """The function's gradient in each row of X, of shape (q, d) or (q, k, d).

        A kernel's cusp contributes zero to the gradient at its tip. A Dask X gives a lazy Dask
        array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict_gradient, X)
        X = self._queries(X)
        self.kernel._require_gradient("predict_gradient", self.centers, X)
        columns, W = self._prepared(FLOAT64)
        (q, d), k = X.shape, W.shape[1]
        memory.require(8 * q * (k + 1) * d, "the gradient", "Ask for fewer rows at a time.")
        gradient, ones = np.empty((q, k, d)), np.ones((q, 1))
        for o in range(k):
            gradient[:, o] = columns.pairing(
                X, ones, arrays.clean(W[:, o : o + 1]), ["rows"]
            ).d_rows
        gradient = gradient.astype(arrays.precision(X, self.weights), copy=False)
        return gradient if self.weights.ndim == 2 else gradient[:, 0]

    def rkhs_norm(self) -> float:
        """The norm without the intercept; with several outputs, the root of the sum of squares."""
        return _norm(self.kernel, *self._prepared(FLOAT64))

    def rkhs_inner(self, other: "KernelModel") -> float:
        """The inner product with a model of the same kernel, summed over outputs."""
        self._check_comparable(other)
        columns, W = self._prepared(FLOAT64)
        return dot(columns.product(other.centers, W), arrays.clean(other.weights))

    def rkhs_distance(self, other: "KernelModel") -> float:
        """The norm of the difference from a model of the same kernel, without the intercepts."""
        self._check_comparable(other)
        # Subtracting the weights of shared centres first keeps small distances accurate.
        centers = arrays.stack(self.centers, other.centers)
        first, group = arrays.distinct_rows(centers)
        W = np.zeros((len(first), *self.weights.shape[1:]))
        np.add.at(W, group, np.concatenate([self.weights, -other.weights], dtype=FLOAT64))
        return _norm(self.kernel, self.kernel._columns(centers[first]), arrays.as_matrix(W))

    def astype(self, dtype: DTypeLike) -> "KernelModel":
        """The model in float32 or float64.

        Large weights that cancel lose their digits in float32: compare the predictions.
        """
        if np.dtype(dtype) not in (FLOAT32, FLOAT64):
            raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
        centers = self.centers
        try:
            with np.errstate(over="raise"):
                centers = centers.astype(dtype) if centers.dtype.kind == "f" else centers
                weights = self.weights.astype(dtype)
                return KernelModel(self.kernel, centers, weights, self.intercept, info=self.info)
        except FloatingPointError:
            raise ValueError(
                "the centres, weights or intercept are too large for float32"
            ) from None

    def save(self, path: archive.File) -> None:
        """Write the model and its ``info`` to a file that :func:`load` reads.

        The file is an ``.npz`` archive without pickles. It appears whole or not at all, so a
        failed save leaves an earlier file as it was.

        Parameters
        ----------
        path : str, path-like or binary file
            Used as given: no suffix is added.

        Raises
        ------
        TypeError
            If the kernel is a ``CustomKernel``, whose function no such file can hold.
        ValueError
            If the kernel is nested more than 256 deep.
        """
        archive.write(path, "model", self._saved())

    def _saved(self) -> dict[str, Any]:
        """Its fields for `archive.write`, which what holds a model extends with its own."""
        return self.__getstate__() | {"info": self.info and self.info._saved()}

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "KernelModel":
        parts = file.kernel("kernel"), file.points("centers"), file["weights"], file["intercept"]
        return cls(*parts, info=FitInfo._loaded(file.part("info")) if "info" in file else None)

    def _queries(self, X: Any) -> Points:
        X = self.kernel._points(X, "X")
        arrays.check_features(X, "X", self.centers.shape[1], "the model")
        return X

    @cached_property
    def _packed(self) -> dict[np.dtype[Any], tuple[Columns, Array]]:
        """Not a field, because tools such as Dask hash a dataclass by its fields."""
        return {}

    def _prepared(self, dtype: np.dtype[Any]) -> tuple[Columns, Array]:
        if dtype not in self._packed:
            W = arrays.clean(arrays.as_matrix(self.weights), dtype)
            self._packed[dtype] = self.kernel._columns(self.centers, dtype), W
        return self._packed[dtype]

    def _check_comparable(self, other: Any) -> None:
        as_model(other, "other")
        if other.kernel != self.kernel:
            raise ValueError(f"other has the kernel {other.kernel}, not {self.kernel}")
        arrays.check_features(other.centers, "other", self.centers.shape[1], "the model")
        if other.weights.shape[1:] != self.weights.shape[1:]:
            raise ValueError(
                f"other has different outputs: weights of shape {other.weights.shape} "
                f"against {self.weights.shape}"
            )


def as_model(model: Any, name: str) -> KernelModel:
    if not isinstance(model, KernelModel):
        raise TypeError(f"{name} must be a KernelModel, got {type(model).__name__}")
    return model


def as_intercept(intercept: Any, outputs: tuple[int, ...]) -> Array:
    """One float64 for each output."""
    values = arrays.as_real(intercept, "intercept")
    if values.shape not in ((), outputs):
        raise ValueError(
            f"intercept must be a number or one per output, shape {outputs}, got {values.shape}"
        )
    return np.full(outputs or 1, values, FLOAT64)


def _norm(kernel: Kernel, columns: Columns, W: Array) -> float:
    kernel._check_definite(columns.Z)
    unit = magnitudes(W.reshape(-1, 1)).item()
    W = W / unit
    square = dot(W, columns.symmetric_product(W))
    if square < 0 and not kernel._trusted:
        terms = np.abs(W) * np.sqrt(np.abs(kernel._diagonal(columns.Z)))[:, None]
        if square < -MARGIN * terms.sum() ** 2:
            raise indefinite(f"a squared norm is {square * unit * unit:.3g}")
    return float(unit * math.sqrt(max(square, 0.0)))
