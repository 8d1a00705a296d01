"""`solve_local`, which fits a coarse model and then cells to its residuals.

The coarse model has fixed centres and sees all the rows. Each cell is an exact fit to the residuals
at its own points, with the same kernel and the same noise, reg / p. The cells double in size for as
long as that lowers the left-out error by much.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._centers.plan import UnitPlan
from .._data import Problem, Rows, Settings
from .._data.loss_floor import without_loss_floor
from .._data.outliers import clipping_for
from .._data.polynomials import detrended
from .._data.rows import moments
from .._data.trend import NO_TREND
from .._gp.cells import cell_variances, noise_groups
from .._gp.posterior import NUGGET, ExactPosterior
from .._model import FitInfo, KernelModel, LocalModel
from .._model.cells import Cells, CellSolution, blended
from .._native.cells import BLENDED
from .._native.types import Array, Points
from .._runtime import memory, progress, threads
from .._runtime.arrays import FLOAT64, frozen, stack
from .._runtime.clock import Clock
from .._runtime.sampling import evenly_spaced
from .._selection.leave_one_out import LeftOut
from .._selection.records import Records
from .._selection.search import SAMPLE_ROWS
from .._selection.time_limit import timed_units
from ..kernels import Kernel
from ..kernels._scaling import centred
from ..losses import _short_form
from .directions import trend_centers
from .layout import Layout, Partitioner
from .probes import HELD_SHARE, Probes, Verdict, held_out
from .reweighting import coarse_loss, working_targets

#: The sizes of cell that are tried, in this order.
_CELL_SIZES = 64, 128, 256
#: The next size is tried if the last lowered the left-out loss by this share.
_MIN_GAIN_TO_GROW = 0.01
#: It is always tried for up to this many points, whose cells cost less than choosing a kernel does.
_FEW_POINTS = 1 << 15
#: A cell of twice the size costs this many times as much for each row.
_GROWTH_COST = 4
#: The coarse model first has the first of these numbers of units. Where the cells lower its loss by
#: less than the share below, it carries the fit, and the second number is tried too.
_UNIT_COUNTS = 256, 1024
_MIN_GAIN_OF_CELLS = 0.05
#: A coarse model has at least this many observations for each unit.
_ROWS_PER_UNIT = 16
#: The coarse model's E is within this share of its minimum. The cells make up the rest.
_COARSE_TOL = 1e-3
#: The coarse model may take this share of the time left.
_COARSE_TIME_SHARE = 0.5
#: Reweighting ends when two rounds have lowered the left-out loss by less than this share.
_MIN_GAIN_PER_ROUND = 0.001
_MAX_ROUNDS = 10
#: This many probes show how much of the kernel the coarse model spans.
_SPAN_ROWS = 64
#: A point with this noise has no effect on its cell.
_NO_WEIGHT = 1e300

#: It takes the arguments of `solve_in_threads`.
CellSolver = Callable[[Cells, Array, Array, Array, Clock], CellSolution]


def solve_in_threads(
    cells: Cells, noise: Array, y: Array, held: Array, clock: Clock
) -> CellSolution:
    """`Cells.solve` for all the cells. Those for which there is no time keep weights of 0."""
    found = CellSolution.zeros(len(cells.members), held[-1], y.shape[1])

    def solve(some: slice) -> None:
        if not clock.is_up():
            cells.solve(some, noise, y, held, found)

    threads.run(solve, cells.tasks(), parallel=cells.kernel._thread_safe)
    return found


class LocalPlan(NamedTuple):
    """What a local fit is asked to do. A size of None is left to the fit."""

    n_units: int | None = None
    cell_size: int | None = None
    solver: CellSolver = solve_in_threads
    #: Whether the model is only a trial, which is not fitted again at a larger size.
    trial: bool = False


QUICK_PLAN = LocalPlan(cell_size=_CELL_SIZES[0], trial=True)


class _Attempt(NamedTuple):
    """Solved cells of one size."""

    fit: "_LocalFit"
    size: int
    layout: Layout
    weights: Array
    noise: Array
    verdict: Verdict | None


def solve_local(
    problem: Problem, records: Records, reg: Any, plan: LocalPlan, settings: Settings
) -> tuple[LocalModel, LeftOut]:
    """The model of the records, and its left-out predictions. `reg` may have one for each output.

    The problem supplies all but the rows and reg.
    """
    points, regs = records.merged(), np.full(problem.k, reg, FLOAT64)
    if problem.trend:  # linear terms of the kernel then no longer swamp the others
        problem = problem.but(kernel=centred(problem.kernel, points.X))
    _require_memory(len(points.p), problem.k, plan.cell_size or _CELL_SIZES[-1])
    held, clock = held_out(points, settings.rng), settings.clock
    cells = Partitioner(problem.kernel, problem.kernel._own(points.X, FLOAT64), settings.rng)

    def fitted(
        n_units: int, size: int | None, held: Array, steps: Sequence[float] = ()
    ) -> _Attempt:
        fit = _LocalFit(problem, records, points, regs, cells, n_units, plan.solver, settings, held)
        return fit.best_attempt([size] if size else _CELL_SIZES, steps)

    n_units, more = (plan.n_units or _unit_count(problem, records, most) for most in _UNIT_COUNTS)
    best = fitted(n_units, plan.cell_size, held)
    if best.verdict is None:  # there is a single point or group, which is its own judge
        model = best.fit.model(best, np.ones(problem.k), reg)
        few = records.thinned(SAMPLE_ROWS, settings.rng)
        f = model.predict(few.X).reshape(few.y.shape)
        return model, LeftOut(few, f, cell_variances(model, few.X))
    if plan.trial:
        return best.fit.model(best, best.verdict.shares, reg), best.verdict.left
    if more > n_units and best.fit.gain_of(best) < _MIN_GAIN_OF_CELLS and not clock.is_up():
        found = fitted(more, best.size, held)
        if not (clock.is_up() or best.fit.gain_of(best, over=found)):
            best, n_units = found, more
    assert best.verdict is not None
    shares, left, _ = best.verdict
    # The coarse model has not seen the probes. If they are many, the fit is repeated with them.
    if points.p[held].sum() > 2 * HELD_SHARE and not clock.is_up():
        found = fitted(n_units, best.size, np.zeros_like(held), best.fit.steps)
        best = best if clock.is_up() else found
    return best.fit.model(best, shares, reg), left


def _require_memory(m: int, k: int, size: int) -> None:
    cell = min(2 * BLENDED * size, m)
    memory.require(
        8 * (m * (2 * BLENDED * k + 24) + 2 * cell**2),
        f"a local model of {m} rows and {k} outputs, with cells of up to {cell} rows",
        "Use a smaller cell_size, or n_units for a model whose memory does not grow with the rows.",
    )


class _LocalFit:
    """A coarse model without the `held` points, and cells that may be tried at several sizes."""

    def __init__(
        self,
        problem: Problem,
        records: Records,
        points: Records,
        regs: Array,
        partitioner: Partitioner,
        n_units: int,
        solver: CellSolver,
        settings: Settings,
        held: Array,
    ) -> None:
        self._problem, self._records, self._points = problem, records, points
        self._regs, self._solver, self._clock, self._held = regs, solver, settings.clock, held
        self._probes = Probes(problem, records, held) if held.any() else None
        self._partitioner, X = partitioner, partitioner.X
        progress.current().stage("coarse model")
        kept = points if problem.loss._quadratic else records
        kept = kept.take(np.flatnonzero(~held[kept.point]))
        centers = X[partitioner.spread_points(n_units, held)]
        if (more := trend_centers(problem.kernel, kept, regs, n_units)).shape[0]:
            centers = stack(more, centers)[: max(n_units, more.shape[0])]
        #: The mean variance of the part of the kernel that the centres cannot represent.
        self._unspanned = _unspanned(
            problem.kernel, centers, X[np.flatnonzero(held)] if held.any() else X
        )
        if problem.loss._quadratic and self._unspanned > 0 and np.ptp(kept.p):
            kept = _evened(kept, float(regs.mean()), self._unspanned)
        self._coarse = _coarse_model(problem, kept, centers, regs, settings)
        self._base, self._diagonal = self._coarse._values(X), problem.kernel._diagonal(X)[:, None]
        #: The local part at each point, about which the loss is replaced by a parabola.
        self._local = np.zeros_like(self._base)
        #: The length of the step in each round of reweighting that has led there.
        self.steps: list[float] = []

    def best_attempt(self, sizes: Sequence[int], steps: Sequence[float]) -> _Attempt:
        """Cells of the best size. Without probes to judge them, reweighting takes these steps."""
        before, last = self._clock.left, None
        best = self._attempt(sizes[0], steps)
        for size in sizes[1:] if self._probes else ():
            costly = len(self._points.p) > _FEW_POINTS
            if len(best.layout.cells) == 1 or (
                costly and self.gain_of(best, last) < _MIN_GAIN_TO_GROW
            ):
                break
            if _GROWTH_COST * (before - self._clock.left) > self._clock.left:
                self._clock.cut_short = True
                break
            before, found = self._clock.left, self._attempt(size, steps)
            if self._clock.is_up() or self.gain_of(best, over=found):
                break
            last, best = best, found
        return best

    def gain_of(self, attempt: _Attempt, over: _Attempt | None = None) -> float:
        """`Probes.gain` of an attempt over another, or by default over the coarse model."""
        probes = self._probes
        assert probes is not None and attempt.verdict is not None
        if over is not None and over.verdict is not None:
            return probes.gain(over.verdict.losses, attempt.verdict.losses)
        return probes.gain(
            probes.losses_at_points(self._base[probes.points]), attempt.verdict.losses
        )

    def _attempt(self, size: int, steps: Sequence[float]) -> _Attempt:
        progress.current().stage(f"cells of size {size}")
        layout = self._partitioner.layout(size, self._held)
        if not self._problem.loss._quadratic:
            self._reweight(layout, steps)
        weights, noise, local, variances = self._solved(layout, with_probes=True)
        if (probes := self._probes) is None:
            return _Attempt(self, size, layout, weights, noise, None)
        # The exact model follows a row's own residual by at least this share.
        least = self._unspanned / (self._unspanned + np.median(noise[probes.points], axis=0))
        least = np.resize(least, len(self._regs))
        verdict = probes.judged(self._base[probes.points], local, variances, self._regs, least)
        return _Attempt(self, size, layout, weights, noise, verdict)

    def _reweight(self, layout: Layout, steps: Sequence[float]) -> None:
        """Move the local part by rounds of reweighting, which the probes do not take part in."""
        blend, probes = layout.anchors.blend(self._partitioner.images), self._probes
        best, count = self._local, len(self.steps)
        at = np.flatnonzero(self._held)
        least = probes.losses_at_points((self._base + best)[at]) if probes else best
        for turn in range(len(steps) if probes is None else _MAX_ROUNDS):
            weights = self._solved(layout, with_probes=False)[0]
            if self._clock.is_up():
                break
            values = layout.cells.values(layout.cells.points, blend, weights)
            change = blended(blend.shares, values) - self._local
            if probes is None:
                step, losses = steps[turn], least
            else:
                step, losses = probes.best_step(self._base[at] + self._local[at], change[at])
            self._local = self._local + step * change
            self.steps.append(step)
            if probes is None or probes.gain(least, losses, 0) > _MIN_GAIN_PER_ROUND:
                best, count, least = self._local, len(self.steps), losses
            elif len(self.steps) > count + 1:
                break
        self._local, self.steps = best, self.steps[:count]

    def _solved(self, layout: Layout, *, with_probes: bool) -> tuple[Array, ...]:
        """The cells' weights and noise, and their predictions and variances at the probes."""
        problem, points, cells, k = self._problem, self._points, layout.cells, self._problem.k
        y, curvatures = points.y - self._base, np.ones((len(points.p), 1))
        if not problem.loss._quadratic:
            f, is_first = self._base + self._local, not (self.steps or with_probes)
            steps, curvatures = working_targets(problem, self._records, f, is_first=is_first)
            y = self._local + steps
        weights = np.empty((len(cells.members), k))
        predictions, variances = np.empty((2, len(layout.held_points), k))
        noise = np.unique(self._regs) if np.ptp(self._regs) == 0 else self._regs
        noise = np.maximum(noise / points.mass[:, None] / curvatures, NUGGET * self._diagonal)
        noise = np.where(self._held[:, None] > with_probes, _NO_WEIGHT, noise.clip(max=_NO_WEIGHT))
        for outputs, own in noise_groups(noise, k):  # such outputs share one factor
            targets = y.take(outputs, axis=1)
            found = self._solver(cells, own, targets, layout.held_starts, self._clock)
            weights[:, outputs], predictions[:, outputs] = found.weights, found.predictions
            variances[:, outputs] = found.variances[:, None]
        return weights, noise, *_at_probes(layout, self._held, predictions, variances)

    def model(self, attempt: _Attempt, shares: Array, reg: Any) -> LocalModel:
        problem, coarse, late = self._problem, self._coarse, self._clock.cut_short
        info = FitInfo(
            loss=_short_form(problem.loss),
            reg=reg,
            effective_reg=reg,
            intercept=bool(problem.trend),
            max_norm=None,
            weighted=problem.weighted,
            objective=math.nan,
            converged=not late,
            stop_reason="time" if late else "validation",
            n_iter=0,
            solver="local",
            rank=coarse.n_units,
        )
        coarse = coarse._but(
            weights=coarse.weights.reshape(coarse.n_units, *problem.outputs),
            intercept=coarse.intercept.reshape(problem.outputs),
            feature_names=problem.feature_names,
            target_names=problem.target_names,
        )
        share = frozen(shares) if problem.outputs else float(shares[0])
        anchors, cells, *_ = attempt.layout
        arrays = frozen(attempt.weights * shares), frozen(attempt.noise)
        return LocalModel(coarse, attempt.size, share, info, anchors, cells, *arrays)


def _unspanned(kernel: Kernel, centers: Points, X: Points) -> float:
    y, noise = np.zeros((centers.shape[0], 1)), NUGGET * kernel._diagonal(centers)
    posterior = ExactPosterior(kernel, centers, y, noise, NO_TREND)
    return float(posterior.variance(X[evenly_spaced(X.shape[0], _SPAN_ROWS)]).mean())


def _evened(points: Records, reg: float, unspanned: float) -> Records:
    """The points with the weights that suit a coarse model. The median point keeps its own.

    To that model, what its centres cannot represent is more noise. Otherwise it would bend wildly
    to pass through a few points that have almost none.
    """
    mass = points.mass / (reg + unspanned * points.mass)
    mass *= np.median(points.mass / mass)
    return points._replace(p=mass / mass.sum(), share=float(mass.sum()))


def _at_probes(layout: Layout, held: Array, *by_member: Array) -> tuple[Array, ...]:
    """Blend values at each probe. One that a full cell has turned away blends its other cells."""
    probe = np.flatnonzero(held).searchsorted(layout.held_points)
    totals = np.bincount(probe, layout.held_shares, held.sum())
    found = np.zeros((len(by_member), len(totals), by_member[0].shape[1]))
    for own, values in zip(found, by_member, strict=True):
        np.add.at(own, probe, (layout.held_shares / totals[probe])[:, None] * values)
    return tuple(found)


def _unit_count(problem: Problem, records: Records, most: float) -> int:
    # A loss other than the square forms K'K many times and for each output, so it gets fewer units.
    most = most if problem.loss._quadratic else most / 2 / math.sqrt(problem.k)
    return math.ceil(min(most, records.counts.sum() / _ROWS_PER_UNIT))


def _coarse_model(
    problem: Problem, kept: Records, centers: Points, regs: Array, settings: Settings
) -> KernelModel:
    """The model of these rows on these centres, with a column for each output."""
    loss, n, k = coarse_loss(problem.loss._stated), centers.shape[0], problem.k
    trend = problem.trend
    weights, coefficients = np.zeros((n, k)), np.zeros((max(trend.size, 1), k))
    levels = np.unique(regs)
    for done, reg in enumerate(levels):
        outputs = np.flatnonzero(regs == reg)
        rows = Rows.normalised(
            kept.X, kept.y.take(outputs, axis=1), kept.p if np.ptp(kept.p) else None
        )
        part = problem.but(rows=rows, outputs=outputs.shape, moments=moments(rows), counted=None)
        part = without_loss_floor(part.but(reg=float(reg / kept.share), loss=loss))
        # Few units would leave detail that misleads a joint fit, so a polynomial comes first.
        part = detrended(part).but(trend=trend.constant)
        if (clipping := clipping_for(part)) is not None:
            part = clipping.around(part)
        start = part.constant(centers).but(centers=centers, weights=weights[:, outputs])
        own = settings.with_time_share(_COARSE_TIME_SHARE / (len(levels) - done))
        found = timed_units(part, UnitPlan(n), own.inner(part, _COARSE_TOL), start)
        settings.clock.cut_short |= own.clock.cut_short
        weights[: len(found.weights), outputs] = found.weights
        coefficients[0, outputs] = found.intercept
        if part.polynomial is not None:
            coefficients[1:, outputs] = part.polynomial.coefficients
    return KernelModel(
        problem.kernel, centers, weights, coefficients[0], trend=trend.polynomial(coefficients)
    )
