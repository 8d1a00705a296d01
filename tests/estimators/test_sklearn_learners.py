"""KernelRegressor and KernelClassifier: the problems that they solve, and their defaults."""

import os
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelRegressor

KERNEL, GAMMA = rf.Gaussian(1.0), 0.5
_rng = np.random.default_rng(0)
X, QUERIES = _rng.normal(size=(80, 2)), _rng.normal(size=(200, 2))
Y = np.sin(X[:, 0]) + X[:, 1] + 0.2 * _rng.normal(size=80)
LABELS = np.digitize(Y, [-1, 0, 1])
WEIGHT = _rng.integers(1, 4, 80)
FEW_UNITS = {"n_units": 10, "move_centers": False}
FOR_CLASSES = ["hinge", "logistic", "softmax"]
FOR_VALUES = [loss for loss in reference.LOSSES if loss not in FOR_CLASSES]


def test_the_square_loss_is_ridge_regression():
    fitted = KernelRegressor(KERNEL, reg=1e-3).fit(X, Y, WEIGHT)
    K, p = reference.gram(KERNEL, X), WEIGHT / WEIGHT.sum()
    M = np.block([[K + np.diag(1e-3 / p), np.ones((80, 1))], [np.ones(80), 0]])
    *weights, b = np.linalg.solve(M, np.append(Y, 0))
    assert_allclose(fitted.predict(QUERIES), reference.gram(KERNEL, QUERIES, X) @ weights + b)
    assert (fitted.kernel_, fitted.reg_) == (KERNEL, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "cg", "tol": 1e-3},
        {"max_norm": 0.5},
        {"loss": "absolute"},
        {"n_units": 5, "centers": "uniform", "move_centers": False, "random_state": 3},
        {"n_units": 3, "learn_scale": True},
        {"n_units": 1, "search": "restarts"},
        {"centers": X[:4]},
        {"max_excess": 0.1},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_reach_the_solver(options):
    fit = rf.fit_units if options.keys() & {"n_units", "centers", "max_excess"} else rf.fit_exact
    expected = fit(X, Y, KERNEL, reg=1e-2, **options)
    fitted = KernelRegressor(KERNEL, reg=1e-2, fit_intercept=False, **options).fit(X, Y)
    assert_array_equal(fitted.predict(QUERIES), expected.predict(QUERIES))
    assert fitted.kernel_ == expected.kernel


def test_the_regressor_as_svr():
    loss = rf.losses.EpsilonInsensitive(0.1)
    ours = KernelRegressor(KERNEL, loss=loss, reg=1 / (2 * 3 * 80), tol=1e-9).fit(X, Y)
    peer = SVR(C=3, gamma=GAMMA, tol=1e-8).fit(X, Y)
    assert_allclose(ours.predict(QUERIES), peer.predict(QUERIES), atol=1e-4)


@pytest.mark.parametrize("class_weight", [None, {0: 5, 2: 0.5}, "balanced"])
def test_the_classifier_as_svc(class_weight):
    peer = SVC(C=3, gamma=GAMMA, tol=1e-8, class_weight=class_weight, decision_function_shape="ovo")
    total = peer.fit(X, LABELS).class_weight_[LABELS].sum()
    ours = KernelClassifier(
        KERNEL, loss="hinge", reg=1 / (2 * 3 * total), class_weight=class_weight, tol=1e-9
    ).fit(X, LABELS)
    assert_allclose(ours.model_.predict(QUERIES), -peer.decision_function(QUERIES), atol=1e-4)
    assert_array_equal(ours.predict(QUERIES), peer.predict(QUERIES))


def test_ties_in_votes_go_as_in_libsvm(rng):
    labels = rng.integers(0, 5, 80)
    ours = KernelClassifier(KERNEL, loss="hinge", reg=1 / (2 * 10 * 80), tol=1e-9).fit(X, labels)
    peer = SVC(C=10, gamma=GAMMA, tol=1e-8).fit(X, labels)
    assert (peer.decision_function(QUERIES).argmax(axis=1) != peer.predict(QUERIES)).any()
    assert_array_equal(ours.predict(QUERIES), peer.predict(QUERIES))


@pytest.mark.parametrize(("loss", "labels"), [("logistic", Y > 0), ("softmax", LABELS)])
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_the_classifier_as_logistic_regression(loss, labels):
    ours = KernelClassifier(rf.Linear(), loss=loss, reg=1 / (2 * 3 * 80)).fit(X, labels)
    peer = LogisticRegression(C=3, tol=1e-10, solver="newton-cg").fit(X, labels)
    assert_allclose(ours.predict_proba(QUERIES), peer.predict_proba(QUERIES), atol=1e-5)


@pytest.mark.parametrize("options", [{}, FEW_UNITS], ids=["exact", "units"])
@pytest.mark.parametrize("loss", FOR_VALUES, ids=reference.name_of)
def test_every_loss_regresses(loss, options):
    both = np.column_stack([Y, 1000 - Y])
    fitted = KernelRegressor(loss=loss, **options).fit(X, both)
    truth = np.sin(QUERIES[:, 0]) + QUERIES[:, 1]
    assert fitted.score(QUERIES, np.column_stack([truth, 1000 - truth])) > 0.9
    assert fitted.model_.info.loss == loss
    assert fitted.model_.n_units <= options.get("n_units", 80)


@pytest.mark.parametrize("labels", [Y > 0, np.array(list("wxyz"))[LABELS]], ids=["2", "4"])
@pytest.mark.parametrize(
    ("loss", "options"),
    [(loss, options) for loss in ["square", *FOR_CLASSES] for options in ({}, FEW_UNITS)]
    + [(loss, {"multi_class": "ovo"}) for loss in ("square", "logistic")]
    + [("hinge", {"multi_class": "ovr"}), (rf.losses.Huber(1.0), {})],
    ids=str,
)
def test_every_loss_classifies(loss, options, labels):
    fitted = KernelClassifier(KERNEL, reg=1e-3, loss=loss, **options).fit(X, labels)
    predicted, scores = fitted.predict(QUERIES), fitted.decision_function(QUERIES)
    assert fitted.score(X, labels) > 0.75
    assert predicted.dtype == labels.dtype
    best = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
    assert_array_equal(fitted.classes_[best], predicted)
    probabilities = fitted.predict_proba(QUERIES)
    assert_array_equal(probabilities.argmax(axis=1), best)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(np.exp(fitted.predict_log_proba(QUERIES)), probabilities)


@pytest.mark.parametrize("loss", FOR_CLASSES)
def test_reg_is_chosen_with_a_class_of_one_row(loss):
    labels = np.where(np.arange(80) == 5, 2, Y > 0)
    assert KernelClassifier(loss=loss).fit(X, labels).score(X, labels) > 0.85


def test_a_custom_kernel_on_strings():
    def shared_letters(A, B):
        return [[len(set(a) & set(b)) for b in B[:, 0]] for a in A[:, 0]]

    words = [["ab"], ["abc"], ["bca"], ["xy"], ["xyz"], ["zx"]]
    fitted = KernelClassifier(rf.CustomKernel(shared_letters)).fit(words, [0, 0, 0, 1, 1, 1])
    assert fitted.predict([["ca"], ["yz"]]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KernelRegressor(loss="hinge"), "use KernelClassifier"),
        (KernelRegressor(loss="cubic"), "loss"),
        (KernelRegressor("rbf"), "kernel object"),
        (KernelRegressor(reg=-1), "reg.* at least 0"),
        (KernelRegressor(reg="best"), "reg"),
        (KernelRegressor(n_units=0), "n_units must be at least 1"),
        (KernelRegressor(learn_scale=True), "learn_scale=True needs n_units"),
        (KernelRegressor(n_units=3, solver="cg"), "for exact fits"),
        (KernelRegressor(fit_intercept="yes"), "fit_intercept"),
        (KernelClassifier(multi_class="all"), "multi_class"),
        (KernelClassifier(multi_class="ovo", n_units=3), "needs an exact fit"),
        (KernelClassifier(multi_class="ovr", loss="softmax"), "all classes at once"),
        (KernelClassifier(class_weight={0: -1}), "class_weight"),
        (KernelClassifier(class_weight="equal"), "class_weight"),
    ],
)
def test_bad_parameters(estimator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.fit(X, LABELS)


class TestDefaults:
    def test_reg_has_the_least_leave_one_out_error(self):
        chosen = KernelRegressor(KERNEL).fit(X, Y).reg_
        regs = chosen * np.logspace(-2, 2, 17)
        errors = rf.reg_path(X, Y, KERNEL, regs, intercept=True).loo_error
        assert errors[8] <= 1.005 * errors.min()

    @pytest.mark.parametrize("loss", ["square", "absolute"])
    @pytest.mark.parametrize("unit", [1e-4, 1e12])
    def test_units_of_measure_do_not_matter(self, loss, unit):
        plain = KernelRegressor(loss=loss).fit(X, Y).predict(QUERIES)
        fitted = KernelRegressor(loss=loss).fit(1e6 * X + 1e9, unit * Y + 7)
        assert_allclose((fitted.predict(1e6 * QUERIES + 1e9) - 7) / unit, plain, atol=5e-3)

    @pytest.mark.parametrize("loss", ["absolute", rf.losses.Huber(0.01)], ids=reference.name_of)
    def test_targets_without_noise_give_no_warning(self, loss):
        fitted = KernelRegressor(loss=loss).fit(X, np.sin(X).sum(axis=1))
        assert fitted.score(QUERIES, np.sin(QUERIES).sum(axis=1)) > 0.999

    def test_sparse_rows_get_the_same_width(self):
        A = X[:, :1] * (X[:, :1] > 0)
        dense, thin = (KernelRegressor().fit(B, Y) for B in (A, sparse.csr_array(A)))
        assert_allclose(thin.predict(A), dense.predict(A), atol=1e-7)

    def test_features_that_do_not_matter_get_long_scales(self, rng):
        A = rng.normal(size=(200, 5))
        y = np.sin(2 * A[:, 0]) + 0.1 * rng.normal(size=200)
        first, *others = KernelRegressor().fit(A, y).kernel_.length_scale
        assert min(others) > 5 * first

    def test_repeated_rows_are_left_out_together(self):
        once, thrice = (KernelRegressor().fit(np.tile(X, (n, 1)), np.tile(Y, n)) for n in (1, 3))
        assert_allclose(thrice.predict(QUERIES), once.predict(QUERIES), atol=1e-7)

    def test_a_sample_serves_many_rows_without_noise(self, rng, monkeypatch):
        monkeypatch.setattr("rkhs_fast._selection.search.SAMPLE_ROWS", 100)
        A = rng.uniform(-4, 4, size=(1200, 2))
        fitted = KernelRegressor().fit(A, np.sin(A).sum(axis=1), rng.random(1200))
        assert_allclose(fitted.predict(QUERIES), np.sin(QUERIES).sum(axis=1), atol=1e-3)

    @pytest.mark.parametrize(
        "data",
        [
            lambda: datasets.load_diabetes(return_X_y=True),
            lambda: datasets.make_friedman1(500, noise=1, random_state=0),
        ],
        ids=["diabetes", "friedman"],
    )
    def test_better_than_svr(self, data):
        A, y = map(scale, data())
        ours, peer = (e.fit(A[::2], y[::2]) for e in (KernelRegressor(), SVR()))
        assert ours.score(A[1::2], y[1::2]) > peer.score(A[1::2], y[1::2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "peer"),
    # The test error of SVR() or SVC(), in scikit-learn 1.9.1; for seven outputs, of one SVR each.
    [
        ("kin40k", 0.2240),
        ("pol", 0.3472),
        ("nycflights", 0.9142),
        ("sarcos_test", 0.2039),
        ("magic", 1 - 0.8646),
        ("letter", 1 - 0.9413),
    ],
)
def test_defaults_on_real_data(dataset, name, peer):
    A, y, A_test, y_test = dataset(name)
    rows = slice(10000 if name == "nycflights" else None)
    if name in ("magic", "letter"):
        error = 1 - accuracy_score(y_test, KernelClassifier().fit(A, y).predict(A_test))
    else:
        f = KernelRegressor().fit(A[rows], y[rows]).predict(A_test)
        error = root_mean_squared_error(y_test.ravel(), f.ravel())
    assert error < peer


@pytest.mark.usefixtures("dataset")
def test_kernlab_on_letter():
    """B. Lantz, "Machine Learning with R": ksvm with a linear kernel and C = 1."""
    with np.load(Path(os.environ["RKHS_FAST_DATA"], "letter.npz")) as file:
        A, y, m = file["X"].astype(float), file["y"], 16000
    A = (A - A[:m].mean(axis=0)) / A[:m].std(axis=0, ddof=1)
    fitted = KernelClassifier(rf.Linear(), loss="hinge", reg=1 / (2 * m)).fit(A[:m], y[:m])
    assert fitted.score(A[m:], y[m:]) == pytest.approx(0.83925, abs=0.002)
    assert fitted.model_.n_units == pytest.approx(7037, rel=0.01)
