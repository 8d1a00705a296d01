"""The estimators' probabilities, error bars and importances; Dask data; frames of any columns."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import rkhs_fast as rf
import rkhs_fast.plot
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

_rng = np.random.default_rng(0)
X = _rng.normal(size=(3000, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * _rng.normal(size=3000)
KERNEL = rf.Gaussian(1.5)


@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "hinge"},
        {"n_units": 12},
        {"kernel": rf.Linear(), "loss": "hinge", "reg": 1e-3},
        # This one fits every label, so its own scores would promise certainty.
        {"kernel": rf.Exponential(3.0), "reg": 1e-8},
    ],
    ids=str,
)
def test_probabilities_are_calibrated(options, k):
    rng = np.random.default_rng(1)
    truth = special.softmax(2 * np.c_[X, -X[:, 0]][:, -k:], axis=1)
    labels = (rng.random((3000, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    classifier = KernelClassifier(**options).fit(X[:400], labels[:400])
    chances, labels = classifier.predict_proba(X[400:]), labels[400:]
    assert_array_equal(chances.argmax(axis=1), classifier.predict(X[400:]))
    assert chances.max(axis=1).mean() == pytest.approx(classifier.score(X[400:], labels), abs=0.07)
    assert log_loss(labels, chances) < 1.4 * log_loss(labels, truth[400:])


def test_probabilities_agree_where_votes_go_round_or_scores_tie(rng):
    circular = KernelClassifier(KERNEL, loss="hinge", reg=1e-4).fit(X[:80], rng.integers(0, 6, 80))
    tied = KernelClassifier().fit(np.ones((6, 3)), [0, 1, 2] * 2)
    for classifier in (circular, tied):
        for method in (classifier.predict_proba, classifier.predict_log_proba):
            assert_array_equal(method(X).argmax(axis=1), classifier.predict(X))


class TestErrorBars:
    @pytest.mark.parametrize(
        ("m", "options"),
        [
            (200, {}),
            (1200, {"kernel": KERNEL}),
            (200, {"n_units": 15}),
            (1000, {"kernel": KERNEL, "n_units": 30, "move_centers": False}),
            (200, {"kernel": rf.Linear(), "reg": 1e-9}),
            (600, {"kernel": rf.Exponential(), "reg": 0}),
            (200, {"kernel": KERNEL, "reg": 1.0}),
        ],
        ids=str,
    )
    def test_they_cover_new_rows(self, m, options):
        f, std = KernelRegressor(**options).fit(X[:m], Y[:m]).predict(X[m:], return_std=True)
        z = np.abs(Y[m:] - f) / std
        assert 0.91 < np.mean(z < 1.96) < 0.985
        assert 0.55 < np.mean(z < 1) < 0.79

    @pytest.mark.parametrize("options", [{}, {"n_units": 20}], ids=str)
    def test_each_output_has_its_own_and_they_grow_away_from_the_data(self, options):
        both = np.c_[1e4 * Y, np.sin(X[:, 0]) + 0.05 * X[::-1, 2]]
        regressor = KernelRegressor(**options).fit(X[:300], both[:300])
        f, std = regressor.predict(X[300:], return_std=True)
        assert_allclose(np.mean(np.abs(both[300:] - f) < 1.96 * std, axis=0), 0.95, atol=0.045)
        assert (regressor.predict([[30, 30, 30]], True)[1] > 2 * np.median(std, axis=0)).all()

    def test_discrete_features(self):
        A = np.sign(X[:, :2])
        f, std = KernelRegressor().fit(A[:500], Y[:500]).predict(A[500:], return_std=True)
        assert np.mean(np.abs(Y[500:] - f) < 1.96 * std) == pytest.approx(0.95, abs=0.03)

    def test_a_constant_has_none(self):
        assert not KernelRegressor().fit(X[:9], np.full(9, 3.0)).predict(X, True)[1].any()

    @pytest.mark.parametrize(
        "options", [{}, {"loss": "absolute"}, {"n_units": 15, "move_centers": False}], ids=str
    )
    def test_intervals_hold_with_skewed_noise(self, options):
        noise = np.random.default_rng(1).exponential(size=(3000, 2)) * [1, -100]
        y = np.c_[X[:, 0], 100 * X[:, 1]] + noise
        regressor = KernelRegressor(**options).fit(X[:600], y[:600])
        for level in (0.5, 0.9):
            low, high = regressor.predict_interval(X[600:], level)
            shares = np.mean([y[600:] < low, y[600:] > high], axis=1)
            assert_allclose(shares, (1 - level) / 2, atol=0.08 * (1 - level) ** 0.5 + 0.01)

    def test_intervals_widen_beyond_the_last_residual(self):
        regressor = KernelRegressor().fit(X[:12], Y[:12])
        widths = [np.ptp(regressor.predict_interval(X[:1], p)) for p in (0.5, 0.9, 0.99, 0.9999)]
        assert (np.diff(widths) > 0).all()

    def test_bad_intervals_are_refused(self):
        for level in (0, 1, 95):
            with pytest.raises(ValueError, match="level must be"):
                KernelRegressor(KERNEL, reg=0.1).fit(X[:20], Y[:20]).predict_interval(X, level)
        counts = KernelRegressor(KERNEL, reg=0.1, loss="poisson").fit(X[:20], Y[:20] ** 2)
        with pytest.raises(ValueError, match="a loss of the residual"):
            counts.predict_interval(X)

    def test_another_loss_is_refused(self):
        regressor = KernelRegressor(KERNEL, reg=0.1, loss="absolute").fit(X[:20], Y[:20])
        with pytest.raises(ValueError, match='loss="square"'):
            regressor.predict(X, return_std=True)


class TestGroups:
    """Each patient has five rows that are nearly alike, and an effect that no feature explains."""

    groups = np.arange(3000) // 5
    A = X[groups] + 0.02 * X[::-1]
    y = A[:, 0] + np.random.default_rng(1).normal(size=600)[groups] + 0.05 * X[:, 2]

    @pytest.mark.parametrize("options", [{}, {"kernel": KERNEL, "reg": 1e-5}], ids=str)
    def test_the_band_covers_new_groups(self, options):
        def covered(groups):
            regressor = KernelRegressor(**options).fit(self.A[:400], self.y[:400], groups=groups)
            f, std = regressor.predict(self.A[400:], return_std=True)
            return np.mean(np.abs(self.y[400:] - f) < 1.96 * std)

        assert covered(self.groups[:400].astype(str)) == pytest.approx(0.95, abs=0.04)

    @pytest.mark.parametrize("loss", ["square", "hinge"])
    def test_probabilities_suit_new_groups(self, loss):
        def error(groups):
            classifier = KernelClassifier(loss=loss).fit(
                self.A[:400], self.y[:400] > 0, groups=groups
            )
            return log_loss(self.y[400:] > 0, classifier.predict_proba(self.A[400:]))

        assert error(self.groups[:400]) < 0.6 < error(None)

    @pytest.mark.parametrize("count", [2, 10])
    def test_a_few_groups_without_effects_cost_little(self, count):
        regressor = KernelRegressor().fit(X[:300], Y[:300], groups=np.arange(300) % count)
        f, std = regressor.predict(X[300:], return_std=True)
        assert np.std(f - Y[300:]) < 0.38
        assert 0.3 < np.median(std) < 0.6

    def test_they_are_routed(self):
        A, y, groups = self.A[:150], self.y[:150], self.groups[:150]
        with sklearn.config_context(enable_metadata_routing=True):
            pipeline = make_pipeline(KernelRegressor().set_fit_request(groups=True))
            routed = pipeline.fit(A, y, groups=groups).predict(A)
        assert_array_equal(routed, KernelRegressor().fit(A, y, groups=groups).predict(A))
        assert not np.allclose(routed, KernelRegressor().fit(A, y).predict(A), atol=0.1)


class TestImportances:
    def test_they_are_slopes_times_spreads(self):
        model = rf.KernelModel(KERNEL, X[:5], X[5:10, :2] * [1, 1e6])
        steps = 1e-6 * np.eye(3)
        slopes = [(model.predict(X + h) - model.predict(X - h)) / 2e-6 for h in steps]
        sizes = np.sqrt(np.mean(np.square(slopes), axis=1)) * X.std(axis=0)[:, None]
        assert_allclose(
            model.feature_importances(X), (sizes / sizes.sum(axis=0)).mean(axis=1), 1e-6
        )

    @pytest.mark.parametrize(
        "estimator", [KernelRegressor(), KernelClassifier(n_units=8)], ids=repr
    )
    def test_an_idle_feature_gets_little_in_any_units(self, estimator):
        shares = estimator.fit(X[:400] * [1e-3, 1, 1e6], np.sign(Y[:400])).feature_importances_
        assert shares.sum() == pytest.approx(1)
        assert shares[2] < 0.1 < 0.25 < shares[:2].min()

    def test_sparse_rows_have_none(self):
        regressor = KernelRegressor(KERNEL, reg=0.1).fit(X[:20], Y[:20])
        assert not hasattr(regressor.fit(sparse.csr_array(X[:20]), Y[:20]), "feature_importances_")
        with pytest.raises(ValueError, match="needs dense points"):
            regressor.model_.feature_importances(X)

    def test_the_plot_names_the_largest(self):
        model, frame = (
            rf.KernelModel(rf.Linear(), [[2.0, 0, 6]], [1.0]),
            pd.DataFrame(X, columns=[*"abc"]),
        )
        ax = rf.plot.feature_importances(model, frame, most=2)
        assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "c"]
        assert_allclose([bar.get_width() for bar in ax.patches], [0.25, 0.75], atol=0.02)
        rf.plot.plt.close(ax.figure)


class TestDask:
    def test_a_regressor_on_arrays(self):
        A, both, weight = X[:150], np.c_[Y, 100 * X[:, 2]][:150], np.arange(150) % 3 + 1
        options = {"n_units": 8, "move_centers": False}
        expected = KernelRegressor(**options).fit(A, both, weight)
        found = KernelRegressor(**options).fit(
            da.from_array(A, 60), da.from_array(both, 70), weight
        )
        lazy = found.predict(da.from_array(A, 40), return_std=True)
        assert all(isinstance(part, da.Array) for part in lazy)
        assert_allclose(da.compute(*lazy), expected.predict(A, return_std=True), 1e-5, 1e-6)
        assert_allclose(found.feature_importances_, expected.feature_importances_, 1e-5)

    @pytest.mark.parametrize("loss", ["square", "softmax"])
    def test_a_classifier_on_frames(self, loss):
        names = np.array(["low", "middle", "high"])[np.digitize(np.sort(Y[:150]), [-0.5, 0.5])]
        frame = pd.DataFrame(X[np.argsort(Y[:150])], columns=[*"abc"]).assign(y=names)
        options = {"reg": 1e-3, "centers": X[:8], "move_centers": False, "class_weight": "balanced"}
        tables = frame, dd.from_pandas(frame, npartitions=4)
        expected, found = (
            KernelClassifier(KERNEL, loss=loss, **options).fit(t[[*"abc"]], t["y"]) for t in tables
        )
        A, lazy = (t[[*"abc"]] for t in tables)
        assert found.feature_names_in_.tolist() == [*"abc"]
        assert_array_equal(found.predict(lazy).compute(), expected.predict(A))
        assert_allclose(found.predict_proba(lazy).compute(), expected.predict_proba(A), atol=1e-6)
        assert found.score(lazy, tables[1]["y"]) == expected.score(A, names)
        with pytest.raises(ValueError, match="same order"):
            found.predict(lazy[[*"cba"]])

    def test_an_exact_fit_is_refused(self):
        with pytest.raises(TypeError, match="Set n_units"):
            KernelRegressor().fit(da.from_array(X), Y)


@pytest.mark.parametrize("learn_scale", ["matrix", "auto"])
def test_a_matrix_is_learned_with_the_centres(learn_scale):
    A, y = X * [1e-3, 1, 1e3], np.sin(X @ [1, -1, 1]) + (Y - X[:, 1] - np.sin(2 * X[:, 0])) / 6
    regressor = KernelRegressor(n_units=6, learn_scale=learn_scale).fit(A[:400], y[:400])
    assert isinstance(regressor.kernel_, rf.Transformed)
    assert regressor.reg_ == regressor.model_.info.reg
    assert regressor.score(A[400:], y[400:]) > 0.95
