"""A smoothing spline of scattered heights, and kriging with a drift beyond the edge of the data."""

import matplotlib.pyplot as plt
import numpy as np

import rkhs_fast as rf
from rkhs_fast.interpolate import RBFInterpolator

rng = np.random.default_rng(0)


def hills(X):
    return np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, 0]


X = rng.random((300, 2))
heights = hills(X) + 0.15 * rng.normal(size=300)
grid = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 100)]), axis=-1).reshape(-1, 2)
figure, axes = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
for ax, smoothing in zip(axes, [0.0, "auto"], strict=True):
    surface = RBFInterpolator(X, heights, smoothing=smoothing)(grid)
    ax.tricontourf(*grid.T, surface, np.linspace(-1, 2, 16), extend="both")
    ax.plot(*X.T, "k.", markersize=2)
    ax.set_title(f"smoothing={smoothing!r}: RMSE {np.std(surface - hills(grid)):.3f}")
figure.savefig("splines.png", dpi=80)


def drifting(x):
    return 2 * x[:, 0] + np.sin(3 * x[:, 0])


x, ahead = rng.uniform(0, 10, (80, 1)), np.linspace(0, 20, 400)[:, None]
y = drifting(x) + 0.1 * rng.normal(size=80)
figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for ax, trend in zip(axes, [0, "auto"], strict=True):
    gp = rf.fit_gp(x, y, trend=trend)
    mean, std = gp.predict(ahead), gp.std(ahead)
    ax.fill_between(ahead[:, 0], mean - 1.96 * std, mean + 1.96 * std, alpha=0.25)
    ax.plot(ahead, mean, "-", ahead, drifting(ahead), "k:", x, y, "k.")
    ax.set(title=f"fit_gp(x, y, trend={trend!r})", ylim=(-5, 50))
    print(f"trend={trend!r}: RMSE {np.sqrt(np.mean((mean - drifting(ahead)) ** 2)):.2f}")
figure.savefig("drift.png", dpi=80)
