"""Measure the speed-up of some rows of `peers.py` on all cores, and project it on more.

A row runs on one thread, which times every task of every parallel loop. The loops are then replayed
on a number of cores. Memory's bandwidth is not modelled.
"""

import argparse
import heapq
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import rkhs_fast as rf
from benchmarks import table
from benchmarks.inputs import Unavailable
from benchmarks.measure import duration, timed
from benchmarks.rows import ROWS
from rkhs_fast._runtime import config, threads

HEADLINES = [
    "gram-8",
    "gradient-8",
    "exact-8000",
    "factorize-16000",
    "cg-25600",
    "fixed-kin40k",
    "fixed-nycflights",
    "falkon-nycflights-narrow",
    "free-512",
    "epsilon",
    "local-kin40k",
]
CORES = (2, 16, 64)
#: Seconds for which the interpreter is assumed to be held: by each task, and to wake each thread.
DISPATCH, WAKING = 20e-6, 10e-6


class Loop(NamedTuple):
    """Its tasks in the order in which they are handed out."""

    name: str
    seconds: list[float]
    #: For each task, the earlier ones that it waits for.
    needs: list[list[int]]

    def replayed(self, cores):
        """Its time, if the first core to be free takes the next task."""
        free = [WAKING * core for core in range(min(cores, len(self.seconds)))]
        ends, unlocked = [], 0.0
        for seconds, needs in zip(self.seconds, self.needs, strict=True):
            taken = max(heapq.heappop(free), unlocked)
            unlocked = taken + min(DISPATCH, seconds)
            ends.append(max([taken, *(ends[each] for each in needs)]) + seconds)
            heapq.heappush(free, ends[-1])
        return max(ends)

    def chain(self):
        ends = []
        for seconds, needs in zip(self.seconds, self.needs, strict=True):
            ends.append(max((ends[each] for each in needs), default=0.0) + seconds)
        return max(ends)


def trace(call):
    """The call's seconds on one thread, and the loops that more threads would share."""
    loops, run, inside = [], threads.run, False

    def recording(function, tasks, *, needs=None, parallel=True):
        nonlocal inside
        if inside or not parallel or len(tasks) < 2:
            return run(function, tasks)
        inside, seconds, results = True, [], []
        for task in tasks:
            start = time.perf_counter()
            results.append(function(task))
            seconds.append(time.perf_counter() - start)
        inside, places = False, {task: at for at, task in enumerate(tasks)} if needs else {}
        frame = sys._getframe(1)
        frame = frame.f_back if frame.f_code is threads.add_up.__code__ else frame
        waits = [[places[each] for each in needs(task)] if needs else [] for task in tasks]
        loops.append(Loop(frame.f_code.co_qualname, seconds, waits))
        return results

    with rf.config_context(n_threads=1), mock.patch.object(threads, "run", recording):
        return timed(call).seconds, loops


def cells(total, loops):
    serial = total - sum(sum(loop.seconds) for loop in loops)
    chain = serial + sum(loop.chain() for loop in loops)
    times = [serial + sum(loop.replayed(cores) for loop in loops) for cores in CORES]
    lost = Counter({"serial code": serial * 15 / 16})
    for loop in loops:
        lost[loop.name] += loop.replayed(16) - sum(loop.seconds) / 16
    causes = ", ".join(f"{name} {part / times[1]:.0%}" for name, part in lost.most_common(3))
    speeds = [f"{total / seconds:.1f}" for seconds in times]
    return f"{serial / total:.1%}", f"{chain / total:.1%}", *speeds, causes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default {', '.join(HEADLINES)}")
    names = parser.parse_args().rows or HEADLINES
    if unknown := set(names) - set(ROWS):
        parser.error(f"no row is called {min(unknown)!r}; see peers.py --list")
    table.preamble()
    projected = [f"projected on {cores}" for cores in CORES]
    shares = "serial share", "longest chain"
    table.header(
        "row",
        "one thread",
        f"measured on {config.n_threads()}",
        *shares,
        *projected,
        "idle on 16, by cause",
    )
    for name in names:
        try:
            (row := ROWS[name]).setup()
        except Unavailable as error:
            table.line(name, f"skipped: {error}")
            continue
        on_all = min(timed(row.ours).seconds for _ in range(2))
        total, loops = trace(row.ours)
        table.line(name, duration(total), f"{total / on_all:.1f}", *cells(total, loops))


if __name__ == "__main__":
    main()
