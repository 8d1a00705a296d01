"""Many fixed centres under the square loss: each kind of estimate and pass, against LAPACK."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data, shares
from scipy import linalg, sparse

import rkhs_fast as rf

KERNEL, REG = rf.Gaussian(1.5), 1e-2
#: Rows and centres at which a sketch pays, by how its passes get K. It is kept up to 16 rows for
#: each centre, and computed in float32 from 1e7 entries on.
SHAPES = {"kept": (9000, 600), "computed": (16000, 600), "float32": (26000, 400)}
every_pass = pytest.mark.parametrize(("m", "n"), SHAPES.values(), ids=SHAPES)


def fit(X, y, centers, kernel=KERNEL, reg=REG, **options):
    return rf.fit_units(X, y, kernel, reg=reg, centers=centers, move_centers=False, **options)


def least_objective(*arguments, **options):
    """So few iterations rule out a sketch. The default tol may take one more, by rounding."""
    info = fit(*arguments, max_iter=3, tol=1e-12, **options).info
    assert info.solver != "cg"
    return info.objective


def best_predictions(X, y, centers, kernel=KERNEL, reg=REG, sample_weight=None, intercept=False):
    """By the normal equations, for centres that are apart."""
    roots, Y = np.sqrt(shares(len(X), sample_weight))[:, None], y.reshape(len(X), -1)
    A = np.column_stack([rf.gram(kernel, X, centers), np.full(len(X), float(intercept))])
    B, penalty = roots * A, linalg.block_diag(reg * rf.gram(kernel, centers), float(not intercept))
    return (A @ np.linalg.solve(B.T @ B + penalty, B.T @ (roots * Y))).reshape(y.shape)


@every_pass
@pytest.mark.parametrize(
    ("k", "centers", "plain"),
    [(None, "apart", True), (3, "apart", False), (3, "repeated", True), (None, "merged", False)],
)
def test_the_answer(rng, m, n, k, centers, plain):
    X, y = make_data(rng, m, 5, k=k)
    Z = X[:n].copy()
    if centers != "apart":
        Z[1] = Z[0] + 1e-9 * (centers == "merged")
    options = {} if plain else {"sample_weight": rng.integers(0, 20, m), "intercept": True}
    options["reg"] = 0.3 if k and not plain else REG  # or a sketch would not pay
    model = fit(X, y + 10 * (not plain), Z, tol=1e-11, **options)
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert model.info.rank == n - (centers != "apart")
    expected = best_predictions(X, y + 10 * (not plain), Z[n - model.info.rank :], **options)
    assert_allclose(model.predict(X), expected, atol=1e-5)


@every_pass
def test_e_is_within_tol_on_very_uneven_rows(rng, m, n):
    X, y = make_data(rng, m, 5)
    X *= rng.lognormal(size=(m, 1))
    least = least_objective(X, y, X[:n])
    for tol in 1e-2, 1e-3, 1e-6:
        info = fit(X, y, X[:n], tol=tol).info
        assert info.solver == "cg"
        assert least <= info.objective <= least * (1 + tol)
        assert info.n_iter <= 5 - 3 * np.log10(tol)


@pytest.mark.parametrize("case", ["shifted", "grid", "weighted"])
def test_e_is_within_tol_where_centres_do_not_stand_for_the_rows(rng, case):
    X, y = make_data(rng, 24000, 2 if case == "grid" else 5)
    grid = np.mgrid[-4:4:24j, -4:4:24j].reshape(2, -1).T
    Z = {"shifted": X[:600] + 3, "grid": grid, "weighted": X[:600]}[case]
    options = {"kernel": rf.Gaussian(0.45 if case == "grid" else 2.0), "reg": 1e-10}
    options["sample_weight"] = np.exp(4 * X[:, 0]) if case == "weighted" else None
    least = least_objective(X, y, Z, **options)
    for tol in 1e-1, 1e-2:
        info = fit(X, y, Z, tol=tol, **options).info
        assert (info.solver, info.converged) == ("cg", True)
        assert info.objective <= least * (1 + tol)


@pytest.mark.parametrize(("amplitude", "reg"), [(1e36, 1e39), (1e39, 1e37), (1e-39, 1e-41)])
def test_kernels_beyond_the_range_of_float32(rng, amplitude, reg):
    X, y = make_data(rng, 9000, 5)
    info = fit(X, y, X[:600], amplitude * KERNEL, reg, tol=1e-7).info
    assert info.solver == "cg"
    assert info.objective == pytest.approx(least_objective(X, y, X[:600], reg=reg / amplitude))


def test_a_small_max_iter_gets_the_true_hessian(rng):
    X, y = make_data(rng, 9000, 8)
    for max_iter, solver in [(None, "cg"), (4, "features")]:
        info = fit(X, y, X[:900], rf.Gaussian(8.0), 1e-4, tol=1e-9, max_iter=max_iter).info
        assert (info.solver, info.converged) == (solver, True)


@every_pass
def test_the_same_bits_at_any_thread_count(rng, m, n):
    X, y = make_data(rng, m, 5)
    with rf.config_context(n_threads=1):
        alone = fit(X, y, X[:n], tol=1e-6)
    assert alone.info.solver == "cg"
    with rf.config_context(n_threads=5):
        assert_array_equal(fit(X, y, X[:n], tol=1e-6).weights, alone.weights)


@pytest.mark.parametrize(("kind", "atol"), [("computed", 1e-5), ("float32", 1e-3)])
def test_dask_chunks_of_any_length_make_the_same_sketch(rng, kind, atol):
    m, n = SHAPES[kind]
    X, y = make_data(rng, m, 5)
    lazy, held = (
        fit(A, b, X[:n] + 0.1, tol=1e-2, intercept=True)
        for A, b in [(da.from_array(X, (3333, 5)), da.from_array(y, 3333)), (X, y)]
    )
    assert (lazy.info.solver, lazy.info.n_iter) == ("cg", held.info.n_iter)
    assert_allclose(lazy.predict(X), held.predict(X), atol=atol)


@pytest.mark.parametrize(
    ("form", "kind"),
    [("sparse", "kept"), ("custom", "kept"), ("nested", "kept"), ("nested", "computed")],
)
def test_other_kernels_and_rows(rng, kind, form):
    m, n = SHAPES[kind]
    X, y = make_data(rng, m, 5)
    kernel = {"custom": rf.CustomKernel(KERNEL), "nested": KERNEL + rf.Linear()}.get(form, KERNEL)
    rows = sparse.csr_array(X) if form == "sparse" else X
    model = fit(rows, y, rows[:n], kernel, 1.0, tol=1e-6)
    assert model.info.solver == "cg"
    assert_allclose(model.predict(X), best_predictions(X, y, X[:n], kernel, 1.0), atol=2e-4)


def test_float32_passes_that_resolve_nothing_change_no_answer(rng):
    """The centres look harmless, but the rows have a feature beyond the range of float32."""
    m, n = SHAPES["float32"]
    X, y = make_data(rng, m, 5)
    X[-1, 0] = 100
    expected = best_predictions(X, y, X[:n])
    X[-1, 0] = 1e40
    model = fit(X, y, X[:n])
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert_allclose(model.predict(X), expected, atol=1e-5)


def test_rows_too_far_from_the_origin_for_float32(rng):
    m, n = SHAPES["float32"]
    X, y = make_data(rng, m, 5)
    model = fit(X + 1e7, y, X[:n] + 1e7, tol=1e-6)
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert_allclose(model.predict(X + 1e7), best_predictions(X, y, X[:n]), atol=2e-3)


def test_a_wide_kernel_ends_at_rounding_without_a_warning(rng):
    X, y = make_data(rng, 9000, 5)
    problem = X, y, X[:900], rf.Gaussian(6.0), 1e-6
    info = fit(*problem).info
    assert (info.solver, info.converged) == ("cg", True)
    assert info.objective == pytest.approx(least_objective(*problem), rel=1e-5)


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
        model = fit(X, y, X[:n], reg=1e-4, tol=1e-3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert model.info.converged
    assert model.info.solver == "cg" or m < 20 * n
    assert peak < (2 * limit if limit else 30) * square


def test_a_float32_hessian(rng):
    """It pays for many centres that are far apart, where max_iter rules out a sketch."""
    X, y = make_data(rng, 15000, 8)
    model = fit(X, y, X[:1300], intercept=True, tol=1e-2, max_iter=3)
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert_allclose(model.predict(X), best_predictions(X, y, X[:1300], intercept=True), atol=1e-4)
