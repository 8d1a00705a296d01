"""Many fixed centres under the square loss: each kind of estimate and pass, against LAPACK."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast._solvers.weights import passes, ridge
from rkhs_fast._solvers.weights.sketch import Costs, Pass, SketchChoice

M, N, REG = 1500, 100, 1e-4
KERNEL = rf.Gaussian(1.5)
every_pass = pytest.mark.parametrize("kind", Pass, ids=lambda kind: kind.name)


@pytest.fixture
def sketched(monkeypatch):
    """Makes fits of any size use a sketch, with this kind of pass."""

    def choose(kind):
        monkeypatch.setattr(ridge.SmallRidge, "of", lambda *_: None)
        monkeypatch.setattr(Costs, "sketched", lambda *_: SketchChoice(0.0, 192, kind))
        monkeypatch.setattr(Costs, "patience", lambda *_: 100)

    return choose


def fit(X, y, centers, kernel=KERNEL, reg=REG, **options):
    return rf.fit_units(X, y, kernel, reg=reg, centers=centers, move_centers=False, **options)


def best_predictions(X, y, centers, kernel=KERNEL, sample_weight=None, intercept=False):
    """By least squares on the rows and the penalty's root."""
    p = np.ones(len(X)) if sample_weight is None else sample_weight
    values, vectors = np.linalg.eigh(rf.gram(kernel, centers))
    A = np.column_stack([rf.gram(kernel, X, centers), np.full(len(X), float(intercept))])
    penalty = np.pad((vectors * np.sqrt(REG * values.clip(0))).T, [(0, 0), (0, 1)])
    roots, Y = np.sqrt(p / p.sum())[:, None], y.reshape(len(X), -1)
    targets = np.pad(roots * Y, [(0, len(penalty)), (0, 0)])
    theta = np.linalg.lstsq(np.vstack([roots * A, penalty]), targets, rcond=1e-12)[0]
    return (A @ theta).reshape(y.shape)


@every_pass
@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("centers", ["apart", "repeated", "merged"])
@pytest.mark.parametrize("plain", [True, False])
def test_the_answer(sketched, rng, kind, k, centers, plain):
    X, y = make_data(rng, M, 5, k=k)
    Z = X[:N].copy()
    if centers != "apart":
        Z[1] = Z[0] + 1e-9 * (centers == "merged")
    options = {} if plain else {"sample_weight": rng.integers(0, 4, M), "intercept": True}
    sketched(kind)
    model = fit(X, y + 10 * (not plain), Z, **options)
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert model.info.rank == N - (centers != "apart")
    expected = best_predictions(X, y + 10 * (not plain), Z[N - model.info.rank :], **options)
    assert_allclose(model.predict(X), expected, atol=1e-5)


@every_pass
@pytest.mark.parametrize("tol", [1e-2, 1e-3, 1e-6])
def test_e_is_within_tol_on_very_uneven_rows(sketched, rng, kind, tol):
    X, y = make_data(rng, M, 5)
    X *= rng.lognormal(size=(M, 1))
    least = fit(X, y, X[:N]).info.objective
    sketched(kind)
    info = fit(X, y, X[:N], tol=tol).info
    assert info.solver == "cg"
    assert least <= info.objective <= least * (1 + tol)
    assert info.n_iter <= 5 - 3 * np.log10(tol)


@pytest.mark.parametrize("tol", [1e-2, 1e-4])
@pytest.mark.parametrize("case", ["shifted", "grid", "weighted"])
def test_e_is_within_tol_where_centres_do_not_stand_for_the_rows(sketched, rng, case, tol):
    X, y = make_data(rng, 3000, 2 if case == "grid" else 5)
    grid = np.mgrid[-4:4:13j, -4:4:13j].reshape(2, -1).T
    Z = {"shifted": X[:N] + 3, "grid": grid, "weighted": X[:N]}[case]
    options = {"kernel": rf.Gaussian(0.6 if case == "grid" else 2.0), "reg": 1e-10}
    options["sample_weight"] = np.exp(4 * X[:, 0]) if case == "weighted" else None
    least = fit(X, y, Z, **options).info.objective
    sketched(Pass.COMPUTED)
    info = fit(X, y, Z, tol=tol, **options).info
    assert (info.solver, info.converged) == ("cg", True)
    assert info.objective <= least * (1 + tol)


@pytest.mark.parametrize(("amplitude", "reg"), [(1e36, 1e39), (1e39, 1e35), (1e-39, 1e-43)])
def test_kernels_beyond_the_range_of_float32(sketched, rng, amplitude, reg):
    X, y = make_data(rng, M, 5)
    expected = fit(X, y, X[:N], reg=reg / amplitude).info.objective
    sketched(Pass.KEPT)
    assert fit(X, y, X[:N], amplitude * KERNEL, reg).info.objective == pytest.approx(expected)


def test_a_small_max_iter_gets_the_true_hessian(rng):
    X, y = make_data(rng, 9000, 8)
    for max_iter, solver in [(None, "cg"), (4, "features")]:
        info = fit(X, y, X[:900], rf.Gaussian(8.0), tol=1e-9, max_iter=max_iter).info
        assert (info.solver, info.converged) == (solver, True)


@every_pass
def test_the_same_bits_at_any_thread_count(sketched, rng, kind):
    X, y = make_data(rng, 4000, 5)
    sketched(kind)
    with rf.config_context(n_threads=1):
        alone = fit(X, y, X[:300])
    with rf.config_context(n_threads=5):
        assert_array_equal(fit(X, y, X[:300]).weights, alone.weights)


@pytest.mark.parametrize("kind", [Pass.COMPUTED, Pass.ROUGH])
def test_dask_chunks_of_any_length_make_the_same_sketch(sketched, rng, kind):
    X, y = make_data(rng, M, 5)
    sketched(kind)
    lazy, held = (
        fit(A, b, X[:N] + 0.1, tol=1e-2, intercept=True)
        for A, b in [(da.from_array(X, (333, 5)), da.from_array(y, 333)), (X, y)]
    )
    assert (lazy.info.solver, lazy.info.n_iter) == ("cg", held.info.n_iter)
    assert_allclose(lazy.predict(X), held.predict(X), atol=1e-3 if kind is Pass.ROUGH else 1e-5)


@pytest.mark.parametrize("kind", [Pass.COMPUTED, Pass.KEPT])
@pytest.mark.parametrize("form", ["sparse", "custom", "nested"])
def test_other_kernels_and_rows(sketched, rng, kind, form):
    X, y = make_data(rng, M, 5)
    kernel = {"custom": rf.CustomKernel(KERNEL), "nested": KERNEL + rf.Linear()}.get(form, KERNEL)
    rows = sparse.csr_array(X) if form == "sparse" else X
    sketched(kind)
    model = fit(rows, y, rows[:N], kernel)
    assert model.info.solver == "cg"
    assert_allclose(model.predict(X), best_predictions(X, y, X[:N], kernel), atol=1e-5)


def test_float32_passes_that_resolve_nothing_change_no_answer(sketched, rng):
    X, y = make_data(rng, M, 5)
    sketched(Pass.ROUGH)
    model = fit(X + 1e7, y, X[:N] + 1e7)
    assert model.info.converged
    assert_allclose(model.predict(X + 1e7), best_predictions(X, y, X[:N]), atol=1e-5)


def test_a_wide_kernel_ends_at_rounding_without_a_warning(sketched, rng):
    X, y = make_data(rng, M, 5)
    kernel = rf.Gaussian(12.0)
    exact = rf.fit_exact(X, y, kernel, reg=1e-6).info.objective
    sketched(Pass.KEPT)
    info = fit(X, y, X[:300], kernel, reg=1e-6).info
    assert (info.solver, info.converged) == ("cg", True)
    assert info.objective == pytest.approx(exact, rel=1e-5)


def test_a_dear_kernel_is_computed_once(rng):
    X, y = make_data(rng, 3000, 5)
    rows = []

    def counted(A, B):
        rows.append(len(A) * (len(B) == 200))
        return KERNEL(A, B)

    model = fit(X, y, X[:200], rf.CustomKernel(counted))
    assert 3000 <= sum(rows) < 2 * 3000
    assert_allclose(model.predict(X), best_predictions(X, y, X[:200]), atol=1e-6)


@pytest.mark.parametrize(("m", "n"), [(100000, 700), (11000, 700)])
@pytest.mark.parametrize("limit", [None, 6])
def test_memory_is_a_few_squares_of_n_and_within_the_limit(rng, m, n, limit):
    X, y = make_data(rng, m, 8)
    square = 8 * n * n
    tracemalloc.start()
    with rf.config_context(n_threads=1, max_memory=limit and 2 * limit * square):
        model = fit(X, y, X[:n], tol=1e-3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert model.info.converged
    assert model.info.solver == "cg" or m < 20 * n
    assert peak < (2 * limit if limit else passes._ROWS_PER_CENTER + 14) * square


def test_a_float32_hessian(monkeypatch, rng):
    X, y = make_data(rng, M, 8)
    monkeypatch.setattr(ridge.SmallRidge, "of", lambda *_: None)
    monkeypatch.setattr(Costs, "single", 0.0)
    model = fit(X, y, X[:N], intercept=True)
    assert model.info.solver == "cg"
    assert_allclose(model.predict(X), best_predictions(X, y, X[:N], intercept=True), atol=1e-6)
