"""What the steppers ask of a problem: the best weights, wherever the units go.

Replacing some of a solution's centres by rows of X.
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

#: An inner solve's error in E, as a share of it. The gradient in the centres errs by about its
#: square root, so it is small; but other losses pay a Newton step for each further few digits.
_SQUARE_TOLERANCE, _OTHER_TOLERANCE = 1e-9, 1e-6
#: A solve that needs no gradient may err this many times as much.
_ROUGHER = 1e3
#: A new choice of reg is worth starting the descent again for if it differs by this factor.
_REG_CHANGE = 3.0
#: Units are moved elsewhere only to gain this share of E, which an inner solve's error cannot.
_LEAST_GAIN = 1e-6
#: The rows that show how widely the data are spread.
_SPREAD_ROWS = 1024
#: Choosing reg, or moving units elsewhere, costs about this many solves. Either is left out if it
#: would take more than the second share of the time left.
_EXTRA_SOLVES, _EXTRA_SHARE = 5, 0.2

#: One unit in this many is relocated at a time, so that the rest still hold the function.
_RELOCATED = 20


class Mover:
    def __init__(
        self, problem: Problem, plan: UnitPlan, settings: Settings, near: Solution, width: float
    ) -> None:
        """Any kinks are rounded over the share `width` of a typical residual of `near`."""
        share = ordinary_share(problem, settings, near)
        self.problem, self.plan = smoothed(problem, width, settings, near), plan
        self.gain, self.clock = plan.gain * share, settings.clock
        self._settings, self._posed = settings, self.problem
        self._tol = _SQUARE_TOLERANCE if problem.loss._quadratic else _OTHER_TOLERANCE * share
        self._price = solve_work(problem.at(near), near.centers, len(near.weights))
        plain = problem.loss._quadratic and problem.max_norm is None
        self._small = SmallRidge.of(problem.at(near), near.centers, self._tol) if plain else None
        self.descent = Descent({"lbfgs": quasi_newton})
        self._second = LevenbergMarquardt(self.problem, self.quiet)

    @property
    def quiet(self) -> Settings:
        """The settings of an inner solve."""
        return self._settings.inner(self.problem, self._tol)

    def solve(
        self, kernel: Kernel, centers: Array, near: Solution, wrt: Collection[str] = ()
    ) -> Solution:
        """At the reg of `near`."""
        self.clock.check()
        if self._small and (
            found := self._small.solve(kernel, centers, near.reg, near.whitened, wrt)
        ):
            return found
        if self._posed.kernel is not kernel or self._posed.reg != near.reg:
            self._posed = self.problem.but(reg=near.reg, kernel=kernel)
        return solve_weights(self._posed, centers, self.quiet, near, wrt)

    def refit(self, kernel: Kernel, centers: Array, near: Solution) -> Solution:
        """As `solve`, but reg is chosen again if the plan says so."""
        return self.solve(kernel, centers, near.but(reg=self._reg(kernel, centers, near)))

    def roughly(self, kernel: Kernel, centers: Array, near: Solution, most: float) -> Solution:
        """Amid a sweep. Only the square loss can afford to choose reg there, up to `most`."""
        if self.problem.loss._quadratic:
            reg = min(self._reg(kernel, centers, near), most)
            return self.solve(kernel, centers, near.but(reg=reg))
        self.clock.check()
        posed, tol = self.problem.but(reg=near.reg, kernel=kernel), self._tol * _ROUGHER
        return solve_weights(posed, centers, self._settings.inner(posed, tol), near)

    def space(self, start: Solution) -> Coordinates:
        points = self._settings.sample(self.problem.rows, _SPREAD_ROWS).X
        origin = self.problem.kernel if self.plan.learn else start.kernel
        return coordinates(start, points, origin, self.plan.learn, self.plan.move)

    def descend(self, start: Solution) -> Iterator[Solution]:
        surface = ReducedObjective(self.solve, self.space(start), self._price)
        if self._second.suits(surface):
            self.descent.admit("marquardt", self._second.steps)
        return self.descent.steps(surface, start)

    def review(self, current: Solution, gain: float) -> Solution | None:
        """A solution at a much changed reg, or else one that lowers E by the share `gain`."""
        reg = self._reg(current.kernel, current.centers, current)
        if not current.reg / _REG_CHANGE <= reg <= current.reg * _REG_CHANGE:
            return self.solve(current.kernel, current.centers, current.but(reg=reg))
        if not (self.plan.move and self._has_leisure()):
            return None
        trial = relocated(self.problem.at(current), current, self.quiet)
        fall = current.objective - trial.objective
        return trial if fall > max(gain, _LEAST_GAIN) * abs(current.objective) else None

    def _has_leisure(self) -> bool:
        return self.clock.allows(_EXTRA_SOLVES * self._price, _EXTRA_SHARE)

    def _reg(self, kernel: Kernel, centers: Array, near: Solution) -> float:
        if self.plan.validation is None or not self._has_leisure():
            return near.reg
        return self.plan.validation.choose_reg(self.problem.but(kernel=kernel), centers, near)


def usefulness(problem: Problem, solution: Solution) -> Array:
    """How much E would rise without each unit once the others adapt, to second order."""
    n, expansion = len(solution.weights), Expansion(problem.loss, solution.function(), pull=1.0)
    penalised = problem.but(reg=solution.effective_reg or solution.reg)
    hessian = Hessian(penalised, problem.rows, solution.centers, expansion, whiten=False)
    freedom = hessian.solve(np.eye(n + 1)).diagonal()[:n]
    squares = row_dots(solution.weights, solution.weights)
    return np.asarray(np.divide(squares, freedom, out=np.zeros(n), where=freedom > 0))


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
    """With the least useful units chosen anew, which may be no better."""
    worth = usefulness(problem, solution)
    collapsed = np.argsort(worth)[: 1 + len(worth) // _RELOCATED]
    centers = exchange(problem, solution, collapsed, "greedy", settings)
    return solve_weights(problem, centers, settings, solution)
