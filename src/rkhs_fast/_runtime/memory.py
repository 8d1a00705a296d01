"""How much memory a call may take, and refusal of what would not fit."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import config

_NEGLIGIBLE = 1 << 24  # bytes not worth asking the system about
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def available() -> float:
    """The bytes that can be allocated without swapping, a container's limit or `max_memory`."""
    return max(0.0, min(config.max_memory() or math.inf, *_system_limits()))


def fits(size: float) -> bool:
    if size < _NEGLIGIBLE:
        return size <= (config.max_memory() or math.inf)
    return size <= available()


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
            yield 1024 * _fields(_PROC / "meminfo")["MemAvailable:"]
        with suppress(OSError):
            yield from _container_limits()
        with suppress(OSError):
            yield from _address_space_limit()
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _fields(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


def _container_limits() -> Iterator[float]:
    """The room left in this process's control group and in each group above it."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, names = _CGROUPS, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / path for path in (relative, *relative.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                with suppress(OSError):  # some sandboxes keep no statistics
                    used -= _fields(folder / "memory.stat").get(names[2], 0)
                yield limit - used


def _address_space_limit() -> Iterator[float]:
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        used = int((_PROC / "self/statm").read_text().split()[0]) * resource.getpagesize()
        # Each new thread maps a stack, a heap and a BLAS buffer.
        yield limit - used - config.n_threads() * 110e6
