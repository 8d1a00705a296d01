"""A fork waits until no other thread draws a progress bar.

The child would inherit tqdm's lock and that of ``sys.stderr``, with no thread to release them.
"""

import os
import sys
import threading

_forking = threading.local()


def _acquire() -> None:
    """Until tqdm is imported, there is no bar."""
    _forking.locks = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    if _forking.locks:
        _forking.locks.th_lock.acquire()


def _release() -> None:
    if _forking.locks:
        _forking.locks.th_lock.release()


def _release_in_child() -> None:
    _release()
    # A second lock is shared with the parent. This is how multiprocessing disowns it in a child.
    if shared := getattr(_forking.locks, "mp_lock", None):
        shared._semlock._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release_in_child)
