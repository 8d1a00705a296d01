"""Meets `max_excess` by adding units until a certificate proves that the excess is small enough."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from .._centers.loop import Criterion, Loop
from .._centers.plan import UnitPlan
from .._data import Problem, Settings, Solution
from ..kernels import Kernel
from .certificate import lower_bound, upper_bound

UnitSolver = Callable[[Problem, UnitPlan, Settings, Solution | None], Solution]

#: The lower bound is worked out to within this share of the excess that is allowed.
_SLACK_SHARE = 0.03
#: Each step multiplies the number of units by at least this.
_MIN_GROWTH = 1.15
#: Each step multiplies the number of units by at most this.
_MAX_GROWTH = 2.0
_MAX_GROWTH_NEAR_TARGET = 1.4
#: An excess within this many times the target counts as near it.
_NEAR_TARGET_RATIO = 4
#: A step adds only this share of the units that seem needed, because units cannot be taken back.
_STEP_SHARE = 0.7


def grow_until_certified(
    fit: UnitSolver,
    problem: Problem,
    plan: UnitPlan,
    settings: Settings,
    start: Solution | None,
    max_excess: float,
) -> Solution:
    """Fit ever more units until the excess is proved, or the plan's `n_units` is reached."""
    if problem.reg == 0 and problem.max_norm is None:
        raise ValueError("max_excess needs a positive reg or max_norm, or nothing can be proved")
    settings = settings if plan.descends else replace(settings, max_iter=None)

    def larger(n: int) -> Iterator[Solution]:
        sizes = []
        while len(loop.last.weights) == n < plan.n_units and not settings.monitor.stopped:
            sizes.append((n, loop.last_score))
            n = min(_next_size(sizes, max_excess), plan.n_units)
            stage = problem.but(kernel=loop.last.kernel)
            yield fit(stage, replace(plan, n_units=n), settings, loop.last)

    n = 1 if start is None else len(start.weights)
    first = fit(problem, replace(plan, n_units=n), settings, start)
    loop = Loop(first, _Excess(problem, settings, _SLACK_SHARE * max_excess), goal=max_excess)
    loop.run(larger(n))
    if settings.monitor.stopped:
        return loop.last
    return loop.last.but(excess=loop.last_score, stop_reason=loop.reason or "max_units")


class _Excess(Criterion):
    """Scores a solution by its certified excess over the exact optimum's E."""

    def __init__(self, problem: Problem, settings: Settings, slack: float) -> None:
        self._problem, self._settings, self._slack = problem, settings, slack
        # The lower bound depends on a model only through its kernel and reg.
        self._lower_bounds: dict[tuple[Kernel, float], float] = {}

    def score(self, solution: Solution) -> float:
        if self._settings.monitor.stopped:
            return math.inf
        problem, key = self._problem.at(solution), (solution.kernel, solution.reg)
        if key not in self._lower_bounds:
            quiet = self._settings.inner(problem)
            self._lower_bounds[key] = lower_bound(
                problem, solution, quiet, "high", lambda _: self._slack
            )
        return max(upper_bound(problem, solution)[1] - self._lower_bounds[key], 0.0)


def _next_size(sizes: list[tuple[int, float]], target: float) -> int:
    """The number of units to try next, from the pairs of units and excess so far.

    It is between 1.15 and 2 times the last number, and short of what the trend says is needed. The
    trend is taken to be exponential, which is the fastest that the excess usually falls.
    """
    n, excess = sizes[-1]
    needed = _MAX_GROWTH * n
    if len(sizes) > 1 and (log_reduction := math.log(sizes[-2][1] / excess)) > 0:
        needed = n + _STEP_SHARE * (n - sizes[-2][0]) * math.log(excess / target) / log_reduction
    max_growth = _MAX_GROWTH if excess > _NEAR_TARGET_RATIO * target else _MAX_GROWTH_NEAR_TARGET
    return max(n + 1, int(min(max(needed, _MIN_GROWTH * n), max_growth * n)))
