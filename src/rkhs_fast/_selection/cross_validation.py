"""k-fold cross-validation, for the losses whose left-out predictions have no closed form.

`FoldJudge` is the entry point. The functions after it relate such a loss to the square loss, under
which kernels are learned.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._data import Monitor, Problem, Settings, Trend
from .._data.loss_floor import best_shift
from .._data.outliers import clipping_for
from .._data.validation import as_problem
from .._linalg.statistics import quantiles, robust_deviations
from .._model import KernelModel, Model
from .._native.types import Array
from .._runtime.clock import Clock
from .._solvers.exact.solve import solve_exact
from .._solvers.reg_grid import MAX_REG
from ..kernels import Kernel
from ..losses import Loss
from .judge import Candidate, Judge, Score
from .leave_one_out import mean_diagonal
from .probabilities import calibrated
from .records import Records
from .trials import SearchLog, Trial

#: At most this many rows are cross-validated.
MAX_FOLD_ROWS = 1000
_FOLDS = 4
#: The fit to each fold has this tolerance.
_TOLERANCE = 1e-3
#: Below this ratio of noise to signal (an SVM's C = 5000), these losses' solvers are very slow.
MIN_NOISE_RATIO = 1e-4

QuickFit = Callable[[Problem, Clock], Model]


class FoldJudge(Judge):
    """Judges candidates by fitting them to each fold. Their regs are those for all the data.

    The fits are exact. A quicker `fit` allows a sample so large that one fold is enough.
    """

    def __init__(
        self, sample: Records, loss: Loss, trend: Trend, log: SearchLog, fit: QuickFit | None = None
    ) -> None:
        ratios = reg_ratios(sample, loss)
        min_reg = MIN_NOISE_RATIO * sample.share / sample.counts.sum()
        super().__init__(sample, (min_reg * ratios, MAX_REG * ratios), log)
        self._loss, self._trend, self._fit = loss, trend, fit
        #: The last model of each fold and set of outputs, from which the next fit starts.
        self._previous: dict[tuple[int, bytes], KernelModel] = {}
        self._found: dict[tuple[Kernel, float, bytes], Array] = {}
        # Each output's loss is divided by its usual size, so that all the outputs count equally.
        spreads = robust_deviations(sample.y, sample.p) if loss._robust else 1.0
        self._sizes = np.where(spreads > 0, ratios * spreads * spreads, 1.0)
        self._sample, self._held = sample, _held_shares(sample, loss)[:, : 1 if fit else None]
        # There is one judged row for each record and each fold that holds some of it out.
        self._records, self._fold = np.nonzero(self._held)
        self.rows = sample.take(self._records if len(self._records) else np.arange(1))
        if len(self._records):
            shares = self._held[self._records, self._fold]
            p = self.rows.p * shares
            self.rows = self.rows._replace(p=p / p.sum(), counts=self.rows.counts * shares)

    def _predictions(self, kernel: Kernel, reg: float, outputs: Array) -> Array:
        f, sample = np.zeros((len(self.rows.p), outputs.sum())), self._sample
        for fold in np.unique(self._fold):
            mass = sample.mass * (1 - self._held[:, fold])
            options: dict[str, Any] = {"loss": self._loss, "intercept": self._trend}
            y, own = sample.y[:, outputs], reg / mass.sum()
            problem = as_problem(sample.X, y, kernel, reg=own, sample_weight=mass, **options)
            if (clipping := clipping_for(problem)) is not None:
                problem = clipping.around(problem)
            if self._fit is None:
                model: Model = self._exact_fit(problem, (fold, outputs.tobytes()))
            else:
                model = self._fit(problem, self._log.clock)
            self._log.clock.check()
            rows = np.flatnonzero(self._fold == fold)
            f[rows] = model.predict(self.rows.X[rows])
        return f

    def _exact_fit(self, problem: Problem, key: tuple[int, bytes]) -> KernelModel:
        """The public fits would warn if they stopped short. Here such a fit is judged as it is."""
        monitor = Monitor(problem, clock=self._log.clock)
        settings = Settings(np.random.default_rng(0), monitor, tol=_TOLERANCE)
        start = problem.start_from(self._previous[key]) if key in self._previous else None
        self._previous[key] = problem.model(solve_exact(problem, settings, start=start))
        return self._previous[key]

    def _score(self, kernel: Kernel, reg: Any) -> Score:
        (_, y, p, *_), regs = self.rows, np.broadcast_to(reg, self.rows.y.shape[1])
        f, evaluate = np.zeros_like(y), self._loss._pointwise().evaluate
        fitted = _can_be_fitted(self._sample.y, self._loss)
        for own in np.unique(regs[fitted]):
            outputs = (regs == own) & fitted
            if (key := (kernel, own, outputs.tobytes())) not in self._found:
                self._found[key] = self._predictions(kernel, own, outputs)
            f[:, outputs] = self._found[key]
        if self._loss._coupled:
            values = evaluate(f, y)[0][:, None]
        else:
            pairs = zip(f.T[:, :, None].copy(), y.T[:, :, None].copy(), strict=True)
            values = np.column_stack([evaluate(*pair)[0] for pair in pairs])
        errors = np.einsum("i,ij", p, values)
        self._log.add(Trial(kernel, reg, float(errors.sum())))
        if self.rows.has_one_class_each and self._loss._kinked:  # its scores become probabilities
            return Score(errors, calibrated(f, y > 0, p, self.rows.counts.sum()).losses)
        return Score(errors, (values if self.rows.labels else values / self._sizes).sum(axis=1))

    def _losses(self, candidate: Candidate) -> Array:
        """The kernels have been chosen, so no allowance is made for their parameters."""
        return self.score(candidate).losses

    def _min_gain(self, candidate: Candidate) -> float:
        """A share of the losses' spread.

        A share of their mean would have no meaning, since it may include any constant, such as an
        outlier's loss.
        """
        losses = self._losses(candidate)[:, None]
        return 1e-3 * float(robust_deviations(losses, self.rows.p)[0])

    def constant(self, like: Candidate) -> Candidate:
        """The candidate with so much reg that its fit is the best constant."""
        size = mean_diagonal(self.rows, like.kernel)
        return like._replace(reg=self._within_bounds(np.full(np.shape(like.reg), np.inf), size))

    def search_reg(self, start: Candidate) -> Candidate:
        """The candidate at its best reg.

        A loss with kinks may fit a constant over a wide range of regs, so it also tries a much
        smaller start.
        """
        starts = [
            start._replace(reg=start.reg / 30**step) for step in range(1 + self._loss._kinked)
        ]
        return self.at_best_reg(min(starts, key=self.loss))


def best_constant_prediction(sample: Records, loss: Loss) -> Array:
    """The best constant prediction for each output, or one near it."""
    if loss._targets != "any":
        return loss._constant(sample.y, sample.p)
    constant, found = best_shift(loss._pointwise(), np.zeros_like(sample.y), sample.y, sample.p)
    return np.where(found, constant, 0)


def ignores_outliers(sample: Records, loss: Loss) -> bool:
    """Whether the loss is about linear far out. A custom loss is probed at two distances."""
    if loss._quadratic or sample.labels or loss._targets != "any":
        return loss._robust and not sample.labels
    middle, spread = quantiles(sample.y, sample.p, 0.5), robust_deviations(sample.y, sample.p)
    f, y = (
        np.tile(best_constant_prediction(sample, loss), (2, 1)),
        middle + np.outer([10, 100], spread),
    )
    near, far = np.abs(loss._pointwise().explored(f, y)[1]).sum(axis=1)
    return bool(far < 3 * near)


def reg_ratios(sample: Records, loss: Loss, sizes: Array | None = None) -> Array:
    """For each output, the ratio of a reg under this loss to the equivalent square-loss reg.

    For a robust loss, it is the loss over the square loss at residuals of these `sizes`, which by
    default are y's deviations.
    """
    if loss._quadratic or sample.labels:
        return np.ones(sample.y.shape[1])
    if not loss._robust:  # such a loss need not depend on the residual alone, so use its curvature
        constant = np.tile(best_constant_prediction(sample, loss), (len(sample.y), 1))
        found = np.einsum("i,ij", sample.p, loss._pointwise().evaluate(constant, sample.y)[2]) / 2
    else:
        sizes = robust_deviations(sample.y, sample.p) if sizes is None else sizes
        both = np.concatenate([sizes, -sizes])[:, None]
        values = loss._pointwise().evaluate(both, 0 * both)[0].reshape(2, -1).mean(axis=0)
        found = values / np.where(sizes > 0, sizes, 1) / np.where(sizes > 0, sizes, 1)
    return np.where(found > 0, found, 1.0)


def _can_be_fitted(y: Array, loss: Loss) -> Array:
    """Which outputs have a best constant. A sample of Dask data may have missed a rare class."""
    if loss._targets in ("values", "any"):
        return np.ones(y.shape[1], bool)
    return np.asarray((y > 0).any(axis=0) & ((y <= 0).any(axis=0) | (loss._targets == "counts")))


def _held_shares(sample: Records, loss: Loss) -> Array:
    """For each record and fold, the share of the record's observations that is held out."""
    each = sample.group if sample.grouped else np.arange(len(sample.p))
    first = np.random.default_rng(0).permutation(each.max() + 1)[each]
    count = np.where(sample.grouped, 1, sample.counts)[:, None]
    held = np.ceil((count - (np.arange(_FOLDS) - first[:, None]) % _FOLDS) / _FOLDS) / count
    if loss._targets not in ("values", "any"):  # every fit needs a row of each class
        kept = np.append((sample.y > 0).argmax(axis=0), (sample.y <= 0).argmax(axis=0))
        whole = np.isin(sample.group, sample.group[kept]) if sample.grouped else kept
        held[whole] *= held[whole] < 1
    return np.asarray(held * (held.min(axis=0) < 1))
