"""What the choices of `fit_units` buy, and its test error beside other libraries' n-unit models.

"centers" and "search" print tables of E. "shapes" and "curves" print test errors; the last draws.
"""

import argparse
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import rkhs_fast as rf
from benchmarks import curves, table
from benchmarks.inputs import CLASSIFICATION, REGRESSION, Unavailable, real, size
from benchmarks.measure import duration, timed

SELECTIONS = ("uniform", "kmeans", "pivoted", "greedy", "auto")
SEARCHES = ("restarts", "noisy", "anneal", "genetic")
SHAPES = ("number", "vector", "matrix", "auto")
SMALL_SETS = ("concrete", "energy", "airfoil", "wine", "gas", "skillcraft")
#: A search's E is also read off at these multiples of the plain fit's time.
MULTIPLES = (2, 5, 10)


def fitter(name, rows, n_units):
    """`fit_units` with the same settings for every data set. Classes get the square loss too."""
    X, y, *_ = real(name, rows)
    if name in CLASSIFICATION:
        y = np.eye(y.max() + 1)[y]
    kernel = rf.Gaussian.from_gamma(1 / X.shape[1])
    return partial(rf.fit_units, X, y, kernel, reg=1e-6, n_units=size(n_units, 4), intercept=True)


def centers(name, arguments):
    fit = fitter(name, 8000, 64)
    for move in (False, True):
        cells = []
        for selection in SELECTIONS:
            call = partial(fit, centers=selection, move_centers=move)
            runs = [timed(partial(call, random_state=seed)) for seed in range(arguments.seeds)]
            seconds, value = np.mean([(run.seconds, run.result.info.objective) for run in runs], 0)
            cells.append(f"{value:.4g} in {duration(seconds)}")
        table.line(name, "moved" if move else "fixed", *cells)


def traced(fit, **options):
    """The time and E of each iteration, and of the fitted model."""
    trace = []
    seconds, model = timed(
        partial(fit, callback=lambda s: trace.append((s.elapsed, s.objective)), **options)
    )
    return np.array([*trace, (seconds, model.info.objective)])


def search(name, arguments):
    fit, seeds = fitter(name, 3000, 24), range(arguments.seeds)
    plain = [traced(fit, random_state=seed)[-1] for seed in seeds]
    seconds, value = np.mean(plain, axis=0)
    table.line(name, "none", duration(seconds), f"{value:.4g}", 1, *[1] * len(MULTIPLES))
    for method in SEARCHES:
        lines = []
        for seed, (seconds, value) in zip(seeds, plain, strict=True):
            times, values = traced(fit, search=method, random_state=seed).T
            # A search starts from the plain fit, and can always return that.
            early = [values[times <= k * seconds][-1:].min(initial=value) for k in MULTIPLES]
            lines.append([times[-1], values[-1], *np.array([values[-1], *early]) / value])
        seconds, value, *shares = np.mean(lines, axis=0)
        table.line(name, method, duration(seconds), f"{value:.4g}", *(f"{s:.3f}" for s in shares))


def shapes(name, arguments):
    """Each form of a learned kernel, and "auto". A small set has the mean of five splits."""
    count = size(5, 1) if len(real(name).y) < 1500 else 1
    for n in arguments.units:
        errors = np.zeros(4)
        for data in (real(name, arguments.rows, seed=seed) for seed in range(count)):
            d = data.X.shape[1]
            fit = partial(rf.fit_units, data.X, data.y, reg="auto", intercept=True)
            one, each = rf.Gaussian(d**0.5), rf.Gaussian(np.full(d, d**0.5))
            forms = (one, True), (each, True), (each, "matrix"), (each, "auto")
            models = (fit(kernel, n_units=size(n, 4), learn_scale=how) for kernel, how in forms)
            errors += [data.rmse(model.predict(data.X_test)) / count for model in models]
        table.line(name, n, *(f"{e:.4f}" for e in errors), f"{errors[3] / errors[:3].min():.3f}")


def error_curves(name, arguments):
    """The picture is redrawn after each fit, so that a run cut short still leaves one."""
    points = []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for point in curves.measure(real(name), arguments.long):
        points.append(point)
        times = duration(point.seconds), duration(point.microseconds / 1e6)
        table.line(name, point.method, point.n_units, *times, f"{point.rmse:.4f}")
        curves.draw(points, name).savefig(arguments.folder / f"error-{name}.png", dpi=130)


#: Each part, its data sets, and its columns.
PARTS = {
    "centers": (centers, REGRESSION + CLASSIFICATION, ["centres", *SELECTIONS]),
    "search": (
        search,
        ("kin40k", "pol", "magic"),
        ["search", "time", "E", "E / plain", *(f"at {k}x the plain time" for k in MULTIPLES)],
    ),
    "shapes": (shapes, SMALL_SETS + REGRESSION, ["units", *SHAPES, "auto / best"]),
    "curves": (error_curves, ("kin40k",), ["method", "units", "fit", "predict a row", "test RMSE"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--data", nargs="+", choices=SMALL_SETS + REGRESSION + CLASSIFICATION)
    parser.add_argument("--units", type=int, nargs="+", default=[32, 128], help="for the shapes")
    parser.add_argument("--rows", type=int, help="the most training rows for the shapes")
    parser.add_argument("--seeds", type=int, default=1, help="how many fits each E is a mean of")
    parser.add_argument("--long", action="store_true", help="draw SGPR at every size")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="for the pictures")
    arguments, status = parser.parse_args(), 0
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(PARTS)}")
    table.preamble()
    for part in arguments.parts or PARTS:
        run, names, columns = PARTS[part]
        table.header("data", *columns)
        for name in arguments.data or names:
            try:
                run(name, arguments)
            except Unavailable as error:
                table.line(name, f"skipped: {error}")
            except Exception as error:
                traceback.print_exc()
                table.line(name, f"**failed**: {error!r}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
