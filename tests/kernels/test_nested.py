"""Nested kernels as values, and in every part of the library."""

import copy
import pickle
import pickletools

import dask.array as da
import numpy as np
import pytest
import reference
from internals import dimension
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data, name_of
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import rkhs_fast as rf
from rkhs_fast import bounds, theory
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor, KernelRidge

G, L = rf.Gaussian(1.5), rf.Linear(2.0)
#: Each takes two features. Between them they have a cusp, no bound, a finite rank, no parameter
#: that is a scale, and a feature that is ignored.
KERNELS = {
    "everything": reference.NESTED[0],
    "cusp": reference.NESTED[1],
    "sum": 30 * G + 0.1 * rf.Matern((0.5, 2.0), nu=2.5),
    "periodic": rf.Periodic((1.0, 1.5), period=7.0),
    "transformed": rf.Transformed(G, [[1.0, 0.5, 0.0], [-0.3, 0.2, 1.0]]),
    "one feature": G.on(1),
    "finite": L * L.on(0) + 2.0,
    "constant": rf.Constant(2.0),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
REG = 1e-2


def objective(model, X, y, loss="square", reg=REG):
    units = model.centers, model.weights, model.intercept
    return reference.objective(model.kernel, *units, X, y, reg, loss)


def exact_predictions(kernel, X, y, queries, reg=REG, **options):
    weights, intercept = reference.ridge(kernel, X, y, reg, **options)
    return reference.gram(kernel, queries, options.get("centers", X)) @ weights + intercept


def opaque(kernel):
    """The same values from the reference, of which the library knows nothing."""
    return rf.CustomKernel(lambda A, B: reference.gram(kernel, A, B))


@pytest.mark.parametrize("seed", range(20))
def test_a_nested_kernel_is_a_frozen_value(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kernel = reference.random_kernel(rng, 3, 1 + seed % 4)
    rf.KernelModel(kernel, np.ones((1, 3)), [1.0]).save(tmp_path / "model")
    twins = [
        eval(repr(kernel), vars(rf)),
        pickle.loads(pickle.dumps(kernel)),
        copy.deepcopy(kernel),
        kernel.with_parameters(kernel.parameters),
        rf.load(tmp_path / "model").kernel,
    ]
    assert len({kernel, *twins}) == 1
    assert len(set(kernel.parameter_names)) == len(kernel.parameters)
    moved = kernel.parameters + rng.uniform(0.1, 0.2, len(kernel.parameters))
    assert kernel.with_parameters(moved) != kernel
    assert_allclose(kernel.with_parameters(moved).parameters, moved, atol=1e-14)


def test_repr_reads_like_the_formula():
    g, line = repr(G), repr(L)
    assert repr(2 * (G + L) * G.on([1, 0])) == f"2.0 * ({g} + {line}) * {g}.on([1, 0])"
    assert repr(G + (L + 1)) == f"{g} + ({line} + Constant(value=1.0))"
    assert str(rf.Transformed(G, np.ones((9, 2)))) == f"Transformed({g}, <9 x 2>)"


def test_parameters_are_named_as_grid_parameters_are():
    kernel = 3 * rf.Gaussian((1.0, 2.0)) + rf.Transformed(rf.Periodic(period=5.0), [[-4.0], [0.0]])
    expected = {
        "k1__kernel__length_scale[0]": 0,
        "k1__kernel__length_scale[1]": np.log(2),
        "k1__amplitude": np.log(3),
        "k2__kernel__length_scale": 0,
        "k2__kernel__period": np.log(5),
        "k2__matrix[0, 0]": -4,
        "k2__matrix[1, 0]": 0,
    }
    assert kernel.parameter_names == tuple(expected)
    assert_allclose(kernel.parameters, list(expected.values()))


def test_numbers_of_any_type_are_amplitudes():
    assert np.float32(2) * G == G * 2 == np.int64(2) * G == np.array(2.0) * G == rf.Amplified(G, 2)
    assert sum([G, L]) == G + L


def test_the_matrix_is_copied():
    matrix = np.eye(2)
    kernel = rf.Transformed(G, matrix)
    matrix[0, 0] = 5
    assert kernel == rf.Transformed(G, [[1, 0], [0, 1]])
    assert not pickle.loads(pickle.dumps(kernel)).matrix.flags.writeable


def test_pickles_name_no_private_module():
    names = pickletools.genops(pickle.dumps(KERNELS, protocol=2))
    assert not [
        a for op, a, _ in names if op.name == "GLOBAL" and a.startswith("rkhs_fast") and "._" in a
    ]


def test_any_depth(rng):
    kernel, X = sum(rf.Gaussian(1 + i / 1000) for i in range(1500)), rng.normal(size=(4, 2))
    expected = sum(reference.gram(rf.Gaussian(1 + i / 1000), X) for i in range(1500))
    assert_allclose(pickle.loads(pickle.dumps(kernel))(X), expected, rtol=1e-12)
    assert len(rf.gram_vjp(kernel, X, X, expected).d_parameters) == repr(kernel).count("(") == 1500


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: -2 * G, ValueError, "amplitude must be greater than 0, got -2"),
        (lambda: G * 0, ValueError, "amplitude must be greater than 0"),
        (lambda: np.inf * G, ValueError, "amplitude must be finite"),
        (lambda: np.nan * G, ValueError, "amplitude must be finite"),
        (lambda: G * "2", TypeError, "amplitude must be a"),
        (lambda: G + -1, ValueError, "value must be greater than 0"),
        (lambda: G + "rbf", TypeError, "unsupported operand"),
        (lambda: rf.Sum(G, "rbf"), TypeError, "k2 must be a kernel object"),
        (lambda: rf.Periodic(period=0), ValueError, "period must be positive"),
        (lambda: rf.Periodic([1, 2], period=[1, 2, 3]), ValueError, "but period has 3"),
        (lambda: rf.Periodic(period=[1, 2, 3]), ValueError, "X has 2 features, but period has"),
        (lambda: rf.Transformed(G, [1, 2]), ValueError, "matrix must have one row per feature"),
        (lambda: rf.Transformed(G, [[np.nan]]), ValueError, r"matrix\[0, 0\] is NaN"),
        (lambda: L + rf.Transformed(G, np.eye(3)), ValueError, "matrix has 3 rows, but X has 2"),
        (lambda: L * G.on([0, 2]), ValueError, "the column 2, but X has 2 features"),
        (lambda: G.on(1).on(0), ValueError, "the column 1, but the mapped X has 1"),
        (lambda: rf.Gaussian([1, 2]).on(0), ValueError, "mapped X has 1 features, but length_sc"),
        (lambda: G.on(-1), ValueError, "the column -1"),
        (lambda: G.on([]), ValueError, "selects no column"),
        (lambda: G.on(["age"]), TypeError, "features must be indices"),
        (lambda: G.on([0.5]), TypeError, "features must be indices"),
        (lambda: (G + L).with_parameters([0]), ValueError, r"must have shape \(2,\)"),
        (lambda: (2 * G).with_parameters([0, 800]), ValueError, "amplitude must be finite"),
        (lambda: (2 * G).with_parameters([-800, 0]), ValueError, "length_scale must be positive"),
        (lambda: 1e200 * (1e200 * G), ValueError, "overflows"),
    ],
)
def test_errors_name_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        rf.fit_exact(np.eye(2), [0, 1], make(), reg=1.0)


@each_kernel
@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
def test_square_loss_fits(rng, kernel, form):
    X, y = make_data(rng, 60, 2)
    X = X.astype("f").astype(float)
    close = {"atol": 1e-4 if form is np.float32 else 1e-8}
    expected = exact_predictions(kernel, X, y, X, intercept=True)
    for solver in ("cholesky", "cg"):
        model = rf.fit_exact(form(X), y, kernel, reg=REG, intercept=True, solver=solver)
        assert_allclose(model.predict(form(X)), expected, **close)
    assert_allclose(model.astype("f").predict(X.astype("f")), expected, atol=1e-3)
    for centers in ["greedy", "pivoted", "uniform"] + ["kmeans"] * (form is not sparse.csr_array):
        model = rf.fit_units(
            form(X), y, kernel, reg=REG, n_units=5, centers=centers, move_centers=False
        )
        expected = exact_predictions(kernel, X, y, X, centers=model.centers)
        assert_allclose(model.predict(form(X)), expected, **close)


@pytest.mark.parametrize("name", ["everything", "cusp", "finite"])
@pytest.mark.parametrize("loss", reference.LOSSES, ids=name_of)
def test_both_fits_and_a_certificate_with_every_loss(rng, name, loss):
    (X, y), kernel = make_data(rng, 40, 2, loss), KERNELS[name]
    problem = {"reg": REG, "loss": loss, "intercept": True}
    exact = rf.fit_exact(X, y, kernel, **problem)
    fixed = rf.fit_units(X, y, kernel, centers=X[:3], move_centers=False, **problem)
    moved = rf.fit_units(X, y, kernel, centers=X[:3], **problem)
    values = [objective(model, X, y, loss) for model in (exact, moved, fixed)]
    cancelled = 1e-15 * REG * abs(moved.weights).sum() ** 2  # moved centres may nearly coincide
    reported = [m.info.objective for m in (exact, moved, fixed)]
    assert_allclose(reported, values, rtol=1e-9, atol=cancelled)
    assert values[0] == pytest.approx(
        rf.fit_exact(X, y, opaque(kernel), **problem).info.objective, rel=2e-5
    )
    assert values[0] * (1 - 2e-5) <= values[1] <= values[2] * (1 + 1e-6)
    assert name == "finite" or values[1] < 0.999 * values[2]
    assert values[2] - values[0] <= rf.certify(fixed, X, y).excess + 1e-12


@each_kernel
def test_learned_scales_keep_the_form(rng, kernel):
    X, y = make_data(rng, 150, 2)
    plain = rf.fit_units(X, y, kernel, reg=1e-4, n_units=4)
    model = rf.fit_units(X, y, kernel, reg=1e-4, init=plain, learn_scale=True)
    assert model.info.objective == pytest.approx(objective(model, X, y, reg=1e-4))
    assert model.info.objective <= plain.info.objective * (1 + 1e-9)
    assert model.kernel.parameter_names == kernel.parameter_names
    moved = model.kernel.parameters != kernel.parameters
    assert_array_equal(moved, ["scale" in n or "period" in n for n in kernel.parameter_names])


@each_kernel
def test_the_other_ways_to_a_small_model(rng, kernel):
    X, y = make_data(rng, 50, 2)
    exact = rf.fit_exact(X, y, kernel, reg=REG)
    grown = rf.fit_units(X, y, kernel, reg=REG, max_excess=0.02)
    assert objective(grown, X, y) - exact.info.objective <= 0.02
    bounded = rf.fit_units(X, y, kernel, reg=0, n_units=3, max_norm=0.01)
    assert bounded.rkhs_norm() == pytest.approx(0.01)
    small = rf.compress(exact, 6)
    assert small.kernel == kernel
    assert small.rkhs_distance(exact) <= bounds.compression_bound(exact, 6, sharper=True)
    assert rf.fit_units(X, y, kernel, reg="auto", n_units=3, search="restarts").info.reg > 0


@each_kernel
def test_factorize_and_reg_path(rng, kernel):
    X, y = make_data(rng, 25, 2)
    K, cross = reference.gram(kernel, X) + 0.1 * np.eye(25), reference.gram(kernel, X, X + 0.3)
    factor = rf.factorize(X, kernel, noise=0.1)
    assert_allclose(factor.solve(y), np.linalg.solve(K, y), atol=1e-9)
    variance = reference.gram(kernel, X + 0.3) - cross.T @ np.linalg.solve(K, cross)
    assert_allclose(factor.variance(X + 0.3), variance.diagonal(), atol=1e-9)
    left_out = np.linalg.solve(K, y) / np.linalg.inv(K).diagonal()
    path = rf.reg_path(X, y, kernel, [0.1 / 24])
    assert_allclose(path.loo_error, [np.mean(left_out**2)], rtol=1e-8)
    small = rf.reg_path(X, y, kernel, [REG], centers=X[:4]).model(REG)
    assert_allclose(small.predict(X), exact_predictions(kernel, X, y, X, centers=X[:4]), atol=1e-8)


@each_kernel
def test_bounds_hold_or_say_that_they_do_not_apply(rng, kernel):
    X, y = make_data(rng, 30, 2)
    exact = rf.fit_exact(X, y, kernel, reg=REG)
    excess = rf.fit_units(X, y, kernel, reg=REG, n_units=4).info.objective - exact.info.objective
    held = 0
    for method in bounds.METHODS:
        try:
            rate = bounds.rate(X, y, kernel, reg=REG, method=method)
        except bounds.HypothesisError:
            continue
        held += 1
        assert excess <= rate.excess(4) + 1e-12, method
    assert held > 1
    values = np.linalg.eigvalsh(reference.gram(kernel, X)) / 30 + REG
    assert bounds.condition(X, kernel, reg=REG).number == pytest.approx(values[-1] / values[0])


@pytest.mark.parametrize("seed", range(20))
def test_theory_holds_for_random_nestings(seed):
    rng = np.random.default_rng(seed)
    kernel, X = reference.random_kernel(rng, 2, 1 + seed % 3), rng.normal(size=(30, 2))
    model = rf.KernelModel(kernel, X[:2], [1.0, -1.0])
    f, K, slack = model.predict(X), reference.gram(kernel, X), 1 + 1e-9
    squares = K.diagonal()[:, None] + K.diagonal() - 2 * K
    assert_allclose(theory.kernel_distance(kernel, X) ** 2, squares, atol=1e-12 * K.max())
    assert (abs(f[:, None] - f) <= slack * theory.difference_bound(model, X) + 1e-7).all()
    assert (abs(f) <= slack * theory.uniform_bound(model, X) + 1e-7).all()
    assert abs(f).max() <= slack * theory.uniform_bound(model) + 1e-7
    slopes = np.linalg.norm(model.predict_gradient(X), axis=1)
    assert slopes.max() <= slack * theory.lipschitz_bound(model) + 1e-7
    assert np.linalg.matrix_rank(K, hermitian=True, tol=1e-10 * K.max()) <= dimension(kernel, 2)


def test_theory_says_what_it_does_not_know():
    w = [[0.0, 1.0], [2.0, 0.5]]
    parts = 2 * theory.fourier_transform(G, w) + theory.fourier_transform(rf.Matern(), w)
    assert_allclose(theory.fourier_transform(2 * G + rf.Matern(), w), parts)
    for kernel in (G * G, G + L, G + 1, G.on(0), rf.Periodic(), rf.Transformed(G, np.eye(2))):
        with pytest.raises(ValueError, match="Fourier transform is available for"):
            theory.fourier_transform(kernel, w)
    model = rf.KernelModel(G * L, w, [1.0, 1.0])
    assert theory.lipschitz_bound(model) == theory.uniform_bound(model) == np.inf


@pytest.mark.parametrize("name", ["everything", "transformed"])
def test_dask(rng, name):
    (X, y), kernel = make_data(rng, 120, 2), KERNELS[name]
    lazy, lazy_y = da.from_array(X, (50, 2)), da.from_array(y, 50)
    expected = reference.gram(kernel, X, X[:9]) @ y[:9]
    assert_allclose(rf.matvec(kernel, lazy, X[:9], y[:9]).compute(), expected, atol=1e-12)
    model = rf.fit_units(lazy, lazy_y, kernel, reg=REG, n_units=3, learn_scale=True, tol=0.05)
    assert model.info.objective == pytest.approx(objective(model, X, y))
    assert_allclose(model.predict(lazy).compute(), model.predict(X), atol=1e-12)
    assert_allclose(model.predict_gradient(lazy).compute(), model.predict_gradient(X), atol=1e-12)


@pytest.mark.parametrize(
    "kernel",
    [*KERNELS.values(), *reference.KERNELS],
    ids=[*KERNELS, *map(name_of, reference.KERNELS)],
)
def test_the_objective_in_any_parameters(rng, kernel):
    X, y = make_data(rng, 30, 2)
    E, w, Z = rf.UnitObjective(X, y, kernel, reg=REG), rng.normal(size=4), X[:4] + 0.1
    at, direction = kernel.parameters + 0.1, rng.normal(size=len(kernel.parameters))
    moved = kernel.with_parameters(at)
    found = E.value_and_grad(w, Z, parameters=at, wrt="parameters")
    assert found.value == pytest.approx(reference.objective(moved, Z, w, 0, X, y, REG))
    ahead, behind = (E.value(w, Z, parameters=at + h * direction) for h in (1e-6, -1e-6))
    assert found.d_parameters @ direction == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)
    assert found.d_centers is found.d_length_scale is None
    assert E.solve(Z, parameters=at).kernel == moved
    with pytest.raises(ValueError, match="pass only one"):
        E.value(w, Z, parameters=at, length_scale=1.0)
    if not hasattr(kernel, "length_scale"):
        with pytest.raises(ValueError, match="no length_scale of its own"):
            E.value_and_grad(w, Z, wrt="length_scale")


def test_a_custom_part_keeps_the_centres_fixed(rng):
    X, y = make_data(rng, 50, 2)
    kernel = 2 * G + rf.Transformed(opaque(rf.Matern()), [[1.0], [2.0]]) * L
    assert_allclose(
        rf.fit_exact(X, y, kernel, reg=REG).predict(X),
        exact_predictions(kernel, X, y, X),
        atol=1e-9,
    )
    model = rf.fit_units(X, y, kernel, reg=REG, n_units=5)
    assert_array_equal(model.centers, X[model.info.center_indices])
    for option in ("move_centers", "learn_scale"):
        with pytest.raises(ValueError, match="gradient, which a CustomKernel lacks"):
            rf.fit_units(X, y, kernel, reg=REG, n_units=5, **{option: True})
    for bad, cause in [
        (lambda A, B: A @ (B + 1).T, "symmetric"),
        (lambda A, B: -A @ B.T, "semidefinite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            rf.fit_exact(X, y, G + rf.CustomKernel(bad), reg=REG)


def test_a_custom_part_may_see_text_beside_numbers(rng):
    X, y = make_data(rng, 30, 2)
    table = np.column_stack([X.astype(object), rng.choice(["a", "b"], 30)])
    kernel = G.on([0, 1]) * (rf.CustomKernel(lambda A, B: 1.0 * (A == B.T)).on(2) + 0.5)
    K = reference.gram(G, X) * ((table[:, 2:] == table[:, 2]) + 0.5)
    expected = K @ np.linalg.solve(K + 30 * REG * np.eye(30), y)
    assert_allclose(rf.fit_exact(table, y, kernel, reg=REG).predict(table), expected, atol=1e-9)
    fitted = KernelRegressor(kernel=kernel, reg=REG, fit_intercept=False).fit(table, y)
    assert_allclose(fitted.predict(table), expected, atol=1e-9)
    assert rf.fit_units(table, y, kernel, reg=REG, n_units=4).n_units == 4
    with pytest.raises((TypeError, ValueError), match="X"):
        (G + kernel)(table)


@each_kernel
def test_estimators(rng, kernel):
    X, y = make_data(rng, 60, 2)
    for n_units in (None, 4):
        regressor = clone(KernelRegressor(kernel=kernel, n_units=n_units)).fit(X, y)
        assert regressor.model_.kernel.parameter_names == kernel.parameter_names
        assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), regressor.predict(X))
    assert KernelClassifier(kernel=kernel).fit(X, y > 0).score(X, y > 0) >= 0.5
    ridge = KernelRidge(kernel=kernel, alpha=60 * REG).fit(X, y)
    assert_allclose(ridge.predict(X), exact_predictions(kernel, X, y, X), atol=1e-8)
    features = KernelFeatures(kernel=kernel, n_units=60).fit_transform(X)
    assert_allclose(features @ features.T, reference.gram(kernel, X), atol=1e-5)


def test_a_grid_reaches_the_parts(rng):
    X = rng.uniform(0, 9, (60, 1))
    regressor = KernelRegressor(kernel=rf.Periodic() + 2 * L, reg=1e-4)
    assert regressor.get_params()["kernel__k2__kernel__length_scale"] == 2.0
    grid = {"kernel__k1__period": [1.0, 2.0, 3.1], "kernel__k2__amplitude": [5.0]}
    best = GridSearchCV(regressor, grid, cv=2).fit(X, np.sin(np.pi * X[:, 0]) + X[:, 0])
    assert best.best_estimator_.kernel == rf.Periodic(period=2.0) + 5 * L
    assert regressor.set_params(kernel__k1__nu=2.5, kernel__k1=rf.Matern()).kernel.k1.nu == 2.5
    assert clone(regressor).set_params(**regressor.get_params()).kernel == regressor.kernel
    with pytest.raises(ValueError, match="Invalid parameter 'period' for kernel__k1=Matern"):
        regressor.set_params(kernel__k1__period=2.0)
