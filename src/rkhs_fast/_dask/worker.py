"""What surrounds the library's work on one chunk, in whichever thread or process Dask chose."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from .._runtime import config, threads
from .._runtime.blas_limit import serial_blas

_PLACE = re.compile(r"\b(X|y|sample_weight)\[(\d+)")


def _reset_lock() -> None:
    global _alone
    _alone = threading.RLock()


_alone: threading.RLock
_reset_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class Limits(NamedTuple):
    """Dask runs a task on each of its threads, so a task only uses those that no chunk will."""

    chunks: int
    n_threads: int
    thread_safe: bool

    @classmethod
    def for_chunks(cls, count: int, thread_safe: bool) -> "Limits":
        return cls(count, max(1, config.n_threads() // count), thread_safe)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            nullcontext() if self.thread_safe else _alone,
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
    """Make an error's "X[i, j]" point into the whole array, or else name the chunk."""

    def moved(place: re.Match[str]) -> str:
        name, row = place[1], int(place[2])
        return f"{name}.blocks[{index}][{row}" if first is None else f"{name}[{first + row}"

    try:
        yield
    except (TypeError, ValueError) as error:
        if _PLACE.search(str(error)):
            error.args = (_PLACE.sub(moved, str(error)),)
        raise
