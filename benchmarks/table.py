"""Markdown tables, printed a line at a time."""

from importlib.metadata import version

import rkhs_fast as rf

from .inputs import SMALL


def preamble():
    """What the figures that follow were measured with."""
    rf.show_config()
    print(f"scikit-learn: {version('scikit-learn')}")
    if SMALL:
        print("RKHS_FAST_BENCH_SMALL is set: the sizes are tiny, and the figures mean nothing.")


def header(*columns):
    print()
    line(*columns)
    line(*["---"] * len(columns))


def line(*cells):
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)
