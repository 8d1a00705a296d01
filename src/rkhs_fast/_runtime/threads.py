"""One pool of threads for all the library's loops.

Work is split by its shape alone and summed in a fixed order, so results do not depend on the
number of threads. The calling thread takes tasks too, and sees Ctrl-C between them.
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

from . import config
from .blas_limit import limit_this_thread, threaded_blas

Task = TypeVar("Task")
Sum = TypeVar("Sum")

# Costs count multiply-adds; a core does about 2e10 a second.
MIN_TASK, _MAX_TASK, _USUAL_TASKS = 1e7, 2e9, 32
#: Only a ceiling: the pool starts threads as they are asked for.
_POOL_SIZE = 1024
#: Seconds between looks for a failure, which does not notify.
_POLL = 0.05

_inside = threading.local()
_parts: ContextVar[int] = ContextVar("parts", default=1)
_LONG_CALL = "rkhs_fast long call"


def _reset_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_POOL_SIZE, thread_name_prefix="rkhs_fast")


_pool: ThreadPoolExecutor
_reset_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


@contextmanager
def one_of(parts: int) -> Iterator[None]:
    """For one of several pieces of work that run side by side, and so each need fewer tasks."""
    token = _parts.set(parts)
    try:
        yield
    finally:
        _parts.reset(token)


def split(
    length: int, cost: float, *, multiple: int = 1, least: int = 1, most: float = math.inf
) -> list[slice]:
    """Cut range(length), whose items each take `cost`, into tasks of `least` to `most` items."""
    total, usual = length * cost, _USUAL_TASKS / _parts.get()
    count = max(min(total / MIN_TASK, usual, length / least), total / _MAX_TASK, 1)
    count = 2 ** int(math.log2(count)) if count <= _USUAL_TASKS else count
    size = max(1, math.ceil(min(length / count, most)))
    return slices(length, size + -size % multiple)


def slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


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
            _inside.busy = True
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
            _inside.busy = False

    def _next(self) -> Any:
        try:
            index, task = self.tasks.pop()
        except IndexError:
            return None
        if self.needs:
            needed = set(self.needs(task))
            with self.changed:
                while not (self.failed or needed <= self.finished):
                    self.changed.wait(_POLL)
        return None if self.failed else (index, task)


def run(
    function: Callable[[Task], Sum],
    tasks: Sequence[Task],
    *,
    needs: Callable[[Task], Iterable[Task]] | None = None,
    parallel: bool = True,
) -> list[Sum]:
    """The results of `function` for the tasks. Each runs after the earlier tasks that it `needs`."""
    alone = len(tasks) < 2 or not parallel or getattr(_inside, "busy", False)
    helpers = 0 if alone else min(config.n_threads(), len(tasks)) - 1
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


def interruptibly(function: Callable[[], Sum], *, threaded: bool = False) -> Sum:
    """Wait for one long native call. Ctrl-C ends the wait, and the call runs out unseen.

    A `threaded` call may use BLAS's own threads. It always gets a new thread, so that the limits
    and the OpenMP team that belong to a thread end with the call.
    """
    main, caller = threading.main_thread(), threading.current_thread()
    if not main.is_alive() or (caller is not main and not threaded):  # no other sees Ctrl-C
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

    # Not in the pool, whose threads Python always waits for at exit.
    threading.Thread(target=work, name=_LONG_CALL, daemon=True).start()
    return future.result()


@atexit.register
def _finish_long_calls() -> None:
    """A normal exit unloads BLAS, so no call may be inside it. Death by Ctrl-C unloads nothing."""
    if hasattr(sys, "ps1") or not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in threading.enumerate():
            if thread.name == _LONG_CALL:
                thread.join()


def add(total: Any, term: Any) -> Any:
    """The sum of numbers, arrays or tuples of them, in which None is nothing. Reuses `total`."""
    if total is None:
        return term
    if isinstance(total, tuple):
        parts = map(add, total, term)
        return total._make(parts) if hasattr(total, "_make") else tuple(parts)
    total += term
    return total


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
