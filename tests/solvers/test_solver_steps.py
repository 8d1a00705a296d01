"""Parts of the solvers whose faults a later step would repair, at the price of more work."""

import itertools

import numpy as np
import pytest
import reference

import rkhs_fast as rf
from rkhs_fast._linalg.cholesky import Triangle
from rkhs_fast._native.lbfgs import Point, lbfgs
from rkhs_fast._solvers.exact import working_set
from rkhs_fast._solvers.exact.newton_step import JointFactor
from rkhs_fast._solvers.exact.system import KernelSystem
from rkhs_fast._solvers.exact.vecchia import VecchiaFactor
from rkhs_fast._solvers.exact.working_set import KernelRows, by_active_set

KERNEL = rf.Gaussian(1.0)


@pytest.fixture
def factored(monkeypatch):
    """The order and the precision of each Cholesky factorisation so far."""
    made, factor = [], Triangle.factor
    monkeypatch.setattr(
        Triangle, "factor", lambda L: made.append((L.n, L.bands[0].dtype)) or factor(L)
    )
    return made


def absolute_dual(rng, m, bound):
    """Rows, their padded K, and the dual of the absolute loss with an intercept, at zero."""
    X, y = reference.make_data(rng, m, 3)
    K = working_set.padded(m, lambda out: np.copyto(out, reference.gram(KERNEL, X)))
    box = np.full(m, bound)
    return X, K, working_set.Dual(np.zeros(m), y, -box, box, 0.0, True)


def test_rows_far_from_the_rest_get_their_own_neighbours(rng):
    X = rng.random((6000, 1))
    X[1:150] += 1000
    system = KernelSystem(rf.Exponential(0.1), X, np.full(6000, 1e-6))
    y = rng.normal(size=(6000, 1))
    solved = VecchiaFactor(system).inverse(rng)(y)
    assert np.linalg.norm(system.apply(solved) - y) < 1e-2 * np.linalg.norm(y)


def test_a_noisy_fit_needs_only_a_small_factor(rng, factored):
    X, y = reference.make_data(rng, 6000, 5)
    model = rf.fit_exact(X, y, kernel := rf.Gaussian(2.5), reg=1e-3)
    assert (model.info.solver, model.info.converged) == ("cg", True)
    assert model.info.n_iter <= 20
    assert max(order for order, _ in factored) <= 512
    residual = y[:50] - reference.gram(kernel, X[:50], X) @ model.weights
    np.testing.assert_allclose(residual, 6000 * 1e-3 * model.weights[:50], atol=1e-8)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_lbfgs_learns_the_scale_so_that_most_steps_take_one_evaluation(rng, unit):
    curvatures, tried = unit * np.geomspace(1, 100, 200), []

    def evaluate(x, _=None):
        tried.append(x)
        return Point(x, curvatures @ x**2 / 2, curvatures * x, None)

    first = evaluate(rng.normal(size=200))
    *_, last = itertools.islice(lbfgs(evaluate, lambda v, _: v, first), 40)
    assert last.value < 1e-6 * first.value
    assert len(tried) <= 55


def test_the_active_set_finishes_from_near_the_answer_and_a_wrong_intercept(rng):
    X, K, zero = absolute_dual(rng, 60, 3.0)
    near = zero.moved(K, working_set.by_pairs(K, zero, 1e-3, 10**5)[0])
    b = np.median(near.residuals[near.is_free()]) + 1e-4
    assert near.violation(*near.slopes()) > 1e-4
    solved = by_active_set(KernelRows(KERNEL, X), near, b, 1e-12)
    assert solved.violation(*solved.slopes()) < 1e-9


def test_the_interior_point_method_needs_few_factorisations(rng, factored):
    _, K, zero = absolute_dual(rng, 200, 100.0)
    solved = working_set.by_interior_point(K, zero)
    assert solved.violation(*solved.slopes()) < 1e-6
    assert len(factored) <= 16


def test_the_joint_factor_is_exact_where_every_entry_matters(rng):
    X, noise = rng.normal(size=(30, 2)), rng.uniform(0.01, 0.1, (30, 4))
    residual = rng.normal(size=noise.shape)
    step = JointFactor(KernelSystem(KERNEL, X, np.zeros(30), 4), noise).inverse()(residual)
    left = residual - reference.gram(KERNEL, X) @ step - noise * step
    np.testing.assert_allclose(step.sum(axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(np.ptp(left, axis=1), 0, atol=1e-9)  # a multiplier for each row


def test_the_low_rank_preconditioner_spends_its_rank_on_the_heavy_rows(rng, monkeypatch):
    monkeypatch.setattr(VecchiaFactor, "cost", lambda *_: np.inf)
    X, y = reference.make_data(rng, 1500, 6)
    weight = np.where(np.arange(1500) < 100, 1.0, 1e-7)
    info = rf.fit_exact(X, y, KERNEL, reg=1e-6, sample_weight=weight, solver="cg").info
    assert info.converged and info.n_iter <= 12


@pytest.mark.parametrize(("effort", "slack", "most"), [("auto", 0.1, 9), ("high", 1e-4, 16)])
def test_a_certificate_stops_as_soon_as_it_is_tight_enough(rng, effort, slack, most):
    def counted(A, B):
        entries.append(len(A) * len(B))
        return KERNEL(A, B)

    (X, y), entries = reference.make_data(rng, 900, 6), []
    start = rf.fit_exact(X, y, KERNEL, reg=1e-2)
    model = rf.KernelModel(rf.CustomKernel(counted), X, start.weights)
    proof = rf.certify(model, X, y, reg=1e-4, effort=effort)
    least = 1e-4 * y @ np.linalg.solve(reference.gram(KERNEL, X) + 0.09 * np.eye(900), y)
    assert 1 <= proof.excess / (proof.objective - least) <= 1 + slack
    assert sum(entries) < most * 900**2


def test_the_sup_distance_covers_an_error_in_the_intercept_alone(rng):
    X, y = reference.make_data(rng, 30, 2)
    problem = {"reg": 100.0, "intercept": True}  # so that the norm explains little of it
    exact = rf.fit_exact(X, y, KERNEL, **problem)
    shifted = rf.KernelModel(KERNEL, exact.centers, exact.weights, exact.intercept + 1)
    assert 1 <= rf.certify(shifted, X, y, **problem).sup_distance < 1.3


@pytest.mark.parametrize(("come", "gone"), [(7, 0), (0, 9), (7, 9)])
def test_the_active_set_amends_its_factor_when_a_few_rows_come_or_go(rng, factored, come, gone):
    X, c = rng.normal(size=(2000, 8)), rng.normal(size=2000)
    K, low, high = rf.gram(KERNEL, X), np.full(2000, -99.0), np.full(2000, 99.0)
    order = np.argsort(K @ c - c)
    # Rows with y < 0 rest on a bound of 0 until the others have moved. Some then pass their own.
    coming, going = order[:come], order[1000 : 1000 + gone]
    c[coming], low[coming], c[going], high[going] = 0.5, 0, 1, 0.5
    zero = working_set.Dual(np.zeros(2000), K @ c, low, high, 0.0, False)
    solved = by_active_set(KernelRows(KERNEL, X), zero, 0.0, 1e-12)
    assert solved.violation(*solved.slopes()) < 1e-5
    assert solved.is_free().sum() == 2000 - gone
    assert [each for each in factored if each[0] > 100] == [(2000 - come, np.float32)]


@pytest.mark.parametrize(("length_scale", "last"), [(1.0, np.float32), (8.0, np.float64)])
def test_the_active_set_leaves_float32_when_it_cannot_be_refined(rng, factored, length_scale, last):
    X, kernel, box = rng.normal(size=(2000, 8)), rf.Gaussian(length_scale), np.full(2000, 1e9)
    y = (K := rf.gram(kernel, X)) @ X[:, 0]
    zero = working_set.Dual(np.zeros(2000), y, -box, box, 0.0, False)
    solved = by_active_set(KernelRows(kernel, X), zero, 0.0, 1e-12)
    assert (factored[0], factored[-1]) == ((2000, np.float32), (2000, last))
    np.testing.assert_allclose(K @ solved.weights, y, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "offset", "rough"),
    [
        (rf.Gaussian(1.0), 0, True),
        (rf.Gaussian(30.0), 0, True),
        (rf.Matern() + 0.1 * rf.Linear(), 0, True),
        (rf.Gaussian(1.0), 1e7, False),
    ],
)
def test_conjugate_gradients_step_in_float32_only_where_it_resolves_k(rng, kernel, offset, rough):
    X, y = reference.make_data(rng, 4200, 3)
    X, weight = X + offset, rng.uniform(0.5, 2, 4200)
    noise = 1e-4 * weight.sum() / weight
    assert (KernelSystem(kernel, X, noise).float32_apply is not None) == rough
    model = rf.fit_exact(X, y, kernel, reg=1e-4, sample_weight=weight, intercept=True, solver="cg")
    assert model.info.stop_reason == "tolerance"
    np.testing.assert_allclose(model.predict(X) + noise * model.weights, y, atol=1e-8)


@pytest.mark.filterwarnings("ignore::rkhs_fast.ConvergenceWarning")
@pytest.mark.parametrize("offset", [0, 1e3, 1e7])
@pytest.mark.parametrize("stop", [{}, {"tol": 0.1}, {"max_iter": 1}, {"callback": lambda _: True}])
def test_the_dual_reports_its_true_gap_after_updates_in_float32(rng, offset, stop):
    X, y = reference.make_data(rng, 3200, 3, "hinge")
    X, reg = X + offset, 1e-3
    model = rf.fit_exact(X, y, KERNEL, reg=reg, loss="hinge", **stop)
    penalty = reg * model.rkhs_norm() ** 2
    value = np.maximum(1 - y * model.predict(X), 0).mean() + penalty
    dual = 2 * reg * model.weights @ y[model.info.center_indices] - penalty
    assert model.info.objective == pytest.approx(value, abs=1e-12)
    assert model.info.gap == pytest.approx(value - dual, abs=1e-12)
    assert model.info.converged or stop


@pytest.mark.parametrize("reg", [6e-8, 1e-6])
def test_a_kernel_near_a_low_rank_still_takes_few_steps(rng, reg):
    X, y = reference.make_data(rng, 4200, 5)
    assert rf.fit_exact(X, y, rf.Gaussian(2.8), reg=reg, solver="cg").info.n_iter < 15


@pytest.mark.parametrize(("amplitude", "far"), [(1e38, 0), (1e-160, 0), (1, 1e40)])
def test_the_dual_beyond_the_range_of_float32(rng, amplitude, far):
    X, y = reference.make_data(rng, 3200, 3, "hinge")
    X[5] = 100
    expected = rf.fit_exact(X, y, KERNEL, reg=1e-3, loss="hinge").info.objective
    X[5] += far
    info = rf.fit_exact(X, y, amplitude * KERNEL, reg=1e-3 * amplitude, loss="hinge").info
    assert info.converged
    assert info.objective == pytest.approx(expected, rel=2e-5)
