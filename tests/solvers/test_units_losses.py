"""Fits of n units under every loss, against a convex solver and scikit-learn's linear models."""

import convex
import numpy as np
import pytest
import reference
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC, LinearSVR

import rkhs_fast as rf

KERNEL = rf.Gaussian(1.3)
LOSSES = [loss for loss in reference.LOSSES if loss != "square"]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=reference.name_of)


def fixed(X, y, centers, kernel=KERNEL, **options):
    return rf.fit_units(X, y, kernel, centers=centers, move_centers=False, **options)


def true_objective(model, X, y, weight=None):
    function, info = (model.kernel, model.centers, model.weights, model.intercept), model.info
    return reference.objective(*function, X, y, info.reg, info.loss, weight)


def assert_best_weights(model, X, y, weight=None, tol=1e-6):
    info, value = model.info, true_objective(model, X, y, weight)
    grams = (reference.gram(model.kernel, A, model.centers) for A in (X, model.centers))
    least = convex.minimum(*grams, y, info.loss, info.reg, weight, info.intercept, info.max_norm)
    assert info.converged
    assert info.objective == pytest.approx(value, rel=1e-8, abs=1e-12)
    assert value <= least * (1 + tol) + 1e-11
    assert info.gap is None or value - info.gap <= least * (1 + 1e-9) + 1e-11
    assert info.intercept or not np.any(model.intercept)
    assert model.rkhs_norm() <= (info.max_norm or np.inf) * (1 + 1e-10)


@every_loss
@pytest.mark.parametrize(
    ("intercept", "weighted", "reg", "max_norm"),
    [
        (False, False, 1e-2, None),
        (True, True, 1e-5, None),
        (True, False, 0.0, 1.0),
        (False, True, 1e-3, 0.8),
        (True, True, 1e-2, 100.0),
    ],
)
def test_fixed_centres_get_the_true_minimiser(rng, loss, intercept, weighted, reg, max_norm):
    X, y = reference.make_data(rng, 60, 3, loss)
    weight = rng.exponential(size=60) * (rng.random(60) > 0.2) if weighted else None
    options = {"reg": reg, "loss": loss, "intercept": intercept, "max_norm": max_norm}
    model = fixed(X, y, rng.normal(size=(10, 3)), sample_weight=weight, **options)
    assert_best_weights(model, X, y, weight)


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
@pytest.mark.parametrize("loss", ["absolute", "logistic"])
def test_every_kernel_with_repeated_centres_and_two_outputs(rng, kernel, loss):
    X, y = reference.make_data(rng, 40, 2, loss, k=2)
    model = fixed(X, y, X[[0, 1, 2, 3, 4, 5, 0, 1]], kernel, reg=1e-3, loss=loss, intercept=True)
    assert_best_weights(model, X, y)
    assert model.info.rank <= 6


@pytest.mark.parametrize("loss", ["hinge", "logistic", "softmax"])
@pytest.mark.parametrize("C", [1e-3, 1.0, 1e3, 1e6])
@pytest.mark.parametrize("data", ["separable", "contradictory"])
def test_hard_labels_at_any_penalty(rng, loss, C, data):
    X = rng.normal(size=(40, 2))
    y = np.sign(X[:, 0])
    if data == "contradictory":
        X, y = np.vstack([X, X[:30]]), np.r_[y, -y[:30]]
    y = np.eye(2)[(y > 0).astype(int)] if loss == "softmax" else y
    model = fixed(X, y, X[:12], reg=1 / (2 * C * len(y)), loss=loss, intercept=True)
    assert_best_weights(model, X, y)
    assert model.info.n_iter < 200


@pytest.mark.parametrize(("loss", "reg"), [("hinge", 1e-8), ("absolute", 1e-7)])
def test_the_gap_stays_small_where_huge_weights_cancel(rng, loss, reg):
    """Rounding sets the gap, so it varies with the order of the rows and with the CPU."""
    X, y = reference.make_data(rng, 200, 2, loss)
    for _ in range(3):
        order = rng.permutation(200)
        model = fixed(X[order], y[order], X[:110], reg=reg, loss=loss, intercept=True)
        assert abs(model.weights).max() > 1e6
        assert model.info.converged
        assert model.info.gap < 1e-4 * model.info.objective


@pytest.mark.filterwarnings("ignore:the fit could not prove")
def test_the_gap_stays_small_at_the_limit_of_what_can_be_proved(rng):
    """Here rounding decides on which side of 1e-4 of E it falls, and so whether the fit warns."""
    X, y = reference.make_data(rng, 200, 2, "absolute")
    model = fixed(X, y, X[:110], reg=1e-8, loss="absolute", intercept=True)
    assert abs(model.weights).max() > 1e6
    assert model.info.gap < 2e-4 * model.info.objective


@pytest.mark.parametrize("loss", ["logistic", "softmax", "hinge", rf.losses.Huber(0.1)], ids=repr)
def test_a_hessian_from_sampled_rows_changes_no_answer(rng, loss):
    """So many centres that their Hessians are thinned. They span the exact model."""
    X, y = reference.make_data(rng, 170, 3, loss)
    options = {"reg": 3e-3, "loss": loss, "intercept": True}
    exact = rf.fit_exact(X, y, rf.Exponential(), tol=1e-9, **options)
    model = fixed(X, y, X, rf.Exponential(), **options)
    assert model.info.objective == pytest.approx(exact.info.objective, rel=1e-7)


@every_loss
def test_more_centres_than_the_kernel_can_tell_apart(rng, loss):
    X, y = reference.make_data(rng, 80, 1, loss)
    model = fixed(X, y, X[:50], reg=1e-4, loss=loss, intercept=True)
    assert_best_weights(model, X, y, tol=1e-5)


@pytest.mark.parametrize("loss", ["absolute", rf.losses.Quantile(0.2), rf.losses.Huber(0.1)])
def test_a_level_in_y_goes_to_the_intercept(rng, loss):
    X, y = reference.make_data(rng, 50, 2)
    plain, raised, flat = (
        fixed(X, target, X[:8], reg=1e-3, loss=loss, intercept=True)
        for target in (y, y + 1e6, np.full(50, 1000.0))
    )
    np.testing.assert_allclose(raised.predict(X) - 1e6, plain.predict(X), atol=1e-3)
    np.testing.assert_allclose(flat.predict(X), 1000, rtol=1e-12)
    assert flat.info.converged


@pytest.mark.parametrize("delta", [1e-5, 1e-9])
def test_a_narrow_huber_loss_tends_to_the_absolute_loss(rng, delta):
    X, y = reference.make_data(rng, 200, 3)
    limit = fixed(X, y, X[:20], reg=1e-4, loss="absolute", intercept=True).info
    near = fixed(X, y, X[:20], reg=2e-4 * delta, loss=rf.losses.Huber(delta), intercept=True).info
    assert near.objective / (2 * delta) == pytest.approx(limit.objective, abs=delta + limit.gap)
    assert near.converged


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_units_of_y_do_not_matter(rng, scale):
    X, y = reference.make_data(rng, 50, 2)
    plain = fixed(X, y, X[:8], reg=1e-3, loss="absolute", intercept=True)
    scaled = fixed(X, scale * y, X[:8], reg=1e-3 / scale, loss="absolute", intercept=True)
    assert scaled.info.objective / scale == pytest.approx(plain.info.objective, rel=1e-6)


@pytest.mark.parametrize(
    ("loss", "peer"),
    [
        ("hinge", LinearSVC(loss="hinge", dual=True)),
        (rf.losses.EpsilonInsensitive(0.1), LinearSVR(epsilon=0.1, dual=True)),
        ("logistic", LogisticRegression()),
        ("softmax", LogisticRegression()),
    ],
    ids=reference.name_of,
)
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_scikit_learn_agrees_on_the_features(rng, loss, peer):
    X, y = reference.make_data(rng, 300, 3, loss)
    weight, C = rng.uniform(0.5, 2, 300), 2.0
    model = fixed(X, y, X[:20], reg=1 / (2 * C * weight.sum()), loss=loss, sample_weight=weight)
    L = np.linalg.cholesky(reference.gram(KERNEL, X[:20]))
    F = np.linalg.solve(L, reference.gram(KERNEL, X[:20], X)).T
    peer.set_params(C=C, fit_intercept=False, tol=1e-9, max_iter=10**6, random_state=0)
    peer.fit(F, y.argmax(axis=1) if loss == "softmax" else y, sample_weight=weight)
    np.testing.assert_allclose(model.predict(X).squeeze(), (F @ peer.coef_.T).squeeze(), atol=1e-3)


@pytest.mark.parametrize("loss", ["hinge", rf.losses.Quantile(0.7)], ids=reference.name_of)
def test_the_multipliers_balance_the_penalty(rng, loss):
    X, y = reference.make_data(rng, 60, 3, loss)
    model = fixed(X, y, X[:10], reg=1e-3, loss=loss, intercept=True)
    alpha = model.info.multipliers
    pull = reference.gram(KERNEL, X[:10], X) @ alpha / 60
    np.testing.assert_allclose(pull, 2e-3 * (model.predict(X[:10]) - model.intercept), atol=1e-6)
    assert abs(alpha.mean()) < 1e-7
    assert model.info.gap <= 1e-7 * model.info.objective


@every_loss
def test_callback_max_iter_and_init(rng, loss):
    X, y = reference.make_data(rng, 60, 3, loss)
    options, seen = {"reg": 1e-4, "loss": loss, "intercept": True}, []

    def stop(state):
        seen.append(state.objective)
        assert state.objective == pytest.approx(true_objective(state.model, X, y), rel=1e-9)
        return state.n_iter == 2

    early = fixed(X, y, X[:10], callback=stop, **options)
    assert (early.info.stop_reason, early.info.history) == ("callback", tuple(seen))
    with pytest.warns(rf.ConvergenceWarning):
        assert fixed(X, y, X[:10], max_iter=2, **options).info.n_iter == 2
    resumed = fixed(X, y, "auto", init=early, **options)
    assert_best_weights(resumed, X, y)
    grown = fixed(X, y, "auto", init=resumed, n_units=13, **options)
    np.testing.assert_array_equal(grown.centers[:10], X[:10])
    assert_best_weights(grown, X, y)


@pytest.mark.parametrize(
    ("loss", "max_norm"), [(loss, None) for loss in LOSSES] + [("hinge", 1.5), ("softmax", 1.5)]
)
def test_moving_centres_gain_and_end_with_the_true_loss(rng, loss, max_norm):
    X, y = reference.make_data(rng, 80, 3, loss)
    weight = rng.uniform(0.2, 2, 80)
    options = {"reg": 1e-3, "loss": loss, "intercept": max_norm is None, "max_norm": max_norm}
    still = fixed(X, y, X[:3], sample_weight=weight, **options)
    moved = rf.fit_units(X, y, KERNEL, centers=X[:3], sample_weight=weight, tol=0.02, **options)
    assert moved.info.objective < 0.95 * still.info.objective
    assert moved.info.objective <= min(moved.info.history) * (1 + 1e-6)
    assert_best_weights(moved, X, y, weight)


@pytest.mark.parametrize("loss", ["absolute", rf.losses.Huber(0.1)], ids=reference.name_of)
def test_outliers_do_not_keep_the_centres_from_their_places(rng, loss):
    hidden = rf.KernelModel(KERNEL, [[-1.5, 0], [1, 1], [0.5, -2]], [1.0, -2.0, 1.5])
    X = rng.uniform(-3, 3, size=(200, 2))
    y = hidden.predict(X) + 0.01 * rng.normal(size=200)
    y[:5] += 1e3
    start = hidden.centers + 0.5 * rng.normal(size=(3, 2))
    model = rf.fit_units(X, y, KERNEL, reg=1e-6, centers=start, loss=loss, intercept=True)
    np.testing.assert_allclose(model.predict(X), hidden.predict(X), atol=0.03)


@pytest.mark.filterwarnings("ignore:epsilon=10 is so wide")
@pytest.mark.parametrize(
    ("loss", "m"), [("hinge", 2), ("hinge", 40), (rf.losses.EpsilonInsensitive(10), 40)], ids=repr
)
def test_centres_come_to_rest_when_the_loss_is_zero_on_every_row(rng, loss, m):
    X = np.linspace(-2, 2, m)[:, None] + 0.01 * rng.normal(size=(m, 2))
    y = np.sign(X[:, 0])
    model = rf.fit_units(X, y, KERNEL, reg=1e-6, n_units=4, loss=loss, intercept=True)
    assert reference.loss(loss, model.predict(X), y).max() < 1e-6
    assert model.info.converged and model.info.n_iter < 300


@pytest.mark.slow
def test_64_hinge_units_on_magic(dataset):
    X, y, X_test, y_test = dataset("magic")
    options = {"reg": 1 / (20 * len(y)), "loss": "hinge", "intercept": True, "n_units": 64}
    model = rf.fit_units(X, 2 * y - 1, rf.Gaussian.from_gamma(0.1), **options)
    assert np.mean((model.predict(X_test) > 0) == y_test) >= 0.865


@pytest.mark.slow
def test_512_softmax_units_on_letter(dataset):
    X, y, X_test, y_test = dataset("letter")
    options = {"reg": 1 / (200 * len(y)), "loss": "softmax", "intercept": True, "n_units": 512}
    model = rf.fit_units(X, np.eye(26)[y], rf.Gaussian.from_gamma(0.25), **options)
    assert np.mean(model.predict(X_test).argmax(axis=1) == y_test) >= 0.955
