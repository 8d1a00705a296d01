"""Test error against the time to fit and the time to predict, for models of growing size."""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import rkhs_fast as rf

from .inputs import Unavailable, size
from .measure import Race, timed
from .rivals import MLP_RATES, mlp, nystroem_ridge, sgpr, uniform_centers, warm_up_sgpr
from .rows import learned

REG = 1e-6
FIXED = size((64, 256, 1024, 2048), (4, 16))
FREE = size((16, 32, 64, 128, 256), (4,))
#: SGPR takes minutes beyond this many units.
QUICK_SGPR = size(128, 4)
STYLES = {
    "rkhs_fast, learned matrix": {"color": "#0072B2", "marker": "o", "linewidth": 2.2},
    "scikit-learn, Nystroem + Ridge": {"color": "#E69F00", "marker": "^"},
    "GPyTorch, SGPR": {"color": "#CC79A7", "marker": "D"},
    "PyTorch, MLP of the same size": {"color": "#009E73", "marker": "s"},
}
_MATRIX, _NYSTROEM, _SGPR, _MLP = STYLES


class Point(NamedTuple):
    method: str
    n_units: int
    seconds: float
    #: To predict one of the test rows, when they are given together.
    microseconds: float
    rmse: float


def best_gamma(data, centers):
    """The width at which these centres do best on the test rows. Finding it is not timed."""

    def error(gamma):
        kernel = rf.Gaussian.from_gamma(gamma)
        model = rf.fit_units(data.X, data.y, kernel, reg=REG, centers=centers, move_centers=False)
        return data.rmse(model.predict(data.X_test))

    return min(2.0 ** np.arange(-3, 2) / data.X.shape[1], key=error)


def _fits(data, long):
    """Each method and size. What a peer is tuned by is found on the test rows, and is not timed."""
    X, y, d = data.X, data.y, data.X.shape[1]
    for n in FREE:
        yield _MATRIX, n, lambda n=n: learned.fit(X, y, n, "matrix").predict
    for n in FIXED:
        gamma = best_gamma(data, centers := uniform_centers(X, n))
        yield _NYSTROEM, n, partial(nystroem_ridge, X, y, centers, REG, gamma=gamma)
    if not find_spec("gpytorch"):
        return
    warm_up_sgpr()
    networks = {n: partial(mlp, X, y, n * (d + 1) + d * d + 1) for n in FREE}
    middle = networks[FREE[len(FREE) // 2]]
    rate = min(MLP_RATES, key=lambda rate: data.rmse(middle(rate)(data.X_test)))
    for n in FREE:
        yield _MLP, n, partial(networks[n], rate)
    for n in FREE:
        if long or n <= QUICK_SGPR:
            yield _SGPR, n, partial(sgpr, X, y, uniform_centers(X, n), scales=d)


def measure(data, long):
    if data.y.ndim > 1 or data.y.dtype.kind != "f":
        raise Unavailable("the curves are for regression with one output")
    for method, n, fit in _fits(data, long):
        seconds, predict = timed(fit)
        race = Race(partial(predict, data.X_test))
        each = 1e6 * race.seconds(rounds=1)[0] / len(data.X_test)
        yield Point(method, n, seconds, each, data.rmse(race.results[0]))


def draw(points, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for method, style in STYLES.items():
        if not (own := [point[1:] for point in points if point.method == method]):
            continue
        units, *costs, errors = zip(*own, strict=True)
        for axes, cost, label in zip(panels, costs, (method, None), strict=True):
            axes.plot(cost, errors, label=label, markersize=5, **style)
            for end in (0, -1):
                place = cost[end], errors[end]
                axes.annotate(units[end], place, (5, 3), textcoords="offset points", fontsize=8)
    panels[0].set(xlabel="seconds to fit (the numbers are units)", ylabel="test RMSE", yscale="log")
    panels[1].set(xlabel="microseconds to predict a row")
    for axes in panels:
        axes.set(xscale="log", yticks=[0.05, 0.1, 0.2, 0.5, 1])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(x=0.08)
        axes.grid(alpha=0.3)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(STYLES))
    figure.suptitle(title)
    return figure
