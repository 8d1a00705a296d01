"""What the caller asked of an n-unit fit."""

from collections.abc import Callable
from dataclasses import dataclass

from .._native.types import Points
from .._problem import Problem
from .loop import GAIN


@dataclass(frozen=True)
class Plan:
    n_units: int
    selection: str = "auto"
    move: bool = False
    learn_scale: bool = False
    #: Centres come to rest when a window of steps lowers E by less than this share.
    gain: float = GAIN
    #: If given, picks reg for a problem's centres, again and again as they move.
    choose_reg: Callable[[Problem, Points], float] | None = None
    search: str | None = None
    #: Whether the start is far enough from a minimum for a stochastic sweep to pay.
    explore: bool = True

    @property
    def descends(self) -> bool:
        """Whether anything but the weights is optimised."""
        return self.move or self.learn_scale
