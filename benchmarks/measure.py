"""Clocks and memory gauges."""

import math
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm

from .inputs import Unavailable, size

#: Idle workers of OpenBLAS and OpenMP spin for up to 0.2 s, which would slow the other side.
REST = size(0.3, 0.0)
#: Within one turn, a quick call is repeated for this many seconds.
TURN = size(0.2, 0.0)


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


def race(*calls, rounds=None, budget=20.0, rest=REST, turn=TURN):
    """Each call's best time and last result. They take turns until the rounds or seconds run out."""
    best, results = [math.inf] * len(calls), [None] * len(calls)
    start = time.perf_counter()
    for _ in range(rounds or size(5, 1)):
        for index, call in enumerate(calls):
            time.sleep(rest)
            spent = 0.0
            while spent <= turn:
                results[index] = None  # freed outside the timing
                seconds, results[index] = timed(call)
                best[index], spent = min(best[index], seconds), spent + seconds
        if time.perf_counter() - start > budget:
            break
    return [Timing(*pair) for pair in zip(best, results, strict=True)]


def resident(call):
    """The call's Timing and Memory. Use a fresh process: freed memory can stay resident."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError as error:
        raise Unavailable("resident size is read from Linux's /proc") from error
    before = _status("VmRSS")
    timing = timed(call)
    peak = _status("VmHWM")
    return timing, Memory(peak, max(peak - before, 0))


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Dgemm:
    """A product of large square matrices on BLAS's own threads: the machine's best rate."""

    def __init__(self):
        order = size(4000, 64)
        self.flops = 2 * order**3
        self.A, self.B, self.C = (a.T for a in np.random.default_rng(0).random((3, order, order)))

    def __call__(self):
        dgemm(1.0, self.A, self.B, c=self.C, overwrite_c=True)


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.{3 if seconds < 999 else 6}g} {unit}"
    return f"{seconds * 1e6:.3g} us"
