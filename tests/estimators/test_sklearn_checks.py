"""scikit-learn's checks of its estimator interface."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from rkhs_fast.sklearn import (
    KernelClassifier,
    KernelFeatures,
    KernelRegressor,
    KernelRidge,
    TableEncoder,
)

WEIGHT_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
}


def failures(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert {r["check_name"] for r in results if r["status"] != "skipped"} >= WEIGHT_CHECKS
    return {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(),
        KernelRidge(kernel="rbf"),
        KernelRegressor(),
        KernelClassifier(),
        KernelFeatures(),
        TableEncoder(),
    ],
    ids=repr,
)
def test_every_check_passes(estimator):
    assert not failures(estimator)


@pytest.mark.filterwarnings("ignore::rkhs_fast.AccuracyWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        # Centres are drawn at random, so they depend on the order of the rows.
        KernelFeatures(n_units=3),
        # Moving centres stop near a local minimum, at a point that rounding can change.
        pytest.param(KernelRegressor(n_units=3), marks=pytest.mark.slow),
        pytest.param(KernelClassifier(n_units=3), marks=pytest.mark.slow),
        # These solvers stop at a duality gap, which leaves more than the checks' 1e-7.
        pytest.param(KernelRegressor(loss="absolute"), marks=pytest.mark.slow),
        pytest.param(KernelClassifier(loss="hinge"), marks=pytest.mark.slow),
        pytest.param(KernelClassifier(loss="softmax"), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_only_weights_against_repeats_may_fail(estimator):
    assert failures(estimator).keys() <= WEIGHT_CHECKS
