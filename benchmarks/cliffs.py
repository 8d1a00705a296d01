"""Look for shapes and data at which scikit-learn is faster. Each sweep varies one thing.

RKHS_FAST_SIMD=avx2 runs our side on the narrower tiles. The exit status is 1 if a case fails or
the answers differ.
"""

import argparse
import sys
import traceback
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import contests, table
from benchmarks.contests import KERNELS, Case
from benchmarks.inputs import size
from benchmarks.measure import Race, duration

#: Each contest's usual shape, and the root mean square by which its answers may differ.
CONTESTS = {
    "gram": (contests.gram, {"m": 4000, "n": 500}, 1e-9),
    "symmetric": (contests.symmetric, {"m": 1500, "n": 1}, 1e-9),
    "predict": (contests.predict, {"m": 4000, "n": 500}, 1e-9),
    "exact": (contests.exact, {"m": 1200, "n": 1}, 1e-8),
    "fixed": (contests.fixed, {"m": 4000, "n": 200}, 1e-4),
    "hinge": (contests.hinge, {"m": 1500, "n": 1}, 5e-3),
}
FLOAT32_TOLERANCE = 1e-5
#: Below this ratio a quick timing is not trusted, and the race goes on.
CLOSE = 1.3


def _vary(names, key, values, **fixed):
    return [(name, {key: value, **fixed}) for name in names.split() for value in values]


SWEEPS = {
    "d": _vary("gram predict", "d", [1, 2, 3, 8, 17, 64, 200, 700, 2000])
    + _vary("symmetric exact fixed hinge", "d", [1, 3, 30, 200, 2000]),
    "n": _vary("gram predict", "n", [1, 2, 7, 33, 200], m=20000)
    + _vary("gram predict", "n", [2000, 20000], m=500)
    + _vary("fixed", "n", [1, 10, 100, 1000]),
    "outputs": _vary("predict", "outputs", [1, 2, 5, 17, 100])
    + _vary("exact fixed", "outputs", [1, 10, 100]),
    "tiny": _vary("gram predict", "m", [1, 10], n=20)
    + _vary("gram predict", "m", [1, 10], n=20000)
    + _vary("gram predict", "m", [1, 10], n=2000, d=500)
    + _vary("exact hinge", "m", [2, 10, 50, 200])
    + _vary("fixed", "m", [10, 50, 200], n=5),
    "kernel": _vary("gram predict exact", "kernel", KERNELS)
    + _vary("gram", "kernel", KERNELS, d=300, m=1000),
    # 360 and 47 put typical entries among the subnormals of float64 and float32.
    "narrow": _vary("gram predict exact fixed hinge", "narrowness", [47, 360, 1e4])
    + _vary("gram predict", "narrowness", [47], dtype="float32")
    + _vary("gram", "narrowness", [47, 360], d=300),
    "far": _vary("gram predict exact fixed hinge", "offset", [1e6])
    + _vary("gram predict exact fixed hinge", "gap", [1e2])
    + _vary("gram", "offset", [1e6], d=300)
    + _vary("gram predict", "gap", [1e2], d=300)
    + _vary("gram", "gap", [1e2], d=2000, m=1000),
    "float32": _vary("gram predict", "d", [1, 8, 200, 2000], dtype="float32"),
    "sparse": _vary("gram predict exact fixed", "density", [0.005, 0.1], d=1000, m=1200),
}


def compare(name, changes):
    """Our seconds and theirs, or an error if the answers differ."""
    contest, shape, tolerance = CONTESTS[name]
    case = Case(**{**shape, **changes})
    *calls, read = contest(case)
    race = Race(*calls)
    ours, theirs = read(*race.results)
    difference = np.sqrt(np.mean((ours - theirs.reshape(ours.shape)) ** 2))
    if not difference <= (FLOAT32_TOLERANCE if case.dtype == "float32" else tolerance):
        raise ArithmeticError(f"the answers differ by {difference:.2g}")
    ours, theirs = race.seconds(rounds=1, rest=size(0.1, 0), turn=size(0.03, 0))
    return race.seconds(rounds=size(2, 0)) if theirs < CLOSE * ours else (ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"by default all: {', '.join(SWEEPS)}")
    parser.add_argument("--calls", nargs="+", choices=CONTESTS, default=CONTESTS)
    arguments = parser.parse_args()
    if unknown := set(arguments.sweeps) - set(SWEEPS):
        parser.error(f"no sweep is called {min(unknown)!r}; choose from {', '.join(SWEEPS)}")
    table.preamble()
    table.header("sweep", "call", "case", "ours", "scikit-learn", "ratio", "")
    ratios, failures = [], 0
    for sweep in arguments.sweeps or SWEEPS:
        for name, changes in (case for case in SWEEPS[sweep] if case[0] in arguments.calls):
            label = sweep, name, " ".join(f"{key}={value}" for key, value in changes.items())
            try:
                ours, theirs = compare(name, changes)
            except Exception as error:
                traceback.print_exc()
                table.line(*label, "", "", "", f"**failed**: {error!r}")
                failures += 1
                continue
            ratios.append(theirs / ours)
            verdict = "**slower**" if theirs < ours else ""
            table.line(*label, duration(ours), duration(theirs), f"{ratios[-1]:.2f}", verdict)
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"\n{len(ratios)} cases timed, {slower} slower than scikit-learn, {failures} failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
