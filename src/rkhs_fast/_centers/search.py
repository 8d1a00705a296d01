"""Global searches over the centres. Each yields candidates, given a local minimum to beat.

scipy's annealing and evolution perturb coordinates one by one. What frees a stuck fit is to move a
whole unit to another part of the data, so these work on units.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from .._native.types import Array
from .._problem import Solution
from .._problem.robust import smoothed
from .descent import TOLERANCE, has_levelled
from .exchange import exchange, usefulness
from .greedy import forward_select
from .moving import Optimizer
from .selection import select
from .stochastic import sweep

_RESTARTS, _NOISES, _HOPS = 8, (0.6, 0.3, 0.15, 0.6, 0.3, 0.15), 24
_POPULATION, _CHILDREN = 6, 24


def _settle(optimizer: Optimizer, centers: Array, near: Solution, steps: int = 30) -> Solution:
    """A short descent: enough to tell one basin from another."""
    current = optimizer.refit(optimizer.problem.at(near), centers, near)
    values = [current.objective]
    for current in islice(optimizer.descend(current), steps):  # noqa: B020
        values.append(current.objective)
        if has_levelled(values, TOLERANCE, len(values)):
            break
    return current


def _restart(optimizer: Optimizer, plain: Solution, steps: int) -> Solution:
    problem, n = optimizer.problem.at(plain), len(plain.weights)
    method = str(optimizer.settings.rng.choice(["pivoted", "uniform"]))
    centers = np.array(plain.centers)
    found = select(problem, method, n, optimizer.quiet).X
    centers[: len(found)] = found
    return _settle(optimizer, centers, plain, steps)


def _mutated(optimizer: Optimizer, parent: Solution) -> Array:
    """A few units, the less useful the likelier, go to where rows are poorly covered or fitted."""
    problem, rng, n = optimizer.problem.at(parent), optimizer.settings.rng, len(parent.weights)
    ranks = np.argsort(np.argsort(usefulness(problem, parent))) + 1
    units = np.argsort(ranks * rng.exponential(size=n))[: rng.integers(1, 2 + n // 8)]
    method = str(rng.choice(["greedy", "pivoted"]))
    return exchange(problem, parent, units, method, optimizer.quiet)


def _restarts(optimizer: Optimizer, plain: Solution) -> Iterator[Solution]:
    return (_restart(optimizer, plain, 100) for _ in range(_RESTARTS))


def _noisy(optimizer: Optimizer, best: Solution) -> Iterator[Solution]:
    for noise in _NOISES:
        space = optimizer.space(best)
        *_, cooled = sweep(
            optimizer.problem.at(best), best, optimizer.quiet, space, optimizer.refit, noise
        )
        yield (found := _settle(optimizer, cooled.centers, cooled, 60))
        best = min(best, found, key=_value)


def _anneal(optimizer: Optimizer, current: Solution) -> Iterator[Solution]:
    """Metropolis steps between local minima. The temperature is a share of E, and falls to 0."""
    for hop in range(_HOPS):
        yield (found := _settle(optimizer, _mutated(optimizer, current), current))
        temperature = (
            0.2 / math.sqrt(len(found.weights)) * (1 - hop / _HOPS) * abs(current.objective)
        )
        if (
            found.objective - current.objective
            <= temperature * optimizer.settings.rng.exponential()
        ):
            current = found


def _genetic(optimizer: Optimizer, plain: Solution) -> Iterator[Solution]:
    """A child takes, by forward selection, the best of two parents' centres and a mutation's."""
    population, n = [plain], len(plain.weights)
    while len(population) < _POPULATION:
        population.append(_restart(optimizer, plain, 30))
        yield population[-1]
    for _ in range(_CHILDREN):
        population = sorted(population, key=_value)[:_POPULATION]
        first, second = (
            population[i] for i in sorted(optimizer.settings.rng.permutation(_POPULATION)[:2])
        )
        problem, centers = optimizer.problem.at(first), _mutated(optimizer, first)
        kept = optimizer.settings.rng.permutation(n)[: n // 2]
        base = (
            optimizer.refit(problem, centers[kept], first) if n > 1 else problem.constant(centers)
        )
        pool = np.vstack([np.delete(centers, kept, axis=0), second.centers])
        added = pool[forward_select(problem, base, pool, n - len(kept))]
        population.append(_settle(optimizer, np.vstack([centers[kept], added, pool])[:n], first))
        yield population[-1]


def _value(solution: Solution) -> float:
    return solution.objective


SEARCHES: dict[str, Callable[[Optimizer, Solution], Iterator[Solution]]] = {
    "restarts": _restarts,
    "noisy": _noisy,
    "anneal": _anneal,
    "genetic": _genetic,
}


def search(optimizer: Optimizer, name: str, plain: Solution) -> Solution:
    """The better of the plain fit and the local optimizer's result from the best candidate."""
    settings, best = optimizer.settings, plain
    smooth = optimizer.but(problem=smoothed(optimizer.problem.at(plain), 0.05, settings, plain))
    rival = None
    for found in SEARCHES[name](smooth, smooth.refit(smooth.problem, plain.centers, plain)):
        if rival is None or found.objective < rival.objective:
            rival = found
            best = min(best, optimizer.with_true_objective(found), key=_value)
        if settings.monitor.record(best):
            return best
    assert rival is not None
    return optimizer.minimise(optimizer.with_true_objective(rival), explore=False, solved=plain)
