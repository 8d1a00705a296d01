"""The forms in which a kernel's widths can be learned, and where learning starts from."""

from dataclasses import replace

import numpy as np

from .._centers.beginning import begin, middling_reg
from .._centers.plan import Plan
from .._native.types import Array
from .._problem import Problem, Settings, Solution
from ..kernels import Kernel, Transformed

#: The rows on which a start is examined, or this many for each unit.
_ROWS, _ROWS_PER_UNIT = 1024, 4
#: A start is in doubt if a feature's length is further than this factor from the usual one.
_PLAUSIBLE = 20.0
#: The tolerance of the fits that compare two starts.
_ROUGH = 1e-3


def shapes(problem: Problem, plan: Plan) -> list[tuple[Problem, Plan]]:
    """The problem and plan of each form that the plan asks for, the simplest first."""
    kernel, d = problem.kernel, problem.rows.shape[1]
    mapped = kernel._unmapped()[1] is not None
    forms: list[tuple[Kernel, str | None]] = [(kernel, plan.learn)]
    if plan.learn in ("matrix", "auto"):
        forms = [(kernel if mapped else Transformed(kernel, np.eye(d)), "matrix")]
    if plan.learn == "auto":
        simple = [kernel] if kernel._is_scale.any() else []
        if "length_scale" in kernel._learned and d > 1:
            lengths = np.broadcast_to(kernel._own_fields()["length_scale"], d)
            one = np.exp(np.log(lengths).mean()) if np.ptp(lengths) else lengths[0]
            simple = [kernel._rescaled(one), kernel._rescaled(lengths)]
        forms = [(each, "scales") for each in simple] + forms * (d > 1 or not simple)
    return [(problem.but(kernel=each), replace(plan, learn=learn)) for each, learn in forms]


def well_started(
    problem: Problem, plan: Plan, settings: Settings, start: Solution | None
) -> Problem:
    """With widths taken from the data, if the caller's are far from those and fit worse.

    A kernel that is much too narrow or too wide has no gradient to follow.
    """
    kernel = problem.kernel
    if plan.learn is None or (abs(np.log(_factors(problem, settings))) <= np.log(_PLAUSIBLE)).all():
        return problem
    n = plan.n_units if start is None else len(start.weights)
    few = problem.but(rows=settings.sample(problem.rows, max(_ROWS, _ROWS_PER_UNIT * n)))
    if problem.reg_is_open:
        few = few.but(reg=middling_reg(few, settings))
    fixed = Plan(min(n, few.rows.shape[0] // _ROWS_PER_UNIT + 1), "uniform")

    def value(candidate: Kernel) -> float:
        known = start and start.but(kernel=candidate, weights=0 * start.weights)
        return begin(few.but(kernel=candidate), fixed, settings.inner(few, _ROUGH), known).objective

    return problem.but(kernel=min(kernel, from_data(problem, plan, settings), key=value))


def from_data(problem: Problem, plan: Plan, settings: Settings, share: float = 1.0) -> Kernel:
    """The kernel with this share of the usual widths: each feature's spread times sqrt(d)."""
    kernel, factors = problem.kernel, _factors(problem, settings)
    inner, matrix = kernel._unmapped()
    if plan.learn == "matrix" and matrix is not None:
        return Transformed(inner, matrix / (share * factors[:, None]))
    if "length_scale" in kernel._learned and np.ndim(own := kernel._own_fields()["length_scale"]):
        return kernel._rescaled(share * factors * own)
    common = np.hypot.reduce(seen := factors[factors != 1], initial=0) / np.sqrt(len(seen) or 1)
    return kernel.with_parameters(
        kernel.parameters + np.log(share * common or 1) * kernel._is_scale
    )


def _factors(problem: Problem, settings: Settings) -> Array:
    """Each feature's usual width over its length; 1 where K or the data have none."""
    spreads = settings.sample(problem.rows, _ROWS).X.std(axis=0, dtype=np.float64)
    lengths, factors = problem.kernel._lengths(len(spreads)), np.ones(len(spreads))
    used = (spreads > 0) & (lengths < np.inf) & (problem.kernel._height < np.inf)
    factors[used] = spreads[used] * np.sqrt(used.sum()) / lengths[used]
    return factors
