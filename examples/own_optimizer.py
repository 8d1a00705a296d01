"""Drive UnitObjective from scipy.optimize, inside another class's fit.

The class does something that fit_units does not offer: its weights may not be negative, so the
function that it learns is a sum of peaks.
"""

import numpy as np
from scipy import optimize

import rkhs_fast as rf


class PeakModel:
    def __init__(self, n_peaks, width):
        self.n_peaks, self.width = n_peaks, width

    def fit(self, X, y):
        n, d = self.n_peaks, X.shape[1]
        objective = rf.UnitObjective(X, y, rf.Gaussian(), reg=1e-6)  # validated once

        def unpack(theta):
            return theta[:n], theta[n:-1].reshape(n, d), np.exp(theta[-1])

        def value_and_grad(theta):
            weights, centers, width = unpack(theta)
            E = objective.value_and_grad(
                weights, centers, length_scale=width, wrt=("weights", "centers", "length_scale")
            )
            return E.value, np.r_[E.d_weights, E.d_centers.ravel(), width * E.d_length_scale]

        rows, left = [], y
        for _ in range(n):  # each peak starts at the highest point that the others leave
            rows.append(left.argmax())
            left = left - rf.matvec(rf.Gaussian(self.width), X, X[rows[-1:]], [left.max()])
        result = optimize.minimize(
            value_and_grad,
            np.r_[y[rows], X[rows].ravel(), np.log(self.width)],
            jac=True,
            method="L-BFGS-B",
            bounds=[(0, None)] * n + [(None, None)] * (n * d + 1),
        )
        weights, centers, width = unpack(result.x)
        self.model_ = rf.KernelModel(rf.Gaussian(width), centers, weights)
        return self

    def predict(self, X):
        return self.model_.predict(X)


rng = np.random.default_rng(0)
truth = rf.KernelModel(rf.Gaussian(0.6), [[-1.5, 0.0], [0.5, 1.0], [1.0, -1.0]], [1.0, 2.0, 3.0])
X = rng.uniform(-3, 3, size=(5000, 2))
y = truth.predict(X) + 0.1 * rng.normal(size=len(X))

peaks = PeakModel(n_peaks=3, width=1.0).fit(X, y)
for name, model in [("true", truth), ("found", peaks.model_)]:
    print(f"{name} peaks, of width {model.kernel.length_scale:.2f}")
    for j in np.argsort(model.weights):
        print(f"  height {model.weights[j]:.2f} at {model.centers[j].round(2)}")
error = np.abs(peaks.predict(X) - truth.predict(X)).max()
print(f"largest error: {error:.3f}")
assert error < 0.1
