"""The accuracy gate: the default fits on real tables, against what a release scored.

    python -m benchmarks.gate [SET ...] [--rows 100 1000 8000] [--fits estimator gp]
                              [--record FILE] [--against FILE] [--beside FOLDER]

Each figure is a mean over five shuffles, on one thread. The gate is passed if the geometric mean of
the errors is no higher than the record's, and no error is over 3% higher at 1000 rows or more.

A machine's speed drifts too much for a recorded time to judge by. With ``--beside``, the release
that is installed in FOLDER makes each fit in turn with this one. Its figures then replace the
record, and the CPU time must be at most 1.2 times as long.
"""

import argparse
import json
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

from .datasets import CLASSIFICATION, REGRESSION, is_present, table

RECORD = Path(__file__).with_name("gate.json")
ROWS, SEEDS, MOST_TEST_ROWS = (100, 1000, 8000), 5, 4000
#: An exact process takes minutes on more rows than this.
MOST_GP_ROWS = 1000
WORST_ERROR, WORST_TIME = 1.03, 1.2


def splits(name, rows):
    """After each shuffle, up to `rows` of the first 64% train, and the last 20% test."""
    X, y = table(name)
    for seed in range(SEEDS):
        order = np.random.default_rng(seed).permutation(m := len(X))
        train, test = order[: min(rows, m * 64 // 100)], order[m - m // 5 :][:MOST_TEST_ROWS]
        yield X[train], y[train], X[test], y[test]


def _of_classifier(fitted, X, y):
    known = np.isin(y, fitted.classes_)  # a small sample can miss a class
    chances = fitted.predict_proba(X[known])
    return {
        "error": log_loss(y[known], chances, labels=fitted.classes_),
        "accuracy": np.mean(fitted.predict(X) == y),
    }


def _of_regressor(fitted, X, y, unit):
    if isinstance(fitted, rf.GaussianProcess):
        mean = fitted.predict(X)
        std = np.sqrt(fitted.std(X) ** 2 + fitted.output_scales**2 * fitted.noise)
    else:
        mean, std = fitted.predict(X, return_std=True)
    return {
        "error": np.sqrt(np.mean(((mean - y) / unit) ** 2)),
        "coverage": np.mean(np.abs(mean - y) <= 1.96 * std),
    }


def scores_of(fit, name, rows, seed):
    """The error is the RMSE over y's deviation, or for classes the log loss."""
    X, y, X_test, y_test = list(splits(name, rows))[seed]
    labels = name in CLASSIFICATION
    estimator = KernelClassifier() if labels else KernelRegressor()
    with rf.config_context(n_threads=1), warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        fitted = rf.fit_gp(X, y) if fit == "gp" else estimator.fit(X, y)
        scores = {"cpu": time.process_time() - start}
        if labels:
            return scores | _of_classifier(fitted, X_test, y_test)
        return scores | _of_regressor(fitted, X_test, y_test, y.std(axis=0))


def _means(found):
    return {key: float(f"{np.mean([each[key] for each in found]):.5g}") for key in found[0]}


def measure(*case):
    return _means([scores_of(*case, seed) for seed in range(SEEDS)])


def measure_beside(release, *case):
    """The figures of this version and of the release, which fit each shuffle in turn."""
    pairs = [
        (scores_of(*case, seed), release.submit(scores_of, *case, seed).result())
        for seed in range(SEEDS)
    ]
    return map(_means, zip(*pairs, strict=True))


def process_of(folder):
    """A process that imports the library from this folder."""
    sys.path.insert(0, str(folder))  # a spawned process starts with its parent's path
    release = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    if not (found := release.submit(_location).result()).is_relative_to(folder.resolve()):
        sys.exit(f"the library in {found} hides the one in {folder}; is it an editable install?")
    return release


def _location():
    return Path(rf.__file__).resolve()


def cases(fits, names, sizes):
    """A size is left out if the one before it already had all of a set's training rows."""
    for rows in sizes:
        before = max((size for size in ROWS if size < rows), default=0)
        for name in filter(is_present, names):
            for fit in fits if len(table(name)[0]) * 64 // 100 > before else ():
                if fit == "estimator" or (name in REGRESSION and rows <= MOST_GP_ROWS):
                    yield fit, name, rows


def failures(results, record, *, timed=False):
    """Print the ratios to the record, and return the rules that they break."""
    shared = [key for key in results if key in record]
    errors, times = (
        np.array([results[key][score] / record[key][score] for key in shared])
        for score in ("error", "cpu")
    )
    error, cpu = np.exp(np.log(errors).mean()), np.exp(np.log(times).mean())
    total = sum(results[key]["cpu"] for key in shared) / sum(record[key]["cpu"] for key in shared)
    print(f"\nover the release: error {error:.4f}", end="")
    print(f", time {cpu:.3f}, total time {total:.3f}" if timed else "")
    broken = [
        f"{key}: {ratio:.3f} times the error"
        for key, ratio in zip(shared, errors, strict=True)
        if ratio > WORST_ERROR and int(key.split()[-1]) >= 1000
    ]
    rules = {"the mean error": error <= 1, "the time": not timed or max(cpu, total) <= WORST_TIME}
    return broken + [name for name, kept in rules.items() if not kept]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=REGRESSION + CLASSIFICATION)
    parser.add_argument("--rows", nargs="*", type=int, choices=ROWS, default=ROWS)
    parser.add_argument("--fits", nargs="*", choices=("estimator", "gp"), default=["estimator"])
    parser.add_argument("--record", type=Path, help="add the results to this file")
    parser.add_argument("--against", type=Path, default=RECORD)
    parser.add_argument("--beside", type=Path, help="a folder in which a release is installed")
    options, results = parser.parse_args(), {}
    record = json.loads(options.against.read_text()) if options.against.exists() else {}
    release = options.beside and process_of(options.beside)
    for case in cases(options.fits, options.sets, options.rows):
        key = " ".join(map(str, case))
        if release:
            results[key], record[key] = measure_beside(release, *case)
        else:
            results[key] = measure(*case)
        scores = results[key]
        old = record.get(key, {})
        cells = (f"{s} {value:.4g} ({old.get(s, np.nan):.4g})" for s, value in scores.items())
        print(f"{key:32}", *cells, sep="  ", flush=True)
        if path := options.record:
            kept = json.loads(path.read_text()) if path.exists() else {}
            lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (kept | results).items())
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if results.keys() & record.keys() and (
        broken := failures(results, record, timed=bool(release))
    ):
        sys.exit("\n".join(["failed:", *broken]))


if __name__ == "__main__":
    main()
