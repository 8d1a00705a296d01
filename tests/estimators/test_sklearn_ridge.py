"""KernelRidge against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.gaussian_process.kernels import RationalQuadratic
from sklearn.model_selection import cross_val_predict
from sklearn.tests import test_kernel_ridge as theirs

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelRidge

# scikit-learn's own tests, which the fixture below points at our class.
globals().update({name: test for name, test in vars(theirs).items() if name.startswith("test_")})


@pytest.fixture(autouse=True)
def swapped(monkeypatch):
    monkeypatch.setattr(theirs, "KernelRidge", KernelRidge)


def overlap(a, b, power=1):
    return np.minimum(a, b).sum() ** power


_rng = np.random.default_rng(0)
X, QUERIES, Y = _rng.random((40, 4)), _rng.random((9, 4)), _rng.normal(size=(40, 3))
WEIGHT = _rng.integers(0, 4, 40) / 2
KERNELS = [
    {},
    {"kernel": "rbf"},
    {"kernel": "rbf", "gamma": 3.0},
    {"kernel": "rbf", "gamma": 0},
    {"kernel": "laplacian", "gamma": 0.7},
    {"kernel": "poly"},
    {"kernel": "polynomial", "degree": 2.0, "coef0": 0, "gamma": 2},
    {"kernel": "poly", "degree": 2.5},
    {"kernel": "sigmoid", "gamma": 0.05},
    {"kernel": "cosine"},
    {"kernel": "chi2", "gamma": 0.5},
    {"kernel": overlap, "kernel_params": {"power": 2}},
    {"kernel": RationalQuadratic(0.8)},
]


def assert_drop_in(params, X, y, queries=QUERIES, weight=None):
    ours = KernelRidge(**params).fit(X, y, weight)
    peer = kernel_ridge.KernelRidge(**params).fit(X, y, weight)
    for found, expected in [
        (ours.dual_coef_, peer.dual_coef_),
        (ours.predict(queries), peer.predict(queries)),
    ]:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        tolerance = 1e-8 if expected.dtype == float else 1e-3
        assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
    assert vars(peer).keys() <= vars(ours).keys()
    return ours


def test_their_tests_are_collected():
    assert "test_kernel_ridge_precomputed" in globals()
    assert KernelRidge().get_params() == kernel_ridge.KernelRidge().get_params()


@pytest.mark.parametrize("params", KERNELS, ids=lambda p: str(p.get("kernel", "linear"))[:17])
def test_kernels(params):
    assert_array_equal(assert_drop_in(params, X, Y[:, 0]).X_fit_, X)
    assert_drop_in(params | {"alpha": [0.3, 2.0, 0.3]}, X, Y, weight=WEIGHT)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "cosine"])
class TestInputs:
    def test_shapes(self, kernel):
        assert_drop_in({"kernel": kernel}, X, Y[:, :1])
        assert_drop_in({"kernel": kernel}, X[:1], Y[:1])
        assert_drop_in({"kernel": kernel, "alpha": np.array([2.0])}, X, Y[:, 0], weight=3.0)

    def test_repeated_rows(self, kernel):
        assert_drop_in({"kernel": kernel, "alpha": 1e-3}, X[np.arange(40) % 7], Y, weight=WEIGHT)

    def test_sparse(self, kernel):
        A = sparse.csr_matrix(X * (X > 0.4))
        assert_drop_in({"kernel": kernel}, A, Y, sparse.csc_array(QUERIES))
        assert_drop_in({"kernel": kernel}, A, Y)

    def test_float32(self, kernel):
        assert_drop_in({"kernel": kernel}, *(a.astype(np.float32) for a in (X, Y, QUERIES)))


def test_many_rows_of_low_rank(rng):
    assert_drop_in({"alpha": 0.1}, rng.normal(size=(900, 4)), rng.normal(size=900))


def test_precomputed_in_cross_validation():
    K = rf.Gaussian()(X)
    assert_drop_in({"kernel": "precomputed", "alpha": [1, 2, 3]}, K, Y, K[:5], WEIGHT)
    assert_allclose(
        cross_val_predict(KernelRidge(kernel="precomputed"), K, Y),
        cross_val_predict(KernelRidge(kernel=rf.Gaussian()), X, Y),
        atol=1e-9,
    )


def test_an_indefinite_matrix_warns_as_theirs_does():
    with pytest.warns(UserWarning, match="Singular matrix") as caught:
        assert_drop_in({"kernel": "additive_chi2", "alpha": 0.1}, X, Y)
    assert [warning.category for warning in caught] == [rf.AccuracyWarning, UserWarning]


@pytest.mark.parametrize(
    ("params", "A", "message"),
    [
        ({"alpha": -1}, X, "alpha"),
        ({"alpha": [1, -1, 1]}, X, "alpha must not be negative"),
        ({"alpha": [1, 2]}, X, "one per target, 3"),
        ({"kernel": "gauss"}, X, "'kernel' parameter"),
        ({"kernel": "precomputed"}, X, "square matrix"),
        ({"kernel": "precomputed"}, np.tri(40), r"not symmetric: K\[0, 1\]"),
        ({"kernel": lambda a, b: np.nan}, X, "kernel matrix must be finite"),
    ],
)
def test_bad_input(params, A, message):
    with pytest.raises(ValueError, match=message):
        KernelRidge(**params).fit(A, Y)
