"""Lazy imports of the modules that a prediction does not need.

SciPy's modules take several times as long to import as NumPy does, so each is imported on first
use. A fork waits for any such import in another thread, since the child would otherwise inherit the
module's lock with no thread to release it.
"""

import functools
import importlib
import os
import sys
import threading
from contextlib import nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "blas",
    "cached_property",
    "distance",
    "imported",
    "is_sparse",
    "linalg",
    "sparse",
    "special",
]

_changed = threading.Condition()
#: These are the ids of the threads that are inside `imported`.
_importers: list[int] = []


def imported(name: str) -> ModuleType:
    """Import a module, and make any fork wait until that is done."""
    try:
        with _changed:
            _importers.append(threading.get_ident())
        return importlib.import_module(name)
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


class _Deferred:
    """A proxy that imports its module when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        if self._module is None:
            self._module = imported(self._name)
        return getattr(self._module, attribute)


if TYPE_CHECKING:
    from scipy import linalg, sparse, special
    from scipy.spatial import distance

    from .._native import blas
else:
    blas = _Deferred("rkhs_fast._native.blas")
    distance = _Deferred("scipy.spatial.distance")
    linalg = _Deferred("scipy.linalg")
    sparse = _Deferred("scipy.sparse")
    special = _Deferred("scipy.special")


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.12's version, which drops the shared lock that a fork can leave held."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def is_sparse(value: Any) -> bool:
    """The test does not import SciPy: no sparse matrix can exist until something else has."""
    return "scipy.sparse" in sys.modules and sparse.issparse(value)


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _changed.release(),
        after_in_child=_after_fork_in_child,
    )
