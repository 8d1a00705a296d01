"""What the norm means: distances, smoothness, and its Fourier, Sobolev and Mercer forms."""

import itertools
import math
from dataclasses import replace

import mpmath
import numpy as np
import pytest
import reference
from reference import KERNELS, name_of
from scipy import integrate, sparse, special

import rkhs_fast as rf
from rkhs_fast import theory

SMOOTH = [KERNELS[i] for i in (0, 2, 3, 4, 7)]
RADIAL = KERNELS[:4]


def random_model(kernel, rng, d=2, k=None):
    return rf.KernelModel(kernel, *reference.make_data(rng, 5, d, k=k), intercept=7.0)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_sup_height(kernel, rng):
    bounded = name_of(kernel) not in ("polynomial", "linear")
    expected = reference.gram(kernel, rng.normal(size=(1, 2)))[0, 0] if bounded else math.inf
    model = random_model(kernel, rng)
    height = (theory.uniform_bound(model) / model.rkhs_norm()) ** 2
    assert height == pytest.approx(expected, rel=1e-14)
    assert theory.uniform_bound(random_model(rf.CustomKernel(kernel), rng)) == math.inf


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_kernel_distance_is_the_distance_between_units(kernel, rng):
    kernel = replace(kernel, length_scale=[0.7, 2.0, 1.3])
    X, Z = rng.normal(size=(6, 3)), rng.normal(size=(4, 3))
    K = reference.gram(kernel, np.vstack([X, Z]))
    expected = np.sqrt(np.maximum(K.diagonal()[:, None] + K.diagonal() - 2 * K, 0))
    for found in (
        theory.kernel_distance(kernel, X.tolist(), Z),
        theory.kernel_distance(kernel, sparse.csr_array(X), Z),
        theory.kernel_distance(rf.CustomKernel(kernel), X, Z),
    ):
        np.testing.assert_allclose(found, expected[:6, 6:], rtol=1e-10)
    for held in (X, sparse.csr_array(X)):
        np.testing.assert_allclose(theory.kernel_distance(kernel, held), expected[:6, :6], 1e-10)
    assert theory.kernel_distance(kernel, X[:0], Z).shape == (0, 4)


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        (rf.Gaussian(3), lambda r: mpmath.exp(-r * r / 2)),
        (rf.Exponential(3), lambda r: mpmath.exp(-r)),
        (rf.LaplacianL1(3), lambda r: mpmath.exp(-r)),
        (rf.Matern(3, nu=1.5), lambda r: (1 + (a := mpmath.sqrt(3) * r)) * mpmath.exp(-a)),
        (
            rf.Matern(3, nu=2.5),
            lambda r: (1 + (a := mpmath.sqrt(5) * r) + a * a / 3) * mpmath.exp(-a),
        ),
        (rf.InverseMultiquadric(3, offset=2, power=1.5), lambda r: (4 + r * r) ** -1.5),
    ],
)
def test_kernel_distance_keeps_its_digits_for_close_points(kernel, profile):
    gap = 2.0**-36
    with mpmath.workdps(60):
        expected = mpmath.sqrt(2 * (profile(mpmath.mpf(0)) - profile(mpmath.mpf(gap) / 3)))
    found = theory.kernel_distance(kernel, [[1024.0]], [[1024 + gap]])
    np.testing.assert_allclose(found, float(expected), rtol=1e-12)


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_the_norm_bounds_values_and_differences(kernel, k, rng):
    model, X = random_model(kernel, rng, k=k), 2 * rng.normal(size=(40, 2))
    X[1] = X[0] + 1e-9
    f = model.predict(X).reshape(40, -1) - 7
    gaps = np.linalg.norm(f[:, None] - f, axis=2)
    assert (gaps <= theory.difference_bound(model, X)).all()
    assert (np.linalg.norm(f, axis=1) <= theory.uniform_bound(model, X)).all()
    assert theory.uniform_bound(model, X).max() <= theory.uniform_bound(model)
    assert (gaps[0, 2:] / np.linalg.norm(X[2:] - X[0], axis=1)).max() <= theory.lipschitz_bound(
        model
    )


@pytest.mark.parametrize("degree", [1, 2])
def test_the_bounds_count_a_trend(degree, rng):
    X = rng.random((30, 2))
    y = np.sin(9 * X) + [100, -30] * X[:, :1]
    model = rf.fit_exact(X, y, rf.Gaussian(), reg=1e-2, trend=degree)
    f = model.predict(X) - model.intercept
    gaps = np.linalg.norm(f[:, None] - f, axis=2)
    assert (gaps <= theory.difference_bound(model, X)).all()
    assert (gaps[:, :4] <= theory.difference_bound(model, X, X[:4])).all()
    assert (np.linalg.norm(f, axis=1) <= theory.uniform_bound(model, X)).all()
    assert theory.uniform_bound(model) == np.inf
    steepest = np.linalg.norm(model.predict_gradient(X), 2, axis=(1, 2)).max()
    assert steepest <= theory.lipschitz_bound(model) <= (1.1 * steepest if degree == 1 else np.inf)


@pytest.mark.parametrize("kernel", [rf.Polyharmonic(), rf.Multiquadric()], ids=name_of)
def test_a_seminorm_gives_no_bounds(kernel, rng):
    model = rf.fit_exact(X := rng.random((30, 2)), X[:, 0] ** 2, kernel, reg=1e-6)
    for call, *arguments in [
        (theory.uniform_bound, model, X),
        (theory.difference_bound, model, X),
        (theory.lipschitz_bound, model),
        (theory.kernel_distance, kernel, X),
    ]:
        with pytest.raises(ValueError, match="conditionally positive definite"):
            call(*arguments)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_the_bounds_are_attained(kernel, rng):
    X = rng.normal(size=(2, 2))
    unit, dipole = rf.KernelModel(kernel, X[:1], [2.0]), rf.KernelModel(kernel, X, [1.0, -1.0])
    assert theory.uniform_bound(unit, X[:1]) == pytest.approx(unit.predict(X[:1]))
    assert theory.difference_bound(dipole, X)[0, 1] == pytest.approx(np.ptp(dipole.predict(X)))


@pytest.mark.parametrize("kernel", SMOOTH, ids=name_of)
def test_lipschitz_bound_is_attained_along_the_shortest_scale(kernel):
    dipole = rf.KernelModel(
        replace(kernel, length_scale=[3.0, 0.5]), [[0, 1e-4], [0, -1e-4]], [1.0, -1.0]
    )
    slope = np.linalg.norm(dipole.predict_gradient([[0.0, 0.0]]))
    assert theory.lipschitz_bound(dipole) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k not in SMOOTH], ids=name_of)
def test_the_norm_sets_no_lipschitz_limit_for_cusps_and_polynomials(kernel, rng):
    assert theory.lipschitz_bound(random_model(kernel, rng)) == math.inf
    zero = rf.KernelModel(kernel, [[1.0]], [0.0])
    assert theory.lipschitz_bound(zero) == theory.uniform_bound(zero) == 0


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("kernel", RADIAL, ids=name_of)
def test_fourier_transform_by_quadrature(kernel, d):
    """The transform of a radial function is a Hankel transform of its profile."""
    w = 1.1

    def integrand(r):
        profile = reference.gram(kernel, [[0.0]], [[r]])[0, 0]
        return profile * special.jv(d / 2 - 1, w * r) * r ** (d / 2) * w ** (1 - d / 2)

    expected = integrate.quad(integrand, 0, 80, limit=200)[0]
    found = theory.fourier_transform(kernel, np.full((1, d), w / math.sqrt(d)))
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.parametrize("kind", [rf.Gaussian, rf.LaplacianL1])
def test_a_product_kernel_has_a_product_transform(kind, rng):
    w, factor = rng.normal(size=(5, 2)), rf.Exponential if kind is rf.LaplacianL1 else kind
    parts = [theory.fourier_transform(factor(s), w[:, [j]]) for j, s in enumerate([0.5, 3.0])]
    np.testing.assert_allclose(theory.fourier_transform(kind([0.5, 3.0]), w), parts[0] * parts[1])


def test_the_printed_exponential_transform_is_false():
    at_zero = 2 / math.sqrt(2 * math.pi)  # the integral of exp(-|t|) is 2
    assert theory.fourier_transform(rf.Exponential(), [[0]])[0] == pytest.approx(at_zero)
    for printed in (math.sqrt(2 / math.pi) * math.gamma(1.5), 1 / math.sqrt(2 * math.pi)):
        assert printed < 0.9 * at_zero


@pytest.mark.parametrize(
    ("kernel", "top", "rtol"),
    [
        (rf.Gaussian(0.8), 7, 1e-6),
        (rf.Matern(0.8, nu=2.5), 60, 1e-5),
        (rf.Exponential(0.8), 150, 0.02),
    ],
)
def test_the_fourier_form_of_the_norm(kernel, top, rtol):
    """f is transformed numerically; `rtol` allows for the frequencies above `top`."""
    model = rf.KernelModel(kernel, [[-1.0], [0.25], [2.0]], [1.0, -2.0, 0.5])
    step, count = 2.0**-10, 2**16
    f = model.predict(step * (np.arange(count) - count // 2)[:, None])
    w = 2 * np.pi * np.fft.rfftfreq(count, step)
    power = np.abs(np.fft.rfft(f)[w <= top] * step) ** 2 / (2 * np.pi)
    w = w[w <= top]
    integral = 2 * integrate.trapezoid(power / theory.fourier_transform(kernel, w[:, None]), w)
    assert integral / math.sqrt(2 * np.pi) == pytest.approx(model.rkhs_norm() ** 2, rel=rtol)


def squared_integrals(model):
    """Of f and of f', between the kinks."""
    edges = [-np.inf, *np.sort(model.centers[:, 0]), np.inf]
    return [
        sum(
            integrate.quad(lambda t, g=g: g([[t]]).item() ** 2, *ends)[0]
            for ends in itertools.pairwise(edges)
        )
        for g in (model.predict, model.predict_gradient)
    ]


@pytest.mark.parametrize("a", [1.0, 2.5])
def test_the_sobolev_form_of_the_norm(a):
    model = rf.KernelModel(rf.Exponential(1 / a), [[-1.0], [0.25], [2.0]], [1.0, -2.0, 0.5])
    values, slopes = squared_integrals(model)
    assert (a * values + slopes / a) / 2 == pytest.approx(model.rkhs_norm() ** 2, rel=1e-7)


def test_the_printed_sobolev_factor_is_false():
    model = rf.KernelModel(rf.Exponential(), [[0.0]], [1.0])
    printed = math.sqrt(2 * math.pi) * sum(squared_integrals(model))
    assert (model.rkhs_norm() ** 2, round(printed, 2)) == (1, 5.01)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_the_mercer_form_of_the_norm(kernel, rng):
    X, w = reference.make_data(rng, 12, 2)
    p = rng.dirichlet(np.ones(12))
    spectrum = theory.mercer_spectrum(X, kernel, sample_weight=3 * p)
    K, r = reference.gram(kernel, X), spectrum.rank
    values, functions = spectrum.eigenvalues[:r], spectrum.eigenfunctions(r)
    phi = functions.predict(X)
    assert r == np.linalg.matrix_rank(K)
    assert (np.diff(spectrum.eigenvalues) <= 0).all()
    np.testing.assert_allclose(phi.T @ (p[:, None] * phi), np.eye(r), atol=1e-7)
    np.testing.assert_allclose(phi * values @ phi.T, K, atol=1e-9)
    coefficients = phi.T @ (p * (K @ w))
    assert np.sum(coefficients**2 / values) == pytest.approx(w @ K @ w, rel=1e-6)
    # It is sqrt(lambda) phi, not phi, that has unit norm in the RKHS.
    assert spectrum.eigenfunctions(1).rkhs_norm() ** 2 == pytest.approx(1 / values[0])


def test_effective_dimension_is_the_trace_of_the_hat_matrix(rng):
    X, weight, kernel = rng.normal(size=(15, 2)), rng.uniform(size=15), KERNELS[0]
    weight[3], regs = 0, [1e-4, 1e-2, 1.0]
    K = reference.gram(kernel, X)
    hats = [K @ reference.ridge(kernel, X, np.eye(15), reg, None, weight)[0] for reg in regs]
    found = theory.effective_dimension(X, kernel, reg=regs, sample_weight=weight)
    np.testing.assert_allclose(found, [np.trace(hat) for hat in hats], rtol=1e-9)
    assert theory.effective_dimension(X, rf.Linear(), reg=0) == 2


def test_a_spectrum_owns_its_rows(rng):
    X = rng.normal(size=(6, 2))
    spectrum, before = theory.mercer_spectrum(X, KERNELS[0]), X.copy()
    X[:] = 0
    np.testing.assert_array_equal(spectrum.eigenfunctions(2).centers, before)


@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_built_in_kernels_are_positive_semidefinite(kernel, rng):
    X = rng.normal(size=(60, 2))
    smallest = np.linalg.eigvalsh(reference.gram(kernel, X))[0]
    assert theory.check_positive_semidefinite(kernel, X) == pytest.approx(smallest, abs=1e-11)


def test_a_gaussian_without_its_minus_sign_is_indefinite():
    growing = rf.CustomKernel(lambda A, B: np.exp((A - B.T) ** 2))
    with pytest.raises(ValueError, match=r"not positive semidefinite.* -1\.72"):
        theory.check_positive_semidefinite(growing, [[0.0], [1.0]])
    assert theory.check_positive_semidefinite(growing, [[0], [1]], tol=1) == pytest.approx(
        1 - math.e
    )


def test_the_check_sees_every_row():
    table, X = np.eye(500), np.arange(500)[:, None]
    table[2, 7] = table[7, 2] = 1.001
    kernel = rf.CustomKernel(lambda A, B: table[A, B.T])
    for check in (theory.check_positive_semidefinite, lambda k, X: theory.mercer_spectrum(X, k)):
        with pytest.raises(ValueError, match="not positive semidefinite"):
            check(kernel, X)
    table[7, 2] = 0
    with pytest.raises(ValueError, match="not symmetric"):
        theory.check_positive_semidefinite(kernel, X)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.fourier_transform(rf.Linear(), [[1]]), "got Linear"),
        (lambda: theory.fourier_transform(rf.Gaussian([1, 2]), [[1]]), "frequencies has 1 feat"),
        (lambda: theory.kernel_distance(rf.Gaussian(), [[1]], [[1, 2]]), "Z has 2 features"),
        (lambda: theory.mercer_spectrum([[1], [1]], rf.Gaussian()).eigenfunctions(2), "rank, 1"),
        (lambda: theory.effective_dimension([[1]], rf.Gaussian(), reg=-1), "reg must be at least"),
        (lambda: theory.check_positive_semidefinite(rf.Gaussian(), np.empty((0, 1))), "no rows"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_large_decomposition_is_refused():
    with rf.config_context(max_memory=1e5), pytest.raises(MemoryError, match="random sample"):
        theory.mercer_spectrum(np.zeros((200, 1)), rf.Gaussian())
