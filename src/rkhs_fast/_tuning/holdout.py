"""Learning scales and reg where the centres have enough freedom to fit the noise.

E on the training rows then rewards narrow kernels, and leave-one-out error, which does not see
that the centres moved, rewards a small reg. So a fifth of the rows is held out to judge both.
"""

from collections.abc import Callable

import numpy as np

from .._centers.descent import MAX_ITER
from .._centers.moving import Optimizer
from .._linalg.ridge import default_regs, least
from .._native.types import Array
from .._problem import Problem, Rows, Solution
from .._problem.sums import data_term, objective
from .._problem.targets import moments
from .._weights.spectrum import Spectrum

#: Chooses centres for a problem, keeping those of a solution if given, and solves for weights.
Begin = Callable[[Problem, Solution | None], Solution]

#: The trial ends after this many iterations without a better held-out error, or half its age.
_PATIENCE = 15


def could_overfit(problem: Problem, n: int) -> bool:
    m, d = problem.rows.shape
    return 10 <= m <= 5 * n * d


def minimise_guarded(optimizer: Optimizer, begin: Begin, start: Solution | None) -> Solution:
    problem, settings = optimizer.problem, optimizer.settings
    kept, held = _split(problem, settings.rng)

    def choose_reg(trial: Problem, centers: Array) -> float:
        spectrum = Spectrum(trial, centers)
        regs = default_regs(spectrum.scale)
        # Tuning one number to some rows lowers their error by about 1 / their count, by chance.
        slack = max(1 / held.rows.shape[0], 0.002)
        return least(regs, spectrum.error_on(held.rows.in_memory(""), regs), slack)

    def on_all_rows(s: Solution) -> Solution:
        value = objective(problem.at(s), s.centers, s.weights, s.intercept).value
        return s.but(objective=value, center_indices=None, multipliers=None, gap=None, sums=None)

    trial = optimizer.but(problem=kept, choose_reg=optimizer.choose_reg and choose_reg)
    best = begin(kept, start).but(center_indices=None)
    least_error, best_at, count, overfits = data_term(held, best), 0, 0, False
    for count, found in enumerate(trial.iterates(best, explore=True), 1):
        if (error := data_term(held, found)) < least_error:
            best, least_error, best_at = found, error, count
        if settings.monitor.record(latest := on_all_rows(best)):
            return latest
        overfits = error > 1.01 * least_error
        if count - best_at >= max(_PATIENCE, best_at // 2) or count >= settings.cap(MAX_ITER):
            break

    # The scale and reg are settled. All the rows now place the centres, if more steps do no harm.
    left = settings.cap(MAX_ITER) - count
    steps = min(left, best_at // 4) if overfits else left
    final = Optimizer(problem.at(best), settings.but(max_iter=steps))
    solution = begin(final.problem, best)
    if steps and optimizer.move:
        solution = final.minimise(solution, explore=False)
    if not left:
        return solution.but(stop_reason="max_iter")
    return solution.but(stop_reason="validation") if overfits else solution


def _split(problem: Problem, rng: np.random.Generator) -> tuple[Problem, Problem]:
    rows = problem.rows.sample(problem.rows.shape[0], rng).rows
    order = rng.permutation(rows.shape[0])
    parts = [rows[np.sort(part)] for part in np.split(order, [len(order) - len(order) // 5])]
    first, second = (Rows.normalised(part.X, part.y, part.weight) for part in parts)
    return problem.but(rows=first, moments=moments(first)), problem.but(rows=second)
