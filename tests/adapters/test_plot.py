"""The plots show the numbers that they claim to."""

import subprocess
import sys

import numpy as np
import pytest
import reference
from scipy import sparse

import rkhs_fast as rf

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")

import matplotlib.pyplot as plt  # noqa: E402

from rkhs_fast import plot  # noqa: E402

KERNEL = rf.Gaussian()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def curves(ax):
    ax.figure.draw_without_rendering()
    return {line.get_label(): line.get_data() for line in ax.lines}


def family(X, y, kernel=KERNEL, **problem):
    return [rf.fit_units(X, y, kernel, n_units=n, move_centers=False, **problem) for n in (4, 1, 2)]


def test_the_root_does_not_import_matplotlib():
    check = "import sys, rkhs_fast; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_excess_shows_the_truth_the_certificate_and_every_bound(rng):
    X, y = reference.make_data(rng, 30, 2)
    weight = rng.uniform(0.1, 1, 30)
    problem = {"reg": 0.01, "sample_weight": weight, "intercept": True}
    models, exact = family(X, y, **problem), rf.fit_exact(X, y, KERNEL, **problem)
    _, ax = plt.subplots()
    assert plot.excess({"few": models}, X, y, exact=exact, sample_weight=weight, ax=ax) is ax
    shown, models = curves(ax), sorted(models, key=lambda model: model.n_units)
    true = [model.info.objective - exact.info.objective for model in models]
    certified = [rf.certify(model, X, y, sample_weight=weight).excess for model in models]
    np.testing.assert_allclose(shown["few: true excess"], [[1, 2, 4], true])
    np.testing.assert_allclose(shown["few: certificate"], [[1, 2, 4], certified])
    for method in rf.bounds.METHODS:
        n, values = shown[f"bound: {method}"]
        rate = rf.bounds.rate(X, y, KERNEL, method=method, **problem)
        np.testing.assert_allclose(values, rate.excess(n))


def test_excess_draws_only_the_bounds_that_apply(rng):
    X, y = reference.make_data(rng, 30, 6)
    linear, capped = family(X, y, rf.Linear(), reg=0.01), family(X, y, reg=0.01, max_norm=0.1)
    bounds = {"bound: spectrum", "bound: solution", "bound: sharp"}
    assert set(curves(plot.excess(linear, X, y))) == {"certificate", *bounds}
    assert set(curves(plot.excess(linear, X, y, methods="sharp"))) == {
        "certificate",
        "bound: sharp",
    }
    assert set(curves(plot.excess(capped, X, y))) == {"certificate"}
    with pytest.raises(ValueError, match="needs a radial kernel"):
        plot.excess(linear, X, y, methods=["outputs"])
    with pytest.raises(ValueError, match="their kernel differs"):
        plot.excess(linear + capped, X, y)
    with pytest.raises(ValueError, match="no info"):
        plot.excess([rf.KernelModel(KERNEL, X, y)], X, y)


def test_leave_one_out_shows_each_output_and_the_best_reg(rng):
    X, y = reference.make_data(rng, 30, 2, k=2)
    path = rf.reg_path(X, y, KERNEL, [1.0, 1e-6, 1e-3])
    shown, order = curves(plot.leave_one_out(path)), np.argsort(path.regs)
    np.testing.assert_array_equal(shown["output 1"], [path.regs[order], path.loo_error[order, 1]])
    assert shown[f"best reg: {path.best_reg:.2g}"][0][0] == path.best_reg


def test_fit_in_one_dimension(rng):
    X, y = reference.make_data(rng, 30, 1, k=2)
    model = rf.KernelModel(KERNEL, [[-9.0], [1.0]], [[1.0, 2.0], [3.0, 4.0]], [0.5, 7.0])
    ax = plot.fit(model, sparse.csr_array(X), y.tolist(), output=1)
    (x, f), centers = curves(ax)["model"], curves(ax)["centres"]
    assert x.min() < -9
    assert x.max() > X.max()
    np.testing.assert_allclose(f, model.predict(x[:, None])[:, 1])
    np.testing.assert_allclose(centers, [[-9, 1], [9, 11]])
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), np.column_stack([X, y[:, 1]]))


@pytest.mark.parametrize(("n_units", "noise"), [(None, "auto"), (5, np.linspace(0.1, 1, 30))])
def test_the_bands_of_a_gaussian_process(rng, n_units, noise):
    X, y = reference.make_data(rng, 30, 1, k=2)
    gp = rf.fit_gp(X, y * [1, 3], n_units=n_units, noise=noise)
    ax = plot.fit(gp, output=1)
    assert ("centres" in curves(ax)) == bool(n_units)
    bands = {band.get_label(): band.get_paths()[0].vertices for band in ax.collections}
    noises = {"95% of f": 0} | ({} if n_units else {"95% of y": gp.noise})
    assert bands.keys() == noises.keys()
    for label, edge in bands.items():
        mean, std = gp.predict(edge[:, :1])[:, 1], gp.std(edge[:, :1])[:, 1]
        z = (edge[:, 1] - mean) / np.sqrt(std**2 + gp.output_scales[1] ** 2 * noises[label])
        np.testing.assert_allclose(np.abs(z), 1.96, atol=1e-3)
        assert z.min() < 0 < z.max()


def test_fit_in_two_dimensions(rng):
    X, y = reference.make_data(rng, 30, 2, "logistic")
    model = rf.fit_exact(X * [1, 3], y, KERNEL, reg=0.01, loss="logistic")
    ax = plot.fit(model, X * [1, 3], y)
    surface = ax.collections[0]
    grid = np.asarray(surface.get_coordinates()).reshape(-1, 2)
    np.testing.assert_allclose(surface.get_array().ravel(), model.predict(grid))
    np.testing.assert_array_equal(curves(ax)["centres"], model.centers.T)
    assert surface.norm(0) == 0.5


@pytest.mark.parametrize("d", [1, 2])
def test_fit_of_a_flat_model_with_one_centre(d):
    ax = plot.fit(rf.KernelModel(KERNEL, np.ones((1, d)), [0.0]), np.ones((1, d)))
    assert curves(ax)["centres"][0] == [1]


@pytest.mark.parametrize(
    ("d", "options", "cause"),
    [
        (3, {}, "this one has 3"),
        (1, {"output": 1}, "output must be below 1"),
        (1, {"y": [1.0]}, "y needs its X"),
        (1, {"X": [[1.0, 2.0]]}, "X has 2 features"),
        (1, {"X": [[1.0]], "y": [[1.0, 2.0]]}, "y has 2 outputs"),
    ],
)
def test_fit_names_bad_input_and_opens_no_figure(d, options, cause):
    with pytest.raises(ValueError, match=cause):
        plot.fit(rf.KernelModel(KERNEL, np.ones((1, d)), [1.0]), **options)
    assert not plt.get_fignums()
