"""Keeping BLAS to one thread while our own threads call it.

BLAS's idle workers spin against ours, and its threaded Cholesky crashes on large matrices.
Most libraries have one limit for the process, so overlapping calls share it and the last to leave
restores it. MKL, and OpenBLAS over OpenMP, have one for each thread.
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

_BLAS = "rkhs_fast._native.blas"
#: The names under which builds of OpenBLAS export the function that describes them.
_CONFIG_FUNCTIONS = [
    f"{prefix}openblas_get_config{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_", "_64")
]
#: Every build of OpenBLAS has buffers for this many callers.
_FEWEST_BUFFERS = 50
#: A fork looks this often, this many seconds apart, for threads to exit. It must give up, because
#: the system reuses their numbers.
_LOOKS, _PAUSE = 1000, 0.001

_lock = threading.Condition()  # held over every call that reads or sets a limit, and over a fork
_holders: dict[object, tuple[int, _Limits]] = {}  # each with its thread, and that thread's limits
_found: list[int] = []
_threaded: set[int] = set()  # the threads that are inside `threaded_blas`
_ending: list[int] = []  # the system's numbers for the last few threads that left it
_forked = False  # OpenMP's threads can crash or hang in a forked child, so it starts none


@functools.cache
def _controls() -> Any:
    imported(_BLAS)  # which loads the library that the controller must find
    return imported("threadpoolctl")


@functools.cache
def libraries() -> list[Any]:
    controller = _controls().ThreadpoolController
    with _lock:  # the search holds a lock of the dynamic loader, which a child must not inherit
        return list(controller().select(user_api="blas").lib_controllers)


def most_threads() -> float:
    """The most threads that may call BLAS at once. Asking does not load it."""
    return _built_for() if _BLAS in sys.modules else _FEWEST_BUFFERS


@functools.cache
def _built_for() -> float:
    """The threads that OpenBLAS was built for. It has buffers for no more callers than that."""
    most = math.inf
    for library, name in itertools.product(libraries(), _CONFIG_FUNCTIONS):
        if describe := getattr(library.dynlib, name, None):
            describe.restype = ctypes.c_char_p
            if match := re.search(rb"MAX_THREADS=(\d+)", describe()):
                most = min(most, int(match[1]))
    return most


def _limited(*, by_thread: bool) -> list[Any]:
    def has_limit_by_thread(library: Any) -> bool:
        if library.internal_api == "openblas":
            return bool(library.threading_layer == "openmp")
        return bool(library.internal_api == "mkl")

    return [library for library in libraries() if has_limit_by_thread(library) == by_thread]


def _set(counts: list[int]) -> None:
    # threadpoolctl silently ignores all threads but the first that set a limit, until that claim
    # is cleared. Ours must work from any thread, and must leave no claim that silences the user's.
    _controls().OpenBLASController.clear_controlling_thread(force=True)
    for library, count in zip(_limited(by_thread=False), counts, strict=True):
        library.set_num_threads(count)
    _controls().OpenBLASController.clear_controlling_thread()


def limit_this_thread() -> None:
    """Set to one the limits that belong to the calling thread alone, once BLAS is loaded."""
    if _BLAS in sys.modules and (own := _limited(by_thread=True)):
        with _lock:
            for library in own:
                library.set_num_threads(1)


@contextmanager
def serial_blas() -> Iterator[None]:
    holder = object()
    own: _Limits = []
    _controls()  # before the lock, which a fork takes while it waits for imports
    try:
        with _lock:
            own = [(library, library.num_threads) for library in _limited(by_thread=True)]
            limit_this_thread()
            first = not _holders
            if first:
                _found[:] = [library.num_threads for library in _limited(by_thread=False)]
            _holders[holder] = threading.get_ident(), own
            if first:
                _set([1] * len(_found))
        yield
    finally:
        try:
            _release(holder, own)
        except KeyboardInterrupt:  # which would leave the whole process on one thread
            _release(holder, own)
            raise


def _release(holder: object, own: _Limits) -> None:
    with _lock:
        if _holders.keys() == {holder}:
            _set(_found)
        _holders.pop(holder, None)
        for library, count in own:
            library.set_num_threads(count)


@contextmanager
def threaded_blas(owner: int, most: int) -> Iterator[None]:
    """For one LAPACK call in a thread of its own, give BLAS back up to `most` of its threads.

    Nothing is given if any thread but `owner`, which waits for the call, is working too.
    """
    try:
        with _lock:
            if {thread for thread, _ in _holders.values()} == {owner}:
                _threaded.add(threading.get_ident())
                _set([min(count, most) for count in _found])
                _, outermost = next(iter(_holders.values()))
                for library, count in [] if _forked else outermost:
                    library.set_num_threads(min(count, most))
        yield
    finally:
        with _lock:
            _threaded.discard(threading.get_ident())
            _ending[:] = [*_ending[-7:], threading.get_native_id()]
            _lock.notify_all()
            if _holders:
                _set([1] * len(_found))


def _before_fork() -> None:
    """OpenBLAS ends its threads at a fork, and a call that was using them never returns."""
    _lock.acquire()
    _lock.wait_for(lambda: not _threaded)
    # MKL frees a thread's buffers under a lock, after Python has seen the thread end.
    for _ in range(_LOOKS):
        if not any(os.path.exists(f"/proc/self/task/{number}") for number in _ending):
            break
        time.sleep(_PAUSE)
    _ending.clear()


def _after_fork_in_child() -> None:
    global _lock, _forked
    _lock, _forked = threading.Condition(), True
    gone = [holder for holder, (thread, _) in _holders.items() if thread != threading.get_ident()]
    for holder in gone:
        del _holders[holder]
    if gone and not _holders:
        for library, count in zip(_limited(by_thread=False), _found, strict=True):
            try:
                # OpenBLAS's setter starts threads, under a lock that one now gone may have held.
                ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number").value = count
            except ValueError:
                library.set_num_threads(count)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _lock.release(),
        after_in_child=_after_fork_in_child,
    )
