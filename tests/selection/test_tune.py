"""tune: what it chooses, what it reports, and the left-out errors that it rests on."""

import itertools
import os
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import datasets
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

import rkhs_fast as rf
from rkhs_fast._runtime import clock
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

_rng = np.random.default_rng(0)
X, QUERIES = _rng.normal(size=(90, 3)), _rng.normal(size=(300, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * _rng.normal(size=90)
KERNEL = rf.Gaussian(1.5)


def fitted(X, y, **options):
    best = rf.tune(X, y, **options)
    loss = options.get("loss", "square")
    return rf.fit_exact(X, y, best.kernel, reg=best.reg, loss=loss, intercept=True)


def rmse(f, y):
    return np.sqrt(np.mean((f - y) ** 2, axis=0))


def left_out_error(X, y, kernel, noise, groups, p):
    """By a fit to the other groups, in which each row keeps its noise."""
    errors = np.empty(len(y))
    for label in np.unique(groups):
        kept, ones = groups != label, np.ones((np.sum(groups != label), 1))
        M = np.block([[reference.gram(kernel, X[kept]) + np.diag(noise[kept]), ones], [ones.T, 0]])
        *w, b = np.linalg.solve(M, np.append(y[kept], 0))
        errors[~kept] = y[~kept] - reference.gram(kernel, X[~kept], X[kept]) @ w - b
    return p @ errors**2


class TestResult:
    @pytest.mark.parametrize("size", [1, 6])
    def test_the_score_is_the_weighted_error_of_left_out_groups(self, size):
        groups, weight = np.arange(90) // size, 1.0 + np.arange(90) % 4
        best = rf.tune(X, Y, sample_weight=weight, groups=groups.astype(str))
        p = weight / weight.sum()
        for trial in (best, best.trials[0]):
            expected = left_out_error(X, Y, trial.kernel, trial.reg / p, groups, p)
            assert trial.score == pytest.approx(expected, rel=1e-6)

    def test_what_is_given_is_kept(self):
        assert rf.tune(X, Y, KERNEL).kernel is KERNEL
        assert rf.tune(X, Y, reg=0.01).reg == 0.01
        best = rf.tune(X, np.c_[Y, Y], KERNEL, reg=[0.1, 0.01])
        assert_array_equal(best.reg, [0.1, 0.01])
        assert best.score == pytest.approx(
            sum(rf.tune(X, Y, KERNEL, reg=r).score for r in best.reg)
        )

    @pytest.mark.parametrize("loss", ["square", "absolute"])
    def test_the_choice_is_among_the_trials(self, loss):
        best = pickle.loads(pickle.dumps(rf.tune(X, Y, loss=loss)))
        assert len(best.trials) > 2
        assert (best.kernel, best.reg, best.score) in [
            (t.kernel, t.reg, t.score) for t in best.trials
        ]

    @pytest.mark.parametrize("loss", ["square", "absolute"])
    def test_every_auto_has_one_rule(self, loss):
        reg = rf.tune(X, Y, KERNEL, loss=loss).reg
        assert rf.fit_exact(X, Y, KERNEL, reg="auto", loss=loss, intercept=True).info.reg == reg
        assert KernelRegressor(KERNEL, loss=loss).fit(X, Y).reg_ == reg

    def test_a_walk_on_many_rows_finds_the_best_of_the_grid(self, rng):
        A = rng.normal(size=(600, 2))
        y = np.sin(A).sum(axis=1) + 0.3 * rng.normal(size=600)
        regs = rf.tune(A, y, KERNEL).reg * np.logspace(-3, 3, 25)
        errors = rf.reg_path(A, y, KERNEL, regs, intercept=True).loo_error
        assert errors[12] <= 1.003 * errors.min()

    def test_progress_is_shown_only_if_asked_for(self, capsys):
        rf.tune(X, Y, KERNEL)
        assert not capsys.readouterr().err
        rf.tune(X, Y, KERNEL, progress=True)
        assert "score=" in capsys.readouterr().err

    def test_data_as_users_hold_it(self):
        expected = rf.tune(X, Y)
        for A, y in [(X.tolist(), Y.tolist()), (da.from_array(X, 40), Y), (sparse.csr_array(X), Y)]:
            best = rf.tune(A, y)
            assert (best.kernel, best.reg) == (expected.kernel, expected.reg)

    def test_the_same_bits_at_any_thread_count(self, rng):
        A = rng.normal(size=(300, 2))
        with rf.config_context(n_threads=1):
            serial = rf.tune(A, np.abs(A[:, 0]))
        with rf.config_context(n_threads=3):
            shared = rf.tune(A, np.abs(A[:, 0]))
        assert (shared.kernel, shared.reg, shared.score) == (
            serial.kernel,
            serial.reg,
            serial.score,
        )

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"groups": np.zeros(90)}, "single label"),
            ({"groups": np.arange(89)}, r"groups must have shape \(90,\)"),
            ({"groups": np.r_[np.arange(89), np.nan]}, r"groups\[89\]"),
            ({"groups": [*"ab" * 44, "a", None]}, "none missing"),
            ({"max_time": 0}, "max_time"),
            ({"n_units": 0}, "n_units"),
            ({"reg": "best"}, "reg"),
            ({"reg": [1, 2]}, "one per output"),
            ({"kernel": "rbf"}, "kernel object"),
            ({"loss": "hinge"}, "labels -1 and"),
        ],
    )
    def test_bad_arguments(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            rf.tune(X, Y, **options)


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves by a second whenever it is read."""
    ticks = itertools.count()

    class Time:
        perf_counter = staticmethod(lambda: float(next(ticks)))

    monkeypatch.setattr(clock, "time", Time)
    return ticks


class TestTime:
    @pytest.mark.parametrize("loss", ["square", "absolute"])
    @pytest.mark.parametrize("limit", [1, 7, 20, 40, 70])
    def test_a_search_that_is_cut_off_still_answers(self, ticking, loss, limit):
        best = rf.tune(X, Y, loss=loss, max_time=limit)
        assert next(ticking) < limit + 40
        model = rf.fit_exact(X, Y, best.kernel, reg=best.reg, loss=loss, intercept=True)
        assert rmse(model.predict(X), Y) < 0.8 * Y.std()

    @pytest.mark.parametrize("options", [{}, {"n_units": 5}], ids=str)
    def test_a_limit_that_never_binds_changes_nothing(self, options):
        free, held = (KernelRegressor(max_time=t, **options).fit(X, Y) for t in (None, 1e6))
        assert_array_equal(held.predict(QUERIES), free.predict(QUERIES))

    @pytest.mark.parametrize("options", [{}, {"n_units": 50}, {"loss": "hinge"}], ids=str)
    def test_an_estimator_without_time_owns_up(self, options, rng):
        A = rng.normal(size=(900, 2))
        labels = np.digitize(A[:, 0], [-0.5, 0.5])
        classifier = KernelClassifier(max_time=1e-6, **options).fit(A, labels)
        assert classifier.model_.n_units < 100
        assert classifier.model_.info is None or classifier.model_.info.stop_reason == "time"
        assert_array_equal(classifier.predict_proba(A).argmax(axis=1), classifier.predict(A))


def borehole(m, rng):
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    rw, r, Tu, Hu, Tl, Hl, L, Kw = (A := rng.uniform(low, high, (m, 8))).T
    log = np.log(r / rw)
    return A, 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def poisson(f, y):
    return np.exp(f) - y * f, np.exp(f) - y, np.exp(f)


class TestChoices:
    @pytest.mark.parametrize(
        "options", [{}, {"loss": "absolute"}, {"n_units": 6, "move_centers": False}], ids=str
    )
    def test_no_unit_or_origin_matters(self, options):
        both, units, sizes = np.c_[Y, X[:, 2] ** 2], np.array([1e-9, 3.0, 1e12]), [1e-6, 1e5]
        plain = KernelRegressor(**options).fit(X, both).predict(QUERIES)
        model = KernelRegressor(**options).fit((X + 50) * units, (both - 7) * sizes).model_
        found = model.predict((QUERIES + 50) * units) / sizes + 7
        assert (rmse(found, plain) < (0.01 if "loss" in options else 1e-4)).all()

    def test_few_rows_of_features_in_their_own_units(self, rng):
        u = rng.random((539, 4))
        A, y = u * [1e-3, 1, 1e2, 1e5], np.sin(3 * u[:, 0]) + u[:, 1] ** 2 + u[:, 3]
        assert rmse(fitted(A[:39], y[:39]).predict(A[39:]), y[39:]) < 0.02

    @pytest.mark.parametrize("m", [79, 80])
    def test_scales_need_no_number_of_rows_for_each_feature(self, m, rng):
        A, y = borehole(600, rng)
        assert rmse(fitted(A[:m], y[:m]).predict(A[80:]), y[80:]) < 0.008 * y.std()

    def test_an_output_is_not_drowned_by_a_larger_one(self, rng):
        A = rng.normal(size=(900, 4))
        y = np.c_[np.sin(3 * A[:, 0]), 1000 * (A[:, 1] + 0.3 * rng.normal(size=900))]
        regressor = KernelRegressor().fit(A[:400], y[:400])
        assert (rmse(regressor.predict(A[400:]), y[400:]) < [0.12, 400]).all()
        assert regressor.reg_[0] < regressor.reg_[1]

    @pytest.mark.parametrize(
        "loss",
        [
            "absolute",
            rf.losses.Huber(0.1),
            rf.losses.EpsilonInsensitive(0.05),
            rf.losses.Quantile(0.5),
        ],
        ids=reference.name_of,
    )
    @pytest.mark.parametrize("seed", range(3))
    def test_an_outlier_does_not_choose_the_kernel_of_a_robust_loss(self, loss, seed):
        rng = np.random.default_rng(seed)
        x, grid = rng.uniform(0, 12, (200, 1)), np.linspace(0, 12, 300)[:, None]
        y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=200)
        y[rng.integers(200)] = -100
        assert rmse(fitted(x, y, loss=loss).predict(grid), np.sin(grid[:, 0])) < 0.06

    @pytest.mark.parametrize(
        "loss", ["poisson", rf.losses.CustomLoss(poisson)], ids=["own", "custom"]
    )
    def test_counts(self, loss, rng):
        mean, truth = (3 * np.exp(np.sin(2 * A[:, 0])) for A in (X, QUERIES))
        y = rng.poisson(mean)
        best, regressor = rf.tune(X, y, loss=loss), KernelRegressor(loss=loss).fit(X, y)
        assert best.score == pytest.approx(np.mean(mean - y * np.log(mean)), abs=0.15)
        found = regressor.predict(QUERIES)
        assert rmse(found if loss == "poisson" else np.exp(found), truth) < 0.5 * truth.std()

    def test_a_custom_loss_that_ignores_outliers(self, rng):
        def rounded(f, y):
            root = np.hypot(0.1, f - y)
            return root, (f - y) / root, 0.01 / root**3

        x = rng.uniform(0, 12, (200, 1))
        y = np.r_[-100, np.sin(x[1:, 0]) + 0.1 * rng.normal(size=199)]
        model = fitted(x, y, loss=rf.losses.CustomLoss(rounded))
        assert rmse(model.predict(x), np.sin(x[:, 0])) < 0.06

    def test_a_median_that_is_zero_everywhere(self):
        rng = np.random.default_rng(2)
        A, rare = rng.uniform(-1, 1, (200, 4)), rng.random(200)
        y = (rare < 0.2 + 0.15 * A[:, 0]) * rng.lognormal(size=200)
        assert np.abs(fitted(A, y, loss="absolute").predict(A)).max() < 0.01

    def test_extreme_rows_set_no_scale(self):
        A = X.copy()
        A[0, 0], A[1, 1] = 1e7, -1e4
        truth = np.sin(2 * QUERIES[:, 0]) + QUERIES[:, 1]
        assert rmse(fitted(A, Y).predict(QUERIES), truth) < 0.3

    def test_a_season_on_a_trend(self, rng):
        t = rng.uniform(0, 30, (900, 1))
        f = t[:, 0] + np.sin(2 * np.pi * t[:, 0])
        y = f + 0.1 * rng.normal(size=900)
        assert rmse(fitted(t[:400], y[:400]).predict(t[400:]), f[400:]) < 0.12

    def test_a_ridge_gets_a_matrix(self, rng):
        A = rng.normal(size=(700, 6))
        y = np.sin(A @ [1, -1, 0.5, 0.5, -0.5, 0]) + 0.05 * rng.normal(size=700)
        model = fitted(A[:400], y[:400])
        assert isinstance(model.kernel, rf.Transformed)
        assert rmse(model.predict(A[400:]), y[400:]) < 0.12

    def test_steps_in_single_features_get_an_additive_part(self, rng):
        A = rng.normal(size=(300, 5))
        assert isinstance(rf.tune(A, np.sign(A).sum(axis=1)).kernel, rf.Sum)

    def test_groups_keep_it_from_learning_who_is_who(self, rng):
        groups = np.arange(240) // 3
        A = rng.normal(size=(80, 3))[groups] + 0.01 * rng.normal(size=(240, 3))
        y = A[:, 0] + rng.normal(size=80)[groups]
        apart, together = rf.tune(A, y), rf.tune(A, y, groups=groups)
        assert apart.score < 0.1 < 0.3 < together.score
        errors = [
            rmse(fitted(A, y, groups=g).predict(QUERIES), QUERIES[:, 0]) for g in (groups, None)
        ]
        assert errors[0] < 0.7 * errors[1]

    def test_few_units_get_a_kernel_without_a_cusp(self, rng):
        def steepest(**options):
            kernel = rf.tune(A, np.round(A).sum(axis=1), **options).kernel
            return rf.theory.lipschitz_bound(rf.KernelModel(kernel, A[:1], [1.0]))

        A = rng.normal(size=(200, 2))
        assert steepest(n_units=10) < steepest() == np.inf

    def test_classes_that_meet_without_noise(self):
        A, y = datasets.make_hastie_10_2(n_samples=4000, random_state=0)
        ours, peer = (e.fit(A[:900], y[:900]) for e in (KernelClassifier(), SVC()))
        assert ours.score(A[900:], y[900:]) >= peer.score(A[900:], y[900:])

    def test_iris(self):
        A, y = datasets.load_iris(return_X_y=True)
        ours, peer = (cross_val_score(e, A, y).mean() for e in (KernelClassifier(), SVC()))
        assert ours >= peer - 1e-9

    @pytest.mark.usefixtures("dataset")
    def test_raw_skillcraft(self):
        with np.load(Path(os.environ["RKHS_FAST_DATA"], "skillcraft.npz")) as file:
            A, A_test, y, y_test = train_test_split(file["X"], file["y"], random_state=0)
        assert KernelRegressor().fit(A[:2500], y[:2500]).score(A_test, y_test) >= 0.5
