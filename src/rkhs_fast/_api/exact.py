"""`fit_exact`, which fits the exact minimiser of E, with a unit for each row that matters.

Depending on the loss, this is kernel ridge regression, kernel logistic regression or a support
vector machine, among others. The solvers are in `_solvers/exact`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._data import Problem, Solution, State
from .._data.validation import as_problem
from .._model import KernelModel
from .._runtime.clock import Clock
from .._runtime.scalars import as_choice
from .._selection.time_limit import timed_exact
from .._solvers.exact.solve import solvers_for
from ..kernels import Kernel
from ..losses import Loss
from .outputs import as_regs, each_output, one_reg
from .running import Controls, as_clock, as_start, check_penalised, run_solver, with_origin


def fit_exact(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: Any,
    loss: str | Loss = "square",
    sample_weight: Any = None,
    intercept: bool = False,
    trend: int | str = "auto",
    max_norm: float | None = None,
    solver: str = "auto",
    init: KernelModel | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    random_state: Any = 0,
    callback: Callable[[State], Any] | None = None,
    progress: bool | str = False,
) -> KernelModel:
    """Minimise ``E(f) = sum_i p_i V(f(x_i) + b, y_i) + reg |f|^2`` over the whole RKHS.

    The model has one unit for each row that matters to it, and is computed in float64.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (m, d)
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel
    reg : float, "auto" or array-like of shape (k,)
        "auto" is one number, chosen as :func:`tune` does. Outputs with a reg of their own are
        solved, and shown to a callback, in turn. Only the square loss takes 0 without ``max_norm``.
    loss : str or Loss
        The loss V; see :mod:`rkhs_fast.losses`.
    sample_weight : array-like of shape (m,), optional
        The weights p are these divided by their sum.
    intercept : bool
        Whether to fit b, which is not penalised. A ``Linear`` term of the kernel then gets an
        ``origin`` at the data if that is far from 0, which changes only b and the rounding.
    trend : int or "auto"
        The degree of a polynomial that is not penalised. Above 0 it needs the square loss. "auto"
        follows ``intercept``, or gives a conditionally positive definite kernel what it needs.
    max_norm : float, optional
        A bound on ``|f|``: Ivanov's problem with ``reg=0``, and Miller's otherwise.
    solver : str
        "auto" chooses by predicted time and available memory. Smooth losses also take
        "cholesky", which stores one triangle of K, and "cg", which never stores K. Losses with
        kinks take "dual".
    init : KernelModel, optional
        A model to start from. Only the units whose centres are rows of X are used.
    tol : float, optional
        The relative residual for the square loss (by default 1e-11). For the other losses, the
        duality gap relative to E (1e-12 if smooth, 1e-5 with kinks).
    max_iter : int, optional
        The cap on the solver's iterations.
    max_time : float, optional
        A time limit in seconds. If the exact model would be late, the result has fewer units, and
        its ``stop_reason`` is "time".
    random_state : int, numpy.random.Generator or None
        Seeds the preconditioner of "cg", and the sample of ``reg="auto"``.
    callback : callable, optional
        Called with a :class:`State` after each iteration. A true result stops the fit.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Returns
    -------
    KernelModel
        The fitted model. Its ``info`` records the problem and how the solver ended.

    Raises
    ------
    MemoryError
        Before allocating, if the solver would not fit.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` comes before ``tol``.
    AccuracyWarning
        If K is singular to working precision at this ``reg``.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> model = rf.fit_exact([[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0], rf.Gaussian(), reg=1e-9)
    >>> model.predict([[1.0], [2.0]]).round(4)
    array([1., 4.])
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
        needs_all="fit_exact",
    )
    controls = Controls(tol, max_iter, random_state, callback, progress)
    return exact_model(problem, reg, controls, clock, solver, init)


def exact_model(
    problem: Problem,
    reg: Any,
    controls: Controls,
    clock: Clock,
    solver: str = "auto",
    init: KernelModel | None = None,
) -> KernelModel:
    """`fit_exact` for a validated problem. `reg` may hold one value for each output."""
    check_penalised(problem)
    as_choice(solver, "solver", solvers_for(problem.loss))
    problem = with_origin(problem)
    start, regs = as_start(init, problem), as_regs(reg, problem)

    def fit(problem: Problem, start: Solution | None, clock: Clock) -> KernelModel:
        solve = partial(timed_exact, solver=solver, start=start)
        return run_solver(problem, solve, controls, clock, rival=start)

    if regs is None:
        return fit(problem, start, clock)
    return each_output(problem, regs, fit, start, clock)
