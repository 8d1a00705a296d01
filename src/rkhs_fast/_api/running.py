"""What every fit does before and after its solver.

`run_solver` validates the caller's controls, clips far outliers in y, runs the solver, checks the
result and gives any warnings. The other functions validate arguments that several fits take.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._certificate.check import checked_solution
from .._data import Monitor, Problem, Settings, Solution
from .._data.objective import data_term
from .._data.outliers import clipping_for
from .._data.polynomials import detrended
from .._model import KernelModel, as_model
from .._native.types import Points
from .._runtime.alerts import AccuracyWarning, ConvergenceWarning, warn
from .._runtime.arrays import FLOAT64, as_matrix, check_features
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import Clock
from .._runtime.frames import by_name, places
from .._runtime.progress import Progress
from .._runtime.scalars import as_count, as_generator, as_number
from ..kernels._scaling import centred
from ..losses import _short_form


class Controls(NamedTuple):
    """The caller's options for any solver, as the public fits take them."""

    tol: Any = None
    max_iter: Any = None
    random_state: Any = 0
    callback: Any = None
    progress: Any = False


_DEFAULTS = Controls()


def run_solver(
    problem: Problem,
    solve: Callable[[Problem, Settings], Solution],
    controls: Controls = _DEFAULTS,
    clock: Clock | None = None,
    *,
    rival: Solution | None = None,
    moving: bool = False,
) -> KernelModel:
    """Run `solve`, check its result, give any warnings, and return the model.

    `rival` is an initial solution whose E the result must not exceed. `moving` says that more than
    the weights is optimised.
    """
    tol, max_iter, random_state, callback, progress = controls
    tol = None if tol is None else as_number(tol, "tol", at_least=0)
    max_iter = None if max_iter is None else as_count(max_iter, "max_iter")
    rng = as_generator(random_state)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, got {callback!r}")
    with Progress(progress) as bar, serial_blas():
        bar.stage("solving")
        problem, rival = detrended(problem), rival if problem.trend.is_plain else None
        monitor = Monitor(problem, callback, bar, clock := clock or Clock())
        settings = Settings(rng, monitor, tol, max_iter, clock)
        solved, solution, surplus = _solve_with_clipping(problem, solve, settings)
        if monitor.stopped or clock.cut_short:
            solution = solution.but(stop_reason=monitor.reason if monitor.stopped else "time")
        solution = checked_solution(solved, settings, solution, rival, moved=moving)
        if surplus is not None:
            solution = solution.but(objective=solution.objective + surplus(solution))
        model = solved.model(solution, monitor.history)
    _warn_about(problem, solution, len(monitor.history))
    return model


def _solve_with_clipping(
    problem: Problem, solve: Callable[[Problem, Settings], Solution], settings: Settings
) -> tuple[Problem, Solution, Callable[[Solution], float] | None]:
    """Solve with far outliers in y clipped, and widen the clipping while it affects the solution.

    Returns the problem that was solved and its solution. If y was clipped, the third result is a
    function that gives what a solution's true E exceeds its clipped E by.
    """
    monitor, clipping = settings.monitor, clipping_for(problem)
    while clipping is not None and clipping.clips(problem):
        monitor.surplus = partial(clipping.surplus, problem)
        solution = solve(clipped := clipping.around(problem), settings)
        ended = monitor.stopped or settings.exhausted or settings.clock.cut_short
        if ended or not clipping.holds_back(problem, solution):
            return clipped, solution, monitor.surplus
        clipping = clipping.widened()
    monitor.surplus = None
    return problem, solve(problem, settings), None


def _warn_about(problem: Problem, solution: Solution, n_iter: int) -> None:
    tube, moments = problem.loss._epsilon, problem.moments
    if moments.within(tube) and not moments.within(0) and data_term(problem, None) == 0:
        warn(
            f"epsilon={tube:g} is so wide that a constant is within it of every y, so the model is "
            "that constant. Use a smaller epsilon; it is in the units of y.",
            AccuracyWarning,
        )
    if solution.caveat:
        warn(solution.caveat, AccuracyWarning)
    if solution.stop_reason == "max_iter":
        left = f"the objective at {solution.objective + problem.floor:.6g}"
        if solution.gap is not None:
            left += f" and a duality gap of {solution.gap:.3g}"
        if solution.residual is not None:
            left += f" and a relative residual of {solution.residual:.3g}"
        warn(
            f"the fit reached max_iter after {n_iter} iterations, with {left}. Raise max_iter, "
            "tol or reg, or go on from this model with init=.",
            ConvergenceWarning,
        )
    if solution.stop_reason == "max_units":
        warn(
            f"the fit reached its cap of {len(solution.weights)} units with a certified excess of "
            f"{solution.excess:.3g}, which is above max_excess. Raise n_units or max_excess.",
            ConvergenceWarning,
        )


def as_clock(max_time: Any) -> Clock:
    return Clock(None if max_time is None else as_number(max_time, "max_time", above=0))


def check_penalised(problem: Problem) -> None:
    if problem.reg == 0 and problem.max_norm is None and not problem.loss._quadratic:
        raise ValueError(
            f"with reg=0 the loss {_short_form(problem.loss)!r} may have no minimiser; pass a "
            "positive reg, or max_norm"
        )


def with_origin(problem: Problem) -> Problem:
    """The problem with its kernel's linear terms centred on the data, if it has an intercept.

    The exact model is the same, but the linear terms no longer swamp the others.
    """
    if not problem.trend:
        return problem
    return problem.but(kernel=centred(problem.kernel, problem.rows.in_memory("").X))


def as_centers(centers: Any, problem: Problem, *, fitting: bool = False) -> Points:
    """Validate centres for the problem. For `fitting` they are copied, and there must be some."""
    points = problem.kernel._points(by_name(centers, problem.feature_names, "centers"), "centers")
    check_features(points, "centers", problem.rows.shape[1], "X")
    if not fitting:
        return points
    if points.shape[0] == 0:
        raise ValueError("centers has no rows")
    problem.kernel._check_definite(points)
    return problem.kernel._own(points, FLOAT64)


def as_start(init: Any, problem: Problem, name: str = "init") -> Solution | None:
    """A model to start from, in float64 and with the problem's kernel."""
    if init is None:
        return None
    model = as_model(init, name)
    centers = problem.kernel._points(model.centers, f"{name}.centers")
    check_features(centers, name, problem.rows.shape[1], "X")
    if (k := as_matrix(model.weights).shape[1]) != problem.k:
        raise ValueError(f"{name} has {k} outputs, but y has {problem.k}")
    if order := places(model.feature_names, problem.feature_names, name):
        model = model._but(
            centers=centers[:, order], feature_names=problem.feature_names, trend=None
        )
    if order := places(model.target_names, problem.target_names, name):
        weights, intercept = model.weights[:, order], model.intercept[order]
        model = model._but(
            weights=weights, intercept=intercept, target_names=problem.target_names, trend=None
        )
    return problem.start_from(model)
