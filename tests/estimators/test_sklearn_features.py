"""KernelFeatures."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelFeatures

KERNEL = rf.Gaussian.from_gamma(0.5)
_rng = np.random.default_rng(0)
X, QUERIES = _rng.normal(size=(120, 2)), _rng.normal(size=(9, 2))
Y = np.sin(2 * X[:, 0])
METHODS = ["pivoted", "kmeans", "uniform", "greedy"]


def test_the_same_centres_give_nystroems_features():
    peer = Nystroem(gamma=0.5, n_components=12, random_state=0).fit(X)
    ours = KernelFeatures(KERNEL, centers=peer.components_).fit(X)
    assert_allclose(ours.transform(QUERIES), peer.transform(QUERIES), atol=1e-8)
    assert_allclose(ours.normalization_, peer.normalization_, atol=1e-6)
    assert ours.component_indices_ is None
    assert ours.get_feature_names_out()[-1] == "kernelfeatures11"


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
def test_the_kernel_is_reproduced_at_the_centres(kernel):
    fitted = KernelFeatures(kernel, n_units=10).fit(X)
    products = fitted.transform(QUERIES) @ fitted.transform(fitted.components_).T
    assert_allclose(products, reference.gram(kernel, QUERIES, fitted.components_), atol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_centres_are_the_callers_rows_of_positive_weight(method):
    weight = np.arange(120) % 3
    fitted = KernelFeatures(n_units=10, centers=method).fit(X, Y, weight)
    assert_array_equal(fitted.components_, X[fitted.component_indices_])
    assert len(set(fitted.component_indices_)) == 10
    assert weight[fitted.component_indices_].all()


def test_ridge_on_the_features_is_an_n_unit_fit():
    pipeline = make_pipeline(KernelFeatures(KERNEL, n_units=15), Ridge(alpha=1.2)).fit(X, Y)
    centers = pipeline[0].components_
    model = rf.fit_units(
        X, Y, KERNEL, reg=1.2 / 120, centers=centers, move_centers=False, intercept=True
    )
    assert_allclose(pipeline.predict(QUERIES), model.predict(QUERIES), atol=1e-7)


@pytest.mark.parametrize("kind", [float, int, str])
def test_greedy_centres_follow_the_targets(kind):
    bump = KERNEL(X, X[[17]])[:, 0]
    y = bump if kind is float else (bump > 0.7).astype(kind)
    fitted = KernelFeatures(KERNEL, n_units=1, centers="greedy").fit(X, y)
    assert bump[fitted.component_indices_[0]] > 0.8


def test_the_default_width_is_from_the_variances():
    expected = rf.Gaussian.from_gamma(1 / X.var(axis=0).sum()).length_scale
    for A in (X, X + 1e6, sparse.csr_array(X)):
        assert KernelFeatures(n_units=2).fit(A).kernel_.length_scale == pytest.approx(expected)


def test_repeated_float32_centres():
    centers = np.tile(X[:5].astype(np.float32), (8, 1))
    many, few = (KernelFeatures(KERNEL, centers=c).fit_transform(X) for c in (centers, centers[:5]))
    assert_allclose(many @ many.T, few @ few.T, atol=1e-10)
    assert KernelFeatures(KERNEL, n_units=30).fit_transform(centers).shape == (40, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centers": "best"}, "centers must be one of"),
        ({"centers": "greedy"}, "requires y"),
        ({"centers": np.ones((2, 3))}, "centers has 3 features"),
        ({"n_units": 0}, "n_units"),
        ({"kernel": rf.CustomKernel(lambda A, B: -A @ B.T)}, "definite"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        KernelFeatures(**options).fit(X)
