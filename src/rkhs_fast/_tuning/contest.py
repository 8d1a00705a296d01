"""Choosing a kernel. The likelihood proposes, and the loss on left-out rows decides."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._centers.selection import select
from .._problem import Monitor, Settings
from .._runtime.arrays import is_dense
from .._weights.spectrum import Spectrum
from ..kernels import Exponential, Gaussian, Kernel, Matern
from .candidates import MANY_ROWS, Proposer, halfway
from .climb import Guess, Terms
from .judge import Judge, Verdict
from .reg import walk
from .trials import Log, Request

#: Features keep their own scales unless that raises the left-out error by this factor at first.
_HOPELESS = 1.1
#: Outputs whose errors differ by more than this factor do not share a reg in the likelihood.
_UNLIKE = 50.0
#: The likelihood's least ratio of noise to signal with several outputs or few units, and with
#: unlike outputs. One without noise would widen the kernel without end, which suits no other.
_MODEST, _HUMBLE = 1e-6, 1e-3
#: Two steps of a climb must gain this much log likelihood in all the rows, or the second in each.
_GAIN, _MOST_GAIN = 8.0, 0.01
#: Outliers spoil the first kernel, which then spoils their neighbours, so they are sought again.
_DISCOUNTS = 2
#: The most rounds in which scales follow the gradients of a fit.
_ROUNDS = 3
#: The judge stretches a kernel by powers of this, up to so many times.
_STRETCH, _STRETCHES = 1.5, 6
#: A kernel changes only if that brings the error below this share.
_WORTH = 0.99
#: The most units for which a kernel is widened, and the rows that say how much.
_FEW_UNITS, _WIDENING_ROWS = 400, 1600
#: What each learned parameter adds to the log loss of all the rows. Akaike's 1 is too little for
#: the best of several kernels.
_PRICE = 2.0


class Contest:
    """`fixed` is the reg of the square loss, if that is not to be chosen."""

    def __init__(self, judge: Judge, request: Request, fixed: float | None, log: Log) -> None:
        self._judge, self._request, self._fixed, self._log = judge, request, fixed, log
        #: Whether the likelihood may be a poor guide to the width.
        self._misled = judge.pooled or judge.robust or len(judge.merged.p) > MANY_ROWS
        self._misled |= judge.merged.is_grouped
        self._k = len(judge.unit)
        self._least = _MODEST * (self._k > 1 or request.n_units is not None)

    @property
    def _proposer(self) -> Proposer:
        judge = self._judge
        least = max(judge.least, self._least * float(judge.merged.mass.mean()))
        gain = min(_GAIN / len(judge.merged.p), _MOST_GAIN)
        return Proposer(judge.merged, Terms(self._fixed, least, judge.pooled, gain), self._log)

    def finalists(self) -> list[Verdict]:
        """The best, and perhaps the next."""
        merged, n_units = self._judge.merged, self._request.n_units
        dense = is_dense(merged.X)
        if merged.n_groups < 3 or (dense and not merged.X.any()) or not merged.y.any():
            self._judge.arrange((plain := self._proposer.plain()).kernel)
            return [self._judged(plain)]
        first, *rest = sorted(self._of_dense() if dense else self._of_sparse(), key=self._fair)
        first = self._polished(first) if self._misled else self._at_best_reg(first)
        if n_units is not None and n_units < min(len(merged.p), _FEW_UNITS):
            return [self._judged(self._widened(first, n_units))]
        return [self._judged(guess) for guess in (first, *rest[:1])]

    def _of_sparse(self) -> Iterator[Guess]:
        self._judge.arrange(self._proposer.plain().kernel)
        for family in (Matern, Gaussian, Exponential)[: 2 if self._request.n_units else 3]:
            yield self._polished(self._proposer.widths(family)[0])
            if self._log.late:
                return

    def _of_dense(self) -> list[Guess]:
        (alike, shaped), pooled, request = self._first(), self._judge.pooled, self._request
        if self._log.late:
            return [shaped]
        # Labels, rows that nearly repeat, or a y that is flat in places mislead the likelihood.
        tied = self._fair(shaped) > _HOPELESS * self._fair(alike)
        self._misled |= tied or self._least == _HUMBLE
        found = [alike := self._polished(alike) if tied or pooled else alike]
        if self._judge.merged.is_grouped:  # a narrow kernel can pass for the groups' own effects
            found.append(self._proposer.plain())
        if pooled and not self._log.late:
            found.append(self._polished(self._proposer.widths(Gaussian)[0]))
        if pooled and len(self._judge.merged.p) <= MANY_ROWS and not self._log.late:
            found.append(self._polished(halfway(min(found, key=self._fair), shaped)))
        if tied or pooled:
            found += self._by_relevance(min(found, key=self._fair))
        if not self._log.late:
            options = {"tied": tied, "smooth": bool(request.n_units), "matrix": request.matrix}
            others = self._proposer.others(alike if tied else shaped, **options)
            found += others[:1] if self._log.late else others
        return [shaped, *found]

    def _first(self) -> tuple[Guess, Guess]:
        """`Proposer.first`, and again if that shows outliers, or outputs of unlike noise."""
        judge = self._judge
        alike, shaped = self._proposer.first()
        for _ in range(_DISCOUNTS * judge.robust):
            if self._log.late or not judge.discount_outliers(shaped.kernel, shaped.reg):
                break
            alike, shaped = self._proposer.first()
        judge.arrange(shaped.kernel)
        apart = self._k > 1 and self._request.own_regs and self._fixed is None and not judge.pooled
        if apart and not self._log.late:
            errors = self._judged(shaped).errors
            if errors.max() > _UNLIKE * errors[judge.merged.y.any(axis=0)].min():
                self._least, noisy = _HUMBLE, errors > errors.max() / math.sqrt(_UNLIKE)
                alike, shaped = self._proposer.first(np.where(noisy, 1, 1 / _UNLIKE))
                judge.arrange(shaped.kernel)
        return alike, shaped

    def _by_relevance(self, last: Guess) -> Iterator[Guess]:
        for _ in range(_ROUNDS * (self._judge.merged.X.shape[1] > 1)):
            if self._log.late:
                return
            guess = self._proposer.by_relevance(last)
            if self._judged(guess).error > _WORTH * self._judged(last).error:
                return
            yield (last := self._polished(guess))

    def _judged(self, guess: Guess) -> Verdict:
        if self._fixed is None:
            return self._judge.on_grid(guess.kernel, guess.reg)
        return self._judge(guess.kernel, self._fixed)

    def _fair(self, guess: Guess) -> float:
        """The error, with an allowance for parameters that were fitted to the rows that judge."""
        error, share = self._judged(guess).error, guess.freedom / self._judge.merged.n_groups
        if self._judge.pooled:
            return error + _PRICE * share
        return error * math.exp(min(2 * share / math.sqrt(self._k), 100))

    def _at_best_reg(self, guess: Guess) -> Guess:
        if self._fixed is not None:
            return guess
        return guess._replace(reg=self._judge.at_best_reg(guess.kernel, guess.reg).reg)

    def _polished(self, guess: Guess) -> Guess:
        """With the width and reg that the judge likes best, near its own."""
        best = first = self._at_best_reg(guess)
        for factor in (_STRETCH, 1 / _STRETCH):
            for _ in range(_STRETCHES):
                trial, bar = self._stretched(best, factor), _WORTH * self._judged(best).error
                if self._log.late or not self._judged(trial).error < bar:
                    break
                best = self._at_best_reg(trial)
            if best is not first:
                break
        return best

    def _stretched(self, guess: Guess, factor: float) -> Guess:
        """A wider kernel needs less reg to be as flexible."""
        kernel: Kernel = guess.kernel
        kernel = kernel.with_parameters(kernel.parameters + math.log(factor) * kernel._is_scale)
        reg: Any = guess.reg / factor**2 if self._fixed is None else guess.reg
        return guess._replace(kernel=kernel, reg=reg)

    def _widened(self, guess: Guess, n_units: int) -> Guess:
        """Few units must be wider than many, to cover the same rows. Fixed centres say how much."""
        few = self._judge.merged.thinned(_WIDENING_ROWS, np.random.default_rng(0))
        problem = few.square_problem(guess.kernel, self._judge.intercept)

        @functools.cache
        def error(step: int) -> float:
            if self._log.late:
                return math.inf
            kernel, reg, *_ = self._stretched(guess, _STRETCH**step)
            trial = problem.but(kernel=kernel, reg=float(np.max(reg)) / few.share)
            settings = Settings(np.random.default_rng(0), Monitor(trial))
            spectrum = Spectrum(trial, select(trial, "auto", n_units, settings, rough=True).X)
            self._log.tick()
            return float(spectrum.loo_error(np.array([trial.reg])).sum()) / _WORTH**step

        return self._stretched(guess, _STRETCH ** walk(error, 0, 0, _STRETCHES))
