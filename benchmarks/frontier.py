"""Test error against the time to fit, for exact, local and n-unit models beside the peers.

    python -m benchmarks.frontier [PICTURE]

Every fit tunes itself. Along a curve, the rows, the units or the trees grow.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from rkhs_fast.sklearn import KernelRegressor

from . import datasets, table
from .gp_rivals import vecchia
from .inputs import Split, real, size
from .measure import duration, timed
from .rivals import boosted_trees

STYLES = {
    "local, by rows": {"color": "#0072B2", "marker": "o", "linewidth": 2.2},
    "exact, by rows": {"color": "#56B4E9", "marker": "s"},
    "fixed centres, by units": {"color": "#009E73", "marker": "v"},
    "LightGBM, by trees": {"color": "#E69F00", "marker": "^"},
    "GPBoost's Vecchia model, by rows": {"color": "#CC79A7", "marker": "D"},
}
_LOCAL, _EXACT, _UNITS, _TREES, _VECCHIA = STYLES


def fits(X, y):
    """Each curve's name, a size, and a function that fits and returns a `predict`."""

    def ours(m, **options):
        return KernelRegressor(**options).fit(X[:m], y[:m]).predict

    def trees(count):
        return boosted_trees(X, y, count).predict

    m = len(X)
    for rows in m // 8, m // 4, m // 2, m:
        yield _LOCAL, rows, partial(ours, rows, method="local")
    for rows in size((2000, 4000, 8000, 16000), (100,)):
        yield _EXACT, rows, partial(ours, rows, method="exact")
    for n in size((256, 1024, 2048), (8,)):
        yield _UNITS, n, partial(ours, m, n_units=n, move_centers=False)
    for count in size((100, 400, 1600, 6400), (10,)) if find_spec("lightgbm") else ():
        yield _TREES, count, partial(trees, count)
    for rows in (m // 16, m // 4, m) if find_spec("gpboost") and X.shape[1] == 2 else ():
        yield _VECCHIA, rows, partial(vecchia, X[:rows], y[:rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=Path("error-time.png"))
    picture, figure = parser.parse_args().picture, Figure(figsize=(10, 4.5), layout="constrained")
    sets = {
        "kin40k, in standard units": real("kin40k"),
        "100000 elevations, in metres": Split(*datasets.elevations(size(100_000, 400))),
    }
    table.preamble()
    table.header("data", "method", "size", "fit", "test RMSE")
    for axes, (title, data) in zip(figure.subplots(1, 2), sets.items(), strict=True):
        points = {}
        for method, count, fit in fits(data.X, data.y):
            seconds, predict = timed(fit)
            points.setdefault(method, []).append(
                (seconds, error := data.rmse(predict(data.X_test)))
            )
            table.line(title, method, count, duration(seconds), f"{error:.4g}")
        for method, own in points.items():
            axes.loglog(*zip(*own, strict=True), label=method, markersize=5, **STYLES[method])
        axes.set(title=title, xlabel="seconds to fit", ylabel="test RMSE")
        for axis in axes.xaxis, axes.yaxis:
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3
    )
    figure.savefig(picture, dpi=130)


if __name__ == "__main__":
    main()
