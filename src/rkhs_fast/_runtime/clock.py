"""The time that a call has left. Without a limit, nothing that it answers depends on time."""

import math
import time


class TimeUp(Exception):
    """Ends a piece of work whose caller holds an earlier result."""


class Clock:
    def __init__(self, limit: float | None = None) -> None:
        self._end = math.inf if limit is None else time.perf_counter() + limit
        self._whole = self
        #: Seconds for a multiply-add, once that has been measured.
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
        """To be asked only by one who stops if it is."""
        if self.left == 0:
            self._whole.cut_short = True
        return self.left == 0

    def check(self) -> None:
        if self.is_up():
            raise TimeUp

    def allows(self, work: float, share: float = 1.0) -> bool:
        """Whether this many multiply-adds fit in a share of the time left."""
        return work * self.pace < share * self.left
