"""Each bound against its formula and against brute force."""

import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import reference
from reference import KERNELS, LOSSES, name_of
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast import bounds

GAUSSIAN = rf.Gaussian(1.3)
UNIT_HEIGHT = [
    k for k in KERNELS if name_of(k) not in ("inversemultiquadric", "polynomial", "linear")
]
FAR_APART = [[0.0], [99.0]]  # K = I


def weighted_eigenvalues(kernel, X, sample_weight=None):
    root = np.sqrt(reference.shares(len(X), sample_weight))
    return np.linalg.eigvalsh(root[:, None] * reference.gram(kernel, X) * root)


def methods_for(kernel):
    return bounds.METHODS if kernel in UNIT_HEIGHT else ("spectrum", "solution", "sharp")


def E(kernel, centers, weights, X, y, reg, b=0.0, **problem):
    return reference.objective(kernel, centers, weights, b, X, y, reg, **problem)


# Conditioning


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_condition_number_and_its_bounds(kernel, rng):
    X, reg = rng.normal(size=(25, 3)), 1e-3
    K = reference.gram(kernel, X)
    found = bounds.condition(X, kernel, reg=reg)
    assert found.exact
    assert found.number == pytest.approx(np.linalg.cond(K + reg * 25 * np.eye(25)), rel=1e-9)
    assert found.reg_bound == pytest.approx(1 + np.linalg.norm(K, 2) / (reg * 25))
    if np.linalg.matrix_rank(K) == 25:
        assert found.kernel_bound == pytest.approx(np.linalg.cond(K), rel=1e-6)
    else:
        assert found.kernel_bound == math.inf
    assert found.number <= min(found.kernel_bound, found.reg_bound)


@pytest.mark.parametrize("limit", [1.01, 7, 300])
def test_reg_for_a_limit_is_the_smallest(limit, rng):
    X, weight = rng.normal(size=(25, 2)), rng.uniform(0.1, 1, 25)
    reg = bounds.condition(X, GAUSSIAN, sample_weight=weight).reg_for(limit)
    mu = weighted_eigenvalues(GAUSSIAN, X, weight)
    assert (mu[-1] + reg) / (mu[0] + reg) == pytest.approx(limit, rel=1e-9)
    assert bounds.condition(X, GAUSSIAN, reg=reg, sample_weight=weight).number <= limit
    assert bounds.condition(FAR_APART, GAUSSIAN).reg_for(limit) == 0


def matrix_free(X, kernel, **options):
    with rf.config_context(max_memory=6 * len(X) ** 2):
        found = bounds.condition(X, kernel, **options)
    assert not found.exact
    return found


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_lanczos_is_safe_and_close(kernel, rng):
    X, weight = rng.normal(size=(250, 3)), rng.uniform(0.1, 1, 250)
    found = matrix_free(X, kernel, sample_weight=weight)
    mu = weighted_eigenvalues(kernel, X, weight)
    assert 0 <= found.smallest <= max(mu[0], 0)
    assert mu[-1] <= found.largest <= mu[-1] * (1 + 1e-5)


@pytest.mark.parametrize("case", ["twin clusters", "chain", "isolated", "flat", "hidden", "zero"])
def test_lanczos_is_safe_where_it_is_slow_or_misled(case, rng):
    m, kernel = 240, rf.Gaussian()
    if case == "twin clusters":
        X = rng.normal(size=(m // 2, 2))
        X = np.vstack([X, 1.000001 * X + 1e3])
    elif case in ("chain", "isolated"):
        X = np.arange(m)[:, None] * (1.5 if case == "chain" else 4.0)
    elif case == "flat":
        X, kernel = rng.normal(size=(m, 200)), rf.Linear()
    elif case == "zero":
        X, kernel = np.zeros((m, 2)), rf.Linear()
    else:  # the leading eigenvector is orthogonal to the constant
        u = np.resize([1.0, -1.0], m)
        table = np.eye(m) + 1 + 1.01 * np.outer(u, u)
        X, kernel = np.arange(m)[:, None], rf.CustomKernel(lambda A, B: table[A, B.T])
    with rf.config_context(max_memory=6 * m * m):
        found = bounds.condition(X, kernel)
    mu = weighted_eigenvalues(kernel, X)
    assert found.smallest <= max(mu[0], 0)
    assert mu[-1] <= found.largest <= mu[-1] * (5 if case == "flat" else 1.001)
    if case == "isolated":
        assert found.smallest > 0.999 * mu[0]


# Moduli


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
@pytest.mark.parametrize("kernel", [GAUSSIAN, KERNELS[4], KERNELS[6]], ids=name_of)
def test_moduli_hold_for_random_functions(kernel, loss, rng):
    X, y = reference.make_data(rng, 14, 2, loss, k=2)
    problem = {"loss": loss, "sample_weight": rng.uniform(0.1, 1, 14)}
    K, reg = reference.gram(kernel, X), 0.05

    def norm(W):
        return math.sqrt(np.sum(W * (K @ W)))

    def value(W):
        return E(kernel, X, W, X, y, reg, **problem)

    for size, step in itertools.product([0, 0.1, 3], [1e-3, 0.3, 10]):
        f, h = size * rng.normal(size=y.shape), step * rng.normal(size=y.shape)
        modulus = bounds.modulus_of_continuity(X, y, kernel, reg=reg, norm=norm(f), **problem)
        assert abs(value(f + h) - value(f)) <= modulus(norm(h))
        bend = (value(f + h) + value(f)) / 2 - value(f + h / 2)
        assert bend >= bounds.modulus_of_convexity(reg)(norm(h)) / 4 - 1e-12


@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        ("absolute", 1),
        ("hinge", 1),
        ("logistic", 1),
        (rf.losses.Huber(3.0), 6),
        (rf.losses.Quantile(0.2), 0.8),
        (rf.losses.EpsilonInsensitive(0.5), 1),
    ],
    ids=lambda value: name_of(value) if not isinstance(value, int | float) else "",
)
def test_each_loss_has_its_own_lipschitz_constant(loss, slope):
    for y, outputs in (([1, -1], 1), ([[1, 1], [-1, -1]], 2)):
        modulus = bounds.modulus_of_continuity(FAR_APART, y, GAUSSIAN, reg=0.5, norm=3, loss=loss)
        assert (modulus.quadratic, modulus.linear) == pytest.approx((0.5, slope * outputs**0.5 + 3))


def test_softmax_slope_is_attained():
    y = np.eye(2)
    modulus = bounds.modulus_of_continuity(FAR_APART, y, GAUSSIAN, reg=0, norm=0, loss="softmax")
    wrong = np.array([[-1.0, 1.0]]) / math.sqrt(2)
    rise = reference.loss("softmax", 51 * wrong, y[:1]) - reference.loss(
        "softmax", 50 * wrong, y[:1]
    )
    assert modulus(1) == pytest.approx(rise[0])


def test_the_printed_modulus_of_continuity_is_false():
    y = np.array([0.0, 1.0])
    change = E(GAUSSIAN, FAR_APART, -y, FAR_APART, y, 1) - E(
        GAUSSIAN, FAR_APART, 0 * y, FAR_APART, y, 1
    )
    modulus = bounds.modulus_of_continuity(FAR_APART, y, GAUSSIAN, reg=1, norm=0)
    printed = modulus.quadratic + 2 * np.abs(y).min()
    assert (printed, change, modulus(1)) == (2, 2.5, 3)


# Maurey, Jones and Barron


@pytest.mark.parametrize("k", [None, 2])
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_some_subset_meets_the_approximation_bound(kernel, k, rng):
    X, W = reference.make_data(rng, 8, 4, k=k)
    model, K = rf.KernelModel(kernel, X, W), reference.gram(kernel, X)
    W = W.reshape(8, -1)
    square = np.sum(W * (K @ W))
    for n in (1, 2, 3):
        explained = max(
            np.sum((K[s] @ W) * np.linalg.solve(K[np.ix_(s, s)], K[s] @ W))
            for s in map(list, itertools.combinations(range(8), n))
        )
        a = K.diagonal().max() * np.linalg.norm(W, axis=1).sum() ** 2 - square
        sharper = bounds.compression_bound(model, n, sharper=True)
        assert bounds.compression_bound(model, n) == pytest.approx(math.sqrt(a / n))
        assert square - explained <= sharper**2 == pytest.approx(a * square / (a + n * square))


def test_the_sharper_approximation_bound_is_attained_by_orthogonal_units():
    assert bounds.maurey_jones_barron(1, variation=9, norm=3, sharper=True) ** 2 == pytest.approx(8)
    assert bounds.maurey_jones_barron(1, variation=9, norm=0, sharper=True) == 0


def test_general_rate_gives_the_solution_rate(rng):
    X, y = reference.make_data(rng, 20, 2)
    exact, n = rf.fit_exact(X, y, GAUSSIAN, reg=0.1), np.array([[1, 5], [50, 1000]])
    norm = exact.rkhs_norm()
    general = bounds.general_rate(
        bounds.Modulus(1.1, 2.2 * norm),
        bounds.modulus_of_convexity(0.1),
        variation=bounds.variation(exact),
        norm=norm,
    )
    special = bounds.rate(X, y, GAUSSIAN, reg=0.1, method="solution")
    for name in ("excess", "rkhs_distance", "sup_distance"):
        found, expected = (getattr(r, name)(n, slack=0.01) for r in (general, special))
        np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert general.units_for(0.1) == special.units_for(0.1)


def test_general_rate_takes_any_moduli():
    sizes = {"variation": 2.5, "norm": 3.0, "radius": 2.0}  # a = 16
    stepped = bounds.general_rate(math.sqrt, math.floor, **sizes)
    assert stepped.excess(1) == 2
    assert stepped.rkhs_distance(1) == pytest.approx(3)  # floor(t) <= 2 right up to t = 3
    assert stepped.sup_distance(1) == pytest.approx(6)
    assert bounds.general_rate(math.sqrt, **sizes).rkhs_distance(4) == math.inf
    assert bounds.general_rate(math.sqrt, math.tanh, **sizes).rkhs_distance(1) == math.inf
    with pytest.raises(ValueError, match="stays above"):
        bounds.general_rate(lambda t: 1 + t, **sizes).units_for(0.5)
    with pytest.raises(ValueError, match=r"continuity\(4\) must be at least 0"):
        bounds.general_rate(lambda t: -t, **sizes).excess(1)


# The exact solution's size


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_solution_bounds_hold(kernel, intercept, rng):
    X, y = reference.make_data(rng, 12, 4, k=2)
    K = reference.gram(kernel, X)
    problem = {"sample_weight": rng.uniform(0.1, 1, 12), "intercept": intercept}
    for reg in (1e-4, 1e-2, 10):
        c, _ = reference.ridge(kernel, X, y, reg, **problem)
        size, square = np.linalg.norm(c, axis=1).sum(), np.sum(c * (K @ c))
        full, simple = (
            bounds.solution_bounds(X, y, kernel, reg=reg, simplified=s, **problem)
            for s in (False, True)
        )
        assert size <= full.variation <= simple.variation
        assert math.sqrt(square) <= full.norm <= simple.norm
        assert K.diagonal().max() * size**2 - square <= full.variance <= simple.variance


# Rates


def published(kernel, X, y, reg):
    """u and v of each theorem, in the paper's own terms."""
    K, m, Y2 = reference.gram(kernel, X), len(y), y @ y
    low, high = np.linalg.eigvalsh(K)[[0, -1]]
    s2, D, t = K.diagonal().max(), reg * m + low, (K - np.diag(K.diagonal())).max()
    c = np.linalg.solve(K + reg * m * np.eye(m), y)
    a = s2 * np.abs(c).sum() ** 2 - c @ K @ c
    return {
        "solution": ((s2 + reg) * a, 2 * (s2 + reg) * math.sqrt(c @ K @ c * a)),
        "spectrum": (
            (s2 + reg) * (s2 * m - low) * Y2 / D**2,
            2 * (s2 + reg) * math.sqrt(high * (s2 * m - low)) * Y2 / D**2,
        ),
        "separation": (
            (1 + reg) * Y2 / (reg**2 * m),
            2 * (1 + reg) * math.sqrt(1 + (m - 1) * t) * Y2 / (reg**2 * m**1.5),
        ),
        "outputs": (0, 3 * (1 + reg) * np.abs(y).max() ** 2 / reg**2),
    }


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_rates_are_the_theorems_as_stated(kernel, rng):
    X, y = reference.make_data(rng, 20, 3)
    reg, n = 0.01, np.array([1, 2, 7, 20, 1000])
    stated = published(kernel, X, y, reg)
    for method in methods_for(kernel)[:-1]:
        rate, (u, v) = bounds.rate(X, y, kernel, reg=reg, method=method), stated[method]
        bound = u / n + v / np.sqrt(n)
        np.testing.assert_allclose(rate.excess(n), bound, rtol=1e-8)
        np.testing.assert_allclose(rate.rkhs_distance(n, slack=2) ** 2, (bound + 2) / reg, 1e-8)
        np.testing.assert_allclose(rate.sharpened().excess(n), (u or v / 3) / n, rtol=1e-8)
        assert rate.sharpened().sharpened() == rate.sharpened()
        if rate.caveat is None:
            s2 = reference.gram(kernel, X[:1])[0, 0]
            np.testing.assert_allclose(rate.sup_distance(n) ** 2, s2 * bound / reg, rtol=1e-8)


def test_separation_finds_the_closest_pair_across_blocks(rng):
    X, y = reference.make_data(rng, 700, 6)
    X[-1] = X[3] + 0.01
    rate = bounds.rate(X, y, GAUSSIAN, reg=0.1, method="separation")
    assert (rate.u, rate.v) == pytest.approx(published(GAUSSIAN, X, y, 0.1)["separation"], 1e-10)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_sharp_rate_is_its_formula(kernel, rng):
    X, y = reference.make_data(rng, 20, 3)
    p, reg, n = rng.dirichlet(np.ones(20)), 0.01, np.arange(1, 30)
    K, c = reference.gram(kernel, X), reference.ridge(kernel, X, y, reg, sample_weight=p)[0]
    first = p @ y**2 - reg * y @ c
    a = (np.abs(c) @ np.sqrt(p @ K**2 + reg * K.diagonal())) ** 2 - first
    found = bounds.rate(X, y, kernel, reg=reg, sample_weight=p).excess(n)
    np.testing.assert_allclose(found, first * a / (a + n * first), rtol=1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_the_best_subset_meets_every_rate_and_the_rates_are_ordered(seed):
    rng = np.random.default_rng(seed)
    kernel, reg = KERNELS[seed % 8], 10 ** rng.uniform(-3, 1)
    X, y = reference.make_data(rng, 7, 3, k=[None, 2][rng.integers(2)])
    weight = rng.dirichlet(np.ones(7)) if rng.integers(2) else None
    problem = {"sample_weight": weight, "intercept": seed >= 16}
    queries = np.vstack([X, 3 * rng.normal(size=(50, 3))])

    def fit(centers):
        W, b = reference.ridge(kernel, X, y, reg, centers, **problem)
        centers = X if centers is None else centers
        value = E(kernel, centers, W, X, y, reg, b, sample_weight=weight)
        return value, rf.KernelModel(kernel, centers, W, b)

    least, exact = fit(None)
    rates = [bounds.rate(X, y, kernel, reg=reg, method=m, **problem) for m in methods_for(kernel)]
    for n in (1, 2):
        fits = (fit(X[list(s)]) for s in itertools.combinations(range(7), n))
        value, model = min(fits, key=lambda pair: pair[0])
        gaps = (model.predict(queries) - exact.predict(queries)).reshape(len(queries), -1)
        for forms in (rates, [rate.sharpened() for rate in rates]):
            limits = [rate.excess(n) for rate in forms]
            assert limits == sorted(limits, reverse=True)
        assert value - least <= rates[-1].excess(n)
        assert model.rkhs_distance(exact) <= rates[-1].rkhs_distance(n)
        assert np.linalg.norm(gaps, axis=1).max() <= rates[-1].sup_distance(n)


def test_sharp_rate_is_attained_by_orthogonal_units():
    X, y = 99.0 * np.arange(6)[:, None], np.ones(6)
    least = E(GAUSSIAN, X, reference.ridge(GAUSSIAN, X, y, 0.1)[0], X, y, 0.1)
    one = E(GAUSSIAN, X[:1], reference.ridge(GAUSSIAN, X, y, 0.1, X[:1])[0], X, y, 0.1)
    assert bounds.rate(X, y, GAUSSIAN, reg=0.1).excess(1) == pytest.approx(one - least)


@pytest.mark.parametrize("method", bounds.METHODS)
def test_units_for_is_the_first_n_that_suffices(method, rng):
    X, y = reference.make_data(rng, 20, 2)
    rate = bounds.rate(X, y, GAUSSIAN, reg=0.05, method=method)
    for target, slack in ((0.1, 0), (0.01, 0.005)):
        n = rate.units_for(target, slack=slack)
        assert type(n) is int
        assert rate.excess(n, slack=slack) <= target < rate.excess(n - 1, slack=slack)
    assert rate.units_for(1e9) == 1
    assert rate.excess(rate.units_for(1e-30)) == pytest.approx(1e-30, rel=1e-9, abs=0)


@pytest.mark.parametrize("method", bounds.METHODS)
def test_inputs_as_users_hold_them(method, rng):
    X, y = rng.integers(-5, 5, size=(15, 3)), rng.integers(-3, 4, size=15)

    def excess(X, y, **options):
        return bounds.rate(X, y, GAUSSIAN, reg=0.1, method=method, **options).excess(3)

    clean = excess(X.astype(float), y.astype(float))
    assert type(clean) is float
    for held in (X.tolist(), pd.DataFrame(X), X.astype(np.float32), sparse.csr_array(X)):
        assert excess(held, pd.Series(y)) == pytest.approx(clean, rel=1e-9)
    assert excess(X, y[:, None]) == pytest.approx(clean)
    idle = excess(np.vstack([X, X[:1]]), np.append(y, 500), sample_weight=[2] * 15 + [0])
    assert idle == pytest.approx(clean)
    assert excess(X, 0 * y) == 0
    assert excess(X[:1], [1.0]) >= 0


def test_rate_is_a_value():
    rate = bounds.rate(FAR_APART, [1, 2], GAUSSIAN, reg=0.1)
    assert pickle.loads(pickle.dumps(rate)) == rate
    assert rate.excess([]).shape == (0,)


def test_custom_kernel_matches_the_built_in_one(rng):
    X, y = reference.make_data(rng, 15, 2)
    table = reference.gram(GAUSSIAN, X)
    custom, indices = rf.CustomKernel(lambda A, B: table[A, B.T]), np.arange(15)[:, None]
    for method in methods_for(custom):
        found = bounds.rate(indices, y, custom, reg=0.1, method=method).excess(4)
        assert found == pytest.approx(bounds.rate(X, y, GAUSSIAN, reg=0.1, method=method).excess(4))


# Pointwise


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_pointwise_bound_is_attained(kernel, rng):
    X, y = reference.make_data(rng, 10, 2)
    x, reg, weight = rng.normal(size=(1, 2)), 0.02, rng.uniform(0.1, 1, 10)
    c, _ = reference.ridge(kernel, X, y, reg, sample_weight=weight)
    k_x = reference.gram(kernel, X, x)[:, 0]
    h = np.append(-reference.ridge(kernel, X, k_x, reg, sample_weight=weight)[0], 1)
    centers = np.vstack([X, x])
    excess = E(kernel, centers, np.append(c, 0) + h, X, y, reg, sample_weight=weight)
    excess -= E(kernel, X, c, X, y, reg, sample_weight=weight)
    options = {"reg": reg, "excess": excess, "sample_weight": weight}
    found = bounds.pointwise_distance(X, x, kernel, **options)
    np.testing.assert_allclose(found, reference.gram(kernel, x, centers) @ h, rtol=1e-6)
    plain = bounds.pointwise_distance(X, x, kernel, loss="absolute", **options)
    np.testing.assert_allclose(plain**2, excess * reference.gram(kernel, x)[0] / reg)


# Failed hypotheses and bad input


@pytest.mark.parametrize("method", ["separation", "outputs"])
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (rf.Linear(), "Linear is not known to be radial"),
        (rf.Polynomial(), "Polynomial is not known to be radial"),
        (rf.CustomKernel(lambda A, B: A @ B.T), "CustomKernel is not known to be radial"),
        (rf.InverseMultiquadric(offset=2), r"K\(x, x\) = 0.5"),
    ],
)
def test_corollaries_name_the_kernel_hypothesis(method, kernel, cause):
    with pytest.raises(bounds.HypothesisError, match=cause):
        bounds.rate(FAR_APART, [1, 2], kernel, reg=0.1, method=method)


def test_unbounded_kernel_has_no_uniform_bound():
    rate = bounds.rate([[1.0], [2.0]], [1, -2], rf.Polynomial(), reg=0.1)
    assert math.isfinite(rate.rkhs_distance(1))
    assert rate.sup_distance(1) == math.inf
    assert "bounded kernel" in rate.caveat


def test_other_failed_hypotheses():
    for method in ("spectrum", "separation", "outputs"):
        with pytest.raises(bounds.HypothesisError, match="needs the square loss"):
            bounds.rate(FAR_APART, [1, 2], GAUSSIAN, reg=0.1, method=method, loss="absolute")
    for function in (bounds.rate, bounds.solution_bounds):
        with pytest.raises(bounds.HypothesisError, match="reg > 0"):
            function(FAR_APART, [1, 2], GAUSSIAN, reg=0)
    X = np.linspace(0, 1, 60)[:, None]
    with pytest.raises(bounds.HypothesisError, match="needs the exact solution"):
        bounds.rate(X, np.resize([1, -1], 60), GAUSSIAN, reg=1e-30)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda rate: rate.excess(0), "n must be at least 1"),
        (lambda rate: rate.excess([2, np.nan]), r"n\[1\] is NaN"),
        (lambda rate: rate.sup_distance(1, slack=-1), "slack must be at least 0"),
        (lambda rate: rate.units_for(0), "excess must be greater than 0"),
        (lambda rate: rate.units_for(1, slack=1), "greater than slack"),
        (lambda _: bounds.rate(FAR_APART, [1, 2], GAUSSIAN, reg=1, method="best"), "method must"),
        (lambda _: bounds.rate(FAR_APART, [1], GAUSSIAN, reg=1), "y has 1 rows"),
        (lambda _: bounds.condition(FAR_APART, GAUSSIAN).reg_for(1), "limit must be greater"),
        (lambda _: bounds.maurey_jones_barron(1, variation=1, norm=2), "no function has a norm"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(bounds.rate(FAR_APART, [1, 2], GAUSSIAN, reg=0.1))
