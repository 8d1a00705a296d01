"""`fit_local`, which validates its arguments and fits a local model. The fit is in `_local`."""

from typing import Any

from .._data import Monitor, Settings
from .._data.validation import as_problem
from .._local.fit import solve_local
from .._local.planning import all_records, plan_for, select_locally
from .._model import LocalModel
from .._runtime.blas_limit import serial_blas
from .._runtime.progress import Progress
from .._runtime.scalars import as_choice, as_count, as_generator
from .._selection.trials import Request
from ..kernels import Kernel
from ..losses import Loss
from .outputs import as_regs, one_reg
from .running import as_clock, check_penalised


def fit_local(
    X: Any,
    y: Any,
    kernel: Kernel,
    *,
    reg: Any,
    loss: str | Loss = "square",
    sample_weight: Any = None,
    intercept: bool = True,
    trend: int | str = "auto",
    n_units: int | str = "auto",
    cell_size: int | str = "auto",
    max_time: float | None = None,
    random_state: Any = 0,
    progress: bool | str = "auto",
) -> LocalModel:
    """Approximate :func:`fit_exact` in time and memory that are linear in the rows.

    A coarse model of fixed centres is fitted to all the rows. Exact models of its residuals are
    then fitted on small overlapping cells, and blended continuously. Some rows are held out to
    choose the size of the cells and their share in the result, and then join the cells too.

    Parameters
    ----------
    X : array-like, sparse matrix, memory map or Dask collection of shape (m, d)
        The model holds the rows, so they must fit in memory. For a Dask X, the cells are solved on
        the workers.
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel
    reg : float, "auto" or array-like of shape (k,)
        As in :func:`fit_exact`. "auto" is one number, chosen at the rows' real density.
    loss : str or Loss
        The loss V; see :mod:`rkhs_fast.losses`.
    sample_weight : array-like of shape (m,), optional
        The weights p are these divided by their sum.
    intercept : bool
        Whether the coarse model has a constant term, which is not penalised.
    trend : int or "auto"
        The degree of a polynomial that is not penalised. Above 0 it needs the square loss. "auto"
        follows ``intercept``, or gives a conditionally positive definite kernel what it needs.
    n_units : int or "auto"
        The number of units in the coarse model. "auto" is at most 1024.
    cell_size : int or "auto"
        The number of distinct rows for each cell. A cell holds about three times as many, and the
        time for each row grows as the square of this. "auto" is 64, 128 or 256.
    max_time : float, optional
        A time limit in seconds. If it binds, the fit uses fewer rows, units or cells, and its
        ``stop_reason`` is "time".
    random_state : int, numpy.random.Generator or None
        Seeds the centres, the cells and the rows that are held out.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Returns
    -------
    LocalModel

    Raises
    ------
    MemoryError
        Before allocating, if the model would not fit.

    Examples
    --------
    >>> import numpy as np
    >>> import rkhs_fast as rf
    >>> X = np.random.default_rng(0).uniform(0, 100, (20000, 2))
    >>> y = np.sin(X[:, 0]) * np.cos(X[:, 1])
    >>> model = rf.fit_local(X, y, rf.Gaussian(2.0), reg=1e-12)
    >>> model.predict([[16.5 * np.pi, 16 * np.pi]]).round(2)
    array([1.])
    """
    clock, rng = as_clock(max_time), as_generator(random_state)
    sizes = _as_size(n_units, "n_units"), _as_size(cell_size, "cell_size")
    with Progress(progress), serial_blas():
        options = {"loss": loss, "sample_weight": sample_weight, "intercept": intercept}
        problem = as_problem(X, y, kernel, reg=one_reg(reg), trend=trend, **options)
        check_penalised(problem)
        chosen = as_regs(reg, problem) if problem.reg_is_open else problem.reg
        records = all_records(problem, kernel := problem.kernel, clock, rng)
        if chosen is None:
            request = Request.of(problem, kernel, None, own_regs=False)
            chosen = select_locally(records, request, rng, clock).tuning.reg
        settings = Settings(rng, Monitor(problem), clock=clock)
        return solve_local(problem, records, chosen, plan_for(problem, *sizes), settings)[0]


def _as_size(value: Any, name: str) -> int | None:
    if isinstance(value, str):
        as_choice(value, f"{name}, if not a number,", ["auto"])
        return None
    return as_count(value, name)
