"""Finds how much memory a call may take, and refuses allocations that would not fit."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import cgroups, config

if sys.platform == "linux":
    import resource

#: An allocation below this size is not worth asking the system about.
_NEGLIGIBLE_BYTES = 1 << 24
#: Each new thread maps this much address space for its stack, its heap and a BLAS buffer.
_THREAD_BYTES = 110e6
#: Without `max_memory`, a call takes at most this much for something that only saves time.
_DEFAULT_OPTIONAL_BYTES = 3e9
#: A matrix that could be computed again is kept only if this many times its size is available.
_SPARE_HEADROOM = 3
_PROC = Path("/proc")


def available() -> float:
    """The bytes that can be allocated without swapping or passing any limit on memory."""
    return max(0.0, min(config.max_memory() or math.inf, *_system_limits()))


def fits(size: float) -> bool:
    if size < _NEGLIGIBLE_BYTES:
        return size <= (config.max_memory() or math.inf)
    return size <= available()


def optional() -> float:
    """The most bytes that a call takes for something that only saves time."""
    return config.max_memory() or _DEFAULT_OPTIONAL_BYTES


def spare(size: float) -> bool:
    """Whether there is room to keep a matrix of `size` bytes that could be computed again."""
    return size <= optional() and fits(_SPARE_HEADROOM * size)


def require(size: float, purpose: str, alternative: str) -> None:
    if not fits(size):
        raise MemoryError(
            f"{purpose} needs {_describe(size)}, but only {_describe(available())} are "
            f"available. {alternative}"
        )


def _describe(size: float) -> str:
    return f"{int(size)} bytes ({size / 1e9:.3g} GB)"


def _system_limits() -> Iterator[float]:
    yield math.inf
    if sys.platform == "linux":
        with suppress(OSError, KeyError):
            yield 1024 * cgroups.fields(_PROC / "meminfo")["MemAvailable:"]
        yield cgroups.memory_left()
        with suppress(OSError):
            yield from _address_space_limit()
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _address_space_limit() -> Iterator[float]:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        used = int((_PROC / "self/statm").read_text().split()[0]) * resource.getpagesize()
        yield limit - used - config.n_threads() * _THREAD_BYTES
