"""Sparse rows cost what their entries do, however many features they have."""

import tracemalloc

import numpy as np
import pytest
import reference
from calls import diagonal
from numpy.testing import assert_allclose
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor, KernelRidge

_rng = np.random.default_rng(0)
DENSE = _rng.normal(size=(40, 12)) * (_rng.random((40, 12)) < 0.4)
DENSE[:20, 5] = DENSE[20:, 6] = 0  # each half has a feature that the other lacks
Y = np.sin(DENSE.sum(axis=1))
SIGNS = np.where(Y > 0, 1, -1)
GAUSSIAN, CUBIC = rf.Gaussian(2.0), rf.Polynomial(3.0)


def spread_out(d):
    """DENSE's columns among d: some side by side, some far apart, and the first and the last."""
    features = np.array([0, 1, 2, 3, 70, 71, 72, d // 3, d // 2, d // 2 + 1, d - 2, d - 1])
    X = sparse.csr_array(DENSE)
    return features, sparse.csr_array((X.data, features[X.indices], X.indptr), (len(DENSE), d))


def certified(X, model, y=Y):
    return np.append(model.predict(X), rf.certify(model, X, y).excess)


def units(X, **options):
    return certified(X, rf.fit_units(X, Y, GAUSSIAN, reg=1e-2, n_units=6, **options))


def reloaded(X):
    rf.fit_exact(X, Y, CUBIC, reg=1e-2).save("model.npz")
    return rf.load("model.npz").predict(X)


CALLS = {
    "matvec": lambda X: rf.matvec(CUBIC, X, X[:20], Y[:20]),
    "exact": lambda X: certified(X, rf.fit_exact(X, Y, CUBIC, reg=1e-2)),
    "cg": lambda X: rf.fit_exact(X, Y, GAUSSIAN, reg=1e-2, solver="cg").predict(X),
    "hinge": lambda X: certified(X, rf.fit_exact(X, SIGNS, CUBIC, reg=1e-2, loss="hinge"), SIGNS),
    "units": units,
    "pivoted": lambda X: units(X, centers="pivoted", loss="absolute"),
    "compress": lambda X: rf.compress(rf.KernelModel(GAUSSIAN, X, Y), 5).predict(X),
    "factorize": lambda X: rf.factorize(X[:20], CUBIC, noise=0.1).variance(X),
    "saved": reloaded,
    "regressor": lambda X: KernelRegressor().fit(X, Y).predict(X),
    "pairs": lambda X: KernelClassifier(loss="hinge").fit(X, np.rint(Y)).decision_function(X),
    "ridge": lambda X: KernelRidge().fit(X, Y).predict(X),
    "stored": lambda X: KernelRidge(kernel="cosine").fit(X, Y).predict(X),
    "features": lambda X: np.sort(KernelFeatures(n_units=6).fit_transform(X)),
}


@pytest.mark.parametrize("d", [2**30, 2**50])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_unused_features_change_nothing(call, d, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = call(sparse.csr_array(DENSE))
    tracemalloc.start()
    try:
        found, peak = call(spread_out(d)[1]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2e7
    assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("kernel", [GAUSSIAN, CUBIC, rf.LaplacianL1(3.0)], ids=reference.name_of)
def test_gram(kernel):
    X = spread_out(2**50)[1]
    assert_allclose(kernel(X), reference.gram(kernel, DENSE), atol=1e-12)
    assert_allclose(kernel(X, X[:20]), reference.gram(kernel, DENSE, DENSE[:20]), atol=1e-12)
    origin = sparse.csr_array((1, X.shape[1]))
    assert_allclose(kernel(X, origin), reference.gram(kernel, DENSE, 0 * DENSE[:1]), atol=1e-12)


@pytest.mark.parametrize("family", [rf.Gaussian, rf.Polynomial, rf.LaplacianL1])
def test_each_feature_keeps_its_own_scale(family, rng):
    (features, X), scale = spread_out(5000), rng.uniform(1, 4, 5000)
    expected = reference.gram(family(scale[features]), DENSE)
    assert_allclose(family(scale)(X, X[:20]), expected[:, :20], atol=1e-12)
    assert_allclose(diagonal(family(scale), X), expected.diagonal())


def test_the_default_gamma_counts_unused_features():
    found = KernelRidge(kernel="sigmoid").fit(X := spread_out(5000)[1], Y).predict(X[:9])
    K = np.tanh(DENSE @ DENSE.T / 5000 + 1)
    assert_allclose(found, K[:9] @ np.linalg.solve(K + np.eye(40), Y))
