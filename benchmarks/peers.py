"""Measure the library beside its peers, and print each figure with its target.

Every row runs in a fresh process. The exit status is 1 if one fails or gives a wrong answer.
"""

import argparse
import fnmatch
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import table
from benchmarks.inputs import Unavailable, require
from benchmarks.rows import GROUPS, ROWS

_WRONG = 3  # an exit status that Python does not use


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
    """Print one row's figures as they come. After a wrong answer, the rest count for nothing."""
    row, wrong = ROWS[name], False
    try:
        require(row.needs)
        row.setup()
        for figure in row.figures():
            judge = partial(_verdict, figure.value, void=wrong)
            verdict = "**wrong**" if figure.wrong else judge(figure.target)
            aim = f"{figure.aim}: {judge(figure.aim)}" if figure.aim else ""
            value, wrong = f"{figure.value:.5g}", wrong or figure.wrong
            table.line(name, figure.label, value, figure.target or "", verdict, aim, figure.details)
    except Unavailable as error:
        table.line(name, "", "", "", "skipped", "", error)
    sys.exit(_WRONG if wrong else 0)


def report(name, timeout):
    """Run one row in its own process, and return whether it ran correctly."""
    process = get_context("spawn").Process(target=measure, args=[name])
    process.start()
    process.join(timeout)
    status = process.exitcode
    process.kill()
    process.join()
    if status not in (0, _WRONG):
        cause = f"stopped after {timeout:g} s" if status is None else f"exit status {status}"
        table.line(name, "", "", "", "**failed**", "", cause)
    return status == 0


def _verdict(value, target, void):
    if void:
        return "void"
    return "" if target is None else "met" if target.met_by(value) else "**missed**"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names, groups or patterns such as 'gram-*'")
    parser.add_argument("--long", action="store_true", help="include rows that take minutes")
    parser.add_argument("--timeout", type=float, help="the most seconds that one row may take")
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
    table.preamble()
    table.header("row", "figure", "value", "target", "verdict", "further aim", "details")
    correct = [report(name, arguments.timeout) for name in names]
    return 0 if all(correct) else 1


if __name__ == "__main__":
    sys.exit(main())
