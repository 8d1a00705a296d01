"""Keeping BLAS to one thread while our own threads call it.

BLAS's idle workers spin against ours, and its threaded Cholesky crashes on large matrices.
Most libraries have one limit for the process, so overlapping calls share it and the last to leave
restores it. MKL, and OpenBLAS over OpenMP, have one for each thread.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from .._native import blas  # noqa: F401  (loads the library that the controller must find)
from . import config

_lock = threading.RLock()
_holders: dict[object, int] = {}  # each with the thread that it belongs to
_found: list[int] = []


@functools.cache
def libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _limited(*, by_thread: bool) -> list[Any]:
    def has_limit_by_thread(library: Any) -> bool:
        if library.internal_api == "openblas":
            return bool(library.threading_layer == "openmp")
        return bool(library.internal_api == "mkl")

    return [library for library in libraries() if has_limit_by_thread(library) == by_thread]


def _set(counts: list[int]) -> None:
    # threadpoolctl silently ignores all threads but the first that set a limit, until that claim
    # is cleared. Ours must work from any thread, and must leave no claim that silences the user's.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, count in zip(_limited(by_thread=False), counts, strict=True):
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


def limit_this_thread() -> None:
    """Set to one the limits that belong to the calling thread alone."""
    for library in _limited(by_thread=True):
        library.set_num_threads(1)


@contextmanager
def serial_blas() -> Iterator[None]:
    holder = object()
    own = [(library, library.num_threads) for library in _limited(by_thread=True)]
    try:
        limit_this_thread()
        with _lock:
            first = not _holders
            if first:
                _found[:] = [library.num_threads for library in _limited(by_thread=False)]
            _holders[holder] = threading.get_ident()
            if first:
                _set([1] * len(_found))
        yield
    finally:
        try:
            _release(holder, own)
        except KeyboardInterrupt:  # which would leave the whole process on one thread
            _release(holder, own)
            raise


def _release(holder: object, own: list[tuple[Any, int]]) -> None:
    with _lock:
        if _holders.keys() == {holder}:
            _set(_found)
        _holders.pop(holder, None)
    for library, count in own:
        library.set_num_threads(count)


@contextmanager
def threaded_blas() -> Iterator[None]:
    """Give BLAS its threads back for one LAPACK call, unless another thread is working too."""
    try:
        with _lock:
            if set(_holders.values()) == {threading.get_ident()}:
                _set([min(count, config.n_threads()) for count in _found])
        yield
    finally:
        with _lock:
            if _holders:
                _set([1] * len(_found))


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    gone = [holder for holder, thread in _holders.items() if thread != threading.get_ident()]
    for holder in gone:
        del _holders[holder]
    if gone and not _holders:
        _set(_found)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
