"""Choosing centres among the distinct rows of X.

Such centres are the landmarks of the Nystrom method (Williams and Seeger, 2001), or the inducing
points of a sparse Gaussian process. `METHODS` lists the ways to choose them: greedy forward
selection, randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), weighted k-means
(Lloyd, 1982) with each mean moved to its nearest row, and uniform sampling.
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

# Every method chooses from a sample of distinct rows. Spares are its rows beyond the number wanted.
_SAMPLE_SPARES_PER_CENTER = 3
#: This many spares are enough to show the shape of the data.
_MIN_SAMPLE_SPARES = 8192
#: With more spares than this, choosing would cost more than fitting.
_MAX_SAMPLE_SPARES = 16384
#: A sample with too few distinct rows grows by this factor, so that few passes are wasted.
_SAMPLE_GROWTH = 8
#: No sample is enlarged beyond this many rows in search of distinct ones.
_MAX_SAMPLE_ROWS = 1 << 21

#: Greedy selection costs several times the solve for the weights, so "auto" picks at most this many
#: centres by it.
_MAX_GREEDY = 1024
#: Greedy selection examines a pool of candidates, which has them all if there are at most this
#: many.
_MAX_WHOLE_POOL = 2048
_POOL_SPARES_PER_CENTER = 3
_MIN_POOL_SPARES = 256
#: Centres that will move need only start near a good place, so their pool may be smaller.
_MIN_POOL_SPARES_MOVING = 96
#: The cost grows as the pool's square, so past this many spares there is only one for each centre.
_USUAL_POOL_SPARES = 1536
_MAX_POOL_SPARES = 4096

# Greedy selection scores candidates on a sample of the rows. The sample grows with the number of
# centres, which keeps the choice from fitting its noise. It is smaller for centres that will move.
_MIN_SCORING_ROWS = 32768
_SCORING_ROWS_PER_CENTER = 16
_MIN_SCORING_ROWS_MOVING = 4096
_SCORING_ROWS_PER_CENTER_MOVING = 12

#: Kinks are rounded over this share of a typical residual, so that many rows have curvature.
_SMOOTHING_WIDTH = 0.3
#: The rounds of greedy selection end at these shares of all the centres. Doubling keeps the total
#: cost near that of the last round.
_ROUND_SHARES = (0.125, 0.25, 0.5, 1.0)
#: Between rounds, the loss is expanded afresh about a fit of this tolerance.
_ROUND_TOLERANCE = 1e-3

#: Given centres enter the pivoted factor this many at a time, which bounds the dense block.
_GIVEN_BLOCK = 1024

#: Few steps of k-means suffice, since snapping the means to rows undoes what more steps would add.
_KMEANS_STEPS = 10
#: This kernel finds the nearest mean. It falls with distance but never to zero, and its tiles do
#: not suffer from cancellation.
_CLOSENESS = InverseMultiquadric()
#: Rows within this factor of the least squared distance are tied, so that rounding picks no medoid.
_TIE_FACTOR = 1.001
#: A task of `_nearest` has about this many kernel entries, which stay in cache until it searches
#: them.
_TASK_ENTRIES = 2**16
_MIN_TASK_ROWS = 32


class Candidates(NamedTuple):
    """Distinct rows of X that may become centres."""

    X: Points
    p: Array  # summed over the repeats of a row
    indices: Array  # of the rows in their source

    def take(self, index: Array) -> "Candidates":
        return Candidates(self.X[index], self.p[index], self.indices[index])

    def drawn(self, count: int, rng: np.random.Generator) -> Array:
        """The indices of up to `count` candidates, drawn in proportion to p without replacement."""
        return np.argsort(random_keys(self.p, rng))[:count]

    def without(self, taken: Points | None) -> "Candidates":
        if taken is None or not taken.shape[0]:
            return self
        _, group = distinct_rows(stack(self.X, taken))
        return self.take(np.flatnonzero(~np.isin(group[: len(self.p)], group[len(self.p) :])))


#: A selector gives the indices of up to `count` candidates to add to a solution's centres.
Selector = Callable[[Problem, Solution, Candidates, int, Settings], Array]


def select_centers(
    problem: Problem,
    method: str,
    count: int,
    settings: Settings,
    start: Solution | None = None,
    *,
    will_move: bool = False,
) -> Candidates:
    """Choose `count` rows that are not yet centres of `start`, or as many as there are.

    With `will_move` an approximate choice is enough, so greedy selection examines fewer candidates
    and scores them on fewer rows.
    """
    taken = None if start is None else start.centers
    found = draw_candidates(problem.rows, count, taken, settings.rng)
    if count >= len(found.p):
        return found
    start = start or problem.constant(found.X)
    total = len(start.weights) + (min(count, _MAX_GREEDY) if method == "auto" else count)
    size = _greedy_rows(total, will_move)
    if problem.rows.shape[0] > size and method in ("auto", "greedy"):
        problem = problem.but(rows=settings.sample(problem.rows, size))
    if will_move and method in ("auto", "greedy"):
        found = found.take(np.sort(found.drawn(_moving_pool_size(count), settings.rng)))
    chosen = METHODS[method](problem, start, found, count, settings)
    if len(chosen) < count:  # the method sees no gain in the other rows, or cannot afford them
        others = found.drawn(len(found.p), settings.rng)
        chosen = np.concatenate([chosen, others[~np.isin(others, chosen)]])[:count]
    return found.take(chosen)


def draw_candidates(
    source: Source, count: int, taken: Points | None, rng: np.random.Generator
) -> Candidates:
    """A few times `count` distinct rows that are not among `taken`, or fewer if X has no more."""
    size = count + max(
        _MIN_SAMPLE_SPARES, min(_SAMPLE_SPARES_PER_CENTER * count, _MAX_SAMPLE_SPARES)
    )
    while True:
        rows, indices = source.sample(size, rng)
        first, group = distinct_rows(rows.X)
        found = Candidates(rows.X[first], np.bincount(group, rows.p), indices[first]).without(taken)
        if len(found.p) >= count or len(indices) < size or size >= _MAX_SAMPLE_ROWS:
            return found
        size = min(_SAMPLE_GROWTH * size, _MAX_SAMPLE_ROWS)


def selection_work(method: str, m: int, n: int, entry: float, *, will_move: bool) -> float:
    """About the multiply-adds of `select_centers`, where an entry of K costs `entry`."""
    if method not in ("auto", "greedy"):
        return 0 if method == "uniform" else min(m, 16 * n + 8192) * n * (n + entry)
    count = min(n, _MAX_GREEDY) if method == "auto" else n
    pool = _pool_size(count, min(m, _moving_pool_size(count)) if will_move else m)
    return min(m, _greedy_rows(count, will_move)) * pool * (pool / 2 + entry) + pool**2 * count


def _greedy_rows(n: int, will_move: bool) -> int:
    if will_move:
        return max(_MIN_SCORING_ROWS_MOVING, _SCORING_ROWS_PER_CENTER_MOVING * n)
    return max(_MIN_SCORING_ROWS, _SCORING_ROWS_PER_CENTER * n)


def _moving_pool_size(count: int) -> int:
    return count + max(_POOL_SPARES_PER_CENTER * count, _MIN_POOL_SPARES_MOVING)


def _pool_size(count: int, available: int) -> int:
    spare = min(
        max(_POOL_SPARES_PER_CENTER * count, _MIN_POOL_SPARES),
        max(count, _USUAL_POOL_SPARES),
        _MAX_POOL_SPARES,
    )
    return available if available <= _MAX_WHOLE_POOL else count + spare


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
    """Forward selection in rounds. A loss that is not quadratic is expanded afresh for each."""
    n, problem = len(start.weights), smoothed(problem, _SMOOTHING_WIDTH, settings, start)
    rounds = np.array([1.0] if problem.loss._quadratic else _ROUND_SHARES)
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


def _auto(
    problem: Problem, start: Solution, found: Candidates, count: int, settings: Settings
) -> Array:
    """Greedy selection, as far as it is affordable. `select_centers` draws the rest uniformly."""
    room = count if count <= _MAX_GREEDY else _MAX_GREEDY - len(start.weights)
    return _greedy(problem, start, found, room, settings) if room > 0 else np.empty(0, np.intp)


METHODS: dict[str, Selector] = {
    "auto": _auto,
    "greedy": _greedy,
    "pivoted": _pivoted,
    "kmeans": _kmeans,
    "uniform": _uniform,
}


def medoids(X: Array, p: Array, seeds: Array, fixed: Array) -> Array:
    """Run weighted k-means from the rows `seeds`, and give each cluster's row nearest to its mean.

    The `fixed` points have clusters too, but stay where they are. scipy's k-means takes no weights,
    so it cannot serve here.
    """
    origin = np.median(X, axis=0)
    X, count = X - origin, len(seeds)
    means = np.vstack([X[seeds], fixed - origin])
    for _ in range(_KMEANS_STEPS):
        cluster = _nearest(X, means)
        members = sparse.csr_array((p, (cluster, np.arange(len(X)))), (len(means), len(X)))[:count]
        mass = np.asarray(members.sum(axis=1)).reshape(-1, 1)
        np.divide(members @ X, mass, out=means[:count], where=mass > 0)
    gaps = X - means[cluster]
    squares, least = dense.row_dots(gaps, gaps), np.full(len(means), np.inf)
    np.minimum.at(least, cluster, squares)
    near = np.flatnonzero(squares <= _TIE_FACTOR * least[cluster])
    clusters, first = np.unique(cluster[near], return_index=True)
    return np.asarray(near[first[clusters < count]])


def _nearest(X: Array, means: Array) -> Array:
    """The index of the nearest mean, for each row."""
    nearest, columns = np.empty(len(X), np.intp), _CLOSENESS._columns(means)

    def assign(rows: slice) -> None:
        nearest[rows] = columns.gram(X[rows]).argmax(axis=1)

    threads.run(assign, threads.slices(len(X), max(_MIN_TASK_ROWS, _TASK_ENTRIES // len(means))))
    return nearest
