"""The progress bar of a long call.

One call has one bar, which the calls that it makes in turn share. A child that was forked while
another thread drew a bar would inherit the lock of ``sys.stderr`` with no thread to release it. So
bars are drawn under one lock, for which a fork waits.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, TypeVar

from .deferred import imported
from .scalars import as_choice, as_flag

Task = TypeVar("Task")
Result = TypeVar("Result")

#: With progress="auto", a bar appears once a call has taken this many seconds.
_DELAY = 2.0
_FORMAT = "{desc}: {n} steps in {elapsed}{postfix}"

_drawing = threading.RLock()
_current: ContextVar["Progress | None"] = ContextVar("progress", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release
    )


class Progress:
    """Shows a call's stage and counts its steps, as a context manager.

    `shown` is the caller's argument: True, False or "auto". Within another `Progress`, entering
    gives that one unless this one is always shown.
    """

    def __init__(self, shown: Any = False) -> None:
        if isinstance(shown, str):
            as_choice(shown, "progress, if not True or False,", ["auto"])
        self._shown = shown if isinstance(shown, str) else as_flag(shown, "progress")
        self._start, self._steps = time.time(), 0
        self._stage, self._figures = "fitting", ""
        self._bar: Any = None
        self._token: Token[Progress | None] | None = None

    def stage(self, name: str) -> None:
        """Name the part of the work that begins now."""
        self._stage, self._figures = name, ""
        self.draw(at_once=True)

    def step(self, **figures: float) -> None:
        """Count a step, and show any figures beside the bar."""
        self._steps += 1
        if self._shown:
            if figures:
                self._figures = ", ".join(f"{name}={value:.6g}" for name, value in figures.items())
            self.draw()

    def draw(self, share: float | None = None, *, at_once: bool = False) -> None:
        """Bring the bar up to date. `share` is the part of the present pass that is done."""
        if not self._shown or (self._shown == "auto" and time.time() < self._start + _DELAY):
            return
        with _drawing:
            if self._bar is None:
                if self._shown is not True and not _is_watched():
                    self._shown = False
                    return
                self._bar = _new_bar(self._stage, lasting=self._shown is True)
                self._bar.start_t = self._start
            parts = self._figures, "" if share is None else f"{share:.0%} of this pass"
            self._bar.set_description_str(self._stage, refresh=at_once)
            self._bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
            self._bar.update(self._steps - self._bar.n)

    def __enter__(self) -> "Progress":
        if (outer := _current.get()) is not None and (
            outer._shown is True or self._shown is not True
        ):
            return outer
        self._token = _current.set(self)
        self.draw()
        return self

    def __exit__(self, *_: object) -> None:
        if self._token is not None:
            _current.reset(self._token)
        if self._bar is not None:
            with _drawing:
                self._bar.close()


def current() -> Progress:
    """The bar of the call that is running, or one that shows nothing."""
    return _current.get() or Progress()


def counted(function: Callable[[Task], Result], total: int) -> Callable[[Task], Result]:
    """The function, made to show what share of a pass of `total` calls is done."""
    if (progress := _current.get()) is None or not progress._shown:
        return function
    done = itertools.count(1)

    def reporting(task: Task) -> Result:
        result = function(task)
        progress.draw(next(done) / total)
        return result

    return reporting


def _is_watched() -> bool:
    """Whether the output goes to a notebook or a terminal, and not to a log."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def _new_bar(stage: str, *, lasting: bool) -> Any:
    # Without a monitor, tqdm starts no thread of its own.
    kind: Any = type("Bar", (imported("tqdm.auto").tqdm,), {"monitor_interval": 0})
    kind.set_lock(_drawing)
    return kind(desc=stage, leave=lasting, miniters=0, bar_format=_FORMAT)
