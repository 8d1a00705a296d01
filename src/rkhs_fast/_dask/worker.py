"""Sets up the work on one chunk, in whichever thread or process Dask runs it.

It limits the threads that the work uses, and corrects the row numbers in its error messages.
"""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from .._runtime import config, threads
from .._runtime.blas_limit import serial_blas

#: This matches the array and the row where an error message cites an entry, as in "X[3, 1]".
_ENTRY_IN_MESSAGE = re.compile(r"\b(X|y|sample_weight)\[(\d+)")


def _reset_lock() -> None:
    global _serial_lock
    _serial_lock = threading.RLock()


#: Work that is not thread-safe holds this lock, so that a process runs one chunk at a time.
_serial_lock: threading.RLock
_reset_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class Limits(NamedTuple):
    """The thread limits for one chunk's task.

    Dask already runs a task on each of its threads, so a task gets several threads only if there
    are fewer chunks than threads.
    """

    chunks: int
    n_threads: int
    thread_safe: bool

    @classmethod
    def for_chunks(cls, count: int, thread_safe: bool) -> "Limits":
        return cls(count, max(1, config.n_threads() // count), thread_safe)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            nullcontext() if self.thread_safe else _serial_lock,
            config.config_context(n_threads=1 if _on_cluster() else self.n_threads),
            threads.one_of(self.chunks),
            serial_blas(),
        ):
            yield


def _on_cluster() -> bool:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker() is not None
    return False


@contextmanager
def places_counted_from(first: int | None, index: int) -> Iterator[None]:
    """Make an error's "X[i, j]" point into the whole array.

    `first` is the chunk's first row. If that is unknown, the message names chunk `index` instead.
    """

    def moved(place: re.Match[str]) -> str:
        name, row = place[1], int(place[2])
        return f"{name}.blocks[{index}][{row}" if first is None else f"{name}[{first + row}"

    try:
        yield
    except (TypeError, ValueError) as error:
        if _ENTRY_IN_MESSAGE.search(str(error)):
            error.args = (_ENTRY_IN_MESSAGE.sub(moved, str(error)),)
        raise
