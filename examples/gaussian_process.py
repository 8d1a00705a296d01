"""Replace a Gaussian process's Gram matrix and solve, and check it against scikit-learn's."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rkhs_fast as rf


class GaussianProcess:
    """The covariance is signal K + noise I, which is signal (K + noise / signal I)."""

    def __init__(self, kernel, signal, noise):
        self.kernel, self.signal, self.noise = kernel, signal, noise

    def fit(self, X, y):
        self.factor_ = rf.factorize(X, self.kernel, noise=self.noise / self.signal)
        weights = self.factor_.solve(y)
        self.mean_ = rf.KernelModel(self.kernel, X, weights)
        logdet = self.factor_.logdet() + len(y) * np.log(2 * np.pi * self.signal)
        self.log_likelihood_ = -(y @ weights / self.signal + logdet) / 2
        return self

    def predict(self, X):
        """The posterior mean and standard deviation."""
        return self.mean_.predict(X), np.sqrt(self.signal * self.factor_.variance(X))


rng = np.random.default_rng(0)
X, X_new = rng.uniform(-2, 2, size=(1500, 3)), rng.uniform(-3, 3, size=(500, 3))
y = 2 * np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + X[:, 2] + 0.2 * rng.normal(size=len(X))
signal, noise = 4.0, 0.04

fits = [GaussianProcess(rf.Matern(s, nu=2.5), signal, noise).fit(X, y) for s in (1, 2, 4, 8)]
for process in fits:
    print(f"{process.kernel}: log marginal likelihood {process.log_likelihood_:9.2f}")
best = max(fits, key=lambda process: process.log_likelihood_)

covariance = signal * kernels.Matern(best.kernel.length_scale, nu=2.5)
peer = GaussianProcessRegressor(covariance, alpha=noise, optimizer=None).fit(X, y)
ours = *best.predict(X_new), best.log_likelihood_
theirs = *peer.predict(X_new, return_std=True), peer.log_marginal_likelihood_value_
for name, a, b in zip(["mean", "standard deviation", "likelihood"], ours, theirs, strict=True):
    print(f"the {name} differs from scikit-learn's by at most {np.abs(a - b).max():.1e}")
    np.testing.assert_allclose(a, b, atol=1e-7)
