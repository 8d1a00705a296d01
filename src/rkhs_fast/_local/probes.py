"""Holding points out of a local fit, to judge it.

The coarse model does not see these *probes*. A cell takes them as its last members, so that one
Cholesky factor gives both its fit to all its members and its prediction of the probes from the
others. Their left-out errors choose the size of the cells and the local part's share, and calibrate
error bars and probabilities.
"""

from typing import NamedTuple

import numpy as np

from .._data import Problem
from .._linalg.statistics import quantiles, z_score
from .._native.types import Array
from .._selection.leave_one_out import LeftOut, of_records
from .._selection.records import Records, class_members
from .._selection.search import SAMPLE_ROWS

#: This share of the points is held out, within the next two bounds. At the upper one, a gain of 1%
#: in the loss stands out from the probes' own noise.
HELD_SHARE = 1 / 16
_MIN_PROBES = 512
_MAX_PROBES = 16384
#: The lower bound gives way where it would hold out more than this share.
_MAX_HELD_SHARE = 1 / 4
#: Within that share, each class has this many probes.
_CLASS_PROBES = 24
#: The local part's share is chosen among these.
_SHARES = np.arange(21) / 20
#: A parabola that lies above the loss gives too short a step, so these multiples are tried.
_STEP_LENGTHS = 1.0, 2.0, 4.0
#: Losses above this quantile may be those of outliers.
_ORDINARY_LEVEL = 0.75


def held_out(points: Records, rng: np.random.Generator) -> Array:
    """A mask of the points to hold out. Groups are held out whole, and never all of them."""
    m, groups = len(points.p), points.n_groups
    count = min(np.clip(HELD_SHARE * m, _MIN_PROBES, _MAX_PROBES), _MAX_HELD_SHARE * m)
    # Groups differ more than rows do, so as many groups are wanted as would otherwise be rows.
    ranks = rng.permutation(groups)[points.group]
    held = ranks < min(np.ceil(min(count, _MAX_HELD_SHARE * groups)), groups - 1)
    for members in class_members(points.y).T if points.labels else ():
        own = np.unique(ranks[members])
        # A rare class needs probes of its own, and the coarse model needs every class.
        held |= np.isin(ranks, own[: int(min(_CLASS_PROBES, _MAX_HELD_SHARE * len(own)))])
        if held[members].all():
            held &= ~np.isin(ranks, own[len(own) // 2 :])
    return held


class Verdict(NamedTuple):
    """The best share of the local part for each output, and the probes' results at it."""

    shares: Array
    left: LeftOut
    #: A column for each output, or one for all if they are classes.
    losses: Array


class Probes:
    """Judges predictions of the held-out points by the problem's loss on their records."""

    def __init__(self, problem: Problem, records: Records, held: Array) -> None:
        self.points = np.flatnonzero(held)
        self._drawn = self._records = rows = records.take(np.flatnonzero(held[records.point]))
        self._merged, self._loss = rows.merged(), problem.loss._stated
        if (
            records.has_one_class_each
        ):  # each class gets back the weight that it has in all the rows
            everywhere, here = (each.p @ class_members(each.y) for each in (records, rows))
            p = rows.p * (class_members(rows.y) @ (everywhere / np.where(here > 0, here, 1)))
            self._records = rows._replace(p=p / p.sum())

    def judged(
        self, coarse: Array, local: Array, variances: Array, regs: Array, least: Array
    ) -> Verdict:
        """The verdict on predictions that leave out each probe whole. All have a row for each.

        Each output's share is at least `least`. That or 1 stands, unless another wins by a standard
        error.
        """
        rows = self._records
        # A prediction is linear in the share, even after a probe's other observations are put back.
        none, whole = (self._left_out(f, variances, regs) for f in (coarse, coarse + local))
        change = whole.f - none.f
        least = np.round(least if len(least) == self.losses(none.f).shape[1] else least.mean(), 1)
        grid = np.maximum(_SHARES[:, None], least)
        means = np.array([rows.p @ self.losses(none.f + share * change) for share in grid])
        best = np.maximum(_SHARES[means.argmin(axis=0)], least)
        ends = np.where(means[0] < means[-1], least, 1.0)
        gains = self.losses(none.f + ends * change) - self.losses(none.f + best * change)
        shares = np.where([self._z_score(own) > 1 for own in gains.T], best, ends)
        f = none.f + shares * change
        # Points of many records would make calibration slow, so it gets a sample of them.
        few = rows._replace(X=np.arange(len(f))).thinned(SAMPLE_ROWS, np.random.default_rng(0))
        left = LeftOut(few._replace(X=rows.X[few.X]), f[few.X], whole.variances[few.X])
        return Verdict(np.resize(shares, len(regs)), left, self.losses(f))

    def gain(self, old: Array, new: Array, margin: float = 1.0) -> float:
        """The largest share by which an output's loss fell beyond `margin` standard errors."""
        p, sizes = self._records.p, old
        if self._loss._robust or self._loss._targets in ("any", "counts"):
            # Such a loss may include large constants, as for an outlier.
            sizes = np.minimum(old, quantiles(old, p, _ORDINARY_LEVEL)) - old.min(axis=0)
        sure = [
            1 - margin / z if (z := self._z_score(own)) > margin else 0 for own in (old - new).T
        ]
        return abs(float((sure * (p @ (old - new)) / np.maximum(p @ sizes, 1e-300)).max()))

    def best_step(self, f: Array, change: Array) -> tuple[float, Array]:
        """The best multiple of a change in the probes' predictions f, and the losses there."""
        losses = {step: self.losses_at_points(f + step * change) for step in _STEP_LENGTHS}
        best = min(losses, key=lambda step: (self._records.p @ losses[step]).sum())
        return best, losses[best]

    def losses(self, f: Array) -> Array:
        """The loss of each record at the predictions f."""
        y, evaluate = self._records.y, self._loss._pointwise().evaluate
        if self._records.labels or self._loss._targets == "any":
            return np.asarray(evaluate(f, y)[0][:, None])
        pairs = zip(f.T[:, :, None].copy(), y.T[:, :, None].copy(), strict=True)
        return np.column_stack([evaluate(*pair)[0] for pair in pairs])

    def losses_at_points(self, f: Array) -> Array:
        return self.losses(f[self._records.point])

    def _left_out(self, f: Array, variances: Array, regs: Array) -> LeftOut:
        rows, points = self._drawn, self._merged
        if not self._loss._quadratic:
            return LeftOut(rows, f[rows.point], variances[rows.point])
        return of_records(rows, points, f, variances, regs / points.mass[:, None])

    def _z_score(self, gains: Array) -> float:
        rows = self._records
        return z_score(gains, rows.p, rows.counts, rows.group if rows.grouped else None)
