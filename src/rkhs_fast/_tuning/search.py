"""Choosing a kernel and reg on a sample of the rows."""

import functools

import numpy as np

from .._exact.path import ExactPath
from .._native.types import Array
from .._problem import Source
from .._runtime.blas_limit import serial_blas
from ..kernels import Kernel
from .contest import Contest
from .folds import FOLD_ROWS, UNKNOWN, Folds, stiffness
from .groups import Groups, draw
from .judge import Judge, Verdict, height
from .reg import LEAST_REG, best_reg, default_regs
from .standard import Standard
from .trials import Log, Request, Trial, Tuning

#: The most rows and entries of X in the sample, and its rows if they cannot be cut into blocks.
SAMPLE_ROWS, _SAMPLE_ENTRIES, _UNCUT_ROWS = 8192, 1 << 22, 1500
#: Under a time limit, no more rows are drawn than this a second: that step cannot be cut off.
_ROWS_PER_SECOND = 10_000
#: One decomposition of this many rows tries every reg.
_PATH_ROWS = 400


@serial_blas()
def search(
    source: Source,
    request: Request,
    rng: np.random.Generator,
    log: Log,
    groups: Array | None = None,
) -> Tuning:
    """`groups` holds a whole number for each row."""
    count = max(_SAMPLE_ENTRIES // source.shape[1], _UNCUT_ROWS) if groups is None else _UNCUT_ROWS
    count = int(min(count, SAMPLE_ROWS, max(_ROWS_PER_SECOND * log.clock.left, _PATH_ROWS)))
    sample = draw(source, count, rng, groups)
    if request.kernel is not None:
        best = _best_trial(sample, request, rng, log)
        return Tuning(best.kernel, best.reg, best.score, tuple(log.trials))
    standard = Standard(sample)
    best = _best_trial(standard.sample, request, rng, log)
    restored = functools.cache(standard.restored)
    trials = tuple(Trial(restored(t.kernel), t.reg, t.score) for t in log.trials)
    return Tuning(restored(best.kernel), best.reg, best.score, trials)


def _best_trial(sample: Groups, request: Request, rng: np.random.Generator, log: Log) -> Trial:
    summed = request.kernel is not None and request.reg is None and not request.own_regs
    judge, fixed = Judge(sample, request.loss, request.intercept, log, summed), None
    if request.reg is not None:  # the square loss's reg that acts alike
        fixed = float(np.median(request.reg)) / (stiffness(sample, request.loss) or 1)
    if request.kernel is not None:
        finalists = [_for_given(judge, request.kernel, fixed)]
    else:
        fixed = None if fixed is None else max(fixed, LEAST_REG)
        finalists = Contest(judge, request, fixed, log).finalists()
    if request.loss._quadratic:
        best = _with_square_loss(judge, finalists[0], request)
    else:
        best = _with_other_loss(judge, finalists, request, rng, log)
    if not any(t.kernel is best.kernel and np.array_equal(t.reg, best.reg) for t in log.trials):
        log.add(best)
    return best


def _for_given(judge: Judge, kernel: Kernel, fixed: float | None) -> Verdict:
    """The best of the whole grid on a few rows, and from there a walk on more."""
    merged = judge.merged
    judge.arrange(kernel)
    if fixed is not None:
        return judge(kernel, max(fixed, LEAST_REG * height(merged, kernel)))
    few = merged.thinned(_PATH_ROWS, np.random.default_rng(0))
    path = ExactPath(few.square_problem(kernel, judge.intercept))
    # A ratio of noise to signal is carried to all the rows.
    reg = max(best_reg(path) * few.share, float(default_regs(path.scale)[0]))
    if judge.robust:
        judge.discount_outliers(kernel, reg)
    elif few is merged and not (merged.is_grouped or judge.pooled):
        return judge(kernel, reg)
    return judge.at_best_reg(kernel, judge.at_best_reg(kernel, reg).reg, stride=1)


def _with_square_loss(judge: Judge, best: Verdict, request: Request) -> Trial:
    if request.reg is not None:
        floor = LEAST_REG * height(judge.merged, best.kernel)
        errors = judge(best.kernel, np.maximum(request.reg, floor)).errors
        return Trial(best.kernel, request.reg, judge.score(errors))
    best = judge.each_output(best) if request.own_regs else best
    return Trial(best.kernel, best.reg, judge.score(best.errors))


def _with_other_loss(
    judge: Judge, finalists: list[Verdict], request: Request, rng: np.random.Generator, log: Log
) -> Trial:
    """Each finalist at its best reg, by real fits. Outputs with units of their own are apart."""
    sample, loss, k = judge.sample.thinned(FOLD_ROWS, rng), request.loss, len(judge.unit)
    apart = np.ndim(request.reg) or (request.reg is None and request.own_regs and not judge.pooled)
    parts = [[o] for o in range(k)] if apart else [list(range(k))]
    samples = [sample._replace(y=np.ascontiguousarray(sample.y[:, part])) for part in parts]
    all_folds = [Folds(own, loss, request.intercept, log) for own in samples]
    ranked = []
    for verdict in finalists:
        kernel, regs, scores = verdict.kernel, [], []
        for part, own, folds in zip(parts, samples, all_folds, strict=True):
            if request.reg is None:
                noise = float(np.mean(np.sqrt(verdict.errors[part]) * judge.unit[part]))
                alike = np.broadcast_to(verdict.reg, k)[part[0]] * stiffness(own, loss, noise)
                reg, tried = folds.best_reg(kernel, float(alike) / 2)
            else:
                reg = float(np.broadcast_to(request.reg, k)[part[0]])
                tried = {reg: folds.scores(kernel, reg) if reg else UNKNOWN}
            regs.append(reg)
            scores.append(tried[reg])
            for other, found in tried.items():
                if len(parts) == 1 and found is not UNKNOWN:
                    log.add(Trial(kernel, other, found.mean_loss))
        losses, compared = np.transpose(scores)
        trial = Trial(kernel, np.array(regs) if len(regs) > 1 else regs[0], float(losses.sum()))
        ranked.append((float(np.log(np.maximum(compared, 1e-300)).sum()), trial))
    return min(ranked, key=lambda pair: pair[0])[1]
