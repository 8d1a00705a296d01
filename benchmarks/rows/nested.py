"""Nested kernels and vector-Jacobian products, on 40000 rows and 1024 centres of 8 features."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.gaussian_process import kernels as gp

import rkhs_fast as rf

from ..inputs import size, synthetic
from ..measure import Race
from .base import Row, agreement, at_least, slowdown, speedup

GAUSSIAN, MATERN = rf.Gaussian(2.0), rf.Matern(3.0, nu=2.5)
MATRIX = np.random.default_rng(0).normal(size=(8, 8)) / 8**0.5


@dataclass
class _Nested(Row):
    kernel: rf.Kernel

    def setup(self):
        self.X, self.y, self.Z, self.w = synthetic(size(40000, 200), size(1024, 32), 8)

    def matvec(self, kernel):
        return rf.matvec(kernel, self.X, self.Z, self.w)

    def ours(self):
        return self.matvec(self.kernel)


@dataclass
class Pair(_Nested):
    operation: np.ufunc

    def figures(self):
        parts = self.kernel.k1, self.kernel.k2
        race = Race(self.ours, *(partial(self.matvec, part) for part in parts))
        K = self.operation(*(part(self.X[:1000], self.Z) for part in parts))
        yield agreement(race.results[0][:1000], K @ self.w, 1e-11)
        ours, *each = race.seconds()
        yield slowdown("its parts together", ours, sum(each), 1.2)


class Mapped(_Nested):
    def figures(self):
        X, Z = self.X @ self.kernel.matrix, self.Z @ self.kernel.matrix
        race = Race(self.ours, partial(rf.matvec, self.kernel.kernel, X, Z, self.w))
        yield agreement(*race.results, 1e-11)
        yield slowdown("its inner kernel", *race.seconds(), 1.1)


class Vjp(_Nested):
    def ours(self):
        return rf.matvec_vjp(self.kernel, self.X, self.Z, self.w, self.y)

    def slope(self, directions, h=1e-6):
        """Of y'K w along these moves of X, Z, w and the parameters, by a central difference."""
        point = self.X, self.Z, self.w, self.kernel.parameters

        def value(step):
            *arrays, parameters = (a + step * v for a, v in zip(point, directions, strict=True))
            return self.y @ rf.matvec(self.kernel.with_parameters(parameters), *arrays)

        return (value(h) - value(-h)) / (2 * h)

    def figures(self):
        race, rng = Race(self.ours, partial(self.matvec, self.kernel)), np.random.default_rng(0)
        found = race.results[0]
        gradients = found.d_X, found.d_Z, found.d_W, found.d_parameters
        directions = [rng.normal(size=g.shape) for g in gradients]
        terms = [np.sum(g * v) for g, v in zip(gradients, directions, strict=True)]
        error = (sum(terms) - self.slope(directions)) / np.abs(terms).sum()
        yield agreement(error, 0.0, 1e-4, "relative difference from a finite difference")
        yield slowdown("matvec", *race.seconds(), 3)


@dataclass
class Gram(_Nested):
    peer: gp.Kernel
    #: scikit-learn's periodic kernel is ours only for one feature.
    d: int = 8

    def ours(self):
        return rf.gram(self.kernel, self.X[:, : self.d], self.Z[:, : self.d])

    def figures(self):
        race = Race(self.ours, lambda: self.peer(self.X[:, : self.d], self.Z[:, : self.d]))
        yield agreement(*race.results, 1e-11)
        yield speedup("gaussian_process.kernels", *race.seconds(), at_least(6))


ROWS = {
    "sum-matvec": Pair(GAUSSIAN + MATERN, np.add),
    "product-matvec": Pair(GAUSSIAN * MATERN, np.multiply),
    "transformed-matvec": Mapped(rf.Transformed(GAUSSIAN, MATRIX)),
    "vjp-gaussian": Vjp(GAUSSIAN),
    "vjp-sum": Vjp(2 * GAUSSIAN + MATERN),
    "vjp-product": Vjp(GAUSSIAN * MATERN),
    "vjp-transformed": Vjp(rf.Transformed(GAUSSIAN, MATRIX)),
    "vjp-periodic": Vjp(rf.Periodic(3.0, period=4.0)),
    "vjp-linear": Vjp(rf.Linear()),
    "vjp-l1": Vjp(rf.LaplacianL1(8.0)),
    "vjp-multiquadric": Vjp(rf.InverseMultiquadric(2.0)),
    "amplified-gram": Gram(2 * GAUSSIAN, 2 * gp.RBF(2.0)),
    "sum-gram": Gram(2 * GAUSSIAN + MATERN, 2 * gp.RBF(2.0) + gp.Matern(3.0, nu=2.5)),
    "product-gram": Gram(GAUSSIAN * (rf.Linear() + 1), gp.RBF(2.0) * gp.DotProduct(1.0)),
    "periodic-gram": Gram(rf.Periodic(period=2.0), gp.ExpSineSquared(1.0, 2.0), d=1),
}
