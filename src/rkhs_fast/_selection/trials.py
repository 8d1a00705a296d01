"""The request that starts a search for a kernel and reg, the search's log, and its result."""

from dataclasses import dataclass
from typing import Any

from .._data import Problem, Trend
from .._runtime import progress
from .._runtime.clock import Clock
from ..kernels import Kernel
from ..losses import Loss


@dataclass(frozen=True, eq=False)
class Trial:
    """A kernel and a reg that :func:`tune` judged.

    Attributes
    ----------
    kernel : Kernel
    reg : float or ndarray of shape (k,)
    score : float
        The mean loss on rows that were left out, summed over the outputs. Lower is better.
    """

    __module__ = "rkhs_fast"

    kernel: Kernel
    reg: Any
    score: float


@dataclass(frozen=True, eq=False)
class Tuning(Trial):
    """The choice of :func:`tune`: a :class:`Trial` that also holds all the other trials.

    Attributes
    ----------
    trials : tuple of Trial
        In the order in which they were judged. The choice need not have the least score: outputs
        count in their own units, and a kernel pays for each parameter that was learned.
    """

    __module__ = "rkhs_fast"

    trials: tuple[Trial, ...]

    def __repr__(self) -> str:
        return f"Tuning({self.kernel}, reg={self.reg}, score={self.score:.6g})"


@dataclass(frozen=True)
class Request:
    """What a search is asked for. A `kernel` or `reg` of None is left to the search."""

    kernel: Kernel | None
    reg: Any
    loss: Loss
    trend: Trend
    #: The number of units of the model that will be fitted, or None for an exact model.
    n_units: int | None = None
    #: Whether the kernel may have a matrix.
    matrix: bool = True
    #: Whether each output may have its own reg.
    own_regs: bool = True
    #: For a local model, a `QuickFit` that stands for it under a loss other than the square.
    quick_fit: Any = None

    @classmethod
    def of(cls, problem: Problem, kernel: Kernel | None, reg: Any, **options: Any) -> "Request":
        return cls(kernel, reg, problem.loss._stated, problem.trend, **options)


class SearchLog:
    """Holds the trials and the clock of a search, and moves its progress bar."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.progress = clock, progress.current()
        self.trials: list[Trial] = []

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.progress.step(score=trial.score)
