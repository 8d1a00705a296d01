"""The real data sets, read from the folder that ``RKHS_FAST_DATA`` names."""

import os
from pathlib import Path

import numpy as np


def load(name, seed=0, raw=False):
    """X, y, X_test, y_test on the standard split.

    After a fixed shuffle the first 64% of the rows train and the last 20% test. Features and
    regression targets are standardised by the training rows, in float64. Class labels stay the
    integers 0, 1, ...: "magic" has 2 classes and "letter" 26. Another `seed` gives another split,
    and a `raw` one keeps the units of the data.
    """
    with np.load(Path(os.environ["RKHS_FAST_DATA"]) / f"{name}.npz") as file:
        X, y, labelled = file["X"], file["y"], "classes" in file
    m = len(X)
    order = np.random.default_rng(seed).permutation(m)
    train, test = order[: m * 64 // 100], order[m - m // 5 :]
    if not raw:
        X, y = _standardised(X, train), y if labelled else _standardised(y, train)
    return X[train], y[train], X[test], y[test]


def _standardised(values, train):
    values = values.astype(np.float64)
    return (values - values[train].mean(axis=0)) / values[train].std(axis=0)
