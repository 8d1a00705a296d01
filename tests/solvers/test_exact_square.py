"""`fit_exact` with the square loss."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import optimize, sparse
from sklearn.kernel_ridge import KernelRidge

import rkhs_fast as rf
from rkhs_fast._solvers.exact.system import KernelSystem

every_solver = pytest.mark.parametrize("solver", ["auto", "cholesky", "cg"])
both_solvers = pytest.mark.parametrize("solver", ["cholesky", "cg"])
with_and_without_intercept = pytest.mark.parametrize("intercept", [False, True])
GAUSSIAN = rf.Gaussian(1.5)


@pytest.fixture
def data(rng):
    return reference.make_data(rng, 80, 3)


def assert_optimal(model, X, y, reg, atol=1e-8, **problem):
    """The predictions, off the data too, and the recorded objective are the reference's."""
    kernel, points = model.kernel, np.concatenate([X, X[:9] + 0.3])
    weights, b = reference.ridge(kernel, X, y, reg, **problem)
    expected = reference.gram(kernel, points, X) @ weights + b
    assert model.predict(points).shape == expected.shape
    np.testing.assert_allclose(model.predict(points), expected, atol=atol, rtol=0)
    sample_weight = problem.get("sample_weight")
    least = reference.objective(kernel, X, weights, b, X, y, reg, sample_weight=sample_weight)
    assert model.info.objective == pytest.approx(least, rel=1e-7)
    assert model.info.converged


def fit_quietly(*arguments, **options):
    """For a fit that must be right whether or not it finds K singular."""
    with warnings.catch_warnings(action="ignore", category=rf.AccuracyWarning):
        return rf.fit_exact(*arguments, **options)


class TestAnswers:
    @both_solvers
    @pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
    @pytest.mark.parametrize(("k", "plain"), [(None, True), (1, False), (3, False)])
    def test_against_the_reference(self, rng, solver, kernel, k, plain):
        X, y = reference.make_data(rng, 70, 3, k=k)
        problem = {} if plain else {"sample_weight": rng.integers(0, 4, 70), "intercept": True}
        model = rf.fit_exact(X, y, kernel, reg=1e-4, solver=solver, **problem)
        assert_optimal(model, X, y, 1e-4, **problem)
        assert model.info.solver == solver
        np.testing.assert_array_equal(model.centers, X[model.info.center_indices])

    @every_solver
    def test_against_scikit_learn(self, rng, solver):
        X, y = reference.make_data(rng, 800, 4, k=2)
        weight = rng.uniform(0.5, 2, 800)
        theirs = KernelRidge(alpha=1e-5 * weight.sum(), kernel="rbf", gamma=0.3).fit(X, y, weight)
        kernel = rf.Gaussian.from_gamma(0.3)
        ours = rf.fit_exact(X, y, kernel, reg=1e-5, sample_weight=weight, solver=solver)
        np.testing.assert_allclose(ours.weights, theirs.dual_coef_, atol=1e-7)
        np.testing.assert_allclose(ours.predict(X + 0.1), theirs.predict(X + 0.1), atol=1e-8)

    def test_real_data(self, dataset):
        X, y, X_test, _ = (part[:1500] for part in dataset("kin40k"))
        expected = KernelRidge(alpha=1e-6 * 1500, kernel="rbf", gamma=0.2).fit(X, y).predict(X_test)
        model = rf.fit_exact(X, y, rf.Gaussian.from_gamma(0.2), reg=1e-6)
        np.testing.assert_allclose(model.predict(X_test), expected, atol=1e-8)

    @with_and_without_intercept
    def test_a_float32_factor_is_refined_to_float64(self, rng, intercept):
        X, y = reference.make_data(rng, 2200, 2, k=2)  # enough rows for float32 to pay
        model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-6, intercept=intercept, solver="cholesky")
        f = reference.gram(GAUSSIAN, X) @ model.weights + model.intercept
        np.testing.assert_allclose(f + 2200e-6 * model.weights, y, atol=1e-8, rtol=0)
        np.testing.assert_allclose(intercept * model.weights.sum(axis=0), 0, atol=1e-8)
        assert model.info.converged
        assert 1 < model.info.n_iter < 12  # a factor in float64 needs one step

    def test_a_float32_factor_that_fails_gives_way_to_float64(self, data, monkeypatch):
        """float32 is only chosen for matrices that it is expected to factor, so it is forced."""
        monkeypatch.setattr(KernelSystem, "suits_float32", True)
        X, y = data[0], np.sin(data[0][:, 0])
        model = rf.fit_exact(X, y, rf.Gaussian(9), reg=1e-11, solver="cholesky")
        weights, _ = reference.ridge(model.kernel, X, y, 1e-11)
        np.testing.assert_allclose(model.predict(X), y - 80e-11 * weights, atol=1e-6)
        assert model.info.solver == "cholesky"

    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize(("m", "k"), [(1, None), (1, 3), (2, 40)])
    def test_few_rows(self, rng, solver, intercept, m, k):
        X, y = reference.make_data(rng, m, 2, k=k)
        model = rf.fit_exact(X, y, GAUSSIAN, reg=0.1, intercept=intercept, solver=solver)
        assert_optimal(model, X, y, 0.1, intercept=intercept)

    @both_solvers
    @pytest.mark.parametrize("reg", [0, 1e-3])
    def test_constant_targets(self, data, solver, reg):
        X, ones = data[0], np.ones(80)
        model = rf.fit_exact(X, 0 * ones, GAUSSIAN, reg=reg, solver=solver)
        assert not model.weights.any()
        assert model.info.objective == 0
        model = rf.fit_exact(X, 1000.1 * ones, GAUSSIAN, reg=reg, intercept=True, solver=solver)
        np.testing.assert_allclose(model.predict(3 * X), 1000.1, rtol=1e-14)

    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize("size", [1e-250, 1e-160, 1e140])
    def test_targets_of_any_size(self, data, solver, intercept, size):
        X, y = data
        options = {"reg": 1e-4, "intercept": intercept, "solver": solver}
        expected = rf.fit_exact(X, y, GAUSSIAN, **options).predict(X)
        model = rf.fit_exact(X, np.outer(y, [size, 1, 0]), GAUSSIAN, **options)
        found = model.predict(X) / [size, 1, 1]
        np.testing.assert_allclose(found, np.outer(expected, [1, 1, 0]), atol=1e-8)

    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize("size", [1e-60, 1e60])
    def test_kernels_of_any_size(self, data, solver, intercept, size):
        X, y = data
        options = {"intercept": intercept, "solver": solver}
        expected = rf.fit_exact(X, y, rf.Linear(), reg=0.1, **options).predict(X)
        model = rf.fit_exact(X * size, y, rf.Linear(), reg=0.1 * size**2, **options)
        np.testing.assert_allclose(model.predict(X * size), expected, atol=1e-9)

    @both_solvers
    @pytest.mark.parametrize("reg", [1e12, 1e200])
    def test_a_huge_reg_leaves_the_mean(self, data, solver, reg):
        X, y = data
        model = rf.fit_exact(X, y, GAUSSIAN, reg=reg, intercept=True, solver=solver)
        np.testing.assert_allclose(model.weights * reg, (y - y.mean()) / 80, atol=1e-11)
        assert model.intercept == pytest.approx(y.mean())

    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize("decades", [12, 320])
    def test_wildly_unequal_weights(self, rng, data, solver, intercept, decades):
        X, y = data
        weight = 10.0 ** -np.r_[np.zeros(5), rng.uniform(0, decades, 74), decades]
        options = {"reg": 1e-4, "intercept": intercept, "solver": solver}
        model = rf.fit_exact(X, y, GAUSSIAN, sample_weight=weight, **options)
        assert_optimal(
            model, X, y, 1e-4, sample_weight=weight * (weight > 1e-18), intercept=intercept
        )

    def test_a_row_of_weight_zero_is_as_if_absent(self, data):
        X, y = data
        weight = np.r_[0, np.ones(80)]
        model = rf.fit_exact(
            np.r_[[[500] * 3], X], np.r_[1e9, y], GAUSSIAN, reg=1e-4, sample_weight=weight
        )
        np.testing.assert_array_equal(
            model.weights, rf.fit_exact(*data, GAUSSIAN, reg=1e-4).weights
        )
        assert model.info.center_indices.tolist() == list(range(1, 81))

    def test_input_as_users_hold_it(self, rng, tmp_path):
        X, y = rng.integers(-9, 9, size=(30, 2)), rng.integers(-9, 9, size=30)
        weight = rng.integers(0, 3, size=30)
        np.save(tmp_path / "X.npy", X)

        def fit(X, y, weight):
            model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-3, sample_weight=weight, intercept=True)
            assert model.weights.dtype == model.centers.dtype == np.float64
            return model.predict(X)

        expected = fit(1.0 * X, 1.0 * y, 1.0 * weight)
        for arguments in [
            (X.tolist(), y.tolist(), weight.tolist()),
            (pd.DataFrame(X), pd.Series(y), pd.Series(weight)),
            (np.load(tmp_path / "X.npy", mmap_mode="r"), y, weight),
            *[[a.astype(t) for a in (X, y, weight)] for t in ("f4", ">f8", "i1")],
            [np.repeat(a[::-1], 2, axis=0)[::-2] for a in (X, y, weight)],
        ]:
            np.testing.assert_allclose(fit(*arguments), expected, atol=1e-12)

    def test_the_callers_arrays_are_neither_changed_nor_kept(self, data):
        X, y = data
        weight = np.linspace(1, 2, 80)
        copies = [a.copy() for a in (X, y, weight)]
        model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-3, sample_weight=weight, intercept=True)
        for array, before in zip((X, y, weight), copies, strict=True):
            np.testing.assert_array_equal(array, before)
            array[:] = 0
        assert_optimal(model, *copies[:2], 1e-3, sample_weight=copies[2], intercept=True)

    @both_solvers
    @pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix])
    @pytest.mark.parametrize("kernel", [GAUSSIAN, rf.Polynomial()], ids=reference.name_of)
    def test_sparse(self, data, solver, form, kernel):
        X, y = data[0] * (data[0] > 0), data[1]
        model = rf.fit_exact(form(X), y, kernel, reg=1e-3, intercept=True, solver=solver)
        assert sparse.issparse(model.centers)
        assert_optimal(model, X, y, 1e-3, intercept=True)


class TestNearlySingular:
    @every_solver
    @pytest.mark.parametrize("reg", [0, 2e-16, 1e-12])
    @pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
    def test_repeated_rows_are_averaged(self, solver, reg, form):
        X, y = form([[0], [0.4], [0.4], [1.1], [1.7]]), [0, 1, 3, 0, 1]
        model = rf.fit_exact(X, y, rf.Gaussian.from_gamma(1), reg=reg, solver=solver)
        np.testing.assert_allclose(model.predict(X), [0, 2, 2, 0, 1], atol=1e-8)
        assert model.info.objective == pytest.approx(0.4)
        assert model.info.rank == 4

    @pytest.mark.parametrize("reg", [1e-6, 1e-8, 1e-9, 1e-12])
    def test_repeated_rows_do_not_spoil_the_norm(self, reg):
        X, y, kernel = [[0], [0.4], [0.4], [1.1], [1.7]], [0, 1, 3, 0, 1], rf.Gaussian(0.3)
        merged = rf.fit_exact(
            [[0], [0.4], [1.1], [1.7]], [0, 2, 0, 1], kernel, reg=reg, sample_weight=[1, 2, 1, 1]
        )
        norm = rf.fit_exact(X, y, kernel, reg=reg).rkhs_norm()
        assert norm == pytest.approx(merged.rkhs_norm(), rel=1e-5)

    @both_solvers
    def test_nearly_equal_rows_are_named(self, solver):
        """The residual is tiny, but weights of 1e13 cancel to three digits."""
        with pytest.warns(rf.AccuracyWarning, match="singular"):
            rf.fit_exact([[0], [1e-9]], [-1, 1], GAUSSIAN, reg=5e-14, solver=solver)

    def test_float32_input_is_fitted_in_float64(self):
        X = np.linspace(0, 1, 300, dtype=np.float32)[:, None]
        y = np.sin(9 * X[:, 0])
        model = rf.fit_exact(X, y, rf.Gaussian.from_gamma(10), reg=3e-8)
        assert_optimal(model, X.astype(np.float64), y, 3e-8)

    @every_solver
    @with_and_without_intercept
    @pytest.mark.parametrize("reg", [0, 1e-18])
    def test_a_singular_matrix_is_named(self, rng, solver, intercept, reg):
        X = rng.random((100, 1))
        y = np.sin(3 * X[:, 0]) + 0.1 * rng.normal(size=100)
        with pytest.warns(rf.AccuracyWarning, match="singular to working precision"):
            model = rf.fit_exact(X, y, rf.Gaussian(), reg=reg, intercept=intercept, solver=solver)
        error = np.mean((model.predict(X) - y) ** 2)
        assert model.info.rank == model.n_units < 20
        assert model.info.objective == pytest.approx(error, rel=1e-3)
        assert error < np.mean((np.sin(3 * X[:, 0]) - y) ** 2)

    @every_solver
    @with_and_without_intercept
    @pytest.mark.parametrize("reg", [0, 1e-14, 1e-11, 1e-9, 1e-7, 1e-5])
    @pytest.mark.parametrize(
        "kernel", [rf.Linear(), rf.Polynomial(degree=2)], ids=reference.name_of
    )
    def test_kernels_of_finite_rank(self, data, solver, intercept, reg, kernel):
        """Weights on all the rows would be residuals over reg, and cancel."""
        X, y = data
        model = rf.fit_exact(X, y, kernel, reg=reg, intercept=intercept, solver=solver)
        weights, b = reference.ridge(kernel, X, y, max(reg, 1e-11), X[:30], intercept=intercept)
        expected = rf.KernelModel(kernel, X[:30], weights, b)
        np.testing.assert_allclose(model.predict(X + 1), expected.predict(X + 1), atol=1e-7)
        assert model.rkhs_norm() == pytest.approx(expected.rkhs_norm(), rel=1e-4)

    @every_solver
    @pytest.mark.parametrize("reg", [0, 1e-13, 1e-11, 1e-9])
    def test_collinear_features(self, data, solver, reg):
        X, y = np.column_stack([data[0], data[0][:, 0], np.zeros(80)]), data[1]
        model = fit_quietly(X, y, rf.Linear(), reg=reg, solver=solver)
        slopes = np.linalg.lstsq(X, y, rcond=None)[0]
        np.testing.assert_allclose(model.predict(np.eye(5)), slopes, atol=1e-7)
        assert model.rkhs_norm() == pytest.approx(np.linalg.norm(slopes), rel=1e-4)

    @every_solver
    @pytest.mark.parametrize("reg", [0, 1e-3])
    def test_a_kernel_matrix_of_zeros(self, solver, reg):
        model = fit_quietly(
            np.zeros((3, 2)), [1, 2, 6], rf.Linear(), reg=reg, intercept=True, solver=solver
        )
        np.testing.assert_allclose(model.predict([[1, 1]]), 3)


class TestIterations:
    @pytest.fixture
    def fit(self, rng):
        """A fit by conjugate gradients that takes dozens of steps."""
        X, y = reference.make_data(rng, 400, 5)
        defaults = {"X": X, "y": y, "kernel": GAUSSIAN, "reg": 1e-4, "solver": "cg"}

        def fit(**options):
            with rf.config_context(max_memory=None if "solver" in options else 5e5):
                return rf.fit_exact(**defaults | options)

        return fit

    def test_info(self, data):
        info = rf.fit_exact(*data, GAUSSIAN, reg=1e-3, intercept=True).info
        expected = {
            "loss": "square",
            "reg": 1e-3,
            "effective_reg": 1e-3,
            "intercept": True,
            "max_norm": None,
            "weighted": False,
            "stop_reason": "tolerance",
            "n_iter": 1,
            "solver": "cholesky",
            "rank": 80,
        }
        assert {name: getattr(info, name) for name in expected} == expected
        assert info.history == pytest.approx((info.objective,), rel=1e-13)

    def test_tol_is_the_true_relative_residual(self, data):
        X, y = data
        with rf.config_context(max_memory=40_000):
            model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-4, solver="cg", tol=1e-3)
        residual = y - model.predict(X) - 80e-4 * model.weights
        assert model.info.residual == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(y))
        assert 1e-5 < model.info.residual <= 1e-3

    @both_solvers
    @pytest.mark.parametrize("tol", [0, 1e-30])
    def test_a_tolerance_beyond_rounding(self, fit, solver, tol):
        info = fit(solver=solver, tol=tol).info
        assert (info.solver, info.stop_reason, info.converged) == (solver, "rounding", True)
        assert info.residual < 1e-12

    def test_the_seed_fixes_the_result(self, fit):
        first, again, other = (fit(random_state=seed).weights for seed in (1, 1, 2))
        assert np.array_equal(first, again)
        assert 0 < np.abs(first - other).max() < 1e-7

    def test_max_iter_warns_and_init_goes_on(self, fit):
        whole = fit()
        with pytest.warns(rf.ConvergenceWarning, match="after 12 iterations.*residual") as caught:
            part = fit(max_iter=12)
        assert caught[0].filename == __file__
        assert (part.info.converged, part.info.stop_reason) == (False, "max_iter")
        resumed = fit(init=part)
        assert resumed.info.n_iter < whole.info.n_iter
        assert resumed.rkhs_distance(whole) < 1e-8
        assert fit(init=whole).info.n_iter == 0

    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize("size", [1, 1e12])
    def test_any_init_gives_the_same_answer(self, rng, data, solver, intercept, size):
        X, y = data
        centers = np.r_[X[50:], X[:5], X[:5] + 1]
        init = rf.KernelModel(rf.Linear(), centers, size * rng.normal(size=40), 7.0)
        model = rf.fit_exact(
            X, y, GAUSSIAN, reg=1e-4, intercept=intercept, solver=solver, init=init
        )
        assert_optimal(model, X, y, 1e-4, intercept=intercept)

    def test_the_callback_sees_each_iterate_and_can_stop(self, fit):
        states = []
        model = fit(callback=lambda state: states.append(state) or state.n_iter == 4)
        assert [state.n_iter for state in states] == [1, 2, 3, 4]
        assert model.info.history == tuple(state.objective for state in states)
        assert (model.info.stop_reason, model.info.converged) == ("callback", False)
        np.testing.assert_array_equal(model.weights, states[-1].model.weights)
        X, y = reference.make_data(np.random.default_rng(0), 400, 5)
        true = reference.objective(GAUSSIAN, X, states[1].model.weights, 0, X, y, 1e-4)
        assert states[1].objective == pytest.approx(true)

    def test_progress(self, data, capsys):
        rf.fit_exact(*data, GAUSSIAN, reg=1e-3)
        assert capsys.readouterr() == ("", "")
        rf.fit_exact(*data, GAUSSIAN, reg=1e-3, progress=True)
        assert "objective=" in capsys.readouterr().err


class TestMaxNorm:
    @both_solvers
    @with_and_without_intercept
    @pytest.mark.parametrize("reg", [0, 1e-5], ids=["Ivanov", "Miller"])
    def test_active(self, rng, solver, intercept, reg):
        X, y = reference.make_data(rng, 50, 3, k=2)
        problem = {"sample_weight": rng.random(50), "intercept": intercept}
        model = rf.fit_exact(X, y, GAUSSIAN, reg=reg, max_norm=2, solver=solver, **problem)

        def solution(penalty):
            return rf.KernelModel(GAUSSIAN, X, *reference.ridge(GAUSSIAN, X, y, penalty, **problem))

        root = optimize.brentq(lambda penalty: solution(penalty).rkhs_norm() - 2, 1e-5, 1)
        info = model.info
        assert 2 - 1e-8 < model.rkhs_norm() <= 2 + 1e-14
        assert (info.reg, info.max_norm, info.effective_reg) == (reg, 2, pytest.approx(root))
        np.testing.assert_allclose(model.predict(X), solution(root).predict(X), atol=1e-7)
        objective = reference.objective(
            GAUSSIAN,
            X,
            model.weights,
            model.intercept,
            X,
            y,
            reg,
            "square",
            problem["sample_weight"],
        )
        assert info.objective == pytest.approx(objective)

    @pytest.mark.parametrize("reg", [0, 1e-3], ids=["Ivanov", "Miller"])
    def test_inactive(self, data, reg):
        model = rf.fit_exact(*data, rf.Exponential(), reg=reg, max_norm=100)
        assert model.info.effective_reg == reg
        assert model.rkhs_distance(rf.fit_exact(*data, rf.Exponential(), reg=reg)) < 1e-9

    @pytest.mark.parametrize("share", [0.5, 0.999, 1.001, 2, 1e4])
    def test_a_linear_kernel_on_either_side_of_least_squares(self, data, share):
        X, y = data
        slopes = np.linalg.lstsq(X, y, rcond=None)[0]
        bound = share * np.linalg.norm(slopes)
        model = rf.fit_exact(X, y, rf.Linear(), reg=0, max_norm=bound)
        found = model.predict(np.eye(3))
        if share > 1:
            np.testing.assert_allclose(found, slopes, atol=1e-9)
        assert np.linalg.norm(found) == pytest.approx(bound / max(share, 1))
        assert (model.info.effective_reg == 0) == (share > 1)

    def test_zero_targets(self, data):
        assert rf.fit_exact(data[0], 0 * data[1], GAUSSIAN, reg=0, max_norm=1).rkhs_norm() == 0


class TestAutomaticReg:
    @with_and_without_intercept
    def test_beats_its_neighbours_in_real_refits(self, rng, intercept):
        X, y = reference.make_data(rng, 25, 2, k=2)
        weight = rng.uniform(0.5, 2, 25)
        model = rf.fit_exact(X, y, GAUSSIAN, reg="auto", sample_weight=weight, intercept=intercept)
        K = reference.gram(GAUSSIAN, X)

        def error(reg, i):
            c, b = reference.ridge(
                GAUSSIAN, X, y, reg, None, weight * (np.arange(25) != i), intercept
            )
            return weight[i] * np.sum((K[i] @ c + b - y[i]) ** 2)

        regs = model.info.reg * 10.0 ** np.array([-2, -0.25, 0, 0.25, 2])
        assert np.argmin([sum(error(reg, i) for i in range(25)) for reg in regs]) == 2
        assert_optimal(model, X, y, model.info.reg, sample_weight=weight, intercept=intercept)

    @pytest.mark.parametrize("size", [1e-100, 1e100])
    def test_does_not_depend_on_the_unit_of_y(self, data, size):
        X, y = data
        first, second = (rf.fit_exact(X, s * y, GAUSSIAN, reg="auto").info.reg for s in (1, size))
        assert first == second

    @with_and_without_intercept
    @pytest.mark.parametrize("m", [1, 2])
    def test_few_rows(self, data, m, intercept):
        X, y = (part[:m] for part in data)
        model = rf.fit_exact(X, y, GAUSSIAN, reg="auto", intercept=intercept)
        assert_optimal(model, X, y, model.info.reg, intercept=intercept)

    def test_a_sample_serves_many_rows(self):
        X = np.arange(50_000)[:, None] % 5
        model = rf.fit_exact(X, X[:, 0] ** 2, GAUSSIAN, reg="auto")
        assert np.abs(model.predict(X[:5]) - [0, 1, 4, 9, 16]).max() < 1e-4


class TestMemory:
    @pytest.mark.parametrize(("budget", "solver"), [(4e6, "cg"), (3e7, "cholesky")])
    def test_auto_keeps_to_the_budget(self, rng, budget, solver):
        X, y = reference.make_data(rng, 1500, 3)
        tracemalloc.start()
        try:
            with rf.config_context(n_threads=2, max_memory=budget):
                model = rf.fit_exact(X, y, GAUSSIAN, reg=1e-4)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert model.info.solver == solver
        assert peak <= budget
        np.testing.assert_allclose(model.predict(X) + 0.15 * model.weights, y, atol=1e-8)

    @pytest.mark.parametrize(
        ("solver", "message"),
        [("cholesky", 'solver="cg"'), ("cg", "fit_units"), ("auto", "fit_units")],
    )
    def test_refusals(self, data, solver, message):
        with (
            rf.config_context(max_memory=5000),
            pytest.raises(MemoryError, match=rf"needs \d+ bytes.*{message}"),
        ):
            rf.fit_exact(*data, GAUSSIAN, reg=1e-3, solver=solver)


class TestCustomKernels:
    @every_solver
    @pytest.mark.parametrize("reg", [0, 1e-3])
    def test_a_precomputed_matrix(self, data, solver, reg):
        X, y = data
        K, indices = reference.gram(rf.Matern(), X), np.arange(80)[:, None]
        kernel = rf.CustomKernel(lambda A, B: K[A, B.T])
        model = rf.fit_exact(indices[:60], y[:60], kernel, reg=reg, solver=solver)
        weights, _ = reference.ridge(rf.Matern(), X[:60], y[:60], reg)
        np.testing.assert_allclose(model.predict(indices), K[:, :60] @ weights, atol=1e-8)

    @pytest.mark.parametrize("options", [{"reg": 1e-9}, {"reg": 0, "max_norm": 5}])
    def test_a_precomputed_matrix_of_low_rank(self, data, options):
        X, y = data
        K, indices = X @ X.T, np.arange(80)[:, None]
        model = fit_quietly(indices, y, rf.CustomKernel(lambda A, B: K[A, B.T]), **options)
        slopes = np.linalg.lstsq(X, y, rcond=None)[0]
        np.testing.assert_allclose(model.predict(indices), X @ slopes, atol=1e-7)
        assert model.rkhs_norm() == pytest.approx(np.linalg.norm(slopes))
        assert model.info.effective_reg == options["reg"]

    @every_solver
    def test_a_matrix_that_float32_left_slightly_indefinite(self, data, solver):
        K, y = reference.gram(GAUSSIAN, data[0][:, :1]).astype(np.float32), data[1]
        kernel, indices = rf.CustomKernel(lambda A, B: K[A, B.T]), np.arange(80)[:, None]
        with pytest.warns(rf.AccuracyWarning, match="singular"):
            model = rf.fit_exact(indices, y, kernel, reg=1e-10, solver=solver)
        assert np.mean((model.predict(indices) - y) ** 2) < y.var()

    def test_strings_with_repeats(self):
        kernel = rf.CustomKernel(lambda A, B: [[len(set(a) & set(b)) for (b,) in B] for (a,) in A])
        words = [["ab"], ["bc"], ["ab"], ["d"]]
        model = rf.fit_exact(words, [1, 5, 3, 7], kernel, reg=0)
        np.testing.assert_allclose(model.predict(words), [2, 5, 2, 7])

    @every_solver
    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda A, B: np.tanh(2 * A @ B.T - 1), "not positive semidefinite"),
            (lambda A, B: -A @ B.T, "not positive semidefinite"),
            (lambda A, B: A @ B.T + 0.01 * A[:, :1], "not symmetric"),
        ],
    )
    def test_what_is_no_kernel_is_refused(self, data, solver, function, message):
        with pytest.raises(ValueError, match=message):
            rf.fit_exact(*data, rf.CustomKernel(function), reg=10, solver=solver)

    @both_solvers
    @pytest.mark.parametrize(
        ("mirrored", "message"), [(True, "not positive semidefinite"), (False, "not symmetric")]
    )
    def test_one_bad_entry_in_a_large_matrix(self, rng, solver, mirrored, message):
        K = np.eye(1000)
        K[1, 6], K[6, 1] = 3, 3 * mirrored
        kernel = rf.CustomKernel(lambda A, B: K[A, B.T])
        with pytest.raises(ValueError, match=message):
            rf.fit_exact(
                np.arange(1000)[:, None], rng.random(1000), kernel, reg=1e-5, solver=solver
            )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": np.empty((0, 1)), "y": []}, ValueError, "X has no rows"),
        ({"y": [1, 2, 3]}, ValueError, "y has 3 rows, but X has 2"),
        ({"y": [1, np.nan]}, ValueError, r"y\[1\] is NaN"),
        ({"y": None}, TypeError, "y must hold numbers, got None"),
        ({"reg": -1}, ValueError, "reg must be at least 0"),
        ({"reg": np.inf}, ValueError, "reg must be finite"),
        ({"reg": "best"}, ValueError, 'reg must be a number or "auto"'),
        ({"sample_weight": [1, -1]}, ValueError, r"sample_weight\[1\] is -1"),
        ({"sample_weight": [0, 0]}, ValueError, "sample_weight is zero for every row"),
        ({"sample_weight": [1]}, ValueError, r"sample_weight must have shape \(2,\)"),
        ({"intercept": 1.5}, TypeError, "intercept must be True or False"),
        ({"max_norm": 0}, ValueError, "max_norm must be greater than 0"),
        ({"solver": "qr"}, ValueError, "solver must be one of"),
        ({"tol": -1}, ValueError, "tol must be at least 0"),
        ({"max_iter": 0}, ValueError, "max_iter must be at least 1"),
        ({"random_state": "a"}, TypeError, "random_state must be"),
        ({"callback": 1}, TypeError, "callback must be callable"),
        ({"init": [1, 2]}, TypeError, "init must be a KernelModel"),
        ({"init": rf.KernelModel(GAUSSIAN, [[0, 0]], [1])}, ValueError, "init has 2 features"),
        ({"init": rf.KernelModel(GAUSSIAN, [[0]], [[1, 1]])}, ValueError, "init has 2 outputs"),
        ({"kernel": rf.Polynomial(1e-9, degree=50)}, ValueError, "overflows"),
        ({"kernel": rf.Polynomial(1e-9, degree=50), "reg": 0}, ValueError, "overflows"),
        ({"kernel": rf.Polynomial(1e-9, degree=50), "reg": "auto"}, ValueError, "overflows"),
        ({"kernel": rf.Linear(1e-200)}, ValueError, "overflows"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rf.fit_exact(**{"X": [[0], [1]], "y": [1, 2], "kernel": GAUSSIAN, "reg": 1} | change)
