"""Adding units until a certificate is met."""

import math

from .._centers.solve import Plan, solve_units
from .._problem import Problem, Settings, Solution
from ..kernels import Kernel
from .bound import lower_bound, upper_bound


def grow_until_certified(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None, max_excess: float
) -> Solution:
    """The plan's `n_units` is the cap."""
    problem.rows.in_memory("max_excess")
    if problem.reg == 0 and problem.max_norm is None and not plan.choose_reg:
        raise ValueError("max_excess needs a positive reg or max_norm, or nothing can be proved")
    # The lower bound does not depend on the model, only on the kernel and reg, if those are fitted.
    least: dict[tuple[Kernel, float], float] = {}
    n, current, sizes = 1 if start is None else len(start.weights), start, []
    while True:
        stage = problem if current is None else problem.but(kernel=current.kernel)
        capped = settings.but(max_iter=settings.max_iter if plan.move or plan.learn_scale else None)
        current = solve_units(stage, plan.but(n_units=n), capped, current)
        if settings.monitor.stopped:
            return current
        solved, key = problem.at(current), (current.kernel, current.reg)
        if key not in least:
            quiet = settings.inner(solved)
            least[key] = lower_bound(solved, current, quiet, "high", lambda _: 0.03 * max_excess)
        excess = max(upper_bound(solved, current)[1] - least[key], 0.0)
        if excess <= max_excess:
            return current.but(excess=excess, stop_reason="tolerance")
        if n >= plan.n_units or len(current.weights) < n:
            return current.but(excess=excess, stop_reason="max_units")
        sizes.append((n, excess))
        n = min(_next_size(sizes, max_excess), plan.n_units)


def _next_size(sizes: list[tuple[int, float]], target: float) -> int:
    """Between 1.15 and 2 times as many units, and short of what the trend says is needed.

    The trend is taken to be exponential, which is the fastest that the excess usually falls.
    """
    n, excess = sizes[-1]
    needed = 2.0 * n
    if len(sizes) > 1 and (fall := math.log(sizes[-2][1] / excess)) > 0:
        needed = n + 0.7 * (n - sizes[-2][0]) * math.log(excess / target) / fall
    return max(n + 1, int(min(max(needed, 1.15 * n), (2 if excess > 4 * target else 1.4) * n)))
