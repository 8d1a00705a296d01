"""Measure how far n-unit models are from the exact optimum, beside the certificate and the bounds.

Usage: python examples/excess.py [FIGURE or FOLDER]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import rkhs_fast as rf
from rkhs_fast import plot

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path", nargs="?", type=Path, default=Path(), help="where to put the figure")
path = parser.parse_args().path

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, size=(1500, 4))
y = np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + np.tanh(X[:, 2] * X[:, 3])
y += 0.1 * rng.normal(size=len(X))
kernel, reg, sizes = rf.Gaussian(1.0), 1e-3, [2, 4, 8, 16, 32, 64, 128]

exact = rf.fit_exact(X, y, kernel, reg=reg)
families = {
    label: [
        rf.fit_units(X, y, kernel, reg=reg, n_units=n, centers="greedy", move_centers=move)
        for n in sizes
    ]
    for label, move in [("centres from the data", False), ("free centres", True)]
}

table = {}
for name, models in zip(["data", "free"], families.values(), strict=True):
    table[name] = [model.info.objective - exact.info.objective for model in models]
    table["certified " + name] = [rf.certify(model, X, y).excess for model in models]
for method in reversed(rf.bounds.METHODS):
    table[method] = rf.bounds.rate(X, y, kernel, reg=reg, method=method).excess(sizes)
print(f"{'units':15}", *(f"{n:9}" for n in sizes))
for name, values in table.items():
    print(f"{name:15}", *(f"{value:9.2e}" for value in values))

plt.rc("axes.spines", top=False, right=False)
plt.rc("axes", grid=True, titlelocation="left", titlesize=11)
plt.rc("grid", color="0.92")
figure, (near, far) = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
plot.excess(families, X, y, exact=exact, methods=(), ax=near)
near.legend(frameon=False, fontsize=9, loc="lower left")
near.set_title("The certificate follows the true excess")
plot.excess(families, X, y, exact=exact, ax=far)
far.legend(
    handles=far.lines[:5], frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1)
)
far.set(title="The a-priori bounds lie far above it", ylabel="")
figure.savefig(path / "excess.png" if path.is_dir() else path, dpi=130)
