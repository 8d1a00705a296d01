"""The benchmark scripts, at tiny sizes. asv runs our side of each row, but no comparison."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

#: Runs the rows in one process, after making one of our answers wrong.
ROWS = """
import contextlib
from benchmarks import peers

row = peers.ROWS["gram-8"]
row.ours = lambda right=row.ours: right() + 1e-9
groups = ["core", "nested", "exact", "gp", "losses", "guarantees", "fixed-*"]
groups += ["falkon-magic-tuned", "falkon-letter-wide"]
for name in peers.select(groups, long=False):
    if not peers.ROWS[name].needs:
        with contextlib.suppress(SystemExit):
            peers.measure(name)
"""


def python(*arguments):
    """The exit status, and the cells of each line of the printed tables."""
    environment = {**os.environ, "RKHS_FAST_BENCH_SMALL": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("|")]
    return done.returncode, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_only_a_wrong_answer_is_reported_and_it_voids_the_speeds():
    status, lines = python("-c", ROWS)
    assert status == 0
    faults = [(line[0], line[4]) for line in lines if line[4] in ("**wrong**", "void")]
    assert faults == [("gram-8", "**wrong**"), ("gram-8", "void"), ("gram-8", "void")]


def test_a_row_that_runs_out_of_time_fails_without_stopping_the_next():
    status, lines = python("benchmarks/peers.py", "overhead", "--timeout=0.001")
    assert status == 1
    outcomes = [(line[0], line[4]) for line in lines[2:]]
    assert outcomes == [("predict-one", "**failed**"), ("gram-20", "**failed**")]


def test_every_case_of_the_sweeps_agrees_with_scikit_learn():
    status, lines = python("benchmarks/cliffs.py")
    assert status == 0
    assert len(lines) > 100


def test_the_table_of_defaults_keeps_its_results(dataset, tmp_path):
    command = "-m", "benchmarks.tables", "energy", "--keep", str(tmp_path), "--sides"
    status, lines = python(*command, "ours")
    assert status == 0
    assert lines[2][0] == "energy" and float(lines[2][1]) < 0.06
    assert python(*command)[1] == lines


def test_exponents_recover_known_powers(tmp_path):
    shapes = [(100, 50, 8), (300, 50, 8), (1000, 50, 8), (1000, 5, 8), (100, 50, 64)]
    params = [[repr(shape) for shape in shapes]]
    results = {
        "bench_scaling.Gram.time_call": [[1e-9 * m * n**2 * d for m, n, d in shapes], params],
        "bench_scaling.Gram.track_added_memory": [[None, 3e6, 1e7, 1e6, None], params],
    }
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"result_columns": ["result", "params"], "results": results}))
    _, lines = python("benchmarks/exponents.py", path)
    assert {(line[1], line[2]): (line[6], line[8]) for line in lines if line[0] == "Gram"} == {
        ("time", "m"): ("1.00", "within"),
        ("time", "n"): ("2.00", "**above**"),
        ("added memory", "m"): ("", "**no tenfold range**"),
        ("added memory", "n"): ("1.00", "within"),
    }


def test_the_projection_replays_known_loops():
    code = """
from benchmarks import projection, table
even = projection.Loop("even", [1.0] * 32, [[]] * 32)
chained = projection.Loop("chained", [1.0] * 4, [[], [0], [1], []])
table.line(*projection.cells(40.0, [even, chained]))
"""
    *figures, causes = python("-c", code)[1][0]
    assert figures == ["10.0%", "20.0%", "1.7", "4.4", "5.0"]
    assert causes.startswith("serial code 42%, chained 31%")
    status, lines = python("benchmarks/projection.py", "gram-8")
    assert (status, lines[2][0]) == (0, "gram-8")
