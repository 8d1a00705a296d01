"""`fit_units`, which validates its arguments and turns them into the plan of an n-unit fit.

With fixed centres the model is a Nystrom approximation (Williams and Seeger, 2001). With moving
centres it is a radial basis function network, if the kernel is radial. The fit itself is in
`_centers`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._centers.global_search import SEARCHES
from .._centers.loop import GAIN
from .._centers.plan import UnitPlan
from .._centers.selection import METHODS
from .._certificate.growth import grow_until_certified
from .._data import Problem, Rows, Settings, Solution, State
from .._data.validation import as_problem
from .._model import KernelModel
from .._native.types import Array
from .._runtime.arrays import distinct_rows, is_dense, stack
from .._runtime.clock import Clock
from .._runtime.scalars import as_choice, as_count, as_flag, as_number
from .._selection.time_limit import timed_units
from ..kernels import Kernel
from ..losses import Loss
from .outputs import as_regs, on_shared_centers, one_reg
from .running import Controls, as_centers, as_clock, as_start, check_penalised, run_solver


class UnitOptions(NamedTuple):
    """The arguments that only `fit_units` takes, with their defaults."""

    n_units: Any = None
    centers: Any = "auto"
    move_centers: Any = "auto"
    learn_scale: Any = False
    search: Any = None
    max_excess: Any = None


def fit_units(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: Any,
    n_units: int | None = None,
    loss: str | Loss = "square",
    sample_weight: Any = None,
    intercept: bool = False,
    trend: int | str = "auto",
    centers: Any = "auto",
    move_centers: bool | str = "auto",
    learn_scale: bool | str = False,
    search: str | None = None,
    max_norm: float | None = None,
    max_excess: float | None = None,
    init: KernelModel | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    random_state: Any = 0,
    callback: Callable[[State], Any] | None = None,
    progress: bool | str = False,
) -> KernelModel:
    """Minimise ``E(f) = sum_i p_i V(f(x_i) + b, y_i) + reg |f|^2`` over models of n units.

    Time is linear in the rows, and memory beyond the data is O(n^2). E is convex in the weights,
    which are solved for; in the centres, the result is a local minimum.

    Parameters
    ----------
    X : array-like, sparse matrix, memory map or Dask array of shape (m, d)
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel
    reg : float, "auto" or array-like of shape (k,)
        With one for each output, the centres are placed at a mean reg, and then each output's
        weights are solved at its own. "auto" chooses reg, and does so again as the centres move: by
        the leave-one-out error under the square loss, and otherwise on held-out rows. Only the
        square loss takes 0 without ``max_norm``.
    n_units : int, optional
        The number of units, by default that of ``centers`` or ``init``. Chosen centres are distinct
        rows of X, so the model has fewer units if X has too few distinct rows.
    loss : str or Loss
        The loss V; see :mod:`rkhs_fast.losses`.
    sample_weight : array-like of shape (m,), optional
        The weights p are these divided by their sum.
    intercept : bool
        Whether to fit b, which is not penalised.
    trend : int or "auto"
        The degree of a polynomial that is not penalised. Above 0 it needs the square loss. "auto"
        follows ``intercept``, or gives a conditionally positive definite kernel what it needs.
    centers : str or array-like of shape (n, d)
        The initial centres, or how to choose them: "greedy", "pivoted", "kmeans", "uniform" or
        "auto". If ``n_units`` is more than are given, "auto" chooses the rest.
    move_centers : bool or "auto"
        "auto" moves them if the kernel is built in and the points are dense.
    learn_scale : bool, "matrix" or "auto"
        True learns the kernel's length scales too, keeping their shapes. "matrix" learns a linear
        map of the features, and the model's kernel is a :class:`Transformed`: from the identity,
        or from the matrix of a ``Transformed`` kernel, whose d x r shape it keeps. "auto" learns
        a scale for each feature or a matrix, whichever :func:`tune` chooses.
    search : str, optional
        Look for a better minimum by "restarts", "noisy", "anneal" or "genetic".
    max_norm : float, optional
        A bound on ``|f|``: Ivanov's problem with ``reg=0``, and Miller's otherwise.
    max_excess : float, optional
        Add units until E is proved to be within this of the exact model's. ``n_units`` is then
        a cap, and ``info.excess`` is the bound reached.
    init : KernelModel, optional
        A model whose centres are kept. Its E is never exceeded, unless rows are held out or
        reg changes.
    tol : float, optional
        Centres stop moving when ten iterations lower E by less than this share of it, by default
        1e-3; past 50 iterations the share grows in proportion to their number. E does not count
        the part of outliers that a robust loss ignores. With fixed centres, ``tol`` is the error
        in E as a share of it: by default about 1e-14, or 1e-7 for a loss with kinks.
    max_iter : int, optional
        The cap on one run of the optimizer. ``search`` and ``max_excess`` make several.
    max_time : float, optional
        A time limit in seconds, for which the fit plans. When time runs out it returns the best
        model so far, with the ``stop_reason`` "time". It is late by at most a tenth of the limit
        plus one pass over the rows. If there is no time for all the rows, it uses a sample of them,
        and then fewer units.
    random_state : int, numpy.random.Generator or None
        Seeds the choice of centres, the samples of rows and the search.
    callback : callable, optional
        Called with a :class:`State` after each iteration. A true result stops the fit.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Returns
    -------
    KernelModel
        The fitted model. Its ``info`` records the problem and how the fit ended.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` comes before ``tol``, or ``n_units`` before ``max_excess``.
    AccuracyWarning
        If rounding keeps the weights from their optimum.

    Notes
    -----
    When n d is at least m / 5, moving centres can fit the noise. ``learn_scale`` and
    ``reg="auto"`` are then validated on a fifth of the rows, held out until the last steps.
    ``certify`` and ``info.objective`` refer to the learned kernel, not the given one.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> X = np.linspace(-3, 3, 50)[:, None]
    >>> y = 2 * np.exp(-((X[:, 0] - 0.3) ** 2) / 2)
    >>> rf.fit_units(X, y, rf.Gaussian(), reg=1e-9, n_units=1).centers.round(4)
    array([[0.3]])
    """
    clock = as_clock(max_time)
    problem = as_problem(
        X,
        y,
        kernel,
        reg=one_reg(reg),
        loss=loss,
        sample_weight=sample_weight,
        intercept=intercept,
        trend=trend,
        max_norm=max_norm,
        needs_all=None if max_excess is None else "max_excess",
    )
    options = UnitOptions(n_units, centers, move_centers, learn_scale, search, max_excess)
    controls = Controls(tol, max_iter, random_state, callback, progress)
    return units_model(problem, reg, controls, clock, options, init)


def units_model(
    problem: Problem,
    reg: Any,
    controls: Controls,
    clock: Clock,
    options: UnitOptions,
    init: KernelModel | None = None,
) -> KernelModel:
    """`fit_units` for a validated problem. `reg` may hold one value for each output."""
    n_units, centers, move_centers, learn_scale, search, max_excess = options
    tol = controls.tol
    check_penalised(problem)
    regs = as_regs(reg, problem)
    if max_excess is not None:
        problem.rows.in_memory("max_excess")
        problem.loss._require_dual("max_excess, which is a certificate,")
        if regs is not None:
            raise ValueError("max_excess ties the outputs together, so reg must be one number")
        if not problem.trend.is_plain:
            raise ValueError(
                "max_excess takes no polynomial trend and no kernel that needs one. Pass n_units, "
                "and certify the model."
            )
        max_excess = as_number(max_excess, "max_excess", above=0)
    if problem.trend.needed and not problem.loss._quadratic:
        raise ValueError(
            'with n units, a conditionally positive definite kernel needs loss="square"'
        )
    start = _start(problem, centers, init)
    plan = UnitPlan(
        n_units=_count(n_units, start, problem, growing=max_excess is not None),
        selection=as_choice(centers, "centers", METHODS) if isinstance(centers, str) else "auto",
        move=_moves(move_centers, problem, start),
        learn=_learned(learn_scale),
        gain=GAIN if tol is None else as_number(tol, "tol", at_least=0),
        search=None if search is None else as_choice(search, "search", SEARCHES),
    )
    if plan.learn:
        _moves(True, problem, start, f"learn_scale={learn_scale!r}")
    if plan.search is not None and not plan.move:
        raise ValueError(f"search={search!r} moves the centres, but these are fixed")
    # Centres that have already moved to a minimum need no sweep, unless the size or kernel differs.
    if init is not None and init.info and init.info.converged and init.info.center_indices is None:
        plan = replace(plan, explore=plan.n_units > init.n_units or init.kernel != problem.kernel)

    def solve(problem: Problem, settings: Settings) -> Solution:
        if max_excess is None:
            return timed_units(problem, plan, settings, start)
        return grow_until_certified(timed_units, problem, plan, settings, start, max_excess)

    def fit(problem: Problem, clock: Clock) -> KernelModel:
        rival = None if init is None or plan.learn or problem.reg_is_open else start
        own = controls._replace(tol=None) if plan.descends else controls
        return run_solver(problem, solve, own, clock, rival=rival, moving=plan.descends)

    return fit(problem, clock) if regs is None else on_shared_centers(problem, regs, fit, clock)


def _learned(choice: Any) -> str | None:
    if isinstance(choice, str):
        return as_choice(choice, "learn_scale, if not True or False,", ["matrix", "auto"])
    return "scales" if as_flag(choice, "learn_scale") else None


def _start(problem: Problem, centers: Any, init: Any) -> Solution | None:
    start = as_start(init, problem)
    if isinstance(centers, str):
        if start is None or not len(start.weights):
            return None
        return start.but(center_indices=_rows_of(init, problem))
    if start is not None:
        raise ValueError("centers and init both give the first centres; pass only one of them")
    points = as_centers(centers, problem, fitting=True)
    weights = np.zeros((points.shape[0], problem.k))
    return problem.constant(points).but(centers=points, weights=weights)


def _rows_of(init: KernelModel, problem: Problem) -> Array | None:
    """The model's `center_indices`, if those rows of this problem are still its centres."""
    indices, rows = None if init.info is None else init.info.center_indices, problem.rows
    if indices is None or not isinstance(rows, Rows):
        return None
    if problem.counted is not None:
        indices = np.searchsorted(np.flatnonzero(problem.counted), indices)
    if indices.max() >= rows.shape[0]:
        return None
    _, group = distinct_rows(stack(rows.X[indices], init.centers))
    return indices if np.array_equal(group[: len(indices)], group[len(indices) :]) else None


def _count(n_units: Any, start: Solution | None, problem: Problem, *, growing: bool) -> int:
    """The number of units to fit. For a model that is `growing`, it is the cap on that number."""
    given = 0 if start is None else len(start.weights)
    if n_units is None:
        if not (given or growing):
            raise ValueError("pass n_units, or else max_excess, an array of centers, or init")
        return given + problem.rows.shape[0] if growing else given
    if (count := as_count(n_units, "n_units")) < given:
        raise ValueError(
            f"n_units is {count}, but {given} centres were given to start from; "
            "compress makes a model smaller"
        )
    return min(count, given + problem.rows.shape[0])


def _moves(
    choice: Any, problem: Problem, start: Solution | None, purpose: str = "move_centers=True"
) -> bool:
    """Whether the centres move. It raises an error if they are asked to, but cannot."""
    points = [problem.rows.X] if isinstance(problem.rows, Rows) else []
    points += [] if start is None else [start.centers]
    if isinstance(choice, str):
        as_choice(choice, "move_centers, if not True or False,", ["auto"])
        return (
            problem.kernel._differentiable
            and all(map(is_dense, points))
            and not problem.trend.needed
        )
    if as_flag(choice, "move_centers"):
        if problem.trend.needed:
            raise ValueError(f"{purpose} needs a kernel that is positive definite without a trend")
        problem.kernel._require_gradient(purpose, *points)
    return bool(choice)
