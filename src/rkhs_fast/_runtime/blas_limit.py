"""Keeping BLAS to one thread while our own threads call it.

BLAS's idle workers spin against ours, and its threaded Cholesky crashes on large matrices.
The limit is process-wide, so overlapping calls share one and the last to leave restores it.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from .._native import blas  # noqa: F401  (loads the library that the controller must find)
from . import config

_lock = threading.RLock()
_holders: dict[object, int] = {}  # each with the thread that it belongs to
_found: list[int] = []


@functools.cache
def libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set(counts: list[int]) -> None:
    for library, count in zip(libraries(), counts, strict=True):
        library.set_num_threads(count)


@contextmanager
def serial_blas() -> Iterator[None]:
    holder = object()
    try:
        with _lock:
            first = not _holders
            if first:
                _found[:] = [library.num_threads for library in libraries()]
            _holders[holder] = threading.get_ident()
            if first:
                _set([1] * len(_found))
        yield
    finally:
        with _lock:
            if _holders.pop(holder, None) is not None and not _holders:
                _set(_found)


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
