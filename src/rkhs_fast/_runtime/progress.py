"""A progress bar that is safe across a fork.

A child that was forked while another thread drew a bar would inherit the lock of ``sys.stderr``
with no thread to release it. So bars are drawn under one lock, for which a fork waits.
"""

import os
import threading
from typing import Self

from tqdm.auto import tqdm

_drawing = threading.RLock()


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm then starts no thread of its own


_Bar.set_lock(_drawing)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release
    )


class Progress:
    """Counts the steps of one call, as a context manager. It does nothing unless it is `shown`."""

    def __init__(self, shown: bool = False) -> None:
        self._bar = None
        if shown:
            with _drawing:
                self._bar = _Bar()

    def step(self, **figures: float) -> None:
        """Count a step, and show any figures beside the bar."""
        if self._bar is not None:
            with _drawing:
                if figures:
                    text = ", ".join(f"{name}={value:.6g}" for name, value in figures.items())
                    self._bar.set_postfix_str(text, refresh=False)
                self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            with _drawing:
                self._bar.close()
