"""The plan of an n-unit fit, and the two kinds of validation by which it can choose its own reg.

Leave-one-out error comes at no extra cost for the square loss, but it does not account for the
centres having moved. Where the centres have enough freedom to overfit, that error rewards a small
reg, and E rewards a narrow kernel. Such a fit is scored on held-out rows instead, which also stop
it early.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data import Problem, Rows, Settings, Solution
from .._data.objective import data_term, sampled_diagonal_mean, with_objective
from .._data.rows import moments
from .._linalg.statistics import z_score
from .._native.types import Points
from .._solvers.reg_grid import best_reg, default_regs, descend_grid, least_error_reg
from .._solvers.weights.path import Spectrum
from .._solvers.weights.solve import solve_weights
from .loop import GAIN, Criterion

#: One row in this many is held out.
_ROWS_PER_HELD_OUT = 5
#: Holding rows out needs this many in all, so that at least two are held out.
MIN_ROWS_TO_HOLD_OUT = 2 * _ROWS_PER_HELD_OUT
#: Held-out errors that differ by less than this share count as equal, however many rows there are.
_MIN_SLACK = 0.002
#: Where each value of reg costs a solve, the values tried are this many places apart on the grid.
_GRID_STRIDE = 3
#: The solve for each of those values has this tolerance.
_GRID_TOLERANCE = 1e-3
#: This ratio of noise to signal will do until reg can be chosen.
_PROVISIONAL_NOISE_RATIO = 0.01


@dataclass(frozen=True)
class UnitPlan:
    """What an n-unit fit is asked to do."""

    n_units: int
    selection: str = "auto"
    move: bool = False
    #: Which of the kernel's parameters are learned: its "scales", or its "matrix". "auto" means
    #: that the choice between the two is still to be made.
    learn: str | None = None
    #: Centres come to rest when a window of steps lowers E by less than this share.
    gain: float = GAIN
    #: If it is given, this chooses reg for the centres, again and again as they move.
    validation: "LeaveOneOut | HeldOut | None" = None
    #: The name of a global search to follow the plain fit.
    search: str | None = None
    #: Whether the start is far enough from a minimum for a stochastic sweep to pay.
    explore: bool = True

    @property
    def descends(self) -> bool:
        """Whether anything but the weights is optimised."""
        return self.move or self.learn is not None


def provisional_reg(problem: Problem, settings: Settings) -> float:
    """A reg small enough to leave a signal in the fit, and large enough to limit the weights."""
    return (
        _PROVISIONAL_NOISE_RATIO * sampled_diagonal_mean(problem, settings) / problem.rows.shape[0]
    )


class LeaveOneOut(NamedTuple):
    """Chooses the largest reg whose leave-one-out error is within a share `slack` of the least."""

    slack: float = 0.0

    def choose_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        return best_reg(Spectrum(problem, centers), self.slack)


class HeldOut(Criterion):
    """Scores by the loss on held-out rows.

    It samples up to `count` of a problem's rows and holds some out. `kept` is the problem on the
    rest of the sample.
    """

    #: A held-out error is uneven, and often falls again after a long pause.
    patience = 40

    def __init__(self, problem: Problem, settings: Settings, count: int) -> None:
        rows = problem.rows.sample(count, settings.rng).rows
        order = settings.rng.permutation(m := rows.shape[0])
        parts = [
            rows[np.sort(part)] for part in np.split(order, [m - max(m // _ROWS_PER_HELD_OUT, 1)])
        ]
        kept, self._held = (Rows.normalised(part.X, part.y, part.weight) for part in parts)
        self._problem, self._settings = problem, settings
        self.kept = problem.but(rows=kept, moments=moments(kept))

    @property
    def n_rows(self) -> int:
        """The number of rows that are held out."""
        return self._held.shape[0]

    def score(self, solution: Solution) -> float:
        return data_term(self._problem.but(rows=self._held), solution)

    def lead(self, solution: Solution, other: Solution) -> float:
        """The number of standard errors by which `solution` beats `other` on the held-out rows."""
        held, evaluate = self._held, self._problem.loss._pointwise().evaluate
        own, others = (evaluate(s.function().predict(held.X), held.y)[0] for s in (solution, other))
        return z_score(others - own, held.p)

    def comparable(self, first: Solution, second: Solution) -> bool:
        return True

    def reported(self, solution: Solution, score: float) -> Solution:
        bare = solution.but(center_indices=None, multipliers=None, gap=None, sums=None)
        return with_objective(self._problem.at(solution), bare)

    def choose_reg(self, problem: Problem, centers: Points, near: Solution | None) -> float:
        """The reg that does best on the held-out rows. `problem` must have only the kept rows."""
        if not problem.loss._quadratic:
            return self._reg_by_grid_descent(problem, centers, near)
        spectrum = Spectrum(problem, centers)
        regs = default_regs(spectrum.scale)
        # Tuning one number overfits the rows: it lowers their error by a share of about 1 / n_rows.
        slack = max(1 / self.n_rows, _MIN_SLACK)
        return least_error_reg(regs, spectrum.error_on(self._held, regs), slack)

    def _reg_by_grid_descent(
        self, problem: Problem, centers: Points, near: Solution | None
    ) -> float:
        regs = default_regs(sampled_diagonal_mean(problem, self._settings))
        first = provisional_reg(problem, self._settings) if near is None else near.reg
        start = int(np.abs(np.log(regs) - np.log(max(first, regs[0]))).argmin())

        @functools.cache
        def error(step: int) -> float:
            nonlocal near
            if not 0 <= start + step < len(regs):
                return np.inf
            trial = problem.but(reg=float(regs[start + step]))
            near = solve_weights(trial, centers, self._settings.inner(trial, _GRID_TOLERANCE), near)
            return self.score(near)

        return float(
            regs[
                start + descend_grid(lambda new, old: error(new) < 0.999 * error(old), _GRID_STRIDE)
            ]
        )
