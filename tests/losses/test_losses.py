"""The losses' values, derivatives and duals, and the labels that each takes."""

import numpy as np
import pytest
import reference
from internals import as_loss, balanced, dual, feasible, pointwise_of
from scipy import optimize

import rkhs_fast as rf
from rkhs_fast._native import pointwise
from rkhs_fast.losses import KinkedLoss, Smoothed

LOSSES = [as_loss(loss) for loss in [*reference.LOSSES, "poisson"]]
KINKED = [loss for loss in LOSSES if isinstance(loss, KinkedLoss)]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=reference.name_of)
every_kinked = pytest.mark.parametrize("loss", KINKED, ids=reference.name_of)


def draw(rng, loss, m=200):
    """Predictions and targets, with three outputs."""
    y = reference.make_data(rng, m, 2, loss, k=3)[1]
    if loss == rf.losses.Softmax():
        y[::2] = rng.dirichlet(np.ones(3), size=len(y[::2]))
    return 1.5 * rng.normal(size=y.shape), y


def evaluate(loss, f, y):
    return pointwise_of(loss).evaluate(f, y)


@every_loss
@pytest.mark.parametrize("size", [1.0, 1e3, 1e100])
def test_values(rng, loss, size):
    f, y = draw(rng, loss)
    f = -abs(f) if loss == rf.losses.Poisson() and size > 1 else f  # exp would overflow
    values, slopes, curvatures = evaluate(loss, size * f, y)
    np.testing.assert_allclose(values, reference.loss(loss, size * f, y), 1e-13, 1e-14 * size)
    assert np.isfinite(slopes).all() and (curvatures >= 0).all()


@pytest.mark.parametrize("loss", LOSSES + [Smoothed(loss, 0.3) for loss in KINKED], ids=repr)
def test_derivatives(rng, loss):
    f, y = draw(rng, getattr(loss, "loss", loss))
    _, slopes, curvatures = evaluate(loss, f, y)
    for output, step in enumerate(1e-6 * np.eye(3)):
        up, down = evaluate(loss, f + step, y), evaluate(loss, f - step, y)
        np.testing.assert_allclose((up[0] - down[0]) / 2e-6, slopes[:, output], atol=1e-7)
        bend = (up[1] - down[1])[:, output] / 2e-6
        np.testing.assert_allclose(bend, curvatures[:, output], atol=1e-7)


@every_loss
def test_the_dual_touches_the_loss_at_its_own_slope_and_is_below_it_elsewhere(rng, loss):
    f, y = draw(rng, loss)
    values, slopes, _ = evaluate(loss, f, y)
    np.testing.assert_allclose(feasible(loss, -slopes, y), -slopes, atol=1e-15)
    np.testing.assert_allclose((dual(loss, -slopes, y) + slopes * f).sum(1), values, atol=1e-13)
    alpha = feasible(loss, 2 * rng.normal(size=y.shape), y)
    assert ((dual(loss, alpha, y) - alpha * f).sum(1) <= values + 1e-13).all()


@every_loss
def test_the_dual_is_the_least_of_the_tilted_loss(rng, loss):
    y, coupled = draw(rng, loss, 4)[1], loss == rf.losses.Softmax()
    y = y if coupled else y[:, :1].copy()
    alpha = 0.9 * feasible(loss, rng.normal(size=y.shape), y)
    for a, target, psi in zip(alpha, y, dual(loss, alpha, y).sum(1), strict=True):

        def tilted(f, a=a, target=target):
            return reference.loss(loss, np.reshape(f, (1, -1)), target[None])[0] + np.sum(a * f)

        if coupled:
            found = optimize.minimize(tilted, np.zeros(3), tol=1e-10)
        else:
            found = optimize.minimize_scalar(tilted, bounds=(-40, 40), options={"xatol": 1e-9})
        assert psi == pytest.approx(found.fun, abs=1e-6)


@every_loss
def test_balanced_multipliers_are_feasible_and_have_zero_mean(rng, loss):
    y = draw(rng, loss)[1]
    alpha = feasible(loss, rng.normal([0.5, 0, -1], size=y.shape), y)
    alpha = balanced(loss, alpha, y)
    np.testing.assert_allclose(alpha.mean(0), 0, atol=1e-15)
    np.testing.assert_allclose(feasible(loss, alpha, y), alpha, atol=1e-15)


@every_kinked
def test_a_rounded_kink_tends_to_the_true_one_with_feasible_slopes(rng, loss):
    f, y = draw(rng, loss)
    for width in 1.0, 1e-4, 1e-9:
        values, slopes, _ = evaluate(Smoothed(loss, width), f, y)
        np.testing.assert_allclose(feasible(loss, -slopes, y), -slopes, atol=1e-15)
        np.testing.assert_allclose(values, reference.loss(loss, f, y), atol=100 * width)


@pytest.mark.parametrize(
    ("kind", "value", "name"),
    [
        (rf.losses.Huber, 0, "delta"),
        (rf.losses.Huber, np.nan, "delta"),
        (rf.losses.EpsilonInsensitive, -0.1, "epsilon"),
        (rf.losses.Quantile, 0, "level"),
        (rf.losses.Quantile, 1, "level"),
    ],
)
def test_bad_parameters(kind, value, name):
    with pytest.raises(ValueError, match=name):
        kind(value)


@pytest.mark.parametrize(
    ("loss", "y", "weight", "advice"),
    [
        ("hinge", [0, 1, 0, 1], None, r"row 0.*2 \* y - 1"),
        ("logistic", [1, -1, 2, 1], None, "holds 2 in row 2"),
        ("hinge", [1, 1, 1, 1], None, "single class"),
        ("logistic", [1, -1, 1, -1], [1, 0, 1, 0], "single class"),
        ("softmax", [0, 1, 2, 1], None, r"np.eye\(classes\)"),
        ("softmax", [[1, 0], [0, 1], [1, 1], [0, 1]], None, "row 2"),
        ("softmax", [[1, 0]] * 4, None, "single class"),
        ("poisson", [1, 0, -2, 1], None, "not negative, but y holds -2 in row 2"),
        ("huber", [0, 1, 2, 3], None, r"Huber\(1.0\)"),
    ],
)
def test_wrong_labels_are_told_what_to_pass(loss, y, weight, advice):
    X, options = np.arange(4.0)[:, None], {"reg": 0.1, "loss": loss, "sample_weight": weight}
    with pytest.raises(ValueError, match=advice):
        rf.fit_units(X, y, rf.Gaussian(), n_units=2, **options)
    with pytest.raises(ValueError, match=advice):
        rf.fit_exact(X, y, rf.Gaussian(), **options)


def test_the_native_base_of_losses_is_abstract():
    class Cubic(pointwise.Pointwise):
        def term(self, f, y):
            return abs(f - y) ** 3

    for cls in (pointwise.Pointwise, Cubic):
        with pytest.raises(TypeError, match="abstract"):
            cls()
