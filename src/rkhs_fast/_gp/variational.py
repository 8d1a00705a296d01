"""The sparse variational Gaussian process of Titsias (2009), computed from sums over the rows.

Its inducing points are the n centres Z, and its evidence is a lower bound on the log likelihood.
With K(Z, Z) = L L', a row has the features phi = L^-1 K(Z, x), and the noise `noise` / w. The
function is phi' beta + b, where beta has a standard normal prior. The bound is the likelihood of
that linear model, less half the sum of (K(x, x) - |phi|^2) / noise.

An update may add centres, as in the streaming sparse Gaussian processes of Bui, Nguyen and Turner
(2017). The old rows are gone by then, so the new features are taken to be zero on them. Their true
squares sum to no more than the variance that the old centres left unexplained there.
"""

import sys
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from .._data import Problem, Rows, Source, Trend
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import KernelModel
from .._native import blas
from .._native.types import Array, Points
from .._runtime import memory, threads
from .._runtime.arrays import FLOAT64, stack
from .._runtime.deferred import cached_property
from .._solvers.weights.normal_equations import Expansion, row_equations
from ..kernels import Kernel
from ..kernels._columns import Columns
from ..kernels._gram import diagonal_gradient
from ..losses import Square
from .factorization import posterior_covariance
from .posterior import NUGGET, EvidenceGradient, FieldReader, Posterior, PosteriorMean

#: Plain sums, of K(Z, x) itself, take half the time of sums of features. They are used while their
#: rounding moves the bound by less than this for each row.
_MAX_PLAIN_ERROR = 1e-7
#: Plain sums also need the mean of K's diagonal to be within this factor of 1.
_PLAIN_RANGE = 1e100
#: The gradient's pass stores this many rows at a time, enough for gemm to run at full speed.
_GRADIENT_ROWS = 384
_PARAMETERS_AND_CENTERS = ("parameters", "centers")

#: A new row becomes a centre if its unexplained variance is this many times the old rows' mean.
_UNUSUAL_VARIANCE_RATIO = 4.0
#: A leverage is high beyond this many times n / m, which is about the old rows' mean leverage.
_HIGH_LEVERAGE = 2.0
#: An unexplained variance below this share of a row's noise never calls for a centre.
_NEGLIGIBLE = 0.01
#: New centres are chosen among this many rows at a time.
_POOL_ROWS = 512
#: An update holds this many n x n matrices at once.
_UPDATE_MATRICES = 6


class FeatureSums(NamedTuple):
    """Sums over the rows, where a = (phi, 1, any monomials) and y has its offset subtracted.

    The sums of two sets of rows add up to those of their union. The fields' names appear in saved
    files.
    """

    squares: Array  # the sum of w a a'
    targets: Array  # the sum of w a y'
    energies: Array  # the sum of w y^2
    height: float  # the sum of w K(x, x), which is the weighted trace of K
    logs: float  # the sum of log w
    m: int

    def padded(self, n: int, count: int) -> "FeatureSums":
        """The sums with `count` more features after the first n. They are zero on these rows."""
        places = [n] * count
        squares = np.insert(np.insert(self.squares, places, 0, axis=0), places, 0, axis=1)
        return self._replace(squares=squares, targets=np.insert(self.targets, places, 0, axis=0))


@dataclass(eq=False)
class VariationalPosterior(Posterior):
    """The approximate posterior on n centres, which needs only the `sums` of its rows.

    Only the gradient needs `rows`, the rows that were summed, and `plain`, which says whether they
    were summed as K(Z, x) and not as features.
    """

    kernel: Kernel
    centers: Points
    L: Array
    sums: FeatureSums
    offset: Array
    noise: float
    trend: Trend
    rows: Source | None = None
    plain: bool = False

    def __post_init__(self) -> None:
        self.m = self.sums.m

    @cached_property
    def whitening(self) -> tuple[Columns, Triangle]:
        return self.kernel._columns(self.centers), Triangle.of(self.L)

    @cached_property
    def _R(self) -> Array:
        """The Cholesky factor of the precision of beta, and of b if there is one."""
        n = len(self.L)
        precision = self.sums.squares[: n + self.trend.size, : n + self.trend.size]
        precision = precision / self.noise
        precision[range(n), range(n)] += 1
        return _factor(precision, "the noise is too small for an approximation by n_units")

    @cached_property
    def _solved(self) -> tuple[Array, Array]:
        """The mean of beta and b, with a row for each output, and `PosteriorMean.squares`."""
        R, noise = Triangle.of(self._R), self.noise
        c = R.solve_rows(np.array(self.sums.targets[: R.n].T / noise, order="C"))
        squares = np.maximum(self.sums.energies / noise - dense.row_dots(c, c), 0)
        return R.solve_rows(c, transposed=True), squares

    @cached_property
    def fit(self) -> PosteriorMean:
        (beta, squares), n = self._solved, len(self.L)
        weights = self.whitening[1].solve_rows(beta[:, :n].copy(), transposed=True)
        coefficients = np.vstack(
            [self.offset + self.trend.intercept(beta[:, n:].T), beta[:, n + 1 :].T]
        )
        return PosteriorMean(np.ascontiguousarray(weights.T), coefficients, squares)

    def checked(self, asked: Array, tolerance: float) -> tuple[Self, Array, float]:
        beta, n = self._solved[0].T, len(self.L)
        squares = self.sums.squares[: len(beta), : len(beta)]
        residual = dense.matmul(squares, beta) - self.sums.targets[: len(beta)]
        residual[:n] += self.noise * beta[:n]
        diagonal = squares.diagonal() + self.noise * (np.arange(len(beta)) < n)
        sizes = np.outer(np.sqrt(diagonal), np.sqrt(self.sums.energies))  # bounds on the targets
        return self, asked, float((np.abs(residual) / np.where(sizes > 0, sizes, 1)).max())

    def correction(self, X: Points, features: Array) -> Array:
        return Triangle.of(self._R).solve_rows(np.hstack([features, self.trend.basis(X)]))

    def correction_slopes(self, D: Array) -> tuple[Array, Array]:
        both = Triangle.of(self._R).solve_rows(D.copy(), transposed=True)
        return both[:, : len(self.L)], both[:, len(self.L) :]

    def _trace_term(self) -> float:
        """The sum of the variances that the centres do not explain, divided by the noise."""
        explained = float(self.sums.squares.diagonal()[: len(self.L)].sum())
        return max(self.sums.height - explained, 0.0) / self.noise

    def complexity(self) -> float:
        n, lost = len(self.L), self.trend.lost
        logdet = 2 * np.log(self._R.diagonal()[: n + lost]).sum() + self.m * np.log(self.noise)
        logdet -= np.linalg.slogdet(self.sums.squares[n:, n:])[1] if lost else 0
        return float(logdet - self.sums.logs + self._trace_term())

    def slopes(self, variances: Array, wrt: Container[str]) -> EvidenceGradient:
        n, k, noise = len(self.L), int(np.isfinite(variances).sum()), self.noise
        beta, squares = self._solved
        root = _inverse(self._R[:n, :n])
        explained = np.eye(n) - dense.matmul(root.T, root)  # I - B^-1
        misfit = ((squares - dense.row_dots(beta[:, :n], beta[:, :n])) / variances).sum()
        d_noise = np.asarray(
            (misfit - k * (self.m - explained.trace() - self._trace_term())) / 2 / noise
        )
        if "centers" not in wrt:  # centres are learned whenever the kernel has gradients
            return EvidenceGradient(np.zeros(0), d_noise)
        assert self.rows is not None
        W, fit, roots = _inverse(self.L), self.fit, np.sqrt(variances)
        a, right = fit.weights / roots, dense.matmul(explained, W, factor=k)
        through = dense.matmul(W.T, right) if self.plain else right
        adjoint = _Adjoint(None if self.plain else self.whitening[1], through, fit, variances)
        of_rows = self.rows.sum(_row_gradients, self.kernel, self.centers, adjoint, self.m / noise)
        dense.matmul(self.sums.squares[:n, :n], W, add_to=right, factor=-k / noise)
        G = dense.matmul(a, a.T, add_to=dense.matmul(W.T, right, factor=0.5), factor=-0.5)
        G = (G + G.T) / 2
        G[range(n), range(n)] += NUGGET * G.trace() / n
        of_centers = self.whitening[0].contract(self.centers, G, _PARAMETERS_AND_CENTERS)
        d_parameters = of_rows[0] + of_centers.d_parameters if "parameters" in wrt else np.zeros(0)
        # The contraction differentiates one side of K(Z, Z), which by symmetry gives half.
        return EvidenceGradient(d_parameters, d_noise, of_rows[1] + 2 * of_centers.d_centers)

    def picked(self, outputs: Array, factor: float = 1.0) -> Self:
        if factor == 1 and len(outputs) == len(self.offset):
            return self
        targets, energies = self.sums.targets.take(outputs, axis=1), self.sums.energies[outputs]
        sums = self.sums._replace(targets=targets, energies=energies)
        return replace(self, sums=sums, offset=self.offset[outputs], noise=factor * self.noise)

    def widened(self, basis: Self, X: Points, noise: Array) -> Self:
        """`basis`, with more centres for the new rows that are unlike the old rows.

        The centres were placed for the old rows, and a new row that they explain much worse would
        bend the mean elsewhere. Rows of high leverage lie at the edge of the data, where later
        updates may add centres. The features of those centres will be taken as zero on these rows,
        so these rows get centres now until next to none of their variance is unexplained.
        """
        require_noise(noise)
        noise = np.full(X.shape[0], noise)
        count = -(-X.shape[0] // _POOL_ROWS)
        pools = [slice(first, None, count) for first in range(count)]  # strided: X may be sorted
        some = pools[0]
        correction = self.correction(X[some], self._features(X[some]))
        leverage = np.median(dense.row_dots(correction, correction) / noise[some])
        if leverage > _HIGH_LEVERAGE * len(self.L) / self.m:
            basis = basis._covering(X[some], _NEGLIGIBLE * noise[some])
        share = max(_UNUSUAL_VARIANCE_RATIO * self._trace_term() / self.m, _NEGLIGIBLE)
        for pool in pools:
            basis = basis._covering(X[pool], share * noise[pool])
        return basis

    def extended(self, basis: Self, X: Points, y: Array, noise: Array) -> Self:
        rows = Rows(X, y, np.full(len(y), self.noise / noise), 1.0)
        more = _row_sums(
            rows, self.kernel, basis.centers, basis.whitening[1], self.offset, 1.0, self.trend
        )
        sums = threads.add(more, self.sums.padded(len(self.L), len(basis.L) - len(self.L)))
        return replace(self, centers=basis.centers, L=basis.L, sums=sums, rows=None)

    def _features(self, X: Points) -> Array:
        columns, L = self.whitening
        return L.solve_rows(columns.gram(X))

    def _covering(self, X: Points, allowed: Array) -> Self:
        """Add rows of X as centres, until no row has more unexplained variance than `allowed`.

        The new centres are the pivots of a Cholesky factorisation that continues L.
        """
        features, diagonal = self._features(X), self.kernel._diagonal(X)
        nugget = NUGGET * diagonal
        allowed = allowed + 2 * nugget  # a centre's own nugget is never explained
        poor = np.flatnonzero(diagonal - dense.row_dots(features, features) > allowed)
        if not len(poor):
            return self
        roots = np.sqrt(allowed[poor])
        C = posterior_covariance(self.kernel, X[poor], features[poor]) + np.diag(nugget[poor])
        U, order, count, _ = lapack.dpstrf(C / roots / roots[:, None], tol=1.0)
        n, pivots = len(self.L), order[:count] - 1
        advice = "Fit a new one to all the rows, with n_units."
        memory.require(
            8 * _UPDATE_MATRICES * (n + count) ** 2, f"a process of {n + count} units", advice
        )
        corner = roots[pivots, None] * np.triu(U[:count, :count]).T
        L = np.block([[self.L, np.zeros((n, count))], [features[poor[pivots]], corner]])
        centers = self.kernel._own(stack(self.centers, X[poor[pivots]]), FLOAT64)
        self.kernel._check_definite(centers)
        return replace(self, centers=centers, L=L, sums=self.sums.padded(n, count))

    def saved(self) -> dict[str, Any]:
        return {"L": self.L, "offset": self.offset, "level": self.noise} | self.sums._asdict()

    @classmethod
    def restored(cls, model: KernelModel, k: int, trend: Trend, read: FieldReader) -> Self:
        n = model.n_units
        size = n + max(trend.size, 1)
        shapes = (size, size), (size, k), (k,), (), (), ()
        sums = FeatureSums._make(map(read, FeatureSums._fields, shapes))
        L, offset, noise = read("L", (n, n)), read("offset", (k,)), read("level", ())
        if min(L.diagonal().min(), noise, sums.m) <= 0:
            raise ValueError("its L, level and m must be positive")
        sums = sums._replace(m=int(sums.m))
        return cls(model.kernel, model.centers, L, sums, offset, noise, trend)


def variational_posterior(
    problem: Problem,
    centers: Points,
    noise: float,
    *,
    for_gradient: bool = False,
    batch: Rows | None = None,
) -> VariationalPosterior:
    """The posterior on these centres, where the rows have the weights w = m p.

    With `for_gradient`, the result can give the bound's gradient, but its mean may be less exact. A
    `batch` of rows, if given, stands for all m rows.
    """
    rows: Source = problem.rows if batch is None else batch
    m, kernel, offset = problem.rows.shape[0], problem.kernel, problem.offset
    K = kernel._columns(centers).symmetric_gram()
    n, mean_diagonal = len(K), float(K.diagonal().mean())
    K[range(n), range(n)] += NUGGET * mean_diagonal
    L = _factor(K, "the kernel's matrix on the centres is not positive definite")
    plain = for_gradient and 1 / _PLAIN_RANGE < mean_diagonal < _PLAIN_RANGE
    if plain:
        W = _inverse(L)
        plain = (
            sys.float_info.epsilon * mean_diagonal**2 * dense.dot(W, W) < _MAX_PLAIN_ERROR * noise
        )
    whitening = None if plain else Triangle.of(L)
    sums = rows.sum(_row_sums, kernel, centers, whitening, offset, m, problem.trend)._replace(m=m)
    if plain:
        sums.targets[:n] = dense.matmul(W, sums.targets[:n])
        sums.squares[:n] = dense.matmul(W, sums.squares[:n])
        sums.squares[:, :n] = dense.matmul(sums.squares[:, :n], W.T)
    kept = rows if for_gradient else None
    return VariationalPosterior(kernel, centers, L, sums, offset, noise, problem.trend, kept, plain)


def require_noise(noise: Array) -> None:
    if not noise.all():
        raise ValueError(
            "with n_units the noise must be positive, since it also stands for what the centres "
            'cannot explain; use noise="auto"'
        )


def _factor(A: Array, failure: str) -> Array:
    if not Triangle.of(A).factor():
        raise ValueError(failure)
    return np.tril(A)


def _inverse(L: Array) -> Array:
    Triangle.of(W := L.copy()).invert()
    return W


def _row_sums(
    rows: Rows,
    kernel: Kernel,
    centers: Points,
    L: Triangle | None,
    offset: Array,
    mass: float,
    trend: Trend,
) -> FeatureSums:
    """The sums with the weights w = mass p. Without L, K(Z, x) itself takes the place of phi."""

    def term(part: slice) -> tuple[Array, float, float]:
        some = rows[part]
        w, y = mass * some.p, some.y - offset
        energies = dense.column_dots(w[:, None] * y, y)
        return energies, dense.dot(w, kernel._diagonal(some.X)), float(np.log(w).sum())

    mean = KernelModel(kernel, centers[:0], np.empty((0, len(offset))), offset)
    squares, targets = row_equations(
        rows, kernel._columns(centers), Expansion(Square(), mean, 1), L, trend
    )
    rest = threads.add_up(term, rows.blocks(), parallel=False)
    return FeatureSums(mass * dense.mirror(squares[0]), mass * targets, *rest, len(rows.y))


class _Adjoint(NamedTuple):
    """What `_row_gradients` needs to form the bound's gradient in K(X, Z).

    The gradient in one row of K(X, Z) is w / noise times phi' `through` + (r / variances) a', where
    r holds the row's residuals and a the fit's weights. Without L, that row of K(X, Z) takes the
    place of phi.
    """

    L: Triangle | None
    through: Array
    fit: PosteriorMean
    variances: Array


def _row_gradients(
    rows: Rows, kernel: Kernel, centers: Array, adjoint: _Adjoint, mass: float
) -> tuple[Array, Array]:
    """The gradients in the parameters and the centres through K(X, Z) and K(x, x)."""
    columns, (a, b, _) = kernel._columns(centers), adjoint.fit

    def term(task: slice) -> tuple[Array, Array]:
        some = rows[task]
        w = mass * some.p
        d_parameters = diagonal_gradient(
            kernel, some.X, -np.isfinite(adjoint.variances).sum() / 2 * w
        )
        d_centers, spaces = np.zeros(centers.shape), np.empty((2, _GRADIENT_ROWS, columns.n))
        for part in threads.slices(len(w), _GRADIENT_ROWS):
            X, (K, G) = some.X[part], spaces[:, : part.stop - part.start]
            columns.block(X, columns.whole, K)
            residuals = some.y[part] - b
            blas.gemm(K, a, residuals, -1.0, 1.0)
            blas.gemm(K if adjoint.L is None else adjoint.L.solve_rows(K), adjoint.through, G)
            blas.gemm(residuals / adjoint.variances, a.T, G, 1.0, 1.0)
            G *= w[part, None]
            sums = columns.block_contract(X, columns.whole, G, _PARAMETERS_AND_CENTERS)
            d_parameters += sums.d_parameters
            d_centers += sums.d_centers
        return d_parameters, d_centers

    tasks = threads.split(
        len(rows.y), columns.n * (columns.n + 3 * columns.cost), least=_GRADIENT_ROWS
    )
    return threads.add_up(term, tasks or [slice(0, 0)])
