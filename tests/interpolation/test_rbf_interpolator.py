"""The drop-in `RBFInterpolator`: SciPy's own tests, its values, and what it adds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate

from rkhs_fast.interpolate import RBFInterpolator

theirs = pytest.importorskip("scipy.interpolate.tests.test_rbfinterp")

# SciPy's own tests, which the fixture below points at our class. One patches a private method.
globals().update(
    {
        name: type(name, (cls,), {"test_chunking": None, "pytestmark": []})
        for name, cls in vars(theirs).items()
        if name.startswith("TestRBFInterpolator")
    }
)

KERNELS = sorted(theirs._AVAILABLE)
_rng = np.random.default_rng(0)
X, Q = _rng.uniform(0, 9, (300, 2)), _rng.uniform(-1, 10, (50, 2))
Y = np.sin(X) @ [[1, 2j], [3, 1]]


@pytest.fixture(autouse=True)
def swapped(monkeypatch):
    monkeypatch.setattr(theirs, "RBFInterpolator", RBFInterpolator)


@pytest.fixture
def xp():
    return np


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"neighbors": 25},
        {"smoothing": X[:, 0] / 50, "degree": 3},
        {"degree": -1, "neighbors": 9},
        {"degree": -1},
    ],
    ids=lambda options: "-".join(options),
)
def test_values_are_scipys_and_gradients_are_theirs(kernel, options):
    options = options | {"kernel": kernel, "epsilon": 2.5}
    ours, expected = RBFInterpolator(X, Y, **options), interpolate.RBFInterpolator(X, Y, **options)
    assert_allclose(ours(Q), expected(Q), rtol=1e-6, atol=1e-6)
    slopes = np.stack([ours(Q + step) - ours(Q - step) for step in 1e-4 * np.eye(2)], -1) / 2e-4
    assert_allclose(ours.gradient(Q), slopes, rtol=1e-3, atol=1e-3)
    assert ours(Q[:0]).shape == (0, 2) and ours.gradient(Q[:0]).shape == (0, 2, 2)


@pytest.mark.parametrize("options", [{}, {"neighbors": 60}, {"method": "local"}], ids=str)
def test_smoothing_is_chosen(options, rng):
    noisy = (f := Y[:, 0].real) + 0.5 * rng.normal(size=300)
    spline = RBFInterpolator(X, noisy, smoothing="auto", **options)
    assert np.std(spline(X) - f) < 0.3
    assert np.std(RBFInterpolator(X, noisy, smoothing=spline.smoothing)(X) - spline(X)) < 0.1


def test_the_local_route_interpolates(rng):
    A = rng.uniform(0, 900, (4000, 2)) + np.array([4e5, 5.6e6])
    y = np.sin(A / 40).sum(axis=1)
    local, exact = (RBFInterpolator(A[:3000], y[:3000], method=m) for m in ("local", "exact"))
    assert_allclose(local(A[:3000]), y[:3000], atol=1e-3)
    assert np.std(local(A[3000:]) - y[3000:]) < 2 * np.std(exact(A[3000:]) - y[3000:])


@pytest.mark.parametrize("neighbors", [None, 20])
def test_copies_frames_and_lines(neighbors):
    frame, y = pd.DataFrame(X, columns=["east", "north"]), Y.real
    twice = RBFInterpolator(pd.concat([frame, frame]), np.r_[y, y], neighbors)
    found = twice(pd.DataFrame({"north": Q[:, 1], "east": Q[:, 0]}))
    assert_allclose(found, RBFInterpolator(X, y, neighbors)(Q), atol=1e-8)
    with pytest.raises(np.linalg.LinAlgError, match="points 0 and 300 are the same"):
        RBFInterpolator(np.r_[X, X[:1]], np.r_[y, y[:1] + 1], neighbors)
    with pytest.raises(np.linalg.LinAlgError, match="on one line"):
        RBFInterpolator(X[:, :1] * [0.3, 0.7], y, neighbors)(Q)


def surface(P):
    return np.sin(3 * P[:, 0]) + P[:, 1] * np.cos(2 * P[:, 0])


@pytest.mark.parametrize("neighbors", [None, 30])
def test_a_result_that_rounding_has_ruined_is_refused(neighbors, rng):
    points = 2000 * rng.random((200, 2)) + [5e5, 5.4e6]
    points[1] = points[0] + [1e-9, 0]
    with pytest.raises(np.linalg.LinAlgError, match="too close"):
        RBFInterpolator(points, rng.normal(size=200), neighbors)(points)


def test_neighbours_with_features_in_different_units(rng):
    P, queries, units = rng.random((300, 2)), rng.uniform(0.2, 0.8, (20, 2)), [3e7, 10]
    spline = RBFInterpolator(P * units, surface(P), 30, kernel="quintic")
    assert_allclose(spline(queries * units), surface(queries), atol=0.05)
    assert_allclose(spline.powers, interpolate.RBFInterpolator(P, P, kernel="quintic").powers)


def test_a_local_spline_with_a_few_exact_points(rng):
    P, queries = rng.random((300, 2)), rng.uniform(0.1, 0.9, (200, 2))
    given = P, surface(P) + 0.1 * rng.normal(size=300), None, np.arange(300) >= 20
    local, exact = (RBFInterpolator(*given, method=method) for method in ("local", "exact"))
    assert np.std(local(queries) - surface(queries)) < 1.5 * np.std(
        exact(queries) - surface(queries)
    )


def test_the_chosen_smoothing_ignores_the_outputs_units(rng):
    P = rng.random((200, 2))
    values = surface(P)[:, None] + [0, 0.1] * rng.normal(size=(200, 2))
    plain, scaled = (RBFInterpolator(P, values * [unit, 1], smoothing="auto") for unit in (1, 1024))
    assert_allclose(scaled(P)[:, 1], plain(P)[:, 1])
    assert_allclose(RBFInterpolator(P[:3], values[:3], smoothing="auto")(P[:3]), values[:3])
