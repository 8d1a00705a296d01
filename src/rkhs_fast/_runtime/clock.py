"""Tracks the time that a call has left under `max_time`.

A clock without a limit never runs out, so results then do not depend on timing.
"""

import math
import time


class TimeUp(Exception):
    """Raised to abandon a piece of work. Whoever catches it falls back on an earlier result."""


class Clock:
    def __init__(self, limit: float | None = None) -> None:
        self._end = math.inf if limit is None else time.perf_counter() + limit
        self._whole = self
        #: The seconds that one multiply-add takes. It is 0 until it has been measured.
        self.pace = 0.0
        #: Whether any work was left undone for lack of time, on this clock or a part of it.
        self.cut_short = False

    @property
    def left(self) -> float:
        return max(self._end - time.perf_counter(), 0.0)

    def part(self, share: float) -> "Clock":
        """A clock for this share of the time left."""
        part = Clock(share * self.left)
        part._whole, part.pace = self._whole, self.pace
        return part

    def is_up(self) -> bool:
        """Whether time has run out. True also sets `cut_short`, so ask only if you would stop."""
        if self.left == 0:
            self._whole.cut_short = True
        return self.left == 0

    def check(self) -> None:
        if self.is_up():
            raise TimeUp

    def allows(self, work: float, share: float = 1.0) -> bool:
        """Whether this many multiply-adds fit in a share of the time left."""
        return work * self.pace < share * self.left
