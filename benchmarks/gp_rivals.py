"""Other libraries' Gaussian processes, in float64, by default a Matérn 5/2 with ARD.

Parameters and gradients are in the logarithms of the scales, the amplitude and the noise.
"""

import numpy as np
from sklearn.gaussian_process import kernels


def sklearn_kernel(scales, noise):
    """Its theta has the amplitude first."""
    return 1.0 * kernels.Matern(scales, nu=2.5) + kernels.WhiteKernel(noise)


def _gpytorch(X, y, scales, noise, centers=None, amplitude=1.0):
    """A function that sets the gradient of minus the likelihood, and returns the likelihood."""
    import gpytorch
    import torch

    logarithm = {"transform": torch.exp, "inv_transform": torch.log}
    positive = gpytorch.constraints.Positive(**logarithm)
    X, y = torch.tensor(X), torch.tensor(y)
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive).double()
    matern = gpytorch.kernels.MaternKernel(
        2.5, ard_num_dims=len(scales), lengthscale_constraint=positive
    )
    scaled = gpytorch.kernels.ScaleKernel(matern, outputscale_constraint=positive).double()
    matern.lengthscale, scaled.outputscale = (
        torch.tensor(scales),
        torch.tensor(np.float64(amplitude)),
    )
    likelihood.noise = torch.tensor(noise, dtype=torch.float64)
    parameters = [matern.raw_lengthscale, scaled.raw_outputscale, likelihood.raw_noise]
    kernel = scaled
    if centers is not None:
        kernel = gpytorch.kernels.InducingPointKernel(scaled, torch.tensor(centers), likelihood)
        parameters.append(kernel.inducing_points)

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, likelihood)
            self.kernel = kernel

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), self.kernel(x))

    model = Model().train()
    mean_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def evaluate():
        model.zero_grad()
        # SGPR's fast route is Woodbury's identity, which is exact.
        with gpytorch.settings.fast_computations(False, centers is not None, False):
            (loss := -mean_likelihood(model(X), y)).backward()
        return -loss.item() * len(y)

    return evaluate, parameters


def gpytorch_likelihood(X, y, scales, noise):
    """By Cholesky. The result gives the value and the gradient as one vector."""
    evaluate, parameters = _gpytorch(X, y, scales, noise)
    return lambda: np.hstack([evaluate(), *(-len(y) * p.grad.numpy().ravel() for p in parameters)])


def tinygp_likelihood(X, y, scales, noise):
    """As `gpytorch_likelihood`, compiled before it is returned."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    import tinygp

    @jax.jit
    @jax.value_and_grad
    def likelihood(logs, X, y):
        *_, amplitude, noise = jnp.exp(logs)
        kernel = amplitude * tinygp.kernels.Matern52(distance=tinygp.kernels.L2Distance())
        return tinygp.GaussianProcess(kernel, X / jnp.exp(logs[:-2]), diag=noise).log_probability(y)

    arguments = [jnp.asarray(a) for a in (np.log([*scales, 1.0, noise]), X, y)]
    jax.block_until_ready(likelihood(*arguments))
    return lambda: np.hstack(likelihood(*arguments))


def _sgpr(X, y, gp, centers):
    """At the parameters of one of our processes."""
    scales = np.array(gp.kernel.kernel.length_scale)
    return _gpytorch(X, y, scales, gp.noise, centers, gp.kernel.amplitude)


def bound(X, y, gp):
    """Titsias's bound, as GPyTorch's SGPR computes it."""
    return _sgpr(X, y, gp, gp.model.centers)[0]()


def sgpr(X, y, start, centers, steps):
    """The best bound that GPyTorch's SGPR sees in so many steps of Adam."""
    import torch

    evaluate, parameters = _sgpr(X, y, start, centers)
    adam = torch.optim.Adam(parameters, lr=0.1)
    return max(adam.step(evaluate) for _ in range(steps))


def vecchia(X, y):
    """The predict of GPBoost's Vecchia model, with its default neighbours and a Matérn 3/2."""
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X, cov_function="matern", cov_fct_shape=1.5, gp_approx="vecchia"
    )
    model.fit(y - y.mean())
    return lambda rows: model.predict(gp_coords_pred=rows, predict_var=False)["mu"] + y.mean()
