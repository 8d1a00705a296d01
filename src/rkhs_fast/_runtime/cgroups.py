"""Reads a container's limits on memory and CPU from Linux's control groups (cgroups v1 and v2).

On other systems, both limits are infinite.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

#: This file lists the groups that the process belongs to.
_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def memory_left() -> float:
    """The bytes left under the tightest memory limit of any group.

    Cached files count as free, because Linux reclaims them whether they are active or not.
    """
    least = math.inf
    for version, folder in _groups("memory"):
        names = ("limit_in_bytes", "usage_in_bytes") if version == 1 else ("max", "current")
        prefix = "total_" if version == 1 else ""
        with suppress(OSError, ValueError):  # not mounted here, or "max"
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            with suppress(OSError):  # some sandboxes keep no statistics
                stat = fields(folder / "memory.stat")
                used -= sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            least = min(least, limit - max(used, 0))
    return least


@functools.cache
def cpu_quota() -> float:
    """The CPUs' worth of time that the tightest group may use, rounded up."""
    least = math.inf
    for version, folder in _groups("cpu"):
        names = ("cfs_quota_us", "cfs_period_us") if version == 1 else ("max",)
        with suppress(OSError, ValueError):  # not mounted here, or "max"
            text = " ".join((folder / f"cpu.{name}").read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                least = min(least, math.ceil(quota / period))
    return least


def fields(path: Path) -> dict[str, int]:
    """The table in a file whose lines each begin with a name and a number."""
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group and of each above it, mounted or not."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, root = (1, _ROOT / controller) if controllers else (2, _ROOT)
                relative = Path(group.lstrip("/"))
                yield from ((version, root / path) for path in (relative, *relative.parents))
