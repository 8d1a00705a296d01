"""Distinct rows of X, from which centres are chosen.

Choosing centres among the rows of X.

Weighted k-means, with its means moved to the nearest rows. scipy's takes no weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._data import Problem, Settings, Solution, Source
from .._data.outliers import smoothed
from .._linalg import dense
from .._native.types import Array, Points
from .._runtime import memory, threads
from .._runtime.arrays import FLOAT64, distinct_rows, is_dense, stack
from .._runtime.sampling import random_keys
from .._solvers.pivoted_cholesky import PivotedCholesky
from .._solvers.weights.solve import solve_weights
from ..kernels import InverseMultiquadric
from .greedy import forward_select

#: No sample is enlarged beyond this many rows in search of distinct ones.
_MAX_ROWS = 1 << 21
#: Spare rows to choose among: three for each centre, but enough to show the data's shape and not so
#: many that choosing costs more than fitting.
_SPARE_EACH, _FEWEST_SPARE, _MOST_SPARE = 3, 8192, 16384
#: A sample with too few distinct rows grows by this factor, so that few passes are wasted.
_GROWTH = 8


#: Greedy selection examines every row if there are no more than this.
_WHOLE_POOL = 2048
#: Greedy selection costs several times the solve for the weights, so "auto" takes no more by it.
_MOST_GREEDY = 1024
#: The rows that judge candidates: at least so many, and so many for each centre, which keeps the
#: choice from fitting the sample's noise. Centres that will move get the second pair.
_JUDGES, _ROUGH_JUDGES = (32768, 16), (4096, 12)
#: The pool's spare candidates for each centre, and the fewest in all.
_SELECTION_SPARE_EACH, _SELECTION_FEWEST_SPARE = 3, 256
#: The fewest for centres that will move, which need only start near a good place.
_FEWEST_ROUGH = 96
#: The cost is the pool's square, so past the first number there is one spare for each centre, and
#: there are never more than the second.
_USUAL_SPARE, _SELECTION_MOST_SPARE = 1536, 4096
#: Kinks are rounded over this share of a typical residual, so that many rows have curvature.
_WIDTH = 0.3
#: The shares of all centres after which a loss is expanded afresh, about a fit of this tolerance.
#: Doubling keeps the cost near that of the last round.
_ROUNDS, _ROUND_TOLERANCE = (0.125, 0.25, 0.5, 1.0), 1e-3
#: Given centres enter the pivoted factor this many at a time, which bounds the dense block.
_GIVEN_BLOCK = 1024

#: The means are snapped to rows afterwards, which undoes what further steps would add.
_STEPS = 10
_CLOSENESS = InverseMultiquadric()
#: Rows within this factor of the least squared distance are tied, so that rounding picks no medoid.
_TIED = 1.001
#: A task's entries, which stay in cache until they are searched, and its fewest rows.
_BLOCK, _FEWEST_ROWS = 2**16, 32


class Candidates(NamedTuple):
    X: Points
    p: Array  # summed over the repeats of a row
    indices: Array  # in the source

    def take(self, index: Array) -> "Candidates":
        return Candidates(self.X[index], self.p[index], self.indices[index])

    def drawn(self, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` of them, drawn in proportion to p without replacement."""
        return np.argsort(random_keys(self.p, rng))[:count]

    def without(self, taken: Points | None) -> "Candidates":
        if taken is None or not taken.shape[0]:
            return self
        _, group = distinct_rows(stack(self.X, taken))
        return self.take(np.flatnonzero(~np.isin(group[: len(self.p)], group[len(self.p) :])))


#: Given the present centres, picks up to a number of the candidates.
Selector = Callable[[Problem, Solution, Candidates, int, Settings], Array]


def draw_candidates(
    source: Source, count: int, taken: Points | None, rng: np.random.Generator
) -> Candidates:
    """A few times `count` rows that are not among `taken`; fewer only if X has no more."""
    size = count + max(_FEWEST_SPARE, min(_SPARE_EACH * count, _MOST_SPARE))
    while True:
        rows, indices = source.sample(size, rng)
        first, group = distinct_rows(rows.X)
        found = Candidates(rows.X[first], np.bincount(group, rows.p), indices[first]).without(taken)
        if len(found.p) >= count or len(indices) < size or size >= _MAX_ROWS:
            return found
        size = min(_GROWTH * size, _MAX_ROWS)


def select_centers(
    problem: Problem,
    method: str,
    count: int,
    settings: Settings,
    start: Solution | None = None,
    *,
    will_move: bool = False,
) -> Candidates:
    """`count` new centres, or as many distinct rows as are not the start's centres already.

    Centres that will move need only be `will_move`: from fewer candidates, judged on fewer rows.
    """
    taken = None if start is None else start.centers
    found = draw_candidates(problem.rows, count, taken, settings.rng)
    if count >= len(found.p):
        return found
    start = start or problem.constant(found.X)
    total = len(start.weights) + (min(count, _MOST_GREEDY) if method == "auto" else count)
    size = _greedy_rows(total, will_move)
    if problem.rows.shape[0] > size and method in ("auto", "greedy"):
        problem = problem.but(rows=settings.sample(problem.rows, size))
    if will_move and method in ("auto", "greedy"):
        found = found.take(np.sort(found.drawn(_rough_pool(count), settings.rng)))
    chosen = METHODS[method](problem, start, found, count, settings)
    if len(chosen) < count:  # the method sees no gain in the other rows, or cannot afford them
        others = found.drawn(len(found.p), settings.rng)
        chosen = np.concatenate([chosen, others[~np.isin(others, chosen)]])[:count]
    return found.take(chosen)


def _greedy_rows(n: int, will_move: bool) -> int:
    fewest, each = _ROUGH_JUDGES if will_move else _JUDGES
    return max(fewest, each * n)


def _rough_pool(count: int) -> int:
    return count + max(_SELECTION_SPARE_EACH * count, _FEWEST_ROUGH)


def selection_work(method: str, m: int, n: int, entry: float, *, will_move: bool) -> float:
    """About the multiply-adds of `select_centers`, where an entry of K costs `entry`."""
    if method not in ("auto", "greedy"):
        return 0 if method == "uniform" else min(m, 16 * n + 8192) * n * (n + entry)
    count = min(n, _MOST_GREEDY) if method == "auto" else n
    pool = _pool_size(count, min(m, _rough_pool(count)) if will_move else m)
    return min(m, _greedy_rows(count, will_move)) * pool * (pool / 2 + entry) + pool**2 * count


def _uniform(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    return found.drawn(count, settings.rng)


def _pivoted(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    n = len(start.weights)
    size = 8 * (n + count) * (n + len(found.p))
    memory.require(size, f"pivoted selection of {count} centres", 'Use centers="uniform".')
    importance = np.concatenate([np.full(n, found.p.mean()), found.p])
    factor = PivotedCholesky(problem.kernel, stack(start.centers, found.X), n + count, importance)
    for first in range(0, n, _GIVEN_BLOCK):
        factor.add(np.arange(first, min(first + _GIVEN_BLOCK, n)))
    pivots = factor.grow(settings.rng, rank=factor.rank + count).pivots
    return pivots[pivots >= n] - n


def _kmeans(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    if not (problem.kernel._differentiable and is_dense(found.X)):
        raise ValueError('centers="kmeans" needs dense X and a built-in kernel; use "pivoted"')
    scales = problem.kernel._lengths(found.X.shape[1])
    seeds = _pivoted(problem, start, found, count, settings)
    return (
        medoids(found.X / scales, found.p, seeds, start.centers / scales) if len(seeds) else seeds
    )


def _greedy(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    """In rounds, between which a loss that is not quadratic is expanded afresh."""
    n, problem = len(start.weights), smoothed(problem, _WIDTH, settings, start)
    rounds = np.array([1.0] if problem.loss._quadratic else _ROUNDS)
    chosen = np.empty(0, np.intp)
    for total in np.unique(np.ceil(rounds * (n + count)).clip(n + 1).astype(int)):
        if len(chosen):
            centers = problem.kernel._own(stack(start.centers[:n], found.X[chosen]), FLOAT64)
            start = solve_weights(
                problem, centers, settings.inner(problem, _ROUND_TOLERANCE), start
            )
        wanted = int(total) - n - len(chosen)
        pool = found.drawn(_pool_size(wanted, len(found.p)) + len(chosen), settings.rng)
        pool = np.sort(pool[~np.isin(pool, chosen)])
        expanded = problem.but(reg=(problem.max_norm and start.effective_reg) or problem.reg)
        chosen = np.r_[chosen, pool[forward_select(expanded, start, found.X[pool], wanted)]]
    return chosen


def _pool_size(count: int, available: int) -> int:
    spare = min(
        max(_SELECTION_SPARE_EACH * count, _SELECTION_FEWEST_SPARE),
        max(count, _USUAL_SPARE),
        _SELECTION_MOST_SPARE,
    )
    return available if available <= _WHOLE_POOL else count + spare


def _auto(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    """Greedy as far as that is affordable. `select_centers` draws the rest uniformly."""
    room = count if count <= _MOST_GREEDY else _MOST_GREEDY - len(start.weights)
    return _greedy(problem, start, found, room, settings) if room > 0 else np.empty(0, np.intp)


METHODS: dict[str, Selector] = {
    "auto": _auto,
    "greedy": _greedy,
    "pivoted": _pivoted,
    "kmeans": _kmeans,
    "uniform": _uniform,
}


def medoids(X: Array, p: Array, seeds: Array, fixed: Array) -> Array:
    """For each cluster grown from the rows `seeds`, its row nearest to the mean.

    The `fixed` points have clusters too, but stay where they are.
    """
    origin = np.median(X, axis=0)
    X, count = X - origin, len(seeds)
    means = np.vstack([X[seeds], fixed - origin])
    for _ in range(_STEPS):
        cluster = _nearest(X, means)
        members = sparse.csr_array((p, (cluster, np.arange(len(X)))), (len(means), len(X)))[:count]
        mass = np.asarray(members.sum(axis=1)).reshape(-1, 1)
        np.divide(members @ X, mass, out=means[:count], where=mass > 0)
    gaps = X - means[cluster]
    squares, least = dense.row_dots(gaps, gaps), np.full(len(means), np.inf)
    np.minimum.at(least, cluster, squares)
    near = np.flatnonzero(squares <= _TIED * least[cluster])
    clusters, first = np.unique(cluster[near], return_index=True)
    return np.asarray(near[first[clusters < count]])


def _nearest(X: Array, means: Array) -> Array:
    """By a kernel that falls with distance, never to zero, and whose tiles do not cancel."""
    nearest, columns = np.empty(len(X), np.intp), _CLOSENESS._columns(means)

    def assign(rows: slice) -> None:
        nearest[rows] = columns.gram(X[rows]).argmax(axis=1)

    threads.run(assign, threads.slices(len(X), max(_FEWEST_ROWS, _BLOCK // len(means))))
    return nearest
