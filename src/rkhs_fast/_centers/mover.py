"""The operations from which the sweep, the descent and the global searches move centres.

`Mover` solves for the best weights wherever the centres go. The functions after it relocate units:
they replace some of a solution's centres by rows of X.
"""

from collections.abc import Collection, Iterator

import numpy as np

from .._data import Problem, Settings, Solution
from .._data.outliers import ordinary_share, smoothed
from .._linalg.dense import row_dots
from .._native.types import Array
from .._solvers.weights.hessian import Hessian
from .._solvers.weights.normal_equations import Expansion, SmallRidge
from .._solvers.weights.solve import solve_weights, solve_work
from ..kernels import Kernel
from .coordinates import Coordinates, coordinates
from .descent import Descent, ReducedObjective, quasi_newton
from .marquardt import LevenbergMarquardt
from .plan import UnitPlan
from .selection import select_centers

#: An inner solve of the square loss may err in E by this share of it. The share is small because
#: the gradient in the centres errs by about its square root.
_SQUARE_TOLERANCE = 1e-9
#: Other losses get a looser tolerance, since they pay a Newton step for each few further digits.
_OTHER_TOLERANCE = 1e-6
#: A solve that needs no gradient may err this many times as much.
_APPROXIMATE_TOLERANCE_FACTOR = 1e3
#: The descent starts again for a new choice of reg only if that differs by this factor.
_MIN_REG_CHANGE = 3.0
#: Relocating units must lower E by this share of it, which an inner solve's error cannot.
_MIN_RELOCATION_GAIN = 1e-6
#: One unit in this many is relocated at a time, so that the rest still hold the function.
_UNITS_PER_RELOCATION = 20
#: The spread of the data is measured on this many rows.
_SPREAD_ROWS = 1024
#: Choosing reg, or relocating units, costs about this many solves.
_EXTRA_SOLVES = 5
#: Either of those two jobs is skipped if it would take more than this share of the time left.
_MAX_EXTRA_TIME_SHARE = 0.2


class Mover:
    """Holds a smoothed problem while its centres move, and makes the inner solves for it."""

    def __init__(
        self, problem: Problem, plan: UnitPlan, settings: Settings, near: Solution, width: float
    ) -> None:
        """Any kinks of the loss are rounded over `width` times a typical residual of `near`."""
        share = ordinary_share(problem, settings, near)
        self.problem = smoothed(problem, width, settings, near)
        self.plan, self._settings, self.clock = plan, settings, settings.clock
        self.gain = plan.gain * share
        #: The problem at the kernel and reg of the last solve.
        self._posed = self.problem
        self._tol = _SQUARE_TOLERANCE if problem.loss._quadratic else _OTHER_TOLERANCE * share
        self._solve_cost = solve_work(problem.at(near), near.centers, len(near.weights))
        plain = problem.loss._quadratic and problem.max_norm is None
        self._small_ridge = (
            SmallRidge.of(problem.at(near), near.centers, self._tol) if plain else None
        )
        self.descent = Descent({"lbfgs": quasi_newton})
        self._marquardt = LevenbergMarquardt(self.problem, self.inner_settings)

    @property
    def inner_settings(self) -> Settings:
        """The settings of a solve for the weights, whose iterations the caller does not see."""
        return self._settings.inner(self.problem, self._tol)

    def solve(
        self, kernel: Kernel, centers: Array, near: Solution, wrt: Collection[str] = ()
    ) -> Solution:
        """The best weights for this kernel and these centres, at the reg of `near`."""
        self.clock.check()
        if self._small_ridge and (
            found := self._small_ridge.solve(kernel, centers, near.reg, near.whitened, wrt)
        ):
            return found
        if self._posed.kernel is not kernel or self._posed.reg != near.reg:
            self._posed = self.problem.but(reg=near.reg, kernel=kernel)
        return solve_weights(self._posed, centers, self.inner_settings, near, wrt)

    def refit(self, kernel: Kernel, centers: Array, near: Solution) -> Solution:
        """As `solve`, but reg is chosen again if the plan says so."""
        return self.solve(kernel, centers, near.but(reg=self._reg(kernel, centers, near)))

    def refit_approximately(
        self, kernel: Kernel, centers: Array, near: Solution, max_reg: float
    ) -> Solution:
        """A cheaper `refit`, for use between the stages of a sweep.

        Only the square loss can afford to choose reg there, and it chooses at most `max_reg`.
        """
        if self.problem.loss._quadratic:
            reg = min(self._reg(kernel, centers, near), max_reg)
            return self.solve(kernel, centers, near.but(reg=reg))
        self.clock.check()
        posed, tol = (
            self.problem.but(reg=near.reg, kernel=kernel),
            self._tol * _APPROXIMATE_TOLERANCE_FACTOR,
        )
        return solve_weights(posed, centers, self._settings.inner(posed, tol), near)

    def space(self, start: Solution) -> Coordinates:
        points = self._settings.sample(self.problem.rows, _SPREAD_ROWS).X
        origin = self.problem.kernel if self.plan.learn else start.kernel
        return coordinates(start, points, origin, self.plan.learn, self.plan.move)

    def descend(self, start: Solution) -> Iterator[Solution]:
        reduced = ReducedObjective(self.solve, self.space(start), self._solve_cost)
        if self._marquardt.suits(reduced):
            self.descent.add_stepper("marquardt", self._marquardt.steps)
        return self.descent.steps(reduced, start)

    def review(self, current: Solution, gain: float) -> Solution | None:
        """Look for a better point to continue the descent from, and return None if there is none.

        That is the solution at a newly chosen reg, if reg changes much. Otherwise it is the
        solution with some units relocated, if that lowers E by the share `gain`.
        """
        reg = self._reg(current.kernel, current.centers, current)
        if not current.reg / _MIN_REG_CHANGE <= reg <= current.reg * _MIN_REG_CHANGE:
            return self.solve(current.kernel, current.centers, current.but(reg=reg))
        if not (self.plan.move and self._has_spare_time()):
            return None
        trial = relocated(self.problem.at(current), current, self.inner_settings)
        fall = current.objective - trial.objective
        return trial if fall > max(gain, _MIN_RELOCATION_GAIN) * abs(current.objective) else None

    def _has_spare_time(self) -> bool:
        return self.clock.allows(_EXTRA_SOLVES * self._solve_cost, _MAX_EXTRA_TIME_SHARE)

    def _reg(self, kernel: Kernel, centers: Array, near: Solution) -> float:
        if self.plan.validation is None or not self._has_spare_time():
            return near.reg
        return self.plan.validation.choose_reg(self.problem.but(kernel=kernel), centers, near)


def usefulness(problem: Problem, solution: Solution) -> Array:
    """How much E would rise without each unit once the others adapt, to second order."""
    n, expansion = len(solution.weights), Expansion(problem.loss, solution.function(), pull=1.0)
    penalised = problem.but(reg=solution.effective_reg or solution.reg)
    hessian = Hessian(penalised, problem.rows, solution.centers, expansion, whiten=False)
    inverse_diagonal = hessian.solve(np.eye(n + 1)).diagonal()[:n]
    squares = row_dots(solution.weights, solution.weights)
    return np.asarray(
        np.divide(squares, inverse_diagonal, out=np.zeros(n), where=inverse_diagonal > 0)
    )


def exchange(
    problem: Problem, solution: Solution, units: Array, method: str, settings: Settings
) -> Array:
    """The centres, with these `units` chosen anew by `method`."""
    rest = np.delete(solution.centers, units, axis=0)
    without = solve_weights(problem, rest, settings, solution) if len(rest) else None
    found = select_centers(problem, method, len(units), settings, without, will_move=True).X
    centers = np.array(solution.centers)
    centers[units[: len(found)]] = found
    return centers


def relocated(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """The solution with its least useful units chosen anew. It may be no better than before."""
    worth = usefulness(problem, solution)
    least_useful = np.argsort(worth)[: 1 + len(worth) // _UNITS_PER_RELOCATION]
    centers = exchange(problem, solution, least_useful, "greedy", settings)
    return solve_weights(problem, centers, settings, solution)
