"""What format version 4 added opens from the files and pickles in ``fixtures/v4``.

``python tests/model/test_version_4.py FOLDER`` recorded them. They are never made again.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rkhs_fast as rf
from rkhs_fast import sklearn
from rkhs_fast.interpolate import RBFInterpolator

FOLDER = Path(__file__).parents[1] / "fixtures" / "v4"
X = 3 * (np.arange(1, 301)[:, None] * [2**0.5, 3**0.5] % 1)
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * np.sin(1e3 * X[:, 1])
QUERIES = X[:7] + 0.05
TABLE = pd.DataFrame(
    {
        "size": np.where(np.arange(300) % 9 == 2, np.nan, X[:, 0]),
        "shop": [f"shop {int(10 * x)}" for x in X[:, 1]],
        "kind": ["a", "b", None] * 100,
        "day": pd.date_range("2024-01-01", periods=300, tz="UTC"),
    }
)
KERNEL, FEW = rf.Matern(nu=2.5), (X[:40], Y[:40])
FITS = {
    "local": lambda: rf.fit_local(X, np.c_[Y, -(Y**2)], KERNEL, reg=1e-4, cell_size=64),
    "local_gp": lambda: rf.fit_gp(X, Y, method="local", trend=1),
    "trend": lambda: rf.fit_exact(*FEW, KERNEL, reg=1e-4, trend=2),
    "spline_gp": lambda: rf.fit_gp(*FEW, rf.Polyharmonic(3)),
    "globe": lambda: rf.fit_exact(*FEW, rf.Spherical(rf.Multiquadric(0.02)), reg=1e-4),
    "units_gp": lambda: rf.fit_gp(*FEW, KERNEL, n_units=8, trend=1),
    "slopes_gp": lambda: rf.fit_gp(
        X[:9], Y[:9], gradients=np.c_[2 * np.cos(2 * X[:9, 0]), X[:9, 1] * 0 + 1]
    ),
    "local_regressor": lambda: sklearn.KernelRegressor(method="local").fit(X, Y),
    "table_regressor": lambda: sklearn.KernelRegressor().fit(TABLE, Y),
    "table_classifier": lambda: sklearn.KernelClassifier().fit(TABLE, Y > 1.5),
    "drop_in": lambda: sklearn.GaussianProcessRegressor(2 * KERNEL, alpha=0.01).fit(*FEW),
}
#: These have no `save`.
PICKLED = {
    "interpolator": lambda: RBFInterpolator(*FEW),
    "neighbours": lambda: RBFInterpolator(*FEW, neighbors=10),
}


def answers(name, fitted):
    queries = TABLE[:7] if name.startswith("table") else QUERIES
    if name in PICKLED:
        return fitted(queries)
    if name.endswith("classifier"):
        return fitted.predict_proba(queries)
    if name.endswith("gp"):
        return fitted.predict(queries), fitted.std(queries)
    if name.endswith("regressor"):
        return fitted.predict(queries), *fitted.predict_interval(queries)
    return fitted.predict(queries)


@pytest.mark.parametrize("name", FITS | PICKLED)
def test_it_opens_and_gives_its_old_answers(name):
    found = [pickle.loads((FOLDER / f"{name}.pickle").read_bytes())]
    if name in FITS:
        load = sklearn.load if hasattr(found[0], "fit") else rf.load
        found.append(load(FOLDER / f"{name}.npz"))
    with np.load(FOLDER / "answers.npz") as expected:
        for fitted in found:
            assert_allclose(answers(name, fitted), expected[name], rtol=1e-6, atol=1e-6)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    objects = {name: fit() for name, fit in (FITS | PICKLED).items()}
    for name, fitted in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(fitted))
        if name in FITS:
            fitted.save(folder / f"{name}.npz")
    np.savez(folder / "answers", **{name: answers(name, it) for name, it in objects.items()})
