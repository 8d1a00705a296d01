"""A fork waits until no other thread draws a progress bar.

The child would inherit tqdm's lock and that of ``sys.stderr``, with no thread to release them.
"""

import os

from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]

_drawing = TqdmDefaultWriteLock.th_lock


def _release_in_child() -> None:
    _drawing.release()
    # A second lock is shared with the parent. This is how multiprocessing disowns it in a child.
    if shared := getattr(TqdmDefaultWriteLock, "mp_lock", None):
        shared._semlock._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_release_in_child
    )
