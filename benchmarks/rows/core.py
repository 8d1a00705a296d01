"""Gram matrices, products and the objective's gradient, on 40000 rows and 1024 centres."""

import os
from dataclasses import dataclass

import numpy as np
from joblib import cpu_count
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

import rkhs_fast as rf

from ..inputs import size, synthetic
from ..measure import Race
from .base import Row, Target, against_dgemm, agreement, at_least, speedup


@dataclass
class _Block(Row):
    d: int
    target: Target | None = None
    aim: Target | None = None

    def setup(self):
        self.X, self.y, self.Z, self.w = synthetic(size(40000, 200), size(1024, 32), self.d)
        self.gamma = 1 / self.d
        self.kernel = rf.Gaussian.from_gamma(self.gamma)

    def rbf_kernel(self):
        return rbf_kernel(self.X, self.Z, gamma=self.gamma)


class Gram(_Block):
    def ours(self):
        return rf.gram(self.kernel, self.X, self.Z)

    def threaded(self):
        """rbf_kernel uses all cores only in its matrix product; this shares out the rest too."""
        return pairwise_kernels(self.X, self.Z, "rbf", gamma=self.gamma, n_jobs=cpu_count())

    def figures(self):
        race = Race(self.ours, self.rbf_kernel, self.threaded)
        yield agreement(*race.results[:2], 1e-12)
        ours, theirs, threaded = race.seconds()
        yield speedup("rbf_kernel", ours, theirs, self.target, self.aim)
        yield speedup("pairwise_kernels(n_jobs=all)", ours, threaded)


class Matvec(_Block):
    peer = "rbf_kernel @ w"

    def ours(self):
        return rf.matvec(self.kernel, self.X, self.Z, self.w)

    def theirs(self):
        return self.rbf_kernel() @ self.w

    def figures(self):
        race = Race(self.ours, self.theirs)
        yield agreement(*race.results, 1e-11)
        yield speedup(self.peer, *race.seconds(), self.target)


class MatvecKeops(Matvec):
    needs = peer = "pykeops"

    def setup(self):
        os.environ.update(PYKEOPS_VERBOSE="0", KEOPS_VERBOSE="0")
        from pykeops.numpy import Genred

        super().setup()
        variables = [f"x = Vi({self.d})", f"z = Vj({self.d})", "w = Vj(1)", "g = Pm(1)"]
        self.reduction = Genred("Exp(-g * SqDist(x, z)) * w", variables, axis=1)
        self.theirs()  # compiles the formula

    def theirs(self):
        gamma = np.array([self.gamma])
        return self.reduction(self.X, self.Z, self.w[:, None], gamma, backend="CPU")[:, 0]


class Gradient(_Block):
    reg = 1e-6

    def setup(self):
        super().setup()
        self.objective = rf.UnitObjective(self.X, self.y, self.kernel, reg=self.reg)

    def ours(self):
        result = self.objective.value_and_grad(self.w, self.Z)
        return result.value, result.d_weights, result.d_centers

    def numpy(self):
        """With one m x n matrix, which two products read."""
        X, Z, w = self.X, self.Z, self.w
        K, inner = self.rbf_kernel(), rbf_kernel(Z, gamma=self.gamma)
        residual = K @ w - self.y
        slopes, pull = 2 * residual / len(X), 2 * self.reg * w
        sums = np.column_stack([slopes, slopes[:, None] * X]).T @ K
        sums += np.column_stack([pull, pull[:, None] * Z]).T @ inner
        value = residual @ residual / len(X) + self.reg * w @ inner @ w
        return value, sums[0], 2 * self.gamma * w[:, None] * (sums[1:].T - sums[0][:, None] * Z)

    def agreement(self, ours, theirs):
        errors = [np.max(abs(a - b)) / np.max(abs(b)) for a, b in zip(ours, theirs, strict=True)]
        return agreement(np.max(errors), 0.0, 1e-10, "largest relative difference")

    def figures(self):
        race = Race(self.ours, self.numpy)
        yield self.agreement(*race.results)
        yield speedup("NumPy", *race.seconds(), self.target, self.aim)


class GradientRate(Gradient):
    def figures(self):
        flops = 4 * len(self.X) * len(self.Z) * self.d
        race = Race(self.ours)
        yield self.agreement(*race.results, self.numpy())
        yield against_dgemm(*race.seconds(), flops, "rate of 4mnd flops / dgemm", self.target)


class Float32Gram(_Block):
    def setup(self):
        super().setup()
        self.single = [a.astype(np.float32) for a in (self.X, self.Z, self.w)]
        self.double = [a.astype(np.float64) for a in self.single]

    def call(self, X, Z, w):
        return rf.gram(self.kernel, X, Z)

    def ours(self):
        return self.call(*self.single)

    def figures(self):
        race = Race(self.ours, lambda: self.call(*self.double))
        yield agreement(*race.results, 1e-5)
        yield speedup("our float64", *race.seconds(), aim=at_least(1.8))


class Float32Matvec(Float32Gram):
    def call(self, X, Z, w):
        return rf.matvec(self.kernel, X, Z, w)


ROWS = {
    "gram-8": Gram(8, at_least(7), at_least(10)),
    "gram-64": Gram(64, at_least(3.5)),
    "gram-256": Gram(256, at_least(2)),
    "matvec-8": Matvec(8, at_least(9)),
    "matvec-keops": MatvecKeops(8, at_least(7)),
    "gradient-8": Gradient(8, at_least(10), at_least(15)),
    "gradient-256": GradientRate(256, at_least(0.85)),
    **{f"float32-gram-{d}": Float32Gram(d) for d in (8, 64, 256)},
    "float32-matvec-8": Float32Matvec(8),
}
