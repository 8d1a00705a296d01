"""The local optimizer of free centres: a stochastic sweep, then descent on all the rows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .._native.types import Array
from .._problem import Problem, Settings, Solution
from .._problem.robust import ordinary_share, smoothed
from .._problem.sums import objective
from .._weights.solve import solve_weights
from ..kernels import Kernel
from .coordinates import Coordinates
from .descent import MAX_ITER, TOLERANCE, descend, has_levelled, least_gain
from .exchange import relocated
from .stochastic import batch_size, sweep

#: The widths, as shares of a typical residual, over which kinks are rounded in turn.
_WIDTHS = (0.1, 0.02)
#: An inner solve's error in E, as a share of it. The gradient in the centres errs by about its
#: square root, so it is small; but other losses pay a Newton step for each further few digits.
_SQUARE_TOLERANCE, _OTHER_TOLERANCE = 1e-9, 1e-6


@dataclass(frozen=True)
class Optimizer:
    problem: Problem
    settings: Settings
    move: bool = True
    learn_scale: bool = False
    #: If given, picks reg for a problem's centres, again and again as they move.
    choose_reg: Callable[[Problem, Array], float] | None = None

    def but(self, **changes: Any) -> "Optimizer":
        return replace(self, **changes)

    @property
    def quiet(self) -> Settings:
        """The settings of an inner solve."""
        square = self.problem.loss._quadratic
        return self.settings.inner(self.problem, _SQUARE_TOLERANCE if square else _OTHER_TOLERANCE)

    def minimise(
        self, start: Solution, *, explore: bool = True, solved: Solution | None = None
    ) -> Solution:
        """The best solution found from `start`, or else `solved`, which by default is `start`.

        `solved` has the weights of the true loss to full accuracy, as the result does.
        """
        solved = solved or start
        best, reason = min(solved, start, key=lambda s: s.objective), "tolerance"
        for count, found in enumerate(self.iterates(start, explore=explore), 1):
            if found.objective < best.objective or found.reg != best.reg:
                best = found.but(solver="lbfgs")
            if self.settings.monitor.record(best):
                return best
            if count >= self.settings.cap(MAX_ITER):
                reason = "max_iter"
                break
        if best is not solved:
            problem = self.problem.at(best)
            best = solve_weights(problem, best.centers, self.settings.inner(problem), best)
            best = best.but(solver="lbfgs")
            if best.reg == solved.reg and solved.objective < best.objective:
                best = solved
        return best.but(stop_reason=reason)

    def iterates(self, start: Solution, *, explore: bool) -> Iterator[Solution]:
        """Every iteration's solution, with its true E. That may rise during a sweep."""
        kinked, current = self.problem.loss._kinked, start
        for width in _WIDTHS if kinked else _WIDTHS[:1]:
            problem, settings = self.problem, self.settings
            tol = settings.tolerance(TOLERANCE) * ordinary_share(problem, settings, current)
            problem = smoothed(problem, width, settings, current)
            stage = self.but(problem=problem, settings=settings.but(tol=tol))
            first = stage.refit(stage.problem.at(current), current.centers, current)
            for current in stage._smooth_iterates(first, explore):
                yield self.with_true_objective(current) if kinked else current
            explore = False

    def refit(self, problem: Problem, centers: Array, near: Solution) -> Solution:
        if self.choose_reg is not None:
            problem = problem.but(reg=self.choose_reg(problem, centers))
        return solve_weights(problem, centers, self.quiet, near)

    def space(self, start: Solution) -> Coordinates:
        points = self.settings.sample(self.problem.rows, 1024).X
        return Coordinates(
            start, points, origin=self.problem.kernel, move=self.move, learn_scale=self.learn_scale
        )

    def with_true_objective(self, solution: Solution) -> Solution:
        s = solution
        return s.but(
            objective=objective(self.problem.at(s), s.centers, s.weights, s.intercept).value
        )

    def _smooth_iterates(self, start: Solution, explore: bool) -> Iterator[Solution]:
        current, m = start, self.problem.rows.shape[0]
        if explore and self.move and m >= 2 * batch_size(m, len(start.weights)):
            for current in sweep(self.problem, start, self.quiet, self.space(start), self.refit):
                yield current
            if start.reg != current.reg:
                start = self._solve(current.reg, start.kernel, start.centers, start)
            current = min(start, current, key=lambda solution: solution.objective)
        if explore and current is start:
            centers = self.space(start).off_cusps(self.settings.rng)
            current = self._solve(start.reg, start.kernel, centers, start)
        yield from self._descents(current)

    def _solve(
        self, reg: float, kernel: Kernel, centers: Array, near: Solution, wrt: Collection[str] = ()
    ) -> Solution:
        problem = self.problem.but(reg=reg, kernel=kernel)
        return solve_weights(problem, centers, self.quiet, near, wrt)

    def descend(self, start: Solution) -> Iterator[Solution]:
        return descend(lambda *at: self._solve(start.reg, *at), start, self.space(start))

    def _descents(self, current: Solution) -> Iterator[Solution]:
        """Descent, begun again whenever a review changes reg or finds better places for units."""
        tol, age, review_at = self.settings.tolerance(TOLERANCE), 0, 10
        while True:
            values, changed = [current.objective], None
            for current in self.descend(current):  # noqa: B020
                yield current
                values.append(current.objective)
                if has_levelled(values, tol, age := age + 1):
                    break
                if age >= review_at:
                    review_at *= 2
                    if changed := self._review(current, least_gain(tol, age)):
                        break
            changed = changed or self._review(current, least_gain(tol, age))
            if changed is None:
                return
            yield (current := changed)

    def _review(self, current: Solution, gain: float) -> Solution | None:
        """A solution at a much changed reg, or else one that lowers E by the share `gain`."""
        problem = self.problem.at(current)
        if self.choose_reg is not None:
            reg = self.choose_reg(problem, current.centers)
            if not 0.3 < reg / current.reg < 3:
                return self._solve(reg, current.kernel, current.centers, current)
        trial = relocated(problem, current, self.quiet) if self.move else current
        fall = current.objective - trial.objective
        return trial if fall > max(gain, 1e-6) * abs(current.objective) else None
