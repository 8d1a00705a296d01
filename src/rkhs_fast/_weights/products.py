"""The normal equations of a step in the weights, as a sum over rows."""

from typing import NamedTuple

import numpy as np

from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native.types import Array, Points
from .._problem import Rows
from .._runtime.arrays import FLOAT64
from ..kernels import Kernel
from ..kernels._columns import Columns, Products
from ..losses import Loss
from .thinning import Thinning


class Expansion(NamedTuple):
    """The function g + b about which a loss is expanded to second order.

    The normal equations are those of the new function f + b that minimises `pull` times the
    expansion of E, plus 1 - `pull` times the same quadratic form of f - g. So 1 is Newton's step,
    and 0 carries g over to other centres.
    """

    loss: Loss
    function: KernelModel
    pull: float
    #: Whether all outputs use one matrix, with their mean curvature.
    shared: bool = True
    #: Samples the light rows, for a Hessian that only preconditions.
    thin: Thinning | None = None
    #: Whether plain columns may be multiplied in float32, for a Hessian that only preconditions.
    single: bool = False

    def units(self, X: Points) -> Array:
        """g(X)"""
        if not self.function.n_units:
            return np.zeros((X.shape[0], self.function.weights.shape[1]))
        columns, W = self.function._prepared(FLOAT64)
        return columns.product(X, W)


def feature_products(
    rows: Rows, kernel: Kernel, centers: Points, L: Triangle | None, anchor: Expansion
) -> Products:
    return column_products(rows, kernel._columns(centers), L, anchor)


def column_products(
    rows: Rows, columns: Columns, L: Triangle | None, anchor: Expansion
) -> Products:
    """With h = p V''/2 at the anchor, and t = h g - pull p V'/2."""
    equal = anchor.loss._quadratic and rows.weight is None and anchor.thin is None

    def weigh(part: slice) -> tuple[Array | None, Array]:
        h, t = _expansion(rows[part], anchor)
        return None if equal else h, t

    shape = 1 if anchor.shared else rows.y.shape[1], rows.y.shape[1]
    sums = columns.squares(rows.X, weigh, shape, L, single=anchor.single)
    if equal:
        sums.squares[:] *= rows.unit
    return sums


def _expansion(rows: Rows, anchor: Expansion) -> tuple[Array, Array]:
    """The rows' weights in `squares`, and in `targets`."""
    g, p = anchor.units(rows.X), rows.p[:, None] / 2
    _, slopes, h = anchor.loss._pointwise().evaluate(g + anchor.function.intercept, rows.y)
    if anchor.shared:
        h = h.mean(axis=1, keepdims=True)
    h = p * h if anchor.thin is None else anchor.thin(p * h, rows.p)
    return h, h * g - anchor.pull * p * slopes


def without_trend(squares: Array, intercept: bool) -> tuple[Array, Array]:
    """The features' full matrix once the intercept is eliminated, and their mean as a row."""
    matrix = dense.mirror(squares[:-1, :-1].copy())
    mean = squares[-1:, :-1] * (intercept / squares[-1, -1])
    return dense.matmul(mean.T, squares[-1:, :-1], add_to=matrix, factor=-1.0), mean
