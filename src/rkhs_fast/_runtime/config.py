"""The caller's limits on threads and memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from . import blas_limit, cgroups
from .scalars import as_count, as_number

_threads: ContextVar[int | None] = ContextVar("n_threads", default=None)
_memory: ContextVar[float | None] = ContextVar("max_memory", default=None)


@contextmanager
def config_context(n_threads: int | None = None, max_memory: float | None = None) -> Iterator[None]:
    """Limit the threads and memory of the calls that this thread makes inside a ``with`` block.

    Parameters
    ----------
    n_threads : int, optional
        The number of threads. By default it is the number of CPUs that the process may run on, or
        its container's CPU quota or ``OMP_NUM_THREADS`` if that is less. It is never more than
        the BLAS was built for.
    max_memory : float, optional
        Bytes that one call may allocate. By default, what the system has available.

    Yields
    ------
    None
        The earlier limits are restored when the block ends.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> with rf.config_context(n_threads=1, max_memory=2e9):
    ...     K = rf.gram(rf.Gaussian(), [[0.0], [1.0]])
    """
    threads = _threads.get() if n_threads is None else as_count(n_threads, "n_threads")
    memory = _memory.get() if max_memory is None else as_number(max_memory, "max_memory", above=0)
    threads_token, memory_token = _threads.set(threads), _memory.set(memory)
    try:
        yield
    finally:
        _threads.reset(threads_token)
        _memory.reset(memory_token)


def n_threads() -> int:
    return int(min(_threads.get() or _default_threads(), blas_limit.max_threads()))


def _default_threads() -> float:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, cgroups.cpu_quota(), (int(limit) or cpus) if limit.isdecimal() else cpus)


def max_memory() -> float | None:
    return _memory.get()
