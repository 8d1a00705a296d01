"""Certificates never claim too much, and are tight; `max_excess` grows a model to meet one."""

import convex
import numpy as np
import pytest
import reference
from scipy import sparse

import rkhs_fast as rf

KERNEL = rf.Gaussian(1.3)
EFFORTS = ["none", "low", "auto", "high"]
every_loss = pytest.mark.parametrize("loss", reference.LOSSES, ids=reference.name_of)


def draw_case(seed):
    """A problem, and a model that is fitted to it, fitted and then disturbed, or arbitrary."""
    rng = np.random.default_rng(seed)
    loss, kernel = reference.LOSSES[seed % 8], reference.KERNELS[(seed + seed // 8) % 8]
    m, d, n = rng.integers(20, 40), rng.integers(1, 4), rng.integers(1, 8)
    X, y = reference.make_data(rng, m, d, loss, k=rng.choice([None, None, 2]))
    X[-1] = X[0]
    problem = {
        "loss": loss,
        "reg": 10 ** rng.uniform(-5, 0),
        "intercept": rng.random() < 0.5,
        "sample_weight": None,
        "max_norm": None,
    }
    if rng.random() < 0.5:
        problem["sample_weight"] = rng.exponential(size=m) * (rng.random(m) > 0.1)
    if rng.random() < 0.3:
        problem.update(max_norm=rng.uniform(0.3, 3), reg=problem["reg"] * rng.integers(2))
    model = rf.fit_units(
        X, y, kernel, centers=rng.normal(size=(n, d)), move_centers=False, tol=1e-4, **problem
    )
    noise = rng.choice([0, 0, 0.02, 1])
    weights = model.weights + noise * rng.normal(size=model.weights.shape)
    intercept = model.intercept + noise * rng.normal() * problem["intercept"]
    return rf.KernelModel(kernel, model.centers, weights, intercept), X, y, problem


def optimum(kernel, X, y, loss, reg, sample_weight=None, intercept=False, max_norm=None):
    K = reference.gram(kernel, X)
    best = convex.solve(K, K, y, loss, reg, sample_weight, intercept, max_norm)
    return rf.KernelModel(kernel, X, best.weights, best.intercept), best.objective


def check_case(seed):
    model, X, y, problem = draw_case(seed)
    exact, least = optimum(model.kernel, X, y, **problem)
    function = model.kernel, model.centers, model.weights, model.intercept
    value = reference.objective(
        *function, X, y, problem["reg"], problem["loss"], problem["sample_weight"]
    )
    queries = np.vstack([X, 2 * np.random.default_rng(0).normal(size=(200, X.shape[1]))])
    apart = abs(model.predict(queries) - exact.predict(queries)).max()
    for effort in EFFORTS:
        found = rf.certify(model, X, y, effort=effort, **problem)
        assert found.objective == pytest.approx(value, rel=1e-8)
        assert 0 <= found.lower_bound <= least + 1e-12
        assert found.excess >= value - least - 1e-12
        # The reference's own minimiser is less accurate than its minimum.
        assert found.rkhs_distance >= model.rkhs_distance(exact) - 1e-3
        assert found.sup_distance >= apart - 1e-3
        share = 1.001 if effort == "high" else 1.2
        assert found.excess <= share * max(value - least, 0) + 1e-4 * value, effort


@pytest.mark.parametrize("seed", range(48))
def test_the_certificate_holds_and_is_tight(seed):
    check_case(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48, 400))
def test_the_certificate_holds_and_is_tight_on_many_more_problems(seed):
    check_case(seed)


@pytest.mark.parametrize("loss", ["square", "hinge", "logistic"])
def test_more_rows_than_landmarks_or_pivots(rng, loss):
    X, y = reference.make_data(rng, 900, 5, loss)
    problem = {"reg": 1e-4, "loss": loss, "intercept": True}
    model = rf.fit_units(X, y, KERNEL, n_units=30, move_centers=False, **problem)
    true = model.info.objective - rf.fit_exact(X, y, KERNEL, tol=1e-9, **problem).info.objective
    none, low, auto, high = (rf.certify(model, X, y, effort=e).excess / true for e in EFFORTS)
    assert none >= low >= 1 and 1 <= auto <= 1.2 and 1 - 1e-8 <= high <= 1.001
    assert none * true <= model.info.objective * (1 + 1e-9)


@every_loss
def test_an_exact_model_is_certified_as_exact(rng, loss):
    X, y = reference.make_data(rng, 60, 2, loss)
    model = rf.fit_exact(X, y, KERNEL, reg=1e-3, loss=loss, intercept=True, tol=1e-8)
    assert 0 < rf.certify(model, X, y).excess < 1e-7


def test_effort_none_makes_no_product_with_the_whole_of_k(rng):
    X, y = reference.make_data(rng, 6000, 1)
    entries = []

    def counted(A, B):
        entries.append(len(A) * len(B))
        return rf.gram(KERNEL, A, B)

    model = rf.fit_units(X, y, rf.CustomKernel(counted), reg=1e-3, n_units=4)
    ample = rf.fit_units(X, y, KERNEL, reg=1e-3, n_units=40, centers="pivoted", move_centers=False)
    true = model.info.objective - ample.info.objective
    entries.clear()
    assert true <= rf.certify(model, X, y, effort="none").excess <= 1.01 * true
    assert sum(entries) < 6000**2 / 2


def test_rounding_in_huge_weights_is_allowed_for(rng):
    """These two units are the function 0, which no sum in float64 can show."""
    X, y = reference.make_data(rng, 30, 1)
    zero = rf.KernelModel(KERNEL, [[0.3], [0.0], [0.3]], [1e15, 1.0, -1e15])
    plain = reference.objective(KERNEL, [[0.0]], [1.0], 0, X, y, 0.1)
    true = plain - optimum(KERNEL, X, y, "square", 0.1)[1]
    assert rf.certify(zero, X, y, reg=0.1).excess >= true


@pytest.mark.parametrize("effort", EFFORTS)
def test_softmax_with_a_class_that_has_no_examples(rng, effort):
    X, y = reference.make_data(rng, 40, 2, "softmax")
    model = rf.fit_units(
        X, np.c_[y, np.zeros(40)], KERNEL, reg=0.01, loss="softmax", intercept=True, n_units=3
    )
    true = model.info.objective - optimum(KERNEL, X, y, "softmax", 0.01, intercept=True)[1]
    found = rf.certify(model, X, np.c_[y, np.zeros(40)], effort=effort)
    assert true - 1e-9 <= found.excess <= 1.2 * true


def test_what_cannot_be_proved_is_infinite(rng):
    X, y = reference.make_data(rng, 30, 2)
    unbounded = rf.certify(rf.fit_units(X, y, rf.Polynomial(), reg=0.1, n_units=3), X, y)
    assert unbounded.rkhs_distance < unbounded.sup_distance == np.inf
    model = rf.fit_units(X, y, KERNEL, reg=0.0, n_units=3, move_centers=False)
    unpenalised = rf.certify(model, X, y)
    assert unpenalised.excess == pytest.approx(model.info.objective)
    assert unpenalised.rkhs_distance == unpenalised.sup_distance == np.inf


def test_the_problem_is_read_from_info_or_asked_for(rng):
    X, y = reference.make_data(rng, 30, 2)
    weight = rng.uniform(1, 2, 30)
    problem = {"reg": 0.01, "loss": rf.losses.Huber(0.3), "intercept": True, "max_norm": 1.0}
    model = rf.fit_units(X, y, KERNEL, n_units=3, sample_weight=weight, tol=0.1, **problem)
    bare = rf.KernelModel(KERNEL, model.centers, model.weights, model.intercept)
    read = rf.certify(model, X, y, sample_weight=weight)
    stated = rf.certify(bare, X, y, sample_weight=weight, **problem)
    assert read.objective == stated.objective == pytest.approx(model.info.objective)
    assert read.excess == pytest.approx(stated.excess, rel=0.1)
    assert rf.certify(model, X, y, sample_weight=weight, reg=1.0).objective > read.objective
    with pytest.raises(ValueError, match="sample_weight"):
        rf.certify(model, X, y)
    with pytest.raises(ValueError, match="pass reg"):
        rf.certify(bare, X, y)
    with pytest.raises(ValueError, match="effort"):
        rf.certify(bare, X, y, reg=1, effort="most")
    with pytest.raises(ValueError, match="features"):
        rf.certify(bare, X[:, :1], y, reg=1)
    with pytest.raises(ValueError, match="outputs"):
        rf.certify(bare, X, X, reg=1)


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("loss", ["square", "absolute"])
def test_any_form_of_data_and_a_model_without_units(rng, effort, loss):
    X, y = reference.make_data(rng, 30, 2)
    true = reference.loss(loss, 0 * y, y).mean() - optimum(KERNEL, X, y, loss, 0.01)[1]
    empty = rf.KernelModel(KERNEL, np.empty((0, 2), np.float32), np.empty(0, np.float32))
    for points in X.tolist(), sparse.csr_array(X), np.asfortranarray(X):
        found = rf.certify(empty, points, list(y), reg=0.01, loss=loss, effort=effort)
        assert true - 1e-9 <= found.excess <= 1.2 * true


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("square", {}),
        ("square", {"move_centers": True, "intercept": True}),
        ("square", {"max_norm": 2.0, "reg": 0.0}),
        ("hinge", {"intercept": True}),
        ("softmax", {"sample_weight": np.arange(80) % 3}),
    ],
)
def test_max_excess_is_met_with_few_units(rng, loss, options):
    X, y = reference.make_data(rng, 80, 2, loss)
    options = {"reg": 1e-3, "loss": loss, "move_centers": False, **options}
    problem = {name: value for name, value in options.items() if name != "move_centers"}
    least, wanted = optimum(KERNEL, X, y, **problem)[1], 2e-3
    model = rf.fit_units(X, y, KERNEL, max_excess=wanted, **options)
    assert model.info.objective - least <= model.info.excess <= wanted
    assert model.info.converged
    fewer = rf.fit_units(X, y, KERNEL, n_units=int(model.n_units / 1.5), **options)
    assert fewer.info.objective - least > wanted


def test_max_excess_warns_at_its_cap_with_the_excess_reached(rng):
    X, y = reference.make_data(rng, 80, 3)
    with pytest.warns(rf.ConvergenceWarning, match="cap of 3 units") as caught:
        model = rf.fit_units(X, y, KERNEL, reg=1e-3, n_units=3, max_excess=1e-6)
    assert f"{model.info.excess:.3g}" in str(caught[0].message)
    assert (model.n_units, model.info.stop_reason, model.info.converged) == (3, "max_units", False)


def test_max_excess_goes_on_from_init_and_obeys_a_callback(rng):
    X, y = reference.make_data(rng, 80, 2)
    options = {"reg": 1e-3, "move_centers": False}
    loose = rf.fit_units(X, y, KERNEL, max_excess=0.05, **options)
    assert (
        rf.fit_units(X, y, KERNEL, max_excess=0.06, init=loose, **options).n_units == loose.n_units
    )
    tight = rf.fit_units(X, y, KERNEL, max_excess=1e-4, init=loose, **options)
    np.testing.assert_array_equal(tight.centers[: loose.n_units], loose.centers)
    np.testing.assert_array_equal(tight.centers, X[tight.info.center_indices])
    stopped = rf.fit_units(X, y, KERNEL, max_excess=1e-4, callback=lambda _: True, **options)
    assert (stopped.info.stop_reason, stopped.info.excess) == ("callback", None)
    with pytest.raises(ValueError, match="positive reg"):
        rf.fit_units(X, y, KERNEL, reg=0, max_excess=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("reg", [1e-4, 1e-6])
def test_the_default_certificate_on_kin40k(dataset, reg):
    X, y, *_ = dataset("kin40k")
    kernel = rf.Gaussian.from_gamma(0.2)
    least = rf.fit_exact(X, y, kernel, reg=reg).info.objective
    for move in False, True:
        model = rf.fit_units(X, y, kernel, reg=reg, n_units=512, move_centers=move)
        assert 1 <= rf.certify(model, X, y).excess / (model.info.objective - least) <= 1.2


@pytest.mark.slow
@pytest.mark.parametrize(("n", "move"), [(512, False), (128, True)])
def test_max_excess_on_kin40k(dataset, n, move):
    X, y, *_ = dataset("kin40k")
    options = {"kernel": rf.Gaussian.from_gamma(0.2), "reg": 1e-4}
    plain = rf.fit_units(X, y, n_units=n, move_centers=move, **options)
    wanted = plain.info.objective - rf.fit_exact(X, y, **options).info.objective
    grown = rf.fit_units(X, y, max_excess=wanted, move_centers=move, **options)
    assert grown.info.objective <= plain.info.objective and grown.n_units <= 1.5 * n
