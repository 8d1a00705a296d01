"""Choosing the kernel from which an n-unit fit starts to learn its length scales or its matrix."""

from dataclasses import replace

import numpy as np

from .._centers.plan import UnitPlan, provisional_reg
from .._centers.solve import initial_solution
from .._data import Problem, Settings, Solution
from .._native.types import Array
from ..kernels import Kernel, Transformed
from ..kernels._scaling import stretched
from .search import TUNING_TIME_SHARE, select_model
from .trials import Request, SearchLog

#: An initial kernel is examined on at least this many rows.
_SAMPLE_ROWS = 1024
#: It is also examined on at least this many rows for each unit.
_ROWS_PER_UNIT = 4
#: An initial kernel is in doubt if a feature's length is further than this factor from the usual.
_MAX_LENGTH_RATIO = 20.0


def initial_kernel(
    problem: Problem, plan: UnitPlan, settings: Settings, start: Solution | None
) -> tuple[Problem, UnitPlan]:
    """The problem and the plan, with the caller's kernel in the form that is to be learned.

    Lengths that are far from the features' spreads have no gradient, so others may be proposed. For
    "auto", `tune` chooses the form and proposes lengths. Otherwise the spreads are proposed, if the
    caller's lengths are far from them. The caller's lengths stay if they fit better.
    """
    kernel, d, lengths = problem.kernel, problem.rows.shape[1], None
    if plan.learn is None:
        return problem, plan
    if plan.learn == "auto":
        tuned = _tuned_kernel(problem, plan, settings)
        lengths = tuned._lengths(d)
        needs_matrix = tuned._unmapped()[1] is not None or not kernel._is_scale.any()
        plan = replace(plan, learn="matrix" if needs_matrix else "scales")
        if not needs_matrix and "length_scale" in kernel._learned and d > 1:
            kernel = kernel._rescaled(np.broadcast_to(kernel._scale, d))
    if plan.learn == "matrix" and kernel._unmapped()[1] is None:
        kernel = Transformed(kernel, np.eye(d))
    problem = problem.but(kernel=kernel)
    if (
        lengths is None
        and (abs(np.log(_length_ratios(problem, settings))) <= np.log(_MAX_LENGTH_RATIO)).all()
    ):
        return problem, plan
    n = plan.n_units if start is None else len(start.weights)
    few = problem.but(rows=settings.sample(problem.rows, max(_SAMPLE_ROWS, _ROWS_PER_UNIT * n)))
    if problem.reg_is_open:
        few = few.but(reg=provisional_reg(few, settings))
    fixed = UnitPlan(min(n, few.rows.shape[0] // _ROWS_PER_UNIT + 1), "uniform")

    def objective_of(kernel: Kernel) -> float:
        known = start and start.but(kernel=kernel, weights=0 * start.weights)
        return initial_solution(
            few.but(kernel=kernel), fixed, settings.inner(few, 1e-3), known
        ).objective

    proposed = _with_lengths(problem, plan, settings, lengths)
    return problem.but(kernel=min(kernel, proposed, key=objective_of)), plan


def with_tuned_lengths(problem: Problem, plan: UnitPlan, settings: Settings) -> Problem:
    """The problem with the lengths that `tune` chooses, as far as its kernel's form allows."""
    lengths = _tuned_kernel(problem, plan, settings)._lengths(problem.rows.shape[1])
    return problem.but(kernel=_with_lengths(problem, plan, settings, lengths))


def _tuned_kernel(problem: Problem, plan: UnitPlan, settings: Settings) -> Kernel:
    options = {"n_units": plan.n_units, "matrix": plan.learn == "auto", "own_regs": False}
    log = SearchLog(settings.clock.part(TUNING_TIME_SHARE))
    request = Request.of(problem, None, None, **options)
    return select_model(problem, request, settings.rng, log).tuning.kernel


def _with_lengths(
    problem: Problem, plan: UnitPlan, settings: Settings, lengths: Array | None
) -> Kernel:
    """The problem's kernel with these lengths.

    A kernel with one scale, or with several parts, is stretched as a whole to reach as far.
    """
    kernel, factors = problem.kernel, _length_ratios(problem, settings, lengths)
    inner, matrix = kernel._unmapped()
    if plan.learn == "matrix" and matrix is not None:
        return Transformed(inner, matrix / factors[:, None])
    if "length_scale" in kernel._learned and kernel._scale.ndim:
        return kernel._rescaled(factors * kernel._scale)
    reach = _length_ratios(problem, settings) * (factors != 1)
    return stretched(kernel, np.hypot.reduce(reach) / (np.hypot.reduce(reach / factors) or 1) or 1)


def _length_ratios(problem: Problem, settings: Settings, lengths: Array | None = None) -> Array:
    """Each of these lengths over the kernel's own, or 1 where the kernel or the data have none.

    By default a feature's length is its spread times sqrt(d).
    """
    spreads = settings.sample(problem.rows, _SAMPLE_ROWS).X.std(axis=0, dtype=np.float64)
    own, factors = problem.kernel._lengths(len(spreads)), np.ones(len(spreads))
    used = (spreads > 0) & (own < np.inf) & (problem.kernel._diagonal_bound < np.inf)
    usual = spreads * np.sqrt(used.sum())
    # A feature that `tune` ignores keeps a moderate length, so that learning can revive it.
    wanted = usual if lengths is None else np.minimum(lengths, _MAX_LENGTH_RATIO * usual)
    factors[used] = wanted[used] / own[used]
    return factors
