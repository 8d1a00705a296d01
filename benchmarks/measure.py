"""Clocks and memory gauges."""

import ctypes
import re
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm

from .inputs import Unavailable, size

#: Idle workers of OpenBLAS and OpenMP spin for up to 0.2 s, which would slow the other side.
REST = size(0.3, 0.0)
#: Within one turn, a quick call is repeated for this many seconds.
TURN = size(0.2, 0.0)
#: After its first run, a race has this many rounds, or as many as fit in BUDGET seconds.
ROUNDS, BUDGET = size(3, 1), 15.0


class Timing(NamedTuple):
    seconds: float
    result: Any


class Memory(NamedTuple):
    """Resident bytes: the whole process's peak during a call, and what the call added."""

    peak: int
    extra: int


def timed(call):
    start = time.perf_counter()
    result = call()
    return Timing(time.perf_counter() - start, result)


class Race:
    """Calls that do the same work. Making a race runs each once, for `results` to be checked."""

    def __init__(self, *calls):
        self._calls = calls
        self._best, self.results = map(list, zip(*map(timed, calls), strict=True))

    def seconds(self, rounds=ROUNDS, rest=REST, turn=TURN):
        """Each call's best time. They take turns, and all get the same number of them."""
        for _ in range(min(rounds, int(BUDGET / sum(self._best)))):
            for index, call in enumerate(self._calls):
                time.sleep(rest)
                spent = 0.0
                while spent <= turn:
                    seconds = timed(call).seconds
                    self._best[index], spent = min(self._best[index], seconds), spent + seconds
        return list(self._best)


def resident(call):
    """The call's Timing and Memory. Use a fresh process: a call may reuse what others left."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory would otherwise stay resident
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (OSError, AttributeError, TypeError) as error:
        raise Unavailable("resident size is measured only on Linux with glibc") from error
    before = _status("VmRSS")
    timing = timed(call)
    peak = _status("VmHWM")
    return timing, Memory(peak, max(peak - before, 0))


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def dgemm_rate():
    """Flops per second of a large square product on BLAS's own threads: the machine's best."""
    order = size(3000, 64)
    A, B, C = (a.T for a in np.random.default_rng(0).random((3, order, order)))
    product = partial(dgemm, 1.0, A, B, c=C, overwrite_c=True)
    return 2 * order**3 / min(timed(product).seconds for _ in range(3))


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.{3 if seconds < 999 else 6}g} {unit}"
    return f"{seconds * 1e6:.3g} us"
