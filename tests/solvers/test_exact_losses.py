"""fit_exact with every loss but the square."""

import convex
import numpy as np
import pytest
import reference
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR

import rkhs_fast as rf
from rkhs_fast.losses import EpsilonInsensitive, Huber, Quantile

KINKED = ["hinge", "absolute", EpsilonInsensitive(0.2), Quantile(0.8)]
SMOOTH = ["logistic", Huber(0.3), "softmax"]
KERNEL = rf.Gaussian.from_gamma(0.4)

every_loss = pytest.mark.parametrize("loss", KINKED + SMOOTH, ids=reference.name_of)
kinked = pytest.mark.parametrize("loss", KINKED, ids=reference.name_of)
both = pytest.mark.parametrize("intercept", [False, True])


def objective(model, X, y, sample_weight=None):
    parts = model.kernel, model.centers, model.weights, model.intercept
    return reference.objective(*parts, X, y, model.info.reg, model.info.loss, sample_weight)


@every_loss
@both
@pytest.mark.parametrize("reg, max_norm", [(1e-3, None), (1e-4, 1.5), (0, 1.5), (1e-2, 100.0)])
def test_reaches_the_convex_solvers_minimum(rng, loss, intercept, reg, max_norm):
    X, y = reference.make_data(rng, 30, 2, loss)
    p = rng.integers(0, 4, len(X))
    options = {"sample_weight": p, "intercept": intercept, "max_norm": max_norm}
    model = rf.fit_exact(X, y, KERNEL, reg=reg, loss=loss, **options)
    K = reference.gram(KERNEL, X)
    least = convex.minimum(K, K, y, loss, reg, p, intercept, max_norm)
    assert model.info.converged
    assert model.info.objective == pytest.approx(objective(model, X, y, p), rel=1e-9)
    assert model.info.objective == pytest.approx(least, rel=2e-5 if loss in KINKED else 1e-6)
    assert model.info.objective - model.info.gap <= least + 1e-12
    assert model.rkhs_norm() <= (max_norm or np.inf) * (1 + 1e-12)
    assert np.array_equal(model.centers, X[model.info.center_indices])
    assert p[model.info.center_indices].all()


@pytest.mark.parametrize("loss", [*KINKED, *SMOOTH[:2]], ids=reference.name_of)
def test_outputs_are_separate_problems(rng, loss):
    X, Y = reference.make_data(rng, 60, 2, loss, k=3)
    options = {"reg": 1e-3, "loss": loss, "intercept": True, "tol": 1e-12}
    apart = [rf.fit_exact(X, y, KERNEL, **options).predict(X) for y in Y.T]
    together = rf.fit_exact(X, Y, KERNEL, **options).predict(X)
    np.testing.assert_allclose(together.T, apart, atol=1e-4)


@pytest.mark.parametrize("m", [200, 2000])
def test_matches_svc_and_keeps_its_support_vectors(rng, simd, m):
    X, y = reference.make_data(rng, m, 4, "hinge")
    theirs = SVC(gamma=0.4, C=5, tol=1e-9).fit(X, y)
    ours = rf.fit_exact(X, y, KERNEL, reg=1 / (10 * m), loss="hinge", intercept=True, tol=1e-10)
    np.testing.assert_allclose(ours.predict(X), theirs.decision_function(X), atol=1e-4)
    assert len(set(ours.info.center_indices) ^ set(theirs.support_)) <= 2


@pytest.mark.parametrize("m", [200, 1200])
def test_matches_weighted_svr(rng, m):
    (X, y), p = reference.make_data(rng, m, 4), rng.uniform(0.5, 2, m)
    theirs = SVR(gamma=0.4, C=2, epsilon=0.1, tol=1e-9).fit(X, y, sample_weight=p)
    options = {"loss": EpsilonInsensitive(0.1), "sample_weight": p, "intercept": True, "tol": 1e-10}
    ours = rf.fit_exact(X, y, KERNEL, reg=1 / (4 * p.sum()), **options)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-4)


@pytest.mark.parametrize("loss", ["hinge", EpsilonInsensitive(0.1), "logistic", "softmax"], ids=str)
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_matches_linear_models_on_the_features(rng, loss):
    X, y = reference.make_data(rng, 80, 3, loss)
    F = np.linalg.cholesky(reference.gram(KERNEL, X))
    options = {
        "C": 2.0,
        "fit_intercept": False,
        "tol": 1e-10,
        "max_iter": 100000,
        "random_state": 0,
    }
    if loss == "softmax":
        y = np.eye(y.shape[1])[y.argmax(axis=1)]
        theirs = LogisticRegression(**options).fit(F, y.argmax(axis=1))
    elif loss == "logistic":
        theirs = LogisticRegression(**options).fit(F, y)
    elif loss == "hinge":
        theirs = LinearSVC(loss="hinge", **options).fit(F, y)
    else:
        theirs = LinearSVR(epsilon=0.1, **options).fit(F, y)
    ours = rf.fit_exact(X, y, KERNEL, reg=1 / (4 * len(X)), loss=loss, tol=1e-12).predict(X)
    np.testing.assert_allclose(ours, (F @ theirs.coef_.T).reshape(ours.shape), atol=1e-4)


@every_loss
@pytest.mark.parametrize("C", [1e-3, 1e2, 1e6])
@pytest.mark.parametrize("data", ["noisy", "separable", "contradictory"])
@pytest.mark.parametrize("kernel", [KERNEL, rf.Linear()], ids=reference.name_of)
def test_hard_problems_converge(rng, loss, C, data, kernel):
    X, y = reference.make_data(rng, 90, 2, loss)
    if data == "separable":
        signs = np.sign(X[:, 0])
        y = np.eye(2)[(signs > 0) * 1] if loss == "softmax" else signs
    elif data == "contradictory":
        other = np.roll(y[:30], 1, axis=1) if loss == "softmax" else -y[:30]
        X, y = np.vstack([X, X[:30]]), np.concatenate([y, other])
    model = rf.fit_exact(X, y, kernel, reg=1 / (2 * C * len(X)), loss=loss, intercept=True)
    assert model.info.converged
    assert model.info.gap <= 1e-4 * model.info.objective
    assert model.info.objective == pytest.approx(objective(model, X, y), rel=1e-4)


@pytest.mark.parametrize("loss", SMOOTH, ids=reference.name_of)
@both
def test_newton_solvers_agree(rng, loss, intercept):
    X, y = reference.make_data(rng, 700, 3, loss)
    direct, free = (
        rf.fit_exact(X, y, KERNEL, reg=1e-5, loss=loss, intercept=intercept, solver=solver)
        for solver in ("cholesky", "cg")
    )
    assert (direct.info.solver, free.info.solver) == ("cholesky", "cg")
    np.testing.assert_allclose(direct.predict(X), free.predict(X), atol=1e-4)


@every_loss
def test_a_start_at_the_answer_leaves_nothing_to_do(rng, loss):
    X, y = reference.make_data(rng, 800, 3, loss)
    options = {"reg": 1e-7, "loss": loss, "intercept": True, "tol": 1e-6}
    first = rf.fit_exact(X, y, KERNEL, **options)
    again = rf.fit_exact(X, y, KERNEL, init=first, max_iter=1, **options)
    assert first.info.n_iter > 1
    assert again.info.converged
    assert again.info.objective == pytest.approx(first.info.objective, rel=1e-5)


@every_loss
def test_a_callback_or_the_cap_stops_the_fit(rng, loss):
    X, y = reference.make_data(rng, 800, 3, loss)
    states = []

    def stop(state):
        states.append(state)
        return True

    stopped = rf.fit_exact(X, y, KERNEL, reg=1e-7, loss=loss, callback=stop)
    assert (stopped.info.stop_reason, len(states)) == ("callback", 1)
    assert states[0].objective == pytest.approx(objective(states[0].model, X, y), rel=1e-8)
    with pytest.warns(rf.ConvergenceWarning, match="gap"):
        capped = rf.fit_exact(X, y, KERNEL, reg=1e-7, loss=loss, max_iter=1)
    assert not capped.info.converged


@kinked
def test_a_small_cache_changes_nothing(rng, loss):
    X, y = reference.make_data(rng, 2000, 3, loss)
    y[::2] = rng.permutation(y[::2])  # so that most rows get a weight at some time
    options = {"reg": 1e-4, "loss": loss, "intercept": True, "tol": 1e-9}
    expected = rf.fit_exact(X, y, KERNEL, **options).predict(X)

    def entries(rows_kept):
        def gram(A, B):
            calls.append(len(A) * len(B))
            return KERNEL(A, B)

        # The cache takes half of the memory, and that includes a batch of 256 rows.
        calls = []
        with rf.config_context(max_memory=2 * 8 * 2000 * (rows_kept + 256)):
            model = rf.fit_exact(X, y, rf.CustomKernel(gram), **options)
        np.testing.assert_allclose(
            rf.matvec(KERNEL, X, model.centers, model.weights) + model.intercept,
            expected,
            atol=1e-3,
        )
        return sum(calls)

    assert entries(2000) < entries(1030)


@every_loss
def test_sparse_rows_give_the_dense_answer(rng, loss):
    X, y = reference.make_data(rng, 80, 6, loss)
    X[abs(X) < 0.7] = 0
    options = {"reg": 1e-3, "loss": loss, "intercept": True, "tol": 1e-11}
    dense, thin = (rf.fit_exact(A, y, KERNEL, **options) for A in (X, sparse.csr_array(X)))
    np.testing.assert_allclose(thin.predict(X), dense.predict(X), atol=1e-4)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_units_of_y_do_not_matter(rng, unit):
    X, y = reference.make_data(rng, 100, 2)
    options = {"loss": "absolute", "intercept": True, "tol": 1e-10}
    plain = rf.fit_exact(X, y, KERNEL, reg=1e-3, **options)
    scaled = rf.fit_exact(X, unit * y, KERNEL, reg=1e-3 / unit, **options)
    np.testing.assert_allclose(scaled.predict(X) / unit, plain.predict(X), atol=1e-4)


def test_cancelling_weights_are_warned_of():
    X, y = np.arange(1900.0, 2026, 25)[:, None], [1, -1] * 3
    with pytest.warns(rf.AccuracyWarning, match="scaled features"):
        rf.fit_exact(X, y, rf.Polynomial(degree=2), reg=1 / 12, loss="absolute")


def test_a_solver_must_suit_the_loss(rng):
    X, y = reference.make_data(rng, 10, 2, "hinge")
    with pytest.raises(ValueError, match="'dual'"):
        rf.fit_exact(X, y, KERNEL, reg=1e-3, loss="hinge", solver="cholesky")


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_long_steps_do_not_stall_newton_on_a_singular_kernel(loss):
    for seed in range(20):
        X = np.random.default_rng(seed).normal(size=(90, 2))
        y = np.sign(X[:, 0]) if loss == "logistic" else np.eye(2)[(X[:, 0] > 0) * 1]
        info = rf.fit_exact(X, y, rf.Linear(), reg=5e-9, loss=loss, intercept=True).info
        assert info.gap <= 1e-7 * info.objective
