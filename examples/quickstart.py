"""Fit an exact kernel model and two small ones, and compare their errors and their speeds.

Usage: python examples/quickstart.py [DATA.npz]
"""

import argparse
import zipfile
from functools import partial
from time import perf_counter

import numpy as np

import rkhs_fast as rf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", nargs="?", help="an .npz file with X and regression targets y")
parser.add_argument("--rows", type=int, default=10000, help="the most rows to train or test on")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
if arguments.data is None:
    X = rng.uniform(-2, 2, size=(12500, 5))
    y = np.sin(2 * X[:, 0] + X[:, 1]) * np.cos(X[:, 2] - X[:, 3]) + X[:, 4] ** 2 / 4
    y += 0.1 * rng.normal(size=len(X))
else:
    if not zipfile.is_zipfile(arguments.data):
        parser.error(f"{arguments.data} is missing, or is not an .npz file")
    with np.load(arguments.data) as file:
        if not {"X", "y"} <= set(file):
            parser.error(f"{arguments.data} must hold X and y, but holds {', '.join(file)}")
        X, y = file["X"].astype(float), file["y"].astype(float)
    if X.ndim != 2 or y.shape[:1] != X.shape[:1]:
        parser.error(f"X must be a matrix with one row per target, got {X.shape} and {y.shape}")

# Hold out a fifth of the rows, and standardise by the others.
train, test = np.split(rng.permutation(len(X)), [len(X) * 4 // 5])
train, test = train[: arguments.rows], test[: arguments.rows]
X, y = ((a - a[train].mean(0)) / np.where(a[train].std(0) > 0, a[train].std(0), 1) for a in (X, y))
X, y, X_test, y_test = X[train], y[train], X[test], y[test]

kernel, reg = rf.Gaussian(length_scale=0.7 * np.sqrt(X.shape[1])), 1e-6
fits = {"exact": partial(rf.fit_exact, X, y, kernel, reg=reg)}
for n in (16, 64):
    # These learn a linear map of the features along with their centres.
    fits[f"n = {n}"] = partial(
        rf.fit_units, X, y, kernel, reg="auto", n_units=n, learn_scale="matrix", max_time=5
    )

print(f"{len(X)} training rows, {len(X_test)} test rows, {X.shape[1]} features")
print("Errors are in standard deviations of y. A fit of n units gets at most five seconds.\n")
print(f"{'model':8}{'units':>7}{'test RMSE':>12}{'fit (s)':>10}{'predict (ms)':>15}")
for name, fit in fits.items():
    start = perf_counter()
    model = fit()
    fitted = perf_counter()
    predictions = model.predict(X_test)
    predicted = perf_counter()
    error = np.sqrt(np.mean((predictions - y_test) ** 2))
    print(
        f"{name:8}{model.n_units:7}{error:12.4f}{fitted - start:10.2f}"
        f"{1e3 * (predicted - fitted):15.2f}"
    )
