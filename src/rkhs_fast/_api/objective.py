"""`UnitObjective`, which gives E and its gradients to callers who bring their own optimizer."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .._data import Problem, Rows
from .._data.loss_floor import without_loss_floor
from .._data.objective import objective
from .._data.rows import fixed_sample, moments
from .._data.trend import NO_TREND, as_trend
from .._data.validation import as_source, check_labels
from .._model import KernelModel, as_intercept
from .._native.types import Array, Points
from .._runtime import arrays
from .._runtime.frames import by_name, names_of
from .._runtime.scalars import as_choice, as_number
from .._solvers.weights.solve import solve_weights
from ..kernels import Kernel
from ..kernels._base import DEFINITENESS_ROWS
from ..losses import Loss, _as_loss
from .running import as_centers, check_penalised, run_solver

_VARIABLES = ("weights", "centers", "intercept", "length_scale", "parameters")
#: The gradients in these variables need the kernel's own gradient.
_KERNEL_VARIABLES = ("centers", "length_scale", "parameters")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """E and its gradients, each shaped like its variable. Those not asked for are None.

    Attributes
    ----------
    value : float
    d_weights, d_centers : ndarray or None
    d_intercept, d_length_scale : float, ndarray or None
    d_parameters : ndarray or None
        The gradient in ``kernel.parameters``.
    """

    __module__ = "rkhs_fast"

    value: float
    d_weights: Any
    d_centers: Any
    d_intercept: Any
    d_length_scale: Any
    d_parameters: Any = None


class UnitObjective:
    """``E = sum_i p_i V(f(x_i) + b, y_i) + reg |f|^2`` for ``f = sum_j w_j K(., c_j)``.

    The data are validated once. The methods keep no state, so any thread may call them. One pass
    computes each kernel entry once, and never stores the m x n matrix.

    Parameters
    ----------
    X : array-like, sparse matrix or Dask array of shape (m, d)
        It is copied, as y and ``sample_weight`` are, unless it is a memory map or a Dask array.
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel
    reg : float
    loss : str or Loss
        At a kink, gradients take the middle of the possible slopes.
    sample_weight : array-like of shape (m,), optional

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> E = rf.UnitObjective([[0.0]], [1.0], rf.Gaussian(), reg=0.5)
    >>> result = E.value_and_grad([2.0], [[0.0]])
    >>> result.value, result.d_weights
    (3.0, array([4.]))
    """

    __module__ = "rkhs_fast"

    def __init__(
        self,
        X: Any,
        y: Any,
        kernel: Kernel,
        *,
        reg: float,
        loss: str | Loss = "square",
        sample_weight: Any = None,
    ) -> None:
        loss, reg = _as_loss(loss), as_number(reg, "reg", at_least=0)
        source, outputs = as_source(X, y, kernel, sample_weight, keep=True)
        check_labels(source, loss, outputs, fitting=False)
        if not kernel._trusted or kernel._trend_degree >= 0:
            kernel._check_definite(fixed_sample(source, DEFINITENESS_ROWS).X)
        weighted = sample_weight is not None
        self._problem = Problem(
            source, kernel, loss, reg, NO_TREND, None, outputs, weighted, moments(source)
        ).but(feature_names=names_of(X), target_names=names_of(y, "y"))

    def value(
        self,
        weights: Any,
        centers: Any,
        *,
        intercept: Any = 0.0,
        length_scale: Any = None,
        parameters: Any = None,
        rows: Any = None,
    ) -> float:
        """E alone, without its gradients.

        Parameters
        ----------
        weights : array-like of shape (n,) or (n, k)
            It has a column for each column of y.
        centers : array-like of shape (n, d)
        intercept : float or array-like of shape (k,)
        length_scale : float or array-like of shape (d,), optional
            Replaces the kernel's length scale. A nested kernel has none of its own.
        parameters : array-like, optional
            Replaces ``kernel.parameters``, for any kernel. Pass this or ``length_scale``.
        rows : slice, array of indices or boolean mask, optional
            A minibatch. If its rows are drawn uniformly, the result is an unbiased estimate.

        Returns
        -------
        float
        """
        kernel = {"length_scale": length_scale, "parameters": parameters}
        return self.value_and_grad(
            weights, centers, intercept=intercept, rows=rows, wrt=(), **kernel
        ).value

    def value_and_grad(
        self,
        weights: Any,
        centers: Any,
        *,
        intercept: Any = 0.0,
        length_scale: Any = None,
        parameters: Any = None,
        rows: Any = None,
        wrt: str | Collection[str] = ("weights", "centers"),
    ) -> Evaluation:
        """E and its gradients.

        Parameters
        ----------
        weights : array-like of shape (n,) or (n, k)
            It has a column for each column of y.
        centers : array-like of shape (n, d)
        intercept : float or array-like of shape (k,)
        length_scale : float or array-like of shape (d,), optional
            Replaces the kernel's length scale. A nested kernel has none of its own.
        parameters : array-like, optional
            Replaces ``kernel.parameters``, for any kernel. Pass this or ``length_scale``.
        rows : slice, array of indices or boolean mask, optional
            A minibatch. If its rows are drawn uniformly, the result is an unbiased estimate.
        wrt : str or collection of str
            The variables to differentiate in, among "weights", "centers", "intercept",
            "length_scale" and "parameters".

        Returns
        -------
        Evaluation
            E, and the gradients that ``wrt`` names.
        """
        wrt = [as_choice(v, "wrt", _VARIABLES) for v in ([wrt] if isinstance(wrt, str) else wrt)]
        problem = self._at(length_scale, parameters)
        centers = as_centers(centers, problem)
        W = self._weights(weights, centers)
        b = as_intercept(intercept, problem.outputs)
        if moving := [name for name in wrt if name in _KERNEL_VARIABLES]:
            problem.kernel._require_gradient(f"wrt={moving[0]!r}", centers)
        if rows is not None:
            problem = problem.but(rows=_minibatch(problem.rows.in_memory("rows="), rows))
        sums = objective(problem, centers, W, b, wrt + ["parameters"] * ("length_scale" in wrt))
        d_length_scale = d_intercept = None
        if "length_scale" in wrt:
            scale = problem.kernel._scale
            d_length_scale = sums.d_parameters[: scale.size].reshape(scale.shape) / scale
        if "intercept" in wrt:
            d_intercept = sums.d_intercept.reshape(problem.outputs)[()]
        return Evaluation(
            float(sums.value),
            sums.d_weights.reshape(len(W), *problem.outputs) if "weights" in wrt else None,
            sums.d_centers if "centers" in wrt else None,
            d_intercept,
            d_length_scale,
            sums.d_parameters if "parameters" in wrt else None,
        )

    def solve(
        self,
        centers: Any,
        *,
        intercept: bool = False,
        length_scale: Any = None,
        parameters: Any = None,
    ) -> KernelModel:
        """The model with these centres whose weights, and intercept if asked, minimise E.

        Parameters
        ----------
        centers : array-like of shape (n, d)
        intercept : bool
            Whether to fit b, which is not penalised.
        length_scale : float or array-like of shape (d,), optional
            Replaces the kernel's length scale. A nested kernel has none of its own.
        parameters : array-like, optional
            Replaces ``kernel.parameters``, for any kernel. Pass this or ``length_scale``.

        Returns
        -------
        KernelModel
        """
        problem = self._at(length_scale, parameters).but(trend=as_trend(intercept))
        check_penalised(problem)
        check_labels(problem.rows, problem.loss, problem.outputs, fitting=True)
        points = as_centers(centers, problem, fitting=True)
        problem = without_loss_floor(problem)
        return run_solver(
            problem, lambda problem, settings: solve_weights(problem, points, settings)
        )

    def _at(self, length_scale: Any, parameters: Any) -> Problem:
        kernel = self._problem.kernel
        if parameters is not None:
            if length_scale is not None:
                raise ValueError("length_scale is among the parameters; pass only one of the two")
            return self._problem.but(kernel=kernel.with_parameters(parameters))
        if length_scale is None:
            return self._problem
        kernel._require_gradient("length_scale")
        return self._problem.but(kernel=kernel._rescaled(length_scale))

    def _weights(self, weights: Any, centers: Points) -> Array:
        weights = by_name(weights, self._problem.target_names, "weights")
        W = arrays.as_columns(weights, "weights", centers.shape[0], "centers")
        if W.shape[1:] != self._problem.outputs:
            shape = (len(W), *self._problem.outputs)
            raise ValueError(f"weights must have shape {shape} to match y, got {W.shape}")
        return arrays.clean(arrays.as_matrix(W))


def _minibatch(rows: Rows, index: Any) -> Rows:
    m = rows.shape[0]
    if not isinstance(index, slice):
        index = arrays.as_array(index, "rows")
        if index.ndim != 1 or (index.dtype.kind not in "iub" and index.size):
            raise TypeError(
                "rows must be a slice, or a vector of indices or booleans; got shape "
                f"{index.shape} and dtype {index.dtype}"
            )
        if index.dtype.kind == "b" and len(index) != m:
            raise ValueError(f"rows is a mask of {len(index)} entries, but X has {m} rows")
        if index.dtype.kind != "b" and len(bad := index[(index >= m) | (index < -m)]):
            raise ValueError(f"rows holds the index {bad[0]}, but X has {m} rows")
    part = rows[index] if isinstance(index, slice) or index.size else rows[:0]
    if not part.shape[0]:
        raise ValueError("rows selects no row")
    return Rows(part.X, part.y, part.weight, rows.unit * m / part.shape[0])
