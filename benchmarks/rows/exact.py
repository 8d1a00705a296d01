"""Exact square-loss models, with ``from_gamma(0.2)`` and reg 1e-6."""

from dataclasses import dataclass

import numpy as np
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import rkhs_fast as rf

from .. import datasets
from ..inputs import Split, real, size
from ..measure import Race, duration, resident, timed
from .base import Figure, Row, Target, about, against_dgemm, agreement, at_least, at_most, speedup

GAMMA, REG = 0.2, 1e-6
KERNEL = rf.Gaussian.from_gamma(GAMMA)


@dataclass
class _Exact(Row):
    rows: int | None = None
    dataset: str = "kin40k"
    unit = "test RMSE"

    def setup(self):
        self.data = real(self.dataset, self.rows)
        self.m = len(self.data.X)

    def fit(self, **options):
        return rf.fit_exact(self.data.X, self.data.y, KERNEL, reg=REG, **options)

    def ours(self):
        return self.fit()

    def score(self, model):
        return self.data.rmse(model.predict(self.data.X_test))

    def residual(self, weights, tolerance):
        """Of (K + reg m I) c = y by scikit-learn's kernel, where no peer can solve that."""
        X, y = self.data.X, self.data.y
        blocks = np.array_split(X, 1 + self.m**2 // 10**7)
        image = np.concatenate([rbf_kernel(block, X, gamma=GAMMA) @ weights for block in blocks])
        error = np.linalg.norm(image + REG * self.m * weights - y) / np.linalg.norm(y)
        return Figure("relative residual", error, at_most(tolerance), check=True)

    def weights(self, model):
        """One for each training row."""
        weights = np.zeros(self.m)
        weights[model.info.center_indices] = model.weights
        return weights

    def extra_memory(self, memory):
        share, details = memory.extra / (8 * self.m**2), f"{memory.extra / 1e9:.3g} GB"
        return Figure("extra memory / 8m^2 bytes", share, at_most(0.6), details=details)


class Default(_Exact):
    def theirs(self):
        return KernelRidge(REG * self.m, kernel="rbf", gamma=GAMMA).fit(self.data.X, self.data.y)

    def figures(self):
        race = Race(self.ours, self.theirs)
        yield agreement(*(model.predict(self.data.X_test) for model in race.results), 1e-7)
        yield speedup("KernelRidge", *race.seconds(), at_least(4), at_least(6))


class Cholesky(_Exact):
    def ours(self):
        return self.fit(solver="cholesky")

    def figures(self):
        timing, memory = resident(self.ours)
        yield self.residual(self.weights(timing.result), 1e-9)
        yield self.extra_memory(memory)
        yield Figure("test RMSE", self.score(timing.result), details=about(timing))


class Factorize(_Exact):
    """The float64 factorisation, which `fit_exact` avoids here. The time includes forming K."""

    unit = None

    def ours(self):
        return rf.factorize(self.data.X, KERNEL, noise=REG * self.m)

    def figures(self):
        (seconds, factor), memory = resident(self.ours)
        yield self.residual(factor.solve(self.data.y), 1e-9)
        yield self.extra_memory(memory)
        yield against_dgemm(
            seconds, self.m**3 / 3, "rate of m^3/3 flops / dgemm", at_least(0.85), at_least(0.9)
        )


class ConjugateGradients(_Exact):
    def ours(self):
        return self.fit(solver="cg", tol=1e-6)

    def figures(self):
        timing, memory = resident(self.ours)
        model, label = timing.result, "speed / m^3/3 flops at dgemm's rate"
        yield self.residual(self.weights(model), 1e-6)
        yield against_dgemm(timing.seconds, self.m**3 / 3, label, at_least(8), at_least(12))
        yield Figure("peak memory, GB", memory.peak / 1e9, Target("<", 1))
        error = round(self.score(model), 5)
        yield Figure("test RMSE", error, Target("=", 0.10515), details=about(timing))


@dataclass
class Rough(Row):
    """30000 elevations, with about the kernel and the noise that `fit_gp` learns from them."""

    nu: float
    length: float
    noise: float
    unit = "test RMSE in metres"

    def setup(self):
        self.data = Split(*datasets.elevations(size(30_000, 300)))

    def ours(self):
        (X, y, *_), kernel = self.data, rf.Matern(self.length, nu=self.nu)
        return rf.fit_exact(X, y, kernel, reg=self.noise / len(y), intercept=True)

    def score(self, model):
        return self.data.rmse(model.predict(self.data.X_test))

    def figures(self):
        timing, (X, y, *_) = timed(self.ours), self.data
        model, rows = timing.result, timing.result.info.center_indices[::20]
        nearby = Matern(self.length, nu=self.nu)(X[rows], model.centers)
        image = nearby @ model.weights + model.intercept + self.noise * model.weights[::20]
        yield agreement(image, y[rows], 1e-4, "largest residual of a sample")
        yield Figure(self.unit, self.score(model), details=about(timing))


class Largest(_Exact):
    long = True

    def figures(self):
        timing, memory = resident(self.ours)
        model = timing.result
        # At the optimum y - f(x) = reg m c. All the rows would take scikit-learn minutes.
        some = slice(None, None, 1 + len(model.weights) // 2000)
        indices = model.info.center_indices[some]
        _, group, copies = np.unique(self.data.X, axis=0, return_inverse=True, return_counts=True)
        indices = indices[copies[group.ravel()[indices]] == 1]  # repeated rows may be merged
        blocks = np.array_split(self.data.X[indices], 20)
        f = np.concatenate(
            [rbf_kernel(b, model.centers, gamma=GAMMA) @ model.weights for b in blocks]
        )
        image = f + REG * self.m * self.weights(model)[indices]
        yield agreement(image, self.data.y[indices], 1e-7, "largest residual of a sample")
        yield Figure("peak memory, GB", memory.peak / 1e9, Target("<", 4))
        yield Figure("test RMSE", self.score(model), details=about(timing))


class Path(_Exact):
    """Both sides score 30 values of reg, and fit the best."""

    regs = np.logspace(-9, -2, 30)

    def ours(self):
        self.path = rf.reg_path(self.data.X, self.data.y, KERNEL, self.regs)
        return self.path.model()

    def figures(self):
        timing = timed(self.ours)
        model, X, X_test = timing.result, self.data.X, self.data.X_test
        refit = KernelRidge(model.info.reg * self.m, kernel="rbf", gamma=GAMMA).fit(X, self.data.y)
        yield agreement(model.predict(X_test), refit.predict(X_test), 1e-6)
        details = f"{duration(timing.seconds)}, reg {model.info.reg:.2g}"
        yield Figure("test RMSE", self.score(model), details=details)


class PathHimalaya(Path):
    needs, long = "himalaya", True

    def setup(self):
        from himalaya.kernel_ridge import KernelRidgeCV

        super().setup()
        self.search = KernelRidgeCV(self.regs * self.m, "rbf", {"gamma": GAMMA}, cv=5)

    def figures(self):
        race = Race(self.ours, lambda: self.search.fit(self.data.X, self.data.y))
        # Five folds may choose another value than leave-one-out, so compare at theirs.
        reg, X_test = float(self.search.best_alphas_[0]) / self.m, self.data.X_test
        predictions = self.search.predict(X_test)
        yield agreement(self.path.model(reg).predict(X_test), predictions, 1e-6)
        yield speedup(
            "himalaya's 5-fold KernelRidgeCV", *race.seconds(), at_least(12), at_least(20)
        )
        details = f"himalaya: {self.data.rmse(predictions):.5g}"
        yield Figure("test RMSE", self.score(race.results[0]), details=details)


ROWS = {
    "exact-8000": Default(8000),
    "cholesky-16000": Cholesky(16000),
    "factorize-16000": Factorize(16000),
    "cg-25600": ConjugateGradients(),
    "rough-matern": Rough(1.5, 800, 1e-4),
    "rough-exponential": Rough(0.5, 5000, 1e-4),
    "path": Path(4000),
    "path-himalaya": PathHimalaya(4000),
    "exact-nycflights": Largest(dataset="nycflights"),
}
