"""The steps of model selection against slow statements of them, and its results on untidy data."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_slopes
from scipy import special, stats

import rkhs_fast as rf
from rkhs_fast._data import Rows
from rkhs_fast._data.trend import as_trend
from rkhs_fast._data.validation import as_problem
from rkhs_fast._runtime.clock import Clock
from rkhs_fast._selection.bound import VariationalBound
from rkhs_fast._selection.learner import ParameterSpace
from rkhs_fast._selection.leave_one_out import left_out_of_model
from rkhs_fast._selection.likelihood import Hypothesis, MarginalLikelihood
from rkhs_fast._selection.prior import Prior
from rkhs_fast._selection.probabilities import calibrated
from rkhs_fast._selection.records import draw_records
from rkhs_fast._selection.trials import SearchLog
from rkhs_fast.kernels._scaling import suited
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

sys.path.insert(0, str(Path(__file__).parents[2]))
from benchmarks import gate, untidy

KERNEL = rf.Gaussian([1.5, 1.0])


def sample_of(X, y, count=10**6, **options):
    rows = Rows.normalised(X, y.reshape(len(y), -1), None)
    return draw_records(rows, count, np.random.default_rng(0), **options)


def likelihood_of(sample, blocks=1, amplitude="each", nugget=0.0, intercept=True):
    points = sample.merged()
    options = {
        "typical": points.X,
        "amplitude": amplitude,
        "nugget": nugget,
        "log": SearchLog(Clock()),
    }
    parts = np.array_split(np.arange(len(points.p)), blocks)
    return MarginalLikelihood.of(points, parts, as_trend(intercept), **options)


class TestSample:
    @pytest.mark.parametrize("digits", [4, 7])
    def test_rounded_copies_join_their_records(self, rng, digits):
        X, y = reference.make_data(rng, 100, 3)
        copied = np.r_[X, X[:30].round(digits)], np.r_[y, y[:30].round(digits)]
        assert rf.fit_gp(*copied).model.n_units == 100
        exact = rf.tune(np.r_[X, X[:30]], np.r_[y, y[:30]])
        assert rf.tune(*copied).score == pytest.approx(exact.score, rel=1e-3)

    def test_replicates_stay(self, rng):
        X = np.repeat(rng.normal(size=(10, 3)), 9, axis=0)
        y = rng.normal(size=90)
        gp = rf.fit_gp(X, y, rf.Gaussian(0.01) * 1e3, learn=False)
        assert gp.model.n_units == 90
        assert gp.noise == pytest.approx(y.reshape(10, 9).var(axis=1, ddof=1).mean(), rel=0.02)

    @pytest.mark.parametrize("m", [300, 9000])
    def test_no_class_is_lost(self, rng, m):
        y = np.where(np.arange(m)[:, None] < [3, m // 2, m + 1], 1.0, -1.0)
        y[:, 1:] *= -y[:, :-1].copy()
        sample = sample_of(rng.normal(size=(m, 2)), y, 40, labels=True)
        assert len(sample.p) < 50
        assert (sample.y[:, 0] > 0).sum() == 3

    @pytest.mark.parametrize("estimator", [KernelRegressor, KernelClassifier])
    def test_a_function_of_a_few_flags_is_learned(self, rng, estimator):
        X = rng.integers(0, 2, (400, 3))
        y = X.sum(axis=1) % 2
        assert_allclose(estimator().fit(X, y).predict(X), y, atol=0.01)

    def test_rounded_replicates_that_coincide_are_separate_observations(self, rng):
        X = np.repeat(rng.normal(size=(25, 3)), 6, axis=0)
        y = (X[:, 0] + 0.35 * rng.normal(size=150)).round()
        assert rf.fit_gp(X, y).model.n_units == 150

    def test_the_order_does_not_choose_the_sample(self, rng):
        X, y = reference.make_data(rng, 500, 4)
        X, rows, columns = np.c_[X, np.full(500, 0.1)], rng.permutation(500), [2, 4, 0, 3, 1]
        first, second = sample_of(X, y, 50), sample_of(1e3 * X[rows][:, columns] + 7, y[rows], 50)
        assert first.indices.tolist() == rows[second.indices].tolist()


class TestLikelihood:
    def test_replicates_have_the_likelihood_of_their_rows(self, rng):
        X = np.repeat(rng.normal(size=(8, 2)), np.arange(1, 9), axis=0)
        likelihood = likelihood_of(sample_of(X, y := rng.normal(size=36)), amplitude="none")
        found, expected = np.transpose(
            [
                (
                    likelihood(Hypothesis(kernel, np.array([noise]))).log_likelihood,
                    reference.process(kernel, X, y, noise, X[:1], True)[2],
                )
                for kernel, noise in [(KERNEL, 0.1), (KERNEL, 2.0), (rf.Matern(0.3), 0.5)]
            ]
        )
        assert_allclose(np.diff(found), np.diff(expected), 1e-6)

    def test_that_of_a_constant_is_the_limit_of_much_noise(self, rng):
        X, y = reference.make_data(rng, 30, 2, k=2)
        likelihood = likelihood_of(sample_of(np.r_[X, X[:5]], np.r_[y, -y[:5]]), blocks=2)
        loud = likelihood(Hypothesis(KERNEL, np.full(2, 1e9)))
        assert likelihood.of_constant == pytest.approx(loud.log_likelihood)

    @pytest.mark.parametrize("seed", range(24))
    def test_the_gradient_of_the_search(self, seed):
        rng = np.random.default_rng(seed)
        X, y = reference.make_data(rng, 500 if seed == 1 else 40, 3, k=3)
        X[:9], y[:, 1] = X[9:18], y[:, 1] * (seed % 5)  # replicates, and perhaps a constant
        kernel = suited(2 * reference.random_kernel(rng, 3, 1 + seed % 3), X)
        amplitude = ["each", "labels", "relative", "none"][seed // 2 % 4]
        start = Hypothesis(kernel, np.array([0.2, 0.3, 0.2]), width=0.5)
        if seed % 2 and amplitude != "labels":
            if seed % 3 == 0:  # too low for sums of plain columns, so features are summed
                kernel, y = 1e-104 * kernel, 1e-52 * y
                start = start._replace(kernel=kernel, noise=1e-104 * start.noise)
            options = {"intercept": seed < 8, "sample_weight": 1 + X[:, 0] ** 2}
            terms = [VariationalBound(as_problem(X, y, kernel, reg=0, **options))]
            likelihood = MarginalLikelihood(
                terms, y.any(axis=0), len(X), X, amplitude, 0.01, SearchLog(Clock())
            )
            start = start._replace(centers=rng.normal(size=(3, 3)))
        else:
            sample = sample_of(X, y, groups=np.arange(len(X)) // 3 if seed % 3 else None)
            likelihood = likelihood_of(sample, 2, amplitude, 0.01, intercept=seed < 8)
        space = ParameterSpace(likelihood, Prior(kernel, X), start, learn_noise=True)
        x = 0.01 * rng.normal(size=space.size)
        slopes = {"x": space.point(x).gradient}
        assert_slopes(rng, lambda x: space.point(x).value, {"x": x}, slopes, h=1e-5)

    def test_fishers_information(self, rng):
        X, y = reference.make_data(rng, 30, 2)
        once = likelihood_of(sample_of(X, y))
        many = dataclasses.replace(once, terms=2000 * once.terms)  # each term makes its own draw
        found = many.information(Hypothesis(KERNEL, np.array([0.1]))) / 2000
        K = reference.gram(KERNEL, X)
        slopes = (K * np.subtract.outer(x, x) ** 2 for x in (X / [1.5, 1.0]).T)
        products = [np.linalg.solve(K + 0.1 * np.eye(30), each) for each in slopes]
        assert_allclose(found, [np.trace(A @ A) / 2 for A in products], rtol=0.1)


@pytest.mark.parametrize(("loss", "tolerance"), [("square", 1e-6), ("hinge", 0.15)])
@pytest.mark.parametrize("kind", ["rows", "replicates", "groups"])
def test_left_out_scores_are_those_of_fits_without_the_rows(rng, loss, tolerance, kind):
    X = rng.normal(size=(60, 2))
    X[:20] = X[20:40] if kind == "replicates" else X[:20]
    y = X[:, 0] + rng.normal(size=60)
    y = np.sign(y) * (-1) ** (np.arange(60) < 20 * (kind == "replicates")) if loss == "hinge" else y
    y[20:40] = -y[:20] if kind == "replicates" and loss == "hinge" else y[20:40]
    groups, options = (
        np.arange(60) // (1 + 2 * (kind == "groups")),
        {"loss": loss, "intercept": True},
    )
    model = rf.fit_exact(X, y, KERNEL, reg=2e-3, **options)
    sample = sample_of(X, y, groups=groups if kind == "groups" else None)
    problem = as_problem(X, y, KERNEL, reg=2e-3, **options)
    found = left_out_of_model(model, problem, sample, np.r_[2e-3], model.info.center_indices).f[
        :, 0
    ]
    expected = np.empty(60)
    for kept in groups != np.unique(groups)[:, None]:
        refit = rf.fit_exact(X[kept], y[kept], KERNEL, reg=2e-3 * 60 / kept.sum(), **options)
        expected[~kept] = refit.predict(X[~kept])
    error = np.abs(found - expected[sample.indices]).mean()
    assert error < 0.85 * np.abs(model.predict(X) - expected).mean()
    # Under the hinge loss it is a first-order estimate, and opposite labels at a point are a kink.
    assert error < tolerance * (1 + (kind == "groups")) or (loss, kind) == ("hinge", "replicates")


@pytest.mark.parametrize("k", [2, 5])
def test_calibration_finds_the_slope_and_biases_of_the_labels(rng, k):
    scores, bias = rng.normal(size=(20000, k)), np.linspace(1, -1, k)
    truth = special.softmax(1.5 * scores + bias, axis=1)
    chosen = (rng.random((20000, 1)) > truth.cumsum(axis=1)).sum(axis=1)[:, None] == np.arange(k)
    slope, found, _, losses = calibrated(scores, chosen, np.ones(20000), 20000)
    assert_allclose([slope, *found], [1.5, *bias], atol=0.06)
    assert_allclose(losses, -special.log_softmax(slope * scores + found, axis=1)[chosen])


#: The others take several seconds a seed. `python -m benchmarks.untidy` runs them all.
SLOW = {"lending_club", "a_pair_of_quantiles", "survey_lines", "the_band_of_a_process"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n in SLOW else n for n in untidy.CASES]
)
def test_untidy_data(name):
    figures = untidy.means(name, range(2))
    assert all(within for _, within in figures.values()), figures


@pytest.mark.usefixtures("dataset")
@pytest.mark.parametrize(
    ("fit", "rows", "names"),
    [
        (
            "estimator",
            100,
            ["concrete", "energy", "airfoil", "wine", "pol", "sarcos_test", "magic"],
        ),
        ("estimator", 1000, ["concrete", "wine", "kin40k", "magic"]),
        ("gp", 100, ["concrete", "airfoil", "wine", "skillcraft"]),
    ],
)
def test_a_quick_part_of_the_accuracy_gate(fit, rows, names):
    record = json.loads(gate.RECORD.read_text())
    ratios = [
        gate.measure(fit, name, rows)["error"] / record[f"{fit} {name} {rows}"]["error"]
        for name in names
    ]
    assert stats.gmean(ratios) <= 1
    assert rows < 1000 or max(ratios) <= gate.WORST_ERROR
