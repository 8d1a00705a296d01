"""How much memory a call may take, and refusal of what would not fit."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import cgroups, config

if sys.platform == "linux":
    import resource

_NEGLIGIBLE = 1 << 24  # bytes not worth asking the system about
_THREAD_BYTES = 110e6  # each new thread maps a stack, a heap and a BLAS buffer
_PROC = Path("/proc")
#: The default of `optional`, and by how many times the free memory must exceed what is spared.
_OPTIONAL, _AMPLE = 3e9, 3


def available() -> float:
    """The bytes that can be allocated without swapping, a container's limit or `max_memory`."""
    return max(0.0, min(config.max_memory() or math.inf, *_system_limits()))


def fits(size: float) -> bool:
    if size < _NEGLIGIBLE:
        return size <= (config.max_memory() or math.inf)
    return size <= available()


def optional() -> float:
    """The most bytes that a call takes for something that only saves time."""
    return config.max_memory() or _OPTIONAL


def spare(size: float) -> bool:
    """Whether a matrix that could be computed again may be kept."""
    return size <= optional() and fits(_AMPLE * size)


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
