"""Give GPyTorch a kernel whose products are ours, and compare it with GPyTorch's own.

It needs gpytorch, and Linux for the memory. An argument sets the number of rows.
"""

import resource
import sys
import time

import gpytorch
import torch
from linear_operator import LinearOperator

import rkhs_fast as rf
from rkhs_fast.torch import gram, matvec


class Products(LinearOperator):
    """K(X, Z), which is never stored. GPyTorch differentiates through `_matmul`."""

    def __init__(self, X, Z, parameters, kernel):
        super().__init__(X, Z, parameters, kernel=kernel)
        self.X, self.Z, self.parameters, self.kernel = X, Z, parameters, kernel

    def _size(self):
        return torch.Size([len(self.X), len(self.Z)])

    def _transpose_nonbatch(self):
        return Products(self.Z, self.X, self.parameters, self.kernel)

    def _matmul(self, W):
        return matvec(self.kernel, self.X, self.Z, W, self.parameters)

    def _get_indices(self, rows, columns):
        """The preconditioner reads a few rows or columns."""
        (rows, i), (columns, j) = (a.unique(return_inverse=True) for a in (rows, columns))
        return gram(self.kernel, self.X[rows], self.Z[columns], self.parameters)[i, j]

    def _diagonal(self):
        blocks = zip(self.X.split(128), self.Z.split(128), strict=True)
        return torch.cat([gram(self.kernel, x, z, self.parameters).diagonal() for x, z in blocks])


class OurKernel(gpytorch.kernels.Kernel):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.register_parameter("vector", torch.nn.Parameter(torch.tensor(kernel.parameters)))

    def forward(self, X, Z, diag=False, **_):
        K = Products(X, Z, self.vector, self.kernel)
        return K.diagonal() if diag else K


class Process(gpytorch.models.ExactGP):
    def __init__(self, X, y, kernel):
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(X)), self.kernel(X))


def step(kernel, X, y):
    """The log likelihood for each row, and its gradient in the noise."""
    torch.manual_seed(0)  # both sides estimate the determinant from the same random vectors
    process = Process(X, y, kernel)
    value = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)(process(X), y)
    value.backward()
    return value.item(), process.likelihood.raw_noise.grad.item()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
X = torch.randn(int(sys.argv[1]) if len(sys.argv) > 1 else 3000, 8)
y = torch.sin(X[:, 0]) * X[:, 1] + 0.1 * torch.randn(len(X))
ours = OurKernel(rf.Matern([3.0] * 8, nu=2.5))
theirs = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=8).initialize(lengthscale=3.0)

for kernel in ours, theirs:  # the first call imports much of PyTorch
    step(kernel, X[:900], y[:900])
    kernel.zero_grad()
before, values = peak(), []
for name, kernel in ("rkhs_fast", ours), ("GPyTorch", theirs):  # the peak never falls
    start = time.perf_counter()
    values.append(step(kernel, X, y))
    seconds = time.perf_counter() - start
    print(f"{name}: likelihood {values[-1][0]:.5f}, {seconds:.2f} s, {peak() - before:.0f} MB more")

# Our parameters are the length scales' logarithms; GPyTorch's go through a softplus.
d_logs = theirs.raw_lengthscale.grad * theirs.lengthscale / theirs.raw_lengthscale.sigmoid()
torch.testing.assert_close(*values, rtol=1e-3, atol=0)
torch.testing.assert_close(ours.vector.grad, d_logs[0], rtol=1e-2, atol=1e-4)
