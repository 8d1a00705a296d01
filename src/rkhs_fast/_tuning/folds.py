"""Cross-validation by real fits, for the losses whose left-out predictions have no closed form."""

import math
from typing import NamedTuple

import numpy as np

from .._exact.solve import solve_exact
from .._linalg.dense import dot
from .._linalg.spreads import deviations, tamed
from .._model import KernelModel
from .._native.types import Array
from .._problem import Monitor, Problem, Rows, Settings
from .._problem.arguments import as_problem
from .._problem.fence import fence_for
from .._problem.levels import levelled
from .._problem.targets import moments
from .._runtime.clock import TimeUp
from ..kernels import Kernel
from ..losses import Loss
from .groups import Groups
from .judge import LEAST_NOISE, best_level, height, ignores_outliers, without_outliers
from .reg import walk
from .trials import Log

#: The most rows that are cross-validated, the folds, and the tolerance of a fit to one.
FOLD_ROWS, _FOLDS, _ROUGH = 1000, 4, 1e-3
#: The ratio between the regs that are tried, and the most steps from the first.
_REG_STEP, _REACH = 4.0, 6


class Scores(NamedTuple):
    mean_loss: float
    #: Without what is the same for every fit: the part of outliers, and any constant.
    compared: float


UNKNOWN = Scores(math.nan, math.inf)


def stiffness(sample: Groups, loss: Loss, size: float | None = None) -> float:
    """The loss over the square loss, at residuals of this size: the ratio of regs that act alike.

    By default the size is y's standard deviation.
    """
    if loss._quadratic or loss._targets in ("signs", "probabilities"):
        return 1.0
    if not loss._robust:  # it need not depend on the residual alone, but it has a curvature
        level = np.tile(best_level(sample, loss), (len(sample.y), 1))
        curvatures = loss._pointwise().evaluate(level, sample.y)[2]
        return dot(sample.p, curvatures.mean(axis=1)) / 2
    if size is None:
        sizes = deviations(tamed(sample.y, sample.p), sample.p)
        size = float(np.hypot.reduce(sizes)) / math.sqrt(len(sizes))
    values = loss._pointwise().evaluate(np.array([[size], [-size]]), np.zeros((2, 1)))[0]
    return float(values.mean()) / size / size if size else 0.0


class Folds:
    """A reg is that of all the data."""

    def __init__(self, sample: Groups, loss: Loss, intercept: bool, log: Log) -> None:
        self._loss, self._intercept, self._log = loss, intercept, log
        self._robust = ignores_outliers(sample, loss)
        self._previous: dict[int, KernelModel] = {}
        self._ordinary: Array | None = None
        fold = np.random.default_rng(0).permutation(sample.n_groups) % _FOLDS
        needed = {"signs": [True, False], "probabilities": [True, False], "counts": [True]}.get(
            loss._targets, []
        )
        # The sample may have missed a rare class or count. The first of each is never held out.
        for positive in needed:
            present = ((sample.y > 0) == positive).any(axis=0)
            sample = sample._replace(y=np.ascontiguousarray(sample.y[:, present]))
            fold[sample.group[((sample.y > 0) == positive).argmax(axis=0)]] = -1
        self._sample, self._fold = sample, fold[sample.group]
        if not sample.y.size or sample.n_groups == 1:
            self._fold[:] = -1

    def _predictions(self, kernel: Kernel, reg: float) -> Array:
        f = np.zeros_like(self._sample.y)
        for index in np.unique(self._fold[self._fold >= 0]):
            X, y, p, *_, share = self._sample.take(np.flatnonzero(self._fold != index))
            problem = as_problem(
                X,
                y,
                kernel,
                reg=reg / share,
                loss=self._loss,
                sample_weight=p,
                intercept=self._intercept,
            )
            if (fence := fence_for(problem)) is not None:
                problem = fence.around(problem)
            # Not the public fits, which warn: a fit that stops short is judged as it stands.
            monitor = Monitor(problem, clock=self._log.clock)
            settings = Settings(np.random.default_rng(0), monitor, tol=_ROUGH)
            start = problem.start_from(self._previous[index]) if index in self._previous else None
            model = problem.model(solve_exact(problem, settings, start=start))
            self._log.clock.check()
            rows = np.flatnonzero(self._fold == index)
            self._previous[index], f[rows] = model, model.predict(self._sample.X[rows])
        return f

    def scores(self, kernel: Kernel, reg: float) -> Scores:
        if not (held := self._fold >= 0).any():
            return Scores(0.0, 0.0)
        try:
            self._log.clock.check()
            f = self._predictions(kernel, reg)[held]
        except TimeUp:
            return UNKNOWN
        self._log.tick()
        y, p = self._sample.y[held], self._sample.p[held] / self._sample.p[held].sum()
        if self._ordinary is None:
            self._ordinary = (
                f + without_outliers(y - f, p, deviations(tamed(y, p), p)) if self._robust else y
            )
        # This problem's loss is 0 at its least, so that ratios of it have a meaning.
        rows = Rows(y, y, p, 1.0)
        own = levelled(
            Problem(rows, kernel, self._loss, reg, False, None, y.shape[1:], True, moments(rows))
        )
        whole, ordinary = (
            dot(p, own.loss._pointwise().evaluate(f, t)[0]) for t in (y, self._ordinary)
        )
        return Scores(whole + own.floor, max(ordinary, 0.0))

    def best_reg(self, kernel: Kernel, start: float) -> tuple[float, dict[float, Scores]]:
        """With the scores of each reg that was tried."""
        sample = self._sample
        least = LEAST_NOISE * height(sample, kernel) * sample.share / sample.n_groups
        least *= stiffness(sample, self._loss) or 1.0
        first = max(start, _REG_STEP * least)
        tried: dict[float, Scores] = {}

        def reg_at(step: int) -> float:
            return max(first * _REG_STEP**step, least)

        def error(step: int) -> float:
            if (reg := reg_at(step)) not in tried:
                tried[reg] = self.scores(kernel, reg)
            return tried[reg].compared

        error(0)
        return reg_at(walk(error, 0, -_REACH, _REACH)), tried
