"""Forecast a monthly series with a sum of kernels, and split it into its trend and its season.

Usage: python examples/seasonal.py [FIGURE or FOLDER]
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
age = np.arange(14 * 12) / 12
trend = 300 + 3 * age + 6 * np.sin(age / 1.6)
season = (5 + 0.4 * age) * (np.sin(2 * np.pi * age) + 0.4 * np.cos(4 * np.pi * age))
X, y = 2010 + age[:, None], trend + season + 1.5 * rng.normal(size=len(age))
past = age < 11

# Only the period needs a guess. Each factor of 1 gives its term an amplitude to learn.
kernel = 1 * rf.Gaussian() + 1 * (rf.Periodic(period=1.0) * rf.Gaussian())
gp = rf.fit_gp(X[past], y[past], kernel)
print(f"period {gp.kernel.k2.kernel.k1.period:.4f} years, noise {gp.noise**0.5:.2f}")

errors = y[~past] - gp.predict(X[~past])
inside = np.abs(errors) < 1.96 * np.sqrt(gp.std(X[~past]) ** 2 + gp.noise)
print(f"the next {len(errors)} months: RMSE {np.sqrt(np.mean(errors**2)):.2f}")
print(f"{inside.sum()} of them lie in their 95% intervals")
assert inside.mean() > 0.75

# The mean is a weighted sum of kernels, so each term has its share of it.
smooth = gp.model.intercept + rf.matvec(gp.kernel.k1, X, gp.model.centers, gp.model.weights)

_, ax = plt.subplots(figsize=(9, 3.8), layout="constrained")
ax.plot(X, smooth, c="0.2", lw=1, label="trend")
plot.fit(gp, X, y, ax=ax)
ax.axvline(X[past].max(), c="0.4", ls=":", lw=1)
ax.set(xlabel="year; the data right of the dotted line were not fitted", ylabel="y")
ax.set_xlim(X.min(), X.max())
ax.figure.savefig(path / "seasonal.png" if path.is_dir() else path, dpi=110)
