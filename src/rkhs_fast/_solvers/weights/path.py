"""The regularisation path of fixed centres under the square loss, from one eigendecomposition.

The decomposition gives the weights, the norm and the leave-one-out error at every reg.
"""

import math

import numpy as np
from scipy.optimize import brentq

from ..._data import Problem, Rows, Solution, Trend
from ..._linalg import dense
from ..._native.types import Array, Points
from ..._runtime import threads
from ..._runtime.deferred import linalg
from ...kernels import Kernel
from ..reg_grid import leave_one_out_sums
from .basis import Basis
from .hessian import require_matrices
from .normal_equations import Expansion, normal_equations, without_trend

#: An eigenvalue below this share of the trace is only rounding.
_NEGLIGIBLE_EIGENVALUE = 1e-15
#: A reg is raised to this share of the trace, so that a zero eigenvalue does not cause a division
#: by zero.
_MIN_REG_SHARE = 1e-17
#: With 1 - H_ii below this, a row is fitted so exactly that rounding hides its left-out error.
_MIN_FREEDOM = 1e-11
#: A block of rows has about this many entries, so that it stays in cache for all the regs.
_BLOCK_ENTRIES = 2**18
_MIN_BLOCK_ROWS = 256
_MAX_BLOCK_ROWS = 8192


class Spectrum:
    """The eigendecomposition F'PF = V diag(mu) V', for the centres' orthonormal features F.

    The trend is taken out of the features, and y must be `detrended`. If the kernel needs a trend,
    the features span only the weights that are orthogonal to it.
    """

    def __init__(self, problem: Problem, centers: Points) -> None:
        require_matrices(centers.shape[0], 3)
        self.problem, self.centers, trend = problem, centers, problem.trend
        self.basis = basis = Basis.of(problem.kernel, centers)
        kept, expansion = centers[basis.kept], Expansion.about(problem.constant(centers))
        n = kept.shape[0]
        squares, targets = normal_equations(
            problem.rows, problem.kernel, kept, expansion, basis.L, trend
        )
        self.scale = float(squares[0, :n, :n].trace()) or 1.0
        matrix, mean = without_trend(squares[0], trend)
        if trend.needed:
            moments = basis.to_features(trend.basis(centers)[:, : trend.needed])
            free = linalg.null_space(moments.T)
            mu, V = dense.eigh(dense.matmul(free.T, dense.matmul(matrix, free)))
            V = dense.matmul(free, V)
        else:
            mu, V = dense.eigh(matrix)
        self.mu, self.mean = np.maximum(mu, 0), dense.matmul(mean, V)
        self.z = dense.matmul(V.T, targets[:n])
        self.z[mu <= _NEGLIGIBLE_EIGENVALUE * self.scale] = 0
        #: The weights of the functions that the eigenvectors stand for.
        self.functions = basis.to_weights(V)

    def _floored(self, regs: Array | float) -> Array:
        return np.maximum(regs, _MIN_REG_SHARE * self.scale)

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square leave-one-out error, for each reg and output."""
        problem = self.problem
        return problem.rows.sum(
            _loo_sums,
            problem.kernel,
            self.centers,
            self.functions,
            self.mean,
            self.mu,
            self.z,
            self._floored(regs),
            problem.offset,
            problem.trend,
        )

    def error_on(self, rows: Rows, regs: Array) -> Array:
        """The mean square error on other rows, for each reg and output."""
        G = self.problem.kernel._columns(self.centers).gram(rows.X)
        G = dense.matmul(G, self.functions) - self.problem.trend.values(rows.X, self.mean)
        y = rows.y - self.problem.offset
        errors = (y - dense.matmul(G, self.z / (self.mu[:, None] + reg)) for reg in regs)
        return np.array([np.einsum("i,ij,ij->j", rows.p, e, e) for e in errors])

    def reg_for_norm(self, reg: float, max_norm: float) -> float:
        """The least penalty from `reg` up at which the function's norm is at most `max_norm`."""
        squares, reg = dense.row_dots(self.z, self.z), float(self._floored(reg))

        def excess(log_reg: float) -> float:
            return math.sqrt((squares / (self.mu + math.exp(log_reg)) ** 2).sum()) / max_norm - 1

        if excess(math.log(reg)) <= 0:
            return reg
        enough = 2 * math.sqrt(squares.sum()) / max_norm
        return math.exp(brentq(excess, math.log(reg), math.log(enough), xtol=1e-14))

    def solution(self, reg: float) -> Solution:
        problem, v = self.problem, self.z / (self.mu[:, None] + self._floored(reg))
        return Solution(
            problem.kernel,
            self.centers,
            dense.matmul(self.functions, v),
            problem.offset - (fitted := dense.matmul(self.mean, v))[0],
            objective=max(float(problem.spread.sum()) - dense.dot(v, self.z), 0.0),
            reg=reg,
            solver="eigen",
            rank=len(self.mu),
            polynomial=problem.trend.polynomial(-fitted),
        )


def _loo_sums(
    rows: Rows,
    kernel: Kernel,
    centers: Points,
    functions: Array,
    mean: Array,
    mu: Array,
    z: Array,
    regs: Array,
    offset: Array,
    trend: Trend,
) -> Array:
    """These rows' part of the leave-one-out error, by the PRESS formula (Allen, 1974).

    Row i's left-out residual is its residual in the full fit, divided by 1 - H_ii. H_ii is the
    row's leverage.
    """
    columns = kernel._columns(centers)

    def term(block: slice) -> Array:
        part = rows[block]
        part = part[np.flatnonzero(part.p)]
        p, G = part.p, dense.matmul(columns.gram(part.X), functions) - trend.values(part.X, mean)
        of_trend = p * trend.leverages(part.X)
        total = np.empty((len(regs), z.shape[1]))
        for index, (fitted, leverage) in enumerate(leave_one_out_sums(G, mu, z, regs, p)):
            free = 1 - (of_trend + p * leverage)
            if (free < _MIN_FREEDOM).any():
                total[index] = np.inf
            else:
                errors = (part.y - offset - fitted) / free[:, None]
                total[index] = dense.column_dots(p[:, None] * errors, errors)
        return total

    block_rows = int(np.clip(_BLOCK_ENTRIES // max(len(mu), 1), _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS))
    return threads.add_up(term, rows.blocks(block_rows), parallel=columns.parallel)
