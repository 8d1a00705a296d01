"""Other libraries' n-unit models. Each function fits one and returns its `predict`."""

import numpy as np
from scipy.linalg import blas, cholesky, lapack, solve_triangular
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import rkhs_fast as rf

from .inputs import size, synthetic

ADAM_STEPS = size(100, 3)
MLP_RATES, _MLP_STEPS, _MLP_BATCH = (0.01, 0.03, 0.1), size(8000, 3), 512


def uniform_centers(X, n):
    return X[np.random.default_rng(0).choice(len(X), n, replace=False)]


def nystroem_ridge(X, y, centers, reg, **kernel):
    """scikit-learn's solution of the square-loss problem with these fixed centres."""
    features = Nystroem(n_components=centers.shape[0], random_state=0, **kernel).fit(centers)
    ridge = Ridge(reg * len(y), fit_intercept=False, solver="cholesky", copy_X=False)
    ridge.fit(features.transform(X), y)
    return lambda X_new: ridge.predict(features.transform(X_new))


def falkon(X, y, centers, reg, kernel, steps=20):
    """The method of Rudi, Carratino and Rosasco (2017), with K stored and scipy's BLAS alone."""
    m, n, Y = len(X), len(centers), y.reshape(len(y), -1)
    Kt, inner = rf.gram(kernel, X, centers).T, rf.gram(kernel, centers).T  # in Fortran's order
    inner.flat[:: n + 1] += 1e-13 * n
    T = cholesky(inner, overwrite_a=True, check_finite=False)
    outer = lapack.dlauum(T)[0] / n
    outer.flat[:: n + 1] += reg
    A = cholesky(outer, overwrite_a=True, check_finite=False)

    def solve(U, B, transposed=0):
        return solve_triangular(U, B, trans=transposed, check_finite=False)

    def times(B, transposed=0):
        if B.shape[1] == 1:
            return blas.dgemv(1.0, Kt, B[:, 0], trans=transposed)[:, None]
        return blas.dgemm(1.0, Kt, B, trans_a=transposed)

    residual = direction = solve(A, solve(T, times(Y) / m, 1), 1)
    beta, energy = np.zeros_like(residual), (residual**2).sum(axis=0)
    for _ in range(steps):
        v = solve(A, direction)
        image = solve(A, solve(T, times(times(solve(T, v), 1)) / m, 1) + reg * v, 1)
        length = energy / (direction * image).sum(axis=0)
        beta, residual = beta + length * direction, residual - length * image
        previous, energy = energy, (residual**2).sum(axis=0)
        direction = residual + energy / previous * direction
    weights = solve(T, solve(A, beta)).reshape(n, *y.shape[1:])
    return lambda X_new: rf.matvec(kernel, X_new, centers, weights)


def sgpr(X, y, centers, steps=ADAM_STEPS, scales=None):
    """GPyTorch's SGPR: an RBF kernel in float32, whose centres and scales Adam learns."""
    import gpytorch
    import torch

    def tensor(values):
        return torch.tensor(values, dtype=torch.float32)

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            rbf = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=scales))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.InducingPointKernel(
                rbf, tensor(centers), self.likelihood
            )

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    torch.manual_seed(0)
    X, y = tensor(X), tensor(y)
    model = Model().train()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        adam.zero_grad()
        (-evidence(model(X), y)).backward()
        adam.step()

    def predict(X_new):
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            return model.eval()(tensor(X_new)).mean.numpy()

    return predict


def mlp(X, y, parameters, rate):
    """Two hidden layers of SiLU in float32, as wide as that many parameters allow."""
    import torch

    torch.manual_seed(0)
    d, nn = X.shape[1], torch.nn
    width = int(np.roots([1, d + 3, 1 - parameters]).max())
    layers = nn.Linear(d, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1)
    network = nn.Sequential(*layers, nn.Flatten(0))
    X, y = (torch.tensor(values, dtype=torch.float32) for values in (X, y))
    adam = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, total_steps=_MLP_STEPS)
    for batch in torch.randint(len(X), (_MLP_STEPS, _MLP_BATCH)):
        adam.zero_grad()
        nn.functional.mse_loss(network(X[batch]), y[batch]).backward()
        adam.step()
        schedule.step()

    def predict(X_new):
        with torch.inference_mode():
            return network(torch.tensor(X_new, dtype=torch.float32)).numpy()

    return predict


def warm_up_sgpr():
    """Keeps PyTorch's imports and first calls out of a timing."""
    X, y, centers, _ = synthetic(50, 4, 2)
    sgpr(X, y, centers, steps=1)


def boosted_trees(X, y, count=400):
    """LightGBM with this many trees, and otherwise its defaults."""
    import lightgbm

    return lightgbm.LGBMRegressor(n_estimators=count, verbose=-1).fit(X, y)
