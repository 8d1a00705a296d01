"""Fits of n units that are judged on rows which their steps do not see.

Where the centres have enough freedom to fit the noise, E on the training rows rewards narrow
kernels, and leave-one-out error, which does not see that the centres moved, rewards a small reg.
"""

import functools

import numpy as np

from .._centers.beginning import provisional_reg
from .._centers.loop import Criterion
from .._native.types import Points
from .._problem import Problem, Rows, Settings, Solution
from .._problem.sums import data_term, sampled_diagonal_mean, valued
from .._problem.targets import moments
from .._weights.solve import solve_weights
from .._weights.spectrum import Spectrum
from .judge import z_score
from .reg import default_regs, descend_grid, least_error_reg

#: One row in this many is held out, and there must be at least two of those.
_PARTS = 5
LEAST_ROWS = 2 * _PARTS
#: Held-out errors that differ by less than this share count as equal, however many rows there are.
_LEAST_SLACK = 0.002
#: Where each reg costs a solve: the places on the grid between trials, and the solves' tolerance.
_STRIDE, _ROUGH = 3, 1e-3


class HeldOut(Criterion):
    """Splits up to `count` of a problem's rows, and scores by the loss on the smaller part."""

    #: A held-out error is uneven, and often falls again after a long pause.
    patience = 40

    def __init__(self, problem: Problem, settings: Settings, count: int) -> None:
        rows = problem.rows.sample(count, settings.rng).rows
        order = settings.rng.permutation(m := rows.shape[0])
        parts = [rows[np.sort(part)] for part in np.split(order, [m - max(m // _PARTS, 1)])]
        kept, self._held = (Rows.normalised(part.X, part.y, part.weight) for part in parts)
        self._problem, self._settings = problem, settings
        self.kept = problem.but(rows=kept, moments=moments(kept))

    @property
    def n_rows(self) -> int:
        """Those that are held out."""
        return self._held.shape[0]

    def score(self, solution: Solution) -> float:
        return data_term(self._problem.but(rows=self._held), solution)

    def lead(self, solution: Solution, other: Solution) -> float:
        """By how many standard errors it beats another."""
        held, evaluate = self._held, self._problem.loss._pointwise().evaluate
        own, others = (evaluate(s.function().predict(held.X), held.y)[0] for s in (solution, other))
        return z_score(others - own, held.p)

    def compares(self, first: Solution, second: Solution) -> bool:
        return True

    def shown(self, solution: Solution, score: float) -> Solution:
        bare = solution.but(center_indices=None, multipliers=None, gap=None, sums=None)
        return valued(self._problem.at(solution), bare)

    def choose_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        """For a problem on the kept rows."""
        if not problem.loss._quadratic:
            return self._walked_reg(problem, centers, near)
        spectrum = Spectrum(problem, centers)
        regs = default_regs(spectrum.scale)
        # Tuning one number to some rows lowers their error by about 1 / their count, by chance.
        slack = max(1 / self.n_rows, _LEAST_SLACK)
        return least_error_reg(regs, spectrum.error_on(self._held, regs), slack)

    def _walked_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        regs = default_regs(sampled_diagonal_mean(problem, self._settings))
        first = provisional_reg(problem, self._settings) if near is None else near.reg
        start = int(np.abs(np.log(regs) - np.log(max(first, regs[0]))).argmin())

        @functools.cache
        def error(step: int) -> float:
            nonlocal near
            if not 0 <= start + step < len(regs):
                return np.inf
            trial = problem.but(reg=float(regs[start + step]))
            near = solve_weights(trial, centers, self._settings.inner(trial, _ROUGH), near)
            return self.score(near)

        return float(
            regs[start + descend_grid(lambda new, old: error(new) < 0.999 * error(old), _STRIDE)]
        )
