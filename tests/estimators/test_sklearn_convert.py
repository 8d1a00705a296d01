"""from_estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, NuSVC, NuSVR

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelRegressor, from_estimator
from rkhs_fast.sklearn import KernelRidge as OurRidge

_rng = np.random.default_rng(0)
X, QUERIES = _rng.normal(size=(60, 3)), _rng.normal(size=(9, 3))
Y = np.where(X[:, 0] * X[:, 1] + X[:, 2] > 0.3, 1.0, -1.0)
WEIGHT = _rng.integers(0, 4, 60).astype(float)
KERNELS = [
    {"kernel": "rbf"},
    {"kernel": "rbf", "gamma": 0.8},
    {"kernel": "linear"},
    {"kernel": "poly", "degree": 2, "coef0": 1.5},
]


def values(estimator):
    return getattr(estimator, "decision_function", estimator.predict)(QUERIES)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("params", KERNELS, ids=str)
@pytest.mark.parametrize("kind", [SVC, NuSVC, SVR, NuSVR, KernelRidge])
def test_the_function_is_the_same(kind, params, container):
    fitted = kind(**params).fit(container(X), Y)
    assert_allclose(from_estimator(fitted).predict(QUERIES), values(fitted), atol=1e-10)


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(kernel=rf.Matern(2.0)),
        SVR(kernel=lambda A, B: A @ B.T),
        SVR(epsilon=9),  # no support vectors
        KernelRidge(kernel="laplacian"),
        KernelRidge(kernel="cosine"),
        KernelRidge(kernel=lambda a, b, c: a @ b + c, kernel_params={"c": 2}),
        KernelRegressor(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_other_kernels(estimator):
    fitted = clone(estimator).fit(X, Y)
    assert_allclose(from_estimator(fitted).predict(QUERIES), values(fitted), atol=1e-10)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "estimator",
    [SVC(C=3, tol=1e-8), SVR(C=3, tol=1e-8), KernelRidge(0.3), OurRidge(0.3, kernel="cosine")],
    ids=repr,
)
def test_the_model_is_optimal_for_the_problem_in_its_info(estimator, weight):
    model = from_estimator(clone(estimator).fit(X, Y, weight), sample_weight=weight)
    proof = rf.certify(model, X, Y, sample_weight=weight, effort="high")
    assert proof.excess < 1e-4 * proof.objective
    small = rf.compress(model, 2)
    assert rf.certify(small, X, Y, sample_weight=weight).lower_bound <= proof.objective


def test_an_unknown_problem_is_not_stated():
    assert from_estimator(NuSVC().fit(X, Y)).info is None
    assert from_estimator(SVC(class_weight={1: 3}).fit(X, Y)).info is None
    assert from_estimator(KernelRidge([1, 2]).fit(X, X[:, :2])).info is None


def test_refusals():
    with pytest.raises(NotFittedError):
        from_estimator(SVC())
    with pytest.raises(TypeError, match="pass the last step"):
        from_estimator(make_pipeline(SVC()).fit(X, Y))
    with pytest.raises(ValueError, match="two classes, but it has 3"):
        from_estimator(SVC().fit(X, np.arange(60) % 3))
    with pytest.raises(ValueError, match="not a positive definite kernel"):
        from_estimator(SVC(kernel="sigmoid").fit(X, Y))
    with pytest.raises(ValueError, match="precomputed"):
        from_estimator(SVC(kernel="precomputed").fit(X @ X.T, Y))
