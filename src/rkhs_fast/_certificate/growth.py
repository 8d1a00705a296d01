"""Adding units until a certificate is met."""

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
_SLACK = 0.03
#: The least factor by which the units grow; the most; and the most within `_NEAR` times the target.
_LEAST_GROWTH, _MOST_GROWTH, _LAST_GROWTH, _NEAR = 1.15, 2.0, 1.4, 4
#: The share of the predicted way that one step goes, since units cannot be taken back.
_CAUTION = 0.7


class _Excess(Criterion):
    """Scores by the certified excess."""

    def __init__(self, problem: Problem, settings: Settings, slack: float) -> None:
        self._problem, self._settings, self._slack = problem, settings, slack
        # The lower bound depends on a model only through its kernel and reg.
        self._least: dict[tuple[Kernel, float], float] = {}

    def score(self, solution: Solution) -> float:
        if self._settings.monitor.stopped:
            return math.inf
        problem, key = self._problem.at(solution), (solution.kernel, solution.reg)
        if key not in self._least:
            quiet = self._settings.inner(problem)
            self._least[key] = lower_bound(problem, solution, quiet, "high", lambda _: self._slack)
        return max(upper_bound(problem, solution)[1] - self._least[key], 0.0)


def grow_until_certified(
    fit: UnitSolver,
    problem: Problem,
    plan: UnitPlan,
    settings: Settings,
    start: Solution | None,
    max_excess: float,
) -> Solution:
    """The plan's `n_units` is the cap."""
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
    loop = Loop(first, _Excess(problem, settings, _SLACK * max_excess), goal=max_excess)
    loop.run(larger(n))
    if settings.monitor.stopped:
        return loop.last
    return loop.last.but(excess=loop.last_score, stop_reason=loop.reason or "max_units")


def _next_size(sizes: list[tuple[int, float]], target: float) -> int:
    """Between 1.15 and 2 times as many units, and short of what the trend says is needed.

    The trend is taken to be exponential, which is the fastest that the excess usually falls.
    """
    n, excess = sizes[-1]
    needed = _MOST_GROWTH * n
    if len(sizes) > 1 and (fall := math.log(sizes[-2][1] / excess)) > 0:
        needed = n + _CAUTION * (n - sizes[-2][0]) * math.log(excess / target) / fall
    most = _MOST_GROWTH if excess > _NEAR * target else _LAST_GROWTH
    return max(n + 1, int(min(max(needed, _LEAST_GROWTH * n), most * n)))
