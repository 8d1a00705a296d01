"""What the steppers ask of a problem: the best weights, wherever the units go."""

from collections.abc import Collection, Iterator

from .._native.types import Array
from .._problem import Problem, Settings, Solution
from .._problem.robust import ordinary_share, smoothed
from .._weights.solve import solve_weights
from ..kernels import Kernel
from .coordinates import Coordinates
from .descent import descend
from .exchange import relocated
from .plan import Plan

#: An inner solve's error in E, as a share of it. The gradient in the centres errs by about its
#: square root, so it is small; but other losses pay a Newton step for each further few digits.
_SQUARE_TOLERANCE, _OTHER_TOLERANCE = 1e-9, 1e-6
#: A new choice of reg is worth starting the descent again for if it differs by this factor.
_REG_CHANGE = 3.0
#: Units are moved elsewhere only to gain this share of E, which an inner solve's error cannot.
_LEAST_GAIN = 1e-6
#: The rows that show how widely the data are spread.
_SPREAD_ROWS = 1024


class Mover:
    def __init__(
        self, problem: Problem, plan: Plan, settings: Settings, near: Solution, width: float
    ) -> None:
        """Any kinks are rounded over the share `width` of a typical residual of `near`."""
        share = ordinary_share(problem, settings, near)
        self.problem, self.plan = smoothed(problem, width, settings, near), plan
        self.gain = plan.gain * share
        tol = _SQUARE_TOLERANCE if problem.loss._quadratic else _OTHER_TOLERANCE * share
        self._settings, self._tol = settings, tol

    @property
    def quiet(self) -> Settings:
        """The settings of an inner solve."""
        return self._settings.inner(self.problem, self._tol)

    def solve(
        self, kernel: Kernel, centers: Array, near: Solution, wrt: Collection[str] = ()
    ) -> Solution:
        """At the reg of `near`."""
        problem = self.problem.but(reg=near.reg, kernel=kernel)
        return solve_weights(problem, centers, self.quiet, near, wrt)

    def refit(self, kernel: Kernel, centers: Array, near: Solution) -> Solution:
        """As `solve`, but reg is chosen again if the plan says so."""
        return self.solve(kernel, centers, near.but(reg=self._reg(kernel, centers, near)))

    def space(self, start: Solution) -> Coordinates:
        points = self._settings.sample(self.problem.rows, _SPREAD_ROWS).X
        learned = self.problem.kernel if self.plan.learn_scale else None
        return Coordinates(start, points, learned, move=self.plan.move)

    def descend(self, start: Solution) -> Iterator[Solution]:
        return descend(self.solve, start, self.space(start))

    def review(self, current: Solution, gain: float) -> Solution | None:
        """A solution at a much changed reg, or else one that lowers E by the share `gain`."""
        reg = self._reg(current.kernel, current.centers, current)
        if not current.reg / _REG_CHANGE <= reg <= current.reg * _REG_CHANGE:
            return self.solve(current.kernel, current.centers, current.but(reg=reg))
        if not self.plan.move:
            return None
        trial = relocated(self.problem.at(current), current, self.quiet)
        fall = current.objective - trial.objective
        return trial if fall > max(gain, _LEAST_GAIN) * abs(current.objective) else None

    def _reg(self, kernel: Kernel, centers: Array, near: Solution) -> float:
        choose = self.plan.choose_reg
        return near.reg if choose is None else choose(self.problem.but(kernel=kernel), centers)
