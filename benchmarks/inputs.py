"""The benchmarks' data and sizes. ``RKHS_FAST_BENCH_SMALL=1`` makes them all tiny."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import datasets

SMALL = os.environ.get("RKHS_FAST_BENCH_SMALL", "0") not in ("", "0")
REGRESSION = ("kin40k", "pol", "nycflights", "sarcos_test")
CLASSIFICATION = ("magic", "letter")


class Unavailable(NotImplementedError):
    """A peer or a data set is missing. asv skips a benchmark whose set-up raises this."""


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def rmse(self, predictions):
        return float(np.sqrt(np.mean((predictions - self.y_test) ** 2)))

    def accuracy(self, labels):
        return float(np.mean(labels == self.y_test))


def size(full, small):
    return small if SMALL else full


def require(module):
    if module and not find_spec(module):
        raise Unavailable(f"{module} is not installed")


def path_of(name):
    folder = os.environ.get("RKHS_FAST_DATA")
    if not folder or not (path := Path(folder) / f"{name}.npz").exists():
        raise Unavailable(f"RKHS_FAST_DATA names no folder with {name}.npz")
    return path


def real(name, rows=None, **split):
    """The standard split of a data set, with the first `rows` of its training rows."""
    path_of(name)
    X, y, X_test, y_test = datasets.load(name, **split)
    train, test = slice(size(rows, 250)), slice(size(None, 100))
    return Split(X[train].copy(), y[train].copy(), X_test[test].copy(), y_test[test].copy())


def synthetic(m, n, d, outputs=()):
    """Normal rows X, a noisy smooth y, centres Z and weights W."""
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(m, d)), rng.normal(size=(n, d))
    directions = rng.normal(size=(d, *outputs)) / np.sqrt(d)
    y = np.sin(2 * np.einsum("ij,j...->i...", X, directions)) + 0.1 * rng.normal(size=(m, *outputs))
    return X, y, Z, rng.normal(size=(n, *outputs)) / np.sqrt(n)
