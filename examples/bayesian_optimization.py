"""Minimise a dear function in few calls, by adding each new value to a Gaussian process."""

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm, qmc

import rkhs_fast as rf

LOW, HIGH, LEAST = np.array([-5.0, 0.0]), np.array([10.0, 15.0]), 5 / (4 * np.pi)


def branin(X):
    a, b = X.T
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def expected_improvement(gp, X, best):
    """Its value and its gradient at each row."""
    gain, std = best - gp.predict(X), np.maximum(gp.std(X), 1e-12)
    chance, density = norm.cdf(gain / std), norm.pdf(gain / std)
    gradient = density[:, None] * gp.std_gradient(X) - chance[:, None] * gp.predict_gradient(X)
    return gain * chance + std * density, gradient


def next_point(gp, best, rng):
    """Climb the expected improvement from the best of some random points."""
    candidates = rng.uniform(LOW, HIGH, (2000, 2))
    values = expected_improvement(gp, candidates, best)[0]
    unit = values.max() or 1.0

    def fall(x):
        value, gradient = expected_improvement(gp, [x], best)
        return -value[0] / unit, -gradient[0] / unit

    return minimize(fall, candidates[values.argmax()], jac=True, bounds=np.c_[LOW, HIGH]).x


rng = np.random.default_rng(0)
X = qmc.scale(qmc.Halton(2, scramble=False).random(10), LOW, HIGH)
y = branin(X)

for step in range(30):
    if step % 10 == 0:  # learning the kernel takes many factorisations, and an update takes none
        gp = rf.fit_gp(X, y)
        print(f"{len(y)} calls: {y.min() - LEAST:.4f} above the minimum")
    chosen = next_point(gp, y.min(), rng)[None]
    value = branin(chosen)
    gp = gp.updated(chosen, value)
    X, y = np.r_[X, chosen], np.r_[y, value]

print(f"{len(y)} calls: {y.min() - LEAST:.4f} above the minimum, at {X[y.argmin()].round(2)}")
assert y.min() < LEAST + 0.01
