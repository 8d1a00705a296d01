"""Target means do not give a row's own target away."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from rkhs_fast.sklearn import KernelClassifier, KernelRegressor, TableEncoder

TRAIN, TEST = slice(1200), slice(1200, None)


def table(rng, effect):
    """A number, and 400 levels whose effects have this deviation."""
    level, x = rng.integers(400, size=3200), rng.normal(size=3200)
    f = np.sin(x) + effect * rng.normal(size=400)[level]
    return pd.DataFrame({"x": x, "level": pd.Categorical(level)}), f


@pytest.mark.parametrize("effect", [0, 0.7])
@pytest.mark.parametrize("case", ["plain", "outputs", "weights", "copies"])
def test_intervals_hold(case, effect, rng):
    X, f = table(rng, effect)
    y = f[:, None] * [1, -9] + rng.normal(size=(3200, 2)) * [1, 9]
    y = y if case == "outputs" else y[:, 0]
    weight = rng.exponential(size=1200) if case == "weights" else None
    rows = np.r_[TRAIN].repeat(3) if case == "copies" else TRAIN
    named = X.iloc[rows].assign(id=lambda frame: [f"r{n}" for n in range(len(frame))])
    fitted, X = KernelRegressor().fit(named, y[rows], weight), X.assign(id="new")
    low, high = fitted.predict_interval(X[TEST], 0.9)
    assert_allclose(((low < y[TEST]) & (y[TEST] < high)).mean(axis=0), 0.9, atol=0.035)
    assert fitted.ignored_columns_ == (["id"] if effect else ["level", "id"])


@pytest.mark.parametrize("effect", [0, 1])
@pytest.mark.parametrize("k", [2, 6])
def test_probabilities_hold(k, effect, rng):
    X, f = table(rng, effect)
    y = np.digitize(f + rng.logistic(size=3200), np.linspace(-2, 2, k + 1)[1:-1])
    chances = KernelClassifier().fit(X[TRAIN], y[TRAIN]).predict_proba(X[TEST])
    expected = -(chances * np.log(chances)).sum(axis=1).mean()
    assert log_loss(y[TEST], chances) == pytest.approx(expected, rel=0.06)


def test_a_column_that_names_the_groups_does_not_flatter_new_groups(rng):
    group, x = np.arange(3200) // 20, rng.normal(size=3200)
    X = pd.DataFrame({"x": x, "patient": pd.Categorical(group)})
    y = np.sin(x) + rng.normal(size=160)[group] + 0.2 * rng.normal(size=3200)
    fitted = KernelRegressor().fit(X[TRAIN], y[TRAIN], groups=group[TRAIN])
    low, high = fitted.predict_interval(X[TEST], 0.9)
    assert ((low < y[TEST]) & (y[TEST] < high)).mean() > 0.8


def test_a_rows_own_target_hardly_moves_its_feature(rng):
    X, y = table(rng, 1)
    changed = y + 2 * (np.arange(3200) == 0)
    trained = [TableEncoder().fit_transform(X, each)[0, -1] for each in (y, changed)]
    applied = [TableEncoder().fit(X, each).transform(X)[0, -1] for each in (y, changed)]
    assert np.ptp(applied) > 0.05 and np.ptp(trained) < 0.2 * np.ptp(applied)


def test_rows_without_weight_count_for_nothing(rng):
    X, y = table(rng, 1)
    weight = np.arange(3200) < 1200
    spoilt = TableEncoder().fit(X, np.where(weight, y, 1e6), weight)
    assert_allclose(spoilt.transform(X), TableEncoder().fit(X[TRAIN], y[TRAIN]).transform(X))
