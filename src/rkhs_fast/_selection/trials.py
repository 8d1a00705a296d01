"""What is asked of a search, and what it has tried."""

from dataclasses import dataclass
from typing import Any

from .._problem import Problem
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

    __module__ = "rkhs_fast"  # pickles hold this name, which outlasts the private layout

    kernel: Kernel
    reg: Any
    score: float


@dataclass(frozen=True, eq=False)
class Tuning(Trial):
    """The choice of :func:`tune`: a :class:`Trial`, with all the others.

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
    """None leaves the kernel or reg to the search."""

    kernel: Kernel | None
    reg: Any
    loss: Loss
    intercept: bool
    n_units: int | None = None
    #: Whether the kernel may have a matrix, and whether each output may have its own reg.
    matrix: bool = True
    own_regs: bool = True

    @classmethod
    def of(cls, problem: Problem, kernel: Kernel | None, reg: Any, **options: Any) -> "Request":
        return cls(kernel, reg, problem.loss._stated, problem.intercept, **options)


class SearchLog:
    """Holds the trials and the clock, and moves a progress bar."""

    def __init__(self, clock: Clock, bar: Any = None) -> None:
        self.clock, self._bar = clock, bar
        self.trials: list[Trial] = []

    @property
    def late(self) -> bool:
        return self.clock.is_up()

    def tick(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if self._bar is not None:
            self._bar.set_postfix_str(f"score={trial.score:.6g}", refresh=False)
        self.tick()
