"""The search for the prior with the highest evidence."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from .._centers.loop import MAX_STEPS, Judge, Loop
from .._centers.selection import select
from .._native.lbfgs import Point, lbfgs
from .._native.types import Array, Points
from .._problem import Problem, Settings, Solution
from .._problem.sums import kernel_height
from .._problem.targets import moments
from .._runtime.arrays import FLOAT64, distinct_rows
from ..kernels import Kernel
from ..kernels._starts import amplified, suited
from .evidence import Evidence, Found, varying
from .posterior import harmonic_mean
from .space import Prior, Space
from .sweep import swept

#: By default a search ends when a window of steps gains less than this for each target. The second
#: is for a start, and for a bound, whose centres could creep on for thousands of steps.
TOL, ROUGH_TOL = 1e-6, 5e-4
#: Starts are tried at these multiples of the data's radius, and these ratios of noise to signal.
_STRETCHES, _RATIOS = (1.0, 1 / 3, 1 / 10, 1 / 30), (0.3, 0.01)
#: A signal that no start sees looks like noise, so the shortest scales score best, and there K is
#: diagonal and has no slope. A search that leaves over this share of y's variance is therefore
#: tried again from these stretches and ratios, at which K still couples the rows.
_UNEXPLAINED, _RETRIES = 0.25, ((1 / 3, 1.0), (1.0, 1.0), (1 / 3, 0.01))
#: Rows that are equal in both x and y raise the likelihood without bound as the noise falls, though
#: they may be mere copies of a record. They cannot take the noise below this share of K(x, x).
_COPIED = 1e-5
#: A problem with over twice this many rows is first searched on this many.
_SAMPLE = 800
#: A sample may miss a feature, and send its scale to where no gradient leads back. So no scale
#: leaves that search longer than this multiple of the data's radius, as a logarithm.
_SAMPLE_REACH = 3.0
#: The first trial's largest entry, if centres move. They move together, which bends the bound more
#: than any one's slope suggests.
_FIRST_MOVE = 0.02
#: The rows that show K's height and the features' spreads.
_TYPICAL = 2048


class _AnyNoise(Judge):
    def compares(self, first: Solution, second: Solution) -> bool:
        return True


def best_prior(
    problem: Problem,
    settings: Settings,
    *,
    noise: Array | None = None,
    learn: bool = True,
    given: bool = True,
    n_units: int | None = None,
) -> Found:
    """Maximise the likelihood, or with `n_units` a bound on it. Some output of y must vary.

    The problem's kernel gives the form, and is one of the starts if its parameters are `given`. It
    gains an amplitude if it lacks one and they are to be learned. `noise` is fixed, as one number
    or one for each row, or None to learn it. `tol` is a gain in evidence for each target, and the
    monitor sees only the last stage.
    """
    whole = Evidence(problem, learn, noise, typical_rows(problem, settings))
    with np.errstate(all="ignore"):  # a trial that overflows is seen to have failed
        found = _staged(whole, settings, given, n_units)
        if (
            noise is not None
            or n_units
            or settings.exhausted
            or not _owed_to_copies(whole, found, settings)
        ):
            return found
        start, left = found.prior._replace(ratio=_COPIED), _steps_left(settings)
        return _climb(replace(whole, quietest=_COPIED), start, settings.but(max_iter=left))


def typical_rows(problem: Problem, settings: Settings) -> Points:
    return settings.sample(problem.rows, _TYPICAL).X


def _staged(whole: Evidence, settings: Settings, given: bool, n_units: int | None) -> Found:
    problem, noise = whole.problem, whole.noise
    if n_units is None and problem.rows.shape[0] <= 2 * _SAMPLE:
        starts = _starts(whole, given)
        start = _race(whole, starts, settings).prior if starts[1:] else starts[0]
        found = _climb(whole, start, settings)
        if settings.exhausted or (other := _retried(whole, found, settings)) is found:
            return found
        return _climb(whole, other.prior, settings.but(max_iter=_steps_left(settings)))
    rough = _from_sample(whole, settings, given)
    if n_units is None:
        return _climb(whole, max([rough, *_starts(whole, given)], key=whole), settings)
    centers = select(problem.but(kernel=rough.kernel), "pivoted", n_units, settings).X
    rough = rough._replace(centers=rough.kernel._own(centers, FLOAT64))
    if noise is not None:
        whole = replace(whole, noise=np.asarray(harmonic_mean(noise)))
    elif more := [rough._replace(ratio=ratio) for ratio in _RATIOS if ratio > rough.ratio]:
        # The bound counts what the centres cannot explain as noise, so it may want much more.
        rough = max(rough, *more, key=whole)
    start, bends = swept(whole, rough, settings)
    return _climb(whole, start, settings, bends)


def _from_sample(whole: Evidence, settings: Settings, given: bool) -> Prior:
    problem, noise = whole.problem, whole.noise
    rows, indices = problem.rows.sample(_SAMPLE, settings.rng)
    some = noise if noise is None or not noise.ndim else noise[indices]
    small = replace(whole, problem=problem.but(rows=rows, moments=moments(rows)), noise=some)
    if not varying(small.problem).any():  # as with rare events
        kernel = suited(problem.kernel, whole.typical) if whole.learned or not given else None
        return Prior(_to_height(whole, kernel) if kernel else problem.kernel, _RATIOS[0])
    found = _race(small, _starts(small, given), settings)
    return _retracted(small, _retried(small, found, settings).prior)


def _retried(evidence: Evidence, found: Found, settings: Settings) -> Found:
    """`found`, or a better end of a rough search from another start."""
    tries = {(s, ratio if evidence.noise is None else 1.0): None for s, ratio in _RETRIES}
    for stretch, ratio in tries if evidence.learned else ():
        if found.objective <= _UNEXPLAINED:
            break
        kernel = _to_height(evidence, suited(evidence.problem.kernel, evidence.typical, stretch))
        with suppress(ValueError):  # a start that cannot be computed
            other = _race(evidence, [Prior(kernel, ratio)], settings)
            found = other if other.objective < found.objective else found
    return found


def _owed_to_copies(evidence: Evidence, found: Found, settings: Settings) -> bool:
    """Whether the noise is below `_COPIED`, and would not be if equal records counted once."""
    if found.prior.ratio >= _COPIED:
        return False
    rows = evidence.problem.rows.in_memory("")
    first, _ = distinct_rows(np.c_[distinct_rows(rows.X)[1], rows.y])
    if len(first) == len(rows.y):
        return False
    rows = rows[first].standing_for_all(None)
    once = replace(evidence, problem=evidence.problem.but(rows=rows, moments=moments(rows)))
    return _race(once, [found.prior._replace(ratio=_RATIOS[-1])], settings).prior.ratio > _COPIED


def _steps_left(settings: Settings) -> int | None:
    return settings.max_iter and settings.max_iter - len(settings.monitor.history)


def _starts(evidence: Evidence, given: bool) -> list[Prior]:
    """The best that the data suggest, and the best with the kernel's own parameters."""
    kernel, groups = evidence.problem.kernel, []
    if evidence.learned or not given:
        groups.append([suited(kernel, evidence.typical, stretch) for stretch in _STRETCHES])
        groups = [[_to_height(evidence, k) for k in group] for group in groups + [[kernel]] * given]
    ratios = _RATIOS if evidence.noise is None else _RATIOS[:1]
    scored = (
        max(((evidence(start := Prior(k, r)), start) for k in group for r in ratios), key=_first)
        for group in groups or [[kernel]]
    )
    first, *others = scored
    return [first[1]] + [start for value, start in others if value > -math.inf]


def _first(pair: tuple[float, Prior]) -> float:
    return pair[0]


def _to_height(evidence: Evidence, kernel: Kernel) -> Kernel:
    height = kernel_height(kernel, evidence.typical)
    return amplified(kernel, math.exp(evidence.log_spread) / height)


def _race(evidence: Evidence, starts: list[Prior], settings: Settings) -> Found:
    """The best end of a rough search from each start."""
    ends = (_climb(evidence, s, settings.inner(evidence.problem, ROUGH_TOL)) for s in starts)
    return min(ends, key=lambda end: end.objective)


def _retracted(evidence: Evidence, prior: Prior) -> Prior:
    if not evidence.learned:
        return prior
    kernel = prior.kernel
    longest = suited(kernel, evidence.typical).parameters + _SAMPLE_REACH
    parameters = np.minimum(kernel.parameters, np.where(kernel._is_scale, longest, np.inf))
    return prior._replace(kernel=kernel.with_parameters(parameters))


def _climb(
    evidence: Evidence, start: Prior, settings: Settings, bends: Array | float = 1.0
) -> Found:
    """`bends` is a multiple of the curvature in each entry of the space."""
    space = Space(start, evidence.learned, evidence.typical, evidence.quietest)
    tol = settings.tolerance(TOL if start.centers is None else ROUGH_TOL)
    first = evidence.point(space, np.zeros(space.size))
    loop = Loop(first.detail, _AnyNoise(), settings.monitor, max_steps=settings.cap(MAX_STEPS))
    # Each centre's slope is small long before they have all arrived.
    flat = evidence.mass * (tol if start.centers is None else min(tol, TOL))
    loop.run(_steps(evidence, space, first, flat, bends), 2 * tol)
    return cast(Found, loop.best.but(stop_reason=loop.reason or loop.last.stop_reason))


def _steps(
    evidence: Evidence, space: Space, first: Point[Found], flat: float, bends: Array | float
) -> Iterator[Solution]:
    """Until no slope is over `flat`, or no step gains."""

    def evaluate(x: Array, near: Point[Found]) -> Point[Found]:
        try:
            return evidence.point(space, x)
        except (ValueError, OverflowError):  # the line search draws back
            return Point(x, math.inf, np.zeros_like(x), near.detail)

    point, steepest = first, float(np.abs(first.gradient / bends).max())
    rate = (_FIRST_MOVE if "centers" in space.wrt else 1.0) / max(steepest, 1.0)
    steps = lbfgs(evaluate, lambda gradient, _: rate * gradient / bends, first)
    while np.abs(point.gradient).max() > flat:
        if (found := next(steps, None)) is None:
            yield point.detail.but(stop_reason="rounding")
            return
        yield (point := found).detail
