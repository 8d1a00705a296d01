"""The default estimators on raw tables, beside boosted trees and xRFM.

    python -m benchmarks.tables [SET ...] [--sides ours lightgbm ...] [--keep FOLDER]

A side or a set whose package is not installed is left out. With --keep, results are stored in the
folder and the table shows all that it holds. So the side "scaled", which is our estimator behind a
StandardScaler, can be run with an earlier release and compared with this one.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

from .datasets import CLASSIFICATION, REGRESSION, is_present, table

#: The most training rows, and the number below which a score is the mean over several splits.
MOST_ROWS, SMALL, SPLITS = 8000, 1500, 5


def splits(name):
    """X, y, X_test, y_test in their own units: after a shuffle, the first 64% and the last 20%."""
    X, y = table(name)
    m = len(X)
    count = min(m * 64 // 100, MOST_ROWS)
    for seed in range(SPLITS if count < SMALL else 1):
        order = np.random.default_rng(seed).permutation(m)
        train, test = order[:count], order[m - m // 5 :]
        yield X[train], y[train], X[test], y[test]


def ours(X, y, labels):
    return (KernelClassifier if labels else KernelRegressor)().fit(X, y)


def scaled(X, y, labels):
    estimator = KernelClassifier() if labels else KernelRegressor()
    return make_pipeline(StandardScaler(), estimator).fit(X, y)


def _each_output(estimator, X, y):
    from sklearn.multioutput import MultiOutputRegressor

    return (MultiOutputRegressor(estimator) if y.ndim == 2 else estimator).fit(X, y)


def lightgbm(X, y, labels):
    import lightgbm

    kind = lightgbm.LGBMClassifier if labels else lightgbm.LGBMRegressor
    jobs = int(os.environ.get("OMP_NUM_THREADS", -1))
    return _each_output(kind(n_estimators=400, learning_rate=0.04, verbose=-1, n_jobs=jobs), X, y)


def catboost(X, y, labels):
    import catboost

    kind = catboost.CatBoostClassifier if labels else catboost.CatBoostRegressor
    jobs = int(os.environ.get("OMP_NUM_THREADS", -1))
    return _each_output(kind(verbose=0, allow_writing_files=False, thread_count=jobs), X, y)


def xrfm(X, y, labels):
    """It wants standardised data, and rows to validate on: a fifth of the training rows."""
    import xrfm

    features, targets = StandardScaler().fit(X), StandardScaler().fit(y.reshape(len(y), -1))
    A, b = features.transform(X), targets.transform(y.reshape(len(y), -1))
    A, A_held, b, b_held = train_test_split(
        np.float32(A), np.float32(b), test_size=0.2, random_state=0
    )
    machine = xrfm.xRFM(device="cpu", tuning_metric="mse", random_state=0, verbose=False)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        machine.fit(A, b, A_held, b_held)

    class Fitted:
        def predict(self, X):
            return targets.inverse_transform(machine.predict(np.float32(features.transform(X))))

    return Fitted()


SIDES = {fit.__name__: fit for fit in (ours, scaled, lightgbm, catboost, xrfm)}
#: The strongest two are compared on regression alone.
FOR_LABELS = ("ours", "scaled", "lightgbm")


def measure(side, name):
    """The mean over the splits of each score, and of a fit's seconds."""
    found, labels = [], name not in REGRESSION
    for X, y, X_test, y_test in splits(name):
        start, cpu = time.perf_counter(), time.process_time()
        fitted = SIDES[side](X, y, labels)
        scores = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}
        predicted = fitted.predict(X_test).reshape(y_test.shape)
        if not labels:
            scores["rmse"] = np.sqrt(np.mean(((predicted - y_test) / y.std(axis=0)) ** 2))
        else:
            scores["accuracy"] = np.mean(predicted == y_test)
            if hasattr(fitted, "predict_proba"):
                chances = fitted.predict_proba(X_test)
                scores["log loss"] = log_loss(y_test, chances, labels=fitted.classes_)
        found.append(scores)
    return {key: float(np.mean([scores[key] for scores in found])) for key in found[0]}


def _can_run(side, name):
    installed = side in ("ours", "scaled") or importlib.util.find_spec(side)
    return (name in REGRESSION or side in FOR_LABELS) and installed and is_present(name)


def show(results, names, score):
    rows = {side: {n: results.get((side, n), {}).get(score) for n in names} for side in SIDES}
    rows = {side: row for side, row in rows.items() if any(row.values())}
    if not rows:
        return
    print(f"\n| {score} | {' | '.join(rows)} |\n{'|---' * (1 + len(rows))}|")
    for name in names:
        if any(cells := [row[name] for row in rows.values()]):
            print(f"| {name} | {' | '.join('' if c is None else f'{c:.4g}' for c in cells)} |")
    for side in [side for side in rows if side != "ours" and "ours" in rows]:
        pairs = zip(rows["ours"].values(), rows[side].values(), strict=True)
        if ratios := [a / b for a, b in pairs if a and b]:
            print(
                f"ours over {side}: geometric mean {np.exp(np.log(ratios).mean()):.3f}, at most "
                f"{max(ratios):.3f}, below 1 on {sum(r < 1 for r in ratios)} of {len(ratios)}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=REGRESSION + CLASSIFICATION)
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument("--keep", type=Path)
    options, results = parser.parse_args(), {}
    for name in options.sets:
        for side in SIDES:
            path = options.keep and options.keep / f"{side}-{name}.json"
            if side in options.sides and _can_run(side, name):
                results[side, name] = measure(side, name)
                if path:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(json.dumps(results[side, name]))
            elif path and path.exists():
                results[side, name] = json.loads(path.read_text())
    for score in ("rmse", "accuracy", "log loss", "seconds", "cpu"):
        show(results, options.sets, score)


if __name__ == "__main__":
    main()
