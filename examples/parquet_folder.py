"""From a folder of Parquet files to a saved model, without loading the table.

Usage: python examples/parquet_folder.py [--folder FOLDER] [--target COLUMN] [--model FILE]

Without a folder, it writes a small table to a temporary one. It needs rkhs_fast[dask].
"""

import argparse
import tempfile
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

import rkhs_fast as rf


def write_table(folder, files=6, rows=20_000):
    """Sorted by day, as logs are, so that no one file is typical."""
    rng = np.random.default_rng(0)
    for index in range(files):
        day = np.linspace(index, index + 1, rows) * 365 / files
        wind, load = rng.gamma(4, 2, rows), rng.uniform(0, 1000, rows)
        y = np.cos(2 * np.pi * day / 365) * np.tanh(wind / 8) + np.sin(load / 300)
        columns = {"day": day, "wind": wind, "load": load, "y": rng.normal(y, 0.1)}
        pd.DataFrame(columns).to_parquet(folder / f"part-{index}.parquet")


def learn(folder, target, path):
    table = dd.read_parquet(folder)
    X, y = table.drop(columns=target), table[target]

    # Length scales do the work of standardising, and are saved with the model.
    kernel = rf.Gaussian(1.5 * X.std().compute().to_numpy())
    model = rf.fit_units(X, y, kernel, reg=1e-7, n_units=64, move_centers=False, intercept=True)
    model.save(path)

    saved, features = rf.load(path), list(X.columns)
    table = table.map_partitions(lambda part: part.assign(f=saved.predict(part[features])))  # lazy
    rows, square, spread = dask.compute(y.size, ((table["f"] - table[target]) ** 2).mean(), y.std())
    print(f"{rows} rows in {table.npartitions} partitions; {model.n_units} units saved to {path}")
    print(f"training RMSE {square**0.5:.3f}, against {spread:.3f} for a constant")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="Parquet files with numeric columns")
    parser.add_argument("--target", default="y", help="the column to predict from the others")
    parser.add_argument("--model", type=Path, default=Path("model.npz"), help="where to save")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            write_table(Path(scratch))
        learn(arguments.folder or scratch, arguments.target, arguments.model)
