"""Test error against units and against fit time, for Gaussian units with one length scale."""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import rkhs_fast as rf

from .inputs import Unavailable, size
from .measure import timed
from .rivals import nystroem_ridge, sgpr, uniform_centers, warm_up_sgpr

REG = 1e-6
FIXED = size((16, 32, 64, 128, 256, 512, 1024, 2048), (2, 4, 8, 16))
FREE = size((16, 32, 64, 128, 256, 512), (2, 4, 8))
#: SGPR takes minutes beyond this many units.
QUICK_SGPR = size(128, 4)
STYLES = {
    "rkhs_fast, free centres": {"color": "#0072B2", "marker": "o", "linewidth": 2.2},
    "rkhs_fast, fixed centres": {"color": "#56B4E9", "marker": "s"},
    "scikit-learn, Nystroem + Ridge": {"color": "#E69F00", "marker": "^"},
    "GPyTorch, SGPR": {"color": "#CC79A7", "marker": "D"},
}
_FREE, _FIXED, _NYSTROEM, _SGPR = STYLES


class Point(NamedTuple):
    method: str
    n_units: int
    seconds: float
    rmse: float


def best_gamma(data, centers):
    """The width at which these centres do best on the test rows. Finding it is not timed."""

    def error(gamma):
        kernel = rf.Gaussian.from_gamma(gamma)
        model = rf.fit_units(data.X, data.y, kernel, reg=REG, centers=centers, move_centers=False)
        return data.rmse(model.predict(data.X_test))

    return min(2.0 ** np.arange(-3, 2) / data.X.shape[1], key=error)


def measure(data, long):
    """A Point for each method and size. Fixed centres get their best width; the rest learn it."""
    X, y = data.X, data.y
    if y.ndim > 1 or y.dtype.kind != "f":
        raise Unavailable("the curves are for regression with one output")
    if with_sgpr := find_spec("gpytorch"):
        warm_up_sgpr()

    def ours(gamma, **options):
        return rf.fit_units(X, y, rf.Gaussian.from_gamma(gamma), reg=REG, **options).predict

    for n in FIXED:
        centers = uniform_centers(X, n)
        gamma = best_gamma(data, centers)
        fits = {_FIXED: partial(ours, gamma, n_units=n, move_centers=False)}
        if n in FREE:
            fits[_FREE] = partial(ours, 1 / X.shape[1], n_units=n, learn_scale=True)
        fits[_NYSTROEM] = partial(nystroem_ridge, X, y, centers, REG, gamma=gamma)
        if n in FREE and with_sgpr and (long or n <= QUICK_SGPR):
            fits[_SGPR] = partial(sgpr, X, y, centers)
        for method, fit in fits.items():
            seconds, predict = timed(fit)
            yield Point(method, n, seconds, data.rmse(predict(data.X_test)))


def draw(points, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    by_units, by_time = figure.subplots(1, 2, sharey=True)
    for method, style in STYLES.items():
        if not (own := [point[1:] for point in points if point.method == method]):
            continue
        units, seconds, errors = zip(*own, strict=True)
        by_units.plot(units, errors, label=method, markersize=5, **style)
        by_time.plot(seconds, errors, markersize=5, **style)
        for end in (0, -1):
            place = seconds[end], errors[end]
            by_time.annotate(units[end], place, (5, 3), textcoords="offset points", fontsize=8)
    by_time.margins(0.08)
    by_units.set_xscale("log", base=2)
    worst = max(point.rmse for point in points)
    by_units.set(xlabel="units", ylabel="test RMSE", ylim=(0, 1.08 * worst), xticks=FIXED)
    by_time.set(xscale="log", xlabel="fit time in seconds (the numbers are units)")
    for axes in (by_units, by_time):
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(STYLES))
    figure.suptitle(title)
    return figure
