"""Solves a local model's cells on Dask's workers. Each task carries only its own cells' points."""

import uuid

import numpy as np
from dask.base import compute
from dask.delayed import delayed

from .._dask.passes import pool_size
from .._dask.worker import Limits
from .._model.cells import Cells, CellSolution
from .._native.types import Array
from .._runtime import progress, threads
from .._runtime.clock import Clock
from .fit import solve_in_threads

#: A task has cells of about this many members in all.
_MEMBERS_PER_TASK = 1 << 13
#: This many tasks are sent at a time, which bounds the memory and lets a time limit end the work.
_TASKS_PER_WAVE = 64


def solve_on_workers(
    cells: Cells, noise: Array, y: Array, held: Array, clock: Clock
) -> CellSolution:
    """`solve_in_threads`, with the scheduler that is in force."""
    found = CellSolution.zeros(len(cells.members), held[-1], y.shape[1])
    parts = threads.slices(len(cells), -(-_MEMBERS_PER_TASK * len(cells) // len(cells.members)))
    limits = Limits.for_chunks(len(parts), cells.kernel._thread_safe)
    for wave in threads.slices(len(parts), _TASKS_PER_WAVE):
        if clock.is_up():
            break
        tasks = []
        for some in parts[wave]:
            (own, used), ends = cells.part(some), held[some.start : some.stop + 1]
            task = _Task(limits, own, noise[used], y[used], ends - ends[0])
            tasks.append(delayed(task, name=f"rkhs_cells-{uuid.uuid4().hex}")())
        for some, solution in zip(parts[wave], compute(*tasks, **pool_size()), strict=True):
            last = slice(held[some.start], held[some.stop])
            found.weights[cells.starts[some.start] : cells.starts[some.stop]] = solution.weights
            found.predictions[last], found.variances[last] = solution[1:]
        progress.current().draw(wave.stop / len(parts))
    return found


class _Task:
    """A plain object, which Dask does not search for other tasks."""

    __name__ = "rkhs_cells"

    def __init__(self, limits: Limits, cells: Cells, *arrays: Array) -> None:
        self._limits, self._cells, self._arrays = limits, cells, arrays

    def __call__(self) -> CellSolution:
        noise, y, held = map(np.ascontiguousarray, self._arrays)
        with self._limits.applied():
            return solve_in_threads(self._cells, noise, y, held, Clock())
