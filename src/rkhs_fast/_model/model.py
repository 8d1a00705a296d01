"""`KernelModel`, the kernel expansion that every fit returns, with its predictions and norms."""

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
from ..kernels._base import EIGENVALUE_TOLERANCE, as_kernel, indefinite
from ..kernels._columns import Columns
from ..kernels._gram import by_chunks
from . import archive
from .info import FitInfo
from .polynomial import PolynomialTrend

#: A float32 model is compared with its original at up to this many centres.
_MAX_COMPARED_CENTERS = 256
#: `astype` warns if rounding changes the predictions by more than this share of their spread.
_MAX_ERROR_SHARE = 1e-3
#: Predictions that hardly vary are taken to spread over this share of their size, which is far
#: above float32's last digit.
_MIN_RELATIVE_SPREAD = 1e-2
#: `importances` holds this many entries of the gradient at a time.
_GRADIENT_BLOCK_ENTRIES = 1 << 20
#: `importances` measures the features' spreads on at most this many rows.
_SPREAD_ROWS = 1 << 14
_NAME_FIELDS = "feature_names", "target_names"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class KernelModel:
    """The function ``f(x) = sum_j weights[j] kernel(x, centers[j]) + intercept + trend(x)``.

    A model is immutable and keeps its own copies of its arrays.

    Parameters
    ----------
    kernel : Kernel
    centers : array-like or sparse matrix of shape (n, d)
        The centre of each of the n units.
    weights : array-like of shape (n,) or (n, k)
        The coefficient of each unit. A matrix has a column for each of k outputs.
    intercept : float or array-like of shape (k,), default 0.0
        One constant for all the outputs, or one for each.
    trend : PolynomialTrend, optional
        The rest of a polynomial trend, if the model has one.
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
    trend: PolynomialTrend | None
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
        trend: PolynomialTrend | None = None,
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
        if trend is not None:
            trend = _as_trend(trend, centers, weights)
        self.__dict__.update(
            kernel=kernel,
            centers=kernel._own(centers, dtype),
            weights=arrays.frozen(weights, dtype),
            intercept=arrays.frozen(offsets, dtype) if weights.ndim == 2 else float(offsets[0]),
            trend=trend,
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
        """The number of units, which is the number of centres."""
        return len(self.weights)

    def predict(self, X: Any) -> Array:
        """The function's values at the rows of X.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (q, d)
            A data frame's columns are taken by ``feature_names``, if the model has those.

        Returns
        -------
        ndarray of shape (q,) or (q, k)
            It is float32 if both the model and X are, and otherwise float64. A Dask X gives a lazy
            Dask array.
        """
        if arrays.is_lazy(X):
            return by_chunks(self.kernel, self.predict, self._ordered(X))
        f = self._values(self._queries(X))
        return f if self.weights.ndim == 2 else f[:, 0]

    def _values(self, X: Points) -> Array:
        """The matrix of outputs at rows that have been validated."""
        columns, W = self._prepared(arrays.precision(X, self.weights))
        f = columns.product(X, W)
        f += self.intercept
        if self.trend is not None:
            f += self.trend._values(X)
        return f

    def predict_gradient(self, X: Any) -> Array:
        """The function's gradient with respect to each row of X.

        A kernel's cusp contributes zero to the gradient at its tip.

        Parameters
        ----------
        X : array-like or Dask collection of shape (q, d)
            A data frame's columns are taken by ``feature_names``, if the model has those.

        Returns
        -------
        ndarray of shape (q, d) or (q, k, d)
            The last axis has the model's own order of features. A Dask X gives a lazy Dask array.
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
            if self.trend is not None:
                gradient[:, o] += self.trend._gradient(
                    X, arrays.as_matrix(self.trend.coefficients)[:, o]
                )
        gradient = gradient.astype(arrays.precision(X, self.weights), copy=False)
        return gradient if self.weights.ndim == 2 else gradient[:, 0]

    def feature_importances(self, X: Any) -> Array:
        """Each feature's share of the function's variation among the rows of X.

        A share is proportional to the root mean square of the gradient along the feature, times
        the feature's winsorised standard deviation, so the features' units do not matter. The
        shares sum to 1, or are all 0 if nothing varies. Several outputs count equally.

        Parameters
        ----------
        X : array-like of shape (q, d)
            The rows over which the mean is taken, such as the training rows.

        Returns
        -------
        ndarray of shape (d,)
            The shares, in the model's own order of features.

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> model = rf.KernelModel(rf.Linear(), [[3.0, 1.0, 0.0]], [1.0])
        >>> model.feature_importances([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
        array([0.75, 0.25, 0.  ])
        """
        return importances_among(self, X)

    def rkhs_norm(self) -> float:
        """The function's norm in the kernel's RKHS, without the intercept and the trend.

        For a conditionally positive definite kernel it is the seminorm.

        Returns
        -------
        float
            With several outputs, it is the root of the sum of their squared norms.
        """
        return _norm(self.kernel, *self._prepared(FLOAT64))

    def rkhs_inner(self, other: "KernelModel") -> float:
        """The RKHS inner product with another model, without the intercepts.

        Parameters
        ----------
        other : KernelModel
            A model with the same kernel, features and outputs. Its centres may differ.

        Returns
        -------
        float
            With several outputs, it is the sum of their inner products.
        """
        self._check_comparable(other)
        columns, W = self._prepared(FLOAT64)
        return dot(columns.product(other.centers, W), arrays.clean(other.weights))

    def rkhs_distance(self, other: "KernelModel") -> float:
        """The RKHS norm of the difference from another model, without the intercepts.

        Parameters
        ----------
        other : KernelModel
            A model with the same kernel, features and outputs. Its centres may differ.

        Returns
        -------
        float
            With several outputs, it is the root of the sum of their squared distances.
        """
        self._check_comparable(other)
        # Subtracting the weights of shared centres first keeps small distances accurate.
        centers = arrays.stack(self.centers, other.centers)
        first, group = arrays.distinct_rows(centers)
        W = np.zeros((len(first), *self.weights.shape[1:]))
        np.add.at(W, group, np.concatenate([self.weights, -other.weights], dtype=FLOAT64))
        return _norm(self.kernel, self.kernel._columns(centers[first]), arrays.as_matrix(W))

    def astype(self, dtype: DTypeLike) -> "KernelModel":
        """The model in float32 or float64.

        Parameters
        ----------
        dtype : {numpy.float32, numpy.float64}
            The precision of the centres and weights.

        Returns
        -------
        KernelModel
            A new model. This one is unchanged.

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

        Returns
        -------
        onnx.ModelProto
            A graph that uses only ONNX's standard operators.

        Raises
        ------
        TypeError
            If the kernel has a ``CustomKernel`` among its parts.
        """
        return imported("rkhs_fast._model.onnx_export").exported(self)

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
        """The fields for `archive.write`. An object that holds a model adds its own to them."""
        fields: dict[str, Any] = self.__getstate__() | {"info": self.info and self.info._saved()}
        fields["trend"] = self.trend and self.trend.__getstate__()
        for key in _NAME_FIELDS:
            if fields[key] is not None and not frames.are_strings(fields[key]):
                fields[f"{key}_json"] = json.dumps(fields.pop(key))
        return fields

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "KernelModel":
        parts = file.kernel("kernel"), file.points("centers"), file["weights"], file["intercept"]
        info = FitInfo._loaded(file.part("info")) if "info" in file else None
        names = {key: file.value(key, np.str_, (1,)) for key in _NAME_FIELDS if key in file}
        for key in _NAME_FIELDS:
            if f"{key}_json" in file:
                names[key] = json.loads(file.value(f"{key}_json", np.str_))
        trend = None
        if "trend" in file:
            own = file.part("trend")
            fields = own["origin"], own["axes"], own["coefficients"]
            trend = PolynomialTrend(own.value("degree", np.int64), *fields)
        return cls(*parts, trend=trend, info=info, **names)

    def _ordered(self, X: Any, name: str = "X") -> Any:
        return X if type(X) is np.ndarray else frames.by_name(X, self.feature_names, name)

    def _named(self, features: Names, targets: Names = None) -> "KernelModel":
        if (features, targets) == (self.feature_names, self.target_names):
            return self
        return self._but(feature_names=features, target_names=targets)

    def _but(self, **changes: Any) -> "KernelModel":
        """A copy of the model with these fields changed."""
        return KernelModel(**self.__getstate__() | changes)

    def _queries(self, X: Any) -> Points:
        X = self.kernel._points(self._ordered(X), "X")
        arrays.check_features(X, "X", self.centers.shape[1], "the model")
        return X

    @cached_property
    def _packed(self) -> dict[np.dtype[Any], tuple[Columns, Array]]:
        """The cache of `_prepared`.

        It is not a field, because tools such as Dask hash a dataclass by its fields.
        """
        return {}

    def _prepared(self, dtype: np.dtype[Any]) -> tuple[Columns, Array]:
        """The centres packed for products in this precision, and the weights as a matrix."""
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


def as_intercept(intercept: Any, outputs: tuple[int, ...]) -> Array:
    """The validated intercept, with one float64 for each output."""
    values = arrays.as_real(intercept, "intercept")
    if values.shape not in ((), outputs):
        raise ValueError(
            f"intercept must be a number or one per output, shape {outputs}, got {values.shape}"
        )
    return np.full(outputs or 1, values, FLOAT64)


def importances_among(model: Any, X: Any) -> Array:
    """`feature_importances` of either kind of model, at the caller's rows."""
    X = model._queries(X)
    model.kernel._require_gradient("feature_importances", model.centers, X)
    if not (m := len(X)):
        raise ValueError("X has no rows")
    return importances(model.predict_gradient, X, np.full(m, 1 / m), np.size(model.intercept))


def importances(gradient: Callable[[Array], Array], X: Array, p: Array, k: int) -> Array:
    """`KernelModel.feature_importances` for any function with k outputs, and row weights p."""
    m, d = X.shape
    some = evenly_spaced(len(X), _SPREAD_ROWS)
    spread = deviations(winsorised(X[some], p[some]), p[some] / p[some].sum())
    sizes = np.zeros((k, d))
    for rows in threads.slices(m, max(_GRADIENT_BLOCK_ENTRIES // (k * d), 1)):
        slopes = gradient(clean(X[rows])).reshape(-1, k, d) * spread
        sizes = np.hypot(
            sizes, np.hypot.reduce(slopes * np.sqrt(p[rows])[:, None, None], initial=0)
        )
    totals = sizes.sum(axis=1, keepdims=True)
    shares = (sizes / np.where(totals > 0, totals, 1)).sum(axis=0)
    return np.asarray(shares / (shares.sum() or 1))


def check_same_names(models: Sequence[KernelModel], name: str) -> None:
    """Refuse models whose features or targets have different names, or come in another order.

    A kernel's parameters apply to features by position, so such models cannot be compared.
    """
    for key in _NAME_FIELDS:
        found = list(dict.fromkeys(filter(None, (getattr(model, key) for model in models))))
        if len(found) > 1:
            raise ValueError(f"{name} has the {key} {found[1]}, not {found[0]}")


def _as_trend(trend: Any, centers: Points, weights: Array) -> PolynomialTrend:
    """The trend, with its coefficients shaped as the weights are."""
    if not isinstance(trend, PolynomialTrend):
        raise TypeError(f"trend must be a PolynomialTrend, got {type(trend).__name__}")
    arrays.check_features(centers, "centers", len(trend.origin), "the trend")
    if trend.coefficients[0].size != math.prod(outputs := weights.shape[1:]):
        raise ValueError(f"the trend has other outputs than weights, of shape {weights.shape}")
    return trend._with(trend.coefficients.reshape(-1, *outputs))


def _names(given: Any, key: str, frame: Any, name: str) -> Names:
    return frames.names_of(frame, name) if given is None else frames.as_names(given, key)


def _check_rounding(double: KernelModel, single: KernelModel) -> None:
    rows = evenly_spaced(double.n_units, _MAX_COMPARED_CENTERS)
    right, rounded = (arrays.as_matrix(m.predict(m.centers[rows])) for m in (double, single))
    spread = np.maximum(right.std(axis=0), _MIN_RELATIVE_SPREAD * abs(right).mean(axis=0))
    errors = np.nan_to_num(abs(rounded - right).max(axis=0), nan=np.inf)
    if (wrong := errors > _MAX_ERROR_SHARE * spread).any():
        warn(
            f"float32 changes the predictions by {errors[wrong][0]:.2g}, where they vary by "
            f"{spread[wrong][0]:.2g}, because weights of up to {abs(double.weights).max():.2g} "
            "cancel or the centres are far from the origin. Keep float64, or fit again with a "
            "larger reg and centred features.",
            AccuracyWarning,
        )


def _norm(kernel: Kernel, columns: Columns, W: Array) -> float:
    if kernel._trend_degree < 0:
        kernel._check_definite(columns.Z)
    unit = magnitudes(W.reshape(-1, 1)).item()
    W = W / unit
    square = dot(W, columns.symmetric_product(W))
    if square < 0 and not kernel._trusted:
        terms = np.abs(W) * np.sqrt(np.abs(kernel._diagonal(columns.Z)))[:, None]
        if square < -EIGENVALUE_TOLERANCE * terms.sum() ** 2:
            raise indefinite(f"a squared norm is {square * unit * unit:.3g}")
    return float(unit * math.sqrt(max(square, 0.0)))
