"""A fitted function."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._linalg.dense import dot, magnitudes
from .._linalg.statistics import deviations, winsorised
from .._native.types import Array, Points
from .._runtime import arrays, frames, memory, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import FLOAT32, FLOAT64, clean
from .._runtime.deferred import cached_property, imported
from .._runtime.frames import Names
from .._runtime.sampling import evenly_spaced
from ..kernels import Kernel
from ..kernels._base import MARGIN, as_kernel, indefinite
from ..kernels._columns import Columns
from ..kernels._gram import by_chunks
from . import archive
from .info import FitInfo

#: A float32 model is compared with its original at up to this many centres.
_COMPARED = 256
#: An error matters above this share of the predictions' spread. Predictions that hardly vary are
#: taken to spread over the second share of their size, which is far above float32's last digit.
_MATTERS, _LEAST_SPREAD = 1e-3, 1e-2
_NAMES = "feature_names", "target_names"

#: The entries of the gradient that are held at a time, and the rows that give the spreads.
_BLOCK, _SPREAD_ROWS = 1 << 20, 1 << 14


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
    feature_names : sequence of labels, optional
        The names by which a data frame's columns are taken. By default those of ``centers``, if
        that is a frame. A fit sets them from X.
    target_names : sequence of labels, optional
        The names of the outputs, by which a frame of targets is taken. By default those of
        ``weights``, if that is a frame. A fit sets them from y.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.KernelModel(rf.Gaussian(), [[0.0]], [3.0], intercept=1.0)
    >>> model.predict([[0.0], [99.0]]), model.rkhs_norm()
    (array([4., 1.]), 3.0)
    """

    __module__ = "rkhs_fast"

    kernel: Kernel
    centers: Any
    weights: Array
    intercept: Any
    info: FitInfo | None
    feature_names: Names
    target_names: Names

    def __init__(
        self,
        kernel: Kernel,
        centers: Any,
        weights: Any,
        intercept: Any = 0.0,
        *,
        info: FitInfo | None = None,
        feature_names: Any = None,
        target_names: Any = None,
    ) -> None:
        names = _names(feature_names, "feature_names", centers, "centers")
        targets = _names(target_names, "target_names", weights, "weights")
        centers = as_kernel(kernel)._points(frames.by_name(centers, names, "centers"), "centers")
        if names is not None:
            arrays.check_features(centers, "centers", len(names), "feature_names")
        weights = frames.by_name(weights, targets, "weights")
        weights = arrays.as_columns(weights, "weights", centers.shape[0], "centers")
        if targets is not None and weights.shape[1:] != (len(targets),):
            raise ValueError(
                f"target_names has {len(targets)} names, but weights has shape {weights.shape}"
            )
        offsets = as_intercept(intercept, weights.shape[1:])
        dtype = arrays.precision(centers, weights)
        self.__dict__.update(
            kernel=kernel,
            centers=kernel._own(centers, dtype),
            weights=arrays.frozen(weights, dtype),
            intercept=arrays.frozen(offsets, dtype) if weights.ndim == 2 else float(offsets[0]),
            info=info,
            feature_names=names,
            target_names=targets,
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

        A data frame's columns are taken by ``feature_names``, if the model has those. A Dask X
        gives a lazy Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict, self._ordered(X))
        X = self._queries(X)
        columns, W = self._prepared(arrays.precision(X, self.weights))
        f = columns.product(X, W)
        f += self.intercept
        return f if self.weights.ndim == 2 else f[:, 0]

    def predict_gradient(self, X: Any) -> Array:
        """The function's gradient in each row of X, of shape (q, d) or (q, k, d).

        A kernel's cusp contributes zero to the gradient at its tip. The last axis has the model's
        own order of features. A Dask X gives a lazy Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict_gradient, self._ordered(X))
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

    def feature_importances(self, X: Any) -> Array:
        """Each feature's share of the function's changes among the rows of X, of shape (d,).

        It is the root mean square of the gradient along the feature, times the feature's standard
        deviation without extreme rows, so no units matter. The shares sum to 1, or are all 0 if
        nothing changes. Several outputs count equally.

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> model = rf.KernelModel(rf.Linear(), [[3.0, 1.0, 0.0]], [1.0])
        >>> model.feature_importances([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
        array([0.75, 0.25, 0.  ])
        """
        X = self._queries(X)
        self.kernel._require_gradient("feature_importances", self.centers, X)
        if not len(X):
            raise ValueError("X has no rows")
        return importances(
            self.predict_gradient, X, np.full(len(X), 1 / len(X)), np.size(self.intercept)
        )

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

        Warns
        -----
        AccuracyWarning
            If float32 changes the predictions at the centres by more than a thousandth of their
            spread. Large weights that cancel do that, and so do centres far from the origin.
        """
        if np.dtype(dtype) not in (FLOAT32, FLOAT64):
            raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
        centers = self.centers
        try:
            with np.errstate(over="raise"):
                centers = centers.astype(dtype) if centers.dtype.kind == "f" else centers
                model = self._but(centers=centers, weights=self.weights.astype(dtype))
        except FloatingPointError:
            raise ValueError(
                "the centres, weights or intercept are too large for float32"
            ) from None
        if model.weights.itemsize < self.weights.itemsize and self.n_units:
            _check_rounding(self, model)
        return model

    def to_onnx(self) -> Any:
        """The model as an ``onnx.ModelProto``, which needs the ``onnx`` extra.

        Its input "X" has shape (batch, d), and its output "f" that of :meth:`predict`. Both are
        float64 unless the model is float32. ``feature_names`` are in its metadata, as JSON.

        Raises
        ------
        TypeError
            If the kernel has a ``CustomKernel`` among its parts.
        """
        return imported("rkhs_fast._model.onnx_graph").exported(self)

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
        fields: dict[str, Any] = self.__getstate__() | {"info": self.info and self.info._saved()}
        for key in _NAMES:
            if fields[key] is not None and not frames.are_strings(fields[key]):
                fields[f"{key}_json"] = json.dumps(fields.pop(key))
        return fields

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "KernelModel":
        parts = file.kernel("kernel"), file.points("centers"), file["weights"], file["intercept"]
        info = FitInfo._loaded(file.part("info")) if "info" in file else None
        names = {key: file.value(key, np.str_, (1,)) for key in _NAMES if key in file}
        for key in _NAMES:
            if f"{key}_json" in file:
                names[key] = json.loads(file.value(f"{key}_json", np.str_))
        return cls(*parts, info=info, **names)

    def _ordered(self, X: Any, name: str = "X") -> Any:
        return X if type(X) is np.ndarray else frames.by_name(X, self.feature_names, name)

    def _named(self, features: Names, targets: Names = None) -> "KernelModel":
        if (features, targets) == (self.feature_names, self.target_names):
            return self
        return self._but(feature_names=features, target_names=targets)

    def _but(self, **changes: Any) -> "KernelModel":
        return KernelModel(**self.__getstate__() | changes)

    def _queries(self, X: Any) -> Points:
        X = self.kernel._points(self._ordered(X), "X")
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
        check_same_names([self, other], "other")
        if other.weights.shape[1:] != self.weights.shape[1:]:
            raise ValueError(
                f"other has different outputs: weights of shape {other.weights.shape} "
                f"against {self.weights.shape}"
            )


def as_model(model: Any, name: str) -> KernelModel:
    if not isinstance(model, KernelModel):
        raise TypeError(f"{name} must be a KernelModel, got {type(model).__name__}")
    return model


def check_same_names(models: Sequence[KernelModel], name: str) -> None:
    """A kernel's parameters go by position, so models in another order cannot be compared."""
    for key in _NAMES:
        found = list(dict.fromkeys(filter(None, (getattr(model, key) for model in models))))
        if len(found) > 1:
            raise ValueError(f"{name} has the {key} {found[1]}, not {found[0]}")


def _names(given: Any, key: str, frame: Any, name: str) -> Names:
    return frames.names_of(frame, name) if given is None else frames.as_names(given, key)


def as_intercept(intercept: Any, outputs: tuple[int, ...]) -> Array:
    """One float64 for each output."""
    values = arrays.as_real(intercept, "intercept")
    if values.shape not in ((), outputs):
        raise ValueError(
            f"intercept must be a number or one per output, shape {outputs}, got {values.shape}"
        )
    return np.full(outputs or 1, values, FLOAT64)


def _check_rounding(double: KernelModel, single: KernelModel) -> None:
    rows = evenly_spaced(double.n_units, _COMPARED)
    right, rounded = (arrays.as_matrix(m.predict(m.centers[rows])) for m in (double, single))
    spread = np.maximum(right.std(axis=0), _LEAST_SPREAD * abs(right).mean(axis=0))
    errors = np.nan_to_num(abs(rounded - right).max(axis=0), nan=np.inf)
    if (wrong := errors > _MATTERS * spread).any():
        warn(
            f"float32 changes the predictions by {errors[wrong][0]:.2g}, where they vary by "
            f"{spread[wrong][0]:.2g}, because weights of up to {abs(double.weights).max():.2g} "
            "cancel or the centres are far from the origin. Keep float64, or fit again with a "
            "larger reg and centred features.",
            AccuracyWarning,
        )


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


def importances(gradient: Callable[[Array], Array], X: Array, p: Array, k: int) -> Array:
    """For a function with k outputs, among rows with the weights p."""
    (m, d), some = X.shape, evenly_spaced(len(X), _SPREAD_ROWS)
    spread = deviations(winsorised(X[some], p[some]), p[some] / p[some].sum())
    sizes = np.zeros((k, d))
    for rows in threads.slices(m, max(_BLOCK // (k * d), 1)):
        slopes = gradient(clean(X[rows])).reshape(-1, k, d) * spread
        sizes = np.hypot(
            sizes, np.hypot.reduce(slopes * np.sqrt(p[rows])[:, None, None], initial=0)
        )
    totals = sizes.sum(axis=1, keepdims=True)
    shares = (sizes / np.where(totals > 0, totals, 1)).sum(axis=0)
    return np.asarray(shares / (shares.sum() or 1))
