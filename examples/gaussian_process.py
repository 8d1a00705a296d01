"""Build a Gaussian process on `factorize`, with your own optimizer, and check it against a peer."""

import numpy as np
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rkhs_fast as rf

rng = np.random.default_rng(0)
X, X_new = rng.uniform(-2, 2, size=(800, 3)), rng.uniform(-3, 3, size=(500, 3))
y = 2 * np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + X[:, 2] + 0.2 * rng.normal(size=len(X))
form = 1.0 * rf.Matern([1.0, 1.0, 1.0], nu=2.5)


def prior(logs):
    """The kernel and the noise, from the logarithms of three scales, an amplitude and the noise."""
    return form.with_parameters(logs[:-1]), np.exp(logs[-1])


def objective(logs):
    kernel, noise = prior(logs)
    found = rf.factorize(X, kernel, noise=noise).log_likelihood_and_grad(y)
    return -found.value, -np.append(found.d_parameters, noise * found.d_noise)


best = minimize(objective, np.zeros(5), jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * 5)
kernel, noise = prior(best.x)
print(f"log likelihood {-best.fun:.2f} after {best.nfev} evaluations, with noise {noise:.3f}")

M = rf.factorize(X, kernel, noise=noise)
ours = rf.matvec(kernel, X_new, X, M.solve(y)), np.sqrt(M.variance(X_new)), M.log_likelihood(y)

covariance = kernel.amplitude * kernels.Matern(kernel.kernel.length_scale, nu=2.5)
peer = GaussianProcessRegressor(covariance, alpha=noise, optimizer=None).fit(X, y)
theirs = *peer.predict(X_new, return_std=True), peer.log_marginal_likelihood_value_
for name, a, b in zip(["mean", "standard deviation", "likelihood"], ours, theirs, strict=True):
    print(f"the {name} differs from scikit-learn's by at most {np.abs(a - b).max():.1e}")
    np.testing.assert_allclose(a, b, atol=1e-7)
