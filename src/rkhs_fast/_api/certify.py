"""`certify` and `compress`, the two functions that start from a fitted model.

`certify` bounds the model's distance from the exact optimum, and `compress` approximates the model
by fewer units.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from .._centers.compression import nearest_function
from .._certificate.certificate import EFFORTS, Certificate, certificate
from .._data import Monitor, Problem, Rows, Settings, Solution
from .._data.problem import UNCHOSEN_REG, added, with_kernel
from .._data.validation import as_problem
from .._linalg.dense import magnitudes
from .._model import KernelModel, LocalModel, Model, as_intercept, as_model
from .._runtime.arrays import FLOAT64, as_matrix, clean
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import by_name
from .._runtime.scalars import as_choice, as_count
from ..kernels._completion import uncompleted
from ..losses import Loss
from .outputs import as_regs, parts, restricted
from .running import as_start
from .units import fit_units

#: A local model is compressed on this many of its rows, or on the next number for each unit.
_DISTILLED_ROWS = 20_000
_DISTILLED_ROWS_PER_UNIT = 50


def certify(
    model: KernelModel,
    X: Any,
    y: Any,
    *,
    reg: Any = None,
    loss: str | Loss | None = None,
    sample_weight: Any = None,
    intercept: bool | None = None,
    max_norm: float | None = None,
    effort: str = "auto",
) -> Certificate:
    """Prove how near any model is to the exact optimum for its kernel, without solving for it.

    The bounds come from a duality gap, and allow for rounding. Memory is O(m), plus a low-rank
    factor or, for a loss with kinks, a cache of kernel rows within ``max_memory``.

    Parameters
    ----------
    model : KernelModel
    X : array-like, sparse matrix, memory map or Dask array of shape (m, d)
        The training rows.
    y : array-like of shape (m,) or (m, k)
        The training targets.
    reg : float or array-like of shape (k,), optional
        This and the next four arguments state the problem, as :func:`fit_exact` takes it. By
        default it is as in ``model.info``. A model without ``info`` needs ``reg``.
    loss : str or Loss, optional
        For a model without ``info``, the default is the square loss.
    sample_weight : array-like of shape (m,), optional
        A model does not store these weights, so pass them again if the fit had any.
    intercept : bool, optional
        For a model without ``info``, the default is whether the model's own intercept is not 0.
    max_norm : float, optional
        The bound on ``|f|``. A polynomial trend is always that of the model.
    effort : str
        The bounds hold at any effort, and get tighter with more. A product with K costs O(m^2).

        - "none": no product. Tight only where a few thousand units reproduce the kernel.
        - "low": one product.
        - "auto": until ``excess`` is estimated to be within a tenth of the truth. For Dask
          arrays, "none".
        - "high": until it is within 0.01%, or for 2000 iterations.

    Returns
    -------
    Certificate
        Bounds on the model's excess in E, and on its distance from the optimum.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X = np.linspace(-3, 3, 100)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> small = rf.fit_units(X, y, rf.Gaussian(), reg=1e-3, n_units=6)
    >>> rf.certify(small, X, y).excess < 1e-4
    True
    """
    if isinstance(model, LocalModel):
        raise TypeError(
            "certify does not apply to a local model, because a blend of cells has no norm in the "
            'kernel\'s RKHS. Fit with method="exact" or n_units, or compress it first.'
        )
    info = as_model(model, "model").info
    effort = as_choice(effort, "effort", EFFORTS)
    if info is None and reg is None:
        raise ValueError(
            "the model has no info, so its problem is unknown: pass reg, and also loss, intercept, "
            "sample_weight and max_norm if they apply"
        )
    if info is not None and info.weighted and sample_weight is None:
        raise ValueError("the model was fitted with sample_weight; pass the same weights")
    given = {"reg": reg, "loss": loss, "intercept": intercept, "max_norm": max_norm}
    defaults = {"loss": "square", "intercept": bool(np.any(model.intercept))}
    stated: dict[str, Any] = {
        name: getattr(info, name, defaults.get(name)) if value is None else value
        for name, value in given.items()
    }
    reg = stated.pop("reg")
    purpose = f"effort={effort!r}" if effort in ("low", "high") else None
    problem = as_problem(
        model._ordered(X),
        by_name(y, model.target_names, "y"),
        model.kernel,
        reg=UNCHOSEN_REG if np.ndim(reg) else reg,
        sample_weight=sample_weight,
        needs_all=purpose,
        trend=model.trend or "auto",
        **stated,
    )
    problem.loss._require_dual("a certificate")
    start = as_start(model, problem, "model")
    assert start is not None
    # The model's own intercept counts, even if the problem has none.
    start = start.but(intercept=as_intercept(model.intercept, model.weights.shape[1:]))
    if problem.trend.needed:
        start = with_kernel(start.but(kernel=model.kernel), problem.kernel, problem.trend)
    # The optimum's E is the same without the model's polynomial, so that goes into y.
    polynomial, start = added(model.trend, start.polynomial), start.but(polynomial=None)
    if effort == "auto" and not isinstance(problem.rows, Rows):
        effort = "none"

    def proved(problem: Problem, start: Solution, outputs: Any = slice(None)) -> Certificate:
        problem = problem.less(
            polynomial and polynomial._with(as_matrix(polynomial.coefficients)[:, outputs])
        )
        settings = Settings(np.random.default_rng(0), Monitor(problem))
        return certificate(problem, start.but(reg=problem.reg), settings, effort)

    with serial_blas():
        if (regs := as_regs(reg, problem)) is None:
            return proved(problem, start)
        found = [proved(part, restricted(start, own), own) for own, part in parts(problem, regs)]
    excess, distance, sup_distance, value, lower_bound = zip(
        *map(dataclasses.astuple, found), strict=True
    )
    return Certificate(
        sum(excess), math.hypot(*distance), max(sup_distance), sum(value), sum(lower_bound)
    )


def compress(model: Model, n_units: int) -> KernelModel:
    """The model of at most ``n_units`` units that is nearest in the RKHS norm. It needs no data.

    Forward selection among the model's centres meets the Maurey-Jones-Barron bound. The centres
    then move to a local minimum of the distance, if the kernel is built in and they are dense.

    The intercept and the trend are kept. So is the problem that ``info`` states, for
    :func:`certify`, but ``info.objective`` is NaN.

    A local model has no such norm. It is replaced by the n units whose predictions are nearest to
    its own on the rows that it holds.

    Parameters
    ----------
    model : KernelModel or LocalModel
    n_units : int
        The largest number of units that the result may have.

    Returns
    -------
    KernelModel
        The compressed model, or ``model`` itself if it is small enough already.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> pair = rf.KernelModel(rf.Gaussian(), [[-0.1], [0.1]], [1.0, 1.0])
    >>> rf.compress(pair, 1).rkhs_distance(pair) < 0.02
    True
    """
    n = as_count(n_units, "n_units")
    if isinstance(model, LocalModel):
        small = _distilled(model, n)
    elif as_model(model, "model").n_units <= n:
        return model
    else:
        kernel, W = model.kernel, clean(as_matrix(model.weights))
        kernel._check_definite(model.centers)
        unit = magnitudes(W.ravel())  # squared distances must neither overflow nor vanish
        with serial_blas():
            found = nearest_function(kernel, kernel._own(model.centers, FLOAT64), W / unit, n)
        weights = unit * found.weights.reshape(-1, *model.weights.shape[1:])
        small = model._but(centers=found.centers, weights=weights)
    if (info := model.info) is not None:
        unknown = dict.fromkeys(("center_indices", "residual", "gap", "multipliers", "excess"))
        info = dataclasses.replace(
            info,
            objective=float("nan"),
            solver="compress",
            rank=small.n_units,
            n_iter=0,
            history=(),
            **unknown,  # type: ignore[arg-type]
        )
    return small._but(info=info)


def _distilled(model: LocalModel, n: int) -> KernelModel:
    count = max(_DISTILLED_ROWS, _DISTILLED_ROWS_PER_UNIT * n)
    X = model.centers[np.sort(np.random.default_rng(0).permutation(model.centers.shape[0])[:count])]
    options: dict[str, Any] = {"reg": "auto", "n_units": n, "intercept": model.info.intercept}
    options["trend"] = model.trend.degree if model.trend else "auto"
    small = fit_units(X, model.predict(X), uncompleted(model.kernel), **options)
    return small._named(model.feature_names, model.target_names)
