"""The conversions from GPyTorch in docs/migrating.md. The page's own blocks check the others."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rkhs_fast as rf

pytestmark = pytest.mark.slow
_rng = np.random.default_rng(0)
X, QUERIES, Y = _rng.normal(size=(40, 2)), _rng.normal(size=(7, 2)), _rng.normal(size=40)
SIGNAL, NOISE, MEAN, SCALE = 2.5, 0.125, 0.75, [0.75, 1.5]


@pytest.fixture
def libraries():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gpytorch, torch = pytest.importorskip("gpytorch"), pytest.importorskip("torch")
    with torch.no_grad():
        yield gpytorch, torch


def test_kernels(libraries):
    gpytorch, torch = libraries
    kernels, scale = gpytorch.kernels, {"lengthscale": torch.tensor(SCALE)}
    for theirs, values, ours in [
        (kernels.RBFKernel(ard_num_dims=2), scale, rf.Gaussian(SCALE)),
        (kernels.MaternKernel(0.5, ard_num_dims=2), scale, rf.Matern(SCALE, nu=0.5)),
        (kernels.MaternKernel(ard_num_dims=2), scale, rf.Matern(SCALE, nu=2.5)),
        (
            kernels.RQKernel(),
            {"lengthscale": 1.5, "alpha": 0.75},
            rf.InverseMultiquadric(1.5 * np.sqrt(2 * 0.75), power=0.75),
        ),
        (kernels.PolynomialKernel(3), {"offset": 0.5}, rf.Polynomial(degree=3, offset=0.5)),
        (kernels.LinearKernel(), {"variance": 4.0}, rf.Linear(4.0**-0.5)),
    ]:
        K = theirs.double().initialize(**values)(torch.tensor(X), torch.tensor(QUERIES))
        assert_allclose(K.to_dense(), ours(X, QUERIES), atol=1e-7)


def process(gpytorch, torch, inducing=None):
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double().initialize(noise=NOISE)
    base = gpytorch.kernels.RBFKernel().double().initialize(lengthscale=1.5)
    kernel = gpytorch.kernels.ScaleKernel(base).double().initialize(outputscale=SIGNAL)
    if inducing is not None:
        kernel = gpytorch.kernels.InducingPointKernel(kernel, torch.tensor(inducing), likelihood)

    class Process(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(MEAN + 0 * x[:, 0], self.kernel(x))

    model = Process(torch.tensor(X), torch.tensor(Y), likelihood)
    model.kernel = kernel
    return model.eval()


def test_an_exact_process(libraries):
    gpytorch, torch = libraries
    posterior = process(gpytorch, torch)(torch.tensor(QUERIES))
    kernel = SIGNAL * rf.Gaussian(1.5)
    gp = rf.fit_gp(X, Y - MEAN, kernel, noise=NOISE, learn=False, intercept=False)
    assert_allclose(MEAN + gp.predict(QUERIES), posterior.mean, atol=1e-6)
    assert_allclose(gp.std(QUERIES) ** 2, posterior.variance, atol=1e-6)


def test_inducing_points(libraries):
    gpytorch, torch = libraries
    with gpytorch.settings.sgpr_diagonal_correction(False):
        posterior = process(gpytorch, torch, X[:6])(torch.tensor(QUERIES))
    model = rf.fit_units(
        X, Y - MEAN, SIGNAL * rf.Gaussian(1.5), reg=NOISE / 40, centers=X[:6], move_centers=False
    )
    assert_allclose(MEAN + model.predict(QUERIES), posterior.mean, atol=1e-6)
