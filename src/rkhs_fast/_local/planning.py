"""What comes before a local fit: whether to make one, its records, its kernel and its plan."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._data import Monitor, Problem, Rows, Settings
from .._model import LocalModel
from .._native.types import Array
from .._runtime import memory, progress
from .._runtime.arrays import is_dense, is_lazy
from .._runtime.clock import Clock
from .._runtime.deferred import imported
from .._selection.records import Records, draw_records, has_labels
from .._selection.search import TUNING_TIME_SHARE, Choice, select_for_cells
from .._selection.trials import Request, SearchLog
from ..kernels import Kernel
from .fit import QUICK_PLAN, LocalPlan, solve_local

METHODS = "auto", "exact", "local"
#: By default a fit that chooses its own kernel is local from this many rows on.
_MIN_LOCAL_ROWS = 10_000
#: Sorting the rows and laying out cells cannot be cut short. So a fit under a time limit takes only
#: as many rows as hold this many entries of X and y for each second, where a row counts as more.
_ENTRIES_PER_SECOND = 2e6
_ENTRIES_PER_ROW = 32
#: However short the time, it takes this many rows.
_MIN_ROWS = 512
#: The records are sorted and compared in this many copies of X and y.
_COPIES = 6


def is_local(method: str, m: int) -> bool:
    """Whether a fit of m rows is local. "auto" is only for a fit that chooses its own kernel."""
    return method == "local" or (method == "auto" and m >= _MIN_LOCAL_ROWS)


def default_method(X: Any) -> str:
    """What "auto" means for a fit that chooses its kernel. It stays "auto" for rows in memory.

    Counting a Dask frame's rows would take a pass over them, so they are taken to be many.
    """
    if not is_lazy(X):
        return "auto"
    return "exact" if isinstance(m := X.shape[0], int) and m < _MIN_LOCAL_ROWS else "local"


def all_records(
    problem: Problem,
    kernel: Kernel | None,
    clock: Clock,
    rng: np.random.Generator,
    groups: Array | None = None,
) -> Records:
    """The records of all the rows, or of as many as there is time for. `kernel` is the caller's."""
    progress.current().stage("sorting the rows")
    rows, (m, d) = problem.rows, problem.rows.shape
    width = problem.k + (d if not isinstance(rows, Rows) or is_dense(rows.X) else rows.X.nnz / m)
    count = int(
        np.clip(_ENTRIES_PER_SECOND * clock.left / (width + _ENTRIES_PER_ROW), _MIN_ROWS, 2**62)
    )
    clock.cut_short |= count < m
    count = min(count, m)
    memory.require(
        int(8 * _COPIES * count * width),
        f"a local model, which holds all its {count} rows,",
        "Fit a model of n_units, whose memory does not grow with the rows.",
    )
    return draw_records(rows, count, rng, kernel, labels=has_labels(problem), groups=groups, scan=1)


def plan_for(
    problem: Problem, n_units: int | None = None, cell_size: int | None = None
) -> LocalPlan:
    plan = LocalPlan(n_units, cell_size)
    if isinstance(problem.rows, Rows):
        return plan
    return plan._replace(solver=imported("rkhs_fast._local.workers").solve_on_workers)


def select_locally(
    records: Records, request: Request, rng: np.random.Generator, clock: Clock
) -> Choice:
    """`select_for_cells`, in its share of the time left."""
    log = SearchLog(Clock(TUNING_TIME_SHARE * clock.left))
    choice = select_for_cells(records, replace(request, quick_fit=_quick_fit), rng, log)
    clock.cut_short |= log.clock.cut_short
    return choice


def _quick_fit(problem: Problem, clock: Clock) -> LocalModel:
    settings = Settings(np.random.default_rng(0), Monitor(problem), clock=clock)
    records = all_records(problem, problem.kernel, Clock(), settings.rng)
    return solve_local(problem, records, problem.reg, QUICK_PLAN, settings)[0]
