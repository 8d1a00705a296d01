"""Measure the library beside its peers, and print each figure with its target.

Every row runs in a fresh process. The exit status is 1 if one fails or gives a wrong answer.
"""

import argparse
import fnmatch
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import rkhs_fast as rf
from benchmarks import table
from benchmarks.inputs import SMALL, Unavailable
from benchmarks.rows import GROUPS, ROWS


def select(words, long):
    """A long row is chosen only by its own name, or with `long`."""
    names = []
    for word in words or ["*"]:
        found = list(GROUPS.get(word) or fnmatch.filter(ROWS, word))
        if not found:
            raise ValueError(f"no row or group matches {word!r}; see --list")
        names += [name for name in found if long or name == word or not ROWS[name].long]
    return list(dict.fromkeys(names))


def measure(name):
    row = ROWS[name]
    if row.needs and not find_spec(row.needs):
        raise Unavailable(f"{row.needs} is not installed")
    row.setup()
    return list(row.figures())


def report(name):
    """Print one row's lines, and return whether it ran correctly."""
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figures = process.submit(measure, name).result()
    except Unavailable as error:
        table.line(name, "", "", "", "skipped", "", error)
        return True
    except Exception as error:
        traceback.print_exc()
        table.line(name, "", "", "", "**failed**", "", repr(error))
        return False
    for figure in figures:
        verdict = "**wrong**" if figure.wrong else _verdict(figure.target, figure.value)
        aim = f"{figure.aim}: {_verdict(figure.aim, figure.value)}" if figure.aim else ""
        value = f"{figure.value:.5g}"
        table.line(name, figure.label, value, figure.target or "", verdict, aim, figure.details)
    return not any(figure.wrong for figure in figures)


def _verdict(target, value):
    return "" if target is None else "met" if target.met_by(value) else "**missed**"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names, groups or patterns such as 'gram-*'")
    parser.add_argument("--long", action="store_true", help="include rows that take minutes")
    parser.add_argument("--list", action="store_true", help="list the groups and their rows")
    arguments = parser.parse_args()
    if arguments.list:
        for group, rows in GROUPS.items():
            print(f"{group}:", *(name + " (long)" * row.long for name, row in rows.items()))
        return 0
    try:
        names = select(arguments.rows, arguments.long)
    except ValueError as error:
        parser.error(str(error))
    rf.show_config()
    print(f"scikit-learn: {version('scikit-learn')}")
    if SMALL:
        print("RKHS_FAST_BENCH_SMALL is set: the sizes are tiny, and the targets mean nothing.")
    print()
    table.header("row", "figure", "value", "target", "verdict", "further aim", "details")
    correct = [report(name) for name in names]
    return 0 if all(correct) else 1


if __name__ == "__main__":
    sys.exit(main())
