"""An update of a process of n units keeps what it knew, learns the new rows, and stays honest."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf

OLD, NEW, SD = (0, 5), (5, 10), 0.05


def truth(X):
    return np.sin(3 * X[:, 0]) * np.cos(X[:, 1:].sum(axis=1) / 2)


def draw(rng, region, m=500, d=1):
    """Rows in the order of their first feature, which is the hardest for small updates."""
    X = np.c_[np.sort(rng.uniform(*region, m)), rng.uniform(0, 2, (m, d - 1))]
    return X, truth(X) + SD * rng.normal(size=m)


def errors(gp, X, units=1.0):
    """The root mean square of the error, as it is and in standard deviations."""
    error = gp.predict(X) - np.multiply.outer(truth(X), units)
    return [np.sqrt(np.mean(e**2, axis=0)) for e in (error, error / gp.std(X))]


def streamed(gp, X, y, step):
    for first in range(0, len(y), step):
        gp = gp.updated(X[first : first + step], y[first : first + step])
    return gp


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("step", [500, 4])
@pytest.mark.parametrize(
    ("d", "n_units", "kernel"), [(1, 20, None), (1, 9, None), (1, 20, rf.Gaussian()), (3, 40, None)]
)
def test_a_new_region(seed, step, d, n_units, kernel):
    rng = np.random.default_rng(seed)
    old, new = draw(rng, OLD, d=d), draw(rng, NEW, d=d)
    gp = rf.fit_gp(*old, kernel, n_units=n_units)
    more = streamed(gp, *new, step)
    rows = map(np.concatenate, zip(old, new, strict=True))
    exact = rf.fit_gp(*rows, gp.kernel, noise=gp.noise, learn=False)
    for region, best in [(OLD, gp), (NEW, exact)]:
        X, _ = draw(rng, region, d=d)
        error, score = errors(more, X)
        assert error < 1.5 * errors(best, X)[0]
        assert 0.25 < score < 1.6
    assert_array_equal(more.model.centers[:n_units], gp.model.centers)


def test_several_outputs_through_files_and_pickles(rng, tmp_path):
    units = np.array([1.0, -1e4])

    def outputs(region):
        X, y = draw(rng, region)
        return X, np.c_[y, truth(X) + SD * rng.normal(size=500)] * units

    gp = kept = more = rf.fit_gp(*outputs(OLD), n_units=20)
    X, Y = outputs(NEW)
    for part in np.split(np.arange(500), 4):
        more.save(tmp_path / "gp")
        more = pickle.loads(pickle.dumps(rf.load(tmp_path / "gp"))).updated(X[part], Y[part])
        kept = kept.updated(X[part], Y[part])
    assert_array_equal([more.predict(X), more.std(X)], [kept.predict(X), kept.std(X)])
    for rows in (X - 5, X):
        error, score = errors(more, rows, units)
        assert (error < 1.5 * errors(gp, X - 5, units)[0]).all()
        assert_allclose(score, 1, atol=0.5)


@pytest.mark.parametrize("step", [3000, 50])
def test_rows_like_the_old_ones_add_few_centres(rng, step):
    gp = rf.fit_gp(*draw(rng, OLD, d=3), n_units=40)
    X, y = draw(rng, OLD, 3000, 3)
    order = rng.permutation(3000)
    more = streamed(gp, X[order], y[order], step)
    assert more.model.n_units < 80
    assert errors(more, X)[0] < errors(gp, X)[0]
    assert errors(more, X)[1] < 1.3


def test_one_far_row_among_many_usual_ones_is_learned(rng):
    gp = rf.fit_gp(*draw(rng, OLD), n_units=20)
    X, y = draw(rng, OLD, 2000)
    X[1], y[1] = 40, 1.5
    more = gp.updated(X, y)
    assert more.predict([[40]]) == pytest.approx(1.5, abs=SD)
    assert more.std([[40]]) == pytest.approx(SD, rel=0.2)
    assert errors(more, X[2:])[0] < errors(gp, X[2:])[0]


@pytest.mark.parametrize("noise", [1e-2, 1e-10])
def test_a_repeated_row_becomes_one_centre(rng, noise):
    gp = rf.fit_gp(*draw(rng, OLD), rf.Gaussian(0.5), noise=SD**2, learn=False, n_units=20)
    for _ in range(3):
        gp = gp.updated([[9.0]] * 4, [1.0] * 4, noise=noise)
    assert gp.model.n_units == 21
    assert gp.std([[9.0]]) == pytest.approx(np.sqrt(noise / 12), rel=0.01, abs=1e-5)


def test_sparse_rows_and_custom_kernels_get_centres_too(rng):
    (X, y), (X_more, y_more), kernel = draw(rng, OLD, 200), draw(rng, NEW, 200), rf.Gaussian(0.6)
    for held, used in [(sparse.csr_array, kernel), (np.asarray, rf.CustomKernel(kernel))]:
        gp = rf.fit_gp(held(X), y, used, noise=SD**2, learn=False, n_units=20)
        more = gp.updated(held(X_more), y_more)
        assert errors(more, np.r_[X, X_more])[0] < 0.02


def test_centres_that_will_not_fit_are_refused(rng):
    gp = rf.fit_gp(*draw(rng, OLD, 50), rf.Gaussian(0.01), noise=0.01, learn=False, n_units=40)
    with rf.config_context(max_memory=1e7), pytest.raises(MemoryError, match="Fit a new one"):
        gp.updated(*draw(rng, (5, 500), 2000))
