"""What an n-unit fit is asked to do, and the two rules by which it can choose its own reg.

Leave-one-out error is free of cost for the square loss, but it does not see that the centres moved.
Where they have enough freedom to fit the noise, it rewards a small reg, and E rewards a narrow
kernel. Such a fit is judged on held-out rows instead, which also stop it early.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows, Settings, Solution
from .._data.objective import data_term, sampled_diagonal_mean, valued
from .._data.rows import moments
from .._linalg.statistics import z_score
from .._native.types import Points
from .._solvers.reg_grid import best_reg, default_regs, descend_grid, least_error_reg
from .._solvers.weights.path import Spectrum
from .._solvers.weights.solve import solve_weights
from .loop import GAIN, Criterion

#: One row in this many is held out, and there must be at least two of those.
_PARTS = 5
LEAST_ROWS = 2 * _PARTS
#: Held-out errors that differ by less than this share count as equal, however many rows there are.
_LEAST_SLACK = 0.002
#: Where each reg costs a solve: the places on the grid between trials, and the solves' tolerance.
_STRIDE, _ROUGH = 3, 1e-3
#: A ratio of noise to signal that will do until reg can be chosen.
_PROVISIONAL_NOISE = 0.01


def provisional_reg(problem: Problem, settings: Settings) -> float:
    """Small enough to leave a signal in the fit, and large enough to keep its weights tame."""
    return _PROVISIONAL_NOISE * sampled_diagonal_mean(problem, settings) / problem.rows.shape[0]


class LeaveOneOut(NamedTuple):
    """Chooses the largest reg whose leave-one-out error is within the share `slack` of the least."""

    slack: float = 0.0

    def choose_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        return best_reg(Spectrum(problem, centers), self.slack)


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


@dataclass(frozen=True)
class UnitPlan:
    n_units: int
    selection: str = "auto"
    move: bool = False
    #: Which of the kernel's parameters are learned: its "scales", or its "matrix". Until it is
    #: chosen between those, "auto".
    learn: str | None = None
    #: Centres come to rest when a window of steps lowers E by less than this share.
    gain: float = GAIN
    #: If it is given, this chooses reg for the centres, again and again as they move.
    validation: LeaveOneOut | HeldOut | None = None
    search: str | None = None
    #: Whether the start is far enough from a minimum for a stochastic sweep to pay.
    explore: bool = True

    @property
    def descends(self) -> bool:
        """Whether anything but the weights is optimised."""
        return self.move or self.learn is not None
