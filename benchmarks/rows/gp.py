"""Gaussian processes with a Matérn 5/2, an amplitude, a scale per feature and noise."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm
from sklearn import gaussian_process
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rkhs_fast as rf
from rkhs_fast.sklearn import GaussianProcessRegressor

from .. import gp_rivals
from ..inputs import real, size, synthetic
from ..measure import Race, resident, timed
from .base import Figure, Row, agreement, at_least, at_most, speedup

NOISE = 0.05


def _relative(ours, theirs, tolerance, label):
    unit = np.abs(theirs).max()
    return agreement(ours / unit, theirs / unit, tolerance, f"relative difference in {label}")


@dataclass
class _Synthetic(Row):
    m: int
    d: int = 8

    def setup(self):
        self.X, self.y, self.X_new, _ = synthetic(size(self.m, 60), size(10000, 40), self.d)
        self.scales = np.linspace(0.7, 1.5, self.d) * self.d**0.5
        self.kernel = 1.0 * rf.Matern(self.scales, nu=2.5)

    def factorize(self):
        return rf.factorize(self.X, self.kernel, noise=NOISE)

    def sklearn(self):
        kernel = gp_rivals.sklearn_kernel(self.scales, NOISE)
        peer = gaussian_process.GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
        return peer.fit(self.X, self.y)


class _Likelihood(_Synthetic):
    """Each side forms K, factors it, and gives the value and the gradient as one vector."""

    def ours(self):
        found = self.factorize().log_likelihood_and_grad(self.y)
        return np.r_[found.value, found.d_parameters, NOISE * found.d_noise]


@dataclass
class Likelihood(_Likelihood):
    floor: float = 10
    aim: float = 15

    def figures(self):
        peer = self.sklearn()
        theta, order = peer.kernel_.theta, [0, *range(2, self.d + 2), 1, -1]
        race = Race(self.ours, lambda: peer.log_marginal_likelihood(theta, True, False))
        ours, theirs = race.results
        yield _relative(ours, np.hstack(theirs)[order], 1e-9, "the value and gradient")
        yield speedup("scikit-learn", *race.seconds(), at_least(self.floor), at_least(self.aim))


class LikelihoodMemory(_Likelihood):
    def figures(self):
        share = resident(self.ours)[1].extra / (8 * len(self.X) ** 2)
        yield Figure("extra memory / 8 m^2 bytes", share, at_most(2.2))


@dataclass
class Autodiff(_Likelihood):
    needs: str = "gpytorch"

    def figures(self):
        make = getattr(gp_rivals, f"{self.needs}_likelihood")
        race = Race(self.ours, make(self.X, self.y, self.scales, NOISE))
        yield _relative(*race.results, 1e-7, "the value and gradient")
        yield speedup(self.needs, *race.seconds(), at_least(2.5), at_least(4))


class Extension(_Synthetic):
    def setup(self):
        super().setup()
        self.factor, self.X = self.factorize(), np.r_[self.X, self.X_new[:1]]

    def ours(self):
        return self.factor.extended(self.X[-1:])

    def figures(self):
        race = Race(self.ours, self.factorize)
        yield agreement(*(M.covariance(self.X_new[:20]) for M in race.results), 1e-11)
        yield speedup("factorising again", *race.seconds(), at_least(10), at_least(30))


class Update(_Synthetic):
    def setup(self):
        super().setup()
        self.gp, self.X, self.y = self.fit(), np.r_[self.X, self.X_new[:1]], np.r_[self.y, 0.5]

    def fit(self):
        return rf.fit_gp(self.X, self.y, self.kernel, noise=NOISE, learn=False)

    def ours(self):
        return self.gp.updated(self.X[-1:], self.y[-1:])

    def figures(self):
        race = Race(self.ours, self.fit)
        yield agreement(*(gp.predict(self.X_new) for gp in race.results), 1e-10)
        yield speedup("fitting again", *race.seconds(), at_least(10), at_least(30))


class Deviations(_Synthetic):
    """Both sides give the mean too, since scikit-learn must."""

    def setup(self):
        super().setup()
        self.gp = rf.fit_gp(self.X, self.y, self.kernel, noise=NOISE, learn=False, intercept=False)

    def ours(self):
        return self.gp.predict(self.X_new), np.sqrt(self.gp.std(self.X_new) ** 2 + NOISE)

    def figures(self):
        memory, peer = resident(self.ours)[1], self.sklearn()
        race = Race(self.ours, lambda: peer.predict(self.X_new, return_std=True))
        yield agreement(*map(np.array, race.results), 1e-9)
        yield speedup("scikit-learn", *race.seconds(), at_least(1.3), at_least(2))
        yield Figure("extra memory, MB", memory.extra / 1e6)


class DropIn(Row):
    unit = "test RMSE"

    def setup(self):
        self.data = real("kin40k", 1000)

    def fit(self, estimator):
        kernel = gp_rivals.sklearn_kernel(np.ones(8), 1.0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # at a bound
            return estimator(kernel).fit(self.data.X, self.data.y)

    def ours(self):
        return self.fit(GaussianProcessRegressor)

    def score(self, gp):
        return self.data.rmse(gp.predict(self.data.X_test))

    def figures(self):
        race = Race(self.ours, lambda: self.fit(gaussian_process.GaussianProcessRegressor))
        values = [gp.log_marginal_likelihood_value_ for gp in race.results]
        yield _relative(*values, 1e-6, "the likelihood")
        yield speedup("scikit-learn", *race.seconds(), at_least(8), at_least(12))


class Variational(Row):
    """SGPR takes steps of Adam from parameters that suit a sample, which it gets at no charge.

    We are timed on the first of ever longer fits that passes its bound.
    """

    needs, long = "gpytorch", True
    n_units, steps = size(512, 16), size(25, 5)

    def setup(self):
        self.data = real("kin40k")

    def ours(self, max_iter=None):
        options = {"n_units": self.n_units, "intercept": False, "max_iter": max_iter}
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
            return rf.fit_gp(self.data.X, self.data.y, **options)

    def figures(self):
        X, y = self.data.X, self.data.y
        start = rf.fit_gp(X[:800], y[:800], noise=0.1, intercept=False)
        gp_rivals.sgpr(X[:100], y[:100], start, X[:10], 2)  # loads its code
        peer = timed(lambda: gp_rivals.sgpr(X, y, start, X[: self.n_units], self.steps))
        for max_iter in (6, 12, 24, 48):
            seconds, gp = timed(lambda max_iter=max_iter: self.ours(max_iter))
            if gp.log_likelihood >= peer.result:
                break
        yield _relative(gp.log_likelihood, gp_rivals.bound(X, y, gp), 1e-7, "the bound")
        details = f"{gp.log_likelihood:.6g} in {gp.model.info.n_iter} steps, and {peer.result:.6g}"
        lead = gp.log_likelihood - peer.result
        yield Figure("our bound - SGPR's", lead, at_least(0), details=details, check=True)
        yield speedup("GPyTorch's SGPR", seconds, peer.seconds, at_least(5), at_least(15))


@dataclass
class Intervals(Row):
    """Five splits in the data's own units. Only scikit-learn has X and y standardised."""

    dataset: str
    long = True

    def setup(self):
        self.splits = [real(self.dataset, seed=seed, raw=True) for seed in range(size(5, 1))]

    def ours(self):
        return [self._ours(*split[:3]) for split in self.splits]

    @staticmethod
    def _ours(X, y, X_test):
        gp = rf.fit_gp(X, y)
        return gp.predict(X_test), np.sqrt(gp.std(X_test) ** 2 + gp.noise)

    @staticmethod
    def _theirs(X, y, X_test):
        kernel = gp_rivals.sklearn_kernel(np.ones(X.shape[1]), 1.0)
        gp = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # at a bound
            return make_pipeline(StandardScaler(), gp).fit(X, y).predict(X_test, return_std=True)

    def scores(self, predictions):
        """The mean log density of the test targets, and the share within their 95% intervals."""
        y, (mean, std) = np.hstack([split.y_test for split in self.splits]), np.hstack(predictions)
        return norm.logpdf(y, mean, std).mean(), np.mean(np.abs(y - mean) < norm.ppf(0.975) * std)

    def figures(self):
        ours = timed(self.ours)
        theirs = timed(lambda: [self._theirs(*split[:3]) for split in self.splits])
        (density, cover), (their_density, their_cover) = map(self.scores, (ours[1], theirs[1]))
        details = f"{density:.4f} against {their_density:.4f}"
        lead = density - their_density
        yield Figure("test log density - scikit-learn's", lead, at_least(0), details=details)
        yield Figure(
            "share within 95% intervals", cover, details=f"scikit-learn: {their_cover:.3f}"
        )
        yield speedup("scikit-learn", ours.seconds, theirs.seconds)


ROWS = {
    **{f"likelihood-{m}": Likelihood(m) for m in (200, 1000, 4000)},
    "likelihood-26": Likelihood(1000, 26, floor=18, aim=30),
    "likelihood-memory": LikelihoodMemory(4000),
    **{
        f"{peer}-{m}": Autodiff(m, needs=peer)
        for peer in ("gpytorch", "tinygp")
        for m in (1000, 4000)
    },
    "gp-drop-in": DropIn(),
    "extended-2000": Extension(2000),
    "updated-2000": Update(2000),
    "std-2000": Deviations(2000),
    "gp-512": Variational(),
    **{f"intervals-{name}": Intervals(name) for name in ("concrete", "energy", "airfoil", "wine")},
}
