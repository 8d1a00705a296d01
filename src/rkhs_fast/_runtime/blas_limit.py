"""Keeps BLAS to one thread while the library's own threads call it.

BLAS's idle workers spin and compete with our threads, and its threaded Cholesky crashes on large
matrices. Most BLAS libraries have one thread limit for the whole process, so overlapping calls
share it and the last call to finish restores it. MKL, and OpenBLAS built with OpenMP, have a
separate limit for each thread.
"""

import ctypes
import functools
import itertools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .deferred import imported

_Limits = list[tuple[Any, int]]

_BLAS_MODULE = "rkhs_fast._native.blas"
#: The names under which builds of OpenBLAS export the function that describes them.
_CONFIG_FUNCTIONS = [
    f"{prefix}openblas_get_config{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_", "_64")
]
#: Every build of OpenBLAS has buffers for this many callers.
_MIN_BUFFERS = 50
#: Before a fork, we check at most this many times whether threads have exited. The wait must be
#: bounded, because the system reuses thread ids.
_MAX_EXIT_CHECKS = 1000
_EXIT_CHECK_SECONDS = 0.001

#: This lock is held over every call that reads or sets a limit, and over a fork.
_lock = threading.Condition()
#: Each open `serial_blas` block has an entry: its thread, and that thread's own earlier limits.
_holders: dict[object, tuple[int, _Limits]] = {}
#: The process-wide limits had these values before the first open block began.
_original_limits: list[int] = []
#: These threads are inside `threaded_blas`.
_threaded: set[int] = set()
#: These are the system's ids of the last few threads that left `threaded_blas`.
_exiting_threads: list[int] = []
#: OpenMP's threads can crash or hang in a forked child, so a child never starts any.
_forked = False


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread inside the block. Blocks may nest, and overlap between threads."""
    holder = object()
    own: _Limits = []
    # Import before taking the lock, because a fork holds the lock while it waits for imports.
    _threadpoolctl()
    try:
        with _lock:
            own = [
                (library, library.num_threads) for library in _libraries_with_limit(by_thread=True)
            ]
            limit_this_thread()
            first = not _holders
            if first:
                _original_limits[:] = [
                    library.num_threads for library in _libraries_with_limit(by_thread=False)
                ]
            _holders[holder] = threading.get_ident(), own
            if first:
                _set_process_limits([1] * len(_original_limits))
        yield
    finally:
        try:
            _release(holder, own)
        except KeyboardInterrupt:  # an unfinished release would leave BLAS on one thread
            _release(holder, own)
            raise


@contextmanager
def threaded_blas(owner: int, max_threads: int) -> Iterator[None]:
    """Give BLAS back up to `max_threads` threads, for one LAPACK call in a thread of its own.

    `owner` is the thread that waits for the call. BLAS stays serial if any other thread is inside
    `serial_blas` too.
    """
    try:
        with _lock:
            if {thread for thread, _ in _holders.values()} == {owner}:
                _threaded.add(threading.get_ident())
                _set_process_limits([min(count, max_threads) for count in _original_limits])
                _, outermost = next(iter(_holders.values()))
                for library, count in [] if _forked else outermost:
                    library.set_num_threads(min(count, max_threads))
        yield
    finally:
        with _lock:
            _threaded.discard(threading.get_ident())
            _exiting_threads[:] = [*_exiting_threads[-7:], threading.get_native_id()]
            _lock.notify_all()
            if _holders:
                _set_process_limits([1] * len(_original_limits))


def limit_this_thread() -> None:
    """Set to one the limits that belong to the calling thread alone, once BLAS is loaded."""
    if _BLAS_MODULE in sys.modules and (own := _libraries_with_limit(by_thread=True)):
        with _lock:
            for library in own:
                library.set_num_threads(1)


def max_threads() -> float:
    """The largest number of threads that may call BLAS at once. Asking does not load BLAS."""
    return _openblas_max_threads() if _BLAS_MODULE in sys.modules else _MIN_BUFFERS


@functools.cache
def libraries() -> list[Any]:
    """The threadpoolctl controller of each BLAS library that is loaded."""
    controller = _threadpoolctl().ThreadpoolController
    with _lock:  # the search holds a lock of the dynamic loader, which a child must not inherit
        return list(controller().select(user_api="blas").lib_controllers)


def _release(holder: object, own: _Limits) -> None:
    with _lock:
        if _holders.keys() == {holder}:
            _set_process_limits(_original_limits)
        _holders.pop(holder, None)
        for library, count in own:
            library.set_num_threads(count)


@functools.cache
def _threadpoolctl() -> Any:
    imported(_BLAS_MODULE)  # this loads the library that the controller must find
    return imported("threadpoolctl")


@functools.cache
def _openblas_max_threads() -> float:
    """The number of threads that OpenBLAS was built for. It has no buffers for further callers."""
    limit = math.inf
    for library, name in itertools.product(libraries(), _CONFIG_FUNCTIONS):
        if describe := getattr(library.dynlib, name, None):
            describe.restype = ctypes.c_char_p
            if match := re.search(rb"MAX_THREADS=(\d+)", describe()):
                limit = min(limit, int(match[1]))
    return limit


def _libraries_with_limit(*, by_thread: bool) -> list[Any]:
    """The libraries that have a limit for each thread, or else those with one for the process."""

    def has_limit_by_thread(library: Any) -> bool:
        if library.internal_api == "openblas":
            return bool(library.threading_layer == "openmp")
        return bool(library.internal_api == "mkl")

    return [library for library in libraries() if has_limit_by_thread(library) == by_thread]


def _set_process_limits(counts: list[int]) -> None:
    # threadpoolctl silently ignores all threads but the first that set a limit, until that claim
    # is cleared. Ours must work from any thread, and must leave no claim that silences the user's.
    _threadpoolctl().OpenBLASController.clear_controlling_thread(force=True)
    for library, count in zip(_libraries_with_limit(by_thread=False), counts, strict=True):
        library.set_num_threads(count)
    _threadpoolctl().OpenBLASController.clear_controlling_thread()


def _before_fork() -> None:
    """Wait for threaded calls. OpenBLAS ends its threads at a fork, so such a call would hang."""
    _lock.acquire()
    _lock.wait_for(lambda: not _threaded)
    # MKL frees a thread's buffers under a lock, after Python has seen the thread end.
    for _ in range(_MAX_EXIT_CHECKS):
        if not any(os.path.exists(f"/proc/self/task/{number}") for number in _exiting_threads):
            break
        time.sleep(_EXIT_CHECK_SECONDS)
    _exiting_threads.clear()


def _after_fork_in_child() -> None:
    global _lock, _forked
    _lock, _forked = threading.Condition(), True
    gone = [holder for holder, (thread, _) in _holders.items() if thread != threading.get_ident()]
    for holder in gone:
        del _holders[holder]
    if gone and not _holders:
        for library, count in zip(
            _libraries_with_limit(by_thread=False), _original_limits, strict=True
        ):
            try:
                # OpenBLAS's setter starts threads, under a lock that a thread of the parent may
                # have held at the fork.
                ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = count
            except ValueError:
                library.set_num_threads(count)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _lock.release(),
        after_in_child=_after_fork_in_child,
    )
