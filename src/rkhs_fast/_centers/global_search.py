"""Global searches over the centres. Each yields candidates, given a local minimum to beat.

scipy's annealing and evolution perturb coordinates one by one. What frees a stuck fit is to move a
whole unit to another part of the data, so these work on units.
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

#: Each search takes about five times as long as a plain fit with these numbers of tries. The noise
#: of a sweep is in length scales.
_RESTARTS, _NOISES, _HOPS = 8, (0.6, 0.3, 0.15, 0.6, 0.3, 0.15), 24
_POPULATION, _CHILDREN = 6, 24
#: Steps that tell one basin from another: after a few units moved, a sweep, and a fresh start.
_AFTER_HOP, _AFTER_SWEEP, _AFTER_RESTART = 30, 60, 100
#: A mutation moves up to one unit in this many.
_MUTATED = 8
#: The first temperature of annealing, as a share of E over the root of n.
_HEAT = 0.2
#: Kinks are rounded over this share of a typical residual, between a descent's two widths.
_WIDTH = 0.05


def _settle(mover: Mover, centers: Array, near: Solution, steps: int = _AFTER_HOP) -> Solution:
    loop = Loop(start := mover.solve(near.kernel, centers, near), max_steps=steps)
    loop.run(mover.descend(start), GAIN)
    return loop.last


def _restart(mover: Mover, plain: Solution, steps: int) -> Solution:
    problem, n = mover.problem.at(plain), len(plain.weights)
    method = str(mover.quiet.rng.choice(["pivoted", "uniform"]))
    centers = np.array(plain.centers)
    found = select_centers(problem, method, n, mover.quiet).X
    centers[: len(found)] = found
    return _settle(mover, centers, plain, steps)


def _mutated(mover: Mover, parent: Solution) -> Array:
    """A few units, the less useful the likelier, go to where rows are poorly covered or fitted."""
    problem, rng, n = mover.problem.at(parent), mover.quiet.rng, len(parent.weights)
    ranks = np.argsort(np.argsort(usefulness(problem, parent))) + 1
    units = np.argsort(ranks * rng.exponential(size=n))[: rng.integers(1, 2 + n // _MUTATED)]
    method = str(rng.choice(["greedy", "pivoted"]))
    return exchange(problem, parent, units, method, mover.quiet)


def _restarts(mover: Mover, plain: Solution) -> Iterator[Solution]:
    return (_restart(mover, plain, _AFTER_RESTART) for _ in range(_RESTARTS))


def _noisy(mover: Mover, best: Solution) -> Iterator[Solution]:
    for noise in _NOISES:
        *_, cooled = sweep(mover, best, noise)
        yield (found := _settle(mover, cooled.centers, cooled, _AFTER_SWEEP))
        best = min(best, found, key=_value)


def _anneal(mover: Mover, current: Solution) -> Iterator[Solution]:
    """Metropolis steps between local minima. The temperature is a share of E, and falls to 0."""
    for hop in range(_HOPS):
        yield (found := _settle(mover, _mutated(mover, current), current))
        temperature = (
            _HEAT / math.sqrt(len(found.weights)) * (1 - hop / _HOPS) * abs(current.objective)
        )
        if found.objective - current.objective <= temperature * mover.quiet.rng.exponential():
            current = found


def _genetic(mover: Mover, plain: Solution) -> Iterator[Solution]:
    """A child takes, by forward selection, the best of two parents' centres and a mutation's."""
    population, n = [plain], len(plain.weights)
    while len(population) < _POPULATION:
        population.append(_restart(mover, plain, _AFTER_HOP))
        yield population[-1]
    for _ in range(_CHILDREN):
        population = sorted(population, key=_value)[:_POPULATION]
        first, second = (
            population[i] for i in sorted(mover.quiet.rng.permutation(_POPULATION)[:2])
        )
        problem, centers = mover.problem.at(first), _mutated(mover, first)
        kept = mover.quiet.rng.permutation(n)[: n // 2]
        base = (
            mover.solve(first.kernel, centers[kept], first) if n > 1 else problem.constant(centers)
        )
        pool = np.vstack([np.delete(centers, kept, axis=0), second.centers])
        added = pool[forward_select(problem, base, pool, n - len(kept))]
        population.append(_settle(mover, np.vstack([centers[kept], added, pool])[:n], first))
        yield population[-1]


def _value(solution: Solution) -> float:
    return solution.objective


SEARCHES: dict[str, Callable[[Mover, Solution], Iterator[Solution]]] = {
    "restarts": _restarts,
    "noisy": _noisy,
    "anneal": _anneal,
    "genetic": _genetic,
}


def global_search(
    problem: Problem, plan: UnitPlan, settings: Settings, plain: Solution
) -> Solution:
    """The better of the plain fit and the end of a descent from the best candidate."""
    assert plan.search is not None
    mover = Mover(problem, plan, settings, plain, _WIDTH)
    loop = Loop(plain, TrueLoss(problem), settings.monitor)
    with loop.while_time_lasts():
        candidates = SEARCHES[plan.search](mover, mover.solve(plain.kernel, plain.centers, plain))
        loop.run(accumulate(candidates, lambda *pair: min(pair, key=_value)))
    if loop.reason:
        return loop.best
    return minimise(problem, replace(plan, explore=False), settings, loop.last, plain)
