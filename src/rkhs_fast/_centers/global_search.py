"""Global searches over the centres, which look for a better local minimum than a plain fit's.

The searches are random restarts, noisy sweeps, simulated annealing between local minima (basin
hopping; Wales and Doye, 1997) and a genetic algorithm. Each yields candidate solutions.

scipy's annealing and evolution perturb coordinates one by one. What frees a stuck fit is to move a
whole unit to another part of the data, so the searches here work on units.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from .._data import Problem, Settings, Solution
from .._native.types import Array
from .greedy import forward_select
from .loop import GAIN, Loop, TrueLoss
from .mover import Mover, exchange, usefulness
from .plan import UnitPlan
from .selection import select_centers
from .solve import minimise
from .sweep import sweep

# With these numbers of tries, each search takes about five times as long as a plain fit.
_RESTARTS = 8
_HOPS = 24
_POPULATION = 6
_CHILDREN = 24
#: The "noisy" search makes one sweep at each of these noises, which are in length scales.
_SWEEP_NOISES = (0.6, 0.3, 0.15, 0.6, 0.3, 0.15)

# These many steps of descent are enough to tell one basin from another. A hop moves a few units.
_STEPS_AFTER_HOP = 30
_STEPS_AFTER_SWEEP = 60
_STEPS_AFTER_RESTART = 100

#: A mutation moves up to one unit in this many.
_UNITS_PER_MUTATION = 8
#: Annealing starts at this temperature, which is a share of E / sqrt(n).
_INITIAL_TEMPERATURE = 0.2
#: Kinks are rounded over this share of a typical residual. It lies between the two widths that a
#: descent uses.
_SMOOTHING_WIDTH = 0.05


def global_search(
    problem: Problem, plan: UnitPlan, settings: Settings, plain: Solution
) -> Solution:
    """The better of the plain fit and the end of a descent from the best candidate."""
    assert plan.search is not None
    mover = Mover(problem, plan, settings, plain, _SMOOTHING_WIDTH)
    loop = Loop(plain, TrueLoss(problem), settings.monitor)
    with loop.while_time_lasts():
        candidates = SEARCHES[plan.search](mover, mover.solve(plain.kernel, plain.centers, plain))
        loop.run(accumulate(candidates, lambda *pair: min(pair, key=_value)))
    if loop.reason:
        return loop.best
    return minimise(problem, replace(plan, explore=False), settings, loop.last, plain)


def _restarts(mover: Mover, plain: Solution) -> Iterator[Solution]:
    return (_restart(mover, plain, _STEPS_AFTER_RESTART) for _ in range(_RESTARTS))


def _noisy(mover: Mover, best: Solution) -> Iterator[Solution]:
    for noise in _SWEEP_NOISES:
        *_, cooled = sweep(mover, best, noise)
        yield (found := _local_minimum(mover, cooled.centers, cooled, _STEPS_AFTER_SWEEP))
        best = min(best, found, key=_value)


def _anneal(mover: Mover, current: Solution) -> Iterator[Solution]:
    """Metropolis steps between local minima. The temperature is a share of E, and falls to 0."""
    for hop in range(_HOPS):
        yield (found := _local_minimum(mover, _mutated(mover, current), current))
        temperature = (
            _INITIAL_TEMPERATURE
            / math.sqrt(len(found.weights))
            * (1 - hop / _HOPS)
            * abs(current.objective)
        )
        if (
            found.objective - current.objective
            <= temperature * mover.inner_settings.rng.exponential()
        ):
            current = found


def _genetic(mover: Mover, plain: Solution) -> Iterator[Solution]:
    """A genetic search, in which a child keeps half of the centres of a mutated parent.

    Forward selection picks the child's other centres from the rest of that parent's and a second
    parent's.
    """
    population, n = [plain], len(plain.weights)
    while len(population) < _POPULATION:
        population.append(_restart(mover, plain, _STEPS_AFTER_HOP))
        yield population[-1]
    for _ in range(_CHILDREN):
        population = sorted(population, key=_value)[:_POPULATION]
        first, second = (
            population[i] for i in sorted(mover.inner_settings.rng.permutation(_POPULATION)[:2])
        )
        problem, centers = mover.problem.at(first), _mutated(mover, first)
        kept = mover.inner_settings.rng.permutation(n)[: n // 2]
        base = (
            mover.solve(first.kernel, centers[kept], first) if n > 1 else problem.constant(centers)
        )
        pool = np.vstack([np.delete(centers, kept, axis=0), second.centers])
        added = pool[forward_select(problem, base, pool, n - len(kept))]
        population.append(_local_minimum(mover, np.vstack([centers[kept], added, pool])[:n], first))
        yield population[-1]


def _local_minimum(
    mover: Mover, centers: Array, near: Solution, steps: int = _STEPS_AFTER_HOP
) -> Solution:
    loop = Loop(start := mover.solve(near.kernel, centers, near), max_steps=steps)
    loop.run(mover.descend(start), GAIN)
    return loop.last


def _restart(mover: Mover, plain: Solution, steps: int) -> Solution:
    problem, n = mover.problem.at(plain), len(plain.weights)
    method = str(mover.inner_settings.rng.choice(["pivoted", "uniform"]))
    centers = np.array(plain.centers)
    found = select_centers(problem, method, n, mover.inner_settings).X
    centers[: len(found)] = found
    return _local_minimum(mover, centers, plain, steps)


def _mutated(mover: Mover, parent: Solution) -> Array:
    """The parent's centres, with a few moved to where rows are poorly covered or fitted.

    The less useful a unit is, the likelier it is to move.
    """
    problem, rng, n = mover.problem.at(parent), mover.inner_settings.rng, len(parent.weights)
    ranks = np.argsort(np.argsort(usefulness(problem, parent))) + 1
    units = np.argsort(ranks * rng.exponential(size=n))[
        : rng.integers(1, 2 + n // _UNITS_PER_MUTATION)
    ]
    method = str(rng.choice(["greedy", "pivoted"]))
    return exchange(problem, parent, units, method, mover.inner_settings)


def _value(solution: Solution) -> float:
    return solution.objective


SEARCHES: dict[str, Callable[[Mover, Solution], Iterator[Solution]]] = {
    "restarts": _restarts,
    "noisy": _noisy,
    "anneal": _anneal,
    "genetic": _genetic,
}
