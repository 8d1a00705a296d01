"""`tune`, which validates its arguments and runs the search for a kernel and reg."""

from typing import Any

from .._data import Problem
from .._data.problem import UNCHOSEN_REG
from .._data.validation import as_group_numbers, as_problem
from .._native.types import Array
from .._runtime.progress import Progress
from .._runtime.scalars import as_count, as_generator
from .._selection.search import select_model
from .._selection.trials import Request, SearchLog, Tuning
from ..kernels import Gaussian, Kernel
from ..losses import Loss
from .outputs import as_regs, one_reg
from .running import as_clock


def tune(
    X: Any,
    y: Any,
    kernel: Kernel | None = None,
    *,
    reg: Any = "auto",
    loss: str | Loss = "square",
    sample_weight: Any = None,
    intercept: bool = True,
    n_units: int | None = None,
    groups: Any = None,
    max_time: float | None = None,
    random_state: Any = 0,
    progress: bool | str = False,
) -> Tuning:
    """Choose a kernel and ``reg`` by the loss on left-out rows.

    The search sees at most 8192 rows, so its time is bounded. The chosen kernel takes the
    features as they are: the predictions do not depend on the units or the origin of a feature or
    an output.

    Parameters
    ----------
    X : array-like, sparse matrix, memory map or Dask array of shape (m, d)
    y : array-like of shape (m,) or (m, k)
    kernel : Kernel, optional
        A kernel that is given is kept, and only ``reg`` is chosen.
    reg : "auto", float or array-like of shape (k,)
        A ``reg`` that is given is kept. "auto" gives one for each output if they need that.
    loss : str or Loss
        The loss of the fit that will follow, as :func:`fit_exact` takes it.
    sample_weight : array-like of shape (m,), optional
        The rows' weights in the fit that will follow.
    intercept : bool
        Whether the fit that will follow has an intercept.
    n_units : int, optional
        The size of a :func:`fit_units` model to choose for. The kernel then has no cusp, and is
        wide enough for so few centres.
    groups : array-like of shape (m,), optional
        Rows with the same label are left out together, so the score is that of new groups.
    max_time : float, optional
        A time limit in seconds, after which the best choice so far is returned.
    random_state : int, numpy.random.Generator or None
        Seeds the sample of the rows.
    progress : bool or "auto"
        Whether to show a progress bar. "auto" shows one for a long fit in a terminal or a notebook.

    Returns
    -------
    Tuning
        The chosen ``kernel`` and ``reg``, with their score and all the trials.

    Examples
    --------
    >>> import numpy as np
    >>> import rkhs_fast as rf
    >>> X = np.linspace(0, 6000, 40)[:, None]
    >>> y = 50 + np.sin(X[:, 0] / 1000)
    >>> best = rf.tune(X, y)
    >>> rf.fit_exact(X, y, best.kernel, reg=best.reg, intercept=True).predict([[1570.8]]).round(2)
    array([51.])
    """
    clock = as_clock(max_time)
    n_units = None if n_units is None else as_count(n_units, "n_units")
    rng, bar, single_reg = as_generator(random_state), Progress(progress), one_reg(reg)
    problem = as_problem(
        X,
        y,
        Gaussian() if kernel is None else kernel,
        reg=single_reg,
        loss=loss,
        sample_weight=sample_weight,
        intercept=intercept,
    )
    fixed: Any = as_regs(reg, problem)
    if fixed is None and single_reg is not UNCHOSEN_REG:
        fixed = problem.reg
    request = Request.of(problem, kernel, fixed, n_units=n_units)
    labels = as_groups(groups, problem)
    with bar:
        return select_model(problem, request, rng, SearchLog(clock), labels).tuning


def as_groups(groups: Any, problem: Problem) -> Array | None:
    """Validate the group labels, and number them: one integer for each of the problem's rows."""
    if groups is None:
        return None
    m = problem.rows.shape[0] if problem.counted is None else len(problem.counted)
    return as_group_numbers(groups, m, problem.counted)
