"""Train a small PyTorch network that ends in a kernel layer. It needs the torch extra.

The layer's centres, weights and length scales learn together with the features that feed it.
"""

import torch

import rkhs_fast as rf
from rkhs_fast.torch import matvec


class KernelLayer(torch.nn.Module):
    def __init__(self, kernel, centers):
        super().__init__()
        self.kernel = kernel
        self.centers = torch.nn.Parameter(centers)
        self.weights = torch.nn.Parameter(torch.zeros(len(centers)))
        self.shape = torch.nn.Parameter(torch.tensor(kernel.parameters))

    def forward(self, features):
        return matvec(self.kernel, features, self.centers, self.weights, self.shape)


torch.manual_seed(0)
X = torch.randn(6000, 10)
y = torch.sin(X[:, :5].sum(1) / 2) * torch.cos(X[:, 5:].sum(1) / 2) + 0.05 * torch.randn(len(X))
train, test = torch.arange(5000), torch.arange(5000, 6000)

body = torch.nn.Sequential(torch.nn.Linear(10, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
head = KernelLayer(rf.Matern([0.5] * 4, nu=2.5), body(X[:64]).detach())
network = torch.nn.Sequential(body, head)
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

for epoch in range(1, 31):
    for batch in train[torch.randperm(len(train))].split(250):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(X[batch]), y[batch]).backward()
        optimizer.step()
    if epoch % 10 == 0:
        error = (network(X[test]) - y[test]).square().mean().sqrt().item()
        print(f"epoch {epoch}: test RMSE {error:.3f}, where y's deviation is {y.std():.3f}")
print("learned kernel:", head.kernel.with_parameters(head.shape.detach()))
assert error < 0.2
