"""Grid scattered elevations with a local Gaussian process, and map its error bars.

Usage: python examples/elevations.py [FIGURE or FOLDER]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook

import rkhs_fast as rf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path", nargs="?", type=Path, default=Path(), help="where to put the figure")
path = parser.parse_args().path

# matplotlib's sample of the Jacksboro fault stands in for the ground. Its grid is in kilometres.
ground = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
grid = np.indices(ground.shape).reshape(2, -1).T[:, ::-1] * [0.0745, 0.0926]

# The survey thins out to the east, and misses a round patch.
rng = np.random.default_rng(0)
reached = np.hypot(*(grid - [9, 20]).T) > 1.2
surveyed = reached & (rng.random(len(grid)) < 0.6 * np.exp(-grid[:, 0] / 14))

gp = rf.fit_gp(grid[surveyed], ground.ravel()[surveyed])  # so many rows get a local process
mean, band = gp.predict(grid), 1.96 * np.sqrt(gp.std(grid) ** 2 + gp.noise)
errors = (mean - ground.ravel())[~surveyed]
print(f"{surveyed.sum()} points in {gp.model.n_cells} cells")
print(f"elsewhere, the median error is {np.median(np.abs(errors)):.1f} m,", end=" ")
print(f"and the 95% band holds {np.mean(np.abs(errors) < band[~surveyed]):.1%} of the ground")

figure, panels = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained", sharey=True)
extent = 0, grid[:, 0].max(), grid[:, 1].max(), 0
maps = {"elevation (m)": (mean, "terrain", "linear"), "95% error bar (m)": (band, "magma", "log")}
for ax, (title, (values, colours, scale)) in zip(panels, maps.items(), strict=True):
    figure.colorbar(ax.imshow(values.reshape(ground.shape), colours, scale, extent=extent), ax=ax)
    ax.set(title=title, xlabel="km")
figure.savefig(path / "elevations.png" if path.is_dir() else path, dpi=110)
