"""Measure fits on Dask arrays, beside their targets.

Usage: python -m benchmarks.large_run [--largest] [--only {generated,cluster,largest}]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from . import table
from .inputs import size
from .large_data import (
    CLUSTER_UNITS,
    FEATURES,
    FEW,
    MANY,
    UNITS,
    cluster_against_threads,
    fit,
    generated,
)
from .measure import duration, resident
from .rows.base import Figure, Target, at_least, at_most

LARGEST = size(100_000_000, 20_000)
REPEATS = size(2, 1)


class Run(NamedTuple):
    rows: int
    seconds: float
    peak: int  # resident bytes of the whole process
    objective: float

    @property
    def per_row(self):
        return self.seconds / self.rows

    @property
    def x_bytes(self):
        return 8 * FEATURES * self.rows

    def __str__(self):
        return (
            f"{self.rows:,} rows: {duration(self.seconds)}, {self.peak / 1e6:.0f} MB, "
            f"E = {self.objective:.5f}"
        )


def _measure(m, choose, repeats):
    fit(*generated(1000), choose=choose)  # imports, and starts the threads
    data = generated(m)
    timings, memories = zip(
        *(resident(lambda: fit(*data, choose=choose)) for _ in range(repeats)), strict=True
    )
    seconds, peak = min(t.seconds for t in timings), max(memory.peak for memory in memories)
    return Run(m, seconds, peak, timings[0].result.info.objective)


def measured(m, *, choose=False, repeats=REPEATS):
    """The best time and the highest peak, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, m, choose, repeats).result()


def on_generated_rows():
    for choose in (False, True):
        few, many = (measured(m, choose=choose) for m in (FEW, MANY))
        name = f"{UNITS} {'chosen' if choose else 'given'} centres"
        share, change = many.peak / many.x_bytes, abs(many.per_row / few.per_row - 1)
        yield Figure(f"{name}: peak memory / X", share, Target("<", 0.6), details=str(many))
        # Resident size moves by a few chunks from run to run, as the threads' timing does.
        growth = many.peak / few.peak
        yield Figure(f"{name}: peak, many / few rows", growth, at_most(1.1), details=str(few))
        rates = f"{few.per_row * 1e9:.0f} ns, then {many.per_row * 1e9:.0f} ns"
        yield Figure(f"{name}: change in time per row", change, Target("<", 0.15), details=rates)


def on_a_cluster():
    contest = cluster_against_threads()
    name = f"{FEW:,} rows, {CLUSTER_UNITS} centres"
    yield Figure(f"{name}: largest difference", contest.difference, at_most(1e-6), check=True)
    for chunks, target in (("persisted", at_least(0.8)), ("generated", None)):
        seconds = getattr(contest, chunks)
        yield Figure(
            f"{name}: rate of two workers on {chunks} chunks / two threads on arrays",
            contest.threads / seconds,
            target,
            details=f"{duration(seconds)} against {duration(contest.threads)}",
        )
    yield Figure(
        "projected seconds for a billion generated rows on 100 such workers",
        contest.generated * (1e9 / FEW) * (2 / 100),
        details="a projection, which leaves out the scheduler and the network",
    )


def on_the_largest():
    run = measured(LARGEST, choose=True, repeats=1)
    yield Figure(f"{UNITS} chosen centres: seconds", run.seconds, details=str(run))
    yield Figure(f"{UNITS} chosen centres: peak memory / X", run.peak / run.x_bytes)


PARTS = {"generated": on_generated_rows, "cluster": on_a_cluster, "largest": on_the_largest}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--largest", action="store_true", help="add a run of 100 million rows")
    parser.add_argument("--only", choices=PARTS, help="run this part alone")
    arguments = parser.parse_args()
    usual = [part for part in PARTS if part != "largest" or arguments.largest]
    table.preamble()
    table.header("figure", "value", "target", "met", "details")
    for part in [arguments.only] if arguments.only else usual:
        for figure in PARTS[part]():
            met = "" if not figure.target else "yes" if figure.target.met_by(figure.value) else "NO"
            table.line(
                figure.label, f"{figure.value:.3g}", figure.target or "", met, figure.details
            )
            if figure.wrong:
                raise SystemExit("the answers differ")


if __name__ == "__main__":
    main()
