"""Exact fits with rough kernels, which a sparse inverse factor preconditions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkhs_fast as rf


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (rf.Exponential([3e3, 5e3]), {}),
        (rf.Matern(200.0) + 0.01 * rf.Exponential(50.0), {"trend": 1}),
        (rf.Matern(200.0), {"sample_weight": np.arange(3000) % 4}),
    ],
)
def test_few_steps_reach_the_answer_of_a_factorisation(kernel, options, rng):
    X = 1000 * rng.random((3000, 2)) + [5e5, 5e6]
    X[:40] = X[41]
    y = np.sin(X / 30) + 0.1 * rng.normal(size=(3000, 2))
    found, expected = (
        rf.fit_exact(X, y, kernel, reg=1e-7, intercept=True, solver=solver, **options)
        for solver in ("cg", "cholesky")
    )
    assert found.info.converged
    assert found.info.n_iter < 25
    assert_allclose(found.predict(X + 1), expected.predict(X + 1), atol=1e-6)
