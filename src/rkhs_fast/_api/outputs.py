"""Fits in which each output has its own reg.

E is then a sum of independent problems, one for the outputs of each distinct reg. The functions
here split a problem into those parts, fit them and join their models. They also adjust a fitted
model's outputs while keeping its `info` true.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .._data import Problem, Settings, Solution
from .._data.loss_floor import without_loss_floor
from .._data.objective import objective
from .._data.problem import UNCHOSEN_REG
from .._data.rows import moments
from .._model import FitInfo, KernelModel, LocalModel, Model
from .._native.types import Array, Points
from .._runtime import arrays, memory
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import Clock
from .._runtime.scalars import as_number
from .._solvers.weights.solve import solve_weights
from ..kernels import Kernel
from .running import check_penalised, run_solver

#: Placing the centres gets this share of the time, before the weights are solved at each reg.
_PLACING_TIME_SHARE = 0.7


def one_reg(reg: Any) -> Any:
    """A problem's single reg, which is `UNCHOSEN_REG` for "auto" and for one reg per output."""
    if isinstance(reg, str) and reg != "auto":
        raise ValueError(f'reg must be a number or "auto", got {reg!r}')
    return (
        UNCHOSEN_REG if isinstance(reg, str) or np.ndim(reg) else as_number(reg, "reg", at_least=0)
    )


def as_regs(reg: Any, problem: Problem) -> Array | None:
    """The validated regs if there is one for each output, and otherwise None."""
    if not np.ndim(reg):
        return None
    regs = arrays.frozen(arrays.as_real(reg, "reg"), np.float64)
    if regs.shape != problem.outputs:
        raise ValueError(
            f"reg must be a number or one per output, shape {problem.outputs}, got {regs.shape}"
        )
    if regs.min() < 0:
        raise ValueError(f"reg must be at least 0, but reg[{regs.argmin()}] is {regs.min():g}")
    if problem.loss._coupled or problem.max_norm is not None:
        cause = "the loss" if problem.loss._coupled else "max_norm"
        raise ValueError(f"{cause} ties the outputs together, so reg must be one number")
    check_penalised(problem.but(reg=float(regs.min())))
    return regs


def parts(problem: Problem, regs: Array) -> Iterator[tuple[Array, Problem]]:
    """Yield, for each distinct reg, the indices of its outputs and their own problem."""
    for reg in np.unique(regs):
        rows = problem.rows.picked(outputs := np.flatnonzero(regs == reg))
        own = problem.but(rows=rows, reg=float(reg), outputs=outputs.shape, moments=moments(rows))
        yield outputs, without_loss_floor(own.but(loss=problem.loss._stated, target_names=None))


def restricted(solution: Solution, outputs: Array) -> Solution:
    weights = solution.weights.take(outputs, axis=1)
    return solution.but(weights=weights, intercept=solution.intercept[outputs])


def each_output(
    problem: Problem,
    regs: Array,
    fit: Callable[[Problem, Solution | None, Clock], KernelModel],
    start: Solution | None,
    clock: Clock,
) -> KernelModel:
    """Fit each of the problem's `parts` in an equal share of the time, and join the models."""
    problems, models = list(parts(problem, regs)), []
    for done, (outputs, part) in enumerate(problems):
        own = Clock(clock.left / (len(problems) - done))
        models.append(fit(part, start and restricted(start, outputs).but(reg=part.reg), own))
    model = _joined_fits(models, [outputs for outputs, _ in problems], regs)
    return model._named(problem.feature_names, problem.target_names)


def on_shared_centers(
    problem: Problem, regs: Array, place: Callable[[Problem, Clock], KernelModel], clock: Clock
) -> KernelModel:
    """Place the centres at one typical reg, and then solve for each output's weights at its own.

    The typical reg is a geometric mean, in which each output counts as much as it does in E.
    """
    if regs.min() == regs.max():
        return _with_info(
            place(problem.but(reg=float(regs[0])), clock), reg=regs, effective_reg=regs
        )
    sizes = problem.spread * (regs > 0) if problem.spread[regs > 0].any() else 1.0 * (regs > 0)
    typical = math.exp(np.average(np.log(np.where(regs > 0, regs, 1)), weights=sizes))
    first = place(problem.but(reg=typical), Clock(_PLACING_TIME_SHARE * clock.left))

    def solve(part: Problem, settings: Settings) -> Solution:
        return solve_weights(part, first.centers, settings)

    placed = problem if problem.trend.needed else problem.but(kernel=first.kernel)
    model = each_output(placed, regs, lambda part, *_: run_solver(part, solve), None, clock)
    assert first.info is not None
    unfinished = {"converged": False, "stop_reason": first.info.stop_reason}
    changes: dict[str, Any] = {} if first.info.converged else unfinished
    return _with_info(model, center_indices=first.info.center_indices, **changes)


class OutputPart(NamedTuple):
    """Some outputs of a model, whose centres are the given rows of X."""

    outputs: Any
    rows: Array
    weights: Array
    intercept: Any

    @classmethod
    def of(cls, model: KernelModel, outputs: Any, fitted_rows: Array | None = None) -> "OutputPart":
        assert model.info is not None and model.info.center_indices is not None
        rows = model.info.center_indices
        rows = rows if fitted_rows is None else fitted_rows[rows]
        return cls(outputs, rows, model.weights, model.intercept)


def joined(kernel: Kernel, X: Points, parts: Sequence[OutputPart], k: int) -> KernelModel:
    """Join the parts in one model of k outputs, in which a shared centre is evaluated once."""
    used = np.unique(np.concatenate([part.rows for part in parts]))
    memory.require(
        16 * len(used) * k, f"a model of {len(used)} units and {k} outputs", "Fit fewer outputs."
    )
    weights, intercept = np.zeros((len(used), k)), np.zeros(k)
    for part in parts:
        np.add.at(weights, np.ix_(used.searchsorted(part.rows), part.outputs), part.weights)
        intercept[part.outputs] = part.intercept
    return KernelModel(kernel, X[used], weights, intercept)


def _joined_fits(
    models: Sequence[KernelModel], outputs: Sequence[Array], regs: Array
) -> KernelModel:
    """Join the parts' models and their `info`. A centre that parts share is evaluated once."""
    infos = [model.info for model in models if model.info is not None]
    centers = reduce(arrays.stack, (model.centers for model in models))
    indices = [info.center_indices for info in infos if info.center_indices is not None]
    if len(indices) == len(models):
        rows, first, place = np.unique(
            np.concatenate(indices), return_index=True, return_inverse=True
        )
    else:
        rows, (first, place) = None, arrays.distinct_rows(centers)
    places = np.split(place, np.cumsum([model.n_units for model in models]))
    found = [
        OutputPart(own, units, model.weights, model.intercept)
        for model, own, units in zip(models, outputs, places, strict=False)
    ]
    model = joined(models[0].kernel, centers[first], found, len(regs))
    if (trend := models[0].trend) is not None:
        coefficients = np.hstack([each.trend.coefficients for each in models if each.trend])
        trend = trend._with(coefficients[:, np.argsort(np.concatenate(outputs))])
    return model._but(trend=trend, info=_joined_info(infos, outputs, regs, rows))


def _joined_info(
    infos: Sequence[FitInfo], outputs: Sequence[Array], regs: Array, rows: Array | None
) -> FitInfo:
    """The `info` of the joined model.

    Its history is that of each part in turn, with the other parts counted at their final E.
    """

    def merged(name: str, merge: Callable[[list[Any]], Any]) -> Any:
        values = [getattr(info, name) for info in infos]
        return None if any(value is None for value in values) else merge(values)

    total, order = merged("objective", sum), np.argsort(np.concatenate(outputs))
    return dataclasses.replace(
        next((info for info in infos if not info.converged), infos[0]),
        reg=regs,
        effective_reg=regs,
        objective=total,
        n_iter=merged("n_iter", sum),
        rank=merged("rank", max),
        history=tuple(value + total - info.objective for info in infos for value in info.history),
        center_indices=rows,
        residual=merged("residual", max),
        gap=merged("gap", sum),
        multipliers=merged("multipliers", lambda found: np.hstack(found)[:, order]),
    )


def rescaled(model: KernelModel, problem: Problem, units: Array) -> KernelModel:
    """The square-loss model of y, from the model of y / units. The weights stay as accurate."""
    model = model._but(weights=model.weights * units, intercept=model.intercept * units)
    return _with_info(model, objective=_objective(model, problem), history=())


def shifted(model: Model, problem: Problem, shift: Array) -> Model:
    """The model with `shift` added to its intercept, and its `info` brought up to date.

    The shift comes from left-out rows, and moves the model away from the minimum of E.
    """
    assert model.info is not None
    info, shift = model.info, shift.reshape(np.shape(model.intercept))
    if isinstance(model, LocalModel):
        coarse = model.coarse._but(intercept=model.intercept + shift)
        return dataclasses.replace(model, coarse=coarse)
    value = _objective(model := model._but(intercept=model.intercept + shift), problem)
    gap = None if info.gap is None else max(info.gap + value - info.objective, 0.0)
    reason = "validation" if info.converged else info.stop_reason
    return _with_info(model, objective=value, gap=gap, converged=False, stop_reason=reason)


def _objective(model: KernelModel, problem: Problem) -> float:
    assert model.info is not None
    W, b, value = arrays.as_matrix(model.weights), np.atleast_1d(model.intercept), 0.0
    with serial_blas():
        for outputs, part in parts(
            problem.but(kernel=model.kernel), np.full(len(b), model.info.reg)
        ):
            value += objective(part, model.centers, W.take(outputs, axis=1), b[outputs]).value
    return value


def _with_info(model: KernelModel, **changes: Any) -> KernelModel:
    assert model.info is not None
    return model._but(info=dataclasses.replace(model.info, **changes))
