"""Runs all the library's parallel loops on one pool of threads.

Work is split by its shape alone and summed in a fixed order, so results do not depend on the number
of threads. The calling thread takes tasks too, and sees Ctrl-C between them.
"""

import atexit
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from . import config, progress
from .blas_limit import limit_this_thread, threaded_blas

Task = TypeVar("Task")
Sum = TypeVar("Sum")

#: A task should cost at least this many multiply-adds. A core does about 2e10 a second.
MIN_TASK = 1e7
#: A task should cost at most this many multiply-adds.
_MAX_TASK = 2e9
#: Work is split into this many tasks, where the bounds on a task's cost allow it.
_USUAL_TASKS = 32
#: A loop of this many tasks may be long, so it moves the progress bar.
_MIN_REPORTED_TASKS = _USUAL_TASKS
#: This is only a ceiling, because the pool starts threads as they are needed.
_MAX_POOL_SIZE = 1024
#: A waiting thread checks this often whether a task has failed, because a failure does not wake it.
_POLL_SECONDS = 0.05
#: The threads that `interruptibly` starts have this name.
_LONG_CALL_NAME = "rkhs_fast long call"

#: Its attribute `busy` is true while the thread runs tasks, so that nested loops run serially.
_thread_state = threading.local()
#: The number of pieces of work that run side by side, which `one_of` sets.
_parts: ContextVar[int] = ContextVar("parts", default=1)


def _reset_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MAX_POOL_SIZE, thread_name_prefix="rkhs_fast")


_pool: ThreadPoolExecutor
_reset_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


def run(
    function: Callable[[Task], Sum],
    tasks: Sequence[Task],
    *,
    needs: Callable[[Task], Iterable[Task]] | None = None,
    parallel: bool = True,
) -> list[Sum]:
    """The result of `function` for each task, in order.

    A task starts only after those in `needs(task)` have finished. They must come earlier in
    `tasks`.
    """
    alone = len(tasks) < 2 or not parallel or getattr(_thread_state, "busy", False)
    helpers = 0 if alone else min(config.n_threads(), len(tasks)) - 1
    if len(tasks) >= _MIN_REPORTED_TASKS and not getattr(_thread_state, "busy", False):
        function = progress.counted(function, len(tasks))
    if not helpers:
        return [function(task) for task in tasks]
    job = _Job(function, tasks, needs)
    try:
        # Once the main thread has ended, or no more threads can start, the caller does it all.
        with suppress(RuntimeError):
            for _ in range(helpers):
                _pool.submit(copy_context().run, job.help)  # nested work is split alike
        job.work()
    except BaseException:
        job.failed = True
        raise
    finally:
        with job.changed:
            job.changed.wait_for(lambda: not job.helpers)
    if job.errors:
        raise job.errors[0]
    return job.results


def add_up(function: Callable[[Task], Sum], tasks: Sequence[Task], *, parallel: bool = True) -> Sum:
    """The sum of `function` over at least one task, added in the tasks' order."""
    if len(tasks) == 1:
        return function(tasks[0])
    waiting: dict[int, Sum] = {}
    lock = threading.Lock()
    total: Any = None
    added = 0

    def compute(index: int) -> None:
        nonlocal total, added
        waiting[index] = function(tasks[index])
        with lock:
            while added in waiting:
                total = add(total, waiting.pop(added))
                added += 1

    run(compute, range(len(tasks)), parallel=parallel)
    result: Sum = total
    return result


def add(total: Any, term: Any) -> Any:
    """Add numbers, arrays or tuples of them, in place where possible. `total` may be None."""
    if total is None:
        return term
    if isinstance(total, tuple):
        parts = map(add, total, term)
        return total._make(parts) if hasattr(total, "_make") else tuple(parts)
    total += term
    return total


def split(
    length: int, cost: float, *, multiple: int = 1, least: int = 1, most: float = math.inf
) -> list[slice]:
    """Cut range(length) into tasks of about `least` to `most` items.

    Each item costs `cost` multiply-adds. The size of a task is rounded up to a `multiple`.
    """
    total = length * cost
    usual = _USUAL_TASKS / _parts.get()
    count = max(min(total / MIN_TASK, usual, length / least), total / _MAX_TASK, 1)
    count = 2 ** int(math.log2(count)) if count <= _USUAL_TASKS else count
    size = max(1, math.ceil(min(length / count, most)))
    return slices(length, size + -size % multiple)


def slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


@contextmanager
def one_of(parts: int) -> Iterator[None]:
    """Mark the block as one of `parts` that run side by side, so `split` makes fewer tasks."""
    token = _parts.set(parts)
    try:
        yield
    finally:
        _parts.reset(token)


def interruptibly(function: Callable[[], Sum], *, threaded: bool = False) -> Sum:
    """Make one long native call in another thread, so that Ctrl-C can end the wait for it.

    An interrupted call runs to its end in the background. A `threaded` call may use BLAS's own
    threads. It always gets a new thread, so that the limits and the OpenMP team that belong to a
    thread end with the call.
    """
    main, caller = threading.main_thread(), threading.current_thread()
    # Only the main thread receives Ctrl-C.
    if not main.is_alive() or (caller is not main and not threaded):
        return function()
    future: Future[Sum] = Future()
    limits = threaded_blas(threading.get_ident(), config.n_threads()) if threaded else nullcontext()

    def work() -> None:
        try:
            limit_this_thread()
            with limits:
                result = function()
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    # The pool will not do, because Python always waits for a pool's threads at exit.
    threading.Thread(target=work, name=_LONG_CALL_NAME, daemon=True).start()
    return future.result()


@atexit.register
def _finish_long_calls() -> None:
    """Wait for interrupted calls, because a normal exit unloads the BLAS that they are using.

    A process that dies of Ctrl-C unloads nothing, so it need not wait.
    """
    if hasattr(sys, "ps1") or not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in threading.enumerate():
            if thread.name == _LONG_CALL_NAME:
                thread.join()


class _Job:
    """Tasks handed out in order to whichever thread asks."""

    def __init__(
        self,
        function: Callable[[Any], object],
        tasks: Sequence[Any],
        needs: Callable[[Any], Iterable[Any]] | None,
    ) -> None:
        self.function, self.needs = function, needs
        self.tasks = list(enumerate(tasks))[::-1]
        self.results: list[Any] = [None] * len(tasks)
        self.finished: set[Any] = set()
        self.changed = threading.Condition(threading.Lock())
        self.failed = False
        self.helpers = 0
        self.errors: list[BaseException] = []

    def help(self) -> None:
        """Work in a thread of the pool. A helper that starts late finds nothing to do."""
        with self.changed:
            self.helpers += 1
        try:
            limit_this_thread()  # each time, because BLAS may be loaded after the thread starts
            self.work()
        except BaseException as error:
            self.errors.append(error)
        finally:
            with self.changed:
                self.helpers -= 1
                self.changed.notify_all()

    def work(self) -> None:
        try:
            _thread_state.busy = True
            while (numbered := self._next()) is not None:
                index, task = numbered
                self.results[index] = self.function(task)
                if self.needs:
                    with self.changed:
                        self.finished.add(task)
                        self.changed.notify_all()
        except BaseException:
            self.failed = True
            raise
        finally:
            _thread_state.busy = False

    def _next(self) -> Any:
        try:
            index, task = self.tasks.pop()
        except IndexError:
            return None
        if self.needs:
            needed = set(self.needs(task))
            with self.changed:
                while not (self.failed or needed <= self.finished):
                    self.changed.wait(_POLL_SECONDS)
        return None if self.failed else (index, task)
