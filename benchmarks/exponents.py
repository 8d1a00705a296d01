"""Fit the exponents of time and memory in m and n to asv's results, beside the stated complexity.

First: asv run --python=same --set-commit-hash=$(git rev-parse HEAD) --bench bench_scaling
"""

import argparse
import ast
import json
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from benchmarks import bench_scaling, table
from benchmarks.measure import duration

AXES = "mnd"
#: Each benchmark, how to print it, and the floor below which it is noise.
QUANTITIES = {
    "time": ("time_call", duration, 0.0),
    "added memory": ("track_added_memory", lambda size: f"{size / 1e6:.3g} MB", 1e6),
}
#: An exponent may exceed the stated one by this, as data falls out of the caches.
SLACK = 0.25


def read(path):
    """For each benchmark that sweeps sizes, its value at each shape where it has one."""
    content, found = json.loads(path.read_text()), {}
    for name, entry in content["results"].items():
        columns = dict(zip(content["result_columns"], entry, strict=False))
        if name.startswith("bench_scaling.") and columns["result"]:
            pairs = zip(columns["params"][0], columns["result"], strict=True)
            found[name] = {
                ast.literal_eval(shape): value
                for shape, value in pairs
                if value is not None and np.isfinite(value)
            }
    return found


def sweep(values, axis):
    """Sizes and values along the longest line of shapes that differ only on this axis."""
    index, lines = AXES.index(axis), {}
    for shape, value in sorted(values.items()):
        lines.setdefault(shape[:index] + shape[index + 1 :], []).append((shape[index], value))
    return np.array(max(lines.values(), key=len, default=[])).reshape(-1, 2).T


def exponent(sizes, values):
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


def cells(sizes, values, stated, show, floor):
    if not len(sizes) or sizes[-1] < 10 * sizes[0]:
        return "", "", "", "", "**no tenfold range**"
    floored = np.maximum(values, floor)
    whole, last = exponent(sizes, floored), exponent(sizes[-2:], floored[-2:])
    verdict = "within" if whole <= stated + SLACK else "**above**"
    ends = f"{show(values[0])} to {show(values[-1])}"
    return f"{sizes[0]:.0f} to {sizes[-1]:.0f}", ends, f"{whole:z.2f}", f"{last:z.2f}", verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default asv's newest results")
    saved = [path for path in ROOT.glob(".asv/results/*/*.json") if path.name != "machine.json"]
    path = parser.parse_args().file or max(saved, key=lambda p: p.stat().st_mtime, default=None)
    if not (path and path.is_file() and (results := read(path))):
        parser.error(f"found no results of bench_scaling. {__doc__.splitlines()[-1]}")
    print(path)
    table.header("call", "of", "in", "stated", "sizes", "values", "fitted", "last step", "verdict")
    for call, suite in vars(bench_scaling).items():
        for axis, exponents in getattr(suite, "stated", {}).items():
            for (quantity, how), stated in zip(QUANTITIES.items(), exponents, strict=True):
                method, show, floor = how
                points = sweep(results.get(f"bench_scaling.{call}.{method}", {}), axis)
                table.line(call, quantity, axis, stated, *cells(*points, stated, show, floor))


if __name__ == "__main__":
    main()
