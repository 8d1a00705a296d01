"""The regularisation path of kernel ridge regression, from one eigendecomposition.

The decomposition gives the weights and the leave-one-out errors at every reg (Rifkin and Lippert,
2007). Rounding in the eigenvalues is in proportion to `scale`, the kernel's mean diagonal, so a reg
far below that is not resolved. Nothing here checks a residual: for such a reg the caller solves the
system instead.
"""

import numpy as np

from ..._data import Problem, Solution
from ..._data.trend import TrendFit
from ..._linalg import dense
from ..._native.types import Array
from ..._runtime import memory, threads
from ..reg_grid import leave_one_out_sums

#: More rows are refused, because the decomposition's time grows with the cube of their number.
MAX_ROWS = 16000
#: A reg is raised to this share of `scale`, so that a zero eigenvalue does not cause a division by
#: zero.
_MIN_REG_SHARE = 1e-16
#: One task of the leave-one-out sums takes this many rows.
_TASK_ROWS = 128
_ALTERNATIVE = "Pass centers= (to reg_path, or to fit_units), whose cost is linear in the rows."


class ExactPath:
    """P^1/2 K P^1/2 = U diag(mu) U', after projecting out the trend. y must be `detrended`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows, self.indices = problem.rows.in_memory("an exact reg_path").positive()
        m = self.rows.shape[0]
        memory.require(24 * m * m, f"the exact leave-one-out path of {m} rows", _ALTERNATIVE)
        if m > MAX_ROWS:
            raise MemoryError(
                f"the exact leave-one-out path takes at most {MAX_ROWS} rows, but X has {m}, whose "
                f"decomposition needs {24 * m * m} bytes and hours of time. {_ALTERNATIVE}"
            )
        self.root = root = np.sqrt(self.rows.p)[:, None]
        self.scale = dense.dot(self.rows.p, problem.kernel._diagonal(self.rows.X)) or 1.0
        S = problem.kernel._columns(self.rows.X).symmetric_gram()
        S *= root
        S *= root.T
        trend, H = problem.trend, problem.trend.basis(self.rows.X)
        Q = root * trend.on(self.rows.X, self.rows.p).whitened(H)  # an orthonormal basis
        SQ = dense.matmul(S, Q) if trend else Q
        #: With weights c, the least-squares trend of K c has the coefficients means' P^-1/2 c.
        self.means = np.zeros((m, 1))
        if trend:
            self.means = dense.matmul(SQ, TrendFit(H, self.rows.p).coefficients(Q / root).T)
            # The trend gets the eigenvalue -scale, so that it comes first and can be dropped.
            corner = dense.matmul(Q.T, SQ) - self.scale * np.eye(Q.shape[1])
            side = SQ - dense.matmul(Q, corner) / 2
            dense.matmul(np.hstack([Q, side]), np.hstack([side, Q]).T, add_to=S, factor=-1.0)
        mu, U = dense.eigh(S)
        self.mu, self.U = np.maximum(mu[Q.shape[1] :], 0), U[:, Q.shape[1] :]
        self.z = dense.matmul(self.U.T, root * (self.rows.y - problem.offset))

    def loo_error(self, regs: Array) -> Array:
        """The weighted mean square error for each reg and output.

        Without row i, y_i - f(x_i) is (A y)_i / A_ii for A = P^1/2 U D^-1 U' P^1/2, where
        D = diag(mu + reg (1 - p_i)).
        """
        p = self.rows.p
        if not len(self.mu):  # the trend fits every row at any reg
            return np.zeros((len(regs), self.problem.k))
        regs = np.maximum(regs, _MIN_REG_SHARE * self.scale)

        def term(rows: slice) -> Array:
            total = np.empty((len(regs), self.problem.k))
            sums = leave_one_out_sums(self.U[rows], self.mu, self.z, regs, p[rows])
            for index, (solved, diagonal) in enumerate(sums):
                errors = solved / diagonal[:, None]
                total[index] = dense.column_dots(errors, errors)
            return total

        return threads.add_up(term, threads.slices(len(p), _TASK_ROWS))

    def solution(self, reg: float) -> Solution:
        problem, shifted = self.problem, self.mu[:, None] + reg
        weights = self.root * dense.matmul(self.U, self.z / shifted)
        fitted = np.einsum("ia,io->ao", self.means / self.root, weights)
        return Solution(
            problem.kernel,
            self.rows.X,
            weights,
            problem.offset - problem.trend.constant_part(fitted[0]),
            objective=reg * float((self.z**2 / shifted).sum()),
            reg=reg,
            solver="eigen",
            center_indices=self.indices,
            polynomial=problem.trend.polynomial(-fitted),
        )
