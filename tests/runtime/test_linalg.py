"""Dense products, the blocked Cholesky, conjugate gradients and low-rank factors."""

import itertools

import numpy as np
import pytest
import reference
import scipy.linalg

import rkhs_fast as rf
from rkhs_fast._linalg import dense
from rkhs_fast._linalg.cg import conjugate_gradients
from rkhs_fast._linalg.cholesky import Triangle
from rkhs_fast._native import blas
from rkhs_fast._runtime.blas_limit import serial_blas
from rkhs_fast._solvers.pivoted_cholesky import PivotedCholesky, woodbury


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with serial_blas(), rf.config_context(n_threads=3):
        yield


def definite(rng, n):
    A = rng.normal(size=(n, 20))
    return A @ A.T + 5 * np.eye(n)


@pytest.mark.parametrize(
    ("m", "inner", "n"),
    [(1, 1, 1), (5, 3, 1), (1, 3, 5), (4, 0, 3), (0, 2, 3), (3, 0, 1), (1100, 200, 100),
     (100, 200, 1100), (30, 20000, 30)],
)  # fmt: skip
def test_matmul(rng, m, inner, n):
    A, B, C = (rng.normal(size=s) for s in [(m, inner), (inner, n), (m, n)])
    for first, second in itertools.product("CF", repeat=2):
        pair = np.array(A, order=first), np.array(B, order=second)
        result = dense.matmul(*pair, add_to=C.copy(), factor=-2.0)
        np.testing.assert_allclose(result, C - 2 * A @ B, atol=1e-10)


def test_blas_refuses_what_it_cannot_address():
    A = np.ones((6, 6))
    with pytest.raises(ValueError, match="strides"):
        blas.gemm(A[::2, ::2], A[:3, :3], np.empty((3, 3)))
    with pytest.raises(ValueError, match="cannot mix"):
        blas.gemm(A.astype(np.float32), A, A.copy())
    with pytest.raises(ValueError, match="cannot multiply"):
        blas.gemm(A, A[:3], A.copy())


@pytest.mark.parametrize(("m", "n"), [(3, 1), (9000, 5), (40, 1100)])
@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-9), ("f4", 2e-2)])
def test_add_squares_and_mirror(rng, simd, m, n, dtype, error):
    A, out = rng.normal(size=(m, n + 3)).astype(dtype)[:, :n], np.eye(n, dtype=dtype)
    dense.add_squares(A, out, -0.5)
    assert not np.triu(out, 1).any()
    expected = np.eye(n) - 0.5 * A.T.astype(float) @ A
    np.testing.assert_allclose(dense.mirror(out), expected, atol=error)


@pytest.mark.parametrize("n", [0, 1, 30, 250])
def test_eigh(rng, n):
    A = definite(rng, n)
    values, vectors = dense.eigh(A.copy())
    np.testing.assert_allclose(values, np.linalg.eigvalsh(A))
    np.testing.assert_allclose(A @ vectors, vectors * values, atol=1e-10)


@pytest.mark.parametrize("n", [1, 49, 640, 641, 769])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-11), (np.float32, 1e-3)])
def test_cholesky(rng, n, dtype, atol):
    A = definite(rng, n)
    L = np.linalg.cholesky(A)
    square = np.where(np.tri(n, dtype=bool), A, np.nan).astype(dtype)
    triangle = Triangle.of(square)
    assert triangle.factor()
    np.testing.assert_allclose(np.tril(square), L, atol=atol)
    np.testing.assert_allclose(triangle.diagonal(), L.diagonal(), atol=atol)
    for k in (1, 140):
        B = rng.normal(size=(n, k))
        expected = scipy.linalg.cho_solve((L, True), B)
        np.testing.assert_allclose(triangle.solve(1e60 * B) / 1e60, expected, atol=atol)


@pytest.mark.parametrize("row", [0, 300, 899])
@pytest.mark.parametrize("entry", [-1, np.nan])
def test_cholesky_reports_a_bad_pivot(rng, row, entry):
    A = definite(rng, 900)
    A[row, row] = entry
    assert not Triangle.of(A).factor()


def test_a_triangle_is_little_more_than_half_the_square():
    assert Triangle.entries(16000) < 0.54 * 16000**2
    assert Triangle.entries(900) == sum(band.size for band in Triangle.empty(900, "f").bands)


def test_conjugate_gradients_end_after_one_step_for_each_eigenvalue(rng):
    values = np.repeat([1.0, 3.0, 20.0], 5)[:, None]
    B = rng.normal(size=(15, 3)) * [1, 0, 1e6]
    steps = conjugate_gradients(lambda x: values * x, lambda r: r / 2, 0 * B, B)
    *_, second, third = itertools.islice(steps, 4)
    assert np.abs(second.residual[:, 0]).max() > 0.01
    np.testing.assert_allclose(second.residual, B - values * second.x)
    np.testing.assert_allclose(third.x, B / values)


class TestLowRank:
    @pytest.mark.parametrize("kernel", reference.KERNELS[:6], ids=reference.name_of)
    @pytest.mark.parametrize("greedy", [True, False])
    def test_is_the_nystrom_approximation_on_its_pivots(self, rng, kernel, greedy):
        X = rng.normal(size=(600, 4))
        factor = PivotedCholesky(kernel, X, 40).grow(None if greedy else rng, rank=7)
        first = factor.pivots.tolist()
        factor.grow(None if greedy else rng)
        assert (len(first), factor.rank, factor.pivots[:7].tolist()) == (7, 40, first)
        K_xc, L = reference.gram(kernel, X, X[factor.pivots]), factor.F[factor.pivots]
        np.testing.assert_array_equal(L, np.tril(L))
        np.testing.assert_allclose(factor.F @ L.T, K_xc, atol=1e-11)
        left = K_xc[factor.pivots[0], 0] - (factor.F**2).sum(axis=1)
        np.testing.assert_allclose(factor.residual, left, atol=1e-11)

    @pytest.mark.parametrize("greedy", [True, False])
    @pytest.mark.parametrize(
        ("kernel", "rank"), [(rf.Linear(), 3), (rf.Polynomial(degree=2), 10), (rf.Matern(), 25)]
    )
    def test_stops_at_the_rank(self, rng, greedy, kernel, rank):
        X = np.tile(rng.normal(size=(25, 3)), (30, 1))
        factor = PivotedCholesky(kernel, X, len(X)).grow(None if greedy else rng)
        assert (factor.rank, factor.exhausted) == (rank, True)
        F = factor.F[:25]
        np.testing.assert_allclose(F @ F.T, reference.gram(kernel, X[:25]), atol=1e-9)

    def test_stops_at_a_weighted_trace(self, rng):
        X, importance = rng.normal(size=(500, 2)), np.repeat([0.0, 10.0], 250)
        factor = PivotedCholesky(rf.Gaussian(), X, 500, importance).grow(rng, trace=1.0)
        assert 1e-6 < importance @ factor.residual <= 1
        assert factor.pivots.min() >= 250

    def test_a_zero_matrix(self):
        factor = PivotedCholesky(rf.Linear(), np.zeros((4, 2)), 4).grow(None)
        assert (factor.rank, factor.exhausted) == (0, True)

    @pytest.mark.parametrize("rank", [0, 1, 12])
    def test_woodbury(self, rng, rank):
        F, noise, B = rng.normal(size=(50, rank)), rng.uniform(0.1, 9, 50), rng.normal(size=(50, 2))
        expected = np.linalg.solve(F @ F.T + np.diag(noise), B)
        np.testing.assert_allclose(woodbury(F, noise)(B), expected, atol=1e-11)


@pytest.mark.parametrize("error", [1e-7, 1e-2, 10, np.nan])
def test_rough_products_never_spoil_conjugate_gradients(rng, error):
    A, B, exact = definite(rng, 200), rng.normal(size=(200, 2)), []
    A += np.diag(np.linspace(0, 300, 200))
    wrong = A + error * dense.mirror(rng.normal(size=A.shape))

    def apply(V):
        exact.append(V)
        return A @ V

    iterates = conjugate_gradients(apply, lambda R: R, 0 * B, B, lambda V: wrong @ V)
    last = next(at for at in itertools.islice(iterates, 200) if abs(at.residual).max() < 1e-10)
    np.testing.assert_allclose(A @ last.x, B, atol=1e-8)
    assert len(exact) <= 6 or error != 1e-7


def test_a_float32_factor_preconditions_as_well_as_a_float64_one(rng):
    X, noise = rng.normal(size=(900, 3)), 1e-3 * rng.uniform(0.5, 2, 900)
    M = reference.gram(rf.Gaussian(), X) + np.diag(noise)
    root, conditions = np.linalg.cholesky(M), []
    for dtype in map(np.dtype, "fd"):
        F = (
            PivotedCholesky(rf.Gaussian(), X, 200, 1 / noise, dtype)
            .grow(np.random.default_rng(0))
            .F
        )
        values = np.linalg.eigvalsh(root.T @ woodbury(F, noise)(root))
        assert values[0] > 0.5
        conditions.append(values[-1] / values[0])
    assert conditions[0] < 2 * conditions[1]


def test_a_triangle_that_grows_row_by_row_has_few_bands():
    L = Triangle.of(np.eye(20))
    for _ in range(140):
        L = L.extended(np.zeros((1, L.n)), Triangle.of(np.eye(1)))
    assert L.n == 160
    assert len(L.bands) <= 8


@pytest.mark.parametrize(("noise", "inverted"), [(0.05, True), (1e-11, False)])
def test_only_a_well_conditioned_block_is_inverted(rng, noise, inverted):
    L = Triangle.of(rf.gram(rf.Gaussian(2.0), rng.normal(size=(700, 3))) + noise * np.eye(700))
    assert L.factor()
    assert (0 in L.block_inverses()) == inverted
