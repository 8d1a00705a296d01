"""What the caller asked of an n-unit fit."""

from collections.abc import Callable
from dataclasses import dataclass

from .._native.types import Points
from .._problem import Problem, Solution
from .loop import GAIN


@dataclass(frozen=True)
class UnitPlan:
    n_units: int
    selection: str = "auto"
    move: bool = False
    #: Which of the kernel's parameters are learned: its "scales", or its "matrix". Until it is
    #: chosen between those, "auto".
    learn: str | None = None
    #: Centres come to rest when a window of steps lowers E by less than this share.
    gain: float = GAIN
    #: If given, picks reg for a problem's centres, again and again as they move. It is given
    #: the last solution, if there is one.
    choose_reg: Callable[[Problem, Points, Solution | None], float] | None = None
    search: str | None = None
    #: Whether the start is far enough from a minimum for a stochastic sweep to pay.
    explore: bool = True

    @property
    def descends(self) -> bool:
        """Whether anything but the weights is optimised."""
        return self.move or self.learn is not None
